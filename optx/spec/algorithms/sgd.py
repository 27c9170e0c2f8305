"""Stochastic gradient descent."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register
from optx.spec.errors import OptxError
from optx.spec.schedule import External


@register
@checks.checked_keywords
@dataclass(frozen=True)
class SGD(Algorithm):
    """`b ← μb + (1 - d)g` and `p ← p - ηb`, as `torch.optim.SGD`. The first `b` is `g`.

    Attributes:
        momentum: μ. With 0 there is no state.
        nesterov: Whether the step follows `g + μb`.
        dampening: d.
        decay_by: `"gradient"` is L2 decay, as in torch: `λp` joins the gradient, after clipping.
            `"lr"` decays by `ηλ` apart from the momentum, and `"schedule"` by `(η/η₀)λ`.

    Examples:
        >>> import optx
        >>> print(optx.Group(SGD(0.9, nesterov=True), weight_decay=0.1).algorithm)
        SGD(momentum=0.9, nesterov=True)
    """

    momentum: Hyper = hyper(0.0, "beta")
    _: KW_ONLY
    nesterov: bool = False
    dampening: Hyper = hyper(0.0, "fraction")
    decay_by: str = "gradient"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(
            self, nesterov=checks.flag, decay_by=checks.one_of("gradient", "lr", "schedule")
        )
        if self.nesterov and self.dampening and not isinstance(self.dampening, External):
            raise OptxError(f"Nesterov momentum takes no dampening, got {self.dampening}")

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return {"momentum_sum": Slot(torch_key="momentum_buffer")} if self.momentum else {}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        if not state:
            return g, state
        damped = ops.where(h.t > 1, 1 - h.dampening, 1.0) * g if self.dampening else g
        total = h.momentum * state["momentum_sum"] + damped
        return g + h.momentum * total if self.nesterov else total, {"momentum_sum": total}
