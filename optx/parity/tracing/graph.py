"""A traced JAX function as one flat list of operations, which is easy to rewrite and to run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat2",
)
_PLACEMENTS = ("sharding_constraint", "device_put", "reshard", "propagation_barrier")
"""They change no value, and the check has only the CPU."""


class Node(NamedTuple):
    """One operation. Values are numbered."""

    primitive: Any
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return str(self.primitive.name)


class ValueType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@dataclass
class Graph:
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

    def evaluate(self, arguments: Sequence[Any], same_as: Sequence[int] | None = None) -> list[Any]:
        """Run it. Values that have the same entry in `same_as` are computed once."""
        slot = range(len(self.types)) if same_as is None else same_as
        known = {slot[number]: value for number, value in self.constants.items()}
        known |= {slot[number]: x for number, x in zip(self.inputs, arguments, strict=True)}
        for node in self.nodes:
            if any(slot[number] not in known for number in node.outputs):
                result = node.primitive.bind(*(known[slot[i]] for i in node.inputs), **node.params)
                results = result if node.primitive.multiple_results else [result]
                known.update(zip((slot[i] for i in node.outputs), results, strict=True))
        return [known[slot[number]] for number in self.outputs]


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def inner_jaxprs(params: dict[str, Any]) -> Iterator[Any]:
    """The bodies of a loop, a branch or a call."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else [value])


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """The jaxpr of a function of trees, and the tree of its result's shapes."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jaxpr, shapes


def flatten(jaxpr: Any, *, whole_calls: Collection[str] = ()) -> Graph:
    """Inline a jaxpr's calls and branches, except the jitted functions named in `whole_calls`."""
    graph = Graph()
    graph.inputs = [graph.new_value(var.aval) for var in _open(jaxpr).invars]
    graph.outputs = _inline(graph, jaxpr, graph.inputs, whole_calls)
    return graph


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _inline(
    graph: Graph, jaxpr: Any, arguments: Sequence[int], whole_calls: Collection[str]
) -> list[int]:
    body = _open(jaxpr)
    numbers = dict(zip(body.invars, arguments, strict=True))
    for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        numbers[var] = graph.new_constant(value, var.aval)

    def read(var: Any) -> int:
        is_literal = isinstance(var, core.Literal)
        return graph.new_constant(var.val, var.aval) if is_literal else numbers[var]

    for eqn in body.eqns:
        name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _PLACEMENTS:
            outputs = inputs
        elif name in _CALLS and eqn.params.get("name") not in whole_calls:
            outputs = _inline(graph, next(inner_jaxprs(eqn.params)), inputs, whole_calls)
        elif platforms := eqn.params.get("branches_platforms"):
            on_cpu = next(i for i, names in enumerate(platforms) if not names or "cpu" in names)
            outputs = _inline(graph, eqn.params["branches"][on_cpu], inputs[1:], whole_calls)
        elif name == "cond" and _may_run_every_branch(eqn):
            index, *operands = inputs
            branches = [_inline(graph, b, operands, whole_calls) for b in eqn.params["branches"]]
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
    bodies = map(_open, inner_jaxprs(eqn.params))
    return all(_may_run_every_branch(inner) for body in bodies for inner in body.eqns)
