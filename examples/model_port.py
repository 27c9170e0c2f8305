"""torch's transformer encoder, and a Flax port that keeps Flax's defaults. Compare the two.

Run `python examples/model_port.py [PICTURE.png]`.
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import torch

import optx

VOCABULARY, WIDTH, HEADS, LAYERS = 50, 32, 4, 2


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.layers = torch.nn.Sequential()
        for _ in range(LAYERS):
            self.layers.append(
                torch.nn.TransformerEncoderLayer(
                    WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
                )
            )
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.head(self.layers(self.embed(tokens)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x))
        y = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH)(y)


class Port(nn.Module):
    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(LAYERS):
            x = Block()(x)
        return nn.Dense(VOCABULARY)(x)


tokens, labels = np.random.default_rng(0).integers(VOCABULARY, size=(2, 4, 8))


def torch_loss(model: Encoder) -> torch.Tensor:
    logits = model(torch.from_numpy(tokens))
    return torch.nn.functional.cross_entropy(logits.mT, torch.from_numpy(labels))


def flax_loss(variables: Any) -> Any:
    logits = Port().apply(variables, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


model, variables = Encoder(), jax.eval_shape(Port().init, jax.random.key(0), tokens)
report = optx.parity.compare(model, variables, loss=(torch_loss, flax_loss))
print(report)
if __name__ == "__main__" and sys.argv[1:]:
    report.plot(sys.argv[1])
