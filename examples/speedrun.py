"""A recipe in the style of the modded-nanogpt speed runs, trained in Flax and in torch.

The embeddings, the head and the matrices each have their own curve. Muon iterates with the Polar
Express and warms its momentum up, and its cautious decay falls with the rate.
"""

from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import linen

import optx
import optx_torch
from optx import parity, schedules
from optx.demo.models import LAYOUT, FlaxModel, Size, TorchModel

STEPS = 60


def curve(peak: float, decay_steps: int, warmup_steps: int = 0) -> schedules.Schedule:
    return schedules.wsd(
        peak, total_steps=STEPS, warmup_steps=warmup_steps, decay_steps=decay_steps, end_ratio=0.1
    )


adam = optx.AdamW(0.8, b2=0.95, eps=1e-10)
muon = optx.Muon(schedules.linear(0.85, 0.95, total_steps=20), ns_coefficients="polar_express")
recipe = optx.Recipe(
    [
        optx.Group(adam, where=optx.Name("embedding"), schedule=curve(0.03, 40)),
        optx.Group(adam, where=optx.Name("^head"), schedule=curve(0.004, 20, warmup_steps=5)),
        optx.Group(
            muon,
            where=optx.Ndim(min=2),
            schedule=curve(0.02, 30),
            weight_decay=schedules.linear(0.2, 0.0, total_steps=STEPS),
            cautious_decay=True,
        ),
        optx.Group(adam),
    ],
    curve(0.008, 30),
)


class Twin(FlaxModel):
    """The demo's transformer, with a head of its own."""

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        size = self.size
        x = linen.Embed(size.vocabulary, size.width, name="token_embedding")(tokens)
        x += self.param("position_embedding", linen.initializers.zeros, (size.context, size.width))
        x = linen.LayerNorm(name="final_norm")(self.layers(x))
        return linen.Dense(size.vocabulary, use_bias=False, name="head")(x)


def main() -> None:
    size = Size(vocabulary=32)
    tokens = (np.arange(8)[:, None] * 3 + np.arange(size.context + 1) ** 2) % size.vocabulary
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    torch.manual_seed(0)
    model, twin = TorchModel(size), Twin(size)
    model.head = torch.nn.Linear(size.width, size.vocabulary, bias=False)
    shapes = jax.eval_shape(twin.init, jax.random.key(0), inputs)
    params = parity.weights_to_flax(model, shapes, layout=LAYOUT)
    print(optx.explain(recipe, params, layout=LAYOUT))

    tx = optx.build(recipe, layout=LAYOUT)
    state = tx.init(params)
    optimizer, _ = optx_torch.build(recipe, model)

    def flax_loss(params: Any) -> Any:
        logits = twin.apply(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @jax.jit
    def flax_step(params: Any, state: Any) -> Any:
        loss, grads = jax.value_and_grad(flax_loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    for step in range(STEPS):
        params, state, in_flax = flax_step(params, state)
        logits = model(torch.tensor(inputs))
        in_torch = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(targets))
        in_torch.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            momentum = optimizer.metrics()["group2/momentum"]
            print(
                f"{step}: Flax {in_flax:.4f}, torch {in_torch.item():.4f}, momentum {momentum:.3f}"
            )

    parity.check(
        model, lambda m: optx_torch.build(recipe, m), params, tx, layout=LAYOUT, total_steps=STEPS
    ).raise_if_failed()


if __name__ == "__main__":
    main()
