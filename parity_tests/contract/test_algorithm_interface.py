"""What an algorithm of one's own may declare and ask of `ops`, and the errors for misuse."""

import json
import math
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch

import optx
import optx_torch
from parity_tests.support.twins import Twins, train

TWINS = Twins.random({"w.weight": ("linear", (4, 3))})


def rule(register, slots, update, name="Rule"):
    members = {"state": lambda self, shape: slots, "update": lambda self, *given: update(*given)}
    algorithm = register(type(name, (optx.Algorithm,), members))()
    return optx.Recipe([optx.Group(algorithm)], optx.schedules.constant(1.0))


def changes(recipe, gradients, dtype="float64"):
    runs = (run(recipe, gradients, dtype) for run in (TWINS.run_torch, TWINS.run_jax))
    return [TWINS.values["w.weight"] - run["w.weight"] for run in runs]


@pytest.mark.parametrize(
    "slot",
    [
        optx.Slot(start=2 * np.eye(4)),
        optx.Slot((4, 4), start=lambda ops, shape: 2 * ops.eye(shape[0])),
    ],
    ids=["array", "function"],
)
def test_a_slot_that_starts_from_a_matrix(slot, register):
    recipe = rule(register, {"m": slot}, lambda ops, g, s, p, h: (ops.matmul(s["m"], g), s))
    (gradient,) = gradients = TWINS.gradients(1)
    for change in changes(recipe, gradients):
        np.testing.assert_allclose(change, 2 * gradient["w.weight"], rtol=1e-12)


def test_a_slots_dtype_holds_whatever_the_recipe_says(register):
    slots = {"wide": optx.Slot(dtype="float32"), "plain": optx.Slot()}
    recipe = rule(register, slots, lambda ops, g, s, p, h: (g, {n: x + g for n, x in s.items()}))
    recipe = optx.Recipe(recipe.groups, recipe.schedule, state_dtype="bfloat16")
    model, params = TWINS.model("float32"), TWINS.tree("float32")
    optimizer, _ = optx_torch.build(recipe, model)
    train(model, optimizer, TWINS.gradients(2))
    in_jax = optx.build(recipe).init(params).slots
    for name, dtype in {"wide": "float32", "plain": "bfloat16"}.items():
        assert optimizer.state[model.w.weight][name].dtype == getattr(torch, dtype)
        assert in_jax[name]["w"]["kernel"].dtype == dtype
    assert optx.explain(recipe, params).state_bytes == 12 * (4 + 2)


def test_a_scalar_slot_that_follows_a_norm(register):
    def update(ops, g, state, p, h):
        total = state["total"] + ops.sum(g * g)
        return g / ops.sqrt(total), {"total": total}

    recipe, gradients = rule(register, {"total": optx.Slot(())}, update), TWINS.gradients(3)
    grads = np.array([own["w.weight"] for own in gradients], "float64")
    expected = (grads / np.sqrt(np.cumsum((grads**2).sum((1, 2))))[:, None, None]).sum(0)
    for change in changes(recipe, gradients):
        np.testing.assert_allclose(change, expected, rtol=1e-10)


def test_decompositions_have_the_same_signs_in_both_frameworks(register):
    def update(ops, g, state, p, h):
        values, vectors = ops.eigh(ops.matmul(g.T, g))
        q, r = ops.qr(g)
        return ops.matmul(ops.matmul(q, r * r), vectors * values) + ops.sum(q), state

    recipe, gradients = rule(register, {}, update), TWINS.gradients(2)
    np.testing.assert_allclose(*changes(recipe, gradients), rtol=1e-9)
    gradients[0]["w.weight"][0, 0] = np.nan
    assert np.isnan(changes(recipe, gradients)).all()


@pytest.mark.parametrize("on_a_value", [False, True])
def test_work_that_is_due_now_and_then(on_a_value, register):
    def update(ops, g, state, p, h):
        is_due = ops.mean(g) > 2.5 if on_a_value else h.t % 3 == 0
        return ops.when(is_due, lambda: g, 0 * g), state

    gradients = [{"w.weight": np.full((4, 3), x)} for x in (1.0, 2.0, 3.0, 1.0)]
    np.testing.assert_allclose(changes(rule(register, {}, update), gradients), 3.0, rtol=1e-12)


@pytest.mark.parametrize(
    ("slot", "update", "message"),
    [
        (None, lambda ops, g, h: ops.when(h.t == 9, lambda: g[0], g), "gives the shapes"),
        (None, lambda ops, g, h: ops.when(g > 0, lambda: g, g), "use ops.where for arrays"),
        (None, lambda ops, g, h: g if h.t % 10 else 2 * g, "use ops.when or ops.where"),
        (None, lambda ops, g, h: math.sqrt(h.t) * g, "in place of those of math"),
        (optx.Slot((2, 2), start=np.eye(3)), lambda ops, g, h: g, r"an array of shape \(3, 3\)"),
    ],
)
def test_misuse_gets_an_error_of_ours(slot, update, message, register):
    slots = {"x": slot} if slot else {}
    recipe = rule(register, slots, lambda ops, g, state, p, h: (update(ops, g, h), state))
    params = TWINS.tree("float32")
    with pytest.raises(optx.OptxError, match=message):
        jax.jit((tx := optx.build(recipe)).update)(params, tx.init(params), params)


def test_a_users_algorithm_keeps_a_name_that_optx_has_taken_since(register):
    @register
    @dataclass(frozen=True)
    class RMSprop(optx.Algorithm):
        def update(self, ops, g, state, p, h):
            return g, state

    rate = optx.schedules.constant(1.0)
    both = optx.Recipe(
        [optx.Group(RMSprop(), where=optx.Ndim(min=2)), optx.Group(optx.RMSprop())], rate
    )
    assert optx.Recipe.from_dict(both.to_dict()) == both

    theirs = optx.Recipe([optx.Group(RMSprop())], rate, kahan=False)
    older = json.loads(json.dumps(theirs.to_dict()).replace("own.", "")) | {"version": 2}
    assert optx.Recipe.from_dict(older) == theirs

    model = TWINS.model()
    optimizer, _ = optx_torch.build(theirs, model)
    train(model, optimizer, TWINS.gradients(1))
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"algorithm": "RMSprop", "optx_format": 2, "peak_lr": 1.0}
    (resumed := optx_torch.build(theirs, model)[0]).load_state_dict(saved)
    train(model, resumed, TWINS.gradients(1))
    assert resumed.state[model.w.weight]["step"] == 2
