"""An Optax chain as a black box: gradients and parameters in, updates out.

The chain is traced once and rewritten to run in float64, which must be switched on. One that cannot
be traced is called step by step.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array
from optx.parity.checking.space import (
    HeldRun,
    Representatives,
    Side,
    Space,
    consecutive,
    run_dtype,
    steps_at_once,
)
from optx.parity.tracing import ROUNDINGS, Graph, Widener, flatten, float_bits, trace, wide_dtype


@dataclass(frozen=True)
class TracedChain:
    """A chain's two functions, as graphs."""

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


def _state_dtype(x: Any, *, wide_counters: bool) -> Any:
    """An int32 counter makes a schedule compute in float32, and an int64 one in float64."""
    is_counter = not x.shape and jnp.issubdtype(x.dtype, jnp.signedinteger)
    return jnp.dtype("int64") if is_counter and wide_counters else wide_dtype(x.dtype)


def _widened_state(state: Any, *, wide_counters: bool) -> Any:
    def widened(x: Any) -> Any:
        if not hasattr(x, "dtype"):
            return x
        dtype = _state_dtype(x, wide_counters=wide_counters)
        return x if x.dtype == dtype else x.astype(dtype)

    return jax.tree.map(widened, state)


def trace_chain(
    tx: Any, params: Any, torch_constants: Callable[[], Collection[float]]
) -> TracedChain | None:
    """Trace `tx` on abstract parameters, or return `None` if it must be run step by step.

    That is so if it branches on values, if its state changes form, and if it raises: running it
    then shows the error, with its step.

    Args:
        tx: The Optax transformation.
        params: The parameters' shapes, in float64.
        torch_constants: Gives the numbers that torch's side uses, as in `Widener`.
    """

    def attempt(**options: bool) -> TracedChain | None:
        if (jaxprs := _jaxprs(tx, params, **options)) is None:
            return None
        widener = Widener(torch_constants)
        init, update = (widener.widen(flatten(jaxpr, whole_calls=ROUNDINGS)) for jaxpr in jaxprs)
        return TracedChain(init, update, jaxprs, widener.narrowest, widener.precision)

    # A chain's branches or loops may insist on the dtypes that it chose itself.
    chain = attempt(wide_state=True, wide_counters=False)
    if chain is None:
        return attempt(wide_state=False, wide_counters=False)
    if chain.narrowest < 64 and (wider := attempt(wide_state=True, wide_counters=True)):
        return replace(wider, narrowest=chain.narrowest)
    return chain


def with_its_own_parameters(tx: Any) -> optax.GradientTransformation:
    """`tx` as a training loop runs it, with the parameters in its state.

    Its updates are what really arrives in the parameters, and `update` ignores its `params`.
    """

    def update(grads: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        before, inner = state
        updates, inner = tx.update(grads, inner, before)
        after = jax.tree.map(
            lambda p, u: p if u is None else (p + u).astype(p.dtype), before, updates
        )
        moves = jax.tree.map(lambda new, old: new.astype(float) - old.astype(float), after, before)
        return moves, (after, inner)

    return optax.GradientTransformation(lambda params: (params, tx.init(params)), update)


def trace_unchanged(tx: Any, params: Any) -> TracedChain | None:
    """As `trace_chain`, but every dtype stays as it is."""
    if (jaxprs := _jaxprs(tx, params, wide_state=False, wide_counters=False)) is None:
        return None
    init, update = map(flatten, jaxprs)
    bits = min(map(float_bits, {own.dtype for own in update.types}))
    return TracedChain(init, update, jaxprs, bits, bits)


def _jaxprs(
    tx: Any, params: Any, *, wide_state: bool, wide_counters: bool
) -> tuple[Any, Any] | None:
    """Those of `init` and `update`, unless the chain must be run step by step."""
    structure: Any = jax.tree.structure(params)

    def init(params: Any) -> Any:
        state = tx.init(params)
        # Before the update is traced, since beside a 16-bit moment β itself would be rounded.
        return _widened_state(state, wide_counters=wide_counters) if wide_state else state

    def update(grads: Any, state: Any, params: Any) -> tuple[list[Any], Any]:
        updates, state = tx.update(grads, state, params)
        return structure.flatten_up_to(updates), state

    def form(tree: Any) -> tuple[Any, list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(x.shape, _state_dtype(x, wide_counters=True)) for x in leaves]

    with contextlib.suppress(Exception):
        init_jaxpr, before = trace(init, params)
        update_jaxpr, (updates, after) = trace(update, params, before, params)
        shapes = [x.shape for x in jax.tree.leaves(params)]
        if form(before) != form(after) or [u.shape for u in updates] != shapes:
            return None
        dtypes = [[x.dtype for x in jax.tree.leaves(state)] for state in (before, after)]
        if wide_state or dtypes[0] == dtypes[1]:
            return init_jaxpr, update_jaxpr

        def promoted(params: Any) -> Any:  # The first update promotes some of the state.
            return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), init(params), after)

        return trace(promoted, params)[0], trace(update, params, after, params)[0]
    return None


class Numbering(NamedTuple):
    """A number for each value. Values that share one are equal at every step."""

    init: list[int]
    update: list[int]
    state: list[int]
    """For each leaf of the state, from 0 up in the order in which they first occur."""


def _number_chain(init: Graph, update: Graph, leaves: Sequence[Hashable]) -> Numbering:
    """Leaves with the same entry in `leaves` get the same gradients and values.

    `update` takes gradients, state and parameters, and gives updates and state.
    """
    in_init = number_values(init, leaves)
    state = _dense([in_init[output] for output in init.outputs])
    while True:  # State that starts out equal is assumed to stay so, until a step tells it apart.
        inputs = [
            (kind, key)
            for kind, keys in (("gradient", leaves), ("state", state), ("parameter", leaves))
            for key in keys
        ]
        in_update = number_values(update, inputs)
        after = [in_update[output] for output in update.outputs[len(leaves) :]]
        refined = _dense(list(zip(state, after, strict=True)))
        if refined == state:
            return Numbering(in_init, in_update, state)
        state = refined


def _dense(keys: Sequence[Hashable]) -> list[int]:
    """Number the distinct keys from 0, in the order in which they first occur."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def number_values(graph: Graph, inputs: Sequence[Hashable]) -> list[int]:
    """Values get the same number if the same operations make them from inputs of the same key."""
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


@dataclass(frozen=True)
class Columns:
    """The distinct updates that come out of JAX, as torch stores them and laid end to end."""

    names: list[list[str]]
    """The tensors that get each. They share a representative."""
    slices: list[slice]
    sources: Array
    """For each element, the position of its twin in the representatives' vector."""
    leaves: list[int]
    """The Flax leaves that hold them."""
    order: Array
    """For each element, its position in those leaves, laid end to end."""


def _columns(tensors: Representatives, updates: Sequence[Hashable]) -> Columns:
    """Leaves with the same entry in `updates` are known to get the same update."""
    names: dict[Hashable, list[list[str]]] = {}
    leaves: list[int] = []
    order: list[Array] = []
    taken = 0
    for block in tensors.space.all_blocks:
        if not block.tensors or not block.tensors[0].size:
            continue
        key = (
            tuple(
                (updates[view.index], view.stack_axes, view.merges, view.reorders)
                for view in block.views
            ),
            block.groups,
            tuple(tensors.of[tensor.name] for tensor in block.tensors),
        )
        if key not in names:
            names[key], parts = [[] for _ in block.tensors], []
            for view in block.views:
                part = np.arange(np.prod(view.leaf.shape, dtype=int)).reshape(view.leaf.shape)
                parts.append(taken + part)
                leaves.append(view.index)
                taken += part.size
            order.append(block.to_logical(np, parts).ravel())
        for column, tensor in zip(names[key], block.tensors, strict=True):
            column.append(tensor.name)
    columns = [column for layers in names.values() for column in layers]
    sources = [tensors.positions(column[0]) for column in columns]
    slices = consecutive(list(map(len, sources)))
    return Columns(columns, slices, np.concatenate(sources), leaves, np.concatenate(order))


class Stepper(ABC):
    """Calls a chain on the vectors of some representatives."""

    columns: Columns
    chunk: int
    """The most calls that `calls` takes at once."""
    precision: int
    """The narrowest float whose rounding has shown in the updates so far, in bits."""

    @abstractmethod
    def start(self, values: Array) -> Any:
        """The state that the chain starts with on these parameters."""

    @abstractmethod
    def calls(self, state: Any, grads: Array, values: Array) -> tuple[Any, Array]:
        """Make an update for each row of gradients and parameters; return state and updates."""


class CompiledStepper(Stepper):
    """Runs every tensor, but computes once what is proven equal."""

    def __init__(self, chain: TracedChain, tensors: Representatives) -> None:
        self._chain, self.precision = chain, chain.precision
        positions = tensors.leaf_positions()
        dtypes = [chain.init.types[value].dtype for value in chain.init.inputs]
        self._copies = _dense(
            [(x.shape, x.tobytes(), d) for x, d in zip(positions, dtypes, strict=True)]
        )
        """For each leaf, which of the distinct inputs it gets."""
        firsts = [self._copies.index(copy) for copy in range(max(self._copies) + 1)]
        self._inputs = [(positions[leaf], dtypes[leaf]) for leaf in firsts]
        self._numbering = _number_chain(chain.init, chain.update, self._copies)
        updates = chain.update.outputs[: len(positions)]
        self.columns = _columns(tensors, [self._numbering.update[value] for value in updates])
        self._output_sizes = [positions[leaf].size for leaf in self.columns.leaves]
        width = max(sum(where.size for where, _ in self._inputs), len(self.columns.order))
        self.chunk = steps_at_once(width)
        self._started: tuple[Array, Any] | None = None

    def _distinct(self, state: Sequence[Any]) -> list[Any]:
        return list(dict(zip(self._numbering.state, state, strict=True)).values())

    def start(self, values: Array) -> Any:
        if self._started is None or not np.array_equal(values, self._started[0]):
            distinct = [np.asarray(values[where], dtype) for where, dtype in self._inputs]
            leaves = [distinct[copy] for copy in self._copies]
            state = self._distinct(self._chain.init.evaluate(leaves, self._numbering.init))
            self._started = values.copy(), [jnp.asarray(x, x.dtype) for x in state]
        return self._started[1]

    @functools.cached_property
    def _loop(self) -> Any:
        # Each leaf has a buffer of its own: XLA then compiles one kernel for all of a shape.
        def loop(state: list[Any], inputs: list[jax.Array], length: jax.Array) -> Any:
            def call(row: jax.Array, carry: tuple[list[Any], list[jax.Array]]) -> Any:
                state, updates = carry
                rows = [jax.lax.dynamic_index_in_dim(x, row, 0, False) for x in inputs]
                grads, values = ([x[side] for x in rows] for side in (0, 1))
                arguments = [
                    *(grads[copy] for copy in self._copies),
                    *(state[number] for number in self._numbering.state),
                    *(values[copy] for copy in self._copies),
                ]
                outputs = self._chain.update.evaluate(arguments, self._numbering.update)
                after = self._distinct(outputs[len(self._copies) :])
                made = (jnp.ravel(outputs[leaf]).astype(float) for leaf in self.columns.leaves)
                return [jnp.asarray(x, old.dtype) for x, old in zip(after, state, strict=True)], [
                    jax.lax.dynamic_update_index_in_dim(buffer, x, row, 0)
                    for buffer, x in zip(updates, made, strict=True)
                ]

            updates = [jnp.zeros((self.chunk, size)) for size in self._output_sizes]
            return jax.lax.fori_loop(jnp.uint32(0), length, call, (state, updates))

        # XLA would otherwise leave out a rounding to 16 bits whose result is widened again.
        return jax.jit(loop, compiler_options={"xla_allow_excess_precision": False})

    def calls(self, state: Any, grads: Array, values: Array) -> tuple[Any, Array]:
        count, rows = len(grads), np.stack([grads, values], axis=1)
        inputs = [np.zeros((self.chunk, 2, *where.shape), dtype) for where, dtype in self._inputs]
        for buffer, (where, _) in zip(inputs, self._inputs, strict=True):
            buffer[:count] = rows[:, :, where]  # Always of one length, so that it compiles once.
        state, updates = self._loop(state, inputs, np.uint32(count))
        flat = np.concatenate([np.asarray(x)[:count] for x in updates], axis=1)
        return state, flat[:, self.columns.order]


class EagerStepper(Stepper):
    """Calls the chain as it is. Its state is widened between the calls, but its casts stay.

    With `own_dtypes`, nothing is widened.
    """

    chunk = 1

    def __init__(self, tx: Any, tensors: Representatives, own_dtypes: bool) -> None:
        self._own_dtypes = own_dtypes
        self._tx, self._space, self._positions = tx, tensors.space, tensors.leaf_positions()
        self.columns = _columns(tensors, range(len(self._positions)))
        self.precision = 64
        self._wide_counters = True

    def _tree(self, vector: Array) -> Any:
        leaves = [
            np.asarray(vector[positions], run_dtype(leaf, self._own_dtypes))
            for positions, leaf in zip(self._positions, self._space.leaves, strict=True)
        ]
        return jax.device_put(jax.tree.unflatten(self._space.structure, leaves))

    def start(self, values: Array) -> Any:
        return self._tx.init(self._tree(values))

    def calls(self, state: Any, grads: Array, values: Array) -> tuple[Any, Array]:
        def update() -> Any:
            wide = _widened_state(state, wide_counters=self._wide_counters)
            given = state if self._own_dtypes else wide
            return self._tx.update(self._tree(grads[0]), given, self._tree(values[0]))

        try:
            updates, after = update()
        except TypeError:  # Its branches may insist on int32 counters.
            self._wide_counters = False
            updates, after = update()
        arrays = [x for x in jax.tree.leaves((updates, after)) if hasattr(x, "dtype")]
        self.precision = min([self.precision, *(float_bits(x.dtype) for x in arrays)])
        leaves = self._space.structure.flatten_up_to(updates)
        flat = [  # Equinox gives `None` for a leaf that stays.
            np.broadcast_to(0 if leaves[i] is None else leaves[i], self._positions[i].shape).ravel()
            for i in self.columns.leaves
        ]
        return after, np.concatenate(flat, dtype=float)[None, self.columns.order]


_MICRO_BATCH_SPREAD = 0.9
"""How far an element of a micro-batch may be from their mean, as a share of it."""


class JaxSide(Side):
    """The Optax chain.

    Args:
        tx: The chain as the user gave it.
        space: The shapes to run it in.
        chain: `tx` as it was traced, or `None` if it is to be run step by step.
        own_dtypes: Whether it runs in the leaves' dtypes, and not in float64.

    Attributes:
        micro_steps: How many calls of the chain make one update.
    """

    label = "JAX"

    def __init__(
        self, tx: Any, space: Space, chain: TracedChain | None, *, own_dtypes: bool = False
    ) -> None:
        self.tx, self.space, self.chain, self._own_dtypes = tx, space, chain, own_dtypes
        self.micro_steps = 1
        self._steppers: dict[tuple[str, ...], Stepper] = {}

    @property
    def precision(self) -> int:
        """The narrowest float whose rounding has shown in the updates so far, in bits."""
        return min((stepper.precision for stepper in self._steppers.values()), default=64)

    def stepper(self, tensors: Representatives) -> Stepper:
        key = tuple(tensors.of.values())
        if key not in self._steppers:
            self._steppers[key] = (
                CompiledStepper(self.chain, tensors)
                if self.chain
                else EagerStepper(self.tx, tensors, self._own_dtypes)
            )
        return self._steppers[key]

    def start(
        self, tensors: Representatives, values: Array, *, equal_micro_batches: bool = False
    ) -> "JaxRun":
        """Start a run. By default, the micro-batches of an update differ from each other."""
        spread = 0.0 if equal_micro_batches else _MICRO_BATCH_SPREAD
        return JaxRun(self.stepper(tensors), values, self.micro_steps, spread)

    def hold(self, tensors: Representatives, values: Array) -> HeldRun:
        run = self.start(tensors, values, equal_micro_batches=True)
        columns = zip(run.columns.names, run.columns.slices, strict=True)
        places = {name: where for names, where in columns for name in names}
        return HeldRun(places, lambda g: run.advance(g, np.broadcast_to(values, g.shape)))


class JaxRun:
    """One run from a fresh state.

    Attributes:
        early_update: The first step that moved before its last micro-batch, if one did.
    """

    def __init__(self, stepper: Stepper, values: Array, micro_steps: int, spread: float) -> None:
        self._stepper, self.columns, self._micro_steps = stepper, stepper.columns, micro_steps
        self._calls = 0
        self.early_update: int | None = None
        rng = np.random.default_rng(7)
        # Their product has a mean of 0 over the micro-batches, so torch can be given the mean.
        self._by_batch = spread * np.linspace(-1, 1, micro_steps)
        self._by_element = rng.uniform(-1, 1, len(values)) if micro_steps > 1 else 0
        try:
            self._state = stepper.start(values)
        except Exception as error:
            raise failure("the Optax chain's init in JAX", "before step 0", error) from error

    def advance(self, grads: Array, values: Array) -> Array:
        """The update of each step, in `columns`, for each step's gradients and parameters."""
        updates = np.zeros((len(grads), len(self.columns.order)))
        total, first_step = len(grads) * self._micro_steps, self._calls // self._micro_steps
        for first in range(0, total, self._stepper.chunk):
            calls = np.arange(first, min(first + self._stepper.chunk, total))
            if self._micro_steps == 1:
                updates[calls] = self._call(grads[calls], values[calls])
                continue
            steps, batches = np.divmod(calls, self._micro_steps)
            shares = 1 + self._by_batch[batches, None] * self._by_element
            made = self._call(grads[steps] * shares, values[steps])
            np.add.at(updates, steps, made)
            early = (np.abs(made) > 0).any(axis=1) & (batches < self._micro_steps - 1)
            if early.any() and self.early_update is None:
                self.early_update = first_step + int(steps[np.argmax(early)])
        return updates

    def _call(self, grads: Array, values: Array) -> Array:
        try:
            self._state, updates = self._stepper.calls(self._state, grads, values)
        except Exception as error:
            if len(grads) > 1:  # A callback failed somewhere among them: find the call.
                for row in range(len(grads)):
                    self._call(grads[row : row + 1], values[row : row + 1])
            step = self._calls // self._micro_steps
            raise failure("the Optax chain in JAX", f"at step {step:,}", error) from error
        self._calls += len(grads)
        return updates
