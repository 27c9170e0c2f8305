"""Random pairs of models, each sound or with one fault planted in JAX.

A model is a stem, a block that repeats, and a head. The Flax layers have names that say nothing,
and are made in a random order.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

WIDTH, HEADS, CLASSES, BATCH, LENGTH = 12, 2, 7, 4, 5
_random = np.random.default_rng(0)
IMAGES = _random.normal(size=(BATCH, 6, 6, 3)).astype(np.float32)
TOKENS, LABELS = _random.integers(CLASSES, size=(2, BATCH, LENGTH))

FAULTS = {
    # The cause, the module that must be named, and the others that may be.
    "convolutional": {
        "padding": ("forward", "stem.conv"),
        "dilation": ("forward", "{}.conv2"),
        "epsilon": ("forward", "{}.norm1"),
        "activation": ("forward", "{}.conv2", "{}.norm1"),
        "residual": ("forward", "{}.norm2", "{previous}", "{next}"),
        "pooling": ("forward", "head.fc", "{last}.norm2"),
        "momentum": ("statistics", "{}.norm1"),
        "stop_gradient": ("gradient", "{}.norm1"),
        "sum": ("loss",),
    },
    "attention": {
        "epsilon": ("forward", "{}.norm1"),
        "activation": ("forward", "{}.fc2", "{}.fc1"),
        "scale": ("forward", "{}.out", "{}.qkv", "{}.q", "{}.k", "{}.v"),
        "rotation": ("forward", "{}.out", "{}.qkv", "{}.q", "{}.k", "{}.v"),
        "mask": ("forward", "{}.out", "{}.qkv", "{}.q", "{}.k", "{}.v"),
        "residual": ("forward", "{}.out", "{}.norm1", "{}.norm2", "{previous}"),
        "embedding": ("forward", "stem.embed", "{first}"),
        "stop_gradient": ("gradient", "{}.fc1"),
        "smoothing": ("loss",),
        "sum": ("loss",),
    },
    "recurrent": {
        "epsilon": ("forward", "{}.norm1"),
        "activation": ("forward", "{}.fc", "{next}"),
        "gate": ("forward", "{}.rnn", "{previous}"),
        "reverse": ("forward", "{}.rnn", "{previous}"),
        "stop_gradient": ("gradient", "{}.norm1"),
        "sum": ("loss",),
    },
}


@dataclass(frozen=True)
class Draw:
    seed: int
    family: str
    library: str
    scanned: bool
    remat: bool
    depth: int
    variant: str
    activation: str
    dropout: float
    fault: str | None
    block: int
    """Where the fault is. In a scanned model it is in every block."""

    def has(self, fault, block=None):
        return self.fault == fault and block in (None, self.block)


def draw(seed):
    """Any twelve seeds in a row have every family, in both libraries, scanned and not."""
    rng, family = random.Random(seed), list(FAULTS)[seed % 3]
    library, scanned, depth = ("linen", "nnx")[seed % 2], seed // 6 % 2 == 1, rng.choice([2, 3])
    variants = {
        "convolutional": ["batch", "group"],
        "attention": ["fused", "separate", "post-norm"],
        # NNX's GRU lacks one of the biases.
        "recurrent": ["LSTMCell", "OptimizedLSTMCell", *["GRUCell"] * (library == "linen")],
    }
    fault = rng.choice(list(FAULTS[family]))
    variant = "batch" if fault == "momentum" else rng.choice(variants[family])
    settings = (
        rng.random() < 0.3,
        depth,
        variant,
        rng.choice(list(ACTIVATIONS)),
        rng.choice([0, 0.2]),
    )
    return Draw(
        seed, family, library, scanned, *settings, fault, 0 if scanned else rng.randrange(depth)
    )


ACTIVATIONS = {
    # In torch, in JAX, and what a port has by mistake.
    "relu": (functional.relu, jax.nn.relu, jax.nn.leaky_relu),
    "gelu": (functional.gelu, lambda x: jax.nn.gelu(x, approximate=False), jax.nn.gelu),
    "silu": (functional.silu, jax.nn.silu, jax.nn.mish),
}


class Layer(NamedTuple):
    """A Flax class, the arguments that only NNX needs, and the others."""

    name: str
    sizes: tuple[int, ...]
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}  # noqa: RUF012


@dataclass(eq=False)
class Part:
    torch_layers: Callable[[], dict[str, nn.Module]]
    in_torch: Callable
    flax_layers: dict[str, Layer] = field(default_factory=dict)
    in_jax: Callable = None


def dense(inputs, outputs):
    return Layer("Dense", (inputs,), (outputs,))


def layer_norm(d, block):
    epsilon = 1e-6 if block is not None and d.has("epsilon", block) else 1e-5
    return Layer("LayerNorm", (WIDTH,), (), {"epsilon": epsilon})


def activations(d, block):
    in_torch, right, wrong = ACTIVATIONS[d.activation]
    return in_torch, wrong if d.has("activation", block) else right


def stopped(d, block, x):
    return jax.lax.stop_gradient(x) if d.has("stop_gradient", block) else x


def convolutional(d, block):
    def torch_norm():
        return nn.BatchNorm2d(WIDTH) if d.variant == "batch" else nn.GroupNorm(3, WIDTH)

    def norm(first=False):
        keywords = {"epsilon": 1e-6 if first and d.has("epsilon", block) else 1e-5}
        if d.variant == "group":
            return Layer("GroupNorm", (WIDTH,), (3,), keywords)
        momentum = 0.1 if first and d.has("momentum", block) else 0.9
        return Layer("BatchNorm", (WIDTH,), (False,), keywords | {"momentum": momentum})

    def conv(inputs, stride=1, padding=1, **keywords):
        return Layer("Conv", (inputs,), (WIDTH, (3, 3), stride), {"padding": padding, **keywords})

    act, ours = activations(d, block)
    right = ACTIVATIONS[d.activation][1]
    stem = Part(
        lambda: {"conv": nn.Conv2d(3, WIDTH, 3, 2, 1), "norm": torch_norm()},
        lambda m, x: act(m.norm(m.conv(x.permute(0, 3, 1, 2)))),
        {"conv": conv(3, 2, "SAME" if d.has("padding") else 1), "norm": norm()},
        lambda m, x: right(m["norm"](m["conv"](x))),
    )
    dilation = 2 if d.has("dilation", block) else 1

    def in_jax(m, x):
        y = m["drop"](ours(stopped(d, block, m["norm1"](m["conv1"](x)))))
        return right(x + m["norm2"](m["conv2"](y)) * (0.5 if d.has("residual", block) else 1))

    body = Part(
        lambda: {
            "conv1": nn.Conv2d(WIDTH, WIDTH, 3, 1, 1, bias=False),
            "norm1": torch_norm(),
            "drop": nn.Dropout(d.dropout),
            "conv2": nn.Conv2d(WIDTH, WIDTH, 3, 1, 1),
            "norm2": torch_norm(),
        },
        lambda m, x: act(x + m.norm2(m.conv2(m.drop(act(m.norm1(m.conv1(x))))))),
        {
            "conv1": conv(WIDTH, use_bias=False),
            "norm1": norm(first=True),
            "drop": Layer("Dropout", (), (d.dropout,), {"deterministic": False}),
            "conv2": conv(WIDTH, padding=dilation, kernel_dilation=dilation),
            "norm2": norm(),
        },
        in_jax,
    )
    head = Part(
        lambda: {"fc": nn.Linear(WIDTH, CLASSES)},
        lambda m, x: m.fc(x.mean((2, 3))),
        {"fc": dense(WIDTH, CLASSES)},
        lambda m, x: m["fc"](x.max((1, 2)) if d.has("pooling") else x.mean((1, 2))),
    )
    return stem, body, head


def ends_for_tokens(d):
    scale = 1 if d.has("embedding") else 2
    stem = Part(
        lambda: {"embed": nn.Embedding(CLASSES, WIDTH)},
        lambda m, x: 2 * m.embed(x),
        {"embed": Layer("Embed", (), (CLASSES, WIDTH))},
        lambda m, x: scale * m["embed"](x),
    )
    head = Part(
        lambda: {"norm": nn.LayerNorm(WIDTH), "fc": nn.Linear(WIDTH, CLASSES)},
        lambda m, x: m.fc(m.norm(x)),
        {"norm": layer_norm(d, None), "fc": dense(WIDTH, CLASSES)},
        lambda m, x: m["fc"](m["norm"](x)),
    )
    return stem, head


def rotated(xp, x, interleaved=False):
    """Rotary positions on (batch, length, heads, size), in torch or in JAX."""
    half = x.shape[-1] // 2
    angles = xp.arange(LENGTH)[:, None, None] * 100 ** (-xp.arange(half) / half)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    parts = a * xp.cos(angles) - b * xp.sin(angles), a * xp.sin(angles) + b * xp.cos(angles)
    return xp.stack(parts, -1).reshape(x.shape) if interleaved else xp.concatenate(parts, -1)


def attention(d, block):
    act, ours = activations(d, block)
    heads = (BATCH, LENGTH, HEADS, -1)

    def layers():
        projections = {name: nn.Linear(WIDTH, WIDTH) for name in "qkv"}
        return {
            "norm1": nn.LayerNorm(WIDTH),
            **({"qkv": nn.Linear(WIDTH, 3 * WIDTH)} if d.variant == "fused" else projections),
            "out": nn.Linear(WIDTH, WIDTH),
            "norm2": nn.LayerNorm(WIDTH),
            "fc1": nn.Linear(WIDTH, 2 * WIDTH),
            "fc2": nn.Linear(2 * WIDTH, WIDTH),
        }

    def residually(x, first, second, norm1, norm2):
        if d.variant == "post-norm":
            x = norm1(x + first(x))
            return norm2(x + second(x))
        x = x + first(norm1(x))
        return x + second(norm2(x))

    def in_torch(m, x):
        def attend(x):
            parts = m.qkv(x).chunk(3, -1) if d.variant == "fused" else (m.q(x), m.k(x), m.v(x))
            q, k, v = (part.reshape(heads) for part in parts)
            q, k, v = (y.transpose(1, 2) for y in (rotated(torch, q), rotated(torch, k), v))
            mixed = functional.scaled_dot_product_attention(q, k, v, None, d.dropout, True)
            return m.out(mixed.transpose(1, 2).flatten(2))

        return residually(x, attend, lambda x: m.fc2(act(m.fc1(x))), m.norm1, m.norm2)

    def in_jax(m, x):
        def attend(x):
            order = random.Random(d.seed).sample("qkv", 3)
            y = {name: m[name](x).reshape(heads) for name in order}
            q, k = (rotated(jnp, y[name], d.has("rotation", block)) for name in "qk")
            scale = 1.0 if d.has("scale", block) else None
            causal = not d.has("mask", block)
            mixed = jax.nn.dot_product_attention(q, k, y["v"], scale=scale, is_causal=causal)
            out = m["drop"](m["out"](mixed.reshape(x.shape)))
            return 0.7 * out if d.has("residual", block) else out

        def mlp(x):
            return m["fc2"](ours(stopped(d, block, m["fc1"](x))))

        return residually(x, attend, mlp, m["norm1"], m["norm2"])

    flax_layers = {name: dense(WIDTH, WIDTH) for name in ("q", "k", "v", "out")} | {
        "norm1": layer_norm(d, block),
        "norm2": layer_norm(d, None),
        "drop": Layer("Dropout", (), (d.dropout,), {"deterministic": False}),
        "fc1": dense(WIDTH, 2 * WIDTH),
        "fc2": dense(2 * WIDTH, WIDTH),
    }
    stem, head = ends_for_tokens(d)
    return stem, Part(layers, in_torch, flax_layers, in_jax), head


def recurrent(d, block):
    act, ours = activations(d, block)
    kind, hidden = nn.GRU if d.variant == "GRUCell" else nn.LSTM, WIDTH if d.seed % 4 < 2 else 8
    gate = {"gate_fn": jax.nn.hard_sigmoid} if d.has("gate", block) else {}

    def in_jax(m, x):
        x = m["rnn"](x, reverse=d.has("reverse", block), keep_order=True)
        return ours(m["fc"](stopped(d, block, m["norm1"](x))))

    body = Part(
        lambda: {
            "rnn": kind(WIDTH, hidden, batch_first=True),
            "norm1": nn.LayerNorm(hidden),
            "fc": nn.Linear(hidden, WIDTH),
        },
        lambda m, x: act(m.fc(m.norm1(m.rnn(x)[0]))),
        {
            "rnn": Layer(d.variant, (WIDTH,), (hidden,), gate),
            "norm1": layer_norm(d, block)._replace(sizes=(hidden,)),
            "fc": dense(hidden, WIDTH),
        },
        in_jax,
    )
    stem, head = ends_for_tokens(d)
    return stem, body, head


class TorchPart(nn.ModuleDict):
    def __init__(self, part):
        super().__init__(part.torch_layers())
        self.function = part.in_torch

    def forward(self, x):
        return self.function(self, x)


def shuffled(part, seed):
    return random.Random(seed).sample(list(part.flax_layers.items()), len(part.flax_layers))


class LinenPart(linen.Module):
    part: Part
    seed: int

    @linen.compact
    def __call__(self, x, _=None):
        layers = {}
        for key, (name, _, arguments, keywords) in shuffled(self.part, self.seed):
            layer = getattr(linen, name)(*arguments, **keywords)
            layers[key] = linen.RNN(layer) if name.endswith("Cell") else layer
        return self.part.in_jax(layers, x), None


class LinenModel(linen.Module):
    d: Draw
    parts: tuple

    @linen.compact
    def __call__(self, x):
        d, (stem, *blocks, head) = self.d, self.parts
        block = linen.remat(LinenPart) if d.remat else LinenPart
        if d.scanned:
            axes, split = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            block, blocks = linen.scan(block, axes, split_rngs=split, length=d.depth), blocks[:1]
        x, _ = LinenPart(stem, d.seed)(x)
        for part in blocks:
            x, _ = block(part, d.seed)(x, None)
        return LinenPart(head, d.seed)(x)[0]


class NnxPart(nnx.Module):
    def __init__(self, part, seed, rngs):
        self.function, self.keys = part.in_jax, tuple(key for key, _ in shuffled(part, seed))
        self.layers = nnx.List(self.make(*layer, rngs) for _, layer in shuffled(part, seed))

    @staticmethod
    def make(name, sizes, arguments, keywords, rngs):
        if name == "BatchNorm":
            arguments = ()
        layer = getattr(nnx, "Linear" if name == "Dense" else name)
        layer = layer(*sizes, *arguments, **keywords, rngs=rngs)
        return nnx.RNN(layer, rngs=rngs) if name.endswith("Cell") else layer

    def __call__(self, x):
        return self.function(dict(zip(self.keys, self.layers, strict=True)), x)


class NnxModel(nnx.Module):
    def __init__(self, d, parts):
        (stem, *blocks, head), rngs, self.d = parts, nnx.Rngs(0), d
        self.stem, self.head = NnxPart(stem, d.seed, rngs), NnxPart(head, d.seed, rngs)
        if d.scanned:
            make = nnx.vmap(lambda key: NnxPart(blocks[0], d.seed, nnx.Rngs(key)))
            self.stack = make(jax.random.split(jax.random.key(0), d.depth))
        else:
            self.stack = nnx.List(NnxPart(part, d.seed, rngs) for part in blocks)

    def __call__(self, x):
        def apply(x, block):
            return block(x)

        apply, x = nnx.remat(apply) if self.d.remat else apply, self.stem(x)
        if self.d.scanned:
            return self.head(
                nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
            )
        for block in self.stack:
            x = apply(x, block)
        return self.head(x)


def make(d):
    """The arguments of `compare`: the model, the shapes of its twin's variables, and the losses."""
    family = {"convolutional": convolutional, "attention": attention, "recurrent": recurrent}
    own = [family[d.family](d, block) for block in range(d.depth)]
    parts = (own[0][0], *(body for _, body, _ in own), own[0][2])
    x, labels = (IMAGES, LABELS[:, 0]) if d.family == "convolutional" else (TOKENS, LABELS)
    torch.manual_seed(d.seed)
    model = nn.Sequential()
    model.stem = TorchPart(parts[0])
    model.blocks = nn.Sequential(*map(TorchPart, parts[1:-1]))
    model.head = TorchPart(parts[-1])

    def in_torch(model):
        logits = model(torch.from_numpy(x)).flatten(0, -2)
        return functional.cross_entropy(logits, torch.from_numpy(labels).flatten())

    def loss(logits):
        targets = jax.nn.one_hot(labels, CLASSES)
        targets = optax.smooth_labels(targets, 0.1) if d.has("smoothing") else targets
        losses = optax.softmax_cross_entropy(logits, targets)
        return losses.sum() if d.has("sum") else losses.mean()

    if d.library == "linen":
        twin = LinenModel(d, parts)
        shapes = jax.eval_shape(twin.init, jax.random.key(0), x)

        def in_jax(variables):
            rngs = {"dropout": jax.random.key(1)}
            logits, changed = twin.apply(variables, x, rngs=rngs, mutable=["batch_stats"])
            return loss(logits), changed
    else:
        graph, shapes = nnx.split(nnx.eval_shape(lambda: NnxModel(d, parts)))

        def in_jax(state):
            twin = nnx.merge(graph, state)
            return loss(twin(x)), nnx.state(twin, nnx.BatchStat)

    return model, shapes, (in_torch, in_jax)


def sound(d):
    return replace(d, fault=None)


def is_located(d, finding):
    """Whether it names the faulty module first, or else the modules on either side of the fault."""
    cause, *places = FAULTS[d.family][d.fault]
    named = list(dict.fromkeys(name.rpartition(".")[0] for name in finding.parameters))
    if finding.cause != cause or not places:
        return finding.cause == cause
    around = ["stem", *(f"blocks.{i}" for i in range(d.depth)), "head"]
    previous, block, following = around[d.block : d.block + 3]
    if cause == "gradient":  # The backward pass reaches the last of a scanned stack first.
        return named[0] == places[0].format(around[-2] if d.scanned else block)
    nearby = {"previous": previous, "next": following, "first": around[1], "last": around[-2]}
    required, *allowed = (place.format(block, **nearby) for place in places)
    if d.fault == "pooling":
        allowed.append(around[-3])  # The last residual connection.
    if d.scanned:  # The later blocks have the same fault.
        named = [name for name in named if name.startswith(("stem", block, required))]
    return required in named and all(x == required or x.startswith(tuple(allowed)) for x in named)
