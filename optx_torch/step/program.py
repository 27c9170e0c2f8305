"""An algorithm's recorded operations, rearranged so that they make few passes over memory.

`lists.py` runs the result on lists of tensors, and `compiled.py` compiles it for one tensor.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from optx.spec.algorithms import recording, running
from optx.spec.algorithms.base import Shape
from optx.spec.algorithms.recording import GRADIENT, PARAMETER, Operation, Record
from optx.spec.errors import OptxError
from optx_torch.step.buckets import Bucket
from optx_torch.step.ops import TorchOps

SUMS = ("sum", "sum_of_squares", "mean", "mean_of_squares")
"""The operations that give one number for each tensor. With `_over`, they take some axes."""

_OPS = TorchOps()
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add_scaled": lambda x, y, scale: x + scale * y,
    "addcmul": lambda x, y, z, scale: x + scale * y * z,
    "addcdiv": lambda x, y, z, scale: x + scale * y / z,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "invert": lambda x: ~x if torch.is_tensor(x) else not x,
    "reciprocal": lambda x: x.reciprocal() if torch.is_tensor(x) else 1 / x,
}
"""What the rearranging adds to the methods of `Ops` and Python's operators."""


class Program(NamedTuple):
    """One update. An operation's operands are the places of earlier ones.

    Attributes:
        operations: As in a `Record`.
        steps: The places of those that work on tensors and are needed, in order. With each are
            the operands that nothing needs after it, whose memory it may take.
        inputs: The place of each array as it comes in, by name.
        outputs: The place of the new parameter, and of each new slot.
        scalars: For each slot that holds one number, its place as it comes in and as it goes out.
    """

    operations: tuple[Operation, ...]
    steps: dict[int, set[int]]
    inputs: dict[str, int]
    outputs: dict[str, int]
    scalars: dict[str, tuple[int, int]]

    def read_scalars(self, batch: Bucket) -> dict[int, Any]:
        """By place, a vector with each parameter's number."""
        return {
            place: torch.stack(batch.scalars[name]).to(batch.dtype)
            for name, (place, _) in self.scalars.items()
        }

    def write_scalars(self, batch: Bucket, values: dict[int, Any]) -> None:
        for name, (_, place) in self.scalars.items():
            torch._foreach_copy_(batch.scalars[name], values[place].unbind())

    def only_sums(self) -> "Program":
        """The part that takes the sums over whole tensors. It writes to no input."""
        sums = {f"sum {x}": x for x in self.steps if self.operations[x].name in SUMS}
        return _program(
            self.operations, self.inputs, sums, {*sums.values(), *self.inputs.values()}, {}
        )

    def numbers(self, bucket: Bucket, factor: float = 1.0) -> dict[int, Any]:
        """What follows from the settings and Muon's factor, as Python numbers by place."""
        h, values = bucket.h, dict[int, Any]()
        for place, operation in enumerate(self.operations):
            if operation.name == "constant":
                values[place] = operation.detail
            elif operation.name == "factor":
                values[place] = factor
            elif operation.name == "epsilon":
                values[place] = torch.finfo(bucket.dtype).eps
            elif operation.name == "setting":
                values[place] = getattr(h, operation.detail, None)  # The shape is unused.
            elif operation.name == "bias_correction":
                values[place] = h.bias_correction[operation.detail]
            elif _is_number(operation):
                operands = (running.as_numbers(values[x]) for x in operation.operands)
                values[place] = _function(operation.name)(*operands)
        return values


def program_of(bucket: Bucket) -> Program:
    """That of an algorithm which does the same for every shape."""
    record = record_of(bucket)
    if record is None:
        raise OptxError(
            f"{type(bucket.algorithm).__name__}.update must return the slots "
            f"{[name for name, _ in bucket.slots]} at every value of its scheduled settings"
        )
    return rearranged(record)


def record_of(bucket: Bucket, shape: Shape | None = None) -> Record | None:
    h = bucket.h
    return recording.record(
        bucket.algorithm,
        h.cautious,
        decays=bool(h.weight_decay),
        shape=shape,
        form=bucket.form,
        slots=bucket.slots,
    )


def apply(name: str, operands: Sequence[Any], dtype: torch.dtype) -> Any:
    """One elementwise operation on tensors and numbers, which computes in `dtype`."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    # A mask times a number would be float32, and a plain condition could choose a number.
    if isinstance(operands[0], bool) or not all(x.is_floating_point() for x in tensors):
        operands = [
            x
            if isinstance(x, torch.Tensor)
            else tensors[0].new_full((), x, dtype=torch.bool if isinstance(x, bool) else dtype)
            for x in operands
        ]
    return _function(name)(*operands)


@functools.cache
def _function(name: str) -> Any:
    return _FUNCTIONS.get(name) or getattr(_OPS, name, None) or getattr(operator, name)


def _is_number(operation: Operation) -> bool:
    return not operation.is_array and not operation.depth


def _needed_for(operations: Sequence[Operation], places: Iterable[int]) -> list[int]:
    """These places and all that they are computed from, in order."""
    needed = set(places)
    for place in reversed(range(len(operations))):
        if place in needed:
            needed.update(operations[place].operands)
    return sorted(needed)


@functools.lru_cache(256)
def rearranged(record: Record) -> Program:
    writer, places = _Writer(), list[int]()
    for old in record.operations:
        operands = [places[place] for place in old.operands]
        if old.name in (*recording.REDUCTIONS, "sum_over", "mean_over"):
            places.append(writer.reduce(old, *operands))
        elif old.detail is None and operands:
            places.append(writer.write(old.name, *operands))
        else:
            places.append(writer.note(old._replace(operands=tuple(operands))))
    inputs = {x.detail: place for place, x in enumerate(writer.operations) if x.name == "array"}
    outputs = {name: places[place] for name, place in record.state}
    outputs[PARAMETER] = writer.write("add", inputs[PARAMETER], places[record.result])
    kept, own = list(outputs.values()), enumerate(writer.operations)
    scalars = {x.detail: (place, outputs.pop(x.detail)) for place, x in own if x.name == "scalar"}
    return _program(tuple(writer.operations), inputs, outputs, kept, scalars)


def _program(
    operations: tuple[Operation, ...],
    inputs: dict[str, int],
    outputs: dict[str, int],
    kept: Collection[int],
    scalars: dict[str, tuple[int, int]],
) -> Program:
    needed = _needed_for(operations, [*outputs.values(), *(new for _, new in scalars.values())])
    steps = [x for x in needed if operations[x].operands and not _is_number(operations[x])]
    reads = ((place, step) for step in steps for place in operations[step].operands)
    last_uses = {place: step for place, step in reads if place not in kept}
    spent = {
        step: {x for x in operations[step].operands if last_uses.get(x) == step} for step in steps
    }
    inputs = {name: place for name, place in inputs.items() if place in needed}
    return Program(operations, spent, inputs, outputs, scalars)


class _Writer:
    """Writes operations down in the forms that torch has single kernels for.

    An array comes before a scalar, and scalar factors move outward until an addition takes them.
    """

    def __init__(self) -> None:
        self.operations: list[Operation] = []

    def note(self, operation: Operation) -> int:
        self.operations.append(operation)
        return len(self.operations) - 1

    def _plain(self, name: str, *operands: int) -> int:
        sources = [self.operations[place] for place in operands]
        is_array, depth = any(x.is_array for x in sources), max(x.depth for x in sources)
        return self.note(Operation(name, operands, None, is_array, depth))

    def reduce(self, old: Operation, x: int) -> int:
        """Squares are added up without being stored."""
        name, operands, *_ = self.operations[x]
        kind = old.name.removesuffix("_over")
        if name == "mul" and operands[0] == operands[1]:
            kind, x = f"{kind}_of_squares", operands[0]
        return self.note(old._replace(name=kind + "_over" * old.is_array, operands=(x,)))

    def _constant(self, value: float) -> int:
        return self.note(Operation("constant", (), value))

    def _equals(self, place: int, value: float) -> bool:
        return self.operations[place][:3] == ("constant", (), value)

    def _factored(self, place: int) -> tuple[int, int | None]:
        """An array as another one times a scalar, if it is that."""
        name, operands, *_ = self.operations[place]
        if name == "mul" and not self.operations[operands[1]].is_array:
            return operands[0], operands[1]
        return place, None

    def _divisor(self, place: int) -> int | None:
        """What each tensor's scalar is the reciprocal of, if it is one."""
        name, operands, _, _, depth = self.operations[place]
        return operands[0] if name == "reciprocal" and depth else None

    def write(self, name: str, *operands: int) -> int:
        are_arrays = [self.operations[place].is_array for place in operands]
        x, y = operands[0], operands[-1]
        array, factor = self._factored(x)
        match name, *are_arrays:
            case "add" | "mul" | "maximum" | "minimum", False, True:
                return self.write(name, y, x)
            case "neg", True:
                return self.write("mul", x, self._constant(-1.0))
            case "sub", _, True:
                return self.write("add", x, self.write("neg", y))
            case "truediv", False, True:
                return self.write("mul", self._plain("reciprocal", y), x)
            case "truediv", True, False:
                return self.write("mul", x, self._plain("reciprocal", y))
            case "pow", True, False if self._equals(y, 2):
                return self._plain("mul", x, x)
            case "pow", True, False if self._equals(y, 0.5):
                return self._plain("sqrt", x)
            case "mul", False, False if (divisor := self._divisor(x)) is not None:
                return self._plain("truediv", y, divisor)
            case "mul", True, False if factor is not None:
                return self._plain("mul", array, self.write("mul", factor, y))
            case "truediv", True, True if factor is not None:
                return self._plain("mul", self._plain("truediv", array, y), factor)
            case "add", True, True:
                return self._add(x, y)
            case "muon", True:
                return self._plain("mul", self._plain("muon", x), self.note(Operation("factor")))
        return self._plain(name, *operands)

    def _term(self, place: int) -> tuple[str, tuple[int, ...], int | None]:
        """The kernel that can add an array to another, with the arrays and the number it takes."""
        array, factor = self._factored(place)
        if factor is not None and not _is_number(self.operations[factor]):
            array, factor = place, None
        name, operands, *_ = self.operations[array]
        if name in ("mul", "truediv") and all(self.operations[x].is_array for x in operands):
            return "addcmul" if name == "mul" else "addcdiv", operands, factor
        return "add_scaled", (array,), factor

    def _add(self, x: int, y: int) -> int:
        def passes_saved(place: int) -> int:
            _, arrays, factor = self._term(place)
            return len(arrays) + (factor is not None)

        if passes_saved(x) > passes_saved(y):
            x, y = y, x
        for kept, other in (x, y), (y, x):
            array, factor = self._factored(other)
            is_parameter = self.operations[array].detail == PARAMETER
            if is_parameter and factor is not None and self._equals(factor, 0):
                return kept  # A tensor without decay.
        (old, beta), (kernel, arrays, factor) = self._factored(x), self._term(y)
        if factor is None:
            return self._plain(kernel, x, *arrays, self._constant(1.0))
        name, operands, *_ = self.operations[factor]
        is_average = name == "sub" and self._equals(operands[0], 1) and operands[1] == beta
        # Only of gradients: `lerp` would turn an average of squares that has overflowed into NaN.
        if is_average and [self.operations[place].detail for place in arrays] == [GRADIENT]:
            return self._plain("lerp", old, *arrays, factor)
        return self._plain(kernel, x, *arrays, factor)
