"""Find which algorithm a black box runs on a tensor, and with which settings.

At `p = 0` no decay has an effect, so the algorithm's own settings are fitted there first, with the
rate free at every step. Only then come the decay and the other runs.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from optx.parity.fitting.candidates import candidates, family, suits
from optx.parity.fitting.following import follow
from optx.parity.fitting.observed import Observed
from optx.parity.fitting.replay import DECAY, GAIN, Fit, Replay, Values, starting_values
from optx.parity.fitting.solving import EXACT, Problem
from optx.spec.algorithms import Algorithm, running

_FITTED_STEPS = 6
"""Settings are fitted to this many steps, and must then hold for the rest."""
_PLAUSIBLE = 1e-3
"""An algorithm that misses the very first update by more is not tried further."""
_MOST_FAILURES = 3
"""After so many tensors of a rank that nothing fits, only what fitted others is tried."""
_MOST_CHANGING = 6
"""So many of the algorithms that came nearest are tried with a setting that changes."""


@dataclass(frozen=True)
class _Tuned:
    algorithm: Algorithm
    values: Values
    error: float


class Fitter:
    """Fits one tensor after another. What fitted one is tried first on the next.

    Args:
        hints: Algorithms to try early, such as those of a recipe that is known to be in use.
    """

    def __init__(self, hints: Sequence[Algorithm] = ()) -> None:
        self._hints = hints
        self._known: list[Fit] = []
        self._failures: Counter[bool] = Counter()

    def fit(self, *observed: Observed | None) -> list[Fit | None]:
        """A fit of each observation's first steps, or `None` where no algorithm reproduces them.

        Those with steady settings are fitted first, since they tell what the others may be.
        """
        searches = [seen and _Search(seen, self._hints) for seen in observed]
        fits = [search and self._steady(search) for search in searches]
        pairs = zip(fits, searches, strict=True)
        return [fit or (search and self._changing(search)) for fit, search in pairs]

    def _suitable(self, seen: Observed) -> list[Fit]:
        return [fit for fit in self._known if suits(fit.algorithm, seen)]

    def _gave_up(self, seen: Observed) -> bool:
        return self._failures[len(seen.shape) > 1] >= _MOST_FAILURES

    def _steady(self, search: "_Search") -> Fit | None:
        seen = search.seen
        for known in sorted(self._suitable(seen), key=lambda fit: not fit.is_steady):
            replay = Replay(known.algorithm, seen, cautious=known.cautious)
            if (fit := follow(replay, known.rows(), known.noise, steady=True)).steps == seen.steps:
                return fit
        return None if self._gave_up(seen) else self._remember(search.steady())

    def _changing(self, search: "_Search") -> Fit | None:
        if self._gave_up(search.seen):
            return None
        fit = search.changing(self._suitable(search.seen))
        self._failures[len(search.seen.shape) > 1] += fit is None
        return self._remember(fit)

    def _remember(self, fit: Fit | None) -> Fit | None:
        if fit:
            self._known.append(fit)
        return fit


def follow_run(opening: Fit, seen: Observed, run: Observed, others: Sequence[Fit] = ()) -> Fit:
    """Carry a fit of the first steps, `seen`, on through as much of a whole `run` as can be.

    The first steps leave some things open, such as where a decay of 0 would be added, so each
    reading of them is tried. `others` are fits of other tensors' whole runs.
    """
    for other in others:
        if other.algorithm == opening.algorithm and other.steps == run.steps:
            replay = Replay(other.algorithm, run, cautious=other.cautious)
            if (fit := follow(replay, other.rows(), other.noise, steady=True)).steps == run.steps:
                return fit
    fits = []
    for steady in (True, False):
        for algorithm, cautious, rows in _readings(opening, seen):
            replay = Replay(algorithm, run, cautious=cautious)
            fits.append(follow(replay, rows, opening.noise, steady=steady))
            if fits[-1].steps == run.steps:
                return fits[-1]
    return max(fits, key=lambda fit: fit.steps)


def _readings(opening: Fit, seen: Observed) -> Iterator[tuple[Algorithm, bool, list[Values]]]:
    yield opening.algorithm, opening.cautious, list(opening.rows())
    found = [(opening.algorithm, opening.cautious)]
    for algorithm in candidates(seen, ()):
        start = starting_values(algorithm)
        if (
            family(algorithm) != family(opening.algorithm)
            or start.keys() != opening.settings.keys()
        ):
            continue
        for cautious in _cautions(algorithm):
            replay = Replay(algorithm, seen, cautious=cautious)
            rows = list(opening.rows())
            if (algorithm, cautious) not in found and all(
                np.abs(replay.residuals(rows[:steps])).max() <= seen.tolerance
                for steps in (seen.first_move + 1, seen.steps)
            ):
                found.append((algorithm, cautious))
                yield algorithm, cautious, rows


def _cautions(algorithm: Algorithm) -> tuple[bool, ...]:
    return (False,) if running.decays_by_gradient(algorithm) else (False, True)


def _constant(replay: Replay, names: Sequence[str]) -> Problem[str]:
    return Problem(
        lambda values: replay.residuals(itertools.repeat(values)),
        {name: replay.domains[name] for name in names},
    )


class _Search:
    """The search for one observation's algorithm."""

    def __init__(self, seen: Observed, hints: Sequence[Algorithm]) -> None:
        self.seen, self._hints = seen, hints
        at_zero = seen.at_zero()
        self._fixed = (GAIN, DECAY) if len(at_zero.values) else (GAIN,)
        self._at_zero = at_zero if len(at_zero.values) else seen
        self._first = self._at_zero.only(slice(2)).until(self._at_zero.first_move + 1)
        self._early = self._at_zero.until(self._at_zero.first_move + _FITTED_STEPS)
        self._early_with_decay = seen.until(seen.first_move + _FITTED_STEPS // 2)
        self._solved: dict[Hashable, tuple[Values, float]] = {}
        self._tuned: list[_Tuned] = []

    def _free(self, values: Values) -> list[str]:
        return [name for name in values if name not in self._fixed]

    def _solve(self, algorithm: Algorithm, start: Values, seen: Observed) -> tuple[Values, float]:
        """Forms of a class that start alike differ in what these steps do not show."""
        replay = Replay(algorithm, seen)
        problem = _constant(replay, self._free(start))
        key = (
            type(algorithm),
            id(seen),
            *start,
            (problem.residuals(start).round(9) + 0.0).tobytes(),
        )
        if key not in self._solved:
            if seen is self._first:  # A first update shows sizes such as ε, and no β.
                sizes = [name for name, domain in problem.domains.items() if domain != "beta"]
                found = _constant(replay, sizes).solve(start, seen.tolerance)
            elif replay.traits.takes_signs:
                found = problem.search(start)
            elif replay.traits.orthogonalizes:
                found = problem.solve(start, seen.tolerance)
            else:
                found = problem.descend(start)
            self._solved[key] = found
        return self._solved[key]

    def _tune(self, algorithm: Algorithm) -> _Tuned | None:
        defaults = starting_values(algorithm)
        values, error = self._solve(algorithm, defaults, self._first)
        if error > max(_PLAUSIBLE, self.seen.tolerance):
            return None
        seen = self._at_zero if Replay(algorithm, self._first).traits.takes_signs else self._early
        values, error = self._solve(algorithm, values, seen)
        if error <= self.seen.tolerance:
            values = _constant(Replay(algorithm, seen), self._free(values)).rounded(
                values, defaults
            )
        return _Tuned(algorithm, values, error)

    def _complete(
        self, algorithm: Algorithm, rows: Sequence[Values], noise: float, *, steady: bool
    ) -> Fit | None:
        """Add the decay to the first steps' settings, and follow them through all runs."""
        enough = max(10 * noise, EXACT)
        for cautious in _cautions(algorithm):
            early = Replay(algorithm, self._early_with_decay, cautious=cautious)
            start, later = (
                rows[0],
                [{k: x for k, x in row.items() if k != DECAY} for row in rows[1:]],
            )
            # The decay may enter the state at a step whose rate is 0, so it is needed beforehand.
            problem = _constant(early, [DECAY])
            if later:
                problem = Problem(
                    lambda x, early=early, later=later: early.residuals(  # type: ignore[misc]
                        [x, *({**x, **row} for row in later)]
                    ),
                    problem.domains,
                )
            values, error = problem.solve(start, enough)
            if error > enough and not later and not early.traits.takes_signs:
                # Some settings show only away from p = 0.
                wider = _constant(early, [name for name in start if name != GAIN])
                if (found := wider.descend(values))[1] <= enough:
                    problem, (values, error) = wider, found
            if error <= self.seen.tolerance:
                values = problem.rounded(values, start)
            replay = Replay(algorithm, self.seen, cautious=cautious)
            fit = follow(replay, [values, *later], noise, steady=steady)
            if fit.steps == self.seen.steps:
                return fit
        return None

    def steady(self) -> Fit | None:
        for algorithm in candidates(self.seen, self._hints):
            if tuned := self._tune(algorithm):
                self._tuned.append(tuned)
                if tuned.error <= self.seen.tolerance and (
                    fit := self._complete(algorithm, [tuned.values], tuned.error, steady=True)
                ):
                    return fit
        return None

    def changing(self, known: Sequence[Fit]) -> Fit | None:
        """After `steady` has failed: a fit in which some of the algorithm's settings change."""
        usual = {fit.algorithm for fit in known}
        # Among those that come about as near, the plainer forms stay first.
        tolerance = max(2 * min((t.error for t in self._tuned), default=0), self.seen.tolerance)
        ranked = sorted(
            self._tuned, key=lambda t: (t.algorithm not in usual, max(t.error, tolerance))
        )
        for tuned in ranked[:_MOST_CHANGING]:
            for rows, noise in self._openings(tuned, known):
                if fit := self._complete(tuned.algorithm, rows, noise, steady=False):
                    return fit
        return None

    def _openings(
        self, tuned: _Tuned, known: Sequence[Fit]
    ) -> Iterator[tuple[list[Values], float]]:
        """Settings for the first steps that reproduce them at `p = 0`, the plainest first."""
        replay = Replay(tuned.algorithm, self._early)
        starts = [fit.at(0) for fit in known if fit.algorithm == tuned.algorithm][:1]
        if tuned.error <= self.seen.tolerance:
            yield [tuned.values], tuned.error
        elif replay.traits.takes_signs:
            yield from (([values], 0.0) for values in (*starts, tuned.values))
        else:
            for values in (*starts, tuned.values):
                for steps in (2, self._early.steps):
                    found = [
                        self._vary(replay, values, name, steps) for name in values if name != DECAY
                    ]
                    rows, error = min(found, key=lambda result: max(result[1], EXACT))
                    if error <= self.seen.tolerance:
                        yield rows, error

    def _vary(
        self, replay: Replay, start: Values, name: str, knots: int
    ) -> tuple[list[Values], float]:
        """Fit with one setting on straight lines between so many values of its own."""
        steps = np.arange(replay.seen.steps)
        places = np.linspace(0, steps[-1], knots)

        def rows(values: Mapping[str, float]) -> list[Values]:
            curve = np.interp(steps, places, [values[f"{name} {k}"] for k in range(knots)])
            return [{key: values[key] for key in start} | {name: float(x)} for x in curve]

        own = {f"{name} {k}": start[name] for k in range(knots)}
        domains = {key: replay.domains[key] for key in self._free(start) if key != name}
        # Only the gradient scale's changes show, so it starts from 1.
        domains |= dict.fromkeys(list(own)[name == GAIN :], replay.domains[name])
        problem = Problem(lambda values: replay.residuals(rows(values)), domains)
        values, error = problem.descend({**start, **own})
        if error <= EXACT or (error <= self.seen.tolerance and knots > 2):
            values = problem.rounded(values, {**start, **own})
        return rows(values), error
