"""Run a test module's `work(rank, folder)` in several processes, joined by gloo on loopback."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def run_ranks(module, count, folder, timeout=300):
    """Return what each rank's `work` returned."""
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    shared = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": str(count)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-m", __name__, module, folder],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=Path(__file__).parents[2],
        )
        for rank in range(count)
    ]
    try:
        codes = [rank.wait(timeout) for rank in ranks]
        assert not any(codes), f"the ranks ended with {codes}, where a negative number is a signal"
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


def main(module, folder):
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    torch.save(importlib.import_module(module).work(rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    # Skip Python's shutdown: gloo's threads still run, and abort if they free a tensor during it.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
