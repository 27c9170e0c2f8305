"""A bfloat16 NNX model, with Kahan summation, in an `nnx.Optimizer`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import optx

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(16, 32, param_dtype=jnp.bfloat16, rngs=rngs),
    jax.nn.gelu,
    nnx.Linear(32, 16, param_dtype=jnp.bfloat16, rngs=rngs),
)
rate = optx.schedules.warmup_cosine(0.02, total_steps=50, warmup_steps=5)
tx = optx.stable_adamw(rate, weight_decay=0.1, mask=optx.wd_mask)
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
x = jax.random.normal(jax.random.key(0), (32, 16))


@nnx.jit
def step(model: nnx.Sequential, optimizer: Any) -> Any:
    loss, grads = nnx.value_and_grad(lambda m: ((m(x) - jnp.sin(x)) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


for count in range(50):
    loss = step(model, optimizer)
    if count % 10 == 0:
        print(f"loss {loss:.4f}")
