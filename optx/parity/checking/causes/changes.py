"""Name a setting that differs, be it throughout the run or in a part of it."""

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.findings import Difference
from optx.parity.identify.schedules import PRECISION, named_schedule, source

_DIGITS = 6


def apart(torch: Array, jax: Array, tolerance: float) -> Array:
    """The steps at which a setting differs."""
    return np.flatnonzero(np.abs(torch - jax) > tolerance * np.maximum(np.abs(torch), np.abs(jax)))


def _shown(torch: float, jax: float) -> tuple[float, float]:
    """Both values, with as many digits as tell them apart."""
    pairs = [(float(f"{torch:.{n}g}"), float(f"{jax:.{n}g}")) for n in range(_DIGITS, 18)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def setting_difference(
    cause: str, label: str, torch: Array, jax: Array, steps: Array, noise: float, whole_run: bool
) -> Difference:
    """`steps` are those at which the two curves differ, and `noise` is their relative error."""
    first, last = int(steps[0]), int(steps[-1])
    a, b = _shown(torch[first], jax[first])
    sentence = f"<tensors> use<s> {label}={a:g} in torch and {b:g} in JAX."
    if not np.ptp(torch) and not np.ptp(jax):
        return Difference(cause, label, sentence, a, b, f"Pass {label}={a:g}.")

    gaps = np.abs(torch - jax)[steps]
    widest = int(steps[np.argmax(gaps >= gaps.max() * (1 - PRECISION))])
    if first == last or widest != first:
        sentence = f"At step {first:,}, {sentence}"
    elif last < len(torch) - 1:
        sentence = f"From step {first:,} to step {last:,}, {sentence}"
    else:
        sentence = f"From step {first:,} on, {sentence}"
    if widest != first:
        there = _shown(torch[widest], jax[widest])
        sentence += f" The gap is widest at step {widest:,}: {there[0]:g} against {there[1]:g}."

    if not np.ptp(torch):
        fix = f"Pass {label}={a:g}, at every step."
    else:
        schedule = named_schedule(torch, max(PRECISION, noise)) if whole_run else None
        wanted = f"{label}={source(schedule)}" if schedule else f"torch's schedule of {label}"
        fix = f"Pass {wanted}; Optax's own functions take it through optax.inject_hyperparams."
    return Difference(cause, f"changing {label}", sentence, a, b, fix, first)
