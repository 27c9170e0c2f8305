"""Muon's fast path in torch: matrices of one shape are orthogonalised together."""

import torch

from optx.spec.algorithms import Muon, running
from optx.spec.algorithms.newton_schulz import BATCH_ELEMENTS, SMALL_BATCH, matrix_shape
from optx_torch import orthogonal, plain, shards
from optx_torch.buckets import (
    GRADIENT,
    PARAMETER,
    Bucket,
    Clip,
    batches,
    pieces,
    slots,
    stacked,
    widened,
)


def update(bucket: Bucket, clip: Clip) -> None:
    algorithm, like = bucket.algorithm, bucket.params[0]
    assert isinstance(algorithm, Muon)
    (rows, cols), iteration = matrix_shape(tuple(like.shape)), algorithm._iteration()
    products = orthogonal.product_dtype(bucket.dtype, bucket.device, iteration, min(rows, cols))

    def orthogonalize(batch: torch.Tensor) -> torch.Tensor:
        u = batch.reshape(len(batch), rows, cols)
        x = orthogonal.iterate(u.mT if rows > cols else u, iteration)
        return (x.mT if rows > cols else x).reshape(batch.shape)

    def advance(arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        """Update the momentum, and return the matrix to orthogonalise."""
        wide = widened({GRADIENT: arrays[GRADIENT], **slots(arrays)}, clip, bucket.dtype)
        u, new = algorithm._momentum(wide[GRADIENT], wide, bucket.h)
        plain.store(arrays, new)
        return torch.as_tensor(u).to(products)

    def descend(arrays: dict[str, torch.Tensor], x: torch.Tensor) -> None:
        own = {name: arrays[name] for name in (PARAMETER, running.RESIDUE) if name in arrays}
        for piece in pieces(own | {"direction": x}, bucket.piece):
            wide = widened(piece, None, bucket.dtype)
            direction = wide["direction"] * algorithm.factor(rows, cols or 1)
            plain.add(piece, wide, bucket.h.descent(wide[PARAMETER], direction))

    if 2 * like.numel() <= SMALL_BATCH:
        # Small matrices cost calls rather than memory traffic, so they are updated as a stack too.
        for batch in batches(bucket, SMALL_BATCH):
            stacks = stacked(bucket, bucket.arrays, batch)
            descend(stacks, shards.on_whole_tensors(orthogonalize, advance(stacks), like))
            for name in stacks.keys() - {GRADIENT}:
                torch._foreach_copy_(bucket.arrays[name][batch], stacks[name].unbind())
        return
    each = list(bucket.rows())
    alone = bucket.on_host and bucket.split is None
    for batch in batches(bucket, 1 if alone else BATCH_ELEMENTS):
        us = torch.stack([advance(arrays) for arrays in each[batch]])
        results = shards.on_whole_tensors(orthogonalize, us, like)
        for arrays, x in zip(each[batch], results, strict=True):
            descend(arrays, x)
