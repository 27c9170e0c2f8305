"""The direct comparison, which alone gives the verdict: same gradients, same updates?"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.probes import Side
from optx.parity.checking.space import Space
from optx.spec import contract
from optx.spec.algorithms.muon import NORM_GUARD

STEPS = 16
TOLERANCE = 1e-6
"""Far above float64's noise and torch's clipping ε, and far below any fault."""
_EPS = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Run:
    """One sequence of gradients, and each side's updates, as `(steps, elements)`."""

    grads: Array
    values: Array
    updates: dict[str, Array]
    tolerances: Array
    """For each step and tensor."""
    errors: Array


def design(space: Space, steps: int, quiet: float, loud: float) -> dict[str, tuple[Array, Array]]:
    """Gradients and parameter values. All but the `large` gradients have a norm within `quiet`."""
    rng = np.random.default_rng(3)
    values = rng.uniform(0.25, 1.0, space.size) * rng.choice([-1, 1], space.size)

    def with_norms(norms: Array) -> Array:
        g = rng.normal(size=(steps, space.size))
        return g * (norms[:, None] / np.linalg.norm(g, axis=1, keepdims=True))  # type: ignore[no-any-return]

    step = np.arange(steps)
    tiny = rng.normal(size=(steps, space.size)) * 10 ** rng.uniform(-12, -5, space.size)
    spikes = step % 5 == min(3, steps - 1)
    return {
        "zero": (np.zeros((steps, space.size)), values),
        "ordinary": (with_norms(quiet * rng.uniform(0.5, 1, steps) * (step < STEPS - 3)), values),
        "tiny": (tiny * min(1, quiet / np.linalg.norm(tiny, axis=1).max()), 0 * values),
        "spiky": (with_norms(np.where(spikes, quiet, quiet / 30)), values),
        "large": (with_norms(np.where(spikes, loud * (1 + step), quiet)), values),
    }


def relative_errors(space: Space, a: Array, b: Array, values: Array) -> Array:
    """The contract's measure, for each step and tensor, relative to the larger update."""
    excess = space.norms(a - b) - 4 * _EPS * space.norms(values)
    size = np.maximum(space.norms(a), space.norms(b))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.maximum(excess, 0) / np.where(size > 0, size, 1), nan=1.0)


def compare(
    sides: tuple[Side, Side],
    grads: Array,
    values: Array,
    *,
    precision: int,
    matrices: Collection[str],
    limit: float,
) -> Run:
    space, (torch, jax) = sides[0].space, sides
    updates = {side.label: side.run(grads, values) for side in sides}
    base = TOLERANCE if precision == 64 else contract.FLOAT32
    tolerances = np.full((len(grads), len(space.slices)), base)
    if matrices:
        # Muon divides by ‖u‖ with a guard of 1e-7 or 1e-8, added or as a floor: all are harmless.
        clipped = grads * np.minimum(
            1, limit / (np.linalg.norm(grads, axis=1, keepdims=True) + 1e-300)
        )
        largest = np.maximum.accumulate(space.norms(clipped), axis=0)
        guard = np.where(largest > 0, 50 * NORM_GUARD / (largest + 1e-300), 0)
        tolerances += guard * [name in matrices for name in space.slices]
    if precision == 16:
        tolerances = np.maximum(tolerances, _rounding(jax, grads, values, updates[jax.label]))
    errors = relative_errors(space, updates[jax.label], updates[torch.label], values)
    return Run(grads, values, updates, tolerances, errors)


def _rounding(side: Side, grads: Array, values: Array, updates: Array) -> Array:
    """A tolerance for the tensors that pass through 16 bits. Rounding shows as roughness."""
    nudge = grads * 2e-3 * np.random.default_rng(4).choice([-1, 1], grads.shape[1])
    smooth = (side.run(grads + nudge, values) + side.run(grads - nudge, values)) / 2
    roughness = relative_errors(side.space, smooth, updates, values).max(axis=0)
    # Where a momentum cancels, the rounding of its earlier, larger values remains.
    sizes = side.space.norms(updates)
    cancelled = np.maximum.accumulate(sizes, axis=0) / np.where(sizes > 0, sizes, np.inf)
    allowed = np.maximum(contract.BFLOAT16 * np.clip(cancelled, 1, 3), 2 * roughness)
    return np.where(roughness > 2e-4, allowed, 0)
