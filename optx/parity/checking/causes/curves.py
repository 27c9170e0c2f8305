"""Compare two curves over the steps."""

import numpy as np

from optx.parity.arrays import Array


def close(a: Array, b: Array, tolerance: float, floor: float = 0.0) -> bool:
    return bool(np.all(np.abs(a - b) <= tolerance * np.maximum(np.abs(a), np.abs(b)) + floor))


def ratio(a: Array, b: Array, tolerance: float, floor: float = 0.0) -> float | None:
    """The one number that `a` is times `b`, if there is one."""
    factor = float(a @ b / (b @ b)) if b.any() else 0.0
    # A warm-up may start from 0 on one side and from next to nothing on the other.
    floor += tolerance * np.abs(a).max()
    return factor if factor and close(a, factor * b, tolerance, floor) else None


def step_ratios(a: Array, b: Array, tolerance: float) -> Array | None:
    """For `(runs, steps, elements)`, each step's one factor from `b` to `a`, if there is one."""
    power = (b * b).sum(axis=(0, 2))
    factors = (a * b).sum(axis=(0, 2)) / np.where(power > 0, power, 1)
    misses = np.linalg.norm(a - factors[:, None] * b, axis=2)
    return factors if np.all(misses <= tolerance * np.linalg.norm(a, axis=2)) else None
