"""One step of all buckets: clip, then take each bucket's quickest path."""

from collections.abc import Sequence
from typing import Any

import torch

from optx.spec.algorithms import reach
from optx_torch.step import compiled, fused, lists, muon, precision, reductions, whole
from optx_torch.step.buckets import Bucket, Clip, batches, has_much_to_compile, is_host, pieces
from optx_torch.step.program import program_of
from optx_torch.step.reductions import Norms


def take_step(
    buckets: Sequence[Bucket],
    limit: float | None,
    eps: float,
    norm: torch.Tensor | None = None,
    replicas: Any = None,
) -> torch.Tensor:
    """Update the parameters and their state in place, and return the gradients' norm.

    Args:
        buckets: All that take this step.
        limit: The norm to clip to, if any.
        eps: What clipping adds to the norm.
        norm: The gradients' norm, where other processes hold more of them.
        replicas: A process group whose ranks share out Muon's unsharded matrices.
    """
    clip: Clip = None
    if limit is not None:
        norm = reductions.squared_norm(buckets).sqrt() if norm is None else norm
        clip = (limit / (norm + eps)).clamp(max=1.0)
        if is_host(norm.device) and float(clip) == 1:  # Reading it is free, and spares a pass.
            clip = None
    # Without clipping the norm is only reported, so compiled kernels find it as they go.
    norms: Norms | None = {} if norm is None else None
    muon.update([b for b in buckets if reach(b.algorithm) == "matrix"], clip, replicas)
    whole.update([b for b in buckets if b.is_whole], clip)
    for bucket in buckets:
        if reach(bucket.algorithm) in ("elements", "means"):
            _update_on_shards(bucket, bucket.placed(clip), norms)
    return reductions.squared_norm(buckets, known=norms).sqrt() if norm is None else norm


def _update_on_shards(bucket: Bucket, clip: Clip, norms: Norms | None) -> None:
    """For an algorithm that is elementwise, apart from any sums over whole tensors."""
    is_wide = all(xs[0].dtype == bucket.dtype for xs in bucket.arrays.values())
    has_means = reach(bucket.algorithm) == "means"
    is_fused = fused.applies(bucket) and (is_wide or not has_means)
    # A compiled kernel saves the fused one a pass for the norm, which is cheap while it is cached.
    can_measure = norms is not None and has_much_to_compile(bucket, times=4)
    if is_fused and is_wide and not (has_means or can_measure):
        fused.update(bucket, bucket.arrays, clip)
        return
    program = program_of(bucket)
    numbers = program.numbers(bucket)
    for batch in batches(bucket):
        if is_fused and has_means:
            # A mean of an array as it is takes one pass, with or without a compiler.
            sums = program.only_sums()
            path = compiled if len(sums.steps) > 1 and compiled.applies(batch) else lists
            (means,) = path.sums(batch, sums, numbers, clip)
            fused.update(batch, batch.arrays, clip, means)
        elif compiled.applies(batch):
            compiled.update(batch, program, numbers, clip, norms)
        elif is_fused and is_wide:
            fused.update(batch, batch.arrays, clip)
        else:
            for piece in pieces(batch):
                if is_fused:
                    with precision.widened(piece) as arrays:
                        fused.update(piece, arrays, clip)
                else:
                    lists.update(piece, program, numbers, clip)
