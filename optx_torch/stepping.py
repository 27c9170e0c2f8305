"""One step of all buckets: clip, then take each bucket's quickest path."""

from collections.abc import Sequence

import torch

from optx.spec.algorithms import reach
from optx_torch import fused, muon, plain, reductions
from optx_torch.buckets import Bucket, Clip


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
        if norm.device.type == "cpu":  # Reading it is free here, and often spares the scaling.
            clip = None if float(clip) == 1 else clip
    for bucket in buckets:
        _update(bucket, None if clip is None else clip.to(bucket.device))
    return norm


def _update(bucket: Bucket, clip: Clip) -> None:
    if reach(bucket.algorithm) == "matrix":
        muon.update(bucket, clip)
    elif fused.applies(bucket):
        means = reductions.means(bucket, clip) if reach(bucket.algorithm) == "means" else None
        fused.update(bucket, clip, means)
    else:
        for arrays in bucket.rows():
            plain.update(bucket, arrays, clip)
