"""The parameters that the check runs on: one float64 vector, in real shapes or small ones."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.matching import Pairing
from optx.spec.blocks import Block, Leaf, resolve

MOST_ELEMENTS = 100_000
_SMALLEST_STAND_IN = 6


@dataclass(frozen=True)
class Space:
    real: Pairing
    structure: Any
    leaves: tuple[Leaf, ...]
    blocks: dict[str, Block]
    """The block of each logical tensor."""
    slices: dict[str, slice]
    order: Array
    """For each element of the Flax leaves, laid end to end, its position in the logical vector."""

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def shrunk(self) -> bool:
        return self.leaves != self.real.leaves

    def shape(self, name: str) -> tuple[int, ...]:
        return self.blocks[name].shape

    def tree(self, flat: Any) -> Any:
        """A Flax tree from a vector in the leaves' order."""
        arrays, first = [], 0
        for leaf in self.leaves:
            arrays.append(flat[first : first + math.prod(leaf.shape)].reshape(leaf.shape))
            first += math.prod(leaf.shape)
        return jax.tree.unflatten(self.structure, arrays)

    def norms(self, vectors: Array) -> Array:
        """The norm of each tensor, along a new last axis."""
        return np.stack(
            [np.linalg.norm(vectors[..., s], axis=-1) for s in self.slices.values()], -1
        )


def make_space(pairing: Pairing, params: Any) -> Space:
    leaves = pairing.leaves
    if sum(math.prod(leaf.shape) for leaf in leaves) > MOST_ELEMENTS:
        leaves = _stand_ins(pairing)
    positions: list[Any] = [None] * len(leaves)
    slices, blocks, first = {}, {}, 0
    for block in resolve(leaves, pairing.layout):
        size, count = math.prod(block.shape), len(block.tensors)
        indices = np.arange(first, first + count * size).reshape(count, *block.shape)
        for view, part in zip(block.views, block.from_logical(np, indices), strict=True):
            positions[view.index] = part.ravel()
        for tensor in block.tensors:
            slices[tensor.name], blocks[tensor.name] = slice(first, first + size), block
            first += size
    order = np.concatenate(positions)
    return Space(pairing, jax.tree.structure(params), leaves, blocks, slices, order)


def _stand_ins(pairing: Pairing) -> tuple[Leaf, ...]:
    """Small leaves that keep ranks, layer counts, and which axes are equal or longer."""
    views = [view for block in pairing.blocks for view in block.views]
    factors = {}
    for view in views:
        for size, group in zip(view.shape, view.merges, strict=True):
            parts = [view.leaf.shape[view.tensor_axes[axis]] for axis in group]
            if size not in parts:
                factors[size] = parts
    small: dict[int, int] = {}
    for size in sorted({view.leaf.shape[axis] for view in views for axis in view.tensor_axes}):
        following = max([_SMALLEST_STAND_IN, *(n + 1 for n in small.values())])
        # heads × head size must stay the model's width, or square matrices would not stay square.
        product = math.prod(small[part] for part in factors[size]) if size in factors else None
        small[size] = product or min(size, following)
    leaves = list(pairing.leaves)
    for view in views:
        shape = [
            n if axis in view.stack_axes else small[n] for axis, n in enumerate(view.leaf.shape)
        ]
        leaves[view.index] = replace(view.leaf, shape=tuple(shape))
    return tuple(leaves)
