"""DTensors, as FSDP2 makes them: work on the local shard, and see the whole where it matters."""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING or torch.distributed.is_available():
    from torch.distributed.tensor import DTensor as DTensor
    from torch.distributed.tensor import distribute_tensor
else:

    class DTensor:
        """This build of torch has none."""


Split = tuple[Any, tuple[Any, ...]] | None
"""A device mesh, and how each of its dimensions places a tensor."""


def split_of(p: torch.Tensor) -> Split:
    return (p.device_mesh, p.placements) if isinstance(p, DTensor) else None


def local(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The part of `x` that goes with this process's shard of `like`."""
    if not isinstance(x, DTensor) or not isinstance(like, DTensor):
        return x
    return (
        x if x.placements == like.placements else x.redistribute(None, like.placements)
    ).to_local()


def address(x: torch.Tensor) -> int:
    return local(x, x).data_ptr()


def on_mesh(x: torch.Tensor, mesh: Any) -> torch.Tensor:
    """Shards that FSDP2 has offloaded to the CPU must go back to the device to be sent."""
    return x if x.device.type in (mesh.device_type, "meta") else x.to(mesh.device_type)


def total(sums: torch.Tensor, split: Split) -> torch.Tensor:
    """Add up sums over shards. They may be overwritten."""
    if split is None:
        return sums
    mesh, placements = split
    sent = on_mesh(sums, mesh)
    for dim, placement in enumerate(placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(sent, group=mesh.get_group(dim))
    return sent.to(sums.device)


def full_tensor(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, DTensor):
        return x
    sent: Any = on_mesh(x, x.device_mesh)
    gathered: torch.Tensor = sent.full_tensor()
    return gathered.to(x.device)


@torch.no_grad()
def copy_like(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy of `x` in its own dtype, with the device, strides and sharding of `like`."""
    copy = torch.empty_like(like, dtype=x.dtype, requires_grad=False)
    if not isinstance(like, DTensor):
        x = full_tensor(x)
    elif not isinstance(x, DTensor):
        x = distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None)
    local(copy, like).copy_(local(x.detach(), like))
    return copy
