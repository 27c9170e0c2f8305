"""Give each of a chunk's matrices to one device, orthogonalise it there, and send it back.

On automatic axes a trace knows the mesh, but not how a leaf lies on it. So the exchange is written
as sharding constraints, each of which moves one mesh axis to the batch. XLA makes it an all-to-all
if that axis split the matrices, and a slice if they were replicated along it. Moved all at once,
several axes would make XLA gather the whole batch on every device. Shardings spread
only from the leaves toward the owners, or the owners' would become that of the parameters.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from optx.spec.algorithms import Muon
from optx.spec.algorithms.newton_schulz import matrices
from optx.spec.layout.blocks import Block, View
from optx.transforms import orthogonal
from optx.transforms.platforms import Tuning
from optx.transforms.sharding import mesh_of, one_way

Parts = list[jax.Array]
"""One array for each leaf of a block."""

_ANY = PartitionSpec.UNCONSTRAINED


@dataclass(frozen=True)
class Kind:
    """What the blocks of a chunk have in common."""

    algorithm: Muon
    dtype: str
    factor: float
    views: tuple[View, ...]
    """Of one layer, with the stacked axis first."""
    shape: tuple[int, ...]
    layers: int
    mesh: AbstractMesh
    axes: tuple[str, ...]
    """The mesh axes along which the matrices are shared out. The last moves first."""
    per_round: int
    """The most matrices that a device takes at once."""

    @property
    def sides(self) -> tuple[int, int]:
        """Rows and columns. Each tensor is one matrix here, since stacks have been split."""
        return matrices(self.shape, "convolution")[1:]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.mesh.shape[axis] for axis in self.axes)

    @property
    def owners(self) -> int:
        return math.prod(self.grid)

    @property
    def groups(self) -> int:
        """The most owners among which a stack's layers can be split."""
        return math.gcd(self.owners, self.layers)


def choose_axes(
    mesh: AbstractMesh,
    *,
    of_layers: Sequence[str],
    of_matrix: Sequence[Sequence[str]],
    most_copies: int,
) -> tuple[str, ...]:
    """`Kind.axes`, for a leaf whose layers and matrix axes are known to be split by these.

    Along an axis that replicates a leaf, every device gets back a matrix from every other, be it
    only padding. So an axis that may do so is left out if that would exceed `most_copies`.
    """
    # Of several mesh axes that split one array axis, only the last can move on its own.
    nested = [axis for axes in of_matrix if len(axes) > 1 for axis in axes]
    splitting = {*of_layers, *(axis for axes in of_matrix for axis in axes)}
    # Those that replicate move early, so that less is exchanged along the others.
    replicating = [axis for axis in mesh.explicit_axes if axis not in splitting]
    others = [axis for axis in mesh.axis_names if axis not in replicating]
    chosen, copies = [], 1
    for axis in reversed(dict.fromkeys([*of_layers, *nested, *others, *replicating])):
        more = 1 if axis in splitting else mesh.shape[axis]
        if axis not in mesh.manual_axes and mesh.shape[axis] > 1 and copies * more <= most_copies:
            chosen.append(axis)
            copies *= more
    return tuple(reversed(chosen))


# Jitted so that chunks of one kind share a trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def orthogonalize(
    tuning: Tuning, kind: Kind, blocks: list[Parts], steps: jax.Array | None
) -> list[Parts]:
    """Return `k·NS(u)` for blocks whose leaves have their layers first."""
    iteration = kind.algorithm._iteration()
    dtype = orthogonal.product_dtype(tuning, kind.dtype, iteration, min(kind.sides))
    batches = [
        _deal(kind, [u.astype(dtype) for u in arrays], view)
        for view, *arrays in zip(kind.views, *blocks, strict=True)
    ]
    # Outside the loop: inside it XLA would exchange the whole batch for every slice that it takes.
    batches = _in_rounds(tuning, kind, [_to_owners(kind, batch) for batch in batches], steps)
    batches = [_from_owners(kind, batch) for batch in batches]

    collected = (_collect(kind, batch, like) for batch, *like in zip(batches, *blocks, strict=True))
    return [
        [x.astype(kind.dtype) * kind.factor for x in parts]
        for parts in zip(*collected, strict=True)
    ]


def _deal(kind: Kind, stacks: Parts, view: View) -> jax.Array:
    """The stacks as one array of `(*grid, matrices for each owner, ...)`, padded with zeros.

    Devices that split the layers divide both their number and that of the owners. So the stacks
    are cut into that many groups first, and joined within each, which needs no traffic.
    """
    groups, dims = kind.groups, view.leaf.shape[1:]
    pieces = [x.reshape(groups, -1, *dims) for x in stacks]
    if missing := -len(stacks) * kind.layers % kind.owners:
        pieces.append(jnp.zeros((groups, missing // groups, *dims), stacks[0].dtype))
    return jnp.concatenate(pieces, axis=1).reshape(*kind.grid, -1, *dims)


def _collect(kind: Kind, batch: jax.Array, stacks: Parts) -> Parts:
    """Undo `_deal`."""
    joined = batch.reshape(kind.groups, -1, *batch.shape[len(kind.axes) + 1 :])
    length = kind.layers // kind.groups
    return [
        jax.lax.slice_in_dim(joined, i * length, (i + 1) * length, axis=1).reshape(like.shape)
        for i, like in enumerate(stacks)
    ]


def _in_rounds(tuning: Tuning, kind: Kind, batches: Parts, steps: jax.Array | None) -> Parts:
    """Each owner orthogonalises its own matrices, a few at a time and in place."""
    axis = len(kind.axes)
    each = batches[0].shape[axis]
    size = max(n for n in range(1, min(kind.per_round, each) + 1) if each % n == 0)
    count, (rows, cols) = kind.owners * size, kind.sides
    views = (
        replace(v, leaf=replace(v.leaf, shape=(count, *v.leaf.shape[1:])), names=v.names * count)
        for v in kind.views
    )
    block, iteration = Block(tuple(views), ()), kind.algorithm._iteration()

    def iterated(pieces: Parts) -> Parts:
        u = block.to_logical(jnp, [x.reshape(count, *x.shape[axis + 1 :]) for x in pieces])
        u = u.reshape(count, rows, cols)
        u = orthogonal.iterate(tuning, iteration, u.mT if rows > cols else u, steps)
        done = block.from_logical(jnp, (u.mT if rows > cols else u).reshape(count, *kind.shape))
        return [x.reshape(like.shape) for x, like in zip(done, pieces, strict=True)]

    def one_round(index: jax.Array, batches: Parts) -> Parts:
        where: dict[str, Any] = {"axis": axis, "allow_negative_indices": False}
        pieces = [jax.lax.dynamic_slice_in_dim(x, index * size, size, **where) for x in batches]
        return [
            jax.lax.dynamic_update_slice_in_dim(x, done, index * size, **where)
            for x, done in zip(batches, iterated(pieces), strict=True)
        ]

    if size == each:
        return iterated(batches)
    return list(jax.lax.fori_loop(0, each // size, one_round, batches))


def _to_owners(kind: Kind, batch: jax.Array) -> jax.Array:
    for waiting in reversed(range(len(kind.axes))):
        batch = _moved(kind, one_way(batch, "FORWARD"), waiting)
    return batch


def _from_owners(kind: Kind, batch: jax.Array) -> jax.Array:
    for waiting in range(len(kind.axes)):
        batch = one_way(_moved(kind, batch, waiting), "BACKWARD")
    return batch


def _moved(kind: Kind, batch: jax.Array, waiting: int) -> jax.Array:
    """With all but the first `waiting` mesh axes on the grid. Those stay as in the leaves."""
    matrix = [_ANY] * (batch.ndim - len(kind.axes) - 1)
    spec = PartitionSpec(*[_ANY] * waiting, *kind.axes[waiting:], None, *matrix)
    result: jax.Array = jax.lax.with_sharding_constraint(batch, NamedSharding(mesh_of(batch), spec))
    return result
