"""Name a difference in the learning rate, in Muon's factor on it, or in the decay."""

from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.findings import (
    FITTED,
    NO_DECAY,
    SAME_CURVE,
    Difference,
    apart,
    close,
    ratio,
    rounded,
    setting_difference,
)
from optx.parity.identify.replay import Observed
from optx.parity.identify.schedules import named_schedule, source
from optx.parity.identify.solving import short
from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.algorithms.newton_schulz import matrices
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
    margin = SAME_CURVE * np.ptp(falling) + floor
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


def factor_difference(
    seen: Observed,
    shares: list[Array],
    rates: list[Array],
    unit: float,
    common: float | None,
    tolerance: float,
) -> tuple[Difference, float] | None:
    """The part of a constant ratio of rates that is Muon's factor, and not the learning rate.

    `shares` are each side's decays, and `unit` is torch's factor.
    """
    overall = ratio(rates[1], rates[0], tolerance)
    if overall is None or abs(overall - 1) <= tolerance:
        return None
    by_decay = ratio(shares[1], shares[0], tolerance, NO_DECAY)
    if any(rate and abs(overall / rate - 1) <= tolerance for rate in (common, by_decay)):
        return None
    own = overall / (common or 1.0)
    _, rows, cols = matrices(seen.shape, seen.form)
    rows, cols = (cols, rows) if seen.form == "inputs first" else (rows, cols)
    formulas = {
        "√max(1, rows/cols)": Muon().factor(rows, cols),
        "0.2·√max(rows, cols)": Muon(adjust_lr="match_rms_adamw").factor(rows, cols),
        "1": 1.0,
        "√max(1, cols/rows)": Muon().factor(cols, rows),
    }
    if abs(own - 1) <= tolerance:
        return None
    names = [
        next((name for name, k in formulas.items() if abs(k / value - 1) <= tolerance), None)
        for value in (unit, unit * own)
    ]
    if names[1] is None and by_decay is None and not shares[0].any() and common is None:
        return None  # Nothing tells this from another learning rate.
    a, b = (name or f"{value:.4g}" for name, value in zip(names, (unit, unit * own), strict=True))
    sentence = f"Muon scales <tensors> by {a} in torch and by {b} in JAX, where rows are fan-out."
    fix = f"Scale Muon's update by {a}."
    if adjust_lr := dict(zip(formulas, ADJUSTMENTS, strict=False)).get(a):
        fix = f"Use optx.muon(adjust_lr={adjust_lr!r}), which sees the tensor as torch stores it."
    elif a == "√max(1, cols/rows)" and seen.form == "inputs first":
        fix = "Use optx.muon(as_stored=True), which takes the first axis for the rows."
    return Difference("muon_scale", "", sentence, rounded(unit), rounded(unit * own), fix), own


_DEFAULTS = (0.01, 0.0001)
"""Of torch's AdamW and Optax's."""
_BY_THE_SCHEDULE = 50
"""Two decays that are this many times apart probably differ by the peak rate."""


def order_difference(after_in_jax: bool) -> Difference:
    a, b = ("before", "after") if after_in_jax else ("after", "before")
    sentence = f"<tensors> decay<s> {a} the step in torch and {b} it in JAX."
    fix = "Decay the parameter as it was before the step, as AdamW does."
    return Difference("weight_decay", "order", sentence, a, b, fix)


def decay_order(
    rates: list[Array], torch: Array, jax: Array, tolerance: float
) -> Difference | None:
    """Decay after the step shrinks the step too."""
    if close(rates[0], rates[1], tolerance) or not close(torch, jax, SAME_CURVE):
        return None
    for after_in_jax, (early, late) in ((True, rates), (False, rates[::-1])):
        if close(late, early * (1 - jax), tolerance / 2):
            return order_difference(after_in_jax)
    return None


@dataclass(frozen=True)
class Decay:
    """One side's decay at each step.

    Attributes:
        rates: The learning rate.
        shares: The share of the parameter that decoupled decay takes.
        l2: The λ of a decay that is added to the gradient.
    """

    rates: Array
    shares: Array
    l2: Array

    def per_rate(self, moving: Array) -> Array:
        """λ. A step at which it does not show has that of the last one that is `moving`."""
        shown = np.flatnonzero(moving)
        nearest = shown[np.maximum(np.cumsum(moving) - 1, 0)]
        if self.l2.any():
            return np.asarray(self.l2[nearest])
        return np.asarray(self.shares[nearest] / self.rates[nearest])

    @property
    def ignores_the_rate(self) -> bool:
        return bool(self.shares.any() and _is_flat(self.shares) and not _is_flat(self.rates))


def _is_flat(curve: Array) -> bool:
    return bool(np.ptp(curve) <= SAME_CURVE * np.abs(curve).max())


def decay_difference(
    torch: Decay, jax: Decay, tolerance: float, *, whole_run: bool, jax_decays: bool
) -> Difference | None:
    """`jax_decays` says whether any tensor does in JAX."""
    is_l2, moving = (torch.l2.any(), jax.l2.any()), (torch.rates != 0) & (jax.rates != 0)
    if not moving.any():
        return None
    if not any(is_l2) and close(torch.shares, jax.shares, tolerance, NO_DECAY):
        return None
    curves = torch.per_rate(moving), jax.per_rate(moving)
    steps = apart(*curves, FITTED * tolerance)
    if is_l2[0] == is_l2[1] and not steps.size:
        return None  # The same λ: only the rate differs.
    a, b = (rounded(float(curve[np.argmax(np.abs(curve))])) for curve in curves)
    if a and b and is_l2[0] != is_l2[1]:
        return _l2_difference(a, b, in_torch=bool(is_l2[0]))
    if a and b and torch.ignores_the_rate != jax.ignores_the_rate:
        return _curve_difference(torch, jax, a, b)
    if not (_is_flat(curves[0]) and _is_flat(curves[1])) and not (jax.ignores_the_rate and not a):
        ours, theirs = (np.full_like(c, c[0]) if _is_flat(c) else c for c in curves)
        label = "weight_decay"
        return setting_difference(label, label, ours, theirs, steps, 0.0, whole_run)
    if not a or not b:
        return _mask_difference(a, b, bool(is_l2[0]), jax_decays)
    fix = f"Pass weight_decay={short(float(curves[0][0]), tolerance / 10):.7g}."
    if max(a / b, b / a) >= _BY_THE_SCHEDULE and (a, b) != _DEFAULTS:
        side = "torch" if a > b else "JAX"
        fix += f" {side} seems to decay by the schedule, (η/η₀)λ, which is decay_by='schedule'."
    sentence = f"<tensors> decay<s> by {a:g} times the rate in torch and by {b:g} in JAX."
    return Difference("weight_decay", "size", sentence, a, b, fix)


def caution_difference(*, in_torch: bool) -> Difference:
    a, b = ("cautious", "plain") if in_torch else ("plain", "cautious")
    sentence = f"The decay of <tensors> is {a} in torch and {b} in JAX."
    fix = f"Pass cautious_decay={in_torch} to one of optx's functions."
    return Difference("weight_decay", "cautious", sentence, a, b, fix)


def _curve_difference(torch: Decay, jax: Decay, *per_rate: float) -> Difference:
    a, b = (
        "does not follow the rate" if side.ignores_the_rate else f"is {x:g} times the rate"
        for side, x in zip((torch, jax), per_rate, strict=True)
    )
    sentence = f"The decay of <tensors> {a} in torch, and {b} in JAX."
    fix = f"Put optax.add_decayed_weights({per_rate[0]:g}) before the learning rate in the chain."
    if torch.ignores_the_rate:
        fix = f"Put optax.add_decayed_weights({-torch.shares[0]:.7g}) last in the chain."
    return Difference("weight_decay", "curve", sentence, a, b, fix)


def _l2_difference(torch: float, jax: float, *, in_torch: bool) -> Difference:
    a, b = (
        f"{'L2, added to the gradient' if is_l2 else 'decoupled'} ({x:g})"
        for is_l2, x in ((in_torch, torch), (not in_torch, jax))
    )
    sentence = f"The decay of <tensors> is {a} in torch, and {b} in JAX."
    fix = f"Put optax.add_decayed_weights {'before' if in_torch else 'after'} the moments."
    return Difference("weight_decay", "l2", sentence, a, b, fix)


def _mask_difference(torch: float, jax: float, is_l2: bool, jax_decays: bool) -> Difference:
    if not torch:
        sentence = f"<tensors> decay<s> in JAX ({jax:g}) and not in torch."
        return Difference(
            "weight_decay", "mask", sentence, torch, jax, "Pass a mask that is False there."
        )
    sentence = f"<tensors> decay<s> in torch ({torch:g}) and not in JAX."
    fix = "Make the decay's mask True there."
    if not jax_decays:
        place = "the moments" if is_l2 else "the learning rate"
        fix = (
            f"Nothing decays in JAX. Put optax.add_decayed_weights({torch:g}) before {place} in "
            "the chain, for these tensors."
        )
    return Difference("weight_decay", "mask", sentence, torch, jax, fix)
