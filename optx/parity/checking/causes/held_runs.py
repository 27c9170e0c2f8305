"""Each side's first steps with the parameters held still, which is what rules are fitted to."""

from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import gradients
from optx.parity.checking.comparison import guard_allowance, update_tolerance
from optx.parity.checking.trial import Trial


@dataclass(frozen=True)
class HeldRun:
    """One sequence of gradients, and each side's updates, as `(steps, elements)`."""

    grads: Array
    values: Array
    updates: dict[str, Array]
    tolerances: Array
    """For each step and tensor."""


def held_run(trial: Trial, kind: str) -> HeldRun:
    space = trial.space
    values, grads = gradients.opening(kind, space.size, trial.opening_steps, trial.scales)
    updates = {side.label: side.respond(grads, values) for side in trial.sides}
    clipping = np.minimum(1, trial.scales.limit / np.linalg.norm(grads, axis=1, keepdims=True))
    largest = np.maximum.accumulate(space.norms(grads * clipping), axis=0)
    is_matrix = [name in trial.scales.orthogonalized for name in trial.names]
    tolerances = update_tolerance(trial.sides[1].precision) + guard_allowance(largest) * is_matrix
    return HeldRun(grads, values, updates, tolerances)
