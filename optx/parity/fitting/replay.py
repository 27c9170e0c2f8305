"""Run an algorithm's own function on observed gradients, and measure how far off it is."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from optx.parity.arrays import Array
from optx.parity.fitting.candidates import traits
from optx.parity.fitting.observed import Observed
from optx.spec.algorithms import Algorithm, Ops, Settings, running
from optx.spec.algorithms.base import State
from optx.spec.schedule import Schedule

DECAY, GAIN = "weight_decay", "gradient scale"
"""The settings that every algorithm has, besides the rate and its own."""

Values: TypeAlias = Mapping[str, float]
"""The settings of one step, without the rate."""
States: TypeAlias = Sequence[State]
"""One for each run."""

_TRIAL_RATE = 1e-3
_SECANT_STEPS = 4


@dataclass(frozen=True, eq=False)
class Fit:
    """An algorithm and the settings with which it reproduces some steps.

    Attributes:
        algorithm: Its flags count. Its numbers are only where the fit started.
        cautious: Whether the decay is cautious.
        rates: The learning rate at each step.
        settings: `DECAY`, `GAIN` and each fitted `hyper`, at each step.
        shrinks: The share of the parameter that decays at a step whose rate is 0.
        noise: The relative error that was left.
    """

    algorithm: Algorithm
    cautious: bool
    rates: Array
    settings: Mapping[str, Array]
    shrinks: Array
    noise: float

    @property
    def steps(self) -> int:
        return len(self.rates)

    @property
    def has_l2(self) -> bool:
        return running.decays_by_gradient(self.algorithm) and bool(self.settings[DECAY].any())

    @property
    def is_steady(self) -> bool:
        """Whether nothing changes but the rate and the decay."""
        return not any(np.ptp(x) for name, x in self.settings.items() if name != DECAY)

    def until(self, steps: int) -> "Fit":
        settings = {name: values[:steps] for name, values in self.settings.items()}
        return replace(
            self, rates=self.rates[:steps], settings=settings, shrinks=self.shrinks[:steps]
        )

    def at(self, step: int) -> dict[str, float]:
        return {name: float(values[step]) for name, values in self.settings.items()}

    def rows(self) -> Iterable[Values]:
        return map(self.at, range(self.steps))


def starting_values(algorithm: Algorithm) -> dict[str, float]:
    """The settings that can be fitted. One that is 0 or `None` may switch code off, and stays."""
    own = {name: getattr(algorithm, name) for name in running.hypers(type(algorithm))}
    numbers = {k: x(0) if isinstance(x, Schedule) else float(x) for k, x in own.items() if x}
    return numbers | {DECAY: 0.0, GAIN: 1.0}


def size(residuals: Array) -> float:
    """The root mean square, with NaN as infinity."""
    square = float(residuals @ residuals) / len(residuals)
    return math.sqrt(square) if square < math.inf else math.inf


class Replay:
    """One algorithm on one observation.

    Attributes:
        domains: The range of each setting, as `hyper` names it.
    """

    def __init__(self, algorithm: Algorithm, seen: Observed, *, cautious: bool = False) -> None:
        self.algorithm, self.cautious = algorithm, cautious
        self.traits = traits(algorithm, seen.shape)
        self.seen = seen.as_one_vector if self.traits.elementwise else seen
        own = running.hypers(type(algorithm))
        self.domains = own | {DECAY: "decay", GAIN: "factor"}
        self._ops = Ops(form=seen.form)
        self._unfitted = {name: getattr(algorithm, name) for name in own}

    def start(self) -> States:
        return [running.fresh_state(self.algorithm, np.asarray(p)) for p in self.seen.values]

    def predict(
        self, states: States, step: int, values: Values, rate: float
    ) -> tuple[Array, States]:
        """The watched elements' updates, and the new states."""
        seen, t, gain = self.seen, self.seen.count + step + 1, values[GAIN]
        numbers, updates, after = {**self._unfitted, **values}, [], []
        try:
            corrections = running.bias_corrections(type(self.algorithm), numbers, t)
            h = Settings(
                t=t, lr=rate, bias_correction=corrections, cautious=self.cautious, **numbers
            )
            for run, state in enumerate(states):
                g, p = seen.grads[run, step % seen.grads.shape[1], ...], seen.values[run, ...]
                update, new = running.run(self.algorithm, self._ops, g * gain, state, p, h)
                updates.append(np.ravel(update)[seen.watched])
                after.append(new)
        except Exception:  # A user's algorithm, at settings that the search made up.
            return np.full(seen.updates[0].size, np.nan), states
        return np.concatenate(updates), after

    def advance(self, states: States, step: int, values: Values) -> tuple[Array, States, float]:
        """One step at the rate that fits best: the relative errors, the new states, that rate."""
        weights = self.seen.weights[step]
        target = self.seen.updates[step].ravel() * weights
        if self.traits.proportional[bool(values[DECAY])]:
            unit, after = self.predict(states, step, values, 1.0)
            unit *= weights
            rate = _multiple(target, unit)
            return target - rate * unit, after, rate
        before, rate = (0.0, self.predict(states, step, values, 0.0)[0] * weights), _TRIAL_RATE
        for _ in range(_SECANT_STEPS + 1):
            made, after = self.predict(states, step, values, rate)
            made *= weights
            share = _multiple(target - before[1], made - before[1])
            better = before[0] + share * (rate - before[0])
            if not abs(better - rate) > 1e-13 * abs(rate):
                break
            before, rate = (rate, made), better
        return target - made, after, rate

    def residuals(
        self, rows: Iterable[Values], first: int = 0, states: States | None = None
    ) -> Array:
        """The relative errors of consecutive steps, by default from the start."""
        states, found = states or self.start(), []
        for step, values in zip(range(first, self.seen.steps), rows, strict=False):
            errors, states, _ = self.advance(states, step, values)
            found.append(errors)
        return np.concatenate(found)


def _multiple(a: Array, b: Array) -> float:
    power = float(b @ b)
    return float(a @ b) / power if power else 0.0
