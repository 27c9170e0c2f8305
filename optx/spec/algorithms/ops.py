"""The functions of arrays that an algorithm may use, the same in JAX, torch and NumPy."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optx.spec.algorithms.newton_schulz import NewtonSchulz, NumpyProducts, matrices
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

    def __init__(self, xp: Any = np, form: Form = "convolution") -> None:
        # Without a parameter to tell otherwise, a tensor is one matrix.
        self._xp, self._form = xp, form

    def sqrt(self, x: Array) -> Array:
        """The square root of each element."""
        return math.sqrt(x) if _is_number(x) else self._xp.sqrt(x)

    def exp(self, x: Array) -> Array:
        """The exponential of each element."""
        return math.exp(x) if _is_number(x) else self._xp.exp(x)

    def log(self, x: Array) -> Array:
        """The natural logarithm of each element."""
        return math.log(x) if _is_number(x) else self._xp.log(x)

    def abs(self, x: Array) -> Array:
        """The size of each element."""
        return abs(x)

    def sign(self, x: Array) -> Array:
        """-1, 0 or 1 for each element."""
        return float(np.sign(x)) if _is_number(x) else self._xp.sign(x)

    def maximum(self, a: Array, b: Array) -> Array:
        """The larger of each pair of elements."""
        a, b = (b, a) if _is_number(a) else (a, b)
        return max(a, b) if _is_number(a) else self._xp.clip(a, b, None)

    def minimum(self, a: Array, b: Array) -> Array:
        """The smaller of each pair of elements."""
        a, b = (b, a) if _is_number(a) else (a, b)
        return min(a, b) if _is_number(a) else self._xp.clip(a, None, b)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """`a` where the condition holds, and `b` elsewhere."""
        if isinstance(condition, bool):
            return a if condition else b
        return self._xp.where(condition, a, b)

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
        """The product of two matrices. `x.T` transposes one."""
        return a @ b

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
        """The clipped gradient, for a second kernel that should compute it and not load it."""
        return g

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        return iteration.run(NumpyProducts(), batch)


def _is_number(x: Any) -> bool:
    return type(x) in (int, float)
