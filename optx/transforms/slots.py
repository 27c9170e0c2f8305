"""Make the state's arrays, and move them between its trees and the step's flat lists."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.spec.algorithms import Ops, reach, running
from optx.spec.errors import OptxError, listing
from optx.spec.recipe import Recipe, slot_dtype
from optx.transforms import trees
from optx.transforms.sharding import zeros_like
from optx.transforms.state import (
    EXTENDED_VERSION,
    SLOTS,
    VERSION,
    ExtendedRecipeState,
    RecipeState,
    State,
)
from optx.transforms.tasks import Task, select

Slots = dict[str, list[Any]]
"""For each slot's name, what it holds at each leaf: an array, or `optax.MaskedNode`."""


def fresh_state(recipe: Recipe, tasks: Sequence[Task], params: Any) -> State:
    """The state before the first update."""
    slots = {name: _fresh_tree(recipe, name, tasks, params) for name in _names(recipe, tasks)}
    dtype = "float64" if any(task.dtype == "float64" for task in tasks) else "float32"
    counters = jnp.zeros((), jnp.int32), jnp.zeros((), dtype), jnp.zeros((), dtype)
    if all(n in SLOTS and s.shape is None for task in tasks for n, s in task.slots.items()):
        return RecipeState(jnp.asarray(VERSION, jnp.int32), *counters, *map(slots.get, SLOTS))
    return ExtendedRecipeState(jnp.asarray(EXTENDED_VERSION, jnp.int32), *counters, slots)


def _names(recipe: Recipe, tasks: Sequence[Task]) -> list[str]:
    names = {name for task in tasks for name in task.slots}
    # `RecipeState` also has the moments of a group that takes no leaf, as its checkpoints do.
    for group in recipe.groups:
        is_ours = type(group.algorithm).__module__.startswith("optx.spec.")
        if is_ours and reach(group.algorithm) != "anything":
            names.update(running.slots_of(group.algorithm, (1, 1)))
    return sorted(names | {running.COMPENSATION} if recipe.kahan else names)


def _fresh_tree(recipe: Recipe, name: str, tasks: Sequence[Task], params: Any) -> Any:
    leaves, structure = jax.tree.flatten(params)
    arrays: dict[int, jax.Array] = {}
    for task in (task for task in tasks if name in task.slots):
        views, own_shape = {view.index: view for view in task.block.views}, task.slots[name].shape
        for index in task.places(name):
            fresh = _fresh_array(recipe, name, task, index, leaves[index])
            if index in arrays:  # Other layers of this stack have another task.
                fresh = select(views[index], task.layers, fresh, arrays[index], own_shape)
            arrays[index] = fresh
    tree = jax.tree.unflatten(
        structure, [arrays.get(index, optax.MaskedNode()) for index in range(len(leaves))]
    )
    return jax.tree.map(_annotated_for_its_shape, params, tree, is_leaf=trees.is_box)


def _fresh_array(recipe: Recipe, name: str, task: Task, index: int, p: Any) -> jax.Array:
    slot = task.slots[name]
    dtype = slot_dtype(recipe, slot, task.block.tensors[0].dtype)
    if slot.shape is not None:
        start = running.starting_array(slot, Ops(jnp, dtype=task.dtype))
        return jnp.array(jnp.broadcast_to(start, task.places(name)[index]), dtype)
    zeros = zeros_like(p, dtype)
    if not slot.start:
        return zeros
    return zeros + jnp.asarray(p if slot.start == "parameter" else slot.start, dtype)


def _annotated_for_its_shape(p: Any, slot: Any) -> Any:
    """Flax shards an array as its box says, which does not fit a slot of another shape."""
    shapes = [[jnp.shape(x) for x in jax.tree.leaves(node)] for node in (p, slot)]
    is_unlike = trees.is_box(p) and shapes[1] and shapes[0] != shapes[1]
    return trees.without_sharding(slot) if is_unlike else slot


def read(recipe: Recipe, tasks: Sequence[Task], state: State, params: Any) -> Slots:
    """The slots that the tasks need, or an error if the state does not fit them."""
    held, names = _trees(state), _names(recipe, tasks)
    if missing := [name for name in names if held.get(name) is None]:
        raise OptxError(
            f"the optimizer state has no {listing(missing)}, as when it was stored without "
            "Kahan summation or ema: carry it over with optx.migrate_state(opt_state, tx, params)"
        )
    slots = {name: trees.flatten_through_boxes(params, held[name], "state") for name in names}
    misfits = [
        str(task.block.views[0].leaf)
        for task in tasks
        for name in task.slots
        for index, shape in task.places(name).items()
        if getattr(slots[name][index], "shape", None) != shape
    ]
    if misfits:
        raise OptxError(f"the optimizer state does not fit {listing(dict.fromkeys(misfits))}")
    return slots


def write(state: State, slots: Slots) -> State:
    """`state` with these arrays in place of those that `read` gave."""
    held = _trees(state)
    new = {
        name: jax.tree.unflatten(jax.tree.structure(held[name]), jax.tree.leaves(arrays))
        for name, arrays in slots.items()
    }
    return state._replace(**new) if isinstance(state, RecipeState) else state._replace(slots=new)


def _trees(state: State) -> dict[str, Any]:
    return state._asdict() if isinstance(state, RecipeState) else state.slots
