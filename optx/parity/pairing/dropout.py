"""Turn dropout off in both models, and leave everything else in training mode.

Dropout multiplies by a random mask and divides by the chance of keeping an element. With that
chance in place of the mask, the two cancel, however the layer is written.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import torch

from optx.parity.private_jax import RANDOM_BITS, REARRANGEMENTS
from optx.parity.private_torch import TorchDispatchMode
from optx.parity.tracing import Formula, Graph, Node


class WithoutDropout(TorchDispatchMode):
    """On the CPU, each of torch's kinds of dropout fills its mask with `bernoulli_`.

    Attributes:
        rates: Those of the dropout that it has turned off.
        draws: Whether an array of other random numbers was drawn.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rates: set[float] = set()
        self.draws = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.bernoulli_.float and args[0].is_floating_point():
            chance = args[1] if len(args) > 1 else 0.5
            self.rates.add(1 - chance)
            return args[0].fill_(chance)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        # Attention has that tag whether it draws or not, and LayerDrop draws one number regardless.
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        is_array = isinstance(result, torch.Tensor) and result.numel() > 1
        self.draws |= is_array and not torch.equal(before, torch.get_rng_state())
        return result


def without_dropout(graph: Graph) -> tuple[Graph, set[float]]:
    """The graph with dropout turned off, and those of its rates that are constants."""
    numbers = _numbers(graph)
    drawn: set[int] = set()
    chances: dict[int, int] = {}
    nodes, rates = [], set()
    for node in graph.nodes:
        first, output = next(iter(node.inputs), -1), next(iter(node.outputs), -1)
        if node.name == "lt" and first in drawn and _is_dropout(graph, node.inputs[1], numbers):
            chances[output] = chance = node.inputs[1]
            rates |= {1 - numbers[chance]} if chance in numbers else set()
        elif first in chances and node.name == "select_n":
            node = Node(Formula(_mixed), {}, (chances[first], *node.inputs[1:]), node.outputs)
        elif first in chances and graph.types[output].dtype == float:
            filled = functools.partial(jnp.full, graph.types[output].shape)
            node = Node(Formula(filled), {}, (chances[first],), node.outputs)
        elif first in chances and node.name in REARRANGEMENTS:
            chances[output] = chances[first]
        if node.name == RANDOM_BITS or not drawn.isdisjoint(node.inputs):
            drawn.update(node.outputs)
        nodes.append(node)
    return replace(graph, nodes=nodes), rates


def _mixed(chance: Any, dropped: Any, kept: Any) -> Any:
    return (1 - chance) * dropped + chance * kept


def _numbers(graph: Graph) -> dict[int, float]:
    """The values that are scalar constants."""
    found = {i: float(x) for i, x in graph.constants.items() if not x.shape and x.dtype == float}
    for node in graph.nodes:
        if node.name == "convert_element_type" and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    return found


def _is_dropout(graph: Graph, chance: int, numbers: dict[int, float]) -> bool:
    """A mask that nothing makes up for is data, such as the tokens to hide."""
    if chance not in numbers:  # The rates of a scanned stack are computed.
        return not graph.types[chance].shape
    wanted = {"div": numbers[chance], "mul": 1 / numbers[chance] if numbers[chance] else 0}
    return any(
        math.isclose(numbers.get(value, math.nan), wanted[node.name], rel_tol=1e-2)
        for node in graph.nodes
        if node.name in wanted
        for value in node.inputs
    )
