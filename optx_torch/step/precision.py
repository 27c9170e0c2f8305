"""Widen 16-bit arrays to compute in, and round the results back without bias."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from optx.spec.algorithms.recording import GRADIENT, PARAMETER
from optx.spec.algorithms.running import COMPENSATION
from optx.spec.rounding import DROPPED_BITS, rounding_noise, rounding_offset
from optx_torch.model import dtype_name
from optx_torch.step.buckets import Arrays, Bucket, Tensors, is_host

Offset = int | torch.Tensor
"""The step's `rounding_offset`. A compiled kernel gets it as a tensor."""


class Copy(NamedTuple):
    """Widened arrays, and the few buffers that their tensors are views of."""

    arrays: Arrays
    buffers: Tensors


@contextlib.contextmanager
def widened(batch: Bucket) -> Iterator[Arrays]:
    """A batch's arrays in the dtype to compute in, to update in place.

    If the batch is stacked, each list holds one stack for each shape.
    """
    stored = batch.arrays
    if batch.is_stacked:
        stored = {name: batch.stacks(xs) for name, xs in stored.items()}
    wide, copies = widen(stored, batch.dtype, batch.rounds_stochastically)
    yield wide
    if batch.rounds_stochastically:
        round_stochastically(stored, copies, rounding_offset(batch.h.t))
    narrow(stored, wide, copies, rounding_offset(batch.h.t), is_compiled=False)
    for name in stored.keys() - {GRADIENT} if batch.is_stacked else ():
        batch.unstack(stored[name], batch.arrays[name])


def widen(
    stored: Arrays, dtype: torch.dtype, rounds_stochastically: bool = False
) -> tuple[Arrays, list[Copy]]:
    """The arrays in `dtype`, and the copies among them. The parameter gains its compensation.

    Arrays share a copy if they have one dtype and will be rounded in the same way.
    """
    alike: dict[object, Arrays] = defaultdict(dict)
    for name, xs in stored.items():
        if xs[0].dtype != dtype:
            is_state = name not in (PARAMETER, GRADIENT)
            alike[xs[0].dtype, is_state, rounds_stochastically and name == PARAMETER][name] = xs
    copies = [_copy(arrays, dtype) for arrays in alike.values()]
    wide = stored | {name: xs for copy in copies for name, xs in copy.arrays.items()}
    if COMPENSATION in wide:
        torch._foreach_add_(wide[PARAMETER], wide[COMPENSATION])
    return wide, copies


def narrow(
    stored: Arrays, wide: Arrays, copies: list[Copy], offset: Offset, *, is_compiled: bool
) -> None:
    """Store what `widen` copied. The new compensation is what rounding takes from the parameter."""
    params = wide[PARAMETER]
    if COMPENSATION in stored:
        torch._foreach_copy_(wide[COMPENSATION], params)
        torch._foreach_copy_(stored[PARAMETER], params)
        if is_compiled and stored[PARAMETER][0].dtype == torch.bfloat16:
            params = list(map(nearest_bfloat16, params))
        else:
            torch._foreach_copy_(params, stored[PARAMETER])
        torch._foreach_sub_(wide[COMPENSATION], params)
    elif params is not stored[PARAMETER]:
        torch._foreach_copy_(stored[PARAMETER], params)
    for arrays, buffers in copies:
        if arrays.keys().isdisjoint((PARAMETER, GRADIENT)):
            targets = _joined(stored[name] for name in arrays)
            for buffer in buffers if targets[0].dtype == torch.bfloat16 else ():
                round_bits(buffer, offset)
            torch._foreach_copy_(targets, _joined(arrays.values()))


def round_stochastically(stored: Arrays, copies: list[Copy], offset: Offset) -> None:
    """Round widened parameters to values of their 16-bit dtype, as `rounding_noise` describes."""
    dropped = DROPPED_BITS[dtype_name(stored[PARAMETER][0].dtype)]
    (params,) = (copy for copy in copies if PARAMETER in copy.arrays)
    # A kernel may have clipped the first copy of the gradients.
    grads = _copy({GRADIENT: stored[GRADIENT]}, torch.float32)
    for x, g in zip(params.buffers, grads.buffers, strict=True):
        round_bits(x, rounding_noise(g.view(torch.int32), offset) >> (16 - dropped), dropped)


def _joined(lists: Iterable[Tensors]) -> Tensors:
    """The tensors of several arrays, parameter by parameter, so that equal shapes are together."""
    return [x for row in zip(*lists, strict=True) for x in row]


def _copy(arrays: Arrays, dtype: torch.dtype) -> Copy:
    xs = _joined(arrays.values())
    if len(xs) == 1 or is_host(xs[0].device):
        tensors = buffers = [x.to(dtype) for x in xs]
    else:  # On an accelerator, one kernel fills one buffer.
        shapes = [(len(list(run)), *shape) for shape, run in itertools.groupby(x.shape for x in xs)]
        sizes = [torch.Size(shape).numel() for shape in shapes]
        buffer = xs[0].new_empty([sum(sizes)] if shapes[1:] else shapes[0], dtype=dtype)
        stacks = map(torch.Tensor.view, buffer.split(sizes), shapes) if shapes[1:] else [buffer]
        tensors, buffers = [x for stack in stacks for x in stack.unbind()], [buffer]
        torch._foreach_copy_(tensors, xs)
    return Copy({name: tensors[i :: len(arrays)] for i, name in enumerate(arrays)}, buffers)


def round_bits(x: torch.Tensor, offset: Offset, dropped: int = 16) -> None:
    """Add `offset` to the last `dropped` bits of a temporary's float32 values, and clear them."""
    single = x.float()
    # CUDA and a CPU's `maximum` make NaNs with all of their bits set, which would wrap round to 0.
    single.nan_to_num_(math.nan, math.inf, -math.inf)
    single.view(torch.int32).add_(offset).bitwise_and_(-1 << dropped)
    if single is not x:
        x.copy_(single)


def nearest_bfloat16(x: torch.Tensor) -> torch.Tensor:
    """`x.bfloat16().float()` for any `x` but a NaN, in a tenth less of a compiled kernel's time."""
    bits = x.view(torch.int32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & (-1 << 16)).view(torch.float32)
