"""Trace the user's JAX function: its loss, the state that it leaves, and its gradients."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.parity.pairing.jax_run import trace_model
from optx.parity.pairing.models import FlaxModel
from optx.parity.tracing import Graph
from optx.spec.errors import OptxError
from optx.spec.layout.blocks import Leaf
from optx.transforms import trees


class TracedLoss(NamedTuple):
    loss: Graph
    updated: dict[int, int]
    """For each leaf of state, the value of that graph which it has after the step. It is empty if
    the function shows no new state."""
    gradients: Graph
    """Its outputs are the loss, and the gradient of each of the `parameters`."""
    parameters: list[int]


def trace_loss(function: Callable[[Any], Any], twin: FlaxModel) -> TracedLoss:
    """The gradients are those of `jax.grad`, so they follow the function's custom rules."""
    floats = [
        index
        for index, x in enumerate(twin.arrays)
        if jnp.issubdtype(x.dtype, jnp.floating) and x.size
    ]
    state = [index for index in floats if index in twin.state]
    parameters = [index for index in floats if index not in twin.state]
    returns_state = False

    def loss_and_state(tree: Any) -> list[Any]:
        nonlocal returns_state
        result = function(tree)
        loss, *rest = result if isinstance(result, tuple | list) else [result]
        if jnp.size(loss) != 1 or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
            raise _NoLoss(f"{jnp.result_type(loss)}{list(jnp.shape(loss))}")
        # An NNX module changes its own variables.
        after, returned = twin.arrays_in(tree), _among(rest, twin, state)
        returns_state = bool(returned)
        return [jnp.reshape(loss, ()), *(returned.get(i, after[i]) for i in state)]

    def loss_and_gradients(tree: Any) -> Any:
        whole = replace(twin, tree=tree)

        def loss(arrays: list[Any]) -> Any:
            return loss_and_state(whole.with_arrays(dict(zip(parameters, arrays, strict=True))))[0]

        leaves = twin.arrays_in(tree)
        return jax.value_and_grad(loss)([leaves[i] for i in parameters])

    try:
        graph = trace_model(loss_and_state, twin)
    except OptxError as error:
        if isinstance(error.__cause__, _NoLoss):
            raise OptxError(
                "loss's JAX function must return one number, or that and the changed collections, "
                f"but it returned {error.__cause__}"
            ) from None
        raise
    updated = dict(zip(state, graph.outputs[1:], strict=True))
    if not returns_state and all(value == graph.inputs[leaf] for leaf, value in updated.items()):
        updated = {}
    gradients = trace_model(loss_and_gradients, twin)
    return TracedLoss(replace(graph, outputs=graph.outputs[:1]), updated, gradients, parameters)


class _NoLoss(Exception):
    """The message is the type of what was returned in its place."""


def _among(returned: Any, twin: FlaxModel, state: list[int]) -> dict[int, Any]:
    """The new values of the state, which may be returned with or without its collection's name."""

    def described(tree: Any) -> Iterator[Leaf]:
        """Equinox has functions among its leaves."""
        return trees.walk(jax.tree.map(lambda x: x if hasattr(x, "shape") else 0, tree))

    paths = [leaf.path for leaf in described(twin.tree)]
    arrays = list(zip(described(returned), jax.tree.leaves(returned), strict=True))
    found = {}
    for index in state:
        path = paths[twin.positions[index]]
        for ending in (path[1:], path):
            own = [
                x
                for leaf, x in arrays
                if leaf.path[-len(ending) :] == ending and leaf.shape == twin.leaves[index].shape
                if not any(len(p) > len(path) and leaf.path[1 - len(p) :] == p[1:] for p in paths)
            ]
            if len(own) == 1:
                found[index] = own[0]
    return found
