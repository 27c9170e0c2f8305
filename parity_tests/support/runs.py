"""Run any paired model in either framework on seeded gradients, and compare by torch name."""

import copy

import jax
import numpy as np
import optax
import torch

from optx.spec.layout.blocks import resolve
from optx.transforms.trees import describe
from parity_tests.support.twins import Twins, train, weights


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
