"""Sort a tree's leaves into the work that each algorithm has to do. It happens at trace time."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from optx.spec.algorithms import Algorithm, Slot, reach
from optx.spec.errors import OptxError
from optx.spec.fan_in import FanIn
from optx.spec.layout import Layout
from optx.spec.layout.ambiguity import refuse_ambiguous
from optx.spec.layout.blocks import Block, Leaf, View, resolve
from optx.spec.plan import Entry, assign
from optx.spec.recipe import Recipe, state_slots
from optx.spec.schedule import Schedule
from optx.spec.tensors import Form, is_half, working_dtype
from optx.transforms.sharding import replicated

PerLayer = Any
"""One value for all layers of a stack, or a NumPy array with one for each."""


@dataclass(frozen=True, eq=False)
class Task:
    """One algorithm's work on one block, under one set of schedules."""

    block: Block
    algorithm: Algorithm
    group: int
    """A group of the recipe that has this algorithm and these schedules."""
    cautious: bool
    layers: PerLayer
    """`True`, or which layers are this task's."""
    members: dict[int, PerLayer]
    """Which of those each group of the recipe has."""
    weight_decay: PerLayer
    """λ, or what multiplies it where a schedule gives it."""
    lr_scale: PerLayer
    start_step: PerLayer
    rounds_stochastically: bool
    slots: dict[str, Slot]

    @property
    def dtype(self) -> str:
        return working_dtype(self.block.tensors[0].dtype)

    @property
    def form(self) -> Form:
        return self.block.tensors[0].form

    def is_scalar(self, name: str) -> bool:
        """Whether a slot is one number for each tensor, for an algorithm that runs on leaves."""
        return self.slots[name].shape == () and reach(self.algorithm) != "anything"

    def places(self, name: str) -> dict[int, tuple[int, ...]]:
        """The leaves at which a slot is kept, and its shape at each.

        A slot with a shape of its own is one array for the whole block, with the layers first.
        """
        views, shape = self.block.views, self.slots[name].shape
        if shape is None:
            return {view.index: view.leaf.shape for view in views}
        return {views[0].index: (*views[0].stack_shape, *shape)}


@functools.lru_cache(64)
def make_tasks(recipe: Recipe, leaves: tuple[Leaf, ...], layout: Layout) -> tuple[Task, ...]:
    """Frozen tensors get no task."""
    blocks = resolve(leaves, layout)
    refuse_ambiguous(recipe, blocks)
    tensors = [tensor for block in blocks for tensor in block.tensors]
    entries = {entry.name: entry for entry in assign(recipe, tensors)}
    kinds = [
        (
            g.algorithm,
            g.schedule,
            g.cautious_decay,
            isinstance(g.lr_scale, FanIn),
            isinstance(g.weight_decay, Schedule) and g.weight_decay,
        )
        for g in recipe.groups
    ]
    first_alike = [kinds.index(kind) for kind in kinds]

    def group_of(entry: Entry) -> int | None:
        return first_alike[entry.group] if entry.is_trained and entry.group is not None else None

    tasks = []
    for block in blocks:
        own = [entries[tensor.name] for tensor in block.tensors]
        dtype, form = block.tensors[0].dtype, block.tensors[0].form
        made = [
            Task(
                block,
                recipe.groups[index].algorithm,
                index,
                recipe.groups[index].cautious_decay,
                _per_layer([group_of(entry) == index for entry in own]),
                {
                    member: _per_layer([entry.group == member for entry in own])
                    for member in {e.group for e in own if group_of(e) == index}
                    if member is not None
                },
                _per_layer(
                    [
                        e.decay_scale if isinstance(e.weight_decay, Schedule) else e.weight_decay
                        for e in own
                    ]
                ),
                _per_layer([entry.lr_scale for entry in own]),
                _per_layer([entry.start_step for entry in own]),
                recipe.stochastic_rounding and is_half(dtype),
                state_slots(recipe, recipe.groups[index].algorithm, block.shape, dtype, form),
            )
            for index in dict.fromkeys(map(group_of, own))
            if index is not None
        ]
        _check_shared_slots(made)
        tasks += made
    return tuple(tasks)


def _check_shared_slots(tasks: list[Task]) -> None:
    for a, b in itertools.combinations(tasks, 2):
        for name in a.slots.keys() & b.slots.keys():
            if a.places(name) != b.places(name):
                raise OptxError(
                    f"the layers of {a.block.views[0].leaf} get {a.algorithm} and {b.algorithm}, "
                    f"whose slots {name!r} have different shapes: rename one of them"
                )


def _per_layer(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else np.array(values)


def spread(view: View, values: Any) -> Any:
    """One value per layer, shaped to broadcast against the leaf."""
    if np.ndim(values) == 0:
        return values
    stack = values.reshape(view.stack_shape).transpose(np.argsort(view.stack_axes).tolist())
    return (np if isinstance(stack, np.ndarray) else jnp).expand_dims(stack, view.tensor_axes)


def layer_sums(view: View, x: Any) -> Any:
    """The sum over each layer of a leaf, in the shape of its stack."""
    ranks = np.argsort(np.argsort(view.stack_axes)).tolist()
    return replicated(jnp.sum(x, axis=view.tensor_axes)).transpose(ranks)


def select(
    view: View, layers: PerLayer, new: Any, old: Any, own_shape: tuple[int, ...] | None = None
) -> Any:
    """`new` in these layers, and `old` in the others. `own_shape` is as `Slot.shape`."""
    if layers is True:
        return new
    if own_shape is not None and np.ndim(layers):
        return jnp.where(layers.reshape(view.stack_shape + (1,) * len(own_shape)), new, old)
    return jnp.where(spread(view, layers), new, old)
