"""Rewrite a traced Optax chain to compute in float64, since rounding noise hides faults."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optx.parity.arrays import Array
from optx.parity.tracing.graph import Graph, Node, ValueType, flatten, is_jaxpr

_FLOAT64 = np.dtype("float64")
_MOST_RESTORED = 4096
"""A larger constant array is a computed table, not numbers that somebody wrote."""
_GUARD = 1e-5
"""A smaller constant only keeps a division from zero, so its digits do not matter."""


def float_bits(dtype: Any) -> int:
    """The width of a float type. Any other type counts as 64: it does not round."""
    return 8 * dtype.itemsize if jnp.issubdtype(dtype, jnp.floating) else 64


def wide_dtype(dtype: Any) -> Any:
    return _FLOAT64 if float_bits(dtype) < 64 else dtype


class Widener:
    """Widens graphs, and keeps account of what it met.

    Attributes:
        narrowest: The narrowest float that was widened, in bits.
        precision: The narrowest that still has an effect on the result.
    """

    def __init__(self, torch_constants: Callable[[], Collection[float]]) -> None:
        self.narrowest = self.precision = 64
        self._torch_constants = functools.cache(torch_constants)

    def widen(self, graph: Graph) -> Graph:
        self.narrowest = min([self.narrowest, *map(float_bits, {t.dtype for t in graph.types})])
        wide = replace(
            graph,
            types=[ValueType(shape, wide_dtype(dtype)) for shape, dtype in graph.types],
            constants={number: self._constant(x) for number, x in graph.constants.items()},
            nodes=[],
        )
        for node in graph.nodes:
            if node.name == "reduce_precision":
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
            body = self.widen(flatten(value))
            shapes = [jax.ShapeDtypeStruct(*body.types[number]) for number in body.inputs]
            closed = jax.make_jaxpr(lambda *arguments: body.evaluate(arguments))(*shapes)
            return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr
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


def _conversion(source: int, target: int, dtype: Any) -> Node:
    params = {"new_dtype": np.dtype(dtype), "weak_type": False, "sharding": None}
    return Node(jax.lax.convert_element_type_p, params, (source,), (target,))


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
