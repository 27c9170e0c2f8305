"""Pair leaves with torch tensors by their values, where the weights were copied across."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.readings import Reading, layer_shape, merged, orientations, stackings
from optx.spec.layout.blocks import Leaf, View
from optx.spec.tensors import Tensor

_MOST_PARTS = 64
_TILE = 256


def same(a: Array, b: Array) -> bool:
    """Matrices are compared in tiles that fit the cache, since one is usually transposed."""
    cuts = ([slice(i, i + _TILE) for i in range(0, n, _TILE)] for n in a.shape)
    tiles = itertools.product(*cuts) if a.ndim == 2 else [()]
    return a.shape == b.shape and all(np.array_equal(_single(a[t]), _single(b[t])) for t in tiles)


def _single(x: Array) -> Array:
    return x.astype(np.float32, copy=False)


def fingerprint(x: Array, axis: Any = None) -> Any:
    """The same for any permutation, and additive over the parts of a tensor."""
    return _single(x).view(np.uint32).sum(axis, dtype=np.uint64)


class ValueIndex:
    """Finds the torch tensor, or the part of one, that holds given values."""

    def __init__(self, tensors: Mapping[str, Tensor], read: Callable[[str], Array]) -> None:
        self.tensors, self.read = tensors, read
        self._wholes: dict[tuple[int, int], list[str]] = {}
        self._by_row_size: dict[int, list[tuple[str, int]]] = {}
        for name, tensor in tensors.items():
            self._wholes.setdefault((tensor.size, int(fingerprint(read(name)))), []).append(name)
            for axis, length in enumerate(tensor.shape[:2] if tensor.size else ()):
                self._by_row_size.setdefault(tensor.size // length, []).append((name, axis))
        self._running = functools.cache(self._running_fingerprints)
        self._windows = functools.cache(self._sorted_windows)

    def _running_fingerprints(self, name: str, axis: int) -> Array:
        x = self.read(name)
        rows = fingerprint(x, tuple(other for other in range(x.ndim) if other != axis))
        return np.concatenate([np.zeros(1, np.uint64), np.cumsum(rows)])

    def _sorted_windows(self, row_size: int, rows: int) -> Array:
        """For every run of so many rows: its fingerprint, whose it is, and its offset."""
        windows = [np.zeros((3, 0), np.uint64)]
        for owner, (name, axis) in enumerate(self._by_row_size[row_size]):
            if rows < self.tensors[name].shape[axis] <= _MOST_PARTS * rows:
                running = self._running(name, axis)
                sums = running[rows:] - running[:-rows]
                offsets = np.arange(len(sums), dtype=np.uint64)
                windows.append(np.stack([sums, np.full_like(sums, owner), offsets]))
        joined = np.concatenate(windows, axis=1)
        return np.ascontiguousarray(joined[:, joined[0].argsort()])

    def _places(self, x: Array) -> Iterator[tuple[str, int, int | None]]:
        """Name, axis and offset of the tensors, or else the parts, with the fingerprint of `x`."""
        wanted = fingerprint(x)
        wholes = self._wholes.get((x.size, int(wanted)), [])
        if wholes or not x.ndim:  # A scalar has no axis to be fused along.
            yield from ((name, 0, None) for name in wholes)
            return
        groups = (itertools.combinations(x.shape, count) for count in range(x.ndim + 1))
        for row_size in set(map(math.prod, itertools.chain(*groups))) & self._by_row_size.keys():
            sums, owners, offsets = self._windows(row_size, x.size // row_size)
            for i in range(sums.searchsorted(wanted), sums.searchsorted(wanted, "right")):
                name, axis = self._by_row_size[row_size][owners[i]]
                yield name, axis, int(offsets[i])

    def _find(self, leaf: Leaf, x: Array) -> Reading | None:
        """The one place that holds `x`. Constants and repeated values tell nothing."""
        if not x.size or (x.size > 1 and x.min() == x.max()):
            return None
        found = []
        for name, axis, offset in self._places(x):
            target = self.read(name)
            if offset is not None:
                rows = x.size * target.shape[axis] // target.size
                target = target.take(range(offset, offset + rows), axis)
            for merges in orientations(leaf, x.ndim, self.tensors[name]):
                view = View(0, Leaf(leaf.path, x.shape, leaf.dtype), (), merges, (name,))
                joins = offset is None or view.output_axis == axis
                if (
                    joins
                    and merged(x.shape, merges) == target.shape
                    and same(view.to_logical(x)[0], target)
                ):
                    found.append(Reading((), merges, (name,), offset))
                    break
            if len(found) > 1:  # A common value, such as 0, is in a great many places.
                return None
        return found[0] if found else None

    def reading(self, leaf: Leaf, array: Array, declared: tuple[int, ...]) -> Reading | None:
        for stack_axes in stackings(leaf, declared):
            count = math.prod(leaf.shape[axis] for axis in stack_axes)
            if not 0 < count <= len(self.tensors):
                continue
            stack = np.moveaxis(array, stack_axes, range(len(stack_axes)))
            layers: list[Reading] = []
            for x in stack.reshape(count, *layer_shape(leaf, stack_axes)):
                found = self._find(leaf, np.asarray(x))
                first = layers[0] if layers else found
                if (
                    not found
                    or not first
                    or (found.merges, found.offset) != (first.merges, first.offset)
                ):
                    break
                layers.append(found)
            else:
                targets = tuple(layer.targets[0] for layer in layers)
                if len(set(targets)) == count:
                    return Reading(stack_axes, layers[0].merges, targets, layers[0].offset)
        return None
