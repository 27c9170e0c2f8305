"""Name a difference in weight decay."""

from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.changes import apart, setting_difference
from optx.parity.checking.causes.curves import close
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.identify.solving import short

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
    if close(rates[0], rates[1], tolerance) or not close(torch, jax, tolerances.SAME_CURVE):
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
    return bool(np.ptp(curve) <= tolerances.SAME_CURVE * np.abs(curve).max())


def decay_difference(
    torch: Decay, jax: Decay, tolerance: float, *, whole_run: bool, jax_decays: bool
) -> Difference | None:
    """`jax_decays` says whether any tensor does in JAX."""
    is_l2, moving = (torch.l2.any(), jax.l2.any()), (torch.rates != 0) & (jax.rates != 0)
    if not moving.any():
        return None
    if not any(is_l2) and close(torch.shares, jax.shares, tolerance, tolerances.NO_DECAY):
        return None
    curves = torch.per_rate(moving), jax.per_rate(moving)
    steps = apart(*curves, tolerances.FITTED * tolerance)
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
