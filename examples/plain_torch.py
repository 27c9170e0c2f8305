"""A plain torch loop that saves a checkpoint halfway, and resumes from it."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import optx
import optx_torch

STEPS = 50
recipe = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Key("kernel"), weight_decay=0.01),
        optx.Group(optx.AdamW()),
    ],
    optx.schedules.warmup_cosine(0.02, total_steps=STEPS, warmup_steps=5),
    clip_norm=1.0,
)
torch.manual_seed(0)
x = torch.randn(32, 16)


def train(steps: int, checkpoint: Path) -> None:
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    optimizer, _ = optx_torch.build(recipe, model)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    for _step in range(steps):
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()  # This also clips the gradients and follows the schedule.
        optimizer.zero_grad()
    print(f"loss {loss:.4f}, rate {optimizer.learning_rate:.2e}, norm {optimizer.grad_norm:.3f}")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)


with tempfile.TemporaryDirectory() as folder:
    train(STEPS // 2, Path(folder, "checkpoint.pt"))
    train(STEPS // 2, Path(folder, "checkpoint.pt"))
