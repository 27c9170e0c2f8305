"""Pair a torch model's tensors with a Flax tree's leaves."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from optx.parity.pairing.at_rest import Matcher
from optx.parity.pairing.layout_writing import spell
from optx.parity.pairing.readings import Readings, targets_of
from optx.parity.pairing.sides import FlaxSide, TorchSide, read_model, read_params, read_variables
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import Block, Leaf, resolve
from optx.spec.tensors import Tensor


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

    Args:
        model: The torch model, on any device.
    """
    hints, ours = check_layout(layout), read_model(model)
    twin = read_variables(params, ours, hints)
    return _layout(ours, twin, Matcher(ours, twin, hints).run(), hints)


def pair(
    model: torch.nn.Module, params: Any, layout: Layout | None, *, buffers: bool = False
) -> Pairing:
    """Pair the tree that an optimizer is given: every leaf and trainable parameter needs a twin.

    With `buffers`, a leaf that is none of the parameters may be one of the model's buffers.
    """
    ours, twin = read_model(model, buffers=False), read_params(params)
    if buffers:
        hints = check_layout(layout)
        readings = Matcher(ours, twin, hints).run()
        if _unpaired(ours, twin, readings, only_required=True):
            layout = _layout(ours, twin, readings, hints)
            ours = replace(read_model(model), buffers=frozenset())
    return pair_sides(ours, twin, layout)


def pair_sides(model: TorchSide, twin: FlaxSide, layout: Layout | None) -> Pairing:
    """As `pair`, but state may go without a twin. It then has no block."""
    hints = check_layout(layout)
    readings = Matcher(model, twin, hints).run()
    found = _layout(model, twin, readings, hints)
    if missing := _unpaired(model, twin, readings, only_required=True):
        raise OptxError(
            f"these could not be paired: {listing(missing)}. Pass as layout= what "
            "optx.parity.match(model, params, forward=...) finds by running both models, or a "
            f"layout of your own. This much was found:\n{found}"
        )
    blocks = [block for block in resolve(twin.leaves, found) if block.views[0].index in readings]
    return Pairing(found, twin.leaves, blocks, model.tensors, model.values)


def _layout(model: TorchSide, twin: FlaxSide, readings: Readings, hints: Layout) -> Layout:
    found = spell(twin.leaves, model.tensors, readings, hints)
    unpaired = tuple(_unpaired(model, twin, readings))
    return found if found.unpaired == unpaired else replace(found, unpaired=unpaired)


def _unpaired(
    model: TorchSide, twin: FlaxSide, readings: Readings, *, only_required: bool = False
) -> list[str]:
    """What has no twin, apart from torch's buffers. State and frozen parameters require none."""
    taken = targets_of(readings)
    leaves = [
        f"Flax {twin.labels[index]} {leaf.shape}"
        for index, leaf in enumerate(twin.leaves)
        if index not in readings and not (only_required and index in twin.state)
    ]
    return leaves + [
        f"torch {name} {tensor.shape}"
        for name, tensor in model.parameters.items()
        if name not in taken and (tensor.trainable or not only_required)
    ]
