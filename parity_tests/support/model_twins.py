"""Well-known models in torch, and their twins as a Flax user would write them."""

import functools
from dataclasses import dataclass
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, VOCABULARY = 8, 2, 2, 11
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 5))
IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)


@dataclass
class Twins:
    model: nn.Module
    shapes: Any
    in_torch: Any
    in_jax: Any

    @property
    def forward(self):
        return self.in_torch, self.in_jax


def with_linen(model, twin, x, in_torch=None):
    shapes = jax.eval_shape(twin.init, jax.random.key(0), x)
    in_torch = in_torch or (lambda model: model(torch.from_numpy(x)))
    return Twins(model, shapes, in_torch, lambda variables: twin.apply(variables, x))


def on_images(model):
    return model(torch.from_numpy(IMAGES).permute(0, 3, 1, 2))


def on_tokens(model):
    return model(torch.from_numpy(TOKENS)).logits


class BasicBlock(nn.Module):
    """With the names of timm and torchvision."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4)
        self.layer1 = nn.Sequential(BasicBlock(4, 4, 1), BasicBlock(4, 4, 1))
        self.layer2 = nn.Sequential(BasicBlock(4, 8, 2))
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer2(self.layer1(x)).mean((2, 3)))


class ResNetBlock(linen.Module):
    width: int
    stride: int
    norm: Any

    @linen.compact
    def __call__(self, x):
        conv = functools.partial(linen.Conv, self.width, use_bias=False)
        y = linen.relu(self.norm()(conv((3, 3), self.stride, padding=1)(x)))
        y = self.norm()(conv((3, 3), padding=1)(y))
        if x.shape != y.shape:
            x = self.norm()(conv((1, 1), self.stride)(x))
        return linen.relu(x + y)


class FlaxResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        norm = functools.partial(linen.BatchNorm, use_running_average=True)
        x = linen.relu(norm()(linen.Conv(4, (3, 3), use_bias=False)(x)))
        x = linen.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for width, stride in [(4, 1), (4, 1), (8, 2)]:
            x = ResNetBlock(width, stride, norm)(x)
        return linen.Dense(8)(x.mean((1, 2)))


def resnet():
    return with_linen(ResNet(), FlaxResNet(), IMAGES, on_images)


class VitBlock(nn.Module):
    """With timm's names and fused projection."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(WIDTH, 3 * WIDTH), "proj": nn.Linear(WIDTH, WIDTH)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(WIDTH, 4 * WIDTH), "fc2": nn.Linear(4 * WIDTH, WIDTH)}
        )

    def forward(self, x):
        qkv = self.attn.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv.unbind(0))
        x = x + self.attn.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.fc2(functional.gelu(self.mlp.fc1(self.norm2(x))))


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(torch.randn(1, 5, WIDTH) * 0.02)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, WIDTH, 4, 4)})
        self.blocks = nn.Sequential(*(VitBlock() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH, 1e-6), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.patch_embed.proj(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1) + self.pos_embed
        return self.head(self.norm(self.blocks(x))[:, 0])


class EncoderBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        x += linen.MultiHeadDotProductAttention(HEADS)(linen.LayerNorm()(x))
        y = linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x)), approximate=False)
        return x + linen.Dense(WIDTH)(y)


class FlaxVit(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(WIDTH, (4, 4), 4, name="embedding")(x).reshape(len(x), -1, WIDTH)
        token = self.param("cls", linen.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += self.param("pos_embedding", linen.initializers.normal(0.02), x.shape[1:])
        for _ in range(LAYERS):
            x = EncoderBlock()(x)
        return linen.Dense(WIDTH)(linen.LayerNorm()(x[:, 0]))


def vit():
    return with_linen(Vit(), FlaxVit(), IMAGES, on_images)


class GptBlock(linen.Module):
    epsilon: float

    @linen.compact
    def __call__(self, x):
        mask = linen.make_causal_mask(x[..., 0])
        x += linen.MultiHeadAttention(HEADS)(linen.LayerNorm(self.epsilon)(x), mask=mask)
        # The outer layer is made first, so it is Dense_0.
        return x + linen.Dense(WIDTH)(
            linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm(self.epsilon)(x)))
        )


class FlaxGpt(linen.Module):
    epsilon: float = 1e-5

    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(VOCABULARY, WIDTH)
        x = linen.Embed(VOCABULARY, WIDTH)(jnp.arange(tokens.shape[1])) + embed(tokens)
        for _ in range(LAYERS):
            x = GptBlock(self.epsilon)(x)
        return embed.attend(linen.LayerNorm(self.epsilon)(x))


def gpt2(**twin):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=VOCABULARY,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        bos_token_id=0,
        eos_token_id=0,
    )
    return with_linen(GPT2LMHeadModel(config), FlaxGpt(**twin), TOKENS, on_tokens)


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    turned = jax.lax.complex(x[..., :half], x[..., half:]) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1)


class LlamaBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        dense = functools.partial(linen.DenseGeneral, use_bias=False)
        y = linen.RMSNorm()(x)
        v, k, q = (dense((heads, WIDTH // HEADS))(y) for heads in (1, 1, HEADS))
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += dense(WIDTH, axis=(-2, -1))(mixed)
        y = linen.RMSNorm()(x)
        up, gate = dense(2 * WIDTH)(y), dense(2 * WIDTH)(y)
        return x + dense(WIDTH)(linen.silu(gate) * up), None


class FlaxLlama(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        stack = linen.scan(
            linen.remat(LlamaBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=LAYERS,
        )
        x, _ = stack()(linen.Embed(VOCABULARY, WIDTH)(tokens), None)
        return linen.Dense(VOCABULARY, use_bias=False)(linen.RMSNorm()(x))


def torch_llama(key_heads=1):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=key_heads,
    )
    return LlamaForCausalLM(config)


def llama():
    return with_linen(torch_llama(), FlaxLlama(), TOKENS, on_tokens)


class AdaptedBlock(nnx.Module):
    def __init__(self, rngs):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.wq = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, use_bias=False, rngs=rngs)
        self.wv = nnx.LoRA(WIDTH, 2, WIDTH, base_module=linear(WIDTH, WIDTH), rngs=rngs)
        self.wk, self.wo = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
        self.w1, self.w3 = linear(WIDTH, 2 * WIDTH), linear(WIDTH, 2 * WIDTH)
        self.w2 = linear(2 * WIDTH, WIDTH)

    def __call__(self, x):
        y = self.norms[0](x)
        v, k, q = (w(y).reshape(*x.shape[:2], HEADS, -1) for w in (self.wv, self.wk, self.wq))
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += self.wo(mixed.reshape(x.shape))
        y = self.norms[1](x)
        return x + self.w2(nnx.silu(self.w1(y)) * self.w3(y))


class AdaptedLlama(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List(AdaptedBlock(rngs) for _ in range(LAYERS))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.output = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.output(self.norm(x))


def lora():
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(torch_llama(key_heads=HEADS), config)
    graph, shapes = nnx.split(nnx.eval_shape(AdaptedLlama))
    return Twins(model, shapes, on_tokens, lambda state: nnx.merge(graph, state)(TOKENS))


def compact(function):
    """A linen module that calls this function, which may make layers."""

    class Twin(linen.Module):
        @linen.compact
        def __call__(self, x):
            return function(x)

    return Twin()
