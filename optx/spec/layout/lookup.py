"""Find the entries of a `Layout` that apply to a name, without trying every one.

A layout may have an entry for each of thousands of tensors.
"""

import itertools
import re
from collections.abc import Iterable

from optx.spec import patterns
from optx.spec.layout import Layout

_LITERAL_START = re.compile(r"\^((?:(?:\w|\\\.)(?![?*{]))*)[^|]*")


class _Patterns:
    """Regular expressions in order, indexed by the text that a match must start with."""

    def __init__(self, sources: Iterable[str]) -> None:
        self.sources = list(sources)
        self._by_start: dict[str, list[int]] = {}
        for position, pattern in enumerate(self.sources):
            anchored = _LITERAL_START.fullmatch(pattern)
            start = anchored[1].replace("\\", "") if anchored else ""
            self._by_start.setdefault(start, []).append(position)
        self._lengths = {len(start) for start in self._by_start}

    def first(self, name: str, start: int = 0) -> int | None:
        """The position of the first pattern, from `start` on, that is found in the name."""
        possible = {
            p for n in self._lengths for p in self._by_start.get(name[:n], ()) if p >= start
        }
        return next((p for p in sorted(possible) if patterns.search(self.sources[p], name)), None)


class Lookup:
    """What a layout's `rename`, `axes` and `fused` say of a name."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._renames, self._axes = _Patterns(layout.rename), _Patterns(layout.axes)
        self._parts: dict[str, tuple[int, int, str]] = {}
        for order, (whole, parts) in enumerate(layout.fused.items()):
            for position, part in enumerate(parts):
                self._parts.setdefault(part, (order, position, whole))

    def renamed(self, name: str) -> str:
        position = self._renames.first(name)
        while position is not None:
            pattern = self._renames.sources[position]
            name = patterns.sub(pattern, self.layout.rename[pattern], name)
            position = self._renames.first(name, position + 1)
        return name

    def axes(self, name: str) -> str | None:
        position = self._axes.first(name)
        return None if position is None else self.layout.axes[self._axes.sources[position]]

    def fusion(self, name: str) -> tuple[str, str, int] | None:
        """The fused name, its key in the layout, and this part's position."""
        if not self._parts:
            return None
        components = name.split(".")
        spans = itertools.combinations(range(len(components) + 1), 2)
        parts = {".".join(components[start:end]) for start, end in spans} & self._parts.keys()
        if not parts:
            return None
        part = min(parts, key=self._parts.__getitem__)
        _, position, whole = self._parts[part]
        return replace_components(name, part, whole), whole, position


def replace_components(name: str, old: str, new: str) -> str:
    """Replace the last run of whole components that reads `old`, if there is one."""
    before, found, after = f".{name}.".rpartition(f".{old}.")
    return f"{before}.{new}.{after}"[1:-1] if found else name
