"""Lend a kernel 16-bit arrays as wider ones, and round its results back with Kahan summation."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from optx.spec.algorithms.running import RESIDUE
from optx_torch.step.buckets import GRADIENT, PARAMETER, Arrays, is_host


def shape_runs(xs: Sequence[torch.Tensor]) -> Iterator[slice]:
    """The runs of neighbours that have one shape, and so can be stacked."""
    first = 0
    for _, run in itertools.groupby(x.shape for x in xs):
        yield slice(first, first := first + len(list(run)))


@contextlib.contextmanager
def in_dtype(arrays: Arrays, dtype: torch.dtype) -> Iterator[Arrays]:
    """The arrays in `dtype`, to update in place. The parameter includes its Kahan residue."""
    narrow = [name for name, xs in arrays.items() if xs[0].dtype != dtype]
    if not narrow:
        yield arrays
        return
    is_cpu = is_host(arrays[PARAMETER][0].device)
    copies = _Copies(arrays, narrow, dtype) if is_cpu else _Stacks(arrays, narrow, dtype)
    wide = arrays | copies.wide
    if RESIDUE in arrays:
        torch._foreach_add_(wide[PARAMETER], wide[RESIDUE])
    yield wide
    copies.write_back()


@contextlib.contextmanager
def as_one_stack(arrays: Arrays, dtype: torch.dtype) -> Iterator[Arrays]:
    """`in_dtype` for tensors of one shape, with each list lent as a single tensor."""
    stacks = {name: [torch.stack(xs)] for name, xs in arrays.items()}
    with in_dtype(stacks, dtype) as wide:
        yield wide
    for name in arrays.keys() - {GRADIENT}:
        torch._foreach_copy_(arrays[name], stacks[name][0].unbind())


class _Copies:
    """One cast for each tensor, which is the quickest on a CPU."""

    def __init__(self, arrays: Arrays, names: Sequence[str], dtype: torch.dtype) -> None:
        self._arrays = arrays
        self.wide = {name: [x.to(dtype) for x in arrays[name]] for name in names}

    def write_back(self) -> None:
        arrays, wide = self._arrays, self.wide
        for name in wide.keys() - {GRADIENT, RESIDUE}:
            torch._foreach_copy_(arrays[name], wide[name])
        for index, residue in enumerate(arrays.get(RESIDUE, ())):
            torch.sub(wide[PARAMETER][index], arrays[PARAMETER][index], out=residue)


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

    def write_back(self) -> None:
        residues, pairs = self._arrays.get(RESIDUE), list[tuple[torch.Tensor, torch.Tensor]]()
        for run, names, stack in self._stacks:
            if not (targets := [x for name in names for x in self._arrays[name][run]]):
                continue
            rounded = (exact := stack[: len(targets)]).to(targets[0].dtype)
            pairs += zip(targets, rounded.unbind(), strict=True)
            if residues and PARAMETER in names:
                lost: Sequence[torch.Tensor] = self.wide[PARAMETER][run]
                exact.sub_(rounded)  # The parameters' views now hold what rounding took.
                if residues[0].dtype != exact.dtype:
                    lost = exact[: len(lost)].to(residues[0].dtype).unbind()
                pairs += zip(residues[run], lost, strict=True)
        for dtype in dict.fromkeys(target.dtype for target, _ in pairs):
            into, values = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
            torch._foreach_copy_(into, values)
