"""Run both sides on the same gradients, and keep account of where their updates differ.

torch runs freely, and JAX restarts from torch's parameters at every step, so errors do not
accumulate. While the two agree, that is JAX's own run.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import tolerances
from optx.parity.checking.gradients import SHORT_RUN_STEPS, Scales
from optx.parity.checking.jax_side import Columns, JaxSide
from optx.parity.checking.space import Representatives, norms
from optx.parity.checking.torch_side import TorchSide, Widening

_PLOTTED_STEPS = 64


class Sides(NamedTuple):
    torch: TorchSide
    jax: JaxSide


def update_tolerance(precision: int) -> float:
    """How far two updates may be apart, if floats of so many bits have rounded them."""
    return tolerances.UPDATE if precision == 64 else tolerances.IN_FLOAT32


def guard_allowance(gradient_norms: Array) -> Array:
    """What Muon's guard may change in an update, where recent gradients had these norms."""
    return tolerances.MUON_GUARD / np.where(gradient_norms > 0, gradient_norms, np.inf)


@dataclass(frozen=True)
class Snapshot:
    """One tensor at one step."""

    step: int
    values: Array
    torch: Array
    jax: Array


class Comparison:
    """One run. Its arrays have an entry for each of `columns`.

    Attributes:
        gaps: For each step, the norm of the two updates' difference, or 0 within the tolerance.
        worst: The step of each column's largest gap, if it has one.
        early_sizes: For each of the first steps, the norm of the larger update.
        not_finite: The first step at which both sides gave NaN or infinity, if they did.
        jax_skips: For each step, whether JAX moved nothing while torch did.
        early_update: As in `JaxRun`.
        declared_rates: As in `TorchRun`.
        end: torch's parameters after the last step.
        torch_calls: What torch's side asked for.
    """

    def __init__(
        self, tensors: Representatives, columns: Columns, steps: int, scales: Scales
    ) -> None:
        self.columns, self._tensors, self._scales = columns, tensors, scales
        count = len(columns.names)
        self.gaps = np.zeros((steps, count), np.float32)
        self.worst: dict[int, Snapshot] = {}
        self.not_finite: int | None = None
        self.jax_skips = np.zeros(steps, bool)
        self.early_update: int | None = None
        self.declared_rates: dict[str, Array] = {}
        self.torch_calls, self.end = Widening(), np.zeros(0)
        self.early_sizes = np.zeros((min(steps, SHORT_RUN_STEPS), count))
        self._done, self._squares = 0, np.zeros(count)
        self._gradient_squares = np.zeros(len(tensors.slices))
        self._errors = np.zeros((2, min(steps, _PLOTTED_STEPS), count))
        """The largest relative error in each stretch of steps: within the tolerance, and beyond."""
        position = {name: index for index, name in enumerate(tensors.slices)}
        self._representative = [position[tensors.of[names[0]]] for names in columns.names]
        self._guarded = np.array([names[0] in scales.guarded for names in columns.names])

    @property
    def typical_size(self) -> Array:
        """The root mean square of the update's norm over the run."""
        return np.asarray(np.sqrt(self._squares / len(self.gaps)))

    def add(self, grads: Array, values: Array, torch: Array, jax: Array, tolerance: float) -> None:
        """Compare the next steps. `jax` is in columns, and the others in representatives."""
        steps, slices = np.arange(self._done, self._done + len(grads)), self.columns.slices
        self._done += len(grads)
        self.jax_skips[steps] = torch.any(axis=1) & ~jax.any(axis=1)
        rounding = tolerances.PARAMETER_ROUNDING * self._tensors.norms(values)
        torch = torch[:, self.columns.sources]
        if not (np.isfinite(torch).all() and np.isfinite(jax).all()):
            both = ~np.isfinite(torch) & ~np.isfinite(jax)
            if both.any() and self.not_finite is None:
                self.not_finite = int(steps[np.argmax(both.any(axis=1))])
            torch, jax = np.where(both, 0, torch), np.where(both, 0, jax)
        gaps = norms(jax - torch, slices) - _finite(rounding)[:, self._representative]
        gaps = np.maximum(np.nan_to_num(gaps, nan=np.inf), 0)
        sizes = np.maximum(_finite(norms(torch, slices)), _finite(norms(jax, slices)))
        errors = np.minimum(gaps / np.where(sizes > 0, sizes, 1), 1)
        beyond = errors > tolerance + self._allowance(grads, steps)

        self._squares += (sizes**2).sum(axis=0)
        self.early_sizes[steps[steps < SHORT_RUN_STEPS]] = sizes[steps < SHORT_RUN_STEPS]
        stretches = steps * self._errors.shape[1] // len(self.gaps)
        for stretch in np.unique(stretches):
            own = stretches == stretch
            largest = [(errors[own] * mask).max(axis=0) for mask in (~beyond[own], beyond[own])]
            self._errors[:, stretch] = np.maximum(self._errors[:, stretch], largest)
        gaps = np.where(beyond, gaps, 0).astype(np.float32)
        for column in np.flatnonzero(beyond.any(axis=0)).tolist():
            self.gaps[steps, column] = gaps[:, column]
            row, where, known = np.argmax(gaps[:, column]), slices[column], self.worst.get(column)
            if known is None or gaps[row, column] > self.gaps[known.step, column]:
                own = values[row, self.columns.sources[where]]
                updates = torch[row, where].copy(), jax[row, where].copy()
                self.worst[column] = Snapshot(int(steps[row]), own, *updates)

    def _allowance(self, grads: Array, steps: Array) -> Array | float:
        if not self._guarded.any():
            return 0.0
        clipping = np.minimum(1, self._scales.limit / self._tensors.global_norm(grads))
        squares = (self._tensors.norms(grads) * clipping[:, None]) ** 2
        sums = self._gradient_squares + np.cumsum(squares, axis=0)
        self._gradient_squares = sums[-1]
        typical = np.sqrt(sums / (steps[:, None] + 1))[:, self._representative]
        return np.where(self._guarded, guard_allowance(typical), 0)

    def first_step(self, column: int, negligible: float) -> int | None:
        """Where the first stretch of differing steps begins that has a gap above `negligible`."""
        if column not in self.worst or self.gaps[self.worst[column].step, column] <= negligible:
            return None
        gaps = self.gaps[:, column]
        agreeing = np.flatnonzero(gaps[: np.argmax(gaps > negligible)] == 0)
        return int(agreeing[-1]) + 1 if len(agreeing) else 0

    def errors(self, column: int, *, differs: bool) -> Array:
        """The largest relative error in each stretch of steps, less the negligible ones."""
        return np.asarray(self._errors[: 1 + differs, :, column].max(axis=0))


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def compare(
    sides: Sides,
    tensors: Representatives,
    runs: Sequence[tuple[Array, Iterable[Array]]],
    steps: int,
    scales: Scales,
    progress: Callable[[float], None] = lambda share: None,
) -> list[Comparison]:
    """Make runs on both sides, and compare each.

    Args:
        sides: The two black boxes.
        tensors: Those that get gradients of their own.
        runs: For each, its starting values and its gradients, some steps at a time. Several runs
            need `DryRun.independent`.
        steps: Their length.
        scales: What the probes found.
        progress: Is told the share that is done.
    """
    torch_run = sides.torch.start(tensors, np.stack([values for values, _ in runs]))
    jax_runs = [sides.jax.start(tensors, values) for values, _ in runs]
    comparisons, done = [Comparison(tensors, run.columns, steps, scales) for run in jax_runs], 0
    for grads in zip(*(chunks for _, chunks in runs), strict=True):
        values, in_torch = torch_run.advance(np.stack(grads))
        for i, jax_run in enumerate(jax_runs):
            in_jax = jax_run.advance(grads[i], values[i])
            tolerance = update_tolerance(sides.jax.precision)
            comparisons[i].add(grads[i], values[i], in_torch[i], in_jax, tolerance)
        done += len(grads[0])
        progress(done / steps)
    for comparison, jax_run, end in zip(comparisons, jax_runs, torch_run.values, strict=True):
        comparison.early_update, comparison.end = jax_run.early_update, end
        comparison.declared_rates = torch_run.declared_rates()
        comparison.torch_calls = torch_run.widening
    return comparisons
