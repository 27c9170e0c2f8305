"""What a report says besides its findings: harmless differences, and how the sides were run."""

from collections.abc import Iterator

from optx.parity.adapters.torch_schedulers import counts_epochs
from optx.parity.checking import tolerances
from optx.parity.checking.runners.torch_modes import TRACED_STEPS
from optx.parity.checking.stand_ins.choice import Likeness, StandIns
from optx.parity.checking.trial import Trial
from optx.spec.errors import listing


def about_stand_ins(stand_ins: StandIns, trial: Trial) -> list[str]:
    proof = (
        "the same operations"
        if stand_ins.likeness is Likeness.SAME_OPERATIONS
        else "the same formulas of the shapes"
    )
    notes = [f"The run used small stand-ins, on which both sides use {proof} as at the real sizes."]
    if not stand_ins.sides[0].real_groups:
        notes.append(
            "make_optimizer needs real tensors, so it was given the stand-ins. "
            "It makes the same groups at the real sizes."
        )
    if not trial.rehearsal.stock and trial.size_reads():
        notes.append(
            "torch's optimizer reads the tensors' sizes. What it does with them was compared with "
            f"the real sizes in its first {TRACED_STEPS} steps."
        )
    return notes


def about(trial: Trial) -> list[str]:
    return [*_precision(trial), *_harmless_differences(trial), *_coverage(trial)]


def _precision(trial: Trial) -> Iterator[str]:
    jax = trial.sides[1]
    narrowest = jax.chain.narrowest if jax.chain else 64
    if any(run.torch_calls.narrowest <= 16 for run in trial.comparisons.values()):
        yield "torch's optimizer uses 16 bits, whose rounding was left out: it ran in float64."
    if narrowest <= 16:
        yield "The Optax chain uses 16 bits, whose rounding was left out: it ran in float64."
    elif narrowest == 32:
        yield "The Optax chain has a schedule or state in float32, which ran in float64 here."
    if jax.precision < 64:
        yield (
            f"A part of the Optax chain stays in {jax.precision} bits, so differences below "
            f"{tolerances.IN_FLOAT32:g} were taken for rounding."
        )


def _harmless_differences(trial: Trial) -> Iterator[str]:
    a, b = (clipping.limit for clipping in trial.clipping)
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
    if (count := trial.sides[1].micro_steps) > 1:
        yield f"Each torch step got the mean of the {count} micro-batches that JAX accumulates."
    if any(map(counts_epochs, trial.rehearsal.schedulers)):
        yield (
            "The timm scheduler counts epochs, and each step was taken for one. If an epoch has "
            "more, pass lambda step: scheduler.step(step // steps_per_epoch) in its place."
        )
    if frozen := trial.frozen_on_both_sides():
        yield f"Frozen on both sides: {listing(frozen, 4)}."
    too_small = [name for name in trial.repeats.too_small if name not in frozen]
    if too_small and not trial.first_steps():
        yield (
            "The rule takes signs or maxima of single elements, where a fault shows only by "
            f"chance. One that lasts just a few steps could be missed on {listing(too_small, 3)}."
        )
    if (step := trial.comparisons["clipped"].not_finite) is not None:
        yield f"On very large gradients both sides give NaN or infinity from step {step:,} on."
    if trial.total_steps is None:
        yield f"Nothing after step {trial.steps - 1} was compared: pass total_steps."
