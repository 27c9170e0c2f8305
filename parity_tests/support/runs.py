"""Run any paired model in either framework on seeded gradients, and compare by torch name."""

import copy
import io

import jax
import numpy as np
import optax
import torch

from optx import parity
from optx.parity.adapters.torch_precision import in_float64
from optx.parity.adapters.user_code import as_list
from optx.spec.layout.blocks import resolve
from optx.transforms.trees import describe
from parity_tests.support.twins import (
    Twins,
    train,
    weights,
)


def gradient(model, step):
    rng = np.random.default_rng(step)
    size = 10.0 if step % 5 == 3 else 0.01
    return {n: np.float32(rng.normal(size=p.shape) * size) for n, p in model.named_parameters()}


def run_torch(model, steppers, steps):
    train(model, steppers, (gradient(model, step) for step in steps))


class JaxRun:
    def __init__(self, tx, params, layout, model):
        self.model, self.structure = copy.deepcopy(model), jax.tree.structure(params)
        self.blocks = resolve(describe(params), layout)

        @jax.jit
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.step = step

    def __call__(self, params, state, steps, repeat=1):
        for step in steps:
            grads, leaves = gradient(self.model, step), jax.tree.leaves(params)
            for block in self.blocks:
                stack = np.stack([grads[tensor.name] for tensor in block.tensors])
                for view, part in zip(block.views, block.from_logical(np, stack), strict=True):
                    leaves[view.index] = part.astype(view.leaf.dtype)
            for _ in range(repeat):
                params, state = self.step(params, state, self.structure.unflatten(leaves))
        return params, state

    def weights(self, params):
        leaves = [np.asarray(x).astype("float64") for x in jax.tree.leaves(params)]
        return {
            tensor.name: layer
            for block in self.blocks
            for tensor, layer in zip(
                block.tensors,
                block.to_logical(np, [leaves[v.index] for v in block.views]),
                strict=True,
            )
        }


def assert_same_run(start, got, expected, steps, dtype="float64", muon=()):
    got, expected = (weights(x) if isinstance(x, torch.nn.Module) else x for x in (got, expected))
    Twins({}, weights(start)).assert_close(got, expected, steps, dtype, muon)


def there_and_back(start, make, shapes, tx, layout, leg=20, repeat=1):
    """torch, JAX and torch again equal torch alone, and JAX alone."""
    straight, first, last = (copy.deepcopy(start) for _ in range(3))
    run = JaxRun(tx, shapes, layout, start)
    with in_float64():
        run_torch(straight, as_list(make(straight)), range(3 * leg))
        optimizer, scheduler = make(first)
        run_torch(first, as_list([optimizer, scheduler]), range(leg))
    params = parity.weights_to_flax(first, shapes, layout=layout)
    state = parity.to_optax(first, optimizer, params, tx, scheduler=scheduler, layout=layout)
    params, state = run(params, state, range(leg, 2 * leg), repeat)

    optimizer, scheduler = make(last)
    parity.weights_to_torch(params, last, layout=layout)
    parity.to_torch(params, state, last, optimizer, scheduler, layout=layout, tx=tx)
    with in_float64():
        run_torch(last, as_list([optimizer, scheduler]), range(2 * leg, 3 * leg))
    assert_same_run(start, last, straight, 3 * leg)
    params = parity.weights_to_flax(start, shapes, layout=layout)
    assert_same_run(
        start, last, run.weights(run(params, tx.init(params), range(3 * leg), repeat)[0]), 3 * leg
    )


def saved(parts):
    buffer = io.BytesIO()
    states = [part.state_dict() for part in parts]
    torch.save(states[0] if len(states) == 1 else states, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
