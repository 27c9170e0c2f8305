"""The check names causes by fitting the registered algorithms' own functions."""

from dataclasses import dataclass

import optax
import pytest
import torch
import transformers

import optx
import optx_torch
from examples.normuon import NorMuon
from parity_tests.support.ports import LR, WD
from parity_tests.support.reports import PAIR, keywords, run


def recipe(algorithm, **options):
    where = optx.Ndim(min=algorithm.min_ndim)
    groups = [optx.Group(algorithm, where=where, **{"weight_decay": WD, **options})]
    return optx.Recipe([*groups, optx.Group(optx.SGD())], optx.schedules.constant(LR))


def named(in_torch, in_jax, **options):
    report = run(lambda m: optx_torch.build(in_torch, m), optx.build(in_jax), PAIR, **options)
    return [(f.cause, f.torch_value, f.jax_value) for f in report.findings]


@pytest.mark.parametrize(
    ("in_torch", "in_jax", "expected"),
    [
        (optx.Lamb(), optx.Lamb(b2=0.98), ("betas", 0.999, 0.98)),
        (optx.Lamb(), optx.AdamW(eps=1e-6), ("algorithm", "Lamb", "Adam")),
        (optx.StableAdamW(), optx.StableAdamW(eps=1e-8), ("epsilon", 1e-6, 1e-8)),
        (optx.AdamWScale(), optx.AdamWScale(0.8), ("betas", 0.9, 0.8)),
        (optx.SGD(0.9), optx.SGD(0.9, dampening=0.1), ("algorithm", 0.0, 0.1)),
        (optx.Adafactor(), optx.Adafactor(decay_rate=0.7), ("algorithm", 0.8, 0.7)),
        (NorMuon(), NorMuon(b2=0.9), ("betas", 0.95, 0.9)),
    ],
    ids=str,
)
def test_a_setting_of_a_registered_algorithm_is_named(in_torch, in_jax, expected):
    assert named(recipe(in_torch), recipe(in_jax)) == [expected]


def test_a_decay_inside_the_trust_ratio_is_named():
    found = named(recipe(optx.Lamb()), recipe(optx.Lamb(), weight_decay=0.03))
    assert found == [("weight_decay", WD, 0.03)]


@pytest.mark.slow
def test_a_users_own_algorithm_gets_causes_for_its_numbers_flags_and_schedules(register):
    @register
    @dataclass(frozen=True)
    class RowNorm(optx.Algorithm):
        memory: float = optx.hyper(0.99, "beta")
        guard: float = optx.hyper(1e-8, "non_negative")
        corrected: bool = True

        def state(self, shape):
            return {"squares": optx.Slot((shape[0],) + (1,) * (len(shape) - 1))}

        def update(self, ops, g, state, p, h):
            fresh = ops.mean(g * g, range(1, g.ndim))
            squares = h.memory * state["squares"] + (1 - h.memory) * fresh
            mean = squares / h.bias_correction["memory"] if self.corrected else squares
            return g / (ops.sqrt(mean) + h.guard), {"squares": squares}

    usual = recipe(RowNorm())
    assert named(usual, recipe(RowNorm(guard=1e-5))) == [("epsilon", 1e-8, 1e-5)]
    assert named(usual, recipe(RowNorm(corrected=False))) == [("algorithm", True, False)]
    later = optx.schedules.join(list(map(optx.schedules.constant, (0.99, 0.9))), boundaries=[20])
    assert named(usual, recipe(RowNorm(later)), total_steps=30) == [("betas", 0.99, 0.9)]

    report = run(lambda m: optx_torch.build(usual, m), optax.adam(LR), PAIR)
    assert [f.fix for f in report.findings] == ["Use optx.build with a group of RowNorm."]
    assert run(lambda m: optx_torch.build(usual, m), optx.build(usual), PAIR).ok


def transformers_adafactor(model):
    settings = {"relative_step": False, "scale_parameter": False}
    return transformers.optimization.Adafactor(model.parameters(), LR, **settings)


def torchs_adafactor(model):
    return torch.optim.Adafactor(model.parameters(), LR)


@pytest.mark.parametrize(
    ("make", "settings", "causes"),
    [
        (torchs_adafactor, {}, ["algorithm", "epsilon"]),
        (
            torchs_adafactor,
            {"form": "transformers", "multiply_by_parameter_scale": False},
            ["algorithm", "epsilon"],
        ),
        (transformers_adafactor, {}, ["algorithm"]),
    ],
    ids=["torch, Optax", "torch, transformers", "transformers, Optax"],
)
def test_the_stock_adafactors_are_told_apart_and_can_be_made_alike(make, settings, causes):
    function = optx.adafactor if "form" in settings else optax.adafactor
    report = run(make, function(LR, **settings), PAIR)
    assert sorted({finding.cause for finding in report.findings}) == causes, report
    for finding in report.findings:
        settings = settings | keywords(finding.fix.removeprefix("Pass ").removesuffix("."))
    assert run(make, function(LR, **settings), PAIR).ok, report
