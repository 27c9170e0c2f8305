"""torch's fused kernels: AdamW's for the Adam kinds, with the `Factors` of each, and SGD's."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from optx.spec.algorithms import SGD, Adam, AdamW, AdamWScale, StableAdamW, reach, running
from optx_torch.step import adam_means
from optx_torch.step.buckets import GRADIENT, PARAMETER, Bucket, Clip, chunks, pieces
from optx_torch.step.ops import TorchOps
from optx_torch.step.widening import in_working_dtype

_IN_ORDER = operator.itemgetter(PARAMETER, GRADIENT, "mu", "nu")


def applies(bucket: Bucket) -> bool:
    """Not to float64, the contract's main gate: the kernels keep some scalars in float32."""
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
        and bucket.dtype == torch.float32
        # The kernels walk memory in order, and compute nonsense from any other layout.
        and all(all(map(torch.Tensor.is_contiguous, xs)) for xs in bucket.arrays.values())
    )


def update(bucket: Bucket, clip: Clip, norm: torch.Tensor) -> None:
    # A kernel divides by this, and leaves the gradients clipped, as clip_grad_norm_ does.
    grad_scale = None if clip is None else (1 / clip).float()
    # On 16 bits a kernel would round to the nearest, and SGD's on a CPU skips most elements.
    is_direct = all(xs[0].dtype == torch.float32 for xs in bucket.arrays.values())
    if type(bucket.algorithm) is SGD:
        _update_sgd(bucket, grad_scale, is_direct)
        return
    algorithm, h = bucket.algorithm, bucket.h
    assert isinstance(algorithm, Adam)
    means = adam_means.means(bucket, clip, norm).double() if reach(algorithm) == "means" else None
    step, decay, eps = algorithm._factors(TorchOps(), h, means)
    rates, shrinks = h.lr * step, h.lr * h.weight_decay * decay
    if type(algorithm) is AdamWScale:  # Its decay comes after the step, and so shrinks that too.
        rates = rates * (1 - shrinks)
    count = torch.full((), h.t, dtype=torch.float32, device=bucket.device)
    options: dict[str, Any] = {"beta1": h.b1, "beta2": h.b2, "eps": eps, "grad_scale": grad_scale}
    options |= {"amsgrad": False, "maximize": False}

    def run(lists: Sequence[list[torch.Tensor]], rate: float, shrink: float) -> None:
        if shrink and not rate:
            torch._foreach_mul_(lists[0], 1 - shrink)
        options["weight_decay"] = shrink / rate if rate else 0.0
        torch._fused_adamw_(*lists, [], [count] * len(lists[0]), lr=rate, **options)  # type: ignore[call-overload]

    if means is None and is_direct:
        run(_IN_ORDER(bucket.arrays), rates, shrinks)
    elif means is None:
        for chunk in chunks(bucket):
            with in_working_dtype(bucket, chunk) as arrays:
                run(_IN_ORDER(arrays), rates, shrinks)
    else:
        each = [
            torch.as_tensor(x, dtype=means.dtype).expand_as(means).tolist()
            for x in (rates, shrinks)
        ]
        if is_direct:
            for p, g, mu, nu, rate, shrink in zip(*_IN_ORDER(bucket.arrays), *each, strict=True):
                run(([p], [g], [mu], [nu]), rate, shrink)
            return
        for row, rate, shrink in zip(bucket.rows(), *each, strict=True):
            for piece in pieces(row, bucket.chunk_size):
                with in_working_dtype(bucket, {name: [x] for name, x in piece.items()}) as arrays:
                    run(_IN_ORDER(arrays), rate, shrink)


def _update_sgd(bucket: Bucket, grad_scale: torch.Tensor | None, is_direct: bool) -> None:
    h = bucket.h
    for chunk in [bucket.arrays] if is_direct else chunks(bucket):
        with in_working_dtype(bucket, chunk) as arrays:
            torch._fused_sgd_(
                arrays[PARAMETER],
                arrays[GRADIENT],
                arrays["momentum_sum"],
                weight_decay=h.weight_decay,
                momentum=h.momentum,
                lr=h.lr,
                dampening=h.dampening,
                nesterov=getattr(bucket.algorithm, "nesterov", False),
                maximize=False,
                is_first_step=False,
                grad_scale=grad_scale,
            )
