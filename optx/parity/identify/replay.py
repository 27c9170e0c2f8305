"""Run an algorithm's own function on observed gradients, and measure how far off it is."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from optx.parity.arrays import Array
from optx.spec.algorithms import (
    Algorithm,
    Ops,
    Settings,
    reach,
    running,
)
from optx.spec.algorithms.base import Shape, State
from optx.spec.schedule import Schedule
from optx.spec.tensors import Form

_ROUNDING = 1e-4
"""torch's update is read from the parameter, so errors are weighed against this share of it."""
_NEVER_ZERO = 1e-100
_OUR_NAMES = {"beta1": "b1", "beta2": "b2", "decay": "alpha", "beta": "momentum"}
"""For other libraries' names of settings, those of our algorithms."""

Shown: TypeAlias = Mapping[str, Array]
"""The numbers that an optimizer shows of itself at each step, under our algorithms' names."""


def shown_numbers(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The scalars of a parameter group, or of injected hyperparameters, under our names.

    The rate and the decay are left out. They are always measured, since masks, factors and
    conventions stand between them and the update.
    """
    renamed = {ours: stated[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in stated}
    if isinstance(betas := stated.get("betas"), tuple | list):
        renamed |= dict(zip(("b1", "b2", "b3"), betas, strict=False))
    return {
        name: x
        for name, x in {**renamed, **stated}.items()
        if name not in ("lr", "learning_rate", DECAY)
        and (type(x) in (int, float) or getattr(x, "ndim", None) == 0)
    }


@dataclass(frozen=True, eq=False)
class Observed:
    """Runs from a fresh state, in each of which the parameter is held still.

    Attributes:
        grads: As `(runs, period, *shape)`. A longer run repeats them.
        values: The parameter, as `(runs, *shape)`.
        watched: The elements whose updates were kept.
        updates: As `(steps, runs, watched)`.
        tolerance: The relative error up to which an algorithm reproduces them.
        orthogonalized: Whether a probe showed that, without which Muon is not worth trying.
        count: How many updates the algorithm had counted before the first of these.
        axis: The axis along which Flax stores the tensor in parts, if it does.
        cuts: Where those parts meet.
        form: How the tensor is made of matrices.
        shown: Sets of settings that may be the tensor's. One counts only if the updates confirm it.
    """

    grads: Array
    values: Array
    watched: Array
    updates: Array
    tolerance: float
    orthogonalized: bool = False
    count: int = 0
    axis: int = 0
    cuts: tuple[int, ...] = ()
    form: Form = "outputs first"
    shown: Sequence[Shown] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    @property
    def steps(self) -> int:
        return len(self.updates)

    @property
    def first_move(self) -> int:
        """The first step at which anything moves: a warm-up may start from 0."""
        return int(np.argmax(self.updates.any(axis=(1, 2))))

    def until(self, steps: int) -> "Observed":
        return replace(self, updates=self.updates[:steps])

    def starting_at(self, step: int) -> "Observed":
        """For a tensor that was frozen until then."""
        return replace(
            self,
            grads=np.roll(self.grads, -step, axis=1),
            updates=self.updates[step:],
            shown=[{name: x[step:] for name, x in own.items()} for own in self.shown],
        )

    def only(self, runs: Any) -> "Observed":
        """`runs` is a slice or a mask."""
        return replace(
            self, grads=self.grads[runs], values=self.values[runs], updates=self.updates[:, runs]
        )

    def joined(self, other: "Observed") -> "Observed":
        """With the runs of another observation of the same tensor and steps."""
        return replace(
            self,
            grads=np.concatenate([self.grads, other.grads]),
            values=np.concatenate([self.values, other.values]),
            updates=np.concatenate([self.updates, other.updates], axis=1),
        )

    def at_zero(self) -> "Observed":
        """The runs at `p = 0`, in which no decay has an effect."""
        return self.only(~self.values.reshape(len(self.values), -1).any(axis=1))

    def usable(self) -> "Observed | None":
        """The runs that move, up to the first NaN. Some algorithms do neither at `p = 0`."""
        finite = np.asarray(np.isfinite(self.updates).all(axis=2))
        moves = self.updates.any(axis=(0, 2)) & finite[:2].all(axis=0)
        if not moves.any():
            return None
        broken = np.flatnonzero(~finite[:, moves].all(axis=1))
        return self.only(moves).until(min(broken.tolist(), default=self.steps))

    @functools.cached_property
    def watched_values(self) -> Array:
        """The watched elements of the parameter, one run after another."""
        return self.values.reshape(len(self.values), -1)[:, self.watched].ravel()

    @functools.cached_property
    def as_one_vector(self) -> "Observed":
        """All runs' watched elements in a row, which is the same to an elementwise algorithm."""
        runs, period = self.grads.shape[:2]
        grads = self.grads.reshape(runs, period, -1)[..., self.watched].swapaxes(0, 1)
        return replace(
            self,
            grads=grads.reshape(1, period, -1),
            values=self.watched_values[None],
            watched=np.arange(len(self.watched_values)),
            updates=self.updates.reshape(self.steps, 1, -1),
        )

    @functools.cached_property
    def weights(self) -> Array:
        """For each step and element, one over its usual size, so that faint ones count too."""
        updates = self.updates.reshape(self.steps, -1)
        lengths = np.abs(updates).max(axis=1, keepdims=True)
        lengths[lengths == 0] = lengths.max() or 1.0
        sizes = np.sqrt(np.mean((updates / lengths) ** 2, axis=0))
        floor = _ROUNDING * np.abs(self.watched_values) + _NEVER_ZERO
        return np.asarray(1 / (lengths * sizes + floor))


@dataclass(frozen=True)
class Traits:
    """What two steps show of an algorithm, which decides how it is fitted.

    Attributes:
        takes_signs: Whether it calls `ops.sign`. Its error then has no slope to follow.
        orthogonalizes: Whether it orthogonalises. Its error then has local minima.
        proportional: Whether the update is the rate times something that the rate has no part in:
            without decay, and with it.
    """

    takes_signs: bool
    orthogonalizes: bool
    proportional: tuple[bool, bool]


class _Watching(Ops):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()

    def sign(self, x: Any) -> Any:
        self.used.add("sign")
        return super().sign(x)

    def _iterate_on_wide(self, batch: Any, iteration: Any) -> Any:
        self.used.add("orthogonalize")
        return batch


@functools.lru_cache(4096)
def traits(algorithm: Algorithm, shape: Shape) -> Traits:
    """Step an algorithm twice on a tensor of this shape, at two rates and two decays."""
    ops = _Watching()
    x = np.cos(np.arange(2 * math.prod(shape))).reshape(2, *shape)

    def two_steps(lr: float, weight_decay: float) -> Array:
        try:
            state = running.fresh_state(algorithm, x[0, ...])
            for t in (1, 2):
                h = running.as_numbers(running.settings_on_host(algorithm, t, lr**t, weight_decay))
                update, state = running.run(algorithm, ops, x[t - 1, ...], state, x[0, ...], h)
        except Exception:  # A user's algorithm need not take every shape.
            return np.full(x[0].size, np.nan)
        return np.asarray(np.ravel(update) / lr**2)

    def is_proportional(decay: float) -> bool:
        return np.allclose(two_steps(0.5, decay), two_steps(1.0, decay), rtol=1e-12, atol=1e-15)

    proportional = is_proportional(0.0), is_proportional(0.1)
    return Traits("sign" in ops.used, "orthogonalize" in ops.used, proportional)


DECAY, GAIN = "weight_decay", "gradient scale"
"""The settings that every algorithm has, besides the rate and its own: the weight decay, and a
factor on the gradient."""

Values: TypeAlias = Mapping[str, float]
"""The settings of one step, without the rate."""
States: TypeAlias = Sequence[State]
"""One for each run."""

_TRIAL_RATE = 1e-3
_SECANT_STEPS = 10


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
        """Whether a decay is added to the gradient."""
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
        """The settings of one step after another."""
        return map(self.at, range(self.steps))

    def reproduces(self, seen: Observed) -> bool:
        """Whether its settings give these updates, at whichever rates."""
        errors = Replay(self.algorithm, seen, cautious=self.cautious).errors(self.rows())
        return all(np.abs(own).max() <= seen.tolerance for own in errors)


def starting_values(algorithm: Algorithm) -> dict[str, float]:
    """The settings that can be fitted. One that is 0 or `None` may switch code off, and stays."""
    own = {name: getattr(algorithm, name) for name in running.hypers(type(algorithm))}
    numbers = {k: x(0) if isinstance(x, Schedule) else float(x) for k, x in own.items() if x}
    return numbers | {DECAY: 0.0, GAIN: 1.0}


def with_shown(rows: Iterable[Values], shown: Shown, steps: int) -> Iterator[Values]:
    """Each step's settings, with the shown values in place of their own. The last row repeats."""
    row: Values = {}
    rows = iter(rows)
    for step in range(steps):
        row = next(rows, row)
        yield {name: float(shown[name][step]) if name in shown else x for name, x in row.items()}


def rms(residuals: Array) -> float:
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
        self.seen = seen.as_one_vector if reach(algorithm) == "elements" else seen
        own = running.hypers(type(algorithm))
        self.domains = own | {DECAY: "decay", GAIN: "factor"}
        self._ops = Ops(form=seen.form)
        self._unfitted = {name: getattr(algorithm, name) for name in own}

    def start(self) -> States:
        """Each run's state before the first step."""
        seen = self.seen
        return [running.fresh_state(self.algorithm, np.asarray(p), seen.form) for p in seen.values]

    def predict(
        self, states: States, step: int, values: Values, rate: float
    ) -> tuple[Array, States]:
        """The watched elements' updates at one step, and the new states."""
        seen, t, gain = self.seen, self.seen.count + step + 1, values[GAIN]
        numbers, updates, after = {**self._unfitted, **values}, [], []
        try:
            corrections = running.bias_corrections(type(self.algorithm), numbers, t)
            h = Settings(
                t=running.as_numbers(t),
                lr=rate,
                bias_correction=corrections,
                cautious=self.cautious,
                **numbers,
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
        # The secant method, from the rate 0.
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

    def errors(
        self, rows: Iterable[Values], first: int = 0, states: States | None = None
    ) -> Iterator[Array]:
        """The relative errors of one step after another, by default from the start."""
        states = states or self.start()
        for step, values in zip(range(first, self.seen.steps), rows, strict=False):
            errors, states, _ = self.advance(states, step, values)
            yield errors

    def residuals(
        self, rows: Iterable[Values], first: int = 0, states: States | None = None
    ) -> Array:
        """All of `errors`, end to end."""
        return np.concatenate(list(self.errors(rows, first, states)))


def _multiple(a: Array, b: Array) -> float:
    """The multiple of `b` that is nearest to `a`."""
    power = float(b @ b)
    return float(a @ b) / power if power else 0.0
