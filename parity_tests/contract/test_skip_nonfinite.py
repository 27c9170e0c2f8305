"""A step whose gradients are not finite changes nothing, and is not counted."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import torch

import optx
import optx_torch
from optx import Group, parity
from parity_tests.support.twins import SMALL, recipe_for, train

GOOD = SMALL.gradients(4)


def spoilt(value, name="up.bias"):
    x = GOOD[0][name].copy()
    x.flat[1] = value
    return GOOD[0] | {name: x}


@pytest.mark.parametrize(
    ("algorithm", "dtype", "limit"),
    [
        (optx.AdamW(), "bfloat16", None),
        (optx.Muon(), "float32", 1.0),
        (optx.Adafactor(), "float32", None),
    ],
)
def test_the_run_is_the_one_without_those_steps(algorithm, dtype, limit):
    plain = recipe_for(algorithm, clip_norm=limit)
    recipe = dataclasses.replace(plain, skip_nonfinite=True)
    mixed = [spoilt(np.nan), *GOOD[:2], spoilt(np.inf), spoilt(-np.inf, "mix.weight"), *GOOD[2:]]
    in_jax = SMALL.jax_runner(recipe, dtype)
    np.testing.assert_equal(in_jax(mixed), in_jax(GOOD))
    in_torch = SMALL.run_torch(recipe, mixed, dtype)
    np.testing.assert_equal(in_torch, SMALL.run_torch(plain, GOOD, dtype))
    if dtype == "float32":
        SMALL.assert_close(in_jax(mixed), in_torch, 4, dtype)


def test_the_metrics_show_the_skip():
    recipe, model = recipe_for(optx.AdamW(), skip_nonfinite=True), SMALL.model("float32")
    optimizer, scheduler = optx_torch.build(recipe, model)
    tx, params = optx.build(recipe), SMALL.tree("float32")
    state = tx.init(params)
    for grads in (GOOD[0], spoilt(np.nan)):
        train(model, (optimizer, scheduler), [grads])
        _, state = tx.update(SMALL.tree("float32", grads), state, params)
    assert scheduler.last_epoch == state.count == 1
    for found in (optimizer.metrics(), optx.metrics(state)):
        assert np.isnan(float(found["grad_norm"]))
        assert found["learning_rate"] == pytest.approx(recipe.schedule(0))


def test_the_gradient_of_what_is_not_trained_yet_does_not_count():
    late = Group(optx.AdamW(), where=optx.Key("bias"), start_step=5)
    recipe = recipe_for(optx.AdamW(), skip_nonfinite=True)
    recipe = dataclasses.replace(recipe, groups=[late, *recipe.groups])
    for run in (SMALL.run_jax, SMALL.run_torch):
        np.testing.assert_equal(run(recipe, [spoilt(np.nan)]), run(recipe, GOOD[:1]))


def test_accumulation_goes_on_as_the_manual_says():
    tx = optx.build(recipe_for(optx.AdamW(), skip_nonfinite=True))
    run = SMALL.jax_runner(optax.MultiSteps(tx, 2, should_skip_update_fn=optax.skip_not_finite))
    np.testing.assert_equal(run([GOOD[0], spoilt(np.nan), *GOOD[1:]]), run(GOOD))


def test_the_check_proves_it_on_a_large_model():
    recipe = recipe_for(optx.AdamW(), clip_norm=None, skip_nonfinite=True)
    model = torch.nn.Linear(4096, 8192, bias=False, device="meta")
    params = {"kernel": jax.ShapeDtypeStruct((4096, 8192), "float32")}
    report = parity.check(model, lambda m: optx_torch.build(recipe, m), params, optx.build(recipe))
    assert report.verdict == "same"
