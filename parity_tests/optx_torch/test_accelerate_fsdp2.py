"""accelerate and the `Trainer` with FSDP2, on two processes."""

import gc
import os
import weakref

import accelerate
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import optx
import optx_torch
from optx_torch.parallel.shards import full_tensor
from optx_torch.trainer import RecipeTrainer
from parity_tests.support.language_models import language_model
from parity_tests.support.processes import run_ranks

RECIPE = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Name(r"layers.*_proj"), weight_decay=0.1),
        optx.Group(optx.AdamW(eps=1e-4)),
    ],
    optx.schedules.warmup_cosine(0.01, total_steps=4, warmup_steps=1, start_ratio=0.1),
    clip_norm=2.0,
)
TOKENS = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(0))


def values(model):
    return {name: full_tensor(p).detach().clone() for name, p in model.named_parameters()}


def allow_fsdp_on_a_cpu():
    """accelerate turns FSDP on only where it finds GPUs. All that follows is its own code."""
    os.environ |= {"ACCELERATE_USE_CPU": "true", "MASTER_ADDR": "127.0.0.1"}
    PartialState(cpu=True)
    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


def fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    allow_fsdp_on_a_cpu()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    return accelerate.Accelerator(fsdp_plugin=plugin)


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and x.untyped_storage().nbytes() > 8:
                self.sizes[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def memory_of_sharding(make_optimizer, device):
    accelerator = fresh_accelerator()
    with torch.device(device):
        model = language_model(layers=2, tied=False)
    old = [weakref.ref(p) for p in model.parameters()]
    with Allocations() as allocations:
        _, optimizer = accelerator.prepare(model, make_optimizer(model))
    gc.collect()
    assert all(hasattr(p, "placements") for p in optimizer.param_groups[0]["params"])
    return allocations.peak, sum(reference() is not None for reference in old)


def with_accelerate(rank, folder, steps):
    accelerator, model = fresh_accelerator(), language_model(layers=2, tied=False)
    model, optimizer, scheduler = accelerator.prepare(model, *optx_torch.build(RECIPE, model))
    if steps.start:
        accelerator.load_state(folder)
    for step in steps:
        rows = TOKENS[4 * step + 2 * rank :][:2]
        accelerator.backward(model(input_ids=rows, labels=rows).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(folder)
    return values(model)


def with_the_trainer(folder, batch, checkpoint=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=batch,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    if options:
        AcceleratorState._reset_state()
        allow_fsdp_on_a_cpu()
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = RecipeTrainer(
        language_model(layers=2, tied=False), arguments, train_dataset=data, recipe=RECIPE
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    assert hasattr(trainer.model.lm_head.weight, "placements") == bool(options)
    return values(trainer.model)


def work(rank, folder):
    makers = {
        "ours": lambda model: optx_torch.build(RECIPE, model)[0],
        "stock": lambda model: torch.optim.AdamW(model.parameters()),
    }
    results = {
        (name, device): memory_of_sharding(make, device)
        for device in ("cpu", "meta")
        for name, make in makers.items()
    }
    results["accelerate"] = [
        with_accelerate(rank, folder / "accelerate", range(first, 4)) for first in (0, 2)
    ]
    AcceleratorState._reset_state(reset_partial_state=True)
    results["trainer"] = [
        with_the_trainer(folder, 2, checkpoint, fsdp=True, fsdp_config={"version": 2})
        for checkpoint in (None, str(folder / "checkpoint-2"))
    ]
    return results


def plain_loop():
    model = language_model(layers=2, tied=False)
    optimizer, scheduler = optx_torch.build(RECIPE, model)
    for rows in TOKENS.split(4):
        model(input_ids=rows, labels=rows).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return values(model)


@pytest.mark.slow
def test_sharding_takes_no_more_memory_than_with_adamw_and_resumes_bit_for_bit(tmp_path):
    expected = plain_loop()
    for result in run_ranks(__name__, 2, tmp_path):
        for device in "cpu", "meta":
            assert result["ours", device] == result["stock", device]
        assert result["ours", "cpu"][0] > 0
        for route in "accelerate", "trainer":
            straight, resumed = result[route]
            torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
            torch.testing.assert_close(straight, expected, rtol=0, atol=1e-5)


def test_the_recipe_trainer_leaves_clipping_to_the_recipe(tmp_path):
    torch.testing.assert_close(with_the_trainer(tmp_path, 4), plain_loop(), rtol=0, atol=1e-6)
    model = language_model(layers=2, tied=False)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(optx.OptxError, match="in place of an optimizer"):
        RecipeTrainer(model, arguments, recipe=RECIPE, optimizers=optx_torch.build(RECIPE, model))
