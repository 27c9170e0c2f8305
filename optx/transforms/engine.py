"""The one Optax transformation behind `build` and the Optax-style functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.schedules import constant
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout
from optx.spec.recipe import Recipe
from optx.transforms.sharding import zeros_like
from optx.transforms.state import SLOTS, VERSION, RecipeState, check_version
from optx.transforms.stepping import Inputs, Slots, optx_step
from optx.transforms.tasks import Task, make_tasks
from optx.transforms.trees import describe


@dataclass(frozen=True, eq=False)
class Settings:
    """A recipe, and the numbers that may be traced and so cannot be part of one."""

    recipe: Recipe
    layout: Layout
    rate: Callable[[jax.Array], Any]
    peak: Any
    decay_scale: Any = 1.0
    mask: Any = None


def transformation(settings: Settings) -> optax.GradientTransformationExtraArgs:
    recipe = settings.recipe
    used = {slot for group in recipe.groups for slot in group.algorithm.slots}
    names = [slot for slot in SLOTS if slot in used or (slot == "residue" and recipe.kahan)]
    # Without its schedule, so that recipes that differ in nothing else share a compiled step.
    rules = replace(recipe, schedule=constant(1.0))

    def init(params: Any) -> RecipeState:
        leaves, structure = jax.tree.flatten(params)
        tasks = make_tasks(rules, describe(params), settings.layout)
        slots: Slots = {name: [optax.MaskedNode()] * len(leaves) for name in names}
        for task in tasks:
            for view in task.block.views:
                for name, dtype in task.slots.items():
                    slots[name][view.index] = zeros_like(leaves[view.index], dtype)
        dtype = "float64" if any(task.dtype == "float64" for task in tasks) else "float32"
        return RecipeState(
            version=jnp.asarray(VERSION, jnp.int32),
            count=jnp.zeros((), jnp.int32),
            learning_rate=jnp.zeros((), dtype),
            grad_norm=jnp.zeros((), dtype),
            **{n: jax.tree.unflatten(structure, slots[n]) if n in slots else None for n in SLOTS},
        )

    def update(
        updates: Any, state: RecipeState, params: Any = None, **_: Any
    ) -> tuple[Any, RecipeState]:
        if params is None:
            raise OptxError("update needs params, got None: call tx.update(grads, state, params)")
        check_version(state)
        leaves, structure = jax.tree.flatten(params)
        tasks = make_tasks(rules, describe(params), settings.layout)
        grads = _flatten_like(structure, updates, "gradients")
        slots = {name: _flatten_like(structure, getattr(state, name), "state") for name in names}
        _check_fit(tasks, grads, slots)

        rate, count = settings.rate(state.count), optax.safe_increment(state.count)
        own = {view.index for task in tasks for view in task.block.views}
        trained = [g if i in own else None for i, g in enumerate(grads)]
        mask = _flat_mask(settings.mask, params)
        inputs = Inputs(
            leaves, trained, slots, rate, count, settings.decay_scale, settings.peak, mask
        )
        changes, moved, norm = optx_step(tasks, recipe.clip_norm, recipe.clip_eps, inputs)
        changes = [
            _still(*pair) if x is None else x
            for x, *pair in zip(changes, leaves, grads, strict=True)
        ]
        return jax.tree.unflatten(structure, changes), state._replace(
            count=count,
            learning_rate=jnp.asarray(rate, state.learning_rate.dtype),
            grad_norm=norm.astype(state.grad_norm.dtype),
            **{name: jax.tree.unflatten(structure, moved[name]) for name in names},
        )

    return optax.GradientTransformationExtraArgs(init, update)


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
            shapes = {getattr(slots[name][view.index], "shape", None) for name in task.slots}
            misfits += [str(view.leaf)] * (shapes != {view.leaf.shape})
    if misfits:
        raise OptxError(f"the optimizer state does not fit {listing(misfits)}")


def _still(p: Any, g: Any) -> jax.Array:
    """The update of a frozen leaf."""
    floats = all(jnp.issubdtype(getattr(x, "dtype", int), jnp.floating) for x in (p, g))
    return zeros_like(p, jnp.result_type(p, g) if floats else jnp.result_type(p))
