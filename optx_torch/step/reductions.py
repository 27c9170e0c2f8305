"""Sums over whole tensors that keep their digits, and the gradients' norm."""

from collections.abc import Iterable, Sequence, Set

import torch

from optx.spec.algorithms.recording import GRADIENT
from optx_torch.parallel import shards
from optx_torch.step.buckets import Bucket, batch_limit, is_host, working_dtype

# torch's CPU norm adds up in float32 from left to right, and is 0.3 % off on 38 million
# elements. Over rows it stays exact to 1e-5 at worst, and uses every core.
_SHORTEST_ROW, _ROW, _LONGEST_ROW = 64, 2048, 1 << 15

Norms = dict[torch.Tensor, torch.Tensor]
"""By parameter, the norm of this process's part of its gradient."""


def squared_norm(
    buckets: Sequence[Bucket],
    leave_out: Set[torch.Tensor] = frozenset(),
    known: Norms | None = None,
) -> torch.Tensor:
    """Of all the gradients but those of `leave_out`, over all of their shards."""
    alike: dict[
        tuple[torch.device, shards.Split, torch.dtype, torch.dtype], list[torch.Tensor]
    ] = {}
    for bucket in buckets:
        grads = bucket.arrays[GRADIENT]
        if bucket.split:
            grads = list(map(shards.local, grads, bucket.params))
        key = bucket.device, bucket.split, bucket.dtype, grads[0].dtype
        if known:  # A norm has the sum of squares of the gradient that it stands for.
            grads = [known.get(p, g) for p, g in zip(bucket.params, grads, strict=True)]
        if leave_out:
            grads = [g for p, g in zip(bucket.params, grads, strict=True) if p not in leave_out]
        if grads:
            alike.setdefault(key, []).extend(grads)
    if not alike:
        return torch.zeros(())
    totals = [
        shards.total(_total_of_squares(grads, dtype), split).to(buckets[0].device)
        for (_, split, dtype, _), grads in alike.items()
    ]
    return totals[0] if len(totals) == 1 else torch.stack(totals).sum()


def _total_of_squares(xs: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    short, vectors, parts = [], [], []
    if is_host(xs[0].device):
        room = _room_to_widen(xs[0], dtype)
        for x, size in zip(xs, map(torch.Tensor.numel, xs), strict=True):
            if size > _LONGEST_ROW:
                parts += _norms_of_rows(x, room)
            elif size <= _ROW and x.ndim == 1:
                vectors.append(x)
            else:
                short.append(x)
    else:
        short = list(xs)
    if vectors:  # Copying one costs less than a call of its own.
        parts += _norms_of_rows(torch.cat(vectors).to(dtype), room)
    if short:
        parts.append(torch.stack(torch._foreach_norm(short, 2, dtype=dtype)))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).square_().sum()


def norms(xs: Sequence[torch.Tensor]) -> torch.Tensor:
    """One for each tensor, in float32 or better."""
    dtype = working_dtype(xs[0])
    if is_host(xs[0].device) and max(map(torch.Tensor.numel, xs)) > _LONGEST_ROW:
        room = _room_to_widen(xs[0], dtype)
        return norms(
            [torch.cat(_norms_of_rows(x, room)) if x.numel() > _LONGEST_ROW else x for x in xs]
        )
    return torch.stack(torch._foreach_norm(list(xs), 2, dtype=dtype))


def _room_to_widen(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """One buffer for all 16-bit tensors. A copy of each would scatter the process's heap."""
    return like.new_empty(batch_limit(like.device) + _LONGEST_ROW, dtype=dtype)


def _norms_of_rows(x: torch.Tensor, room: torch.Tensor) -> list[torch.Tensor]:
    """Vectors whose squares add up to those of `x`, which is widened in `room` if it must be."""
    rest, dtype = [], room.dtype
    if not (x.ndim == 2 and _SHORTEST_ROW <= x.shape[1] <= _LONGEST_ROW and x.stride(1) == 1):
        flat = x.reshape(-1)
        end = len(flat) // _ROW * _ROW
        x, rest = (
            flat[:end].view(-1, _ROW),
            [torch.linalg.vector_norm(flat[end:], dtype=dtype)[None]],
        )
    parts: Iterable[torch.Tensor] = [x]
    if x.dtype != dtype:  # Norms in 16 bits are 0.4 % off, or overflow.
        rows = x.split(len(room) // x.shape[1])
        parts = (room[: part.numel()].view_as(part).copy_(part) for part in rows)
    return rest + [torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts]
