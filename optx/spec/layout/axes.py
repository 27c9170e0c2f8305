"""The einops patterns that permute and merge axes, or reorder the elements along one."""

import functools
import math
import re
from itertools import groupby
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optx.spec import checks
from optx.spec.errors import OptxError

Merges = tuple[tuple[int, ...], ...]
"""For each axis of the result, the axes of the input that it merges; none if it is a new one."""

_LEFT = re.compile(r"(\s*(\w+\b|\((\s*\w+\b(=[1-9]\d*\b)?)+\s*\)))*\s*")
_RIGHT = re.compile(r"(\s*(-?\w+\b|\((\s*-?\w+\b)*\s*\)))*\s*")


class Reorder(NamedTuple):
    """Another order for the elements along one axis: it is split and permuted, or reversed."""

    axis: int
    sizes: tuple[int, ...] = (-1,)
    """Of the parts that it is split into. The one that is -1 takes what is left."""
    order: tuple[int, ...] = (0,)
    is_reversed: bool = False

    def positions(self, length: int) -> NDArray[Any]:
        """For each element in the new order, its place in the old one."""
        if length == 1:  # A mean over this axis.
            return np.arange(1)
        given = math.prod(size for size in self.sizes if size > 0)
        if length % given or (-1 not in self.sizes and given != length):
            raise OptxError(f"axes cannot split an axis of length {length} by the factor {given}")
        positions = np.arange(length).reshape(self.sizes).transpose(self.order).ravel()
        return positions[::-1] if self.is_reversed else positions


Reorders = tuple[Reorder, ...]


def parse_pattern(pattern: object) -> Merges:
    """Validate an entry of `Layout.axes`, and return how it permutes and merges the axes."""
    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise checks.refuse("axes", pattern, "'conv' or a pattern such as 'i h d -> (h d) i'")
    return _parse(pattern)[0]


def reorders_in(pattern: str | None) -> Reorders:
    """What an entry of `Layout.axes` does to single axes before it merges them."""
    return () if pattern in (None, "conv") else _parse(pattern)[1]


def _groups(side: str) -> list[list[str]]:
    return [group.strip("()").split() for group in re.findall(r"\([^)]*\)|-?\w+", side)]


@functools.cache
def _parse(pattern: str) -> tuple[Merges, Reorders]:
    def refusal(rule: str) -> OptxError:
        return OptxError(f"axes pattern {pattern!r} {rule}")

    left, right = pattern.split("->")
    sized = [[part.partition("=") for part in axis] for axis in _groups(left)]
    parts = [[name for name, _, _ in axis] for axis in sized]
    groups = [[name.lstrip("-") for name in group] for group in _groups(right)]
    axis_of = {name: axis for axis, names in enumerate(parts) for name in names}
    used = [name for group in groups for name in group]
    is_valid = _LEFT.fullmatch(left) and _RIGHT.fullmatch(right)
    if not is_valid or sorted(used) != sorted(axis_of) or len(used) != sum(map(len, parts)):
        raise refusal("must name each axis once on each side, as in 'i h d -> (h d) i'")
    merges = tuple(
        tuple(x for x, _ in groupby(axis_of[name] for name in group)) for group in groups
    )
    if sum(map(len, merges)) != len(parts):
        raise refusal("must merge the parts of a split axis again, as in '(s c=4) o -> o (c s)'")
    backwards, reorders = set(re.findall(r"-(\w+)", right)), []
    for axis, names in enumerate(parts):
        sizes = tuple(int(size or -1) for _, _, size in sized[axis])
        if sizes.count(-1) > 1:
            raise refusal("must give the size of all parts of a split axis but one, as in (s c=4)")
        if names[1:] and backwards.intersection(names):
            raise refusal("may reverse only an axis that is not split")
        order = tuple(names.index(name) for name in used if name in names)
        if order != tuple(sorted(order)) or names[0] in backwards:
            reorders.append(Reorder(axis, sizes, order, names[0] in backwards))
    return merges, tuple(reorders)


def named_output(pattern: str | None) -> int | None:
    """The axis of the leaf that a pattern calls `o`, for its outputs."""
    names = _groups((pattern or "").partition("->")[0])
    return names.index(["o"]) if ["o"] in names else None


def format_pattern(
    merges: Merges, output: int | None = None, *, in_full: bool = False, reorders: Reorders = ()
) -> str:
    """The inverse of `parse_pattern`. The axis `output` is called `o`.

    A convolution's pattern is `"conv"`, unless it is wanted `in_full`.
    """
    ndim = sum(map(len, merges))
    if not in_full and not reorders and ndim > 2 and merges == conv(ndim):
        return "conv"
    letters = ascii_lowercase.replace("o", "")
    left = ["o" if axis == output else letters[axis] for axis in range(ndim)]
    right = [[name] for name in left]
    for axis, sizes, order, is_reversed in reorders:
        if is_reversed:
            right[axis] = [f"-{left[axis]}"]
            continue
        parts = [f"{left[axis]}{number}" for number in range(len(sizes))]
        right[axis] = [parts[number] for number in order]
        left[axis] = _group([x if n < 0 else f"{x}={n}" for x, n in zip(parts, sizes, strict=True)])
    groups = (_group([name for axis in group for name in right[axis]]) for group in merges)
    return f"{' '.join(left)} -> {' '.join(groups)}"


def _group(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"({' '.join(names)})"


def unchanged(ndim: int) -> Merges:
    return tuple((axis,) for axis in range(ndim))


def conv(ndim: int) -> Merges:
    """`(*window, in, out) -> (out, in, *window)`. A bias has nothing to move."""
    return ((ndim - 1,), (ndim - 2,), *unchanged(ndim - 2)) if ndim > 1 else unchanged(ndim)


def dense(ndim: int, inputs: int) -> Merges:
    """`(*in, *out) -> (out, in)`, where the first `inputs` axes are the input's."""
    return (tuple(range(inputs, ndim)), tuple(range(inputs)))
