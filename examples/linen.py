"""A scanned linen model under Muon, in a `TrainState`."""

from typing import Any

import flax.linen as nn
import jax
from flax.training.train_state import TrainState

import optx


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return x + nn.Dense(16)(jax.nn.gelu(nn.LayerNorm()(x))), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> Any:
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return blocks(name="blocks")(x, None)[0]


recipe = optx.Recipe(
    [
        optx.Group(optx.Muon(), where=optx.Key("kernel"), weight_decay=0.01),
        optx.Group(optx.AdamW()),
    ],
    optx.schedules.warmup_cosine(0.02, total_steps=50, warmup_steps=5),
    clip_norm=1.0,
)
# nn.scan stacks the three layers along the first axis of each leaf, and Muon takes them one by one.
layout = optx.Layout(stacked={"blocks": 0})
x = jax.random.normal(jax.random.key(0), (32, 16))
params = Model().init(jax.random.key(1), x)["params"]
print(optx.explain(recipe, params, layout=layout))


@jax.jit
def step(state: TrainState) -> tuple[TrainState, jax.Array]:
    def loss_of(params: Any) -> Any:
        return ((state.apply_fn({"params": params}, x) - jax.numpy.sin(x)) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


state = TrainState.create(
    apply_fn=Model().apply, params=params, tx=optx.build(recipe, layout=layout)
)
for count in range(50):
    state, loss = step(state)
    if count % 10 == 0:
        print(f"loss {loss:.4f}, rate {optx.metrics(state.opt_state)['learning_rate']:.4f}")
