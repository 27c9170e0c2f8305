"""Each algorithm's mathematics, written once for NumPy, JAX and torch."""

from optx.spec.algorithms.adamw import Adam, AdamW
from optx.spec.algorithms.adamw_scale import AdamWScale
from optx.spec.algorithms.base import Algorithm, Frozen, Step
from optx.spec.algorithms.muon import Muon
from optx.spec.algorithms.stable_adamw import StableAdamW

ALGORITHMS: dict[str, type[Algorithm]] = {
    cls.__name__: cls for cls in (AdamW, StableAdamW, AdamWScale, Muon, Frozen)
}

__all__ = [
    "ALGORITHMS",
    "Adam",
    "AdamW",
    "AdamWScale",
    "Algorithm",
    "Frozen",
    "Muon",
    "StableAdamW",
    "Step",
]
