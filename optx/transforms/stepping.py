"""One update of a flat list of leaves: clip, look at whole tensors, update each leaf."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.spec.algorithms import Algorithm, Step
from optx.spec.layout.blocks import View
from optx.transforms import orthogonal
from optx.transforms.clipping import clip_factor, global_norm
from optx.transforms.rounding import compensate
from optx.transforms.sharding import sharded_like
from optx.transforms.tasks import Task, layer_sums, spread

Slots = dict[str, list[Any]]


class Inputs(NamedTuple):
    params: list[Any]
    grads: list[Any]
    slots: Slots
    rate: Any
    t: jax.Array
    decay_scale: Any
    peak: Any
    mask: list[Any] | None


class _Part(NamedTuple):
    """What an algorithm is given for one leaf."""

    p: Any
    g: Any
    clip: Any
    state: dict[str, Any]
    step: Step


# Jitted, so that an eager update is quick, and rounds exactly as a jitted one does.
# The migration check knows the call by its name.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def optx_step(
    tasks: Sequence[Task], limit: float | None, eps: float, inputs: Inputs
) -> tuple[list[Any], Slots, jax.Array]:
    """Each leaf's update (`None` if frozen), the new state, and the gradients' norm."""
    norm = global_norm(
        _own(task, view, inputs.grads[view.index], 0) for task in tasks for view in task.block.views
    )
    clip = None if limit is None else clip_factor(norm, limit, eps)

    @functools.cache
    def scalars(algorithm: Algorithm, dtype: str) -> Step:
        corrections = algorithm.corrections(jnp, inputs.t.astype(dtype))
        return Step(jnp.asarray(inputs.rate, dtype), 0.0, *corrections)

    @functools.cache
    def decay(weight_decay: float, lr_scale: float | None) -> Any:
        return _decay(inputs, weight_decay, lr_scale)

    parts = []
    for task in tasks:
        scale = task.lr_scale if task.algorithm.decays_by_schedule else None
        shared = isinstance(task.weight_decay, float) and isinstance(scale, float | None)
        own = (
            decay(task.weight_decay, scale) if shared else _decay(inputs, task.weight_decay, scale)
        )
        step = scalars(task.algorithm, task.dtype)._replace(decay=own)
        parts.append([_part(task, view, inputs, clip, step) for view in task.block.views])

    changes: list[Any] = [None] * len(inputs.params)
    moved = {name: list(arrays) for name, arrays in inputs.slots.items()}
    for task, leaves, wholes in zip(tasks, parts, _wholes(tasks, parts), strict=True):
        for view, part, whole in zip(task.block.views, leaves, wholes, strict=True):
            i = view.index
            change, state = _update(task.algorithm, task.dtype, part, whole)
            changes[i] = _own(task, view, change, 0 if changes[i] is None else changes[i])
            for name, array in state.items():
                moved[name][i] = _own(task, view, array, moved[name][i])
    return changes, moved, norm


def _own(task: Task, view: View, new: Any, old: Any) -> Any:
    """`new` in the layers that are the task's, and `old` in the others."""
    return new if task.layers is True else jnp.where(spread(view, task.layers), new, old)


def _decay(inputs: Inputs, weight_decay: Any, lr_scale: Any) -> Any:
    """`Step.decay`. `lr_scale` is given for decay by the schedule, whose peak it scales."""
    decay = weight_decay * inputs.decay_scale
    # Only a layer of another algorithm can have a scale of 0.
    return decay if lr_scale is None else decay / (inputs.peak * (lr_scale + (lr_scale == 0)))


def _part(task: Task, view: View, inputs: Inputs, clip: Any, step: Step) -> _Part:
    i = view.index
    decay, rate = spread(view, step.decay), step.lr
    if inputs.mask is not None:
        decay = decay * inputs.mask[i]
    if not isinstance(task.lr_scale, float) or task.lr_scale != 1:
        rate = rate * spread(view, task.lr_scale)
    state = {name: inputs.slots[name][i] for name in task.slots}
    return _Part(
        inputs.params[i], inputs.grads[i], clip, state, step._replace(lr=rate, decay=decay)
    )


def _wholes(tasks: Sequence[Task], parts: list[list[_Part]]) -> list[list[Any]]:
    """What each leaf's update needs to know of its whole logical tensor."""
    wholes: list[list[Any]] = []
    for task, leaves in zip(tasks, parts, strict=True):
        views = task.block.views
        if task.algorithm.sees == "elements":
            wholes.append([None] * len(views))
            continue
        arrays = [_gather(task.algorithm, task.dtype, part) for part in leaves]
        if task.algorithm.sees == "mean":
            total = functools.reduce(jnp.add, map(layer_sums, views, arrays))
            mean = total / float(max(task.block.tensors[0].size, 1))
            arrays = [spread(view, mean) for view in views]
        wholes.append(arrays)
    muon = [i for i, task in enumerate(tasks) if task.algorithm.sees == "matrix"]
    results = orthogonal.orthogonalize([tasks[i] for i in muon], [wholes[i] for i in muon])
    for i, arrays in zip(muon, results, strict=True):
        wholes[i] = [sharded_like(x, part.p) for x, part in zip(arrays, parts[i], strict=True)]
    return wholes


def _widened(dtype: str, part: _Part) -> tuple[Any, Any, dict[str, Any], Step]:
    p, g, clip, state, step = jax.tree.map(lambda x: jnp.asarray(x, dtype), part)
    return p, g if clip is None else g * clip, state, step


# These two are jitted so that leaves of one shape share a trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(algorithm: Algorithm, dtype: str, part: _Part) -> Any:
    p, g, state, step = _widened(dtype, part)
    new = algorithm.advance(g, state)
    if part.clip is not None and algorithm.sees == "mean":
        # The same factor in another spelling: XLA would store a product that two kernels share.
        g = _widened(dtype, part._replace(clip=jnp.minimum(part.clip, 2)))[1]
    return algorithm.gather(jnp, p, g, new, step)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    algorithm: Algorithm, dtype: str, part: _Part, whole: Any
) -> tuple[jax.Array, dict[str, jax.Array]]:
    p, g, state, step = _widened(dtype, part)
    new = algorithm.advance(g, state)
    delta = algorithm.change(jnp, p, new, step, whole)
    # `apply_if_finite` wants updates in the gradients' dtype, and Equinox in the parameters'.
    sent = jnp.result_type(part.p, part.g)
    if "residue" in state:
        stored = part.p.dtype
        delta, new["residue"] = compensate(p, delta, state["residue"], stored=stored, sent=sent)
    return delta.astype(sent), {name: x.astype(part.state[name].dtype) for name, x in new.items()}
