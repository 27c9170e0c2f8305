"""The Newton-Schulz iteration with which Muon and its relatives orthogonalise a matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from optx.spec import checks
from optx.spec.tensors import Form

Batch: TypeAlias = Any
"""Matrices along a first axis, in any framework."""
Triple: TypeAlias = tuple[float, float, float]
if TYPE_CHECKING:
    Coefficients: TypeAlias = Triple | tuple[Triple, ...] | str
else:  # OmegaConf reads the annotations of what Hydra builds, and refuses such a union.
    Coefficients = Any

COEFFICIENTS = A, B, C = 3.4445, -4.775, 2.0315
NORM_GUARD = 1e-7
MOST_STEPS = 99
BATCH_ELEMENTS = 1 << 25
"""The most that is orthogonalised at once, to bound the temporaries."""
SMALL_BATCH = 1 << 17
"""As many elements as a CPU's cache holds, with their temporaries."""
SHORTEST_BFLOAT16_SIDE = 64
"""With fewer singular values to average over, bfloat16 products miss the contract."""

# Rounding in the Gram matrix grows by A² an iteration; float32 can afford five before a restart.
_GRAM_RESTART = 5

# Amsel, Persson, Musco and Gower, "The Polar Express" (arXiv:2505.16932), Algorithm 1.
_POLAR_SAFETY = 1.01
_POLAR_EXPRESS = (
    *(
        (a / _POLAR_SAFETY, b / _POLAR_SAFETY**3, c / _POLAR_SAFETY**5)
        for a, b, c in (
            (8.28721201814563, -23.595886519098837, 17.300387312530933),
            (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
            (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
            (3.3184196573706015, -2.488488024314874, 0.51004894012372),
            (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
            (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
            (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
        )
    ),
    (1.875, -1.25, 0.375),
)


class Products(Protocol):
    """Batched matrix arithmetic, in the precision that a framework chooses for its device."""

    @property
    def xp(self) -> Any: ...

    def norm(self, x: Batch) -> Batch:
        """Frobenius norms, with the two matrix axes kept."""

    def narrow(self, x: Batch) -> Batch:
        """`x` in the dtype of the products."""

    def eye(self, like: Batch) -> Batch: ...

    def matmul(self, a: Batch, b: Batch) -> Batch: ...

    def addmm(self, x: Batch, a: Batch, b: Batch, *, beta: float, alpha: float = 1.0) -> Batch:
        """`beta·x + alpha·ab`, rounded once: `beta` and `alpha` keep their full precision."""


class NumpyProducts:
    xp = np

    def norm(self, x: Batch) -> Batch:
        return np.linalg.norm(x, axis=(-2, -1), keepdims=True)

    def narrow(self, x: Batch) -> Batch:
        return x

    def eye(self, like: Batch) -> Batch:
        return np.eye(like.shape[-1])

    def matmul(self, a: Batch, b: Batch) -> Batch:
        return a @ b

    def addmm(self, x: Batch, a: Batch, b: Batch, *, beta: float, alpha: float = 1.0) -> Batch:
        return beta * x + alpha * (a @ b)


def check_coefficients(name: str, value: Any) -> Coefficients:
    if isinstance(value, str):
        return checks.choice(name, value, ("polar_express",))

    def triple(numbers: Any) -> Triple:
        if not isinstance(numbers, Sequence) or len(numbers) != 3:
            wanted = "(a, b, c), one such triple for each iteration, or 'polar_express'"
            raise checks.refuse(name, value, wanted)
        a, b, c = (checks.finite(name, x) for x in numbers)
        return a, b, c

    is_table = isinstance(value, Sequence) and value and isinstance(value[0], Sequence)
    return tuple(map(triple, value)) if is_table else triple(value)


@dataclass(frozen=True)
class NewtonSchulz:
    """Divide by the norm, then `X ← aX + (bA + cA²)X` with `A = XXᵀ`, once for each triple."""

    triples: tuple[Triple, ...]
    guard: float = NORM_GUARD
    adds_guard: bool = False
    """Whether the guard is added to the norm, or is its floor."""
    safety: float = 1.0
    """Multiplies the norm."""
    allows_bfloat16: bool = True

    @staticmethod
    def of(steps: int, coefficients: Any = None, **options: Any) -> "NewtonSchulz":
        steps = checks.integer("ns_steps", steps, most=MOST_STEPS)
        given: Any = check_coefficients("ns_coefficients", coefficients or COEFFICIENTS)
        if given == "polar_express":
            triples = (_POLAR_EXPRESS + _POLAR_EXPRESS[-1:] * steps)[:steps]
            return NewtonSchulz(triples, safety=_POLAR_SAFETY, **options)
        if not isinstance(given[0], tuple):
            return NewtonSchulz((given,) * steps, **options)
        if len(given) != steps:
            raise checks.refuse("ns_steps", steps, f"{len(given)}, the number of ns_coefficients")
        return NewtonSchulz(given, **options)

    def may_use_bfloat16(self, short_side: int) -> bool:
        return self.allows_bfloat16 and short_side >= SHORTEST_BFLOAT16_SIDE

    def normalize(self, ops: Products, u: Batch) -> Batch:
        norm = ops.norm(u) if self.safety == 1 else ops.norm(u) * self.safety
        guarded = norm + self.guard if self.adds_guard else ops.xp.clip(norm, self.guard, None)
        return ops.narrow(u / guarded)

    def run(self, ops: Products, u: Batch, *, gram: bool = False) -> Batch:
        """Iterate on matrices with no more rows than columns.

        `gram` allows a cheaper form for wide matrices, which needs float32 products or better.
        """
        x, steps = self.normalize(ops, u), len(self.triples)
        if gram and x.shape[-1] >= 2 * x.shape[-2] and set(self.triples) == {COEFFICIENTS}:
            for done in range(0, steps, _GRAM_RESTART):
                x = _iterate_on_gram(ops, x, min(_GRAM_RESTART, steps - done))
            return x
        for triple in self.triples:
            x = iterate_once(ops, x, triple)
        return x


def iterate_once(ops: Products, x: Batch, triple: Any) -> Batch:
    a, b, c = triple
    gram = ops.matmul(x, x.mT)
    return ops.addmm(x, ops.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)


def _iterate_on_gram(ops: Products, x: Batch, steps: int) -> Batch:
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


def matrices(shape: Sequence[int], form: Form) -> tuple[int, int, int]:
    """The number of matrices in a tensor, and the rows and columns of each as it is stored."""
    if form == "convolution" or len(shape) < 2:
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]
