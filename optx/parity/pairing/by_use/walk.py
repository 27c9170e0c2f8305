"""Take the JAX model's steps, and choose a twin for each leaf where it is first used."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optx.parity.arrays import Array
from optx.parity.pairing.by_use.activations import UNLIKE
from optx.parity.pairing.by_use.candidates import Candidates, Option
from optx.parity.pairing.by_use.jax_program import Program, Step
from optx.parity.pairing.by_use.jax_run import JaxRun
from optx.parity.pairing.by_use.outputs import outputs_gap
from optx.parity.pairing.by_use.placements import rows_of
from optx.parity.pairing.by_use.torch_run import Recording, Use
from optx.parity.pairing.readings import Reading
from optx.spec.layout.blocks import Leaf

NOISE = 1e-5
"""A gap that rounding may leave, since tracing and tables keep constants in float32."""
TIE = 2.0
"""Options whose costs differ by less are both plausible."""
_CONFIRMED = -3.0
"""Added to the cost of an option that reproduces one of torch's activations."""
_MOST_TRIED_AT_ONCE = 16


class Choice(NamedTuple):
    step: int
    leaf: int
    options: Sequence[Option]
    rank: int = 0

    @property
    def reading(self) -> Reading | None:
        return self.options[self.rank].reading

    def alternatives(self) -> list[tuple[float, "Choice"]]:
        """The other options, each with how much more it costs."""
        return [
            (max(option.cost - self.options[self.rank].cost, 0), self._replace(rank=rank))
            for rank, option in enumerate(self.options)
            if rank != self.rank
        ]


class Walk:
    """A run of the program that can go back to any choice.

    Args:
        values: Gives a leaf's values under a reading, or without one.

    Attributes:
        choices: Those made so far, in order.
        allowed: The widest gap at which two activations count as the same.
    """

    def __init__(
        self,
        program: Program,
        recording: Recording,
        leaves: Sequence[Leaf],
        candidates: Candidates,
        values: Callable[[int, Reading | None], Array],
    ) -> None:
        self.program, self.candidates = program, candidates
        self.run = JaxRun(program, recording.activations)
        self.choices: list[Choice] = []
        self.allowed = NOISE
        self.values, self._recording, self._leaves = values, recording, leaves
        self._next_step = 0
        self._planned: Sequence[Choice] = ()
        self._claims: dict[str, list[tuple[int, float]]] = {}
        self._stages: dict[int, int] = {}
        """For each value, the stage of torch's computation that it seems to be at."""

    def gap_at(self, number: int) -> float:
        """Go on to a step, and compare its input with torch's activations, or its outputs."""
        steps = self.program.steps
        is_last = number == len(steps) - 1
        while self._next_step < number + is_last:
            self._take(self._next_step)
            self._next_step += 1
        if is_last:
            return outputs_gap(self.run.outputs(), self._recording.outputs)
        return max(self.run.likeness.get(value, UNLIKE).gap for value in steps[number].inputs)

    def follow(self, planned: Sequence[Choice]) -> None:
        """Go back to the first choice that the plan changes. After the plan, the likeliest win."""
        self._planned = planned
        pairs = zip(planned, self.choices, strict=False)
        self._next_step = next((new.step for new, old in pairs if new is not old), self._next_step)
        self.choices = [choice for choice in self.choices if choice.step < self._next_step]
        self._claims = {}
        for choice in self.choices:
            self._claim(choice)

    def _take(self, number: int) -> None:
        step = self.program.steps[number]
        stage = max((self._stages.get(value, 0) for value in step.inputs), default=0)
        for leaf in step.leaves:
            if len(self.choices) < len(self._planned):
                choice = self._planned[len(self.choices)]
            else:
                stages = {stage} if step.inputs else self._recent_stages(number)
                choice = Choice(number, leaf, self._options(step, leaf, stages))
            self.choices.append(choice)
            self._claim(choice)
            self.run.set_leaf(leaf, self.values(leaf, choice.reading))
            if use := self._use(choice.reading):
                stage = max(stage, use.stage)
        self.run.take(step)
        for value in step.outputs:
            gap, upstream = self.run.likeness.get(value, UNLIKE)
            self._stages[value] = self._recording.stage(upstream) if gap <= self.allowed else stage

    def _use(self, reading: Reading | None) -> Use | None:
        return self._recording.uses.get(reading.targets[0]) if reading else None

    def _recent_stages(self, number: int) -> set[int]:
        """Weights that meet only each other, as a norm's scale and variance do, may be anywhere."""
        before = (self.program.steps[earlier] for earlier in reversed(range(number)))
        values = next((step.outputs for step in before if step.inputs), ())
        uses = (self._use(choice.reading) for choice in self.choices[-1:])
        return {0, *(use.stage for use in uses if use), *(self._stages[x] for x in values)}

    def _claim(self, choice: Choice) -> None:
        if reading := choice.reading:
            rows = rows_of(self._leaves[choice.leaf], reading)
            for name in reading.targets:
                self._claims.setdefault(name, []).append(rows)

    def _options(self, step: Step, leaf: int, stages: set[int]) -> list[Option]:
        """The leaf's options, with those first that reproduce one of torch's activations."""
        previous = self.choices[-1].reading if self.choices else None
        options = self.candidates.options(leaf, stages, self._claims, previous)
        if leaf != step.leaves[-1]:
            return options
        best = math.inf
        for rank, (cost, reading) in enumerate(options[:_MOST_TRIED_AT_ONCE]):
            if (use := self._use(reading)) and cost < best + TIE:
                self.run.set_leaf(leaf, self.values(leaf, reading))
                self.run.take(step)
                found = (self.run.likeness.get(value, UNLIKE) for value in step.outputs)
                if any(gap <= self.allowed and upstream & use.bit for gap, upstream in found):
                    options[rank], best = Option(cost + _CONFIRMED, reading), min(best, cost)
        return sorted(options, key=lambda option: option.cost)
