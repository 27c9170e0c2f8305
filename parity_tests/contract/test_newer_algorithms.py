"""SOAP, schedule-free AdamW, AdEMAMix, RMSprop, NorMuon and torch's Adafactor, beside originals."""

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer
import schedulefree
import torch

import optx
import optx_torch
from optx import schedules
from optx.parity.adapters.torch_precision import in_float64
from optx.spec.algorithms import soap
from parity_tests.support import torch_paths
from parity_tests.support.twins import SMALL, Twins, train

STEPS, LR, WD = 25, 0.01, 0.1
CONSTANT, WARM_UP = schedules.constant(LR), schedules.from_values(LR * np.arange(1, 6) / 5)
FALLING = schedules.linear(LR, LR / 10, total_steps=STEPS)
MATRICES = Twins.random({"tall.weight": ("linear", (16, 6)), "conv.weight": ("conv", (5, 4, 3, 2))})


def recipe(algorithm, rate=CONSTANT, weight_decay=WD):
    return optx.Recipe([optx.Group(algorithm, weight_decay=weight_decay)], rate)


def worst_error(twins, got, expected):
    return max(twins.errors(got, expected, STEPS).values())


def stock(cls, lr=LR, **settings):
    return lambda model: cls(model.parameters(), lr, weight_decay=WD, **settings)


def schedule_free(model):
    optimizer = stock(schedulefree.AdamWScheduleFree, warmup_steps=5)(model)
    optimizer.train()
    return optimizer


def normuon(**settings):
    return lambda model: pytorch_optimizer.NorMuon(
        [{"params": list(model.parameters()), "use_muon": True}], LR, weight_decay=WD, **settings
    )


IN_TORCH = {
    "RMSprop": (recipe(optx.RMSprop()), stock(torch.optim.RMSprop)),
    "centred RMSprop": (
        recipe(optx.RMSprop(0.9, momentum=0.8, centered=True)),
        stock(torch.optim.RMSprop, alpha=0.9, momentum=0.8, centered=True),
    ),
    "Adafactor": (
        recipe(optx.Adafactor(form="torch"), schedules.constant(0.4)),
        stock(torch.optim.Adafactor, 0.4),
    ),
    "Adafactor's floors": (
        recipe(optx.Adafactor(form="torch", eps=1e-3, min_parameter_scale=2.0)),
        stock(torch.optim.Adafactor, eps=(1e-3, 2.0)),
    ),
    "schedule-free": (recipe(optx.ScheduleFreeAdamW(), WARM_UP), schedule_free),
    "AdEMAMix": (
        recipe(optx.AdEMAMix(b3=0.99)),
        stock(pytorch_optimizer.AdEMAMix, betas=(0.9, 0.999, 0.99), weight_decouple=True),
    ),
    "NorMuon": (recipe(optx.NorMuon()), normuon()),
    "NorMuon at AdamW's scale": (
        recipe(optx.NorMuon(nesterov=False, adjust_lr="match_rms_adamw")),
        normuon(nesterov=False, use_adjusted_lr=True),
    ),
}


@pytest.mark.parametrize("name", IN_TORCH)
def test_against_the_original_in_torch(name):
    (ours, make), twins = IN_TORCH[name], MATRICES if "NorMuon" in name else SMALL
    in_jax = twins.jax_runner(ours)
    for kind in ("spiky", "tiny", "zero"):
        gradients = twins.gradients(STEPS, kind)
        with in_float64():
            expected = twins.run_torch(make, gradients)
        for got in (in_jax(gradients), twins.run_torch(ours, gradients)):
            assert worst_error(twins, got, expected) < 1e-10


@pytest.mark.parametrize("path", torch_paths.PATHS)
def test_scalars_of_state_on_every_torch_path(path, monkeypatch):
    torch_paths.take(path, monkeypatch)
    twins = Twins.random({f"layer{i}.weight": ("linear", (6, 5 + i // 4)) for i in range(5)})
    gradients, (ours, make) = twins.gradients(8), IN_TORCH["schedule-free"]
    assert (
        worst_error(twins, twins.run_torch(ours, gradients), twins.run_torch(make, gradients))
        < 1e-10
    )


def slow_beta(count):
    return 0.9 + count / 300


IN_OPTAX = {
    "RMSprop": (
        optx.rmsprop(FALLING, alpha=0.9, eps_in_sqrt=True, rate_inside=True),
        optax.rmsprop(FALLING),
    ),
    "RMSprop with everything": (
        optx.rmsprop(
            FALLING,
            alpha=0.9,
            eps_in_sqrt=True,
            initial_scale=1.0,
            centered=True,
            momentum=0.9,
            nesterov=True,
            correct_bias=True,
            rate_inside=True,
        ),
        optax.rmsprop(FALLING, 0.9, 1e-8, 1.0, True, True, 0.9, True, bias_correction=True),
    ),
    "AdEMAMix": (
        optx.ademamix(FALLING, b3=slow_beta, alpha=lambda count: count / 3, weight_decay=WD),
        optax.contrib.ademamix(
            FALLING, b3=slow_beta, alpha=lambda count: count / 3, weight_decay=WD
        ),
    ),
    "schedule-free": (
        optx.schedule_free_adamw(LR, weight_decay=WD),
        optax.contrib.schedule_free_adamw(LR, weight_decay=WD),
    ),
}


@pytest.mark.parametrize("name", IN_OPTAX)
def test_against_the_original_in_optax(name):
    gradients = SMALL.gradients(STEPS, "spiky")
    got, expected = (SMALL.run_jax(tx, gradients) for tx in IN_OPTAX[name])
    assert worst_error(SMALL, got, expected) < 1e-10


@pytest.mark.parametrize(("shift", "tolerance"), [(0.0, 1e-10), (soap._SHIFT, 1e-2)])
def test_soap_is_the_original_on_square_matrices_but_for_its_shift(shift, tolerance, monkeypatch):
    monkeypatch.setattr(soap, "_SHIFT", shift)
    algorithm = optx.SOAP(max_dim=100 if shift else 99)  # JAX would reuse the other's trace.
    twins = Twins.random({"w.weight": ("linear", (12, 12)), "w.bias": ("linear", (12,))})
    gradients = twins.gradients(STEPS)
    with in_float64():
        expected = twins.run_torch(stock(pytorch_optimizer.SOAP), gradients)
    for run in (twins.run_torch, twins.run_jax):
        assert worst_error(twins, run(recipe(algorithm), gradients), expected) < tolerance


@pytest.mark.slow
def test_soap_agrees_between_the_frameworks_whatever_the_gradients_leave_open():
    shapes = {"tall": (40, 6), "wide": (5, 30), "row": (1, 7), "long": (70, 4), "stack": (3, 9, 4)}
    kinds = {
        f"{name}.weight": ("linear", shape) for name, shape in shapes.items() if name != "stack"
    }
    twins = Twins.random(kinds | {"stack": ("bare", shapes["stack"])})
    rng, ours = np.random.default_rng(0), recipe(optx.SOAP(precondition_every=3, max_dim=64))

    def rank_one(shape, rng):
        return rng.normal(size=(*shape[:-1], 1)) * rng.normal(size=(*shape[:-2], 1, shape[-1]))

    def centred(x):
        return x - x.mean(axis=-2, keepdims=True)

    cases = {
        "full rank": lambda shape, step: rng.normal(size=shape),
        "a new direction each step": lambda shape, step: rank_one(shape, rng),
        "one direction": lambda shape, step: (
            rng.normal() * rank_one(shape, np.random.default_rng(1))
        ),
        "a softmax's": lambda shape, step: centred(rng.normal(size=shape)),
        "an embedding's": lambda shape, step: (
            rng.normal(size=shape) * (rng.random((shape[-2], 1)) < 0.2)
        ),
        "none at first": lambda shape, step: rng.normal(size=shape) * (step > 4),
        "constant": lambda shape, step: np.ones(shape),
    }
    in_jax = twins.jax_runner(ours)
    for name, case in cases.items():
        gradients = [{n: case(x.shape, t) for n, x in twins.values.items()} for t in range(STEPS)]
        errors = twins.errors(in_jax(gradients), twins.run_torch(ours, gradients), STEPS)
        assert max(errors.values()) < 1e-9, (name, errors)


def test_soap_decomposes_only_when_that_is_due(monkeypatch):
    calls, qr = [], torch.linalg.qr
    monkeypatch.setattr(torch.linalg, "qr", lambda x: calls.append(x.shape) or qr(x))
    twins = Twins.random({"w.weight": ("linear", (5, 3))})
    model = twins.model()
    train(model, optx_torch.build(recipe(optx.SOAP()), model), twins.gradients(21))
    assert calls == [(5, 5), (3, 3)] * 2
    tx, params = optx.soap(LR), twins.tree("float32")

    def at_every_step(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            if "jaxpr" in equation.params:  # A conditional has branches instead.
                yield from at_every_step(equation.params["jaxpr"])

    names = set(at_every_step(jax.make_jaxpr(tx.update)(params, tx.init(params), params)))
    assert names & {"cond", "dot_general", "eigh", "qr"} == {"cond", "dot_general"}


@pytest.mark.parametrize("algorithm", [optx.NorMuon(), optx.SOAP(precondition_every=2)], ids=str)
def test_experts_and_transposed_kernels_are_the_matrices_of_separate_layers(algorithm):
    from transformers.pytorch_utils import Conv1D

    twins = Twins.random({f"e{i}.weight": ("linear", (7, 4)) for i in range(2)})
    gradients = twins.gradients(6)
    expected = np.stack(list(twins.run_torch(recipe(algorithm), gradients).values()))
    stack = Twins({"experts": "bare"}, {"experts": np.stack(list(twins.values.values()))})
    stacked = [{"experts": np.stack(list(own.values()))} for own in gradients]
    for run in (stack.run_torch, stack.run_jax):
        np.testing.assert_allclose(run(recipe(algorithm), stacked)["experts"], expected, rtol=1e-10)
    layer = Conv1D(7, 4).double()
    layer.bias, layer.weight.data = None, torch.tensor(twins.values["e0.weight"].T).double()
    transposed = [{"weight": own["e0.weight"].T} for own in gradients]
    train(layer, optx_torch.build(recipe(algorithm), layer), transposed)
    np.testing.assert_allclose(layer.weight.detach().T, expected[0], rtol=1e-10)


def test_rmsprop_takes_injected_settings():
    gradients = SMALL.gradients(3)
    txs = optax.inject_hyperparams(optx.rmsprop)(LR), optx.rmsprop(LR)
    assert worst_error(SMALL, *(SMALL.run_jax(tx, gradients) for tx in txs)) < 1e-10
