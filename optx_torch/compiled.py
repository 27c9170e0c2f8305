"""`torch.compile` of an Adam kind's own statistic, which turns ten passes over memory into one."""

import functools
import logging
from collections.abc import Callable
from typing import cast

import torch

from optx.spec.algorithms import Adam, Algorithm, Settings
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket, Clip, widened
from optx_torch.ops import TorchOps

# Compiling takes seconds, which only this many elements of one shape pay back.
_WORTHWHILE = 1 << 22
_MOST_KERNELS = 4

_kernels: dict[tuple[object, ...], Callable[..., torch.Tensor] | None] = {}


_OPS = TorchOps()


def statistic(
    algorithm: Algorithm,
    arrays: dict[str, torch.Tensor],
    clip: Clip,
    h: Settings,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The terms of the algorithm's mean, for these of a tensor's elements."""
    assert isinstance(algorithm, Adam)
    wide = widened(arrays, clip, dtype)
    return cast(
        torch.Tensor, algorithm._statistic(_OPS, wide.get(GRADIENT), wide, wide.get(PARAMETER), h)
    )


def statistic_sum(
    bucket: Bucket, arrays: dict[str, torch.Tensor], clip: Clip
) -> torch.Tensor | None:
    """The sum of one tensor's statistic, or `None` where the plain path should do it."""
    h, first = bucket.h, next(iter(arrays.values()))
    worthwhile = first.numel() * len(bucket.params) >= _WORTHWHILE
    if not (worthwhile and bucket.on_host and bucket.dtype == torch.float32):
        return None
    if not all(x.is_contiguous() for x in arrays.values()):
        return None
    key = (type(bucket.algorithm), *(x.dtype for x in arrays.values()))
    if key not in _kernels and len(_kernels) < _MOST_KERNELS:
        function = functools.partial(_sum, bucket.algorithm)
        _kernels[key] = torch.compile(function, dynamic=True, fullgraph=True)
    if (kernel := _kernels.get(key)) is None:
        return None
    # Flat arrays and tensors for scalars, so that one kernel serves every shape and step.
    flat = {name: x.view(-1).detach() for name, x in arrays.items()}
    scalars = torch.tensor(
        [h.b2, h.eps, h.bias_correction["b2"], 1.0 if clip is None else float(clip)],
        dtype=torch.float64,
    )
    try:
        return kernel(flat, scalars)
    except Exception as error:  # No C++ compiler, most often.
        logging.getLogger(__name__).info("going on without torch.compile: %s", error)
        _kernels[key] = None
        return None


def _sum(
    algorithm: Algorithm, arrays: dict[str, torch.Tensor], scalars: torch.Tensor
) -> torch.Tensor:
    # In float64, since 1 - β₂ would lose digits; as scalars they leave the arrays in float32.
    b2, eps, correction, clip = scalars.unbind()
    h = Settings(b2=b2, eps=eps, bias_correction={"b2": correction})
    return statistic(algorithm, arrays, clip, h, torch.float32).sum()
