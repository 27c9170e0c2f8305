"""An NNX mixture of experts with accumulation, an average, group metrics and an Orbax resume."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx

import optx

STEPS, MICRO_BATCHES, WIDTH, EXPERTS = 60, 2, 16, 4

recipe = optx.Recipe(
    [
        optx.Group(
            optx.Muon(adjust_lr="match_rms_adamw"),
            where=optx.Key("experts"),
            weight_decay=0.1,
            name="experts",
        ),
        optx.Group(optx.AdamW(), name="router"),
    ],
    optx.schedules.warmup_cosine(0.05, total_steps=STEPS, warmup_steps=5, end_ratio=0.5),
    clip_norm=1.0,
    ema=0.8,
)
# Each kernel holds all the experts along its first axis, and Muon takes them one by one.
layout = optx.Layout(stacked={"experts": 0})


class Expert(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x)))


class MixtureOfExperts(nnx.Module):
    """Each row goes to its two best experts."""

    def __init__(self) -> None:
        router_key, *expert_keys = jax.random.split(jax.random.key(0), 1 + EXPERTS)
        self.router = nnx.Linear(WIDTH, EXPERTS, rngs=nnx.Rngs(router_key))
        self.experts = nnx.vmap(lambda key: Expert(nnx.Rngs(key)))(jnp.stack(expert_keys))

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = self.router(x)
        gates = jax.nn.softmax(logits, where=logits >= jax.lax.top_k(logits, 2)[0][:, -1:])
        outputs = nnx.vmap(lambda expert: expert(x))(self.experts)
        return jnp.einsum("be,ebw->bw", gates, outputs)


def loss_of(model: MixtureOfExperts, seed: Any, rows: int = 32) -> jax.Array:
    x = jax.random.normal(jax.random.key(seed), (rows, WIDTH))
    return jnp.mean((model(x) - jnp.sin(x)) ** 2)


tx: Any = optax.MultiSteps(optx.build(recipe, layout=layout, group_metrics=True), MICRO_BATCHES)


def start() -> tuple[MixtureOfExperts, Any]:
    model = MixtureOfExperts()
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def micro_step(model: MixtureOfExperts, optimizer: Any) -> None:
    optimizer.update(model, nnx.grad(loss_of)(model, optimizer.step[...]))


@nnx.jit
def evaluate(model: MixtureOfExperts, optimizer: Any) -> tuple[jax.Array, jax.Array]:
    """The loss of the weights that are trained, and of their average."""
    graph, params = nnx.split(model)
    average = nnx.merge(graph, optx.eval_params(optimizer.opt_state, params, recipe, layout=layout))
    return loss_of(model, -1, 1024), loss_of(average, -1, 1024)


def train(model: MixtureOfExperts, optimizer: Any, steps: range) -> None:
    for step in steps:
        for _ in range(MICRO_BATCHES):
            micro_step(model, optimizer)
        if step % 10 == 9:
            loss, averaged = evaluate(model, optimizer)
            metrics = optx.metrics(optimizer.opt_state)
            print(
                f"step {step + 1}: loss {loss:.4f}, of the average {averaged:.4f}; "
                f"router/grad_norm {metrics['router/grad_norm']:.4f}, "
                f"experts/update_ratio {metrics['experts/update_ratio']:.4f}"
            )


def state_of(model: MixtureOfExperts, optimizer: Any) -> dict[str, Any]:
    return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}


first, resumed = start(), start()
print(optx.explain(recipe, first[0], layout=layout))
train(*first, range(STEPS // 2))
with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path(folder, "half"), state_of(*first))
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(Path(folder, "half"), state_of(*resumed))
nnx.update(resumed[0], restored["model"])
nnx.update(resumed[1], restored["optimizer"])

for name, run in (("the first run", first), ("the resumed run", resumed)):
    print(f"{name} goes on:")
    train(*run, range(STEPS // 2, STEPS))
assert jax.tree.all(jax.tree.map(jnp.array_equal, state_of(*first), state_of(*resumed)))
assert "torch" not in sys.modules
print("both end with the same bits")
