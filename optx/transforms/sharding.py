"""Keep state and updates sharded like their parameters, on automatic and explicit mesh axes."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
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


def following(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, with the automatic sharding of `like` unless it has another. `like` is not read."""
    if not _may_be_sharded(like):
        return x
    # XLA finds this condition false, and drops `like`, only after it has settled the shardings.
    return jnp.where(jnp.exp(0.0) < 0, like.astype(x.dtype), x)


def one_way(x: jax.Array, direction: Literal["FORWARD", "BACKWARD"]) -> jax.Array:
    """`x`. Shardings pass only from what made it to what uses it, or only the other way."""
    # It rests on JAX's compiler bindings, so only Muon on a mesh, which needs it, imports it.
    from optx.transforms.propagation import barrier

    result: jax.Array = barrier.bind(x, direction=direction)
    return result


def zeros_like(p: Any, dtype: Any) -> jax.Array:
    """Zeros that are sharded like `p`, which is not read."""
    zeros, traced = jnp.zeros_like(p, dtype), isinstance(p, jax.core.Tracer)
    if traced and jnp.issubdtype(p.dtype, jnp.number):
        return following(zeros, p)  # Under `jit` a constant would be whole on every device.
    return zeros


def _may_be_sharded(x: Any) -> bool:
    """A host may compile for devices that it lacks, and `in_shardings` leave no trace on `x`."""
    return mesh_of(x).size > 1 or jax.device_count() > 1
