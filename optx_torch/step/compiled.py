"""Compile an algorithm's program for a CPU, so that a large tensor's memory is walked once.

Clipping, Kahan summation and rounding are inside the kernel. It takes flat arrays, and all scalars
as one vector, so one kernel serves every shape and step. Sums get a kernel of their own that runs
first and stores nothing: computing a value twice is quicker than keeping it for a whole tensor.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from optx.spec.algorithms.recording import GRADIENT, PARAMETER, Operation
from optx.spec.algorithms.running import COMPENSATION
from optx.spec.errors import first_line
from optx.spec.rounding import rounding_offset
from optx_torch.step import inductor, precision
from optx_torch.step.buckets import Bucket, Clip, Tensors
from optx_torch.step.program import SUMS, Program, apply
from optx_torch.step.reductions import Norms

_TYPICAL_SIZE = 1 << 20
"""What a kernel is tuned for. It takes any size from 2."""

_has_failed = False


class _Kernel(NamedTuple):
    """All that a kernel is compiled from.

    Attributes:
        operations: The program's, without the values of its constants.
        outputs: The program's: the arrays that it stores, or the sums that it returns.
        arrays: The name and dtype of each of its arrays.
        scalars: The place of each of its scalars, and whether that is a condition.
        dtype: The dtype to compute in.
        measures: Whether an update returns the sum of the gradient's squares, and so clips nothing.
        rounds_stochastically: As in `Bucket`.
    """

    operations: tuple[Operation, ...]
    outputs: tuple[tuple[str, int], ...]
    arrays: tuple[tuple[str, torch.dtype], ...]
    scalars: tuple[tuple[int, bool], ...]
    dtype: torch.dtype
    measures: bool
    rounds_stochastically: bool

    def run(self, inputs: Tensors) -> Sequence[torch.Tensor]:
        """First comes a vector of the clipping factor, the rounding offset and the scalars."""
        vector, *flats = inputs
        clip, offset, *scalars = vector.unbind()
        stored = {name: [x] for (name, _), x in zip(self.arrays, flats, strict=True)}
        wide, copies = precision.widen(stored, self.dtype, self.rounds_stochastically)
        given = zip(self.scalars, scalars, strict=True)
        values = {place: x != 0 if is_condition else x for (place, is_condition), x in given}

        def value(place: int) -> torch.Tensor:
            if place not in values:
                name, sources, detail, *_ = self.operations[place]
                operands = list(map(value, sources))
                if name == "array":
                    (x,), is_clipped = wide[detail], detail == GRADIENT and not self.measures
                    values[place] = x * clip if is_clipped else x
                elif name in SUMS:
                    terms = operands[0].square() if "squares" in name else operands[0]
                    values[place] = terms.sum(dtype=torch.float64).to(self.dtype)
                else:
                    values[place] = apply(name, operands, self.dtype)
            return values[place]

        results = {name: value(place) for name, place in self.outputs}
        if PARAMETER not in results:
            return list(results.values())
        for name, place in self.outputs:
            # It may be stored over. The compiler drops a `clone`, and would read the new value.
            if self.operations[place].name == "array":
                results[name] = results[name] * 1
        squares = wide[GRADIENT][0].square()
        # The sum joins the update's loop only if it seems to depend on the update.
        squares = torch.where(results[PARAMETER] > 0, squares, squares)
        for name, x in results.items():
            wide[name][0].copy_(x)
        if self.rounds_stochastically:
            precision.round_stochastically(stored, copies, offset.int())
        precision.narrow(stored, wide, copies, offset.int(), is_compiled=True)
        return [squares.sum()] if self.measures else []


@functools.cache
def _compile(kernel: _Kernel, threads: int) -> inductor.Function:
    """The number of threads is built into a kernel. `_Kernel` and `applies` say all else."""
    vector = torch.empty(2 + len(kernel.scalars), dtype=kernel.dtype)
    flats = [torch.empty(_TYPICAL_SIZE, dtype=dtype) for _, dtype in kernel.arrays]
    return inductor.compile_for_any_size(kernel.run, [vector, *flats])


def applies(batch: Bucket) -> bool:
    tensors = [x for xs in batch.arrays.values() for x in xs]
    return (
        batch.is_worth_compiling
        and inductor.is_available()
        and not _has_failed
        and not torch.overrides.has_torch_function(tensors)
        and all(map(torch.Tensor.is_contiguous, tensors))
    )


def update(
    batch: Bucket, program: Program, numbers: dict[int, Any], clip: Clip, norms: Norms | None
) -> None:
    """Update a batch in place, with one call for each tensor and one more for its sums.

    If `norms` is given, it gains the norm of each gradient, which then need not be read again.
    """
    values, measuring = numbers | program.read_scalars(batch), program.only_sums()
    if measuring.outputs:
        values |= zip(
            measuring.outputs.values(), sums(batch, measuring, numbers, clip), strict=True
        )
    for place in program.steps:
        name, sources, _, is_array, _ = program.operations[place]
        if not is_array and place not in values:
            values[place] = apply(name, [values[source] for source in sources], batch.dtype)
    results = _launch(batch, program, values, clip, measures=norms is not None)
    program.write_scalars(batch, values)
    torch.autograd.graph.increment_version(batch.arrays[PARAMETER])
    if norms is not None:
        roots = torch.stack([squares for (squares,) in results]).sqrt()
        norms.update(zip(batch.params, roots.unbind(), strict=True))


def sums(batch: Bucket, program: Program, numbers: dict[int, Any], clip: Clip) -> Tensors:
    """The results of `Program.only_sums`."""
    columns = zip(*_launch(batch, program, numbers, clip), strict=True)
    names = (program.operations[place].name for place in program.outputs.values())
    return list(map(batch.over_shards, map(torch.stack, columns), names))


def _launch(
    batch: Bucket, program: Program, values: dict[int, Any], clip: Clip, *, measures: bool = False
) -> list[Sequence[torch.Tensor]]:
    """Call the program's kernel once for each parameter."""
    steps = (program.operations[place] for place in program.steps)
    read = sorted({x for step in steps if step.is_array for x in step.operands if x in values})
    arrays = batch.arrays
    if PARAMETER not in program.outputs and COMPENSATION not in arrays:  # Each argument costs time.
        arrays = {name: arrays[name] for name in program.inputs}
    kernel = _Kernel(
        tuple(x._replace(detail=None) if x.name == "constant" else x for x in program.operations),
        tuple(program.outputs.items()),
        tuple((name, xs[0].dtype) for name, xs in arrays.items()),
        tuple((place, _is_condition(values[place])) for place in read),
        batch.dtype,
        measures,
        batch.rounds_stochastically,
    )
    given = [
        1.0 if clip is None else clip.item(),
        rounding_offset(batch.h.t),
        *map(values.get, read),
    ]
    columns = [x.tolist() if torch.is_tensor(x) else [x] * len(batch.params) for x in given]
    vectors = torch.from_numpy(np.array(columns).T.copy()).to(batch.dtype).unbind()
    flats = (map(torch.Tensor.ravel, xs) for xs in arrays.values())
    return _call(kernel, list(zip(vectors, *flats, strict=True)))


def _is_condition(x: Any) -> bool:
    return isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool


def _call(kernel: _Kernel, calls: Sequence[Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
    """If compiling fails, this batch is finished uncompiled, and later ones run on lists."""
    global _has_failed
    results = []
    if not _has_failed:
        try:
            function = _compile(kernel, torch.get_num_threads())
            for inputs in calls:  # A shard may have fewer elements than a kernel takes.
                results.append((function if inputs[1].numel() > 1 else kernel.run)(list(inputs)))
        except Exception as error:  # No C++ compiler, most often.
            warnings.warn(
                f"compiling the step failed ({type(error).__name__}: {first_line(error)}), so the "
                "optimizer goes on with the same results, but more slowly",
                stacklevel=2,
            )
            _has_failed = True
    return results + [kernel.run(list(inputs)) for inputs in calls[len(results) :]]
