"""The weights to evaluate are the same in both frameworks, also after resuming and crossing."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import schedulefree
import torch
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import optx
import optx_torch
from optx import Group, Key, Name, Recipe, parity
from optx.schedules import constant, linear
from parity_tests.support.twins import SMALL, Twins, recipe_for, same_bits, stored, train, weights

GRADIENTS = SMALL.gradients(8)
RECIPE = recipe_for(optx.AdamW(), ema=0.9)


def in_torch(recipe, gradients=GRADIENTS, dtype="float64", twins=SMALL):
    model = twins.model(dtype)
    optimizer, _ = optx_torch.build(recipe, model)
    train(model, optimizer, gradients)
    return model, optimizer


def evaluated(model, optimizer):
    with optimizer.eval_weights():
        return weights(model)


def in_jax(tx, gradients=GRADIENTS, dtype="float64", twins=SMALL, start=None):
    params, state = start or (params := twins.tree(dtype), tx.init(params))
    update = jax.jit(tx.update)
    for grads in gradients:
        updates, state = update(twins.tree(dtype, grads, np), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def both(recipe, gradients=GRADIENTS, dtype="float64", twins=SMALL):
    params, state = in_jax(optx.build(recipe), gradients, dtype, twins)
    average = optx.eval_params(state, params, recipe)
    assert jax.tree.map(jax.typeof, average) == jax.tree.map(jax.typeof, params)
    return twins.from_tree(average), evaluated(*in_torch(recipe, gradients, dtype, twins))


@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Muon(), optx.Adafactor()])
def test_the_average_is_torchs_own_from_the_first_weights(algorithm, x64):
    model = SMALL.model()
    optimizer, _ = optx_torch.build(recipe_for(algorithm), model)
    original = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    original.update_parameters(model)
    for grads in GRADIENTS:
        train(model, optimizer, [grads])
        original.update_parameters(model)
    for got in both(recipe_for(algorithm, ema=0.9)):
        SMALL.assert_close(got, weights(original.module), 8)


ONE = Twins({"mix.weight": "linear"}, {"mix.weight": np.full((1, 1), 8, "float32")})
STEPS = [{"mix.weight": np.full((1, 1), x, "float32")} for x in (4, np.nan, 4)]


@pytest.mark.parametrize(
    ("ema", "start_step", "expected"),
    [(0.5, 0, 3), (linear(0.0, 0.5, total_steps=1), 0, 2), (0.5, 1, 6), (0.5, 2, 8), (0.0, 0, 0)],
)
def test_schedules_late_starts_and_skipped_steps(ema, start_step, expected):
    group = Group(optx.SGD(), start_step=start_step)
    recipe = Recipe([group], constant(1.0), ema=ema, skip_nonfinite=True)
    steps = STEPS if not start_step else STEPS[::2]  # The weights go from 8 to 4 to 0.
    assert [x["mix.weight"].item() for x in both(recipe, steps, "float32", ONE)] == [expected] * 2
    assert Recipe.from_dict(recipe.to_dict()) == recipe


def test_the_average_of_bfloat16_weights_is_kept_in_float32():
    recipe = Recipe([Group(optx.SGD())], constant(1.0), ema=0.9999, state_dtype="bfloat16")
    model, optimizer = in_torch(recipe, STEPS[:1], "bfloat16", ONE)
    _, state = in_jax(optx.build(recipe), STEPS[:1], "bfloat16", ONE)
    kept = optimizer.state[model.mix.weight], jax.tree.map(np.asarray, state.slots)
    for average in (kept[0]["weight_average"], kept[1]["weight_average"]["mix"]["kernel"]):
        assert average.item() == pytest.approx(8 - 4e-4, abs=1e-6)
    assert optx_torch.explain(recipe, model).state_bytes == 4 + 2


def test_it_starts_from_weights_that_were_loaded_after_init():
    recipe = Recipe([Group(optx.SGD())], constant(1.0), ema=0.5)
    tx, params = optx.build(recipe), ONE.tree("float32")
    state = tx.init(jax.tree.map(jnp.zeros_like, params))
    assert optx.eval_params(state, params, recipe)["mix"]["kernel"].item() == 8
    params, state = in_jax(tx, STEPS[:1], "float32", ONE, (params, state))
    assert optx.eval_params(state, params, recipe)["mix"]["kernel"].item() == 6


def test_schedule_free_gives_its_own_average(x64):
    model = SMALL.model()
    original = schedulefree.AdamWScheduleFree(model.parameters(), 0.01, weight_decay=0.1)
    original.train()
    train(model, original, GRADIENTS)
    original.eval()
    recipe = Recipe([Group(optx.ScheduleFreeAdamW(), weight_decay=0.1)], constant(0.01))
    for got in both(recipe):
        SMALL.assert_close(got, weights(model), 8)
    with pytest.raises(optx.OptxError, match="leave ema out"):
        dataclasses.replace(recipe, ema=0.9)


@pytest.mark.slow
def test_schedule_free_in_bfloat16_is_its_float32_run_rounded_once():
    recipe = Recipe([Group(optx.ScheduleFreeAdamW(), weight_decay=0.1)], constant(0.01))
    start = Twins(SMALL.kinds, weights(SMALL.model("bfloat16")))
    gradients = [{name: np.sign(g) for name, g in own.items()} for own in GRADIENTS]
    wide, _ = both(recipe, gradients, "float32", start)
    for got in both(recipe, gradients, "bfloat16", start):
        for name, x in wide.items():
            rounded = torch.tensor(x).bfloat16().double().numpy()
            assert np.mean(got[name] != rounded) < 0.01  # Only a near tie may round the other way.


def test_without_an_average_they_are_the_parameters(x64):
    recipe = recipe_for(optx.AdamW())
    for got in both(recipe):
        SMALL.assert_close(got, SMALL.run_torch(recipe, GRADIENTS), 8)
    params, state = in_jax(optx.build(RECIPE), [])
    with pytest.raises(optx.OptxError, match="pass the recipe that build was given"):
        optx.eval_params(state, params, recipe)


@pytest.mark.parametrize(
    ("algorithm", "ema", "expected"), [(optx.SGD(), 0.5, 1.5), (optx.ScheduleFreeAdamW(), None, 1)]
)
def test_a_stack_with_a_frozen_layer_under_nnx_and_accumulation(algorithm, ema, expected):
    recipe = Recipe(
        [Group(optx.Frozen(), where=Name(r"layers\.0")), Group(algorithm)], constant(1.0), ema=ema
    )
    model, layout = (
        nnx.Dict(layers=nnx.Dict(bias=nnx.Param(jnp.full((2, 1), 2.0)))),
        optx.Layout(stacked={"layers": 0}),
    )
    tx = optax.MultiSteps(optx.build(recipe, layout=layout), 2)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    average = optx.eval_params(optimizer.opt_state, nnx.state(model), recipe, layout=layout)
    assert average["layers"]["bias"][...].ravel().tolist() == pytest.approx([2, expected])


def test_it_is_sharded_like_the_parameters():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    sharding, tx = NamedSharding(mesh, P("x")), optx.build(RECIPE)
    params = jax.device_put(SMALL.tree("float32"), sharding)
    _, state = jax.jit(tx.update)(params, jax.jit(tx.init)(params), params)
    for x in jax.tree.leaves(
        (state.slots["weight_average"], optx.eval_params(state, params, RECIPE))
    ):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)


def test_evaluating_and_resuming_change_no_bit():
    straight = in_torch(RECIPE, dtype="bfloat16")
    model, optimizer = in_torch(RECIPE, GRADIENTS[:4], "bfloat16")
    with pytest.raises(ZeroDivisionError), optimizer.eval_weights():
        average = weights(model)
        np.testing.assert_equal(evaluated(model, optimizer), average)
        np.testing.assert_equal(weights(model), average)
        raise ZeroDivisionError
    resumed, _ = optx_torch.build(RECIPE, model)
    resumed.load_state_dict(*stored(optimizer))
    np.testing.assert_equal(evaluated(model, resumed), average)
    train(model, resumed, GRADIENTS[4:])
    assert same_bits(model, straight[0])
    np.testing.assert_equal(evaluated(model, resumed), evaluated(*straight))


def test_no_checkpoint_can_be_written_while_the_model_holds_the_average():
    _, optimizer = in_torch(RECIPE)
    saved = optimizer.state_dict()
    actions = [optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(saved)]
    with optimizer.eval_weights():
        for action in (*actions, lambda: pickle.dumps(optimizer), lambda: copy.deepcopy(optimizer)):
            with pytest.raises(optx.OptxError, match=r"inside eval_weights\(\)"):
                action()


def test_autocast_does_not_keep_the_other_weights():
    model, optimizer = in_torch(RECIPE, dtype="float32")
    with torch.autocast("cpu"):
        before = model.mix(torch.ones(8))
        with optimizer.eval_weights():
            assert not model.mix(torch.ones(8)).equal(before)
        assert model.mix(torch.ones(8)).equal(before)


def test_a_resumed_run_may_gain_an_average(x64):
    plain, tx = dataclasses.replace(RECIPE, ema=None), optx.build(RECIPE)
    model, old = in_torch(plain, GRADIENTS[:7])
    before, (optimizer, _) = weights(model), optx_torch.build(RECIPE, model)
    optimizer.load_state_dict(*stored(old))
    train(model, optimizer, GRADIENTS[7:])
    expected = {name: 0.9 * before[name] + 0.1 * x for name, x in weights(model).items()}
    SMALL.assert_close(evaluated(model, optimizer), expected, 8)

    params, state = in_jax(optx.build(plain), GRADIENTS[:7])
    params, state = in_jax(tx, GRADIENTS[7:], start=(params, optx.migrate_state(state, tx, params)))
    SMALL.assert_close(SMALL.from_tree(optx.eval_params(state, params, RECIPE)), expected, 8)


@pytest.mark.filterwarnings("error")
def test_it_crosses_both_ways(x64):
    late = [
        Group(optx.Frozen(), where=Key("scale")),
        Group(optx.AdamW(), where=Key("bias"), start_step=4),
    ]
    recipe = dataclasses.replace(
        RECIPE, groups=[*late, *RECIPE.groups], ema=linear(0.5, 0.9, total_steps=8)
    )
    tx, (model, optimizer) = optx.build(recipe), in_torch(recipe, GRADIENTS[:3])
    params = parity.weights_to_flax(model, SMALL.tree())
    state = parity.to_optax(model, optimizer, params, tx)
    params, state = in_jax(tx, GRADIENTS[3:6], start=(params, state))
    model, optimizer = in_torch(recipe, [])
    parity.weights_to_torch(params, model)
    parity.to_torch(params, state, model, optimizer, tx=tx)
    train(model, optimizer, GRADIENTS[6:])
    SMALL.assert_close(evaluated(model, optimizer), evaluated(*in_torch(recipe)), 8)


@pytest.mark.parametrize(
    ("ema", "message"),
    [(None, "an average that .* would lose"), (0.99, "change of weight_average")],
)
def test_it_does_not_cross_to_another_decay(ema, message):
    other, (model, optimizer) = (
        dataclasses.replace(RECIPE, ema=ema),
        in_torch(RECIPE, dtype="float32"),
    )
    params, state = in_jax(tx := optx.build(RECIPE), dtype="float32")
    with pytest.raises(optx.OptxError, match=message):
        parity.to_optax(model, optimizer, params, optx.build(other))
    with pytest.raises(optx.OptxError, match=message):
        parity.to_torch(params, state, model, optx_torch.build(other, model)[0], tx=tx)


@pytest.mark.slow
def test_the_check_passes_and_the_readers_keep_it():
    model, params, tx = SMALL.model("bfloat16"), SMALL.tree("bfloat16"), optx.build(RECIPE)

    def make(model):
        return optx_torch.build(RECIPE, model)

    assert parity.recipe_from_torch(model, make, total_steps=300) == RECIPE  # It runs the check.
    assert parity.recipe_from_optax(params, tx) == RECIPE
    with pytest.raises(optx.OptxError, match="keeps an average of the weights"):
        parity.recipe_from_optax(params, optax.MultiSteps(tx, 2))
