"""What earlier releases stored opens whole, and the run goes on as if it had never stopped."""

import dataclasses
import pickle
from pathlib import Path

import flax
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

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


@pytest.mark.parametrize(
    ("version", "written"), [("v1", recipe_for(optx.Muon())), ("v2", OPEN), ("v3", OPEN)]
)
def test_what_each_version_stored_still_opens(version, written):
    recipe, gradients = Recipe.load(STORED / f"{version}_recipe.yaml"), SMALL.gradients(6)
    # Compensation was off by default, and a stored recipe keeps the run that it stood for.
    assert recipe == dataclasses.replace(written, kahan=None if version == "v3" else False)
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


OPTIONS = Recipe(
    [optx.Group(optx.AdamW(), lr_scale=optx.FanIn(4), weight_decay=0.1, name="all")],
    optx.schedules.constant(0.01),
    stochastic_rounding=True,
    skip_nonfinite=True,
    ema=RISING,
)


def test_a_stored_average_still_opens(x64):
    assert Recipe.load(STORED / "v3_options_recipe.yaml") == OPTIONS
    straight, model = SMALL.model(), SMALL.model()
    (unbroken, _), (loaded, _) = (optx_torch.build(OPTIONS, x) for x in (straight, model))
    train(straight, unbroken, SMALL.gradients(3))
    loaded.load_state_dict(torch.load(STORED / "v3_options_torch.pt", weights_only=True))
    fresh = optx.build(OPTIONS, group_metrics=True).init(SMALL.tree())
    state = flax.serialization.from_bytes(fresh, (STORED / "v3_options_jax.msgpack").read_bytes())
    with unbroken.eval_weights(), loaded.eval_weights():
        for got in weights(model), SMALL.from_tree(optx.eval_params(state, SMALL.tree(), OPTIONS)):
            SMALL.assert_close(got, weights(straight), 3)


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
    for case in PRESETS:
        today, then = preset(case), stored["presets"][case]
        assert then == dataclasses.replace(today, kahan=bool(today.kahan))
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


COMPENSATED = recipe_for(optx.Muon(form="sum"))
"""What a bfloat16 run without compensation gets from the same code today."""


def assert_goes_on_with_compensation(halfway, exact_weights):
    """From the stored weights on, nothing is lost, as it would be with a moment or a rate."""
    gradients = [
        {name: g.astype(jax.numpy.bfloat16).astype("float32") for name, g in grads.items()}
        for grads in SMALL.gradients(6)
    ]
    model = SMALL.model()
    optimizer, _ = optx_torch.build(COMPENSATED, model)
    train(model, optimizer, gradients[:3])
    model.load_state_dict({name: torch.tensor(x) for name, x in halfway.items()})
    train(model, optimizer, gradients[3:])
    errors = type(SMALL)(SMALL.kinds, halfway).errors(exact_weights, weights(model), 3, "float32")
    assert max(errors.values()) < 1e-3


def goes_on_in_torch(model, optimizer):
    halfway = weights(model)
    train(model, optimizer, SMALL.gradients(6)[3:])
    residues = {n: optimizer.state[p]["kahan_comp"].numpy() for n, p in model.named_parameters()}
    exact = {name: x + residues[name] for name, x in weights(model).items()}
    assert_goes_on_with_compensation(halfway, exact)


@pytest.mark.filterwarnings("error")
def test_a_bfloat16_run_without_compensation_goes_on_with_it_in_torch():
    model = SMALL.model("bfloat16")
    parts = model, *optx_torch.build(COMPENSATED, model)
    for part, state in zip(parts, torch.load(STORED / "v2_bfloat16_torch.pt"), strict=True):
        part.load_state_dict(state)
    goes_on_in_torch(*parts[:2])


def load_distributed(name, model, optimizer, **options):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=STORED / name, planner=dcp.DefaultLoadPlanner(**options))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints():
    model = SMALL.model()
    optimizer, _ = optx_torch.build(COMPENSATED, model)
    load_distributed("v2_float64_distributed", model, optimizer)
    train(model, optimizer, SMALL.gradients(6)[3:])
    SMALL.assert_close(weights(model), SMALL.run_torch(COMPENSATED, SMALL.gradients(6)), 6)

    model = SMALL.model("bfloat16")
    optimizer, _ = optx_torch.build(COMPENSATED, model)
    load_distributed("v2_bfloat16_distributed", model, optimizer, allow_partial_load=True)
    goes_on_in_torch(model, optimizer)


@pytest.mark.parametrize(
    "read",
    [
        lambda: pickle.loads((STORED / "v2_bfloat16_jax.pickle").read_bytes()),
        lambda: flax.serialization.msgpack_restore(
            (STORED / "v2_bfloat16_jax.msgpack").read_bytes()
        ).values(),
    ],
)
def test_a_bfloat16_run_without_compensation_goes_on_with_it_in_jax(read):
    tx, (params, state) = optx.build(COMPENSATED), read()
    halfway, state = SMALL.from_tree(params), optx.migrate_state(state, tx, params)
    for grads in SMALL.gradients(6)[3:]:
        updates, state = tx.update(SMALL.tree("bfloat16", grads), state, params)
        params = optax.apply_updates(params, updates)
    rounded, residues = SMALL.from_tree(params), SMALL.from_tree(state.residue)
    assert_goes_on_with_compensation(halfway, {n: rounded[n] + residues[n] for n in rounded})


WARMING = optx.Recipe(
    [optx.Group(optx.AdamW())], optx.schedules.warmup_linear(0.1, total_steps=200, warmup_steps=100)
)


def edited_from_state_dicts(order):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[0].requires_grad_(False)
    parts = model, *optx_torch.build(WARMING, model)
    saved = torch.load(STORED / "v2_edited_torch.pt")
    with pytest.warns(UserWarning, match=r"eps=1\.0 \(was 1e-08\)"):
        for index in order:
            parts[index].load_state_dict(saved[index])
    return parts


@pytest.mark.parametrize(
    "read",
    [
        lambda: pickle.loads((STORED / "v2_torch_optimizer.pickle").read_bytes()),
        lambda: edited_from_state_dicts((0, 1, 2)),
        lambda: edited_from_state_dicts((2, 1, 0)),
    ],
)
def test_a_run_with_an_edit_and_a_scheduler_ahead_of_its_optimizer_keeps_both(read):
    model, optimizer, scheduler = read()
    ones = {name: np.ones(p.shape) for name, p in model.requires_grad_().named_parameters()}
    train(model, (optimizer, scheduler), [ones, ones])
    assert scheduler.last_epoch == 15
    # With ε = 1 a step is half of the rate, which is a thousandth of the step's number.
    for layer, first in zip(model, (13, 10), strict=True):
        torch.testing.assert_close(layer.weight, torch.full((3, 3), -sum(range(first, 15)) / 2000))


def test_the_state_of_the_last_link():
    tx, params = optax.chain(optax.sgd(2**-10), optx.kahan()), jax.numpy.ones(2, "bfloat16")
    params, state = flax.serialization.from_bytes(
        (params, tx.init(params)), (STORED / "v3_kahan_link.msgpack").read_bytes()
    )
    assert (params + state[1].residue).tolist() == [1 - 3 * 2**-10] * 2
