"""The optimizer's state in JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.spec.errors import OptxError, listing
from optx.spec.recipe import Recipe, check_recipe, scheduled_settings, shared_scale, trained_groups

VERSION, EXTENDED_VERSION, KAHAN_VERSION = 1, 2, 1
SLOTS = ("mu", "nu", "momentum", "momentum_sum", "residue")


class RecipeState(NamedTuple):
    """The state of `optx.build` and of the Optax-style functions.

    Each moment is a tree like the parameters, with `optax.MaskedNode` where a leaf has no use
    for it, or `None` if the recipe has none.

    Attributes:
        version: The format of this state.
        count: The number of updates made, so the next one's rate is `schedule(count)`.
        learning_rate: The rate that the last update applied, before any `lr_scale`. It is `None`
            for `optx.scale_by`, which applies none.
        grad_norm: The last gradients' global norm, before clipping.
        mu: The first moment of Adam's kinds, Lamb and Lion, without bias correction.
        nu: Adam's second moment, without bias correction.
        momentum: Torch-form Muon's averaged momentum.
        momentum_sum: The summed momentum of SGD and of sum-form Muon.
        residue: What rounding took from 16-bit parameters, for Kahan summation to add back.
    """

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    learning_rate: jax.Array
    grad_norm: jax.Array
    mu: Any
    nu: Any
    momentum: Any
    momentum_sum: Any
    residue: Any


class ExtendedRecipeState(NamedTuple):
    """The state of a recipe that has a slot for which `RecipeState` has no field.

    That type cannot grow, since Flax and Orbax would then refuse its older checkpoints.

    Attributes:
        version: The format of this state.
        count: As in `RecipeState`.
        learning_rate: As in `RecipeState`.
        grad_norm: As in `RecipeState`.
        slots: By name, trees like the parameters. A slot with a shape of its own has that of
            torch's tensor, after any stacked axes, and is kept at a fused tensor's first leaf.
    """

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    learning_rate: jax.Array
    grad_norm: jax.Array
    slots: dict[str, Any]


class KahanState(NamedTuple):
    """The state of `optx.kahan`.

    Attributes:
        version: The format of this state.
        residue: What rounding took from each 16-bit parameter, and `optax.MaskedNode` for others.
    """

    version: jax.Array
    residue: Any


class GroupMetricsState(NamedTuple):
    """What `optx.build(group_metrics=True)` keeps beside its state, as a chain's second link would.

    Attributes:
        groups: By each group's name, the last update's `grad_norm`, `weight_norm` and
            `update_ratio`. No update reads them.
    """

    groups: dict[str, dict[str, jax.Array]]


State = RecipeState | ExtendedRecipeState
_VERSIONS = {RecipeState: VERSION, ExtendedRecipeState: EXTENDED_VERSION, KahanState: KAHAN_VERSION}


def check_state(state: object) -> None:
    """Refuse the state of another optimizer or of a later release."""
    if not isinstance(state, State):
        parts = dict.fromkeys(_state_types(state))
        holding = f" of {listing(parts)}" if type(state) is tuple and parts else ""
        raise OptxError(
            f"update needs the state that this optimizer's init returned, got "
            f"{type(state).__name__}{holding}. Optax's own state has another layout; and a "
            "checkpoint must be restored into the tree of tx.init"
        )
    check_version(state)


def check_version(state: State | KahanState) -> None:
    """Refuse state from a later release. Under `jit` there is no value to look at."""
    known = _VERSIONS[type(state)]
    if not isinstance(state.version, jax.core.Tracer) and int(state.version) > known:
        raise OptxError(
            f"the optimizer state has format version {int(state.version)}, "
            f"and this optx reads up to {known}: upgrade optx"
        )


def _state_types(state: object) -> list[str]:
    """The parts of an `optax.chain`'s state."""
    if type(state) is tuple:
        return [name for part in state for name in _state_types(part)]
    return [type(state).__name__]


def _nodes(tree: Any, kind: Any) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def find_state(caller: str, opt_state: Any) -> State:
    """Our state, wherever a chain or a wrapper keeps it."""
    states: list[State] = _nodes(opt_state, State)
    if len(states) != 1:
        raise OptxError(
            f"{caller} needs exactly one optx state, and found {len(states)}: "
            "pass the part of the state that holds the one you mean"
        )
    return states[0]


def metrics(opt_state: Any, recipe: Recipe | None = None) -> dict[str, jax.Array]:
    """Return the last update's `learning_rate` and `grad_norm`, for logging. It works under `jit`.

    `optx.scale_by` applies no rate, so its state gives only the norm of what it was passed.
    After `optx.build(group_metrics=True)`, each group's figures are there too.

    Args:
        opt_state: Any state that holds ours: a chain's, a wrapper's or `nnx.Optimizer.opt_state`.
        recipe: With it, each group's rate and scheduled settings are added, under names such as
            `group0/learning_rate`, or with the group's `name` in place of `group0`.

    Examples:
        >>> import optx
        >>> tx, params = optx.sgd(0.5), jnp.array([3.0, 4.0])
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> {name: float(x) for name, x in metrics(state).items()}
        {'learning_rate': 0.5, 'grad_norm': 5.0}
    """
    state = find_state("metrics", opt_state)
    fields = {name: getattr(state, name) for name in ("count", "learning_rate", "grad_norm")}
    for measured in _nodes(opt_state, GroupMetricsState):
        for label, figures in measured.groups.items():
            fields |= {f"{label}/{name}": x for name, x in figures.items()}
    found = {name: leaf for name, field in fields.items() for leaf in jax.tree.leaves(field)}
    step = found.pop("count") - 1
    if recipe is None:
        return found
    for position, label in trained_groups(check_recipe(recipe)).items():
        group = recipe.groups[position]
        rate = (group.schedule or recipe.schedule)(step) * shared_scale(group)
        found[f"{label}/learning_rate"] = jnp.where(step >= group.start_step, rate, 0)
        for name, curve in scheduled_settings(group).items():
            found[f"{label}/{name}"] = curve(step)
    return found
