"""A small Mixtral in bfloat16 with Muon, under accelerate's defaults in two CPU processes."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.multiprocessing.spawn import spawn
from transformers import AutoConfig, AutoModelForCausalLM

import optx
import optx_torch

STEPS = 40
# Each expert is one matrix to Muon, although a layer keeps all of them in one tensor.
hidden = optx.Name(r"self_attn|experts") & optx.Ndim(min=2)
recipe = optx.Recipe(
    [
        optx.Group(optx.Muon(adjust_lr="match_rms_adamw"), where=hidden, weight_decay=0.1),
        optx.Group(optx.AdamW()),
    ],
    optx.schedules.warmup_cosine(3e-3, total_steps=STEPS, warmup_steps=5),
    clip_norm=1.0,
)


def train(rank: int, folder: str) -> None:
    # `accelerate launch` does this much.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ.update(OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "mixtral",
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if accelerator.is_main_process:
        print(optx_torch.explain(recipe, model))
    model, optimizer, scheduler = accelerator.prepare(model, *optx_torch.build(recipe, model))

    rows = torch.arange(64).view(2, 2, 16)[rank]
    for count in range(STEPS):
        rate = scheduler.get_last_lr()[0]
        loss = model(input_ids=rows, labels=rows).loss
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()  # accelerate steps it once for each process, and that changes nothing.
        optimizer.zero_grad()
        assert rate == optx_torch.metrics(optimizer)["learning_rate"] == recipe.schedule(count)
        if count % 5 == 0:
            accelerator.print(f"step {count:2}: rate {rate:.2e}, loss {loss:.3f}")
    accelerator.print(f"{accelerator.num_processes} processes made the recipe's {STEPS} updates")
    dist.barrier()
    dist.destroy_process_group()
    # Skip Python's shutdown: gloo's threads still run, and abort if they free a tensor during it.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawn(train, (folder,), nprocs=2)
