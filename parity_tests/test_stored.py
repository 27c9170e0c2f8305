"""What earlier releases stored opens whole, and the run goes on as if it had never stopped."""

import pickle
from pathlib import Path

import flax
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch

import optx
import optx_torch
from optx import Recipe
from parity_tests.support import transformer
from parity_tests.support.twins import PRESETS, SMALL, preset, recipe_for, train, weights

STORED = Path(__file__).parent / "stored"
KAHAN = recipe_for(optx.Muon(form="sum"), kahan=True)
RISING = optx.schedules.warmup_linear(0.9, total_steps=9, warmup_steps=5)
OPEN = Recipe(
    [
        optx.Group(optx.Adafactor(min_dim_size_to_factor=2), where=optx.Key("embedding")),
        optx.Group(
            optx.Muon(RISING, ns_coefficients="polar_express"),
            where=optx.Ndim(min=2),
            weight_decay=RISING,
            cautious_decay=True,
            schedule=optx.schedules.constant(0.02),
        ),
        optx.Group(optx.Lion(), start_step=2),
    ],
    optx.schedules.warmup_cosine(0.01, total_steps=40, warmup_steps=2, start_ratio=0.1),
)


@pytest.mark.parametrize(("version", "written"), [("v1", recipe_for(optx.Muon())), ("v2", OPEN)])
def test_what_each_version_stored_still_opens(version, written):
    recipe, gradients = Recipe.load(STORED / f"{version}_recipe.yaml"), SMALL.gradients(6)
    assert recipe == written
    expected = SMALL.run_torch(recipe, gradients)

    model = SMALL.model()
    parts = model, *optx_torch.build(recipe, model)
    for part, state in zip(
        parts, torch.load(STORED / f"{version}_torch.pt", weights_only=True), strict=True
    ):
        part.load_state_dict(state)
    train(model, parts[1:], gradients[3:])
    SMALL.assert_close(weights(model), expected, 6)

    with jax.enable_x64():
        tx, params = optx.build(recipe), SMALL.tree()
        params, state = flax.serialization.from_bytes(
            (params, tx.init(params)), (STORED / f"{version}_jax.msgpack").read_bytes()
        )
        for grads in gradients[3:]:
            updates, state = tx.update(SMALL.tree(values=grads), state, params)
            params = optax.apply_updates(params, updates)
    SMALL.assert_close(SMALL.from_tree(params), expected, 6)


def test_a_pickled_torch_optimizer_goes_on_and_can_unfreeze():
    model, *steppers = pickle.loads((STORED / "v1_torch_optimizer.pickle").read_bytes())
    ones = {name: np.ones(p.shape) for name, p in model.requires_grad_().named_parameters()}
    train(model, steppers, [ones, ones])
    for layer, steps in zip(model, (2, 5), strict=True):
        torch.testing.assert_close(layer.weight, torch.full((3, 3), -0.01 * steps))


def test_recipes_and_layouts_from_json_and_pickles():
    assert Recipe.load(STORED / "v1_kahan_recipe.json") == KAHAN
    stored = pickle.loads((STORED / "v1_recipes.pickle").read_bytes())
    assert stored["kahan"] == KAHAN
    assert stored["presets"] == {case: preset(case) for case in PRESETS}
    assert stored["layout"] == transformer.LAYOUTS["scanned"]
    table = stored["table"]
    assert (table.schedule.curve(3).tolist(), table.notes) == ([0.1, 0.2, 0.05], ("a table",))
    for recipe in (stored["kahan"], table, *stored["presets"].values()):
        assert Recipe.from_dict(recipe.to_dict()) == recipe
        assert optx.explain(recipe, SMALL.tree("float32")).state_bytes


def assert_goes_on(exact_weights):
    """Weights plus residues follow the float64 run, which a lost moment or residue would not."""
    start = type(SMALL)(SMALL.kinds, weights(SMALL.model("bfloat16")))
    gradients = [
        {name: g.astype(jax.numpy.bfloat16).astype("float32") for name, g in grads.items()}
        for grads in SMALL.gradients(6)
    ]
    expected = start.run_torch(KAHAN, gradients)
    assert max(start.errors(exact_weights, expected, 6, "float32").values()) < 1e-3


def test_kahan_residues_and_summed_momentum_in_torch():
    model = SMALL.model("bfloat16")
    _, optimizer, _ = parts = model, *optx_torch.build(KAHAN, model)
    saved = torch.load(STORED / "v1_kahan_torch.pt", weights_only=True)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(model, parts[1:], SMALL.gradients(6)[3:])
    assert_goes_on(
        {
            name: (p.double() + optimizer.state[p]["kahan_comp"]).detach().numpy()
            for name, p in model.named_parameters()
        }
    )


def from_msgpack(like):
    return flax.serialization.from_bytes(like, (STORED / "v1_kahan_jax.msgpack").read_bytes())


def from_pickle(like):
    return pickle.loads((STORED / "v1_kahan_jax.pickle").read_bytes())


def from_orbax(like):
    with ocp.StandardCheckpointer() as checkpointer:
        target = {"params": like[0], "opt_state": like[1]}
        saved = checkpointer.restore(STORED / "v1_kahan_orbax", target)
    return saved["params"], saved["opt_state"]


@pytest.mark.parametrize("read", [from_msgpack, from_pickle, from_orbax])
def test_kahan_residues_and_summed_momentum_in_jax(read):
    tx, params = optx.build(KAHAN), SMALL.tree("bfloat16")
    params, state = read((params, tx.init(params)))
    for grads in SMALL.gradients(6)[3:]:
        updates, state = tx.update(SMALL.tree("bfloat16", grads), state, params)
        params = optax.apply_updates(params, updates)
    rounded, residues = SMALL.from_tree(params), SMALL.from_tree(state.residue)
    assert_goes_on({name: np.add(rounded[name], residues[name]) for name in rounded})
