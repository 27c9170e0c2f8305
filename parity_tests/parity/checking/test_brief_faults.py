"""Faults that last one step, under rules that show them only in a few elements."""

import jax.numpy as jnp
import optax
import optimi
import pytest
import torch

from optx.parity import check
from optx.parity.checking import trial
from parity_tests.support.twins import Twins

TWINS = Twins.random({"layer.weight": ("linear", (3, 4)), "layer.bias": ("linear", (3,))})
STEPS = 40


def run(make, tx):
    return check(TWINS.model("float32"), make, TWINS.tree("float32"), tx, total_steps=STEPS)


def torch_lion(model):
    return optimi.Lion(model.parameters(), 1e-3)


LION = optax.lion(1e-3, weight_decay=0.0)


@pytest.mark.parametrize("step", [17, 28, STEPS - 1])
def test_lion_with_a_small_tensors_gradient_doubled_once(step):
    double = optax.scale_by_schedule(lambda count: jnp.where(count == step, 2.0, 1.0))
    tx = optax.chain(optax.masked(double, {"layer": {"kernel": False, "bias": True}}), LION)
    report = run(torch_lion, tx)
    assert (report.verdict, report.first_step) == ("different", step)
    assert {name for f in report.findings for name in f.parameters} == {"layer.bias"}


@pytest.mark.slow
@pytest.mark.parametrize("step", [17, STEPS - 1])
def test_adamax_with_a_smaller_epsilon_once(step):
    tx = optax.inject_hyperparams(optax.adamax)(
        1e-3, b2=0.99, eps=lambda count: jnp.where(count == step, 1e-10, 1e-8)
    )
    report = run(lambda model: torch.optim.Adamax(model.parameters(), 1e-3, (0.9, 0.99)), tx)
    assert (report.verdict, report.first_step) == ("different", step)
    assert "clipping" not in {finding.cause for finding in report.findings}


def test_a_run_too_long_to_repeat_enough_says_what_it_could_miss(monkeypatch):
    def says_so(report):
        assert report.verdict == "same"
        return any("could be missed on" in note and "layer.bias" in note for note in report.notes)

    assert not says_so(run(torch_lion, LION))
    monkeypatch.setattr(trial, "_MOST_UPDATES", 4 * STEPS)  # As little as a long run gets.
    assert says_so(run(torch_lion, LION))
    adam = run(lambda model: torch.optim.Adam(model.parameters()), optax.adam(1e-3))
    assert not says_so(adam)
