"""Write down pairs of leaves and torch names as a `Layout` that a person can read."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence

from optx.parity.pairing import renames
from optx.parity.pairing.readings import Readings, readings_of
from optx.parity.pairing.squares import doubtful_squares
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, axes
from optx.spec.layout.blocks import Leaf, View, resolve, view_of
from optx.spec.layout.lookup import Lookup, replace_components
from optx.spec.tensors import Tensor


def write_layout(
    leaves: Sequence[Leaf], tensors: Mapping[str, Tensor], readings: Readings, base: Layout
) -> Layout:
    """`base`, extended until it yields `readings`: in short rules, or else name by name."""
    # Where the default orientation would be doubted, the layout has to say it.
    declare = doubtful_squares(readings, leaves, tensors, readings) | {
        index
        for index, reading in readings.items()
        if tensors[reading.targets[0]].fan_in_first and leaves[index].is_kernel
    }
    outputs = _unusual_outputs(leaves, tensors, readings)
    declare |= outputs.keys()
    if _yields(base, leaves, readings, declare):
        return base
    for exact in (False, True):
        layout = _extend(leaves, readings, base, declare, outputs, exact)
        if _yields(layout, leaves, readings, declare):
            return layout
    raise OptxError("the parameters pair up in a way that no Layout can say: pass layout=")


def _unusual_outputs(
    leaves: Sequence[Leaf], tensors: Mapping[str, Tensor], readings: Readings
) -> dict[int, int]:
    """For each kernel whose outputs the two sides would see on other axes, torch's choice."""
    found: dict[int, int] = {}
    for index, reading in readings.items():
        theirs, ours = tensors[reading.targets[0]], reading.view(leaves[index]).form
        is_matrix = leaves[index].is_kernel and len(theirs.shape) == 2
        if is_matrix and theirs.form != ours and (rows := reading.merges[theirs.fan_in_first]):
            found[index] = rows[-1]
    return found


def _yields(layout: Layout, leaves: Sequence[Leaf], readings: Readings, declare: set[int]) -> bool:
    try:
        blocks = resolve(leaves, layout)
    except OptxError:
        return False
    return all(
        readings.get(index, got) == got and (view.declared or index not in declare)
        for block in blocks
        for view, (index, got) in zip(block.views, readings_of(block), strict=True)
    )


def _extend(
    leaves: Sequence[Leaf],
    readings: Readings,
    base: Layout,
    declare: set[int],
    outputs: Mapping[int, int],
    exact: bool,
) -> Layout:
    stacked = {**base.stacked, **_stacked(leaves, readings, base, exact)}
    hints, plain = Lookup(base), Lookup(Layout(stacked, rename=base.rename))
    views = {index: view_of(index, leaves[index], plain) for index in readings}
    wanted, fused = _fused(views, readings, hints, exact)
    pairs = {
        current: target
        for index, view in views.items()
        for current, target in zip(view.names, wanted[index], strict=False)
    }
    # A leaf without a twin must not keep a name that another leaf is given.
    given = set(pairs.values())
    for index, leaf in enumerate(leaves):
        if index not in readings:
            with contextlib.suppress(OptxError):  # `_yields` meets it again.
                names = view_of(index, leaf, plain).names
                pairs |= {name: f"unpaired.{name}" for name in names if name in given}
    patterns = {}
    for index, reading in readings.items():
        pattern = axes.format_pattern(reading.merges, outputs.get(index))
        is_default = reading.merges == views[index].merges and index not in declare
        for name in wanted[index]:
            hint = hints.axes(name)
            if not (is_default if hint is None else _says(hint, reading.merges)):
                regex = re.escape(name)
                regex = regex if exact else re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", regex)
                patterns[f"^{regex}$"] = pattern
    rename = renames.one_by_one(pairs) if exact else renames.short_rules(pairs)
    return Layout(
        stacked,
        rename=renames.appended(base.rename, rename),
        axes=patterns | {key: value for key, value in base.axes.items() if key not in patterns},
        fused=fused | {key: value for key, value in base.fused.items() if key not in fused},
    )


def _says(pattern: str, merges: axes.Merges) -> bool:
    ndim = sum(map(len, merges))
    return merges == (axes.conv(ndim) if pattern == "conv" else axes.parse_pattern(pattern))


def _stacked(
    leaves: Sequence[Leaf], readings: Readings, base: Layout, exact: bool
) -> dict[str, int]:
    """For each new stack, a module whose leaves all share it."""
    inside: dict[tuple[str, ...], set[tuple[int, ...]]] = {}
    for index, reading in readings.items():
        for depth in range(1, len(leaves[index].path) + 1):
            inside.setdefault(leaves[index].path[:depth], set()).add(reading.stack_axes)
    stacked, declared = {}, Lookup(Layout(base.stacked))
    for index, reading in readings.items():
        path = leaves[index].path
        if not reading.stack_axes or view_of(index, leaves[index], declared).stack_axes:
            continue
        outer = 0
        for level, axis in enumerate(reading.stack_axes, 1):
            depths = [
                depth
                for depth in range(outer + 1, len(path) + 1)
                if all(x[:level] == reading.stack_axes[:level] for x in inside[path[:depth]])
            ] or [len(path)]
            named = [d for d in depths if f".{path[d - 1]}.0." in f".{reading.targets[0]}."]
            last = level == len(reading.stack_axes)
            outer = depths[-1] if exact and last else (named or depths)[0]
            stacked[".".join(path[:outer])] = axis
    return stacked


def _fused(
    views: Mapping[int, View], readings: Readings, hints: Lookup, exact: bool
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
            if hinted := _hinted_parts(views[members[0]].names[0], target, len(members), hints):
                for index, name in zip(members, hinted, strict=True):
                    names[index][layer] = name
                continue
            module, _, key = target.rpartition(".")
            whole, suffix = (
                (module, f".{key}") if module and key in ("weight", "bias") else (target, "")
            )
            *parents, last = whole.split(".")
            paths = (views[index].leaf.path for index in members)
            parts = [".".join(path[-2:-1] if suffix else path[-2:]) for path in paths]
            if exact or len(set(filter(None, parts))) < len(members):
                parts = [f"{last}_part{position}" for position in range(len(members))]
            for index, part in zip(members, parts, strict=True):
                names[index][layer] = ".".join([*parents, part]) + suffix
            # The layers of a stack must share one entry, so it holds no number of theirs.
            unnumbered = itertools.takewhile(lambda x: not re.search(r"\d", x), reversed(parents))
            context = list(unnumbered)[: None if exact else 1][::-1]
            fused[".".join([*context, last])] = [".".join([*context, part]) for part in parts]
    return names, fused


def _hinted_parts(current: str, target: str, count: int, hints: Lookup) -> list[str] | None:
    """The names that the user's own `fused` entry joins into the target, if it can."""
    if fusion := hints.fusion(current):
        whole = fusion[1]
        parts = [replace_components(target, whole, part) for part in hints.layout.fused[whole]]
        if len(parts) == count and target not in parts:
            return parts
    return None
