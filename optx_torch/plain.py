"""Run an algorithm's own function, on any device, dtype and memory layout."""

from collections.abc import Mapping

import torch

from optx.spec.algorithms import reach, running
from optx_torch import shards
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket, Clip, pieces, slots, widened
from optx_torch.ops import ShardOps, TorchOps


def update(bucket: Bucket, arrays: dict[str, torch.Tensor], clip: Clip) -> None:
    """Update one parameter in place."""
    kind = reach(bucket.algorithm)
    if kind == "anything" and bucket.split is not None:
        # It may look at any element, so every process works on the whole tensor.
        gathered = {name: shards.whole(x).clone() for name, x in arrays.items()}
        _update(bucket, TorchOps(), gathered, clip)
        for name in arrays.keys() - {GRADIENT}:
            arrays[name].copy_(shards.copy_like(gathered[name], arrays[name]))
    elif kind == "anything":
        _update(bucket, TorchOps(), arrays, clip)
    else:
        ops = ShardOps(bucket.split, bucket.params[0].numel())
        for piece in pieces(arrays, bucket.piece) if kind == "elements" else [arrays]:
            _update(bucket, ops, piece, clip)


def _update(bucket: Bucket, ops: TorchOps, arrays: dict[str, torch.Tensor], clip: Clip) -> None:
    wide = widened(arrays, clip, bucket.dtype)
    delta, new = running.run(
        bucket.algorithm, ops, wide[GRADIENT], slots(wide), wide[PARAMETER], bucket.h
    )
    # New state may be an old array, or a view of one, that is about to be overwritten.
    if reach(bucket.algorithm) == "anything":
        delta, new = delta.clone(), {name: x.clone() for name, x in new.items()}
    store(arrays, new)
    add(arrays, wide, delta)


def store(arrays: Mapping[str, torch.Tensor], new: Mapping[str, torch.Tensor]) -> None:
    for name, x in new.items():
        arrays[name].copy_(x)


def add(
    arrays: Mapping[str, torch.Tensor], wide: Mapping[str, torch.Tensor], delta: torch.Tensor
) -> None:
    """Add an update to the parameter, with Kahan compensation if it has a residue."""
    if running.RESIDUE in arrays:
        owed = wide[running.RESIDUE] + delta
        arrays[PARAMETER].copy_(wide[PARAMETER] + owed)
        arrays[running.RESIDUE].copy_(owed - (arrays[PARAMETER] - wide[PARAMETER]))
    else:
        arrays[PARAMETER].add_(delta)
