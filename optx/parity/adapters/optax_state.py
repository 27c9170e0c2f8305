"""Find one's way in the state of any Optax chain."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_COUNTS = ("count", "gradient_step")
MOST_MICRO_STEPS = 4096
"""How long to wait for a `MultiSteps` to apply an update."""


def _field(path: Any) -> str | None:
    names = [getattr(key, "name", None) for key in path]
    if names[-1:] == ["value"]:  # `nnx.Optimizer` keeps each array in a box.
        names.pop()
    return names[-1] if names else None


def _is_integer(x: Any) -> bool:
    return hasattr(x, "dtype") and not x.shape and bool(jnp.issubdtype(x.dtype, jnp.integer))


def fields(state: Any, *names: str) -> dict[str, Any]:
    """The integer scalars that have one of these field names, by path."""
    return {
        jax.tree_util.keystr(path): x
        for path, x in jax.tree.leaves_with_path(state)
        if _field(path) in names and _is_integer(x)
    }


def counts(state: Any) -> dict[str, Any]:
    """Everything that counts updates: Adam's, each schedule's, each wrapper's."""
    return fields(state, *_COUNTS)


def map_fields(function: Callable[[Any], Any], state: Any, *names: str) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: function(x) if _field(path) in names and _is_integer(x) else x, state
    )


def map_counts(function: Callable[[Any], Any], state: Any) -> Any:
    return map_fields(function, state, *_COUNTS)


def at_step(state: Any, step: Any) -> Any:
    """The state with all of its counts set."""
    return map_counts(lambda count: jnp.zeros_like(count) + np.asarray(step, count.dtype), state)


def is_accumulating(state: Any) -> bool:
    """Whether a `MultiSteps` holds gradients that it has not applied."""
    return any(map(int, fields(state, "mini_step").values()))
