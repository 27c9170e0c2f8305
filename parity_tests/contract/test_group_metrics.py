"""Each group's norms are those of its tensors, under the same names in both frameworks."""

import copy

import accelerate
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optx
import optx_torch
from optx import Group, Key, Name, Recipe, parity
from optx.schedules import constant
from parity_tests.support.runs import there_and_back
from parity_tests.support.twins import SMALL, train, weights

RECIPE = Recipe(
    [
        Group(optx.Frozen(), where=Key("embedding")),
        Group(optx.AdamW(), where=Key("up"), weight_decay=0.5, name="up"),
        Group(optx.AdamW(), where=Key("down"), start_step=9, name="late"),
        Group(optx.AdamW(), where=Key("absent"), name="empty"),
        Group(optx.AdamW(), lr_scale=3),
    ],
    constant(0.01),
    clip_norm=1.0,
)
MEMBERS = {
    "up": ["up.weight", "up.bias"],
    "late": ["down.weight"],
    "empty": [],
    "group4": ["mix.weight", "norm.weight"],
}


def expected(grads, before, after, members=MEMBERS):
    found = {}
    for label, names in members.items():
        moves = {name: after[name] - before[name] for name in names}
        grad, size, move = (
            np.sqrt(sum(np.sum(np.float64(x[name]) ** 2) for name in names))
            for x in (grads, after, moves)
        )
        figures = {"grad_norm": grad, "weight_norm": size, "update_ratio": move and move / size}
        found |= {f"{label}/{key}": x for key, x in figures.items()}
    return found


def measured(metrics):
    return {key: float(x) for key, x in metrics.items() if "/" in key and "_rate" not in key}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-3)])
def test_they_are_the_norms_of_the_groups_tensors(dtype, tolerance):
    (grads,), model = SMALL.gradients(1), SMALL.model(dtype)
    before, (optimizer, _) = weights(model), optx_torch.build(RECIPE, model, group_metrics=True)
    train(model, optimizer, [grads])
    in_torch = measured(optimizer.metrics())
    assert in_torch == pytest.approx(expected(grads, before, weights(model)), rel=tolerance)

    tx, params = optx.build(RECIPE, group_metrics=True), SMALL.tree(dtype)
    updates, state = jax.jit(tx.update)(SMALL.tree(dtype, grads), tx.init(params), params)
    after = SMALL.from_tree(optax.apply_updates(params, updates))
    in_jax = measured(optx.metrics(state))
    assert in_jax == pytest.approx(expected(grads, before, after), rel=tolerance)
    assert in_jax == pytest.approx(in_torch, rel=tolerance)


def test_a_group_may_have_some_layers_of_a_stack():
    first = Group(optx.SGD(), where=Name(r"layers\.0"), name="first")
    recipe = Recipe([first, Group(optx.SGD(), name="rest")], constant(0.5))
    tx = optx.build(recipe, layout=optx.Layout(stacked={"layers": 0}), group_metrics=True)
    params = {"layers": {"bias": jnp.array([[2.0], [6.0], [8.0]])}}
    found = measured(optx.metrics(tx.update(params, tx.init(params), params)[1]))
    assert [found[f"{name}/grad_norm"] for name in ("first", "rest")] == [2, 10]
    assert [found[f"{name}/weight_norm"] for name in ("first", "rest")] == [1, 5]


def test_a_skipped_step_shows_which_group_had_the_nan():
    recipe = Recipe(RECIPE.groups, RECIPE.schedule, skip_nonfinite=True)
    grads = SMALL.gradients(1)[0] | {"up.bias": np.full(16, np.nan, "float32")}
    model, params = SMALL.model("float32"), SMALL.tree("float32")
    wanted = expected(grads, weights(model), weights(model))
    optimizer, _ = optx_torch.build(recipe, model, group_metrics=True)
    train(model, optimizer, [grads])
    tx = optx.build(recipe, group_metrics=True)
    _, state = tx.update(SMALL.tree("float32", grads), tx.init(params), params)
    for found in (optimizer.metrics(), optx.metrics(state)):
        assert measured(found) == pytest.approx(wanted, rel=1e-5, nan_ok=True)


def test_torch_measures_only_the_steps_that_ask_and_through_accelerate():
    model = SMALL.model("float32")
    optimizer, _ = optx_torch.build(RECIPE, model)
    wrapper = accelerate.Accelerator(cpu=True).prepare(optimizer)
    for asked, grads in zip([False, True, False], SMALL.gradients(3), strict=True):
        optimizer.group_metrics, before = asked, weights(model)
        train(model, wrapper, [grads])
        wanted = expected(grads, before, weights(model)) if asked else {}
        assert measured(optx_torch.metrics(wrapper)) == pytest.approx(wanted, rel=1e-5)
    assert copy.deepcopy(optx_torch.build(RECIPE, model, group_metrics=True)[0]).group_metrics
    with pytest.raises(optx.OptxError, match="must be one that optx_torch"):
        optx_torch.metrics(torch.optim.SGD(model.parameters()))


def test_a_stored_state_gains_them_by_migration():
    plain, tx = optx.build(RECIPE), optx.build(RECIPE, group_metrics=True)
    params = SMALL.tree("float32")
    _, state = plain.update(params, plain.init(params), params)
    with pytest.raises(optx.OptxError, match="migrate_state"):
        tx.update(params, state, params)
    updates, (inner, _) = tx.update(params, optx.migrate_state(state, tx, params), params)
    jax.tree.map(
        np.testing.assert_array_equal, (updates, inner), plain.update(params, state, params)
    )


@pytest.mark.parametrize("wanted", [False, True])
def test_they_are_turned_on_and_off_inside_a_chain(wanted):
    old, new = (
        optax.chain(optax.clip(1.0), optx.build(RECIPE, group_metrics=flag))
        for flag in (not wanted, wanted)
    )
    params = SMALL.tree("float32")
    _, state = old.update(params, old.init(params), params)
    updates, _ = new.update(params, optx.migrate_state(state, new, params), params)
    jax.tree.map(np.testing.assert_array_equal, updates, old.update(params, state, params)[0])


@pytest.mark.slow
def test_the_check_and_the_conversions_pass_over_them(x64):
    tx, model = optx.build(RECIPE, group_metrics=True), SMALL.model()

    def make(model):
        return optx_torch.build(RECIPE, model, group_metrics=True)

    assert parity.check(model, make, SMALL.tree(), tx, total_steps=300).verdict == "same"
    there_and_back(model, make, SMALL.tree(), tx, SMALL.layout, leg=3)


def test_a_state_goes_on_under_another_name_for_its_group():
    params = SMALL.tree("float32")
    old, new = (
        optx.build(Recipe([Group(optx.AdamW(), name=name)], constant(0.01)), group_metrics=True)
        for name in ("old", "new")
    )
    state = optx.migrate_state(old.update(params, old.init(params), params)[1], new, params)
    assert (state[0].count, list(state[1].groups)) == (1, ["new"])
