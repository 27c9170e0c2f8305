"""Adafactor's fast path: tensors of one shape as a stack, updated in one temporary."""

import math
from typing import Any

import torch

from optx.spec.algorithms import Adafactor
from optx_torch.step import reductions
from optx_torch.step.buckets import GRADIENT, PARAMETER, Arrays, Bucket, Clip, runs
from optx_torch.step.ops import TorchOps
from optx_torch.step.widening import in_working_dtype, round_state_

_torch: Any = torch


def applies(bucket: Bucket) -> bool:
    return (
        type(bucket.algorithm) is Adafactor
        and bucket.algorithm.momentum is None
        and not bucket.h.cautious
        and bucket.split is None
        and bucket.dtype == torch.float32
        and bucket.params[0].numel() > 0
    )


def update(bucket: Bucket, clip: Clip) -> None:
    algorithm, h, size = bucket.algorithm, bucket.h, bucket.params[0].numel()
    assert isinstance(algorithm, Adafactor)
    for run in runs(bucket, bucket.chunk_size):
        arrays = bucket.part(run)
        u = torch.stack(arrays.pop(GRADIENT)).float()
        if clip is not None:
            u *= clip
        moments = {name: arrays.pop(name) for name in list(arrays) if name.startswith("nu")}
        _divide_by_the_root(algorithm, bucket, u, moments)
        directions, root = u.unbind(), math.sqrt(size)
        with in_working_dtype(bucket, arrays) as wide:
            params = wide[PARAMETER]
            # Roots of sums stand for roots of means, so the rate has their ratio.
            rate, scales = h.lr * algorithm._relative_step(TorchOps(), h), None
            if algorithm.multiply_by_parameter_scale:
                scales = reductions.norms(params).clamp_min_(h.min_parameter_scale * root)
                rate /= root
            if h.weight_decay and algorithm.form == "transformers" and scales is not None:
                decay = torch.stack(params).mul_(_against(scales, u)).unbind()
                _torch._foreach_add_(params, decay, alpha=-rate * h.weight_decay)
            elif h.weight_decay:
                shrink = h.weight_decay * (rate if algorithm.form == "transformers" else 1.0)
                _torch._foreach_add_(params, params, alpha=-shrink)
            if algorithm.clipping_threshold is not None:
                lengths = reductions.norms(directions).clamp_min_(h.clipping_threshold * root)
                scales = lengths.reciprocal_() if scales is None else scales.div_(lengths)
                rate *= h.clipping_threshold * root
            if scales is not None:
                u *= _against(scales, u)
            _torch._foreach_add_(params, directions, alpha=-rate)


def _against(each: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
    return each.view(len(stack), *[1] * (stack.ndim - 1))


def _divide_by_the_root(
    algorithm: Adafactor, bucket: Bucket, u: torch.Tensor, moments: Arrays
) -> None:
    """Update the second moments from the stacked gradients `u`, and turn those into `g/√v`."""
    h, stored = bucket.h, list(moments.values())
    fresh = (h.t - h.decay_offset) ** -h.decay_rate
    averages = [torch.stack(xs).float() for xs in stored]
    roots, weights = [u], [fresh]
    if axes := algorithm._factored_axes(tuple(u.shape[1:])):
        over = [axes[name == "nu_rows"] + 1 for name in moments]
        # A CPU's norm is slow across rows, where the sum of a squared copy is not.
        roots = [
            u.square().sum(axis, keepdim=True).sqrt_()
            if bucket.on_host and axis < u.ndim - 1
            else torch.linalg.vector_norm(u, dim=axis, keepdim=True)
            for axis in over
        ]
        weights = [fresh / u.shape[axis] for axis in over]
    _torch._foreach_mul_(averages, 1 - fresh)
    _torch._foreach_addcmul_(averages, roots, roots, weights)
    _torch._foreach_add_(averages, fresh * h.eps)
    dtype, kept = stored[0][0].dtype, averages
    if dtype == torch.bfloat16:  # The step comes from the averages before they are rounded.
        kept = [round_state_(x.clone(), dtype, h.t) for x in averages]
    rounded = (x.to(dtype).unbind() for x in kept)
    _torch._foreach_copy_([x for xs in stored for x in xs], [x for xs in rounded for x in xs])
    if axes:
        rows = averages[list(moments).index("nu_rows")]
        rows /= rows.mean(axes[0] + 1, keepdim=True)
    _torch._foreach_rsqrt_(averages)
    for factor in averages:
        u *= factor
