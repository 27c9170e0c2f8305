"""Pair leaves with torch tensors by name and shape, but only where one answer is left."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from optx.parity.pairing.readings import Reading, conventional, layer_shape, merged, stackings
from optx.spec.layout.blocks import View
from optx.spec.tensors import Tensor

Readings = dict[int, Reading]


@dataclass(frozen=True)
class _Candidate:
    reading: Reading
    stem: str
    """The torch name without the numbers that the stack accounts for."""


def _words(name: str) -> list[str]:
    """`Block_0.q_proj` and `block.0.q.proj` are the same name."""
    return re.findall(r"[a-z]+|\d+", name.lower())


def _series(
    tensors: Mapping[str, Tensor],
) -> dict[tuple[int, ...], list[tuple[str, tuple[str, ...]]]]:
    """By the shape of their stack, all runs of names that differ only in numbers from 0 up."""
    runs: dict[tuple[str | None, ...], dict[tuple[int, ...], str]] = {}
    for name in tensors:
        parts = name.split(".")
        numbered = [i for i, part in enumerate(parts) if part.isdecimal()]
        for depth in range(3):
            for chosen in itertools.combinations(numbered, depth):
                pattern = tuple(None if i in chosen else part for i, part in enumerate(parts))
                runs.setdefault(pattern, {})[tuple(int(parts[i]) for i in chosen)] = name
    series: dict[tuple[int, ...], list[tuple[str, tuple[str, ...]]]] = {}
    for pattern, members in runs.items():
        shape = tuple(max(numbers) + 1 for numbers in zip(*members, strict=True))
        if (
            math.prod(shape) == len(members)
            and len({tensors[n].shape for n in members.values()}) == 1
        ):
            names = tuple(members[key] for key in sorted(members))
            series.setdefault(shape, []).append((".".join(filter(None, pattern)), names))
    return series


def pair_by_name(
    views: Sequence[View],
    tensors: Mapping[str, Tensor],
    readings: Readings,
    contradicted: Callable[[View, Reading], bool],
) -> None:
    """Add to `readings`, on the strongest evidence first, until nothing more follows."""
    series = _series(tensors)
    options = {
        v.index: list(_candidates(v, tensors, series)) for v in views if v.index not in readings
    }

    def same_name(view: View, candidate: _Candidate) -> bool:
        if view.stack_axes:
            return _words(view.names[0]) == _words(candidate.reading.targets[0])
        return _words(view.names[0]) == _words(candidate.stem)

    def same_place(view: View, candidate: _Candidate) -> bool:
        target = candidate.reading.targets[0]
        roles_agree = view.leaf.role == tensors[target].role or not (
            view.leaf.role and tensors[target].role
        )
        return (
            roles_agree
            and target.startswith(scopes[view.index])
            and not contradicted(view, candidate.reading)
        )

    def same_ending(view: View, candidate: _Candidate) -> bool:
        ours, theirs = (
            _words(".".join(n.split(".")[-2:])) for n in (view.names[0], candidate.stem)
        )
        return ours == theirs and same_place(view, candidate)

    while open_views := [view for view in views if view.index not in readings]:
        taken = {name for reading in readings.values() for name in reading.targets}
        scopes = {view.index: _scope(view, views, readings) for view in open_views}
        found = _beside_fused(open_views, views, tensors, readings)
        for test in (same_name, same_ending, same_place):
            found = found or _unique(
                {
                    view.index: [
                        candidate.reading
                        for candidate in options[view.index]
                        if taken.isdisjoint(candidate.reading.targets) and test(view, candidate)
                    ]
                    for view in open_views
                }
            )
        if not found:
            return
        readings.update(found)


def _candidates(
    view: View,
    tensors: Mapping[str, Tensor],
    series: Mapping[tuple[int, ...], list[tuple[str, tuple[str, ...]]]],
) -> Iterator[_Candidate]:
    leaf = view.leaf
    for stack_axes in stackings(leaf, view.stack_axes):
        shape = layer_shape(leaf, stack_axes)
        for stem, names in series.get(tuple(leaf.shape[axis] for axis in stack_axes), ()):
            target = tensors[names[0]]
            if target.size == math.prod(shape):
                declared = view.declared and stack_axes == view.stack_axes
                for merges in [view.merges] if declared else conventional(leaf, len(shape), target):
                    if merged(shape, merges) == target.shape:
                        yield _Candidate(Reading(stack_axes, merges, names), stem)


def _unique(options: Mapping[int, list[Reading]]) -> Readings:
    """The leaves that have one candidate, which no other leaf wants."""
    # A stack on axis 1 is rare: it counts only where nothing else fits.
    options = {i: [r for r in rs if r.stack_axes != (1,)] or rs for i, rs in options.items()}
    wanted = Counter(name for rs in options.values() for name in {n for r in rs for n in r.targets})
    return {
        index: readings[0]
        for index, readings in options.items()
        if len(readings) == 1 and all(wanted[name] == 1 for name in readings[0].targets)
    }


def _scope(view: View, views: Sequence[View], readings: Readings) -> str:
    """The torch module that holds the leaf's nearest relatives that are paired already."""
    path = view.leaf.path
    for depth in range(len(path) - 1, 0, -1):
        modules = [
            reading.targets[0].split(".")[: depth - len(views[index].leaf.path)]
            for index, reading in readings.items()
            if views[index].leaf.path[:depth] == path[:depth]
        ]
        if modules:
            shared = itertools.takewhile(lambda x: len(set(x)) == 1, zip(*modules, strict=False))
            return "".join(f"{parts[0]}." for parts in shared)
    return ""


def _beside_fused(
    open_views: Sequence[View],
    views: Sequence[View],
    tensors: Mapping[str, Tensor],
    readings: Readings,
) -> Readings:
    """A bias of zeros cannot be found by value, but it goes where its kernel went."""
    parts = {
        views[index].leaf.path[:-1]: reading
        for index, reading in readings.items()
        if reading.offset is not None and views[index].leaf.is_kernel
    }
    found = {}
    for view in open_views:
        if view.leaf.key == "bias" and (kernel := parts.get(view.leaf.path[:-1])):
            targets = tuple(re.sub("weight$", "bias", name) for name in kernel.targets)
            if targets != kernel.targets and all(name in tensors for name in targets):
                merges = (tuple(range(len(view.leaf.shape) - len(kernel.stack_axes))),)
                found[view.index] = replace(kernel, merges=merges, targets=targets)
    return found
