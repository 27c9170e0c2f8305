"""Parameters that take the same step, and the batches in which their memory is walked."""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from optx.spec.algorithms import Algorithm, Settings, Slot, reach
from optx.spec.algorithms.recording import PARAMETER
from optx.spec.tensors import Form
from optx_torch.parallel import shards

# These count elements. On a CPU, a batch's temporaries should stay in cache. Elsewhere they only
# need a bound, and each batch costs a round of kernel launches.
_CPU_BATCH, _ACCELERATOR_BATCH = 1 << 19, 1 << 26
_COMPILED_BATCH = {"means": 1 << 21, "elements": sys.maxsize}
"""Kernels make no temporaries, but an update should find in cache what its means have just read."""
_TINY = 1 << 13
"""On a CPU, tensors up to this size cost calls rather than memory traffic, and so are stacked."""
_FEWEST_STACKED = 4
_LARGE = 1 << 16
"""From this size a tensor pays for the call of a compiled kernel."""
_WORTH_COMPILING = 1 << 22
"""Compiling takes seconds, which only this many elements in large tensors pay back."""
_HOST = "cpu"

# Until a block this large has been freed, glibc hands each batch's temporaries back to the system,
# and the page faults double a small model's step. The block is never touched.
np.empty(32 * _CPU_BATCH, np.uint8)

Tensors = list[torch.Tensor]
Arrays = dict[str, Tensors]
"""By `PARAMETER`, `GRADIENT` and the names of the slots, one tensor for each parameter."""
Clip = torch.Tensor | None
"""What to multiply gradients by. It stays on the device, so that nothing waits for it."""


def is_host(device: torch.device) -> bool:
    """Whether values can be read without waiting. `meta` stands for an accelerator."""
    return device.type == _HOST


def batch_limit(device: torch.device) -> int:
    """The most elements to make temporaries for at once."""
    return _CPU_BATCH if is_host(device) else _ACCELERATOR_BATCH


def working_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


@dataclass
class Bucket:
    """Parameters that share an algorithm, a step count, a device, dtypes and a sharding.

    A batch is a part of a bucket that is updated in one go.
    """

    algorithm: Algorithm
    h: Settings
    split: shards.Split
    params: list[torch.Tensor]
    arrays: Arrays
    """Local shards, unless the algorithm needs whole tensors.

    If it does not tell the axes apart, they are in the order that the parameter has in memory.
    """
    slots: tuple[tuple[str, Slot], ...]
    """The algorithm's own. A scheduled momentum has its slot even at a step where it is 0."""
    states: list[dict[str, Any]]
    form: Form = "outputs first"
    """How each tensor is made of matrices."""
    overlaps: bool = False
    """Whether its one parameter shares memory with another."""
    is_stacked: bool = False
    """Whether this batch is updated as one stack for each shape in place of its tensors."""
    is_worth_compiling: bool = False
    rounds_stochastically: bool = False
    """Whether 16-bit parameters are, in place of being rounded to the nearest value."""
    scalars: Arrays = field(default_factory=dict)
    """The slots that hold one number, unless the algorithm needs whole tensors."""

    @functools.cached_property
    def device(self) -> torch.device:
        return self.params[0].device

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The dtype to compute in."""
        return working_dtype(self.params[0])

    @functools.cached_property
    def on_host(self) -> bool:
        return is_host(self.device)

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether the algorithm needs whole tensors, and may make arrays of other shapes."""
        return reach(self.algorithm) == "anything"

    @functools.cached_property
    def size(self) -> int:
        """The elements of its parameters that this process has."""
        return sum(map(torch.Tensor.numel, self.arrays[PARAMETER]))

    def placed(self, clip: Clip) -> Clip:
        return None if clip is None else clip.to(self.device, self.dtype)

    def take(self, indices: Sequence[int], **changes: Any) -> "Bucket":
        """A batch of these parameters."""
        params = list(map(self.params.__getitem__, indices))
        arrays, scalars = (
            {name: list(map(xs.__getitem__, indices)) for name, xs in own.items()}
            for own in (self.arrays, self.scalars)
        )
        return replace(self, params=params, arrays=arrays, scalars=scalars, **changes)

    @functools.cached_property
    def counts(self) -> list[int]:
        """The length of each run of parameters that have one shape."""
        return [len(list(run)) for _, run in itertools.groupby(p.shape for p in self.params)]

    def stacks(self, xs: Tensors) -> Tensors:
        """The parameters' tensors as one stack for each shape. A stack of one is a view."""
        rest = iter(xs)
        runs = (list(itertools.islice(rest, count)) for count in self.counts)
        return [torch.stack(run) if len(run) > 1 else run[0][None] for run in runs]

    def unstack(self, stacks: Tensors, xs: Tensors) -> None:
        """Copy what `stacks` made of `xs` back into them."""
        rest, targets, sources = iter(xs), list[torch.Tensor](), list[torch.Tensor]()
        for stack in stacks:
            if len(run := list(itertools.islice(rest, len(stack)))) > 1:
                targets += run
                sources += stack.unbind()
        if targets:
            torch._foreach_copy_(targets, sources)

    def over_shards(self, sums: torch.Tensor, reduction: str) -> torch.Tensor:
        """Each whole parameter's sum or mean, from the sums over this process's shards."""
        totals = shards.total(sums, self.split)
        return totals / self._whole_sizes if reduction.startswith("mean") else totals

    @functools.cached_property
    def _whole_sizes(self) -> torch.Tensor | int:
        sizes = [size or 1 for size in map(torch.Tensor.numel, self.params)]
        if len(set(sizes)) == 1:
            return sizes[0]
        return torch.tensor(sizes, dtype=self.dtype, device="cpu").to(
            self.device, non_blocking=True
        )


def is_tiny(bucket: Bucket, size: int, count: int) -> bool:
    """Whether so many tensors of one shape are quicker to update as a stack."""
    # Statistics of rows and columns add calls, and no memory traffic.
    largest = _TINY * (4 if bucket.is_whole else 1)
    return bucket.on_host and size <= largest and count >= _FEWEST_STACKED


def has_much_to_compile(bucket: Bucket, times: int = 1) -> bool:
    """Whether its large tensors have so many `times` the elements that pay for compiling."""
    if not bucket.on_host or bucket.is_whole:
        return False
    ways, sizes = shards.count(bucket.split), map(torch.Tensor.numel, bucket.params)
    return sum(size for size in sizes if size >= _LARGE * ways) >= times * _WORTH_COMPILING * ways


def batches(bucket: Bucket) -> Iterator[Bucket]:
    """Cut a bucket into batches, in which parameters of one shape are neighbours.

    The cuts go by whole sizes, so that processes with uneven shards make the same collectives.
    """
    by_shape: dict[torch.Size, list[int]] = defaultdict(list)
    for index, p in enumerate(bucket.params):
        by_shape[p.shape].append(index)
    ways = shards.count(bucket.split)
    sizes = {shape: shape.numel() // ways for shape in by_shape}
    limit = batch_limit(bucket.device)

    def runs(shapes: Sequence[torch.Size], most: int) -> Iterator[list[int]]:
        run, total = list[int](), 0
        for shape in shapes:
            for index in by_shape.pop(shape):
                if run and total + sizes[shape] > most:
                    yield run
                    run, total = [], 0
                run.append(index)
                total += sizes[shape]
        yield from filter(None, [run])

    large = [shape for shape, size in sizes.items() if size >= _LARGE]
    if large and has_much_to_compile(bucket):
        for run in runs(large, _COMPILED_BATCH[reach(bucket.algorithm)]):
            yield bucket.take(run, is_worth_compiling=True)
    tiny = [shape for shape, own in by_shape.items() if is_tiny(bucket, sizes[shape], len(own))]
    for run in runs(tiny, limit):
        yield bucket.take(run, is_stacked=True)
    for run in runs(list(by_shape), limit):
        yield bucket.take(run, is_stacked=bucket.is_whole and not bucket.on_host)


def pieces(batch: Bucket) -> Iterator[Bucket]:
    """Cut a batch again if it is too large, as one for the compiler may be.

    Only an elementwise algorithm's tensors are cut through.
    """
    limit = batch_limit(batch.device)
    if batch.size <= limit or batch.is_stacked or reach(batch.algorithm) != "elements":
        yield batch
        return
    for x, *others in zip(*batch.arrays.values(), strict=True):
        rows = max(1, limit * len(x) // max(x.numel(), 1)) if x.ndim else 0
        for views in zip(*(y.split(rows) if rows else [y] for y in (x, *others)), strict=True):
            yield replace(batch, arrays={n: [y] for n, y in zip(batch.arrays, views, strict=True)})
