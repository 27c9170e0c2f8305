"""The functions of arrays that an algorithm may use, the same in JAX, torch and NumPy."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optx.spec.algorithms.newton_schulz import NewtonSchulz, NumpyProducts, matrices
from optx.spec.errors import OptxError
from optx.spec.tensors import Form

if TYPE_CHECKING:
    from optx.spec.algorithms.muon import Muon

Array: TypeAlias = Any
"""An array of the framework that is running, or a Python number."""
Axes: TypeAlias = int | Sequence[int] | None


class Ops:
    """What `Algorithm.update` gets as `ops`. Arithmetic and comparisons are Python's operators.

    Axes are those of the logical tensor. A reduction over given axes keeps them with length 1, and
    one over the whole tensor gives a scalar.
    """

    def __init__(self, xp: Any = np, form: Form = "convolution", **placing: Any) -> None:
        # Without a parameter to tell otherwise, a tensor is one matrix.
        self._xp, self._form = xp, form
        self._placing: dict[str, Any] = {"dtype": float} | placing
        """The dtype of a new array, and in torch its device."""

    def epsilon(self) -> Array:
        """The machine ε of the dtype that the step computes in."""
        return float(self._xp.finfo(self._placing["dtype"]).eps)

    def eye(self, size: int) -> Array:
        """The identity matrix."""
        return self._xp.eye(size, **self._placing)

    def arange(self, size: int) -> Array:
        """The floats 0, 1, and so on up to `size - 1`."""
        return self._xp.arange(size, **self._placing)

    def sqrt(self, x: Array) -> Array:
        """The square root of each element."""
        return _on_numbers(np.sqrt, x) if _is_number(x) else self._xp.sqrt(x)

    def exp(self, x: Array) -> Array:
        """The exponential of each element."""
        return _on_numbers(np.exp, x) if _is_number(x) else self._xp.exp(x)

    def log(self, x: Array) -> Array:
        """The natural logarithm of each element."""
        return _on_numbers(np.log, x) if _is_number(x) else self._xp.log(x)

    def abs(self, x: Array) -> Array:
        """The size of each element."""
        return abs(x)

    def sign(self, x: Array) -> Array:
        """-1, 0 or 1 for each element."""
        return _on_numbers(np.sign, x) if _is_number(x) else self._xp.sign(x)

    def maximum(self, a: Array, b: Array) -> Array:
        """The larger of each pair of elements."""
        a, b = (b, a) if _is_number(a) else (a, b)
        return _on_numbers(np.maximum, a, b) if _is_number(a) else self._xp.clip(a, b, None)

    def minimum(self, a: Array, b: Array) -> Array:
        """The smaller of each pair of elements."""
        a, b = (b, a) if _is_number(a) else (a, b)
        return _on_numbers(np.minimum, a, b) if _is_number(a) else self._xp.clip(a, None, b)

    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        """`a + weight * (b - a)`, as for one step of a moving average."""
        return a + weight * (b - a)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """`a` where the condition holds, and `b` elsewhere."""
        if isinstance(condition, bool):
            return a if condition else b
        return self._xp.where(condition, a, b)

    def when(self, condition: Array, work: Callable[[], Any], otherwise: Any) -> Any:
        """`work()` if a scalar condition holds. It takes no time at other steps, unlike `where`.

        `otherwise` is an array, or a tuple or dict of arrays, and `work` must return the like.
        For work at every tenth step, the condition is `h.t % 10 == 0`.
        """
        if np.ndim(condition) or not callable(work):
            raise OptxError(
                "ops.when takes a scalar condition and a function: use ops.where for arrays"
            )

        def checked() -> Any:
            if (found := _shapes(result := work())) != (wanted := _shapes(otherwise)):
                raise OptxError(
                    f"the work of ops.when gives the shapes {found}, and otherwise has {wanted}"
                )
            return result

        return self._when(condition, checked, otherwise)

    def _when(self, condition: Array, work: Callable[[], Any], otherwise: Any) -> Any:
        return work() if condition else otherwise

    def sum(self, x: Array, axis: Axes = None) -> Array:
        """The sum over these axes, or over all."""
        return self._reduce(self._xp.sum, x, axis)

    def mean(self, x: Array, axis: Axes = None) -> Array:
        """The mean over these axes, or over all."""
        return self._reduce(self._xp.mean, x, axis)

    def max(self, x: Array, axis: Axes = None) -> Array:
        """The largest element along these axes, or of all."""
        return self._reduce(self._xp.amax, x, axis)

    def norm(self, x: Array, axis: Axes = None) -> Array:
        """The root of the sum of squares."""
        return self.sqrt(self.sum(x * x, axis))

    def rms(self, x: Array, axis: Axes = None) -> Array:
        """The root of the mean of squares."""
        return self.sqrt(self.mean(x * x, axis))

    def _reduce(self, function: Any, x: Array, axis: Axes) -> Array:
        if axis is None:
            return function(x)
        axes = (axis,) if isinstance(axis, int) else tuple(axis)
        return function(x, axes, keepdims=True) if axes else x

    def matmul(self, a: Array, b: Array) -> Array:
        """The product of two matrices, or of two stacks of them. `x.mT` transposes either."""
        return a @ b

    def eigh(self, x: Array) -> tuple[Array, Array]:
        """A symmetric matrix's eigenvalues from the largest down, and its eigenvectors as columns.

        Libraries choose the vectors' signs as they like. These have the same in all frameworks.
        """
        # torch and NumPy would raise an error for a NaN, where all else passes it on.
        unless_finite = 0 * self.sum(x, (-2, -1))
        values, vectors = self._xp.linalg.eigh(self.where(unless_finite == 0, -x, 0.0))
        weights = self.sqrt(1 + self.arange(x.shape[-1]))[:, None]
        vectors = self.where(self.sum(weights * vectors, -2) < 0, -vectors, vectors)
        return unless_finite[..., 0] - values, vectors + unless_finite

    def qr(self, x: Array) -> tuple[Array, Array]:
        """The reduced QR decomposition, in which the diagonal of R is not negative."""
        q, r = self._xp.linalg.qr(x)
        signs = self.where(self._xp.diagonal(r, 0, -2, -1) < 0, -1.0, 1.0)
        return q * signs[..., None, :], r * signs[..., None]

    def argsort(self, x: Array, axis: int = -1) -> Array:
        """The indices that sort `x` along an axis, from the smallest up. Ties keep their order."""
        return self._xp.argsort(x, axis=axis, stable=True)

    def take_along_axis(self, x: Array, indices: Array, axis: int) -> Array:
        """The elements at these indices along an axis. The other axes are broadcast."""
        return self._xp.take_along_axis(x, indices, axis)

    def orthogonalize(
        self,
        x: Array,
        steps: int = 5,
        coefficients: Sequence[float] | Sequence[Sequence[float]] | str | None = None,
    ) -> Array:
        """Muon's Newton-Schulz iteration, on each matrix in the last two axes of `x`.

        Where the parameter is a convolution's, `x` is one matrix of `(rows, everything else)`.
        `steps` and `coefficients` are as `ns_steps` and `ns_coefficients` in `optx.Muon`.
        """
        return self._orthogonalize(x, NewtonSchulz.of(steps, coefficients), self._form)

    def _muon_direction(self, u: Array, muon: "Muon") -> Array:
        """`k·NS(u)`. A fast path passes no logical tensor, and puts its own result here."""
        done = self._orthogonalize(u, muon._iteration(), muon._reading(self._form))
        return done * muon._factor_for(u.shape, self._form)

    def _orthogonalize(self, x: Array, iteration: NewtonSchulz, form: Form) -> Array:
        count, rows, cols = matrices(x.shape, form)
        u = x.reshape(count, rows, cols)
        done = self._iterate_on_wide(u.mT if rows > cols else u, iteration)
        return (done.mT if rows > cols else done).reshape(x.shape)

    def _gradient_again(self, g: Array) -> Array:
        """The given gradient, for a second kernel that should compute it and not load it."""
        return g

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        return iteration.run(NumpyProducts(), batch)


def _is_number(x: Any) -> bool:
    return type(x) in (int, float, Number)


def _on_numbers(function: Any, *xs: float) -> Any:
    """NaN or infinity where `math` would raise. A plain float stays one, for JAX's dtypes."""
    with np.errstate(all="ignore"):
        result = function(*xs).item()
    return Number(result) if Number in map(type, xs) else result


def _operators(function: Any) -> tuple[Any, Any]:
    """A `Number`'s operator and its reflection. An array's own takes over from them."""

    def forward(a: Any, b: Any) -> Any:
        if not (isinstance(a, int | float) and isinstance(b, int | float)):
            return NotImplemented
        try:
            return Number(function(float(a), float(b)))
        except (ArithmeticError, TypeError):  # The power of a negative float may be complex.
            return Number(_on_numbers(function, np.float64(a), np.float64(b)))

    return forward, lambda a, b: forward(b, a)


class Number(float):
    """A setting on the host. As in JAX, it gives NaN or infinity where a float would raise.

    An algorithm may divide by 0 in a branch that `ops.where` does not choose. NumPy's own float
    would not do, since torch takes the results of its comparisons for floats.
    """

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)

    def __neg__(self) -> float:
        return Number(super().__neg__())

    def __abs__(self) -> float:
        return Number(super().__abs__())


def _shapes(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {key: _shapes(part) for key, part in x.items()}
    return list(map(_shapes, x)) if isinstance(x, tuple | list) else tuple(np.shape(x))
