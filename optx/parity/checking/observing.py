"""Observe one side for `identify`: the settings that it shows, and the updates that it makes."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from optx.parity.adapters.user_code import UserCodeError
from optx.parity.arrays import Array
from optx.parity.checking.comparison import guard_allowance
from optx.parity.checking.gradients import starting_values
from optx.parity.checking.jax_side import JaxSide
from optx.parity.checking.space import Representatives, Side, Space, steps_at_once
from optx.parity.checking.torch_side import TorchSide, Widening
from optx.parity.identify.replay import Observed, Shown, shown_numbers

_RUNS = (
    # Whether the elements' gradients have many sizes, and the size of the parameter.
    *((True, 0.0), (False, 0.0), (False, 1.0), (False, 20.0)),
    *((True, 0.0), (False, 0.0), (True, 0.0), (False, 0.0), (False, 0.1)),
)
_FEW_RUNS, _MANY_ELEMENTS = 4, 32
"""The first runs are enough if some tensor has this many elements, except for the tiniest."""
_WATCHED, _FEWEST_WATCHED, _MOST_KEPT = 128, 16, 1_000_000
"""Of a tensor's elements; and of those times the steps of a whole run."""
_FAINTEST, _SPIKE = 1e-12, 8.0
_PERIOD, _MOST_GRADIENTS = 211, 10_000_000
"""A whole run's gradients repeat after so many steps, or fewer for a large model."""


def shown_by_torch(side: TorchSide, steps: int) -> dict[str, Shown]:
    """What each tensor's parameter group holds at each step, as the schedulers alone set it."""
    setup = side.set_up()
    group_of = setup.group_of(side.parameters)  # A scheduler may regroup them later.
    groups: list[dict[str, list[float]]] = [{} for _ in setup.groups]
    with contextlib.suppress(UserCodeError), Widening():  # A scheduler may need real updates.
        for step in range(steps):
            setup.schedule_without_updates(step)
            for own, group in zip(groups, setup.groups, strict=False):
                for name, x in shown_numbers(group).items():
                    own.setdefault(name, []).append(float(x))
    shown = [{k: np.pad(x, (0, steps - len(x)), "edge") for k, x in g.items()} for g in groups]
    return {name: shown[index] for name, index in group_of.items()}


def shown_by_jax(side: JaxSide, steps: int) -> list[Shown]:
    """The values of each `optax.inject_hyperparams` in the chain, at each step."""

    def is_injected(node: Any) -> bool:
        return hasattr(node, "hyperparams")

    def injected(state: Sequence[Any]) -> list[dict[str, Any]]:
        nodes = jax.tree.leaves(jax.tree.unflatten(structure, state), is_leaf=is_injected)
        return [own for x in filter(is_injected, nodes) if (own := shown_numbers(x.hyperparams))]

    def call(state: list[Any], _: None) -> Any:
        after = chain.update.evaluate([*ones, *state, *ones])[len(ones) :]
        state = [jax.numpy.asarray(x, old.dtype) for x, old in zip(after, state, strict=True)]
        return state, injected(state)

    if not side.chain:  # One that cannot be traced shows nothing, and is fitted.
        return []
    # The traced chain is run, since the user's own would round the values to float32.
    chain, params = side.chain, side.space.abstract_tree()
    leaves, structure = jax.tree.flatten(jax.eval_shape(side.tx.init, params))
    if len(leaves) != len(chain.init.outputs) or not injected(leaves):
        return []
    ones = [np.ones(x.shape, x.dtype) for x in jax.tree.leaves(params)]
    start = [jax.numpy.asarray(x, x.dtype) for x in chain.init.evaluate(ones)]
    _, calls = jax.lax.scan(call, start, length=steps * side.micro_steps)
    updates = slice(side.micro_steps - 1, None, side.micro_steps)
    return [{name: np.asarray(x, float)[updates] for name, x in own.items()} for own in calls]


def _watched(count: int, most: int) -> Array:
    return np.sort(np.random.default_rng(9).permutation(count)[:most])


def _observed(
    space: Space, name: str, grads: Array, values: Array, updates: Array, tolerance: float
) -> Observed:
    """`grads` are `(runs, period, elements)`, and `updates` those of the watched elements."""
    shape, views = space.shape(name), space.blocks[name].views
    axis = views[0].output_axis
    return Observed(
        grads.reshape(*grads.shape[:2], *shape),
        values.reshape(len(values), *shape),
        _watched(space.count(name), updates.shape[-1]),
        updates,
        tolerance,
        axis=axis,
        form=space.form(name),
        cuts=tuple(itertools.accumulate(view.shape[axis] for view in views[:-1])),
    )


def fitting_order(space: Space, names: Collection[str]) -> list[str]:
    """Tensors with enough elements to tell the most come first, and of those the quickest."""
    return sorted(
        names, key=lambda name: (-min(space.count(name), _WATCHED // 2), space.count(name))
    )


class ShortRuns:
    """A side's first steps under several kinds of gradient, with the parameters held still.

    Args:
        side: The black box.
        steps: How many are observed.
        norm: A global norm at which it does not clip.
        tolerance: How far two updates may be apart.
        matrices: The tensors that it orthogonalises, whose updates the guard on the norm blurs.
        shown: From a tensor's name to the sets of settings that may be its own.
    """

    def __init__(
        self,
        side: Side,
        steps: int,
        norm: float,
        tolerance: float,
        matrices: Collection[str],
        shown: Callable[[str], Sequence[Shown]] = lambda name: (),
    ) -> None:
        self.side, self.space, self.matrices = side, side.space, matrices
        self._steps, self._tolerance, self._shown = steps, tolerance, shown
        self._norm = norm / len(self.space.slices) ** 0.5
        self._has_large_tensor = max(map(self.space.count, self.space.slices)) >= _MANY_ELEMENTS
        self._runs: list[tuple[Array, Array, Array]] = []

    def _run(self, index: int) -> tuple[Array, Array, Array]:
        (many_sizes, magnitude), rng = _RUNS[index], np.random.default_rng([5, index])
        grads = rng.normal(size=(self._steps, self.space.size))
        # Spikes, at other steps in each run, show a limit on the update.
        grads *= np.where(np.arange(self._steps) % 5 == 2 + index % 3, _SPIKE, 1)[:, None]
        if index < 2:  # Then no β shows in the first update, even after a step at the rate 0.
            grads[0] = grads[min(1, self._steps - 1)]
        for name, where in self.space.slices.items():
            own = grads[:, where]
            if many_sizes and name not in self.matrices:
                own *= _FAINTEST ** rng.permutation(np.linspace(0, 1, own.shape[1]))
            own *= self._norm / np.linalg.norm(own, axis=1).max()
            if many_sizes and own.shape[1] == 1:
                own *= _FAINTEST ** rng.uniform(0.3, 1)
        values = magnitude * starting_values(rng, self.space.size)
        return grads, values, self.side.respond(grads, values)

    def observe(self, name: str) -> Observed:
        count, where = self.space.count(name), self.space.slices[name]
        runs = _FEW_RUNS if count >= _FEW_RUNS and self._has_large_tensor else len(_RUNS)
        self._runs += map(self._run, range(len(self._runs), runs))
        grads, values, updates = (
            np.stack([run[part][..., where] for run in self._runs[:runs]]) for part in range(3)
        )
        updates = updates[..., _watched(count, _WATCHED)].swapaxes(0, 1)
        seen = _observed(self.space, name, grads, values, updates, self.tolerance(name))
        return replace(seen, orthogonalized=name in self.matrices, shown=self._shown(name))

    def tolerance(self, name: str) -> float:
        guard = guard_allowance(np.array(2 * self._norm / _SPIKE)) if name in self.matrices else 0.0
        return self._tolerance + float(guard)


class WholeRun:
    """One run through all steps, with the parameters held still. Every side gets the same one.

    Args:
        tensors: Those that get gradients of their own.
        steps: The run's length.
        norm: A global norm at which no side clips.
        matrices: The tensors that a side orthogonalises.
        seed: Another gives other gradients and parameters.
    """

    def __init__(
        self,
        tensors: Representatives,
        steps: int,
        norm: float,
        matrices: Collection[str],
        seed: int = 0,
    ) -> None:
        self.tensors, self.steps, rng = tensors, steps, np.random.default_rng(10 + seed)
        period = min(steps, _PERIOD, max(_MOST_GRADIENTS // tensors.size, 7))
        self.grads = rng.normal(size=(period, tensors.size)) * rng.uniform(0.3, 1, (period, 1))
        self.values = starting_values(rng, tensors.size)
        blurred = {tensors.of[name] for name in matrices}
        for name, where in tensors.slices.items():
            if name not in blurred:  # Faint gradients show ε, if no L2 decay joins them.
                faint = np.arange(where.start, where.stop)[2::3]
                self.grads[:, faint] *= _FAINTEST ** rng.uniform(0.2, 0.9, len(faint))
                self.values[faint] = 0
            own = self.grads[:, where]
            own *= norm / len(tensors.of) ** 0.5 / np.linalg.norm(own, axis=1).max()

    def updates(
        self, side: Side, progress: Callable[[float], None]
    ) -> tuple[Mapping[str, slice], Iterator[tuple[int, Array]]]:
        """Start the run on a side. `progress` is told the share that is done.

        Returns:
            Each tensor's place in an update; and, some steps at a time, the first of those steps
            and their updates.
        """
        run = side.hold(self.tensors, self.values)
        chunk = steps_at_once(max(where.stop for where in run.places.values()))

        def chunks() -> Iterator[tuple[int, Array]]:
            for first in range(0, self.steps, chunk):
                progress(first / self.steps)
                steps = np.arange(first, min(first + chunk, self.steps))
                yield first, run.advance(self.grads[steps % len(self.grads)])

        return run.places, chunks()

    def observe(
        self,
        side: Side,
        names: Sequence[str],
        tolerance: Callable[[str], float],
        progress: Callable[[float], None],
    ) -> dict[str, Observed]:
        """Make the run on a side, and keep some elements of the named tensors' updates.

        Args:
            side: The black box.
            names: The tensors to observe.
            tolerance: Gives the tolerance of a tensor's updates, from its name.
            progress: Is told the share that is done.
        """
        space, (places, chunks) = self.tensors.space, self.updates(side, progress)
        most = int(np.clip(_MOST_KEPT // self.steps, _FEWEST_WATCHED, _WATCHED))
        watched = {name: places[name].start + _watched(space.count(name), most) for name in names}
        kept = {name: np.empty((self.steps, 1, len(own))) for name, own in watched.items()}
        for first, updates in chunks:
            for name, own in watched.items():
                kept[name][first : first + len(updates), 0] = updates[:, own]
        found = {}
        for name in names:
            where = self.tensors.slices[self.tensors.of[name]]
            grads, values = self.grads[None, :, where], self.values[None, where]
            found[name] = _observed(space, name, grads, values, kept[name], tolerance(name))
        return found
