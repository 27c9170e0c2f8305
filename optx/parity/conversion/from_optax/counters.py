"""Tell from a chain's trace whether anything in it may follow a schedule."""

import numpy as np

from optx.parity.checking.jax_side import TracedChain

_COUNTING = ("add", "sub", "convert_element_type", "select_n")
_SATURATION = np.iinfo(np.int32).max
"""Optax compares its counters with this, to keep them from overflowing."""


def may_have_a_schedule(chain: TracedChain | None) -> bool:
    """Whether a scalar of the state is used for more than counting, and for powers such as βᵗ."""
    if chain is None:
        return True
    graph, leaves = chain.update, len(chain.init.inputs)
    counters = {value for value in graph.inputs[leaves:-leaves] if not graph.types[value].shape}
    for node in graph.nodes:
        if counters.isdisjoint(node.inputs) or node.name == "pow":
            continue
        limit = graph.constants.get(node.inputs[-1], 0)
        if node.name in _COUNTING:
            counters.update(node.outputs)
        elif node.name != "lt" or np.any(limit < _SATURATION):
            return True
    return False
