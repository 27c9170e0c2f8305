"""Pair a torch model's tensors with a Flax tree's leaves.

Every pair is chosen from one `Table`, which takes candidates from the strongest evidence to the
weakest: a run of both models, equal values, the user's layout, and names. The result is written as
a `Layout`. Where both models can be run, their outputs then prove it.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from optx.parity.adapters.user_code import undisturbed
from optx.parity.arrays import has_values, to_numpy
from optx.parity.pairing.by_name import beside_siblings, choose_by_name
from optx.parity.pairing.by_use import search
from optx.parity.pairing.by_value import as_spelled, by_value, varies
from optx.parity.pairing.candidates import (
    Candidate,
    Placements,
    Table,
    declared_axes,
    placements_of,
)
from optx.parity.pairing.fused_leaves import with_splits
from optx.parity.pairing.jax_run import (
    JaxRun,
    Program,
    make_program,
    outputs_gap,
    trace_model,
    with_outputs_like,
)
from optx.parity.pairing.layouts import ambiguous, doubtful_squares, unpaired, write_layout
from optx.parity.pairing.models import (
    FlaxModel,
    Models,
    TorchModel,
    read_model,
    read_models,
    read_params,
)
from optx.parity.pairing.torch_run import Recording, TorchRunner, Weights, small_weights
from optx.parity.tracing import Graph
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, axes, check_layout
from optx.spec.layout.blocks import Block, Leaf
from optx.spec.tensors import Tensor

Forward = tuple[Callable[[Any], Any], Callable[[Any], Any]]
"""A function of the torch model and one of the Flax tree, which compute the same outputs."""

_SAME = 1e-5
"""Outputs that differ by less are the same."""
_SAME_IN_16_BITS = 2e-2
"""The same, where tracing has rounded a constant to 16 bits."""
_PAIRED = 0.05
"""Under random weights, a larger difference may come from a wrong pair."""
_ONSET = 0.01
"""A difference begins where an activation's gap is this share of the outputs', within these:"""
_ONSET_BOUNDS = (5e-7, 1e-3)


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
    if forward is None:
        models = read_models(model, params, check_layout(layout))
        return write_layout(models, *_choose(models, {}))[0]
    check_functions("forward", forward)
    models = read_for_running(model, params, layout)
    traced = trace_model(forward[1], models.flax)
    with running_both():
        by_use, doubts = _proved_pairing(TorchRunner(model, forward[0], models), traced)
    found, _ = write_layout(models, by_use.chosen, by_use.proved)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)  # Past the check of keywords.
    return found


def check_functions(name: str, functions: object) -> None:
    if not isinstance(functions, tuple | list) or [*map(callable, functions)] != [True, True]:
        raise checks.refuse(
            name, functions, "two functions: one of the torch model, and one of the Flax tree"
        )


def read_for_running(model: torch.nn.Module, variables: Any, layout: Layout | None) -> Models:
    """Both models, with the leaves split that seem to be fused. Only a run can bear that out."""
    models = read_models(model, variables, check_layout(layout))
    extended = with_splits(models)
    return models if extended == models.layout else read_models(model, variables, extended)


@contextlib.contextmanager
def running_both() -> Iterator[None]:
    """The settings that both models run under: float64 on the CPU, and no trace left behind."""
    with (
        undisturbed(),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        jax.enable_x64(),
        np.errstate(all="ignore"),
    ):
        yield


class PairedByUse(NamedTuple):
    """The result of one search, with what it left unused paired by names and values."""

    chosen: Placements
    proved: set[int]
    """The leaves whose places rest on the run or on equal values."""
    unproved: set[int]
    """Those that the example leaves unused, or that another pairing suits as well."""
    misses: int
    """How many layers have an input that is far from all of torch's activations."""


def pairings_by_use(
    models: Models, program: Program, recording: Recording, weights: Weights, *, overwrites: bool
) -> Iterator[PairedByUse]:
    """The result of each search, the likeliest first. The arguments are those of `search`."""
    static = _choose(models, {})[0]
    for places, rivals, misses in search(models, program, recording, weights, static, overwrites):
        chosen, proved = _choose(models, places)
        unproved = chosen.keys() - places.keys() - models.flax.state
        for leaf, rival in rivals.items():
            # Names or values may say which tensor it is, but only a run shows its orientation.
            if places[leaf] != static.get(leaf) or rival.targets == places[leaf].targets:
                unproved.add(leaf)
        yield PairedByUse(chosen, proved, unproved & chosen.keys(), misses)


def pair(
    model: torch.nn.Module, params: Any, layout: Layout | None, *, buffers: bool = False
) -> Pairing:
    """Pair the tree that an optimizer is given: every leaf and trainable parameter needs a twin.

    Args:
        model: The torch model.
        params: The Flax parameters, or their shapes.
        layout: What is known already.
        buffers: Whether a leaf that is none of the parameters may be one of the model's buffers.
    """

    def read(*, buffers: bool) -> TorchModel:
        # An optimizer treats a kernel alike whatever the order of its rows or of its window.
        none = frozenset[str]()
        ours = read_model(model, buffers=buffers)
        return replace(ours, buffers=none, transposed=none, flattening=none)

    ours, twin = read(buffers=False), read_params(params)
    if buffers:
        models = Models(ours, twin, check_layout(layout))
        chosen, proved = _choose(models, {})
        if unpaired(models, chosen, only_required=True):
            ours, layout = read(buffers=True), write_layout(models, chosen, proved)[0]
    return pair_sides(ours, twin, layout)


def pair_sides(model: TorchModel, twin: FlaxModel, layout: Layout | None) -> Pairing:
    """As `pair`, but state may go without a twin. It then has no block."""
    models = Models(model, twin, check_layout(layout))
    chosen, proved = _choose(models, {})
    found, blocks = write_layout(models, chosen, proved)
    if missing := unpaired(models, chosen, only_required=True):
        raise OptxError(
            f"these could not be paired: {listing(missing)}. Pass as layout= what "
            "optx.parity.match(model, params, forward=...) finds by running both models, or a "
            f"layout of your own. This much was found:\n{found}"
        )
    return Pairing(found, twin.leaves, blocks, model.tensors, model.values)


def _choose(models: Models, by_use: Placements) -> tuple[Placements, set[int]]:
    """All that can be paired, given what a run of both models has found.

    Returns:
        The places, and the leaves for which they rest on the run or on equal values.
    """
    model, twin = models.torch, models.flax
    parameters = {index: view for index, view in models.views.items() if index not in twin.state}
    table, proved = Table(parameters, model.parameters), set(by_use)
    table.choose(itertools.starmap(Candidate, by_use.items()))
    proved |= _fill(models, table)
    # The parameters come first, since they tell where the state belongs.
    table = replace(table, views=models.views, tensors=model.tensors)
    if model.buffers or twin.state:
        table.choose(beside_siblings(models, table))
        proved |= _fill(models, table)

    spelled = {x for block in models.spelled for x in placements_of(block).items()}
    unchanged = {index for index, _ in spelled & table.chosen.items()}
    guesses = doubtful_squares(models, table.chosen, unchanged)
    for index in ambiguous(models, table.chosen):
        # Any but the default orientation would be written in full, and so pass for proved.
        leaf, x = twin.leaves[index], table.chosen[index]
        default = axes.conv if leaf.is_kernel else axes.unchanged
        if x.merges != default(len(leaf.shape) - len(x.stack_axes)):
            guesses.add(index)
    for index in guesses - proved:
        view, x = models.views[index], table.chosen[index]
        if not view.declared and not declared_axes(view, x.stack_axes, x.targets[0], models.hints):
            del table.chosen[index]
    return table.complete(), proved


def _fill(models: Models, table: Table) -> set[int]:
    """Pair what can be paired without a run, and return the leaves that their values prove."""
    arrays, proved = models.flax.arrays, set()
    values = [*(arrays[i] for i in table.views), *map(models.torch.values.get, table.tensors)]
    if all(map(has_values, values)):
        before = set(table.chosen)
        table.choose(as_spelled(models, table, if_equal=True))
        table.choose(by_value(models, table))
        proved = {i for i in table.chosen.keys() - before if varies(to_numpy(arrays[i]))}
    table.choose(as_spelled(models, table))
    if table.open:
        choose_by_name(models, table, copied=bool(proved))
    return proved


class _Difference(NamedTuple):
    gap: float
    """The largest difference between two outputs, over the largest element of torch's."""
    agreeing: tuple[str, ...]
    """torch's tensors in order of use, as far as the activations agree."""
    first: str | None
    """The next one, if there is any."""


def _difference(run: JaxRun, chosen: Placements) -> _Difference:
    """Make a new run from start to end under one pairing, and find where it begins to differ."""
    gap = outputs_gap(run.finish(chosen), run.recording.outputs)
    agreeing, onset = 0, np.clip(_ONSET * gap, *_ONSET_BOUNDS)
    for nearest in run.nearest.values():
        if nearest.gap <= onset:
            agreeing |= nearest.upstream
    names = list(run.recording.uses)
    position = next((i for i in range(len(names)) if not agreeing >> i & 1), len(names))
    return _Difference(gap, tuple(names[:position]), next(iter(names[position:]), None))


class _Attempt(NamedTuple):
    recording: Recording
    pairing: PairedByUse
    difference: _Difference

    @property
    def is_close(self) -> bool:
        """A loss is much the same under any pairing, so there the activations must agree too."""
        is_doubtful = self.recording.is_loss and self.pairing.misses
        return self.difference.gap < (_SAME if is_doubtful else _PAIRED)


def _proved_pairing(runner: TorchRunner, traced: Graph) -> tuple[PairedByUse, list[str]]:
    """The pairing under which torch's outputs are those of the `traced` twin, and any warnings."""
    models, random = runner.models, runner.random_weights()
    first = runner.record(random, evaluating=True)
    program = make_program(with_outputs_like(traced, first.outputs))

    def recordings() -> Iterator[Recording]:
        """First in eval mode; then as the model is, for batch statistics."""
        yield first
        if any(part.training for part in runner.module.modules()):
            second = runner.record(random)
            if not second.draws and outputs_gap(first.outputs, second.outputs) > _SAME:
                yield second

    attempts = []
    searches = (
        (own, pairing)
        for own in recordings()
        for pairing in pairings_by_use(models, program, own, random, overwrites=False)
    )
    for recording, pairing in searches:
        difference = _difference(JaxRun(program, recording, models.flax, random), pairing.chosen)
        attempts.append(_Attempt(recording, pairing, difference))
        if difference.gap <= _SAME or (difference.gap < _PAIRED and not pairing.misses):
            break
    if not (close := [x for x in attempts if x.is_close]):
        furthest = max(attempts, key=lambda x: len(x.difference.agreeing))
        raise _no_pairing(models, furthest.pairing.chosen, furthest.difference)
    recording, pairing, difference = min(close, key=lambda x: x.difference.gap)

    def difference_under(weights: Weights) -> _Difference:
        again = runner.record(weights, evaluating=recording is first)
        return _difference(JaxRun(program, again, models.flax, weights), pairing.chosen)

    def differences() -> Iterator[tuple[str, _Difference]]:
        if runner.has_weights:
            yield "the torch model's weights", difference_under(runner.own_weights)
        yield "random weights", difference
        shrunk = {name for name in runner.tracked if models.torch.tensors[name].role != "scale"}
        yield "small random weights", difference_under(small_weights(random, shrunk))

    doubts, tolerance = [], _SAME_IN_16_BITS if program.has_16_bit_constants else _SAME
    if text := next((_describe(*x) for x in differences() if x[1].gap > tolerance), None):
        doubts.append(
            f"the models pair up, but do not compute quite the same. {text} "
            "Compare a norm's ε or an activation function there, or call optx.parity.compare."
        )
    if labels := [models.flax.labels[i] for i in sorted(pairing.unproved)]:
        doubts.append(
            f"forward's example does not prove the pairing of {listing(labels)}: it leaves them "
            "unused, or another pairing gives the same outputs. They were paired by name or by "
            "order. Use an example of several different rows that reaches the whole model."
        )
    return pairing, doubts


def _no_pairing(models: Models, chosen: Placements, difference: _Difference) -> OptxError:
    # Past the difference the pairing is arbitrary, so what it leaves over may mean nothing.
    is_short = difference.first not in {None, *(n for x in chosen.values() for n in x.targets)}
    is_short |= models.flax.parameter_count != sum(t.size for t in models.torch.parameters.values())
    if missing := unpaired(models, chosen, only_required=True) if is_short else []:
        advice = (
            f"These found no twin: {listing(missing)}. One side may have a bias that the other "
            "lacks, or Flax may fuse what torch keeps apart: say so with Layout(split=)."
        )
    elif difference.agreeing:
        advice = (
            "Compare what the models compute there: the padding, an activation, a mask, an ε, or a "
            "scale such as LoRA's alpha / r."
        )
    else:
        advice = "Check that both functions get the same example, and that the first layers match."
    has_hints = replace(models.layout, split={}) != Layout()
    return OptxError(
        f"no pairing{' that keeps to your layout' if has_hints else ''} was found "
        f"that gives the same outputs. {_describe('random weights', difference)} {advice} "
        "optx.parity.compare looks for the cause, and its report has the best layout."
    )


def _describe(weights: str, difference: _Difference) -> str:
    """By how much, with which `weights`, and from which tensor on."""
    gap, agreeing, first = difference
    amount = f"differ by {gap:.2g} of their size" if gap < math.inf else "are not all finite"
    text = f"With {weights} on both sides, the outputs {amount}."
    if first is None:
        return f"{text} The activations differ only after the last tensor has been used."
    before = f"and agree up to {agreeing[-1]}" if agreeing else "which is the first to be used"
    return f"{text} The activations differ from {first} on, {before}."
