"""Write the chosen placements as a `Layout` that a person can read."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from optx.parity.pairing.by_name import common_start
from optx.parity.pairing.candidates import (
    Placements,
    conventional,
    layer_of,
    merges_in,
    placements_of,
)
from optx.parity.pairing.models import Models
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, axes
from optx.spec.layout.blocks import Block, Leaf, View, resolve, view_of
from optx.spec.layout.lookup import Lookup, replace_components

_MOST_COMMON_RULES = 16
"""Each is tried on every name."""


def write_layout(
    models: Models, chosen: Placements, proved: Collection[int]
) -> tuple[Layout, list[Block]]:
    """Extend the user's layout until it yields `chosen`: in short rules, or else name by name.

    Args:
        models: The two models, and the user's layout.
        chosen: The place of each leaf that has one.
        proved: The leaves that a run or equal values have placed. Where the shapes could not have
            told, the layout says so by giving their axes in full.

    Returns:
        The layout, and the blocks of the paired leaves under it.
    """
    # The leaves whose axes the layout must state even if they are the default. Where the two sides
    # would see a kernel's outputs on different axes, it names torch's choice.
    in_full = ambiguous(models, chosen).intersection(proved)
    stated: dict[int, int | None] = dict.fromkeys(
        in_full | doubtful_squares(models, chosen, chosen)
    )
    for index, placement in chosen.items():
        leaf, theirs = models.flax.leaves[index], models.torch.tensors[placement.targets[0]]
        if leaf.is_kernel and len(theirs.shape) == 2:
            rows = placement.merges[theirs.fan_in_first]
            if rows and theirs.form != placement.view(leaf).form:
                stated[index] = rows[-1]
            elif theirs.fan_in_first:
                stated[index] = None
    extended = (_extend(models, chosen, stated, in_full, exact) for exact in (False, True))
    for layout in itertools.chain([models.layout], extended):
        try:
            blocks = resolve(models.flax.leaves, layout)
        except OptxError:
            continue
        got = {index: x for block in blocks for index, x in placements_of(block).items()}
        patterns = {view.index: view.pattern for block in blocks for view in block.views}
        is_stated = all(
            patterns[i] and not (i in in_full and patterns[i] == "conv") for i in stated
        )
        if is_stated and chosen.items() <= got.items():
            paired = [block for block in blocks if block.views[0].index in chosen]
            return replace(layout, unpaired=unpaired(models, chosen)), paired
    raise OptxError("the parameters pair up in a way that no Layout can say: pass layout=")


def unpaired(models: Models, chosen: Placements, *, only_required: bool = False) -> list[str]:
    """What has no twin, apart from torch's buffers. State and frozen parameters require none."""
    flax, taken = models.flax, {name for x in chosen.values() for name in x.targets}
    leaves = [
        f"Flax {flax.labels[index]} {leaf.shape}"
        for index, leaf in enumerate(flax.leaves)
        if index not in chosen and not (only_required and index in flax.state)
    ]
    return leaves + [
        f"torch {name} {tensor.shape}"
        for name, tensor in models.torch.parameters.items()
        if name not in taken and (tensor.trainable or not only_required)
    ]


def ambiguous(models: Models, chosen: Placements) -> set[int]:
    """The kernels whose elements may be in another order than their shapes suggest."""
    return {i for i, x in chosen.items() if models.torch.is_ambiguous(x.targets[0], x.merges)}


def doubtful_squares(models: Models, chosen: Placements, spelled: Collection[int]) -> set[int]:
    """The square matrices for which the usual orientation would be a guess.

    That is so where the twin stores another matrix of the same kind the unusual way, or where the
    leaf's key has no usual way. A leaf that a layout has `spelled` in full is doubted only if
    every other such matrix is unusual.
    """
    leaves = models.flax.leaves
    usual: dict[Hashable, set[bool]] = {}
    squares = {}
    for index, placement in chosen.items():
        leaf, target = leaves[index], models.torch.tensors[placement.targets[0]]
        layer = layer_of(leaf, placement.stack_axes)
        shape = layer.shape
        if target.role == "kernel" and len(shape) == len(target.shape) == 2 and min(shape) > 1:
            kind = (leaf.key, target.fan_in_first)
            if shape[0] == shape[1] and not placement.part:
                squares[index] = kind
            else:
                usual.setdefault(kind, set()).add(placement.merges in conventional(layer, target))

    def is_doubtful(index: int) -> bool:
        others = usual.get(squares[index], set())
        if index in spelled:
            return others == {False}
        has_convention = leaves[index].role or leaves[index].key == "weight"
        return False in others or not (others or has_convention)

    return set(filter(is_doubtful, squares))


def _extend(
    models: Models,
    chosen: Placements,
    stated: Mapping[int, int | None],
    in_full: Collection[int],
    exact: bool,
) -> Layout:
    """The user's layout with more entries, which are one for each name if `exact`."""
    leaves, base, hints = models.flax.leaves, models.layout, models.hints
    stacked = {**base.stacked, **_stacked(leaves, chosen, base, exact)}
    plain = Lookup(Layout(stacked, rename=base.rename))
    views = {index: view_of(index, leaves[index], plain) for index in chosen}
    wanted, fused, interleaved = _fused(views, chosen, hints, exact)
    pairs = {
        current: target
        for index, view in views.items()
        for current, target in zip(view.names, wanted[index], strict=False)
    }
    # A leaf without a twin must not keep a name that another leaf is given.
    given = set(pairs.values())
    for index, leaf in enumerate(leaves):
        if index not in chosen:
            with contextlib.suppress(OptxError):  # `write_layout` meets it again.
                names = view_of(index, leaf, plain).names
                pairs |= {name: f"unpaired.{name}" for name in names if name in given}
    patterns = {}
    for index, placement in chosen.items():
        pattern = axes.format_pattern(
            placement.merges,
            stated.get(index),
            in_full=index in in_full,
            reorders=placement.reorders,
        )
        is_default = placement.merges == views[index].merges and index not in stated
        for name in wanted[index]:
            hint = hints.axes(name)
            hint = None if hint == "conv" and index in in_full else hint
            if axes.reorders_in(hint) != placement.reorders or not (
                is_default
                if hint is None
                else merges_in(hint, len(views[index].tensor_axes)) == placement.merges
            ):
                regex = re.escape(name)
                regex = regex if exact else re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", regex)
                patterns[f"^{regex}$"] = pattern
    rename = _one_by_one(pairs) if exact else _short_rules(pairs)
    return Layout(
        stacked,
        rename=_appended(base.rename, rename),
        axes=patterns | {key: value for key, value in base.axes.items() if key not in patterns},
        fused=fused | {key: value for key, value in base.fused.items() if key not in fused},
        interleaved={**base.interleaved, **interleaved},
        split=base.split,
    )


def _stacked(
    leaves: Sequence[Leaf], chosen: Placements, base: Layout, exact: bool
) -> dict[str, int]:
    """For each new stack, a module whose leaves all share it."""
    inside: dict[tuple[str, ...], set[tuple[int, ...]]] = {}
    for index, placement in chosen.items():
        for depth in range(1, len(leaves[index].path) + 1):
            inside.setdefault(leaves[index].path[:depth], set()).add(placement.stack_axes)
    stacked, declared = {}, Lookup(Layout(base.stacked))
    for index, placement in chosen.items():
        path = leaves[index].path
        if not placement.stack_axes or view_of(index, leaves[index], declared).stack_axes:
            continue
        outer = 0
        for level, axis in enumerate(placement.stack_axes, 1):
            depths = [
                depth
                for depth in range(outer + 1, len(path) + 1)
                if all(x[:level] == placement.stack_axes[:level] for x in inside[path[:depth]])
            ] or [len(path)]
            named = [d for d in depths if f".{path[d - 1]}.0." in f".{placement.targets[0]}."]
            last = level == len(placement.stack_axes)
            outer = depths[-1] if exact and last else (named or depths)[0]
            stacked[".".join(path[:outer])] = axis
    return stacked


def _fused(
    views: Mapping[int, View], chosen: Placements, hints: Lookup, exact: bool
) -> tuple[dict[int, list[str]], dict[str, Sequence[str]], dict[str, int]]:
    """Each leaf's names before fusion, the entries that join them, and those that interleave."""
    names = {index: list(placement.targets) for index, placement in chosen.items()}
    groups: dict[tuple[str, ...], list[int]] = {}
    for _, index in sorted((x.part, index) for index, x in chosen.items() if x.part):
        groups.setdefault(chosen[index].targets, []).append(index)
    fused: dict[str, Sequence[str]] = {}
    interleaved = {}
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
            if (first := chosen[members[0]].part) and first.groups > 1:
                interleaved[".".join([*context, last])] = first.groups
    return names, fused, interleaved


def _hinted_parts(current: str, target: str, count: int, hints: Lookup) -> list[str] | None:
    """The names that the user's own `fused` entry joins into the target, if it can."""
    if fusion := hints.fusion(current):
        whole = fusion[1]
        parts = [replace_components(target, whole, part) for part in hints.layout.fused[whole]]
        if len(parts) == count and target not in parts:
            return parts
    return None


def _appended(first: Mapping[str, str], then: Mapping[str, str]) -> dict[str, str]:
    """Both sets of rules. A pattern that occurs twice needs another spelling to be another key."""
    rules = dict(first)
    for pattern, replacement in then.items():
        while pattern in rules:
            pattern += "(?:)"
        rules[pattern] = replacement
    return rules


def _one_by_one(pairs: Mapping[str, str]) -> dict[str, str]:
    # The mark keeps a renamed name from being renamed again, as it would be in a swap.
    rules = {f"^{re.escape(old)}$": f"={new}" for old, new in pairs.items() if old != new}
    return {**rules, "^=": ""} if rules else {}


def _short_rules(pairs: Mapping[str, str]) -> dict[str, str]:
    """Few `rename` rules that turn each key into its value."""
    rules = {}
    for pattern, replacement in _common_rules(pairs):
        renamed = {re.sub(pattern, replacement, old): new for old, new in pairs.items()}
        right = [sum(itertools.starmap(str.__eq__, p.items())) for p in (pairs, renamed)]
        keeps = all(renamed.get(old) == new for old, new in pairs.items() if old == new)
        if pattern not in rules and len(renamed) == len(pairs) and keeps and right[1] > right[0]:
            rules[pattern], pairs = replacement, renamed
    families: dict[str, dict[str, str]] = {}
    for old, new in pairs.items():
        (a, _, key), (b, _, other) = old.rpartition("."), new.rpartition(".")
        old, new = (f"{a}.", f"{b}.") if a and b and key == other else (old, new)
        families.setdefault(re.sub(r"\d+", "0", old), {})[old] = new
    # A module's rule would also catch the modules inside it, so theirs come first.
    for form in sorted(families, key=lambda form: -form.rstrip(".").count(".") - (form[-1] != ".")):
        alike: dict[str, dict[str, str]] = {}
        for old, new in families[form].items():
            if old != new:
                alike.setdefault(re.sub(r"\d+", "0", new), {})[old] = new
        for group in alike.values():
            rules.update(_numbered_rules(group, families[form]))
    return rules


def _common_rules(pairs: Mapping[str, str]) -> list[tuple[str, str]]:
    """Rules that often settle many names at once: linen's `name_0`, and an outer torch module."""
    numbered = Counter(word for old in pairs for word in re.findall(r"(\w+)_\d+\.", old))
    words = [word for word, _ in numbered.most_common(_MOST_COMMON_RULES)]
    rules = [(rf"\b{word}_(\d+)\.", rf"{word}.\1.") for word in words]
    roots = common_start(new.split(".")[:-1] for new in pairs.values())
    outer = [("^", ".".join(roots[:depth]) + ".") for depth in range(len(roots), 0, -1)]
    return [*outer, *rules, *outer]


def _numbered_rules(pairs: Mapping[str, str], family: Collection[str]) -> dict[str, str]:
    """One rule for names that differ only in numbers, if it suits them and catches no other."""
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
        caught = filter(re.compile(pattern).fullmatch, family) if varying else ()
        if all(name in pairs for name in caught):
            return {f"^{pattern}" + ("" if pattern.endswith(".") else "$"): replacement}
    by_number: dict[str, dict[str, str]] = {}
    for (name, target), number in zip(pairs.items(), varying[-1], strict=True):
        by_number.setdefault(number, {})[name] = target
    rules = {}
    for chosen in by_number.values():
        rules.update(_numbered_rules(chosen, family))
    return rules
