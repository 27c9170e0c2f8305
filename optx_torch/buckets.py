"""Parameters that take the same step, and the pieces in which their memory is walked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from optx.spec.algorithms import Algorithm, Settings, running
from optx_torch.shards import Split

# On a CPU, a piece's temporaries should stay in cache; elsewhere they only need a bound.
_CPU_PIECE = 1 << 18
_ACCELERATOR_PIECE = 1 << 23

PARAMETER, GRADIENT = "the parameter", "the gradient"
"""Their keys among the slots, whose names are identifiers."""

Clip = torch.Tensor | None
"""What to multiply gradients by. It stays on the device, so that nothing waits for it."""


@dataclass
class Bucket:
    """Parameters that share an algorithm, a step count, a device, dtypes and a sharding.

    Where the algorithm looks at whole tensors they share a shape too, so that they stack.
    """

    algorithm: Algorithm
    h: Settings
    split: Split
    params: list[torch.Tensor]
    arrays: dict[str, list[torch.Tensor]]
    """By `PARAMETER`, `GRADIENT` and the names of the slots. The fast paths get local shards."""

    @property
    def device(self) -> torch.device:
        return self.params[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype to compute in."""
        return torch.promote_types(self.params[0].dtype, torch.float32)

    @property
    def on_host(self) -> bool:
        """Whether values can be read without waiting for a device."""
        return self.device.type == "cpu"

    @property
    def piece(self) -> int:
        return _CPU_PIECE if self.on_host else _ACCELERATOR_PIECE

    def rows(self) -> Iterator[dict[str, torch.Tensor]]:
        """Each parameter's arrays."""
        for row in zip(*self.arrays.values(), strict=True):
            yield dict(zip(self.arrays, row, strict=True))


def pieces(arrays: dict[str, torch.Tensor], size: int) -> Iterator[dict[str, torch.Tensor]]:
    """Matching views of arrays of one shape, of about `size` elements each."""
    first = next(iter(arrays.values()))
    if first.numel() <= size:
        yield arrays
        return
    rows = max(1, size * len(first) // first.numel())
    for views in zip(*(x.split(rows) for x in arrays.values()), strict=True):
        yield dict(zip(arrays, views, strict=True))


def batches(bucket: Bucket, size: int) -> Iterator[slice]:
    """Runs of parameters with up to `size` elements in all, or of one parameter."""
    count = max(1, size // max(bucket.params[0].numel(), 1))
    return (slice(first, first + count) for first in range(0, len(bucket.params), count))


def stacked(bucket: Bucket, names: Iterable[str], batch: slice) -> dict[str, torch.Tensor]:
    """A run of arrays along a new first axis: a copy, or a view if there is only one."""
    runs = {name: bucket.arrays[name][batch] for name in names}
    return {name: torch.stack(xs) if len(xs) > 1 else xs[0][None] for name, xs in runs.items()}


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
