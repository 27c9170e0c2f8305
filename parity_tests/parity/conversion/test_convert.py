"""Carrying a run from one framework to the other, and back."""

import copy
import dataclasses

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.optim import AdamW, lr_scheduler

import optx
import optx_torch
from optx import Layout, parity
from optx.parity.adapters import torch_state
from optx.parity.adapters.torch_precision import in_float64
from parity_tests.support import ports, sources, transformer
from parity_tests.support.ports import LR, WD
from parity_tests.support.runs import assert_same_run, run_torch, saved, there_and_back
from parity_tests.support.transformer import LAYOUTS
from parity_tests.support.twins import (
    CASES,
    PRESETS,
    SMALL,
    Twins,
    preset,
    recipe_for,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:You are using weight_decay")


def stock(model):
    groups = [
        {"params": [p], "weight_decay": WD * (not name.endswith("bias"))}
        for name, p in model.named_parameters()
    ]
    optimizer = AdamW(groups, LR, fused=True)
    return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 5, 60)


RATE = optx.schedules.warmup_cosine(LR, total_steps=60, warmup_steps=5)


def no_bias(params):
    return optx.wd_mask(params, no_decay=["bias"])


def adamw():
    return optax.adamw(RATE, weight_decay=WD, mask=no_bias)


WAYS = {"irodori_muon": "scanned", "stock": "unrolled"}
"""The cases that run on the transformer, and its spelling. The others need only two tensors."""
TWO = Twins.random({"up.weight": ("linear", (7, 4)), "up.bias": ("linear", (7,))})


@pytest.mark.slow
@pytest.mark.parametrize("case", [*PRESETS, "stock"])
def test_20_steps_here_20_there_and_20_here_again(case, x64):
    model, params, layout = TWO.model(), TWO.tree(), Layout()
    if way := WAYS.get(case):
        model, layout = transformer.torch_model(), LAYOUTS[way]
        params = transformer.twin(way, model)
    make, tx = stock, adamw()
    if case != "stock":
        lengths = {
            "n_updates": 60,
            "max_steps": 60,
            "num_steps": 60,
            "steps": 60,
            "max_duration": "60ba",
        }
        recipe = preset(
            case, **{k: v for k, v in lengths.items() if k in CASES["updates"][case]["config"]}
        )
        make, tx = (lambda m: optx_torch.build(recipe, m)), optx.build(recipe, layout=layout)
    there_and_back(model, make, params, tx, layout)


WRAPPED = {
    "partition": lambda: optax.partition({True: adamw(), False: optax.adam(RATE)}, no_bias),
    "masked": lambda: optax.chain(
        optax.masked(adamw(), no_bias),
        optax.masked(optax.adam(RATE), lambda p: jax.tree.map(lambda x: not x, no_bias(p))),
    ),
    "MultiSteps": lambda: optax.MultiSteps(adamw(), 3, accumulator_dtype="float64"),
    "inject_hyperparams": lambda: optax.apply_if_finite(
        optax.inject_hyperparams(optax.adamw, "mask")(RATE, weight_decay=WD, mask=no_bias), 1
    ),
    "ours": lambda: optx.adamw(RATE, weight_decay=WD, mask=no_bias),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:wd_mask decays nothing")
@pytest.mark.parametrize("wrapper", WRAPPED)
def test_stock_adamw_and_optaxs_wrappers(wrapper, x64):
    calls = 3 if wrapper == "MultiSteps" else 1
    there_and_back(TWO.model(), stock, TWO.tree(), WRAPPED[wrapper](), Layout(), 2, calls)


def test_a_scheduler_that_must_be_stepped_there(x64):
    def make(model):
        optimizer = AdamW(model.parameters(), LR)
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5),
            lr_scheduler.CosineAnnealingLR(optimizer, 20),
        ]
        return optimizer, lr_scheduler.SequentialLR(optimizer, phases, [5])

    recipe = parity.recipe_from_torch(TWO.model(), make, total_steps=20)
    there_and_back(TWO.model(), make, TWO.tree(), optx.build(recipe), Layout(), 4)


@pytest.mark.parametrize("case", sources.ORIGINALS)
def test_the_sources_own_optimizers(case, x64):
    recipe = dataclasses.replace(preset(case), clip_norm=None)
    make, tx = sources.ORIGINALS[case], optx.build(recipe)
    there_and_back(TWO.model(), make, TWO.tree(), tx, Layout(), 4)


@pytest.mark.parametrize(
    ("case", "changes"),
    [(case, {}) for case in sources.ORIGINALS] + [("flasht5_cosine", {"weight_decay": 0})],
)
@pytest.mark.filterwarnings("error:the run goes on")
def test_the_sources_own_checkpoints(case, changes):
    recipe, start = (
        dataclasses.replace(preset(case, **changes), clip_norm=None),
        transformer.torch_model(),
    )
    start.position_embedding.requires_grad_(not case.startswith(("blt", "flasht5")))
    model = copy.deepcopy(start)
    optimizers, schedulers = sources.ORIGINALS[case](model, **changes)
    with in_float64():
        run_torch(model, optimizers + schedulers, range(6))
        state, scheduler_state, resumed = saved(optimizers), saved(schedulers), copy.deepcopy(model)
        run_torch(model, optimizers + schedulers, range(6, 12))
    ours = optx_torch.build(recipe, resumed)
    parity.load_checkpoint(state, resumed, *ours, scheduler_state=scheduler_state)
    run_torch(resumed, ours, range(6, 12))
    assert_same_run(start, resumed, model, 12)


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_saved_weights_give_the_order_of_unnamed_state(prefix):
    def built(names):
        layers = {name: torch.nn.Linear(3, 4 if name == "up" else 3) for name in names}
        model = torch.nn.ModuleDict(layers)
        return model, optx_torch.build(recipe, model)[0]

    recipe = optx.Recipe([optx.Group(optx.AdamW())], optx.schedules.constant(LR))
    source, _ = built(["q", "k", "up"])
    theirs = AdamW(source.parameters(), LR, weight_decay=0.0)
    run_torch(source, theirs, range(2))
    in_order = {prefix + name: x for name, x in source.state_dict().items()}
    # Weights that a tool has sorted say nothing, and the model's own order holds.
    for names, model_state in ("k q up", in_order), ("q k up", dict(sorted(in_order.items()))):
        model, ours = built(names.split())
        parity.load_checkpoint(saved([theirs]), model, ours, model_state=model_state)
        for name, p in source.named_parameters():
            assert ours.state[model.get_parameter(name)]["exp_avg"].equal(
                theirs.state[p]["exp_avg"]
            )


def test_a_checkpoint_whose_positions_do_not_fit_is_refused():
    model, recipe = SMALL.model(), preset("blt_cosine")
    optimizers, _ = sources.blt(model)
    run_torch(model, optimizers, range(2))
    backwards = Twins(dict(reversed(SMALL.kinds.items())), SMALL.values).model()
    for target, other, message in [
        (backwards, recipe, "other shapes"),
        (transformer.torch_model(), recipe, r"hold \[6\] parameters"),
        (model, preset("blt_cosine", beta2=0.99), r"betas=\(0.9, 0.95\)"),
    ]:
        optimizer, scheduler = optx_torch.build(other, target)
        with pytest.raises(optx.OptxError, match=message):
            parity.load_checkpoint(saved(optimizers), target, optimizer, scheduler)
        assert scheduler.last_epoch == 0
        assert all(state == {"step": 0} for state in optimizer.state.values())


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_there_and_back_returns_the_same_bits(ours, dtype):
    recipe, layout = recipe_for(optx.AdamW(), kahan=True), LAYOUTS["scanned"]
    make, tx = (
        ((lambda m: optx_torch.build(recipe, m)), optx.build(recipe, layout=layout))
        if ours
        else (stock, adamw())
    )
    model, other = transformer.torch_model(dtype), transformer.torch_model(dtype)
    first, second = make(model), make(other)
    run_torch(model, first, range(7))
    params = transformer.twin("scanned", model)
    state = parity.to_optax(model, first[0], params, tx, scheduler=first[1])
    parity.weights_to_torch(params, other, layout=layout)
    parity.to_torch(params, state, other, *second, tx=tx)
    np.testing.assert_equal(weights(other), weights(model))
    torch.testing.assert_close(
        second[0].state_dict()["state"], first[0].state_dict()["state"], rtol=0, atol=0
    )
    assert second[1].get_last_lr() == first[1].get_last_lr()

    # What went wrong by hand: strided moments, one shared step, memory shared with the other side.
    tensors = [x for own in second[0].state.values() for x in own.values() if torch.is_tensor(x)]
    assert all(x.is_contiguous() for x in tensors)
    assert len({x.data_ptr() for x in tensors}) == len(tensors)
    before = jax.tree.map(np.array, (params, state))
    run_torch(model, first, range(2))
    run_torch(other, second, range(2))
    assert jax.tree.all(jax.tree.map(np.array_equal, (params, state), before))


@pytest.fixture
def stopped():
    model = SMALL.model("float32")
    optimizer, scheduler = stock(model)
    run_torch(model, (optimizer, scheduler), range(7))
    return model, optimizer, scheduler, parity.weights_to_flax(model, SMALL.tree("float32"))


def test_state_follows_names_and_a_square_kernel_follows_its_values(stopped):
    model, optimizer, _, params = stopped
    optimizer.param_groups.reverse()
    expected = optimizer.state[model.mix.weight]["exp_avg"].numpy()
    np.testing.assert_array_equal(
        parity.to_optax(model, optimizer, params, adamw())[0].mu["mix"]["kernel"], expected.T
    )
    params["mix"]["kernel"] = params["mix"]["kernel"].T
    np.testing.assert_array_equal(
        parity.to_optax(model, optimizer, params, adamw())[0].mu["mix"]["kernel"], expected
    )


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_sharded_like_params(stopped, axes):
    model, optimizer, _, params = stopped
    mesh = jax.make_mesh((2,), ("x",), axis_types=(axes,), devices=jax.devices("cpu")[:2])
    sharding = NamedSharding(mesh, P("x"))
    with jax.set_mesh(mesh):
        params = parity.weights_to_flax(model, jax.device_put(params, sharding))
        state = parity.to_optax(model, optimizer, params, adamw())
    assert {
        x.sharding.is_equivalent_to(sharding, x.ndim)
        for x in jax.tree.leaves((params, state[0].mu))
    } == {True}


def test_a_large_sharded_kernel_is_verified_on_samples_outside_its_mesh():
    model = torch.nn.Linear(32, 24, bias=False)
    optimizer, layout = AdamW(model.parameters(), LR), Layout(axes={"weight": "i h d -> (h d) i"})
    run_torch(model, optimizer, range(2))
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    like = jax.ShapeDtypeStruct(
        (32, 4, 6), "float32", sharding=NamedSharding(mesh, P(None, None, "x"))
    )
    params = parity.weights_to_flax(model, {"kernel": like}, layout=layout)
    tx = optax.adamw(LR, weight_decay=0.01)
    mu = parity.to_optax(model, optimizer, params, tx, layout=layout)[0].mu["kernel"]
    expected = optimizer.state[model.weight]["exp_avg"]
    np.testing.assert_array_equal(np.asarray(mu).reshape(32, 24), expected.T)
    with pytest.raises(optx.OptxError, match="the change of nu"):
        parity.to_optax(model, optimizer, params, optax.adamw(LR, b2=0.99), layout=layout)


def test_a_compensation_is_never_dropped():
    model, recipe = TWO.model("bfloat16"), recipe_for(optx.AdamW())
    optimizer, _ = optx_torch.build(recipe, model)
    run_torch(model, optimizer, range(2))
    params, tx = parity.weights_to_flax(model, TWO.tree("bfloat16")), optx.build(recipe)
    plain = dataclasses.replace(recipe, kahan=False)
    with pytest.raises(optx.OptxError, match="compensation that tx would lose"):
        parity.to_optax(model, optimizer, params, optx.build(plain))
    state = parity.to_optax(model, optimizer, params, tx)
    with pytest.raises(optx.OptxError, match="compensation that the torch optimizer would lose"):
        parity.to_torch(params, state, model, optx_torch.build(plain, model)[0], tx=tx)


def test_an_nnx_optimizer_that_holds_our_state():
    model, recipe = torch.nn.Linear(3, 2), preset("echo")
    twin = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    theirs = nnx.Optimizer(twin, optx.build(recipe), wrt=nnx.Param)
    theirs.update(twin, nnx.state(twin))
    optimizer, scheduler = optx_torch.build(recipe, model)
    parity.to_torch(nnx.state(twin), theirs, model, optimizer, scheduler)
    assert scheduler.last_epoch == optimizer.state[model.weight]["step"] == 1


def test_an_optimizer_that_has_not_stepped_gives_a_fresh_state():
    model, params = SMALL.model("float32"), SMALL.tree("float32")
    optimizer, scheduler = stock(model)
    state = parity.to_optax(model, optimizer, params, adamw(), scheduler=scheduler)
    assert jax.tree.all(jax.tree.map(np.array_equal, state, adamw().init(params)))


def test_what_cannot_be_carried_is_named(stopped):
    model, optimizer, scheduler, params = stopped

    def refused(message, tx=None):
        with pytest.raises(optx.OptxError, match=message):
            parity.to_optax(model, optimizer, params, tx or adamw(), scheduler=scheduler)

    refused("probe step differs", optax.adamw(2 * LR))
    refused(
        "mu and nu in torch, and JAX keeps momentum: down.weight", optx.muon(RATE, weight_decay=WD)
    )
    refused("no twin", optax.chain(adamw(), optax.ema(0.9)))
    scheduler.step()
    refused("scheduler is at step 8.* 7 updates")
    del optimizer.state[model.up.bias]
    refused("0 for up.bias")


def test_to_torch_changes_nothing_when_it_fails(stopped, monkeypatch):
    model, optimizer, _, params = stopped
    state = parity.to_optax(model, optimizer, params, adamw())
    fresh = stock(model)
    ahead = lr_scheduler.StepLR(fresh[0], 100)
    ahead.last_epoch = 50
    accumulating = optax.MultiSteps(adamw(), 2).init(params)._replace(mini_step=np.int32(1))
    before = copy.deepcopy(fresh[0].state_dict())

    def refused(message, state, schedulers=fresh[1], tx=None):
        with pytest.raises(optx.OptxError, match=message):
            parity.to_torch(params, state, model, fresh[0], schedulers, tx=tx or adamw())
        assert (fresh[0].state_dict(), fresh[1].last_epoch) == (before, 0)

    refused("one step count", (state[0]._replace(count=np.int32(0)), *state[1:]))
    refused("has not applied", accumulating, tx=optax.MultiSteps(adamw(), 2))
    refused("cannot go back", state, [fresh[1], ahead])
    # The probe step catches each of the faults that were made by hand.
    honest = torch_state.TrainedParameter.state_from
    for spoil in (
        lambda x: x | {"step": torch.zeros(())},
        lambda x: x | {"exp_avg": x["exp_avg"] / (1 - 0.9**7)},
        lambda x: x | {"exp_avg": x["exp_avg"].t().contiguous().t()},
    ):
        monkeypatch.setattr(
            torch_state.TrainedParameter, "state_from", lambda *a, spoil=spoil: spoil(honest(*a))
        )
        refused("probe step differs", state)


def test_a_layer_that_only_torch_freezes_is_refused_and_nothing_changes():
    model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(*map(torch.nn.RMSNorm, (2, 2)))})
    model.layers[1].requires_grad_(False)
    params, layout = {"layers": {"scale": np.ones((2, 2), "f")}}, Layout(stacked={"layers": 0})
    optimizer, tx = AdamW(model.parameters(), LR, weight_decay=WD), optax.adamw(LR, weight_decay=WD)
    state = tx.update(params, tx.init(params), params)[1]
    with pytest.raises(optx.OptxError, match=r"layers\.1\.weight has mu in JAX"):
        parity.to_torch(params, state, model, optimizer, layout=layout, tx=tx)
    assert not optimizer.state
    run_torch(model, optimizer, range(1))
    with pytest.raises(optx.OptxError, match=r"torch does not train: layers\.1\.weight"):
        parity.to_optax(model, optimizer, params, tx, layout=layout)


def test_a_function_of_the_step_stands_for_a_scheduler():
    model, gradients = SMALL.model("float32"), SMALL.gradients(4)
    optimizer = ports.torch_adamw(model)
    function = ports.rate_function(optimizer)
    for step, grads in enumerate(gradients):
        function(step)
        train(model, optimizer, [grads])
    params = parity.weights_to_flax(model, SMALL.tree("float32"))
    tx = ports.adamw(lambda step: ports.LR * (step + 1) / 30)
    state = parity.to_optax(model, optimizer, params, tx, scheduler=function)
    assert (state[0].count, optimizer.param_groups[0]["lr"]) == (4, ports.LR * (4 / 30))

    fresh = ports.torch_adamw(model)
    parity.to_torch(params, state, model, fresh, ports.rate_function(fresh), tx=tx)
    assert fresh.param_groups[0]["lr"] == ports.LR * (5 / 30)
