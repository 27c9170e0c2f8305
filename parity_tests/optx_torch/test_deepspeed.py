"""Real DeepSpeed on two CPU processes makes the one-process run, or is refused before a step."""

import copy
import dataclasses
import os
import re

import pytest
import torch
import transformers
from torch import nn

import optx
import optx_torch
from optx.schedules import warmup_cosine, warmup_linear
from optx_torch.trainer import RecipeTrainer
from parity_tests.support.language_models import TOKENS, language_model
from parity_tests.support.processes import run_ranks

STEPS = 4
X = torch.linspace(-1, 2, 30).view(6, 5)
RISING = warmup_linear(0.9, total_steps=9, warmup_steps=5)
PLAIN = optx.Recipe(
    [
        optx.Group(optx.Frozen(), where=optx.Name(r"^0\.bias")),
        optx.Group(optx.SGD(RISING), where=optx.Name(r"^2\."), weight_decay=0.1),
        optx.Group(optx.AdamW(eps=1e-3), weight_decay=0.5),
    ],
    warmup_cosine(0.1, total_steps=6, warmup_steps=2, start_ratio=0.2),
    decay=optx.Ndim(min=2),
)


def with_group(group):
    return dataclasses.replace(PLAIN, groups=[group, *PLAIN.groups])


CLIPPED = dataclasses.replace(PLAIN, clip_norm=0.1)
STAGED = with_group(optx.Group(optx.Lion(), where=optx.Name(r"^6\."), start_step=2))
MUON = with_group(optx.Group(optx.Muon(), where=optx.Name(r"^[46]\.weight")))


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, **options}}


IN_PIECES = zero(3, sub_group_size=10, stage3_param_persistence_threshold=0)
# The recipe, the config, and whether the model is made under zero.Init.
RUNS = {
    "stage 0": (dataclasses.replace(MUON, clip_norm=0.1), zero(0), False),
    "stage 1": (STAGED, zero(1), False),
    "stage 2": (CLIPPED, zero(2) | {"gradient_clipping": 0.1}, False),
    "stage 3 in pieces": (STAGED, IN_PIECES, False),
    "zero.Init": (CLIPPED, IN_PIECES | {"gradient_clipping": 0.1}, True),
}
REFUSED = {
    "Muon needs each tensor whole": (MUON, zero(2), False),
    r"flattens .* but Muon": (MUON, zero(3), True),
    r"gradient_clipping=0 .* set it to 0\.1": (CLIPPED, zero(1), False),
    r"gradient_clipping=1\.0 .* set it to 0": (PLAIN, zero(2) | {"gradient_clipping": None}, False),
    "before their start_step": (
        dataclasses.replace(STAGED, clip_norm=0.1),
        zero(2) | {"gradient_clipping": 0.1},
        False,
    ),
}


def make_model():
    torch.manual_seed(0)
    layers = [module for _ in range(4) for module in (nn.Linear(5, 5), nn.Tanh())]
    return nn.Sequential(*layers)


def loss(model, rows):
    return (model(rows) - rows.sin()).square().mean()


def values(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().float().clone() for name, p in model.named_parameters()}


def engine_for(recipe, config, is_partitioned):
    import deepspeed

    config = {"train_batch_size": 6, "zero_allow_untested_optimizer": True, **config}
    if config.setdefault("gradient_clipping", 0) is None:
        del config["gradient_clipping"]
    model = make_model()
    if is_partitioned:
        deepspeed.zero.Init(module=model, config_dict_or_path=copy.deepcopy(config))
        assert model[0].weight.shape == (0,)
    optimizer, scheduler = optx_torch.build(recipe, model)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    return engine, optimizer


def advance(engine, rank, steps):
    for _ in range(steps):
        engine.backward(loss(engine, X[3 * rank :][:3].to(engine.module[0].weight.dtype)))
        engine.step()


def straight_and_resumed(rank, folder, *setup):
    (first, optimizer), (second, _) = engine_for(*setup), engine_for(*setup)
    advance(first, rank, 1)
    first.save_checkpoint(folder)
    advance(first, rank, STEPS - 1)
    second.load_checkpoint(folder)
    advance(second, rank, STEPS - 1)
    return values(first.module), values(second.module), optimizer.learning_rate


def refusal(rank, *setup):
    engine, _ = engine_for(*setup)
    with pytest.raises(optx.OptxError) as error:
        advance(engine, rank, 1)
    return str(error.value), values(engine.module)


TRAINED = optx.Recipe(
    [optx.Group(optx.SGD(0.9), weight_decay=0.1)], PLAIN.schedule, decay=optx.Ndim(min=2)
)


def with_the_trainer(folder, clip_norm, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    model = language_model(tied=False)
    model.lm_head.weight.data *= 100  # The gradients' norm is then over the default limit of 1.
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    recipe = dataclasses.replace(TRAINED, clip_norm=clip_norm)
    RecipeTrainer(model, arguments, train_dataset=data, recipe=recipe).train()
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def work(rank, folder):
    os.environ |= {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    import deepspeed

    # It would spend a minute compiling a quicker all-reduce than gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    if torch.distributed.get_world_size() == 1:  # Without GPUs, the Trainer sees no other process.
        automatic = ("gradient_clipping", "train_micro_batch_size_per_gpu", "train_batch_size")
        return {
            limit: with_the_trainer(
                folder, limit, deepspeed=zero(2) | dict.fromkeys(automatic, "auto")
            )
            for limit in (None, 2.0)
        }
    results = {name: straight_and_resumed(rank, folder / name, *run) for name, run in RUNS.items()}
    results |= {message: refusal(rank, *run) for message, run in REFUSED.items()}
    for stage in (0, 2):
        engine, optimizer = engine_for(PLAIN, zero(stage) | {"bf16": {"enabled": True}}, False)
        advance(engine, rank, STEPS)
        results["bfloat16", stage] = values(engine.module), optimizer.learning_rate
    return results


def alone(recipe):
    model = make_model()
    optimizer, _ = optx_torch.build(recipe, model)
    for _ in range(STEPS):
        loss(model, X).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.slow
def test_deepspeed_makes_the_one_process_run_or_is_refused(tmp_path):
    for result in run_ranks(__name__, 2, tmp_path):
        for name, (recipe, *_) in RUNS.items():
            straight, resumed, rate = result[name]
            torch.testing.assert_close(straight, alone(recipe), msg=lambda x, n=name: f"{n}: {x}")
            torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
            assert rate == recipe.schedule(STEPS - 1)
        for message in REFUSED:
            assert re.search(message, result[message][0])
            torch.testing.assert_close(
                result[message][1], make_model().state_dict(), rtol=0, atol=0
            )
        for stage in (0, 2):
            rounded, rate = result["bfloat16", stage]
            torch.testing.assert_close(rounded, alone(PLAIN), rtol=0, atol=0.02)
            assert rate == PLAIN.schedule(STEPS - 1)


@pytest.mark.slow
def test_under_the_recipe_trainer_deepspeed_clips_as_the_recipe_says(tmp_path):
    for limit, got in run_ranks(__name__, 1, tmp_path)[0].items():
        torch.testing.assert_close(got, with_the_trainer(tmp_path, limit, use_cpu=True))
