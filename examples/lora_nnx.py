"""LoRA with NNX, under Muon. `lora_torch.py` follows the same recipe with peft."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import optx

STEPS = 60
recipe = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Name("lora_"), weight_decay=0.01),
        optx.Group(optx.AdamW()),  # For whatever else is trained, such as a new head.
    ],
    optx.schedules.warmup_cosine(0.03, total_steps=STEPS, warmup_steps=5),
    clip_norm=1.0,
)

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.LoRALinear(16, 64, lora_rank=4, rngs=rngs),
    jax.nn.gelu,
    nnx.LoRALinear(64, 16, lora_rank=4, rngs=rngs),
)
print(optx.explain(recipe, nnx.state(model, nnx.LoRAParam)))
optimizer = nnx.Optimizer(model, optx.build(recipe), wrt=nnx.LoRAParam)
x = jax.random.normal(jax.random.key(0), (32, 16))


@nnx.jit
def step(model: nnx.Sequential, optimizer: Any) -> Any:
    loss, grads = nnx.value_and_grad(
        lambda m: ((m(x) - jnp.sin(x)) ** 2).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)
    )(model)
    optimizer.update(model, grads)
    return loss


for count in range(STEPS):
    loss = step(model, optimizer)
    if count % 10 == 0:
        print(f"loss {loss:.4f}")
