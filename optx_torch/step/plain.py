"""Run an algorithm's own function, on any device, dtype and memory layout."""

import torch

from optx.spec.algorithms import reach, running
from optx_torch.parallel import shards
from optx_torch.step.buckets import (
    GRADIENT,
    PARAMETER,
    Bucket,
    Clip,
    pieces,
    runs,
    slots,
    stacked,
    widened,
)
from optx_torch.step.ops import ShardOps, TorchOps
from optx_torch.step.widening import round_state_


def update(bucket: Bucket, clip: Clip) -> None:
    kind = reach(bucket.algorithm)
    if kind != "anything":
        for p, arrays in zip(bucket.params, bucket.rows(), strict=True):
            ops = ShardOps(bucket.split, p.numel())
            for piece in pieces(arrays, bucket.chunk_size) if kind == "elements" else [arrays]:
                _update(bucket, ops, piece, clip)
    elif bucket.split is not None:
        # It may look at any element, so every process works on the whole tensor.
        for arrays in bucket.rows():
            gathered = {name: shards.full_tensor(x).clone() for name, x in arrays.items()}
            _update(bucket, TorchOps(bucket.form), gathered, clip)
            for name in arrays.keys() - {GRADIENT}:
                arrays[name].copy_(shards.copy_like(gathered[name], arrays[name]))
    else:
        for run in runs(bucket, bucket.chunk_size):
            _update_run(bucket, run, clip)


def _update_run(bucket: Bucket, run: slice, clip: Clip) -> None:
    """Tensors of one shape go through one call under `vmap`, as a stack's layers do in JAX."""
    arrays = bucket.part(run)
    # Under a few tensors, a CPU spends more on stacking than it saves on calls.
    if len(arrays[PARAMETER]) < (4 if bucket.on_host else 2):
        for row in zip(*arrays.values(), strict=True):
            _update(bucket, TorchOps(bucket.form), dict(zip(arrays, row, strict=True)), clip)
        return
    stacks = stacked(bucket, arrays, run)
    _update(bucket, TorchOps(bucket.form), stacks, clip, is_stack=True)
    for name in arrays.keys() - {GRADIENT}:
        torch._foreach_copy_(arrays[name], stacks[name].unbind())


def _update(
    bucket: Bucket,
    ops: TorchOps,
    arrays: dict[str, torch.Tensor],
    clip: Clip,
    *,
    is_stack: bool = False,
) -> None:
    def rule(wide: dict[str, torch.Tensor]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        g, p = wide[GRADIENT], wide[PARAMETER]
        return running.run(bucket.algorithm, ops, g, slots(wide), p, bucket.h)

    wide = widened(arrays, clip, bucket.dtype)
    delta, new = torch.vmap(rule)(wide) if is_stack else rule(wide)
    # A result may be an old array, or a view of one, that is about to be overwritten.
    old = {x.untyped_storage() for x in arrays.values()}

    def own(x: torch.Tensor) -> torch.Tensor:
        return x.clone() if x.untyped_storage() in old else x

    delta, new = own(delta), {name: own(x) for name, x in new.items()}
    if running.RESIDUE in arrays:
        owed = wide[running.RESIDUE] + delta
        arrays[PARAMETER].copy_(wide[PARAMETER] + owed)
        new[running.RESIDUE] = owed - (arrays[PARAMETER] - wide[PARAMETER])
    else:
        arrays[PARAMETER].add_(delta)
    for name, x in new.items():
        if arrays[name].dtype == torch.bfloat16:  # A result may be a broadcast, or fill two slots.
            x = round_state_(x.clone(), torch.bfloat16, bucket.h.t)
        arrays[name].copy_(x)
