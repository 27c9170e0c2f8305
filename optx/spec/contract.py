"""The parity contract: how closely two runs of a recipe must agree."""

import math
from typing import Any

import numpy as np

FLOAT64 = 1e-11
FLOAT32 = 5e-5
BFLOAT16 = 3e-2
"""For Muon's bfloat16 iteration, and for bfloat16 parameters with Kahan summation."""


def update_error(change: Any, reference: Any, parameter: Any, *, steps: int, eps: float) -> float:
    """The relative error `‖change − reference‖ / ‖reference‖`, less what rounding explains.

    Args:
        change: How far one run has moved a parameter.
        reference: How far the other run has moved it.
        parameter: Its value, which sets the size of each rounding.
        steps: The number of updates made.
        eps: The machine epsilon of the parameter's dtype, or 0 to allow for no rounding.
    """
    change, reference = np.asarray(change, np.float64), np.asarray(reference, np.float64)
    rounding = math.sqrt(steps) * eps * float(np.linalg.norm(np.asarray(parameter, np.float64)))
    excess = float(np.linalg.norm(change - reference)) - rounding
    if excess <= 0:
        return 0.0
    size = float(np.linalg.norm(reference))
    return excess / size if size and math.isfinite(excess) else math.inf
