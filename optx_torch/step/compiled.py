"""`torch.compile` of an Adam kind's own statistic, which turns ten passes over memory into one."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import cast

import torch

from optx.spec.algorithms import Adam, Algorithm, Settings
from optx.spec.errors import first_line
from optx_torch.step.buckets import GRADIENT, PARAMETER, Bucket, Clip, widened
from optx_torch.step.ops import TorchOps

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


def statistic_sums(
    bucket: Bucket, rows: Sequence[dict[str, torch.Tensor]], clip: Clip
) -> torch.Tensor | None:
    """The sum of each tensor's statistic, or `None` where uncompiled code should do it."""
    h, size = bucket.h, sum(next(iter(row.values())).numel() for row in rows)
    if size < _WORTHWHILE or not all(x.is_contiguous() for row in rows for x in row.values()):
        return None
    key = (type(bucket.algorithm), *(x.dtype for x in rows[0].values()))
    if key in _kernels and _kernels[key] is None:
        return None
    # Flat arrays and tensors for scalars, so that one kernel serves every shape and step.
    scalars = torch.tensor(
        [h.b2, h.eps, h.bias_correction["b2"], 1.0 if clip is None else float(clip)],
        dtype=torch.float64,
    )
    try:
        if key not in _kernels and len(_kernels) < _MOST_KERNELS:
            function = functools.partial(_sum, bucket.algorithm)
            _kernels[key] = torch.compile(function, dynamic=True, fullgraph=True)
        if (kernel := _kernels.get(key)) is None:
            return None
        flats = ({name: x.view(-1).detach() for name, x in row.items()} for row in rows)
        return torch.stack([kernel(flat, scalars) for flat in flats])
    except Exception as error:  # No C++ compiler, most often.
        if None not in _kernels.values():
            reason = f"{type(error).__name__}: {first_line(error)}"
            warnings.warn(
                f"torch.compile failed ({reason}), so {type(bucket.algorithm).__name__} goes on "
                "with the same results, but more slowly",
                stacklevel=2,
            )
        _kernels[key] = None
        return None


def _sum(
    algorithm: Algorithm, arrays: dict[str, torch.Tensor], scalars: torch.Tensor
) -> torch.Tensor:
    # In float64, since 1 - β₂ would lose digits; as scalars they leave the arrays in float32.
    b2, eps, correction, clip = scalars.unbind()
    h = Settings(b2=b2, eps=eps, bias_correction={"b2": correction})
    return statistic(algorithm, arrays, clip, h, torch.float32).sum(dtype=torch.float64).float()
