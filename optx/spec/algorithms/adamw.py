"""AdamW, and what its relatives share with it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register

ADAM_SLOTS = {"mu": Slot(torch_key="exp_avg"), "nu": Slot(torch_key="exp_avg_sq")}


def second_moment(g: Array, state: State, h: Settings) -> Array:
    return h.b2 * state["nu"] + (1 - h.b2) * (g * g)


def moments(g: Array, state: State, h: Settings) -> dict[str, Array]:
    return {"mu": h.b1 * state["mu"] + (1 - h.b1) * g, "nu": second_moment(g, state, h)}


def look_ahead(average: Array, g: Array, beta: Array, correction: Array) -> Array:
    """Optax's Nesterov momentum, in which each term has the bias correction of its own step."""
    following = 1 - beta + beta * correction  # 1 - βᵗ⁺¹
    return (beta / following) * average + ((1 - beta) / correction) * g


def descent_then_decay(h: Settings, rate: Array, p: Array, direction: Array) -> Array:
    """What to add to a parameter that takes its step first, and then decays."""
    if h.cautious:
        return -rate * (direction + h.decay(p - rate * direction, direction))
    # The direction is read once, or XLA would store it.
    return (-rate * (1 - rate * h.weight_decay)) * direction - (rate * h.weight_decay) * p


class Factors(NamedTuple):
    """A tensor's scalars in `p ← p(1 - decay·ηλ) - step·η·m̂/(√v̂ + eps)`."""

    step: Array
    decay: Array
    eps: Array


@dataclass(frozen=True)
class Adam(Algorithm):
    """The Adam kinds differ only in their `Factors`, so one fused kernel can run them all."""

    b1: Hyper = hyper(0.9, "beta")
    _: KW_ONLY
    b2: Hyper = hyper(0.999, "beta")
    eps: Hyper = hyper(1e-8, "non_negative")

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return ADAM_SLOTS

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        new = moments(g, state, h)
        return self._direction(ops, g, new, h, self._measure(ops, g, state, p, h)), new

    def _statistic(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> Array | None:
        """The array whose mean `_factors` needs, if any."""
        return None

    def _factors(self, ops: Ops, h: Settings, mean: Array) -> Factors:
        return Factors(1.0, 1.0, h.eps)

    def _measure(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> Factors:
        statistic = self._statistic(ops, g, state, p, h)
        return self._factors(ops, h, None if statistic is None else ops.mean(statistic))

    def _direction(self, ops: Ops, g: Array, new: State, h: Settings, factors: Factors) -> Array:
        # m̂/(√v̂ + ε), with the corrections moved into the scalars.
        first, root = h.bias_correction["b1"], ops.sqrt(h.bias_correction["b2"])
        if getattr(self, "nesterov", False):
            top = (factors.step * root) * look_ahead(new["mu"], g, h.b1, first)
        else:
            top = (factors.step * root / first) * new["mu"]
        return top / (ops.sqrt(new["nu"]) + factors.eps * root)


@register
@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`p ← p(1 - ηλ) - η·m̂/(√v̂ + ε)`, as `torch.optim.AdamW` and `optax.adamw`.

    It is from Loshchilov and Hutter, arXiv:1711.05101.

    Attributes:
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε.
        decay_by: `"schedule"` decays by `(η/η₀)λ`, as Composer's `DecoupledAdamW`. `"gradient"` is
            L2 decay, as `torch.optim.Adam`: `λp` joins the gradient, after clipping.
        nesterov: Whether `m̂` looks a step ahead, as in `optax.nadamw`.

    Examples:
        >>> import optx
        >>> print(optx.Group(AdamW(b2=0.95), weight_decay=0.1).algorithm)
        AdamW(b2=0.95)
    """

    decay_by: str = "lr"
    nesterov: bool = field(default=False, metadata={"newer": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(
            self, decay_by=checks.one_of("lr", "schedule", "gradient"), nesterov=checks.flag
        )
