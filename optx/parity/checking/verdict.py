"""Choose the shapes to run, and turn what the runs show into a verdict that they support."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from optx.parity.adapters.torch_schedulers import counts_epochs
from optx.parity.adapters.user_code import UserCodeError, in_float64_on_the_cpu
from optx.parity.checking import gradients, proxies, real_weights, tolerances
from optx.parity.checking.causes.explain import find_causes
from optx.parity.checking.comparison import compare
from optx.parity.checking.proxies import MOST_ELEMENTS, MOST_WORK, Equivalence, Inputs, Shapes
from optx.parity.checking.torch_side import TRACED_STEPS
from optx.parity.checking.trial import Trial, run_trial
from optx.parity.report import Causes, Evidence, Finding, Report
from optx.progress import Progress
from optx.spec.errors import OptxError, listing
from optx.spec.text import counted

_SAMPLE_ELEMENTS, _SAMPLE_STEPS = 5_000_000, 3
"""How much of a large model is stepped at its real size, to confirm a difference."""

_SMALLER_MODEL = (
    f"Check a narrower model of up to {MOST_ELEMENTS:,} parameters that gets the same treatment, "
    f"with parameters × steps up to {MOST_WORK:,}: it then runs at its real size."
)


def reach_verdict(inputs: Inputs, progress: Progress) -> Report:
    """Make all runs. It must be called inside `in_float64_on_the_cpu`."""
    return _verdict_on(inputs, proxies.choose_shapes(inputs, progress), progress)


def _verdict_on(inputs: Inputs, shapes: Shapes, progress: Progress) -> Report:
    if shapes.equivalence is Equivalence.UNPROVEN:
        return _without_proof(inputs, shapes, progress)
    trial = run_trial(inputs, shapes, progress)
    if shapes.equivalence is not Equivalence.REAL and (doubt := trial.unproven_use_of_sizes()):
        return _verdict_on(inputs, proxies.give_up_proxies(inputs, shapes, doubt), progress)
    differing = trial.first_steps()
    # A constant that fits the real shapes alone would show in a tensor's very first update.
    if shapes.equivalence is Equivalence.SAME_FORMULAS and (
        doubtful := trial.differ_from_the_start()
    ):
        sample = _differences_at_real_sizes(trial, doubtful)
        if proxies.is_affordable(inputs) and (not sample or None in sample.values()):
            return _verdict_on(inputs, proxies.real_shapes(inputs), progress)
        unconfirmed = {name for name in doubtful if sample.get(name) is None}
        differing = {name: step for name, step in differing.items() if name not in unconfirmed}
    return _conclude(trial, differing)


def _conclude(trial: Trial, differing: dict[str, int]) -> Report:
    """`differing` has the first step of each tensor whose difference holds at its real size."""
    runs = trial.comparisons.values()
    if not any(run.typical_size.any() or run.worst or run.not_finite is not None for run in runs):
        raise OptxError(
            f"neither side moves a parameter in {counted(trial.steps, 'step')}, so there is "
            "nothing to compare: is the rate 0?"
        )
    errors = {
        kind: np.stack([outcomes[name].errors for name in trial.names], axis=1)
        for kind, outcomes in trial.outcomes.items()
    }
    evidence = Evidence(trial.names, trial.steps, errors)
    notes = [*_about_proxies(trial), *_precision(trial), *_harmless_differences(trial)]
    notes += _coverage(trial)
    if doubt := _doubt(trial):
        return Report([], notes, replace(evidence, doubt=doubt))
    if differing:
        evidence = replace(evidence, first_step=min(differing.values()))
        return Report([], notes, evidence, lambda: _causes(trial, differing))
    if trial.first_steps():
        doubt = "The sides differ on small proxy tensors, but no real-sized tensor confirms it."
        evidence = replace(evidence, doubt=f"{doubt} {_SMALLER_MODEL}")
        return Report([], notes, evidence, lambda: _causes(trial, ()))

    if findings := real_weights.find_differences(trial):
        evidence = replace(evidence, first_step=min(finding.step or 0 for finding in findings))
    elif trial.inputs.total_steps is None:
        doubt = (
            f"The first {trial.steps} steps agree, but a schedule may part at any later one, and "
            "neither side states the run's length: pass total_steps."
        )
        evidence = replace(evidence, doubt=doubt)
    else:
        notes.append(_not_exercised(trial))
    return Report(
        findings, notes, evidence, functools.partial(Causes, curves=trial.declared_curves())
    )


def _causes(trial: Trial, confirmed: Collection[str]) -> Causes:
    """Keep the findings that hold at the real sizes for at least one of their tensors."""
    with in_float64_on_the_cpu(), trial.inputs.showing_progress() as progress:
        if not trial.is_reproducible():
            return _unexplained(trial, confirmed)
        trial.progress = progress
        causes = find_causes(trial)
    kept = [f for f in causes.findings if any(name in confirmed for name in f.parameters)]
    unconfirmed = [
        f"On the proxies only, and perhaps from a constant that fits the real sizes: {f.message}"
        for f in causes.findings
        if f not in kept
    ]
    return Causes(kept, unconfirmed + causes.notes, causes.curves)


def _unexplained(trial: Trial, names: Collection[str]) -> Causes:
    if not names:
        return Causes()
    first = min(trial.first_steps()[name] for name in names)
    message = (
        f"The updates of {listing(names, 3)} differ from step {first}. The cause cannot be looked "
        "for, since make_optimizer no longer gives the updates that it gave in the check."
    )
    fix = "Have it start afresh each time, and read the findings before its variables change."
    return Causes([Finding("unexplained", tuple(names), message, None, None, fix, first)])


def _doubt(trial: Trial) -> str:
    """What keeps the runs from showing either that the sides agree or that they differ."""
    first = min(trial.first_steps().values(), default=None)
    if (step := trial.accumulation_changes_at()) is not None and (first is None or first >= step):
        return (
            f"From step {step:,} on, the Optax chain does not make its update after every "
            f"{counted(trial.sides.jax.micro_steps, 'call')}, as it did at first. If it "
            "accumulates a changing number of micro-batches, check the optimizer inside that "
            "wrapper."
        )
    if first is None and (step := trial.comparisons["unclipped"].not_finite) is not None:
        return (
            f"Both sides give NaN or infinity from step {step:,} on, so nothing after it could be "
            "compared. Look for a division by zero, or a rate at which the run diverges."
        )
    rounds = first is not None and trial.sides.jax.precision <= 16
    if rounds and trial.largest_error() <= tolerances.IN_16_BITS:
        return (
            f"The updates differ by up to {trial.largest_error():.1%}, but the Optax chain rounds "
            "to 16 bits in a way that could not be taken out, which may be all there is to it. "
            "Check it with float32 in place of its 16-bit dtypes."
        )
    return ""


def _differences_at_real_sizes(trial: Trial, names: Sequence[str]) -> dict[str, int | None]:
    """Step as many of these tensors as is affordable at their real size, beside proxies.

    Returns the first step at which each of them differs, or `None` where it agrees.
    """
    trial.progress("comparing at the real sizes", 0.0)
    real, budget = trial.inputs.real_space, _SAMPLE_ELEMENTS
    blocks = sorted({real.blocks[name]: None for name in names}, key=lambda b: b.tensors[0].size)
    one_of_each_shape = {block.shape: block for block in reversed(blocks)}
    chosen: set[str] = set()
    for block in dict.fromkeys([*reversed(one_of_each_shape.values()), *blocks]):
        if (size := sum(tensor.size for tensor in block.tensors)) <= budget:
            chosen.update(tensor.name for tensor in block.tensors)
            budget -= size
    if not chosen:
        return {}
    space = trial.inputs.proxy_space(trial.shapes.lengths, real=chosen)
    sides = trial.inputs.sides(space, real_groups=trial.sides.torch.real_groups)
    sides.jax.micro_steps = trial.sides.jax.micro_steps
    steps = min(_SAMPLE_STEPS, trial.steps)
    values, grads = gradients.short_run("ordinary", space.everyone, steps, trial.scales)
    (run,) = compare(sides, space.everyone, [(values, grads[:, None])], steps, trial.scales)
    if sides.jax.precision <= 16:
        return {}
    outcomes = trial.judge(run, "ordinary")
    return {name: outcomes[name].first_step for name in names if name in chosen}


def _without_proof(inputs: Inputs, shapes: Shapes, progress: Progress) -> Report:
    """Proxies prove nothing here, but a few steps at real sizes may still show a difference."""
    steps = inputs.steps if inputs.steps < gradients.SHORT_RUN_STEPS else None
    try:
        trial = run_trial(replace(inputs, total_steps=steps), shapes, progress)
        sample = _differences_at_real_sizes(trial, trial.names)
    except UserCodeError as error:
        message = f"{error}. That was on small proxy tensors for the parameters. {_SMALLER_MODEL}"
        raise UserCodeError(message) from error.__cause__
    steps = min(_SAMPLE_STEPS, inputs.steps)
    reason = f"The model is too large to run whole, and proxies prove nothing: {shapes.doubt}."
    if differing := {name: step for name, step in sample.items() if step is not None}:
        first = min(differing.values())
        message = (
            f"At the real sizes, the updates of {listing(differing, 3)} differ from step {first}."
        )
        finding = Finding(
            "unexplained", tuple(differing), message, None, None, _SMALLER_MODEL, first
        )
        return Report([finding], [reason], Evidence(list(sample), steps, first_step=first))
    agreeing = f"At the real sizes, {counted(len(sample), 'tensor')} agree for {steps} steps."
    evidence = Evidence(trial.names, steps if sample else 0, doubt=f"{reason} {_SMALLER_MODEL}")
    return Report([], [agreeing] if sample else [], evidence)


def _about_proxies(trial: Trial) -> Iterator[str]:
    if trial.shapes.equivalence is Equivalence.REAL:
        return
    is_exact = trial.shapes.equivalence is Equivalence.SAME_OPERATIONS
    proof = "the same operations" if is_exact else "the same formulas of the shapes"
    yield f"The run used small proxy tensors, on which both sides use {proof} as at the real sizes."
    if not trial.sides.torch.real_groups:
        yield (
            "make_optimizer needs real tensors or their fan-in, so it was given the proxies. "
            "It sets its groups by the same rules at the real sizes."
        )
    if not trial.dry_run.stock and trial.size_reads():
        yield (
            "torch's optimizer reads the tensors' sizes. What it does with them was compared with "
            f"the real sizes in its first {TRACED_STEPS} steps."
        )


def _precision(trial: Trial) -> Iterator[str]:
    jax = trial.sides.jax
    narrowest = jax.chain.narrowest if jax.chain else 64
    if any(run.torch_calls.narrowest <= 16 for run in trial.comparisons.values()):
        yield (
            "torch's optimizer computes or stores something in 16 bits, as Muon's iteration does, "
            "so single updates were compared in float64."
        )
    if narrowest <= 16:
        yield "The Optax chain uses 16 bits, so single updates were compared in float64."
    elif narrowest == 32:
        yield "The Optax chain uses float32, so single updates were compared in float64."
    if jax.precision < 64:
        yield (
            f"A part of the Optax chain stays in {jax.precision} bits, so differences below "
            f"{tolerances.IN_FLOAT32:g} were taken for rounding."
        )


def _harmless_differences(trial: Trial) -> Iterator[str]:
    a, b = (clipping.limit for clipping in trial.probes.clipping)
    if a and b and 0.4 < abs(a - b) / tolerances.CLIPPING_EPSILON <= 2:
        yield "One side's clipping adds 1e-6 to the norm, as torch's does, which is harmless."
    if trial.scales.guarded and not trial.first_steps():
        yield "The sides keep Muon's norm from 0 in different ways, which is harmless."
    differing = trial.first_steps()
    negligible = [
        outcome.worst.step
        for outcomes in trial.outcomes.values()
        for name, outcome in outcomes.items()
        if outcome.worst and name not in differing
    ]
    if negligible:
        yield (
            f"Some tiny updates differ, as at step {min(negligible):,}, but by less than "
            f"{tolerances.NEGLIGIBLE:g} of the run's ordinary step, which is negligible."
        )


def _coverage(trial: Trial) -> Iterator[str]:
    if (count := trial.sides.jax.micro_steps) > 1:
        yield f"Each torch step got the mean of the {count} micro-batches that JAX accumulates."
    if any(map(counts_epochs, trial.dry_run.setup.schedulers)):
        yield (
            "The timm scheduler counts epochs, and each step was taken for one. If an epoch has "
            "more, pass lambda step: scheduler.step(step // steps_per_epoch) in its place."
        )
    if frozen := trial.frozen_on_both_sides():
        yield f"Frozen on both sides: {listing(frozen, 4)}."
    too_small = [name for name in trial.too_small if name not in frozen]
    if too_small and not trial.first_steps():
        yield (
            "The rule takes signs or maxima of single elements, where a fault shows only by "
            f"chance. One that lasts just a few steps could be missed on {listing(too_small, 3)}."
        )
    if (step := trial.comparisons["clipped"].not_finite) is not None:
        yield f"On very large gradients both sides give NaN or infinity from step {step:,} on."
    if trial.inputs.total_steps is None and trial.first_steps():
        yield f"Nothing after step {trial.steps - 1} was compared: pass total_steps."


def _not_exercised(trial: Trial) -> str:
    steps = real_weights.length(trial)
    return (
        "Not exercised: gradients that are not finite (NaN or infinity), on which a guard such as "
        "optax.apply_if_finite acts, and extra arguments of update, such as loss=."
    ) + (f" The sides ran in their own dtypes for {steps:,} steps." if steps < trial.steps else "")
