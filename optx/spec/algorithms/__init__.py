"""Each algorithm's mathematics, written once for NumPy, JAX and torch."""

from optx.spec.algorithms.adafactor import Adafactor
from optx.spec.algorithms.adamw import Adam, AdamW
from optx.spec.algorithms.adamw_scale import AdamWScale
from optx.spec.algorithms.ademamix import AdEMAMix
from optx.spec.algorithms.algoperf_nadamw import AlgoPerfNAdamW
from optx.spec.algorithms.base import Algorithm, Frozen, Settings, Slot, hyper
from optx.spec.algorithms.lamb import Lamb
from optx.spec.algorithms.lion import Lion
from optx.spec.algorithms.muon import Muon
from optx.spec.algorithms.normuon import NorMuon
from optx.spec.algorithms.ops import Ops
from optx.spec.algorithms.recording import reach
from optx.spec.algorithms.registry import ALGORITHMS, register
from optx.spec.algorithms.rmsprop import RMSprop
from optx.spec.algorithms.schedule_free import ScheduleFreeAdamW
from optx.spec.algorithms.sgd import SGD
from optx.spec.algorithms.soap import SOAP
from optx.spec.algorithms.stable_adamw import StableAdamW

__all__ = [
    "ALGORITHMS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adafactor",
    "Adam",
    "AdamW",
    "AdamWScale",
    "AlgoPerfNAdamW",
    "Algorithm",
    "Frozen",
    "Lamb",
    "Lion",
    "Muon",
    "NorMuon",
    "Ops",
    "RMSprop",
    "ScheduleFreeAdamW",
    "Settings",
    "Slot",
    "StableAdamW",
    "hyper",
    "reach",
    "register",
]
