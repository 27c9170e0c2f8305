"""Run the tasks' algorithms, and turn their answers into updates and stored state.

An algorithm whose reach is known runs on each leaf as it is stored, so no layout changes and no
shard is gathered. One pass notes the arrays whose means or orthogonalisations it asks for. Those
are worked out across a block's leaves, and across blocks for Muon. A second pass is handed the
results. Any other algorithm runs on logical tensors, one layer of a stack at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.spec.algorithms import Algorithm, Muon, Settings, reach, running
from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Axes, Ops
from optx.spec.algorithms.running import AVERAGE, COMPENSATION
from optx.spec.errors import OptxError
from optx.spec.tensors import Form
from optx.transforms import muon, orthogonal, platforms, rounding
from optx.transforms.sharding import following, mesh_of, on_automatic_axes
from optx.transforms.tasks import Task, layer_sums, spread

Result = tuple[jax.Array, dict[str, jax.Array]]
"""A leaf's update and its new state."""


class LeafInputs(NamedTuple):
    """What an algorithm is given for one leaf."""

    p: jax.Array | None
    g: jax.Array
    clip: jax.Array | None
    state: dict[str, jax.Array]
    settings: dict[str, Array]
    """The values of `Settings`, but for the algorithm's fixed ones. They broadcast against `g`."""

    @property
    def like(self) -> jax.Array:
        """The array whose sharding the update gets."""
        return self.g if self.p is None else self.p


class _Rule(NamedTuple):
    """The part of a task that is fixed when it is traced. Leaves that share it share a trace."""

    algorithm: Algorithm
    dtype: str
    decays: bool
    cautious: bool
    direction_only: bool
    form: Form
    rounds_stochastically: bool


def _rule(task: Task, direction_only: bool) -> _Rule:
    return _Rule(
        task.algorithm,
        task.dtype,
        bool(np.any(task.weight_decay)),
        task.cautious,
        direction_only,
        task.form,
        task.rounds_stochastically,
    )


def run(
    tasks: Sequence[Task],
    inputs: Sequence[Sequence[LeafInputs]],
    *,
    direction_only: bool,
    masked: bool,
) -> list[list[Result]]:
    """For each task, the result for each of its block's leaves.

    Args:
        tasks: The work to do.
        inputs: For each task, those of each of its block's leaves.
        direction_only: Whether to leave out the rate and the decay.
        masked: Whether an Optax mask has given each leaf a decay of its own.
    """
    rules = [_rule(task, direction_only) for task in tasks]
    answers = _first_pass(tasks, rules, inputs)
    results = []
    for task, rule, leaves, answered in zip(tasks, rules, inputs, answers, strict=True):
        if reach(task.algorithm) == "anything":
            results.append(_on_logical_tensors(task, rule, leaves, masked))
        else:
            update = functools.partial(_second_pass, rule, task.block.tensors[0].size)
            results.append(list(map(update, leaves, answered)))
    return results


def eval_weights(task: Task, inputs: LeafInputs) -> Array:
    """The weights that a task's algorithm evaluates, for one leaf."""
    rule = _rule(task, direction_only=False)
    wide = _widened(rule, inputs)
    state, h = _state_and_settings(rule, wide)
    return task.algorithm.eval_weights(Ops(jnp, dtype=task.dtype), state, wide.p, h)


# Around every call of an algorithm.


def _widened(rule: _Rule, inputs: LeafInputs) -> LeafInputs:
    """In the dtype to compute in, with the gradient clipped and the parameter compensated."""
    wide: LeafInputs = jax.tree.map(lambda x: jnp.asarray(x, rule.dtype), inputs)
    # L2 decay is 0.4 % off at most without it, and every moment would have to wait for it.
    if COMPENSATION in wide.state and not running.decays_by_gradient(rule.algorithm):
        wide = wide._replace(p=wide.like + wide.state[COMPENSATION])
    return wide if wide.clip is None else wide._replace(g=wide.g * wide.clip, clip=None)


def _state_and_settings(rule: _Rule, wide: LeafInputs) -> tuple[dict[str, jax.Array], Settings]:
    algorithm = rule.algorithm
    fixed = {name: getattr(algorithm, name) for name in running.hypers(type(algorithm))}
    # A decay that is known to be 0 adds no work.
    settings = wide.settings if rule.decays else wide.settings | {"weight_decay": 0.0}
    h = Settings(**fixed | settings, cautious=rule.cautious)
    return {name: x for name, x in wide.state.items() if name != COMPENSATION}, h


def _call(rule: _Rule, ops: Ops, wide: LeafInputs) -> Result:
    algorithm, (state, h) = rule.algorithm, _state_and_settings(rule, wide)
    p = _NoParameter(algorithm) if wide.p is None else wide.p
    try:
        return running.run(algorithm, ops, wide.g, state, p, h, direction_only=rule.direction_only)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise OptxError(
            f"{type(algorithm).__name__} needs the value of an array or of a setting in h, which "
            "JAX does not have while it traces: use ops.when or ops.where in place of `if` and of "
            "masks, and the functions of ops in place of those of math and NumPy"
        ) from error


class _NoParameter:
    """The parameter where `scale_by` gets no `params`. Most algorithms do not read it."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._name = type(algorithm).__name__

    def _refuse(self, *_: Any) -> Any:
        raise OptxError(
            f"{self._name} needs params, got None: call tx.update(grads, state, params)"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __jax_array__ = _refuse
    shape = property(_refuse)


def _narrowed(
    rule: _Rule, inputs: LeafInputs, wide: Result, update: jax.Array | None = None
) -> Result:
    """An algorithm's answer in the stored dtypes, after Kahan summation or stochastic rounding.

    `update` is the compensated update, if an earlier call has made it.
    """
    (delta, new), t = wide, inputs.settings["t"]
    # `apply_if_finite` wants updates in the gradients' dtype, and Equinox in the parameters'.
    sent = jnp.result_type(inputs.like, inputs.g)
    if COMPENSATION in inputs.state:
        owed = inputs.state[COMPENSATION].astype(delta.dtype) + delta
        update = rounding.nearest_update(inputs.like, owed, sent) if update is None else update
        new = new | {COMPENSATION: rounding.still_owed(inputs.like, owed, update)}
    elif rule.rounds_stochastically:
        update = rounding.stochastic_update(inputs.like, inputs.g, delta, t, sent)
    else:
        update = delta.astype(sent)
    return update, {
        # A slot with a shape of its own has its layers first, unlike a `t` for each layer.
        name: rounding.round_state(
            x, inputs.state[name].dtype, t if x.shape == delta.shape else jnp.max(t)
        )
        for name, x in new.items()
    }


# On the leaves as they are stored.


class _TwoPassOps(Ops):
    def __init__(
        self, rule: _Rule, inputs: LeafInputs, answers: Sequence[jax.Array] | None, size: int = 1
    ) -> None:
        super().__init__(jnp, dtype=rule.dtype)
        self._rule, self._inputs, self._answers, self._size = rule, inputs, answers, size
        self.operands: list[jax.Array] = []

    def mean(self, x: Array, axis: Axes = None) -> Array:
        self.operands.append(x)
        if self._answers is None:
            return jnp.mean(x)  # It is not used, since the first pass keeps only the operands.
        return self._answers[len(self.operands) - 1]

    def sum(self, x: Array, axis: Axes = None) -> Array:
        return self.mean(x) * float(self._size)

    def _gradient_again(self, g: Array) -> Array:
        # XLA would store an array that two kernels share, so this spells the same value otherwise.
        rule, inputs = self._rule, self._inputs
        clip = None if inputs.clip is None else jnp.minimum(inputs.clip, 2)
        wide = _widened(rule, inputs._replace(clip=clip, p=platforms.unshared([inputs.p])[0]))
        _, h = _state_and_settings(rule, wide)
        return running.with_l2_decay(rule.algorithm, wide.g, wide.p, h, rule.direction_only)

    def _muon_direction(self, u: Array, muon: Muon) -> Array:
        answer = self.mean(u)
        return u if self._answers is None else answer


def _first_pass(
    tasks: Sequence[Task], rules: Sequence[_Rule], inputs: Sequence[Sequence[LeafInputs]]
) -> list[list[list[jax.Array]]]:
    """For each task and each of its leaves, the answers to what the algorithm asks of `ops`."""
    answers: list[list[list[jax.Array]]] = [[[] for _ in leaves] for leaves in inputs]
    jobs, arrays = {}, []
    for index, (task, rule, leaves) in enumerate(zip(tasks, rules, inputs, strict=True)):
        if reach(task.algorithm) == "means":
            operands = [_operands(rule, leaf) for leaf in leaves]
            answers[index] = _means(task, operands)
        elif reach(task.algorithm) == "matrix" and isinstance(task.algorithm, Muon):
            directions = [u for leaf in leaves for u in _operands(rule, leaf)]
            steps = leaves[0].settings.get("ns_steps")
            jobs[index] = muon.Job(task.algorithm, task.dtype, task.block)
            arrays.append(muon.Arrays(directions, [leaf.like for leaf in leaves], steps))
    if jobs:
        for index, parts in zip(
            jobs, muon.orthogonalize(tuple(jobs.values()), arrays), strict=True
        ):
            answers[index] = [[x] for x in parts]
    return answers


def _unshared(inputs: LeafInputs) -> LeafInputs:
    [(p, g, state)] = platforms.unshared([(inputs.p, inputs.g, inputs.state)])
    return inputs._replace(p=p, g=g, state=state)


def _means(task: Task, operands: list[list[jax.Array]]) -> list[list[jax.Array]]:
    """From each leaf's operands to their means over each logical tensor, shaped for each leaf."""
    views, size = task.block.views, float(max(task.block.tensors[0].size, 1))
    means = [
        functools.reduce(jnp.add, map(layer_sums, views, parts)) / size
        for parts in zip(*operands, strict=True)
    ]
    return [[spread(view, mean) for mean in means] for view in views]


# These two are jitted so that leaves of one shape share a trace.
@functools.partial(jax.jit, static_argnums=0)
def _operands(rule: _Rule, inputs: LeafInputs) -> list[jax.Array]:
    ops = _TwoPassOps(rule, inputs, None)
    _call(rule, ops, _widened(rule, inputs))
    if COMPENSATION in inputs.state and reach(rule.algorithm) == "means":
        # The second pass shares nothing with these, so nothing else ends their kernels.
        return list(map(platforms.apart_from_sums, ops.operands))
    return ops.operands


@functools.partial(jax.jit, static_argnums=(0, 1))
def _second_pass(rule: _Rule, size: int, inputs: LeafInputs, answers: list[jax.Array]) -> Result:
    def result(inputs: LeafInputs, update: jax.Array | None = None) -> Result:
        wide = _call(rule, _TwoPassOps(rule, inputs, answers, size), _widened(rule, inputs))
        return _narrowed(rule, inputs, wide, update)

    if COMPENSATION not in inputs.state:
        return result(inputs)
    in_order = functools.partial(_one_array_at_a_time, result)
    made: Result = jax.lax.platform_dependent(inputs, cpu=in_order, default=result)
    return made


def _one_array_at_a_time(result: Callable[..., Result], inputs: LeafInputs) -> Result:
    """`result(inputs)`, in the order in which a CPU can write each array in place.

    XLA's CPU kernels have one output each. The parameter and its compensation both depend on every
    array of state, so left to itself XLA copies them all, which doubles the time of a step.
    """
    inputs = _unshared(inputs)
    update, _ = result(inputs)
    inputs = _unshared(inputs)
    compensation = result(inputs, update)[1][COMPENSATION]
    _, state = result(_unshared(inputs), update)
    state = {
        name: platforms.after(compensation, x) if x.shape == compensation.shape else x
        for name, x in state.items()
    } | {COMPENSATION: compensation}
    for x in state.values():  # The caller writes the parameter last, since any of them may read it.
        update = platforms.after(x, update)
    return update, state


# On logical tensors.


class _JaxOps(Ops):
    def _when(self, condition: Array, work: Callable[[], Any], otherwise: Any) -> Any:
        return jax.lax.cond(condition, work, lambda: otherwise)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        def iterate(tuning: platforms.Tuning, u: jax.Array) -> jax.Array:
            dtype = orthogonal.product_dtype(tuning, u.dtype.name, iteration, u.shape[1])
            return jnp.asarray(orthogonal.iterate(tuning, iteration, u.astype(dtype)), u.dtype)

        return platforms.tuned(iterate, batch) if batch.size else batch


def _on_logical_tensors(
    task: Task, rule: _Rule, leaves: Sequence[LeafInputs], masked: bool
) -> list[Result]:
    def results(leaves: Sequence[LeafInputs]) -> list[Result]:
        stack = _to_logical(task, [_widened(rule, leaf) for leaf in leaves], masked)
        parts = _from_logical(task, leaves, _call_on_each_layer(rule, stack))
        return list(map(functools.partial(_narrowed, rule), leaves, parts))

    # An algorithm says nothing of shardings, which explicit axes would demand of its products.
    like = [(leaf.like, leaf.state) for leaf in leaves]
    return list(on_automatic_axes(results, mesh_of(*jax.tree.leaves(like)), like=like)(leaves))


def _to_logical(task: Task, leaves: Sequence[LeafInputs], masked: bool) -> LeafInputs:
    """A block's leaves as one stack of tensors. A setting is a scalar, or has its layers first."""
    block, first, view = task.block, leaves[0], task.block.views[0]

    def logical(*arrays: Any) -> jax.Array:
        return jnp.asarray(block.to_logical(jnp, arrays))

    def per_layer(x: jax.Array) -> jax.Array:
        if not x.ndim:
            return x
        shape = [n if axis in view.stack_axes else 1 for axis, n in enumerate(view.leaf.shape)]
        return jnp.broadcast_to(x, shape).transpose(*view.stack_axes, *view.tensor_axes).ravel()

    settings = jax.tree.map(per_layer, first.settings)
    if masked and len(leaves) > 1:  # A mask may treat the parts of a fused tensor differently.
        decays = (jnp.broadcast_to(leaf.settings["weight_decay"], leaf.g.shape) for leaf in leaves)
        settings["weight_decay"] = logical(*decays)
    state = {
        name: logical(*(leaf.state[name] for leaf in leaves))
        if slot.shape is None
        else first.state[name].reshape(len(block.tensors), *slot.shape)
        for name, slot in task.slots.items()
        if name not in (COMPENSATION, AVERAGE)
    }
    p = None if first.p is None else logical(*(leaf.p for leaf in leaves))
    return LeafInputs(p, logical(*(leaf.g for leaf in leaves)), None, state, settings)


@functools.partial(jax.jit, static_argnums=0)
def _call_on_each_layer(rule: _Rule, stack: LeafInputs) -> Result:
    axes = jax.tree.map(lambda x: 0 if x.ndim else None, stack)
    ops = _JaxOps(jnp, rule.form, dtype=rule.dtype)
    return jax.vmap(lambda layer: _call(rule, ops, layer), (axes,))(stack)


def _from_logical(task: Task, leaves: Sequence[LeafInputs], stack: Result) -> list[Result]:
    """A stack's result for each leaf, which gets back the sharding that the reshapes lose."""
    delta, new = stack
    states: list[dict[str, jax.Array]] = [{} for _ in leaves]
    for name, x in new.items():
        if task.slots[name].shape is None:
            parts = task.block.from_logical(jnp, x)
        else:
            parts = [x.reshape(leaves[0].state[name].shape)]
        for state, leaf, part in zip(states, leaves, parts, strict=False):
            state[name] = following(part, leaf.state[name])
    deltas = map(following, task.block.from_logical(jnp, delta), (leaf.like for leaf in leaves))
    return list(zip(deltas, states, strict=True))
