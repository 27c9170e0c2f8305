"""`torch.compile` of an algorithm's own `gather`, which turns ten passes over memory into one."""

import functools
import logging
from collections.abc import Callable

import torch

from optx.spec.algorithms import Algorithm, Step
from optx_torch.buckets import Bucket, Clip, gathered

# Compiling takes seconds, which only this many elements of one shape pay back.
_WORTHWHILE = 1 << 22
_MOST_KERNELS = 4

_kernels: dict[tuple[object, ...], Callable[..., torch.Tensor] | None] = {}


def gathered_sum(
    bucket: Bucket, arrays: dict[str, torch.Tensor], clip: Clip
) -> torch.Tensor | None:
    """The sum of what is gathered from one tensor, or `None` where the plain path should do it."""
    first = next(iter(arrays.values()))
    worthwhile = first.numel() * len(bucket.params) >= _WORTHWHILE
    if not (worthwhile and bucket.on_host and bucket.dtype == torch.float32):
        return None
    if not all(x.is_contiguous() for x in arrays.values()):
        return None
    key = (bucket.algorithm, *(x.dtype for x in arrays.values()))
    if key not in _kernels and len(_kernels) < _MOST_KERNELS:  # A scheduler may cycle the βs.
        function = functools.partial(_sum, bucket.algorithm)
        _kernels[key] = torch.compile(function, dynamic=True, fullgraph=True)
    if (kernel := _kernels.get(key)) is None:
        return None
    # Flat arrays and tensors for scalars, so that one kernel serves every shape and step.
    flat = {name: x.view(-1).detach() for name, x in arrays.items()}
    scalars = torch.tensor(
        [*bucket.step, 1.0 if clip is None else float(clip)], dtype=torch.float32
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
    *step, clip = scalars.unbind()
    return gathered(algorithm, arrays, clip, Step(*step), torch.float32).sum()
