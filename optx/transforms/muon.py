"""Orthogonalise all of Muon's matrices: those of one kind go in chunks, one after another."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from optx.spec.algorithms import Muon
from optx.spec.layout.blocks import Block, Leaf, View
from optx.transforms import owners, platforms, sharding
from optx.transforms.manual_axes import varying
from optx.transforms.owners import Kind, Parts

_MOST_CHUNKS = 16
"""A chunk's buffers are freed before the next is filled, but each chunk is compiled anew."""
_SMALLEST_CHUNK = 1 << 15
"""In elements per device. Less is not worth saving."""
_FEWEST_ROUNDS = 8
"""The iteration needs about four times its matrices, so this keeps it to half a device's share."""


class Job(NamedTuple):
    """What is fixed of one task's matrices when they are traced."""

    algorithm: Muon
    dtype: str
    block: Block


class Arrays(NamedTuple):
    """One task's matrices."""

    directions: Parts
    likes: Parts
    """The arrays whose sharding the results get."""
    steps: jax.Array | None
    """The number of iterations, where that is traced."""


_Work = tuple[Job, Arrays]


@functools.partial(jax.jit, static_argnums=0)
def orthogonalize(jobs: tuple[Job, ...], arrays: Sequence[Arrays]) -> list[Parts]:
    """For each job, `k·NS(u)` of its logical tensors, as one array per leaf."""
    # Reordering a matrix's rows or columns only reorders the result, so they stay as they are.
    jobs = tuple(job._replace(block=job.block.as_stored()) for job in jobs)
    split = list(map(_of_single_matrices, jobs, arrays))
    flat = [part for parts in split for part in parts]
    done = iter(platforms.tuned(lambda tuning: _in_chunks(tuning, flat)))
    return [[x for _ in parts for x in next(done)] for parts in split]


def _of_single_matrices(job: Job, arrays: Arrays) -> list[_Work]:
    """The same work, with a tensor's own stack of matrices shared out as layers are."""
    tensor = job.block.tensors[0]
    if len(tensor.shape) < 3 or job.algorithm._reading(tensor.form) == "convolution":
        return [(job, arrays)]
    views = list(map(_with_matrices_stacked, job.block.views))
    if job.block.views[0].output_axis >= len(tensor.shape) - 2:
        matrix = replace(tensor, shape=tensor.shape[-2:])
        return [(job._replace(block=Block(tuple(views), (matrix,) * len(views[0].names))), arrays)]
    # The parts of this fused tensor join along the stack, so each has whole matrices.
    return [
        (
            job._replace(
                block=Block((view,), (replace(tensor, shape=view.shape),) * len(view.names))
            ),
            Arrays([u], [like], arrays.steps),
        )
        for view, u, like in zip(views, arrays.directions, arrays.likes, strict=True)
    ]


def _with_matrices_stacked(view: View) -> View:
    outer = [axis for group in view.merges[:-2] for axis in group]
    inner = [axis for axis in range(len(view.tensor_axes)) if axis not in outer]
    return replace(
        view,
        stack_axes=(*view.stack_axes, *(view.tensor_axes[axis] for axis in outer)),
        merges=tuple(tuple(map(inner.index, group)) for group in view.merges[-2:]),
        names=view.names * math.prod(view.shape[:-2]),
    )


def _in_chunks(tuning: platforms.Tuning, work: Sequence[_Work]) -> list[Parts]:
    total = sum(u.size for _, arrays in work for u in arrays.directions)
    kinds: dict[tuple[Kind, object], list[int]] = defaultdict(list)
    for index, (job, arrays) in enumerate(work):
        if arrays.directions[0].size:
            kinds[_kind(tuning, job, arrays, total), varying(arrays.directions[0])].append(index)

    results = {index: arrays.directions for index, (_, arrays) in enumerate(work)}
    previous: dict[object, list[int]] = {}
    for (kind, manual_axes), members in kinds.items():
        place = (kind.mesh, manual_axes)
        for chunk in _chunks(kind, members, total):
            if place in previous:
                # Left to itself, XLA would start all chunks at once and hold all their buffers.
                both = {index: results[index] for index in (*previous[place], *chunk)}
                results |= jax.lax.optimization_barrier(both)
            previous[place] = chunk
            own = [work[index] for index in chunk]
            likes = [arrays.likes for _, arrays in own]
            orders = [_layers_first(job.block, arrays.likes[0]) for job, arrays in own]
            run = functools.partial(_run_chunk, tuning, kind, orders)
            done = sharding.on_automatic_axes(run, kind.mesh, like=likes)(
                [results[index] for index in chunk], likes, own[0][1].steps
            )
            results.update(zip(chunk, done, strict=True))
    return list(results.values())


def _kind(tuning: platforms.Tuning, job: Job, arrays: Arrays, total: int) -> Kind:
    block, like = job.block, arrays.likes[0]
    size, mesh = block.tensors[0].size, sharding.mesh_of(*arrays.likes, *arrays.directions)
    spec = sharding.explicit_axes(like)
    view = block.views[0]
    axes = owners.choose_axes(
        mesh,
        of_layers=[name for axis in _stack_order(view, like) for name in spec[axis]],
        of_matrix=[spec[axis] for axis in view.tensor_axes],
        most_copies=2 * total // size + 4,
    )
    share = total // math.prod(mesh.shape[axis] for axis in axes)
    return Kind(
        job.algorithm,
        job.dtype,
        job.algorithm._factor_for(block.shape, block.tensors[0].form),
        tuple(map(_one_layer, block.views)),
        block.shape,
        len(block.tensors),
        mesh,
        axes,
        per_round=max(1, min(tuning.round_elements, share // _FEWEST_ROUNDS) // size),
    )


def _one_layer(view: View) -> View:
    """A stack of one layer, with nothing left that tells it from leaves of the same form."""
    shape = (1, *(view.leaf.shape[axis] for axis in view.tensor_axes))
    leaf = Leaf(("kernel" if view.leaf.is_kernel else "weight",), shape, "")
    return replace(view, index=0, leaf=leaf, stack_axes=(0,), names=("",), pattern=None)


def _stack_order(view: View, like: jax.Array) -> list[int]:
    """Stacked axes merge without traffic if the sharded one is first. Experts are the inner one."""
    spec = sharding.explicit_axes(like)
    return sorted(view.stack_axes, key=lambda axis: bool(spec[axis]))[::-1]


def _layers_first(block: Block, like: jax.Array) -> list[tuple[int, ...]]:
    """For each leaf, the transposition that puts its layers first, in the same order in each."""
    views = block.views
    order = [views[0].stack_axes.index(axis) for axis in _stack_order(views[0], like)]
    return [(*(view.stack_axes[depth] for depth in order), *view.tensor_axes) for view in views]


def _chunks(kind: Kind, members: list[int], total: int) -> Iterator[list[int]]:
    """All but the last give each owner the same number of matrices."""
    elements = max(total // _MOST_CHUNKS, _SMALLEST_CHUNK * kind.owners)
    fewest = kind.owners // kind.groups
    length = fewest * math.ceil(elements / (fewest * kind.layers * math.prod(kind.shape)))
    return (members[start : start + length] for start in range(0, len(members), length))


def _run_chunk(
    tuning: platforms.Tuning,
    kind: Kind,
    orders: list[list[tuple[int, ...]]],
    directions: list[Parts],
    likes: list[Parts],
    steps: jax.Array | None,
) -> list[Parts]:
    def send(u: jax.Array, order: tuple[int, ...]) -> jax.Array:
        # The leaves of a chunk may be sharded differently, and must not take after each other.
        return (sharding.one_way(u, "FORWARD") if kind.axes else u).transpose(order)

    def receive(x: jax.Array, order: tuple[int, ...], like: jax.Array) -> jax.Array:
        x = x.transpose(np.argsort(order).tolist())
        return sharding.following(sharding.one_way(x, "BACKWARD"), like) if kind.axes else x

    layers_first = jax.tree.map(send, directions, orders)
    done = owners.orthogonalize(tuning, kind, layers_first, steps)
    return list(jax.tree.map(receive, done, orders, likes))
