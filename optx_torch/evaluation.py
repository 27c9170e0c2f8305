"""The weights to evaluate: keep their average, and put them in the model for a while."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from optx.spec.algorithms import Algorithm, Settings
from optx.spec.algorithms.recording import PARAMETER
from optx.spec.algorithms.running import AVERAGE, COMPENSATION
from optx_torch.parallel import shards
from optx_torch.state import ParameterState, Stored
from optx_torch.step import precision
from optx_torch.step.buckets import Tensors, batch_limit, working_dtype
from optx_torch.step.ops import TorchOps


def update_averages(states: Iterable[tuple[torch.Tensor, ParameterState]], decay: float) -> None:
    """Move each average toward its parameter, whether or not this step has moved that."""
    alike: dict[tuple[Any, ...], tuple[Tensors, Tensors]] = defaultdict(lambda: ([], []))
    for p, state in states:
        if (average := state.get(AVERAGE)) is not None:
            averages, params = alike[p.device, p.dtype, average.dtype]
            averages.append(shards.local(average, p))
            params.append(shards.local(p, p))
    for (device, _, dtype), (averages, params) in alike.items():
        for part in _parts(params, batch_limit(device)):
            wide, _ = precision.widen({PARAMETER: params[part]}, dtype)
            torch._foreach_lerp_(averages[part], wide[PARAMETER], 1 - decay)


def _parts(xs: Tensors, limit: int) -> Iterator[slice]:
    """Runs of about `limit` elements, which bound the memory that widened copies take."""
    start = total = 0
    for stop, x in enumerate(xs, 1):
        total += x.numel()
        if total >= limit or stop == len(xs):
            yield slice(start, stop)
            start, total = stop, 0


def local_weights(
    algorithm: Algorithm,
    h: Settings,
    p: torch.Tensor,
    state: ParameterState,
    slots: Mapping[str, Stored],
) -> torch.Tensor:
    """This process's part of a parameter's weights to evaluate."""
    if AVERAGE in slots:
        return shards.local(state[AVERAGE], p)
    dtype = working_dtype(p)
    arrays = {name: shards.local(state[x.key], p).to(dtype) for name, x in slots.items()}
    own = shards.local(p, p).to(dtype) + arrays.pop(COMPENSATION, 0)
    ops = TorchOps(dtype=dtype, device=p.device)
    weights: torch.Tensor = algorithm.eval_weights(ops, arrays, own, h)
    return weights


@contextlib.contextmanager
def swapped(params: Sequence[torch.Tensor], weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Have the parameters hold `weights` during the block, and their own bits after it."""
    with torch.no_grad():
        kept = [shards.local(p, p).clone() for p in params]
    try:
        _write(params, weights)
        yield
    finally:
        _write(params, kept)


@torch.no_grad()
def _write(params: Sequence[torch.Tensor], weights: Iterable[torch.Tensor]) -> None:
    for p, x in zip(params, weights, strict=True):
        shards.local(p, p).copy_(x)
    torch.clear_autocast_cache()  # It holds 16-bit copies of the old weights.
