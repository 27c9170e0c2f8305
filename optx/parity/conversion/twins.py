"""The two models of `optx convert`, and the parts of the Flax one that a checkpoint holds."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch

from optx.parity.pairing.matching import pair_sides
from optx.parity.pairing.models import STATISTICS, TorchModel, read_model, read_variables
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, axes, check_layout


@dataclass(frozen=True)
class Twins:
    """A torch model on the CPU, and the shapes of its Flax twin.

    Attributes:
        parts: By the checkpoint's keys: `params`, and linen's other collections or NNX's `state`.
            They have only what has a twin in torch.
        has_collections: Whether the parts together are linen's variables.
        buffers: For each part but `params`, its twins in torch, by name.
        alone_in_torch: The buffers that matter, and have no twin.
        alone_in_flax: The same of Flax's state.
        without_values: The buffers that the model was built without, on the `meta` device.
    """

    model: torch.nn.Module
    layout: Layout
    parts: dict[str, Any]
    has_collections: bool
    buffers: dict[str, dict[str, torch.Tensor]]
    alone_in_torch: list[str]
    alone_in_flax: list[str]
    without_values: list[str]

    def joined(self, parts: Mapping[str, Any]) -> Any:
        """The one tree that the model was given as."""
        if self.has_collections:
            return dict(parts)
        return _merged(parts["params"], parts["state"]) if "state" in parts else parts["params"]


def twins(value: Any, layout: Layout | None, label: str) -> Twins:
    """The two models, from what the user's function returned."""
    model, tree = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if not isinstance(model, torch.nn.Module) or (tree is None and layout is not None):
        raise OptxError(
            f"{label} must return (torch model, Flax params); "
            "the model alone will do without --layout"
        )
    ours = read_model(model)
    tree = _default_tree(ours) if tree is None else tree
    twin = read_variables(tree, ours, check_layout(layout))
    pairing = pair_sides(ours, twin, layout)
    without_values = [name for name in ours.buffers if ours.values[name].is_meta]
    # A buffer that is never saved has only the value that the model gives it.
    unknown = ours.dispensable.intersection(without_values)
    names = {
        twin.positions[view.index]: [tensor.name for tensor in block.tensors]
        for block in pairing.blocks
        for view in block.views
        if unknown.isdisjoint(tensor.name for tensor in block.tensors)
    }
    for x in ours.values.values():
        _bring_to_the_cpu(x)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
    state = {twin.positions[index] for index in twin.state}
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    roots = [jax.tree_util.keystr(path[:1], simple=True) for path in paths]
    trained = names.keys() - state
    has_collections = {roots[i] for i in trained} == {"params"} and len(set(roots)) > 1
    if len(trained) == len(paths):
        parts, members = {"params": shapes}, {}
    elif has_collections:
        members = {root: {i for i in names if roots[i] == root} for root in dict.fromkeys(roots)}
        parts = {root: pruned(shapes, own)[root] for root, own in members.items() if own}
    else:
        members = {"params": trained, "state": names.keys() & state}
        parts = {part: pruned(shapes, own) for part, own in members.items() if own}
    buffers = {
        part: {
            n: ours.values[n] for i in sorted(members[part]) for n in names[i] if n in ours.buffers
        }
        for part in parts.keys() - {"params"}
    }
    paired = {name for own in names.values() for name in own}
    return Twins(
        model,
        pairing.layout,
        parts,
        has_collections,
        buffers,
        [n for n in ours.tensors if n in ours.buffers - paired - ours.dispensable],
        [label for i, label in zip(twin.positions, twin.labels, strict=True) if i not in names],
        without_values,
    )


def _bring_to_the_cpu(x: torch.Tensor) -> None:
    """Unlike `to_empty`, this keeps tied weights tied."""
    if x.is_meta:
        new = torch.zeros(x.shape, dtype=x.dtype, device="cpu")
        is_parameter = isinstance(x, torch.nn.Parameter)
        torch.utils.swap_tensors(
            x, torch.nn.Parameter(new, x.requires_grad) if is_parameter else new
        )
    else:
        x.data = x.data.cpu()


def pruned(tree: Any, positions: Collection[int]) -> Any:
    """Nested dicts of those leaves of nested mappings, with any boxes around them."""
    numbers: Iterator[int] = iter(range(len(jax.tree.leaves(tree))))
    numbered = jax.tree.map(lambda _: next(numbers), tree)

    def kept(node: Any, own: Any) -> Any:
        if not isinstance(node, Mapping):
            return node if any(number in positions for number in jax.tree.leaves(own)) else None
        children = {key: kept(node[key], own[key]) for key in node}
        return {key: child for key, child in children.items() if child is not None} or None

    return kept(tree, numbered)


def _merged(a: Any, b: Any) -> Any:
    return {**a, **b} | {key: _merged(a[key], b[key]) for key in a.keys() & b.keys()}


def _default_tree(model: TorchModel) -> dict[str, Any]:
    """The nested dicts that Flax would use for a model with torch's own module names."""
    params: dict[str, Any] = {}
    statistics: dict[str, Any] = {}
    in_flax = {key: spelling for spelling, key in STATISTICS.items()}
    for name, tensor in model.tensors.items():
        *modules, key = tensor.key
        shape, last = tensor.shape, name.rpartition(".")[2]
        if key == "kernel" and not tensor.fan_in_first:
            order = [axis for (axis,) in axes.conv(len(shape))]
            shape = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        if name not in model.buffers:
            node, key = params, key if name.endswith(".weight") else last
        elif last in in_flax:
            node, key = statistics, in_flax[last]
        else:
            continue
        for module in modules:
            node = node.setdefault(module, {})
        node[key] = jax.ShapeDtypeStruct(shape, jnp.dtype(tensor.dtype))
    return {"params": params, "batch_stats": statistics} if statistics else params
