"""Run algorithms, on the leaves as they are stored or on logical tensors."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.spec.algorithms import Algorithm, Muon, Settings, reach, running
from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Axes, Ops
from optx.spec.errors import OptxError
from optx.spec.tensors import Form
from optx.transforms import muon, orthogonal, platforms
from optx.transforms.rounding import compensate, round_state
from optx.transforms.sharding import in_place_of, mesh_of, on_automatic_axes
from optx.transforms.tasks import Task, layer_sums, spread


class Rule(NamedTuple):
    """The part of a task that is fixed when it is traced. Leaves that share it share a trace."""

    algorithm: Algorithm
    dtype: str
    cautious: bool
    direction_only: bool
    form: Form


class LeafInputs(NamedTuple):
    p: jax.Array | None
    g: jax.Array
    clip: jax.Array | None
    state: dict[str, jax.Array]
    settings: dict[str, Array]
    """The values of `Settings`, but for the algorithm's fixed ones. They broadcast against `g`."""


def widened(rule: Rule, inputs: LeafInputs) -> LeafInputs:
    """In the dtype to compute in, with the gradient clipped."""
    wide: LeafInputs = jax.tree.map(lambda x: jnp.asarray(x, rule.dtype), inputs)
    return wide if wide.clip is None else wide._replace(g=wide.g * wide.clip, clip=None)


def run(rule: Rule, ops: Ops, wide: LeafInputs) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Call the algorithm on widened inputs."""
    algorithm = rule.algorithm
    fixed = {name: getattr(algorithm, name) for name in running.hypers(type(algorithm))}
    h = Settings(**fixed | wide.settings, cautious=rule.cautious)
    state = {name: x for name, x in wide.state.items() if name != running.RESIDUE}
    p = _NoParameter(algorithm) if wide.p is None else wide.p
    return running.run(algorithm, ops, wide.g, state, p, h, direction_only=rule.direction_only)


class _NoParameter:
    """Stands in where `scale_by` gets no `params`, which most algorithms do not read."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._name = type(algorithm).__name__

    def _refuse(self, *_: Any) -> Any:
        raise OptxError(
            f"{self._name} needs params, got None: call tx.update(grads, state, params)"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __jax_array__ = _refuse
    shape = property(_refuse)


def finish(
    inputs: LeafInputs, delta: jax.Array, new: dict[str, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Apply Kahan compensation, and go back to the stored dtypes."""
    # `apply_if_finite` wants updates in the gradients' dtype, and Equinox in the parameters'.
    sent = jnp.result_type(inputs.g if inputs.p is None else inputs.p, inputs.g)
    if running.RESIDUE in inputs.state and inputs.p is not None:
        p, residue = (
            jnp.asarray(x, delta.dtype) for x in (inputs.p, inputs.state[running.RESIDUE])
        )
        delta, residue = compensate(p, delta, residue, stored=inputs.p.dtype, sent=sent)
        new = new | {running.RESIDUE: residue}
    t = inputs.settings["t"]
    stored = {
        # A slot with a shape of its own has its layers first, unlike a `t` for each layer.
        name: round_state(x, inputs.state[name].dtype, t if x.shape == delta.shape else jnp.max(t))
        for name, x in new.items()
    }
    return delta.astype(sent), stored


Result = tuple[jax.Array, dict[str, jax.Array]]
"""A leaf's update and its new state."""


class _TwoPassOps(Ops):
    def __init__(
        self, inputs: LeafInputs, answers: Sequence[jax.Array] | None, size: int = 1
    ) -> None:
        super().__init__(jnp)
        self._inputs, self._answers, self._size = inputs, answers, size
        self.operands: list[jax.Array] = []

    def mean(self, x: Array, axis: Axes = None) -> Array:
        self.operands.append(x)
        return x if self._answers is None else self._answers[len(self.operands) - 1]

    def sum(self, x: Array, axis: Axes = None) -> Array:
        return self.mean(x) * float(self._size)

    def _gradient_again(self, g: Array) -> Array:
        if self._inputs.clip is None:
            return g
        # The same factor in another spelling: XLA would store a product that two kernels share.
        return self._inputs.g.astype(g.dtype) * jnp.minimum(self._inputs.clip, 2).astype(g.dtype)

    def _muon_direction(self, u: Array, muon: Muon) -> Array:
        return self.mean(u)


def on_leaves(
    tasks: Sequence[Task], rules: Sequence[Rule], inputs: Sequence[Sequence[LeafInputs]]
) -> list[list[Result]]:
    """For each task, the result for each of its block's leaves."""
    answers: list[list[list[jax.Array]]] = []
    for task, rule, leaves in zip(tasks, rules, inputs, strict=True):
        if reach(task.algorithm) == "elements":
            answers.append([[] for _ in leaves])
            continue
        operands = [_operands(rule, leaf) for leaf in leaves]
        answers.append(_means(task, operands) if reach(task.algorithm) == "means" else operands)
    jobs = {
        i: muon.Job(
            task.algorithm,
            task.dtype,
            task.block,
            [u for (u,) in answers[i]],
            [leaf.g if leaf.p is None else leaf.p for leaf in inputs[i]],
            inputs[i][0].settings.get("ns_steps"),
        )
        for i, task in enumerate(tasks)
        if reach(task.algorithm) == "matrix" and isinstance(task.algorithm, Muon)
    }
    for i, arrays in zip(jobs, muon.orthogonalize(list(jobs.values())), strict=True):
        answers[i] = [[x] for x in arrays]
    return [
        [
            _update(rule, task.block.tensors[0].size, leaf, own)
            for leaf, own in zip(leaves, answered, strict=True)
        ]
        for task, rule, leaves, answered in zip(tasks, rules, inputs, answers, strict=True)
    ]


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
def _operands(rule: Rule, inputs: LeafInputs) -> list[jax.Array]:
    ops = _TwoPassOps(inputs, None)
    run(rule, ops, widened(rule, inputs))
    return ops.operands


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(rule: Rule, size: int, inputs: LeafInputs, answers: list[jax.Array]) -> Result:
    wide, ops = widened(rule, inputs), _TwoPassOps(inputs, answers, size)
    return finish(inputs, *run(rule, ops, wide))


class _JaxOps(Ops):
    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        def iterate(tuning: platforms.Tuning, u: jax.Array) -> jax.Array:
            dtype = orthogonal.product_dtype(tuning, u.dtype.name, iteration, u.shape[1])
            return jnp.asarray(orthogonal.iterate(tuning, iteration, u.astype(dtype)), u.dtype)

        return platforms.tuned(iterate, batch) if batch.size else batch


def on_logical_tensors(
    task: Task, rule: Rule, leaves: Sequence[LeafInputs], *, masked: bool
) -> list[Result]:
    """The result for each of the block's leaves."""
    # An algorithm says nothing of shardings, which explicit axes would demand of its products.
    like = [(leaf.g if leaf.p is None else leaf.p, leaf.state) for leaf in leaves]
    run = functools.partial(_on_logical_tensors, task, rule, masked=masked)
    return list(on_automatic_axes(run, mesh_of(*jax.tree.leaves(like)), like=like)(leaves))


def _on_logical_tensors(
    task: Task, rule: Rule, leaves: Sequence[LeafInputs], *, masked: bool
) -> list[Result]:
    block, layers = task.block, len(task.block.tensors)
    wide = [widened(rule, leaf) for leaf in leaves]

    def logical(*arrays: jax.Array) -> jax.Array:
        return jnp.asarray(block.to_logical(jnp, arrays))

    slots = {name: slot for name, slot in task.slots.items() if name != running.RESIDUE}
    settings = jax.tree.map(lambda x: _per_layer(task, x), wide[0].settings)
    if masked and len(leaves) > 1:  # It may treat the parts of a fused tensor differently.
        decays = (jnp.broadcast_to(leaf.settings["weight_decay"], leaf.g.shape) for leaf in wide)
        settings["weight_decay"] = logical(*decays)
    stack = LeafInputs(
        None if wide[0].p is None else logical(*(jnp.asarray(leaf.p) for leaf in wide)),
        logical(*(leaf.g for leaf in wide)),
        None,
        {
            name: logical(*(leaf.state[name] for leaf in wide))
            if slot.shape is None
            else wide[0].state[name].reshape(layers, *slot.shape)
            for name, slot in slots.items()
        },
        settings,
    )
    delta, new = _update_layers(rule, stack)

    states: list[dict[str, jax.Array]] = [{} for _ in leaves]
    for name, slot in slots.items():
        if slot.shape is None:
            for state, part in zip(states, block.from_logical(jnp, new[name]), strict=True):
                state[name] = part
        else:
            states[0][name] = new[name].reshape(leaves[0].state[name].shape)
    return [
        finish(
            leaf,
            in_place_of(part, leaf.g if leaf.p is None else leaf.p),
            {name: in_place_of(x, leaf.state[name]) for name, x in state.items()},
        )
        for leaf, part, state in zip(leaves, block.from_logical(jnp, delta), states, strict=True)
    ]


def _per_layer(task: Task, x: jax.Array) -> jax.Array:
    """From a value that broadcasts against the first leaf to one number for each layer."""
    view = task.block.views[0]
    if not x.ndim:
        return jnp.broadcast_to(x, len(view.names))
    shape = [n if axis in view.stack_axes else 1 for axis, n in enumerate(view.leaf.shape)]
    return jnp.broadcast_to(x, shape).transpose(*view.stack_axes, *view.tensor_axes).reshape(-1)


@functools.partial(jax.jit, static_argnums=0)
def _update_layers(rule: Rule, stack: LeafInputs) -> tuple[jax.Array, dict[str, Any]]:
    return jax.vmap(lambda layer: run(rule, _JaxOps(jnp, rule.form), layer))(stack)
