"""The parity contract, written out again so that loosening the product loosens no test."""

import numpy as np

FLOAT64, FLOAT32, BFLOAT16 = 1e-11, 5e-5, 3e-2
SOAP_FLOAT64, SOAP_FLOAT32 = 1e-9, 1e-3


def update_error(change, reference, parameter, *, steps, eps):
    """The least tolerance for which `‖Δa − Δb‖ ≤ tolerance·‖Δb‖ + √steps·eps·‖p‖` holds."""
    a, b, p = (np.asarray(x, np.float64) for x in (change, reference, parameter))
    excess = np.linalg.norm(a - b) - steps**0.5 * eps * np.linalg.norm(p)
    if excess <= 0:
        return 0.0
    return float(excess / np.linalg.norm(b)) if np.isfinite(excess) and b.any() else np.inf
