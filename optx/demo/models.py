"""One transformer, written as each framework's users would write it."""

from dataclasses import dataclass

import flax.linen as linen
import jax
import jax.numpy as jnp
import torch
from torch import nn
from torch.nn import functional

from optx.spec.layout import Layout

LAYOUT = Layout(
    rename={r"blocks_(\d+)": r"blocks.\1"},
    fused={"attn.qkv": ("attn.q", "attn.k", "attn.v")},
)


@dataclass(frozen=True)
class Size:
    vocabulary: int
    context: int = 32
    width: int = 48
    heads: int = 4
    layers: int = 2


class TorchBlock(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attn_norm = nn.LayerNorm(size.width, eps=1e-6)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(size.width, 3 * size.width), "out": nn.Linear(size.width, size.width)}
        )
        self.mlp_norm = nn.LayerNorm(size.width, eps=1e-6)
        self.up = nn.Linear(size.width, 3 * size.width)
        self.down = nn.Linear(3 * size.width, size.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.attn["qkv"](self.attn_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["out"](mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return torch.add(x, self.down(hidden))


class TorchModel(nn.Module):
    """With fused QKV and a tied head."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(size.vocabulary, size.width)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(size.context, size.width))
        self.blocks = nn.ModuleList(TorchBlock(size) for _ in range(size.layers))
        self.final_norm = nn.LayerNorm(size.width, eps=1e-6)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.head.weight = self.token_embedding.weight
        nn.init.normal_(self.head.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.token_embedding(tokens) + self.position_embedding
        for block in self.blocks:
            x = block(x)
        logits: torch.Tensor = self.head(self.final_norm(x))
        return logits


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal attention over `(batch, position, head, feature)`."""
    return jnp.asarray(linen.dot_product_attention(q, k, v, mask=jnp.tri(q.shape[1], dtype=bool)))


class FlaxAttention(linen.Module):
    size: Size

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        by_head = (*x.shape[:2], self.size.heads, -1)
        q, k, v = (linen.Dense(self.size.width, name=name)(x).reshape(by_head) for name in "qkv")
        return linen.Dense(self.size.width, name="out")(attend(q, k, v).reshape(x.shape))


class FlaxBlock(linen.Module):
    size: Size
    attention: type[FlaxAttention] = FlaxAttention

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.size, name="attn")(linen.LayerNorm(name="attn_norm")(x))
        hidden = linen.Dense(3 * self.size.width, name="up")(linen.LayerNorm(name="mlp_norm")(x))
        return x + linen.Dense(self.size.width, name="down")(jax.nn.gelu(hidden))


class FlaxModel(linen.Module):
    """With separate Q, K and V."""

    size: Size

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = linen.Embed(self.size.vocabulary, self.size.width, name="token_embedding")
        shape = (self.size.context, self.size.width)
        x = embed(tokens) + self.param("position_embedding", linen.initializers.normal(0.1), shape)
        return embed.attend(linen.LayerNorm(name="final_norm")(self.layers(x)))

    @linen.nowrap
    def layers(self, x: jax.Array) -> jax.Array:
        for layer in range(self.size.layers):
            x = FlaxBlock(self.size, name=f"blocks_{layer}")(x)
        return x
