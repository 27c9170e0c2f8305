"""Sort a tree's leaves into the work that each algorithm has to do. It happens at trace time."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from optx.spec.algorithms import Algorithm
from optx.spec.layout import Layout
from optx.spec.layout.ambiguity import refuse_ambiguous
from optx.spec.layout.blocks import Block, Leaf, View, resolve
from optx.spec.plan import assign
from optx.spec.recipe import Recipe, state_slots
from optx.spec.tensors import working_dtype
from optx.transforms.sharding import replicated


@dataclass(frozen=True, eq=False)
class Task:
    """One algorithm's work on one block.

    A rule may treat the layers of a stack differently, so each setting is a number or an array
    with one value per layer.
    """

    block: Block
    algorithm: Algorithm
    layers: Any
    """`True`, or which layers are this algorithm's."""
    weight_decay: Any
    lr_scale: Any
    slots: dict[str, str]

    @property
    def dtype(self) -> str:
        return working_dtype(self.block.tensors[0].dtype)


@functools.lru_cache(64)
def make_tasks(recipe: Recipe, leaves: tuple[Leaf, ...], layout: Layout) -> tuple[Task, ...]:
    """Frozen tensors get no task."""
    blocks = resolve(leaves, layout)
    refuse_ambiguous(recipe, blocks, layout)
    tensors = [tensor for block in blocks for tensor in block.tensors]
    entries = {entry.name: entry for entry in assign(recipe, tensors)}
    tasks = []
    for block in blocks:
        mine = [entries[tensor.name] for tensor in block.tensors]
        for algorithm in dict.fromkeys(entry.algorithm for entry in mine):
            if algorithm.slots:
                tasks.append(
                    Task(
                        block,
                        algorithm,
                        _per_layer([entry.algorithm == algorithm for entry in mine]),
                        _per_layer([entry.weight_decay for entry in mine]),
                        _per_layer([entry.lr_scale for entry in mine]),
                        state_slots(recipe, algorithm, block.tensors[0].dtype),
                    )
                )
    return tuple(tasks)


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
