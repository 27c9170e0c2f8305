"""StableAdamW."""

from dataclasses import dataclass
from typing import Any

from optx.spec import checks
from optx.spec.algorithms.adamw import Adam, Rates
from optx.spec.algorithms.base import Array, Moments, Step


@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class StableAdamW(Adam):
    """AdamW at the rate `η / max(1, √mean(g² / max(v̂, ε²)))`, per tensor, as in optimi.

    `decay_by="schedule"` is optimi's `decouple_lr=True`.
    """

    b2: float = 0.99
    eps: float = 1e-6
    decay_by: str = "lr"

    sees = "mean"
    gathers = ("g", "nu")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, decay_by=checks.one_of("lr", "schedule"))

    def gather(self, xp: Any, p: Array, g: Array, new: Moments, step: Step) -> Array:
        return g * g / xp.clip(new["nu"], self.eps**2 * step.c2, None)  # `rates` corrects the bias.

    def rates(self, xp: Any, step: Step, mean: Array) -> Rates:
        rate = step.lr / xp.clip(xp.sqrt(mean * step.c2), 1.0, None)
        return Rates(rate, rate * step.decay, self.eps)
