"""Muon under FSDP2, in two CPU processes. Build the optimizer after sharding the model."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn

import optx
import optx_torch

recipe = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Key("kernel"), weight_decay=0.01),
        optx.Group(optx.AdamW()),
    ],
    optx.schedules.constant(0.02),
    clip_norm=1.0,
)


def train(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 16))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, _ = optx_torch.build(recipe, model)

    x = torch.randn(2, 16, 16)[rank]
    for count in range(30):
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and count % 10 == 0:
            print(f"loss {loss:.4f}, norm over all shards {optimizer.grad_norm:.3f}")
    dist.barrier()
    dist.destroy_process_group()
    # Skip Python's shutdown: gloo's threads still run, and abort if they free a tensor during it.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawn(train, (folder,), nprocs=2)
