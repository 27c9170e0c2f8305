"""Tell a shifted learning-rate curve from one with another peak, length or shape."""

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.settings import Difference, short
from optx.spec.text import counted


def rate_difference(torch: Array, jax: Array, steps: Array, tolerance: float) -> Difference | None:
    """`torch` has the rate of every step, and `jax` those of `steps`."""
    ours, floor = torch[steps], tolerance * max(torch.max(), jax.max())
    gaps = np.abs(jax - ours)
    if not (gaps > floor).any():
        return None
    first, worst = int(steps[np.argmax(gaps > floor)]), int(np.argmax(gaps >= gaps.max() - floor))
    values = float(f"{ours[worst]:.7g}"), float(f"{jax[worst]:.7g}")
    where = (
        f"from step {first:,}; at step {steps[worst]:,} it is "
        f"{values[0]:.7g} in torch and {values[1]:.7g} in JAX"
    )

    def found(kind: str, text: str, fix: str) -> Difference:
        return Difference("learning_rate", kind, f"have a rate that {text}, {where}", *values, fix)

    factor = float(jax @ ours / (ours @ ours)) if ours.any() else 0.0
    if np.all(np.abs(jax - factor * ours) <= floor):
        return found(
            "peak",
            f"has another peak, {short(factor):g} × torch's",
            f"multiply it by {short(1 / factor) if factor else 1:g}",
        )
    for shift in (1, -1, 2, -2):
        inside = (steps + shift >= 0) & (steps + shift < len(torch))
        if inside.sum() > 2 and np.all(np.abs(jax[inside] - torch[steps[inside] + shift]) <= floor):
            where_to = "ahead" if shift > 0 else "behind"
            text = f"is shifted: JAX is {counted(abs(shift), 'step')} {where_to}"
            return found(
                "shift",
                text,
                f"read the schedule at count {'-' if shift > 0 else '+'} {abs(shift)}",
            )
    top, jax_top = _first_peak(torch, floor), int(steps[_first_peak(jax, floor)])
    if len(steps) == len(torch) and top != jax_top and abs(torch.max() - jax.max()) <= floor:
        text = f"has another warm-up length: {top:,} steps in torch and {jax_top:,} in JAX"
        return found("shape", text, f"warm up for {top:,} steps")
    if stretch := _stretch(torch, jax, steps, floor):
        text = f"has another length: its decay takes {stretch:.6g} times as long in JAX"
        return found(
            "shape",
            text,
            "count the same steps: is the warm-up part of the total, and is it N or N - 1?",
        )
    return found("shape", "has another shape", "plot both curves with report.plot()")


def _first_peak(curve: Array, floor: float) -> int:
    return int(np.argmax(curve >= curve.max() - min(floor, 1e-12 * curve.max())))


def _stretch(torch: Array, jax: Array, steps: Array, floor: float) -> float | None:
    """How much longer JAX takes to reach the same rates, if that is one factor throughout."""
    top = len(torch) - 1 - _first_peak(torch[::-1], floor)
    falling = torch[top:]
    if np.any(np.diff(falling) > floor):
        return None
    margin = 1e-3 * np.ptp(falling) + floor
    inside = (steps > top) & (jax < falling[0] - margin) & (jax > falling[-1] + margin)
    if inside.sum() < 2:
        return None
    reached = np.interp(-jax[inside], -falling, np.arange(top, len(torch)))
    (slope, start), *_ = np.polyfit(steps[inside], reached, 1, full=True)
    straight = np.abs(slope * steps[inside] + start - reached).max() <= 0.1 + 1e-5 * len(falling)
    return float(1 / slope) if straight and abs(slope - 1) * len(falling) > 0.3 else None
