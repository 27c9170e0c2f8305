"""Find out what the state of a stranger's transformation does, by tracing and running it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from optx.parity.adapters.optax_state import Survey
from optx.parity.adapters.user_code import failure
from optx.spec.errors import OptxError, listing

MOST_MICRO_STEPS = 4096
"""How long to wait for a `MultiSteps` to apply an update."""
_ORDINARY, _CONTRASTING = (1e-5, 0.5), (-3.0, -2.0)
"""The value of every gradient and of every parameter, in two runs that no counter tells apart."""

Values = dict[int, Any]
"""Some of a state's leaves, by position."""


class Behaviour:
    """What a chain does with its state. Nothing is traced until it is asked for."""

    def __init__(self, tx: Any, survey: Survey, params: Any) -> None:
        self._tx, self._survey = tx, survey
        self._params = jax.tree.map(_abstract, params)
        self._state = list(map(_abstract, survey.leaves))

    def _update(self, grads: Any, leaves: Sequence[Any], params: Any) -> tuple[list[Any], ...]:
        state = jax.tree.unflatten(self._survey.structure, leaves)
        return tuple(map(jax.tree.leaves, self._tx.update(grads, state, params)))

    @functools.cached_property
    def read(self) -> set[int]:
        """The leaves that this update or any later one depends on."""
        try:
            traced = jax.make_jaxpr(self._update)(self._params, self._state, self._params).jaxpr
        except Exception as error:
            raise failure("the Optax chain in JAX", "when it was traced", error) from error
        first, size = len(jax.tree.leaves(self._params)), len(self._state)
        read: set[int] = set()
        while True:
            outputs = [True] * (len(traced.outvars) - size) + [i in read for i in range(size)]
            used = partial_eval.dce_jaxpr(traced, outputs)[1][first : first + size]
            if (more := read | set(np.flatnonzero(used).tolist())) == read:
                return read
            read = more

    def counters_after(self, count: int) -> Values:
        """Every leaf that follows from the step alone, after `count` updates.

        The run takes no time, since XLA drops all work that these leaves do not depend on.
        """
        run, are_alike = self._counters
        values = run(count, *_ORDINARY)
        if are_alike:
            self._refuse_differing(values, run(count, *_CONTRASTING))
        return values

    @functools.cached_property
    def _counters(self) -> tuple[Callable[..., Values], bool]:
        """A run of the counters alone, and whether large gradients make no difference to them."""
        survey = self._survey
        known = survey.counts + survey.micro_steps
        others = [i for i in survey.others if i in self.read or is_counter(self._state[i])]
        run = self._runner(known + others)
        differing = self._refuse_differing(run(2, *_ORDINARY), run(2, *_CONTRASTING))
        if differing.intersection(others):  # Records of the gradients, which nothing reads.
            run = self._runner(known + [i for i in others if i not in differing])
        return run, differing.isdisjoint(known)

    def _refuse_differing(self, a: Values, b: Values) -> set[int]:
        differing = {i for i in a if not bool(jnp.all(a[i] == b[i]))}
        if needed := sorted(differing & self.read & set(self._survey.others)):
            raise OptxError(
                "the Optax state holds what depends on past gradients, and torch has no twin for "
                f"it: {listing((self._survey.paths[i] for i in needed), 3)}"
            )
        return differing

    def _runner(self, positions: Sequence[int]) -> Callable[..., Values]:
        def filled(value: Any) -> Any:
            return jax.tree.map(lambda x: jnp.full(x.shape, value, x.dtype), self._params)

        @jax.jit
        def run(count: Any, g: Any, p: Any) -> Values:
            start = jax.tree.leaves(self._tx.init(filled(p)))

            def is_short(carry: tuple[Any, Values]) -> Any:
                calls, values = carry
                made = [values[i] for i in self._survey.updates_made]
                is_patient = calls // MOST_MICRO_STEPS < count
                return (functools.reduce(jnp.minimum, made, calls) < count) & is_patient

            def call(carry: tuple[Any, Values]) -> tuple[Any, Values]:
                calls, values = carry
                fresh = jax.tree.leaves(self._tx.init(filled(p)))  # Here, so that XLA can fold it.
                leaves = [values.get(i, x) for i, x in enumerate(fresh)]
                _, new = self._update(filled(g), leaves, filled(p))
                return calls + 1, {i: _as(new[i], x.dtype) for i, x in values.items()}

            first = {i: _as(start[i], self._state[i].dtype) for i in positions}
            last: Values = jax.lax.while_loop(is_short, call, (0, first))[1]
            return last

        return run


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jnp.issubdtype(x.dtype, jax.dtypes.extended))


def is_counter(x: Any) -> bool:
    return not np.shape(x) and bool(jnp.issubdtype(_abstract(x).dtype, jnp.integer))


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(x), x.dtype if hasattr(x, "dtype") else jnp.result_type(x))


def _as(x: Any, dtype: Any) -> Any:
    return x if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.asarray(x).astype(dtype)
