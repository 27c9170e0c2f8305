"""Parameters that take the same step, and the chunks in which their memory is walked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from optx.spec.algorithms import Algorithm, Settings, running
from optx.spec.tensors import Form
from optx_torch.parallel.shards import Split

# On a CPU, a chunk's temporaries should stay in cache. Elsewhere they only need a bound, and
# each chunk costs a round of kernel launches.
_CPU_CHUNK = 1 << 18
_ACCELERATOR_CHUNK = 1 << 25
_HOST = "cpu"

TINY = 1 << 13
"""On a CPU, tensors up to this size cost calls rather than memory traffic."""

PARAMETER, GRADIENT = "the parameter", "the gradient"
"""Their keys among the slots, whose names are identifiers."""

Arrays = dict[str, list[torch.Tensor]]
"""By `PARAMETER`, `GRADIENT` and the names of the slots, one tensor for each parameter."""
Clip = torch.Tensor | None
"""What to multiply gradients by. It stays on the device, so that nothing waits for it."""


def is_host(device: torch.device) -> bool:
    """Whether values can be read without waiting. `meta` stands for an accelerator."""
    return device.type == _HOST


def working_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


@dataclass
class Bucket:
    """Parameters that share an algorithm, a step count, a device, dtypes and a sharding.

    Where the algorithm's path stacks them, they share a shape too.
    """

    algorithm: Algorithm
    h: Settings
    split: Split
    params: list[torch.Tensor]
    arrays: Arrays
    """The fast paths get local shards."""
    states: list[dict[str, Any]]
    form: Form = "outputs first"
    """How each tensor is made of matrices."""
    overlaps: bool = False
    """Whether its one parameter shares memory with another."""

    @property
    def device(self) -> torch.device:
        return self.params[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype to compute in."""
        return working_dtype(self.params[0])

    @property
    def on_host(self) -> bool:
        return is_host(self.device)

    @property
    def chunk_size(self) -> int:
        return _CPU_CHUNK if self.on_host else _ACCELERATOR_CHUNK

    def rows(self) -> Iterator[dict[str, torch.Tensor]]:
        """Each parameter's arrays."""
        for row in zip(*self.arrays.values(), strict=True):
            yield dict(zip(self.arrays, row, strict=True))

    def part(self, run: slice) -> Arrays:
        return {name: xs[run] for name, xs in self.arrays.items()}


def pieces(arrays: dict[str, torch.Tensor], size: int) -> Iterator[dict[str, torch.Tensor]]:
    """Matching views of arrays of one shape, of about `size` elements each."""
    first = next(iter(arrays.values()))
    if first.numel() <= size:
        yield arrays
        return
    rows = max(1, size * len(first) // first.numel())
    for views in zip(*(x.split(rows) for x in arrays.values()), strict=True):
        yield dict(zip(arrays, views, strict=True))


def runs(bucket: Bucket, size: int) -> Iterator[slice]:
    """Runs of parameters with up to `size` elements in all, or of one parameter.

    They go by whole sizes, so that processes with uneven shards cut alike.
    """
    if bucket.split is not None:
        mesh, placements = bucket.split
        for dim, placement in enumerate(placements):
            size *= 1 if placement.is_replicate() else mesh.size(dim)
    first = total = 0
    for index, count in enumerate(map(torch.Tensor.numel, bucket.params)):
        if total + count > size and index > first:
            yield slice(first, index)
            first, total = index, 0
        total += count
    yield slice(first, len(bucket.params))


def chunks(bucket: Bucket) -> Iterator[Arrays]:
    """For elementwise work: runs of small parameters, and pieces of large ones."""
    size = bucket.chunk_size
    for run in runs(bucket, size):
        arrays = bucket.part(run)
        # On an accelerator, splitting saves too little memory to be worth more launches.
        if arrays[PARAMETER][0].numel() <= (size if bucket.on_host else 2 * size):
            yield arrays
            continue
        for piece in pieces({name: xs[0] for name, xs in arrays.items()}, size):
            yield {name: [x] for name, x in piece.items()}


def stacked(bucket: Bucket, names: Iterable[str], run: slice) -> dict[str, torch.Tensor]:
    """A run of arrays along a new first axis: a copy, or a view if there is only one."""
    lists = {name: bucket.arrays[name][run] for name in names}
    return {name: torch.stack(xs) if len(xs) > 1 else xs[0][None] for name, xs in lists.items()}


def widened(
    arrays: dict[str, torch.Tensor], clip: Clip, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """The arrays in the dtype to compute in, with the gradient clipped. Nothing is written to."""
    wide = {name: x.to(dtype) for name, x in arrays.items()}
    if clip is not None and GRADIENT in wide:
        wide[GRADIENT] = wide[GRADIENT] * clip
    return wide


def slots(arrays: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The algorithm's own state among a parameter's arrays."""
    return {n: x for n, x in arrays.items() if n not in (PARAMETER, GRADIENT, running.RESIDUE)}
