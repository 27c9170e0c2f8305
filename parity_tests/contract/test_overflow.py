"""A gradient element whose square overflows float32 harms no other element."""

import numpy as np
import optimi
import pytest
import torch

import optx
from parity_tests.support import torch_paths
from parity_tests.support.twins import Twins

STEPS = 4
TWINS = Twins.random({"a.weight": ("linear", (5, 12)), "b.weight": ("linear", (5, 12))})
RECIPE = optx.Recipe(
    [optx.Group(optx.StableAdamW(), weight_decay=0.1)], optx.schedules.constant(0.01)
)


@pytest.mark.parametrize("path", ["jax", *torch_paths.PATHS, "function"])
def test_stable_adamw_stays_finite_as_optimi_does(path, monkeypatch):
    gradients = TWINS.gradients(STEPS, "spiky")
    gradients[1]["a.weight"][0, 0] = 1e30
    expected = TWINS.run_torch(
        lambda m: optimi.StableAdamW(m.parameters(), 0.01, weight_decay=0.1, triton=False),
        gradients,
        "float32",
    )
    kernel, calls = torch._fused_adamw_, []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: calls.append(kernel(*a, **k)))
    torch_paths.take(path, monkeypatch)
    if path == "function":
        torch_paths.call_the_function_itself(monkeypatch)
    got = (TWINS.run_jax if path == "jax" else TWINS.run_torch)(RECIPE, gradients, "float32")
    assert bool(calls) == (path == "host")
    assert all(np.isfinite(x).all() for x in got.values())
    TWINS.assert_close(got, expected, STEPS, "float32")
