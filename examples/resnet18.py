"""Fine-tune a pretrained ResNet-18 in torch, carry the run to Flax and back, and compare losses.

It downloads timm/resnet18.a1_in1k (47 MB) from Hugging Face. The torch model has timm's parameter
names, so `timm.create_model` could take its place. Nobody tells optx which tensor is which.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import optax
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import BatchNorm2d, Conv2d, Sequential, functional

from optx import parity

NAME, STEPS_EACH, RATE, DECAY = "timm/resnet18.a1_in1k", 3, 1e-3, 1e-4
STAGES = [(64, 1), (128, 2), (256, 2), (512, 2)]
"""Each has two blocks of this width, the first with this stride."""


class BasicBlock(torch.nn.Module):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        inputs = width // stride
        self.conv1, self.bn1 = Conv2d(inputs, width, 3, stride, 1, bias=False), BatchNorm2d(width)
        self.conv2, self.bn2 = Conv2d(width, width, 3, 1, 1, bias=False), BatchNorm2d(width)
        self.downsample = Sequential()
        if stride > 1:
            self.downsample += Sequential(
                Conv2d(inputs, width, 1, 2, bias=False), BatchNorm2d(width)
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(y + self.downsample(x))


class ResNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = Conv2d(3, 64, 7, 2, 3, bias=False), BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            Sequential(BasicBlock(width, stride), BasicBlock(width, 1)) for width, stride in STAGES
        )
        self.fc = torch.nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> Any:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class Block(nn.Module):
    width: int
    stride: int
    norm: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, self.width, use_bias=False)
        y = nn.relu(self.norm()(conv((3, 3), self.stride, padding=1)(x)))
        y = self.norm()(conv((3, 3), padding=1)(y))
        if self.stride > 1:
            x = self.norm()(conv((1, 1), self.stride)(x))
        return jax.nn.relu(x + y)


class Twin(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        x = nn.relu(norm()(nn.Conv(64, (7, 7), 2, padding=3, use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for width, stride in STAGES:
            x = Block(width, stride, norm)(x)
            x = Block(width, 1, norm)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


def make_optimizer(model: torch.nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), RATE, 0.9, weight_decay=DECAY, nesterov=True)


tx = optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE, 0.9, nesterov=True))

# In float32, rounding flips a few ReLUs, and the two runs drift 1e-4 apart within these steps.
torch.set_default_dtype(torch.float64)
jax.config.update("jax_enable_x64", True)
torch.manual_seed(0)
images = torch.randn(3 * STEPS_EACH, 4, 3, 64, 64)
labels = torch.randint(1000, images.shape[:2])
channels_last = images.permute(0, 1, 3, 4, 2).numpy()


def torch_step(model: torch.nn.Module, optimizer: torch.optim.SGD, step: int) -> float:
    loss = functional.cross_entropy(model(images[step]), labels[step])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@jax.jit
def flax_step(variables: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any, jax.Array]:
    def loss_of(params: Any) -> Any:
        logits, updated = Twin().apply(
            variables | {"params": params}, x, True, mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated

    (loss, updated), grads = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
    updates, state = tx.update(grads, state, variables["params"])
    return updated | {"params": optax.apply_updates(variables["params"], updates)}, state, loss


model = ResNet()
model.load_state_dict(load_file(hf_hub_download(NAME, "model.safetensors")))
optimizer = make_optimizer(model)
for step in range(STEPS_EACH):
    print(f"torch {torch_step(model, optimizer, step):.5f}")

# To Flax: the weights, BatchNorm's statistics and the momentum.
shapes = jax.eval_shape(Twin().init, jax.random.key(0), channels_last[0])
shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float64"), shapes)
forward = (lambda model: model(images[0]), lambda twin: Twin().apply(twin, channels_last[0]))
layout = parity.match(model, shapes, forward=forward)
variables = parity.weights_to_flax(model, shapes, layout=layout)
state = parity.to_optax(model, optimizer, variables["params"], tx, layout=layout, step=STEPS_EACH)

gaps: list[float] = []


def compare(label: str, loss: float, step: int) -> None:
    """The first model stays in torch and goes on, as the run to compare with."""
    reference = torch_step(model, optimizer, step)
    gaps.append(abs(loss - reference))
    print(f"torch {reference:.5f}  {label} {loss:.5f}")


for step in range(STEPS_EACH, 2 * STEPS_EACH):
    variables, state, loss = flax_step(variables, state, channels_last[step], labels[step].numpy())
    compare("in Flax", float(loss), step)

# And back, into a new model and a new optimizer.
returned = ResNet()
returned_optimizer = make_optimizer(returned)
parity.weights_to_torch(variables, returned, layout=layout)
parity.to_torch(variables["params"], state, returned, returned_optimizer, layout=layout, tx=tx)
for step in range(2 * STEPS_EACH, 3 * STEPS_EACH):
    compare("back in torch", torch_step(returned, returned_optimizer, step), step)

print(f"largest gap: {max(gaps):.1e}")
raise SystemExit(0 if max(gaps) < 1e-4 else 1)
