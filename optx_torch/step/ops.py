"""The functions that an algorithm is given in torch."""

import torch

from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.tensors import Form
from optx_torch.step import orthogonal


class TorchOps(Ops):
    def __init__(self, form: Form = "outputs first", dtype: torch.dtype = torch.float32) -> None:
        super().__init__(torch, form)
        self._dtype = dtype

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if torch.is_tensor(condition) and not (torch.is_tensor(a) or torch.is_tensor(b)):
            a = torch.full((), a, dtype=self._dtype, device=condition.device)  # Not float32 always.
        return super().where(condition, a, b)

    def sign(self, x: Array) -> Array:
        # torch's own gives 0 for a NaN, which would stop a parameter for good and in silence.
        if not torch.is_tensor(x):
            return super().sign(x)
        return torch.where(x > 0, 1, torch.where(x < 0, -1, x))

    def matmul(self, a: Array, b: Array) -> Array:
        dtype = orthogonal.full_dtype(a.dtype, a.device)
        return (a.to(dtype) @ b.to(dtype)).to(a.dtype)

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        dtype = orthogonal.product_dtype(batch.dtype, batch.device, iteration, batch.shape[1])
        return orthogonal.iterate(batch.to(dtype), iteration).to(batch.dtype)
