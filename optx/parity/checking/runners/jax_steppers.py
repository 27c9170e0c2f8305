"""Call an Optax chain many times over: compiled where it could be traced, and else one by one."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.runners.chain import TracedChain, widened_state
from optx.parity.checking.runners.numbering import dense, number_chain
from optx.parity.checking.space import Representatives, consecutive, run_dtype
from optx.parity.tracing.widening import float_bits

_CHUNK_ELEMENTS = 1 << 18
_LONGEST_CHUNK = 256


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
            tuple((updates[view.index], view.stack_axes, view.merges) for view in block.views),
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


class Stepper(Protocol):
    columns: Columns
    chunk: int
    """The most calls that `calls` takes at once."""
    precision: int

    def start(self, values: Array) -> Any:
        """The state that the chain starts with on these parameters."""

    def calls(self, state: Any, grads: Array, values: Array) -> tuple[Any, Array]:
        """Make an update for each row of gradients and parameters; return state and updates."""


class CompiledStepper:
    """Runs every tensor, but computes once what is proven equal."""

    def __init__(self, chain: TracedChain, tensors: Representatives) -> None:
        self._chain, self.precision = chain, chain.precision
        positions = tensors.leaf_positions()
        dtypes = list(map(run_dtype, tensors.space.leaves))
        self._copies = dense(
            [(x.shape, x.tobytes(), d) for x, d in zip(positions, dtypes, strict=True)]
        )
        """For each leaf, which of the distinct inputs it gets."""
        firsts = [self._copies.index(copy) for copy in range(max(self._copies) + 1)]
        self._inputs = [(positions[leaf], dtypes[leaf]) for leaf in firsts]
        self._numbering = number_chain(chain.init, chain.update, self._copies)
        updates = chain.update.outputs[: len(positions)]
        self.columns = _columns(tensors, [self._numbering.update[value] for value in updates])
        self._output_sizes = [positions[leaf].size for leaf in self.columns.leaves]
        width = max(sum(where.size for where, _ in self._inputs), len(self.columns.order))
        self.chunk = int(np.clip(_CHUNK_ELEMENTS // width, 1, _LONGEST_CHUNK))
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

        return jax.jit(loop)

    def calls(self, state: Any, grads: Array, values: Array) -> tuple[Any, Array]:
        count, rows = len(grads), np.stack([grads, values], axis=1)
        inputs = [np.zeros((self.chunk, 2, *where.shape), dtype) for where, dtype in self._inputs]
        for buffer, (where, _) in zip(inputs, self._inputs, strict=True):
            buffer[:count] = rows[:, :, where]  # Always of one length, so that it compiles once.
        state, updates = self._loop(state, inputs, np.uint32(count))
        flat = np.concatenate([np.asarray(x)[:count] for x in updates], axis=1)
        return state, flat[:, self.columns.order]


class EagerStepper:
    """Calls the chain as it is. Its state is widened between the calls, but its casts stay."""

    chunk = 1

    def __init__(self, tx: Any, tensors: Representatives) -> None:
        self._tx, self._space, self._positions = tx, tensors.space, tensors.leaf_positions()
        self.columns = _columns(tensors, range(len(self._positions)))
        self.precision = 64
        self._wide_counters = True

    def _tree(self, vector: Array) -> Any:
        leaves = [
            np.asarray(vector[positions], run_dtype(leaf))
            for positions, leaf in zip(self._positions, self._space.leaves, strict=True)
        ]
        return jax.device_put(jax.tree.unflatten(self._space.structure, leaves))

    def start(self, values: Array) -> Any:
        return self._tx.init(self._tree(values))

    def calls(self, state: Any, grads: Array, values: Array) -> tuple[Any, Array]:
        def update() -> Any:
            wide = widened_state(state, wide_counters=self._wide_counters)
            return self._tx.update(self._tree(grads[0]), wide, self._tree(values[0]))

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
