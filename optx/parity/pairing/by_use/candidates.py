"""Rank the torch tensors that a leaf could be, from where each side is in its computation."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from optx.parity.pairing.by_use.placements import Claims, Placements
from optx.parity.pairing.by_use.torch_run import Recording
from optx.parity.pairing.models import STATISTICS, FlaxModel, TorchModel, torch_key
from optx.parity.pairing.names import words
from optx.parity.pairing.readings import Reading, Readings, readings_of
from optx.spec.layout import Layout
from optx.spec.layout.blocks import View, resolve
from optx.spec.tensors import fold

# These costs only order the search. Whether a pairing is right is settled by the outputs.
_NEXT_STAGE = 0.3
_UNTRACKED = 2.2
_NO_TWIN = 2.5
_ELSEWHERE = 3.0
_OTHER_ROLE = 2.0
_SAME_WORDS = -0.3
_BESIDE_ITS_KERNEL = -0.3
_AS_BY_NAME_OR_VALUE = -0.4
_AS_IN_AN_EARLIER_LAYER = -0.8
_MOST_ELSEWHERE = 3


class Option(NamedTuple):
    cost: float
    reading: Reading | None
    """None if the leaf has no twin."""


class Candidates:
    """Lists a leaf's options, the likeliest first.

    Args:
        by_name_or_value: It decides only between options that compute the same.
        hints: The user's layout. What it spells out is not questioned.
    """

    def __init__(
        self,
        model: TorchModel,
        twin: FlaxModel,
        recording: Recording,
        placements: Placements,
        scanned: Collection[int],
        by_name_or_value: Readings,
        hints: Layout,
    ) -> None:
        self._model, self._recording, self._placements = model, recording, placements
        self._scanned, self._by_name_or_value, self._state = scanned, by_name_or_value, twin.state
        blocks = resolve(twin.leaves, hints)
        self._views = {view.index: view for block in blocks for view in block.views}
        plain = (
            resolve(twin.leaves, Layout(hints.stacked)) if hints.rename or hints.fused else blocks
        )
        unchanged = {block.tensors[0].name: block.views[0].index for block in plain}
        self._hinted = {
            index: reading
            for block in blocks
            if unchanged.get(block.tensors[0].name) != block.views[0].index
            and all(tensor.name in model.tensors for tensor in block.tensors)
            and model.tensors[block.tensors[0].name].size == block.tensors[0].size
            for index, reading in readings_of(block)
        }
        self._near: dict[int, list[tuple[float, str]]] = {}
        for name, use in recording.uses.items():
            self._near.setdefault(use.stage, []).append((0.0, name))
            self._near.setdefault(use.follows, []).append((_NEXT_STAGE, name))
        self._untracked = sorted(recording.touched - recording.uses.keys())
        self._habits: dict[tuple[str, ...], object] = {}

    def place_in_layer(self, leaf: int) -> tuple[str, ...]:
        """The leaf's path without the numbers of its containers. `Dense_1` keeps its own."""
        path = self._views[leaf].leaf.path
        return (*(part.rstrip("0123456789") for part in path[:-2]), *path[-2:])

    def learn(self, leaf: int, reading: Reading | None) -> None:
        """Expect the same of this leaf's counterparts in later layers."""
        self._habits[self.place_in_layer(leaf)] = _habit(reading)

    def options(
        self, leaf: int, stages: Collection[int], claims: Claims, previous: Reading | None
    ) -> list[Option]:
        """Given the stages that the leaf's input may be at, and the reading of the leaf before."""
        view, costs = self._views[leaf], dict.fromkeys(self._untracked, _UNTRACKED)
        if hinted := self._hinted.get(leaf):
            return self._as_hinted(view, hinted, claims)
        for cost, name in itertools.chain(*(self._near.get(stage, ()) for stage in stages)):
            costs[name] = min(cost, costs.get(name, cost))
        if leaf in self._by_name_or_value:
            costs.setdefault(self._by_name_or_value[leaf].targets[0], _ELSEWHERE)
        options = [x for name, cost in costs.items() for x in self._in(view, name, cost, claims)]
        # A parameter that fits here has a twin more likely than not, however odd the fit.
        cheapest = min((x.cost for x in options if leaf not in self._state), default=0.0)
        free = (name for name in self._recording.uses if name not in claims and name not in costs)
        elsewhere = filter(None, (list(self._in(view, name, _ELSEWHERE, claims)) for name in free))
        options += itertools.chain(*itertools.islice(elsewhere, _MOST_ELSEWHERE))
        options.append(Option(max(_NO_TWIN, cheapest + _NEXT_STAGE), None))
        habit = self._habits.get(self.place_in_layer(leaf), ())

        def adjusted(option: Option) -> Option:
            cost, reading = option
            if _habit(reading) == habit:
                cost += _AS_IN_AN_EARLIER_LAYER
            if reading and reading == self._by_name_or_value.get(leaf):
                cost += _AS_BY_NAME_OR_VALUE
            if reading and previous and view.leaf.role == "bias" and reading.offset is not None:
                cost += _BESIDE_ITS_KERNEL if reading.offset == previous.offset else 0
            return Option(cost, reading)

        return sorted(map(adjusted, options), key=lambda option: option.cost)

    def _as_hinted(self, view: View, hinted: Reading, claims: Claims) -> list[Option]:
        scanned = view.index in self._scanned
        options = [
            Option(cost, reading)
            for cost, reading in self._placements.of(
                view, hinted.targets[0], claims, scanned=scanned
            )
            if reading.targets == hinted.targets
            and (reading.offset == hinted.offset or reading.merges != hinted.merges)
        ]
        return sorted(options, key=lambda option: option.cost) or [Option(0.0, None)]

    def _in(self, view: View, name: str, cost: float, claims: Claims) -> Iterator[Option]:
        leaf, target = view.leaf, self._model.tensors[name]
        if self._model.is_statistic(name) and torch_key(leaf.key) in STATISTICS.values():
            if torch_key(leaf.key) != torch_key(name):
                return
        elif self._model.is_statistic(name) or torch_key(leaf.key) in STATISTICS.values():
            cost += _OTHER_ROLE if leaf.role or target.role else 0
        elif leaf.role and target.role and leaf.role != target.role:
            cost += _OTHER_ROLE
        scanned = view.index in self._scanned
        for extra, reading in self._placements.of(view, name, claims, scanned=scanned):
            yield Option(cost + extra + _SAME_WORDS * _overlap(view.names[0], name), reading)


def _overlap(a: str, b: str) -> float:
    ours, theirs = set(words(a)), set(words(b))
    return len(ours & theirs) / max(len(ours | theirs), 1)


def _habit(reading: Reading | None) -> object:
    return reading and (fold(reading.targets[0]), reading.merges, reading.offset)
