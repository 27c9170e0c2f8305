"""The runs that two paired models are compared by.

The loss and the gradients decide whether the models differ, since twins may arrive at them by
different activations. The activations then show where.
"""

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from optx.parity.arrays import has_values
from optx.parity.comparing import causes, findings, gradients, statistics
from optx.parity.comparing.forward import Difference, ForwardPass
from optx.parity.comparing.gradients import Gradients
from optx.parity.comparing.losses import TracedLoss
from optx.parity.comparing.paired_models import PairedModels
from optx.parity.pairing.jax_run import Correction, JaxRun, Program, make_program, outputs_gap
from optx.parity.pairing.torch_run import Recording, TorchRunner, Weights, small_weights
from optx.parity.report import Finding, LayerGap
from optx.spec.errors import OptxError
from optx.spec.text import counted

Corrections = dict[int, Correction]

_EXACT_CAUSES = (causes.epsilons, causes.activations, causes.paddings)
_ONE_KINK = 1e-2
"""Rounding may put one element on the other side of a ReLU's kink, for a gap of up to this."""


def record_loss(runner: TorchRunner, weights: Weights, *, backward: bool = True) -> Recording:
    """Run torch's function, and keep the first of its outputs."""
    recording = runner.record(weights, backward=backward)
    if recording.outputs[0].size != 1:
        raise OptxError(
            "loss's torch function must return one number, but it returned the shape "
            f"{recording.outputs[0].shape}"
        )
    return replace(recording, outputs=recording.outputs[:1])


@dataclass
class Runs:
    """The runs of two paired models, and what they have shown so far."""

    runner: TorchRunner
    pair: PairedModels
    traced: TracedLoss
    differences: list[Difference] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str = ""
    activation_gaps: list[LayerGap] = field(default_factory=list)
    gradient_gaps: list[LayerGap] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    """The tensors whose twins get no gradient."""
    factor: float = 1.0
    """JAX's loss over torch's, where their gradients confirm it."""

    def paired(self, weights: Weights) -> Weights:
        """The same, but a tensor without a twin changes as little as it can, or stays frozen."""
        model, fixed = self.pair.models.torch, {}
        for name in self.runner.tracked - self.pair.leaves_of.keys():
            tensor = model.tensors[name]
            if not tensor.trainable and has_values(model.values[name]):
                fixed[name] = self.runner.own_weights(name)
            elif tensor.role in ("bias", "scale"):
                fixed[name] = np.full(tensor.shape, float(tensor.role == "scale"))
        return (lambda name: fixed[name] if name in fixed else weights(name)) if fixed else weights

    def run(self, weights: Weights, recording: Recording) -> None:
        """Compare everything under these random weights, and the activations under others too."""
        as_is = self._measure(self._as_traced, recording, weights)
        tensors = self.pair.models.torch.tensors
        trained = [x for x in as_is.sums if x in self.pair.leaves_of and tensors[x].trainable]
        differ = not as_is.losses_agree or any(map(as_is.differ, trained))
        run, costly = self._new_run(recording, weights), [causes.factors] if differ else []
        first = ForwardPass(self.pair, run, _EXACT_CAUSES, costly, overwrites=differ)
        self._add(first, "random")
        moved = statistics.moved_in_torch(first)
        self.findings += statistics.findings(self.runner.module, first, self.traced.updated)
        self.findings += findings.of_unpaired(self.pair, as_is)
        self.notes += findings.notes(self.pair, recording, as_is, moved, self.traced.updated)
        self.stopped = [x for x in as_is.sums if x in tensors and not as_is.sums[x].jax]
        first.run.values.clear()

        unexplained = [x for x in self.differences if not x.cause]
        if unexplained and (recording.draws or unexplained[0].is_random):
            self.differences = [x for x in self.differences if x.cause]
            self.doubt = (
                f"The activations differ, beginning {self.pair.describe(unexplained[0].place)}, "
                "but a function draws random numbers. Give both the same noise as data."
            )
        else:
            self._compare_gradients(first, as_is, trained, differ=differ)
        recording.gradients.clear()
        self._try_small_weights(weights, first)
        is_explained = all(x.cause for x in self.differences) and not self.doubt
        is_explained &= not any(x.cause == "loss" for x in self.findings)
        if is_explained and self.runner.has_weights:
            self._try_own_weights(first)
        self.findings[:0] = findings.of_differences(self.pair, self.differences, moved)
        found = {x.step: x.gap for x in reversed(self.differences)}
        self.activation_gaps = [
            LayerGap(name, found.get(step, gap), step in found)
            for step, (name, gap) in first.gaps.items()
        ]

    @functools.cached_property
    def _as_traced(self) -> Program:
        return make_program(self.traced.gradients)

    def _measure(self, program: Program, recording: Recording, weights: Weights) -> Gradients:
        return gradients.measure(self.pair, program, self.traced.parameters, recording, weights)

    def _new_run(self, recording: Recording, weights: Weights) -> JaxRun:
        """One with every cause corrected that has been confirmed so far."""
        program = self.pair.program
        corrections = {x.cause.value: x.cause.correction for x in self.differences if x.cause}
        if self.factor != 1:
            corrections[program.graph.outputs[0]] = causes.times(1 / self.factor)
        return JaxRun(program, recording, self.pair.models.flax, weights, corrections=corrections)

    def _compare_gradients(
        self, first: ForwardPass, as_is: Gradients, names: list[str], *, differ: bool
    ) -> None:
        """The gradients also tell whether a difference in the loss is only a factor."""
        last = len(self.pair.program.steps) - 1
        in_the_loss = [x for x in self.differences if x.step == last and not x.cause]
        self.differences = [x for x in self.differences if x not in in_the_loss]
        measured, count, factor = as_is, len(names), 1.0
        if differ and self.differences:
            measured, names = self._after_corrections(first, as_is, names)
        elif (
            as_is.losses_agree
            and as_is.tolerance < max(map(as_is.gap, names), default=0) < _ONE_KINK
        ):
            weights = self.paired(self.runner.random_weights(seed=1))
            again = self._measure(self._as_traced, record_loss(self.runner, weights), weights)
            names = [x for x in names if again.differ(x) or not as_is.differ(x)]
        if not measured.losses_agree:
            finding, factor = gradients.loss_finding(measured, names)
            if math.isfinite(factor) or not (in_the_loss or self.differences):
                self.findings.append(finding)
            else:
                self.differences += in_the_loss
            names, self.factor = (names, factor) if math.isfinite(factor) else ([], 1.0)
        wrong = [x for x in names if measured.differ(x, factor)]
        self.findings += gradients.findings(self.pair, measured, wrong, factor)
        self.gradient_gaps = [LayerGap(x, measured.gap(x, factor), x in wrong) for x in names]
        if len(names) < count and self.differences:
            self.notes.append(
                f"The gradients of {counted(count - len(names), 'tensor')} can be compared only "
                "once the forward pass agrees."
            )

    def _after_corrections(
        self, first: ForwardPass, as_is: Gradients, names: list[str]
    ) -> tuple[Gradients, list[str]]:
        """The gradients with the known causes corrected, and the tensors for which they count."""
        run, upstream = first.run, self.pair.program.upstream

        def measure(corrections: Corrections) -> Gradients:
            program = gradients.differentiated(
                replace(run, corrections=corrections), self.traced.parameters
            )
            return self._measure(program, run.recording, run.weights)

        # A difference that was only bypassed changes the gradients of all that comes before it.
        before = functools.reduce(int.__or__, (upstream.get(x, 0) for x in first.overwritten), 0)
        names = [x for x in names if not any(before >> leaf & 1 for leaf in self.pair.leaves_of[x])]
        corrected = measure(run.corrections)
        if any(map(corrected.differ, names)):
            # The flat graph has lost the function's custom gradients. See where that matters.
            plain = measure({})
            names = [
                x
                for x in names
                if np.allclose(plain.sums[x], as_is.sums[x], atol=0) or not corrected.differ(x)
            ]
        return corrected, names

    def _try_small_weights(self, weights: Weights, first: ForwardPass) -> None:
        """They show a norm's ε, which is otherwise lost beside the variance."""
        small = small_weights(weights, self.runner.tracked & self.pair.leaves_of.keys())
        run = self._new_run(self._record_like(first, small), small)
        self._add(
            ForwardPass(self.pair, run, [causes.epsilons], overwrites=first.overwrites),
            "small random",
        )

    def _try_own_weights(self, first: ForwardPass) -> None:
        """They may reach a clamp or a cap that random ones do not."""
        own = self.paired(self.runner.own_weights)
        recording = self._record_like(first, own)
        if np.isfinite(recording.outputs[0]).all() and not recording.draws:
            losses = self._new_run(recording, own).finish(self.pair.chosen), recording.outputs
            if outputs_gap(*losses) > self.pair.tolerance / 10:
                run = self._new_run(recording, own)
                self._add(
                    ForwardPass(self.pair, run, _EXACT_CAUSES, [causes.factors]), "torch's own"
                )

    def _add(self, forward_pass: ForwardPass, weights: str) -> None:
        """Run it. Only a pass that looks for every cause tells of differences that have none."""
        forward_pass.find_differences()
        for x in forward_pass.differences:
            if x.cause or forward_pass.costly_suspects:
                self.differences.append(x._replace(weights=weights))

    def _record_like(self, first: ForwardPass, weights: Weights) -> Recording:
        """Without a backward pass: the elements that matter are those that did in the first."""
        recording = record_loss(self.runner, weights, backward=False)
        for name, inputs in recording.inputs.items():
            for new, old in zip(inputs, first.run.recording.inputs.get(name, ()), strict=False):
                new.matters = old.matters if new.values.shape == old.values.shape else None
        return recording
