"""Run an algorithm's program on lists of tensors, with one `_foreach` call for each operation."""

import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any

import torch

from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.recording import GRADIENT
from optx.spec.tensors import Form
from optx_torch.step import orthogonal, precision, reductions
from optx_torch.step.buckets import Arrays, Bucket, Clip, Tensors
from optx_torch.step.program import SUMS, Program, apply

_KERNELS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "maximum", "minimum", "lerp", "sign")},
    **{name: name for name in ("addcmul", "addcdiv", "sqrt", "exp", "log", "abs", "reciprocal")},
    "truediv": "div",
    "add_scaled": "add",
}
"""For the operations that have one, the name of the `_foreach` function."""


def update(batch: Bucket, program: Program, numbers: dict[int, Any], clip: Clip) -> None:
    """Update a batch in place."""
    with precision.widened(batch) as arrays:
        next(run(batch, program, numbers, arrays, clip), None)


def sums(batch: Bucket, program: Program, numbers: dict[int, Any], clip: Clip) -> Tensors:
    """The results of `Program.only_sums`, on a batch that has the dtype to compute in."""
    arrays = {name: batch.arrays[name] for name in program.inputs}
    if batch.is_stacked:
        arrays = {name: batch.stacks(xs) for name, xs in arrays.items()}
    next(_evaluate(batch, program, values := dict(numbers), arrays, clip), None)
    return [values[place] for place in program.outputs.values()]


def run(
    batch: Bucket, program: Program, numbers: dict[int, Any], arrays: Arrays, clip: Clip
) -> Generator[Tensors, Tensors, None]:
    """Update in place the arrays that `precision.widened` gave for a batch.

    Muon's program pauses: it yields the matrices to orthogonalise, and is sent the results.
    """
    values = numbers | program.read_scalars(batch)
    yield from _evaluate(batch, program, values, arrays, clip)
    program.write_scalars(batch, values)
    moved = {
        name: values[x] for name, x in program.outputs.items() if values[x] is not arrays[name]
    }
    for name, xs in moved.items():
        if any(xs is arrays[other] for other in moved):  # It lies where another result is to go.
            moved[name] = list(torch._foreach_mul(xs, 1))
    for name, xs in moved.items():
        torch._foreach_copy_(arrays[name], xs)


def _evaluate(
    batch: Bucket, program: Program, values: dict[int, Any], arrays: Arrays, clip: Clip
) -> Generator[Tensors, Tensors, None]:
    """A value is a number, a list of tensors, or a vector with a number for each parameter."""
    values |= {place: arrays[name] for name, place in program.inputs.items()}
    if clip is not None and GRADIENT in program.inputs:
        values[program.inputs[GRADIENT]] = list(torch._foreach_mul(arrays[GRADIENT], clip))
    for place, spent in program.steps.items():
        name, sources, detail, is_array, _ = program.operations[place]
        operands = [values[source] for source in sources]
        for source in spent:
            del values[source]
        if name == "muon":
            values[place] = yield operands.pop()
        elif name in SUMS:
            values[place] = batch.over_shards(_sums(batch, name, operands[0]), name)
        elif name == "orthogonalize":
            values[place] = _orthogonalized(batch, _floats(batch, operands[0]), *detail)
        elif detail:
            values[place] = _over_axes(batch, name, operands[0], detail)
        elif is_array:
            in_place = sources[0] in spent and operands[0] is not arrays.get(GRADIENT)
            values[place] = _elementwise(batch, name, operands, in_place)
        else:
            values[place] = apply(name, operands, batch.dtype)


def _sums(batch: Bucket, name: str, xs: Tensors) -> torch.Tensor:
    """One sum for each parameter, over this process's part of it."""
    if "squares" in name and not batch.is_stacked:
        return reductions.norms(_floats(batch, xs)).square_()
    if batch.on_host and not batch.is_stacked:
        return torch.stack([x.sum(dtype=batch.dtype) for x in xs])
    stacks = [
        x if x.ndim > 1 else x[:, None] for x in (xs if batch.is_stacked else batch.stacks(xs))
    ]
    if "squares" in name:
        norms = (
            torch.linalg.vector_norm(x, dim=[*range(1, x.ndim)]) for x in _floats(batch, stacks)
        )
        return torch.cat(list(norms)).square_()
    return torch.cat([x.sum([*range(1, x.ndim)], dtype=batch.dtype) for x in stacks])


def _over_axes(batch: Bucket, name: str, xs: Tensors, axes: Sequence[int]) -> Tensors:
    xs, dims = _floats(batch, xs), [axis + batch.is_stacked for axis in axes]
    reduce: Any = torch.mean if name.startswith("mean") else torch.sum
    if "squares" not in name:
        return [reduce(x, dims, keepdim=True) for x in xs]
    # A CPU's norm is slow across rows, where the sum of a squared copy is not.
    if batch.on_host and dims != [xs[0].ndim - 1]:
        return [reduce(x * x, dims, keepdim=True) for x in xs]
    results = [torch.linalg.vector_norm(x, dim=dims, keepdim=True) for x in xs]
    torch._foreach_mul_(results, results)
    if name.startswith("mean"):
        torch._foreach_div_(results, [math.prod(x.shape[dim] for dim in dims) for x in xs])
    return results


def _orthogonalized(batch: Bucket, xs: Tensors, iteration: NewtonSchulz, form: Form) -> Tensors:
    stacks = xs if batch.is_stacked else batch.stacks(xs)
    done = [orthogonal.orthogonalize(stack, iteration, form) for stack in stacks]
    return done if batch.is_stacked else [x for stack in done for x in stack.unbind()]


def _floats(batch: Bucket, xs: Tensors) -> Tensors:
    """A comparison's masks as numbers."""
    return xs if xs[0].dtype == batch.dtype else [x.to(batch.dtype) for x in xs]


def _elementwise(batch: Bucket, name: str, operands: list[Any], in_place: bool) -> Tensors:
    # Lists of scalars and masks would make CUDA run tensor by tensor, so there they are stacked.
    can_loop = batch.on_host or batch.is_stacked
    has_kernel = name in _KERNELS and isinstance(operands[0], list)
    for x in operands:
        if isinstance(x, list):
            has_kernel &= x[0].dtype == batch.dtype
        elif isinstance(x, torch.Tensor):
            has_kernel &= can_loop and x.dtype == batch.dtype
    if has_kernel:
        return _call_kernel(batch, name, _broadcast(batch, operands, batch.is_stacked), in_place)
    if not can_loop:
        operands = [batch.stacks(x) if isinstance(x, list) else x for x in operands]
    operands = _broadcast(batch, operands, batch.is_stacked or not can_loop)
    columns = (x if isinstance(x, list) else itertools.repeat(x) for x in operands)
    results = [apply(name, row, batch.dtype) for row in zip(*columns, strict=False)]
    return results if can_loop else [x for stack in results for x in stack.unbind()]


def _broadcast(batch: Bucket, operands: list[Any], is_stacked: bool) -> list[Any]:
    """Turn each vector into a list that goes with the lists of tensors, or of stacks."""

    def beside(vector: torch.Tensor) -> Tensors:
        if not is_stacked:
            return list(vector.unbind())
        stacks = next(x for x in operands if isinstance(x, list))
        parts = zip(vector.split_with_sizes(batch.counts), stacks, strict=True)
        return [part.view(-1, *[1] * (stack.ndim - 1)) for part, stack in parts]

    return [beside(x) if isinstance(x, torch.Tensor) else x for x in operands]


def _call_kernel(batch: Bucket, name: str, operands: list[Any], in_place: bool) -> Tensors:
    first, *others = operands
    if name == "sign":
        return _signs(batch, first, in_place)
    options = {"alpha": float(others.pop())} if name == "add_scaled" else {}
    if others and not isinstance(others[-1], list):
        others[-1] = float(others[-1])
        # A CPU would make a tensor of it for each of them, as `add` still does without `alpha`.
        if batch.on_host and name in ("add", "mul"):
            others[-1] = torch.scalar_tensor(others[-1], dtype=batch.dtype, device="cpu")
            options = {"alpha": 1} if name == "add" else {}
    if in_place and batch.is_whole and sum(map(torch.Tensor.numel, first)) != batch.size:
        # A row's statistic has no room for a matrix.
        lists = (xs for xs in operands if isinstance(xs, list))
        in_place = len({tuple(map(torch.Tensor.size, xs)) for xs in lists}) == 1
    kernel = getattr(torch, f"_foreach_{_KERNELS[name]}{'_' if in_place else ''}")
    made = kernel(first, *others, **options)
    results: Tensors = first if in_place else list(made)
    return results


def _signs(batch: Bucket, xs: Tensors, in_place: bool) -> Tensors:
    """torch's own gives 0 for a NaN. Two factors take even the least subnormal number past 1."""
    largest = torch.finfo(batch.dtype).max
    xs = _call_kernel(batch, "mul", [xs, largest], in_place)
    for name, number in ("mul", largest), ("maximum", -1.0), ("minimum", 1.0):
        _call_kernel(batch, name, [xs, number], in_place=True)
    return xs
