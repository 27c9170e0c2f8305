"""What each of the two models holds: parameters, and state such as BatchNorm's statistics."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from optx.parity.arrays import Array, to_numpy
from optx.parity.private_torch import is_persistent
from optx.spec.layout import Layout, axes
from optx.spec.layout.blocks import Block, Leaf, View, pieces, resolve
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import Tensor
from optx.transforms import trees
from optx_torch.model import bare, describe, modules

STATISTICS = {"mean": "running_mean", "var": "running_var"}
"""BatchNorm's statistics, as Flax and torch call them."""

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_LAYERS = (*_CONVOLUTIONS, nn.BatchNorm2d, nn.BatchNorm3d, nn.Linear, nn.Embedding)


def torch_key(name: str) -> str:
    """The last component of a name, with a statistic in torch's spelling."""
    key = name.rpartition(".")[2]
    return STATISTICS.get(key, key)


class Summand(NamedTuple):
    """The start of a recurrent layer's second bias, which is only ever added to the first."""

    first: str
    values: torch.Tensor


@dataclass(frozen=True)
class TorchModel:
    """A model's parameters, then its buffers, by name."""

    tensors: dict[str, Tensor]
    values: dict[str, torch.Tensor]
    buffers: frozenset[str] = frozenset()
    dispensable: frozenset[str] = frozenset()
    """Buffers that a new model has too, or that have no effect on it."""
    transposed: frozenset[str] = frozenset()
    """The kernels of transposed convolutions."""
    flattening: frozenset[str] = frozenset()
    """The kernels of linear layers that seem to read or write a flattened feature map."""
    summands: dict[str, Summand] = field(default_factory=dict)
    """By the name of the second bias, of which `tensors` and `values` hold only the rest."""

    @functools.cached_property
    def parameters(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors.items() if name not in self.buffers}

    def read(self, name: str) -> Array:
        """A tensor's values, with any that the twin holds in the same leaf added to them."""
        array = to_numpy(self.values[name])
        for summand in (x.values for x in self.summands.values() if x.first == name):
            array = array + np.pad(to_numpy(summand), (0, len(array) - len(summand)))
        return array

    def is_statistic(self, name: str) -> bool:
        return name in self.buffers and torch_key(name) in STATISTICS.values()

    def is_ambiguous(self, name: str, merges: axes.Merges) -> bool:
        """Whether two usual twins hold this kernel in the same shape, but in different orders.

        Flax flattens a feature map with its channels last, unless the twin moves them first. Its
        `ConvTranspose` mirrors the kernel and swaps the channels, unless `transpose_kernel` is set.

        Args:
            name: The torch tensor.
            merges: How the twin's leaf is turned into it.
        """
        shape = self.tensors[name].shape
        as_in_torch = merges == axes.unchanged(len(shape))
        if name in self.transposed:
            return shape[0] == shape[1] or not (as_in_torch or merges == axes.conv(len(shape)))
        return name in self.flattening and not as_in_torch


def read_model(model: nn.Module, *, buffers: bool = True, without: str = "") -> TorchModel:
    """What the model holds.

    Args:
        model: The torch model.
        buffers: Whether to read its buffers too.
        without: A prefix to take off the names.
    """
    described, dispensable = describe(model), set()
    parameters = set(described)
    for prefix, module in modules(model, "") if buffers else ():
        for key, x in module.named_buffers(recurse=False):
            described.setdefault(x, replace(bare(prefix + key, x), trainable=False))
            # BatchNorm reads its count only for a cumulative average.
            idle = key == "num_batches_tracked" and getattr(module, "momentum", None) is not None
            if idle or not is_persistent(module, key):
                dispensable.add(x)
    names = {x: tensor.name.removeprefix(without) for x, tensor in described.items()}

    def kernels(layers: Iterable[nn.Module]) -> frozenset[str]:
        held = (x for layer in layers for x in layer.parameters())
        return frozenset(names[x] for x in held if described[x].role == "kernel")

    return TorchModel(
        tensors={names[x]: replace(tensor, name=names[x]) for x, tensor in described.items()},
        values={name: x for x, name in names.items()},
        buffers=frozenset(names[x] for x in names.keys() - parameters),
        dispensable=frozenset(names[x] for x in dispensable),
        transposed=kernels(x for x in model.modules() if isinstance(x, _TRANSPOSED)),
        flattening=kernels(_flattening_layers(model)),
    )


def _flattening_layers(model: nn.Module) -> Iterator[nn.Linear]:
    """The linear layers that seem to read or write a flattened feature map.

    The model is not run, so this goes by the layers' widths and the order of their definitions.
    """
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    channels = {x.out_channels for x in layers if isinstance(x, _CONVOLUTIONS)}
    latest, features, follows_a_map = channels, set(), False
    for layer, following in itertools.zip_longest(layers, layers[1:]):
        if isinstance(layer, nn.Linear):
            inputs, outputs = layer.in_features, layer.out_features
            # Other features may be joined to the map, so next to one any greater width counts.
            reads = any(1 < n < inputs and (follows_a_map or inputs % n == 0) for n in channels)
            # Twice the channels are a gate, or a scale and a shift.
            n = following.in_channels if isinstance(following, _CONVOLUTIONS) else 1
            writes = n > 1 and outputs % n == 0 and outputs > 2 * n
            if writes or (reads and inputs not in latest and inputs not in features):
                yield layer
            features |= {outputs, outputs // 2}
        elif isinstance(layer, nn.Embedding):
            features.add(layer.embedding_dim)
        else:
            latest = {
                layer.out_channels if isinstance(layer, _CONVOLUTIONS) else layer.num_features
            }
        follows_a_map = not isinstance(layer, nn.Linear | nn.Embedding)


@dataclass(frozen=True)
class FlaxModel:
    """The leaves of a tree that a torch tensor could hold."""

    tree: Any
    leaves: tuple[Leaf, ...]
    """With the paths that a layout reads."""
    arrays: list[Any]
    labels: list[str]
    """The paths as the user knows them."""
    positions: list[int]
    """Where each is in `jax.tree.leaves(tree)`."""
    state: frozenset[int] = frozenset()
    """The leaves that are no parameters, and so may go without a twin."""
    streams: list[str] = field(default_factory=list)
    """The labels of random keys and their counters, which are not among the leaves."""
    cuts: dict[int, slice] = field(default_factory=dict)
    """For each leaf that the layout splits off a larger one, its part of that one's last axis."""

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(x.shape) for i, x in enumerate(self.leaves) if i not in self.state)

    def arrays_in(self, tree: Any) -> list[Any]:
        """The leaves of another tree like this one."""
        flat = jax.tree.leaves(tree)
        whole = (flat[position] for position in self.positions)
        return [_cut(x, self.cuts[i]) if i in self.cuts else x for i, x in enumerate(whole)]

    def with_arrays(self, arrays: Mapping[int, Any]) -> Any:
        """The tree, with these in place of the leaves of the same index."""
        flat, structure = jax.tree.flatten(self.tree)
        for position, indices in itertools.groupby(sorted(arrays), self.positions.__getitem__):
            parts = [arrays[index] for index in indices]
            flat[position] = jnp.concatenate(parts, axis=-1) if parts[1:] else parts[0]
        return jax.tree.unflatten(structure, flat)

    def split(self, layout: Layout) -> "FlaxModel":
        """With the parts of each leaf that the layout splits in its place."""
        leaves: list[Leaf] = []
        origins: list[int] = []
        cuts: dict[int, slice] = {}
        for index, whole in enumerate(self.leaves):
            parts = pieces(whole, layout)
            cuts |= {len(leaves) + number: cut for number, (_, cut) in enumerate(parts)}
            leaves += [leaf for leaf, _ in parts] or [whole]
            origins += [index] * max(len(parts), 1)
        labels = [self.labels[index] for index in origins]
        for index, cut in cuts.items():
            labels[index] += f"[{cut.start}:{cut.stop}]"
        positions = [self.positions[index] for index in origins]
        state = frozenset(i for i, index in enumerate(origins) if index in self.state)
        twin = FlaxModel(self.tree, tuple(leaves), [], labels, positions, state, self.streams, cuts)
        return replace(twin, arrays=twin.arrays_in(self.tree))


def _cut(x: Any, part: slice) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*x.shape[:-1], part.stop - part.start), x.dtype)
    return x[..., part]


@dataclass(frozen=True)
class Models:
    """The two models, and what the user's layout makes of the Flax one."""

    torch: TorchModel
    flax: FlaxModel
    layout: Layout

    @functools.cached_property
    def hints(self) -> Lookup:
        return Lookup(self.layout)

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return resolve(self.flax.leaves, self.layout)

    @functools.cached_property
    def block_of(self) -> dict[int, Block]:
        return {view.index: block for block in self.blocks for view in block.views}

    @functools.cached_property
    def views(self) -> dict[int, View]:
        return {view.index: view for block in self.blocks for view in block.views}

    @functools.cached_property
    def spelled(self) -> list[Block]:
        """The blocks that the layout, as it stands, gives torch's own names and shapes."""
        return list(filter(self._is_spelled, self.blocks))

    def name(self, view: View) -> str:
        """What the layout calls the tensor that holds the leaf's first layer."""
        return self.block_of[view.index].tensors[0].name

    def _is_spelled(self, block: Block) -> bool:
        ours, theirs = block.tensors[0], [self.torch.tensors.get(t.name) for t in block.tensors]
        if not all(tensor and tensor.shape == ours.shape for tensor in theirs):
            return False
        inputs_first = any(tensor and tensor.fan_in_first for tensor in (ours, *theirs))
        return block.views[0].declared or not (inputs_first and block.views[0].leaf.is_kernel)


def with_one_bias(module: nn.Module, model: TorchModel, twin: FlaxModel) -> TorchModel:
    """Take the two biases of torch's recurrent layers for one, if the twin has no room for both.

    As in Flax, an LSTM keeps the hidden state's bias, and other layers keep the input's. The last
    third of a GRU's second bias is gated, so it stays a tensor of its own.
    """
    names, summands = {x: name for name, x in model.values.items()}, {}
    for layer in (x for x in module.modules() if isinstance(x, nn.RNNBase | nn.RNNCellBase)):
        own = dict(layer.named_parameters(recurse=False))
        for key in (key for key in own if key.startswith("bias_ih")):
            first, second = own[key], own[key.replace("_ih", "_hh")]
            if isinstance(layer, nn.LSTM | nn.LSTMCell):
                first, second = second, first
            rows = 2 * layer.hidden_size if isinstance(layer, nn.GRU | nn.GRUCell) else len(second)
            summands[names[second]] = Summand(names[first], second.detach()[:rows])
    lacking = sum(tensor.size for tensor in model.parameters.values()) - twin.parameter_count
    if 2 * lacking <= sum(len(x.values) for x in summands.values()):
        return model
    tensors, values = dict(model.tensors), dict(model.values)
    for name, summand in summands.items():
        values[name] = values[name].detach()[len(summand.values) :]
        tensors[name] = replace(tensors[name], shape=tuple(values[name].shape))
        if not tensors[name].size:
            del tensors[name], values[name]
    return replace(model, tensors=tensors, values=values, summands=summands)


def read_models(module: nn.Module, variables: Any, layout: Layout) -> Models:
    """Two whole models, with their state."""
    model = read_model(module)
    twin = read_variables(variables, model, layout)
    return Models(with_one_bias(module, model, twin), twin, layout)


def read_params(params: Any) -> FlaxModel:
    """A tree as an optimizer sees it, where every leaf is a parameter."""
    leaves = trees.describe(params)
    return FlaxModel(
        params, leaves, jax.tree.leaves(params), list(map(str, leaves)), list(range(len(leaves)))
    )


def read_variables(variables: Any, model: TorchModel, layout: Layout) -> FlaxModel:
    """A whole model's tree, spelled so that one layout serves it and its parameters alone."""
    flat = jax.tree.leaves(variables)
    positions = [position for position, x in enumerate(flat) if not _is_setting(x)]
    leaves = list(trees.describe(jax.tree.map(lambda x: None if _is_setting(x) else x, variables)))
    classes = list(_variable_classes(variables))
    is_stream = [
        "RngState" in classes[position] or leaf.dtype.startswith("key<")
        for position, leaf in zip(positions, leaves, strict=True)
    ]
    streams = [str(leaf) for leaf, stream in zip(leaves, is_stream, strict=True) if stream]
    kept = [index for index, stream in enumerate(is_stream) if not stream]
    leaves, positions = [leaves[i] for i in kept], [positions[i] for i in kept]

    labels = list(map(str, leaves))
    state = {
        index
        for index, position in enumerate(positions)
        if "Variable" in classes[position] and "Param" not in classes[position]
    }
    if _has_collections(leaves, model, layout):
        state |= {index for index, leaf in enumerate(leaves) if leaf.path[0] != "params"}
        leaves = _without_collections(leaves)
    if any(map(model.is_statistic, model.buffers)):
        paths = {leaf.path for leaf in leaves}
        for index, leaf in enumerate(leaves):
            if leaf.key in STATISTICS and all((*leaf.path[:-1], k) in paths for k in STATISTICS):
                leaves[index] = replace(leaf, path=(*leaf.path[:-1], STATISTICS[leaf.key]))
                state.add(index)
    arrays = [flat[position] for position in positions]
    twin = FlaxModel(variables, tuple(leaves), arrays, labels, positions, frozenset(state), streams)
    return twin.split(layout)


def _is_setting(leaf: Any) -> bool:
    """Equinox keeps activations, flags and dropout rates among its leaves."""
    return not hasattr(leaf, "shape")


def _variable_classes(tree: Any) -> Iterator[set[str]]:
    """For each leaf, the names of the Flax classes that its box is an instance of."""
    for node in jax.tree.leaves(tree, is_leaf=trees.is_box):
        names = {cls.__name__ for cls in type(node).__mro__ if cls.__module__.startswith("flax.")}
        yield from (names for _ in jax.tree.leaves(node))


def _has_collections(leaves: list[Leaf], model: TorchModel, layout: Layout) -> bool:
    """Whether the roots are linen's `params`, `batch_stats` and so on, and no module's names."""
    roots = {leaf.path[0] if len(leaf.path) > 1 else None for leaf in leaves}
    spelled = any(re.match(r"(\^|\\b)?params\b", x) for x in (*layout.stacked, *layout.rename))
    in_torch = any(name.startswith("params.") for name in model.tensors)
    return "params" in roots and None not in roots and not spelled and not in_torch


def _without_collections(leaves: list[Leaf]) -> list[Leaf]:
    """A leaf keeps its collection only if an earlier one, or a parameter, has the same path."""
    owners = {leaf.path[1:]: leaf for leaf in reversed(leaves)}
    owners |= {leaf.path[1:]: leaf for leaf in leaves if leaf.path[0] == "params"}
    return [
        replace(leaf, path=leaf.path[1:]) if owners[leaf.path[1:]] is leaf else leaf
        for leaf in leaves
    ]
