"""Fit one tensor after another, in its first steps and then through the whole run."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from optx.parity.fitting.candidates import candidates, family, suits
from optx.parity.fitting.following import follow
from optx.parity.fitting.observed import Observed
from optx.parity.fitting.replay import Fit, Replay, Values, starting_values
from optx.parity.fitting.search import MUCH_BETTER, NEARLY_EXACT, Search, cautions
from optx.spec.algorithms import Algorithm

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

    def fit(self, *observed: Observed | None) -> list[Fit | None]:
        """A fit of each observation's first steps, or `None` where no algorithm reproduces them.

        Those with steady settings are fitted first, since they tell what the others may be.
        """
        searches = [Search(seen, self._hints) if seen else None for seen in observed]
        fits = [self._steady(search) if search else None for search in searches]
        pairs = zip(fits, searches, strict=True)
        return [fit or (self._changing(search) if search else None) for fit, search in pairs]

    def _suitable(self, seen: Observed) -> list[Fit]:
        return [fit for fit in self._known if suits(fit.algorithm, seen)]

    def _gave_up(self, seen: Observed) -> bool:
        return self._failures[len(seen.shape) > 1] >= _MOST_FAILURES

    def _steady(self, search: Search) -> Fit | None:
        seen, near = search.seen, None
        for known in sorted(self._suitable(seen), key=lambda fit: not fit.is_steady):
            replay = Replay(known.algorithm, seen, cautious=known.cautious)
            if (fit := follow(replay, known.rows(), known.noise, steady=True)).steps == seen.steps:
                if fit.noise <= max(NEARLY_EXACT, MUCH_BETTER * known.noise):
                    return fit
                near = near or fit
        return self._remember((None if self._gave_up(seen) else search.steady()) or near)

    def _changing(self, search: Search) -> Fit | None:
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
        for cautious in cautions(algorithm):
            replay = Replay(algorithm, seen, cautious=cautious)
            rows = list(opening.rows())
            if (algorithm, cautious) not in found and all(
                np.abs(replay.residuals(rows[:steps])).max() <= seen.tolerance
                for steps in (seen.first_move + 1, seen.steps)
            ):
                found.append((algorithm, cautious))
                yield algorithm, cautious, rows
