"""RMSprop."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register


@register
@checks.checked_keywords
@dataclass(frozen=True)
class RMSprop(Algorithm):
    """`v ← αv + (1 - α)g²` and `p ← p - η·g/(√v + ε)`, as `torch.optim.RMSprop`.

    It is from Tieleman and Hinton's lecture of 2012, and its centred form from Graves,
    arXiv:1308.0850. `optax.rmsprop` has `alpha=0.9`, `eps_in_sqrt=True` and `rate_inside=True`.

    Attributes:
        alpha: α, which Optax calls `decay`.
        eps: ε.
        momentum: The decay of a sum of the steps. With 0 there is none.
        centered: Whether the square of the gradients' average is taken from `v`.
        eps_in_sqrt: Whether the denominator is `√(v + ε)`.
        initial_scale: The value that `v` starts from. TensorFlow's is 1.
        correct_bias: Whether the averages are divided by `1 - αᵗ`.
        nesterov: Whether the momentum looks a step ahead.
        rate_inside: Whether the momentum sums steps that the rate has scaled already, and so
            remembers earlier rates.
        decay_by: `"gradient"` is L2 decay, as in torch: `λp` joins the gradient, after clipping.
            `"lr"` decays by `ηλ` apart from the moments, and `"schedule"` by `(η/η₀)λ`.

    Examples:
        >>> import optx
        >>> print(optx.Group(RMSprop(0.9, momentum=0.9)).algorithm)
        RMSprop(alpha=0.9, momentum=0.9)
    """

    alpha: Hyper = hyper(0.99, "beta")
    _: KW_ONLY
    eps: Hyper = hyper(1e-8, "non_negative")
    momentum: Hyper = hyper(0.0, "beta")
    centered: bool = False
    eps_in_sqrt: bool = False
    initial_scale: float = 0.0
    correct_bias: bool = False
    nesterov: bool = False
    rate_inside: bool = False
    decay_by: str = "gradient"

    def __post_init__(self) -> None:
        super().__post_init__()
        flags = ("centered", "eps_in_sqrt", "correct_bias", "nesterov", "rate_inside")
        checks.fields(self, **dict.fromkeys(flags, checks.flag))
        checks.fields(
            self,
            initial_scale=checks.non_negative,
            decay_by=checks.one_of("gradient", "lr", "schedule"),
        )

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        slots = {"nu": Slot(start=self.initial_scale, torch_key="square_avg")}
        if self.centered:
            slots["mu"] = Slot(torch_key="grad_avg")
        if self.momentum:
            name = "update_sum" if self.rate_inside else "direction_sum"
            slots[name] = Slot(torch_key="momentum_buffer")
        return slots

    @property
    def has_direction(self) -> bool:
        return not (self.rate_inside and self.momentum)

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        correction = h.bias_correction["alpha"] if self.correct_bias else 1.0
        new = {"nu": h.alpha * state["nu"] + (1 - h.alpha) * (g * g)}
        variance = new["nu"] / correction if self.correct_bias else new["nu"]
        if self.centered:
            new["mu"] = h.alpha * state["mu"] + (1 - h.alpha) * g
            # Under a steady gradient, rounding takes the difference below 0.
            variance = ops.maximum(variance - (new["mu"] / correction) ** 2, 0.0)
        root = ops.sqrt(variance + h.eps) if self.eps_in_sqrt else ops.sqrt(variance) + h.eps
        u = ops._gradient_again(g) / root
        if "direction_sum" in state:
            u, new["direction_sum"] = self._with_momentum(u, state["direction_sum"], h)
        return u, new

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        direction, new = self.update(ops, g, state, p, h)
        if "update_sum" not in state:
            return h.descent(p, direction), new
        change, total = self._with_momentum(-h.lr * direction, state["update_sum"], h)
        return change - h.lr * h.decay(p, -change), {**new, "update_sum": total}

    def _with_momentum(self, x: Array, total: Array, h: Settings) -> tuple[Array, Array]:
        """What takes the place of `x`, and the new sum."""
        total = h.momentum * total + x
        return x + h.momentum * total if self.nesterov else total, total
