"""DTensors, as FSDP2 makes them: work on the local shard, and see the whole where it matters."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING or torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
else:

    class DTensor:
        """This build of torch has none."""


Split = tuple[Any, tuple[int, ...]] | None
"""A device mesh and those of its dimensions that split a tensor."""


def split_of(p: torch.Tensor) -> Split:
    if not isinstance(p, DTensor):
        return None
    dims = tuple(dim for dim, placement in enumerate(p.placements) if not placement.is_replicate())
    return p.device_mesh, dims


def local(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The part of `x` that goes with this process's shard of `like`."""
    if not isinstance(x, DTensor) or not isinstance(like, DTensor):
        return x
    return (
        x if x.placements == like.placements else x.redistribute(None, like.placements)
    ).to_local()


def total(sums: torch.Tensor, split: Split) -> torch.Tensor:
    """Add up sums over shards, in place."""
    if split is not None:
        mesh, dims = split
        for dim in dims:
            torch.distributed.all_reduce(sums, group=mesh.get_group(dim))
    return sums


def whole(x: torch.Tensor) -> torch.Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def copy_like(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy of `x` in its own dtype, with the device, strides and sharding of `like`."""
    copy = torch.empty_like(like, dtype=x.dtype, requires_grad=False)
    if not isinstance(like, DTensor):
        x = whole(x)
    elif not isinstance(x, DTensor):
        x = distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None)
    return copy.copy_(x.detach())


def on_whole_tensors(
    function: Callable[[torch.Tensor], torch.Tensor],
    parts: Sequence[torch.Tensor],
    params: Sequence[torch.Tensor],
) -> Sequence[torch.Tensor]:
    """Apply a batched function to the tensors of which `parts` are the local shards.

    The processes share the batch out between them, instead of each doing all of it.
    """
    like = params[0]
    if not isinstance(like, DTensor):
        return function(torch.stack(list(parts)) if len(parts) > 1 else parts[0][None]).unbind()
    mesh = like.device_mesh
    batch = torch.stack(
        [
            DTensor.from_local(
                part, mesh, p.placements, shape=p.shape, stride=p.stride()
            ).full_tensor()  # type: ignore[attr-defined]
            for part, p in zip(parts, params, strict=True)
        ]
    )
    sharing = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    mine = distribute_tensor(batch, mesh, sharing, src_data_rank=None).to_local()
    done = function(mine).contiguous()
    batch = DTensor.from_local(
        done, mesh, sharing, shape=batch.shape, stride=batch.stride()
    ).full_tensor()
    return [
        distribute_tensor(x, mesh, p.placements, src_data_rank=None).to_local()  # type: ignore[attr-defined]
        for x, p in zip(batch, params, strict=True)
    ]
