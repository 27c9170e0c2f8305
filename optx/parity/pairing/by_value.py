"""Pair leaves with torch tensors by their values, where the weights were copied across."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.readings import Reading, layer_shape, merged, orientations, stackings
from optx.spec.layout.blocks import Leaf, View
from optx.spec.tensors import Tensor


def same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.array_equal(_single(a), _single(b))


def _single(x: Array) -> Array:
    return x.astype(np.float32, copy=False)


def _fingerprint(x: Array, axis: Any = None) -> Any:
    """The same for any permutation, and additive over the parts of a tensor."""
    return _single(x).view(np.uint32).sum(axis, dtype=np.uint64)


class ValueIndex:
    """Finds the torch tensor, or the part of one, that holds given values."""

    def __init__(self, tensors: Mapping[str, Tensor], read: Callable[[str], Array]) -> None:
        self.tensors, self.read = tensors, read
        self.wholes: dict[tuple[int, int], list[str]] = {}
        for name, tensor in tensors.items():
            self.wholes.setdefault((tensor.size, int(_fingerprint(read(name)))), []).append(name)
        self._running = functools.cache(self._running_fingerprints)

    def _running_fingerprints(self, name: str, axis: int) -> Array:
        x = self.read(name)
        rows = _fingerprint(x, tuple(other for other in range(x.ndim) if other != axis))
        return np.concatenate([np.zeros(1, np.uint64), np.cumsum(rows)])

    def _places(self, x: Array) -> Iterator[tuple[str, int, int | None]]:
        """Name, axis and offset of whatever has the fingerprint of `x`."""
        fingerprint = _fingerprint(x)
        yield from ((name, 0, None) for name in self.wholes.get((x.size, int(fingerprint)), ()))
        for name, tensor in self.tensors.items():
            if x.size < tensor.size <= 64 * x.size:
                for axis, length in enumerate(tensor.shape[:2]):
                    rows, rest = divmod(x.size * length, tensor.size)
                    if not rest:
                        running = self._running(name, axis)
                        offsets = np.flatnonzero(running[rows:] - running[:-rows] == fingerprint)
                        yield from ((name, axis, int(offset)) for offset in offsets)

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
        return found[0] if len(found) == 1 else None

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
