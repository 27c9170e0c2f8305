"""Give each matrix to one process, which works on it and sends the result back.

The work must not depend on the order of a matrix's rows or columns, nor on rows or columns of
zeros. Newton-Schulz iterations do not, so shards are padded alike and joined in any order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import distributed

from optx.spec.algorithms.newton_schulz import BATCH_ELEMENTS
from optx_torch.parallel import shards

_MOST_MATRICES = 4
"""The size of the largest buffer."""

Tensors = list[torch.Tensor]
Work = Callable[[torch.Tensor], torch.Tensor]
"""From a stack of whole tensors to a stack of results."""


@dataclass(frozen=True)
class Owners:
    """The processes that hold tensors of one shape, as replicas or in shards.

    Attributes:
        groups: Process groups, each with the axis that it shards. Those of replicas have `None`,
            and come first.
        shape: That of the largest shard.
        size: The elements of a whole tensor.
        device: Where the tensors are sent from and worked on.
    """

    groups: Sequence[tuple[Any, int | None]]
    shape: Sequence[int]
    size: int
    device: torch.device

    @staticmethod
    def of_replicas(like: torch.Tensor, group: Any) -> "Owners":
        return Owners([(group, None)], like.shape, like.numel(), shards.device_for(like, group))

    @staticmethod
    def of_shards(like: Any) -> "Owners":
        mesh, shape, groups = like.device_mesh, list(like.shape), []
        for dim, placement in enumerate(like.placements):
            axis = None if placement.is_replicate() else placement.dim
            groups.append((mesh.get_group(dim), axis))
            if axis is not None:
                # Under FSDP2 with tensor parallelism, a shard is strided: a piece of each part.
                parts = getattr(placement, "split_factor", 1)
                shape[axis] = parts * math.ceil(shape[axis] / (parts * mesh.size(dim)))
        groups.sort(key=lambda pair: pair[1] is not None)
        return Owners(groups, shape, like.numel(), shards.device_on(like, mesh))

    def batch_size(self) -> int:
        """How many tensors to hand out at once."""
        ways = math.prod(group.size() for group, axis in self.groups if axis is not None)
        padded = max(ways * math.prod(self.shape), 1)
        each = min(_MOST_MATRICES * self.size, BATCH_ELEMENTS) // padded
        return int(math.prod(group.size() for group, _ in self.groups) * max(each, 1))

    def run(self, work: Work, parts: Tensors, turn: int, dtype: torch.dtype) -> Tensors:
        """Do the work on the tensors whose local parts these are, and return the new parts.

        `turn` counts the tensors that were handed out before, so that the odd ones go round. They
        travel in `dtype`, which for bfloat16 products is half the size.
        """
        if not parts:
            return []
        if not self.groups or self.groups[0][1] is not None:
            stack = torch.stack(parts).to(self.device, dtype)
            own = tuple(map(slice, stack.shape))
            if list(stack.shape[1:]) != list(self.shape):
                stack, unpadded = stack.new_zeros(len(stack), *self.shape), stack
                stack[own] = unpadded
            return _like(parts[0], _among_shards(work, stack, self.groups, turn)[own])
        (group, _), *rest = self.groups
        taken, me = _shares(len(parts), group, turn), group.rank()
        mine = parts[sum(taken[:me]) :][: taken[me]]
        mine = replace(self, groups=rest).run(work, mine, turn // group.size(), dtype)
        results: Tensors = []
        for rank, count in enumerate(taken):
            if count:
                sent = (
                    torch.stack(mine) if rank == me else parts[0].new_empty(count, *parts[0].shape)
                )
                sent = sent.to(self.device, dtype)
                distributed.broadcast(sent, group=group, group_src=rank)
                results += _like(parts[0], sent)
        return results


def _like(part: torch.Tensor, stack: torch.Tensor) -> Tensors:
    return list(stack.to(part.device, part.dtype).contiguous().unbind())


def _shares(total: int, group: Any, turn: int) -> list[int]:
    """How many of the tensors each of a group's ranks takes."""
    ways = group.size()
    return [total // ways + ((rank - turn) % ways < total % ways) for rank in range(ways)]


def _among_shards(
    work: Work, stack: torch.Tensor, groups: Sequence[Any], turn: int
) -> torch.Tensor:
    """Join the first group's shards on their owners, which do the same with the next group's."""
    if not groups or not len(stack):
        return work(stack) if len(stack) else stack
    (group, axis), *rest = groups
    ways, taken = group.size(), _shares(len(stack), group, turn)
    mine, axis = taken[group.rank()], axis + 1
    received = _exchange(stack, taken, [mine] * ways, group).unflatten(0, (ways, mine))
    joined = received.movedim(0, axis).flatten(axis, axis + 1)
    done = _among_shards(work, joined, rest, turn // ways).unflatten(
        axis, (ways, stack.shape[axis])
    )
    return _exchange(done.movedim(axis, 0).flatten(0, 1), [mine] * ways, taken, group)


def _exchange(x: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
    result = x.new_empty(sum(received), *x.shape[1:])
    distributed.all_to_all_single(result, x.contiguous(), received, sent, group)
    return result
