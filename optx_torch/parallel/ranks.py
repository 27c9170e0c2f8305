"""What the optimizers of several processes must agree on."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch.parallel import shards
from optx_torch.step import reductions
from optx_torch.step.buckets import Bucket


def process_group(norm_group: Any) -> Any:
    """A `norm_group=` argument as a process group, or `None`."""
    if norm_group is None:
        return None
    if dist.is_available():
        if isinstance(norm_group, dist.ProcessGroup):
            return norm_group
        if isinstance(norm_group, dist.device_mesh.DeviceMesh) and norm_group.ndim == 1:
            return norm_group.get_group()
    raise checks.refuse("norm_group", norm_group, "a process group or a one-dimensional mesh")


def other_stages(tensors: Sequence[Tensor], group: Any) -> list[Tensor]:
    """The tensors that the group's other processes hold, for layer-wise decay to count."""
    stages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(stages, list(tensors), group)
    del stages[dist.get_rank(group)]
    return [tensor for stage in stages for tensor in stage]


def norm_over_stages(buckets: Sequence[Bucket], like: torch.Tensor, group: Any) -> torch.Tensor:
    """The norm of all processes' gradients. One that has none must take part too."""
    device = like.device_mesh.device_type if isinstance(like, shards.DTensor) else like.device
    squares = reductions.squared_norm(buckets) if buckets else torch.zeros(())
    # Stages may differ in dtype, and a collective may not.
    total = squares.to(device, torch.float64)
    dist.all_reduce(total, group=group)
    return total.sqrt().to(like.device, squares.dtype)


def gradients_from_elsewhere(
    members: Iterable[tuple[str, torch.Tensor]],
) -> dict[torch.Tensor, torch.Tensor]:
    """Zeros for the sharded parameters that have a gradient in other processes but not here.

    Every process must step the same parameters, or their collectives pair up wrongly. Only a
    process that lacks a gradient reads the answer, so the others do not wait for the device.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    by_split: dict[Any, list[tuple[str, torch.Tensor]]] = {}
    for name, p in members:
        if isinstance(p, shards.DTensor):
            by_split.setdefault(shards.split_of(p), []).append((name, p))
    zeros: dict[torch.Tensor, torch.Tensor] = {}
    for (mesh, placements), own in by_split.items():
        here = [p.grad is not None for _, p in own]
        if own[0][1].is_meta:
            continue
        flags = torch.tensor(here, dtype=torch.int32).to(mesh.device_type, non_blocking=True)
        for is_replica in (True, False):
            for dim, placement in enumerate(placements):
                if placement.is_replicate() == is_replica:
                    dist.all_reduce(flags, dist.ReduceOp.MAX, mesh.get_group(dim))
            if all(here):
                continue
            found = zip(own, here, flags.tolist(), strict=True)
            lacking = [member for member, mine, theirs in found if theirs and not mine]
            if lacking and is_replica:
                raise OptxError(
                    f"{listing(name for name, _ in lacking)} has no gradient in this process, but "
                    "has one in a replica, so the replicas would drift apart"
                )
            zeros |= {p: torch.zeros_like(p) for _, p in lacking}
    return zeros
