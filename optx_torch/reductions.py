"""Sums over whole tensors: the gradients' norm, and the means that an algorithm asks for."""

from collections.abc import Sequence

import torch

from optx_torch import shards
from optx_torch.buckets import Bucket, Clip, batches, pieces, widened

# torch's CPU norm adds up in float32 from left to right, and is 0.3 % off on 38 million
# elements. Rows of this length keep it exact to 1e-6, and let it use every core.
_ROW = 2048


def global_norm(buckets: Sequence[Bucket]) -> torch.Tensor:
    squares: dict[tuple[torch.device, shards.Split], list[torch.Tensor]] = {}
    for bucket in buckets:
        squares.setdefault((bucket.device, bucket.split), []).append(_squared_norm(bucket))
    totals = [shards.total(torch.stack(sums).sum(), split) for (_, split), sums in squares.items()]
    return torch.stack([total.to(buckets[0].device) for total in totals]).sum().sqrt()


def _squared_norm(bucket: Bucket) -> torch.Tensor:
    grads, dtype = bucket.arrays["g"], bucket.dtype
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
        for piece in [rows] if g.dtype == dtype else rows.split(bucket.piece // _ROW):
            norms.append(torch.linalg.vector_norm(piece, dim=1, dtype=dtype))
    if short:
        norms.append(torch.stack(torch._foreach_norm(short, 2, dtype=dtype)))
    return torch.cat(norms).square().sum()


def means(bucket: Bucket, clip: Clip) -> torch.Tensor:
    """For each parameter, the mean of what the algorithm gathers, over all of its shards."""
    algorithm = bucket.algorithm
    arrays = {name: bucket.arrays[name] for name in algorithm.gathers}

    def gathered(piece: dict[str, torch.Tensor]) -> torch.Tensor:
        wide = widened(bucket, piece, clip)
        result: torch.Tensor = algorithm.gather(
            torch, wide.get("p"), wide.get("g"), wide, bucket.step
        )
        return result

    sums: dict[int, torch.Tensor] = {}
    for batch in batches(bucket.arrays["p"], bucket.piece):
        if len(batch) > 1:
            stacks = {name: torch.stack([xs[i] for i in batch]) for name, xs in arrays.items()}
            rows = gathered(stacks).reshape(len(batch), bucket.arrays["p"][batch[0]].numel())
            sums.update(zip(batch, rows.sum(1).unbind(), strict=True))
        else:
            row = {name: xs[batch[0]] for name, xs in arrays.items()}
            parts = [gathered(piece).sum() for piece in pieces(row, bucket.piece)]
            sums[batch[0]] = torch.stack(parts).sum() if len(parts) > 1 else parts[0]
    totals = list(shards.total(torch.stack([sums[i] for i in sorted(sums)]), bucket.split).unbind())
    # Python numbers, since sending a tensor of sizes to an accelerator would wait for it.
    torch._foreach_div_(totals, [float(max(p.numel(), 1)) for p in bucket.params])
    return torch.stack(totals)
