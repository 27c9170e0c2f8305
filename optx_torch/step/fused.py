"""torch's fused kernels, where they make exactly the algorithm's update.

AdamW's kernel runs the Adam kinds, given the `Factors` of each.
"""

import operator
from typing import Any

import numpy as np
import torch

from optx.spec.algorithms import SGD, Adam, AdamW, AdamWScale, Ops, StableAdamW, running
from optx.spec.algorithms.recording import GRADIENT, PARAMETER
from optx_torch.step.buckets import Arrays, Bucket, Clip

_IN_ORDER = operator.itemgetter(PARAMETER, GRADIENT, "mu", "nu")


def applies(bucket: Bucket) -> bool:
    algorithm, h = bucket.algorithm, bucket.h
    is_l2 = running.decays_by_gradient(algorithm)
    if type(algorithm) is SGD:
        fits = bucket.on_host and (is_l2 or not h.weight_decay) and h.momentum > 0 and h.t > 1
    else:
        # A rate for each tensor is a call for each, which only a CPU can afford.
        kinds = (AdamW, StableAdamW, AdamWScale) if bucket.on_host else (AdamW,)
        fits = type(algorithm) in kinds and not getattr(algorithm, "nesterov", False)
        fits = fits and not (h.weight_decay and (h.cautious or is_l2))
    return (
        fits
        and bucket.device.type in ("cpu", "cuda", "meta")
        # The kernels walk memory in order, and compute nonsense from any other layout.
        and all(all(map(torch.Tensor.is_contiguous, xs)) for xs in bucket.arrays.values())
    )


def update(bucket: Bucket, arrays: Arrays, clip: Clip, means: torch.Tensor | None = None) -> None:
    """Update arrays that have the dtype to compute in: a kernel would round 16 bits with a bias.

    `means` has each tensor's mean, if the algorithm takes one.
    """
    algorithm, h = bucket.algorithm, bucket.h
    options: dict[str, Any] = {"maximize": False}
    if clip is not None and clip.dtype == torch.float32:
        # This leaves the gradients clipped, as `clip_grad_norm_` does.
        options["grad_scale"] = 1 / clip
    elif clip is not None:  # The kernels take no scale in float64.
        arrays = arrays | {GRADIENT: list(torch._foreach_mul(arrays[GRADIENT], clip))}
    if isinstance(algorithm, SGD):
        options |= {"momentum": h.momentum, "dampening": h.dampening, "is_first_step": False}
        options |= {"lr": h.lr, "weight_decay": h.weight_decay, "nesterov": algorithm.nesterov}
        torch._fused_sgd_(arrays[PARAMETER], arrays[GRADIENT], arrays["momentum_sum"], **options)
        return
    assert isinstance(algorithm, Adam)
    mean = None if means is None else np.array(means.tolist())  # NumPy's calls cost far less.
    with np.errstate(all="ignore"):
        step, decay, eps = algorithm._factors(Ops(), h, mean)
    rates, shrinks = h.lr * step, h.lr * h.weight_decay * decay
    if type(algorithm) is AdamWScale:  # Its decay comes after the step, and so shrinks that too.
        rates = rates * (1 - shrinks)
    count = torch.full((), h.t, dtype=torch.float32, device=bucket.device)
    options |= {"beta1": h.b1, "beta2": h.b2, "eps": eps, "amsgrad": False}

    def run(lists: Any, rate: float, shrink: float) -> None:
        if shrink and not rate:
            torch._foreach_mul_(lists[0], 1 - shrink)
        options["weight_decay"] = shrink / rate if rate else 0.0
        torch._fused_adamw_(*lists, [], [count] * len(lists[0]), lr=rate, **options)  # type: ignore[call-overload]

    if means is None:
        run(_IN_ORDER(arrays), rates, shrinks)
        return
    each = (np.broadcast_to(x, len(means)).tolist() for x in (rates, shrinks))
    for p, g, mu, nu, rate, shrink in zip(*_IN_ORDER(arrays), *each, strict=True):
        run(([p], [g], [mu], [nu]), rate, shrink)
