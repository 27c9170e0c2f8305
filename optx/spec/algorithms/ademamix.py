"""AdEMAMix."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks
from optx.spec.algorithms.adamw import ADAM_SLOTS, moments
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register


@register
@checks.checked_keywords
@dataclass(frozen=True)
class AdEMAMix(Algorithm):
    """`p ← p(1 - ηλ) - η(m̂ + α·s)/(√v̂ + ε)`: AdamW with a second, slow average `s`.

    It is `optax.contrib.ademamix` (Pagliardini et al., arXiv:2409.03137). The paper warms `b3` and
    `alpha` up over the run, for which both take a schedule.

    Attributes:
        b1: The decay of `m`, the fast average of the gradients.
        b2: The decay of `v`, the average of their squares.
        b3: The decay of `s`, whose bias is not corrected.
        alpha: α.
        eps: ε.

    Examples:
        >>> import optx
        >>> alpha = optx.schedules.linear(0.0, 8.0, total_steps=10_000)
        >>> group = optx.Group(AdEMAMix(alpha=alpha), weight_decay=0.1)
    """

    b1: Hyper = hyper(0.9, "beta")
    _: KW_ONLY
    b2: Hyper = hyper(0.999, "beta")
    b3: Hyper = hyper(0.9999, "beta")
    alpha: Hyper = hyper(5.0, "non_negative")
    eps: Hyper = hyper(1e-8, "non_negative")

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return ADAM_SLOTS | {"slow_mu": Slot(torch_key="exp_avg_slow")}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        new = moments(g, state, h) | {"slow_mu": h.b3 * state["slow_mu"] + (1 - h.b3) * g}
        top = new["mu"] / h.bias_correction["b1"] + h.alpha * new["slow_mu"]
        return top / (ops.sqrt(new["nu"] / h.bias_correction["b2"]) + h.eps), new
