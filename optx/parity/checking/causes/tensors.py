"""Identify both sides' treatment of the tensors that differ, and compare the two."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from optx.parity.adapters.torch_setup import real_optimizers
from optx.parity.arrays import Array
from optx.parity.checking import gradients
from optx.parity.checking.causes.findings import (
    EXACT_DECAY,
    FITTED,
    MUON,
    NOISE,
    SAME_CURVE,
    SAME_SETTING,
    Difference,
    ratio,
    step_ratios,
)
from optx.parity.checking.causes.rates import (
    Decay,
    caution_difference,
    decay_difference,
    decay_order,
    factor_difference,
    order_difference,
    rate_difference,
)
from optx.parity.checking.causes.settings import (
    other_algorithm,
    reset_difference,
    scale_difference,
    setting_differences,
)
from optx.parity.checking.comparison import guard_allowance, update_tolerance
from optx.parity.checking.jax_side import JaxSide
from optx.parity.checking.observing import Openings, WholeRun, fitting_order
from optx.parity.checking.space import Representatives
from optx.parity.checking.torch_side import TorchSide
from optx.parity.checking.trial import Trial
from optx.parity.identify.candidates import MuonInParts, family, title
from optx.parity.identify.replay import DECAY, Fit, Observed, Replay, traits
from optx.parity.identify.search import Fitter, follow_run
from optx.spec.algorithms import Muon
from optx_torch import RecipeOptimizer


@dataclass(frozen=True)
class HeldRun:
    """One sequence of gradients, and each side's updates, as `(steps, elements)`."""

    grads: Array
    values: Array
    updates: dict[str, Array]
    tolerances: Array
    """For each step and tensor."""


def held_run(trial: Trial, kind: str) -> HeldRun:
    space = trial.space
    values, grads = gradients.opening(
        kind, Representatives.everyone(space), trial.opening_steps, trial.scales
    )
    updates = {side.label: side.respond(grads, values) for side in trial.sides}
    clipping = np.minimum(1, trial.scales.limit / np.linalg.norm(grads, axis=1, keepdims=True))
    largest = np.maximum.accumulate(space.norms(grads * clipping), axis=0)
    is_matrix = [name in trial.scales.orthogonalized for name in trial.names]
    tolerances = update_tolerance(trial.sides[1].precision) + guard_allowance(largest) * is_matrix
    return HeldRun(grads, values, updates, tolerances)


LeftOut = tuple[bool, bool]
"""Whether Adam lacks the bias correction of the first and of the second moment."""


@dataclass(frozen=True)
class Context:
    """What is known of a tensor besides its fits.

    Attributes:
        declared: The rate that its group states in torch.
        common: JAX's rate over torch's on the other tensors, if that is one number.
        tolerance: How far two of its updates may be apart.
        whole_run: Whether the fits reach the end of the run.
        jax_decays: Whether any tensor decays in JAX.
    """

    declared: Array | None
    common: float | None
    tolerance: float
    whole_run: bool
    jax_decays: bool


@dataclass
class Explanation:
    differences: list[Difference] = field(default_factory=list)
    rates: tuple[Array, Array] | None = None
    """Each side's learning rate, with every other known factor taken out."""
    left_out: tuple[LeftOut, LeftOut] = ((False, False), (False, False))


def missing_corrections(fit: Fit, left_out: LeftOut, steps: int) -> Array:
    """The factor on the step of an Adam that leaves bias corrections out."""
    factor, t = np.ones(steps), np.arange(1.0, steps + 1)
    for name, power, missing in zip(("b1", "b2"), (1, -0.5), left_out, strict=True):
        if missing:
            factor *= (1 - fit.at(0).get(name, 0.0) ** t) ** power
    return factor


def compare_fits(torch: Fit, jax: Fit, seen: Observed, context: Context) -> Explanation:
    """The fits are of the same steps, and `seen` is what torch's was made from."""
    found, tolerance, kin = Explanation(), context.tolerance, family(torch.algorithm)
    if title(torch.algorithm) != title(jax.algorithm):
        found.differences.append(other_algorithm(torch, jax))
        if kin != family(jax.algorithm) or kin == "Muon":
            return found

    if reset := reset_difference(torch, jax):  # It would pass for odd curves of β and the rate.
        found.differences.append(reset)
        return found
    if scale := scale_difference(torch, jax):
        found.differences.append(scale)
        return found
    rates = [fit.rates * _muons_factor(fit, seen) for fit in (torch, jax)]
    if kin == "Adam" and ratio(rates[1], rates[0], tolerance) is None:
        rates, found.left_out = _without_corrections((torch, jax), rates, tolerance)
    corrects_alike = found.left_out[0] == found.left_out[1]
    if not corrects_alike:
        found.differences.append(_correction_difference(*found.left_out))
    found.differences += setting_differences(torch, jax, seen, context.whole_run, corrects_alike)

    l2 = [fit.settings[DECAY] * fit.has_l2 for fit in (torch, jax)]
    shares = [
        fit.rates * fit.settings[DECAY] * (not fit.has_l2) + fit.shrinks for fit in (torch, jax)
    ]
    if order := decay_order(rates, shares[0], shares[1], tolerance):
        found.differences.append(order)
        return found
    declared, unit = context.declared, 1.0
    if declared is not None:
        unit = ratio(rates[0], declared[: torch.steps], FITTED * tolerance) or 1.0
    rates = [own / unit for own in rates]
    if kin == "Muon" and (
        factor := factor_difference(seen, shares, rates, unit, context.common, tolerance)
    ):
        found.differences.append(factor[0])
        rates[1] = rates[1] / factor[1]
    found.rates = rates[0], rates[1]

    ours, theirs = map(Decay, rates, shares, l2)
    # Muon's tolerance is wide, but a fit that is exact shows its decay exactly.
    tolerance = min(tolerance, max(EXACT_DECAY, NOISE * max(torch.noise, jax.noise)))
    if decay := decay_difference(
        ours, theirs, tolerance, whole_run=context.whole_run, jax_decays=context.jax_decays
    ):
        found.differences.append(decay)
    if torch.cautious != jax.cautious and shares[0].any() and shares[1].any():
        found.differences.append(caution_difference(in_torch=torch.cautious))
    return found


def _muons_factor(fit: Fit, seen: Observed) -> float:
    """A fit cannot tell it from the rate, so it counts as part of that until `muon` does."""
    if isinstance(fit.algorithm, Muon) and not isinstance(fit.algorithm, MuonInParts):
        return fit.algorithm._factor_for(seen.shape, seen.form)
    return 1.0


def _without_corrections(
    fits: tuple[Fit, Fit], rates: list[Array], tolerance: float
) -> tuple[list[Array], tuple[LeftOut, LeftOut]]:
    """A bias correction that is left out passes for a curve of the rate: take it out of that."""
    kinds = [(False, False), (True, True), (True, False), (False, True)]
    for pair in sorted(itertools.product(kinds, kinds), key=lambda p: any(p[0]) + any(p[1])):
        own = [
            rate / missing_corrections(fit, kind, len(rate))
            for rate, fit, kind in zip(rates, fits, pair, strict=True)
        ]
        if ratio(own[1], own[0], FITTED * tolerance):
            return own, pair
    return rates, (kinds[0], kinds[0])


def _correction_difference(torch: LeftOut, jax: LeftOut) -> Difference:
    a, b = ("off" if all(k) else "partly off" if any(k) else "on" for k in (torch, jax))
    sentence = f"Adam's bias correction of <tensors> is {a} in torch and {b} in JAX."
    fix = "Correct both moments on both sides, as optax.scale_by_adam does."
    return Difference("algorithm", "bias correction", sentence, a, b, fix)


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
            step_ratios(torch[None, :, run], jax[None, :, run], SAME_CURVE) is not None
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
            tolerance = max(tolerance, MUON)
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
        where, fitted = self._trial.space.slices[name], FITTED * context.tolerance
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
        if not np.allclose(factors, confirmed, rtol=SAME_SETTING):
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


_SETTLED_STEPS, _SETTLED = 32, 1e-13
"""An update that stays this constant for so many steps is taken to stay so."""


@dataclass(frozen=True)
class Opening:
    """What the first steps showed of a tensor."""

    decay: float
    """The share of it that decays at the last of them."""
    fits: tuple[Fit, Fit] | None = None
    explanation: Explanation | None = None


@dataclass(frozen=True)
class Curves:
    names: list[str]
    torch: Array
    jax: Array
    difference: Difference | None


def compare_curves(trial: Trial, known: Mapping[str, Opening]) -> list[Curves]:
    """The rates of the tensors in `known`, once for all that have the same ones."""
    gradient = trial.scales.unclipped / trial.space.size**0.5
    in_torch, in_jax = _torch_responses(trial, gradient), _jax_responses(trial, gradient)
    tolerance, early = update_tolerance(trial.sides[1].precision), trial.opening_steps
    results: list[Curves] = []
    # Muon's come last: their rates are blurred, and the same fault is better named on the others.
    for names, response in sorted(in_jax, key=lambda x: x[0][0] in trial.scales.orthogonalized):
        if not (names := [name for name in names if name in known]):
            continue
        opening, is_muon = known[names[0]], names[0] in trial.scales.orthogonalized
        responses = [in_torch[trial.representatives.of[names[0]]], response]
        declared = trial.declared_rates.get(names[0])
        ours, theirs = _as_rates(responses, opening, declared, gradient, early, is_muon)
        allowed = SAME_CURVE if is_muon else tolerance
        difference = rate_difference(ours, theirs, allowed, whole_run=True)
        if difference and is_muon:
            alike = (other.difference for other in results if _same_fault(other, ours, theirs))
            difference = next(alike, None) or difference
        elif difference and opening.decay and ours[early - 1]:
            kept = 1 - opening.decay / ours[early - 1] * ours
            for after_in_jax, (a, b) in ((True, (ours, theirs)), (False, (theirs, ours))):
                if np.abs(b - a * kept).max() <= tolerance * ours.max() / 2:
                    difference = order_difference(after_in_jax)
        results.append(Curves(names, ours, theirs, difference))
    return results


def _torch_responses(trial: Trial, gradient: float) -> dict[str, Array]:
    """The first element of each representative's update, at every step."""
    tensors, stock = trial.representatives, trial.rehearsal.stock
    run = trial.sides[0].start(tensors, np.zeros((1, tensors.size)), stock=stock)
    firsts = [where.start for where in tensors.slices.values()]

    def advance(steps: int) -> Array:
        _, (updates,) = run.advance(np.full((1, steps, tensors.size), gradient), hold=True)
        return np.take(updates, firsts, axis=1)

    rows = [advance(trial.opening_steps)]
    if stock:  # Most algorithms step in proportion to their group's rate, which is known already.
        found = {}
        for name, opening in zip(tensors.slices, rows[0].T, strict=True):
            rates = trial.declared_rates.get(name, np.zeros(trial.steps))
            is_muon = name in trial.scales.orthogonalized
            tolerance = MUON if is_muon else update_tolerance(64)
            if unit := ratio(opening, rates[: len(opening)], tolerance):
                found[name] = rates * unit
            elif name not in trial.declared_rates:
                found[name] = rates
        if len(found) == len(firsts):
            return found
    for first in range(trial.opening_steps, trial.steps, trial.chunk):
        trial.progress("measuring torch's learning rate", first / trial.steps)
        rows.append(advance(min(trial.chunk, trial.steps - first)))
    return dict(zip(tensors.slices, np.concatenate(rows).T, strict=True))


def _jax_responses(trial: Trial, gradient: float) -> list[tuple[list[str], Array]]:
    """The first element of each distinct update at every step, and the tensors that get it."""
    tensors, rows = trial.representatives, []
    run = trial.sides[1].start(tensors, np.zeros(tensors.size), equal_micro_batches=True)
    firsts = [where.start for where in run.columns.slices]
    for first in range(0, trial.steps, trial.chunk):
        trial.progress("measuring JAX's learning rate", first / trial.steps)
        grads = np.full((min(trial.chunk, trial.steps - first), tensors.size), gradient)
        rows.append(run.advance(grads, np.zeros_like(grads))[:, firsts])
    return list(zip(run.columns.names, np.concatenate(rows).T, strict=True))


def _same_fault(other: Curves, torch: Array, jax: Array) -> bool:
    gap = np.abs(jax * other.torch - torch * other.jax).max()
    allowed = 2 * SAME_CURVE * torch.max() * other.torch.max()
    return other.difference is not None and bool(gap <= allowed)


def _steady(fit: Fit, gradient: float, steps: int) -> Array:
    """The direction of one element under a constant gradient, at every step."""
    shape = (1,) * fit.algorithm.min_ndim
    grads, values = np.full((1, 1, *shape), gradient), np.zeros((1, *shape))
    seen = Observed(grads, values, np.arange(1), np.zeros((1, 1, 1)), 0.0)
    replay, settings = Replay(fit.algorithm, seen), fit.at(-1) | {DECAY: 0.0}
    states, found = replay.start(), np.empty(steps)
    for step in range(steps):
        (found[step],), states = replay.predict(states, step, settings, -1.0)
        recent = found[step - _SETTLED_STEPS : step + 1]
        if step and not step % _SETTLED_STEPS and np.ptp(recent) <= _SETTLED * abs(found[step]):
            found[step:] = found[step]
            break
    return found


def _as_rates(
    responses: list[Array],
    opening: Opening,
    declared: Array | None,
    gradient: float,
    early: int,
    is_muon: bool,
) -> tuple[Array, Array]:
    """From updates to learning rates: take out what the algorithm and its known faults put in."""
    torch, jax = responses
    explanation = opening.explanation
    if explanation and explanation.rates:
        for side, fit in enumerate(opening.fits if opening.fits and not is_muon else ()):
            lacking = missing_corrections(fit, explanation.left_out[side], len(torch))
            responses[side] = responses[side] / (_steady(fit, gradient, len(torch)) * lacking)
        anchors = explanation.rates
        # Muon's first rates are only so exact: where they agree, they are one.
        blur = MUON
        if is_muon and np.allclose(*anchors, rtol=blur, atol=blur * np.abs(anchors[0]).max()):
            anchors = anchors[0], anchors[0]
    else:
        anchor = np.abs(torch[:early]) if declared is None else declared[:early]
        if not is_muon:  # Both sides agreed so far, so one factor serves both.
            moves = anchor.any() and torch[:early].any()
            unit = torch[:early].sum() / anchor.sum() if moves else -1.0
            return torch / unit, jax / unit
        anchors = anchor, anchor
    ours, theirs = (
        curve * (anchor.sum() / curve[:early].sum() if curve[:early].any() else -1.0)
        for curve, anchor in zip(responses, anchors, strict=True)
    )
    return ours, theirs
