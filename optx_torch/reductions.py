"""Sums over whole tensors: the gradients' norm, and the means that an algorithm asks for."""

from collections.abc import Sequence

import torch

from optx.spec.algorithms import AdamWScale, StableAdamW
from optx_torch import compiled, shards
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket, Clip, batches, pieces, stacked

# torch's CPU norm adds up in float32 from left to right, and is 0.3 % off on 38 million
# elements. Rows of this length keep it exact to 1e-6, and let it use every core.
_ROW = 2048
_READ: dict[type, tuple[str, ...]] = {StableAdamW: (GRADIENT, "nu"), AdamWScale: (PARAMETER,)}
"""The arrays that go into each statistic, so that no others need be stacked."""


def squared_norm(buckets: Sequence[Bucket]) -> torch.Tensor:
    """Of all the gradients, over all of their shards."""
    squares: dict[tuple[torch.device, shards.Split], list[torch.Tensor]] = {}
    for bucket in buckets:
        squares.setdefault((bucket.device, bucket.split), []).append(_squared_norm(bucket))
    totals = [shards.total(torch.stack(sums).sum(), split) for (_, split), sums in squares.items()]
    return torch.stack([total.to(buckets[0].device) for total in totals]).sum()


def _squared_norm(bucket: Bucket) -> torch.Tensor:
    grads, dtype = (
        list(map(shards.local, bucket.arrays[GRADIENT], bucket.params))
        if bucket.split
        else bucket.arrays[GRADIENT],
        bucket.dtype,
    )
    if not bucket.on_host:
        return torch.stack(torch._foreach_norm(grads, 2, dtype=dtype)).square().sum()
    norms, short = [], []
    for g in grads:
        if g.numel() <= 4 * _ROW:
            short.append(g)
            continue
        flat = g.reshape(-1)
        end = len(flat) // _ROW * _ROW
        short += [flat[end:]] * (end < len(flat))
        rows = flat[:end].view(-1, _ROW)
        if g.dtype == torch.float16:  # Its norms could overflow.
            parts = rows.split(bucket.piece // _ROW)
            norms += [torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts]
        else:
            norms.append(torch.linalg.vector_norm(rows, dim=1).to(dtype))
    if short:
        norms.append(torch.stack(torch._foreach_norm(short, 2, dtype=dtype)))
    return torch.cat(norms).square().sum()


def means(bucket: Bucket, clip: Clip) -> torch.Tensor:
    """For each parameter, the mean of an Adam kind's statistic, over all of its shards."""
    algorithm, size, sums = bucket.algorithm, bucket.arrays[PARAMETER][0].numel(), []

    def terms(arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        return compiled.statistic(algorithm, arrays, clip, bucket.h, bucket.dtype)

    for batch in batches(bucket, bucket.piece):
        stacks = stacked(bucket, _READ[type(algorithm)], batch)
        if (count := len(bucket.params[batch])) > 1:
            sums.append(terms(stacks).reshape(count, size).sum(1))
            continue
        arrays = {name: x[0] for name, x in stacks.items()}
        total = compiled.statistic_sum(bucket, arrays, clip)
        if total is None:
            total = torch.stack(
                [terms(piece).sum() for piece in pieces(arrays, bucket.piece)]
            ).sum()
        sums.append(total[None])
    return shards.total(torch.cat(sums), bucket.split) / max(bucket.params[0].numel(), 1)
