"""Clipping by the global norm."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.spec import checks
from optx.transforms import manual_axes, platforms

_SMALL, _STACK = 4096, 16


def widen(x: Any) -> jax.Array:
    """At least float32: squares of 16-bit gradients overflow, and their sums stall."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


@jax.jit
def global_norm(arrays: list[jax.Array]) -> jax.Array:
    """The norm of all the arrays' elements, in at least float32."""
    # Small leaves of one type are summed together: a kernel each would cost more than their work.
    parts: list[jax.Array] = []
    small: dict[object, list[jax.Array]] = defaultdict(list)
    for x in arrays:
        (small[jax.typeof(x)] if x.size <= _SMALL else parts).append(x)
    for alike in small.values():
        parts += [jnp.stack(alike[i : i + _STACK]) for i in range(0, len(alike), _STACK)]
    # XLA's CPU backend miscompiles the sum of `x * x` where a reshape has just added a first axis.
    squares = [jnp.sum(jnp.abs(x) * jnp.abs(x)) for x in map(widen, platforms.unshared(parts))]
    return jnp.sqrt(jnp.sum(jnp.stack(squares))) if squares else jnp.zeros((), jnp.float32)


def _is_numeric(g: Any) -> bool:
    """A PRNG key is not, nor is the `float0` that `jax.grad` gives for keys and integers."""
    return bool(jnp.issubdtype(getattr(g, "dtype", float), jnp.number))


def clip_factor(norm: jax.Array, limit: Any, eps: float) -> jax.Array:
    return jnp.minimum(1.0, limit / (norm + eps))


@checks.checked_keywords
def clip_grad_norm(max_norm: float | jax.Array) -> optax.GradientTransformation:
    """Scale gradients by `min(1, max_norm / (norm + 1e-6))`, as torch's `clip_grad_norm_` does.

    `optax.clip_by_global_norm` is the same without the 1e-6.

    Args:
        max_norm: The limit of the gradients' global norm.

    Examples:
        >>> tx, grads = clip_grad_norm(1.0), jnp.array([3.0, 4.0])
        >>> clipped, _ = tx.update(grads, tx.init(grads))
        >>> print(f"{clipped[0]:.2f} {clipped[1]:.2f}")
        0.60 0.80
    """
    if not isinstance(max_norm, jax.Array):
        checks.positive("max_norm", max_norm)
    warn = manual_axes.warn_once()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if manual_axes.in_shard_map():
            manual_axes.check_clipping(updates if params is None else params, warn)
        norm = global_norm(list(filter(_is_numeric, jax.tree.leaves(updates))))
        factor = clip_factor(norm, max_norm, 1e-6)

        def clipped(g: Any) -> Any:
            return (g * factor).astype(jnp.result_type(g)) if _is_numeric(g) else g

        return jax.tree.map(clipped, updates), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)
