"""One step of all buckets: clip, then take each bucket's quickest path."""

from collections.abc import Sequence

import torch

from optx.spec.algorithms import reach
from optx_torch.step import adafactor, foreach, fused, muon, plain, reductions
from optx_torch.step.buckets import Bucket, Clip, is_host


def take_step(
    buckets: Sequence[Bucket], limit: float | None, eps: float, norm: torch.Tensor | None = None
) -> torch.Tensor:
    """Update the parameters and their state in place, and return the gradients' norm.

    `norm` is given where other processes hold more of the gradients.
    """
    if norm is None:
        norm = reductions.squared_norm(buckets).sqrt()
    clip: Clip = None
    if limit is not None:
        clip = (limit / (norm + eps)).clamp(max=1.0)
        if is_host(norm.device) and float(clip) == 1:  # Reading it is free, and spares a pass.
            clip = None
    muon.update([bucket for bucket in buckets if reach(bucket.algorithm) == "matrix"], clip)
    for bucket in buckets:
        own = None if clip is None else clip.to(bucket.device, bucket.dtype)
        if fused.applies(bucket):
            fused.update(bucket, own, norm)
        elif foreach.applies(bucket):
            foreach.update(bucket, own)
        elif adafactor.applies(bucket):
            adafactor.update(bucket, own)
        elif reach(bucket.algorithm) != "matrix":
            plain.update(bucket, own)
    return norm
