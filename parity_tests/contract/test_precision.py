"""16-bit parameters, mixed trees and Kahan summation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optx
import optx_torch
from parity_tests.support import contract
from parity_tests.support.twins import ALGORITHMS, SMALL, Twins, recipe_for, train


def rounded(values, dtype):
    return {n: np.asarray(v).astype(jnp.dtype(dtype)).astype("float32") for n, v in values.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "side", "kahans"),
    [
        ("adamw", "bfloat16", "jax", (True, False)),
        ("adamw", "float16", "torch", (True, False)),
        ("stable", "float16", "jax", (True,)),
        ("scale", "bfloat16", "torch", (True,)),
        ("muon", "bfloat16", "jax", (True,)),
    ],
)
def test_kahan_meets_the_contract_after_1000_steps_and_plain_rounding_does_not(
    name, dtype, side, kahans
):
    shapes = {"w.weight": ("linear", (8, 24)), "idle.weight": ("linear", (8, 24))}
    twins = Twins.random(shapes)
    twins.values = rounded(twins.values, dtype)
    # `idle` gets no gradient, so that all of its change is decay.
    gradients = [
        rounded(g | {"idle.weight": 0 * g["idle.weight"]}, dtype) for g in twins.gradients(1000)
    ]

    def recipe(kahan):
        return recipe_for(ALGORITHMS[name], steps=1000, peak=1e-3, weight_decay=0.3, kahan=kahan)

    expected = twins.run_jax(recipe(False), gradients)
    run = twins.run_jax if side == "jax" else twins.run_torch
    for kahan in kahans:
        errors = twins.errors(run(recipe(kahan), gradients, dtype), expected, 1000, dtype=None)
        assert (max(errors.values()) <= contract.BFLOAT16) == kahan, errors


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_residue_accounts_for_all_that_apply_updates_drops(dtype):
    tx = optx.adamw(1e-6, weight_decay=0, kahan=True)
    start = jnp.array([1, 0.01, 3e-5, 0], dtype)

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jnp.ones_like(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    (params, state), _ = jax.lax.scan(step, (start, tx.init(start)), length=500)
    moved = params.astype("float32") - start.astype("float32") + state.residue
    np.testing.assert_allclose(moved, -5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "state_dtype"), [("decoupled", None), ("stable", "bfloat16"), ("muon", "bfloat16")]
)
def test_a_mixed_tree_keeps_its_dtypes_under_scan_and_donation(name, state_dtype, x64):
    dtypes = {"embed": "float64", "up": "bfloat16", "mix": "float16"}
    recipe = recipe_for(ALGORITHMS[name], kahan=True, state_dtype=state_dtype)
    params = {k: optax.tree.cast(v, dtypes.get(k, "float32")) for k, v in SMALL.tree().items()}
    tx = optx.build(recipe)

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(params, state, params)
        return (jax.tree.map(jnp.add, params, updates), state), None

    run = jax.jit(lambda carry: jax.lax.scan(step, carry, length=3)[0], donate_argnums=0)
    first = tx.init(params)
    _, state = run((params, first))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((first.mu, first.residue)))
    assert state.mu["embed"]["embedding"].dtype == (state_dtype or "float64")
    assert state.mu["up"]["bias"].dtype == (state_dtype or "float32")
    assert len(jax.tree.leaves(state.residue)) == 3

    model = SMALL.model("float32")
    for key, dtype in dtypes.items():
        getattr(model, key).to(getattr(torch, dtype))
    optimizer, scheduler = optx_torch.build(recipe, model)
    train(model, (optimizer, scheduler), SMALL.gradients(3))
    assert optimizer.state[model.up.bias]["exp_avg"].dtype == getattr(
        torch, state_dtype or "float32"
    )
    assert sum("kahan_comp" in state for state in optimizer.state.values()) == 3
    arrays = [x for s in optimizer.state.values() for x in s.values() if torch.is_tensor(x)]
    assert sum(x.nbytes for x in arrays) == optx_torch.explain(recipe, model).state_bytes


def test_float16_gradients_do_not_overflow_the_norm():
    twins = Twins({"w": "bare"}, {"w": np.ones(20_000)})
    recipe = optx.presets.blt(steps=1, lr=0.5, weight_decay=0, scheduler="constant")
    for run in (twins.run_jax, twins.run_torch):
        assert (run(recipe, [{"w": np.full(20_000, 6e4)}], "float16")["w"] == 0.5).all()
