"""Lend a kernel 16-bit arrays as wider ones, and round its results back with Kahan summation."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from optx.spec.algorithms.running import RESIDUE, rounding_offset
from optx_torch.step.buckets import GRADIENT, PARAMETER, Arrays, Bucket


def shape_runs(xs: Sequence[torch.Tensor]) -> Iterator[slice]:
    """The runs of neighbours that have one shape, and so can be stacked."""
    first = 0
    for _, run in itertools.groupby(x.shape for x in xs):
        yield slice(first, first := first + len(list(run)))


def round_state_(x: torch.Tensor, dtype: torch.dtype, t: int) -> torch.Tensor:
    """Round a temporary to the values of bfloat16 without bias, if it is to be stored as that."""
    if dtype == torch.bfloat16:
        single = x.float()
        # The bound keeps a NaN with all of its bits set, as CUDA makes them, from wrapping round.
        bits = single.view(torch.int32).clamp_max_(0x7FFF0000)
        bits.add_(rounding_offset(t)).bitwise_and_(-0x10000)
        if single is not x:
            x.copy_(single)
    return x


@contextlib.contextmanager
def in_working_dtype(bucket: Bucket, arrays: Arrays) -> Iterator[Arrays]:
    """Some of a bucket's arrays in the dtype to compute in, to update in place.

    The parameter includes its Kahan residue.
    """
    dtype, t = bucket.dtype, bucket.h.t
    narrow = [name for name, xs in arrays.items() if xs[0].dtype != dtype]
    if not narrow:
        yield arrays
        return
    copies = (_Copies if bucket.on_host else _Stacks)(arrays, narrow, dtype)
    wide = arrays | copies.wide
    if RESIDUE in arrays:
        torch._foreach_add_(wide[PARAMETER], wide[RESIDUE])
    yield wide
    copies.write_back(t)


@contextlib.contextmanager
def as_one_stack(bucket: Bucket, arrays: Arrays) -> Iterator[Arrays]:
    """`in_working_dtype` for tensors of one shape, with each list lent as a single tensor."""
    stacks = {name: [torch.stack(xs)] for name, xs in arrays.items()}
    with in_working_dtype(bucket, stacks) as wide:
        yield wide
    for name in arrays.keys() - {GRADIENT}:
        torch._foreach_copy_(arrays[name], stacks[name][0].unbind())


class _Copies:
    """One cast for each tensor, which is the quickest on a CPU."""

    def __init__(self, arrays: Arrays, names: Sequence[str], dtype: torch.dtype) -> None:
        self._arrays = arrays
        self.wide = {name: [x.to(dtype) for x in arrays[name]] for name in names}

    def write_back(self, t: int) -> None:
        arrays, wide = self._arrays, self.wide
        for name in wide.keys() - {GRADIENT, RESIDUE}:
            for x in wide[name] if name != PARAMETER else ():
                round_state_(x, arrays[name][0].dtype, t)
            torch._foreach_copy_(arrays[name], wide[name])
        for index, residue in enumerate(arrays.get(RESIDUE, ())):
            exact, rounded = wide[PARAMETER][index], arrays[PARAMETER][index]
            if residue.dtype == exact.dtype:
                torch.sub(exact, rounded, out=residue)
            else:
                residue.copy_(round_state_(exact.sub_(rounded), residue.dtype, t))


class _Stacks:
    """One cast for each shape: on CUDA, a `_foreach` across dtypes runs a kernel per tensor."""

    def __init__(self, arrays: Arrays, names: Sequence[str], dtype: torch.dtype) -> None:
        self._arrays = arrays
        self.wide: Arrays = {name: [] for name in names}
        self._stacks: list[tuple[slice, list[str], torch.Tensor]] = []
        # What is rounded and written back comes first in a stack, so that one slice finds it.
        ordered = sorted(names, key=lambda name: (name != PARAMETER, name in (GRADIENT, RESIDUE)))
        for narrow in dict.fromkeys(arrays[name][0].dtype for name in ordered):
            alike = [name for name in ordered if arrays[name][0].dtype == narrow]
            for run in shape_runs(arrays[PARAMETER]):
                stack = torch.stack([x for name in alike for x in arrays[name][run]]).to(dtype)
                views = iter(stack.unbind())
                for name in alike:
                    self.wide[name] += itertools.islice(views, run.stop - run.start)
                self._stacks.append(
                    (run, [n for n in alike if n not in (GRADIENT, RESIDUE)], stack)
                )

    def write_back(self, t: int) -> None:
        residues, pairs = self._arrays.get(RESIDUE), list[tuple[torch.Tensor, torch.Tensor]]()
        for run, names, stack in self._stacks:
            if not (targets := [x for name in names for x in self._arrays[name][run]]):
                continue
            first_of_state = run.stop - run.start if PARAMETER in names else 0
            if first_of_state < len(targets):
                round_state_(stack[first_of_state : len(targets)], targets[0].dtype, t)
            rounded = (exact := stack[: len(targets)]).to(targets[0].dtype)
            pairs += zip(targets, rounded.unbind(), strict=True)
            if residues and PARAMETER in names:
                lost: Sequence[torch.Tensor] = self.wide[PARAMETER][run]
                exact.sub_(rounded)  # The parameters' views now hold what rounding took.
                if residues[0].dtype != exact.dtype:
                    own = round_state_(exact[: len(lost)], residues[0].dtype, t)
                    lost = own.to(residues[0].dtype).unbind()
                pairs += zip(residues[run], lost, strict=True)
        for dtype in dict.fromkeys(target.dtype for target, _ in pairs):
            into, values = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
            torch._foreach_copy_(into, values)
