"""μP's rates, the names of groups, and `wd_mask` as a recipe's decay."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from jax.sharding import PartitionSpec as P
from omegaconf import OmegaConf
from transformers.pytorch_utils import Conv1D

import optx
import optx_torch
from optx import FanIn, Group, Recipe, parity
from optx.schedules import constant, linear
from parity_tests.support.twins import SMALL, Twins, train

TWINS = Twins.random(
    {
        "embed.weight": ("embedding", (10, 6)),
        "conv.weight": ("conv", (5, 2, 2, 4)),
        "up.weight": ("linear", (8, 2)),
        "up.bias": ("linear", (8,)),
        "down.weight": ("linear", (2, 8)),
    }
)
SCALES = {"embed.weight": 1, "conv.weight": 0.25, "up.weight": 2, "up.bias": 1, "down.weight": 0.5}


def mup(algorithm=optx.AdamW(), weight_decay=0.1):  # noqa: B008
    group = Group(algorithm, lr_scale=FanIn(4), weight_decay=weight_decay, name="hidden")
    return Recipe([group], constant(0.01))


def test_it_equals_stock_adamw_with_a_group_for_each_width():
    def stock(model):
        return torch.optim.AdamW(
            {"params": [p], "lr": 0.01 * SCALES[name], "weight_decay": 0.1 / SCALES[name]}
            for name, p in model.named_parameters()
        )

    gradients = TWINS.gradients(5)
    expected = TWINS.run_torch(stock, gradients)
    for run in (TWINS.run_jax, TWINS.run_torch):
        TWINS.assert_close(run(mup(), gradients), expected, 5)


@pytest.mark.parametrize(
    ("algorithm", "decay", "shrinks"),
    [
        (optx.AdamW(), linear(1.0, 3.0, total_steps=2), [0.01, 0.02, 0.03]),
        (optx.AdamW(decay_by="schedule"), 0.1, [0.1] * 3),
        (optx.Adafactor(), 0.1, [0.1] * 3),
    ],
)
def test_a_step_shrinks_every_width_alike(algorithm, decay, shrinks):
    zeros = [{name: np.zeros_like(x) for name, x in TWINS.values.items()}] * 3
    left = np.prod(1 - np.array(shrinks))
    expected = {name: x.astype("float64") * left for name, x in TWINS.values.items()}
    for run in (TWINS.run_jax, TWINS.run_torch):
        TWINS.assert_close(run(mup(algorithm, decay), zeros), expected, 3)


def test_tensors_that_share_a_rate_under_layer_decay_keep_their_own_decay():
    twins = Twins.random(
        {"layers.0.weight": ("linear", (3, 2)), "layers.1.weight": ("linear", (3, 4))}
    )
    optimizer, _ = optx_torch.build(mup().with_layer_decay(0.5), twins.model())
    found = [(group["lr_scale"], group["weight_decay"]) for group in optimizer.param_groups]
    assert found == [(0.5, 0.1), (0.5, 0.05)]


def test_the_fan_in_is_found_however_a_kernel_is_stored():
    assert optx_torch.explain(mup(), Conv1D(nf=2, nx=8))["weight"].lr_scale == 0.5
    heads = {"q": {"kernel": np.ones((8, 2, 3))}}
    with pytest.raises(optx.OptxError, match="Say which with layout"):
        optx.explain(mup(), heads)
    layout = optx.Layout(axes={"q": "i h d -> (h d) i"})
    assert optx.explain(mup(), heads, layout=layout)["q.weight"].lr_scale == 0.5
    assert "FanIn takes the last axis" in str(optx.explain(mup(), {"w": np.ones((8, 2))}))


def test_a_piece_of_a_matrix_does_not_tell_its_fan_in():
    tx, mesh = optx.build(mup()), jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    step = jax.shard_map(
        lambda p: tx.update(p, tx.init(p), p)[0], mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    with pytest.raises(optx.OptxError, match="FanIn needs a matrix's whole shape"):
        jax.eval_shape(step, {"kernel": jnp.ones((8, 2))})


def test_both_frameworks_log_a_group_under_its_name():
    recipe, model = mup(weight_decay=linear(0.1, 0.3, total_steps=2)), TWINS.model("float32")
    optimizer, _ = optx_torch.build(recipe, model)
    train(model, optimizer, TWINS.gradients(1))
    tx, params = optx.build(recipe, layout=TWINS.layout), TWINS.tree("float32")
    _, state = tx.update(TWINS.tree("float32", TWINS.gradients(1)[0]), tx.init(params), params)
    for found in (optimizer.metrics(), optx.metrics(state, recipe)):
        own = {name: float(x) for name, x in found.items() if "/" in name}
        assert own == pytest.approx({"hidden/learning_rate": 0.01, "hidden/weight_decay": 0.1})
    assert optx_torch.explain(recipe, model).rule("up.weight") == "group hidden"


@pytest.mark.parametrize("suffix", [".yaml", ".json"])
@pytest.mark.parametrize("name", ["hidden", "null", "true"])
def test_a_file_keeps_the_name_and_the_base(name, suffix, tmp_path):
    recipe = Recipe([Group(optx.AdamW(), lr_scale=FanIn(256), name=name)], constant(1.0))
    recipe.save(tmp_path / f"recipe{suffix}")
    assert Recipe.load(tmp_path / f"recipe{suffix}") == recipe


def test_hydra_builds_it():
    group = {"_target_": "optx.Group", "algorithm": {"_target_": "optx.AdamW"}, "name": "hidden"}
    group |= {"lr_scale": {"_target_": "optx.FanIn", "base": 4}, "weight_decay": 0.1}
    rate = {"_target_": "optx.schedules.constant", "_args_": [0.01]}
    config = OmegaConf.create({"_target_": "optx.Recipe", "groups": [group], "schedule": rate})
    assert instantiate(config) == mup()


def test_the_check_and_the_readers_take_it():
    recipe, model, params = mup(), SMALL.model("float32"), SMALL.tree("float32")

    def make(model):
        return optx_torch.build(recipe, model)

    assert parity.recipe_from_torch(model, make) == recipe  # It runs the check.
    assert parity.recipe_from_optax(params, optx.build(recipe)) == recipe


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Lamb()])
@pytest.mark.parametrize(("base", "verdict"), [(4, "same"), (5, "different")])
def test_the_check_judges_it_on_a_large_model(algorithm, base, verdict):
    model = torch.nn.Linear(1024, 2048, bias=False, device="meta")
    params = {"kernel": jax.ShapeDtypeStruct((1024, 2048), "float32")}
    other = Recipe([Group(algorithm, lr_scale=FanIn(base), weight_decay=0.1)], constant(0.01))

    def make(model):
        return optx_torch.build(mup(algorithm), model)

    assert parity.check(model, make, params, optx.build(other), total_steps=20).verdict == verdict


def test_a_recipe_takes_wd_mask_as_its_decay():
    recipe = dataclasses.replace(mup(), decay=optx.wd_mask)
    decays = SMALL.from_tree(
        jax.tree.map(
            lambda x, flag: np.full(x.shape, flag),
            tree := SMALL.tree("float32"),
            optx.wd_mask(tree),
        )
    )
    for plan in (optx.explain(recipe, tree), optx_torch.explain(recipe, SMALL.model())):
        assert {n: bool(e.weight_decay) for n, e in plan.items()} == {
            name: x.all() for name, x in decays.items()
        }
    assert Recipe.from_dict(recipe.to_dict()) == pickle.loads(pickle.dumps(recipe)) == recipe


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FanIn(0), "base must be above 0"),
        (lambda: Group(optx.AdamW(), name="a/b"), "name must be a word"),
        (lambda: Recipe([*mup().groups] * 2, constant(1.0)), "several groups are called hidden"),
        (
            lambda: Recipe([Group(optx.SGD(), name="group1"), Group(optx.SGD())], constant(1.0)),
            "several groups are called group1",
        ),
        (
            lambda: dataclasses.replace(mup(), state_dtype="float8_e4m3fn"),
            "must be 'bfloat16', 'float32' or 'float64', got 'float8_e4m3fn'",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(optx.OptxError, match=message):
        make()


def test_a_transposed_convolution_counts_its_inputs():
    recipe = optx.Recipe(
        [optx.Group(optx.AdamW(), lr_scale=optx.FanIn(32))], optx.schedules.constant(0.01)
    )
    model = torch.nn.ConvTranspose1d(64, 3, 2, bias=False)
    layout = optx.Layout(axes={"weight": "w i o -> i o -w"})
    in_jax = optx.explain(recipe, {"kernel": np.ones((2, 64, 3), "float32")}, layout=layout)
    assert optx_torch.explain(recipe, model)["weight"].lr_scale == in_jax["weight"].lr_scale == 0.25
    make = lambda model: optx_torch.build(recipe, model)  # noqa: E731
    assert optx.parity.recipe_from_torch(model, make, total_steps=3) == recipe
