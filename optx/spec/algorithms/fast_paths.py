"""Which algorithms the engines may run without ever seeing a logical tensor.

This is by exact type: a subclass may do anything, so it takes the generic path.
"""

from typing import Literal

from optx.spec.algorithms.adamw import AdamW
from optx.spec.algorithms.adamw_scale import AdamWScale
from optx.spec.algorithms.algoperf_nadamw import AlgoPerfNAdamW
from optx.spec.algorithms.base import Algorithm, Frozen
from optx.spec.algorithms.lamb import Lamb
from optx.spec.algorithms.lion import Lion
from optx.spec.algorithms.muon import Muon
from optx.spec.algorithms.sgd import SGD
from optx.spec.algorithms.stable_adamw import StableAdamW

Reach = Literal["elements", "means", "matrix", "anything"]
"""What an element's update depends on besides that element.

With `means` and `matrix`, no operand of a whole-tensor operation depends on the result of another.
"""

_REACH: dict[type[Algorithm], Reach] = {
    **dict.fromkeys((Frozen, AdamW, AlgoPerfNAdamW, SGD, Lion), "elements"),
    **dict.fromkeys((StableAdamW, AdamWScale, Lamb), "means"),
    Muon: "matrix",
}


def reach(algorithm: Algorithm) -> Reach:
    return _REACH.get(type(algorithm), "anything")
