"""16-bit parameters without compensation move rightly on average, and alike in both frameworks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optx
import optx_torch
from optx import Group, Recipe, parity
from optx.schedules import constant
from parity_tests.support.twins import SMALL, Twins, recipe_for, same_bits, stored, train

NAME = "mix.weight"
ONES = Twins({NAME: "linear"}, {NAME: np.ones((32, 64), "float32")})
PURE = {"stochastic_rounding": True, "state_dtype": "bfloat16"}


def rounded(algorithm, rate, **options):
    return Recipe([Group(algorithm, **options)], constant(rate), **PURE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_arrive_on_average(dtype):
    rng = np.random.default_rng(0)
    gradients = [{NAME: rng.uniform(0.5, 1.5, (32, 64)).astype("float32")} for _ in range(300)]
    recipe = rounded(optx.SGD(), 2**-13)  # Rounding to the nearest would lose every one.
    in_jax, in_torch = (
        run(recipe, gradients, dtype)[NAME] for run in (ONES.run_jax, ONES.run_torch)
    )
    np.testing.assert_array_equal(in_jax, in_torch)
    assert 1 - in_jax.mean() == pytest.approx(300 * 2**-13, rel=0.02)
    # Each step moves an element by one gap or by none, with no regard to the other elements.
    gap = float(jnp.finfo(dtype).eps) / 2
    assert in_jax.std() == pytest.approx(np.sqrt(300 * 2**-13 * (gap - 2**-13)), rel=0.1)


def test_the_decay_arrives_without_a_gradient():
    zeros = [{NAME: np.zeros((32, 64), "float32")}] * 500
    for run in (ONES.run_jax, ONES.run_torch):
        end = run(rounded(optx.AdamW(), 1e-3, weight_decay=0.3), zeros, "bfloat16")[NAME]
        assert end.mean() == pytest.approx((1 - 3e-4) ** 500, abs=0.012)


@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Muon(), optx.Adafactor(), optx.Lamb()])
def test_both_frameworks_draw_the_same_noise_whatever_the_layout(algorithm):
    recipe, gradients = recipe_for(algorithm, peak=1e-3, **PURE), SMALL.gradients(20)
    runs = (run(recipe, gradients, "bfloat16") for run in (SMALL.run_jax, SMALL.run_torch))
    a, b = (np.concatenate([x.ravel() for x in run.values()]) for run in runs)
    assert np.mean(a == b) > 0.97


def test_adamw_keeps_four_bytes_for_each_parameter_and_resumes_bit_for_bit():
    recipe, gradients = rounded(optx.AdamW(), 1e-3), ONES.gradients(6)
    straight, resumed = ONES.model("bfloat16"), ONES.model("bfloat16")
    train(straight, optx_torch.build(recipe, straight), gradients)
    first, second = (optx_torch.build(recipe, resumed)[0] for _ in range(2))
    train(resumed, first, gradients[:3])
    second.load_state_dict(*stored(first))
    train(resumed, second, gradients[3:])
    assert same_bits(straight, resumed)

    in_torch = [x for x in second.state[resumed.mix.weight].values() if torch.is_tensor(x)]
    in_jax = [x for x in jax.tree.leaves(optx.build(recipe).init(ONES.tree("bfloat16"))) if x.ndim]
    plan = optx_torch.explain(recipe, resumed)
    sizes = sum(x.nbytes for x in in_torch), sum(x.nbytes for x in in_jax), plan.state_bytes
    assert sizes == (4 * 32 * 64,) * 3
    assert "rounded stochastically" in str(plan)


def test_wider_parameters_are_left_alone():
    recipe, gradients = recipe_for(optx.AdamW()), SMALL.gradients(3)
    for run in (SMALL.run_jax, SMALL.run_torch):
        got = run(dataclasses.replace(recipe, stochastic_rounding=True), gradients, "float32")
        np.testing.assert_equal(got, run(recipe, gradients, "float32"))


def test_an_accelerator_rounds_all_tensors_in_one_buffer(monkeypatch):
    recipe, gradients = recipe_for(optx.AdamW(), **PURE), SMALL.gradients(3)
    expected = SMALL.run_torch(recipe, gradients, "bfloat16")
    monkeypatch.setattr("optx_torch.step.precision.is_host", lambda device: False)
    np.testing.assert_equal(SMALL.run_torch(recipe, gradients, "bfloat16"), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:compiling the step failed")
def test_the_compiled_kernel_draws_the_same_noise(monkeypatch):
    recipe, gradients = rounded(optx.AdamW(), 1e-3), ONES.gradients(20)
    expected = ONES.run_jax(recipe, gradients, "bfloat16")[NAME]
    for limit in ("_LARGE", "_WORTH_COMPILING"):
        monkeypatch.setattr(f"optx_torch.step.buckets.{limit}", 2)
    assert np.mean(ONES.run_torch(recipe, gradients, "bfloat16")[NAME] == expected) > 0.99


def check(recipe, tx):
    model, params = SMALL.model("bfloat16"), SMALL.tree("bfloat16")
    return parity.check(model, lambda m: optx_torch.build(recipe, m), params, tx, total_steps=300)


@pytest.mark.slow
def test_the_check_tells_it_from_rounding_to_the_nearest():
    recipe = recipe_for(optx.AdamW(), steps=300, peak=3e-4, **PURE)
    assert check(recipe, optax.MultiSteps(optx.build(recipe), 2)).verdict == "same"
    nearest = dataclasses.replace(recipe, stochastic_rounding=False, kahan=False)
    assert {finding.cause for finding in check(recipe, optx.build(nearest)).findings} == {
        "precision"
    }


def test_a_run_crosses_with_its_bfloat16_state_and_its_average():
    recipe, model = recipe_for(optx.AdamW(), ema=0.9, **PURE), SMALL.model("bfloat16")
    (first, _), (second, _) = (optx_torch.build(recipe, model) for _ in range(2))
    train(model, first, SMALL.gradients(5))
    tx, params = optx.build(recipe), parity.weights_to_flax(model, SMALL.tree("bfloat16"))
    parity.to_torch(params, parity.to_optax(model, first, params, tx), model, second, tx=tx)
    torch.testing.assert_close(*(x.state_dict()["state"] for x in (first, second)), rtol=0, atol=0)


@pytest.mark.slow
def test_it_is_read_back_and_saved():
    recipe = recipe_for(optx.AdamW(), skip_nonfinite=True, **PURE)
    read = parity.recipe_from_torch(SMALL.model("bfloat16"), lambda m: optx_torch.build(recipe, m))
    assert read == Recipe.from_dict(recipe.to_dict()) == recipe


def test_it_cannot_go_with_kahan_summation():
    with pytest.raises(optx.OptxError, match="set kahan=None"):
        recipe_for(optx.AdamW(), kahan=True, **PURE)
