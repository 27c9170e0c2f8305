"""An Optax chain as a black box: gradients in, updates out. It needs float64 switched on."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity import _optax_state
from optx.parity._arrays import Array
from optx.parity._space import Space
from optx.spec.errors import OptxError

_MOST_MICRO_STEPS = 4096


def _wiring(tx: Any, params: Any) -> list[str]:
    """The operations of an update, without their shapes."""
    jaxpr = jax.make_jaxpr(lambda p: tx.update(p, tx.init(p), p))(params)
    return [f"{eqn.primitive}/{len(eqn.invars)}" for eqn in jaxpr.eqns]


class JaxSide:
    label = "JAX"

    def __init__(self, tx: Any, space: Space) -> None:
        self.tx, self.space = tx, space
        self.notes: list[str] = []
        self._back = np.argsort(space.order)
        zeros = np.zeros(space.size)
        self._fresh = tx.init(jax.device_put(space.tree(zeros)))
        self._update: Callable[..., Any] = jax.jit(self._flat_update)
        self.precision = self._prepare(zeros)
        """The narrowest float that the chain computes in, in bits."""
        self.micro_steps = self._count_micro_steps(zeros)

    def _prepare(self, zeros: Array) -> int:
        # An int32 count makes Optax's schedules compute in float32; an int64 one, in float64.
        narrow = self._fresh
        wide = jax.tree.map(
            lambda x: x.astype("int64") if getattr(x, "dtype", None) == "int32" else x, narrow
        )
        for state in (wide, narrow):
            try:
                text = str(jax.make_jaxpr(self._update)(zeros, state, zeros))
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # It branches on values.
                self._update = self._flat_update
                return 64
            except TypeError:
                if state is narrow:
                    raise
                continue
            self._fresh = state
            break
        bits = min(map(int, re.findall(r":b?f(16|32|64)\[", text)), default=64)
        if bits == 64 and ":f32[" in str(jax.make_jaxpr(self._update)(zeros, narrow, zeros)):
            self.notes.append(
                "the Optax schedule rounds in float32, which is harmless: it was compared in float64"
            )
        return bits

    def _count_micro_steps(self, zeros: Array) -> int:
        state = self._fresh
        if not _optax_state.fields(state, "mini_step"):
            return 1
        for count in range(1, _MOST_MICRO_STEPS):
            _, state = self._update(zeros, state, zeros)
            if not _optax_state.is_accumulating(state):
                self.notes.append(f"one torch step was compared with {count} steps of MultiSteps")
                return count
        raise OptxError(f"MultiSteps applies no update within {_MOST_MICRO_STEPS} steps")

    def depends_on_sizes(self, real: Any) -> bool:
        """Whether the chain does something else on the real shapes than on the stand-ins."""
        if not self._traceable:
            return False
        small = jax.eval_shape(self.space.tree, jax.ShapeDtypeStruct((self.space.size,), "float64"))
        return _wiring(self.tx, real) != _wiring(self.tx, small)

    @property
    def _traceable(self) -> bool:
        return self._update != self._flat_update

    def _flat_update(self, grads: Any, state: Any, values: Any) -> tuple[Any, Any]:
        params = self.space.tree(jnp.asarray(values))
        updates, state = self.tx.update(self.space.tree(jnp.asarray(grads)), state, params)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(updates)]), state

    def _step(self, grads: Array, state: Any, values: Array) -> tuple[Array, Any]:
        for _ in range(self.micro_steps):
            updates, state = self._update(grads[self.space.order], state, values[self.space.order])
        return np.asarray(updates)[self._back], state

    def run(self, grads: Array, values: Array) -> Array:
        """The update of each step. Every step starts from `values`, so that errors do not echo."""
        updates, state = np.empty_like(grads), self._fresh
        for step, gradient in enumerate(grads):
            updates[step], state = self._step(gradient, state, values)
        return updates

    def homes(self) -> dict[str, tuple[str, ...]]:
        """For each tensor, the parts of the state that hold it: its partition, in effect."""
        tree = self.space.tree(np.zeros(self.space.size))
        index = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(tree))}
        homes: dict[int, list[str]] = {}
        for path, _ in jax.tree.leaves_with_path(self._fresh):
            for cut in range(len(path)):
                if path[cut:] in index:
                    homes.setdefault(index[path[cut:]], []).append(jax.tree_util.keystr(path[:cut]))
                    break
        return {n: tuple(homes.get(b.views[0].index, ())) for n, b in self.space.blocks.items()}

    def samples(self, names: Sequence[str], size: float, steps: Array) -> Array:
        """As `curves`, at some steps only, for algorithms that a constant gradient leaves alone."""
        grads, values = np.full(self.space.size, size), np.zeros(self.space.size)
        firsts = [self.space.slices[name].start for name in names]
        at_step = jax.jit(_optax_state.at_step)
        return np.array(
            [self._step(grads, at_step(self._fresh, s), values)[0][firsts] for s in steps]
        )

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
