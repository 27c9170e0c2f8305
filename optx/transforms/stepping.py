"""One update of a flat list of leaves: clip, gather each task's settings, and run it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.spec.algorithms import running
from optx.spec.algorithms.ops import Array
from optx.spec.algorithms.running import AVERAGE
from optx.spec.layout.blocks import View
from optx.transforms import manual_axes, updates
from optx.transforms.bias import bias_correction
from optx.transforms.clipping import clip_factor, global_norm
from optx.transforms.rounding import after_update
from optx.transforms.slots import Slots
from optx.transforms.tasks import PerLayer, Task, layer_sums, select, spread
from optx.transforms.updates import LeafInputs


class Inputs(NamedTuple):
    params: list[Any]
    grads: list[Any]
    slots: Slots
    t: jax.Array
    """The number of this update, from 1."""
    values: list[dict[str, Array]]
    """For each group, its `lr`, its `peak`, and those of its settings that are not fixed."""
    mask: list[Any] | None
    average_share: Array | None
    """One less the decay of the weights' average, if the recipe keeps one."""


class Options(NamedTuple):
    clip_norm: float | None
    clip_eps: float
    skip_nonfinite: bool
    direction_only: bool
    split: tuple[manual_axes.MeshAxes, ...]
    """Inside `shard_map`, the axes over which each leaf is split. Outside it is empty."""


# Jitted, so that an eager update is quick, and rounds exactly as a jitted one does.
@functools.partial(jax.jit, static_argnums=(0, 1))
def take_step(
    tasks: Sequence[Task], options: Options, inputs: Inputs
) -> tuple[list[Any], Slots, jax.Array]:
    """Each leaf's update (`None` if frozen), the new state, and the gradients' norm."""
    active = [_active_layers(task, inputs.t) for task in tasks]
    norm = _gradient_norm(tasks, active, options, inputs)
    if options.skip_nonfinite:
        active = [jnp.isfinite(norm) & layers for layers in active]
    limit = options.clip_norm
    clip = None if limit is None else clip_factor(norm, limit, options.clip_eps)
    results = updates.run(
        tasks,
        _leaf_inputs(tasks, inputs, clip),
        direction_only=options.direction_only,
        masked=inputs.mask is not None,
    )

    changes: list[Any] = [None] * len(inputs.grads)
    slots = {name: list(arrays) for name, arrays in inputs.slots.items()}
    for task, layers, own in zip(tasks, active, results, strict=True):
        for view, (change, state) in zip(task.block.views, own, strict=True):
            before = changes[view.index]
            changes[view.index] = select(view, layers, change, 0 if before is None else before)
            if AVERAGE in task.slots:
                state = state | {AVERAGE: _new_average(task, view, inputs, change)}
            for name, array in state.items():
                if task.is_scalar(name):
                    if view is not task.block.views[0]:
                        continue
                    array = layer_sums(view, array) if view.stack_axes else array
                old, own_shape = slots[name][view.index], task.slots[name].shape
                slots[name][view.index] = select(view, layers, array, old, own_shape)
    return changes, slots, norm


@functools.partial(jax.jit, static_argnums=0)
def weights_to_evaluate(tasks: Sequence[Task], inputs: Inputs) -> dict[int, jax.Array]:
    """By leaf, the weights to evaluate before update `inputs.t`. The gradients are not read."""
    weights: dict[int, jax.Array] = {}
    for task, leaves in zip(tasks, _leaf_inputs(tasks, inputs, None), strict=True):
        for view, leaf in zip(task.block.views, leaves, strict=True):
            i, p = view.index, inputs.params[view.index]
            if AVERAGE in task.slots:
                own = inputs.slots[AVERAGE][i]
            else:
                own = updates.eval_weights(task, leaf)
            layers = _layers_with_an_update(task, inputs.t)
            weights[i] = select(view, layers, own.astype(p.dtype), weights.get(i, p))
    return weights


def _layers_with_an_update(task: Task, t: jax.Array) -> PerLayer:
    return (t - 1 > task.start_step) & task.layers


def _new_average(task: Task, view: View, inputs: Inputs, change: jax.Array) -> jax.Array:
    p, stored = inputs.params[view.index], inputs.slots[AVERAGE][view.index]
    # It starts at the first update, as in torch, since other weights may be loaded after `init`.
    old = select(view, _layers_with_an_update(task, inputs.t), stored, p).astype(task.dtype)
    share = jnp.asarray(inputs.average_share, task.dtype)
    new: jax.Array = old + share * (after_update(p, change, task.dtype) - old)
    return new.astype(stored.dtype)


def _gradient_norm(
    tasks: Sequence[Task], active: Sequence[PerLayer], options: Options, inputs: Inputs
) -> jax.Array:
    """The norm over the layers that this step trains."""
    split = options.split or (frozenset(),) * len(inputs.grads)
    counted = [
        (select(view, layers, inputs.grads[view.index], 0), split[view.index])
        for task, layers in zip(tasks, active, strict=True)
        for view in task.block.views
    ]
    return manual_axes.total_norm(counted, global_norm)


def _leaf_inputs(
    tasks: Sequence[Task], inputs: Inputs, clip: jax.Array | None
) -> list[list[LeafInputs]]:
    shared: dict[object, dict[str, Any]] = {}  # Most tasks have the same scalars: trace them once.
    leaves = []
    for task in tasks:
        key = (task.group, task.dtype, task.weight_decay, task.lr_scale, task.start_step)
        if any(isinstance(part, np.ndarray) for part in key):
            settings = _settings(task, inputs)
        else:
            settings = shared[key] = shared.get(key) or _settings(task, inputs)
        leaves.append([_leaf(task, view, inputs, clip, settings) for view in task.block.views])
    return leaves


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
    names = (name for name in task.slots if name != AVERAGE and i in task.places(name))
    state = {name: inputs.slots[name][i] for name in names}
    for name in filter(task.is_scalar, task.slots):
        state[name] = spread(view, inputs.slots[name][task.block.views[0].index])
    return LeafInputs(inputs.params[i], inputs.grads[i], clip, state, own)
