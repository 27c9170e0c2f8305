"""AdamWScale."""

from dataclasses import dataclass

from optx.spec import checks
from optx.spec.algorithms.adamw import Adam, Factors, descent_then_decay
from optx.spec.algorithms.base import Hyper, Settings, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register

SMALLEST_RMS = 1e-3


@register
@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class AdamWScale(Adam):
    """flashT5's Adam, whose step grows with the parameter: `p ← (p - a·m/(√v + ε))(1 - ηλ)`.

    `a = η·max(10⁻³, rms(p))·√(1 - β₂ᵗ)/(1 - β₁ᵗ)`, per tensor.

    Attributes:
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε.
        correct_bias: Whether `a` has its last factor.

    Examples:
        >>> import optx
        >>> print(optx.Group(AdamWScale(eps=1e-8), weight_decay=0.1).algorithm)
        AdamWScale(eps=1e-08)
    """

    eps: Hyper = hyper(1e-6, "non_negative")
    correct_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, correct_bias=checks.flag)

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        direction, new = self.update(ops, g, state, p, h)
        return descent_then_decay(h, h.lr, p, direction), new

    def _statistic(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> Array:
        return p * p

    def _factors(self, ops: Ops, h: Settings, mean: Array) -> Factors:
        scale, root = ops.maximum(ops.sqrt(mean), SMALLEST_RMS), ops.sqrt(h.bias_correction["b2"])
        if not self.correct_bias:
            scale = scale * (h.bias_correction["b1"] / root)
        return Factors(scale, 1.0, h.eps / root)  # ε meets the uncorrected √v.
