"""NAdamW as the AlgoPerf benchmark's baselines have it."""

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
class AlgoPerfNAdamW(Algorithm):
    """AdamW with `m̂ = (β₁m + (1 - β₁)g) / (1 - β₁ᵗ)`, as in mlcommons/algorithmic-efficiency.

    `optax.nadamw`, which is `AdamW(nesterov=True)`, corrects `m` for the next step in its place.
    The two differ until `β₁ᵗ` has faded.

    Attributes:
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε.

    Examples:
        >>> import optx
        >>> print(optx.Group(AlgoPerfNAdamW(0.95), weight_decay=0.1).algorithm)
        AlgoPerfNAdamW(b1=0.95)
    """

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
        ahead = (h.b1 * new["mu"] + (1 - h.b1) * g) / h.bias_correction["b1"]
        return ahead / (ops.sqrt(new["nu"] / h.bias_correction["b2"]) + h.eps), new
