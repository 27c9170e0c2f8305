"""Lamb."""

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
class Lamb(Algorithm):
    """`p ← p - η·(‖p‖/‖u‖)·u` with `u = m̂/(√v̂ + ε) + λp`, per tensor.

    The ratio is 1 where either norm is 0. It is `optax.lamb` (You et al., arXiv:1904.00962).

    Attributes:
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε.

    Examples:
        >>> import optx
        >>> print(optx.Group(Lamb(b2=0.99), weight_decay=0.1).algorithm)
        Lamb(b2=0.99)
    """

    b1: Hyper = hyper(0.9, "beta")
    _: KW_ONLY
    b2: Hyper = hyper(0.999, "beta")
    eps: Hyper = hyper(1e-6, "non_negative")

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return ADAM_SLOTS

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        """The decay is inside the ratio, so it is part of the direction. `scale_by` has none."""
        new = moments(g, state, h)
        first, second = h.bias_correction["b1"], h.bias_correction["b2"]
        u = new["mu"] / first / (ops.sqrt(new["nu"] / second) + h.eps)
        u = u + h.decay(p, u)
        size, length = ops.rms(p), ops.rms(u)
        return ops.where((size == 0) | (length == 0), 1.0, size / length) * u, new

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        direction, new = self.update(ops, g, state, p, h)
        return -h.lr * direction, new
