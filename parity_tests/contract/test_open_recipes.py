"""Users' own algorithms, schedules of any setting, staged and layer-wise fine-tuning."""

import csv
import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.optim import lr_scheduler
from typer.testing import CliRunner

import optx
import optx_torch
from examples import normuon, speedrun
from optx import Group, Recipe, parity, schedules
from optx.cli.main import app
from parity_tests.support import transformer
from parity_tests.support.twins import SMALL, Twins, recipe_for, train, weights

CONSTANT = schedules.constant(0.1)


def test_normuon_takes_under_40_lines():
    assert len(Path(normuon.__file__).read_text().splitlines()) < 40


class Stateless(optx.Algorithm):
    def update(self, ops, g, state, p, h):
        return ops.sign(g), {}


class Whitening(optx.Algorithm):
    """Its state is a matrix, a scalar, and a copy of the parameter that it swaps with another."""

    min_ndim = 2

    def state(self, shape):
        return {
            "gram": optx.Slot((shape[0], shape[0]), start=0.5),
            "total": optx.Slot(()),
            "anchor": optx.Slot(start="parameter"),
            "older": optx.Slot(),
        }

    def update(self, ops, g, state, p, h):
        gram, total = state["gram"] + ops.matmul(g, g.T), state["total"] + ops.norm(g)
        new = {"gram": gram, "total": total, "anchor": p, "older": state["anchor"]}
        return ops.matmul(gram, g) / total + state["older"], new


def test_an_algorithm_without_state_is_not_frozen(register):
    twins = Twins({"w": "bare"}, {"w": np.ones(2)})
    recipe = Recipe([Group(register(Stateless)())], CONSTANT)
    for run in (twins.run_jax, twins.run_torch):
        assert run(recipe, [{"w": np.array([3.0, -2.0])}] * 2)["w"] == pytest.approx([0.8, 1.2])


def test_state_of_any_shape_and_start(register):
    twins = Twins.random({"w.weight": ("linear", (3, 5))})
    gradients, p = twins.gradients(4), twins.values["w.weight"].astype("float64")
    gram, total, anchor, older = np.full((3, 3), 0.5), 0.0, p, 0.0
    for grads in gradients:
        g = grads["w.weight"].astype("float64")
        gram, total = gram + g @ g.T, total + np.linalg.norm(g)
        p, anchor, older = p - 0.1 * (gram @ g / total + older), p, anchor
    recipe = Recipe([Group(register(Whitening)())], CONSTANT)
    for run in (twins.run_jax, twins.run_torch):
        twins.assert_close(run(recipe, gradients), {"w.weight": p}, 4)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (
            lambda g, state: (g, {}),
            r"Wrong.update returned the slots \[\], but state declares \['m'\]",
        ),
        (lambda g, state: (g, {"m": g[0]}), r"Wrong.update returned 'm' of shape \(6,\)"),
        (lambda g, state: (g.T, state), r"Wrong.update returned a direction of shape \(6, 4\)"),
        (lambda g, state: g, r"Wrong.update must return \(direction"),
        (lambda g, state: (g, state["typo"]), "Wrong.update raised KeyError"),
    ],
)
def test_a_wrong_update_is_named_when_the_optimizer_is_built(update, message, register):
    @register
    class Wrong(optx.Algorithm):
        def state(self, shape):
            return {"m": optx.Slot()}

        def update(self, ops, g, state, p, h):
            return update(g, state)

    recipe = Recipe([Group(Wrong())], CONSTANT)
    for build in (optx.build, lambda recipe: optx_torch.build(recipe, SMALL.model())):
        with pytest.raises(optx.OptxError, match=message):
            build(recipe)


def test_a_function_that_ops_lacks_is_named_beside_those_it_has(register):
    @register
    class Squashed(optx.Algorithm):
        def update(self, ops, g, state, p, h):
            return ops.tanh(g), state

    with pytest.raises(optx.OptxError, match=r"calls ops\.tanh, but ops has only .*sqrt, exp"):
        optx.build(Recipe([Group(Squashed())], CONSTANT))


def test_a_scheduled_setting_that_is_read_from_self_is_named(register):
    @register
    @dataclasses.dataclass(frozen=True)
    class Scaled(optx.Algorithm):
        factor: float = optx.hyper(0.5)

        def update(self, ops, g, state, p, h):
            return self.factor * g, state

    algorithm = Scaled(schedules.linear(0.5, 1, total_steps=10))
    with pytest.raises(optx.OptxError, match="Read factor from h"):
        optx.build(Recipe([Group(algorithm)], CONSTANT))

    Scaled.update = lambda self, ops, g, state, p, h: (h.factor * state["absent"], state)
    with pytest.raises(optx.OptxError, match=r"KeyError .*'absent'$"):
        optx.build(Recipe([Group(algorithm)], CONSTANT))


def test_a_class_that_is_defined_again_replaces_the_earlier_one(register):
    def run_the_cell(factor):
        @register
        class Scaled(optx.Algorithm):
            def update(self, ops, g, state, p, h):
                return factor * g, state

        return Scaled

    twins = Twins.random({"w.weight": ("linear", (3, 5))})
    gradients, start = twins.gradients(1), twins.values["w.weight"].astype("float64")
    for factor in (1.0, 2.0):
        recipe = Recipe([Group(run_the_cell(factor)())], CONSTANT)
        expected = start - 0.1 * factor * gradients[0]["w.weight"].astype("float64")
        for run in (twins.run_jax, twins.run_torch):
            twins.assert_close(run(recipe, gradients), {"w.weight": expected}, 1)

    optimizer, _ = optx_torch.build(recipe, model := twins.model())
    run_the_cell(3.0)
    for stale in (
        lambda: optx.build(recipe),
        lambda: optx_torch.build(recipe, model),
        optimizer.step,
    ):
        with pytest.raises(optx.OptxError, match="make the recipe and the optimizer again"):
            stale()


def subclass(name, **members):
    return type(name, (optx.Lion,), members)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Group(subclass("Mine")()), "Mine is not registered"),
        (lambda: optx.register(subclass("lion")), "lion is registered already"),
        (lambda: optx.register(subclass("Mine", b3=optx.hyper(0.5))), "Mine needs @dataclass"),
        (lambda: optx.register(type("Mine", (optx.Algorithm,), {})), "Mine defines no update"),
        (
            lambda: optx.AdamW(b2=schedules.linear(0.9, 1, total_steps=50)),
            "scheduled b2 at step 50",
        ),
        (lambda: optx.Muon(lambda step: 0.9), "momentum must be .*from_function"),
        (lambda: optx.Muon(ns_coefficients=(1, 2)), "ns_coefficients must be"),
        (lambda: optx.Muon(ns_steps=4, ns_coefficients=[(1, 2, 3)] * 3), "ns_steps must be 3"),
        (lambda: Group(optx.SGD(), cautious_decay=True), "decay_by='lr'"),
        (lambda: Group(optx.SGD(), schedule=1e-3), "schedule must be"),
        (lambda: schedules.join([CONSTANT, CONSTANT]), "pass boundaries"),
        (lambda: schedules.step_decay(1, total_steps=9, milestones=[5, 3]), "ascending"),
        (lambda: schedules.from_function(lambda t: 1 / (3 - t), total_steps=9), "at step 3"),
    ],
)
def test_bad_input_is_named(attempt, message, register):
    with pytest.raises(optx.OptxError, match=message):
        attempt()


def test_loading_a_file_imports_nothing():
    data = Recipe([Group(optx.SGD())], CONSTANT).to_dict()
    for change, message in [
        ({"groups": [{"algorithm": {"name": "os.system"}}]}, "'os.system' is registered"),
        ({"schedule": {"name": "from_function", "function": "print"}}, "unknown schedule"),
    ]:
        with pytest.raises(optx.OptxError, match=message):
            Recipe.from_dict(data | change)


def torch_curve(make, steps):
    optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


LONG = schedules.warmup_cosine(0.1, total_steps=100, warmup_steps=10)
CURVES = {
    "every": (
        schedules.step_decay(0.1, total_steps=50, every=7),
        lambda o: lr_scheduler.StepLR(o, 7),
    ),
    "milestones": (
        schedules.step_decay(0.1, total_steps=50, milestones=[5, 30], factor=0.5),
        lambda o: lr_scheduler.MultiStepLR(o, [5, 30], 0.5),
    ),
    "restarts": (
        schedules.cosine_restarts(0.1, total_steps=50, period=6, period_factor=2, end_ratio=0.1),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 6, 2, 0.01),
    ),
    "function": (
        schedules.from_function(lambda t: 0.1 * 0.9**t, total_steps=50),
        lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    ),
}


@pytest.mark.parametrize("name", CURVES)
def test_schedules_equal_torchs(name):
    schedule, make = CURVES[name]
    np.testing.assert_allclose(schedule.curve(50), torch_curve(make, 50), rtol=1e-12)


def test_joining_equals_optaxs_and_a_cool_down_branches_off(x64):
    parts = [schedules.linear(0, 0.1, total_steps=5), CONSTANT, LONG]
    joined, steps = schedules.join(parts, boundaries=[5, 20]), jnp.arange(130)
    assert np.array_equal(jax.jit(joined)(steps), optax.join_schedules(parts, [5, 20])(steps))
    assert schedules.join([LONG, LONG]).total_steps == 200
    for trunk in (LONG, joined, CONSTANT):
        branch = schedules.cool_down(trunk, from_step=40, decay_steps=4, end_ratio=0.2)
        assert np.array_equal(branch.curve(40), trunk.curve(40))
        assert branch.curve(46)[40:] / trunk(40) == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2])
        assert (branch.total_steps, branch.peak) == (44, trunk.peak)
        recipe = Recipe([Group(optx.SGD())], branch)
        assert recipe.to_dict()["schedule"]["name"] == "cool_down"
        assert Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_a_file_names_its_schedule_and_takes_set(tmp_path):
    schedule = schedules.wsd(1e-3, total_steps=50_000, decay_steps=1000)
    Recipe([Group(optx.Lion())], schedule).save(path := tmp_path / "recipe.yaml")
    assert "name: wsd" in path.read_text()
    changes = ["schedule.total_steps=6e4", "schedule.warmup_steps=9", "groups.0.algorithm.b1=0.8"]
    edited = Recipe.from_dict(json.loads(command("export", path, *(f"--set={c}" for c in changes))))
    longer = schedules.wsd(1e-3, total_steps=60_000, decay_steps=1000, warmup_steps=9)
    assert edited == Recipe([Group(optx.Lion(0.8))], longer)
    assert "did you mean 'total_steps'" in command(
        "lr", path, "--set=schedule.total_step=1", status=2
    )
    assert "there is no '3'" in command("lr", path, "--set=groups.3.lr_scale=1", status=2)


def test_the_commands_show_each_groups_curves(tmp_path):
    # The model that is explained below has no head.
    groups = [dataclasses.replace(group, required=False) for group in speedrun.recipe.groups]
    dataclasses.replace(speedrun.recipe, groups=groups).save(path := tmp_path / "recipe.json")
    text = command("lr", path, "--csv", tmp_path / "lr.csv", "--plot", tmp_path / "lr.png")
    assert "group 1 learning_rate" in text
    rows = list(csv.DictReader((tmp_path / "lr.csv").read_text().splitlines()))
    assert float(rows[10][f"{path}: group 2 momentum"]) == pytest.approx(0.9)
    settings = [
        (g["group"], g["setting"]) for g in json.loads(command("lr", path, "--json"))[0]["groups"]
    ]
    assert settings[-3:] == [(2, "learning_rate"), (2, "momentum"), (2, "weight_decay")]
    model = ["--model", "parity_tests.support.commands:torch_model"]
    text = command("explain", path, *model)
    for part in (
        "scheduled, cautious",
        "momentum=linear(start=0.85",
        "group 0: the learning rate follows wsd(",
    ):
        assert part in text
    plan = json.loads(command("explain", path, *model, "--json"))
    assert plan["parameters"]["blocks.0.up.weight"]["schedule"].startswith("wsd(peak=0.02")


def test_every_scheduled_setting_is_equal_bit_for_bit():
    late = Group(
        optx.Lion(schedules.linear(0.5, 0.9, total_steps=9)), where=optx.Key("bias"), start_step=7
    )
    recipe = dataclasses.replace(speedrun.recipe, groups=[late, *speedrun.recipe.groups[2:]])
    model, params, tx = SMALL.model("float32"), SMALL.tree("float32"), optx.build(recipe)
    optimizer, scheduler = optx_torch.build(recipe, model)

    @jax.jit
    def step(state):
        _, state = tx.update(params, state, params)
        return state, optx.metrics(state, recipe)

    state = tx.init(params)
    for grads in SMALL.gradients(speedrun.STEPS):
        train(model, (optimizer, scheduler), [grads])
        state, in_jax = step(state)
        in_torch = optimizer.metrics()
        assert (
            in_jax.keys()
            == in_torch.keys()
            >= {"group0/b1", "group1/momentum", "group1/weight_decay"}
        )
        for key in in_jax.keys() - {"grad_norm"}:
            assert in_jax[key] == np.float32(in_torch[key]), key
    assert step._cache_size() == 1


def test_settings_follow_their_schedules_under_a_stock_scheduler_too():
    ramp, gradients = schedules.linear(0.0, 0.9, total_steps=4), SMALL.gradients(6)
    recipe = Recipe([Group(optx.SGD(ramp), weight_decay=ramp)], CONSTANT)

    def make(model):
        optimizer = optx_torch.RecipeOptimizer(recipe, model)
        return optimizer, lr_scheduler.ConstantLR(optimizer, 1.0)

    SMALL.assert_close(SMALL.run_torch(make, gradients), SMALL.run_jax(recipe, gradients), 6)


def test_a_late_start_equals_unfreezing_under_stock_adamw():
    groups = [Group(optx.AdamW(), where=optx.Name("^up"), start_step=3), Group(optx.AdamW())]
    recipe, gradients, model = (
        Recipe(groups, LONG, clip_norm=1.0),
        SMALL.gradients(7),
        SMALL.model(),
    )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for step, grads in enumerate(gradients):
        model.up.requires_grad_(step >= 3)
        train(model, [], [grads])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = LONG(step)
        optimizer.step()
    for run in (SMALL.run_jax, SMALL.run_torch):
        SMALL.assert_close(run(recipe, gradients), weights(model), 7)


@pytest.mark.slow
def test_layer_wise_decay_is_one_call():
    recipe, model = recipe_for(optx.AdamW()).with_layer_decay(0.5), transformer.torch_model()
    recipe = Recipe.from_dict(recipe.to_dict())
    plan, layout = optx_torch.explain(recipe, model), transformer.LAYOUTS["scanned"]
    names = (
        "token_embedding.weight",
        "blocks.0.up.bias",
        "blocks.1.up.weight",
        "final_norm.weight",
    )
    assert [plan[name].lr_scale for name in names] == [0.125, 0.25, 0.5, 1]
    params, tx = transformer.abstract("scanned")[1], optx.build(recipe, layout=layout)
    make = lambda model: optx_torch.build(recipe, model)  # noqa: E731
    assert parity.check(model, make, params, tx, layout=layout, total_steps=20).ok
    with pytest.raises(optx.OptxError, match="finds no layer numbers"):
        optx_torch.build(recipe, SMALL.model())


def test_layer_wise_decay_knows_inputs_and_heads_by_their_usual_names():
    inputs = ["pos", "pos_emb", "wpe", "reg_token", "stem.weight", "patch_embed.weight"]
    others = ["embed_out.weight", "unembed.weight", "post_norm.weight", "system.weight"]
    names = [*inputs, "blocks.0.pos", *others]
    model = Twins.random(dict.fromkeys(names, ("bare", (2,)))).model()
    plan = optx_torch.explain(recipe_for(optx.AdamW()).with_layer_decay(0.5), model)
    assert [plan[name].lr_scale for name in names] == [0.25] * 6 + [0.5] + [1] * 4


def test_a_folded_row_keeps_the_numbers_that_its_tensors_share():
    names = [f"Block_{layer}.Norm_{norm}.shift" for layer in range(2) for norm in range(2)]
    model = Twins.random(dict.fromkeys(names, ("bare", (2,)))).model()
    recipe = recipe_for(optx.AdamW())
    assert "Block_*.Norm_*.shift ×4" in str(optx_torch.explain(recipe, model))
    with pytest.raises(optx.OptxError, match="Pass a layer="):
        optx_torch.explain(recipe.with_layer_decay(0.5), model)
    table = str(optx_torch.explain(recipe.with_layer_decay(0.5, layer=r"Block_(\d+)"), model))
    assert "Block_0.Norm_*.shift ×2" in table
    assert "Block_1.Norm_*.shift ×2" in table


def test_a_recipe_of_the_first_releases_algorithms_keeps_its_type_of_jax_state():
    recipe = recipe_for(optx.Muon())
    assert type(optx.build(recipe).init(SMALL.tree("float32"))) is optx.RecipeState
