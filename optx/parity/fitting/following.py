"""Follow an algorithm's settings through a run, one step at a time.

Given the state, one step's update has many more elements than there are settings. So wherever
the last step's settings no longer reproduce it, the fewest that do can be solved for.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from optx.parity.fitting.replay import DECAY, GAIN, Fit, Replay, States, Values, size
from optx.parity.fitting.solving import EXACT, USUAL, Problem
from optx.spec.algorithms import running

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
        if size(residuals) > limit:
            return False
        self._keep(values, states, rate)
        return True

    def _keep(self, values: Values, states: States, rate: float) -> None:
        self.rows.append(values)
        self.rates.append(rate)
        self.past.append(states)

    def _guesses(self) -> list[Values]:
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

        def is_short(found: Values) -> bool:
            return all(x == start[k] or x == float(f"{x:.3g}") for k, x in found.items())

        if self.steady or is_short(values):
            return values
        other, error = self._problem([GAIN]).descend(start)
        if error <= self.threshold and is_short(written := self._as_written(other, start)):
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
        if not share or size(left) > self.threshold or not self.replay.traits.proportional[True]:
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
                reached = self._reach(rows, step - back, self.past[-1 - back])
                if reached > (best[0] if best else step):
                    best = reached, rows[: reached - step + back], back
                if reached == stop:
                    return self._redo(rows, back)
        return best is not None and self._redo(*best[1:])

    def _changes(self, start: Values) -> Iterator[Values]:
        domains = self.replay.domains
        subsets = [[name] for name in start]
        betas = [name for name in start if domains[name] == "beta"]
        if len(betas) > 1 and len({start[name] for name in betas}) == 1:
            subsets.insert(0, betas)  # Signum is Lion with one β.
        for names in subsets:
            now, domain = start[names[0]], domains[names[0]]
            near = [round(now + k / 100, 6) for k in (-1, 1, -2, 2)] if domain == "beta" else []
            for value in dict.fromkeys([*USUAL[domain], *(x for x in near if 0 <= x < 1)]):
                if value != now:
                    yield dict.fromkeys(names, value)

    def _reach(self, rows: Sequence[Values], first: int, states: States) -> int:
        """The first step that these settings do not reproduce."""
        for step, values in enumerate(rows, first):
            residuals, states, _ = self.replay.advance(states, step, values)
            if size(residuals) > self.seen.tolerance:
                return step
        return first + len(rows)
