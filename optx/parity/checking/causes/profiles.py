"""Work out what one side does to each tensor, and confirm it on the comparison's own runs."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar

from optx.parity.arrays import Array
from optx.parity.checking.causes import rules, tolerances
from optx.parity.checking.causes.held_runs import HeldRun
from optx.parity.checking.causes.rules import Form, Observation, Rule
from optx.parity.checking.probes import Side
from optx.parity.checking.space import Space
from optx.spec.algorithms.adamw_scale import SMALLEST_RMS

_PERIOD = 61
"""The probe gradients repeat, so that this many elements stand for a tensor of any size."""
_MOST_FITS = 12
_CONFIRMED = 5
"""A profile holds if it is within this many times the tolerance of the real updates."""
_ROUNDING = 1e-14
CONFIRMING_RUNS = ("zero", "ordinary", "spiky")


@dataclass(frozen=True)
class Profile:
    """`Δ = -rates·direction(g + l2·p) - decays·p`, where `rule` gives the direction."""

    rule: Rule | None
    """`None` if no known rule reproduces the updates."""
    seen: Observation
    rates: Array
    decays: Array
    l2: float = 0.0
    scales_with_parameter: bool = False

    @property
    def name(self) -> str:
        return "AdamWScale" if self.scales_with_parameter else self.rule.name if self.rule else "?"

    def predict(self, grads: Array, values: Array) -> Array:
        assert self.rule is not None
        u, damping = rules.direction(self.rule, grads + self.l2 * values, self.seen.form)
        if self.scales_with_parameter:
            u = u * max(np.sqrt(np.mean(values**2)) / SMALLEST_RMS, 1)
        return -self.rates[:, None] * u - damping * self.decays[:, None] * values  # type: ignore[no-any-return]


class Profiler:
    def __init__(
        self, side: Side, runs: Mapping[str, HeldRun], matrices: Collection[str], unclipped: float
    ) -> None:
        self.side, self.runs, self.matrices = side, runs, matrices
        self.space = space = side.space
        self._columns = {name: column for column, name in enumerate(space.slices)}
        self._known: list[Rule] = []
        self._fits = 0
        steps, rng = len(runs["zero"].grads), np.random.default_rng(5)

        # Sizes from 1e-12 up show where ε is; two spikes show StableAdamW.
        pattern = (
            rng.normal(size=(3, steps, _PERIOD))
            * np.where(np.arange(steps) % 6 == 4, 8, 1)[:, None]
        )
        pattern *= rng.permutation(np.geomspace(1e-12, 1, _PERIOD))
        pattern[1] = (
            rng.normal(size=(steps, _PERIOD)) * np.abs(pattern[0]).max(axis=1, keepdims=True) / 4
        )
        tiled = pattern[
            ...,
            np.concatenate([np.arange(s.stop - s.start) % _PERIOD for s in space.slices.values()]),
        ]
        dense = rng.normal(size=(1, steps, space.size))
        dense[:, 0] = dense[:, min(1, steps - 1)]
        self._probes = {}
        for kind, grads in {"tiled": tiled, "dense": dense}.items():
            grads = grads * unclipped / np.linalg.norm(grads, axis=-1).max()
            self._probes[kind] = (
                grads,
                np.stack([side.respond(g, np.zeros(space.size)) for g in grads]),
            )

    def observe(self, name: str) -> Observation:
        where, form = self.space.slices[name], _form(self.space, name)
        grads, updates = (
            x[..., where] for x in self._probes["dense" if name in self.matrices else "tiled"]
        )
        if name in self.matrices:
            return Observation(grads, updates, form)
        weights = np.bincount(np.arange(grads.shape[-1]) % _PERIOD)
        return Observation(grads[..., :_PERIOD], updates[..., :_PERIOD], form, weights)

    def profile(self, name: str) -> Profile:
        where, seen, zero = self.space.slices[name], self.observe(name), self.runs["zero"]
        p = zero.values[where]
        decays = -zero.updates[self.side.label][:, where] @ p / (p @ p)
        unknown = Profile(None, seen, np.zeros_like(decays), decays)
        tolerance = self.tolerance(name)
        for rule in self._guesses(name, seen, tolerance):
            if seen.error(rule) <= tolerance:
                fitted = replace(unknown, rule=rule, rates=seen.residuals(rule)[1])
                for profile in self._readings(name, fitted):
                    if self._error(name, profile) <= 1:
                        if rule not in self._known:
                            self._known.append(rule)
                        return profile
        return unknown

    def tolerance(self, name: str) -> float:
        usual = float(self.runs["ordinary"].tolerances[:, self._columns[name]].max())
        return max(usual, tolerances.MUON) if name in self.matrices else usual

    def _guesses(self, name: str, seen: Observation, tolerance: float) -> Iterator[Rule]:
        is_matrix = name in self.matrices
        for rule in self._known:
            if (rule.family == "Muon") == is_matrix:
                yield replace(rule, gains=())
                if is_matrix and seen.form.cuts:
                    yield rules.with_gains(rule, seen)
        if self._fits < _MOST_FITS:
            self._fits += 1
            yield from (
                rules.muon_guesses(seen, tolerance)
                if is_matrix
                else rules.elementwise_guesses(seen)
            )

    def _readings(self, name: str, fitted: Profile) -> Iterator[Profile]:
        """The ways in which the parameter's value may enter."""
        live = fitted.rates != 0
        per_rate = fitted.decays[live] / fitted.rates[live]
        follows_rate = (
            not per_rate.size or np.ptp(per_rate) <= tolerances.SAME_CURVE * np.abs(per_rate).max()
        )
        if follows_rate:
            yield fitted
        yield replace(fitted, scales_with_parameter=True)
        if fitted.decays.any():
            coupled = replace(fitted, decays=0 * fitted.decays)

            def misfit(log_l2: float) -> float:
                return self._error(name, replace(coupled, l2=10**log_l2), ("ordinary",)) ** 2

            best = min(np.arange(-9, 1.1, 0.5), key=misfit)
            bounds, options = (best - 0.5, best + 0.5), {"xatol": 1e-12}
            found = minimize_scalar(misfit, bounds=bounds, method="bounded", options=options)
            yield replace(coupled, l2=float(f"{10**found.x:.6g}"))
            yield replace(coupled, l2=float(10**found.x))
        yield fitted

    def _error(self, name: str, profile: Profile, runs: Collection[str] = CONFIRMING_RUNS) -> float:
        """How far the profile is from the side's real updates, in units of the tolerance."""
        where, worst = self.space.slices[name], 0.0
        for run in (self.runs[key] for key in runs):
            real, values = run.updates[self.side.label][:, where], run.values[where]
            miss = np.linalg.norm(profile.predict(run.grads[:, where], values) - real, axis=1)
            allowed = np.maximum(run.tolerances[:, self._columns[name]], self.tolerance(name))
            size = np.linalg.norm(real, axis=1)
            worst = max(
                worst,
                float(
                    np.max(
                        miss / (_CONFIRMED * allowed * size + _ROUNDING * np.linalg.norm(values))
                    )
                ),
            )
        return worst


def _form(space: Space, name: str) -> Form:
    views = space.blocks[name].views
    axis = views[0].output_axis
    cuts = itertools.accumulate(view.shape[axis] for view in views[:-1])
    return Form(space.shape(name), axis, tuple(cuts))
