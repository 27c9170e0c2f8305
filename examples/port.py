"""A port with two common faults. Run `optx check examples/port.py`."""

from typing import Any

import jax
import optax
import torch
from transformers import get_cosine_schedule_with_warmup

from optx.demo.models import LAYOUT, FlaxModel, Size, TorchModel

size = Size(vocabulary=64)
model = TorchModel(size)
params = jax.eval_shape(FlaxModel(size).init, jax.random.key(0), jax.numpy.zeros((1, 32), int))
layout, total_steps, torch_clip_norm = LAYOUT, 20_000, 1.0


def make_optimizer(model: torch.nn.Module) -> Any:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-4)
    return optimizer, get_cosine_schedule_with_warmup(optimizer, 2000, total_steps)


def all_but(*keys: str) -> Any:
    return lambda params: jax.tree.map_with_path(lambda path, _: path[-1].key not in keys, params)


rate = optax.warmup_cosine_decay_schedule(0.0, 3e-4, 2000, total_steps - 2000)
adamw = optax.adamw(rate, weight_decay=0.1, mask=all_but("bias"))
tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)
