"""A traced JAX function as one flat list of operations, which is easy to rewrite and to run.

`flatten` makes the list from a jaxpr. `Widener` rewrites it to compute in float64, since rounding
noise hides faults.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity import private_jax
from optx.parity.arrays import Array
from optx.parity.private_jax import inner_jaxprs, is_jaxpr, opened
from optx.transforms.rounding import round_with_offset

ROUNDINGS = (private_jax.source_of(round_with_offset),)
"""Calls that only round their first input. `Widener` takes them out of a graph that kept them."""
_FLOAT64 = np.dtype("float64")
_MOST_RESTORED = 4096
"""A larger constant array is a computed table, not numbers that somebody wrote."""
_GUARD = 1e-5
"""A smaller constant only keeps a division from zero, so its digits do not matter."""


class Node(NamedTuple):
    """One operation. Values are numbered."""

    primitive: Any
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    def apply(self, inputs: Iterable[Any]) -> Sequence[Any]:
        """The values of the outputs, from those of the inputs."""
        result = self.primitive.bind(*inputs, **self.params)
        return result if self.primitive.multiple_results else [result]


class Formula(NamedTuple):
    """A function of arrays, which a node may have in place of a primitive."""

    bind: Callable[..., Any]
    name: str = "formula"
    multiple_results: bool = False


class ValueType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@dataclass
class Graph:
    """A function as a list of nodes. A value's number is its place in `types`."""

    types: list[ValueType] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)

    def new_value(self, like: Any) -> int:
        self.types.append(ValueType(tuple(like.shape), like.dtype))
        return len(self.types) - 1

    def new_constant(self, value: Any, like: Any) -> int:
        number = self.new_value(like)
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.extended)
        self.constants[number] = value if is_key else np.asarray(value, like.dtype)
        return number

    def needed_for(self, values: Iterable[int]) -> list[Node]:
        """The nodes that these values are computed by, in order."""
        wanted, nodes = set(values), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]

    def evaluate(self, arguments: Sequence[Any], same_as: Sequence[int] | None = None) -> list[Any]:
        """Run it. Values that have the same entry in `same_as` are computed once."""
        slot = range(len(self.types)) if same_as is None else same_as
        known = {slot[number]: value for number, value in self.constants.items()}
        known |= {slot[number]: x for number, x in zip(self.inputs, arguments, strict=True)}
        for node in self.nodes:
            if any(slot[number] not in known for number in node.outputs):
                results = node.apply(known[slot[i]] for i in node.inputs)
                known.update(zip((slot[i] for i in node.outputs), results, strict=True))
        return [known[slot[number]] for number in self.outputs]


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """The jaxpr of a function of trees, and the tree of its result's shapes."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jaxpr, shapes


def flatten(jaxpr: Any, *, whole_calls: Collection[str] = ()) -> Graph:
    """Inline a jaxpr's calls and branches, except the jitted functions named in `whole_calls`."""
    graph = Graph()
    graph.inputs = [graph.new_value(var.aval) for var in opened(jaxpr)[0].invars]
    graph.outputs = _inline(graph, jaxpr, graph.inputs, whole_calls)
    return graph


def _inline(
    graph: Graph, jaxpr: Any, arguments: Sequence[int], whole_calls: Collection[str]
) -> list[int]:
    body, constants = opened(jaxpr)
    numbers = dict(zip(body.invars, arguments, strict=True))
    for var, value in zip(body.constvars, constants, strict=True):
        numbers[var] = graph.new_constant(value, var.aval)

    def read(var: Any) -> int:
        is_literal = private_jax.is_literal(var)
        return graph.new_constant(var.val, var.aval) if is_literal else numbers[var]

    for eqn in body.eqns:
        name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
        if name in private_jax.PLACEMENTS:  # Everything runs on the CPU.
            outputs = inputs
        elif name in private_jax.CALLS and not private_jax.is_call_of(eqn.params, whole_calls):
            outputs = _inline(graph, next(inner_jaxprs(eqn.params)), inputs, whole_calls)
        elif (on_cpu := private_jax.cpu_branch(eqn.params)) is not None:
            outputs = _inline(graph, on_cpu, inputs[1:], whole_calls)
        elif name == "cond" and _may_run_every_branch(eqn):
            index, *operands = inputs
            branches = [_inline(graph, b, operands, whole_calls) for b in inner_jaxprs(eqn.params)]
            outputs = [graph.new_value(var.aval) for var in eqn.outvars]
            for output, *cases in zip(outputs, *branches, strict=True):
                graph.nodes.append(Node(jax.lax.select_n_p, {}, (index, *cases), (output,)))
        else:
            outputs = [graph.new_value(var.aval) for var in eqn.outvars]
            graph.nodes.append(Node(eqn.primitive, eqn.params, tuple(inputs), tuple(outputs)))
        numbers.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, body.outvars))


def _may_run_every_branch(eqn: Any) -> bool:
    """Whether an untaken branch can do no harm. Selecting keeps each tensor's work apart."""
    name = eqn.primitive.name
    if eqn.effects or name == "while" or "callback" in name:
        return False
    bodies = (opened(body)[0] for body in inner_jaxprs(eqn.params))
    return all(_may_run_every_branch(inner) for body in bodies for inner in body.eqns)


def float_bits(dtype: Any) -> int:
    """The width of a float type. Any other type counts as 64: it does not round."""
    return 8 * dtype.itemsize if jnp.issubdtype(dtype, jnp.floating) else 64


def wide_dtype(dtype: Any) -> Any:
    """float64 for a narrower float, and any other type as it is."""
    return _FLOAT64 if float_bits(dtype) < 64 else dtype


class Widener:
    """Widens graphs, and keeps account of what it met.

    Args:
        torch_constants: Gives the numbers that torch's side uses. It is called only if a constant
            was rounded to 16 bits, to find the number that was written.

    Attributes:
        narrowest: The narrowest float that was widened, in bits.
        precision: The narrowest that still has an effect on the result.
    """

    def __init__(self, torch_constants: Callable[[], Collection[float]]) -> None:
        self.narrowest = self.precision = 64
        self._torch_constants = functools.cache(torch_constants)

    def widen(self, graph: Graph) -> Graph:
        """The same operations with every float in float64, and without those that only round."""
        self.narrowest = min([self.narrowest, *map(float_bits, {t.dtype for t in graph.types})])
        wide = replace(
            graph,
            types=[ValueType(shape, wide_dtype(dtype)) for shape, dtype in graph.types],
            constants={number: self._constant(x) for number, x in graph.constants.items()},
            nodes=[],
        )
        for node in graph.nodes:
            if node.name == "reduce_precision" or private_jax.is_call_of(node.params, ROUNDINGS):
                self.narrowest = min(self.narrowest, 16)
                wide.nodes.append(_conversion(node.inputs[0], node.outputs[0], _FLOAT64))
            elif node.name == "bitcast_convert_type" or "callback" in node.name:
                dtypes = (graph.types[i].dtype for i in (*node.inputs, *node.outputs))
                self.precision = min([self.precision, *map(float_bits, dtypes)])
                _append_as_traced(wide, graph, node)
            else:
                params = {key: self._param(value) for key, value in node.params.items()}
                wide.nodes.append(node._replace(params=params))
        return wide

    def _param(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return wide_dtype(value)
        if is_jaxpr(value):
            body = self.widen(flatten(value, whole_calls=ROUNDINGS))
            shapes = [jax.ShapeDtypeStruct(*body.types[number]) for number in body.inputs]
            closed = jax.make_jaxpr(lambda *arguments: body.evaluate(arguments))(*shapes)
            return private_jax.closed_like(closed, value)
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            return getattr(type(value), "_make", tuple)(map(self._param, value))
        return value

    def _constant(self, x: Any) -> Any:
        if float_bits(x.dtype) == 64:
            return x
        if x.size > _MOST_RESTORED:
            return x.astype(_FLOAT64)
        written: Array = np.array([self._as_written(float(v), x.dtype) for v in x.flat])
        return written.reshape(x.shape)

    def _as_written(self, value: float, dtype: Any) -> float:
        """The number that the user wrote, before tracing rounded it to `dtype`."""
        if not math.isfinite(value) or value.is_integer():
            return value

        def rounds_to_it(candidate: float) -> bool:
            return float(dtype.type(candidate)) == value

        if float_bits(dtype) <= 16 and abs(value) > _GUARD:
            # Three digits do not tell 3.4445 from 3.44, but the torch side may have the number.
            known = [math.copysign(c, value) for x in self._torch_constants() for c in (x, 1 - x)]
            if matches := list(filter(rounds_to_it, known)):
                return min(matches, key=lambda c: len(f"{c:.12g}"))
            if math.frexp(abs(value))[0] == 0.5:
                return value
            self.precision = 16
        return next(filter(rounds_to_it, (float(f"{value:.{n}g}") for n in range(1, 18))))


def _conversion(operand: int, result: int, dtype: Any) -> Node:
    params = private_jax.conversion_params(dtype)
    return Node(jax.lax.convert_element_type_p, params, (operand,), (result,))


def _append_as_traced(wide: Graph, graph: Graph, node: Node) -> None:
    """Keep an operation whose meaning rests on its dtypes, between conversions."""
    narrow = {
        number: wide.new_value(graph.types[number])
        for number in (*node.inputs, *node.outputs)
        if float_bits(graph.types[number].dtype) < 64
    }
    wide.nodes += [
        _conversion(i, narrow[i], graph.types[i].dtype) for i in narrow if i in node.inputs
    ]
    inputs, outputs = (tuple(narrow.get(i, i) for i in ids) for ids in (node.inputs, node.outputs))
    wide.nodes.append(node._replace(inputs=inputs, outputs=outputs))
    wide.nodes += [_conversion(narrow[i], i, _FLOAT64) for i in node.outputs if i in narrow]
