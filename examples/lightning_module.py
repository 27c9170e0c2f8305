"""Lightning, with one call for `configure_optimizers`."""

from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optx
import optx_torch

STEPS = 40


class Regressor(lightning.LightningModule):
    def __init__(self, recipe: optx.Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = (self.net(batch[0]) - batch[0].sin()).square().mean()
        if self.global_step % 10 == 0:
            print(f"loss {loss:.4f}")
        return loss

    def configure_optimizers(self) -> Any:
        return optx_torch.configure_optimizers(self.recipe, self)


torch.manual_seed(0)
recipe = optx.Recipe(
    [optx.Group(optx.AdamW(b2=0.95), weight_decay=0.1)],
    optx.schedules.warmup_cosine(0.02, total_steps=STEPS, warmup_steps=4),
    decay=optx.Ndim(min=2),
    clip_norm=1.0,
)
batches = DataLoader(TensorDataset(torch.randn(64, 16)), batch_size=16)
lightning.Trainer(max_steps=STEPS, devices=1, barebones=True).fit(Regressor(recipe), batches)
