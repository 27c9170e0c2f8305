"""The einops patterns that only permute and merge, and so can be undone."""

import functools
import re
from string import ascii_lowercase

from optx.spec import checks
from optx.spec.errors import OptxError

Merges = tuple[tuple[int, ...], ...]
"""For each axis of the result, the axes of the input that it merges; none if it is a new one."""

_SIDE = re.compile(r"(\s*(\w+\b|\((\s*\w+\b)*\s*\)))*\s*")


def parse_pattern(pattern: object) -> Merges:
    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise checks.refuse("axes", pattern, "'conv' or a pattern such as 'i h d -> (h d) i'")
    return _parse(pattern)


@functools.cache
def _parse(pattern: str) -> Merges:
    left, right = pattern.split("->")
    names = left.split()
    groups = [group.strip("()").split() for group in re.findall(r"\([^)]*\)|\w+", right)]
    used = sorted(name for group in groups for name in group)
    if not _SIDE.fullmatch(right) or used != sorted(set(names)) or len(used) != len(names):
        raise OptxError(
            f"axes pattern {pattern!r} may only permute and merge: "
            "name each axis once on each side, with parentheses on the right alone"
        )
    return tuple(tuple(names.index(name) for name in group) for group in groups)


def named_output(pattern: str | None) -> int | None:
    """The axis of the leaf that a pattern calls `o`, for its outputs."""
    names = (pattern or "").partition("->")[0].split()
    return names.index("o") if "o" in names else None


def format_pattern(merges: Merges, output: int | None = None, *, in_full: bool = False) -> str:
    """The inverse of `parse_pattern`. The axis `output` is called `o`.

    A convolution's pattern is `"conv"`, unless it is wanted `in_full`.
    """
    ndim = sum(map(len, merges))
    if not in_full and ndim > 2 and merges == conv(ndim):
        return "conv"
    letters = ascii_lowercase.replace("o", "")
    names = ["o" if axis == output else letters[axis] for axis in range(ndim)]
    groups = [" ".join(names[axis] for axis in group) for group in merges]
    right = " ".join(group if len(group) == 1 else f"({group})" for group in groups)
    return f"{' '.join(names)} -> {right}"


def unchanged(ndim: int) -> Merges:
    return tuple((axis,) for axis in range(ndim))


def conv(ndim: int) -> Merges:
    """`(*window, in, out) -> (out, in, *window)`. A bias has nothing to move."""
    return ((ndim - 1,), (ndim - 2,), *unchanged(ndim - 2)) if ndim > 1 else unchanged(ndim)


def dense(ndim: int, inputs: int) -> Merges:
    """`(*in, *out) -> (out, in)`, where the first `inputs` axes are the input's."""
    return (tuple(range(inputs, ndim)), tuple(range(inputs)))
