"""Name a difference in the learning rate, in Muon's factor on it, or in the decay."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.findings import (
    FITTED,
    SAME_CURVE,
    Difference,
    close,
    differing_steps,
    ratio,
    setting_difference,
)
from optx.parity.identify.replay import Observed
from optx.parity.identify.schedules import named_schedule, schedule_code
from optx.parity.identify.solving import shortest_decimal
from optx.parity.report import rounded
from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.algorithms.newton_schulz import matrices
from optx.spec.text import counted

OTHER_CURVE = "Give JAX torch's rate at every step, with optx.schedules.from_values."
_NEGATE = (
    "Put optax.scale(-1) last in the chain, since Optax adds its updates; or first, if torch has "
    "maximize=True."
)
_SHIFTS = (1, -1, 2, -2)
_ARGUMENTS = {
    "total_steps": "has another length",
    "warmup_steps": "has another warm-up length",
    "start_ratio": "starts from another value",
    "start": "starts from another value",
}
"""How to say that two schedules differ in one argument alone."""
_NEAR = 1.1
_SHOWN = 1e-7
"""The relative precision to which rates are printed."""
_NO_DECAY = 1e-15
"""A share of the parameter that is float64's rounding, and no decay."""
_DEFAULTS = (0.01, 0.0001)
"""Of torch's AdamW and Optax's."""
_BY_THE_SCHEDULE = 50
"""Two decays that are this many times apart probably differ by the peak rate."""


def rate_difference(
    torch: Array, jax: Array, tolerance: float, *, whole_run: bool, group: str | None
) -> Difference | None:
    """What differs between the two sides' rates, if anything does.

    Args:
        torch: The rate at each step in torch.
        jax: The same in JAX.
        tolerance: Their relative error.
        whole_run: Whether they reach the end of the run. Only then is torch's written as code.
        group: A tensor that has these rates, if others have other ones.
    """
    floor, gaps = tolerance * max(torch.max(), jax.max()), np.abs(jax - torch)
    if gaps.max() <= _NEAR * floor:
        # The verdict weighs a gap against the ordinary rate, which is below the peak.
        floor = tolerance * max(np.sqrt(np.mean(x**2)) for x in (torch, jax)) / _NEAR
    if not (gaps > floor).any():
        return None
    first, worst = int(np.argmax(gaps > floor)), int(np.argmax(gaps >= gaps.max() - floor))

    def shown(rate: float) -> float:
        return shortest_decimal(float(rate), max(_SHOWN, tolerance / 30), floor / 1000)

    def both(ours: float, theirs: float) -> str:
        return f"{shown(ours):.8g} in torch and {shown(theirs):.8g} in JAX"

    kind, what, fix = _relation(torch, jax, tolerance, floor)
    if kind == "peak" and not whole_run and len(torch) > 1 and torch[-1] > torch[-2] + floor:
        # A straight warm-up is as steep with twice the peak as with half the length.
        what, fix = "rises at another slope", "Compare the two peaks and the two warm-up lengths."
    peak = "The peak" if whole_run else f"In the first {len(torch):,} steps, the peak"
    sentence = (
        f"JAX's learning rate {what}. {peak}{f' on {group}' if group else ''} is "
        f"{both(torch.max(), jax.max())}. The rates differ from step {first:,}, where they are "
        f"{both(torch[first], jax[first])}"
    )
    if worst != first:
        sentence += f", and most at step {worst:,}: {both(torch[worst], jax[worst])}"
    # A factor or a shift mends all groups at once, and a schedule only those that have it.
    if whole_run and kind != "sign" and not (group and fix) and (code := schedule_code(torch)):
        fix = f"Pass learning_rate={code}."
        if group:
            fix = f"For that tensor, pass learning_rate={code}. Each other group needs its own."
    values = shown(torch[worst]), shown(jax[worst])
    return Difference("learning_rate", kind, f"{sentence}.", *values, fix or OTHER_CURVE, first)


def _relation(torch: Array, jax: Array, tolerance: float, floor: float) -> tuple[str, str, str]:
    """How JAX's curve comes from torch's, at every step: the kind, in words, and how to undo it."""
    factor = float(jax @ torch / (torch @ torch)) if torch.any() else 0.0
    if factor and abs(factor - 1) > tolerance and np.all(np.abs(jax - factor * torch) <= floor):
        factor = shortest_decimal(factor, max(_SHOWN, tolerance / 30))
        if factor < 0:
            return "sign", f"has the opposite sign, {factor:.8g} times torch's", _NEGATE
        what = f"has another peak, {factor:.8g} times torch's"
        return "peak", what, f"Multiply it by {1 / factor:.8g}."
    for shift in _SHIFTS:
        ours, theirs = (torch[shift:], jax[:-shift]) if shift > 0 else (torch[:shift], jax[-shift:])
        inner = slice(abs(shift), -abs(shift))  # If only the ends differ, any shift would do.
        if np.any(np.abs(jax - torch)[inner] > floor) and np.all(np.abs(ours - theirs) <= floor):
            way, sign = ("ahead of", "-") if shift > 0 else ("behind", "+")
            what = f"is {counted(abs(shift), 'step')} {way} torch's"
            return "shift", what, f"Read the schedule at count {sign} {abs(shift)}."
    schedules = named_schedule(torch), named_schedule(jax)
    (a, in_torch), (b, in_jax) = (x._call if x and x._call else ("", {}) for x in schedules)
    changed = [key for key in {**in_torch, **in_jax} if in_torch.get(key) != in_jax.get(key)]
    what = "has another shape"
    if a == b and len(changed) == 1:
        what = _ARGUMENTS.get(changed[0], what)
    return "shape", f"{what}: it equals {schedules[1]!r}" if b else what, ""


def factor_difference(
    seen: Observed,
    shares: list[Array],
    rates: list[Array],
    unit: float,
    common: float | None,
    tolerance: float,
) -> tuple[Difference, float] | None:
    """The part of a constant ratio of rates that is Muon's factor, and not the learning rate.

    Args:
        seen: The matrix.
        shares: The share of it that decays at each step, for each side.
        rates: For each side, the rates with Muon's factor in them, over `unit`.
        unit: torch's factor.
        common: JAX's rate over torch's on the other tensors, if that is one number.
        tolerance: The rates' relative error.

    Returns:
        The difference, and JAX's factor over torch's.
    """
    overall = ratio(rates[1], rates[0], tolerance)
    if overall is None or abs(overall - 1) <= tolerance:
        return None
    by_decay = ratio(shares[1], shares[0], tolerance, _NO_DECAY)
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


def decay_order(rates: list[Array], shares: list[Array], tolerance: float) -> Difference | None:
    """Decay after the step shrinks the step too. The lists have torch's curve and JAX's."""
    if close(rates[0], rates[1], tolerance) or not close(shares[0], shares[1], SAME_CURVE):
        return None
    for a, b, (early, late) in (("before", "after", rates), ("after", "before", rates[::-1])):
        if close(late, early * (1 - shares[1]), tolerance / 2):
            sentence = f"<tensors> decay<s> {a} the step in torch and {b} it in JAX."
            fix = "Decay the parameter as it was before the step, as AdamW does."
            return Difference("weight_decay", "order", sentence, a, b, fix)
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
    torch: Decay, jax: Decay, tolerance: float, whole_run: bool, decays: Sequence[bool]
) -> Difference | None:
    """What differs between the two sides' decays, apart from what follows from their rates.

    Args:
        torch: The decay in torch.
        jax: That in JAX, over the same steps.
        tolerance: Their relative error.
        whole_run: Whether they reach the end of the run.
        decays: For torch and for JAX, whether any tensor decays there.
    """
    is_l2, moving = (torch.l2.any(), jax.l2.any()), (torch.rates != 0) & (jax.rates != 0)
    if not moving.any():
        return None
    if not any(is_l2) and close(torch.shares, jax.shares, tolerance, _NO_DECAY):
        return None
    curves = torch.per_rate(moving), jax.per_rate(moving)
    steps = differing_steps(*curves, FITTED * tolerance)
    if is_l2[0] == is_l2[1] and not steps.size:
        return None  # The same λ: only the rate differs.
    a, b = (rounded(float(curve[np.argmax(np.abs(curve))])) for curve in curves)
    if a and b and is_l2[0] != is_l2[1]:
        return _l2_difference(torch, jax, a, b)
    if a and b and torch.ignores_the_rate != jax.ignores_the_rate:
        return _curve_difference(torch, jax, a, b)
    if not (_is_flat(curves[0]) and _is_flat(curves[1])) and not (jax.ignores_the_rate and not a):
        ours, theirs = (np.full_like(c, c[0]) if _is_flat(c) else c for c in curves)
        label = "weight_decay"
        return setting_difference(label, label, ours, theirs, steps, 0.0, whole_run)
    if not a or not b:
        return _mask_difference(a, b, bool(is_l2[0]), decays)
    fix = f"Pass weight_decay={shortest_decimal(float(curves[0][0]), tolerance / 10):.7g}."
    if max(a / b, b / a) >= _BY_THE_SCHEDULE and (a, b) != _DEFAULTS:
        side = "torch" if a > b else "JAX"
        fix += f" {side} seems to decay by the schedule, (η/η₀)λ, which is decay_by='schedule'."
    sentence = f"<tensors> decay<s> by {a:g} times the rate in torch and by {b:g} in JAX."
    return Difference("weight_decay", "size", sentence, a, b, fix)


def caution_difference(*, in_torch: bool) -> Difference:
    """For a decay that is cautious on one side only."""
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
    fix = _decay_fix(torch, per_rate[0], "before the learning rate in the chain")
    return Difference("weight_decay", "curve", sentence, a, b, fix)


def _decay_fix(torch: Decay, per_rate: float, place: str) -> str:
    """How to give JAX torch's decay, which belongs at `place` if it follows the rate."""
    if torch.ignores_the_rate:
        return f"Put optax.add_decayed_weights({-torch.shares[0]:.7g}) last in the chain."
    return f"Put optax.add_decayed_weights({per_rate:g}) {place}."


def _l2_difference(torch: Decay, jax: Decay, *per_rate: float) -> Difference:
    def kind(side: Decay, size: float) -> str:
        if side.ignores_the_rate:
            return f"decoupled ({rounded(side.shares[0]):g} at each step, whatever the rate)"
        return f"{'L2, added to the gradient' if side.l2.any() else 'decoupled'} ({size:g})"

    a, b = map(kind, (torch, jax), per_rate)
    sentence = f"The decay of <tensors> is {a} in torch, and {b} in JAX."
    fix = _decay_fix(torch, per_rate[0], f"{'before' if torch.l2.any() else 'after'} the moments")
    fix += " Remove the decay that JAX has now."
    return Difference("weight_decay", "l2", sentence, a, b, fix)


def _mask_difference(torch: float, jax: float, is_l2: bool, decays: Sequence[bool]) -> Difference:
    if not torch:
        sentence = f"<tensors> decay<s> in JAX ({jax:g}) and not in torch."
        fix = "Pass a mask that is False there." if decays[0] else "Pass weight_decay=0."
        return Difference("weight_decay", "mask", sentence, torch, jax, fix)
    sentence = f"<tensors> decay<s> in torch ({torch:g}) and not in JAX."
    fix = "Make the decay's mask True for the tensors that decay in torch, and for no others."
    if not decays[1]:
        place = "the moments" if is_l2 else "the learning rate"
        fix = (
            f"Nothing decays in JAX. Put optax.add_decayed_weights({torch:g}) before {place} in "
            "the chain, for these tensors."
        )
    return Difference("weight_decay", "mask", sentence, torch, jax, fix)
