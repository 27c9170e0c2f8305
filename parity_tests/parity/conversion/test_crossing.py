"""The state of every algorithm crosses, between ours, the stock forms and home-made ones."""

import copy
import dataclasses
import itertools
import types
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimi
import pytest
import pytorch_optimizer
import schedulefree
import torch
import transformers
from flax import nnx
from flax.training import train_state
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import optx
import optx_torch
from examples.normuon import NorMuon
from optx import parity
from optx.parity.adapters.torch_precision import in_float64
from parity_tests.support import home_made, transformer
from parity_tests.support.runs import JaxRun, run_torch, saved, there_and_back
from parity_tests.support.twins import REGISTERED, Twins, recipe_for, train, weights

LR, WD = 0.02, 0.1
RATE = optx.schedules.warmup_cosine(LR, total_steps=12, warmup_steps=2, start_ratio=0.1)
TINY = Twins.random(
    {
        "a.weight": ("linear", (7, 4)),
        "a.bias": ("linear", (7,)),
        "b.weight": ("linear", (4, 4)),
        "c.weight": ("conv", (5, 6, 3, 2)),
    }
)
ONE = Twins.random({"a.weight": ("linear", (7, 4))})
"""Enough where the layout is not the point. Each tensor adds to the time that XLA compiles."""
KERNEL = Twins.random({"c.weight": ("conv", (5, 6, 3, 2))})


def stock(cls, **settings):
    def make(model):
        optimizer = cls(model.parameters(), LR, **settings)
        return optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: RATE(step) / LR)

    return make


def recipe_of(algorithm, decay=WD):
    return optx.Recipe([optx.Group(algorithm, weight_decay=decay)], RATE)


def ours(algorithm, decay=WD):
    return lambda model: optx_torch.build(recipe_of(algorithm, decay), model)


def our_tx(algorithm, decay=WD):
    return optx.build(recipe_of(algorithm, decay), layout=TINY.layout)


def with_l2(tx):
    return optax.chain(optax.add_decayed_weights(WD), tx)


def stopped(make, steps=3, dtype="float32", twins=TINY):
    model = twins.model(dtype)
    optimizer, scheduler = make(model)
    run_torch(model, (optimizer, scheduler), range(steps))
    return model, optimizer, scheduler, twins.tree(dtype, weights(model))


NESTEROV = stock(SGD, momentum=0.9, nesterov=True, weight_decay=WD)
HF = stock(transformers.Adafactor, relative_step=False, beta1=0.9, weight_decay=WD)
HF_FORM = optx.Adafactor(form="transformers", momentum=0.9)
HOME_MADE = {"b1": 0.8, "b2": 0.95, "eps": 1e-7, "weight_decay": WD}
PAIRS = {
    "Nesterov and Optax": (NESTEROV, with_l2(optax.sgd(RATE, 0.9, nesterov=True))),
    "dampened SGD and ours": (
        stock(SGD, momentum=0.9, dampening=0.2, weight_decay=WD),
        our_tx(optx.SGD(0.9, dampening=0.2)),
    ),
    "plain SGD and Optax": (stock(SGD), optax.sgd(RATE)),
    "Adam with L2 and Optax": (stock(Adam, weight_decay=WD), with_l2(optax.adam(RATE))),
    "optimi's AdamW and Optax": (
        stock(optimi.AdamW, weight_decay=WD),
        optax.adamw(RATE, b2=0.99, eps=1e-6, weight_decay=WD),
    ),
    "optimi's Lion and Optax": (
        stock(optimi.Lion, weight_decay=WD),
        optax.lion(RATE, weight_decay=WD),
    ),
    "optimi's SGD and Optax": (stock(optimi.SGD, momentum=0.9), optax.sgd(RATE, 0.9)),
    "transformers' Adafactor and ours": (HF, our_tx(HF_FORM)),
    "our Lamb and Optax": (ours(optx.Lamb()), optax.lamb(RATE, weight_decay=WD)),
    "RMSprop and Optax": (
        stock(torch.optim.RMSprop, alpha=0.9, centered=True),
        optax.rmsprop(RATE, eps_in_sqrt=False, centered=True),
    ),
    "RMSprop with the rate in its momentum, and Optax": (
        ours(optx.RMSprop(0.9, momentum=0.9, eps_in_sqrt=True, rate_inside=True), 0),
        optax.rmsprop(RATE, momentum=0.9),
    ),
    "torch's Adafactor and ours": (
        stock(torch.optim.Adafactor, weight_decay=WD),
        our_tx(optx.Adafactor(form="torch")),
    ),
    "AdEMAMix and Optax": (
        stock(pytorch_optimizer.AdEMAMix),
        optax.contrib.ademamix(RATE),
    ),
    "home-made NAdamW and Optax": (
        stock(home_made.LookingAhead, weight_decay=WD),
        optax.nadamw(RATE, **HOME_MADE),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_run_goes_there_and_back_between_stock_forms(name, x64):
    make, tx = PAIRS[name]
    twins = TINY if "ours" in name else ONE
    there_and_back(twins.model(), make, twins.tree(), tx, twins.layout, 3)


def schedule_free(model, **settings):
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), LR, weight_decay=WD, **settings)
    optimizer.train()
    return optimizer, None


def stock_normuon(model):
    group = {"params": list(model.parameters()), "use_muon": True}
    return pytorch_optimizer.NorMuon([group], LR, weight_decay=WD), None


COUNTING_IN_GROUPS = {
    "schedule-free and Optax": (
        schedule_free,
        optax.contrib.schedule_free_adamw(LR, weight_decay=WD),
    ),
    "schedule-free in its warm-up, and ours": (
        partial(schedule_free, warmup_steps=5),
        optx.schedule_free_adamw(lambda t: LR * jnp.minimum(1, (t + 1.0) / 5), weight_decay=WD),
    ),
    "NorMuon and ours": (stock_normuon, optx.normuon(LR, weight_decay=WD)),
    "SOAP and ours": (
        lambda model: (
            pytorch_optimizer.SOAP(model.parameters(), LR, precondition_frequency=3),
            None,
        ),
        optx.soap(LR, weight_decay=0.01, precondition_every=3),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTING_IN_GROUPS)
def test_optimizers_that_keep_state_in_their_groups(name, x64):
    """Three steps in torch, one in JAX and three in a new torch optimizer."""
    (make, tx), gradients = COUNTING_IN_GROUPS[name], ONE.gradients(7)
    model, layout = ONE.model(), ONE.layout
    with in_float64():
        expected = ONE.run_torch(lambda model: make(model)[0], gradients)
        train(model, optimizer := make(model)[0], gradients[:3])
    params = ONE.tree(values=weights(model))
    state = parity.to_optax(model, optimizer, params, tx, layout=layout)
    updates, state = tx.update(ONE.tree(values=gradients[3]), state, params)
    params = optax.apply_updates(params, updates)
    model = Twins(ONE.kinds, ONE.from_tree(params)).model()
    parity.to_torch(params, state, model, optimizer := make(model)[0], layout=layout, tx=tx)
    with in_float64():
        train(model, optimizer, gradients[4:])
    # SOAP's step in JAX refreshes the bases, with a shift that the original lacks.
    assert ONE.errors(weights(model), expected, 7)["a.weight"] < (1e-2 if "SOAP" in name else 1e-7)


def test_a_schedule_free_optimizer_in_eval_mode_is_refused():
    train(model := ONE.model(), optimizer := schedule_free(model)[0], ONE.gradients(2))
    optimizer.eval()
    with pytest.raises(optx.OptxError, match=r"call optimizer.train\(\)"):
        parity.to_optax(model, optimizer, ONE.tree("float32"), optx.schedule_free_adamw(LR))


def jax_run(tx, steps=3):
    params = TINY.tree()
    return JaxRun(tx, params, TINY.layout, TINY.model())(params, tx.init(params), range(steps))


def back_in_torch(make, params, state, **options):
    model = Twins(TINY.kinds, TINY.from_tree(params)).model()
    optimizer, scheduler = make(model)
    parity.to_torch(params, state, model, optimizer, scheduler, layout=TINY.layout, **options)
    return model, optimizer, scheduler


FACTORED = optx.Adafactor(min_dim_size_to_factor=4, momentum=0.9)
WITH_TX = {
    # Optax computes Adafactor's decay in float32.
    "Optax's Adafactor": (
        ours(FACTORED, 0.0),
        optax.adafactor(RATE, 4, momentum=0.9, dtype_momentum=jnp.float64),
        1e-4,
    ),
    "a home-made Adam": (
        stock(Adam),
        optax.apply_if_finite(
            optax.chain(home_made.scale_by_adam(), optax.scale_by_learning_rate(RATE)), 1
        ),
        1e-9,
    ),
    "an average for momentum": (
        stock(optimi.SGD, momentum=0.9, dampening=True),
        optax.chain(optax.ema(0.9, debias=False), optax.scale_by_learning_rate(RATE)),
        1e-9,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_TX)
def test_the_state_is_the_one_that_the_other_side_would_have_reached(name, x64):
    make, tx, rtol = WITH_TX[name]
    with in_float64():
        model, optimizer, scheduler, _ = stopped(make, dtype="float64")
    params, expected = jax_run(tx)
    got = parity.to_optax(model, optimizer, params, tx, scheduler=scheduler, layout=TINY.layout)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        if "last_norm" not in jax.tree_util.keystr(path):
            np.testing.assert_allclose(a, b, rtol=rtol)
    _, other, moved = back_in_torch(make, params, expected, tx=tx)
    assert moved.last_epoch == 3
    torch.testing.assert_close(
        other.state_dict()["state"],
        optimizer.state_dict()["state"],
        rtol=rtol,
        atol=0,
        check_dtype=False,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(REGISTERED, itertools.cycle(["float32", "bfloat16"])))
)
def test_every_registered_algorithm_crosses_with_its_bits(name, dtype):
    recipe = recipe_for(REGISTERED[name])
    model, optimizer, scheduler, params = stopped(
        partial(optx_torch.build, recipe), dtype=dtype, twins=KERNEL
    )
    tx = optx.build(recipe, layout=KERNEL.layout)
    state = parity.to_optax(model, optimizer, params, tx, scheduler=scheduler, layout=KERNEL.layout)
    other = optx_torch.build(recipe, model)
    parity.to_torch(params, state, model, *other, layout=KERNEL.layout, tx=tx)
    torch.testing.assert_close(
        other[0].state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_a_users_algorithm_meets_stock_forms_that_optx_has_no_name_for(x64, register):
    @register
    @dataclasses.dataclass(frozen=True)
    class RootMeanSquare(optx.Algorithm):
        memory: float = optx.hyper(0.5, "beta")
        eps: float = optx.hyper(1e-8, "non_negative")

        def state(self, shape):
            return {"squares": optx.Slot()}

        def update(self, ops, g, state, p, h):
            squares = h.memory * state["squares"] + (1 - h.memory) * g * g
            return g / (ops.sqrt(squares) + h.eps), {"squares": squares}

    make = stock(torch.optim.RMSprop, alpha=0.8)
    there_and_back(TINY.model(), make, TINY.tree(), our_tx(RootMeanSquare(0.8), 0), TINY.layout, 3)
    tx = optax.rmsprop(RATE, 0.8, eps_in_sqrt=False)
    params, state = jax_run(tx)
    model, optimizer, _ = back_in_torch(ours(RootMeanSquare(0.8), 0), params, state, tx=tx)
    np.testing.assert_array_equal(
        optimizer.state[model.a.weight]["squares"].T, state[0].nu["a"]["kernel"]
    )


@pytest.mark.slow
def test_own_slots_schedules_and_late_starts_in_scanned_and_fused_tensors(x64, register):
    @register
    @dataclasses.dataclass(frozen=True)
    class Anchored(optx.Algorithm):
        def state(self, shape):
            return {"anchor": optx.Slot(start="parameter"), "total": optx.Slot((), start=1.0)}

        def update(self, ops, g, state, p, h):
            total = state["total"] + ops.sum(g * g)
            return g / ops.sqrt(total) + p - state["anchor"], {**state, "total": total}

    ramp, matrices = optx.schedules.linear(0.8, 0.95, total_steps=8), optx.Ndim(min=2)
    groups = [
        optx.Group(NorMuon(b1=ramp), where=optx.Name(r"blocks\.0.*qkv") & matrices),
        optx.Group(optx.Frozen(), where=optx.Name(r"blocks\.1.*up")),
        optx.Group(Anchored(), where=optx.Name(r"blocks\.0.*up"), start_step=1),
        optx.Group(Anchored(), where=optx.Name(r"blocks\.1.*qkv"), start_step=4),
        optx.Group(optx.SGD(ramp), where=optx.Name("final_norm"), start_step=7),
        optx.Group(optx.Frozen()),
    ]
    recipe, model = optx.Recipe(groups, RATE), transformer.torch_model()
    layout = transformer.LAYOUTS["scanned"]
    there_and_back(
        model,
        lambda m: optx_torch.build(recipe, m),
        transformer.twin("scanned", model),
        optx.build(recipe, layout=layout),
        layout,
        3,
    )


@pytest.mark.parametrize(
    ("make", "algorithm"),
    [
        (NESTEROV, optx.SGD(0.9, nesterov=True)),
        (HF, HF_FORM),
        (stock(optimi.Lion, weight_decay=WD), optx.Lion()),
    ],
    ids=["SGD", "Adafactor", "Lion"],
)
@pytest.mark.filterwarnings("error")
def test_a_stock_checkpoint_resumes_in_ours(make, algorithm):
    model, optimizer, scheduler, _ = stopped(make)
    resumed = copy.deepcopy(model)
    steppers = ours(algorithm)(resumed)
    parity.load_checkpoint(
        saved([optimizer]), resumed, *steppers, scheduler_state=saved([scheduler])
    )
    run_torch(model, (optimizer, scheduler), range(3, 6))
    run_torch(resumed, steppers, range(3, 6))
    TINY.assert_close(weights(resumed), weights(model), 6, "float32")


def test_a_count_that_one_side_lacks_must_be_given():
    model, optimizer, _, params = stopped(NESTEROV, twins=ONE)
    tx = with_l2(optax.sgd(RATE, 0.9, nesterov=True))
    with pytest.raises(optx.OptxError, match="pass step="):
        parity.to_optax(model, optimizer, params, tx)
    assert parity.to_optax(model, optimizer, params, tx, step=3)[1][1].count == 3

    constant = with_l2(optax.sgd(RATE(3), 0.9, nesterov=True))
    state = parity.to_optax(model, optimizer, params, constant)
    other, scheduler = NESTEROV(model)
    with pytest.raises(optx.OptxError, match="pass step="):
        parity.to_torch(params, state, model, other, scheduler, tx=constant)
    parity.to_torch(params, state, model, other, scheduler, tx=constant, step=3)
    torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
    assert scheduler.last_epoch == 3


class Stepping:
    """Steps several optimizers or schedulers as one, and counts nothing, as in torchtitan."""

    def __init__(self, parts):
        self.parts = parts

    def step(self):
        for part in self.parts:
            part.step()


def test_containers_of_optimizers_and_of_schedulers(x64):
    def make(model):
        pairs = [stock(Adam)(part) for part in model.children()]
        return [Stepping(parts) for parts in zip(*pairs, strict=True)]

    there_and_back(TINY.model(), make, TINY.tree(), optax.adam(RATE), TINY.layout, 2)
    model = TINY.model()
    optimizer, scheduler = make(model)
    tx = optax.adam(RATE, b1=0.5)
    with pytest.raises(optx.OptxError, match="probe step differs"):
        parity.to_torch(*jax_run(tx), model, optimizer, scheduler, layout=TINY.layout, tx=tx)
    assert [part.last_epoch for part in scheduler.parts] == [0, 0, 0]


def test_momentum_that_torch_lacks_is_refused_unless_it_is_zero():
    model, optimizer, scheduler, params = stopped(stock(SGD), twins=ONE)
    parity.to_optax(model, optimizer, params, optax.sgd(RATE, 0.0), scheduler=scheduler)
    with pytest.raises(optx.OptxError, match="probe step differs"):
        parity.to_optax(model, optimizer, params, optax.sgd(RATE, 0.9), scheduler=scheduler)


def test_a_trace_of_steps_is_not_taken_for_one_of_gradients(x64):
    tx = optax.chain(optax.scale_by_learning_rate(RATE), optax.trace(0.9))
    with pytest.raises(optx.OptxError, match="probe step differs"):
        back_in_torch(stock(SGD, momentum=0.9), *jax_run(tx), tx=tx)


def test_factors_that_do_not_correspond_are_refused():
    model, optimizer, _, params = stopped(HF)
    with pytest.raises(optx.OptxError, match=r"two longest axes.*: c.weight"):
        parity.to_optax(model, optimizer, params, optax.adafactor(RATE, 2, momentum=0.9))


def test_what_a_strangers_state_holds_is_judged_by_its_use():
    model, optimizer, _, params = stopped(stock(Adam), twins=ONE)

    def convert(*arguments):
        tx = optax.chain(home_made.watching(*arguments), optax.adam(RATE))
        return parity.to_optax(model, optimizer, params, tx)[0]["kept"]

    def largest_norm(kept, grads, _):
        return jnp.maximum(kept, optax.tree.norm(grads))

    assert convert(lambda _: jnp.int32(5), lambda n, *_: n + 2, lambda n: n > 9) == 11
    assert convert(lambda _: jnp.zeros(()), largest_norm) == 0
    with pytest.raises(optx.OptxError, match=r"depends on past gradients.*kept"):
        convert(lambda _: jnp.zeros(()), largest_norm, lambda norm: 1 / jnp.maximum(norm, 1))
    with pytest.warns(UserWarning, match="kept.*starts afresh"):
        convert(lambda params: params, lambda _, __, params: params)


def test_what_a_torch_wrapper_keeps_for_itself_is_named():
    model, optimizer, _, params = stopped(stock(Adam))
    wrapper = types.SimpleNamespace(inner=optimizer, state=optimizer.state)
    wrapper.slow = [p.detach().clone() for p in model.parameters()]
    optimizer.state[model.a.bias]["average"] = torch.ones(7)
    with pytest.warns(UserWarning, match="keeps 'average', SimpleNamespace.slow, which stays"):
        parity.to_optax(model, wrapper, params, optax.adam(RATE))


def test_a_copy_of_optaxs_state_type_is_read_by_what_it_does(x64):
    class ScaleByAdamState(NamedTuple):
        count: Any
        nu: Any
        mu: Any

    def update(grads, state, params):
        updates, new = inner.update(grads, optax.ScaleByAdamState(*state))
        return updates, ScaleByAdamState(*new)

    inner = optax.scale_by_adam()
    copied = optax.GradientTransformation(lambda p: ScaleByAdamState(*inner.init(p)), update)
    tx = optax.chain(copied, optax.scale_by_learning_rate(RATE))
    params, state = jax_run(tx)
    model, optimizer, _ = back_in_torch(stock(Adam), params, state, tx=tx)
    np.testing.assert_array_equal(
        optimizer.state[model.a.bias]["exp_avg"], state[0].nu["a"]["bias"]
    )


LATE = 100_000
ADAMW = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01}


def late_in_a_run(tx, dtype="float32"):
    """Small weights and a state without bias correction: an update shows little of the settings."""
    params = jax.tree.map(lambda x: x / 50, ONE.tree(dtype))
    state = tx.init(params)
    for grads in ONE.gradients(2):
        _, state = tx.update(ONE.tree(dtype, grads), state, params)
    state = jax.tree.map(lambda x: x + LATE if x.dtype == "int32" else x, state)
    return params, state, Twins(ONE.kinds, ONE.from_tree(params)).model(dtype)


def torch_adamw(model, b1, b2, lr=LR, **settings):
    return AdamW(model.parameters(), lr, (b1, b2), **settings)


def torch_lion(model, b1, b2, lr=LR, **settings):
    return optimi.Lion(model.parameters(), lr, (b1, b2), kahan_sum=False, **settings)


LION = {"b1": 0.9, "b2": 0.99, "weight_decay": 0.01}
OTHER_ADAMW = [{"b1": 0.91}, {"b2": 0.998}, {"eps": 1e-7}, {"lr": 2 * LR}, {"weight_decay": 0.02}]
FINE_TUNING = ADAMW | {"lr": 2e-6, "weight_decay": 1e-4}
SMALL_CHANGES = [{"eps": 2e-8}, {"weight_decay": 0.0}, {"weight_decay": 2e-4}]


@pytest.mark.parametrize(
    ("factory", "make", "settings", "changes", "dtype"),
    [
        (optax.adamw, torch_adamw, ADAMW, OTHER_ADAMW, "float32"),
        (optax.adamw, torch_adamw, ADAMW, OTHER_ADAMW[1:], "bfloat16"),
        (optax.adamw, torch_adamw, ADAMW | {"lr": 0.0}, [{"b2": 0.998}], "float32"),
        (optax.adamw, torch_adamw, FINE_TUNING, SMALL_CHANGES, "float32"),
        (optax.lion, torch_lion, LION, [{"b2": 0.98}, {"weight_decay": 0.02}], "bfloat16"),
    ],
    ids=["AdamW", "AdamW in 16 bits", "at a rate of 0", "at a small rate", "Lion"],
)
def test_other_settings_are_refused_in_both_directions(factory, make, settings, changes, dtype):
    tx = factory(settings.get("lr", LR), **{k: x for k, x in settings.items() if k != "lr"})
    params, state, model = late_in_a_run(tx, dtype)
    right = make(model, **settings)
    parity.to_torch(params, state, model, right, tx=tx)
    parity.to_optax(model, right, params, tx, step=LATE + 2)
    for change in changes:
        wrong = make(model, **settings | change)
        before = copy.deepcopy(wrong.state_dict())
        with pytest.raises(optx.OptxError, match="do not do the same"):
            parity.to_torch(params, state, model, wrong, tx=tx)
        assert wrong.state_dict() == before
    wrong.state.update(right.state)
    with pytest.raises(optx.OptxError, match="do not do the same"):
        parity.to_optax(model, wrong, params, tx, step=LATE + 2)


@pytest.mark.parametrize("rounding", ["chain", "rate"])
def test_float32_rounding_of_a_small_decay_is_no_other_setting(rounding):
    settings = {key: x for key, x in FINE_TUNING.items() if key != "lr"} | {"weight_decay": 0.1}
    tx, rate = optax.adamw(2e-5, **settings), torch.tensor(2e-5)
    if rounding == "chain":
        link = optax.stateless_with_tree_map(lambda u, p: jnp.clip(p + u, -99, 99) - p)
        tx, rate = optax.chain(tx, link), 2e-5
    params, state, model = late_in_a_run(tx)
    parity.to_torch(params, state, model, right := torch_adamw(model, lr=rate, **settings), tx=tx)
    assert right.state[model.a.weight]["step"] == LATE + 2


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(LR),
        optx.adamw(LR, weight_decay=WD),
        optax.inject_hyperparams(optax.sgd)(LR, 0.9),
        optax.inject_hyperparams(optax.adamw, "mask")(LR, mask=optx.wd_mask),
        optax.chain(optax.inject_hyperparams(optax.adam)(LR), optax.scale_by_schedule(RATE)),
    ],
    ids=["Optax's", "ours", "Nesterov or not", "a mask", "another link"],
)
def test_a_state_that_does_not_show_its_settings_needs_tx(tx):
    model, params = ONE.model("float32"), ONE.tree("float32")
    with pytest.raises(optx.OptxError, match="cannot be verified: pass as tx="):
        parity.to_torch(params, tx.init(params), model, Adam(model.parameters(), LR))


@pytest.mark.parametrize("way", ["injected", "scheduled", "TrainState"])
def test_a_state_that_shows_its_settings_is_verified_without_tx(way):
    class OwnTrainState(train_state.TrainState):
        pass

    factory = optax.adamw if way == "TrainState" else optax.inject_hyperparams(optax.adamw)
    rate = optax.constant_schedule(LR) if way == "scheduled" else LR
    tx = optax.chain(optax.clip_by_global_norm(1.0), factory(rate, **ADAMW))
    params, state, model = late_in_a_run(tx)
    if way == "TrainState":
        state = OwnTrainState(LATE + 2, None, params, tx, state)
    with pytest.raises(optx.OptxError, match="the change of nu"):
        parity.to_torch(params, state, model, torch_adamw(model, **ADAMW | {"b2": 0.998}))
    parity.to_torch(params, state, model, right := torch_adamw(model, **ADAMW))
    assert right.state[model.a.weight]["step"] == LATE + 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_16_bit_moment_in_a_chain_that_branches(dtype):
    tx = optax.apply_if_finite(optax.adam(RATE, mu_dtype="bfloat16"), 1)
    model, optimizer, _, params = stopped(stock(Adam), dtype=dtype, twins=ONE)
    assert parity.to_optax(model, optimizer, params, tx).inner_state[0].count == 3


@pytest.mark.parametrize(("count", "rate"), [(2, LR), (3, LR / 10)])
def test_a_function_that_acts_at_one_step_acts_once(count, rate, x64):
    def make(model):
        optimizer = Adam(model.parameters(), LR)

        def drop(step):
            optimizer.param_groups[0]["lr"] /= 10 if step == 2 else 1

        return optimizer, drop

    tx = optax.adam(optax.piecewise_constant_schedule(LR, {2: 0.1}))
    _, optimizer, _ = back_in_torch(make, *jax_run(tx, count), tx=tx)
    assert optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize("make", [AdamW, optimi.StableAdamW], ids=["fused", "per tensor"])
def test_a_channels_last_model(make):
    def channels_last(model):
        model.to(memory_format=torch.channels_last)
        options = {"fused": True} if make is AdamW else {"triton": False}
        return stock(make, weight_decay=WD, **options)(model)

    model, optimizer, scheduler, params = stopped(channels_last, twins=KERNEL)
    tx = our_tx(optx.AdamW() if make is AdamW else optx.StableAdamW())
    state = parity.to_optax(model, optimizer, params, tx, scheduler=scheduler, layout=TINY.layout)
    moment = optimizer.state[model.c.weight]["exp_avg"].permute(2, 3, 1, 0)
    np.testing.assert_allclose(
        state.mu["c"]["kernel"], moment * (1 if make is AdamW else 1 - 0.9**3), rtol=1e-6
    )
    other = copy.deepcopy(model)
    steppers = channels_last(other)
    parity.to_torch(params, state, other, *steppers, layout=TINY.layout, tx=tx)
    run_torch(model, (optimizer, scheduler), range(3, 5))
    run_torch(other, steppers, range(3, 5))
    KERNEL.assert_close(weights(other), weights(model), 5, "float32")


def test_nothing_is_made_on_the_hosts_default_devices():
    """Another CPU device stands for JAX's accelerator, and `meta` for torch's."""
    model, optimizer, scheduler, params = stopped(HF, twins=ONE)
    cpu, tx, other = jax.devices("cpu")[3], optx.build(recipe_of(HF_FORM)), HF(model)
    params = jax.device_put(params, cpu)
    with torch.device("meta"):
        state = parity.to_optax(model, optimizer, params, tx, scheduler=scheduler)
        parity.to_torch(params, state, model, *other, tx=tx)
    assert {device for x in jax.tree.leaves(state) for device in x.devices()} == {cpu}
    assert (
        other[0]
        .state[model.a.weight]["exp_avg_sq_row"]
        .equal(optimizer.state[model.a.weight]["exp_avg_sq_row"])
    )


def test_an_nnx_optimizer_takes_the_state_and_gives_it_back():
    model, twin = torch.nn.Linear(3, 2), nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer, scheduler = stock(Adam)(model)
    run_torch(model, (optimizer, scheduler), range(3))
    tx = optax.adam(RATE)
    theirs = nnx.Optimizer(twin, tx, wrt=nnx.Param)
    params = parity.weights_to_flax(model, nnx.state(twin, nnx.Param))
    nnx.update(twin, params)
    nnx.update(theirs.opt_state, nnx.state(parity.to_optax(model, optimizer, params, tx)))
    with pytest.raises(optx.OptxError, match="the change of nu"):
        parity.to_torch(params, theirs, model, *stock(Adam, betas=(0.9, 0.99))(model))
    whole = nnx.state(theirs)
    for state, options in (
        (theirs, {}),
        (whole, {"tx": tx}),
        (nnx.to_pure_dict(whole), {"tx": tx}),
    ):
        other = stock(Adam)(model)
        parity.to_torch(params, state, model, *other, **options)
        torch.testing.assert_close(
            other[0].state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
        )
