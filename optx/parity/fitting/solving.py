"""Search for the values of a few settings, and round them to the decimals that people write."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from optx.parity.arrays import Array
from optx.parity.fitting.replay import size

Key = TypeVar("Key", bound=Hashable)

EXACT = 1e-11
"""A relative error that float64's rounding accounts for."""
USUAL = {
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


def short(value: float, tolerance: float, floor: float = 0.0) -> float:
    """The shortest decimal within a relative tolerance, or an absolute one of `floor`."""
    roundings = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 18)))
    return next(x for x in roundings if abs(x - value) <= tolerance * abs(value) + floor)


@dataclass(frozen=True)
class Problem(Generic[Key]):
    """`residuals` takes values for all settings, of which those in `domains` may change."""

    residuals: Callable[[Mapping[Key, float]], Array]
    domains: Mapping[Key, str]

    def error(self, values: Mapping[Key, float]) -> float:
        return size(self.residuals(values))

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
        error, slow = size(residuals), 0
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
                if (new := size(found := self.residuals(tried))) < error:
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
            tried = [best, *(best | {key: x} for x in USUAL[self.domains[key]])]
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
        for usual in itertools.product(USUAL["beta"], repeat=len(betas[1:])) if betas else ():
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
