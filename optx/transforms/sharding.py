"""Keep state and updates sharded like their parameters, on automatic and explicit mesh axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def _is_explicit(x: Any) -> bool:
    return any(axes is not None for axes in jax.typeof(x).sharding.spec)


def replicated(x: jax.Array) -> jax.Array:
    """All of `x` on each device, where an explicit mesh demands it; XLA sees to the others."""
    if not _is_explicit(x):
        return x
    whole: jax.Array = jax.sharding.reshard(
        x, NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec())
    )
    return whole


def sharded_like(x: jax.Array, like: Any) -> jax.Array:
    """`x` on the explicit axes of `like`. Automatic ones follow from what it is combined with."""
    if not _is_explicit(like):
        return x
    result: jax.Array = jax.sharding.reshard(x, jax.typeof(like).sharding)
    return result


def in_place_of(x: jax.Array, old: jax.Array) -> jax.Array:
    """`x`, sharded like `old` on automatic axes too, though it was computed in another layout."""
    if _is_explicit(old) or jax.device_count() == 1:
        return sharded_like(x, old)
    # XLA gives a loop's carry one sharding. The barrier keeps it from unrolling the one round.
    rounds = jax.lax.optimization_barrier(jnp.int32(1))
    result: jax.Array = jax.lax.fori_loop(0, rounds, lambda _, __: x, old.astype(x.dtype))
    return result


def zeros_like(p: Any, dtype: Any) -> jax.Array:
    traced = isinstance(p, jax.core.Tracer)
    if traced and jax.device_count() > 1 and jnp.issubdtype(p.dtype, jnp.floating):
        # Under `jit`, only what is computed from `p` inherits its automatic sharding.
        return (jnp.abs(jnp.nan_to_num(p)) * 0).astype(dtype)
    return jnp.zeros_like(p, dtype)
