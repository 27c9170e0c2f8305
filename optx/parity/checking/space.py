"""The parameters that the check runs on: one float64 vector, in real shapes or small ones."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.matching import Pairing
from optx.spec.layout.blocks import Block, Leaf, resolve
from optx.spec.tensors import Form

NARROW_FLOATS = ("bfloat16", "float16", "float32")
"""Those below float64 that parameters are trained in."""


def consecutive(sizes: Sequence[int]) -> list[slice]:
    """Slices of these lengths, laid end to end."""
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def norms(vectors: Array, slices: Sequence[slice]) -> Array:
    """The norm of each of some consecutive, non-empty slices of the last axis."""
    return np.asarray(np.sqrt(np.add.reduceat(vectors * vectors, [s.start for s in slices], -1)))


@dataclass(frozen=True)
class Space:
    """The logical tensors that have any elements, laid end to end."""

    pairing: Pairing
    structure: Any
    leaves: tuple[Leaf, ...]
    """The Flax leaves, in the shapes that are run."""
    all_blocks: list[Block]

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        """The block of each logical tensor."""
        return {t.name: block for block in self.all_blocks for t in block.tensors if t.size}

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        return dict(zip(self.blocks, consecutive(list(map(self.count, self.blocks))), strict=True))

    @functools.cached_property
    def size(self) -> int:
        return sum(map(self.count, self.blocks))

    def shape(self, name: str) -> tuple[int, ...]:
        return self.blocks[name].shape

    def form(self, name: str) -> Form:
        """How a tensor is made of matrices. Its torch module tells that best."""
        tensors = self.pairing.tensors
        return (tensors.get(name) or self.blocks[name].tensors[0]).form

    def count(self, name: str) -> int:
        """The number of a tensor's elements."""
        return math.prod(self.shape(name))

    def norms(self, vectors: Array) -> Array:
        """The norm of each tensor, along a new last axis."""
        return norms(vectors, list(self.slices.values()))

    def abstract_tree(self, *, own_dtypes: bool = False) -> Any:
        """The Flax parameters without values. Every float is float64, unless `own_dtypes`."""
        shapes = [
            jax.ShapeDtypeStruct(leaf.shape, run_dtype(leaf, own_dtypes)) for leaf in self.leaves
        ]
        return jax.tree.unflatten(self.structure, shapes)


def run_dtype(leaf: Leaf, own_dtypes: bool = False) -> str:
    kept = ("int", "uint", "bool", *(NARROW_FLOATS if own_dtypes else ()))
    return leaf.dtype if leaf.dtype.startswith(kept) else "float64"


def make_space(pairing: Pairing, params: Any, leaves: Sequence[Leaf] | None = None) -> Space:
    """The space of the real leaves, or of `leaves` in their place."""
    if leaves is None:
        return Space(pairing, jax.tree.structure(params), pairing.leaves, pairing.blocks)
    # The sizes by which a layout reorders rows and columns suit only the real leaves.
    blocks = [block.as_stored() for block in resolve(leaves, pairing.layout)]
    return Space(pairing, jax.tree.structure(params), tuple(leaves), blocks)


@dataclass(frozen=True, eq=False)
class Representatives:
    """The tensors that get gradients and values of their own; each other tensor copies one.

    A run's vectors hold the representatives alone, laid end to end.
    """

    space: Space
    of: Mapping[str, str]
    """Each tensor's representative."""

    @staticmethod
    def by(space: Space, key: Callable[[str], Hashable]) -> "Representatives":
        """One for each value of `key` and each shape and form."""
        first: dict[Hashable, str] = {}
        of = {n: first.setdefault((key(n), space.shape(n), space.form(n)), n) for n in space.slices}
        return Representatives(space, of)

    @staticmethod
    def everyone(space: Space) -> "Representatives":
        return Representatives(space, {name: name for name in space.slices})

    def split(self, into: int) -> "Representatives":
        """Up to `into` more for each, among which the tensors that it stood for take turns."""
        turns = {
            first: itertools.chain([into], itertools.cycle(range(into))) for first in self.counts
        }
        return Representatives.by(self.space, lambda n: (self.of[n], next(turns[self.of[n]])))

    @property
    def is_everyone(self) -> bool:
        return len(self.counts) == len(self.of)

    @functools.cached_property
    def places(self) -> Array:
        """Where a run's vectors are in one of the whole space."""
        slices = map(self.space.slices.__getitem__, self.counts)
        return np.concatenate([np.arange(where.start, where.stop) for where in slices])

    @functools.cached_property
    def sources(self) -> Array:
        """For each element of the whole space, the one in a run's vectors that it copies."""
        return np.concatenate(list(map(self.positions, self.space.slices)))

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """How many tensors each stands for, itself included."""
        return Counter(self.of.values())

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        sizes = list(map(self.space.count, self.counts))
        return dict(zip(self.counts, consecutive(sizes), strict=True))

    @functools.cached_property
    def size(self) -> int:
        return sum(map(self.space.count, self.counts))

    def norms(self, vectors: Array) -> Array:
        """The norm of each representative, along a new last axis."""
        return norms(vectors, list(self.slices.values()))

    def global_norm(self, vectors: Array) -> Array:
        """The norm over the whole model, in which a representative counts once for each tensor."""
        return np.asarray(np.sqrt(self.norms(vectors) ** 2 @ list(self.counts.values())))

    def positions(self, name: str) -> Array:
        """Where the elements that a tensor copies are in a run's vectors."""
        where = self.slices[self.of[name]]
        return np.arange(where.start, where.stop)

    def leaf_positions(self) -> list[Array]:
        """For each Flax leaf, in its shape, where its elements are in a run's vectors."""
        found = [np.zeros(leaf.shape, int) for leaf in self.space.leaves]
        for block in self.space.all_blocks:
            if block.tensors and block.tensors[0].size:
                stack = np.stack([self.positions(t.name).reshape(t.shape) for t in block.tensors])
                for view, part in zip(block.views, block.from_logical(np, stack), strict=True):
                    found[view.index] = part
        return found
