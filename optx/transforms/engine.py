"""The one Optax transformation behind `build` and the Optax-style functions."""

import functools
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.schedules import constant
from optx.spec import checks
from optx.spec.algorithms import running
from optx.spec.algorithms.ops import Array
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import resolve
from optx.spec.plan import Plan
from optx.spec.recipe import Group, Recipe, check_recipe, scheduled_settings, try_out
from optx.spec.review import plan_leaves, refuse_misses
from optx.spec.schedule import External, Schedule, tabulate
from optx.transforms import group_metrics, manual_axes, slots
from optx.transforms.sharding import zeros_like
from optx.transforms.state import GroupMetricsState, State, check_state, find_state
from optx.transforms.stepping import Inputs, Options, take_step, weights_to_evaluate
from optx.transforms.tasks import Task, make_tasks
from optx.transforms.trees import describe, describe_model, flatten_like, unboxed

_initialized: ContextVar[list[Any] | None] = ContextVar("initialized", default=None)
"""While `recipes_in` runs, each engine adds itself to its result in `init`."""


@checks.checked_keywords
def build(
    recipe: Recipe, *, layout: Layout | None = None, group_metrics: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Return the recipe as an Optax transformation: clipping, schedule, decay and all.

    Its `update` needs `params`. Masks and labels are worked out from the tree it is given.

    Args:
        recipe: The recipe.
        layout: How the tree maps to logical tensors.
        group_metrics: Whether every update measures each group's `grad_norm`, `weight_norm` and
            `update_ratio`, for `optx.metrics`. The state is then a pair, with these second.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> group = optx.Group(optx.AdamW(), weight_decay=0.1)
        >>> tx = build(optx.Recipe([group], optx.schedules.constant(0.1)))
        >>> params = {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['bias']:.2f}")
        0.89
    """
    measures = checks.flag("group_metrics", group_metrics)
    return Engine(try_out(recipe), check_layout(layout), measures=measures).transformation()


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
        >>> recipe = optx.Recipe([optx.Group(optx.Muon())], optx.schedules.constant(0.02))
        >>> plan = explain(recipe, {"up": {"kernel": np.ones((4, 8))}})
        >>> print(plan["up.weight"].algorithm)
        Muon
    """
    return plan_leaves(check_recipe(recipe), describe_model(params), check_layout(layout))


@checks.checked_keywords
def eval_params(
    opt_state: Any, params: Any, recipe: Recipe, *, layout: Layout | None = None
) -> Any:
    """Return the weights to evaluate, in the tree and the dtypes of `params`. It works under `jit`.

    They are the average that the recipe's `ema` keeps, or schedule-free's `x`. A parameter that
    has neither is returned as it is.

    Args:
        opt_state: Any state that holds ours: a chain's, a wrapper's or `nnx.Optimizer.opt_state`.
        params: The parameters that are trained, such as `nnx.state(model, nnx.Param)`.
        recipe: The recipe that `build` was given.
        layout: The layout that it was given.

    Examples:
        >>> import optx
        >>> recipe = Recipe([Group(optx.SGD())], optx.schedules.constant(1.0), ema=0.75)
        >>> tx, params = build(recipe), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> float(params["bias"]), float(eval_params(state, params, recipe)["bias"])
        (0.0, 0.75)
    """
    engine = Engine(check_recipe(recipe), check_layout(layout))
    return engine.eval_params(unboxed(find_state("eval_params", opt_state)), params)


def recipes_in(tx: Any, params: Any) -> list[tuple[Recipe, int]]:
    """Each recipe inside a chain or a wrapper, and the number of leaves that it is given."""
    found: list[tuple[Recipe, int]] = []
    token = _initialized.set(found)
    try:
        with jax.disable_jit():  # A trace that JAX has cached would call no `init`.
            jax.eval_shape(lambda tree: tx.init(tree), params)
    finally:
        _initialized.reset(token)
    return found


@dataclass(frozen=True, eq=False)
class Engine:
    """A recipe, and how to carry it out on a tree.

    Attributes:
        recipe: What to carry out.
        layout: How the tree maps to logical tensors.
        mask: An Optax mask, which narrows the recipe's `decay`.
        direction_only: Whether an update is the algorithm's direction, with no rate or decay.
        measures: Whether the state is paired with a `GroupMetricsState`.
        warn: Gives each warning once.
    """

    recipe: Recipe
    layout: Layout
    mask: Any = None
    direction_only: bool = False
    measures: bool = False
    warn: manual_axes.Warn = field(default_factory=manual_axes.warn_once, repr=False)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    @functools.cached_property
    def _rules(self) -> Recipe:
        """The recipe without its rate and its external settings, which are inputs of the step.

        It is a key of caches. So it holds no tracer, and recipes that differ only in those inputs
        share a compiled step.
        """
        groups = list(map(_without_external_values, self.recipe.groups))
        return replace(self.recipe, groups=groups, schedule=External())

    @functools.cached_property
    def _average_share(self) -> Schedule | None:
        """`1 - ema`, worked out on the host: float32 would keep three digits of `1 - 0.9999`."""
        ema = self.recipe.ema
        if isinstance(ema, Schedule):
            return tabulate(1 - ema.curve((ema.total_steps or 0) + 1), 1.0)
        return None if ema is None else constant(1 - ema)

    def init(self, params: Any) -> Any:
        leaves = describe(params)
        if (found := _initialized.get()) is not None:
            found.append((self.recipe, len(leaves)))
        tasks = make_tasks(self._rules, leaves, self.layout)
        blocks = resolve(leaves, self.layout)
        refuse_misses(self._rules, [tensor for block in blocks for tensor in block.tensors])
        state = slots.fresh_state(self._rules, tasks, params)
        if self.measures:
            return state, group_metrics.fresh_state(self._rules, state.grad_norm.dtype)
        return state._replace(learning_rate=None) if self.direction_only else state  # type: ignore[arg-type]

    def update(self, updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if params is None and not self.direction_only:
            raise OptxError("update needs params, got None: call tx.update(grads, state, params)")
        state = _without_metrics(state) if self.measures else state
        check_state(state)
        like = updates if params is None else params
        arrays, structure = jax.tree.flatten(like)
        leaves = describe(like)
        tasks = make_tasks(self._rules, leaves, self.layout)
        split: tuple[manual_axes.MeshAxes, ...] = ()
        if manual_axes.in_shard_map():
            split = manual_axes.check_step(self._rules, tasks, arrays, state.count, self.warn)
            manual_axes.check_stacks(self._rules, leaves, self.layout, split)

        grads = flatten_like(structure, updates, "gradients")
        rate = self.recipe.schedule(state.count)
        inputs = Inputs(
            params=[None] * len(arrays) if params is None else arrays,
            grads=_trained_gradients(tasks, grads),
            slots=slots.read(self._rules, tasks, state, like),
            t=optax.safe_increment(state.count),
            values=[self._values(group, rate, state.count) for group in self.recipe.groups],
            mask=_flat_mask(self.mask, like),
            average_share=self._average_share and self._average_share(state.count),
        )
        skips = self.recipe.skip_nonfinite
        options = Options(
            self.recipe.clip_norm, self.recipe.clip_eps, skips, self.direction_only, split
        )
        changes, new_slots, norm = take_step(tasks, options, inputs)

        changes = [
            _frozen_update(p, g) if change is None else change
            for change, p, g in zip(changes, arrays, grads, strict=True)
        ]
        state = slots.write(state, new_slots)
        count = inputs.t
        if skips:
            count = jnp.where(jnp.isfinite(norm), count, state.count)
            rate = jnp.where(jnp.isfinite(norm), rate, state.learning_rate)
        state = state._replace(count=count, grad_norm=norm.astype(state.grad_norm.dtype))
        if not self.direction_only:
            state = state._replace(learning_rate=jnp.asarray(rate, state.learning_rate.dtype))
        if self.measures:
            step = arrays, inputs.grads, changes
            dtype = state.grad_norm.dtype
            state = state, group_metrics.measure(self._rules, tasks, split, dtype, *step)
        return jax.tree.unflatten(structure, changes), state

    def eval_params(self, state: State, params: Any) -> Any:
        check_state(state)
        arrays, structure = jax.tree.flatten(params)
        tasks = make_tasks(self._rules, describe(params), self.layout)
        held = slots.read(self._rules, tasks, state, unboxed(params))
        if self.recipe.ema is None:
            if running.AVERAGE in getattr(state, "slots", ()):
                raise OptxError(
                    "the optimizer state has an average of the weights, and this recipe has no "
                    "ema: pass the recipe that build was given"
                )
            tasks = tuple(task for task in tasks if running.has_eval_weights(task.algorithm))
        read = {view.index for task in tasks for view in task.block.views}
        own = [x if index in read else None for index, x in enumerate(arrays)]
        rate = self.recipe.schedule(state.count)
        values = [self._values(group, rate, state.count) for group in self.recipe.groups]
        inputs = Inputs(own, own, held, optax.safe_increment(state.count), values, None, None)
        weights = weights_to_evaluate(tasks, inputs)
        return jax.tree.unflatten(structure, [weights.get(i, x) for i, x in enumerate(arrays)])

    def _values(self, group: Group, rate: Array, count: jax.Array) -> dict[str, Array]:
        """A group's entry in `Inputs.values`, where the recipe's own rate is `rate`."""
        return {
            "lr": group.schedule(count) if group.schedule else rate,
            "peak": (group.schedule or self.recipe.schedule).peak,
            **{name: curve(count) for name, curve in scheduled_settings(group).items()},
        }


def _without_metrics(state: Any) -> Any:
    if isinstance(state, State):
        raise OptxError(
            "the optimizer state was made without group_metrics: carry it over with "
            "optx.migrate_state(opt_state, tx, params)"
        )
    is_pair = type(state) is tuple and len(state) == 2 and isinstance(state[1], GroupMetricsState)
    return state[0] if is_pair else state


def _without_external_values(group: Group) -> Group:
    settings = running.scheduled(group.algorithm)
    if blank := {name: External() for name, x in settings.items() if isinstance(x, External)}:
        group = replace(group, algorithm=replace(group.algorithm, **blank))
    if isinstance(group.weight_decay, External):
        group = replace(group, weight_decay=External())
    return group


def _trained_gradients(tasks: tuple[Task, ...], grads: list[Any]) -> list[Any]:
    """The gradients after a check, with `None` for frozen leaves, whose own may be anything."""
    trained = [None] * len(grads)
    for view in (view for task in tasks for view in task.block.views):
        g = trained[view.index] = grads[view.index]
        if not jax.tree_util.all_leaves([g]) or jnp.iscomplexobj(g):
            got = "complex" if jax.tree_util.all_leaves([g]) else type(g).__name__
            raise OptxError(f"the gradient of {view.leaf} must be dense and real, got {got}")
        if jnp.shape(g) != view.leaf.shape:
            raise OptxError(
                f"the gradient of {view.leaf} has shape {jnp.shape(g)}, not {view.leaf.shape}"
            )
    return trained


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
    parts = flatten_like(jax.tree.structure(mask), params, "mask")
    return [flag for flag, part in zip(flags, parts, strict=True) for _ in jax.tree.leaves(part)]


def _frozen_update(p: Any, g: Any) -> jax.Array:
    if jnp.issubdtype(getattr(p, "dtype", int), jax.dtypes.prng_key):
        return jnp.zeros_like(p)
    floats = all(jnp.issubdtype(getattr(x, "dtype", int), jnp.floating) for x in (p, g))
    return zeros_like(p, jnp.result_type(p, g) if floats else jnp.result_type(p))
