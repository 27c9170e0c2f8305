"""Measure each side's learning rate at every step of the run, and name how the curves differ.

Under a constant gradient, and at zero parameters, an update is the rate times a known factor.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import ratio
from optx.parity.checking.causes.decay import order_difference
from optx.parity.checking.causes.explanation import Explanation, missing_corrections
from optx.parity.checking.causes.findings import Difference
from optx.parity.checking.causes.schedules import rate_difference
from optx.parity.checking.comparison import update_tolerance
from optx.parity.checking.trial import Trial
from optx.parity.identify.replay import DECAY, Fit, Observed, Replay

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
        allowed = tolerances.SAME_CURVE if is_muon else tolerance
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
            tolerance = tolerances.MUON if is_muon else update_tolerance(64)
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
    allowed = 2 * tolerances.SAME_CURVE * torch.max() * other.torch.max()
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
        blur = tolerances.MUON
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
