"""The ways in which a Flax leaf could be one or more torch tensors."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.spec.layout import axes
from optx.spec.layout.blocks import Block, Leaf, View
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import Tensor

_MOST_AXES = 5


@dataclass(frozen=True)
class Reading:
    """A leaf's stack axes and orientation, and the torch name of each of its layers."""

    stack_axes: tuple[int, ...]
    merges: axes.Merges
    targets: tuple[str, ...]
    offset: int | None = None
    """Where it starts, if it is part of a fused tensor."""

    def view(self, leaf: Leaf) -> View:
        return View(0, leaf, self.stack_axes, self.merges, self.targets)

    def cut(self, leaf: Leaf, read: Callable[[str], Array]) -> Array:
        """The leaf's values, from the torch tensors that `read` returns."""
        view, layers = self.view(leaf), [read(name) for name in self.targets]
        if self.offset is not None:
            rows = range(self.offset, self.offset + view.shape[view.output_axis])
            layers = [layer.take(rows, view.output_axis) for layer in layers]
        return np.asarray(view.from_logical(np.stack(layers)))


Readings = dict[int, Reading]
"""By the index of the leaf."""


def targets_of(readings: Readings) -> set[str]:
    return {name for reading in readings.values() for name in reading.targets}


def readings_of(block: Block) -> Iterator[tuple[int, Reading]]:
    """What a layout makes of each leaf of a block."""
    names, offset = tuple(tensor.name for tensor in block.tensors), 0
    for view in block.views:
        fused = len(block.views) > 1
        yield view.index, Reading(view.stack_axes, view.merges, names, offset if fused else None)
        offset += view.shape[view.output_axis] if fused else 0


def stackings(leaf: Leaf, declared: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Scanning puts layers on axis 0, or sometimes 1; stacked experts add another."""
    options = [declared] if declared else [(), (0,), (1,), (0, 1)]
    return [option for option in options if all(axis < len(leaf.shape) for axis in option)]


def layer_shape(leaf: Leaf, stack_axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(leaf.shape) if axis not in stack_axes)


def merged(shape: tuple[int, ...], merges: axes.Merges) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis] for axis in group) for group in merges)


def conventional(leaf: Leaf, ndim: int, target: Tensor) -> list[axes.Merges]:
    """The orientations that the two sides' kinds of module imply."""
    if not leaf.is_kernel or ndim < 2:
        flatten = len(target.shape) == 1 and ndim > 1 and leaf.key in ("bias", "scale")
        return [(tuple(range(ndim)),) if flatten else axes.unchanged(ndim)]
    if ndim == len(target.shape) == 3 and not target.is_convolution:
        # Experts, which models store with either side first.
        return [axes.conv(ndim), ((0,), (2,), (1,)), axes.unchanged(ndim)]
    if len(target.shape) != 2:
        return [axes.conv(ndim)]
    options = [axes.dense(ndim, inputs) for inputs in range(1, ndim)]
    return [option[::-1] for option in options] if target.fan_in_first else options


def orientations(leaf: Leaf, ndim: int, target: Tensor) -> Iterator[axes.Merges]:
    """Every way to permute and merge the axes into the target's rank, the usual ones first."""
    yield from conventional(leaf, ndim, target)
    yield from regroupings(ndim, len(target.shape))


def regroupings(ndim: int, rank: int) -> Iterator[axes.Merges]:
    """Every way to permute `ndim` axes and merge them into `rank`."""
    if 0 < rank <= ndim <= _MOST_AXES:
        for order in itertools.permutations(range(ndim)):
            for cuts in itertools.combinations(range(1, ndim), rank - 1):
                yield tuple(order[a:b] for a, b in itertools.pairwise((0, *cuts, ndim)))


def fitted(
    shape: tuple[int, ...], options: Iterable[axes.Merges], target: tuple[int, ...]
) -> list[axes.Merges]:
    """The options that give the target's shape if axes of length 1 are added or merged away."""
    found = []
    for merges in sorted(options, key=lambda merges: merged(shape, merges) != target):
        sizes = merged(shape, merges)
        if sizes != target:
            if not target or squeezed(sizes) != squeezed(target):
                continue
            long = (group for group, size in zip(merges, sizes, strict=True) if size != 1)
            spare = [group for group, size in zip(merges, sizes, strict=True) if size == 1]
            first, *rest = (
                next(long) if size != 1 else spare.pop(0) if spare else () for size in target
            )
            merges = ((*itertools.chain(*spare), *first), *rest)
        found.append(merges)
    return distinct(shape, found)


def distinct(shape: tuple[int, ...], options: Iterable[axes.Merges]) -> list[axes.Merges]:
    """Keep the first of the options that differ only in where an axis of length 1 goes."""
    found: dict[Hashable, axes.Merges] = {}
    for merges in options:
        order = tuple(axis for group in merges for axis in group if shape[axis] != 1)
        found.setdefault((order, merged(shape, merges)), merges)
    return list(found.values())


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def declared_axes(hints: Lookup, name: str, ndim: int) -> axes.Merges | None:
    """What the user's layout says of a tensor's axes, if that can apply to a leaf of this rank."""
    pattern = hints.axes(name)
    if pattern is None:
        return None
    merges = axes.conv(ndim) if pattern == "conv" else axes.parse_pattern(pattern)
    return merges if sum(map(len, merges)) == ndim else None


def whole_tensors_only(
    readings: Readings, leaves: Sequence[Leaf], tensors: Mapping[str, Tensor]
) -> Readings:
    """Drop the leaves of any torch tensor that they do not fill exactly once."""
    claims: dict[str, list[tuple[int, int, int]]] = {}
    for index, reading in readings.items():
        view = reading.view(leaves[index])
        rows = view.shape[view.output_axis] if view.shape else 1
        for name in reading.targets:
            total = tensors[name].shape[view.output_axis] if view.shape else 1
            claims.setdefault(name, []).append((reading.offset or 0, rows, total))
    filled = set()
    for name, parts in claims.items():
        starts = [start for start, _, _ in sorted(parts)] + [parts[0][2]]
        if starts == [0] + [start + rows for start, rows, _ in sorted(parts)]:
            filled.add(name)
    return {index: r for index, r in readings.items() if filled.issuperset(r.targets)}
