"""Muon."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Array, Moments, Step

COEFFICIENTS = A, B, C = 3.4445, -4.775, 2.0315
NORM_GUARD = 1e-7
BATCH_ELEMENTS = 1 << 25
"""The most that is orthogonalised at once, to bound the temporaries."""
SMALL_BATCH = 1 << 17
"""As many elements as a CPU's cache holds, with their temporaries."""
SHORTEST_BFLOAT16_SIDE = 64
"""With fewer singular values to average over, bfloat16 products miss the contract."""

# Rounding in the Gram matrix grows by A² an iteration; float32 can afford five before a restart.
_GRAM_RESTART = 5


class Products(Protocol):
    """Batched matrix arithmetic, in the precision that a framework chooses for its device."""

    @property
    def xp(self) -> Any: ...

    def norm(self, x: Array) -> Array:
        """Frobenius norms, with the two matrix axes kept."""

    def narrow(self, x: Array) -> Array:
        """`x` in the dtype of the products."""

    def eye(self, like: Array) -> Array: ...

    def matmul(self, a: Array, b: Array) -> Array: ...

    def addmm(self, x: Array, a: Array, b: Array, *, beta: float, alpha: float = 1.0) -> Array:
        """`beta·x + alpha·ab`, rounded once: `beta` and `alpha` keep their full precision."""


@checks.checked_keywords
@dataclass(frozen=True)
class Muon(Algorithm):
    """`p ← p(1 - ηλ) - η·k·NS(u)`: momentum, orthogonalised by a Newton-Schulz iteration.

    `form="torch"` averages the momentum, as `torch.optim.Muon`; `"sum"` sums it, as tinyworlds.
    `k` is `√max(1, rows/cols)` for `adjust_lr="original"` and `0.2·√max(rows, cols)` for
    `"match_rms_adamw"`. A tensor of more dimensions counts as `(rows, everything else)`.
    """

    momentum: float = 0.95
    _: KW_ONLY
    nesterov: bool = True
    ns_steps: int = 5
    adjust_lr: str = "original"
    form: str = "torch"

    sees = "matrix"

    def __post_init__(self) -> None:
        checks.settle(
            self,
            momentum=checks.beta,
            nesterov=checks.flag,
            ns_steps=functools.partial(checks.whole, most=99),
            adjust_lr=checks.one_of("original", "match_rms_adamw"),
            form=checks.one_of("torch", "sum"),
        )

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum",) if self.form == "torch" else ("momentum_sum",)

    def factor(self, rows: int, cols: int) -> float:
        if self.adjust_lr == "original":
            return math.sqrt(max(1, rows / cols))
        return 0.2 * math.sqrt(max(rows, cols))

    def moment(self, slot: str, g: Array, old: Array) -> Array:
        return self.momentum * old + ((1 - self.momentum) * g if self.form == "torch" else g)

    def gather(self, xp: Any, p: Array, g: Array, new: Moments, step: Step) -> Array:
        (slot,) = self.slots
        return self.moment(slot, g, new[slot]) if self.nesterov else new[slot]

    def change(self, xp: Any, p: Array, new: Moments, step: Step, whole: Array) -> Array:
        """`whole` is `k·NS(u)`."""
        return -step.lr * whole - (step.lr * step.decay) * p

    def orthogonalize(self, ops: Products, u: Array, *, gram: bool = False) -> Array:
        """`NS(u)` for a batch of matrices with no more rows than columns.

        `gram` allows a cheaper form for wide matrices, which needs float32 products or better.
        """
        norm = ops.norm(u)
        guarded = ops.xp.clip(norm, NORM_GUARD, None) if self.form == "torch" else norm + NORM_GUARD
        x = ops.narrow(u / guarded)
        if gram and x.shape[-1] >= 2 * x.shape[-2]:
            for done in range(0, self.ns_steps, _GRAM_RESTART):
                x = _iterate_on_gram(ops, x, min(_GRAM_RESTART, self.ns_steps - done))
            return x
        for _ in range(self.ns_steps):
            a = ops.matmul(x, x.mT)
            x = ops.addmm(x, ops.addmm(a, a, a, beta=B, alpha=C), x, beta=A)
        return x


def _iterate_on_gram(ops: Products, x: Array, steps: int) -> Array:
    """The same iteration on the small side: it keeps `q` with `X = qx`, and `a = XXᵀ`."""
    a = ops.matmul(x, x.mT)
    z = ops.addmm(a, a, a, beta=B, alpha=C)
    q = z + A * ops.eye(a)
    for _ in range(steps - 1):
        za = ops.addmm(a, z, a, beta=A)
        a = ops.addmm(za, za, z, beta=A)
        z = ops.addmm(a, a, a, beta=B, alpha=C)
        q = ops.addmm(q, z, q, beta=A)
    return ops.matmul(q, x)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])
