"""Run an algorithm's own function, on any device, dtype and memory layout."""

import torch

from optx_torch.buckets import Bucket, Clip, pieces, widened


def update(
    bucket: Bucket, arrays: dict[str, torch.Tensor], clip: Clip, whole: torch.Tensor | None
) -> None:
    """Update one parameter in place. `whole` is a scalar, or has the parameter's shape."""
    elementwise = whole is not None and whole.ndim > 0
    row = {**arrays, "whole": whole} if whole is not None and elementwise else arrays
    for piece in pieces(row, bucket.piece):
        wide = widened(piece, clip, bucket.dtype)
        p = wide["p"]
        moments = bucket.algorithm.advance(wide["g"], wide)
        delta = bucket.algorithm.change(torch, p, moments, bucket.step, wide.get("whole", whole))
        for name, moment in moments.items():
            piece[name].copy_(moment)
        if "residue" in piece:
            owed = wide["residue"] + delta
            piece["p"].copy_(p + owed)
            piece["residue"].copy_(owed - (piece["p"] - p))
        else:
            piece["p"].add_(delta)
