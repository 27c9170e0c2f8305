"""Find which algorithm a black box runs on a tensor, and with which settings.

What the optimizer shows of its settings is tried first, and only the others are fitted. If no
algorithm reproduces the updates with those, all settings are fitted.

At `p = 0` no decay has an effect, so the algorithm's own settings are fitted there first, with the
rate free at every step. Only then come the decay and the other runs.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.identify.candidates import candidates, family, has_rate_inside, suits
from optx.parity.identify.replay import (
    DECAY,
    GAIN,
    Fit,
    Observed,
    Replay,
    Shown,
    Values,
    rms,
    starting_values,
    with_shown,
)
from optx.parity.identify.solving import EXACT, Problem, follow, is_short
from optx.spec.algorithms import Algorithm, running
from optx.spec.errors import OptxError

_FITTED_STEPS = 6
"""Settings are fitted to this many steps, and must then hold for the rest."""
_PLAUSIBLE = 1e-3
"""An algorithm that misses the very first update by more is not tried further."""
_NEARLY_EXACT = 1e-9
"""A fit that leaves more is within the tolerance only, and a better one is looked for."""
_MUCH_BETTER = 10
"""Two errors count as about the same unless one is this many times the other."""
_NEAR_FORMS = 2
_MOST_CHANGING = 5
"""So many of the algorithms that came nearest are tried with a setting that changes."""


@dataclass(frozen=True)
class _Plan:
    """An algorithm, its settings for the first steps, and the error that they leave at `p = 0`."""

    algorithm: Algorithm
    rows: Sequence[Values]
    error: float


def _cautious_choices(algorithm: Algorithm) -> tuple[bool, ...]:
    return (False,) if running.decays_by_gradient(algorithm) else (False, True)


class Search:
    """The search for one observation's algorithm.

    Args:
        seen: What it is to reproduce.
        hints: Algorithms to try early.
        shown: Settings that are taken as they are given.
    """

    def __init__(
        self, seen: Observed, hints: Sequence[Algorithm], shown: Shown | None = None
    ) -> None:
        self.seen, self._hints, self._shown = seen, hints, shown or {}
        at_zero = seen.at_zero()
        self._fixed = (GAIN, DECAY) if len(at_zero.values) else (GAIN,)
        self._at_zero = at_zero if len(at_zero.values) else seen
        self._first = self._at_zero.only(slice(2)).until(self._at_zero.first_move + 1)
        self._early = self._at_zero.until(self._at_zero.first_move + _FITTED_STEPS)
        self._early_with_decay = seen.until(seen.first_move + _FITTED_STEPS // 2)
        self._solved: dict[Hashable, tuple[Values, float]] = {}
        self._tuned: list[_Plan] = []
        """What `steady` has tried, from which `changing` starts."""

    def _free(self, values: Iterable[str]) -> list[str]:
        """Those of these settings that are fitted at `p = 0`."""
        return [name for name in values if name not in self._fixed and name not in self._shown]

    def _constant(self, replay: Replay, names: Sequence[str]) -> Problem[str]:
        """The problem of finding one value for each of these settings."""
        return Problem(
            lambda values: replay.residuals(with_shown([values], self._shown, replay.seen.steps)),
            {name: replay.domains[name] for name in names},
        )

    def _solve(self, algorithm: Algorithm, start: Values, seen: Observed) -> tuple[Values, float]:
        """The constant settings that come nearest, and their error.

        Forms of a class that start with the same errors differ only in what these steps do not
        show, and so share one solution.
        """
        replay = Replay(algorithm, seen)
        problem = self._constant(replay, self._free(start))
        key = (
            type(algorithm),
            id(seen),
            *start,
            (problem.residuals(start).round(9) + 0.0).tobytes(),
        )
        if key not in self._solved:
            if seen is self._first:  # A first update shows sizes such as ε, and no β.
                sizes = [name for name, domain in problem.domains.items() if domain != "beta"]
                found = self._constant(replay, sizes).solve(start, seen.tolerance)
            elif replay.traits.takes_signs:
                found = problem.search(start)
            elif replay.traits.orthogonalizes:
                found = problem.solve(start, seen.tolerance)
            else:
                found = problem.descend(start)
            self._solved[key] = found
        return self._solved[key]

    def _tune(self, algorithm: Algorithm) -> _Plan | None:
        """Fit an algorithm's own settings at `p = 0`, unless it misses the very first update."""
        defaults = starting_values(algorithm)
        values, error = self._solve(algorithm, defaults, self._first)
        # A setting may have changed between a first step at the rate 0 and the first update.
        if error > max(_PLAUSIBLE if self._first.steps > 1 else 0, 10 * self.seen.tolerance):
            return None
        seen = self._at_zero if Replay(algorithm, self._first).traits.takes_signs else self._early
        values, error = self._solve(algorithm, values, seen)
        if error <= self.seen.tolerance:
            values = self._constant(Replay(algorithm, seen), self._free(values)).rounded(
                values, defaults
            )
        rows = list(with_shown([values], self._shown, self.seen.steps))
        return _Plan(algorithm, rows[:1] if rows.count(rows[0]) == len(rows) else rows, error)

    def _complete(self, plan: _Plan, *, steady: bool, thorough: bool) -> Fit | None:
        """Add the decay to the first steps' settings, and follow them through all runs.

        Only a `thorough` attempt tries cautious decay, and settings that `p = 0` does not show.
        """
        for cautious in _cautious_choices(plan.algorithm) if thorough else (False,):
            later = [{k: x for k, x in row.items() if k != DECAY} for row in plan.rows[1:]]
            early = Replay(plan.algorithm, self._early_with_decay, cautious=cautious)
            first = self._with_decay(early, plan, later, thorough)
            replay = Replay(plan.algorithm, self.seen, cautious=cautious)
            fit = follow(replay, [first, *later], plan.error, steady=steady)
            if fit.steps == self.seen.steps:
                return fit
        return None

    def _with_decay(
        self, replay: Replay, plan: _Plan, later: Sequence[Values], thorough: bool
    ) -> Values:
        """The decay may enter the state at a step whose rate is 0, so it is needed beforehand."""

        def residuals(values: Values) -> Array:
            rows = [values, *({**values, **row} for row in later)]
            return replay.residuals(itertools.chain(rows, itertools.repeat(rows[-1])))

        start, enough = plan.rows[0], max(10 * plan.error, EXACT)
        problem = Problem(residuals, {DECAY: replay.domains[DECAY]})
        values, error = problem.solve(start, enough)
        if error > enough and thorough and not later and not replay.traits.takes_signs:
            wider = self._constant(replay, [*self._free(k for k in start if k != DECAY), DECAY])
            if (found := wider.descend(values))[1] <= enough:
                problem, (values, error) = wider, found
        return problem.rounded(values, start) if error <= self.seen.tolerance else values

    def _steady_fits(self, forms: Iterable[Algorithm]) -> Iterator[Fit | None]:
        """An attempt with each form of a class, and then a thorough one."""
        plans = []
        for plan in filter(None, map(self._tune, forms)):
            self._tuned.append(plan)
            if plan.error <= self.seen.tolerance:
                plans.append(plan)
                yield self._complete(plan, steady=True, thorough=False)
        yield from (self._complete(plan, steady=True, thorough=True) for plan in plans)

    def steady(self, likely: Collection[str] = ()) -> Fit | None:
        """A fit in which next to nothing changes but the rate, the decay and what is shown.

        The families in `likely` are tried first.
        """

        def rank(algorithm: Algorithm) -> tuple[int, bool]:
            named = running.hypers(type(algorithm)).keys() & self._shown.keys()
            return -len(named), family(algorithm) not in ("SGD", *likely)

        ranked = sorted(candidates(self.seen, self._hints), key=rank)
        for _, forms in itertools.groupby(ranked, type):
            fits = filter(None, self._steady_fits(forms))
            if fit := next(fits, None):
                # Muon's forms differ in little more than the guard on the norm; one may be exact.
                near = itertools.chain([fit], itertools.islice(fits, _NEAR_FORMS))
                exact = next((x for x in near if x.noise <= _NEARLY_EXACT), None)
                fit = exact or self._slow_ramp(fit.algorithm) or fit
                return self._with_a_written_momentum(fit, ranked)
        return None

    def _with_a_written_momentum(self, fit: Fit, forms: Sequence[Algorithm]) -> Fit:
        """Choose between a velocity that holds the rate and one that does not.

        While the rate changes by a constant factor, each equals the other with another momentum.
        The one whose momentum is a short decimal is what someone wrote.
        """

        others = (
            form
            for form in forms
            if family(form) == family(fit.algorithm)
            and has_rate_inside(form) != has_rate_inside(fit.algorithm)
        )
        fits = itertools.chain([fit], filter(None, self._steady_fits(others)))
        return next((x for x in fits if is_short(x.at(0).get("momentum", 0.0), 4)), fit)

    def _slow_ramp(self, algorithm: Algorithm) -> Fit | None:
        """A β that warms up slowly passes for a constant one, to within Muon's tolerance."""
        plan = next(plan for plan in self._tuned if plan.algorithm == algorithm)
        replay = Replay(algorithm, self._early)
        for name in (name for name in plan.rows[0] if replay.domains[name] == "beta"):
            rows, error = self._vary(replay, plan.rows[0], name, (0, replay.seen.steps - 1))
            if _MUCH_BETTER * error < plan.error:
                return self._complete(_Plan(algorithm, rows, error), steady=False, thorough=True)
        return None

    def changing(self, known: Sequence[Fit]) -> Fit | None:
        """After `steady` has failed: a fit in which some of the algorithm's settings change."""
        alike: dict[tuple[type, float], list[_Plan]] = {}
        for tuned in self._tuned:
            alike.setdefault((type(tuned.algorithm), tuned.error), []).append(tuned)
        usual = {fit.algorithm for fit in known}
        # Among those that come about as near, the plainer forms stay first.
        near = max(
            _MUCH_BETTER * min((t.error for t in self._tuned), default=0), self.seen.tolerance
        )
        ranked = sorted(
            alike.values(),
            key=lambda forms: (
                usual.isdisjoint(t.algorithm for t in forms),
                max(forms[0].error, near),
            ),
        )
        for forms in ranked[:_MOST_CHANGING]:
            plans = (
                _Plan(tuned.algorithm, rows, noise)
                for rows, noise in self._first_settings(forms[0], known)
                for tuned in forms[:_MOST_CHANGING]
            )
            fits = filter(None, (self._complete(x, steady=False, thorough=True) for x in plans))
            if first := next(fits, None):
                # A larger first gradient passes for a lower β at a higher rate. One change is
                # plainer than two, so a fit with the rates that are known comes first.
                rates = [x.rates for x in known if x.algorithm == first.algorithm]
                for fit in itertools.chain([first], fits) if rates else ():
                    if any(
                        len(x) == fit.steps and np.allclose(x, fit.rates, atol=0) for x in rates
                    ):
                        return fit
                return first
        return None

    def _first_settings(
        self, tuned: _Plan, known: Sequence[Fit]
    ) -> Iterator[tuple[list[Values], float]]:
        """Settings for the first steps that reproduce them at `p = 0`, the plainest first."""
        replay = Replay(tuned.algorithm, self._early)
        starts = [fit.at(0) for fit in known if fit.algorithm == tuned.algorithm][:1]
        if tuned.error <= self.seen.tolerance:
            yield [tuned.rows[0]], tuned.error
        elif replay.traits.takes_signs:
            yield from (([values], 0.0) for values in (*starts, tuned.rows[0]))
        else:
            # A β that was fitted as constant may have run to the end of its range, and be stuck.
            defaults = starting_values(tuned.algorithm)
            betas = {name: x for name, x in defaults.items() if replay.domains[name] == "beta"}
            starts += [dict(tuned.rows[0]), {**tuned.rows[0], **betas}]
            names, near = [name for name in defaults if name != DECAY], []
            # A setting that jumps after it has shown is simply followed from there.
            first_steps = replay.seen.first_move + _FITTED_STEPS // 2
            for values in starts:
                if rms(replay.residuals([values] * first_steps)) <= _NEARLY_EXACT:
                    yield [values], 0.0
            every = range(self._early.steps)
            for knots, values, name in itertools.product(((0, every[-1]), every), starts, names):
                rows, error = self._vary(replay, values, name, knots)
                if error <= _NEARLY_EXACT:
                    yield rows, error
                elif error <= self.seen.tolerance:
                    near.append((rows, error))
            # They are listed from the plainest on.
            least = min((error for _, error in near), default=0.0)
            yield from [found for found in near if found[1] <= _MUCH_BETTER * least][:2]
            for values in starts[:-2]:
                yield [values], 0.0

    def _vary(
        self, replay: Replay, start: Values, name: str, knots: Sequence[int]
    ) -> tuple[list[Values], float]:
        """Fit with one setting on straight lines between values of its own at these steps."""
        steps = np.arange(replay.seen.steps)

        def rows(values: Mapping[str, float]) -> list[Values]:
            curve = np.interp(steps, knots, [values[f"{name} {k}"] for k in knots])
            return [{key: values[key] for key in start} | {name: float(x)} for x in curve]

        own = {f"{name} {k}": start[name] for k in knots}
        # Beside a free ε, only the changes of the gradients' scale would show.
        others = [] if name == GAIN else self._free(start)
        domains = {key: replay.domains[key] for key in others if key != name}
        domains |= dict.fromkeys(own, replay.domains[name])
        problem = Problem(lambda values: replay.residuals(rows(values)), domains)
        values, error = problem.descend({**start, **own})
        if error <= EXACT or (error <= self.seen.tolerance and len(knots) > 2):
            values = problem.rounded(values, {**start, **own})
        return rows(values), error


_MOST_FAILURES = 2
"""After so many matrices, or vectors, that nothing fits, only what fitted others is tried."""


class Fitter:
    """Fits one tensor after another. What fitted one is tried first on the next.

    Args:
        hints: Algorithms to try early, such as those of a recipe that is known to be in use.
    """

    def __init__(self, hints: Sequence[Algorithm] = ()) -> None:
        self._hints = hints
        self._known: list[Fit] = []
        self._failures: Counter[bool] = Counter()

    def fit(self, *observed: Observed | None, steady: bool = False) -> list[Fit | None]:
        """A fit of each observation's first steps, or `None` where no algorithm reproduces them.

        Those with steady settings are fitted first, since they tell what the others may be.
        With `steady`, no setting is taken to change unless it is shown to.
        """
        searches = [Search(seen, self._hints) if seen else None for seen in observed]
        fits = [self._steady(search) if search else None for search in searches]
        fits = [_with_the_steadier_decay(*pair) for pair in zip(fits, observed, strict=True)]
        pairs = zip(fits, searches, strict=True)
        return [
            fit or (self._changing(search, steady) if search else None) for fit, search in pairs
        ]

    def _suitable(self, seen: Observed) -> list[Fit]:
        return [fit for fit in self._known if suits(fit.algorithm, seen)]

    def _gave_up(self, seen: Observed) -> bool:
        return self._failures[len(seen.shape) > 1] >= _MOST_FAILURES

    def _steady(self, search: Search) -> Fit | None:
        """A steady fit: with the settings of an earlier one, the shown ones, or fitted ones."""
        seen, near = search.seen, None
        earlier = sorted(self._suitable(seen), key=lambda fit: not fit.is_steady)
        for shown, known in itertools.product([*seen.shown, {}], earlier):
            rows = with_shown(known.rows(), shown, min(known.steps, seen.steps))
            if (fit := _follow_like(known, seen, rows)).steps == seen.steps:
                if fit.noise <= max(_NEARLY_EXACT, _MUCH_BETTER * known.noise):
                    return fit
                near = near or fit
        searches = [*(Search(seen, self._hints, shown) for shown in seen.shown), search]
        likely = {family(fit.algorithm) for fit in earlier}
        found = (own.steady(likely) for own in searches if not self._gave_up(seen))
        return self._remember(next(filter(None, found), near))

    def _changing(self, search: Search, steady: bool) -> Fit | None:
        if self._gave_up(search.seen):
            return None
        fit = None if steady else search.changing(self._suitable(search.seen))
        self._failures[len(search.seen.shape) > 1] += fit is None
        return self._remember(fit)

    def _remember(self, fit: Fit | None) -> Fit | None:
        if fit:
            self._known.append(fit)
        return fit


def _with_the_steadier_decay(fit: Fit | None, seen: Observed | None) -> Fit | None:
    """While a parameter is held still, SGD's decoupled decay equals an L2 decay that changes."""
    if not (fit and seen and fit.has_l2 and np.ptp(fit.settings[DECAY])):
        return fit

    def spread(fit: Fit) -> float:
        return float(np.ptp(fit.settings[DECAY]) / np.abs(fit.settings[DECAY]).max())

    algorithm: Any = fit.algorithm
    try:
        decoupled = replace(fit, algorithm=replace(algorithm, decay_by="lr"))
    except OptxError:  # A user's algorithm need not have that form.
        return fit
    other = _follow_like(decoupled, seen, fit.rows())
    return min(fit, other, key=spread) if other.steps == fit.steps else fit


def _follow_like(known: Fit, seen: Observed, rows: Iterable[Values], *, steady: bool = True) -> Fit:
    """Follow an observation from these settings on, with the algorithm of a known fit."""
    replay = Replay(known.algorithm, seen, cautious=known.cautious)
    return follow(replay, rows, known.noise, steady=steady)


def follow_run(first: Fit, seen: Observed, run: Observed, others: Sequence[Fit] = ()) -> Fit:
    """Carry a fit of the first steps on through as much of a whole run as can be.

    The first steps leave some things open, such as where a decay of 0 would be added, so each
    form that reproduces them is tried.

    Args:
        first: The fit of the first steps.
        seen: What that was made from.
        run: The whole run.
        others: Fits of other tensors' whole runs, whose settings are tried first.
    """
    for other in (x for x in others if x.algorithm == first.algorithm and x.steps == run.steps):
        if (fit := _follow_like(other, run, other.rows())).steps == run.steps:
            return fit
    confirmed = {
        name: curve
        for shown in run.shown
        for name, curve in shown.items()
        if np.ptp(curve) and np.array_equal(curve[: first.steps], first.settings.get(name, ()))
    }
    fits = []
    for steady in (True, False):
        for form in _forms_alike(first, seen):
            rows = with_shown(first.rows(), confirmed, run.steps if confirmed else first.steps)
            fits.append(_follow_like(form, run, rows, steady=steady))
            if fits[-1].steps == run.steps:
                return fits[-1]
    return max(fits, key=lambda fit: fit.steps)


def _forms_alike(first: Fit, seen: Observed) -> Iterator[Fit]:
    """A fit, and then its settings in each other form of its family that reproduces `seen`."""
    yield first
    for algorithm in candidates(seen, ()):
        start = starting_values(algorithm)
        if family(algorithm) != family(first.algorithm) or start.keys() != first.settings.keys():
            continue
        for cautious in _cautious_choices(algorithm):
            form = replace(first, algorithm=algorithm, cautious=cautious)
            if (algorithm, cautious) != (first.algorithm, first.cautious) and form.reproduces(seen):
                yield form
