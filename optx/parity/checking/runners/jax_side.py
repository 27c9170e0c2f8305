"""An Optax chain as a black box: gradients in, updates out. It needs float64 switched on."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity.adapters import optax_state
from optx.parity.adapters.optax_state import MOST_MICRO_STEPS
from optx.parity.arrays import Array
from optx.parity.checking.space import Space
from optx.spec.errors import OptxError


def _floats(jaxpr: Any, seen: set[int]) -> Iterator[int]:
    """The width in bits of each float that a traced function computes."""
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        for eqn in jaxpr.eqns:
            dtypes = (var.aval.dtype for var in eqn.outvars if hasattr(var.aval, "dtype"))
            yield from (8 * d.itemsize for d in dtypes if jnp.issubdtype(d, jnp.floating))
            for inner in jax.tree.leaves(list(eqn.params.values())):
                if hasattr(inner, "eqns"):
                    yield from _floats(inner, seen)


class JaxSide:
    label = "JAX"

    def __init__(self, tx: Any, space: Space) -> None:
        self.tx, self.space = tx, space
        self.notes: list[str] = []
        self._back = np.argsort(space.order)
        self._zeros = jax.device_put(space.tree(np.zeros(space.size)))
        self._fresh = tx.init(self._zeros)
        self._traceable = True
        self.precision = self._widen_counts()
        """The narrowest float that the chain computes in, in bits."""
        self._update = jax.jit(tx.update) if self._traceable else tx.update
        self.micro_steps = self._count_micro_steps()

    def _trace(self, state: Any, params: Any) -> Any:
        return jax.make_jaxpr(self.tx.update)(params, state, params)

    def _widen_counts(self) -> int:
        """An int32 count makes Optax's schedules compute in float32; an int64 one, in float64."""
        try:
            bits = min(_floats(self._trace(self._fresh, self._zeros), set()), default=64)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # It branches on values.
            self._traceable = False
            return 64
        wide = optax_state.map_counts(lambda count: count.astype("int64"), self._fresh)
        try:
            wide_bits = (
                min(_floats(self._trace(wide, self._zeros), set()), default=64) if bits < 64 else 64
            )
        except TypeError:  # Its branches insist on int32.
            return bits
        if bits < 64:
            self._fresh = wide
        if bits < wide_bits:
            self.notes.append(
                "the Optax schedule rounds in float32, which is harmless: "
                "it was compared in float64"
            )
        return wide_bits

    def _count_micro_steps(self) -> int:
        state = self._fresh
        if not optax_state.fields(state, "mini_step"):
            return 1
        for count in range(1, MOST_MICRO_STEPS):
            _, state = self._update(self._zeros, state, self._zeros)
            if not optax_state.is_accumulating(state):
                self.notes.append(f"one torch step was compared with {count} steps of MultiSteps")
                return count
        raise OptxError(f"MultiSteps applies no update within {MOST_MICRO_STEPS} steps")

    def depends_on_sizes(self, real: Any) -> bool:
        """Whether the chain does something else on the real shapes than on the stand-ins."""

        def wiring(params: Any) -> list[tuple[str, int]]:
            jaxpr = self._trace(jax.eval_shape(self.tx.init, params), params)
            return [(eqn.primitive.name, len(eqn.invars)) for eqn in jaxpr.eqns]

        return self._traceable and wiring(real) != wiring(self._zeros)

    def _tree(self, logical: Array) -> Any:
        tree = self.space.tree(logical[self.space.order])
        return tree if self._traceable else jax.device_put(tree)

    def _step(self, grads: Array, state: Any, params: Any) -> tuple[Array, Any]:
        for _ in range(self.micro_steps):
            updates, state = self._update(self._tree(grads), state, params)
        flat = np.concatenate([np.asarray(x).ravel() for x in jax.tree.leaves(updates)])
        return flat[self._back], state

    def run(self, grads: Array, values: Array) -> Array:
        """The update of each step. Every step starts from `values`, so that errors do not echo."""
        updates, state = np.empty_like(grads), self._fresh
        params = jax.device_put(self._tree(values)) if values.any() else self._zeros
        for step, gradient in enumerate(grads):
            updates[step], state = self._step(gradient, state, params)
        return updates

    def homes(self) -> dict[str, tuple[str, ...]]:
        """For each tensor, the parts of the state that hold it: its partition, in effect."""
        index = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(self._zeros))}
        homes: dict[int, list[str]] = {}
        for path, _ in jax.tree.leaves_with_path(self._fresh):
            for cut in range(len(path)):
                if path[cut:] in index:
                    homes.setdefault(index[path[cut:]], []).append(jax.tree_util.keystr(path[:cut]))
                    break
        return {n: tuple(homes.get(b.views[0].index, ())) for n, b in self.space.blocks.items()}

    def samples(self, names: Sequence[str], size: float, steps: Array) -> Array:
        """As `curves`, at some steps only, for algorithms that a constant gradient leaves alone."""
        grads = np.full(self.space.size, size)
        firsts = [self.space.slices[name].start for name in names]
        states = (optax_state.at_step(self._fresh, step) for step in steps)
        return np.array([self._step(grads, state, self._zeros)[0][firsts] for state in states])

    def curves(
        self, names: Sequence[str], size: float, steps: int, progress: Callable[[float], None]
    ) -> Array:
        """The first element of each tensor's update, under a constant gradient of that size."""
        ends = np.cumsum([0, *(np.prod(leaf.shape, dtype=int) for leaf in self.space.leaves)])
        places = self._back[[self.space.slices[name].start for name in names]]
        owners = (np.searchsorted(ends, places, "right") - 1).tolist()

        def tree(chosen: Sequence[int]) -> Any:
            leaves = [
                jnp.full(x.shape, size * (i in chosen), "float64")
                for i, x in enumerate(self.space.leaves)
            ]
            return jax.tree.unflatten(self.space.structure, leaves)

        def step(state: Any, _: Any = None) -> tuple[Any, Any]:
            updates, state = self.tx.update(tree(owners), state, tree(()))
            leaves = jax.tree.leaves(updates)
            return state, jnp.stack(
                [leaves[i].ravel()[at - ends[i]] for i, at in zip(owners, places, strict=True)]
            )

        total = steps * self.micro_steps
        if self._traceable:
            # The final state is not returned, so XLA drops the work on all other tensors.
            first = jax.tree.map(
                lambda x, y: jnp.asarray(x, y.dtype),
                self._fresh,
                jax.eval_shape(step, self._fresh)[0],
            )
            rows = np.asarray(
                jax.jit(lambda state: jax.lax.scan(step, state, length=total)[1])(first)
            )
        else:
            rows, state = np.empty((total, len(names))), self._fresh
            for index in range(total):
                state, rows[index] = step(state)
                if index % 100 == 0:
                    progress(index / total)
        return rows[self.micro_steps - 1 :: self.micro_steps]
