"""On a CPU, the means that StableAdamW and AdamWScale need before the fused kernel can run."""

import torch

from optx.spec.algorithms import AdamWScale
from optx_torch.parallel import shards
from optx_torch.step import compiled, reductions
from optx_torch.step.buckets import GRADIENT, PARAMETER, TINY, Bucket, Clip, pieces, runs, stacked


def means(bucket: Bucket, clip: Clip, norm: torch.Tensor) -> torch.Tensor:
    """For each parameter, the mean of the algorithm's statistic, over all of its shards."""
    is_large = bucket.arrays[PARAMETER][0].numel() > TINY
    if (
        type(bucket.algorithm) is AdamWScale
        and is_large
        and bucket.params[0].dtype == torch.float32
    ):
        sums = reductions.sums_of_squares(bucket.arrays[PARAMETER])
    else:
        sums = _sums(bucket, clip, may_overflow=not norm.isfinite())
    return shards.total(sums, bucket.split) / max(bucket.params[0].numel(), 1)


def _sums(bucket: Bucket, clip: Clip, may_overflow: bool) -> torch.Tensor:
    algorithm, h, size = bucket.algorithm, bucket.h, bucket.arrays[PARAMETER][0].numel()
    names = (PARAMETER,) if type(algorithm) is AdamWScale else (GRADIENT, "nu")
    square = 1.0 if clip is None else float(clip) ** 2
    is_plain = type(algorithm) is AdamWScale or may_overflow or not h.b2

    def terms(arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        if is_plain:
            return compiled.statistic(algorithm, arrays, clip, h, bucket.dtype)
        # StableAdamW's g²/max(v, floor) in one temporary, with β₂ and the clipping taken out.
        g, floor = arrays[GRADIENT].float(), h.eps**2 * h.bias_correction["b2"] / h.b2
        x = torch.addcmul(arrays["nu"].float(), g, g, value=square * (1 - h.b2) / h.b2)
        return torch.div(g, x.clamp_min_(floor), out=x).mul_(g)

    outside = 1.0 if is_plain else square / h.b2
    if size <= TINY:
        stacks = (terms(stacked(bucket, names, run)) for run in runs(bucket, bucket.chunk_size))
        return outside * torch.cat([x.reshape(len(x), size).sum(1) for x in stacks])
    lists = (bucket.arrays[name] for name in names)
    rows = [dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True)]
    if (sums := compiled.statistic_sums(bucket, rows, clip)) is not None:
        return sums
    parts = [terms(piece).sum() for row in rows for piece in pieces(row, bucket.chunk_size)]
    return outside * torch.stack(parts).view(len(rows), -1).sum(1)
