"""The torch optimizer counts its own updates, so every way of driving it gives the JAX run."""

import copy
import dataclasses
import functools
import itertools
import pickle
import sys

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.optim import lr_scheduler

import optx
import optx_torch
from optx import parity
from optx.schedules import constant, warmup_cosine, warmup_linear
from parity_tests.support.timm_schedulers import timm_schedulers
from parity_tests.support.twins import Twins, same_bits, stored, train, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TINY = Twins.random(
    {
        "up.weight": ("linear", (4, 3)),
        "up.bias": ("linear", (4,)),
        "head.weight": ("linear", (2, 4)),
    }
)
RATE = warmup_cosine(0.05, total_steps=20, warmup_steps=4)
RISING = warmup_linear(0.9, total_steps=30, warmup_steps=9)
RECIPE = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Name("up.weight"), weight_decay=RISING),
        optx.Group(optx.Lion(), where=optx.Key("head"), schedule=RISING, start_step=2),
        optx.Group(optx.AdamW(RISING), weight_decay=0.1, lr_scale=0.5),
    ],
    RATE,
    clip_norm=1.0,
)
GRADIENTS = TINY.gradients(20)


def adamw(schedule=RATE, **group):
    return optx.Recipe([optx.Group(optx.AdamW(), **group)], schedule)


def start(recipe=RECIPE, **options):
    model = TINY.model()
    return model, *optx_torch.build(recipe, model, **options)


@functools.cache
def in_jax():
    return TINY.run_jax(RECIPE, GRADIENTS)


def set_gradients(model, grads):
    train(model, [], [grads])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(lambda step: 0, lambda step: 0, id="never"),
        pytest.param(lambda step: 0, lambda step: step % 5 == 4, id="once an epoch"),
        pytest.param(lambda step: 1, lambda step: 0, id="before the optimizer"),
        pytest.param(lambda step: 0, lambda step: 4, id="for each micro-batch or process"),
    ],
)
def test_the_rate_is_the_recipes_however_the_scheduler_is_stepped(before, after):
    model, optimizer, scheduler = start()
    for step, grads in enumerate(GRADIENTS):
        for _ in range(before(step)):
            scheduler.step()
        assert scheduler.last_epoch == step
        assert scheduler.get_last_lr()[0] == optimizer.param_groups[0]["lr"] == RATE(step)
        train(model, optimizer, [grads])
        assert optimizer.learning_rate == RATE(step)
        optimizer.zero_grad()
        for _ in range(after(step)):
            scheduler.step()
    TINY.assert_close(weights(model), in_jax(), 20)


@pytest.mark.parametrize("clears", ["optimizer", "model"])
def test_grad_scalers_usual_loop_is_apply_if_finite(clears):
    gradients = [
        {name: g * (np.inf if step in (0, 1, 2, 9) else 1) for name, g in grads.items()}
        for step, grads in enumerate(GRADIENTS)
    ]
    model = TINY.model("float32")
    (optimizer, scheduler), scaler = optx_torch.build(RECIPE, model), torch.amp.GradScaler("cpu")
    for grads in gradients:
        loss = sum((p * torch.tensor(grads[name])).sum() for name, p in model.named_parameters())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        (optimizer if clears == "optimizer" else model).zero_grad()
        scheduler.step()
    expected = TINY.run_jax(optax.apply_if_finite(optx.build(RECIPE), 9), gradients, "float32")
    TINY.assert_close(weights(model), expected, 20, "float32")
    assert scheduler.last_epoch == 16


@pytest.mark.parametrize("scheduler_saved_at", [None, 3, 6, 7])
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_the_optimizers_state_is_enough_to_resume(scheduler_saved_at, scheduler_first):
    first, second = start(), start()
    train(first[0], first[1], GRADIENTS[:7])
    loads = list(zip(second, stored(*first[:2]), strict=False))
    if scheduler_saved_at is not None:
        older = first[2].state_dict() | {"last_epoch": scheduler_saved_at}
        loads.insert(0 if scheduler_first else 2, (second[2], older))
    for part, state in loads:
        part.load_state_dict(state)
    train(second[0], second[1:], GRADIENTS[7:])
    TINY.assert_close(weights(second[0]), in_jax(), 20)


def test_a_run_from_jax_needs_no_scheduler(x64):
    tx, params = optx.build(RECIPE), TINY.tree()
    state = tx.init(params)
    for grads in GRADIENTS[:7]:
        updates, state = tx.update(TINY.tree(values=grads), state, params)
        params = optax.apply_updates(params, updates)
    model, optimizer, _ = start()
    parity.weights_to_torch(params, model)
    parity.to_torch(params, state, model, optimizer, tx=tx)
    train(model, optimizer, GRADIENTS[7:])
    TINY.assert_close(weights(model), in_jax(), 20)


def step_500_times(scheduler):
    for _ in range(500):
        scheduler.step()


def set_last_epoch(scheduler):
    scheduler.last_epoch = 499
    scheduler.step()


def load_the_scheduler_alone(scheduler):
    scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": 500})


@pytest.mark.parametrize("wind", [step_500_times, set_last_epoch, load_the_scheduler_alone])
def test_a_run_that_resumes_from_weights_alone_begins_at_its_schedulers_step(wind):
    rate = warmup_cosine(0.1, total_steps=1000, warmup_steps=100)
    model, optimizer, scheduler = start(adamw(rate))
    wind(scheduler)
    optimizer.load_state_dict(optimizer.state_dict())  # As accelerate does.
    for step in range(500, 503):
        before = model.up.bias.detach().clone()
        train(model, (optimizer, scheduler), GRADIENTS[:1])
        assert optimizer.learning_rate == rate(step)
        assert (model.up.bias - before).abs().tolist() == pytest.approx([rate(step)] * 4)
    resumed = start(adamw(rate))
    resumed[1].load_state_dict(optimizer.state_dict())
    assert resumed[2].last_epoch == 503


def test_gradients_from_before_the_optimizer_was_built_do_not_begin_the_run():
    set_gradients(model := TINY.model(), GRADIENTS[0])
    optimizer, scheduler = optx_torch.build(RECIPE, model)
    optimizer.zero_grad()
    step_500_times(scheduler)
    assert scheduler.last_epoch == 500


@pytest.mark.parametrize(
    "attach",
    [
        lambda o: lr_scheduler.StepLR(o, 5),
        lambda o: lr_scheduler.LambdaLR(o, float),
        lr_scheduler.ReduceLROnPlateau,
        lambda o: timm_schedulers().CosineLRScheduler(o, 10),
    ],
)
def test_a_stock_scheduler_on_a_recipe_with_a_curve_is_refused(attach):
    model, optimizer, _ = start()
    attach(optimizer)
    with pytest.raises(optx.OptxError, match=r"stock scheduler.*constant"):
        train(model, optimizer, GRADIENTS[:1])
    assert same_bits(model, TINY.model())


def test_a_scheduler_shows_only_the_recipes_own_curve():
    with pytest.raises(optx.OptxError, match="that of the optimizer's recipe"):
        optx_torch.RecipeScheduler(start()[1], constant(0.1))


def test_an_edit_to_the_rate_holds_until_the_curve_changes():
    model, optimizer, _ = start(adamw(optx.schedules.from_values([0.1, 0.1, 0.1, 0.2])))
    optimizer.param_groups[0]["lr"], rates = 0.03, []
    for grads in GRADIENTS[:4]:
        train(model, optimizer, [grads])
        rates.append(optimizer.learning_rate)
    assert rates == [0.03, 0.03, 0.03, 0.2]


def jax_through(legs):
    """One state under one recipe after another, each with its gradients."""
    with jax.enable_x64():
        params = TINY.tree()
        state = optx.build(legs[0][0]).init(params)
        for recipe, gradients in legs:
            for grads in gradients:
                updates, state = optx.build(recipe).update(TINY.tree(values=grads), state, params)
                params = optax.apply_updates(params, updates)
        return TINY.from_tree(params)


def resumed_under(recipe, model, optimizer, **options):
    resumed, _ = optx_torch.build(recipe, model, **options)
    resumed.load_state_dict(*stored(optimizer))
    return resumed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"weight_decay": 0.1}, {"weight_decay": 0.01}),
        ({"weight_decay": 0.1}, {"weight_decay": RISING, "cautious_decay": True}),
        ({"weight_decay": RISING, "cautious_decay": True}, {"lr_scale": 0.5}),
        ({"schedule": constant(0.1)}, {"schedule": constant(0.2)}),
        *(
            ({"start_step": a}, {"start_step": b})
            for a, b in itertools.permutations((0, 3, 6, 8, 11), 2)
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("edit", [False, True])
def test_what_the_recipe_changed_takes_effect_and_an_edit_survives(old, new, edit):
    model, optimizer, _ = start(adamw(**old))
    if edit:
        optimizer.param_groups[0]["betas"] = (0.9, 0.5)
    legs = [(adamw(**old), GRADIENTS[:6]), (adamw(**new), GRADIENTS[6:7])]
    legs.append((adamw(**new), GRADIENTS[7:13]))
    for recipe, gradients in legs:
        optimizer = resumed_under(recipe, model, optimizer)
        train(model, optimizer, gradients)
    if edit:
        edited = {"algorithm": optx.AdamW(b2=0.5)}
        legs = [
            (dataclasses.replace(r, groups=[dataclasses.replace(r.groups[0], **edited)]), gradients)
            for r, gradients in legs
        ]
    TINY.assert_close(weights(model), jax_through(legs), 13)


@pytest.mark.parametrize(
    ("settings_from", "expected"),
    [(None, (0.01, 0.5)), ("checkpoint", (0.1, 0.5)), ("recipe", (0.01, 1e-8))],
)
def test_whose_settings_hold_can_be_chosen(settings_from, expected):
    model, optimizer, _ = start(adamw(weight_decay=0.1))
    optimizer.param_groups[0]["eps"] = 0.5
    train(model, optimizer, GRADIENTS[:3])
    longer = adamw(warmup_linear(0.2, total_steps=99), weight_decay=0.01)
    (group,) = resumed_under(longer, model, optimizer, settings_from=settings_from).param_groups
    assert (group["weight_decay"], group["eps"]) == expected
    assert group["lr"] == longer.schedule(3)


def test_an_edit_to_the_saved_groups_counts_as_one_by_hand():
    model, optimizer, _ = start(adamw(constant(0.1)))
    train(model, optimizer, GRADIENTS[:3])
    (saved,) = stored(optimizer)
    saved["param_groups"][0]["lr"] = 0.002
    optimizer.load_state_dict(saved)
    train(model, optimizer, GRADIENTS[:3])
    assert optimizer.learning_rate == 0.002


@pytest.mark.parametrize(("missing", "moved"), [("zero", -0.747), ("skip", -0.218)])
def test_an_expert_that_has_a_gradient_at_every_tenth_step(missing, moved, x64):
    recipe = adamw(constant(0.01), weight_decay=0.1)
    model = nn.ParameterDict({"expert": torch.ones(1).double()})
    optimizer, _ = optx_torch.build(recipe, model, missing_gradients=missing)
    tx, params = optx.build(recipe), {"expert": np.ones(1)}
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(200):
        model["expert"].grad = None if step % 10 else torch.ones(1).double()
        optimizer.step()
        updates, state = update({"expert": np.full(1, float(step % 10 == 0))}, state, params)
        params = optax.apply_updates(params, updates)
    assert model["expert"].item() - 1 == pytest.approx(moved, abs=1e-3)
    if missing == "zero":
        assert model["expert"].item() == pytest.approx(params["expert"].item(), abs=1e-12)
        crossed = parity.to_optax(model, optimizer, params, tx)
        assert crossed.count == 200
        np.testing.assert_allclose(crossed.nu["expert"], state.nu["expert"])


def test_a_parameter_that_is_frozen_by_hand_gets_no_zeros():
    model, optimizer, _ = start(adamw(weight_decay=0.1))
    train(model, optimizer, GRADIENTS[:3])
    optimizer.zero_grad()
    before = model.requires_grad_(False).head.requires_grad_().weight.clone(), model.up.bias.clone()
    optimizer.step()
    assert not torch.equal(before[0], model.head.weight)
    assert torch.equal(before[1], model.up.bias)


def test_an_interrupt_at_any_line_of_state_dict_leaves_the_state_whole():
    model, optimizer, _ = start()
    train(model, optimizer, GRADIENTS[:1])  # The head has no state yet.
    (expected,) = stored(optimizer)
    for line in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, lines=lines, line=line):
            if "optx_torch" not in frame.f_globals.get("__name__", ""):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            optimizer.state_dict()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        now = optimizer.state_dict()
        assert now["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(
            dict(list(now["state"].items())[::2]),
            dict(list(expected["state"].items())[::2]),
            rtol=0,
            atol=0,
        )
    assert line > 50
    train(model, optimizer, GRADIENTS[1:])
    TINY.assert_close(weights(model), in_jax(), 20)


@functools.cache
def jax_step():
    tx = optx.build(RECIPE)

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return tx.init, step


class AnyUse(RuleBasedStateMachine):
    """JAX sees only the updates that are made, with zeros for the gradients that are missing."""

    @initialize(first_gradient=st.sampled_from([1.0, np.inf]))
    def begin(self, first_gradient):
        self.parts, self.checkpoints, self.schedulers = start(), [], []
        with jax.enable_x64():
            self.jax = TINY.tree(), jax_step()[0](TINY.tree())
        # Before any gradient, the scheduler's steps would say where the run begins.
        self.update(0, set()) if first_gradient == 1 else self.skip_a_step()

    @rule(index=st.integers(0, 19), missing=st.sets(st.sampled_from(sorted(TINY.kinds))))
    def update(self, index, missing):
        model, optimizer, _ = self.parts
        set_gradients(model, GRADIENTS[index])
        for name in missing:
            model.get_parameter(name).grad = None
        optimizer.step()
        optimizer.zero_grad()
        grads = {name: g * (name not in missing) for name, g in GRADIENTS[index].items()}
        with jax.enable_x64():
            self.jax = jax_step()[1](*self.jax, TINY.tree(values=grads))

    @rule()
    def skip_a_step(self):
        set_gradients(self.parts[0], {name: g * np.inf for name, g in GRADIENTS[0].items()})
        self.parts[1].zero_grad()

    @rule(times=st.integers(1, 4))
    def step_the_scheduler(self, times):
        for _ in range(times):
            self.parts[2].step()

    @rule()
    def save_the_scheduler(self):
        self.schedulers += stored(self.parts[2])

    @rule()
    def save(self):
        self.checkpoints.append((stored(*self.parts), self.jax))

    @precondition(lambda self: self.checkpoints)
    @rule(data=st.data(), rebuild=st.booleans(), order=st.permutations(range(3)))
    def load(self, data, rebuild, order):
        saved, self.jax = data.draw(st.sampled_from(self.checkpoints))
        # The scheduler's state may be left out, or be one from an earlier step.
        older = [s for s in self.schedulers if s["last_epoch"] <= saved[2]["last_epoch"]]
        saved = [*saved[:2], data.draw(st.sampled_from([saved[2], None, *older]))]
        self.parts = start() if rebuild else self.parts
        for index in order:
            if saved[index] is not None:
                self.parts[index].load_state_dict(saved[index])
        if not self.jax[1].count:
            self.skip_a_step()

    @rule(clone=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def go_on_with_a_copy(self, clone):
        self.parts = clone(self.parts)

    @invariant()
    def is_the_jax_run(self):
        (model, optimizer, scheduler), count = self.parts, int(self.jax[1].count)
        assert scheduler.last_epoch == count
        assert optimizer.param_groups[0]["lr"] == RATE(count)
        for name, expected in TINY.from_tree(self.jax[0]).items():
            np.testing.assert_allclose(weights(model)[name], expected, rtol=0, atol=1e-10)


TestAnyUse = AnyUse.TestCase
TestAnyUse.settings = hypothesis.settings(max_examples=60, stateful_step_count=40)
