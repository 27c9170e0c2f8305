"""A model, a group or a recipe that changes under the torch optimizer."""

import copy
import gc
import pickle
import warnings
import weakref

import jax.numpy as jnp
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.utils import parametrizations

import optx
import optx_torch
from optx.schedules import constant, warmup_linear
from parity_tests.support.language_models import TOKENS, language_model, loss
from parity_tests.support.twins import same_bits, stored

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is disabled"
)


def adamw(schedule=None, *, recipe=None, **group):
    groups = [optx.Group(optx.AdamW(), **group)]
    return optx.Recipe(groups, schedule or constant(0.01), **(recipe or {}))


def two_layers(freeze=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[0].requires_grad_(not freeze)
    return model


def advance(model, *steppers, steps=1):
    for _ in range(steps):
        for p in model.parameters():
            p.grad = torch.ones_like(p) if p.requires_grad else None
        for stepper in steppers:
            stepper.step()
        steppers[0].zero_grad()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.StableAdamW(), optx.Adafactor()])
def test_a_resized_embedding_is_named_and_nothing_moves(algorithm, tied):
    config = language_model().config
    config.tie_word_embeddings = tied
    model = transformers.LlamaForCausalLM(config)
    optimizer, _ = optx_torch.build(optx.Recipe([optx.Group(algorithm)], constant(0.01)), model)
    advance(model, optimizer)
    model.resize_token_embeddings(4000, mean_resizing=False)
    before = copy.deepcopy(model)
    loss(model, TOKENS).backward()
    with pytest.raises(optx.OptxError, match=r"(embed_tokens|lm_head)\.weight"):
        optimizer.step()
    assert same_bits(model, before)
    if tied:
        del optimizer.state[model.lm_head.weight]
        optimizer.step()
        assert optimizer.state[model.lm_head.weight]["step"] == 1


def test_a_gradient_from_before_a_resize_is_refused():
    model = nn.Linear(3, 3)
    optimizer, _ = optx_torch.build(adamw(), model)
    model(torch.ones(3)).sum().backward()
    model.weight.data = torch.ones(300, 3)
    with pytest.raises(optx.OptxError, match=r"weight has shape \(300, 3\).* gradient"):
        optimizer.step()


def assign_again(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (lambda model: model.append(nn.Linear(3, 3)), [2, 2, 2, 2, 1, 1]),
        (lambda model: model.insert(0, nn.Linear(3, 3)), [1, 1, 2, 2, 2, 2]),
        (lambda model: model.__setitem__(1, nn.Linear(3, 3)), [2, 2, 1, 1]),
        (lambda model: model.__setitem__(1, nn.Linear(3, 5)), [2, 2, 1, 1]),
        (lambda model: model.__delitem__(0), [2, 2]),
        (lambda model: parametrizations.weight_norm(model[1]), [2, 2, 2, 1, 1]),
        (assign_again, [2, 2, 2, 2]),
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_parameters_that_are_added_or_replaced_train_as_the_recipe_says(change, steps, copied):
    recipe, model = adamw(weight_decay=0.5, recipe={"decay": optx.Ndim(min=2)}), two_layers()
    optimizer, _ = optx_torch.build(recipe, model)
    advance(model, optimizer)
    if copied:
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    change(model)
    plan, before = optx_torch.explain(recipe, model), copy.deepcopy(model.state_dict())
    advance(model, optimizer)
    for name, p in model.named_parameters():
        torch.testing.assert_close(p, before[name] * (1 - 0.01 * plan[name].weight_decay) - 0.01)
    assert [optimizer.state[p]["step"] for p in model.parameters()] == steps
    assert len(optimizer.state) == len(steps)
    rebuilt, _ = optx_torch.build(recipe, model)
    rebuilt.load_state_dict(*stored(optimizer))
    assert [rebuilt.state[p]["step"] for p in model.parameters()] == steps


def test_a_new_head_is_unscaled_and_can_be_given_its_own_rate():
    model, scaler = two_layers(), torch.amp.GradScaler("cpu")
    optimizer, _ = optx_torch.build(optx.Recipe([optx.Group(optx.SGD())], constant(1.0)), model)
    head = model.append(nn.Linear(3, 3))[2]
    start = head.bias.clone()
    scaler.scale(head.bias.sum()).backward()
    scaler.step(optimizer)
    optimizer.add_param_group({"params": head.parameters(), "lr": 0.25})
    advance(model, optimizer)
    torch.testing.assert_close(start - head.bias, torch.full((3,), 1.25))


def test_a_new_parameter_that_no_group_takes_is_refused_before_anything_moves():
    model = two_layers()
    optimizer, _ = optx_torch.build(adamw(where=optx.Key("kernel") | optx.Key("bias")), model)
    before = copy.deepcopy(model.append(nn.Embedding(3, 3)))
    with pytest.raises(optx.OptxError, match=r"no group takes 2\.weight"):
        advance(model, optimizer)
    assert same_bits(model, before)


LORA = optx.Recipe(
    [optx.Group(optx.Muon(), where=optx.Name("lora_"), required=False), optx.Group(optx.AdamW())],
    constant(0.01),
)


@pytest.mark.parametrize("build_first", [False, True])
def test_pefts_adapters_and_saved_modules_train_and_the_base_does_not(build_first):
    config = language_model().config
    config.pad_token_id = 0
    model = transformers.LlamaForSequenceClassification(config)
    optimizer = optx_torch.build(LORA, model)[0] if build_first else None
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["score"])
    model = peft.get_peft_model(model, adapters)
    optimizer = optimizer or optx_torch.build(LORA, model)[0]
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        model(input_ids=TOKENS, labels=TOKENS[:, 0] % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {name for name, p in model.named_parameters() if p.requires_grad}
    assert len(moved) == 3 and any("modules_to_save" in name for name in moved)
    muon = [g["param_names"] for g in optimizer.param_groups if g["algorithm"] == "Muon"]
    assert [name.split(".")[-3] for name in muon[0]] == ["lora_A", "lora_B"]


def test_going_back_to_before_a_layer_was_unfrozen_starts_it_afresh():
    model = two_layers(freeze=True)
    optimizer, _ = optx_torch.build(adamw(), model)
    advance(model, optimizer)
    (saved,) = stored(optimizer)
    advance(model.requires_grad_(), optimizer, steps=3)
    optimizer.load_state_dict(saved)
    advance(model, optimizer)
    assert [optimizer.state[p]["step"] for p in model.parameters()] == [1, 1, 2, 2]


@pytest.mark.parametrize("resume", ["never", "frozen", "unfrozen", "pickle"])
def test_an_unfrozen_layer_trains_and_resumes(resume):
    model = two_layers(freeze=True)
    start = model[0].weight.clone()
    parts = model, *optx_torch.build(adamw(), model)
    advance(*parts, steps=3)
    if resume == "pickle":
        parts = pickle.loads(pickle.dumps(parts))
    parts[0][0].requires_grad_(True)
    advance(*parts)
    if resume in ("frozen", "unfrozen"):
        saved, model = stored(*parts), two_layers(freeze=resume == "frozen")
        parts = model, *optx_torch.build(adamw(), model)
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)
        model.requires_grad_(True)
    advance(*parts)
    torch.testing.assert_close(start - parts[0][0].weight, torch.full((3, 3), 0.02))
    assert parts[1].state[parts[0][0].weight]["step"] == 2


def test_an_unfrozen_layer_is_unscaled_and_follows_a_stock_scheduler():
    model, scaler = two_layers(freeze=True), torch.amp.GradScaler("cpu")
    optimizer, _ = optx_torch.build(optx.Recipe([optx.Group(optx.SGD())], constant(1.0)), model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    advance(model, optimizer, scheduler)
    start = model.requires_grad_(True)[0].bias.clone()
    scaler.scale(model[0].bias.sum()).backward()
    scaler.step(optimizer)
    scheduler.step()
    torch.testing.assert_close(start - model[0].bias, torch.full((3,), 0.5))


def test_an_unfrozen_layer_can_still_be_given_its_own_rate():
    model = two_layers(freeze=True)
    optimizer, scheduler = optx_torch.build(adamw(), model)
    advance(model.requires_grad_(True), optimizer, scheduler)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
    start = model[0].bias.clone()
    advance(model, optimizer, scheduler)
    torch.testing.assert_close(start - model[0].bias, torch.full((3,), 0.001))
    assert optimizer.state[model[0].bias]["step"] == 2


def test_adding_what_the_recipe_freezes_says_why_it_does_not_train():
    groups = [optx.Group(optx.Frozen(), where=optx.Key("0")), optx.Group(optx.AdamW())]
    model = two_layers()
    optimizer, _ = optx_torch.build(optx.Recipe(groups, constant(0.01)), model)
    with pytest.raises(optx.OptxError, match=r"0\.weight, 0\.bias in a Frozen group"):
        optimizer.add_param_group({"params": model[0].parameters()})


def test_a_refused_checkpoint_unfreezes_nothing():
    other = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 4))
    saved = optx_torch.build(adamw(), other)[0].state_dict()
    optimizer, _ = optx_torch.build(adamw(), two_layers(freeze=True))
    with pytest.raises(optx.OptxError, match="another shape"):
        optimizer.load_state_dict(saved)
    assert [group["param_names"] for group in optimizer.param_groups] == [["1.weight", "1.bias"]]


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
@pytest.mark.parametrize("steps_before_saving", [0, 1])
def test_kahan_follows_a_cast_and_its_checkpoint_loads(dtypes, steps_before_saving):
    def start(dtype):
        model = nn.Linear(1, 1, bias=False).to(dtype)
        nn.init.ones_(model.weight)
        return model, optx_torch.build(adamw(constant(1e-4), recipe={"kahan": True}), model)[0]

    first, second = (getattr(torch, name) for name in dtypes)
    model, optimizer = start(first)
    advance(model, optimizer, steps=10)
    advance(model.to(second), optimizer, steps=steps_before_saving)
    resumed = start(second)
    for part, state in zip(resumed, stored(model, optimizer), strict=True):
        part.load_state_dict(state)
    for run in (model, optimizer), resumed:
        advance(*run, steps=100 - steps_before_saving)
    assert same_bits(model, resumed[0])
    exact = model.weight.double() + optimizer.state[model.weight].get("kahan_comp", 0)
    # The cast to bfloat16 rounds the first ten steps away.
    assert 1 - exact.item() == pytest.approx(0.010 if second == torch.bfloat16 else 0.011, rel=1e-3)


def test_state_follows_a_parameter_to_another_device_and_dtype():
    model = two_layers()
    optimizer, _ = optx_torch.build(adamw(), model)
    advance(model, optimizer)
    advance(model.double(), optimizer)
    assert optimizer.state[model[0].bias]["exp_avg"].dtype == torch.float64
    for p in model.parameters():
        torch.utils.swap_tensors(p, nn.Parameter(p.detach().to("meta")))
    advance(model, optimizer)
    assert optimizer.state[model[0].bias]["exp_avg"].is_meta


@pytest.mark.parametrize("zero_first", [True, False])
def test_parameters_that_share_storage_both_count(zero_first):
    recipe = optx.Recipe([optx.Group(optx.Muon())], constant(0.1))
    memory, g = torch.zeros(4, 4), torch.arange(16.0).view(4, 4)
    shared, alone = nn.ParameterList([memory, memory]), nn.ParameterList([memory.clone()])
    shared[zero_first].grad, shared[not zero_first].grad, alone[0].grad = g, 0 * g, g
    for model in shared, alone:
        optimizer, _ = optx_torch.build(recipe, model)
        optimizer.step()
    assert shared[0].data_ptr() == shared[1].data_ptr() and alone[0].any()
    assert torch.equal(memory, alone[0])


@pytest.mark.parametrize("settings_from", ["checkpoint", "recipe"])
@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_the_rate_after_resuming_comes_from_the_new_curve(order, settings_from):
    model = two_layers()
    parts = model, *optx_torch.build(adamw(warmup_linear(1e-2, total_steps=50)), model)
    advance(*parts, steps=10)
    saved, recipe = stored(*parts), adamw(warmup_linear(2.5e-3, total_steps=50))
    parts = model, *optx_torch.build(recipe, model, settings_from=settings_from)
    for index in order:
        parts[index].load_state_dict(saved[index])
    advance(*parts)
    assert parts[1].learning_rate == pytest.approx(0.002)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("decay_by", ["lr", "schedule"])
def test_with_settings_from_the_recipe_a_resumed_step_is_that_of_jax(order, decay_by, x64):
    old, new = (
        optx.Recipe([optx.Group(optx.AdamW(b1, decay_by=decay_by), **group)], schedule)
        for b1, group, schedule in (
            (0.9, {"weight_decay": 0.5}, warmup_linear(0.1, total_steps=10)),
            (0.5, {"weight_decay": 0.1, "lr_scale": 0.1}, warmup_linear(0.2, total_steps=20)),
        )
    )
    model, params = nn.ParameterDict({"w": torch.ones(2).double()}), {"w": jnp.ones(2)}
    state, saved = optx.build(old).init(params), None
    for recipe, g in (old, 1.0), (new, -3.0):
        parts = optx_torch.build(recipe, model, settings_from="recipe")
        for index in order if saved else ():
            parts[index].load_state_dict(saved[index])
        model["w"].grad = torch.full_like(model["w"], g)
        for part in parts:
            part.step()
        saved = stored(*parts)
        updates, state = optx.build(recipe).update({"w": jnp.full(2, g)}, state, params)
        params = {"w": params["w"] + updates["w"]}
    assert model["w"].tolist() == pytest.approx(params["w"].tolist(), abs=1e-14)


def test_the_checkpoint_also_wins_where_it_leaves_a_default_out():
    model = two_layers()
    saved = optx_torch.build(adamw(weight_decay=0.1), model)[0].state_dict()
    cautious = adamw(weight_decay=0.1, cautious_decay=True)
    optimizer, _ = optx_torch.build(cautious, model, settings_from="checkpoint")
    optimizer.load_state_dict(saved)
    assert not optimizer.param_groups[0]["cautious_decay"]


def test_an_edited_recipe_may_regroup_and_train_more():
    model = two_layers(freeze=True)
    optimizer, _ = optx_torch.build(adamw(weight_decay=0.1, recipe={"decay": optx.Ndim(2)}), model)
    advance(model, optimizer, steps=2)
    model = two_layers()
    resumed, _ = optx_torch.build(adamw(), model, settings_from="recipe")
    with pytest.warns(UserWarning, match=r"missing from the state: 0\.weight, 0\.bias"):
        resumed.load_state_dict(optimizer.state_dict())
    advance(model, resumed)
    assert [resumed.state[p]["step"] for p in model.parameters()] == [1, 1, 3, 3]
    with pytest.raises(optx.OptxError, match="settings_from"):
        optx_torch.build(adamw(), model, settings_from="file")


@pytest.mark.parametrize(
    "setting",
    [
        {"maximize": True},
        {"amsgrad": True},
        {"b1": 0.5},
        {"ns_coefficients": (3.0, -4.0, 2.0)},
        {"decoupled_weight_decay": False},
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(setting):
    model = two_layers(freeze=True)
    optimizer, _ = optx_torch.build(adamw(), model)
    optimizer.param_groups[0].update(maximize=False, fused=True, name="anything")
    advance(model, optimizer)
    with pytest.raises(optx.OptxError, match=f"sets {next(iter(setting))}="):
        optimizer.add_param_group({"params": model[0].parameters(), **setting})
    optimizer.param_groups[0].update(setting)
    with pytest.raises(optx.OptxError, match=f"sets {next(iter(setting))}="):
        advance(model, optimizer)


def test_muons_coefficients_in_a_group_are_honoured_and_saved():
    cubic, models = (1.5, -0.5, 0.0), (two_layers()[0], two_layers()[0])
    for model, muon in zip(models, (optx.Muon(), optx.Muon(ns_coefficients=cubic)), strict=True):
        model.bias.requires_grad_(False)
        optimizer, _ = optx_torch.build(optx.Recipe([optx.Group(muon)], constant(0.1)), model)
        optimizer.param_groups[0]["ns_coefficients"] = cubic
        advance(model, optimizer)
        assert optimizer.state_dict()["param_groups"][0]["ns_coefficients"] == cubic
    assert same_bits(*models)


def test_a_step_cannot_be_captured_in_a_cuda_graph(monkeypatch):
    optimizer, _ = optx_torch.build(adamw(), two_layers())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(optx.OptxError, match="CUDA graph"):
        optimizer.step()


@pytest.mark.parametrize("through_files", [False, True])
def test_a_flattened_distributed_checkpoint_loads_into_a_fresh_optimizer(tmp_path, through_files):
    options, model = StateDictOptions(flatten_optimizer_state_dict=True), two_layers()
    optimizer, fresh = (optx_torch.build(adamw(), model)[0] for _ in range(2))
    advance(model, optimizer, steps=2)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    if through_files:
        dcp.save(state, checkpoint_id=tmp_path)
        state = get_optimizer_state_dict(model, fresh, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, fresh, state, options=options)
    for p in model.parameters():
        torch.testing.assert_close(fresh.state[p], optimizer.state[p], rtol=0, atol=0)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("whole_group", [False, True])
def test_a_distributed_checkpoint_that_skipped_unfrozen_state_is_refused(
    tmp_path, flatten, whole_group
):
    options, model = StateDictOptions(flatten_optimizer_state_dict=flatten), two_layers(freeze=True)
    own = [optx.Group(optx.Lion(), where=optx.Key("0"))] if whole_group else []
    recipe = optx.Recipe([*own, optx.Group(optx.AdamW())], constant(0.01))
    optimizer, _ = optx_torch.build(recipe, model)
    advance(model.requires_grad_(), optimizer)
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)

    def load():
        state = get_optimizer_state_dict(model, fresh, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, fresh, state, options=options)

    model = two_layers(freeze=True)
    fresh, _ = optx_torch.build(recipe, model)
    with pytest.raises(optx.OptxError, match=r"trains (0\.weight, 0\.bias|2 more).* unfreeze them"):
        load()
    model.requires_grad_()
    load()
    assert fresh.state[model[0].bias]["step"] == 1


def through_a_distributed_checkpoint(model, optimizer, fresh, folder, **options):
    options = StateDictOptions(**options)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    if not options.full_state_dict:
        dcp.save(state, checkpoint_id=folder)
        state = get_optimizer_state_dict(model, fresh, options=options)
        dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, fresh, state, options=options)


@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_with_a_group_that_was_not_added_again_is_refused(
    tmp_path, flatten
):
    model = two_layers(freeze=True)
    optimizer, _ = optx_torch.build(adamw(), model)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.001})
    advance(model, optimizer)
    fresh, _ = optx_torch.build(adamw(), model)
    with pytest.raises(optx.OptxError, match="other parameter groups"):
        through_a_distributed_checkpoint(
            model, optimizer, fresh, tmp_path, flatten_optimizer_state_dict=flatten
        )


def test_a_full_distributed_state_takes_a_new_start_step_and_refuses_new_groups(tmp_path):
    def faster(layer):
        own = optx.Group(optx.AdamW(), where=optx.Key(layer), lr_scale=3)
        return optx.Recipe([own, optx.Group(optx.AdamW())], constant(0.01))

    def load(old, new):
        model = two_layers().append(nn.Linear(3, 3))
        optimizer, fresh = (optx_torch.build(recipe, model)[0] for recipe in (old, new))
        advance(model, optimizer, steps=5)
        through_a_distributed_checkpoint(model, optimizer, fresh, tmp_path, full_state_dict=True)
        return fresh.state[model[0].bias]["step"]

    assert load(adamw(), adamw(start_step=2)) == 3
    with pytest.raises(optx.OptxError, match="other parameter groups"):
        load(faster("2"), faster("0"))


def test_loading_takes_no_second_copy_and_shares_nothing_that_is_still_in_use():
    model = two_layers()
    optimizer, _ = optx_torch.build(adamw(), model)
    advance(model, optimizer)

    def address():
        return optimizer.state[model[0].weight]["exp_avg"].data_ptr()

    own = address()
    optimizer.load_state_dict(optimizer.state_dict())
    assert address() == own

    (saved,) = stored(optimizer)
    loaded = saved["state"][0]["exp_avg"].data_ptr()
    optimizer.load_state_dict(saved)
    del saved
    advance(model, optimizer)
    assert address() == loaded

    (kept,), (expected,) = stored(optimizer), stored(optimizer)
    optimizer.load_state_dict(kept)
    advance(model, optimizer)
    torch.testing.assert_close(kept["state"], expected["state"], rtol=0, atol=0)


def test_a_new_optimizers_state_dict_is_ordinary_to_whoever_uses_it():
    optimizer, _ = optx_torch.build(adamw(), two_layers())
    zeros = {"step": 0, "exp_avg": torch.zeros(3, 3), "exp_avg_sq": torch.zeros(3, 3)}
    for state in (*stored(optimizer), copy.deepcopy(optimizer.state_dict())):
        assert type(state["state"][0]["exp_avg"]) is torch.Tensor
        torch.testing.assert_close(state["state"][0], zeros)
    x = optimizer.state_dict()["state"][0]["exp_avg"]
    x[0] += 1
    assert x.numpy().sum() == 3
    assert not list(optimizer.state)


def test_the_optimizer_lets_go_of_parameters_that_a_wrapper_replaces():
    model = two_layers(freeze=True)
    optimizer, _ = optx_torch.build(adamw(), model)
    optimizer.load_state_dict(optimizer.state_dict())
    old = [weakref.ref(p) for p in model.parameters()]
    model.load_state_dict(two_layers().state_dict(), assign=True)
    optimizer.param_groups[0]["params"] = list(model[1].parameters())
    gc.collect()
    assert not any(reference() is not None for reference in old)
    with warnings.catch_warnings(action="error"):
        advance(model.requires_grad_(), optimizer)
    assert [optimizer.state[p]["step"] for p in model.parameters()] == [1] * 4


def test_state_goes_with_the_name_when_a_wrapper_replaces_stepped_parameters():
    model = two_layers()
    optimizer, _ = optx_torch.build(adamw(), model)
    advance(model, optimizer, steps=2)
    model.load_state_dict(two_layers().state_dict(), assign=True)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    advance(model, optimizer)
    assert [state["step"] for state in optimizer.state.values()] == [3] * 4


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_prompt_tuning_after_building_is_refused(task):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    kind = {"CAUSAL_LM": "GPT2LMHeadModel", "SEQ_CLS": "GPT2ForSequenceClassification"}[task]
    model = getattr(transformers, kind)(config)
    recipe = optx.Recipe([optx.Group(optx.AdamW())], optx.schedules.constant(0.1))
    early, _ = optx_torch.build(recipe, model)
    tuning = peft.PromptTuningConfig(task_type=task, num_virtual_tokens=2)
    wrapped = peft.get_peft_model(model, tuning)
    wrapped(input_ids=torch.ones(1, 3, dtype=torch.long)).logits.sum().backward()
    with pytest.raises(optx.OptxError, match="what get_peft_model returns"):
        early.step()
    (prompt,) = wrapped.prompt_encoder.parameters()
    before = prompt.detach().clone()
    optx_torch.build(recipe, wrapped)[0].step()
    assert not torch.equal(prompt, before)
