"""SOAP."""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks
from optx.spec.algorithms.adamw import ADAM_SLOTS, descent_then_decay
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register

Bases = dict[str, Array]
"""An orthogonal matrix for the `"rows"`, for the `"columns"`, or for both."""

ROTATED_MU = "rotated_mu"
"""The slot of the gradients' average, which is kept in the bases."""

_AXES = {"rows": -2, "columns": -1}
_MATRIX = (-2, -1)
_NULL = 1e-6
"""An eigenvalue under this share of the largest is float32's rounding, and has no direction."""
_SHIFT = 1e-3
"""Of the mean eigenvalue. It holds the directions that no gradient has taken in their place."""
_NOISE = 1e-11
"""Of a matrix's norm. In float64, a rotation leaves so much where the exact result is 0."""
_TINY = 1e-30


@register
@checks.checked_keywords
@dataclass(frozen=True)
class SOAP(Algorithm):
    """Adam in the eigenvectors of the averages of `ggᵀ` and `gᵀg`.

    The first step finds those bases and leaves the weights as they are. After that, one step of
    power iteration refreshes them now and then. It finds the matrices in a tensor as `Muon` does,
    and runs plain Adam on vectors.

    It is from Vyas et al., arXiv:2409.11321, and follows `pytorch_optimizer.SOAP`. There, rounding
    decides the directions that the gradients leave open, so no two frameworks agree. Here those
    start as near to the axes as they can, and a small shift keeps them still.

    Attributes:
        b1: The decay of the gradients' average.
        b2: The decay of the averages of their squares and products.
        eps: Is added to the root of the second moment, before its bias is corrected.
        precondition_every: The number of updates between two refreshes of the bases.
        max_dim: A longer side, such as a vocabulary, is not rotated.

    Examples:
        >>> import optx
        >>> print(optx.Group(SOAP(precondition_every=20), weight_decay=0.01).algorithm)
        SOAP(precondition_every=20)
    """

    b1: Hyper = hyper(0.95, "beta")
    _: KW_ONLY
    b2: Hyper = hyper(0.95, "beta")
    eps: Hyper = hyper(1e-8, "positive")
    precondition_every: int = 10
    max_dim: int = 10_000

    takes_matrices = True

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least_one = functools.partial(checks.integer, least=1)
        checks.fields(self, precondition_every=at_least_one, max_dim=checks.integer)

    def _sides(self, shape: Shape) -> list[str]:
        """Those that are rotated."""
        is_matrix = len(shape) > 1 and all(shape)
        return [side for side, axis in _AXES.items() if is_matrix and shape[axis] <= self.max_dim]

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        slots = {ROTATED_MU: ADAM_SLOTS["mu"], "nu": ADAM_SLOTS["nu"]}
        for side in self._sides(shape):
            square = (*shape[:-2], *[shape[_AXES[side]]] * 2)
            slots[f"gram_{side}"] = Slot(square, dtype="float32")
            slots[f"basis_{side}"] = Slot(square, start=_identity, dtype="float32")
        return slots

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        sides, has_begun = self._sides(tuple(g.shape)), h.t > 1
        bases = {side: state[f"basis_{side}"] for side in sides}
        # Both moments are kept in the bases, so that only the gradient is rotated at each step.
        mu, nu = _moments(ops, _rotated(ops, g, bases), state, h)
        first, second = (_correction_before(ops, h, name) for name in ("b1", "b2"))
        direction = (ops.sqrt(second) / first) * rotate(
            ops, mu / (ops.sqrt(nu) + h.eps), inverses(bases)
        )

        grams = {}
        for side in sides:
            factors = (g, g.mT) if side == "rows" else (g.mT, g)
            grams[side] = ops.lerp(state[f"gram_{side}"], ops.matmul(*factors), 1 - h.b2)
            begin = functools.partial(_first_basis, ops, grams[side])
            bases[side] = ops.when(h.t == 1, begin, bases[side])
        if sides:
            is_due = has_begun & ((h.t - 1) % self.precondition_every == 0)
            refresh = functools.partial(_refreshed, ops, grams, bases, mu, nu)
            bases, mu, nu = ops.when(is_due, refresh, (bases, mu, nu))
        new = {ROTATED_MU: mu, "nu": nu}
        for side in sides:
            new |= {f"gram_{side}": grams[side], f"basis_{side}": bases[side]}
        return direction, new

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        """It decays the weights after the update, and not at the first step."""
        direction, new = self.update(ops, g, state, p, h)
        rate = ops.where(h.t > 1, h.lr, 0.0)
        return descent_then_decay(h, rate, p, direction), new


def _moments(ops: Ops, g: Array, state: State, h: Settings) -> tuple[Array, Array]:
    """Adam's, which begin at the second step."""
    mu = ops.lerp(state[ROTATED_MU], g, ops.where(h.t > 1, 1 - h.b1, 0.0))
    return mu, ops.lerp(state["nu"], g * g, ops.where(h.t > 1, 1 - h.b2, 0.0))


def _identity(ops: Ops, shape: Shape) -> Array:
    return ops.eye(shape[-1])


def _correction_before(ops: Ops, h: Settings, name: str) -> Array:
    """`1 - βᵗ⁻¹`, since the moments begin at the second step."""
    beta = getattr(h, name)
    earlier = (h.bias_correction[name] - (1 - beta)) / ops.maximum(beta, _TINY)
    return ops.where((h.t > 1) & (beta > 0), earlier, 1.0)


def inverses(bases: Bases) -> Bases:
    """The bases that undo a rotation by these."""
    return {side: basis.mT for side, basis in bases.items()}


def rotate(ops: Ops, x: Array, bases: Bases) -> Array:
    """The matrix `x` in these bases."""
    x = ops.matmul(bases["rows"].mT, x) if "rows" in bases else x
    return ops.matmul(x, bases["columns"]) if "columns" in bases else x


def _rotated(ops: Ops, x: Array, bases: Bases) -> Array:
    """`x` in the bases, without the rounding that Adam would scale up to a step."""
    x = rotate(ops, x, bases)
    if not bases or ops.epsilon() > _NOISE:  # float32's rounding cannot be told from a gradient.
        return x
    return ops.where(ops.abs(x) <= _NOISE * ops.norm(x, _MATRIX), 0.0, x)


def _normalized(ops: Ops, gram: Array) -> Array:
    """With a mean eigenvalue of 1, unless it is 0."""
    mean = ops.sum(gram * ops.eye(gram.shape[-1]), _MATRIX) / gram.shape[-1]
    return gram / ops.maximum(mean, _TINY)


def _first_basis(ops: Ops, gram: Array) -> Array:
    """The eigenvectors. Those of the eigenvalue 0 are the ones of a fixed diagonal matrix there."""
    values, vectors = ops.eigh(_normalized(ops, gram))
    is_null = (values <= _NULL * ops.max(values, -1))[..., None, :]
    null = ops.where(is_null, vectors, 0.0)
    projection = ops.matmul(null, null.mT)
    # Roots are unevenly spaced, so that no two of the eigenvalues below coincide.
    diagonal = 1 + ops.sqrt(ops.arange(gram.shape[-1]) / gram.shape[-1])
    _, completion = ops.eigh(-ops.matmul(projection * diagonal, projection))
    return ops.where(is_null, completion, vectors)


def _refreshed(
    ops: Ops, grams: Mapping[str, Array], bases: Bases, mu: Array, nu: Array
) -> tuple[Bases, Array, Array]:
    """The bases after one step of power iteration, and the moments in them.

    The first moment is rotated into the new bases. The second only takes their order.
    """
    new = {}
    for side, basis in bases.items():
        product = ops.matmul(_normalized(ops, grams[side]), basis) + _SHIFT * basis
        order = ops.argsort(-ops.sum(basis * product, -2), -1)
        new[side], _ = ops.qr(ops.take_along_axis(product, order, -1))
        nu = ops.take_along_axis(nu, order.mT if side == "rows" else order, _AXES[side])
    return new, _rotated(ops, rotate(ops, mu, inverses(bases)), new), nu
