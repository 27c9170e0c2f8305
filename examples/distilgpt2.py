"""Fine-tune distilgpt2 with stock torch AdamW, carry the run to a Flax twin, and go on in both.

It downloads distilbert/distilgpt2 (350 MB) from Hugging Face.
"""

from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import optax
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import optx
from optx import parity

NAME, BEFORE, AFTER, RATE = "distilbert/distilgpt2", 5, 5, 1e-4
TOTAL = BEFORE + AFTER


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadAttention(12, name="attn")(nn.LayerNorm(1e-5, name="ln_1")(x), mask=mask)
        hidden = jax.nn.gelu(nn.Dense(3072, name="up")(nn.LayerNorm(1e-5, name="ln_2")(x)))
        return x + nn.Dense(768, name="down")(hidden), None


class Twin(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(50_257, 768, name="wte")
        x = embed(tokens) + nn.Embed(1024, 768, name="wpe")(jax.numpy.arange(tokens.shape[1]))
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=6)
        return embed.attend(nn.LayerNorm(1e-5, name="ln_f")(blocks(name="h")(x, None)[0]))


# GPT-2's Conv1D keeps fan-in first, as Flax does, so nothing is transposed.
LAYOUT = optx.Layout(
    stacked={"h": 0},
    rename={
        "^": "transformer.",
        r"\.up\.": ".mlp.c_fc.",
        r"\.down\.": ".mlp.c_proj.",
        r"\.out\.": ".c_proj.",
    },
    axes={
        r"(query|key|value)\.weight": "i h d -> i (h d)",
        r"(query|key|value)\.bias": "h d -> (h d)",
        r"attn\.c_proj\.weight": "h d o -> (h d) o",
        r"mlp\..*\.weight": "i o -> i o",
    },
    fused={"c_attn": ("query", "key", "value")},
)

model: Any = AutoModelForCausalLM.from_pretrained(NAME)  # In evaluation mode, so without dropout.
tokens = AutoTokenizer.from_pretrained(NAME)(topics["specialnames"], truncation=True)["input_ids"]
batches = torch.tensor(tokens[: TOTAL * 2 * 48]).view(TOTAL, 2, 48)
optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01)
scheduler = get_linear_schedule_with_warmup(optimizer, 0, TOTAL)
tx = optax.adamw(optax.linear_schedule(RATE, 0, TOTAL), weight_decay=0.01)


def torch_step(batch: torch.Tensor) -> float:
    loss = torch.nn.functional.cross_entropy(
        model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()
    )
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return loss.item()


@jax.jit
def flax_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
    def loss_of(params: Any) -> Any:
        logits = Twin().apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


for batch in batches[:BEFORE]:
    print(f"torch {torch_step(batch):.5f}")

shapes = jax.eval_shape(Twin().init, jax.random.key(0), batches[0].numpy())
params = parity.weights_to_flax(model, shapes, layout=LAYOUT)
state = parity.to_optax(model, optimizer, params, tx, scheduler=scheduler, layout=LAYOUT)

gaps = []
with jax.default_matmul_precision("highest"):
    for batch in batches[BEFORE:]:
        params, state, flax_loss = flax_step(params, state, batch.numpy())
        torch_loss = torch_step(batch)
        gaps.append(abs(torch_loss - float(flax_loss)))
        print(f"torch {torch_loss:.5f}  Flax {flax_loss:.5f}")
print(f"largest gap: {max(gaps):.1e}")
raise SystemExit(0 if max(gaps) < 1e-4 else 1)
