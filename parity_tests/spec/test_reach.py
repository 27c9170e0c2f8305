"""What an algorithm needs of a tensor is found from its function, and never underrated."""

import contextlib
import math

import numpy as np
import pytest

import optx
from optx.spec.algorithms import ALGORITHMS, reach
from parity_tests.support.twins import SMALL, recipe_for


def rule(direction, state=lambda shape: {}):
    class Rule(optx.Algorithm):
        def state(self, shape):
            return state(shape)

        def update(self, ops, g, state, p, h):
            return direction(ops, g, p, h), state

    return Rule


def with_the_error_caught(ops, g, p, h):
    with contextlib.suppress(Exception):
        return g / len(g)
    return g


RULES = {
    "elements": [
        lambda ops, g, p, h: ops.sign(g) * abs(p) ** 0.5,
        lambda ops, g, p, h: ops.where((h.t % 2 == 0) & (g > 0), g, -ops.exp(p)),
        lambda ops, g, p, h: np.float32(2) * ops.maximum(g, math.sqrt(2)),
    ],
    "means": [
        lambda ops, g, p, h: g * ops.norm(p) / (ops.norm(g) + 1e-3),
        lambda ops, g, p, h: g - ops.mean(g) + ops.sum(g * p),
        lambda ops, g, p, h: g / ops.rms(g) if h.cautious else g,
    ],
    "anything": [
        lambda ops, g, p, h: g - g[0],
        lambda ops, g, p, h: g[::-1],
        lambda ops, g, p, h: g - g.mean(),
        lambda ops, g, p, h: g / g.shape[0],
        lambda ops, g, p, h: g if getattr(g, "ndim", 0) < 2 else 2 * g,
        lambda ops, g, p, h: g if h.t < 100 else g - ops.mean(g),
        lambda ops, g, p, h: g - ops.mean(g) if h.t in {5, 10} else g,
        lambda ops, g, p, h: g - ops.mean(g) if isinstance(g, np.ndarray) else g,
        lambda ops, g, p, h: g - ops.mean(g, 0),
        lambda ops, g, p, h: g / ops.max(abs(g)),
        lambda ops, g, p, h: g / ops.rms(g - ops.mean(g)),
        lambda ops, g, p, h: g * np.arange(6),
        lambda ops, g, p, h: np.cumsum(g),
        lambda ops, g, p, h: ops.matmul(g, p),
        lambda ops, g, p, h: ops.orthogonalize(g),
        lambda ops, g, p, h: ops.mean(g),
        with_the_error_caught,
    ],
}


@pytest.mark.parametrize(
    ("expected", "direction"), [(name, x) for name, rules in RULES.items() for x in rules]
)
def test_the_reach_of_ones_own_rule(expected, direction):
    assert reach(rule(direction)()) == expected


@pytest.mark.parametrize(
    "state",
    [
        lambda shape: {"total": optx.Slot((1,))},
        lambda shape: {"mu": optx.Slot()} if len(shape) > 1 else {},
        lambda shape: {"mu": optx.Slot()} if shape != () else {},
        lambda shape: {"mu": optx.Slot(start=1 / math.prod(shape))},
    ],
)
def test_state_that_depends_on_the_shape_needs_the_whole_tensor(state):
    assert reach(rule(lambda ops, g, p, h: g, state)()) == "anything"


def test_the_reach_of_our_own_algorithms():
    expected = dict.fromkeys(("Frozen", "AdamW", "AlgoPerfNAdamW", "SGD", "Lion"), "elements")
    expected |= dict.fromkeys(("StableAdamW", "AdamWScale", "Lamb", "ScheduleFreeAdamW"), "means")
    expected |= {"RMSprop": "elements", "AdEMAMix": "elements", "SOAP": "anything"}
    expected |= {"Muon": "matrix", "Adafactor": "anything"}
    assert {name: reach(ALGORITHMS[name]()) for name in expected} == expected


@pytest.mark.parametrize("direction", [RULES["elements"][1], *RULES["means"][:2]])
def test_a_fast_path_gives_what_whole_tensors_give(direction, register):
    def on_whole_tensors(ops, g, p, h):
        return direction(ops, g, p, h).reshape(g.shape)

    quick, whole = rule(direction), type("Whole", (rule(on_whole_tensors),), {})
    gradients = SMALL.gradients(3)
    expected = SMALL.run_torch(recipe_for(register(whole)()), gradients)
    recipe = recipe_for(register(quick)())
    for run in (SMALL.run_jax, SMALL.run_torch):
        SMALL.assert_close(run(recipe, gradients), expected, 3)
