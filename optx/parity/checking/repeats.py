"""How often to make the whole runs, for a rule in which a fault shows only by chance.

Under Lion, a gradient that is doubled in one step changes the update only where it flips a sign,
which is in about one element of fifteen. A small tensor may well have none.
"""

import math
from dataclasses import dataclass

from optx.parity.checking.gradients import WHOLE_RUN_KINDS
from optx.parity.checking.runners.jax_side import JaxSide
from optx.parity.checking.space import Representatives
from optx.parity.tracing.graph import Graph, flatten, inner_jaxprs

_ENOUGH_ELEMENTS = 256
"""Of each tensor at each step, over all runs."""
_MOST_UPDATES, _MOST_WORK = 100_000, 2 * 10**7
"""Tensors × steps and elements × steps, over all runs, that take some seconds."""
_THRESHOLDS = ("sign", "max", "min", "clamp", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Repeats:
    count: int = 0
    """How many more times each kind of whole run is made, on other gradients."""
    too_small: tuple[str, ...] = ()
    """The tensors that would need more."""


def plan_repeats(jax: JaxSide, tensors: Representatives, steps: int) -> Repeats:
    """Only JAX is looked at, since a threshold that torch alone has is a plain difference."""
    # Rounding to fewer bits would flip a sign now and then.
    if not jax.chain or jax.precision < 64 or not _has_thresholds(jax.chain.update):
        return Repeats()
    runs = len(WHOLE_RUN_KINDS)
    needed = {n: math.ceil(_ENOUGH_ELEMENTS / (runs * jax.space.count(n))) for n in tensors.of}
    steps_of_one_repeat = runs * steps * jax.micro_steps
    affordable = min(_MOST_UPDATES / len(tensors.slices), _MOST_WORK / tensors.size)
    made = max(1, min(max(needed.values()), int(affordable / steps_of_one_repeat)))
    return Repeats(made - 1, tuple(name for name, own in needed.items() if own > made))


def _has_thresholds(graph: Graph) -> bool:
    """Whether it takes signs or maxima of single elements, or compares them."""
    return any(
        (node.name in _THRESHOLDS and math.prod(graph.types[node.outputs[0]].shape) > 1)
        or any(_has_thresholds(flatten(body)) for body in inner_jaxprs(node.params))
        for node in graph.nodes
    )
