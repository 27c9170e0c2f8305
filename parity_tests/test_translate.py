"""Reading a torch set-up as a recipe."""

import numpy as np
import optimi
import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import optx
import optx_torch
from optx.parity import recipe_from_torch
from optx.parity.adapters.torch_precision import in_float64
from optx.parity.adapters.user_code import as_list
from parity_tests import ports
from parity_tests.drawn_ports import Counting
from parity_tests.ports import LR, groups, scheduled
from parity_tests.twins import SMALL, preset, weights


def two_rates(model):
    first, second = groups(model)
    return AdamW([first, second | {"lr": LR / 4, "betas": (0.8, 0.9)}], LR, fused=True)


def warm_then_step(optimizer):
    phases = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5),
        lr_scheduler.StepLR(optimizer, 7),
    ]
    return lr_scheduler.SequentialLR(optimizer, phases, [5])


def muon_and_adamw(model):
    optimizers = ports.torch_muon(nesterov=True, adjust_lr_fn="match_rms_adamw")(model)
    return optimizers, [lr_scheduler.CosineAnnealingLR(o, 30) for o in optimizers]


SETUPS = {
    "AdamW and transformers": ports.hf_cosine(5, 30),
    "two rates": scheduled(warm_then_step, two_rates),
    "Adam without L2, in part": lambda m: Adam(m.up.parameters(), LR),
    "a frozen embedding": ports.with_frozen_embedding,
    "Muon and AdamW": muon_and_adamw,
    "StableAdamW by the schedule": scheduled(
        lambda o: lr_scheduler.LinearLR(o, 0.1, 0.5),
        lambda m: optimi.StableAdamW(
            m.parameters(), LR, weight_decay=1e-4, decouple_lr=True, max_lr=2 * LR
        ),
    ),
    "a function of the step": scheduled(ports.rate_function),
    "a home-made scheduler": scheduled(ports.HomeMadeScheduler),
    "ours": lambda m: optx_torch.build(preset("modernbert_decoupled_stableadamw"), m),
    "ours with clipping": lambda m: optx_torch.build(preset("tinyworlds_muon"), m),
}


def as_steppers(made):
    return [Counting(part) if callable(part) else part for part in as_list(made)]


@pytest.mark.parametrize("name", SETUPS)
def test_the_recipe_makes_the_same_run(name):
    model, gradients = SMALL.model(), SMALL.gradients(30, "spiky")
    recipe = recipe_from_torch(model, SETUPS[name], total_steps=30)
    np.testing.assert_equal(weights(model), SMALL.values)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    with in_float64():
        expected = SMALL.run_torch(lambda m: as_steppers(SETUPS[name](m)), gradients)
    SMALL.assert_close(
        SMALL.run_jax(optx.Recipe.from_dict(recipe.to_dict()), gradients), expected, 30
    )


def test_clipping_in_the_loop_and_a_model_without_weights():
    recipe = recipe_from_torch(SMALL.model(device="meta"), ports.torch_adamw, clip_norm=0.5)
    assert (recipe.clip_norm, recipe.clip_eps, recipe.schedule(10**6)) == (0.5, 1e-6, LR)


class SecretlyDoubled(AdamW):
    def step(self):
        super().step()
        super().step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: Adam(m.parameters(), weight_decay=0.1), "L2"),
        (lambda m: AdamW(m.parameters(), amsgrad=True), "amsgrad"),
        (lambda m: SGD(m.parameters()), "no algorithm for SGD"),
        (lambda m: optimi.AdamW(m.parameters(), LR), "no algorithm for AdamW"),
        (scheduled(lr_scheduler.ReduceLROnPlateau), "ReduceLROnPlateau"),
        (scheduled(lambda o: lr_scheduler.OneCycleLR(o, LR, 30)), "cycling betas"),
        (
            scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 1e-4), two_rates),
            "not a multiple",
        ),
        (lambda m: SecretlyDoubled(m.parameters()), "settings do not show"),
    ],
)
def test_what_a_recipe_cannot_say_is_refused(make, message):
    with pytest.raises(optx.OptxError, match=message):
        recipe_from_torch(SMALL.model(), make, total_steps=30)


def test_a_foreign_scheduler_needs_the_runs_length():
    with pytest.raises(optx.OptxError, match="total_steps"):
        recipe_from_torch(torch.nn.Linear(2, 2), ports.hf_cosine(1, 9))
