"""Keep state and updates sharded like their parameters, on automatic and explicit mesh axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.shard_alike import shard_alike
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
    if not isinstance(like, jax.Array) or jax.device_count() == 1:
        return x
    if not isinstance(like, jax.core.Tracer):
        moves = len(like.sharding.device_set) > 1 and not isinstance(x, jax.core.Tracer)
        return jax.device_put(x, like.sharding) if moves else x
    result: jax.Array
    if _is_explicit(like):
        result = jax.sharding.reshard(x, jax.typeof(like).sharding)
    elif jax.typeof(like).sharding.mesh.manual_axes:
        result = x
    else:
        result = shard_alike(x, like)[0]
    return result


def zeros_like(p: Any, dtype: Any) -> jax.Array:
    return sharded_like(jnp.zeros_like(p, dtype), p)
