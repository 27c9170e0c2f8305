"""Measure each group's gradients, weights and update, for `build(group_metrics=True)`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.recipe import GROUP_METRICS, Recipe, trained_groups
from optx.transforms import manual_axes
from optx.transforms.clipping import global_norm
from optx.transforms.rounding import after_update
from optx.transforms.state import GroupMetricsState
from optx.transforms.tasks import Task, select


def fresh_state(recipe: Recipe, dtype: Any) -> GroupMetricsState:
    names = trained_groups(recipe).values()
    return GroupMetricsState(
        {name: {key: jnp.zeros((), dtype) for key in GROUP_METRICS} for name in names}
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def measure(
    recipe: Recipe,
    tasks: Sequence[Task],
    split: Sequence[manual_axes.MeshAxes],
    dtype: Any,
    params: list[Any],
    grads: list[Any],
    updates: list[Any],
) -> GroupMetricsState:
    """The figures of one step, from its leaves. `split` is as in `stepping.Options`."""
    weights, moves = {}, {}
    for task in tasks:
        for i in (view.index for view in task.block.views):
            weights[i] = after_update(params[i], updates[i], task.dtype)
            moves[i] = weights[i] - params[i].astype(task.dtype)

    def norm(group: int, leaves: Any) -> jax.Array:
        parts = [
            (
                select(view, task.members[group], leaves[view.index], 0),
                split[view.index] if split else frozenset(),
            )
            for task in tasks
            if group in task.members
            for view in task.block.views
        ]
        return manual_axes.total_norm(parts, global_norm).astype(dtype)

    groups = {}
    for group, name in trained_groups(recipe).items():
        size, move = norm(group, weights), norm(group, moves)
        figures = norm(group, grads), size, jnp.where(move == 0, 0, move / size)
        groups[name] = dict(zip(GROUP_METRICS, figures, strict=True))
    return GroupMetricsState(groups)
