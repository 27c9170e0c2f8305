"""Send each sharded matrix to one process, which works on it and sends the shards back.

The work must not depend on the order of a matrix's rows or columns, nor on rows or columns of
zeros. Newton-Schulz iterations do not, so shards are padded alike and joined in any order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from optx.spec.algorithms.newton_schulz import BATCH_ELEMENTS
from optx_torch.parallel import shards

_MOST_MATRICES = 4
"""The size of the largest buffer."""

Work = Callable[[torch.Tensor], torch.Tensor]
Tensors = Sequence[torch.Tensor]


def batch_size(like: Any) -> int:
    """How many tensors that are sharded as `like` to hand out at once."""
    mesh, placements = like.device_mesh, like.placements
    ways = math.prod(mesh.size(dim) for dim, p in enumerate(placements) if not p.is_replicate())
    padded = max(ways * math.prod(_shard_shape(like)), 1)
    each = min(_MOST_MATRICES * like.numel(), BATCH_ELEMENTS) // padded
    return int(mesh.size() * max(each, 1))


def _shard_shape(like: Any) -> list[int]:
    """That of the largest shard."""
    shape = list(like.shape)
    for dim, placement in enumerate(like.placements):
        if not placement.is_replicate():
            # Under FSDP2 with tensor parallelism, a shard is strided: a piece of each part.
            parts, ways = getattr(placement, "split_factor", 1), like.device_mesh.size(dim)
            shape[placement.dim] = parts * math.ceil(shape[placement.dim] / (parts * ways))
    return shape


def on_owners(work: Work, parts: Tensors, like: Any, turn: int, dtype: torch.dtype) -> Tensors:
    """Do batched work on the tensors whose local shards are `parts`, and return the new shards.

    `turn` counts the tensors that were handed out before, so that the odd ones go round. They
    travel between shards in `dtype`.
    """
    mesh, shape, device = like.device_mesh, _shard_shape(like), parts[0].device
    replicated = [dim for dim, p in enumerate(like.placements) if p.is_replicate()]
    sharded = [dim for dim in range(mesh.ndim) if dim not in replicated]
    own = [slice(None), *map(slice, parts[0].shape)]

    def counts(total: int, dims: Sequence[int], dim: int) -> list[int]:
        """How many of the tensors each process along `dim` takes."""
        ways = mesh.size(dim)
        start = turn // math.prod(mesh.size(d) for d in dims[: dims.index(dim)])
        return [total // ways + ((rank - start) % ways < total % ways) for rank in range(ways)]

    def among_replicas(xs: Tensors, dims: Sequence[int]) -> list[torch.Tensor]:
        if not xs:
            return []
        if not dims:
            batch = shards.on_mesh(torch.stack(list(xs)).to(dtype), mesh)
            if list(batch.shape[1:]) != shape:
                batch, unpadded = batch.new_zeros(len(batch), *shape), batch
                batch[tuple(own)] = unpadded
            done = among_shards(batch, sharded)[tuple(own)].contiguous()
            return list(done.to(device, xs[0].dtype).unbind())
        group, me = mesh.get_group(dims[0]), mesh.get_local_rank(dims[0])
        taken = counts(len(xs), replicated + sharded, dims[0])
        mine = among_replicas(xs[sum(taken[:me]) :][: taken[me]], dims[1:])
        results: list[torch.Tensor] = []
        for rank, count in enumerate(taken):
            if count:
                sent = torch.stack(mine) if rank == me else xs[0].new_empty(count, *xs[0].shape)
                sent = shards.on_mesh(sent, mesh)
                distributed.broadcast(sent, group=group, group_src=rank)
                results += sent.to(device).unbind()
        return results

    def among_shards(batch: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
        if not dims or not len(batch):
            return work(batch) if len(batch) else batch
        group, ways = mesh.get_group(dims[0]), mesh.size(dims[0])
        taken = counts(len(batch), replicated + sharded, dims[0])
        mine, axis = taken[mesh.get_local_rank(dims[0])], like.placements[dims[0]].dim + 1
        received = _exchange(batch, taken, [mine] * ways, group)
        joined = received.unflatten(0, (ways, mine)).movedim(0, axis).flatten(axis, axis + 1)
        done = among_shards(joined, dims[1:]).unflatten(axis, (ways, batch.shape[axis]))
        return _exchange(done.movedim(axis, 0).flatten(0, 1), [mine] * ways, taken, group)

    return among_replicas(parts, replicated)


def _exchange(x: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
    result = x.new_empty(sum(received), *x.shape[1:])
    distributed.all_to_all_single(result, x.contiguous(), received, sent, group)
    return result
