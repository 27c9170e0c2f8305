"""Inside `shard_map`, where a device sees only its piece of a parameter.

An array's type tells the mesh axes over which it varies, but not why: the pieces may be parts of
one tensor, the stages of a pipeline, or the members of an ensemble. A rule that reads more than one
element differs in each case, so it is refused.
"""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.spec.algorithms import reach
from optx.spec.errors import OptxError, listing
from optx.spec.fan_in import FanIn
from optx.spec.layout import Layout
from optx.spec.layout.blocks import Leaf, resolve
from optx.spec.recipe import Recipe, norm_setting
from optx.transforms.tasks import Task, make_tasks
from optx.transforms.trees import describe

MeshAxes = frozenset[Hashable]
Warn = Callable[[str], None]

_OUTSIDE = "call tx.update outside shard_map, under jit, where it sees whole tensors"


def warn_once() -> Warn:
    """For one transformation. Python's own filter forgets, and an eager loop would repeat it."""
    return functools.cache(lambda message: warnings.warn(message, stacklevel=3))


def in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying(x: Any) -> MeshAxes:
    """The manual axes over which `x` may differ between devices."""
    if not isinstance(x, jax.core.Tracer):
        return frozenset()
    aval: Any = jax.typeof(x)
    # JAX 0.10 renamed it.
    return frozenset(
        aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
    )


def check_step(
    recipe: Recipe, tasks: Sequence[Task], params: Sequence[Any], count: Any, warn: Warn
) -> tuple[MeshAxes, ...]:
    """Refuse what would be wrong on pieces. Return the axes over which each leaf is split."""
    needs_norm = norm_setting(recipe)
    if needs_norm or any(reach(task.algorithm) != "elements" for task in tasks):
        _warn_if_untracked(warn)
    # Where each device counts its own steps, it has an optimizer of its own.
    own = varying(count)
    split = tuple(varying(p) - own for p in params)
    for task in tasks:
        for view in task.block.views:
            axes = varying(params[view.index])
            if _pieces(axes) == 1:
                continue
            if reach(task.algorithm) != "elements":
                rule = type(task.algorithm).__name__
                problem = f"{rule} may read a whole tensor"
            elif needs_norm:
                rule, problem = needs_norm, f"{needs_norm} needs the norm of all gradients"
            elif isinstance(recipe.groups[task.group].lr_scale, FanIn) and len(view.shape) > 1:
                rule, problem = "FanIn", "FanIn needs a matrix's whole shape"
            else:
                rule, problem = "grad_norm", None
            if _pieces(split[view.index]) == 1:
                warn(
                    f"the optimizer's state differs along shard_map's {_named(axes)}, so {rule} "
                    "takes each device's parameters for a whole model. If they are pieces of one, "
                    f"{_OUTSIDE}"
                )
            elif problem:
                raise _refusal(problem, str(view.leaf), split[view.index])
    return split


def check_clipping(params: Any, warn: Warn) -> None:
    """Refuse to clip by the norm of pieces."""
    _warn_if_untracked(warn)
    for leaf, x in zip(describe(params), jax.tree.leaves(params), strict=True):
        if _pieces(varying(x)) > 1:
            raise _refusal("clip_grad_norm needs the norm of all gradients", str(leaf), varying(x))


def check_stacks(
    recipe: Recipe, leaves: Sequence[Leaf], layout: Layout, split: Sequence[MeshAxes]
) -> None:
    """Refuse rules that tell layers apart, where each device may number its own from 0."""
    views = [view for block in resolve(leaves, layout) for view in block.views]
    stacks = {view.index: view for view in views if view.stack_axes}
    pieces = _pieces(frozenset().union(*(split[index] for index in stacks)))
    if pieces == 1:
        return
    longer = list(leaves)
    for index, view in stacks.items():
        shape = [n * pieces if i in view.stack_axes else n for i, n in enumerate(view.leaf.shape)]
        longer[index] = replace(view.leaf, shape=tuple(shape))
    try:
        tasks = make_tasks(recipe, tuple(longer), layout)
    except OptxError:  # The recipe has no place for more layers, so these are all.
        return
    uneven = [
        str(view.leaf)
        for task in tasks
        for view in task.block.views
        if _pieces(split[view.index]) > 1
        and any(map(np.ndim, (task.layers, task.weight_decay, task.lr_scale, task.start_step)))
    ]
    if uneven:
        raise OptxError(
            f"the recipe tells apart the layers of {listing(dict.fromkeys(uneven))}, and inside "
            f"shard_map a device may hold only some of them: {_OUTSIDE}"
        )


def total_norm(
    arrays: Iterable[tuple[Any, MeshAxes]], local_norm: Callable[[list[Any]], jax.Array]
) -> jax.Array:
    """The norm of arrays that are each split over their own axes, the same on every device."""
    alike: dict[MeshAxes, list[Any]] = defaultdict(list)
    for x, axes in arrays:
        alike[axes].append(x)
    if not any(alike):
        return local_norm(alike[frozenset()])
    squares = [
        jax.lax.psum(jnp.square(local_norm(group)), tuple(sorted(axes, key=str)))
        for axes, group in alike.items()
    ]
    return jnp.sqrt(sum(squares))


def _pieces(axes: Iterable[Hashable]) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)


def _named(axes: Iterable[Hashable]) -> str:
    return f"axis {' and '.join(sorted(map(repr, axes)))}"


def _refusal(problem: str, leaf: str, axes: MeshAxes) -> OptxError:
    return OptxError(
        f"{problem}, but inside shard_map {leaf} differs along {_named(axes)}, so a device may "
        f"hold only a piece of it: {_OUTSIDE}"
    )


def _warn_if_untracked(warn: Warn) -> None:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    # A device's index varies by definition, so a type that denies it tells nothing.
    if _pieces(axes) > 1 and not varying(jax.lax.axis_index(axes[0])):
        warn(
            "pmap, and shard_map with check_vma=False, do not say which parameters are sharded, so "
            "they are taken to be replicated. If any is sharded, clipping and algorithms that read "
            f"whole tensors are wrong: use shard_map with check_vma=True, or {_OUTSIDE}"
        )
