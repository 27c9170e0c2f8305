"""AdamWScale."""

from dataclasses import dataclass
from typing import Any

from optx.spec import checks
from optx.spec.algorithms.adamw import Adam, Rates
from optx.spec.algorithms.base import Array, Moments, Step

SMALLEST_RMS = 1e-3


@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class AdamWScale(Adam):
    """flashT5's Adam, whose step grows with the parameter: `p ← (p - a·m/(√v + ε))(1 - ηλ)`.

    `a = η·max(10⁻³, rms(p))·√(1 - β₂ᵗ)/(1 - β₁ᵗ)`; `correct_bias=False` drops the last factor.
    """

    eps: float = 1e-6
    correct_bias: bool = True

    sees = "mean"
    gathers = ("p",)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, correct_bias=checks.flag)

    def gather(self, xp: Any, p: Array, g: Array, new: Moments, step: Step) -> Array:
        return p * p

    def rates(self, xp: Any, step: Step, mean: Array) -> Rates:
        rate = step.lr * xp.clip(xp.sqrt(mean), SMALLEST_RMS, None)
        if not self.correct_bias:
            rate = rate * (step.c1 / step.c2**0.5)
        shrink = step.lr * step.decay
        # The decay comes after the step, so it shrinks the step too; ε meets the uncorrected √v.
        return Rates(rate * (1 - shrink), shrink, self.eps / step.c2**0.5)
