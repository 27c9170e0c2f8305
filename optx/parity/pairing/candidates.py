"""The table of candidates: where in torch each Flax leaf could be, and which place is chosen.

`fits` lists the ways in which a leaf fits a tensor. The sources of evidence (`by_value`, `by_name`
and `by_use`) say which tensors to try and add to the costs, and `Table.choose` decides.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from optx.parity.arrays import Array
from optx.spec.layout import axes
from optx.spec.layout.blocks import Block, Leaf, View
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import Tensor

# What it costs for a leaf to fit a tensor in another way than the usual one.
UNIT_AXES = 0.05
"""Axes of length 1 are added or merged away."""
FORCED_AXES = 0.1
"""The usual orientation has another shape."""
PART = 0.3
"""The leaf is a part of a fused tensor."""
OTHER_AXES = 1.5

MOST_AXES = 5
"""The permutations of more axes are too many to try."""


class Part(NamedTuple):
    """The slice of a fused tensor that a leaf is."""

    axis: int
    start: int
    stop: int
    groups: int = 1
    """If the parts take turns, each group holds its share of this slice, in the same place."""


@dataclass(frozen=True)
class Placement:
    """Where a leaf is in torch: its stack axes, its orientation, and a tensor for each layer."""

    stack_axes: tuple[int, ...]
    merges: axes.Merges
    targets: tuple[str, ...]
    part: Part | None = None
    reorders: axes.Reorders = ()

    def view(self, leaf: Leaf) -> View:
        return View(0, leaf, self.stack_axes, self.merges, self.targets, None, self.reorders)

    def ordered_as(self, kernel: "Placement") -> "Placement":
        """A bias has its elements in the order of its kernel's outputs."""
        if self.part and kernel.part and self.part[1:3] == kernel.part[1:3]:
            return replace(self, part=self.part._replace(groups=kernel.part.groups))
        is_its_own = self.targets[0].removesuffix("bias") == kernel.targets[0].removesuffix(
            "weight"
        )
        outputs = [x._replace(axis=0) for x in kernel.reorders if x.axis == 1 and not x.is_reversed]
        if outputs and is_its_own and self.merges == axes.unchanged(1) and not self.part:
            return replace(self, reorders=tuple(outputs))
        return self

    def part_of(self, tensor: Array) -> Array:
        """What the leaf holds of one of its torch tensors."""
        if not self.part:
            return tensor
        axis, start, stop, groups = self.part
        rows = np.arange(tensor.shape[axis]).reshape(groups, -1)
        return tensor.take(rows[:, start // groups : stop // groups].ravel(), axis)

    def cut(self, leaf: Leaf, read: Callable[[str], Array]) -> Array:
        """The leaf's values, from the torch tensors that `read` returns by name."""
        layers = [self.part_of(read(name)) for name in self.targets]
        stack = np.stack(layers) if len(layers) > 1 else layers[0]
        return np.asarray(self.view(leaf).from_logical(stack))


Placements = dict[int, Placement]
"""By the index of the leaf."""


class Candidate(NamedTuple):
    """One row of the table. The lower its cost, the likelier it is."""

    leaf: int
    placement: Placement | None
    """None stands for a leaf that has no twin."""
    cost: float = 0.0
    suffices: bool = True
    """If not, it keeps other leaves from this place, but is too weak to be chosen itself."""


@dataclass
class Table:
    """The leaves and tensors that are to be paired, and what has been chosen so far."""

    views: Mapping[int, View]
    tensors: Mapping[str, Tensor]
    chosen: Placements = field(default_factory=dict)
    taken: dict[str, list[Part | None]] = field(default_factory=dict)
    """For each tensor, the parts that leaves have. None is the whole."""

    @property
    def open(self) -> list[View]:
        """The leaves that have no place yet."""
        return [view for index, view in self.views.items() if index not in self.chosen]

    def take(self, leaf: int, placement: Placement) -> None:
        self.chosen[leaf] = placement
        for name in placement.targets:
            self.taken.setdefault(name, []).append(placement.part)

    def is_free(self, placement: Placement) -> bool:
        parts = (part for name in placement.targets for part in self.taken.get(name, ()))
        return not any(_overlap(part, placement.part) for part in parts)

    def choose(self, candidates: Iterable[Candidate]) -> bool:
        """Give each leaf its cheapest free candidate, unless that is tied or another leaf wants it.

        Returns:
            Whether any leaf got a place.
        """
        cheapest: dict[int, list[tuple[Candidate, Placement]]] = {}
        wanted: dict[str, list[tuple[int, Part | None]]] = {}
        for candidate in ranked(candidates):
            if (placement := candidate.placement) and self.is_free(placement):
                own = cheapest.setdefault(candidate.leaf, [])
                if not own or candidate.cost == own[0][0].cost:
                    own.append((candidate, placement))
                    for name in placement.targets:
                        wanted.setdefault(name, []).append((candidate.leaf, placement.part))
        before = len(self.chosen)
        for leaf, ((candidate, placement), *ties) in cheapest.items():
            rivals = (part for n in placement.targets for other, part in wanted[n] if other != leaf)
            is_contested = ties or any(_overlap(part, placement.part) for part in rivals)
            if candidate.suffices and not is_contested:
                self.take(leaf, placement)
        return len(self.chosen) > before

    def complete(self) -> Placements:
        """What was chosen, without the parts of any fused tensor that they do not fill."""
        unfilled = {
            name
            for name, parts in self.taken.items()
            if parts[0]
            and sum(part.stop - part.start for part in parts if part)
            < self.tensors[name].shape[parts[0].axis]
        }
        return {
            leaf: x for leaf, x in sorted(self.chosen.items()) if unfilled.isdisjoint(x.targets)
        }


def ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.cost)


def _overlap(a: Part | None, b: Part | None) -> bool:
    if not a or not b or (a.axis, a.groups) != (b.axis, b.groups):
        return True
    return a.start < b.stop and b.start < a.stop


def placements_of(block: Block) -> Placements:
    """Where a layout puts each leaf of a block."""
    names, found, start = tuple(tensor.name for tensor in block.tensors), {}, 0
    for view in block.views:
        part = None
        if len(block.views) > 1:
            part = Part(view.output_axis, start, start + view.shape[view.output_axis], block.groups)
            start = part.stop
        found[view.index] = Placement(view.stack_axes, view.merges, names, part, view.reorders)
    return found


def stackings(view: View) -> dict[tuple[int, ...], tuple[int, ...]]:
    """The axes that could count a leaf's layers, each with the shape of that stack.

    Scanning puts layers on axis 0, or sometimes 1; stacked experts add another.
    """
    shape = view.leaf.shape
    options = [view.stack_axes] if view.stack_axes else [(), (0,), (1,), (0, 1)]
    return {x: tuple(shape[i] for i in x) for x in options if all(i < len(shape) for i in x)}


def layer_of(leaf: Leaf, stack_axes: tuple[int, ...]) -> Leaf:
    """One layer of a stack, without the names of its modules."""
    shape = tuple(size for axis, size in enumerate(leaf.shape) if axis not in stack_axes)
    return Leaf(leaf.path[-1:], shape, leaf.dtype)


def declared_axes(
    view: View, stack_axes: tuple[int, ...], name: str, hints: Lookup
) -> axes.Merges | None:
    """What the user's layout says of the leaf's axes, under its own name or the tensor's."""
    if view.declared and stack_axes == view.stack_axes:
        return view.merges
    return merges_in(hints.axes(name), len(view.leaf.shape) - len(stack_axes))


def as_declared(placement: Placement, view: View, block: Block, hints: Lookup) -> Placement:
    """With the order of elements that the user's layout gives the leaf, under either name."""
    reorders = view.reorders or axes.reorders_in(hints.axes(placement.targets[0]))
    part = placement.part and placement.part._replace(groups=block.groups)
    return replace(placement, part=part, reorders=reorders)


def merges_in(pattern: str | None, ndim: int) -> axes.Merges | None:
    """The meaning of an entry of `Layout.axes`, if it can apply to a layer of this rank."""
    if pattern is None:
        return None
    merges = axes.conv(ndim) if pattern == "conv" else axes.parse_pattern(pattern)
    return merges if sum(map(len, merges)) == ndim else None


def fits(
    leaf: Leaf,
    stack_axes: tuple[int, ...],
    targets: tuple[str, ...],
    tensor: Tensor,
    declared: axes.Merges | None,
    starts: Callable[[int, int], Iterable[int]],
) -> Iterator[tuple[float, Placement]]:
    """Each way in which the leaf's shape fits torch's, with its cost, the usual ones first.

    Args:
        leaf: The Flax leaf.
        stack_axes: Its axes that count layers.
        targets: The name of a tensor for each layer.
        tensor: The first of those. They all have its shape.
        declared: The only orientation to try, if there is one.
        starts: Where a part may start in a fused tensor, given its length and the tensor's.
    """
    # Without their names, all the layers of a model share one entry in the cache.
    kind = replace(tensor, name="", aliases=())
    for cost, merges, first in _orientations(layer_of(leaf, stack_axes), kind, declared):
        if first is None:
            yield cost, Placement(stack_axes, merges, targets)
            continue
        axis, rows = first.axis, first.stop
        for start in starts(rows, tensor.shape[axis]):
            if 0 <= start <= tensor.shape[axis] - rows:
                yield cost, Placement(stack_axes, merges, targets, Part(axis, start, start + rows))


def rearranged(
    placement: Placement, leaf: Leaf, tensor: Tensor, *, is_transposed: bool
) -> Iterator[Placement]:
    """The rarer places in the same tensor, where the leaf's elements are in another order."""
    shape = layer_of(leaf, placement.stack_axes).shape
    if part := placement.part:  # The parts take turns, as by head.
        common = math.gcd(part.start, part.stop, tensor.shape[part.axis])
        for groups in _divisors(common) if part.groups == 1 else ():
            yield replace(placement, part=part._replace(groups=groups))
    elif is_transposed:  # Flax mirrors the window.
        window = range(len(shape) - 2)
        yield replace(placement, reorders=tuple(axes.Reorder(i, is_reversed=True) for i in window))
    elif len(shape) == 2:  # Its input is a feature map, flattened with the channels last.
        for channels in _divisors(shape[0])[:-1]:
            yield replace(placement, reorders=(axes.Reorder(0, (-1, channels), (1, 0)),))


def with_outputs_reordered(placement: Placement, leaf: Leaf) -> Iterator[Placement]:
    """The same for a matrix's outputs: a feature map, or two or three parts that go by head."""
    shape = layer_of(leaf, placement.stack_axes).shape
    if len(shape) != 2 or placement.part or any(x.axis for x in placement.reorders):
        return
    ways = [axes.Reorder(1, (-1, channels), (1, 0)) for channels in _divisors(shape[1])[:-1]]
    for parts in (x for x in (3, 2) if not shape[1] % x):
        for heads in _divisors(shape[1] // parts)[:-1]:
            ways += [axes.Reorder(1, (*x, -1), (1, 0, 2)) for x in ((parts, heads), (heads, parts))]
    yield from (replace(placement, reorders=(*placement.reorders, x)) for x in dict.fromkeys(ways))


def _divisors(number: int) -> list[int]:
    return [x for x in range(2, number + 1) if not number % x]


def at(start: int) -> Callable[[int, int], list[int]]:
    """The `starts` of `fits`, where only one is possible."""
    return lambda rows, length: [start]


def conventional(layer: Leaf, target: Tensor) -> list[axes.Merges]:
    """The orientations that the two sides' kinds of module imply."""
    ndim = len(layer.shape)
    if not layer.is_kernel or ndim < 2:
        flatten = len(target.shape) == 1 and ndim > 1 and layer.key in ("bias", "scale")
        return [(tuple(range(ndim)),) if flatten else axes.unchanged(ndim)]
    if ndim == len(target.shape) == 3 and not target.is_convolution:
        # Experts, which models store with either side first.
        return [axes.conv(ndim), ((0,), (2,), (1,)), axes.unchanged(ndim)]
    if len(target.shape) != 2:
        return [axes.conv(ndim)]
    options = [axes.dense(ndim, inputs) for inputs in range(1, ndim)]
    return [option[::-1] for option in options] if target.fan_in_first else options


@functools.lru_cache(4096)
def _orientations(
    layer: Leaf, target: Tensor, declared: axes.Merges | None
) -> list[tuple[float, axes.Merges, Part | None]]:
    """Cost and merges; and for a layer that is smaller, the first part that it could be."""
    shape, size = layer.shape, math.prod(layer.shape)
    usual = conventional(layer, target) if declared is None else [declared]
    ranks = {len(target.shape), len(squeezed(target.shape))} if declared is None else set()
    others = [merges for rank in sorted(ranks) for merges in _regroupings(len(shape), rank)]
    found: dict[Hashable, tuple[float, axes.Merges, Part | None]] = {}
    for merges in sorted(
        usual + others, key=lambda x: (x not in usual, _merged(shape, x) != target.shape)
    ):
        sizes, part = _merged(shape, merges), None
        if size < target.size:
            axis = View(0, layer, (), merges, ("",)).output_axis
            rest, wanted = ((*x[:axis], *x[axis + 1 :]) for x in (sizes, target.shape))
            if not size or len(sizes) != len(target.shape) or rest != wanted:
                continue
            part, cost = Part(axis, 0, sizes[axis]), PART + (0 if merges in usual else OTHER_AXES)
        elif squeezed(sizes) != squeezed(target.shape) or (sizes and not target.shape):
            continue
        elif merges in usual:
            cost = 0 if sizes == target.shape else UNIT_AXES
        else:
            cost = OTHER_AXES if any(x[0] < FORCED_AXES for x in found.values()) else FORCED_AXES
        if not part and sizes != target.shape:
            merges = _with_unit_axes(merges, sizes, target.shape)
        found.setdefault((element_order(shape, merges), part), (cost, merges, part))
    return list(found.values())


def element_order(shape: tuple[int, ...], merges: axes.Merges) -> tuple[int, ...]:
    """The same for orientations that differ only in where the axes of length 1 go."""
    return tuple(axis for group in merges for axis in group if shape[axis] != 1)


def _regroupings(ndim: int, rank: int) -> Iterator[axes.Merges]:
    """Every way to permute `ndim` axes and merge them into `rank`."""
    if 0 < rank <= ndim <= MOST_AXES:
        for order in itertools.permutations(range(ndim)):
            for cuts in itertools.combinations(range(1, ndim), rank - 1):
                yield tuple(order[a:b] for a, b in itertools.pairwise((0, *cuts, ndim)))


def _with_unit_axes(
    merges: axes.Merges, sizes: Sequence[int], target: Sequence[int]
) -> axes.Merges:
    """Add, move or merge away axes of length 1, until `sizes` is the `target` shape."""
    long = (group for group, size in zip(merges, sizes, strict=True) if size != 1)
    spare = [group for group, size in zip(merges, sizes, strict=True) if size == 1]
    first, *rest = (next(long) if size != 1 else spare.pop(0) if spare else () for size in target)
    return ((*itertools.chain(*spare), *first), *rest)


def _merged(shape: tuple[int, ...], merges: axes.Merges) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis] for axis in group) for group in merges)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
