"""The values that the two models are run with."""

from collections.abc import Callable, Collection

import jax.numpy as jnp
import numpy as np
import torch

from optx.parity.arrays import Array, has_values, to_numpy
from optx.parity.pairing.models import STATISTICS, FlaxModel, TorchModel, torch_key
from optx.spec.tensors import Tensor

Weights = Callable[[str], Array]
"""Gives any parameter or buffer of the torch model, with floats in float64."""

_SHRINKAGE = 0.1


def tracked_tensors(model: TorchModel, twin: FlaxModel) -> set[str]:
    """The tensors that are given random values: all that the tree seems to hold.

    If it holds only adapters, or no statistics, then the JAX function has values of its own for
    the rest, and torch must keep the same.
    """
    floats = {name: t for name, t in model.parameters.items() if "float" in t.dtype}
    trained = {name: t for name, t in floats.items() if t.trainable}
    held = twin.parameter_count
    if len(trained) < len(floats) and held == sum(t.size for t in trained.values()):
        floats = trained
    statistics = set(filter(model.is_statistic, model.buffers))
    if twin.state or held == sum(model.tensors[name].size for name in {*floats, *statistics}):
        return {*floats, *statistics}
    return set(floats)


def own_weights(model: TorchModel) -> Weights:
    """With zeros for what is on the meta device."""

    def read(name: str) -> Array:
        x = model.values[name]
        return _wide(to_numpy(x if has_values(x) else torch.zeros(x.shape, dtype=x.dtype)))

    return read


def random_weights(model: TorchModel, tracked: Collection[str]) -> Weights:
    """Values under which activations keep their size, and no two tensors are alike."""
    random, own = np.random.default_rng(0), own_weights(model)
    drawn = {name: _draw(random, t) for name, t in model.tensors.items() if name in tracked}
    return lambda name: drawn[name] if name in drawn else own(name)


def small_weights(model: TorchModel, weights: Weights, tracked: Collection[str]) -> Weights:
    """The same with small activations, which show a norm's ε."""

    def read(name: str) -> Array:
        if name not in tracked or model.tensors[name].role == "scale":
            return weights(name)
        power = 2 if torch_key(name) == STATISTICS["var"] else 1
        return np.asarray(weights(name) * _SHRINKAGE**power)

    return read


def _draw(random: np.random.Generator, tensor: Tensor) -> Array:
    is_matrix = sum(size > 1 for size in tensor.shape) > 1
    if tensor.role == "kernel" or (tensor.role is None and is_matrix):
        fan_out = tensor.shape[1 if tensor.fan_in_first else 0] if tensor.role else 0
        fan_in = tensor.size // fan_out if fan_out else tensor.shape[-1]
        return random.normal(0, max(fan_in, 1) ** -0.5, tensor.shape)
    if tensor.role in ("bias", "embedding") or torch_key(tensor.name) == STATISTICS["mean"]:
        return random.normal(0, 0.5, tensor.shape)
    return random.uniform(0.5, 1.5, tensor.shape)  # A scale or a variance must be positive.


def without_twin(twin: FlaxModel, index: int) -> Array:
    """State keeps its values. A parameter gets those that change the least."""
    leaf, array = twin.leaves[index], twin.arrays[index]
    if index in twin.state and has_values(array):
        return _wide(to_numpy(array))
    multiplies = leaf.role == "scale" or torch_key(leaf.key) == STATISTICS["var"]
    return np.full(leaf.shape, float(multiplies))


def _wide(array: Array) -> Array:
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array
