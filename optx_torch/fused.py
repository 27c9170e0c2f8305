"""Run the Adam kinds on torch's fused AdamW kernel, with the `Factors` that each works out."""

from typing import Any

import torch

from optx.spec.algorithms import Adam, AdamW, AdamWScale, StableAdamW, running
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket, Clip, pieces
from optx_torch.ops import TorchOps

_NAMES = (PARAMETER, GRADIENT, "mu", "nu")


def applies(bucket: Bucket) -> bool:
    """Not to float64, the contract's main gate: the kernel keeps some scalars in float32."""
    return (
        type(bucket.algorithm) in (AdamW, StableAdamW, AdamWScale)
        and not getattr(bucket.algorithm, "nesterov", False)
        and not (
            bucket.h.weight_decay
            and (bucket.h.cautious or running.decays_by_gradient(bucket.algorithm))
        )
        and bucket.device.type in ("cpu", "cuda")
        and bucket.dtype == torch.float32
        # The kernel walks memory in order, and computes nonsense from any other layout.
        and all(x.is_contiguous() for xs in bucket.arrays.values() for x in xs)
    )


def update(bucket: Bucket, clip: Clip, means: torch.Tensor | None) -> None:
    algorithm, arrays, device, h = bucket.algorithm, bucket.arrays, bucket.device, bucket.h
    assert isinstance(algorithm, Adam)
    count = torch.full((), h.t, dtype=torch.float32, device=device)
    options: dict[str, Any] = {
        "beta1": h.b1,
        "beta2": h.b2,
        "amsgrad": False,
        "maximize": False,
        # The kernel divides by this, and leaves the gradients clipped, as clip_grad_norm_ does.
        "grad_scale": None if clip is None else (1 / clip).float(),
    }
    direct = "residue" not in arrays and len({xs[0].dtype for xs in arrays.values()}) == 1

    def run(lists: list[list[torch.Tensor]], rate: Any, shrink: Any) -> None:
        # A rate that lives on the device cannot be divided into the decay without waiting for it.
        if type(rate) is not float or not rate:
            if h.weight_decay:
                torch._foreach_mul_(lists[0], 1 - shrink)
            decay = 0.0
        else:
            decay = shrink / rate
        steps = [count] * len(lists[0])
        torch._fused_adamw_(*lists, [], steps, lr=rate, weight_decay=decay, **options)  # type: ignore[call-overload]

    precise = means.double() if means is not None and bucket.on_host else means
    step, decay, options["eps"] = algorithm._factors(TorchOps(), h, precise)
    rate, shrink = h.lr * step, h.lr * h.weight_decay * decay
    if type(algorithm) is AdamWScale:  # Its decay comes after the step, and so shrinks that too.
        rate = rate * (1 - shrink)
    if direct and means is None:
        run([arrays[name] for name in _NAMES], rate, shrink)
        return

    def each(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return [value] * len(bucket.params)
        return value.tolist() if bucket.on_host else value.unbind()

    if direct:
        lists = [arrays[name] for name in _NAMES]
        for p, g, m, v, own_rate, own_shrink in zip(*lists, each(rate), each(shrink), strict=True):
            run([[p], [g], [m], [v]], own_rate, own_shrink)
        return
    for row, own_rate, own_shrink in zip(bucket.rows(), each(rate), each(shrink), strict=True):
        # The kernel takes one dtype, so 16-bit arrays pass through float32, a piece at a time.
        for piece in pieces(row, bucket.piece):
            wide = {name: piece[name].float() for name in _NAMES}
            if "residue" in piece:
                wide[PARAMETER] += piece["residue"]
            run([[wide[name]] for name in _NAMES], own_rate, own_shrink)
            for name in (PARAMETER, "mu", "nu"):
                if wide[name] is not piece[name]:
                    piece[name].copy_(wide[name])
            if "residue" in piece:
                torch.sub(wide[PARAMETER], piece[PARAMETER], out=piece["residue"])
