"""Schedule-free AdamW."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks
from optx.spec.algorithms.adamw import second_moment
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register


@register
@checks.checked_keywords
@dataclass(frozen=True)
class ScheduleFreeAdamW(Algorithm):
    """Adam without momentum moves `z`, and `x` is a running average of `z`.

    The model holds `y = β₁x + (1 - β₁)z`, where the gradients are taken. The weights to evaluate
    are `x`, which `optx.eval_params` and the torch optimizer's `eval_weights` give. The rate needs
    a warm-up and no decay.

    It is `schedulefree.AdamWScheduleFree` (Defazio et al., arXiv:2405.15682).

    Attributes:
        b1: β₁, above 0.
        b2: The decay of `v`, the average of the squared gradients.
        eps: ε, which is added to `√v̂`.
        weight_lr_power: Each `z` counts in `x` by this power of the largest rate so far.

    Examples:
        >>> import optx
        >>> print(optx.Group(ScheduleFreeAdamW(0.95), weight_decay=0.1).algorithm)
        ScheduleFreeAdamW(b1=0.95)
    """

    b1: Hyper = hyper(0.9, "beta")
    _: KW_ONLY
    b2: Hyper = hyper(0.999, "beta")
    eps: Hyper = hyper(1e-8, "non_negative")
    weight_lr_power: Hyper = hyper(2.0, "non_negative")

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return {
            "z": Slot(start="parameter", dtype="float32"),
            "nu": Slot(torch_key="exp_avg_sq"),
            "lr_max": Slot((), dtype="float32"),
            "weight_sum": Slot((), dtype="float32"),
        }

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        nu, lr_max = second_moment(g, state, h), ops.maximum(state["lr_max"], h.lr)
        weight = self._weight(ops, lr_max, h)
        weight_sum = state["weight_sum"] + weight
        share = weight / ops.where(weight_sum > 0, weight_sum, 1.0)
        z_step = h.descent(p, g / (ops.sqrt(nu / h.bias_correction["b2"]) + h.eps))
        new = {"z": state["z"] + z_step, "nu": nu, "lr_max": lr_max, "weight_sum": weight_sum}
        # It reads the new `z` and not the old one, which can therefore be overwritten first.
        return share * (new["z"] - p) + ((1 - h.b1) * (1 - share)) * z_step, new

    def _weight(self, ops: Ops, lr_max: Array, h: Settings) -> Array:
        """How much this update's `z` counts in `x`."""
        return lr_max**h.weight_lr_power

    def eval_weights(self, ops: Ops, state: State, p: Array, h: Settings) -> Array:
        if not self.b1:
            raise checks.refuse("b1", self.b1, "above 0, since x is worked out from y and z")
        return p + (1 - 1 / h.b1) * (state["z"] - p)
