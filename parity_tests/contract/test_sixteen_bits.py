"""16-bit weights move and 16-bit state keeps its mean, under the defaults of both frameworks."""

import dataclasses

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
import optx_torch
from optx import parity
from optx.schedules import constant
from parity_tests.support.twins import PRESETS, Twins, preset, train, weights

ONES = Twins({"mix.weight": "linear"}, {"mix.weight": np.ones((4, 4), "float32")})


def filled(values):
    return [{"mix.weight": np.full((4, 4), x, "float32")} for x in values]


def adamw(rate=3e-4, *, weight_decay=0.0, **options):
    groups = [optx.Group(optx.AdamW(), weight_decay=weight_decay)]
    return optx.Recipe(groups, constant(rate), **options)


def ends(recipe, gradients, dtype):
    """Where one weight ends in JAX, and in torch."""
    runs = ONES.run_jax(recipe, gradients, dtype), ONES.run_torch(recipe, gradients, dtype)
    return [run["mix.weight"][0, 0] for run in runs]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_and_the_decay_arrive(dtype):
    assert ends(adamw(), filled([1] * 1000), dtype) == pytest.approx([0.7] * 2, abs=2e-3)
    decayed = ends(adamw(weight_decay=0.1), filled([0] * 1000), dtype)
    assert decayed == pytest.approx([(1 - 3e-5) ** 1000] * 2, abs=2e-3)


def test_compensation_can_be_turned_off():
    assert ends(adamw(kahan=False), filled([1] * 100), "bfloat16") == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("case", PRESETS)
def test_every_preset_moves_bfloat16_weights_as_it_moves_float32_ones(case):
    recipe = dataclasses.replace(preset(case), schedule=constant(3e-4))
    wide = ends(recipe, filled([1] * 400), "float32")
    assert max(wide) < 0.99
    assert ends(recipe, filled([1] * 400), "bfloat16") == pytest.approx(wide, abs=4e-3)


@pytest.mark.parametrize(
    "make", [optx.adamw, optx.stable_adamw, optx.adamw_scale, optx.lion, optx.lamb, optx.sgd]
)
def test_the_optax_style_functions_compensate_too(make):
    tx, gradients = make(3e-4, weight_decay=0.0), filled([1] * 1000)
    wide, narrow = (ONES.run_jax(tx, gradients, dtype) for dtype in ("float32", "bfloat16"))
    assert wide["mix.weight"].max() < 0.8
    np.testing.assert_allclose(narrow["mix.weight"], wide["mix.weight"], atol=3e-3)


@pytest.mark.parametrize(
    "first",
    [
        optx.adamw(3e-4, weight_decay=0.0),
        optx.adamw(3e-4, weight_decay=0.0, kahan=False),
        optax.sgd(3e-4),
    ],
)
def test_kahan_ends_any_chain(first):
    tx = optax.chain(first, optax.scale(0.5), optx.kahan())
    ended = ONES.run_jax(tx, filled([1] * 1000), "bfloat16")["mix.weight"]
    np.testing.assert_allclose(ended, 0.85, atol=3e-3)


def test_kahan_after_stock_adamw_keeps_every_update_that_it_makes():
    stock, params = optax.adamw(3e-4, weight_decay=0.0), ONES.tree("bfloat16")

    def step(state, _):
        updates, state = stock.update(params, state, params)
        return state, updates["mix"]["kernel"].astype("float32")

    owed = jax.lax.scan(step, stock.init(params), length=1000)[1].sum(0)
    tx = optax.chain(stock, optax.scale(0.5), optx.kahan())
    ended = ONES.run_jax(tx, filled([1] * 1000), "bfloat16")["mix.weight"]
    np.testing.assert_allclose(ended, 1 + owed / 2, atol=3e-3)
    np.testing.assert_allclose(ended, 0.85, atol=0.01)  # Optax keeps its moments in bfloat16.


def test_kahan_leaves_wider_parameters_alone():
    gradients, stock = filled([1, -2, 3]), optax.adamw(0.1)
    got, expected = (
        ONES.run_jax(tx, gradients, "float32") for tx in (optax.chain(stock, optx.kahan()), stock)
    )
    np.testing.assert_array_equal(got["mix.weight"], expected["mix.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_bfloat16_state_follows_gradients_that_fall_tenfold(framework):
    twins = Twins.random({"mix.weight": ("linear", (16, 16))})
    size = np.abs(twins.values["mix.weight"]) + 0.1
    gradients = [{"mix.weight": size * (1 if step < 1000 else 0.1)} for step in range(5000)]
    run = twins.run_jax if framework == "jax" else twins.run_torch

    # Only the last steps move the weights, so one run shows them.
    rates = optx.schedules.from_values([0.0] * 4800 + [1e-3] * 200)

    def last_steps(run, state_dtype):
        recipe = optx.Recipe([optx.Group(optx.AdamW())], rates, state_dtype=state_dtype)
        return twins.values["mix.weight"] - run(recipe, gradients, "float32")["mix.weight"]

    ratios = last_steps(run, "bfloat16") / last_steps(twins.run_jax, None)
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    assert np.abs(ratios - 1).max() < 0.1


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_one_nan_shows_in_lions_weights(dtype):
    recipe = optx.Recipe([optx.Group(optx.Lion())], constant(0.01), clip_norm=1.0)
    gradients = filled([1] * 101)
    gradients[0]["mix.weight"][1, 2] = np.nan
    assert np.isnan(ends(recipe, gradients, dtype)).all()


def jax_steps(tx, params, state, gradients):
    for grads in gradients:
        updates, state = tx.update(ONES.tree("bfloat16", grads), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("as_plain_dicts", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optx.build(adamw(kahan=False)), optx.build(adamw())),
        (optx.lion(0.1, weight_decay=0.1, kahan=False), optx.lion(0.1, weight_decay=0.1)),
        (optax.adamw(0.1), optax.chain(optax.adamw(0.1), optx.kahan())),
    ],
)
def test_a_state_without_compensation_is_carried_over_whole(old, new, as_plain_dicts):
    params = ONES.tree("bfloat16")
    params, stored = jax_steps(old, params, old.init(params), filled([1, 2, 3]))
    given = flax.serialization.to_state_dict(stored) if as_plain_dicts else stored
    state = optx.migrate_state(given, new, params)
    assert jax.tree.structure(state) == jax.tree.structure(new.init(params))
    got, expected = (
        jax_steps(tx, params, own, filled([-1]))[0] for tx, own in ((new, state), (old, stored))
    )
    np.testing.assert_array_equal(got["mix"]["kernel"], expected["mix"]["kernel"])


def test_a_state_is_neither_used_without_its_compensation_nor_robbed_of_it():
    params = ONES.tree("bfloat16")
    plain, compensated = optx.build(adamw(kahan=False)), optx.build(adamw())
    with pytest.raises(optx.OptxError, match=r"optx\.migrate_state"):
        compensated.update(params, plain.init(params), params)
    with pytest.raises(optx.OptxError, match=r"residue.* would lose it"):
        optx.migrate_state(compensated.init(params), plain, params)


@pytest.mark.parametrize(
    "tx",
    [
        optx.build(adamw()),
        optax.chain(optx.adamw(3e-4, weight_decay=0.0, kahan=False), optx.kahan()),
    ],
)
def test_the_compensation_crosses_with_a_run(tx):
    model = ONES.model("bfloat16")
    optimizer, _ = optx_torch.build(adamw(), model)
    train(model, optimizer, filled([1] * 5))
    params = parity.weights_to_flax(model, ONES.tree("bfloat16"))
    params, _ = jax_steps(
        tx, params, parity.to_optax(model, optimizer, params, tx), filled([1] * 3)
    )
    train(model, optimizer, filled([1] * 3))
    assert weights(model)["mix.weight"].max() < 1
    np.testing.assert_array_equal(
        ONES.from_tree(params)["mix.weight"], weights(model)["mix.weight"]
    )


def test_settings_that_were_rounded_to_16_bits_are_refused():
    tx = optax.inject_hyperparams(optx.adamw)(learning_rate=3e-4, weight_decay=0.0)
    with pytest.raises(optx.OptxError, match="hyperparam_dtype"):
        ONES.run_jax(tx, filled([1]), "bfloat16")
    tx = optax.inject_hyperparams(optx.adamw, hyperparam_dtype=jnp.float32)(3e-4, weight_decay=0.0)
    ended = ONES.run_jax(tx, filled([1] * 1000), "bfloat16")["mix.weight"]
    np.testing.assert_allclose(ended, 0.7, atol=2e-3)
