"""Read the state of any Optax chain.

Only Optax's own state types and ours are known by their fields. What any other type holds is
explained by tracing and running the chain.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.parity import private_jax
from optx.parity.adapters.user_code import failure
from optx.parity.arrays import has_values, placed_like, to_numpy
from optx.spec.errors import OptxError, listing
from optx.spec.recipe import planned_steps
from optx.transforms.engine import recipes_in
from optx.transforms.saved_trees import Path, plain
from optx.transforms.state import (
    SLOTS,
    ExtendedRecipeState,
    GroupMetricsState,
    KahanState,
    RecipeState,
    check_version,
)

MOST_MICRO_STEPS = 4096
"""How long to wait for a `MultiSteps` to apply an update."""
ROW_MEANS, COLUMN_MEANS = "v_row", "v_col"
"""The factors of Optax's Adafactor."""
_ORDINARY, _CONTRASTING = (1e-5, 0.5), (-3.0, -2.0)
"""The value of every gradient and of every parameter, in two runs that no counter tells apart."""
_TOLERANCE = 1e-3
"""For a float that follows from the step, such as a power of β that each update multiplies."""

Values = dict[int, Any]
"""Some of a state's leaves, by position."""


class Role(Enum):
    """What a field of a known state type holds, where that is not a slot."""

    COUNT = auto()
    SETTING = auto()
    """A constant, or a record that no later update depends on."""
    MICRO_STEP = auto()
    ACCUMULATOR = auto()
    INNER = auto()
    """The state of another transformation."""


_COUNTED: dict[str, Role | str] = {"count": Role.COUNT}
_INJECTED = _COUNTED | {"hyperparams": Role.SETTING, "inner_state": Role.INNER}
_OPTAX: dict[str, dict[str, Role | str]] = {
    "ScaleByAdamState": _COUNTED | {"mu": "mu", "nu": "nu"},
    "ScaleByLionState": _COUNTED | {"mu": "mu"},
    "MuonState": _COUNTED | {"mu": "momentum", "ns_coeffs": Role.SETTING},
    "TraceState": {"trace": "momentum_sum"},
    "EmaState": _COUNTED | {"ema": "step_average"},
    "FactoredState": _COUNTED | {"v": "nu", "v_row": ROW_MEANS, "v_col": COLUMN_MEANS},
    "ScaleByRmsState": {"nu": "nu"},
    "ScaleByRStdDevState": {"mu": "mu", "nu": "nu"},
    "ScaleByRmsWithCountState": _COUNTED | {"nu": "nu"},
    "ScaleByRStdDevWithCountState": _COUNTED | {"mu": "mu", "nu": "nu"},
    "ScaleByAdemamixState": _COUNTED
    | {"count_m2": Role.COUNT, "m1": "mu", "m2": "slow_mu", "nu": "nu"},
    "ScheduleFreeState": {"b1": Role.SETTING, "z": "z"},
    "ScaleByScheduleState": _COUNTED,
    "WrappedScheduleState": _COUNTED,
    "WeightDecaySchedule": _COUNTED,
    "InjectHyperparamsState": _INJECTED,
    "InjectStatefulHyperparamsState": _INJECTED | {"hyperparams_states": Role.INNER},
    "MultiStepsState": {
        "mini_step": Role.MICRO_STEP,
        "gradient_step": Role.COUNT,
        "inner_opt_state": Role.INNER,
        "acc_grads": Role.ACCUMULATOR,
        "skip_state": Role.SETTING,
    },
    "ApplyIfFiniteState": {
        **dict.fromkeys(("notfinite_count", "last_finite", "total_notfinite"), Role.SETTING),
        "inner_state": Role.INNER,
    },
    "ZeroNansState": {"found_nan": Role.SETTING},
}
"""The role of each field, or the slot that it holds. By name, since Optax exports only some."""
_SHARED = {"max_lr": "lr_max", "weight_sum": "weight_sum"}
"""Schedule-free's numbers, which Optax keeps once, and the slots that hold them for a tensor."""
_OURS = _COUNTED | dict.fromkeys(("version", "learning_rate", "grad_norm"), Role.SETTING)


@dataclass
class OptaxState:
    """A chain's state as a list of leaves, and the positions in that list of each kind.

    Attributes:
        tx: The chain.
        params: The parameters that it updates.
        leaves: The state's arrays. A conversion to Optax replaces them.
        structure: The tree that they make up.
        paths: Each leaf's path, for messages.
        per_parameter: For each leaf of the parameters, its arrays: by slot in a known type, and in
            any other by the path of their tree, which starts with a slash.
        counts: The counts of updates in known types.
        micro_steps: Where each `MultiSteps` stands in its accumulation.
        accumulators: The gradients that it has summed so far.
        updates_made: Its own count of updates, which is among `counts` too.
        others: All else that unknown types hold.
        shared: Those of `others` that are the same slot of every tensor, by its name.
    """

    tx: Any
    params: Any
    leaves: list[Any]
    structure: Any
    paths: list[str]
    per_parameter: list[dict[str, int]]
    counts: list[int] = field(default_factory=list)
    micro_steps: list[int] = field(default_factory=list)
    accumulators: list[int] = field(default_factory=list)
    updates_made: list[int] = field(default_factory=list)
    others: list[int] = field(default_factory=list)
    shared: dict[str, int] = field(default_factory=dict)

    @property
    def has_plain_counts(self) -> bool:
        """Whether everything that follows from the step is known to equal it."""
        return not self.others and len(self.micro_steps) <= 1

    def number(self, position: int) -> int:
        return int(to_numpy(self.leaves[position]))

    def update(self, grads: Any, leaves: Sequence[Any], params: Any) -> tuple[list[Any], ...]:
        """The leaves of the chain's updates and of its new state, from these leaves of a state."""
        state = jax.tree.unflatten(self.structure, leaves)
        updates, state = self.tx.update(grads, state, params)
        return jax.tree.leaves(updates), self.aligned(state, leaves)

    def aligned(self, other: Any, defaults: Sequence[Any]) -> list[Any]:
        """Another state's leaves at these positions. Ours compensates no wider parameters."""
        found = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(other)}
        return list(map(found.get, self.paths, defaults))

    @functools.cached_property
    def used(self) -> set[int]:
        """The leaves that the next update or any later one depends on."""
        try:
            traced = jax.make_jaxpr(self.update)(self.params, self.leaves, self.params).jaxpr
        except Exception as error:
            raise failure("the Optax chain in JAX", "when it was traced", error) from error
        first, size = len(self.per_parameter), len(self.leaves)
        used: set[int] = set()
        while True:
            outputs = [True] * (len(traced.outvars) - size) + [i in used for i in range(size)]
            inputs = private_jax.used_inputs(traced, outputs)[first : first + size]
            if (more := used | set(np.flatnonzero(inputs).tolist())) == used:
                return used
            used = more


def state_shapes(tx: Any, params: Any) -> Any:
    """The state of `tx` for these parameters, without values."""
    try:
        return jax.eval_shape(tx.init, params)
    except OptxError:
        raise
    except Exception as error:
        raise failure("the Optax chain's init in JAX", "before step 0", error) from error


def length_of_recipes(tx: Any, params: Any) -> int | None:
    """The length of the run that a chain's recipes were made for, if nothing else in it counts.

    Any other link that counts may follow a longer schedule.
    """
    lengths = [planned_steps(recipe) for recipe, _ in recipes_in(tx, params)]
    if not any(lengths):
        return None
    state = read_state(tx, state_shapes(tx, params), params)
    if state.others or len(state.counts) != len(state.updates_made) + len(lengths):
        return None
    return max(filter(None, lengths))


def injected_chain(opt_state: Any, params: Any) -> tuple[Any, Any] | None:
    """The chain that a state of `optax.inject_hyperparams` shows, and that part of the state.

    It is `None` if the state has other arrays, or a mask, whose function no state shows. `sgd` is
    not tried, since its state is the same with Nesterov's momentum and without.
    """
    parts = jax.tree.leaves(opt_state, is_leaf=lambda node: hasattr(node, "hyperparams"))
    if len(parts) != 1 or not hasattr(state := parts[0], "hyperparams_states"):
        return None
    values = {
        # Of a schedule, the state shows the last value only.
        name: optax.constant_schedule(float(x)) if name in state.hyperparams_states else float(x)
        for name, x in state.hyperparams.items()
        if not np.shape(x)
    }
    structure: Any = jax.tree.structure(state)
    for factory in (optax.adam, optax.adamw, optax.lamb, optax.lion):
        with suppress(TypeError):  # It takes other arguments.
            tx = optax.inject_hyperparams(factory)(**values)
            if structure == jax.tree.structure(state_shapes(tx, params)):
                return tx, state
    return None


def read_state(tx: Any, opt_state: Any, params: Any) -> OptaxState:
    """Sort the leaves of `opt_state`, which is a state of `tx` for `params`, by what they are."""
    shapes = {plain(path): np.shape(x) for path, x in jax.tree.leaves_with_path(params)}
    arrays: dict[Path, dict[str, int]] = {path: {} for path in shapes}
    with_paths, structure = jax.tree.flatten_with_path(opt_state)
    leaves, paths = [x for _, x in with_paths], [jax.tree_util.keystr(k) for k, _ in with_paths]
    state = OptaxState(tx, params, leaves, structure, paths, list(arrays.values()))
    roles = dict(_roles(opt_state, ()))
    accumulating = {path[:-1] for path, role in roles.items() if role is Role.MICRO_STEP}
    lists = {
        Role.COUNT: state.counts,
        Role.MICRO_STEP: state.micro_steps,
        Role.ACCUMULATOR: state.accumulators,
    }
    for position, (keys, x) in enumerate(with_paths):
        path = plain(keys)
        splits = [(path[:end], path[end:]) for end in range(len(path) + 1)]
        role, parameter = next(((roles[a], b) for a, b in splits if a in roles), (None, ()))
        if role is Role.COUNT and accumulating:
            if path[:-1] in accumulating:
                state.updates_made.append(position)
            elif not any(start in accumulating for start, _ in splits):
                role = None  # It counts micro-batches.
        alike = [(tree, rest) for tree, rest in splits if shapes.get(rest) == np.shape(x)]
        if isinstance(role, Role):
            lists.get(role, []).append(position)
        elif role and parameter in arrays and role not in arrays[parameter]:
            arrays[parameter][role] = position
        elif alike and jnp.issubdtype(jnp.result_type(x), jnp.floating):
            tree, parameter = alike[0]
            arrays[parameter]["/" + "/".join(tree)] = position
        else:
            state.others.append(position)
            if path and path[-1] in _SHARED:
                state.shared[_SHARED[path[-1]]] = position
    for path, slots in arrays.items():
        if {ROW_MEANS, "nu"} <= slots.keys():  # Adafactor has placeholders for what it lacks.
            is_factored = np.shape(leaves[slots["nu"]]) != shapes[path]
            for name in ["nu"] if is_factored else [ROW_MEANS, COLUMN_MEANS]:
                del slots[name]
    return state


def _roles(node: Any, path: Path) -> Iterator[tuple[Path, Role | str]]:
    """The role or the slot of each field of each known type within `node`."""
    fields = _fields(node)
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    for keys, child in children:
        if not keys:
            return
        here = (*path, jax.tree_util.keystr(keys, simple=True))
        if isinstance(node, ExtendedRecipeState) and here[-1] == "slots":
            yield from (((*here, name), name) for name in child)
        elif fields.get(here[-1], Role.INNER) is not Role.INNER:
            yield here, fields[here[-1]]
        else:
            yield from _roles(child, here)


def _fields(node: Any) -> dict[str, Role | str]:
    if isinstance(node, RecipeState | ExtendedRecipeState | KahanState):
        if has_values(version := jax.tree.leaves(node.version)[0]):
            check_version(node._replace(version=jnp.asarray(to_numpy(version))))
        return _OURS | {slot: slot for slot in SLOTS}
    if isinstance(node, GroupMetricsState):
        return {"groups": Role.SETTING}
    kind = type(node)
    return _OPTAX.get(kind.__name__, {}) if kind.__module__.startswith("optax.") else {}


def read_count(state: OptaxState, step: int | None) -> int | None:
    """The number of updates that the state has seen, or `step` if nothing in it counts them."""
    if any(map(state.number, state.micro_steps)):
        raise OptxError(
            "MultiSteps holds gradients that it has not applied: convert right after an update"
        )
    unknown = [i for i in state.others if i in state.used]
    counters = state.counts + [i for i in unknown if _is_integer(state.leaves[i])]
    if not counters:
        return step
    found = set(map(state.number, counters))
    if not state.has_plain_counts:
        # A counter may start anywhere, and run up or down.
        after = _counters(state)
        start = after(0)
        guesses = {abs(state.number(i) - int(start[i])) for i in counters} | {step or 0}
        found = {n for n in guesses if _agrees(state, after(n), state.counts + unknown)}
    if len(found) != 1:
        counts = {state.paths[i]: state.number(i) for i in counters}
        raise OptxError(f"the Optax state must have one step count, but has {counts}")
    if step is not None and step not in found:
        raise OptxError(f"step is {step}, but the Optax state has seen {found.pop()} updates")
    return found.pop()


def _agrees(state: OptaxState, values: Values, positions: Sequence[int]) -> bool:
    return all(
        np.allclose(
            to_numpy(state.leaves[i]),
            to_numpy(values[i]),
            rtol=0 if _is_integer(values[i]) else _TOLERANCE,
        )
        for i in positions
        if not _is_key(values[i])
    )


def initialize(state: OptaxState, count: int) -> None:
    """Give a state of shapes its fresh values, and the counters after `count` updates."""
    state.leaves = jax.tree.leaves(state.tx.init(state.params))
    is_plain = state.has_plain_counts
    values: Values = dict.fromkeys(state.counts, count) if is_plain else _counters(state)(count)
    for position, value in values.items():
        like = state.leaves[position]
        if not _is_key(like):
            value = placed_like(np.asarray(to_numpy(value), jnp.result_type(like)), like)
        state.leaves[position] = value


def _counters(state: OptaxState) -> Callable[[int], Values]:
    """A function that gives every leaf that follows from the step alone, after so many updates."""
    known = state.counts + state.micro_steps
    others = [i for i in state.others if i in state.used or _is_integer(state.leaves[i])]
    run = _run_of(state, known + others)

    def differing(count: int) -> set[int]:
        a, b = run(count, *_ORDINARY), run(count, *_CONTRASTING)
        found = {i for i in a if not bool(jnp.all(a[i] == b[i]))}
        if needed := sorted(found.intersection(others) & state.used):
            raise OptxError(
                "the Optax state holds what depends on past gradients, and torch has no twin for "
                f"it: {listing((state.paths[i] for i in needed), 3)}"
            )
        return found

    records = differing(2)
    if records.intersection(others):  # Nothing reads them, and they would need the whole update.
        run = _run_of(state, known + [i for i in others if i not in records])

    def after(count: int) -> Values:
        if records.isdisjoint(known):  # Otherwise the chain skips the large gradients.
            differing(count)
        return run(count, *_ORDINARY)

    return after


def _run_of(state: OptaxState, positions: Sequence[int]) -> Callable[..., Values]:
    """A run on constant gradients and parameters, of which only these leaves are kept.

    It takes no time, since XLA drops all work that they do not depend on.
    """

    def filled(value: Any) -> Any:
        return jax.tree.map(lambda x: jnp.full(x.shape, value, x.dtype), state.params)

    def kept(leaves: Sequence[Any]) -> Values:
        return {i: _cast_like(leaves[i], state.leaves[i]) for i in positions}

    @jax.jit
    def run(count: Any, g: Any, p: Any) -> Values:
        def is_short(carry: tuple[Any, Values]) -> Any:
            calls, values = carry
            made = functools.reduce(jnp.minimum, [values[i] for i in state.updates_made], calls)
            return (made < count) & (calls // MOST_MICRO_STEPS < count)

        def call(carry: tuple[Any, Values]) -> tuple[Any, Values]:
            calls, values = carry
            fresh = jax.tree.leaves(state.tx.init(filled(p)))  # Here, so that XLA can fold it.
            leaves = [values.get(i, x) for i, x in enumerate(fresh)]
            return calls + 1, kept(state.update(filled(g), leaves, filled(p))[1])

        first = kept(jax.tree.leaves(state.tx.init(filled(p))))
        last: Values = jax.lax.while_loop(is_short, call, (0, first))[1]
        return last

    return run


def _cast_like(x: Any, like: Any) -> Any:
    return x if _is_key(like) else jnp.asarray(x).astype(jnp.result_type(like))


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jnp.issubdtype(x.dtype, jax.dtypes.extended))


def _is_integer(x: Any) -> bool:
    return not np.shape(x) and bool(jnp.issubdtype(jnp.result_type(x), jnp.integer))
