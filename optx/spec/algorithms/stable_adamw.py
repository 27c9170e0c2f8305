"""StableAdamW."""

from dataclasses import dataclass

from optx.spec import checks
from optx.spec.algorithms.adamw import Adam, Factors, moments, second_moment
from optx.spec.algorithms.base import Hyper, Settings, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register


@register
@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class StableAdamW(Adam):
    """AdamW at the rate `η / max(1, √mean(g² / max(v̂, ε²)))`, per tensor.

    It is `optimi.StableAdamW` (Wortsman et al., arXiv:2304.13013).

    Attributes:
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε.
        decay_by: `"schedule"` decays by `(η/η₀)λ`, which is optimi's `decouple_lr=True`.

    Examples:
        >>> import optx
        >>> print(optx.Group(StableAdamW(decay_by="schedule"), weight_decay=0.1).algorithm)
        StableAdamW(decay_by='schedule')
    """

    b2: Hyper = hyper(0.99, "beta")
    eps: Hyper = hyper(1e-6, "non_negative")
    decay_by: str = "lr"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, decay_by=checks.one_of("lr", "schedule"))

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        if type(self).update is not Adam.update:  # A subclass has a direction of its own.
            factors = self._measure(ops, g, state, p, h)
            direction, new = self.update(ops, g, state, p, h)
            return -h.lr * (direction + factors.decay * h.decay(p, direction)), new
        factors, new = self._measure(ops, g, state, p, h), moments(g, state, h)
        direction = self._direction(ops, g, new, h, factors._replace(step=1.0))
        return factors.step * h.descent(p, direction), new

    def _statistic(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> Array:
        floor = h.eps**2 * h.bias_correction["b2"]  # `_factors` corrects the bias.
        again = ops._gradient_again(g)
        return again * again / ops.maximum(second_moment(g, state, h), floor)

    def _factors(self, ops: Ops, h: Settings, mean: Array) -> Factors:
        # A square that overflows makes the mean NaN. As in optimi, the rate then stays as it is.
        rms = ops.sqrt(mean * h.bias_correction["b2"])
        slowed = 1 / ops.where(rms > 1, rms, 1.0)
        return Factors(slowed, slowed, h.eps)
