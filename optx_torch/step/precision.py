"""Widen 16-bit arrays to compute in, and round the results back without bias."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from optx.spec.algorithms.recording import GRADIENT, PARAMETER
from optx.spec.algorithms.running import COMPENSATION
from optx.spec.rounding import DROPPED_BITS, rounding_noise, rounding_offset
from optx_torch.model import dtype_name
from optx_torch.step.buckets import Arrays, Bucket, Tensors, is_host


class Copy(NamedTuple):
    """Widened tensors, and the few buffers that they are views of."""

    tensors: Tensors
    buffers: Tensors


@contextlib.contextmanager
def widened(batch: Bucket) -> Iterator[Arrays]:
    """A batch's arrays in the dtype to compute in, to update in place.

    If the batch is stacked, each list holds one stack for each shape.
    """
    stored = batch.arrays
    if batch.is_stacked:
        stored = {name: batch.stacks(xs) for name, xs in stored.items()}
    wide, copies = widen(stored, batch.dtype)
    yield wide
    if batch.rounds_stochastically:
        round_stochastically(stored, copies, rounding_offset(batch.h.t))
    narrow(stored, wide, copies, lambda x: round_bits(x, rounding_offset(batch.h.t)))
    for name in stored.keys() - {GRADIENT} if batch.is_stacked else ():
        batch.unstack(stored[name], batch.arrays[name])


def widen(stored: Arrays, dtype: torch.dtype) -> tuple[Arrays, dict[str, Copy]]:
    """The arrays in `dtype`, and which of them are copies. The parameter gains its compensation."""
    copies = {name: _copy(xs, dtype) for name, xs in stored.items() if xs[0].dtype != dtype}
    wide = stored | {name: copy.tensors for name, copy in copies.items()}
    if COMPENSATION in wide:
        torch._foreach_add_(wide[PARAMETER], wide[COMPENSATION])
    return wide, copies


def narrow(
    stored: Arrays,
    wide: Arrays,
    copies: dict[str, Copy],
    round_state: Callable[[torch.Tensor], None],
) -> None:
    """Store what `widen` copied. The new compensation is what rounding takes from the parameter."""
    state = {name: copy for name, copy in copies.items() if name not in (PARAMETER, GRADIENT)}
    if PARAMETER in copies:
        torch._foreach_copy_(stored[PARAMETER], wide[PARAMETER])
    if COMPENSATION in stored:
        torch._foreach_copy_(wide[COMPENSATION], stored[PARAMETER])
        torch._foreach_sub_(wide[PARAMETER], wide[COMPENSATION])
        state[COMPENSATION] = copies[PARAMETER]
    for name, copy in state.items():
        for buffer in copy.buffers if stored[name][0].dtype == torch.bfloat16 else ():
            round_state(buffer)
        torch._foreach_copy_(stored[name], copy.tensors)


def round_stochastically(
    stored: Arrays, copies: dict[str, Copy], offset: int | torch.Tensor
) -> None:
    """Round widened parameters to values of their 16-bit dtype, as `rounding_noise` describes."""
    dropped = DROPPED_BITS[dtype_name(stored[PARAMETER][0].dtype)]
    grads = _copy(stored[GRADIENT], torch.float32)  # A kernel may have clipped the first copy.
    for x, g in zip(copies[PARAMETER].buffers, grads.buffers, strict=True):
        round_bits(x, rounding_noise(g.view(torch.int32), offset) >> (16 - dropped), dropped)


def _copy(xs: Tensors, dtype: torch.dtype) -> Copy:
    if len(xs) == 1 or is_host(xs[0].device):
        return Copy(tensors := [x.to(dtype) for x in xs], tensors)
    # On an accelerator, one kernel fills one buffer.
    shapes = [(len(list(run)), *shape) for shape, run in itertools.groupby(x.shape for x in xs)]
    sizes = [torch.Size(shape).numel() for shape in shapes]
    buffer = xs[0].new_empty([sum(sizes)] if shapes[1:] else shapes[0], dtype=dtype)
    stacks = map(torch.Tensor.view, buffer.split(sizes), shapes) if shapes[1:] else [buffer]
    tensors = [x for stack in stacks for x in stack.unbind()]
    torch._foreach_copy_(tensors, xs)
    return Copy(tensors, [buffer])


def round_bits(x: torch.Tensor, offset: int | torch.Tensor, dropped: int = 16) -> None:
    """Add `offset` to the last `dropped` bits of a temporary's float32 values, and clear them."""
    single = x.float()
    # The bound keeps a NaN with all of its bits set, as CUDA makes them, from wrapping round.
    single.view(torch.int32).clamp_max_(0x7FFF0000).add_(offset).bitwise_and_(-1 << dropped)
    if single is not x:
        x.copy_(single)


def round_floats(x: torch.Tensor, offset: torch.Tensor) -> None:
    """`round_bits` for a compiled kernel, which takes twice as long if it reads floats as integers.

    The float32 values near 2¹⁶x are as far apart as the bfloat16 values near x, so adding that
    and taking it away again rounds. It may take the other neighbour in a tie, within 2⁻¹⁶ below a
    power of 2, and above 2¹¹², where it overflows and the nearest value is stored.
    """
    single = x.float()
    large = single * 2.0**16
    gap = (large + single * (1.01 * 2.0**-8)) - large  # It adds between 1/2 and 3/2 of a gap.
    rounded = (single + gap * (offset * 2.0**-16 - 0.5) + large) - large
    x.copy_(torch.where(rounded == rounded, rounded, single))
