"""Reading a torch set-up as a recipe."""

import numpy as np
import optimi
import pytest
import schedulefree
import torch
import transformers
from torch import nn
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
from parity_tests.support.twins import Twins, preset, weights

# The check repeats its runs on a tensor of fewer than 256 elements, if the rule has a threshold.
MODEL = Twins.random(
    {
        "embed.weight": ("embedding", (16, 16)),
        "up.weight": ("linear", (32, 8)),
        "up.bias": ("linear", (256,)),
        "mix.weight": ("linear", (16, 16)),
        "down.weight": ("linear", (8, 32)),
        "norm.weight": ("norm", (256,)),
    }
)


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
    recipe = optx.Recipe([own, late, optx.Group(optx.AdamW())], rate, clip_norm=1.0)
    optimizer, scheduler = optx_torch.build(recipe, model)
    optimizer.param_groups[-1]["eps"] = 1e-3
    return optimizer, scheduler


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
    "ours, edited, with curves of its own": our_open_recipe,
    "transformers, and a frozen embedding": scheduled(
        lambda o: transformers.get_cosine_schedule_with_warmup(o, 5, 30),
        ports.with_frozen_embedding,
    ),
    "two rates": scheduled(warm_then_step, two_rates),
    "Muon and AdamW": muon_and_adamw,
    "StableAdamW by the schedule": scheduled(
        lambda o: lr_scheduler.LinearLR(o, 0.1, 0.5),
        lambda m: optimi.StableAdamW(
            m.parameters(), LR, weight_decay=1e-4, decouple_lr=True, max_lr=2 * LR
        ),
    ),
    "a home-made scheduler, and Adam on a part": scheduled(
        ports.HomeMadeScheduler, lambda m: Adam(m.up.parameters(), LR)
    ),
}


def as_steppers(made):
    return [Counting(part) if callable(part) else part for part in as_list(made)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_the_recipe_makes_the_same_run(name):
    model, gradients = MODEL.model(), MODEL.gradients(30, "spiky")
    recipe = recipe_from_torch(model, SETUPS[name], total_steps=30)
    np.testing.assert_equal(weights(model), MODEL.values)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    with in_float64():
        expected = MODEL.run_torch(lambda m: as_steppers(SETUPS[name](m)), gradients)
    MODEL.assert_close(
        MODEL.run_jax(optx.Recipe.from_dict(recipe.to_dict()), gradients), expected, 30
    )


def test_our_own_recipe_needs_no_length_and_comes_back_whole():
    recipe = preset("modernbert_decoupled_stableadamw")
    assert (
        recipe_from_torch(nn.Linear(16, 16, False), lambda m: optx_torch.build(recipe, m)) == recipe
    )


def test_clipping_in_the_loop_and_a_model_without_weights():
    recipe = recipe_from_torch(
        nn.Linear(2, 2, device="meta"), ports.torch_adamw, torch_clip_norm=0.5
    )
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
        (lambda m: torch.optim.Adagrad(m.parameters()), "no algorithm for Adagrad"),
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
        recipe_from_torch(nn.Embedding(16, 16), make, total_steps=12)


@pytest.mark.parametrize(
    "make",
    [
        scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda step: 1.0)),
        scheduled(lambda o: lr_scheduler.StepLR(o, 30)),
        with_function(warming_up),
        lambda m: home_made.LookingAhead(m.parameters(), LR),
    ],
    ids=range(4),
)
def test_a_set_up_that_may_change_needs_the_runs_length(make):
    with pytest.raises(optx.OptxError, match="pass total_steps"):
        recipe_from_torch(torch.nn.Linear(2, 2), make)


def test_a_scheduler_that_knows_the_length_gives_it():
    make = scheduled(lambda o: lr_scheduler.OneCycleLR(o, LR, 20, cycle_momentum=False))
    assert recipe_from_torch(torch.nn.Linear(2, 2), make).schedule.total_steps == 20


def test_our_own_groups_are_read_as_they_were_edited():
    rate = optx.schedules.cosine_restarts(LR, total_steps=20, period=6)

    def make(model):
        optimizer, _ = optx_torch.build(optx.Recipe([optx.Group(optx.AdamW())], rate), model)
        optimizer.param_groups[0]["eps"] = 1e-5
        return optimizer

    expected = optx.Recipe([optx.Group(optx.AdamW(eps=1e-5))], rate)
    assert recipe_from_torch(torch.nn.Linear(2, 2), make) == expected


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("optimizer", "kahan"), [(optimi.AdamW, True), (AdamW, False)])
def test_whether_an_optimizer_compensates_is_read(optimizer, kahan):
    model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    assert recipe_from_torch(model, lambda m: optimizer(m.parameters(), LR)).kahan is kahan


def decoder(depth):
    def layer():
        return nn.ModuleDict({"wq": nn.Linear(4, 4, bias=False), "norm": nn.RMSNorm(4)})

    layers = nn.ModuleDict({str(index): layer() for index in range(depth)})
    ends = {"tok_embeddings": nn.Embedding(6, 4), "output": nn.Linear(4, 6, bias=False)}
    return nn.ModuleDict({"layers": layers, **ends})


class Container(torch.optim.Optimizer):
    """As torchtitan's: an `Optimizer` that holds the real ones, and steps them."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        super().__init__([p for o in optimizers for g in o.param_groups for p in g["params"]], {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Schedulers:
    def __init__(self, container, factor):
        self.schedulers = [lr_scheduler.LambdaLR(o, factor) for o in container.optimizers]

    def step(self):
        for scheduler in self.schedulers:
            scheduler.step()


@pytest.mark.parametrize(
    ("decay_steps", "left"),
    [
        (23, lambda x: 1 - x),
        (12, lambda x: 1 - x**0.5),
    ],
)
def test_a_recipe_read_from_torchtitans_kind_of_set_up_fits_a_deeper_model(decay_steps, left):
    def factor(step):
        progress = max(step - (30 - decay_steps), 0) / decay_steps
        return min((step + 1) / 7, 0.1 + 0.9 * left(progress))

    def make(model):
        slow = [*model.tok_embeddings.parameters()]
        parts = [*groups(model, lambda name: "tok_" not in name), {"params": slow, "lr": LR / 2}]
        container = Container([AdamW(parts, LR, betas=(0.9, 0.95), fused=True)])
        return container, Schedulers(container, factor)

    recipe = recipe_from_torch(decoder(2), make, total_steps=30)
    assert str(recipe.schedule).startswith("wsd(")
    np.testing.assert_allclose(
        recipe.schedule.curve(30), [LR * factor(t) for t in range(30)], 1e-11
    )
    deeper = decoder(12)
    plan = optx_torch.explain(recipe, deeper)
    got = {p: (plan[n].weight_decay, plan[n].lr_scale) for n, p in deeper.named_parameters()}
    assert got == {
        p: (group["weight_decay"], group["initial_lr"] / LR)
        for group in make(deeper)[0].optimizers[0].param_groups
        for p in group["params"]
    }


def test_no_rule_rests_on_a_role_that_flax_may_not_share():
    def make(model):
        parts = [{"params": model.tok_embeddings.parameters(), "lr": LR / 2}]
        return SGD([*parts, {"params": [*model.layers.parameters(), model.output.weight]}], LR)

    recipe = recipe_from_torch(decoder(1), make)
    assert [group.where for group in recipe.groups] == [
        optx.Key("tok_embeddings"),
        optx.Everything(),
    ]


def schedule_free(model):
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), LR, warmup_steps=4)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize(
    ("make", "algorithm", "first_rate"),
    [
        (lambda m: torch.optim.Adafactor(m.parameters(), LR), optx.Adafactor(form="torch"), LR),
        (lambda m: torch.optim.RMSprop(m.parameters(), LR), optx.RMSprop(), LR),
        (schedule_free, optx.ScheduleFreeAdamW(), LR / 4),
    ],
    ids=["Adafactor", "RMSprop", "schedule-free"],
)
def test_the_newer_algorithms_are_read(make, algorithm, first_rate):
    recipe = optx.parity.recipe_from_torch(torch.nn.Linear(3, 4), make, total_steps=12)
    assert [group.algorithm for group in recipe.groups] == [algorithm]
    assert recipe.schedule(0) == pytest.approx(first_rate)
