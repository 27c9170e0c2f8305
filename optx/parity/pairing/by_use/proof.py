"""Find a pairing by use, and prove it by the outputs."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.adapters.user_code import undisturbed
from optx.parity.arrays import Array, has_values
from optx.parity.pairing.by_use import weights
from optx.parity.pairing.by_use.candidates import Candidates
from optx.parity.pairing.by_use.jax_program import Program, make_program, trace_model
from optx.parity.pairing.by_use.outputs import Difference, compare
from optx.parity.pairing.by_use.placements import Placements
from optx.parity.pairing.by_use.search import search
from optx.parity.pairing.by_use.torch_run import Recording, record
from optx.parity.pairing.by_use.walk import Walk
from optx.parity.pairing.by_use.weights import Weights
from optx.parity.pairing.models import FlaxModel, TorchModel
from optx.parity.pairing.readings import Reading, Readings
from optx.parity.pairing.without_running import Matcher
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout
from optx.spec.layout.lookup import Lookup

Forward = tuple[Callable[[Any], Any], Callable[[Any], Any]]
"""A function of the torch model and one of the Flax tree, which compute the same outputs."""

_SAME = 1e-5
"""Outputs that differ by less are the same."""
_SAME_IN_16_BITS = 2e-2
"""The same, where tracing has rounded a constant to 16 bits."""
_PAIRED = 0.05
"""Under random weights, a larger difference may come from a wrong pair."""


@dataclass(frozen=True)
class Outcome:
    readings: Readings
    is_paired: bool
    """Whether the outputs are so close that what is left is a difference between the models."""
    difference: Difference | None
    """None if the outputs are the same."""
    weights: str
    """Those that show the difference."""
    unproved: list[int]
    """The leaves for which the outputs would be the same under another pairing."""


def pair_by_use(
    module: torch.nn.Module, model: TorchModel, twin: FlaxModel, hints: Layout, forward: Forward
) -> Outcome:
    jaxpr = trace_model(forward[1], twin)
    with (
        undisturbed(),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        np.errstate(all="ignore"),
    ):
        return _Prover(module, model, twin, hints, forward[0], jaxpr).run()


@dataclass(frozen=True)
class _Attempt:
    program: Program
    evaluating: bool
    readings: Readings
    rivals: Readings
    difference: Difference


class _Prover:
    def __init__(
        self,
        module: torch.nn.Module,
        model: TorchModel,
        twin: FlaxModel,
        hints: Layout,
        forward: Callable[[Any], Any],
        jaxpr: Any,
    ) -> None:
        self._model, self._twin, self._hints, self._jaxpr = model, twin, hints, jaxpr
        self._is_training = any(part.training for part in module.modules())
        self._by_name_or_value = Matcher(model, twin, hints).run()
        self._tracked = weights.tracked_tensors(model, twin)
        self._random = weights.random_weights(model, self._tracked)
        self._record = functools.partial(record, module, forward, tracked=self._tracked)

    def run(self) -> Outcome:
        failed = []
        for attempt in self._attempts():
            if attempt.difference.gap < _PAIRED:
                return self._prove(attempt)
            failed.append(attempt)
        best = max(failed, key=lambda attempt: len(attempt.difference.agreeing))
        return Outcome(best.readings, False, best.difference, "random weights", [])

    def _prove(self, attempt: _Attempt) -> Outcome:
        model, program, readings = self._model, attempt.program, attempt.readings
        used = {leaf for step in program.steps for leaf in step.leaves}
        unproved = readings.keys() - used - self._twin.state
        for leaf, rival in attempt.rivals.items():
            # Names or values may say which tensor it is, but only a run shows its orientation.
            if (
                readings[leaf] != self._by_name_or_value.get(leaf)
                or rival.targets == readings[leaf].targets
            ):
                unproved.add(leaf)

        def under(values: Weights) -> Difference:
            recording = self._record(values, evaluating=attempt.evaluating)
            return self._compare(program, recording, values, readings)

        def differences() -> Iterator[tuple[str, Difference]]:
            if all(has_values(model.values[name]) for name in self._tracked):
                yield "the torch model's weights", under(weights.own_weights(model))
            yield "random weights", attempt.difference
            small = weights.small_weights(model, self._random, self._tracked)
            yield "small random weights", under(small)

        tolerance = _SAME_IN_16_BITS if program.has_16_bit_constants else _SAME
        label, difference = next((x for x in differences() if x[1].gap > tolerance), ("", None))
        return Outcome(readings, True, difference, label, sorted(unproved))

    def _attempts(self) -> Iterator[_Attempt]:
        """First in eval mode, where dropout is off; then as the model is, for batch statistics."""
        first = self._record(self._random, evaluating=True)
        program = self._program(first)
        yield from self._searches(program, first, evaluating=True)
        if self._is_training:
            random_state = torch.get_rng_state()
            second = self._record(self._random, evaluating=False)
            has_dropout = not torch.equal(torch.get_rng_state(), random_state)
            if not has_dropout and not all(map(np.array_equal, first.outputs, second.outputs)):
                yield from self._searches(program, second, evaluating=False)

    def _program(self, recording: Recording) -> Program:
        values = self._model.values
        if empty := sorted(
            n for n in recording.touched - self._tracked if not has_values(values[n])
        ):
            raise OptxError(
                f"forward needs the values of {listing(empty)}, and the meta device holds none: "
                "build the model on the CPU"
            )
        program = make_program(self._jaxpr, {x.size for x in recording.outputs})
        if not program.graph.outputs:
            raise OptxError(
                "forward's functions must return the same outputs, but their shapes are "
                f"{listing(str(x.shape) for x in recording.outputs)} in torch and "
                f"{listing(str(x.shape) for x in self._jaxpr.out_avals)} in JAX"
            )
        if not any(step.leaves for step in program.steps):
            raise OptxError(
                "forward's JAX function used no leaf of the tree that it was given: it must pass "
                "its argument on, as in lambda variables: twin.apply(variables, x)"
            )
        return program

    def _searches(
        self, program: Program, recording: Recording, *, evaluating: bool
    ) -> Iterator[_Attempt]:
        model, twin, hints = self._model, self._twin, self._hints
        for interleaved in (False, True):
            places = Placements(model.tensors, Lookup(hints), interleaved=interleaved)
            candidates = Candidates(
                model, twin, recording, places, program.scanned, self._by_name_or_value, hints
            )
            values = functools.partial(self._leaf, self._random)
            with jax.enable_x64():
                found, rivals = search(Walk(program, recording, twin.leaves, candidates, values))
            # Names and values pair what the example leaves unused.
            readings = found | Matcher(model, twin, hints).run(found)
            difference = self._compare(program, recording, self._random, readings)
            yield _Attempt(program, evaluating, readings, rivals, difference)
            if not places.could_interleave:
                return

    def _leaf(self, values: Weights, index: int, reading: Reading | None) -> Array:
        if reading is None:
            return weights.without_twin(self._twin, index)
        return reading.cut(self._twin.leaves[index], values)

    def _compare(
        self, program: Program, recording: Recording, values: Weights, readings: Readings
    ) -> Difference:
        with jax.enable_x64():
            return compare(program, recording, lambda i: self._leaf(values, i, readings.get(i)))
