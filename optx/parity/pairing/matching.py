"""Pair a torch model's parameters with a Flax tree's leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.arrays import Array, from_leaves, has_values, to_numpy
from optx.parity.pairing.by_name import pair_by_name
from optx.parity.pairing.by_value import ValueIndex, same
from optx.parity.pairing.layout_writing import spell
from optx.parity.pairing.readings import Reading, readings_of
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import Block, Leaf, View, resolve
from optx.spec.tensors import Tensor
from optx.transforms import trees
from optx_torch.model import bare, describe


@dataclass(frozen=True)
class Pairing:
    """A model and a tree, and which of their parts are the same."""

    layout: Layout
    leaves: tuple[Leaf, ...]
    blocks: list[Block]
    tensors: dict[str, Tensor]
    parameters: dict[str, torch.Tensor]


@checks.checked_keywords
def match(model: torch.nn.Module, params: Any, *, layout: Layout | None = None) -> Layout:
    """The `Layout` that maps `params` to the model. It prints as code to paste.

    Parameters are paired by name and shape and, where the weights were copied across, by value,
    which also finds free renames, transposes of square matrices and fused tensors. Where more
    than one pairing is possible there is none: `unpaired` lists what is left on each side.

    Args:
        model: The torch model, on any device.
        params: The Flax parameters, or their `jax.eval_shape`.
        layout: What is known already. The result extends it.
    """
    return _Matcher(describe(model), params).run(check_layout(layout))


def pair(
    model: torch.nn.Module, params: Any, layout: Layout | None, *, buffers: bool = False
) -> Pairing:
    """As `match`, but every leaf and every trainable parameter must have its twin.

    With `buffers`, a leaf that is none of the parameters may be one of the model's buffers.
    """
    described = describe(model)
    matcher = _Matcher(described, params)
    found = matcher.run(check_layout(layout))
    if matcher.missing and buffers:
        fixed = {x: replace(bare(name, x), trainable=False) for name, x in model.named_buffers()}
        matcher = _Matcher(described | fixed, params)
        found = matcher.run(found)
    if matcher.missing:
        raise OptxError(
            f"these could not be paired: {listing(matcher.missing)}. Copy the weights across so "
            f"that they can be paired by value, or pass layout=. This much was found:\n{found}"
        )
    blocks = resolve(matcher.leaves, found)
    return Pairing(found, matcher.leaves, blocks, matcher.tensors, matcher.parameters)


class _Matcher:
    def __init__(self, described: Mapping[torch.Tensor, Tensor], params: Any) -> None:
        self.tensors = {tensor.name: tensor for tensor in described.values()}
        self.parameters = {tensor.name: p for p, tensor in described.items()}
        self.leaves, self.arrays = trees.describe(params), jax.tree.leaves(params)
        self.concrete = all(map(has_values, [*self.arrays, *described]))
        self.copied = False
        self.missing: list[str] = []

    def read(self, name: str) -> Array:
        return to_numpy(self.parameters[name])

    def run(self, base: Layout) -> Layout:
        blocks = resolve(self.leaves, base)
        views = sorted((view for block in blocks for view in block.views), key=lambda v: v.index)
        named = [block for block in blocks if self._fits(block)]
        readings = _as_read([block for block in named if not self.concrete or self._equal(block)])
        if self.concrete and len(readings) < len(views):
            readings |= self._by_value(views, readings)
        taken = {name for reading in readings.values() for name in reading.targets}
        free = [b for b in named if b.views[0].index not in readings]
        readings |= _as_read([b for b in free if taken.isdisjoint(t.name for t in b.tensors)])
        pair_by_name(views, self.tensors, readings, self._contradicted)
        readings = self._whole_tensors_only(readings)

        taken = {name for reading in readings.values() for name in reading.targets}
        left = [f"Flax {v.leaf} {v.leaf.shape}" for v in views if v.index not in readings]
        alone = {
            t: f"torch {name} {t.shape}" for name, t in self.tensors.items() if name not in taken
        }
        self.missing = left + [text for tensor, text in alone.items() if tensor.trainable]
        return replace(spell(self.leaves, readings, base), unpaired=[*left, *alone.values()])

    def _fits(self, block: Block) -> bool:
        """Whether the layout, as it stands, gives this block torch's names and shapes."""
        for ours in block.tensors:
            theirs = self.tensors.get(ours.name)
            if theirs is None or theirs.shape != ours.shape:
                return False
            if theirs.fan_in_first and block.views[0].leaf.is_kernel:
                return block.views[0].declared
        return True

    def _equal(self, block: Block) -> bool:
        equal = True
        for name, x in from_leaves(block, self.arrays):
            equal = equal and same(x, self.read(name))
            self.copied = self.copied or (equal and x.size > 1 and x.min() != x.max())
        return equal

    def _by_value(self, views: Sequence[View], known: dict[int, Reading]) -> dict[int, Reading]:
        taken = {name for reading in known.values() for name in reading.targets}
        index = ValueIndex({n: t for n, t in self.tensors.items() if n not in taken}, self.read)
        found = {}
        for view in views:
            if view.index not in known:
                array = np.asarray(self.arrays[view.index])
                if reading := index.reading(view.leaf, array, view.stack_axes):
                    found[view.index] = reading
                    if view.declared and reading.merges != view.merges:
                        raise OptxError(
                            f"the layout's axes for {view.names[0]} contradict the weights: torch "
                            f"holds the values of {view.leaf} in another orientation"
                        )
        self.copied = self.copied or bool(found)
        return found

    def _contradicted(self, view: View, reading: Reading) -> bool:
        """Once the weights are known to be copies, other values rule a candidate out."""
        if not self.copied:
            return False
        layers = reading.view(view.leaf).to_logical(np.asarray(self.arrays[view.index]))
        return not same(layers[0, ...], self.read(reading.targets[0]))

    def _whole_tensors_only(self, readings: dict[int, Reading]) -> dict[int, Reading]:
        """Drop the leaves of any torch tensor that they do not fill exactly once."""
        claims: dict[str, list[tuple[int, int, int]]] = {}
        for index, reading in readings.items():
            view = reading.view(self.leaves[index])
            rows = view.shape[view.output_axis] if view.shape else 1
            for name in reading.targets:
                total = self.tensors[name].shape[view.output_axis] if view.shape else 1
                claims.setdefault(name, []).append((reading.offset or 0, rows, total))
        filled = set()
        for name, parts in claims.items():
            starts = [start for start, _, _ in sorted(parts)] + [parts[0][2]]
            if starts == [0] + [start + rows for start, rows, _ in sorted(parts)]:
                filled.add(name)
        return {index: r for index, r in readings.items() if filled.issuperset(r.targets)}


def _as_read(blocks: Sequence[Block]) -> dict[int, Reading]:
    return {index: reading for block in blocks for index, reading in readings_of(block)}
