"""Both frameworks against live torch.optim, optimi and Optax, and proof that this can fail."""

import dataclasses

import optax
import optimi
import pytest
import torch

import optx
from optx.parity.adapters.torch_precision import in_float64
from parity_tests.support import contract, torch_paths
from parity_tests.support.twins import MATRICES, SMALL, recipe_for

STEPS = 12
KINDS = ("ordinary", "zero", "tiny", "spiky")


def stock(recipe):
    """The recipe, written the usual torch way."""
    algorithm, peak = recipe.groups[0].algorithm, recipe.schedule.peak

    def make(model):
        def groups(keep):
            named = [(n, p) for n, p in model.named_parameters() if keep(n)]
            decay = recipe.groups[0].weight_decay
            return [{"params": [p], "weight_decay": decay * (p.ndim >= 2)} for _, p in named]

        if isinstance(algorithm, optx.Muon):
            settings = {"nesterov": algorithm.nesterov, "adjust_lr_fn": algorithm.adjust_lr}
            optimizers = [
                torch.optim.Muon(groups(lambda n: n in MATRICES), peak, **settings),
                torch.optim.AdamW(groups(lambda n: n not in MATRICES), peak),
            ]
        elif isinstance(algorithm, optx.StableAdamW):
            decoupled = algorithm.decays_by_schedule
            optimizers = [optimi.StableAdamW(groups(bool), peak, decouple_lr=decoupled)]
        else:
            optimizers = [torch.optim.AdamW(groups(bool), peak)]
        schedulers = [
            torch.optim.lr_scheduler.LambdaLR(o, lambda s: recipe.schedule(s) / peak)
            for o in optimizers
        ]

        class Clip:
            def step(self):
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)

        return [Clip(), *optimizers, *schedulers]

    return make


@pytest.mark.filterwarnings("ignore:You are using weight_decay")
@pytest.mark.parametrize(
    ("algorithm", "products"),
    [
        (optx.AdamW(), "float32"),
        (optx.StableAdamW(), "float32"),
        (optx.StableAdamW(decay_by="schedule"), "bfloat16"),
        (optx.Muon(), "float32"),
        (optx.Muon(), "bfloat16"),
        (optx.Muon(nesterov=False, adjust_lr="match_rms_adamw"), "bfloat16"),
    ],
    ids=str,
    indirect=["products"],
)
def test_against_torch_and_optimi(algorithm, products):
    recipe = recipe_for(algorithm)
    in_jax = {dtype: SMALL.jax_runner(recipe, dtype) for dtype in ("float64", "float32")}
    for gradients in (SMALL.gradients(STEPS, kind) for kind in KINDS):
        with in_float64():
            expected = SMALL.run_torch(stock(recipe), gradients)
        for dtype, run_jax in in_jax.items():
            SMALL.assert_close(SMALL.run_torch(recipe, gradients, dtype), expected, STEPS, dtype)
            SMALL.assert_close(run_jax(gradients), expected, STEPS, dtype)


@pytest.mark.filterwarnings("ignore:You are using weight_decay", "error:compiling the step failed")
@pytest.mark.parametrize(
    "path", [*torch_paths.PATHS, pytest.param("compiled", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.StableAdamW(), optx.Muon()], ids=str)
def test_every_torch_path_against_torch_and_optimi(algorithm, path, monkeypatch):
    recipe = recipe_for(algorithm)
    torch_paths.take(path, monkeypatch)
    for gradients in (SMALL.gradients(STEPS, kind) for kind in KINDS):
        with in_float64():
            expected = SMALL.run_torch(stock(recipe), gradients)
        SMALL.assert_close(SMALL.run_torch(recipe, gradients), expected, STEPS)


def test_against_torchs_muon_in_bfloat16():
    recipe, gradients = recipe_for(optx.Muon()), SMALL.gradients(STEPS)
    expected = SMALL.run_torch(stock(recipe), gradients, "float32")
    got = SMALL.run_torch(recipe, gradients, "float32")
    SMALL.assert_close(got, expected, STEPS, "float32", MATRICES)


@pytest.mark.parametrize("kind", KINDS)
def test_against_optax(kind):
    recipe = optx.presets.echo(
        learning_rate=0.01, num_steps=40, weight_decay=0.1, clip_by_global_norm=1.0
    )
    adamw = optax.adamw(recipe.schedule, weight_decay=0.1, mask=optx.wd_mask)
    gradients = SMALL.gradients(STEPS, kind)
    expected = SMALL.run_jax(optax.chain(optax.clip_by_global_norm(1.0), adamw), gradients)
    SMALL.assert_close(SMALL.run_jax(recipe, gradients), expected, STEPS)
    SMALL.assert_close(SMALL.run_torch(recipe, gradients), expected, STEPS)


class EpsInsideTheRoot(optx.AdamW):
    def update(self, ops, g, state, p, h):
        _, new = super().update(ops, g, state, p, h)
        first, second = h.bias_correction["b1"], h.bias_correction["b2"]
        return new["mu"] / first / ops.sqrt(new["nu"] / second + h.eps), new


class DecayAfterTheStep(optx.AdamW):
    def step(self, ops, g, state, p, h):
        direction, new = self.update(ops, g, state, p, h)
        return (p - h.lr * direction) * (1 - h.lr * h.weight_decay) - p, new


class UntransposedFactor(optx.Muon):
    def factor(self, rows, cols):
        return super().factor(cols, rows)


ADAMW, MUON = recipe_for(optx.AdamW()), recipe_for(optx.Muon())
LATE = optx.schedules.from_values(ADAMW.schedule.curve(41)[1:])
FAULTS = {
    "eps inside the root": (ADAMW, EpsInsideTheRoot),
    "schedule off by one": (ADAMW, dataclasses.replace(ADAMW, schedule=LATE)),
    "decay after the step": (ADAMW, DecayAfterTheStep),
    "untransposed Muon factor": (MUON, UntransposedFactor),
    "decayed bias": (ADAMW, dataclasses.replace(ADAMW, decay=ADAMW.decay | optx.Key("bias"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, register):
    right, wrong = FAULTS[fault]
    if isinstance(wrong, type):  # A subclass must get its own mathematics, and no stock kernel.
        wrong = recipe_for(register(wrong)())
    gradients = SMALL.gradients(STEPS, "tiny" if "eps" in fault else "ordinary")
    with in_float64():
        expected = SMALL.run_torch(stock(right), gradients)
    for got in (SMALL.run_jax(wrong, gradients), SMALL.run_torch(wrong, gradients, "float32")):
        assert max(SMALL.errors(got, expected, STEPS, "float32").values()) > contract.FLOAT32
        with pytest.raises(AssertionError):
            SMALL.assert_close(got, expected, STEPS)
