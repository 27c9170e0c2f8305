"""LoRA with peft, under Muon. `lora_nnx.py` follows the same recipe in Flax."""

import peft
import torch
from torch import nn

import optx
import optx_torch

STEPS = 60
recipe = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Name("lora_"), weight_decay=0.01),
        optx.Group(optx.AdamW()),  # For whatever else is trained, such as a new head.
    ],
    optx.schedules.warmup_cosine(0.03, total_steps=STEPS, warmup_steps=5),
    clip_norm=1.0,
)

torch.manual_seed(0)
base = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
# With lora_alpha equal to r, peft scales the adapter by 1, as NNX does.
config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0", "2"])
model = peft.get_peft_model(base, config)
print(optx_torch.explain(recipe, model))
optimizer, _ = optx_torch.build(recipe, model)

x = torch.randn(32, 16)
for count in range(STEPS):
    loss = (model(x) - x.sin()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if count % 10 == 0:
        print(f"loss {loss:.4f}")
