"""The optimizer's state in JAX."""

from typing import Any, NamedTuple

import jax

from optx.spec.errors import OptxError

VERSION = 1
SLOTS = ("mu", "nu", "momentum", "momentum_sum", "residue")


class RecipeState(NamedTuple):
    """The state of `optx.build` and of the Optax-style functions.

    Each moment is a tree like the parameters, with `optax.MaskedNode` where a leaf has no use
    for it, or `None` if the recipe has none.

    Attributes:
        version: The format of this state.
        count: The number of updates made, so the next one's rate is `schedule(count)`.
        learning_rate: The rate that the last update applied, before any `lr_scale`.
        grad_norm: The last gradients' global norm, before clipping.
        mu: Adam's first moment, without bias correction.
        nu: Adam's second moment, without bias correction.
        momentum: Torch-form Muon's averaged momentum.
        momentum_sum: Sum-form Muon's summed momentum.
        residue: What rounding took from 16-bit parameters, with `kahan=True`.
    """

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    learning_rate: jax.Array
    grad_norm: jax.Array
    mu: Any
    nu: Any
    momentum: Any
    momentum_sum: Any
    residue: Any


def check_version(state: RecipeState) -> None:
    """Refuse state from a later release. Under `jit` there is no value to look at."""
    if not isinstance(state.version, jax.core.Tracer) and int(state.version) > VERSION:
        raise OptxError(
            f"the optimizer state has format version {int(state.version)}, "
            f"and this optx reads up to {VERSION}: upgrade optx"
        )


def metrics(opt_state: Any) -> dict[str, jax.Array]:
    """The last update's `learning_rate` and `grad_norm`, for logging.

    It finds our state inside chains, wrappers and `nnx.Optimizer.opt_state`, and works under `jit`.
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, RecipeState))
    states = [node for node in nodes if isinstance(node, RecipeState)]
    if len(states) != 1:
        raise OptxError(
            f"metrics needs exactly one optx state, and found {len(states)}: "
            "pass the part of the state that holds the one you mean"
        )
    names = ("learning_rate", "grad_norm")
    return {name: jax.tree.leaves(getattr(states[0], name))[0] for name in names}
