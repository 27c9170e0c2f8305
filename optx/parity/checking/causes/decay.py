"""Name a difference in weight decay."""

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import close, ratio
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.checking.causes.profiles import Profile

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


def decay_differences(
    torch: Profile, jax: Profile, torch_rates: Array, jax_rates: Array, tolerance: float
) -> list[Difference]:
    if torch.l2 or jax.l2:
        if torch.l2 and jax.l2 and abs(torch.l2 / jax.l2 - 1) <= tolerances.SAME_SETTING:
            return []
    elif close(torch.decays, jax.decays, tolerance, tolerances.NO_DECAY):
        return []
    a, b = _per_rate(torch, torch_rates), _per_rate(jax, jax_rates)
    fitted = tolerances.FITTED * tolerance
    if a and b and bool(torch.l2) == bool(jax.l2) and abs(a / b - 1) <= fitted:
        return []  # The same λ: only the rate differs.
    if a is None or b is None:
        if a == 0 or b == 0:
            return [_mask_difference(*(rounded(float(p.decays.max())) for p in (torch, jax)))]
        floor = tolerances.NO_DECAY * torch_rates.max()
        if close(torch.decays * jax_rates, jax.decays * torch_rates, fitted, floor):
            return []
        return [_curve_difference(a, b)]
    a, b = rounded(a), rounded(b)
    if not a or not b:
        return [_mask_difference(a, b)]
    if bool(torch.l2) != bool(jax.l2):
        return [_l2_difference(a, b, in_torch=bool(torch.l2))]
    fix = f"Pass weight_decay={a:g}."
    if max(a / b, b / a) >= _BY_THE_SCHEDULE and (a, b) != _DEFAULTS:
        side = "torch" if a > b else "JAX"
        fix += f" {side} seems to decay by the schedule, (η/η₀)λ, which is decay_by='schedule'."
    sentence = f"<tensors> decay<s> by {a:g} times the rate in torch and by {b:g} in JAX."
    return [Difference("weight_decay", "size", sentence, a, b, fix)]


def _per_rate(profile: Profile, rates: Array) -> float | None:
    """λ, or `None` if the decay does not follow the rate."""
    if profile.l2 or not profile.decays.any():
        return profile.l2
    return ratio(profile.decays, rates, tolerances.SAME_CURVE, tolerances.NO_DECAY)


def _curve_difference(torch: float | None, jax: float | None) -> Difference:
    a, b = (
        "does not follow the rate" if x is None else f"is {rounded(x):g} times the rate"
        for x in (torch, jax)
    )
    sentence = f"The decay of <tensors> {a} in torch, and {b} in JAX."
    fix = "Add the decay before scaling by the learning rate, as optax.adamw does."
    return Difference("weight_decay", "curve", sentence, a, b, fix)


def _l2_difference(torch: float, jax: float, *, in_torch: bool) -> Difference:
    a, b = (
        f"{'L2, added to the gradient' if is_l2 else 'decoupled'} ({x:g})"
        for is_l2, x in ((in_torch, torch), (not in_torch, jax))
    )
    sentence = f"The decay of <tensors> is {a} in torch, and {b} in JAX."
    fix = f"Put optax.add_decayed_weights {'before' if in_torch else 'after'} the moments."
    return Difference("weight_decay", "l2", sentence, a, b, fix)


def _mask_difference(torch: float, jax: float) -> Difference:
    if torch:
        sentence = f"<tensors> decay<s> in torch ({torch:g}) and not in JAX."
        fix = f"Pass weight_decay={torch:g}, with a mask that is True there or with none."
    else:
        sentence = f"<tensors> decay<s> in JAX ({jax:g}) and not in torch."
        fix = "Pass a mask that is False there."
    return Difference("weight_decay", "mask", sentence, torch, jax, fix)
