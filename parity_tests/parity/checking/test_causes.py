"""The check names causes by fitting the registered algorithms' own functions."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import pytorch_optimizer
import schedulefree
import torch
import transformers

import optx
import optx_torch
from examples.normuon import NorMuon
from parity_tests.support.ports import LR, WD, adamw, chain, mask, torch_adamw, with_settings
from parity_tests.support.reports import PAIR, keywords, run
from parity_tests.support.twins import REGISTERED, Twins


def recipe(algorithm, **options):
    where = optx.Ndim(min=algorithm.min_ndim)
    groups = [optx.Group(algorithm, where=where, **{"weight_decay": WD, **options})]
    return optx.Recipe([*groups, optx.Group(optx.SGD())], optx.schedules.constant(LR))


def named(in_torch, in_jax, **options):
    report = run(lambda m: optx_torch.build(in_torch, m), optx.build(in_jax), PAIR, **options)
    return [(f.cause, f.torch_value, f.jax_value) for f in report.findings]


@pytest.mark.slow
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
        (optx.NorMuon(), optx.NorMuon(b2=0.9), ("betas", 0.95, 0.9)),
        (optx.RMSprop(), optx.RMSprop(centered=True), ("algorithm", False, True)),
        (optx.AdEMAMix(), optx.AdEMAMix(alpha=8), ("algorithm", 5.0, 8.0)),
        (optx.ScheduleFreeAdamW(), optx.ScheduleFreeAdamW(0.95), ("betas", 0.9, 0.95)),
        (optx.SOAP(), optx.SOAP(precondition_every=5), ("algorithm", 10, 5)),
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


def test_a_registered_algorithm_that_cannot_take_a_tensor_is_passed_over(register):
    @register
    class OnlyMatrices(optx.Algorithm):
        def state(self, shape):
            return {"rows": optx.Slot((shape[0], shape[1]))}

        def update(self, ops, g, state, p, h):
            return g, state

    report = run(lambda m: torch.optim.Adagrad(m.parameters(), LR), optax.sgd(LR), PAIR)
    assert [(f.torch_value, f.jax_value) for f in report.findings] == [("Adagrad", "SGD")]


def transformers_adafactor(model):
    settings = {"relative_step": False, "scale_parameter": False}
    return transformers.optimization.Adafactor(model.parameters(), LR, **settings)


def torchs_adafactor(model):
    return torch.optim.Adafactor(model.parameters(), LR)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings", "causes"),
    [
        (torchs_adafactor, {}, ["algorithm"]),
        (
            torchs_adafactor,
            {"form": "transformers", "multiply_by_parameter_scale": False},
            ["algorithm"],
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
    function = optx.adafactor if "form" in settings else function
    assert run(make, function(LR, **settings), PAIR).ok, report


def schedule_free(model):
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), LR, warmup_steps=10)
    optimizer.train()
    return optimizer


@pytest.mark.slow
def test_the_two_schedule_frees_part_under_a_warm_up():
    report = run(schedule_free, optax.contrib.schedule_free_adamw(LR, 10), PAIR, total_steps=40)
    (finding,) = report.findings
    assert (finding.cause, finding.jax_value) == ("algorithm", "Optax's schedule-free AdamW")
    assert "Use optx.schedule_free_adamw" in finding.fix
    rate = optx.schedules.from_values([LR * step / 10 for step in range(1, 11)])
    assert run(schedule_free, optx.schedule_free_adamw(rate), PAIR, total_steps=40).ok


@pytest.mark.slow
def test_the_published_soap_is_named():
    def make(model):
        return pytorch_optimizer.SOAP(model.parameters(), LR)

    (finding,) = run(make, optx.soap(LR, weight_decay=0.01), PAIR).findings
    assert (finding.cause, finding.parameters) == ("algorithm", ("up.weight",))
    assert "optx.SOAP on both sides" in finding.fix


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SOAP", "ScheduleFreeAdamW", "NorMuon", "torch's Adafactor"])
def test_a_newer_algorithm_on_both_sides_is_the_same(name):
    own = recipe(REGISTERED[name])
    assert run(lambda m: optx_torch.build(own, m), optx.build(own), PAIR, total_steps=210).ok


def values(make, tx, twins=PAIR, total_steps=24):
    report = run(make, tx, twins, total_steps=total_steps)
    return [(f.cause, f.torch_value, f.jax_value) for f in report.findings]


def swinging(step):
    return 0.9 + 0.05 * jnp.cos(step / 3)


def hidden_b1(b1, **settings):
    """Adam with a schedule of b1 that its state does not show."""

    def update(grads, state, params):
        return adamw(b1=b1(state[0].count), **settings).update(grads, state, params)

    return optax.GradientTransformation(adamw().init, update)


SWINGING = with_settings(lambda step: {"betas": (0.9 + 0.05 * np.cos(step / 3), 0.999)})
INJECTED = optax.inject_hyperparams(optax.adamw, "mask")(LR, swinging, weight_decay=WD, mask=mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "tx", "expected"),
    [
        (torch_adamw, INJECTED, ("betas", 0.9, 0.95)),
        (torch_adamw, optax.MultiSteps(INJECTED, 2), ("betas", 0.9, 0.95)),
        (SWINGING, hidden_b1(swinging, eps=1e-6), ("epsilon", 1e-8, 1e-6)),
        (torch_adamw, hidden_b1(lambda t: jnp.where(t < 3, 0.9, 0.8)), ("betas", 0.9, 0.8)),
        (torch_adamw, hidden_b1(swinging), ("betas", None, None)),
    ],
    ids=["injected", "accumulated", "as in torch", "an early jump", "not to be told"],
)
def test_a_beta_that_changes_from_the_start_is_given_only_values_that_it_has(make, tx, expected):
    assert values(make, tx) == [expected]


def test_what_a_group_shows_counts_only_if_the_updates_confirm_it():
    class IgnoresItsBetas(torch.optim.AdamW):
        def step(self):
            self.param_groups[0]["betas"] = (0.8, 0.999)
            super().step()
            self.param_groups[0]["betas"] = (0.9, 0.999)

    found = values(lambda m: IgnoresItsBetas(m.parameters(), weight_decay=0), optax.adam(1e-3))
    assert found == [("betas", 0.8, 0.9)]


@pytest.mark.parametrize(
    ("optimizer", "tx"), [(torch.optim.SGD, optax.sgd(LR)), (torch.optim.Adam, optax.adam(LR))]
)
def test_a_gradient_hook_is_not_taken_for_another_rate_or_epsilon(optimizer, tx):
    def make(model):
        model.up.weight.register_hook(lambda g: 0.1 * g)
        return optimizer(model.parameters(), LR)

    assert values(make, tx) == [("algorithm", 0.1, 1.0)]


def halved_later(step):
    return LR * jnp.where(step < 20, 1, 0.5)


@pytest.mark.slow
def test_a_rule_that_nothing_fits_still_gets_its_rate_and_its_decay():
    def make(model):
        return torch.optim.Adadelta(model.parameters(), LR)

    assert values(make, optax.adadelta(halved_later)) == [("learning_rate", LR, LR / 2)]
    decayed = chain(optax.scale_by_adadelta(), optax.add_decayed_weights(WD), optax.scale(-LR))
    assert values(make, decayed) == [("weight_decay", 0, WD)]


def test_a_single_element_tells_a_late_rate_from_a_late_beta():
    one = Twins({"w": "bare"}, {"w": np.ones(1)})
    assert values(torch_adamw, adamw(halved_later), one) == [("learning_rate", LR, LR / 2)]
    later = hidden_b1(lambda step: jnp.where(step < 18, 0.9, 0.8))
    assert values(torch_adamw, later, one) == [("betas", 0.9, 0.8)]


def test_groups_with_other_rates_are_not_given_one_schedule():
    def make(model):
        groups = [{"params": [model.up.weight]}, {"params": [model.up.bias], "lr": 2 * LR}]
        return torch.optim.Adam(groups, LR)

    (finding,) = run(make, optax.adam(LR), PAIR, total_steps=24).findings
    assert (finding.parameters, finding.torch_value, finding.jax_value) == (("up.bias",), 0.006, LR)
    assert "The peak on up.bias is 0.006 in torch and 0.003 in JAX" in finding.message


@pytest.mark.parametrize("nesterov", [False, True])
def test_a_decay_after_sgds_momentum_is_named_decoupled_and_keeps_its_value(nesterov):
    def make(model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=nesterov)

    links = optax.trace(0.9, nesterov), optax.add_decayed_weights(5e-4)
    (finding,) = run(make, optax.chain(*links, optax.scale(-0.1)), PAIR, total_steps=40).findings
    assert finding.torch_value == "L2, added to the gradient (0.0005)"
    assert finding.jax_value == "decoupled (0.0005)"
    assert run(make, optax.chain(*links[::-1], optax.scale(-0.1)), PAIR).ok


@pytest.mark.parametrize("limit", [None, 1.0])
def test_micro_batches_that_are_summed_are_not_taken_for_another_epsilon_or_limit(limit):
    def report(*, use_grad_mean):
        inner = optax.chain(optax.clip_by_global_norm(limit or 1e30), optax.adam(1e-2))
        tx = optax.MultiSteps(inner, 4, use_grad_mean=use_grad_mean)
        make = lambda model: torch.optim.Adam(model.parameters(), 1e-2)  # noqa: E731
        return run(make, tx, PAIR, torch_clip_norm=limit)

    (finding,) = report(use_grad_mean=False).findings
    assert (finding.cause, finding.jax_value) == ("accumulation", "sum")
    assert report(use_grad_mean=True).ok


def test_a_decay_that_ignores_the_rate_keeps_its_value_beside_an_l2_decay():
    rate = optx.schedules.warmup_cosine(0.1, total_steps=30)

    def make(model):
        optimizer = torch.optim.SGD(model.parameters(), 1.0, 0.9, weight_decay=5e-4)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    tx = optax.chain(optax.sgd(rate, 0.9), optax.add_decayed_weights(-1e-4))
    (finding,) = run(make, tx, PAIR, total_steps=30).findings
    assert finding.jax_value == "decoupled (0.0001 at each step, whatever the rate)"
    assert finding.fix == (
        "Put optax.add_decayed_weights(0.0005) before the moments. "
        "Remove the decay that JAX has now."
    )


@pytest.mark.slow
def test_an_l2_decay_that_is_normalised_is_not_given_as_a_decoupled_one():
    def make(model):
        return torch.optim.Adam(model.parameters(), LR, weight_decay=0.01)

    both = chain(optax.add_decayed_weights(0.01), optax.adamw(LR, weight_decay=0.01))
    (finding,) = run(make, both, PAIR, total_steps=20).findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == ("unexplained", None, None)
    assert "decay" in finding.fix


def test_adagrads_own_decay_of_the_rate_is_torchs_rate():
    def make(model):
        return torch.optim.Adagrad(model.parameters(), 0.01, 0.1, 0, 0.1, eps=0)

    (finding,) = run(make, optax.adagrad(0.01, eps=0.0), PAIR, total_steps=31).findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == (
        "learning_rate",
        0.0025,
        0.01,
    )


@pytest.mark.parametrize("maximize", [False, True])
def test_an_update_with_the_wrong_sign_is_mended_by_negating_it(maximize):
    def make(model):
        return torch.optim.AdamW(model.parameters(), LR, weight_decay=WD, maximize=maximize)

    tx = optax.adamw(LR if maximize else -LR, weight_decay=WD)
    (finding,) = run(make, tx, PAIR, total_steps=20).findings
    assert "opposite sign" in finding.message
    assert finding.fix.startswith("Put optax.scale(-1) last")
    mended = chain(optax.scale(-1), tx) if maximize else chain(tx, optax.scale(-1))
    assert run(make, mended, PAIR, total_steps=20).ok
