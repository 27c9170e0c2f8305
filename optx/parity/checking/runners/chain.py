"""An Optax chain, traced once and rewritten to run in float64. It needs float64 switched on."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from optx.parity.tracing.graph import Graph, flatten, trace
from optx.parity.tracing.widening import Widener, wide_dtype


@dataclass(frozen=True)
class TracedChain:
    init: Graph
    """From the parameters' leaves to the state's."""
    update: Graph
    """From the leaves of gradients, state and parameters to those of updates and state."""
    jaxprs: tuple[Any, Any]
    """Both, before they were rewritten."""
    narrowest: int
    """The narrowest float that the chain was written to use, in bits."""
    precision: int
    """The narrowest whose rounding could not be taken out."""


def state_dtype(x: Any, *, wide_counters: bool) -> Any:
    """An int32 counter makes a schedule compute in float32, and an int64 one in float64."""
    is_counter = not x.shape and jnp.issubdtype(x.dtype, jnp.signedinteger)
    return jnp.dtype("int64") if is_counter and wide_counters else wide_dtype(x.dtype)


def widened_state(state: Any, *, wide_counters: bool) -> Any:
    def widened(x: Any) -> Any:
        if not hasattr(x, "dtype"):
            return x
        dtype = state_dtype(x, wide_counters=wide_counters)
        return x if x.dtype == dtype else x.astype(dtype)

    return jax.tree.map(widened, state)


def trace_chain(
    tx: Any, params: Any, torch_constants: Callable[[], Collection[float]]
) -> TracedChain | None:
    """Trace `tx` on abstract parameters, or return `None` if it must be run step by step.

    That is so if it branches on values, if its state changes form, and if it raises: running it
    then shows the error, with its step.
    """

    def attempt(**options: bool) -> TracedChain | None:
        try:
            jaxprs = _jaxprs(tx, params, **options)
        except Exception:
            return None
        if jaxprs is None:
            return None
        widener = Widener(torch_constants)
        init, update = (widener.widen(flatten(jaxpr)) for jaxpr in jaxprs)
        return TracedChain(init, update, jaxprs, widener.narrowest, widener.precision)

    # A chain's branches or loops may insist on the dtypes that it chose itself.
    chain = attempt(wide_state=True, wide_counters=False)
    if chain is None:
        return attempt(wide_state=False, wide_counters=False)
    if chain.narrowest < 64 and (wider := attempt(wide_state=True, wide_counters=True)):
        return replace(wider, narrowest=chain.narrowest)
    return chain


def _jaxprs(
    tx: Any, params: Any, *, wide_state: bool, wide_counters: bool
) -> tuple[Any, Any] | None:
    structure: Any = jax.tree.structure(params)

    def init(params: Any) -> Any:
        state = tx.init(params)
        # Before the update is traced, since beside a 16-bit moment β itself would be rounded.
        return widened_state(state, wide_counters=wide_counters) if wide_state else state

    def update(grads: Any, state: Any, params: Any) -> tuple[list[Any], Any]:
        updates, state = tx.update(grads, state, params)
        return structure.flatten_up_to(updates), state

    def form(tree: Any) -> tuple[Any, list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(x.shape, state_dtype(x, wide_counters=True)) for x in leaves]

    init_jaxpr, before = trace(init, params)
    update_jaxpr, (updates, after) = trace(update, params, before, params)
    shapes = [x.shape for x in jax.tree.leaves(params)]
    fits = form(before) == form(after) and [u.shape for u in updates] == shapes
    return (init_jaxpr, update_jaxpr) if fits else None
