"""Flax's trainers and checkpoint formats, stopped and resumed."""

import flax
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import optx
from parity_tests.support import transformer
from parity_tests.support.transformer import LAYOUTS, TOKENS
from parity_tests.support.twins import SMALL, recipe_for

RECIPE = recipe_for(optx.Muon(), kahan=True)


def through_orbax(saved, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", template)


def through_msgpack(saved, template, folder):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(saved))


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def is_kernel(params):
    return optx.wd_mask(params, no_decay=("bias", "scale", "embedding"))


WRAPPERS = {
    "alone": lambda: optx.build(RECIPE),
    "MultiSteps": lambda: optax.MultiSteps(optx.build(RECIPE), 2).gradient_transformation(),
    "apply_if_finite": lambda: optax.apply_if_finite(optx.build(RECIPE), 1),
    "inject_hyperparams": lambda: optax.inject_hyperparams(
        optx.stable_adamw, ("b1", "b2", "eps"), "float32"
    )(RECIPE.schedule, weight_decay=0.1, kahan=True),
    "partition": lambda: optax.partition(
        {True: optx.build(RECIPE), False: optax.sgd(0.1)}, is_kernel
    ),
    "masked": lambda: optax.masked(optx.build(RECIPE), is_kernel),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_train_state(wrapper, tmp_path):
    tx = WRAPPERS[wrapper]()
    step = jax.jit(
        lambda state: state.apply_gradients(grads=jax.tree.map(jax.numpy.cos, state.params))
    )

    def start():
        return TrainState.create(apply_fn=None, params=SMALL.tree("bfloat16"), tx=tx).replace(
            step=jax.numpy.int32(0)
        )

    stopped = step(step(step(start())))
    straight = step(step(step(stopped)))
    assert bits(straight.params) != bits(stopped.params)
    for through in (through_orbax, through_msgpack):
        assert bits(step(step(step(through(stopped, start(), tmp_path))))) == bits(straight)


def test_nnx_optimizer(tmp_path):
    tx = optx.build(RECIPE, layout=LAYOUTS["nnx"])

    def start():
        params = transformer.twin("nnx", transformer.torch_model(torch.float32))
        model = nnx.merge(nnx.graphdef(nnx.eval_shape(transformer.NnxModel)), params)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: (m(TOKENS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    first, second = start(), start()
    losses = [step(*first) for _ in range(3)]
    nnx.update(second, through_orbax(nnx.state(first), nnx.state(second), tmp_path))
    for _ in range(3):
        assert step(*first) == step(*second) < losses[0]
    assert bits(nnx.state(first)) == bits(nnx.state(second))
    assert optx.metrics(second[1].opt_state)["learning_rate"] == np.float32(RECIPE.schedule(5))
