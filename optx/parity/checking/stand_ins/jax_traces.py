"""Read a traced Optax chain's operations, and run a chain traced at real sizes on stand-ins."""

import math
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from optx.parity.checking.runners.chain import TracedChain
from optx.parity.checking.stand_ins.shapes import Lengths
from optx.parity.checking.stand_ins.traces import Operation, Trace, sums_updates
from optx.parity.tracing.graph import Graph, Node, ValueType, flatten, inner_jaxprs

OUR_CALLS = ("optx_step", "optx_global_norm")
"""These functions of `optx.transforms` arrange their work by size, but not their mathematics."""

_SHAPE_AGNOSTIC = ("transpose", "squeeze", "stack", "concatenate")
_SCALING = ("mul", "div", "sqrt", "rsqrt", "convert_element_type")
_MOST_LISTED = 64


def chain_traces(chain: TracedChain, whole_calls: Collection[str] = OUR_CALLS) -> list[Trace]:
    """The operations of the chain's `init`, and those of its `update`."""
    init, update = (flatten(jaxpr, whole_calls=whole_calls) for jaxpr in chain.jaxprs)
    leaves, traces = len(init.inputs), [Trace(), Trace()]
    for graph, trace in zip((init, update), traces, strict=True):
        _record(graph, trace, whole_calls)
    state = zip(update.inputs[leaves:-leaves], update.outputs[leaves:], strict=True)
    traces[1].carried = {(0, before): (0, after) for before, after in state}
    traces[1].gradients = {(0, value) for value in update.inputs[:leaves]}
    return traces


def _record(graph: Graph, trace: Trace, whole_calls: Collection[str], scope: int = 0) -> None:
    def named(values: Collection[int]) -> tuple[Hashable, ...]:
        return tuple((scope, value) for value in values)

    numbers = {value: _numbers(x) for value, x in graph.constants.items()}
    trace.scalars.update(named([i for i, t in enumerate(graph.types) if math.prod(t.shape) == 1]))
    trace.literals |= {(scope, i): max(map(abs, own), default=0) for i, own in numbers.items()}
    for node in graph.nodes:
        is_ours = node.params.get("name") in whole_calls
        constants = [x for value in node.inputs for x in numbers.get(value, ())]
        constants += [float(node.params[key]) for key in ("y", "length") if key in node.params]
        name = node.params["name"] if is_ours else node.name
        trace.operations.append(
            Operation(name, named(node.inputs), named(node.outputs), tuple(constants))
        )
        for body in () if is_ours else inner_jaxprs(node.params):
            inner = flatten(body, whole_calls=whole_calls)
            _record(inner, trace, whole_calls, len(trace.operations))
    trace.operations.append(
        Operation(
            "return",
            named(graph.outputs),
            (),
            tuple(x for value in graph.outputs for x in numbers.get(value, ())),
        )
    )


def _numbers(constant: Any) -> list[float]:
    if not isinstance(constant, np.ndarray):  # A random key.
        return []
    x = np.real(constant).astype(float).ravel()
    return list(x if x.size <= _MOST_LISTED else (x.min(), x.max(), x.mean(), x.size))


def resized(chain: TracedChain, lengths: Lengths) -> TracedChain | None:
    """The very chain that was traced at the real sizes, on tensors of other lengths.

    Its masks, labels and constants are then the real ones. That is possible only if it is
    elementwise apart from norms of the gradients; otherwise the result is `None`.
    """
    if sums_updates(chain_traces(chain, whole_calls=())[1]):
        return None
    init, update = (_resized(graph, lengths) for graph in (chain.init, chain.update))
    return replace(chain, init=init, update=update) if init and update else None


def _resized(graph: Graph, lengths: Lengths) -> Graph | None:
    def small(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(lengths.get(n, n) for n in shape)

    if any(small(x.shape) != x.shape for x in graph.constants.values()) or _takes_a_mean(graph):
        return None
    nodes = []
    for node in graph.nodes:
        shapes = [graph.types[value].shape for value in (*node.inputs, *node.outputs)]
        if node.name == "broadcast_in_dim":
            node = node._replace(params=node.params | {"shape": small(shapes[-1])})
        elif any(small(shape) != shape for shape in shapes) and not _fits_any_size(node, shapes):
            return None
        nodes.append(node)
    types = [ValueType(small(shape), dtype) for shape, dtype in graph.types]
    result = replace(graph, types=types, nodes=nodes)
    arguments = [jax.ShapeDtypeStruct(*types[value]) for value in graph.inputs]
    try:
        outputs = jax.eval_shape(result.evaluate, arguments)
    except (TypeError, ValueError):  # One length had two meanings.
        return None
    return result if [x.shape for x in outputs] == [types[i].shape for i in graph.outputs] else None


def _fits_any_size(node: Node, shapes: list[tuple[int, ...]]) -> bool:
    if any(inner_jaxprs(node.params)) or "callback" in node.name:
        return False
    if node.name in _SHAPE_AGNOSTIC or node.name.startswith("reduce_"):
        return True
    along_an_axis = not node.params.keys().isdisjoint(("axis", "dimension", "dimension_numbers"))
    keeps_shape = shapes[-1] in shapes[: len(node.inputs)] and node.name != "reshape"
    return keeps_shape and not along_an_axis


def _takes_a_mean(graph: Graph) -> bool:
    """Whether the number of terms of a sum, or a root or inverse of it, is among the constants."""
    counts = {
        math.prod(graph.types[node.inputs[0]].shape[axis] for axis in node.params["axes"])
        for node in graph.nodes
        if node.name == "reduce_sum"
    }
    related = np.array([n**power for n in counts if n > 1 for power in (-1, -0.5, 0.5, 1)])
    scaling = (value for node in graph.nodes if node.name in _SCALING for value in node.inputs)
    factors = {
        x for value in scaling if value in graph.constants for x in _numbers(graph.constants[value])
    }
    return any(np.isclose(related, factor, atol=0).any() for factor in factors)
