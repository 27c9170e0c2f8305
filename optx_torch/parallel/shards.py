"""DTensors, as FSDP2 makes them: work on the local shard, and see the whole where it matters."""

import math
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


def count(split: Split) -> int:
    """Into how many shards a tensor is cut."""
    if split is None:
        return 1
    mesh, placements = split
    return math.prod(mesh.size(dim) for dim, p in enumerate(placements) if not p.is_replicate())


def local(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The part of `x` that goes with this process's shard of `like`."""
    if not isinstance(x, DTensor) or not isinstance(like, DTensor):
        return x
    return (
        x if x.placements == like.placements else x.redistribute(None, like.placements)
    ).to_local()


def address(x: torch.Tensor) -> int:
    return local(x, x).data_ptr()


def device_on(x: torch.Tensor, mesh: Any) -> torch.device:
    """Shards that FSDP2 has offloaded to the CPU must go back to the device to be sent."""
    return _device_among(x, [mesh.device_type])


def device_for(x: torch.Tensor, group: Any) -> torch.device:
    """Where a process group can send `x` from. NCCL cannot send what is offloaded to the CPU."""
    backends = torch.distributed.get_backend_config(group).split(",")
    return _device_among(x, [backend.partition(":")[0] for backend in backends])


def _device_among(x: torch.Tensor, types: list[str]) -> torch.device:
    return x.device if x.device.type in (*types, "meta") else torch.device(types[0])


def total(sums: torch.Tensor, split: Split) -> torch.Tensor:
    """Add up sums over shards. They may be overwritten."""
    if split is None:
        return sums
    mesh, placements = split
    sent = sums.to(device_on(sums, mesh))
    for dim, placement in enumerate(placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(sent, group=mesh.get_group(dim))
    return sent.to(sums.device)


def full_tensor(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, DTensor):
        return x
    sent: Any = x.to(device_on(x, x.device_mesh))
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
