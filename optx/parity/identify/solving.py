"""Solve for an algorithm's settings: a few at once, and then step by step through a run."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from optx.parity.arrays import Array
from optx.parity.identify.replay import DECAY, GAIN, Fit, Replay, States, Values, rms
from optx.spec.algorithms import running

Key = TypeVar("Key", bound=Hashable)

EXACT = 1e-11
"""A relative error that float64's rounding accounts for."""
_USUAL = {
    "beta": (0.9, 0.99, 0.95, 0.999, 0.98, 0.97, 0.93, 0.85, 0.8, 0.7, 0.6, 0.5, 0.3, 0.0),
    "fraction": (0.0, 0.1, 0.5, 0.9, 1.0),
    "non_negative": (0.0, 1e-24, 1e-20, *(10.0**n for n in range(-16, 1, 2)), 0.1, 10.0),
    "positive": (1e-12, 1e-8, 1e-4, 0.01, 0.1, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0),
    "finite": (-1.0, -0.1, 0.0, 0.1, 1.0),
    "decay": (0.0, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0),
    "factor": (1.0, 2.0, 0.5, 4.0, 0.25, 10.0, 0.1),
}
"""For each range of values, where a search without a slope looks."""

_LOGARITHMIC = ("non_negative", "positive", "factor")
_LARGEST, _LARGEST_BETA = 30.0, 0.99999
"""Beyond these, one algorithm can imitate another."""
_NUDGE, _LONGEST_STEP, _MOST_ITERATIONS = 1e-6, 2.0, 30
_SLOW = 0.9
"""An iteration that leaves more of the error than this has found a minimum that is no solution."""
_NO_SLOPE = 1e-8
_MOST_DIGITS = 7


def _moved(value: float, step: float, domain: str) -> float:
    """βs and sizes move on logarithmic scales, so that one step means about the same to all."""
    if domain == "beta":
        return min(max(1 - (1 - value) * math.exp(step), 0.0), _LARGEST_BETA)
    if domain in _LOGARITHMIC:
        return min(value * math.exp(step), max(value, _LARGEST))
    moved = value + step * max(abs(value), 0.1)
    return min(max(moved, 0.0), 1.0) if domain == "fraction" else moved


def shortest_decimal(value: float, tolerance: float, floor: float = 0.0) -> float:
    """The shortest decimal within a relative tolerance, or an absolute one of `floor`."""
    roundings = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 18)))
    return next(x for x in roundings if abs(x - value) <= tolerance * abs(value) + floor)


def is_short(value: float, digits: int) -> bool:
    """Whether it has at most so many significant digits, as a number that someone wrote does."""
    return value == float(f"{value:.{digits}g}")


@dataclass(frozen=True)
class Problem(Generic[Key]):
    """A least-squares problem in a few settings.

    Attributes:
        residuals: From values for all settings to the errors that they leave.
        domains: The settings that may change, each with its range as `hyper` names it.
    """

    residuals: Callable[[Mapping[Key, float]], Array]
    domains: Mapping[Key, str]

    def error(self, values: Mapping[Key, float]) -> float:
        return rms(self.residuals(values))

    def _step(
        self, values: Mapping[Key, float], steps: Sequence[float] | Array
    ) -> dict[Key, float]:
        moves = zip(self.domains.items(), steps, strict=True)
        return {**values, **{k: _moved(values[k], float(x), domain) for (k, domain), x in moves}}

    def descend(self, start: Mapping[Key, float]) -> tuple[dict[Key, float], float]:
        """Gauss-Newton, which returns the values and their error.

        Its steps are the shortest that solve, so a setting that the data do not show stays where
        it is. SciPy's solvers scale such a setting's noise up, and follow it.
        """
        values, residuals = dict(start), self.residuals(start)
        error, slow = rms(residuals), 0
        curved = np.array([x == "beta" or x in _LOGARITHMIC for x in self.domains.values()])
        for _ in range(_MOST_ITERATIONS if self.domains else 0):
            if not EXACT / 1000 < error < math.inf:
                break
            nudged = (self._step(values, -_NUDGE * row) for row in np.eye(len(curved)))
            slopes = np.nan_to_num(
                [self.residuals(x) - residuals for x in nudged], posinf=0, neginf=0
            ).T
            slopes[:, np.abs(slopes).max(axis=0) < _NO_SLOPE * _NUDGE] = 0
            step = _NUDGE * np.linalg.lstsq(slopes, residuals, rcond=_NO_SLOPE)[0]
            step /= max(1.0, np.abs(step * curved).max() / _LONGEST_STEP)
            for share in (1.0, 0.3, 0.05) if step.any() else ():
                tried = self._step(values, share * step)
                if (new := rms(found := self.residuals(tried))) < error:
                    break
            else:
                break
            slow = slow + 1 if new > _SLOW * error else 0
            values, residuals, error = tried, found, new
            if slow > 1 or (slow and error < EXACT):
                break
        return values, error

    def scan(self, start: Mapping[Key, float], keys: Sequence[Key]) -> dict[Key, float]:
        """The best of the usual values, for one of these settings after the other."""
        best = dict(start)
        for key in keys:
            tried = [best, *(best | {key: x} for x in _USUAL[self.domains[key]])]
            errors = list(map(self.error, tried))
            if min(errors) < _SLOW * errors[0]:
                best = tried[int(np.argmin(errors))]
        return best

    def solve(self, start: Mapping[Key, float], enough: float) -> tuple[dict[Key, float], float]:
        """Descend from `start` and, unless that is enough, from the best of the usual values."""
        found = self.descend(start)
        if found[1] > enough and (other := self.scan(start, list(self.domains))) != start:
            return min(found, self.descend(other), key=lambda result: result[1])
        return found

    def search(self, start: Mapping[Key, float]) -> tuple[dict[Key, float], float]:
        """For an error that changes in jumps, as it does under a sign."""
        betas = [key for key, domain in self.domains.items() if domain == "beta"][:2]
        best, least = dict(start), self.error(start)
        # The βs trade off along a narrow valley, so the first is fitted anew for each second.
        for usual in itertools.product(_USUAL["beta"], repeat=len(betas[1:])) if betas else ():
            if least <= EXACT:
                break
            tried = self._best_beta(best | dict(zip(betas[1:], usual, strict=True)), betas[0])
            if (error := self.error(tried)) < least:
                best, least = tried, error
        if least <= EXACT or not self.domains:
            return best, least
        simplex = 0.2 * np.vstack([np.zeros(len(self.domains)), np.eye(len(self.domains))])
        found = minimize(
            lambda x: self.error(self._step(best, x)),
            simplex[0],
            method="Nelder-Mead",
            options={"initial_simplex": simplex, "xatol": 1e-3, "maxfev": 120},
        )
        best = self._step(best, found.x)
        best = min([*_decimals_near(best, betas), best], key=lambda x: max(self.error(x), EXACT))
        return best, self.error(best)

    def _best_beta(self, values: dict[Key, float], key: Key) -> dict[Key, float]:
        found = minimize_scalar(
            lambda x: self.error(values | {key: -math.expm1(x)}),
            bounds=(math.log(1e-4), 0),
            options={"xatol": 3e-3},
        )
        beta = -math.expm1(found.x)
        tried = (values | {key: x} for x in (round(beta, 2), round(beta, 3), beta) if x < 1)
        return min(tried, key=lambda x: max(self.error(x), EXACT))

    def rounded(self, values: Mapping[Key, float], before: Mapping[Key, float]) -> dict[Key, float]:
        """Each setting as it was `before`, or else as short as can be, at no cost in error."""
        values, allowed = dict(values), max(3 * self.error(values), EXACT)
        for key in self.domains:
            roundings = (float(f"{values[key]:.{n}g}") for n in range(1, _MOST_DIGITS + 1))
            for x in dict.fromkeys([before[key], 0.0, *roundings]):
                in_range = self.domains[key] != "beta" or x < 1
                if x == values[key] or (in_range and self.error(values | {key: x}) <= allowed):
                    values[key] = x
                    break
        return values


def _decimals_near(values: dict[Key, float], betas: Sequence[Key]) -> Iterator[dict[Key, float]]:
    for places in (2, 3):
        near = [
            [round(values[key] + k * 10.0**-places, places) for k in (0, -1, 1, -2, 2)]
            for key in betas
        ]
        for chosen in itertools.product(*near):
            if all(0 <= x < 1 for x in chosen):
                yield values | dict(zip(betas, chosen, strict=True))


_ROUNDING = 10 * EXACT
_MARGIN = 3
"""An error counts as noise up to this many times the noise that has been seen."""
_LOOK_BACK, _LOOK_AHEAD = 12, 24
"""In steps, for a change that shows only when it flips a sign."""
_MOST_JUMPS = 3


def follow(replay: Replay, given: Iterable[Values], noise: float, *, steady: bool) -> Fit:
    """The settings of as many steps as can be reproduced.

    Args:
        replay: The algorithm, and what it is to reproduce.
        given: The first steps' settings, as far as they are known. The first has them all.
        noise: The error that the algorithm left so far.
        steady: Whether only the rate and the decay may change.
    """
    return _Follower(replay, noise, steady).run(iter(given))


class _Follower:
    """Takes one step after another, and changes the fewest settings wherever the last ones fail."""

    def __init__(self, replay: Replay, noise: float, steady: bool) -> None:
        self.replay, self.seen, self.noise, self.steady = replay, replay.seen, noise, steady
        self.rows: list[Values] = []
        self.rates: list[float] = []
        self.shrinks = np.zeros(self.seen.steps)
        self.past: deque[States] = deque([replay.start()], _LOOK_BACK + 1)
        """The states before the last few steps, and before the next."""
        self.planned: Iterator[Values] = iter(())
        self.last_planned: Values = {}
        self.jumps = 0

    @property
    def threshold(self) -> float:
        return min(max(_MARGIN * self.noise, _ROUNDING), self.seen.tolerance)

    def run(self, given: Iterator[Values]) -> Fit:
        first = next(given)
        self.planned = itertools.chain([first], given)
        while len(self.rows) < self.seen.steps and self._next_step():
            pass
        settings = {name: np.array([row[name] for row in self.rows]) for name in first}
        rates, algorithm = np.array(self.rates), self.replay.algorithm
        if rates.any() and not running.decays_by_gradient(algorithm):
            decay, moving = settings[DECAY], np.flatnonzero(rates)
            if self.replay.traits.proportional[True]:  # Then it is hidden while the rate is 0.
                decay[: moving[0]] = decay[moving[0]]
        shrinks = self.shrinks[: len(rates)]
        return Fit(algorithm, self.replay.cautious, rates, settings, shrinks, self.noise)

    def _take(self, values: Values, limit: float) -> bool:
        """Make the next step with these settings, if its error is within the limit."""
        residuals, states, rate = self.replay.advance(self.past[-1], len(self.rows), values)
        if rms(residuals) > limit:
            return False
        self._keep(values, states, rate)
        return True

    def _keep(self, values: Values, states: States, rate: float) -> None:
        self.rows.append(values)
        self.rates.append(rate)
        self.past.append(states)

    def _guesses(self) -> list[Values]:
        """The next step's likely settings: those that were given, or on a line, or the last."""
        last = self.rows[-1] if self.rows else {}
        if planned := next(self.planned, None):
            # The plan may be another tensor's, whose decay is another.
            changes = {k: x for k, x in planned.items() if self.last_planned.get(k) != x}
            self.last_planned, values = planned, {**last, **changes}
            return (
                [values, values | {DECAY: last[DECAY]}] if last and DECAY in changes else [values]
            )
        if len(self.rows) < 3 or last is self.rows[-2]:
            return [last]
        a, b, c = self.rows[-3:]
        return [{k: 2 * x - b[k] if a[k] != b[k] != x else x for k, x in c.items()}, last]

    def _next_step(self) -> bool:
        """Find settings that reproduce the next step, and take it. Returns whether there were."""
        guesses = self._guesses()
        if any(self._take(values, self.threshold) for values in guesses):
            return True
        start = guesses[-1]
        if self._only_shrinks(start):
            return True
        moving = [name for name in start if guesses[0][name] != start[name]]
        results = [(start, self._problem(()).error(start))]
        for names, thorough in self._subsets(list(start), moving):
            problem = self._problem(names)
            if thorough:
                values, error = problem.solve(start, self.threshold)
            else:
                values, error = problem.descend(guesses[0] if names == moving else start)
            if error <= self.threshold:
                written = self._as_written(values, start)
                return self._take(written if moving else self._plainest(written, start), np.inf)
            results.append((values, error))
        # Nothing is exact, so this is noise: the fewest changes that come near the best will do.
        least = min(error for _, error in results)
        if least <= self.seen.tolerance:
            allowed = min(_MARGIN * least, self.seen.tolerance)
            chosen, self.noise = next(result for result in results if result[1] <= allowed)
            return self._take(self._as_written(chosen, start), np.inf)
        if self.steady:
            return False
        return self._jump(start) if self.replay.traits.takes_signs else self._look_back(start)

    def _as_written(self, values: Values, start: Values) -> Values:
        """Round the settings that have jumped. Those on a curve were never short decimals."""
        earlier = self.rows[-2] if len(self.rows) > 1 else start
        jumped = [name for name, x in start.items() if earlier[name] == x != values[name]]
        return self._problem(jumped).rounded(values, start) if jumped else values

    def _plainest(self, values: Values, start: Values) -> Values:
        """Muon cannot tell a larger gradient from a lower momentum: prefer a short decimal."""

        def is_plain(found: Values) -> bool:
            return all(x == start[k] or is_short(x, 3) for k, x in found.items())

        if self.steady or is_plain(values):
            return values
        other, error = self._problem([GAIN]).descend(start)
        if error <= self.threshold and is_plain(written := self._as_written(other, start)):
            return written
        return values

    def _subsets(self, names: list[str], moving: list[str]) -> Iterator[tuple[list[str], bool]]:
        """Settings to solve for together, and whether to search beyond the nearest minimum."""
        names = [DECAY] if self.steady or self.replay.traits.takes_signs else names
        singles = [[name] for name in sorted(names, key=lambda name: name != DECAY)]
        more = [moving + one for one in singles if moving and one[0] not in moving]
        own = [name for name in names if name in running.hypers(type(self.replay.algorithm))]
        quick = [moving, *singles, *more, own, [*own, DECAY]]
        for subset, thorough in dict.fromkeys(
            [*((tuple(x), False) for x in quick), *((tuple(x), True) for x in singles)]
        ):
            # With as many unknowns as elements, anything would fit.
            if subset and (len(subset) + 1 < self.seen.updates[0].size or subset == (DECAY,)):
                yield list(subset), thorough

    def _problem(self, names: Sequence[str]) -> Problem[str]:
        """That of finding these settings for the next step."""
        states, step = self.past[-1], len(self.rows)
        return Problem(
            lambda values: self.replay.advance(states, step, values)[0],
            {name: self.replay.domains[name] for name in names},
        )

    def _only_shrinks(self, values: Values) -> bool:
        """Take a step at which the parameter decays although the rate is 0, if this is one."""
        step, p = len(self.rows), self.seen.watched_values
        updates = self.seen.updates[step].ravel()
        share = -float(updates @ p) / (float(p @ p) or 1.0)
        left = (updates + share * p) * self.seen.weights[step]
        if not share or rms(left) > self.threshold or not self.replay.traits.proportional[True]:
            return False
        self.shrinks[step] = share
        self._keep(values, self.replay.predict(self.past[-1], step, values, 0.0)[1], 0.0)
        return True

    def _redo(self, rows: Sequence[Values], back: int) -> bool:
        """Go back so many steps, and take these in their place."""
        for _ in range(back):
            self.rows.pop(), self.rates.pop(), self.past.pop()
        return all(self._take(values, self.seen.tolerance) for values in rows)

    def _look_back(self, start: Values) -> bool:
        """A setting that only enters the state, or a step at the rate 0, shows one step later."""
        if len(self.past) < 2:
            return False
        step, states, last = len(self.rows), self.past[-2], self.rows[-1]
        for name in start:

            def rows(values: Mapping[int, float], name: str = name) -> list[Values]:
                return [{**last, name: values[0]}, {**start, name: values[1]}]

            problem = Problem(
                lambda values: self.replay.residuals(rows(values), step - 1, states),
                dict.fromkeys((0, 1), self.replay.domains[name]),
            )
            before = {0: last[name], 1: start[name]}
            values, error = problem.solve(before, self.threshold)
            if error <= self.threshold:
                return self._redo(rows(problem.rounded(values, before)), 1)
        return False

    def _jump(self, start: Values) -> bool:
        """Find the one jump in a setting that accounts for the signs of the steps around here."""
        self.jumps += 1
        if self.jumps > _MOST_JUMPS:
            return False
        step = len(self.rows)
        stop = min(step + _LOOK_AHEAD, self.seen.steps)
        best: tuple[int, list[Values], int] | None = None
        for back in range(len(self.past)):
            own = [*self.rows[step - back :], *[start] * (stop - step)]
            for change, length in itertools.product(self._changes(start), (len(own), 1)):
                rows: list[Values] = [{**row, **change} for row in own[:length]]
                rows += own[length:]
                reached = self._first_miss(rows, step - back, self.past[-1 - back])
                if reached > (best[0] if best else step):
                    best = reached, rows[: reached - step + back], back
                if reached == stop:
                    return self._redo(rows, back)
        return best is not None and self._redo(*best[1:])

    def _changes(self, start: Values) -> Iterator[Values]:
        """The jumps that people write, in one setting at a time."""
        domains = self.replay.domains
        subsets = [[name] for name in start]
        betas = [name for name in start if domains[name] == "beta"]
        if len(betas) > 1 and len({start[name] for name in betas}) == 1:
            subsets.insert(0, betas)  # Signum is Lion with one β.
        for names in subsets:
            now, domain = start[names[0]], domains[names[0]]
            near = [round(now + k / 100, 6) for k in (-1, 1, -2, 2)] if domain == "beta" else []
            for value in dict.fromkeys([*_USUAL[domain], *(x for x in near if 0 <= x < 1)]):
                if value != now:
                    yield dict.fromkeys(names, value)

    def _first_miss(self, rows: Sequence[Values], first: int, states: States) -> int:
        """The first step that these settings do not reproduce."""
        errors = enumerate(map(rms, self.replay.errors(rows, first, states)), first)
        return next((step for step, x in errors if x > self.seen.tolerance), first + len(rows))
