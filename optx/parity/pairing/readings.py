"""The ways in which a Flax leaf could be one or more torch tensors."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from optx.spec.layout import axes
from optx.spec.layout.blocks import Block, Leaf, View
from optx.spec.tensors import Tensor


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
    if not leaf.is_kernel:
        flatten = len(target.shape) == 1 and ndim > 1 and leaf.key in ("bias", "scale")
        return [(tuple(range(ndim)),) if flatten else axes.unchanged(ndim)]
    if len(target.shape) != 2:
        return [axes.conv(ndim)]
    options = [axes.dense(ndim, inputs) for inputs in range(1, ndim)]
    return [option[::-1] for option in options] if target.fan_in_first else options


def orientations(leaf: Leaf, ndim: int, target: Tensor) -> Iterator[axes.Merges]:
    """Every way to permute and merge the axes into the target's rank, the usual ones first."""
    yield from conventional(leaf, ndim, target)
    if 0 < len(target.shape) <= ndim <= 5:
        for order in itertools.permutations(range(ndim)):
            for cuts in itertools.combinations(range(1, ndim), len(target.shape) - 1):
                yield tuple(order[a:b] for a, b in itertools.pairwise((0, *cuts, ndim)))
