"""The functions that an algorithm is given in torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.tensors import Form
from optx_torch.step import orthogonal


class TorchOps(Ops):
    def __init__(self, form: Form = "outputs first", **placing: Any) -> None:
        super().__init__(torch, form, **{"dtype": torch.float32} | placing)

    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        if torch.is_tensor(a) and torch.is_tensor(b) and isinstance(weight, float):
            return torch.lerp(a, b, weight)
        return super().lerp(a, b, weight)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if torch.is_tensor(condition) and not (torch.is_tensor(a) or torch.is_tensor(b)):
            # Two numbers would give float32, whatever the dtype that the step computes in.
            a = torch.full((), a, dtype=self._placing["dtype"], device=condition.device)
        return super().where(condition, a, b)

    def _when(self, condition: Array, work: Callable[[], Any], otherwise: Any) -> Any:
        if torch.is_tensor(condition):  # Reading it would wait for the device.
            return tree_map(functools.partial(torch.where, condition), work(), otherwise)
        return super()._when(condition, work, otherwise)

    def take_along_axis(self, x: Array, indices: Array, axis: int) -> Array:
        return torch.take_along_dim(x, indices, axis)

    def sign(self, x: Array) -> Array:
        # torch's own gives 0 for a NaN, which would stop a parameter for good and in silence.
        if not torch.is_tensor(x):
            return super().sign(x)
        return torch.where(x > 0, 1, torch.where(x < 0, -1, x))

    def matmul(self, a: Array, b: Array) -> Array:
        dtype = orthogonal.full_dtype(a.dtype, a.device)
        if dtype == a.dtype == b.dtype:
            return a @ b
        return (a.to(dtype) @ b.to(dtype)).to(a.dtype)

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        return orthogonal.iterate(batch, iteration)
