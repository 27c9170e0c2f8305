"""AdamW, and what its relatives share with it."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Array, Moments, Step


class Rates(NamedTuple):
    """The per-tensor scalars of `p ← p(1 - shrink) - rate·m̂/(√v̂ + eps)`."""

    rate: Array
    shrink: Array
    eps: Array


@dataclass(frozen=True)
class Adam(Algorithm):
    """The Adam kinds differ only in their `Rates`, so one fused kernel can run them all."""

    b1: float = 0.9
    _: KW_ONLY
    b2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        checks.settle(self, b1=checks.beta, b2=checks.beta, eps=checks.non_negative)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def corrections(self, xp: Any, t: Array) -> tuple[Array, ...]:
        # 1 - 0.999**t loses five digits in float32; expm1 loses none.
        return tuple(-xp.expm1(t * math.log(b)) if b else 1.0 for b in (self.b1, self.b2))

    def rates(self, xp: Any, step: Step, mean: Array) -> Rates:
        return Rates(step.lr, step.lr * step.decay, self.eps)

    def moment(self, slot: str, g: Array, old: Array) -> Array:
        if slot == "mu":
            return self.b1 * old + (1 - self.b1) * g
        return self.b2 * old + (1 - self.b2) * (g * g)

    def change(self, xp: Any, p: Array, new: Moments, step: Step, whole: Array) -> Array:
        rate, shrink, eps = self.rates(xp, step, whole)
        # m̂/(√v̂ + ε), with the corrections moved into the scalars.
        root = step.c2**0.5
        size = rate * root / step.c1
        return -size * new["mu"] / (xp.sqrt(new["nu"]) + eps * root) - shrink * p


@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`p ← p(1 - ηλ) - η·m̂/(√v̂ + ε)`, as `torch.optim.AdamW` and `optax.adamw`.

    `decay_by="schedule"` decays by `(η/η₀)λ` instead, as Composer's `DecoupledAdamW`.
    """

    decay_by: str = "lr"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, decay_by=checks.one_of("lr", "schedule"))
