"""Tell a shifted learning-rate curve from one with another peak, length or shape."""

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.findings import Difference
from optx.parity.identify.schedules import named_schedule, source
from optx.parity.identify.solving import short
from optx.spec.text import counted

OTHER_CURVE = "Give JAX torch's rate at every step, with optx.schedules.from_values."
_SHIFTS = (1, -1, 2, -2)
_AT_THE_PEAK = 1 - 1e-12
_STRAIGHT, _STRAIGHT_PER_STEP = 0.1, 1e-5
"""In steps, how far a stretched curve may be from where one factor puts it."""
_NEAR = 1.1
_SMALLEST_STRETCH = 0.3
"""In steps, over the whole decay."""
_LARGEST_STRETCH = 1e6
"""In lengths of the run. Beyond it, JAX's rate is as good as flat."""


def no_rate_difference(*, in_torch: bool, steps: int) -> Difference:
    a, b = ("torch", "JAX") if in_torch else ("JAX", "torch")
    sentence = (
        f"The learning rate of <tensors> is 0 in the first {steps} steps in {a}, and not in {b}."
    )
    torch, jax = (0.0, None) if in_torch else (None, 0.0)
    return Difference("learning_rate", "zero", sentence, torch, jax, OTHER_CURVE)


def rate_difference(
    torch: Array, jax: Array, tolerance: float, *, whole_run: bool
) -> Difference | None:
    """What differs between the two sides' rates at every step, if anything does."""
    floor, gaps = tolerance * max(torch.max(), jax.max()), np.abs(jax - torch)
    if gaps.max() <= _NEAR * floor:
        # The verdict weighs a gap against the ordinary rate, which is below the peak.
        floor = tolerance * max(np.sqrt(np.mean(x**2)) for x in (torch, jax)) / _NEAR
    if not (gaps > floor).any():
        return None
    first, worst = int(np.argmax(gaps > floor)), int(np.argmax(gaps >= gaps.max() - floor))
    values = float(f"{torch[worst] + 0:.7g}"), float(f"{jax[worst] + 0:.7g}")
    figures = (
        f"The rates differ from step {first:,}, and most at step {worst:,}: "
        f"{values[0]:.7g} in torch and {values[1]:.7g} in JAX."
    )

    def found(kind: str, sentence: str, fix: str) -> Difference:
        return Difference("learning_rate", kind, f"{sentence} {figures}", *values, fix, first)

    def advice(otherwise: str) -> str:
        schedule = named_schedule(torch) if whole_run else None
        return f"Pass learning_rate={source(schedule)}." if schedule else otherwise

    if _only_the_start_differs(torch, jax, floor):
        fix = f"Start the warm-up from {short(torch[0], tolerance, floor / 1000):.7g}."
        return found("start", "The warm-up starts from another learning rate in JAX.", fix)
    factor = float(jax @ torch / (torch @ torch)) if torch.any() else 0.0
    if factor and abs(factor - 1) > tolerance and np.all(np.abs(jax - factor * torch) <= floor):
        sentence = f"In JAX the learning rate has another peak, {factor:.7g} times torch's."
        return found("peak", sentence, f"Multiply it by {1 / factor:.7g}.")
    for shift in _SHIFTS:
        ours, theirs = (torch[shift:], jax[:-shift]) if shift > 0 else (torch[:shift], jax[-shift:])
        overlaps = (gaps[abs(shift) : -abs(shift)] > floor).any()  # Or any shift would do.
        if overlaps and np.all(np.abs(ours - theirs) <= floor):
            way, sign = ("ahead of", "-") if shift > 0 else ("behind", "+")
            sentence = f"JAX's learning rate is {counted(abs(shift), 'step')} {way} torch's."
            return found("shift", sentence, f"Read the schedule at count {sign} {abs(shift)}.")
    tops = _first_peak(torch), _first_peak(jax)
    if tops[0] != tops[1] and abs(torch.max() - jax.max()) <= floor and first < max(tops):
        sentence = f"The warm-up length is {tops[0]:,} steps in torch and {tops[1]:,} in JAX."
        return found("shape", sentence, f"Warm up for {counted(tops[0], 'step')}.")
    if extra := _extra_decay_steps(torch, jax, floor):
        sentence = (
            f"The learning-rate decay ends {counted(abs(extra), 'step')} "
            f"{'late' if extra > 0 else 'early'} in JAX."
        )
        fix = (
            "Give it another length: see whether the warm-up is part of the total, and whether "
            "the decay's last step is counted."
        )
        return found("shape", sentence, fix)
    sentence = "The learning-rate curve has another shape in JAX."
    return found("shape", sentence, advice(OTHER_CURVE))


def _only_the_start_differs(torch: Array, jax: Array, floor: float) -> bool:
    """Whether the gap closes in a straight line, at the end of a warm-up that both sides have."""
    top, gaps = _first_peak(torch), torch - jax
    if top < 2 or not gaps[0] or abs(gaps[top]) >= abs(gaps[0]):
        return False
    closing = np.maximum(1 - (1 - gaps[top - 1] / gaps[0]) * np.arange(len(gaps)) / (top - 1), 0)
    return bool(np.abs(gaps - gaps[0] * closing).max() <= floor / 2 and gaps[1] / gaps[0] > 0)


def _first_peak(curve: Array) -> int:
    return int(np.argmax(curve >= _AT_THE_PEAK * curve.max()))


def _extra_decay_steps(torch: Array, jax: Array, floor: float) -> int:
    """How many steps longer JAX's decay is, if it is torch's stretched by one factor; or 0."""
    top = len(torch) - 1 - _first_peak(torch[::-1])
    falling, steps = torch[top:], np.arange(len(torch))
    if np.any(np.diff(falling) > floor):
        return 0
    margin = tolerances.SAME_CURVE * np.ptp(falling) + floor
    inside = (steps > top) & (jax < falling[0] - margin) & (jax > falling[-1] + margin)
    if inside.sum() < 2:
        return 0
    reached = np.interp(-jax[inside], -falling, steps[top:])
    (slope, start), *_ = np.polyfit(steps[inside], reached, 1, full=True)
    bend = np.abs(slope * steps[inside] + start - reached).max()
    ends_at = int(np.argmin(falling))
    extra = (1 / slope - 1) * (len(falling) if ends_at == len(falling) - 1 else ends_at)
    if (
        bend > _STRAIGHT + _STRAIGHT_PER_STEP * len(falling)
        or not _SMALLEST_STRETCH < abs(extra) < _LARGEST_STRETCH * len(torch)
        or slope <= 0
    ):
        return 0
    return int(np.sign(extra) * max(1, round(abs(extra))))
