"""Fit an algorithm to each side of the tensors that differ, and explain them from the fits."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from optx.parity.adapters.torch_setup import real_optimizers
from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import ratio, step_ratios
from optx.parity.checking.causes.decay import Decay, decay_difference
from optx.parity.checking.causes.explanation import Context, Explanation, compare_fits
from optx.parity.checking.causes.held_runs import HeldRun
from optx.parity.checking.comparison import update_tolerance
from optx.parity.checking.jax_side import JaxSide
from optx.parity.checking.observing import Openings, WholeRun, fitting_order
from optx.parity.checking.space import Representatives
from optx.parity.checking.torch_side import TorchSide
from optx.parity.checking.trial import Trial
from optx.parity.identify.replay import Fit, Observed, traits
from optx.parity.identify.search import Fitter, follow_run
from optx_torch import RecipeOptimizer

_FOLLOWED_STEPS = 3_000
"""Tensors × steps. Beyond that, one tensor is followed for all that have behaved alike."""
_DOUBTFUL_STEPS = 4
"""Where a fit breaks off, what it made of its last steps was probably wrong."""
_FEWEST_ELEMENTS = 3
"""With fewer, a single run can be reproduced by any setting that changes."""


class Diagnosis:
    """Fits are made when they are first needed. `runs` are for what no algorithm fits."""

    def __init__(self, trial: Trial, runs: Mapping[str, HeldRun]) -> None:
        self._trial, self._runs = trial, runs
        tolerance = update_tolerance(trial.sides[1].precision)
        self._sides: list[TorchSide | JaxSide] = [*trial.sides]
        self._openings = [
            Openings(side, trial.opening_steps, trial.scales.unclipped, tolerance, matrices)
            for side, matrices in zip(self._sides, trial.orthogonalized, strict=True)
        ]
        self._fits: dict[str, tuple[Fit, Fit] | None] = {}
        self._ratios: set[float] = set()

    @functools.cached_property
    def _fitter(self) -> Fitter:
        space = self._trial.space
        setup = self._trial.sides[0].set_up(Representatives.everyone(space), np.ones(space.size))
        ours = [o for o in real_optimizers(setup.optimizers) if isinstance(o, RecipeOptimizer)]
        return Fitter([group.algorithm for o in ours for group in o.recipe.groups])

    def _observe(self, name: str) -> list[Observed | None]:
        return [side.observe(name).usable() for side in self._openings]

    def fits(self, name: str) -> tuple[Fit, Fit] | None:
        """Of the first steps, if both sides have one."""
        if name not in self._fits:
            torch, jax = self._fitter.fit(*self._observe(name))
            self._fits[name] = (torch, jax) if torch and jax and torch.steps == jax.steps else None
        return self._fits[name]

    def takes_signs(self, name: str) -> bool:
        fits, shape = self.fits(name), self._trial.space.shape(name)
        return fits is not None and all(traits(fit.algorithm, shape).takes_signs for fit in fits)

    def differ_by_a_factor(self, name: str) -> bool:
        """Whether JAX's update at `p = 0` is a multiple of torch's, at each step of each run."""
        torch, jax = (side.observe(name).at_zero().updates for side in self._openings)
        return all(
            step_ratios(torch[None, :, run], jax[None, :, run], tolerances.SAME_CURVE) is not None
            for run in range(torch.shape[1])
        )

    def _in_order(self, names: Collection[str]) -> list[str]:
        # Muon's come last, since its factor is told from the rate by the others.
        ordered = fitting_order(self._trial.space, names)
        return sorted(ordered, key=lambda name: name in self._trial.orthogonalized[0])

    def context(self, name: str, steps: int) -> Context:
        trial, column = self._trial, self._trial.names.index(name)
        tolerance = float(self._runs["ordinary"].tolerances[:, column].max())
        if any(name in matrices for matrices in trial.orthogonalized):
            tolerance = max(tolerance, tolerances.MUON)
        run = trial.comparisons["ordinary" if steps <= trial.opening_steps else "unclipped"]
        return Context(
            run.declared_rates.get(name),
            next(iter(self._ratios)) if len(self._ratios) == 1 else None,
            tolerance,
            whole_run=steps == trial.total_steps,
            jax_decays=bool(self._runs["zero"].updates["JAX"].any()),
        )

    def first_steps(
        self, names: Collection[str], *, others_agree: bool
    ) -> Iterator[tuple[str, Explanation | None]]:
        """Each tensor's explanation, if one could be confirmed."""
        self._ratios = {1.0} if others_agree else set()
        for name in self._in_order(names):
            context, seen = self.context(name, self._trial.opening_steps), self._observe(name)[0]
            fits = self.fits(name)
            if fits and seen:
                found: Explanation | None = compare_fits(*fits, seen, context)
            else:
                found = self._without_a_rule(name, context)
            if found and found.rates and name not in self._trial.orthogonalized[0]:
                self._ratios.add(round(ratio(*found.rates[::-1], context.tolerance) or 0.0, 5))
            yield name, found

    def _without_a_rule(self, name: str, context: Context) -> Explanation | None:
        """An unknown algorithm can still be the same on both sides, at another rate or decay."""
        where, fitted = self._trial.space.slices[name], tolerances.FITTED * context.tolerance
        zero, run = self._runs["zero"], self._runs["ordinary"]
        p = zero.values[where]
        shares = {side: -x[:, where] @ p / (p @ p) for side, x in zero.updates.items()}
        steps = [
            run.updates[side][None, :, where] + own[:, None] * run.values[where]
            for side, own in shares.items()
        ]
        torch, jax = (
            side.observe(name).at_zero().updates.swapaxes(0, 1) for side in self._openings
        )
        factors, confirmed = (
            step_ratios(jax, torch, fitted),
            step_ratios(steps[1], steps[0], fitted),
        )
        if factors is None or confirmed is None:
            return None
        if not np.allclose(factors, confirmed, rtol=tolerances.SAME_SETTING):
            return None
        own: Array = (
            np.abs(torch).max(axis=(0, 2)) if context.declared is None else context.declared
        )
        rates = own, own * factors
        ours, theirs = (Decay(r, x, 0 * x) for r, x in zip(rates, shares.values(), strict=True))
        decay = decay_difference(
            ours, theirs, context.tolerance, whole_run=False, jax_decays=context.jax_decays
        )
        return Explanation([decay] if decay else [], rates)

    def whole_run(self, first_steps: Mapping[str, int]) -> dict[str, Explanation]:
        """Follow both sides' settings through the run, for tensors that differ from these steps.

        A tensor is left out unless both sides could be followed beyond that step.
        """
        trial, names = self._trial, [n for n in self._in_order(first_steps) if self.fits(n)]
        leaders = self._leaders(names, first_steps)
        followed = list(dict.fromkeys(leaders.values()))
        if not followed:
            return {}
        matrices = trial.orthogonalized[0] | trial.orthogonalized[1]
        run = WholeRun(trial.representatives, trial.steps, trial.scales.unclipped, matrices)
        sides = []
        for side, opening in zip(self._sides, self._openings, strict=True):
            stage = trial.stage(f"following the settings in {side.label}")
            stock = trial.rehearsal.stock
            observed = run.observe(
                side, followed, opening.tolerance, trial.chunk, stage, stock=stock
            )
            sides.append(observed)
        earlier: tuple[list[Fit], list[Fit]] = [], []
        found = {}
        for done, name in enumerate(followed):
            trial.progress("fitting the whole run", done / len(followed))
            openings, fits = self._observe(name), []
            for index, fit in enumerate(self.fits(name) or ()):
                if (seen := openings[index]) and (whole := sides[index][name].usable()):
                    fits.append(follow_run(fit, seen, whole, earlier[index]))
                    earlier[index].append(fits[-1])
            steps = min(fit.steps for fit in fits) if len(fits) == 2 else 0
            if steps < trial.steps:
                steps -= _DOUBTFUL_STEPS
            if steps > first_steps[name]:
                torch, jax = (fit.until(steps) for fit in fits)
                context = self.context(name, steps)
                if self._ratios <= {1.0} and first_steps[name] >= trial.opening_steps:
                    context = replace(context, common=1.0)
                found[name] = compare_fits(torch, jax, sides[0][name].until(steps), context)
        return {name: found[leader] for name, leader in leaders.items() if leader in found}

    def _leaders(self, names: Sequence[str], first_steps: Mapping[str, int]) -> dict[str, str]:
        """For each tensor, the one that is followed for it."""
        trial = self._trial
        first: dict[tuple[object, ...], str] = {}
        leaders, spare = {}, _FOLLOWED_STEPS // trial.steps
        for name in names:
            fits = self.fits(name) or ()
            alike = (
                *((fit.algorithm, *np.round([*fit.at(-1).values()], 12)) for fit in fits),
                first_steps[name],
                id(trial.declared_rates.get(name)),
            )
            enough = trial.space.count(name) >= _FEWEST_ELEMENTS
            if enough and (alike not in first or spare > 0):
                spare -= 1
                first.setdefault(alike, name)
                leaders[name] = name
            elif alike in first:
                leaders[name] = first[alike]
        return leaders
