"""The demo's transformer in two more spellings, and all four with the same weights."""

import dataclasses
import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import optx
from optx import parity
from optx.demo import models
from optx.demo.models import FlaxBlock, FlaxModel, Size, TorchModel, attend

SIZE = Size(vocabulary=11, context=5, width=8, heads=2, layers=2)
TOKENS = np.arange(10).reshape(2, 5)


class HeadwiseAttention(models.FlaxAttention):
    @linen.compact
    def __call__(self, x):
        heads = (SIZE.heads, SIZE.width // SIZE.heads)
        boxed = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "heads", None))
        q, k, v = (linen.DenseGeneral(heads, kernel_init=boxed, name=name)(x) for name in "qkv")
        return linen.DenseGeneral(SIZE.width, axis=(-2, -1), name="out")(attend(q, k, v))


class ScannedModel(FlaxModel):
    @linen.nowrap
    def layers(self, x):
        scan = linen.scan(
            lambda block, x, _: (block(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=SIZE.layers,
            metadata_params={linen.PARTITION_NAME: None},
        )
        return scan(FlaxBlock(SIZE, HeadwiseAttention, name="blocks"), x, None)[0]


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        width = SIZE.width
        self.attn_norm, self.mlp_norm = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(
            {k: nnx.Linear(width, width, rngs=rngs) for k in ("q", "k", "v", "out")}
        )
        self.up = nnx.Linear(width, 3 * width, rngs=rngs)
        self.down = nnx.Linear(3 * width, width, rngs=rngs)

    def __call__(self, x):
        q, k, v = (
            self.attn[k](self.attn_norm(x)).reshape(*x.shape[:2], SIZE.heads, -1) for k in "qkv"
        )
        x += self.attn["out"](attend(q, k, v).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class NnxModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.token_embedding = nnx.Embed(SIZE.vocabulary, SIZE.width, rngs=rngs)
        self.position_embedding = nnx.Param(jnp.zeros((SIZE.context, SIZE.width)))
        keys = jax.random.split(rngs(), SIZE.layers)
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)
        self.final_norm = nnx.LayerNorm(SIZE.width, rngs=rngs)

    def __call__(self, tokens):
        x = self.token_embedding(tokens) + self.position_embedding[...]
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.token_embedding.attend(self.final_norm(x))


_STACKED = optx.Layout(stacked={"blocks": 0}, fused=models.LAYOUT.fused)
LAYOUTS = {
    "unrolled": models.LAYOUT,
    "scanned": dataclasses.replace(
        _STACKED,
        axes={
            r"attn\.[qkv]\.weight": "i h d -> (h d) i",
            r"attn\.[qkv]\.bias": "h d -> (h d)",
            r"attn\.out\.weight": "h d o -> o (h d)",
        },
    ),
    "nnx": _STACKED,
}


def torch_model(dtype=torch.float64):
    torch.manual_seed(0)
    model = TorchModel(SIZE)
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.5)
    return model.to(dtype)


@functools.cache
def abstract(way):
    """The function that applies a spelling, and its parameters' shapes."""
    if way == "nnx":
        graph, params = nnx.split(nnx.eval_shape(NnxModel))
        return lambda params, tokens: nnx.merge(graph, params)(tokens), params
    module = {"unrolled": FlaxModel, "scanned": ScannedModel}[way](SIZE)
    return module.apply, jax.eval_shape(module.init, jax.random.key(0), TOKENS)


def twin(way, model):
    """A spelling's parameters, with the model's weights in the model's dtype."""
    dtype = str(model.head.weight.dtype).removeprefix("torch.")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), abstract(way)[1])
    return parity.weights_to_flax(model, shapes, layout=LAYOUTS[way])
