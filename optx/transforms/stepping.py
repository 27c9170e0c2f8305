"""One update of a flat list of leaves: clip, gather each task's settings, and run it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.spec.algorithms import reach, running
from optx.spec.algorithms.ops import Array
from optx.spec.layout.blocks import View
from optx.transforms import manual_axes, updates
from optx.transforms.bias import bias_correction
from optx.transforms.clipping import clip_factor, global_norm
from optx.transforms.tasks import PerLayer, Task, select, spread
from optx.transforms.updates import LeafInputs, Rule

Slots = dict[str, list[Any]]
"""For each slot's name, what it holds at each leaf."""


class Inputs(NamedTuple):
    params: list[Any]
    grads: list[Any]
    slots: Slots
    t: jax.Array
    """The number of this update, from 1."""
    values: list[dict[str, Array]]
    """For each group, its `lr`, its `peak`, and those of its settings that are not fixed."""
    mask: list[Any] | None


class Options(NamedTuple):
    clip_norm: float | None
    clip_eps: float
    direction_only: bool
    split: tuple[manual_axes.MeshAxes, ...]
    """Inside `shard_map`, the axes over which each leaf is split. Outside it is empty."""


def take_step(
    tasks: Sequence[Task], options: Options, inputs: Inputs
) -> tuple[list[Any], Slots, jax.Array]:
    """Each leaf's update (`None` if frozen), the new state, and the gradients' norm."""
    is_generic = any(reach(task.algorithm) == "anything" for task in tasks)
    result: tuple[list[Any], Slots, jax.Array]
    result = (_jitted_step if is_generic else optx_step)(tasks, options, inputs)
    return result


def _step(
    tasks: Sequence[Task], options: Options, inputs: Inputs
) -> tuple[list[Any], Slots, jax.Array]:
    active = [_active_layers(task, inputs.t) for task in tasks]
    split = options.split or (frozenset(),) * len(inputs.grads)
    counted = [
        (select(view, layers, inputs.grads[view.index], 0), split[view.index])
        for task, layers in zip(tasks, active, strict=True)
        for view in task.block.views
    ]
    norm = manual_axes.total_norm(counted, global_norm)
    limit = options.clip_norm
    clip = None if limit is None else clip_factor(norm, limit, options.clip_eps)

    shared: dict[object, dict[str, Any]] = {}  # Most tasks have the same scalars: trace them once.
    leaves = []
    for task in tasks:
        key = (task.group, task.dtype, task.weight_decay, task.lr_scale, task.start_step)
        if any(isinstance(part, np.ndarray) for part in key):
            settings = _settings(task, inputs)
        else:
            settings = shared[key] = shared.get(key) or _settings(task, inputs)
        leaves.append([_leaf(task, view, inputs, clip, settings) for view in task.block.views])
    rules = [
        Rule(task.algorithm, task.dtype, task.cautious, options.direction_only, task.form)
        for task in tasks
    ]

    fast = [i for i, task in enumerate(tasks) if reach(task.algorithm) != "anything"]
    made = updates.on_leaves(
        [tasks[i] for i in fast], [rules[i] for i in fast], [leaves[i] for i in fast]
    )
    results = dict(zip(fast, made, strict=True))
    changes: list[Any] = [None] * len(inputs.grads)
    slots = {name: list(arrays) for name, arrays in inputs.slots.items()}
    for i, (task, layers) in enumerate(zip(tasks, active, strict=True)):
        own = results.get(i) or updates.on_logical_tensors(
            task, rules[i], leaves[i], masked=inputs.mask is not None
        )
        for view, (change, state) in zip(task.block.views, own, strict=True):
            before = changes[view.index]
            changes[view.index] = select(view, layers, change, 0 if before is None else before)
            for name, array in state.items():
                old, own_shape = slots[name][view.index], task.slots[name].shape
                slots[name][view.index] = select(view, layers, array, old, own_shape)
    return changes, slots, norm


# Jitted, so that an eager update is quick, and rounds exactly as a jitted one does.
_jitted_step = jax.jit(_step, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def optx_step(tasks: Sequence[Task], options: Options, inputs: Inputs) -> Any:
    """The step of algorithms that treat all sizes alike. The migration check knows it by name."""
    return _step(tasks, options, inputs)


def _active_layers(task: Task, t: jax.Array) -> PerLayer:
    return (t > task.start_step) & task.layers if np.any(task.start_step) else task.layers


def _settings(task: Task, inputs: Inputs) -> dict[str, Any]:
    """The task's `Settings` that are arrays, each as one number or one for each layer."""
    algorithm, values = task.algorithm, dict(inputs.values[task.group])
    peak, rate = values.pop("peak"), jnp.asarray(values.pop("lr"), task.dtype)
    decay = task.weight_decay * values.pop("weight_decay", 1.0)
    if algorithm.decays_by_schedule:  # Only a layer of another algorithm can have a scale of 0.
        decay = decay / (peak * (task.lr_scale + (task.lr_scale == 0)))
    if np.any(task.lr_scale != 1):
        rate = rate * jnp.asarray(task.lr_scale, task.dtype)
    t = jnp.maximum(inputs.t - task.start_step, 1) if np.any(task.start_step) else inputs.t
    values = {name: jnp.asarray(x, task.dtype) for name, x in values.items()}
    in_force = {name: getattr(algorithm, name) for name in running.hypers(type(algorithm))} | values
    corrections = {
        name: bias_correction(in_force[name], t, task.dtype)
        for name, within in running.hypers(type(algorithm)).items()
        if within == "beta" and in_force[name] is not None
    }
    t = t.astype(task.dtype)
    return values | {"t": t, "lr": rate, "weight_decay": decay, "bias_correction": corrections}


def _leaf(
    task: Task, view: View, inputs: Inputs, clip: Any, settings: dict[str, Any]
) -> LeafInputs:
    i = view.index
    own = jax.tree.map(functools.partial(spread, view), settings) if view.stack_axes else settings
    if inputs.mask is not None:
        own = own | {"weight_decay": own["weight_decay"] * inputs.mask[i]}
    state = {name: inputs.slots[name][i] for name in task.slots if i in task.places(name)}
    return LeafInputs(inputs.params[i], inputs.grads[i], clip, state, own)
