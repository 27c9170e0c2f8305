"""What the optimizers of several processes must agree on."""

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch.parallel import shards
from optx_torch.step import reductions
from optx_torch.step.buckets import Bucket

_PATIENCE = 5.0
"""The seconds to wait for a process that may have no optimizer at all."""


def process_group(name: str, value: Any) -> Any:
    """An argument as a process group, or `None`."""
    if value is None:
        return None
    if dist.is_available():
        if isinstance(value, dist.ProcessGroup):
            return value
        if isinstance(value, dist.device_mesh.DeviceMesh) and value.ndim == 1:
            return value.get_group()
    raise checks.refuse(name, value, "a process group or a one-dimensional mesh")


def other_stages(tensors: Sequence[Tensor], group: Any) -> list[Tensor]:
    """The tensors that the group's other processes hold, for layer-wise decay to count."""
    stages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(stages, list(tensors), group)
    del stages[dist.get_rank(group)]
    return [tensor for stage in stages for tensor in stage]


def refuse_other_parts(held: Mapping[str, torch.Tensor], setting: str) -> None:
    """Refuse a setting that covers the whole model, if other processes train other parameters.

    Replicas have the same weights at their first step, and pipeline stages do not. They compare
    them through the store, since a collective would hang where only some have an optimizer.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_backend() == "fake":
        return
    rank, count = dist.get_rank(), dist.get_world_size()
    if not (peers := {0, (rank - 1) % count, (rank + 1) % count, count - 1} - {rank}):
        return
    store: Any = dist.distributed_c10d._get_default_store()
    digest = _digest(held)

    def digests_of(peer: int) -> set[str]:
        key = f"optx/{peer}"
        return set(store.get(key).decode().split()) if store.check([key]) else set()

    store.append(f"optx/{rank}", f"{digest} ")
    deadline = time.monotonic() + _PATIENCE
    while peers := {peer for peer in peers if digest not in digests_of(peer)}:
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    if others := sorted(peer for peer in peers if digests_of(peer) - digests_of(rank)):
        raise OptxError(
            f"rank {others[0]} trains other parameters than rank {rank}, so {setting} would "
            "cover only a part of the model. Pass the pipeline stages' process group as "
            "norm_group. For separate runs, pass each process a group of its own"
        )


def refuse_false_replicas(held: Mapping[str, torch.Tensor], group: Any) -> None:
    """Processes that share out a step's work must have the same weights."""
    digests: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(digests, _digest(held), group)
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise OptxError(
            f"rank {others[0]} of replica_group has other weights than its rank 0: pass only "
            "processes that train one model on averaged gradients, as those of DDP do"
        )


def _digest(held: Mapping[str, torch.Tensor]) -> str:
    """Of the names and shapes, and of a few values of each tensor."""
    described = [(name, tuple(p.shape), _sample(p, p, 8)) for name, p in held.items()]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _sample(x: torch.Tensor, like: torch.Tensor, count: int | None = None) -> list[float]:
    """Two norms of the first elements of each shard, which all of its processes agree on."""
    own = shards.local(x.detach(), like)
    if type(own) is not torch.Tensor or own.is_meta or own.is_sparse:
        return []
    own = own.flatten()[:count]
    sums = torch.stack([own.abs().sum(dtype=torch.float32), own.abs().float().square().sum()])
    return shards.total(sums, shards.split_of(like)).tolist()


def tied_copies(held: Mapping[str, torch.Tensor], group: Any) -> frozenset[str]:
    """The matrices here that an earlier stage has too, with the same values and gradient.

    A loop that ties two stages' weights adds up their gradients, and the model has that sum once.
    """
    own = {
        name: (p.shape, _sample(p, p), _sample(0 * p if p.grad is None else p.grad, p))
        for name, p in held.items()
        if p.ndim > 1
    }
    stages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(stages, list(own.values()), group)
    earlier = [matrix for stage in stages[: dist.get_rank(group)] for matrix in stage]
    return frozenset(
        name
        for name, (shape, values, gradient) in own.items()
        if any(values) and any(gradient)
        if any(
            (shape, values) == other[:2] and np.allclose(gradient, other[2], rtol=1e-4, atol=0)
            for other in earlier
        )
    )


def norm_over_stages(
    buckets: Sequence[Bucket], copies: Set[torch.Tensor], like: torch.Tensor, group: Any
) -> torch.Tensor:
    """The norm of all processes' gradients, less the `copies`. One that has none must take part."""
    squares = reductions.squared_norm(buckets, copies)
    return sum_over_stages(squares, like, group).sqrt().to(like.device, squares.dtype)


def sum_over_stages(x: torch.Tensor, like: torch.Tensor, group: Any) -> torch.Tensor:
    """It is in float64, since stages may differ in dtype and a collective may not."""
    total = x.to(shards.device_for(like, group), torch.float64)
    dist.all_reduce(total, group=group)
    return total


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
