"""Prove which values of a traced chain stay equal for the whole run, given equal inputs.

This is a compiler's value numbering. Layers that a chain treats alike then cost as much as one,
and a layer that it treats differently at any step keeps values of its own.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optx.parity.tracing.graph import Graph


class Numbering(NamedTuple):
    """A number for each value. Values that share one are equal at every step."""

    init: list[int]
    update: list[int]
    state: list[int]
    """For each leaf of the state, from 0 up in the order in which they first occur."""


def number_chain(init: Graph, update: Graph, leaves: Sequence[Hashable]) -> Numbering:
    """Leaves with the same entry in `leaves` get the same gradients and values.

    `update` takes gradients, state and parameters, and gives updates and state.
    """
    in_init = _number(init, leaves)
    state = dense([in_init[output] for output in init.outputs])
    while True:  # State that starts out equal is assumed to stay so, until a step tells it apart.
        inputs = [
            (kind, key)
            for kind, keys in (("gradient", leaves), ("state", state), ("parameter", leaves))
            for key in keys
        ]
        in_update = _number(update, inputs)
        after = [in_update[output] for output in update.outputs[len(leaves) :]]
        refined = dense(list(zip(state, after, strict=True)))
        if refined == state:
            return Numbering(in_init, in_update, state)
        state = refined


def dense(keys: Sequence[Hashable]) -> list[int]:
    """Number the distinct keys from 0, in the order in which they first occur."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _number(graph: Graph, inputs: Sequence[Hashable]) -> list[int]:
    table: dict[Hashable, int] = {}
    numbers = [-1] * len(graph.types)

    def assign(value: int, *key: Hashable) -> None:
        numbers[value] = table.setdefault(key, len(table))

    for value, key in zip(graph.inputs, inputs, strict=True):
        assign(value, "input", key)
    for value, x in graph.constants.items():
        assign(value, graph.types[value], x.tobytes() if isinstance(x, np.ndarray) else id(x))
    for node in graph.nodes:
        operands = tuple(numbers[value] for value in node.inputs)
        # A callback may give another answer each time.
        settings = id(node) if "callback" in node.name else tuple(map(_key, node.params.items()))
        for position, value in enumerate(node.outputs):
            assign(value, node.primitive, settings, operands, position)
    return numbers


def _key(param: tuple[str, Any]) -> Hashable:
    return param if isinstance(param[1], Hashable) else (param[0], id(param[1]))
