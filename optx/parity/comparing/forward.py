"""Find the places where two forward passes differ.

However a model is written, each layer that multiplies by a weight has the same input. So the JAX
model runs from layer to layer, and those inputs are compared with torch's. One that differs is
traced back to the values that still agree. The run then goes on with the cause corrected, or else
with torch's input, so that one difference does not hide the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optx.parity.comparing.causes import Cause, Region
from optx.parity.comparing.paired_models import PairedModels, Place, module_of
from optx.parity.pairing.jax_run import JaxRun
from optx.parity.pairing.torch_run import NONE_NEAR, Activation, aligned
from optx.parity.private_jax import RANDOM_BITS

_NOISE = 1e-6
"""The narrowest gap that is looked into."""
_GROWTH = 10
"""How much wider than any before it a gap may be, and still be inherited."""
_UNRELATED = 0.05
"""Two values that are further apart may be different quantities, and both right."""
_ENTRY = 0.01
"""On the way back from a gap, a value agrees if its own gap is at most this share of it."""

Suspects = Callable[[Region], Iterator[Cause]]


class Difference(NamedTuple):
    step: int
    gap: float
    place: Place
    cause: Cause | None
    is_random: bool
    """Whether JAX draws random numbers there."""
    weights: str = "random"
    """Those that both sides had."""


@dataclass
class ForwardPass:
    """One run of the JAX model beside a recording of torch's.

    Attributes:
        pair: The two models.
        run: The run, with the corrections that earlier passes have confirmed.
        suspects: The causes to try for any gap.
        costly_suspects: Those to try where a gap is too wide for rounding.
        overwrites: Whether to go on with torch's input where no cause is confirmed.
        differences: Those found, in order.
        gaps: For each layer's step, torch's name for it and the gap at its input.
        overwritten: The values that were replaced by torch's.
        wrong: The values that differ and stay so. What follows from them is no new difference.
    """

    pair: PairedModels
    run: JaxRun
    suspects: Sequence[Suspects]
    costly_suspects: Sequence[Suspects] = ()
    overwrites: bool = True
    differences: list[Difference] = field(default_factory=list)
    gaps: dict[int, tuple[str, float]] = field(default_factory=dict)
    overwritten: set[int] = field(default_factory=set)
    wrong: set[int] = field(default_factory=set)
    _agreeing: set[int] = field(default_factory=set)
    _noise: float = _NOISE
    _next_step: int = 0
    _is_guessing: bool = False
    """Whether torch's input was taken somewhere without knowing the order of its axes."""

    def find_differences(self) -> None:
        for number, step in enumerate(self.run.program.steps):
            while step.operand is not None and self._examine(number, step.operand):
                pass

    def _examine(self, number: int, value: int) -> bool:
        """Compare the input of a layer, or the loss. Returns whether a cause was corrected."""
        self._run_up_to(number)
        if not (counterpart := self._counterpart(number)):
            return False
        (expected, is_sure), actual = counterpart, self.run.read(value)
        gap = expected.gap(actual)
        if gap > _UNRELATED and self._agrees_after(number):
            return False
        name = self._tensor(number)
        self.gaps.setdefault(number, (module_of(name) if name else "loss", gap))
        if gap > self._noise and self._look_into(number, value, expected, gap):
            return True
        if gap <= max(self._noise, self.pair.tolerance):
            self._noise = min(max(self._noise, _GROWTH * gap), _GROWTH * self.pair.tolerance)
            # Padded tokens may differ, and would keep later values from being recognised.
            if Activation(expected.values).gap(actual) > self._noise:
                self._overwrite(value, expected)
        elif self.overwrites and name:
            self._overwrite(value, expected)
            self.overwritten.add(value)
            self._is_guessing |= not is_sure and np.squeeze(actual).ndim > 2
        self._agreeing.add(value)
        return False

    def _look_into(self, number: int, value: int, expected: Activation, gap: float) -> bool:
        """Note the difference if it is a new one. Returns whether its cause was corrected."""
        region, first = self._region(number, value, expected, gap)
        made = {x for node in region.nodes for x in node.outputs}
        is_wide, place = gap > self.pair.tolerance, self._place(region, first, number)
        cause = None
        unexplained = [x.place for x in self.differences if not x.cause]
        # A recurrent layer that differs does so once more after its last step.
        faulty = {module_of(x.at) for x in unexplained if x.at and x.is_inside}
        is_repeated = bool(place.after) and faulty.issuperset(map(module_of, place.after))
        if is_new := made.isdisjoint(self.wrong) and not is_repeated:
            is_costly = is_wide and place.kind not in (x.kind for x in unexplained)
            suspects = [*self.suspects, *(self.costly_suspects if is_costly else ())]
            cause = next(
                filter(None, (region.best_of(listed(region)) for listed in suspects)), None
            )
        if cause:
            self.run.corrections[cause.value] = cause.correction
            self._go_back_to(cause.value)
            place = place._replace(
                is_inside=place.is_inside or (cause.is_in_a_module and first < number)
            )
        elif is_wide:
            self.wrong.update(x for x in made - {value} if self.run.program.upstream[x])
        if cause or (is_new and is_wide and not self._is_guessing):
            is_random = any(node.name == RANDOM_BITS for node in region.nodes)
            self.differences.append(Difference(number, gap, place, cause, is_random))
        return cause is not None

    def _run_up_to(self, number: int) -> None:
        run = self.run
        is_last = number == len(run.program.steps) - 1
        for step in run.program.steps[self._next_step : number + is_last]:
            for leaf in step.leaves:
                if run.program.graph.inputs[leaf] not in run.values:
                    run.set_leaf(leaf, self.pair.chosen.get(leaf))
            run.take(step)
            self._next_step += 1

    def _go_back_to(self, value: int) -> None:
        """To the first step that makes or reads it."""
        for number, step in enumerate(self.run.program.steps[: self._next_step]):
            if any(value in (*node.inputs, *node.outputs) for node in step.nodes):
                self._next_step = number
                return

    def _overwrite(self, value: int, expected: Activation) -> None:
        self.run.overwrite(value, expected)
        self._go_back_to(value)

    def _tensor(self, number: int) -> str | None:
        """torch's name for the weight that a step reads."""
        program = self.run.program
        for leaf in program.steps[number].weights:
            if placement := self.pair.chosen.get(leaf):
                return placement.targets[program.turn(number, leaf, len(placement.targets))]
        return None

    def _counterpart(self, number: int) -> tuple[Activation, bool] | None:
        step = self.run.program.steps[number]
        if not step.weights:
            return Activation(self.run.recording.outputs[0].reshape(())), True
        if not (placement := self.pair.chosen.get(step.weights[0])):
            return None
        found = self.run.counterpart(number, placement.targets)
        # A kernel whose rows are in another order takes its inputs in that order too.
        rows = [reorder for reorder in placement.reorders if not reorder.axis]
        if not found or not rows or len(placement.merges) != 2:
            return found
        expected, is_sure = found
        order = np.argsort(rows[0].positions(expected.values.shape[-1]))
        matters = None if expected.matters is None else expected.matters[..., order]
        return Activation(expected.values[..., order], matters), is_sure

    def _agrees_after(self, number: int) -> bool:
        """Whether the sides are back in step by the next layer, as where a factor only moved."""
        steps = self.run.program.steps
        following = set(steps[number].outputs)
        for later, step in enumerate(steps[number:], number):
            if later > number and following.isdisjoint(step.inputs):
                continue
            if later > number and step.is_layer:
                break
            self._run_up_to(later + 1)
            following.update(step.outputs)
            if any(self.run.nearest.get(x, NONE_NEAR).gap <= self._noise for x in step.outputs):
                return True
        return False

    def _region(
        self, number: int, end: int, expected: Activation, gap: float
    ) -> tuple[Region, int]:
        """The operations on the way back from a value, and the first step there with a weight."""
        limit = max(self._noise, min(_ENTRY * gap, _GROWTH * self.pair.tolerance))
        types = self.run.program.graph.types
        wanted, nodes, entries, first = {end}, [], {}, number
        if self.run.nearest.get(end, NONE_NEAR).gap <= _ENTRY * gap:
            wanted, entries = set(), {end: None}  # torch has this value too, and does more to it.
        for earlier in reversed(range(number)):
            step = self.run.program.steps[earlier]
            for node in reversed(step.nodes):
                if wanted.isdisjoint(node.outputs):
                    continue
                nodes.append(node)
                # A penalty on the weights is no module.
                is_module = node is step.nodes[-1] and types[node.outputs[0]].shape
                first = earlier if is_module and self._tensor(earlier) else first
                for x in node.inputs:
                    if x in self._agreeing or self.run.nearest.get(x, NONE_NEAR).gap <= limit:
                        entries[x] = None
                    else:
                        wanted.add(x)
        so_far = [node for step in self.run.program.steps[:number] for node in step.nodes]
        return Region(self.run, nodes[::-1], [*entries], end, expected, so_far, limit), first

    def _place(self, region: Region, first: int, number: int) -> Place:
        """`first` is the step of the first module whose output differs."""
        run, at = self.run, self._tensor(first)
        names = list(run.recording.uses)
        latest = {run.nearest.get(x, NONE_NEAR).upstream.bit_length() for x in region.entries}
        after = {module_of(names[i - 1]): names[i - 1] for i in sorted(latest - {0})}
        if at and after.pop(module_of(at), None):  # It is recurrent.
            return Place(tuple(after.values()), at, is_inside=not after)
        if at is None or first == number:
            return Place(tuple(after.values()), at, is_inside=False)
        # An embedding has no input but its indices.
        inputs, is_inside = run.recording.inputs.get(at, ()), not region.entries
        for value in map(run.read, region.entries):
            found = aligned(np.asarray(value), inputs)
            is_inside = is_inside or bool(found and found[0].gap(value) <= region.noise)
        return Place(tuple(after.values()), at, is_inside)
