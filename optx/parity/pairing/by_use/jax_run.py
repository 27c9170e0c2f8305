"""Run the JAX model step by step, and look for each value among torch's activations."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array
from optx.parity.pairing.by_use.activations import UNLIKE, Activations, Likeness
from optx.parity.pairing.by_use.jax_program import Program, Step
from optx.parity.tracing import Node

_REARRANGEMENTS = {
    "reshape",
    "transpose",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pad",
    "slice",
    "dynamic_slice",
    "split",
    "gather",
}
"""Their result is as right as their first input, though torch may never compute it."""


class JaxRun:
    """Keeps every value, so that it can go back to any step."""

    def __init__(self, program: Program, activations: Activations) -> None:
        self._program, self._activations = program, activations
        self._values: dict[int, Any] = dict(program.graph.constants)
        self.likeness: dict[int, Likeness] = {}

    def set_leaf(self, leaf: int, array: Array) -> None:
        value = self._program.graph.inputs[leaf]
        self._values[value] = jnp.asarray(array, self._program.graph.types[value].dtype)

    def take(self, step: Step) -> None:
        for node in step.nodes:
            try:
                result = node.primitive.bind(*(self._values[i] for i in node.inputs), **node.params)
            except Exception as error:
                raise failure("forward's JAX function", "in float64 on the CPU", error) from error
            results = result if node.primitive.multiple_results else [result]
            self._values.update(zip(node.outputs, results, strict=True))
        if step.outputs:
            self._compare(step.nodes[-1])

    def _compare(self, node: Node) -> None:
        inherited = UNLIKE
        if node.name in _REARRANGEMENTS:
            inherited = self.likeness.get(node.inputs[0], UNLIKE)
        for value in node.outputs:
            array = self._values[value]
            if self._program.upstream[value]:
                own = self._activations.nearest(np.asarray(array)) if _is_real(array) else UNLIKE
                self.likeness[value] = min(own, inherited)

    def forget(self, values: Iterable[int]) -> None:
        """Free values that are not needed again."""
        for value in values:
            del self._values[value]

    def outputs(self) -> list[Array]:
        return [np.asarray(self._values[value]) for value in self._program.graph.outputs]


def _is_real(array: Any) -> bool:
    return bool(array.dtype == np.float64)
