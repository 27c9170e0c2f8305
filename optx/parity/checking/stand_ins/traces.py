"""What an optimizer does, as a list of operations, and how that depends on the tensors' sizes.

Operations carry the names of JAX's primitives or of torch's ATen operators.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

ShapePairs = Collection[tuple[tuple[int, ...], tuple[int, ...]]]
"""Real shapes, each with its stand-in's."""

_SUMS = {
    *("reduce_sum", "dot_general", "cumsum", "optx_global_norm"),
    *("sum", "nansum", "norm", "linalg_vector_norm", "dot", "vdot", "trace"),
    *("mv", "mm", "bmm", "addmm", "baddbmm"),
}
_GROW_WITH_THEIR_OPERANDS = _SUMS | {
    *("add", "add_any", "sub", "neg", "mul", "div", "abs", "square", "sqrt", "integer_pow", "real"),
    *("select_n", "convert_element_type", "stop_gradient", "broadcast_in_dim", "conj", "copy"),
    *("stack", "concatenate", "reshape", "squeeze", "transpose"),
    *("lerp", "addcmul", "pow", "clone", "detach", "_to_copy", "view", "cat", "t", "permute"),
}
_COMPARISONS = {"lt", "le", "gt", "ge"}
_BOUNDS = {"min", "max", "minimum", "maximum", "clamp", "clamp_min", "clamp_max"}
READ_VALUE = "_local_scalar_dense"
_GUARD = 1e-5
"""A smaller threshold only keeps a division from zero."""
_POWERS = (-1, -0.5, 0, 0.5, 1)
_MOST_AXES = 5
_SAME_CONSTANT = 1e-6


class Operation(NamedTuple):
    name: str
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    constants: tuple[float, ...]


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    gradients: set[Hashable] = field(default_factory=set)
    scalars: set[Hashable] = field(default_factory=set)
    literals: dict[Hashable, float] = field(default_factory=dict)
    """The values that are constants, and the size of each."""
    carried: dict[Hashable, Hashable] = field(default_factory=dict)
    """For each array of state that comes in, the one that goes out."""


def sized_operations(real: Trace, small: Trace, shapes: ShapePairs) -> list[bool] | None:
    """For each operation, whether it has a constant that follows from a tensor's shape.

    That is a product of powers of its lengths, as a mean's divisor and Muon's factor are. `None`
    means that the traces differ in more than such constants.
    """
    if len(real.operations) != len(small.operations):
        return None
    ratios, sized = _shape_ratios(shapes), []
    for a, b in zip(real.operations, small.operations, strict=True):
        if (a.name, a.inputs, len(a.constants)) != (b.name, b.inputs, len(b.constants)):
            return None
        changed = [
            (x, y)
            for x, y in zip(a.constants, b.constants, strict=True)
            if x != y and not (math.isnan(x) and math.isnan(y))
        ]
        if not all(y and np.isclose(ratios, x / y, _SAME_CONSTANT, 0).any() for x, y in changed):
            return None
        sized.append(bool(changed))
    return sized


def _shape_ratios(shapes: ShapePairs) -> list[float]:
    ratios: set[float] = set()
    for real, small in shapes:
        axes = [a / b for a, b in zip(real, small, strict=True) if a != b][:_MOST_AXES]
        for powers in itertools.product(_POWERS, repeat=len(axes)):
            ratios.add(math.prod(map(pow, axes, powers)))
    return list(ratios)


def _sums_of_updates(trace: Trace) -> list[bool]:
    """For each operation, whether it adds up elements whose size the gradients do not set.

    The check sets the gradients' norm, so a sum over them is as large on stand-ins as it really
    is. A sum over Adam's updates or over parameters is far smaller there.
    """
    state = set(trace.carried)
    while True:
        following, found = trace.gradients | state | set(trace.literals), []
        for name, inputs, outputs, _ in trace.operations:
            arrays = [value for value in inputs if value not in trace.scalars]
            follows = following.issuperset(arrays)
            found.append(name in _SUMS and not follows)
            divides = name == "div" and len(inputs) > 1 and inputs[-1] in arrays
            if not arrays or (follows and name in _GROW_WITH_THEIR_OPERANDS and not divides):
                following.update(outputs)
            else:
                following.difference_update(outputs)
        still = {value for value in state if trace.carried[value] in following}
        if still == state:
            return found
        state = still


def sums_updates(trace: Trace) -> bool:
    return any(_sums_of_updates(trace))


def has_threshold_on_a_sum(trace: Trace, sized: Sequence[bool]) -> bool:
    """Whether it compares a number with a sum that grows with the tensor, as clipping updates does.

    Real tensors may cross such a threshold where stand-ins never do. A mean or a ratio of two sums
    does not grow.
    """
    growing: set[Hashable] = set()
    sizes: set[Hashable] = set()
    literals = dict(trace.literals)
    for operation, is_sum, has_size in zip(
        trace.operations, _sums_of_updates(trace), sized, strict=True
    ):
        name, inputs, outputs, constants = operation
        grown = [value for value in inputs if value in growing]
        others = [literals.get(value, math.inf) for value in inputs if value not in growing]
        largest = max(map(abs, (*others, *constants)), default=0.0)
        if grown and (name == READ_VALUE or (name in _COMPARISONS | _BOUNDS and largest > _GUARD)):
            return True
        has_size = has_size or not sizes.isdisjoint(inputs)
        cancels = name in ("mul", "div") and (has_size or (name == "div" and len(grown) == 2))
        growing.difference_update(outputs)
        if is_sum or (grown and not cancels and name not in {*_COMPARISONS, "eq", "ne"}):
            growing.update(outputs)
        for value in outputs:
            literals.pop(value, None)
        if not grown and largest < math.inf:
            literals |= dict.fromkeys(outputs, largest)
            sizes.update(outputs if has_size else ())
    return False
