"""The places in a torch tensor that a leaf fits, and how unusual each would be."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from optx.parity.pairing.readings import (
    Reading,
    conventional,
    declared_axes,
    distinct,
    fitted,
    layer_shape,
    regroupings,
    squeezed,
    stackings,
)
from optx.spec.layout import axes
from optx.spec.layout.blocks import Leaf, View
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import Tensor

Claims = Mapping[str, Sequence[tuple[int, float]]]
"""For each tensor, the ranges of its rows that other leaves have. A whole one's is infinite."""

# These costs only order the search. Whether a pairing is right is settled by the outputs.
_PART = 0.3
_OTHER_STRIDE = 0.5
_OTHER_AXES = 1.5
_OTHER_STACKING = 2.0
_LONGEST_STRIDE = 8


def rows_of(leaf: Leaf, reading: Reading) -> tuple[int, float]:
    if reading.offset is None:
        return 0, math.inf
    view = reading.view(leaf)
    return reading.offset, reading.offset + view.shape[view.output_axis]


def is_free(leaf: Leaf, reading: Reading, claims: Claims) -> bool:
    start, end = rows_of(leaf, reading)
    return all(b <= start or end <= a for name in reading.targets for a, b in claims.get(name, ()))


class Placements:
    """Lists readings of a leaf.

    Attributes:
        interleaved: Whether to prefer that a stack holds every n-th layer, as one of a loop over
            pairs of layers does, to consecutive ones.
        could_interleave: Whether any stack so far could be read both ways.
    """

    def __init__(self, tensors: Mapping[str, Tensor], hints: Lookup, *, interleaved: bool) -> None:
        self._tensors, self._hints = tensors, hints
        self.interleaved, self.could_interleave = interleaved, False
        self._series = functools.cache(self._find_series)

    def of(
        self, view: View, name: str, claims: Claims, *, scanned: bool
    ) -> Iterator[tuple[float, Reading]]:
        """The free places for a leaf whose first layer is in the tensor of this name."""
        leaf, target = view.leaf, self._tensors[name]
        if _is_float(leaf.dtype) != _is_float(target.dtype):
            return
        for stack_axes in stackings(leaf, view.stack_axes):
            shape = layer_shape(leaf, stack_axes)
            if not 0 < math.prod(shape) <= target.size:
                continue
            stack_shape = tuple(leaf.shape[axis] for axis in stack_axes)
            if 1 in stack_shape and not (scanned or view.stack_axes):
                continue  # It says no more than merging that axis does.
            declared = declared_axes(self._hints, name, len(shape))
            if view.declared and stack_axes == view.stack_axes:
                declared = view.merges
            # The cache is shared by all the layers that differ only in their names.
            layer, kind = replace(leaf, path=leaf.path[-1:], shape=shape), _nameless(target)
            usual = view.stack_axes or bool(stack_axes) == scanned
            stacking = (0 if usual else _OTHER_STACKING) + _PART * sum(stack_axes)
            for cost, merges, part in _orientations(layer, kind, declared):
                offsets = _offsets(*part, claims.get(name, ())) if part else [None]
                for (extra, targets), offset in itertools.product(
                    self._series(name, stack_shape, scanned), offsets
                ):
                    reading = Reading(stack_axes, merges, targets, offset)
                    if is_free(leaf, reading, claims):
                        yield stacking + cost + extra, reading

    def _find_series(
        self, first: str, shape: tuple[int, ...], scanned: bool
    ) -> list[tuple[float, tuple[str, ...]]]:
        """The runs of tensors from `first` on whose names count up as a stack's layers do."""
        if math.prod(shape) == 1:
            return [(0.0, (first,))]
        parts = re.split(r"(\d+)", first)
        # A loop is over the outermost number, and a batch of experts over the innermost.
        # The number in `ln_1` or `fc2` is less likely to be counted than that in `layers.1`.
        positions = sorted(
            range(1, len(parts), 2)[:: 1 if scanned else -1],
            key=lambda position: parts[position - 1][-1:] not in ("", "."),
        )

        def run(counted: Sequence[int], lengths: Sequence[int], stride: int) -> tuple[str, ...]:
            names = []
            for steps in itertools.product(*map(range, lengths)):
                name = list(parts)
                for position, step in zip(counted, steps, strict=True):
                    name[position] = str(int(parts[position]) + step * stride)
                tensor = self._tensors.get("".join(name))
                if tensor is None or tensor.shape != self._tensors[first].shape:
                    return ()
                names.append(tensor.name)
            return tuple(names)

        grids = map(sorted, itertools.combinations(positions, len(shape))) if len(shape) > 1 else ()
        found = [names for counted in grids if (names := run(counted, shape, 1))]
        for position in positions:
            strides = range(1, _LONGEST_STRIDE + 1)
            runs = [names for s in strides if (names := run([position], [math.prod(shape)], s))]
            self.could_interleave = self.could_interleave or len(runs) > 1
            found += runs[::-1] if self.interleaved else runs
        return [(_OTHER_STRIDE * rank, names) for rank, names in enumerate(found)]


def _is_float(dtype: str) -> bool:
    return "float" in dtype


def _nameless(tensor: Tensor) -> Tensor:
    return Tensor("", tensor.shape, tensor.dtype, tensor.role, fan_in_first=tensor.fan_in_first)


@functools.lru_cache(4096)
def _orientations(
    layer: Leaf, target: Tensor, declared: axes.Merges | None
) -> list[tuple[float, axes.Merges, tuple[int, int] | None]]:
    """Cost and merges; and for a part of a fused tensor, its rows and those of the whole."""
    ndim = len(layer.shape)
    usual = conventional(layer, ndim, target) if declared is None else [declared]
    if math.prod(layer.shape) == target.size:
        best, others = fitted(layer.shape, usual, target.shape), []
        if declared is None:
            ranks = {len(target.shape), len(squeezed(target.shape))}
            others = [merges for rank in sorted(ranks) for merges in regroupings(ndim, rank)]
        every = fitted(layer.shape, [*best, *others], target.shape)
        return [
            (0 if merges in best or not best else _OTHER_AXES, merges, None) for merges in every
        ]
    if declared is None and ndim == 2 and not layer.is_kernel:
        usual = [*usual, axes.conv(ndim)]
    parts: list[tuple[float, axes.Merges, tuple[int, int] | None]] = []
    for merges in distinct(layer.shape, usual):
        view = View(0, layer, (), merges, ("",))
        axis = view.output_axis
        if view.shape and len(view.shape) == len(target.shape):
            widened = (*view.shape[:axis], target.shape[axis], *view.shape[axis + 1 :])
            if widened == target.shape:
                parts.append((_PART, merges, (view.shape[axis], target.shape[axis])))
    return parts


def _offsets(rows: int, length: int, claimed: Sequence[tuple[int, float]]) -> list[int | None]:
    """Where a part may start: a few parts from either end, or beside one that is known."""
    starts = {*(n * rows for n in range(6)), length - rows, length - 2 * rows}
    starts |= {int(x) for a, b in claimed if b < math.inf for x in (b, a - rows)}
    return [start for start in sorted(starts) if 0 <= start <= length - rows]
