"""The parameters that the check runs on, as one float64 vector, and the sides that step them."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.matching import Pairing
from optx.spec.layout.blocks import Block, Leaf
from optx.spec.tensors import Form

NARROW_FLOATS = ("bfloat16", "float16", "float32")
"""Those below float64 that parameters are trained in."""
_CHUNK_ELEMENTS, _LONGEST_CHUNK = 1 << 18, 256


def steps_at_once(size: int) -> int:
    """How many steps' vectors of this size to hold at a time."""
    return min(max(_CHUNK_ELEMENTS // size, 1), _LONGEST_CHUNK)


def consecutive(sizes: Sequence[int]) -> list[slice]:
    """Slices of these lengths, laid end to end."""
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def norms(vectors: Array, slices: Sequence[slice]) -> Array:
    """The norm of each of some consecutive, non-empty slices of the last axis."""
    return np.asarray(np.sqrt(np.add.reduceat(vectors * vectors, [s.start for s in slices], -1)))


@dataclass(frozen=True)
class Space:
    """The logical tensors that have any elements, laid end to end, in real or in proxy shapes."""

    pairing: Pairing
    structure: Any
    """That of the Flax tree."""
    leaves: tuple[Leaf, ...]
    """The Flax leaves, in the shapes that are run."""
    all_blocks: list[Block]

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        """The block of each logical tensor."""
        return {t.name: block for block in self.all_blocks for t in block.tensors if t.size}

    @functools.cached_property
    def everyone(self) -> "Representatives":
        """Each tensor as its own representative."""
        return Representatives(self, {name: name for name in self.blocks})

    @property
    def slices(self) -> dict[str, slice]:
        return self.everyone.slices

    @property
    def size(self) -> int:
        return self.everyone.size

    def shape(self, name: str) -> tuple[int, ...]:
        return self.blocks[name].shape

    def form(self, name: str) -> Form:
        """How a tensor is made of matrices. Its torch module tells that best."""
        tensors = self.pairing.tensors
        return (tensors.get(name) or self.blocks[name].tensors[0]).form

    def count(self, name: str) -> int:
        """The number of a tensor's elements."""
        return math.prod(self.shape(name))

    def abstract_tree(self, *, own_dtypes: bool = False) -> Any:
        """The Flax parameters without values. Every float is float64, unless `own_dtypes`."""
        shapes = [
            jax.ShapeDtypeStruct(leaf.shape, run_dtype(leaf, own_dtypes)) for leaf in self.leaves
        ]
        return jax.tree.unflatten(self.structure, shapes)


def run_dtype(leaf: Leaf, own_dtypes: bool = False) -> str:
    """The dtype in which a leaf is run."""
    kept = ("int", "uint", "bool", *(NARROW_FLOATS if own_dtypes else ()))
    return leaf.dtype if leaf.dtype.startswith(kept) else "float64"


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

    def split(self, into: int) -> "Representatives":
        """Up to `into` more for each, among which the tensors that it stood for take turns."""
        turns = {
            first: itertools.chain([into], itertools.cycle(range(into))) for first in self.counts
        }
        return Representatives.by(self.space, lambda n: (self.of[n], next(turns[self.of[n]])))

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


class HeldRun(NamedTuple):
    """A run in which the parameters are held still.

    Attributes:
        places: Where each tensor is in an update.
        advance: Takes the representatives' gradients for the next steps, and returns an update for
            each step.
    """

    places: Mapping[str, slice]
    advance: Callable[[Array], Array]


class Side(ABC):
    """The torch set-up or the Optax chain, as a black box."""

    label: str
    space: Space

    @abstractmethod
    def hold(self, tensors: Representatives, values: Array) -> HeldRun:
        """Start a run from a fresh state, in which the representatives stay at `values`."""

    def respond(self, grads: Array, values: Array, tensors: Representatives | None = None) -> Array:
        """The updates of the whole space in the first steps, with the parameters held still.

        Args:
            grads: A row for each step.
            values: The parameters.
            tensors: Those that `grads` and `values` hold. By default they hold all.
        """
        run = self.hold(tensors or self.space.everyone, values)
        updates = run.advance(grads)
        return np.concatenate([updates[:, run.places[name]] for name in self.space.slices], axis=1)
