"""The generic path: any algorithm runs on logical tensors, one layer of a stack at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.algorithms import running
from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Ops
from optx.transforms import leaf_inputs, orthogonal, platforms
from optx.transforms.in_place import Result
from optx.transforms.leaf_inputs import LeafInputs, Rule
from optx.transforms.sharding import in_place_of, mesh_of, on_automatic_axes
from optx.transforms.tasks import Task


class _JaxOps(Ops):
    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    def _iterate_on_wide(self, batch: Array, iteration: NewtonSchulz) -> Array:
        def iterate(tuning: platforms.Tuning, u: jax.Array) -> jax.Array:
            dtype = orthogonal.product_dtype(tuning, u.dtype.name, iteration, u.shape[1])
            return jnp.asarray(orthogonal.iterate(tuning, iteration, u.astype(dtype)), u.dtype)

        return platforms.tuned(iterate, batch) if batch.size else batch


def step(task: Task, rule: Rule, leaves: Sequence[LeafInputs], *, masked: bool) -> list[Result]:
    """The result for each of the block's leaves."""
    # An algorithm says nothing of shardings, which explicit axes would demand of its products.
    like = [(leaf.g if leaf.p is None else leaf.p, leaf.state) for leaf in leaves]
    run = functools.partial(_step, task, rule, masked=masked)
    return list(on_automatic_axes(run, mesh_of(*jax.tree.leaves(like)), like=like)(leaves))


def _step(task: Task, rule: Rule, leaves: Sequence[LeafInputs], *, masked: bool) -> list[Result]:
    block, layers = task.block, len(task.block.tensors)
    wide = [leaf_inputs.widened(rule, leaf) for leaf in leaves]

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
        leaf_inputs.finish(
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
    return jax.vmap(lambda layer: leaf_inputs.run(rule, _JaxOps(jnp, rule.form), layer))(stack)
