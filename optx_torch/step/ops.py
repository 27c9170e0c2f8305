"""The functions that an algorithm is given in torch."""

import torch

from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Axes, Ops
from optx.spec.tensors import Form
from optx_torch.parallel import shards
from optx_torch.step import orthogonal


class TorchOps(Ops):
    def __init__(self, form: Form = "outputs first") -> None:
        super().__init__(torch, form)

    def sign(self, x: Array) -> Array:
        # torch's own gives 0 for a NaN, which would stop a parameter for good and in silence.
        return torch.where(x.isnan(), x, x.sign()) if torch.is_tensor(x) else super().sign(x)

    def matmul(self, a: Array, b: Array) -> Array:
        dtype = orthogonal.full_dtype(a.dtype, a.device)
        return (a.to(dtype) @ b.to(dtype)).to(a.dtype)

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        dtype = orthogonal.product_dtype(batch.dtype, batch.device, iteration, batch.shape[1])
        return orthogonal.iterate(batch.to(dtype), iteration).to(batch.dtype)


class ShardOps(TorchOps):
    """For an algorithm whose only reductions are means and sums of everything, on a local shard."""

    def __init__(self, split: shards.Split, size: int) -> None:
        super().__init__()
        self._split, self._size = split, size

    def mean(self, x: Array, axis: Axes = None) -> Array:
        return self.sum(x) / max(self._size, 1)

    def sum(self, x: Array, axis: Axes = None) -> Array:
        return shards.total(x.sum(), self._split)
