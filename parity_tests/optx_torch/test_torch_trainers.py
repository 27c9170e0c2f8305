"""The torch optimizer in real trainers, stopped and resumed."""

import copy
import dataclasses
import json
import pickle

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import optx
import optx_torch
from optx_torch.trainer import RecipeTrainer
from parity_tests.support.language_models import TOKENS, language_model, loss
from parity_tests.support.twins import (
    ALGORITHMS,
    SMALL,
    Twins,
    recipe_for,
    same_bits,
    stored,
    train,
    weights,
)

RECIPE = recipe_for(optx.Muon(), kahan=True)
GRADIENTS = SMALL.gradients(6, "spiky")


def straight_and_resumed(start, advance):
    """Six steps at once, and three on each side of a checkpoint. Returns the model."""
    straight, first, second = start(), start(), start()
    advance(*straight, range(6))
    advance(*first, range(3))
    for part, state in zip(second, stored(*first), strict=True):
        part.load_state_dict(state)
    advance(*second, range(3, 6))
    assert same_bits(straight[0], second[0])
    return straight[0]


def start_plain():
    model = language_model()
    return model, *optx_torch.build(RECIPE, model)


def advance_plain(model, optimizer, scheduler, steps):
    for step in steps:
        loss(model, TOKENS[4 * step : 4 * step + 4]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def assert_like_a_plain_loop(model):
    plain = start_plain()
    advance_plain(*plain, range(6))
    start, got, expected = weights(language_model()), weights(model), weights(plain[0])
    # Sums in another order change the gradients a little; clipping or a rate out of step, a lot.
    assert max(Twins({}, start).errors(got, expected, 6, "float32").values()) < 2e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_resuming_is_bit_for_bit_in_any_order(name, order, dtype):
    def start(twins):
        model = twins.model(dtype)
        return model, *optx_torch.build(recipe_for(ALGORITHMS[name], kahan=True), model)

    first = start(SMALL)
    train(first[0], first[1:], GRADIENTS[:3])
    saved = stored(*first)
    train(first[0], first[1:], GRADIENTS[3:])
    second = start(SMALL)
    for index in order:
        second[index].load_state_dict(saved[index])
    train(second[0], second[1:], GRADIENTS[3:])
    assert same_bits(first[0], second[0])
    assert second[1].state[second[0].up.bias]["exp_avg"].dtype == torch.float32


def test_state_is_matched_by_name():
    model, backwards = (
        SMALL.model(),
        Twins(dict(reversed(SMALL.kinds.items())), SMALL.values).model(),
    )
    (optimizer, _), (other, _) = (optx_torch.build(RECIPE, m) for m in (model, backwards))
    train(model, optimizer, GRADIENTS)
    other.load_state_dict(optimizer.state_dict())
    for name, p in model.named_parameters():
        theirs = other.state[backwards.get_parameter(name)]
        torch.testing.assert_close(theirs, optimizer.state[p], rtol=0, atol=0)
        assert all(
            theirs[key] is not value for key, value in optimizer.state[p].items() if key != "step"
        )


def other_state(recipe=RECIPE, **changes):
    shapes = {name: (kind, SMALL.values[name].shape) for name, kind in SMALL.kinds.items()}
    twins = Twins.random({k: v for k, v in (shapes | changes).items() if v})
    model = twins.model()
    optimizer, _ = optx_torch.build(recipe, model)
    train(model, optimizer, twins.gradients(1))
    return optimizer.state_dict()


def newer_state():
    state = other_state()
    state["param_groups"][0]["optx_format"] = 4
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: other_state(**{"up.bias": None}), "missing from the state: up.bias"),
        (lambda: other_state(extra=("bare", (2,))), "not trained here: extra"),
        (lambda: other_state(**{"up.weight": ("linear", (6, 16))}), "another shape: up.weight"),
        (lambda: other_state(recipe_for(optx.AdamW())), "under AdamW, now under Muon: up.weight"),
        (lambda: other_state(recipe_for(optx.Muon(form="sum"))), "another form of Muon"),
        (lambda: torch.optim.AdamW(SMALL.model().parameters()).state_dict(), "load_checkpoint"),
        (newer_state, "format version 4"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_changes(state, message):
    model = SMALL.model()
    optimizer, _ = optx_torch.build(RECIPE, model)
    train(model, optimizer, GRADIENTS)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(optx.OptxError, match=message):
        optimizer.load_state_dict(state())
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Muon(ns_coefficients=[(3, -4, 2)] * 2)])
def test_settings_that_arrive_as_lists_are_no_change(algorithm):
    optimizer, _ = optx_torch.build(recipe_for(algorithm), SMALL.model())
    state = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(
        state | {"param_groups": json.loads(json.dumps(state["param_groups"]))}
    )
    assert optimizer.state_dict()["param_groups"] == state["param_groups"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_alone(clone):
    model = SMALL.model()
    run = model, *optx_torch.build(RECIPE, model)
    train(model, run[1:], GRADIENTS[:3])
    twin = clone(run)
    for model, *steppers in (run, twin):
        train(model, steppers, GRADIENTS[3:])
    assert same_bits(run[0], twin[0])


def test_the_rate_and_the_norm_can_be_logged():
    model = SMALL.model()
    optimizer, scheduler = optx_torch.build(RECIPE, model)
    train(model, (optimizer, scheduler), GRADIENTS[:4])
    norm = sum((g.astype(float) ** 2).sum() for g in GRADIENTS[3].values()) ** 0.5
    assert optimizer.learning_rate == RECIPE.schedule(3)
    assert optimizer.grad_norm.item() == pytest.approx(norm)


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
        lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.1, step_size_up=2),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=7),
        lambda o: transformers.get_linear_schedule_with_warmup(o, 2, 6),
    ],
)
def test_stock_schedulers(make_scheduler):
    recipe = optx.Recipe(
        [optx.Group(optx.AdamW(), weight_decay=0.01)], optx.schedules.constant(0.1)
    )

    def start():
        model = SMALL.model()
        optimizer, _ = optx_torch.build(recipe, model)
        return model, optimizer, make_scheduler(optimizer)

    def stock(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        return optimizer, make_scheduler(optimizer)

    got = straight_and_resumed(
        start, lambda m, o, s, steps: train(m, (o, s), [GRADIENTS[i] for i in steps])
    )
    SMALL.assert_close(weights(got), SMALL.run_torch(stock, GRADIENTS), 6)


def test_closures():
    def advance(model, optimizer, scheduler, steps):
        for step in steps:

            def closure(tokens=TOKENS[4 * step : 4 * step + 4]):
                optimizer.zero_grad()
                value = loss(model, tokens)
                value.backward()
                return value

            assert optimizer.step(closure) > 0
            scheduler.step()

    assert_like_a_plain_loop(straight_and_resumed(start_plain, advance))


def test_add_param_group_follows_the_recipe_and_resumes():
    model = SMALL.model()
    model.up.requires_grad_(False)
    optimizer, scheduler = optx_torch.build(RECIPE, model)
    train(model, (optimizer, scheduler), GRADIENTS[:3])
    optimizer.add_param_group({"params": model.up.requires_grad_().parameters()})
    added = [(g["algorithm"], g["weight_decay"], g["lr"]) for g in optimizer.param_groups[-2:]]
    assert added == [("Muon", 0.1, RECIPE.schedule(3)), ("AdamW", 0, RECIPE.schedule(3))]
    with pytest.raises(optx.OptxError, match=r"already has up\.bias"):
        optimizer.add_param_group({"params": model.up.bias})

    rebuilt = SMALL.model()
    parts = rebuilt, *optx_torch.build(RECIPE, rebuilt)
    for part, state in zip(parts, stored(model, optimizer, scheduler), strict=True):
        part.load_state_dict(state)
    train(model, (optimizer, scheduler), GRADIENTS[3:])
    train(rebuilt, parts[1:], GRADIENTS[3:])
    assert same_bits(model, rebuilt)

    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], "lr": 0.005})
    optimizer.step()
    assert optimizer.param_groups[-1]["lr"] == RECIPE.schedule(7) / 2


def test_grad_scaler_unscales_before_clipping_and_skips_overflows():
    def advance(model, optimizer, scheduler, scaler, steps):
        for step in steps:
            for factor in (float("inf"), 1.0):
                scaler.scale(loss(model, TOKENS[4 * step : 4 * step + 4]) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            scheduler.step()

    assert_like_a_plain_loop(
        straight_and_resumed(lambda: (*start_plain(), torch.amp.GradScaler("cpu")), advance)
    )


def test_a_compiled_model_and_step():
    def start():
        model = torch.compile(
            torch.nn.Sequential(torch.nn.Embedding(32, 4), torch.nn.Linear(4, 4)), backend="eager"
        )
        for p in model.parameters():
            p.data = torch.linspace(-1, 1, p.numel()).view_as(p)
        assert list(optx_torch.explain(RECIPE, model)) == ["0.weight", "1.weight", "1.bias"]
        return model, *optx_torch.build(RECIPE, model)

    def advance(model, optimizer, scheduler, steps):
        for step in steps:
            model(TOKENS[step]).square().sum().backward()
            torch.compile(lambda: optimizer.step(), backend="eager")()
            scheduler.step()
            optimizer.zero_grad()

    assert not same_bits(straight_and_resumed(start, advance), start()[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint(tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def gather(model, optimizer, scheduler):
        parts = (*get_state_dict(model, optimizer, options=options), scheduler.state_dict())
        return dict(zip(("model", "optimizer", "scheduler"), parts, strict=True))

    first, second = start_plain(), start_plain()
    gather(*first)  # Looking at fresh state must not take a step.
    advance_plain(*first, range(3))
    dcp.save(gather(*first), checkpoint_id=tmp_path)
    advance_plain(*first, range(3, 6))
    state = gather(*second)
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        *second[:2],
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )
    second[2].load_state_dict(state["scheduler"])
    advance_plain(*second, range(3, 6))
    assert same_bits(first[0], second[0])
    assert_like_a_plain_loop(second[0])


def test_accelerate_with_accumulation(tmp_path):
    def run(steps, resume=False):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, scheduler = accelerator.prepare(*start_plain())
        if resume:
            accelerator.load_state(tmp_path)
        for half in range(2 * steps.start, 2 * steps.stop):
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, TOKENS[2 * half : 2 * half + 2]))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path, safe_serialization=False)
        return model

    straight = run(range(6))
    run(range(3))
    assert same_bits(straight, run(range(3, 6), resume=True))
    assert_like_a_plain_loop(straight)


def test_hugging_face_trainer_with_accumulation(tmp_path):
    def run(checkpoint=None):
        model, *optimizers = start_plain()
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model

    straight = run()
    assert same_bits(straight, run(str(tmp_path / "checkpoint-3")))
    assert_like_a_plain_loop(straight)


def trainer_for(kind, folder, recipe=RECIPE, **options):
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **{"max_steps": 3, "save_strategy": "no"} | options
    )
    model, data = language_model(layers=2), [{"input_ids": row, "labels": row} for row in TOKENS]
    if kind is RecipeTrainer:
        return kind(model, arguments, train_dataset=data, recipe=recipe)
    return kind(model, arguments, train_dataset=data, optimizers=optx_torch.build(recipe, model))


@pytest.mark.parametrize("clip_norm", [None, 2.0])
def test_a_plain_trainers_default_clipping_is_refused_before_anything_moves(tmp_path, clip_norm):
    trainer = trainer_for(
        transformers.Trainer, tmp_path, recipe_for(optx.SGD(), clip_norm=clip_norm)
    )
    with pytest.raises(optx.OptxError, match=r"max_grad_norm=1\.0 .* set it to 0"):
        trainer.train()
    assert same_bits(trainer.model, language_model(layers=2))


def test_a_plain_trainer_may_clip_where_the_recipe_clips_as_much(tmp_path):
    recipe = recipe_for(optx.SGD(), clip_norm=0.1)
    trainers = [
        trainer_for(kind, tmp_path, recipe) for kind in (transformers.Trainer, RecipeTrainer)
    ]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


@pytest.mark.parametrize(
    "setting",
    [
        {"learning_rate": 3e-4},
        {"max_grad_norm": 0.3},
        {"weight_decay": 0.3},
        {"warmup_steps": 5},
        {"lr_scheduler_type": "cosine"},
        {"adam_beta2": 0.95},
        {"optim": "adafactor"},
    ],
)
def test_the_recipe_trainer_refuses_a_setting_that_it_would_ignore(tmp_path, setting):
    with pytest.raises(optx.OptxError, match=f"sets {next(iter(setting))}=.* would ignore"):
        trainer_for(RecipeTrainer, tmp_path, **setting)


def test_the_recipe_trainer_refuses_to_go_on_at_a_rate_of_0(tmp_path):
    ending = dataclasses.replace(RECIPE, schedule=optx.schedules.warmup_linear(0.1, total_steps=20))
    trainer = trainer_for(RecipeTrainer, tmp_path, ending, max_steps=240)
    with pytest.raises(optx.OptxError, match=r"240 steps.* ends at 0 after 20"):
        trainer.train()
    assert same_bits(trainer.model, language_model(layers=2))


@pytest.mark.parametrize("kind", [transformers.Trainer, RecipeTrainer])
def test_a_trainer_logs_the_recipes_rate_of_each_update_under_layer_wise_decay(tmp_path, kind):
    trainer = trainer_for(kind, tmp_path, RECIPE.with_layer_decay(0.5), logging_steps=1)
    trainer.train()
    logged = [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]
    assert logged == pytest.approx(RECIPE.schedule.curve(3).tolist(), rel=1e-12)


def test_a_second_run_of_the_recipe_trainer_starts_the_recipe_again(tmp_path):
    trainer = trainer_for(RecipeTrainer, tmp_path, logging_steps=1)
    for _ in range(2):
        trainer.train()
        assert trainer.state.log_history[0]["learning_rate"] == RECIPE.schedule(0)


def test_the_recipe_trainer_resumes_a_checkpoint_of_the_model_alone_at_its_step(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "save_only_model": True}
    trainer_for(RecipeTrainer, tmp_path, logging_steps=1, **options).train()
    trainer = trainer_for(RecipeTrainer, tmp_path, logging_steps=1)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert trainer.state.log_history[-2]["learning_rate"] == RECIPE.schedule(2)
