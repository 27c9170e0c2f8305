"""Reading a torch set-up as a recipe."""

import numpy as np
import optimi
import pytest
import torch
import transformers
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import optx
import optx_torch
from examples.normuon import NorMuon
from optx.parity import recipe_from_torch
from optx.parity.adapters.torch_precision import in_float64
from optx.parity.adapters.user_code import as_list
from parity_tests.support import home_made, ports
from parity_tests.support.drawn_ports import Counting
from parity_tests.support.ports import LR, groups, scheduled
from parity_tests.support.twins import SMALL, preset, weights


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


def with_function(edit):
    def make(model):
        optimizer = SGD(model.parameters(), LR, momentum=0.9, nesterov=True, weight_decay=0.1)
        return optimizer, lambda step: edit(optimizer.param_groups[0], step)

    return make


def warming_up(group, step):
    group.update(nesterov=False, momentum=min(0.1 * step, 0.9), weight_decay=0.1 * (1 - step / 30))


def unfreezing(model):
    optimizer = AdamW(model.parameters(), LR)
    return optimizer, lambda step: model.up.requires_grad_(step >= 6)


def our_open_recipe(model):
    ramp = optx.schedules.linear(0.8, 0.95, total_steps=10)
    own = optx.Group(
        NorMuon(b1=ramp),
        where=optx.Name("up.weight"),
        schedule=optx.schedules.wsd(LR, total_steps=30, decay_steps=9),
        weight_decay=optx.schedules.linear(0.2, 0.0, total_steps=30),
        cautious_decay=True,
    )
    late = optx.Group(optx.Lamb(), where=optx.Ndim(min=2), start_step=4, lr_scale=0.5)
    rate = optx.schedules.warmup_cosine(LR, total_steps=30, warmup_steps=3)
    return optx_torch.build(optx.Recipe([own, late, optx.Group(optx.Lion())], rate), model)


def of_several_libraries(model):
    return [
        Adam(model.embed.parameters(), LR, weight_decay=0.1),
        optimi.Lion(model.up.parameters(), LR, weight_decay=1e-4, decouple_lr=True),
        optimi.AdamW(model.mix.parameters(), LR),
        optimi.SGD(model.norm.parameters(), LR, momentum=0.9, weight_decay=0.1, decouple_wd=True),
        transformers.Adafactor(model.down.parameters(), beta1=0.9, weight_decay=0.1),
    ]


def two_of_their_own(model):
    return [
        home_made.LookingAhead(model.up.parameters(), LR, weight_decay=0.1),
        home_made.Trusting([model.mix.weight, model.down.weight], LR, weight_decay=0.1),
        home_made.DecayingByTheSchedule(model.embed.parameters(), LR, weight_decay=1e-3),
    ]


SETUPS = {
    "several libraries": of_several_libraries,
    "home-made optimizers": two_of_their_own,
    "cycling betas": scheduled(lambda o: lr_scheduler.OneCycleLR(o, LR, 30)),
    "a curve per group": scheduled(
        lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 1e-4), two_rates
    ),
    "momentum and decay by a function": with_function(warming_up),
    "unfreezing": unfreezing,
    "ours with curves of its own": our_open_recipe,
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


@pytest.mark.slow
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


def test_our_own_curves_need_no_length_and_stay_formulas():
    recipe = recipe_from_torch(SMALL.model(), our_open_recipe)
    original = our_open_recipe(SMALL.model())[0].recipe
    assert optx_torch.explain(recipe, SMALL.model()) == optx_torch.explain(original, SMALL.model())


def test_clipping_in_the_loop_and_a_model_without_weights():
    recipe = recipe_from_torch(SMALL.model(device="meta"), ports.torch_adamw, torch_clip_norm=0.5)
    assert (recipe.clip_norm, recipe.clip_eps, recipe.schedule(10**6)) == (0.5, 1e-6, LR)


class SecretlyDoubled(AdamW):
    def step(self):
        super().step()
        super().step()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: AdamW(m.parameters(), amsgrad=True), "amsgrad"),
        (lambda m: torch.optim.NAdam(m.parameters()), "no algorithm for NAdam"),
        (lambda m: torch.optim.Adafactor(m.parameters()), "no algorithm for Adafactor"),
        (lambda m: optimi.RAdam(m.parameters(), LR), "no algorithm for RAdam"),
        (scheduled(lr_scheduler.ReduceLROnPlateau), "ReduceLROnPlateau"),
        (with_function(lambda g, step: g.update(momentum=step / 40)), "momentum is 0 at step 0"),
        (with_function(lambda g, step: g.update(nesterov=step < 7)), "nesterov changes at step 7"),
        (
            with_function(lambda g, step: g["params"][0].requires_grad_(step < 9)),
            "frozen at step 9",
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
