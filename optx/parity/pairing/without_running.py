"""Pair two models without running them: by the user's layout, by value and by name."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping

from optx.parity.arrays import Array, from_leaves, has_values, to_numpy
from optx.parity.pairing.by_name import NameMatcher
from optx.parity.pairing.by_value import ValueIndex, fingerprint, same
from optx.parity.pairing.models import FlaxModel, TorchModel, torch_key
from optx.parity.pairing.readings import (
    Reading,
    Readings,
    declared_axes,
    layer_shape,
    readings_of,
    targets_of,
    whole_tensors_only,
)
from optx.parity.pairing.squares import doubtful_squares
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, axes
from optx.spec.layout.blocks import Block, resolve
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import Tensor


class Matcher:
    """Pairs the parameters first. They then tell where the state belongs."""

    def __init__(self, model: TorchModel, twin: FlaxModel, layout: Layout) -> None:
        self._model, self._twin, self._hints = model, twin, Lookup(layout)
        self._blocks = resolve(twin.leaves, layout)
        self._views = {view.index: view for block in self._blocks for view in block.views}
        self._copied = False
        self._certain: set[int] = set()
        """The leaves whose orientation rests on more than a convention."""

    def run(self, known: Readings | None = None) -> Readings:
        """All that can be paired, given the readings that are `known`."""
        model, twin, readings = self._model, self._twin, dict(known or {})
        self._certain = set(readings)
        parameters = self._views.keys() - twin.state
        readings = self._extend(readings, parameters, model.parameters)
        readings |= self._beside_siblings(readings)
        if model.buffers or twin.state:
            self._copied = False  # Weights are often copied without the state.
            readings = self._extend(readings, self._views.keys(), model.tensors)
        spelled = self._as_spelled(filter(self._fits, self._blocks))
        spelled = {index: r for index, r in spelled.items() if readings.get(index) == r}
        guessed = {
            index
            for index in doubtful_squares(readings, twin.leaves, model.tensors, spelled)
            if index not in self._certain and not self._is_declared(index, readings[index])
        }
        readings = {index: r for index, r in readings.items() if index not in guessed}
        return whole_tensors_only(readings, twin.leaves, model.tensors)

    def _extend(
        self, known: Readings, wanted: Collection[int], tensors: Mapping[str, Tensor]
    ) -> Readings:
        def spelled(readings: Readings) -> list[Block]:
            taken = targets_of(readings)
            return [
                block
                for block in self._blocks
                if all(view.index in wanted and view.index not in readings for view in block.views)
                and all(t.name in tensors and t.name not in taken for t in block.tensors)
                and self._fits(block)
            ]

        def is_done(readings: Readings) -> bool:
            return all(index in readings for index in wanted)

        readings = dict(known)
        values = [*(self._twin.arrays[i] for i in wanted), *map(self._model.values.get, tensors)]
        if all(map(has_values, values)):
            readings |= self._as_spelled(filter(self._equal, spelled(readings)))
            if not is_done(readings):
                readings |= self._by_value(readings, wanted, tensors)
        readings |= self._as_spelled(spelled(readings))
        if is_done(readings):
            return readings
        prints = (
            functools.cache(lambda index: int(fingerprint(to_numpy(self._twin.arrays[index])))),
            functools.cache(lambda name: int(fingerprint(self._read(name)))),
        )
        by_name = NameMatcher(
            self._blocks,
            tensors,
            self._hints,
            self._twin.state,
            self._model.buffers,
            prints if self._copied else None,
        )
        return by_name.extend(readings, wanted)

    def _read(self, name: str) -> Array:
        return to_numpy(self._model.values[name])

    @staticmethod
    def _as_spelled(blocks: Iterable[Block]) -> Readings:
        return {index: reading for block in blocks for index, reading in readings_of(block)}

    def _fits(self, block: Block) -> bool:
        """Whether the layout, as it stands, gives this block torch's names and shapes."""
        for ours in block.tensors:
            theirs = self._model.tensors.get(ours.name)
            if theirs is None or theirs.shape != ours.shape:
                return False
            if (theirs.fan_in_first or ours.fan_in_first) and block.views[0].leaf.is_kernel:
                return block.views[0].declared
        return True

    def _is_declared(self, index: int, reading: Reading) -> bool:
        view = self._views[index]
        ndim = len(layer_shape(view.leaf, reading.stack_axes))
        return view.declared or declared_axes(self._hints, reading.targets[0], ndim) is not None

    def _equal(self, block: Block) -> bool:
        equal, telling = True, False
        for name, x in from_leaves(block, self._twin.arrays):
            equal = equal and same(x, self._read(name))
            telling = telling or (equal and x.size > 1 and x.min() != x.max())
        self._copied = self._copied or telling
        if equal and telling:
            self._certain.update(view.index for view in block.views)
        return equal

    def _by_value(
        self, known: Readings, wanted: Collection[int], tensors: Mapping[str, Tensor]
    ) -> Readings:
        taken = targets_of(known)
        values = ValueIndex({n: t for n, t in tensors.items() if n not in taken}, self._read)
        found = {}
        for index, view in self._views.items():
            if index in wanted and index not in known:
                array = to_numpy(self._twin.arrays[index])
                # Unrelated counters and flags are often equal.
                if index in self._twin.state and array.size == 1:
                    continue
                if reading := values.reading(view.leaf, array, view.stack_axes):
                    found[index] = reading
                    if view.declared and reading.merges != view.merges:
                        raise OptxError(
                            f"the layout's axes for {view.names[0]} contradict the weights: torch "
                            f"holds the values of {view.leaf} in another orientation"
                        )
        self._copied = self._copied or bool(found)
        self._certain.update(found)
        return found

    def _beside_siblings(self, readings: Readings) -> Readings:
        """State goes to the torch module that its own module's parameters went to."""
        leaves, taken = self._twin.leaves, targets_of(readings)
        siblings = {leaves[index].path[:-1]: reading for index, reading in readings.items()}
        found = {}
        for index in self._twin.state - readings.keys():
            leaf = leaves[index]
            if (sibling := siblings.get(leaf.path[:-1])) is None or sibling.offset is not None:
                continue
            modules = (name[: name.rfind(".") + 1] for name in sibling.targets)
            targets = tuple(module + torch_key(leaf.key) for module in modules)
            shape = layer_shape(leaf, sibling.stack_axes)
            if (
                self._model.buffers.issuperset(targets)
                and taken.isdisjoint(targets)
                and self._model.tensors[targets[0]].shape == shape
                and math.prod(leaf.shape) == len(targets) * math.prod(shape)
                and not self._views[index].declared
            ):
                found[index] = Reading(sibling.stack_axes, axes.unchanged(len(shape)), targets)
        return found
