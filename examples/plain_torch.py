"""A plain torch loop that stops and resumes."""

import io
from typing import Any

import torch
from torch import nn

import optx
import optx_torch

recipe = optx.presets.tinyworlds(learning_rate=0.02, n_updates=50, optimizer="muon")
x = torch.randn(32, 16)
checkpoint = io.BytesIO()

for first in (0, 25):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    optimizer, scheduler = optx_torch.build(recipe, model)
    parts: tuple[Any, ...] = (model, optimizer, scheduler)
    if first:
        checkpoint.seek(0)
        for part, state in zip(parts, torch.load(checkpoint, weights_only=True), strict=True):
            part.load_state_dict(state)
    for _ in range(25):
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()  # It clips, too.
        scheduler.step()
        optimizer.zero_grad()
    print(f"loss {loss:.4f}, rate {optimizer.learning_rate:.4f}, norm {optimizer.grad_norm:.3f}")
    torch.save([part.state_dict() for part in parts], checkpoint)
