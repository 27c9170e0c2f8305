"""Keep state and updates sharded like their parameters, on automatic and explicit mesh axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.shard_alike import shard_alike
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays lie on; empty if neither is known."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def explicit_axes(x: Any) -> list[tuple[str, ...]]:
    """For each axis of `x`, the explicit mesh axes that split it. A trace knows no others."""
    spec = jax.typeof(x).sharding.spec
    return [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec]


def _is_explicit(x: Any) -> bool:
    return any(explicit_axes(x))


def on_automatic_axes(
    function: Callable[..., Any], mesh: AbstractMesh, *, like: Any
) -> Callable[..., Any]:
    """`function`, with XLA to choose the shardings inside it, and results sharded like `like`."""
    if not mesh.explicit_axes:
        return function
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)

    def call(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=specs
            )
            return automatic(*arguments)

    return call


def replicated(x: jax.Array) -> jax.Array:
    """All of `x` on each device, where an explicit mesh demands it; XLA sees to the others."""
    if not _is_explicit(x):
        return x
    whole: jax.Array = jax.sharding.reshard(
        x, NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec())
    )
    return whole


def sharded_like(x: jax.Array, like: Any) -> jax.Array:
    """`x`, sharded like `like`, which is not read."""
    result: jax.Array
    if _is_explicit(like):
        result = jax.sharding.reshard(x, jax.typeof(like).sharding)
    else:
        result, _ = shard_alike(x, like)
    return result


def zeros_like(p: Any, dtype: Any) -> jax.Array:
    zeros = jnp.zeros_like(p, dtype)
    # Under `jit` a constant has no automatic sharding, and would be whole on every device.
    return sharded_like(zeros, p) if isinstance(p, jax.core.Tracer) else zeros
