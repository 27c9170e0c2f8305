"""Find the causes of the differences that a trial found, from the plainest on.

Frozen tensors, accumulation, clipping and clamps show without any idea of the algorithm, and are
named here. All else comes from identifying each side's algorithm, in `tensors`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import gradients
from optx.parity.checking.causes.findings import (
    SAME_CURVE,
    SAME_SETTING,
    Difference,
    findings,
)
from optx.parity.checking.causes.rates import OTHER_CURVE
from optx.parity.checking.causes.tensors import explain_tensors, multiples
from optx.parity.checking.probes import Clipping, written_limit
from optx.parity.checking.space import Side
from optx.parity.checking.tolerances import CLIPPING_EPSILON
from optx.parity.checking.trial import Trial
from optx.parity.report import Causes, rounded
from optx.spec.errors import listing
from optx.spec.text import counted

_UNCLIPPED_KINDS = ("zero", "ordinary", "tiny", "spiky", "unclipped")
_UNDER = {kind: f", under {kind} gradients" for kind in ("zero", "tiny", "spiky", "large")}
_NEAR_EPSILON = 1e-7
"""A norm of the gradients at which their scale shows beside Adam's ε."""
_FAR_OUT = 1e4
"""A weight that is beyond any clamp."""

Found = list[tuple[str, Difference]]
"""Pairs of a tensor's name and a difference."""


def find_causes(trial: Trial) -> Causes:
    """Explain a trial in which some tensors differ. It runs both sides again, so needs float64."""
    trial.progress("finding causes", 0.0)
    differing, unclipped = trial.first_steps(), trial.first_steps(*_UNCLIPPED_KINDS)
    if summed := _summed_micro_batches(trial):
        everywhere = [(name, summed) for name in differing]
        return Causes(findings(everywhere, trial.space.pairing.tensors, differing))
    frozen = {n: own for n, step in unclipped.items() if (own := _frozen(trial, n, step))}
    moving = {n: step for n, step in unclipped.items() if n in trial.both_move and n not in frozen}
    soap = dict(_published_soap(trial, moving))
    moving = {name: step for name, step in moving.items() if name not in soap}
    early = [name for name, step in moving.items() if step < trial.short_run_steps]
    found, explained = [*frozen.items(), *soap.items()], set(frozen)
    rates: dict[str, tuple[Array, Array]] = {}
    if early and (accumulation := _accumulation(trial)):
        found += [(name, accumulation) for name in moving]
    elif early and trial.probes.clipping[0].on_updates != trial.probes.clipping[1].on_updates:
        # That scales all tensors by one number which changes with each step, and hides the rate.
        explained |= moving.keys() - _beyond_a_factor(trial, early)
    elif moving:
        # Under a sign, a late change may happen to show on a tensor in the run that clips alone.
        since = max(min(moving.values()), trial.short_run_steps)
        only_clipped = (n for n in differing if n in trial.both_move and n not in unclipped)
        late = {n: differing[n] for n in only_clipped if differing[n] >= since}
        explanations = explain_tensors(trial, late | moving)
        found += [(name, x) for name, own in explanations.items() for x in own.differences]
        rates = {name: own.rates for name, own in explanations.items() if own.rates}
    found += _clamps(trial, differing.keys() - explained - {name for name, _ in found})
    # Clipping the gradients explains nothing that small ones show.
    explained |= {name for name, _ in found}
    found += _clipping(trial, [n for n in differing if n not in unclipped], frozen, found)
    found += _the_rest(trial, [n for n in unclipped if n not in explained], found)
    named = {name for name, _ in found}
    found += _the_rest(trial, [name for name in differing if name not in named], found)

    whole = {name: own for name, own in rates.items() if len(own[0]) == trial.steps}
    notes = []
    if trial.steps > trial.short_run_steps and (hidden := [n for n in early if n not in whole]):
        notes.append(
            f"These findings may hide later faults in {listing(hidden, 3)}: "
            "check again once they are fixed."
        )
    curves = {tuple(rounded(x.sum()) for x in own): own for own in (whole or rates).values()}
    tensors = trial.space.pairing.tensors
    return Causes(findings(found, tensors, differing), notes, list(curves.values()))


def _frozen(trial: Trial, name: str, step: int) -> Difference | None:
    """Whether a tensor that differs from `step` on stands still on one side, then or later."""
    declared, steps = trial.declared_rates.get(name), trial.short_run_steps
    in_torch, in_jax = (name in own for own in trial.probes.moving)
    worst, values = trial.outcomes["unclipped"][name].worst, ("frozen", "trained")
    if step < steps and in_torch != in_jax:
        no_rate = declared is not None and not declared[:steps].any()
        if no_rate or not trial.probes.moving[1]:
            a, b = ("torch", "JAX") if no_rate else ("JAX", "torch")
            sentence = (
                f"The learning rate of <tensors> is 0 in the first {steps} steps in {a}, "
                f"and not in {b}."
            )
            ours, theirs = (0.0, None) if no_rate else (None, 0.0)
            return Difference("learning_rate", "zero", sentence, ours, theirs, OTHER_CURVE)
        if in_jax:
            sentence = "<tensors> stay<s> frozen in torch and move<s> in JAX."
            fix = "Use optax.set_to_zero in a partition; optax.masked does not freeze."
        else:
            sentence = "<tensors> move<s> in torch and stay<s> frozen in JAX."
            fix, values = "Train them there too.", ("trained", "frozen")
    elif worst and declared is not None and declared[worst.step] and not worst.torch.any():
        sentence = f"At step {worst.step:,}, <tensors> stay<s> frozen in torch and move<s> in JAX."
        fix = "Freeze them at the same steps in JAX, with optax.conditionally_mask."
    else:
        return None
    return Difference("algorithm", "frozen", sentence, *values, fix)


def _gradients(trial: Trial, norm: float) -> Array:
    """For each of the first steps, random gradients of this global norm."""
    return gradients.random(trial.space.everyone, trial.short_run_steps, norm, seed=13)


def _differ(a: Array, b: Array) -> bool:
    return bool(np.linalg.norm(a - b) > SAME_CURVE * np.linalg.norm(a))


def _sees_micro_batches(trial: Trial, norm: float) -> bool:
    """Whether JAX's update depends on more than the mean of micro-batches of about this norm."""
    jax, grads = trial.sides.jax, _gradients(trial, norm)
    if jax.micro_steps == 1:
        return False
    # With sizes that vary from step to step, so that Adam does not hide a change of scale.
    grads[::2] = _gradients(trial, trial.scales.unclipped / 2)[::2]
    zeros = np.zeros_like(grads)
    unequal = jax.start(trial.space.everyone, zeros[0]).advance(grads, zeros)
    return _differ(jax.respond(grads, zeros[0]), unequal)


def _summed_micro_batches(trial: Trial) -> Difference | None:
    """Name a sum in place of the mean, which would pass for another ε, limit, rate or decay."""
    (torch, jax), count = trial.sides, trial.sides.jax.micro_steps
    if count == 1:
        return None
    zeros, is_needed = np.zeros(trial.space.size), False
    for norm in (_NEAR_EPSILON, trial.scales.unclipped, trial.scales.limit):
        grads = _gradients(trial, min(norm, trial.scales.clipped))
        grads[::2] /= count  # Otherwise Adam would hide that all of them are clipped.
        expected = torch.respond(grads, zeros)
        if _differ(expected, jax.respond(grads / count, zeros)):
            return None
        is_needed = is_needed or _differ(expected, jax.respond(grads, zeros))
    sentence = f"JAX steps on the sum of {count} micro-batches, and torch on their mean."
    fix = "Average them, as optax.MultiSteps does with use_grad_mean=True."
    return Difference("accumulation", "sum", sentence, "mean", "sum", fix) if is_needed else None


def _sums_first_gradients(side: Side, grads: Array) -> bool:
    """Whether the updates depend on the first two gradients, but not on their order."""
    swapped, halved, zeros = grads.copy(), grads.copy(), np.zeros(side.space.size)
    swapped[:2], halved[:1] = grads[:2][::-1], grads[:1] / 2
    usual, a, b = (side.respond(own, zeros) for own in (grads, swapped, halved))
    return not _differ(usual, a) and _differ(usual, b) and not usual[0].any()


def _accumulation(trial: Trial) -> Difference | None:
    """Name an optimizer that steps on every micro-batch, after or before they are gathered."""
    (torch, jax), norm = trial.sides, trial.scales.unclipped / 2
    grads, count = _gradients(trial, norm), jax.micro_steps
    if _sees_micro_batches(trial, norm):
        sentence = (
            f"JAX's update depends on each of the {count} micro-batches, as when optax.apply_every "
            "comes after the optimizer, which then steps on every micro-batch."
        )
    elif _sums_first_gradients(jax, grads) and not _sums_first_gradients(torch, grads):
        sentence = (
            "JAX adds micro-batches up, but moves between them too, as when optax.apply_every "
            "comes before the optimizer, which then steps on every micro-batch."
        )
    else:
        return None
    sentence += " torch steps once, on the accumulated gradient."
    fix = f"Accumulate with optax.MultiSteps(optimizer, {count if count > 1 else 'k'})."
    return Difference("accumulation", "", sentence, "once", "on every micro-batch", fix)


def _clamps(trial: Trial, names: Collection[str]) -> Found:
    """A clamp brings weights that are far out to the same place, however far out they were."""
    if not names:
        return []
    zeros = np.zeros((1, trial.space.size))
    places = {name: trial.space.slices[name] for name in names}

    def bounds(side: Side, far: float) -> dict[str, float]:
        a, b = (x + side.respond(zeros, zeros[0] + x)[0] for x in (far, 2 * far))
        return {
            name: rounded(a[at][0]) if np.allclose(b[at], a[at][0]) else far * np.inf
            for name, at in places.items()
        }

    ends = [[bounds(side, far) for far in (-_FAR_OUT, _FAR_OUT)] for side in trial.sides]
    found = []
    for name in sorted(names):
        torch, jax = (f"[{low[name]:g}, {high[name]:g}]" for low, high in ends)
        if torch != jax:
            sentence = (
                f"<tensors> stay<s> within {torch} in torch and {jax} in JAX. The check's weights "
                "go past these bounds; a real run differs once its own do."
            )
            fix = "Clamp the weights alike after each update, as with optax.projections."
            found.append((name, Difference("clipping", "clamp", sentence, torch, jax, fix)))
    return found


def _published_soap(trial: Trial, names: Collection[str]) -> Found:
    """Name SOAP by its class. No fit could, since rounding decides a part of its bases."""
    matrices = sorted(name for name in names if len(trial.space.shape(name)) > 1)
    if not matrices or not trial.dry_run.setup.has("SOAP"):
        return []
    sentence = (
        "<tensors> get<s> SOAP as it was published in torch. Rounding decides the directions of "
        "its bases that the gradients leave open, so no other framework can make the same updates."
    )
    fix = "Use optx.SOAP on both sides, which fixes those directions."
    found = Difference("algorithm", "SOAP", sentence, "published SOAP", None, fix)
    return [(name, found) for name in matrices]


def _beyond_a_factor(trial: Trial, names: Sequence[str]) -> set[str]:
    """The tensors whose updates at `p = 0` are no multiples of each other."""
    grads, zeros = _gradients(trial, trial.scales.unclipped), np.zeros(trial.space.size)
    torch, jax = (side.respond(grads, zeros) for side in trial.sides)
    places = {name: trial.space.slices[name] for name in names}
    return {n for n, at in places.items() if multiples(torch[:, at], jax[:, at])[1] > SAME_CURVE}


def _clipping(
    trial: Trial, only_when_large: Sequence[str], frozen: Mapping[str, Difference], so_far: Found
) -> Found:
    """Name a difference in clipping.

    Args:
        trial: The runs.
        only_when_large: The differing tensors that agree under gradients which nobody clips.
        frozen: The tensors that stand still on one side, each with that difference.
        so_far: All that has been found.
    """
    torch, jax = (
        replace(own, limit=written_limit(own.limit)[0]) if own.limit else own
        for own in trial.probes.clipping
    )
    if difference := _clipping_difference(torch, jax, trial.both_move):
        return [(name, difference) for name in trial.first_steps() if name in trial.both_move]
    if frozen and torch.limit:
        sentence = "That changes the norm by which the gradients of <tensors> are clipped."
        difference = replace(next(iter(frozen.values())), sentence=sentence)
    elif so_far or not only_when_large:
        return []
    elif _sees_micro_batches(trial, trial.scales.clipped):
        sentence = "JAX clips each micro-batch, and torch their mean."
        values = "after accumulating", "before accumulating"
        fix = (
            "Move the clipping inside the accumulation: "
            "optax.MultiSteps(optax.chain(clip, optimizer), k)."
        )
        difference = Difference("clipping", "micro-batches", sentence, *values, fix)
    else:
        sentence = (
            "<tensors> differ<s> under large gradients only, as when one side clips by value, per "
            "tensor, or in a part of the run."
        )
        fix = "Clip in the same way on both sides."
        difference = Difference("clipping", "other", sentence, None, None, fix)
    return [(name, difference) for name in only_when_large]


def _how(side: Clipping) -> str:
    if side.on_updates:
        return "clips the updates"
    if side.limit:
        return f"clips the gradients at a global norm of {rounded(side.limit):g}"
    return "does not clip by the gradients' global norm"


def _clipping_difference(
    torch: Clipping, jax: Clipping, both: Collection[str]
) -> Difference | None:
    """`both` are the tensors that move on both sides."""
    fix = "Remove the clipping, or pass torch_clip_norm if the torch loop clips."
    if torch.limit:
        fix = (
            f"Put optx.clip_grad_norm({rounded(torch.limit):g}) first in the chain, "
            "outside any partition."
        )
        if jax.on_updates and not torch.on_updates:
            fix += " Remove the clipping of the updates."
    sentence = f"torch {_how(torch)}, and JAX {_how(jax)}."
    slack = 2 * CLIPPING_EPSILON + SAME_SETTING * (torch.limit or 0)
    if torch.limit and jax.limit and abs(torch.limit - jax.limit) <= slack:
        if (torch.affected ^ jax.affected) & set(both):
            a, b = (counted(len(side.affected) + 1, "tensor") for side in (torch, jax))
            sentence = f"The norm that is clipped covers {a} in torch and {b} in JAX."
        elif torch.counts_frozen != jax.counts_frozen:
            a, b = ("torch", "JAX") if torch.counts_frozen else ("JAX", "torch")
            sentence = f"The norm that is clipped counts frozen tensors in {a} and not in {b}."
            fix = "Zero the frozen parameters' gradients before clipping."
        else:
            return None
    elif (torch.limit, torch.on_updates) == (jax.limit, jax.on_updates):
        return None
    values = torch.limit and rounded(torch.limit), jax.limit and rounded(jax.limit)
    return Difference("clipping", "", sentence, *values, fix)


def _the_rest(trial: Trial, names: Sequence[str], so_far: Found) -> Found:
    """Say where these tensors differ, for which no cause was found."""
    if not names:
        return []
    # Where another cause is known, the kinds of gradient that it disturbs tell nothing.
    has_a_cause = not {name for name, _ in so_far}.isdisjoint(names)
    outcomes = {k: trial.outcomes[k] for k in (_UNCLIPPED_KINDS if has_a_cause else trial.outcomes)}
    starts = [
        (step, kind)
        for kind, own in outcomes.items()
        for name in names
        if (step := own[name].first_step) is not None
    ]
    step, kind = min(starts, key=lambda start: start[0])
    worst = {name: max(own[name].errors.max() for own in outcomes.values()) for name in names}
    ranked = sorted(names, key=lambda name: -worst[name])
    sentence = (
        f"<tensors> differ<s> from step {step:,}{_UNDER.get(kind, '')}. The largest relative "
        f"errors are in {listing((f'{name} ({worst[name]:.2g})' for name in ranked), 3)}."
    )
    fix = "No known cause reproduces this; report.plot() shows where it happens."
    if {kind for _, kind in starts} == {"tiny"}:
        fix = "Only tiny gradients show it, so look at ε and at where it is added."
    elif step < trial.short_run_steps and kind == "zero":
        fix = (
            "It shows without a gradient, so compare the weight decays: their sizes, and whether "
            "each side adds its own to the gradient, to the update or to both."
        )
    elif step >= trial.short_run_steps:
        fix = "Look for a setting that changes at that step on one side only."
    difference = Difference("unexplained", "", sentence, None, None, fix)
    return [(name, difference) for name in names]
