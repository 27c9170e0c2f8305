"""Pair a torch model's tensors with a Flax tree's leaves."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from optx.parity.pairing.by_use import wording
from optx.parity.pairing.by_use.proof import Forward, Outcome, pair_by_use
from optx.parity.pairing.layout_writing import write_layout
from optx.parity.pairing.models import (
    FlaxModel,
    TorchModel,
    read_model,
    read_params,
    read_variables,
)
from optx.parity.pairing.readings import Readings, targets_of, whole_tensors_only
from optx.parity.pairing.without_running import Matcher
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
def match(
    model: torch.nn.Module,
    params: Any,
    *,
    layout: Layout | None = None,
    forward: Forward | None = None,
) -> Layout:
    """Find the `Layout` that maps `params` to the model. It prints as code to paste.

    With `forward`, both models run on your example, and tensors are paired by how they are used.
    The answer is then proved by comparing the outputs, with the model's weights and with random
    ones. Both run as copies, in float64 on the CPU.

    Without it, tensors are paired by name and shape and, where the weights were copied across, by
    value. Where more than one pairing is possible there is none.

    Args:
        model: The torch model, on any device.
        params: The Flax parameters, linen's variables with all their collections, or NNX state.
            They may come from `jax.eval_shape`.
        layout: What is known already. The result extends it.
        forward: Two functions that compute the same outputs: one of the torch model, and one of a
            tree like `params`.

    Returns:
        A layout that works on shapes alone. Its `unpaired` lists what is left on each side.

    Raises:
        OptxError: If no pairing gives nearly the same outputs. The message says by how much they
            differ, and from which tensor on. A small difference, as from a norm's ε, is a warning.

    Examples:
        >>> import jax
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Tanh())
        >>> shapes = {"w": jax.ShapeDtypeStruct((2, 2), "float32")}
        >>> x = torch.tensor([[1.0, 2.0], [3.0, -1.0]])
        >>> forward = (lambda model: model(x), lambda p: jax.numpy.tanh(x.numpy() @ p["w"]))
        >>> match(model, shapes, forward=forward).axes
        {'^0\\\\.weight$': 'a b -> b a'}
    """
    hints, ours = check_layout(layout), read_model(model)
    twin = read_variables(params, ours, hints)
    if forward is None:
        return _layout(ours, twin, Matcher(ours, twin, hints).run(), hints)
    if not isinstance(forward, tuple | list) or [*map(callable, forward)] != [True, True]:
        raise checks.refuse(
            "forward", forward, "two functions: one of the torch model, and one of the Flax tree"
        )
    return _conclude(ours, twin, hints, pair_by_use(model, ours, twin, hints, forward))


def _conclude(model: TorchModel, twin: FlaxModel, hints: Layout, outcome: Outcome) -> Layout:
    readings = whole_tensors_only(outcome.readings, twin.leaves, model.tensors)
    difference = outcome.difference and wording.describe(outcome.difference, outcome.weights)
    if outcome.difference and not outcome.is_paired:
        # Past the difference the pairing is arbitrary, so what it leaves over may mean nothing.
        is_short = outcome.difference.first not in {*targets_of(readings), None}
        is_short |= twin.parameter_count != sum(t.size for t in model.parameters.values())
        missing = _unpaired(model, twin, readings, only_required=True) if is_short else []
        sentences = [
            f"no pairing{' that keeps to your layout' if hints != Layout() else ''} was found that "
            f"gives the same outputs. {difference}",
            *([f"These found no twin: {listing(missing)}."] if missing else []),
            wording.advise(outcome.difference, model.tensors, all_paired=not missing),
        ]
        raise OptxError(" ".join(sentences))
    found = _layout(model, twin, readings, hints)
    stacklevel = 4  # Past `match` and its check of keywords.
    if difference:
        warnings.warn(
            f"the models pair up, but do not compute quite the same. {difference} "
            "Compare a norm's ε or an activation function there.",
            stacklevel=stacklevel,
        )
    if unproved := [twin.labels[index] for index in outcome.unproved if index in readings]:
        warnings.warn(
            f"forward's example does not prove the pairing of {listing(unproved)}: it leaves them "
            "unused, or another pairing gives the same outputs. They were paired by name or by "
            "order. Use an example of several different rows that reaches the whole model.",
            stacklevel=stacklevel,
        )
    return found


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


def pair_sides(model: TorchModel, twin: FlaxModel, layout: Layout | None) -> Pairing:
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


def _layout(model: TorchModel, twin: FlaxModel, readings: Readings, hints: Layout) -> Layout:
    found = write_layout(twin.leaves, model.tensors, readings, hints)
    unpaired = tuple(_unpaired(model, twin, readings))
    return found if found.unpaired == unpaired else replace(found, unpaired=unpaired)


def _unpaired(
    model: TorchModel, twin: FlaxModel, readings: Readings, *, only_required: bool = False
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
