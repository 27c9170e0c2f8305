"""The one Optax transformation behind `build` and the Optax-style functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.schedules import constant
from optx.spec import checks
from optx.spec.algorithms import reach, running
from optx.spec.algorithms.ops import Array
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import resolve
from optx.spec.plan import Plan
from optx.spec.recipe import Recipe, check_recipe, scheduled_settings, try_out
from optx.spec.review import plan_leaves, refuse_misses
from optx.transforms import manual_axes
from optx.transforms.sharding import zeros_like
from optx.transforms.state import (
    EXTENDED_VERSION,
    SLOTS,
    VERSION,
    ExtendedRecipeState,
    RecipeState,
    State,
    check_state,
)
from optx.transforms.stepping import Inputs, Options, Slots, take_step
from optx.transforms.tasks import Task, make_tasks, select
from optx.transforms.trees import describe, describe_model

Curve = Callable[[jax.Array], Array]
"""A setting as a function of the number of updates made."""


@dataclass(frozen=True, eq=False)
class Setup:
    """A recipe, and the numbers that may be traced and so cannot be part of one."""

    recipe: Recipe
    layout: Layout
    rate: Curve
    peak: Array
    overrides: Sequence[Mapping[str, Curve]] = field(default=())
    """For each group, settings that replace its algorithm's; `weight_decay` multiplies its own."""
    mask: Any = None
    direction_only: bool = False


def transformation(setup: Setup) -> optax.GradientTransformationExtraArgs:
    recipe = try_out(setup.recipe)
    # Without its schedule, so that recipes that differ in nothing else share a compiled step.
    rules = replace(recipe, schedule=constant(1.0))
    warn = manual_axes.warn_once()
    curves: list[dict[str, Curve]] = [
        {**scheduled_settings(group), **(setup.overrides[index] if setup.overrides else {})}
        for index, group in enumerate(recipe.groups)
    ]

    def init(params: Any) -> State:
        leaves, structure = jax.tree.flatten(params)
        described = describe(params)
        tasks = make_tasks(rules, described, setup.layout)
        refuse_misses(
            rules, [t for block in resolve(described, setup.layout) for t in block.tensors]
        )
        slots = _fresh_slots(tasks, _slot_names(recipe, tasks), leaves)
        trees = {name: jax.tree.unflatten(structure, arrays) for name, arrays in slots.items()}
        dtype = "float64" if any(task.dtype == "float64" for task in tasks) else "float32"
        rate: Any = None if setup.direction_only else jnp.zeros((), dtype)
        counters = jnp.zeros((), jnp.int32), rate, jnp.zeros((), dtype)
        if _fits_recipe_state(tasks):
            return RecipeState(jnp.asarray(VERSION, jnp.int32), *counters, *map(trees.get, SLOTS))
        return ExtendedRecipeState(jnp.asarray(EXTENDED_VERSION, jnp.int32), *counters, trees)

    def update(updates: Any, state: State, params: Any = None, **_: Any) -> tuple[Any, State]:
        if params is None and not setup.direction_only:
            raise OptxError("update needs params, got None: call tx.update(grads, state, params)")
        check_state(state)
        like = updates if params is None else params
        leaves, structure = jax.tree.flatten(like)
        described = describe(like)
        tasks = make_tasks(rules, described, setup.layout)
        split: tuple[manual_axes.MeshAxes, ...] = ()
        if manual_axes.in_shard_map():
            split = manual_axes.check_step(rules, tasks, leaves, state.count, warn)
            manual_axes.check_stacks(rules, described, setup.layout, split)
        grads = _flatten_like(structure, updates, "gradients")
        trees = state._asdict() if isinstance(state, RecipeState) else state.slots
        names = _slot_names(recipe, tasks)
        if missing := [name for name in names if trees.get(name) is None]:
            raise OptxError(
                f"the optimizer state has no {listing(missing)}, as when it was stored without "
                "Kahan summation: carry it over with optx.migrate_state(opt_state, tx, params)"
            )
        slots = {name: _flatten_like(structure, trees[name], "state") for name in names}
        _check_fit(tasks, grads, slots)

        rate, count = setup.rate(state.count), optax.safe_increment(state.count)
        values = [
            {
                "lr": group.schedule(state.count) if group.schedule else rate,
                "peak": group.schedule.peak if group.schedule else setup.peak,
                **{name: curve(state.count) for name, curve in own.items()},
            }
            for group, own in zip(recipe.groups, curves, strict=True)
        ]
        trained = {view.index for task in tasks for view in task.block.views}
        inputs = Inputs(
            [None] * len(leaves) if params is None else leaves,
            [g if i in trained else None for i, g in enumerate(grads)],
            slots,
            count,
            values,
            _flat_mask(setup.mask, like),
        )
        options = Options(recipe.clip_norm, recipe.clip_eps, setup.direction_only, split)
        changes, slots, norm = take_step(tasks, options, inputs)
        changes = [
            _frozen_update(*pair) if x is None else x
            for x, *pair in zip(changes, leaves, grads, strict=True)
        ]
        trees = {name: jax.tree.unflatten(structure, slots[name]) for name in names}
        if not setup.direction_only:
            state = state._replace(learning_rate=jnp.asarray(rate, state.learning_rate.dtype))
        return jax.tree.unflatten(structure, changes), state._replace(
            count=count,
            grad_norm=norm.astype(state.grad_norm.dtype),
            **(trees if isinstance(state, RecipeState) else {"slots": trees}),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _fits_recipe_state(tasks: Sequence[Task]) -> bool:
    return all(n in SLOTS and s.shape is None for task in tasks for n, s in task.slots.items())


def _slot_names(recipe: Recipe, tasks: Sequence[Task]) -> list[str]:
    names = {name for task in tasks for name in task.slots}
    # `RecipeState` also has the moments of a group that takes no leaf, as its checkpoints do.
    for group in recipe.groups:
        is_ours = type(group.algorithm).__module__.startswith("optx.spec.")
        if is_ours and reach(group.algorithm) != "anything":
            names.update(running.slots_of(group.algorithm, (1, 1)))
    return sorted(names | {running.RESIDUE} if recipe.kahan else names)


def _fresh_slots(tasks: Sequence[Task], names: Sequence[str], leaves: Sequence[Any]) -> Slots:
    slots: Slots = {name: [optax.MaskedNode()] * len(leaves) for name in names}
    for task in tasks:
        views = {view.index: view for view in task.block.views}
        for name, slot in task.slots.items():
            for index, shape in task.places(name).items():
                if slot.shape is None:
                    fresh = zeros_like(leaves[index], task.state_dtype)
                else:
                    fresh = jnp.zeros(shape, task.state_dtype)
                if slot.start:
                    start = leaves[index] if slot.start == "parameter" else slot.start
                    fresh = fresh + jnp.asarray(start, task.state_dtype)
                if not isinstance(held := slots[name][index], optax.MaskedNode):
                    fresh = select(views[index], task.layers, fresh, held, slot.shape)
                slots[name][index] = fresh
    return slots


def _flatten_like(structure: Any, tree: Any, what: str) -> list[Any]:
    try:
        return list(structure.flatten_up_to(tree))
    except (ValueError, TypeError) as error:
        raise OptxError(f"the {what} and params are different trees: {str(error)[:300]}") from None


def _flat_mask(mask: Any, params: Any) -> list[Any] | None:
    """One flag per leaf, from a tree of flags, a prefix of one, or a function that makes one."""
    if mask is None:
        return None
    # An Equinox module is callable, but its flags are not.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    flags = jax.tree.leaves(mask)
    if [leaf.path for leaf in describe(mask)] == [leaf.path for leaf in describe(params)]:
        return flags  # nnx.Optimizer strips the boxes from params, but not from the mask.
    parts = _flatten_like(jax.tree.structure(mask), params, "mask")
    return [flag for flag, part in zip(flags, parts, strict=True) for _ in jax.tree.leaves(part)]


def _check_fit(tasks: Sequence[Task], grads: list[Any], slots: Slots) -> None:
    misfits = []
    for task in tasks:
        for view in task.block.views:
            g = grads[view.index]
            if not jax.tree_util.all_leaves([g]) or jnp.iscomplexobj(g):
                got = "complex" if jax.tree_util.all_leaves([g]) else type(g).__name__
                raise OptxError(f"the gradient of {view.leaf} must be dense and real, got {got}")
            if jnp.shape(g) != view.leaf.shape:
                raise OptxError(
                    f"the gradient of {view.leaf} has shape {jnp.shape(g)}, not {view.leaf.shape}"
                )
        for name in task.slots:
            held = {i: getattr(slots[name][i], "shape", None) for i in task.places(name)}
            if held != task.places(name):
                misfits.append(str(task.block.views[0].leaf))
    if misfits:
        raise OptxError(f"the optimizer state does not fit {listing(dict.fromkeys(misfits))}")


def _frozen_update(p: Any, g: Any) -> jax.Array:
    if jnp.issubdtype(getattr(p, "dtype", int), jax.dtypes.prng_key):
        return jnp.zeros_like(p)
    floats = all(jnp.issubdtype(getattr(x, "dtype", int), jnp.floating) for x in (p, g))
    return zeros_like(p, jnp.result_type(p, g) if floats else jnp.result_type(p))


@checks.checked_keywords
def build(recipe: Recipe, *, layout: Layout | None = None) -> optax.GradientTransformationExtraArgs:
    """Return the recipe as an Optax transformation: clipping, schedule, decay and all.

    Its `update` needs `params`. Masks and labels are worked out from the tree it is given.

    Args:
        recipe: The recipe.
        layout: How the tree maps to logical tensors.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = build(optx.presets.blt(steps=100, lr=0.1, scheduler="constant"))
        >>> params = {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['bias']:.2f}")
        0.89
    """
    schedule = check_recipe(recipe).schedule
    tx = transformation(Setup(recipe, check_layout(layout), schedule, schedule.peak))
    vars(tx.update)["recipe"] = recipe  # On the function, since Optax's type has only two fields.
    return tx


def recipe_of(tx: optax.GradientTransformation) -> Recipe | None:
    """The recipe that `build` made this transformation from, if it did."""
    update = tx.update
    # `functools.wraps` copies the attribute to a wrapper, which may do anything.
    return None if hasattr(update, "__wrapped__") else getattr(update, "recipe", None)


@checks.checked_keywords
def explain(recipe: Recipe, params: Any, *, layout: Layout | None = None) -> Plan:
    """Return a plan of what the recipe does with each logical tensor. It prints as a table.

    Args:
        recipe: The recipe.
        params: The parameters, or their `jax.eval_shape`. An NNX module or all of linen's variables
            will do too; their statistics are not trained.
        layout: How the tree maps to logical tensors.

    Examples:
        >>> import numpy as np, optx
        >>> plan = explain(optx.presets.irodori(), {"up": {"kernel": np.ones((4, 8))}})
        >>> print(plan["up.weight"].algorithm)
        Muon(adjust_lr='match_rms_adamw')
    """
    return plan_leaves(check_recipe(recipe), describe_model(params), check_layout(layout))
