"""Muon in torch: matrices of one shape are orthogonalised together."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import BATCH_ELEMENTS, matrix_shape
from optx_torch import plain, shards
from optx_torch.buckets import Bucket, Clip, batches, widened

_CPU_BATCH_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class _Products:
    dtype: torch.dtype
    xp: Any = torch

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        # Row by row first: one long sum loses digits on a CPU.
        rows = torch.linalg.vector_norm(
            x, dim=-1 if x.stride(-1) == 1 else -2, keepdim=True, dtype=wide
        )
        norm: torch.Tensor = torch.linalg.vector_norm(rows, dim=(-2, -1), keepdim=True)
        return norm

    def narrow(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.dtype)

    def eye(self, like: torch.Tensor) -> torch.Tensor:
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.bmm(a, b)

    def addmm(
        self, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float, alpha: float = 1.0
    ) -> torch.Tensor:
        return torch.baddbmm(x, a, b, beta=beta, alpha=alpha)


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, a CPU's bfloat16 products are 30 to 100 times slower."""
    return device.type != "cpu" or bool(torch.cpu._is_avx512_bf16_supported())


def update(bucket: Bucket, clip: Clip) -> None:
    algorithm = bucket.algorithm
    assert isinstance(algorithm, Muon)
    narrow = bucket.dtype == torch.float32 and has_bfloat16(bucket.device)
    ops = _Products(torch.bfloat16 if narrow else bucket.dtype)

    def direction(row: dict[str, torch.Tensor]) -> torch.Tensor:
        wide = widened(bucket, {name: row[name] for name in ("g", *algorithm.slots)}, clip)
        return ops.narrow(algorithm.gather(torch, None, wide["g"], wide, bucket.step))

    def orthogonalize(batch: torch.Tensor) -> torch.Tensor:
        rows, cols = matrix_shape(tuple(batch.shape[1:]))
        u = batch.reshape(len(batch), rows, cols)
        x = algorithm.orthogonalize(
            ops, u.mT if rows > cols else u, gram=ops.dtype == torch.float32
        )
        x = (x.mT if rows > cols else x).to(bucket.dtype) * algorithm.factor(rows, max(cols, 1))
        return x.reshape(batch.shape)  # type: ignore[no-any-return]

    arrays = list(bucket.rows())
    alone = bucket.on_host and bucket.split is None
    for batch in batches(bucket.params, _CPU_BATCH_ELEMENTS if alone else BATCH_ELEMENTS):
        results = shards.on_whole_tensors(
            orthogonalize, [direction(arrays[i]) for i in batch], [bucket.params[i] for i in batch]
        )
        for index, result in zip(batch, results, strict=True):
            plain.update(bucket, arrays[index], clip, result)
