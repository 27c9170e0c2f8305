"""Widen 16-bit arrays to compute in, and round the results back without bias."""

import contextlib
import itertools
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
        if is_compiled and stored[PARAMETER][0].dtype == torch.bfloat16:
            params = list(map(nearest_bfloat16, params))
            torch._foreach_copy_(stored[PARAMETER], params)
        else:
            torch._foreach_copy_(stored[PARAMETER], params)
            torch._foreach_copy_(params, stored[PARAMETER])
        torch._foreach_sub_(wide[COMPENSATION], params)
    elif params is not stored[PARAMETER]:
        torch._foreach_copy_(stored[PARAMETER], params)
    round_state = round_floats if is_compiled else round_bits
    for arrays, buffers in copies:
        if arrays.keys().isdisjoint((PARAMETER, GRADIENT)):
            targets = _joined(stored[name] for name in arrays)
            for buffer in buffers if targets[0].dtype == torch.bfloat16 else ():
                round_state(buffer, offset)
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
    # The bound keeps a NaN with all of its bits set, as CUDA makes them, from wrapping round.
    single.view(torch.int32).clamp_max_(0x7FFF0000).add_(offset).bitwise_and_(-1 << dropped)
    if single is not x:
        x.copy_(single)


def round_floats(x: torch.Tensor, offset: Offset) -> None:
    """`round_bits` for a compiled kernel, which takes twice as long if it reads floats as integers.

    The float32 values near 2¹⁶x are as far apart as the bfloat16 values near x, so adding that
    and taking it away again rounds. It may take the other neighbour in a tie, within 2⁻¹⁶ below a
    power of 2, and from 2¹¹¹ up, where it could overflow and the nearest value is stored.
    """
    single = x.float()
    large = single * 2.0**16
    gap = (large + single * (1.01 * 2.0**-8)) - large  # It adds between 1/2 and 3/2 of a gap.
    rounded = (single + gap * (offset * 2.0**-16 - 0.5) + large) - large
    x.copy_(torch.where(single.abs() < 2.0**111, rounded, single))


def nearest_bfloat16(x: torch.Tensor) -> torch.Tensor:
    """`x.bfloat16().float()` by Veltkamp's splitting, which a kernel waits half as long for.

    The terms are 2⁻¹⁶ of the usual ones, so that none overflows.
    """
    small = x * 2.0**-16
    spread = small + x
    return (spread - (spread - small)) * 2.0**16
