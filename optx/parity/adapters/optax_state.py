"""Read the state of any Optax chain: by its types where they are known, and else by running it."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity import private_jax
from optx.parity.adapters.user_code import failure
from optx.parity.arrays import to_numpy, without_values
from optx.spec.errors import OptxError, listing
from optx.transforms.saved_trees import Path, plain
from optx.transforms.state import SLOTS, ExtendedRecipeState, KahanState, RecipeState, check_version


class Role(Enum):
    COUNT = auto()
    SETTING = auto()
    """A constant, or a record that no later update depends on."""
    MICRO_STEP = auto()
    ACCUMULATOR = auto()
    INNER = auto()
    """The state of another transformation."""


_ROW_MEANS, _COLUMN_MEANS = "v_row", "v_col"
_COUNTED: dict[str, Role | str] = {"count": Role.COUNT}
_INJECTED = _COUNTED | {"hyperparams": Role.SETTING, "inner_state": Role.INNER}
_OPTAX: dict[str, dict[str, Role | str]] = {
    "ScaleByAdamState": _COUNTED | {"mu": "mu", "nu": "nu"},
    "ScaleByLionState": _COUNTED | {"mu": "mu"},
    "MuonState": _COUNTED | {"mu": "momentum", "ns_coeffs": Role.SETTING},
    "TraceState": {"trace": "momentum_sum"},
    "EmaState": _COUNTED | {"ema": "step_average"},
    "FactoredState": _COUNTED | {"v": "nu", "v_row": _ROW_MEANS, "v_col": _COLUMN_MEANS},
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
_OURS = _COUNTED | dict.fromkeys(("version", "learning_rate", "grad_norm"), Role.SETTING)


class Held(NamedTuple):
    """An array that belongs to one leaf of the parameters."""

    position: int
    averaged_axis: int | None = None
    """The leaf's axis that it lacks, if it is one of Adafactor's factors."""


@dataclass
class Survey:
    """A state's leaves, and the positions among them of each kind.

    Attributes:
        slots: For each leaf of the parameters, its arrays in known types, by slot.
        unrecognised: For each leaf, the arrays of its shape in other types, by their tree's path.
        others: All else that other types hold.
        updates_made: The counts of `MultiSteps`, which are among `counts` too.
        look_alikes: The types that were taken for Optax's by their name and fields alone.
    """

    leaves: list[Any]
    structure: Any
    paths: list[str]
    slots: list[dict[str, Held]]
    unrecognised: list[dict[str, Held]]
    counts: list[int] = field(default_factory=list)
    settings: list[int] = field(default_factory=list)
    micro_steps: list[int] = field(default_factory=list)
    accumulators: list[int] = field(default_factory=list)
    updates_made: list[int] = field(default_factory=list)
    others: list[int] = field(default_factory=list)
    look_alikes: set[str] = field(default_factory=set)

    def state(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def is_array(self, position: int) -> bool:
        return bool(np.shape(self.leaves[position]))

    @property
    def has_plain_counts(self) -> bool:
        """Whether everything that follows from the step is known to equal it."""
        return not self.others and len(self.micro_steps) <= 1

    def number(self, position: int) -> int:
        return int(to_numpy(self.leaves[position]))


def survey(state: Any, params: Any, *, trust_look_alikes: bool = False) -> Survey:
    shapes = {plain(path): np.shape(x) for path, x in jax.tree.leaves_with_path(params)}
    index = {path: number for number, path in enumerate(shapes)}
    with_paths, structure = jax.tree.flatten_with_path(state)
    found = Survey(
        [x for _, x in with_paths],
        structure,
        [jax.tree_util.keystr(path) for path, _ in with_paths],
        [{} for _ in index],
        [{} for _ in index],
    )
    roles = dict(_roles(state, (), found.look_alikes if trust_look_alikes else None))
    accumulating = {path[:-1] for path, role in roles.items() if role is Role.MICRO_STEP}
    lists = {
        Role.COUNT: found.counts,
        Role.SETTING: found.settings,
        Role.MICRO_STEP: found.micro_steps,
        Role.ACCUMULATOR: found.accumulators,
    }
    for position, (keys, x) in enumerate(with_paths):
        path = plain(keys)
        ends = range(len(path) + 1)
        owner = next((path[:end] for end in ends if path[:end] in roles), None)
        role = None if owner is None else roles[owner]
        if role is Role.COUNT and accumulating:
            if path[:-1] in accumulating:
                found.updates_made.append(position)
            elif not any(path[:end] in accumulating for end in ends):
                role = None  # It counts micro-batches.
        if isinstance(role, Role):
            lists[role].append(position)
            continue
        if role is not None and owner is not None:
            if (leaf := path[len(owner) :]) not in index:
                raise OptxError(
                    f"the Optax state holds {found.paths[position]}, which params lacks"
                )
            if _is_placeholder(role, np.shape(x), shapes[leaf], roles, owner):
                found.settings.append(position)
                continue
            if role not in found.slots[index[leaf]]:
                found.slots[index[leaf]][role] = Held(position, _averaged(role, shapes[leaf]))
                continue
        start = next((end for end in ends if shapes.get(path[end:]) == np.shape(x)), None)
        if start is not None and jnp.issubdtype(jnp.result_type(x), jnp.floating):
            found.unrecognised[index[path[start:]]]["/".join(path[:start])] = Held(position)
        else:
            found.others.append(position)
    for slots in found.slots:
        if _ROW_MEANS in slots and "nu" in slots:  # The leaf is not factored.
            found.settings += [slots.pop(name).position for name in (_ROW_MEANS, _COLUMN_MEANS)]
    return found


def _is_placeholder(
    slot: str, shape: tuple[int, ...], leaf: tuple[int, ...], roles: Any, owner: Path
) -> bool:
    """Where Adafactor factors a leaf, one number stands in for its whole second moment."""
    return slot == "nu" and shape != leaf and (*owner[:-1], _ROW_MEANS) in roles


def _averaged(slot: str, shape: tuple[int, ...]) -> int | None:
    """Optax's rows are means over the longest axis, and its columns over the next."""
    if slot not in (_ROW_MEANS, _COLUMN_MEANS) or len(shape) < 2:
        return None
    return int(np.argsort(shape)[-1 if slot == _ROW_MEANS else -2])


def _roles(node: Any, path: Path, look_alikes: set[str] | None) -> Iterator[tuple[Path, Any]]:
    """The role of each field of each known type within `node`."""
    fields = _fields(node, look_alikes)
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    for place, (keys, child) in enumerate(children):
        if not keys:
            return
        here = (*path, jax.tree_util.keystr(keys, simple=True))
        if isinstance(node, ExtendedRecipeState) and here[-1] == "slots":
            yield from (((*here, name), name) for name in child)
        elif fields.get(here[-1], Role.INNER) is not Role.INNER:
            yield here, fields[here[-1]]
        elif type(child).__name__ != "TraceState" or _precedes_the_rate(node, place):
            yield from _roles(child, here, look_alikes)


def _precedes_the_rate(chain: Any, place: int) -> bool:
    """A trace that comes after the learning rate sums steps, and not gradients."""
    if type(chain) is not tuple:
        return False
    scheduled = any(type(part).__name__ == "ScaleByScheduleState" for part in chain[:place])
    return place + 1 < len(chain) and not scheduled


def _fields(node: Any, look_alikes: set[str] | None) -> dict[str, Role | str]:
    if isinstance(node, RecipeState | ExtendedRecipeState | KahanState):
        if not isinstance(version := jax.tree.leaves(node.version)[0], jax.ShapeDtypeStruct):
            check_version(node._replace(version=jnp.asarray(to_numpy(version))))
        return _OURS | {slot: slot for slot in SLOTS}
    kind = type(node)
    fields = _OPTAX.get(kind.__name__, {})
    if not fields or kind.__module__.startswith("optax."):
        return fields
    if look_alikes is None or set(getattr(kind, "_fields", ())) != fields.keys():
        return {}
    look_alikes.add(f"{kind.__module__}.{kind.__name__}")
    return fields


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
            used = private_jax.used_inputs(traced, outputs)[first : first + size]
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


def fresh_shapes(tx: Any, params: Any) -> Any:
    try:
        return jax.eval_shape(tx.init, params)
    except OptxError:
        raise
    except Exception as error:
        raise failure("the Optax chain's init in JAX", "before step 0", error) from error


def fresh_leaves(
    tx: Any, params: Any, shapes: Sequence[Any], replaced: Collection[int]
) -> list[Any]:
    """The state's leaves. Of those that are `replaced`, only the form and the placement."""
    arrays = jax.tree.leaves(params)
    shardings = {getattr(x, "sharding", None) for x in arrays}
    if len(shardings) > 1 or isinstance(shardings.pop(), jax.sharding.NamedSharding):
        # Only running it shows how the chain shards its state.
        leaves = jax.tree.leaves(tx.init(params))
        return [without_values(x, x) if i in replaced else x for i, x in enumerate(leaves)]

    @jax.jit
    def the_rest(params: Any) -> dict[int, Any]:
        return {i: x for i, x in enumerate(jax.tree.leaves(tx.init(params))) if i not in replaced}

    made = the_rest(params)
    return [made[i] if i in made else without_values(x, arrays[0]) for i, x in enumerate(shapes)]
