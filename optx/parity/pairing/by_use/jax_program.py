"""The JAX model as a list of steps in float64, each of which says what leaves it uses first."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity import private_jax
from optx.parity.adapters.user_code import failure
from optx.parity.pairing.models import FlaxModel
from optx.parity.tracing import Graph, Node, Widener, flatten, float_bits
from optx.spec.errors import OptxError

_PRODUCTS = ("dot_general", "conv_general_dilated")


class Step(NamedTuple):
    nodes: tuple[Node, ...]
    """One operation, after those that prepare its weights."""
    leaves: tuple[int, ...]
    """Those that no earlier step has used."""
    inputs: tuple[int, ...]
    """The operation's inputs that were computed from earlier steps' leaves."""
    outputs: tuple[int, ...]
    is_layer: bool
    """Whether it multiplies by a weight. However torch is written, it has the same input."""


@dataclass(frozen=True)
class Program:
    graph: Graph
    """Its inputs are the leaves."""
    steps: list[Step]
    """The last has no operation of its own, and its inputs are the outputs."""
    upstream: dict[int, int]
    """For each value, the leaves that it was computed from: one bit for each."""
    scanned: frozenset[int]
    """The leaves that a loop takes one layer at a time."""
    has_16_bit_constants: bool


def trace_model(forward: Callable[[Any], Any], twin: FlaxModel) -> Any:
    """The jaxpr from the leaves to the floating-point outputs."""

    def function(*arrays: Any) -> list[Any]:
        tree = jax.tree.map(_concrete, twin.with_arrays(dict(enumerate(arrays))))
        outputs = (x for x in jax.tree.leaves(forward(tree)) if hasattr(x, "dtype"))
        return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.floating) and x.size]

    try:
        jaxpr = jax.make_jaxpr(function)(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in twin.arrays)
        )
    except Exception as error:
        raise failure("forward's JAX function", "while it was traced", error) from error
    if not jaxpr.out_avals:
        raise OptxError("forward's JAX function must return floating-point arrays")
    return jaxpr


def _concrete(leaf: Any) -> Any:
    """Any random key will do for one that has only a shape."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def make_program(jaxpr: Any, sizes: Collection[int]) -> Program:
    """Keep what leads to the outputs that have one of these sizes."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jaxpr.in_avals]
    unrolled = flatten(
        jax.make_jaxpr(lambda *arrays: _Loop.evaluate(flatten(jaxpr), arrays))(*shapes)
    )
    widener = Widener(tuple)
    with jax.enable_x64():
        graph = widener.widen(_exact(unrolled))
    graph.outputs = [
        x for x, aval in zip(graph.outputs, jaxpr.out_avals, strict=True) if aval.size in sizes
    ]
    steps, upstream = _schedule(graph)
    tables = (x for x in unrolled.constants.values() if x.size > 1 and float_bits(x.dtype) <= 16)
    rounded = widener.precision <= 16 or any(np.any(x % 1) for x in tables)
    return Program(graph, steps, upstream, _scanned(graph), rounded)


class _Loop:
    """Stands in for the `scan` primitive, and writes out every iteration."""

    multiple_results = True

    @staticmethod
    def evaluate(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        nodes = [_Loop.in_place_of(x, graph) if x.name == "scan" else x for x in graph.nodes]
        return replace(graph, nodes=nodes).evaluate(arguments)

    @staticmethod
    def in_place_of(scan: Node, graph: Graph) -> Node:
        """Releases of JAX record a scan's parts differently, but the shapes tell them in all."""
        body = flatten(next(private_jax.inner_jaxprs(scan.params)))

        def unstacked(outer: Sequence[int], inner: Sequence[int]) -> int:
            pairs = zip(outer, inner, strict=True)
            return sum(graph.types[a].shape == body.types[b].shape for a, b in pairs)

        carried = unstacked(scan.outputs, body.outputs)
        fixed = unstacked(scan.inputs, body.inputs) - carried
        steps = private_jax.scan_order(scan.params)
        params = {"body": body, "fixed": fixed, "carried": carried, "steps": steps}
        return scan._replace(primitive=_Loop, params=params)

    @staticmethod
    def bind(*inputs: Any, body: Graph, fixed: int, carried: int, steps: range) -> list[Any]:
        constants, carry, stacks = (
            inputs[:fixed],
            inputs[fixed:][:carried],
            inputs[fixed + carried :],
        )
        results: Sequence[Any] = carry
        rows = {}
        for i in steps:
            layer = [jax.lax.dynamic_index_in_dim(x, i, keepdims=False) for x in stacks]
            results = _Loop.evaluate(body, [*constants, *results[:carried], *layer])
            rows[i] = results[carried:]
        columns = zip(*(rows[i] for i in sorted(rows)), strict=True)
        return [*results[:carried], *map(jnp.stack, columns)]


def _exact(graph: Graph) -> Graph:
    """Widen what only models have: data, which keeps its digits, and complex rotations."""

    def constant(x: Any) -> Any:
        if x.dtype == np.complex64:
            return x.astype(np.complex128)
        return x.astype(np.float64) if x.size > 1 and jnp.issubdtype(x.dtype, jnp.floating) else x

    def param(value: Any) -> Any:
        if isinstance(value, jax.lax.DotAlgorithmPreset | jax.lax.DotAlgorithm):
            return None
        return np.dtype(np.complex128) if value is np.dtype(np.complex64) else value

    return replace(
        graph,
        constants={number: constant(x) for number, x in graph.constants.items()},
        nodes=[x._replace(params={k: param(v) for k, v in x.params.items()}) for x in graph.nodes],
    )


def _scanned(graph: Graph) -> frozenset[int]:
    """The leaves that are indexed by a number, which JAX writes as a slice and a squeeze."""
    source = {value: leaf for leaf, value in enumerate(graph.inputs)}
    slices, scanned = {}, set()
    for node in graph.nodes:
        first = node.inputs[0] if node.inputs else -1
        if node.name in ("slice", "dynamic_slice") and first in source:
            slices[node.outputs[0]] = source[first]
        elif node.name == "squeeze" and first in slices:
            scanned.add(slices[first])
        elif len(node.inputs) == 1 and first in source:
            source |= dict.fromkeys(node.outputs, source[first])
    return frozenset(scanned)


def _needed(graph: Graph) -> list[Node]:
    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _schedule(graph: Graph) -> tuple[list[Step], dict[int, int]]:
    """Put off whatever is computed from one leaf alone until it meets something else."""
    weights = {value: leaf for leaf, value in enumerate(graph.inputs)}
    upstream = {value: 1 << leaf for value, leaf in weights.items()}
    waiting: dict[int, Node] = {}
    used: set[int] = set()
    steps = []

    def prepare(values: Sequence[int]) -> list[Node]:
        nodes = []
        for value in values:
            if node := waiting.pop(value, None):
                nodes += [*prepare(node.inputs), node]
        return nodes

    def add_step(inputs: Sequence[int], *own: Node) -> None:
        leaves = dict.fromkeys(weights[value] for value in inputs if value in weights)
        computed = tuple(value for value in inputs if upstream.get(value) and value not in weights)
        is_layer = not own or (own[0].name in _PRODUCTS and bool(leaves))
        new = tuple(leaf for leaf in leaves if leaf not in used)
        outputs = own[0].outputs if own else ()
        steps.append(Step((*prepare(inputs), *own), new, computed, outputs, is_layer))
        used.update(new)

    for node in _needed(graph):
        bits = 0
        for value in node.inputs:
            bits |= upstream.get(value, 0)
        upstream |= dict.fromkeys(node.outputs, bits)
        leaves = {weights[value] for value in node.inputs if value in weights}
        meets_data = any(
            value not in weights and (upstream.get(value) or np.prod(graph.types[value].shape) > 1)
            for value in node.inputs
        )
        if len(leaves) == 1 and not meets_data:
            weights |= dict.fromkeys(node.outputs, leaves.pop())
            waiting |= dict.fromkeys(node.outputs, node)
        else:
            add_step(node.inputs, node)
    add_step(graph.outputs)
    return steps, upstream
