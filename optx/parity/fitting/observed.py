"""What a black box did to one tensor, which is what algorithms are fitted to."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.spec.tensors import Form

_ROUNDING = 1e-4
"""torch's update is read from the parameter, so errors are weighed against this share of it."""
_NEVER_ZERO = 1e-100


@dataclass(frozen=True, eq=False)
class Observed:
    """Runs from a fresh state, in each of which the parameter is held still.

    Attributes:
        grads: As `(runs, period, *shape)`. A longer run repeats them.
        values: The parameter, as `(runs, *shape)`.
        watched: The elements whose updates were kept.
        updates: As `(steps, runs, watched)`.
        tolerance: The relative error up to which an algorithm reproduces them.
        orthogonalized: Whether a probe showed that, without which Muon is not worth trying.
        count: How many updates the algorithm had counted before the first of these.
        axis: The axis along which Flax stores the tensor in parts, if it does.
        cuts: Where those parts meet.
        form: How the tensor is made of matrices.
    """

    grads: Array
    values: Array
    watched: Array
    updates: Array
    tolerance: float
    orthogonalized: bool = False
    count: int = 0
    axis: int = 0
    cuts: tuple[int, ...] = ()
    form: Form = "outputs first"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    @property
    def steps(self) -> int:
        return len(self.updates)

    @property
    def first_move(self) -> int:
        """The first step at which anything moves: a warm-up may start from 0."""
        return int(np.argmax(self.updates.any(axis=(1, 2))))

    def until(self, steps: int) -> "Observed":
        return replace(self, updates=self.updates[:steps])

    def starting_at(self, step: int) -> "Observed":
        """For a tensor that was frozen until then."""
        return replace(self, grads=np.roll(self.grads, -step, axis=1), updates=self.updates[step:])

    def only(self, runs: Any) -> "Observed":
        """`runs` is a slice or a mask."""
        return replace(
            self, grads=self.grads[runs], values=self.values[runs], updates=self.updates[:, runs]
        )

    def at_zero(self) -> "Observed":
        """The runs at `p = 0`, in which no decay has an effect."""
        return self.only(~self.values.reshape(len(self.values), -1).any(axis=1))

    def usable(self) -> "Observed | None":
        """The runs that move, up to the first NaN. Some algorithms do neither at `p = 0`."""
        finite = np.asarray(np.isfinite(self.updates).all(axis=2))
        moves = self.updates.any(axis=(0, 2)) & finite[:2].all(axis=0)
        if not moves.any():
            return None
        broken = np.flatnonzero(~finite[:, moves].all(axis=1))
        return self.only(moves).until(min(broken.tolist(), default=self.steps))

    @functools.cached_property
    def watched_values(self) -> Array:
        return self.values.reshape(len(self.values), -1)[:, self.watched].ravel()

    @functools.cached_property
    def as_one_vector(self) -> "Observed":
        """All runs' watched elements in a row, which is the same to an elementwise algorithm."""
        runs, period = self.grads.shape[:2]
        grads = self.grads.reshape(runs, period, -1)[..., self.watched].swapaxes(0, 1)
        return replace(
            self,
            grads=grads.reshape(1, period, -1),
            values=self.watched_values[None],
            watched=np.arange(len(self.watched_values)),
            updates=self.updates.reshape(self.steps, 1, -1),
        )

    @functools.cached_property
    def weights(self) -> Array:
        """For each step and element, one over its usual size, so that faint ones count too."""
        updates = self.updates.reshape(self.steps, -1)
        lengths = np.abs(updates).max(axis=1, keepdims=True)
        lengths[lengths == 0] = lengths.max() or 1.0
        sizes = np.sqrt(np.mean((updates / lengths) ** 2, axis=0))
        floor = _ROUNDING * np.abs(self.watched_values) + _NEVER_ZERO
        return np.asarray(1 / (lengths * sizes + floor))
