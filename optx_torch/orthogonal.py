"""Muon in torch: matrices of one shape are orthogonalised together."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import (
    BATCH_ELEMENTS,
    SHORTEST_BFLOAT16_SIDE,
    SMALL_BATCH,
    matrix_shape,
)
from optx_torch import plain, shards
from optx_torch.buckets import Bucket, Clip, batches, gathered, stacked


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
    return device.type != "cpu" or bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _rounds_float32_products(device: torch.device) -> bool:
    """Whether the user has let float32 products run in TF32 or bfloat16."""
    backends: Any = torch.backends
    backend = {"cuda": backends.cuda, "cpu": backends.mkldnn}.get(device.type)
    return backend is not None and (
        backend.matmul.fp32_precision in ("tf32", "bf16") or torch.is_autocast_enabled(device.type)
    )


def _product_dtype(bucket: Bucket, short_side: int) -> torch.dtype:
    if bucket.dtype != torch.float32:
        return bucket.dtype
    if short_side >= SHORTEST_BFLOAT16_SIDE:
        return torch.bfloat16 if has_bfloat16(bucket.device) else torch.float32
    # The switch for TF32 is global, so it is not ours to flip; float64 products ignore it.
    return torch.float64 if _rounds_float32_products(bucket.device) else torch.float32


def update(bucket: Bucket, clip: Clip) -> None:
    algorithm = bucket.algorithm
    assert isinstance(algorithm, Muon)
    rows, cols = matrix_shape(tuple(bucket.params[0].shape))
    ops = _Products(_product_dtype(bucket, min(rows, cols)))

    def orthogonalize(batch: torch.Tensor) -> torch.Tensor:
        u = batch.reshape(len(batch), rows, cols)
        gram = ops.dtype == torch.float32
        x: torch.Tensor = algorithm.orthogonalize(ops, u.mT if rows > cols else u, gram=gram)
        return (x.mT if rows > cols else x).reshape(batch.shape)

    def direction(arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        needed = {name: arrays[name] for name in ("g", *algorithm.slots)}
        return ops.narrow(gathered(algorithm, needed, clip, bucket.step, bucket.dtype))

    def update_all(arrays: dict[str, torch.Tensor], x: torch.Tensor) -> None:
        plain.update(bucket, arrays, clip, x.to(bucket.dtype) * algorithm.factor(rows, cols or 1))

    like = bucket.params[0]
    if 2 * like.numel() <= SMALL_BATCH:
        # Small matrices cost calls rather than memory traffic, so they are updated as a stack too.
        for batch in batches(bucket, SMALL_BATCH):
            stacks = stacked(bucket, bucket.arrays, batch)
            update_all(stacks, shards.on_whole_tensors(orthogonalize, direction(stacks), like))
            for name in stacks.keys() - {"g"}:
                torch._foreach_copy_(bucket.arrays[name][batch], stacks[name].unbind())
        return
    each = list(bucket.rows())
    alone = bucket.on_host and bucket.split is None
    for batch in batches(bucket, 1 if alone else BATCH_ELEMENTS):
        us = torch.stack([direction(arrays) for arrays in each[batch]])
        results = shards.on_whole_tensors(orthogonalize, us, like)
        for arrays, x in zip(each[batch], results, strict=True):
            update_all(arrays, x)
