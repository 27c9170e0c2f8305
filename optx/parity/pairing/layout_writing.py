"""Write down pairs of leaves and torch names as a `Layout` that a person can read."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optx.parity.pairing.readings import Reading, readings_of
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, axes
from optx.spec.layout.blocks import Leaf, resolve, view_of
from optx.spec.layout.lookup import Lookup

Readings = Mapping[int, Reading]


def spell(leaves: Sequence[Leaf], readings: Readings, base: Layout) -> Layout:
    """`base`, extended until it yields `readings`: in short rules, or else name by name."""
    if _yields(base, leaves, readings):
        return base
    for exact in (False, True):
        layout = _extend(leaves, readings, base, exact)
        if _yields(layout, leaves, readings):
            return layout
    raise OptxError("the parameters pair up in a way that no Layout can say: pass layout=")


def _yields(layout: Layout, leaves: Sequence[Leaf], readings: Readings) -> bool:
    try:
        blocks = resolve(leaves, layout)
    except OptxError:
        return False
    return all(readings.get(i, got) == got for block in blocks for i, got in readings_of(block))


def _extend(leaves: Sequence[Leaf], readings: Readings, base: Layout, exact: bool) -> Layout:
    layout = replace(base, stacked={**base.stacked, **_stacked(leaves, readings, base, exact)})
    lookup = Lookup(replace(layout, axes={}))
    views = {index: view_of(index, leaves[index], lookup) for index in readings}
    wanted, fused = _fused(leaves, readings, exact)
    pairs = {
        current: target
        for index, view in views.items()
        for current, target in zip(view.names, wanted[index], strict=False)
    }
    patterns = {}
    for index, reading in readings.items():
        if reading.merges != views[index].merges:
            for name in wanted[index]:
                regex = (
                    re.escape(name)
                    if exact
                    else re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name))
                )
                patterns[f"^{regex}$"] = axes.format_pattern(reading.merges)
    rename = _one_by_one(pairs) if exact else _short_rules(pairs)
    return replace(
        layout, rename={**base.rename, **rename}, axes=patterns or base.axes, fused=fused
    )


def _stacked(
    leaves: Sequence[Leaf], readings: Readings, base: Layout, exact: bool
) -> dict[str, int]:
    """For each new stack, a module whose leaves all share it."""
    stacked = {}
    for index, reading in readings.items():
        path = leaves[index].path
        if view_of(index, leaves[index], Lookup(Layout(base.stacked))).stack_axes:
            continue
        outer = 0
        for level, axis in enumerate(reading.stack_axes, 1):
            depths = [
                depth
                for depth in range(outer + 1, len(path) + 1)
                if all(
                    other.stack_axes[:level] == reading.stack_axes[:level]
                    for i, other in readings.items()
                    if leaves[i].path[:depth] == path[:depth]
                )
            ] or [len(path)]
            named = [d for d in depths if f".{path[d - 1]}.0." in f".{reading.targets[0]}."]
            last = level == len(reading.stack_axes)
            outer = depths[-1] if exact and last else (named or depths)[0]
            stacked[".".join(path[:outer])] = axis
    return stacked


def _fused(
    leaves: Sequence[Leaf], readings: Readings, exact: bool
) -> tuple[dict[int, list[str]], dict[str, Sequence[str]]]:
    """Each leaf's names before fusion, and the entries that join them."""
    names = {index: list(reading.targets) for index, reading in readings.items()}
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, reading in sorted(readings.items(), key=lambda item: item[1].offset or 0):
        if reading.offset is not None:
            groups.setdefault(reading.targets, []).append(index)
    fused: dict[str, Sequence[str]] = {}
    for targets, members in groups.items():
        for layer, target in enumerate(targets):
            module, _, key = target.rpartition(".")
            whole, suffix = (
                (module, f".{key}") if module and key in ("weight", "bias") else (target, "")
            )
            *parents, last = whole.split(".")
            if exact:
                parts = [f"{last}_part{position}" for position in range(len(members))]
            else:
                parts = [
                    ".".join(leaves[i].path[-2:-1] if suffix else leaves[i].path[-2:])
                    for i in members
                ]
            for index, part in zip(members, parts, strict=True):
                names[index][layer] = ".".join([*parents, part]) + suffix
            context = parents if exact else [p for p in parents[-1:] if not p.isdecimal()]
            fused[".".join([*context, last])] = [".".join([*context, part]) for part in parts]
    return names, fused


def _one_by_one(pairs: Mapping[str, str]) -> dict[str, str]:
    # The mark keeps a renamed name from being renamed again, as it would be in a swap.
    rules = {f"^{re.escape(old)}$": f"={new}" for old, new in pairs.items() if old != new}
    return {**rules, "^=": ""} if rules else {}


def _short_rules(pairs: Mapping[str, str]) -> dict[str, str]:
    rules = {}
    for pattern, replacement in _common_rules(pairs):
        renamed = {re.sub(pattern, replacement, old): new for old, new in pairs.items()}
        right = [sum(itertools.starmap(str.__eq__, p.items())) for p in (pairs, renamed)]
        keeps = all(renamed.get(old) == new for old, new in pairs.items() if old == new)
        if len(renamed) == len(pairs) and keeps and right[1] > right[0]:
            rules[pattern], pairs = replacement, renamed
    alike: dict[tuple[str, str], dict[str, str]] = {}
    for old, new in pairs.items():
        if old != new:
            (a, _, key), (b, _, other) = old.rpartition("."), new.rpartition(".")
            old, new = (f"{a}.", f"{b}.") if a and b and key == other else (old, new)
            alike.setdefault((re.sub(r"\d+", "0", old), re.sub(r"\d+", "0", new)), {})[old] = new
    for group in alike.values():
        rules.update(_numbered_rules(group))
    return rules


def _common_rules(pairs: Mapping[str, str]) -> list[tuple[str, str]]:
    """Rules that often settle many names at once: linen's `name_0`, and an outer torch module."""
    numbered = dict.fromkeys(word for old in pairs for word in re.findall(r"(\w+)_\d+\.", old))
    roots = {new.partition(".")[0] for new in pairs.values()}
    rules = [("^", f"{root}.") for root in roots if len(roots) == 1]
    return rules + [(rf"\b{word}_(\d+)\.", rf"{word}.\1.") for word in numbered]


def _numbered_rules(pairs: Mapping[str, str]) -> dict[str, str]:
    """One rule for names that differ only in numbers, if the numbers carry over."""
    old, new = (
        list(zip(*(re.split(r"(\d+)", name) for name in names), strict=True))
        for names in (pairs, pairs.values())
    )
    varying = [column for column in old if len(set(column)) > 1]
    if all(len(set(column)) == 1 or column in varying for column in new):
        pattern = "".join(r"(\d+)" if column in varying else re.escape(column[0]) for column in old)
        replacement = "".join(
            rf"\{varying.index(column) + 1}" if column in varying else column[0] for column in new
        )
        return {f"^{pattern}" + ("" if pattern.endswith(".") else "$"): replacement}
    rules = {}
    for number in dict.fromkeys(varying[-1]):
        chosen = (pair for pair, n in zip(pairs.items(), varying[-1], strict=True) if n == number)
        rules.update(_numbered_rules(dict(chosen)))
    return rules
