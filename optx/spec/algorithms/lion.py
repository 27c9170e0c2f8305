"""Lion."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register


@register
@checks.checked_keywords
@dataclass(frozen=True)
class Lion(Algorithm):
    """`p ← p(1 - ηλ) - η·sign(β₁m + (1 - β₁)g)`, then `m ← β₂m + (1 - β₂)g`.

    It is `optax.lion` and `optimi.Lion` (Chen et al., arXiv:2302.06675).

    Attributes:
        b1: The weight of `m` inside the sign.
        b2: The decay of `m`, the average of the gradients.

    Examples:
        >>> import optx
        >>> print(optx.Group(Lion(0.95, b2=0.98), weight_decay=0.1).algorithm)
        Lion(b1=0.95, b2=0.98)
    """

    b1: Hyper = hyper(0.9, "beta")
    _: KW_ONLY
    b2: Hyper = hyper(0.99, "beta")

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return {"mu": Slot(torch_key="exp_avg")}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        direction = ops.sign(h.b1 * state["mu"] + (1 - h.b1) * g)
        return direction, {"mu": h.b2 * state["mu"] + (1 - h.b2) * g}
