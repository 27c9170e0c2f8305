"""The well-known causes of a difference in the forward pass.

Each is a correction of one value in the JAX model. A cause is confirmed by running the operations
that differ once more with it: it counts only if that gives torch's activation.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares

from optx.parity import private_jax
from optx.parity.comparing.paired_models import module_of
from optx.parity.pairing.jax_run import Correction, JaxRun
from optx.parity.pairing.torch_run import NONE_NEAR, Activation
from optx.parity.report import rounded
from optx.parity.tracing import Node

_CLOSER = 20
"""A correction must narrow the gap at least so many times."""
_REMAINDER = 1e-3
"""This share of a gap may be left, for a second and smaller difference to account for."""
_EXACT = 1e-7
"""A correction that leaves so narrow a gap is the last to be tried."""
_LARGEST_EPSILON = 1e-2
_MOST_NODES, _MOST_SOLVED = 300, 24
"""Each number that is solved for costs up to some tens of runs of the region."""

_ACTIVATIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "exact GELU": (
        partial(jax.nn.gelu, approximate=False),
        "Use jax.nn.gelu(x, approximate=False).",
    ),
    "tanh GELU": (jax.nn.gelu, "Use jax.nn.gelu(x, approximate=True)."),
    "quick GELU": (lambda x: x * jax.nn.sigmoid(1.702 * x), "Use x * jax.nn.sigmoid(1.702 * x)."),
    "ReLU": (jax.nn.relu, "Use jax.nn.relu."),
    "SiLU": (jax.nn.silu, "Use jax.nn.silu."),
    "tanh": (jax.nn.tanh, "Use jax.nn.tanh."),
    "sigmoid": (jax.nn.sigmoid, "Use jax.nn.sigmoid."),
    "ELU": (jax.nn.elu, "Use jax.nn.elu."),
    "none": (lambda x: x, "Take it out."),
}
"""Each function, and the fix where torch has it."""


class Cause(NamedTuple):
    value: int
    correction: Correction
    torch_value: Any
    jax_value: Any
    message: str
    fix: str
    is_in_a_module: bool = False
    """Whether it is the setting of a module with weights, whose output torch has too."""


@dataclass(frozen=True)
class Region:
    """The operations that lead from values which agree with torch's to one which does not."""

    run: JaxRun
    nodes: list[Node]
    entries: list[int]
    """The values that agree."""
    end: int
    """The value that does not."""
    expected: Activation
    earlier: list[Node]
    """All the operations so far. A correction must suit those outside the region too."""
    noise: float
    """The widest gap at which two activations agree."""

    def corrected(self, value: int, correction: Correction) -> tuple[JaxRun, list[int]]:
        """A run with one more correction, and the values that this changes."""
        run, changed = self.run, {value: None}
        run = replace(
            run, values=ChainMap({}, run.values), corrections={**run.corrections, value: correction}
        )
        for node in self.earlier:
            if any(x in changed for x in node.inputs):
                run.execute([node])
                changed |= dict.fromkeys(node.outputs)
        return run, list(changed)

    def best_of(self, causes: Iterable[Cause]) -> Cause | None:
        """The confirmed cause that leaves the narrowest gap."""
        best, narrowest = None, math.inf
        for cause in (x for x in causes if x.value not in self.run.corrections):
            if (gap := self._gap_with(cause)) < narrowest / 2:
                best, narrowest = cause, gap
            if narrowest < _EXACT:
                break
        return best

    def _gap_with(self, cause: Cause) -> float:
        """The gap that a correction leaves. It is infinite if that does not confirm the cause."""
        run, changed = self.corrected(cause.value, cause.correction)
        before, after = (self.expected.gap(x.read(self.end)) for x in (self.run, run))

        def now_agrees(value: int) -> bool:
            was = self.run.nearest.get(value, NONE_NEAR).gap
            return was > self.noise and run.look_up(value).gap <= min(self.noise, was / _CLOSER)

        # The sum of a variance and a wrong ε may well be torch's bare variance.
        later = changed if self.run.program.upstream.get(cause.value) else changed[2:]
        if cause.is_in_a_module and any(map(now_agrees, later)):
            return 0.0
        ends_well = after <= min(before / _CLOSER, max(self.noise, _REMAINDER * before))
        # Some number will always bring a loss into line, so that is no evidence on its own.
        is_shown = ends_well and (
            self.expected.values.size > 1
            or run.look_up(cause.value).gap <= self.noise
            or any(map(now_agrees, changed))
        )
        return after if is_shown else math.inf

    def constants(self, nodes: Iterable[Node]) -> dict[int, float]:
        """The nodes' operands that are single numbers, and depend on no weight."""
        program = self.run.program
        return {
            value: float(self.run.read(value))
            for value in itertools.chain(*(node.inputs for node in nodes))
            if program.graph.types[value] == ((), float) and not program.upstream.get(value)
        }


def epsilons(region: Region) -> Iterator[Cause]:
    """Each small number that torch uses, in place of each that JAX adds or takes as a floor."""
    in_torch = sorted(x for x in region.run.recording.numbers if 0 < x <= _LARGEST_EPSILON)
    in_jax = region.constants(node for node in region.nodes if node.name in ("add", "max"))
    for (value, ours), theirs in itertools.product(in_jax.items(), in_torch):
        if 0 < ours <= _LARGEST_EPSILON and not math.isclose(ours, theirs, rel_tol=1e-2):
            message = f"ε is {theirs:g} in torch and {ours:g} in JAX."
            fix = f"Pass epsilon={theirs:g}."
            yield Cause(value, _constant(theirs), theirs, ours, message, fix, is_in_a_module=True)


def activations(region: Region) -> Iterator[Cause]:
    """Each other function, where a value is a known function of one that agrees."""
    run, types = region.run, region.run.program.graph.types

    def sample(value: int) -> Any:
        flat = np.ravel(run.read(value))
        return flat[np.linspace(0, flat.size - 1, 64).astype(int)]

    def instead(function: Callable[[Any], Any], source: int, result: int) -> Correction:
        return lambda x, read: function(x if source == result else read(source))

    results = [value for node in reversed(region.nodes) for value in node.outputs]
    for source in (x for x in region.entries if types[x].dtype == float):
        applied = {name: function(sample(source)) for name, (function, _) in _ACTIVATIONS.items()}
        # A leaky ReLU also becomes a ReLU with one more in front of it, and yet it is not "none".
        if any(x.name in ("select_n", "max") and source in x.inputs for x in region.nodes):
            del applied["none"]
        alike = (x for x in dict.fromkeys([*results, source]) if types[x] == types[source])
        for result, ours in itertools.product(alike, applied):
            if np.allclose(sample(result), applied[ours], rtol=1e-6, atol=1e-7):
                for theirs, (function, fix) in _ACTIVATIONS.items():
                    message = f"The activation function is {theirs} in torch and {ours} in JAX."
                    yield Cause(
                        result, instead(function, source, result), theirs, ours, message, fix
                    )


def paddings(region: Region) -> Iterator[Cause]:
    """Other padding for each convolution and pooling, if the output keeps its shape."""

    def padded(node: Node, amounts: list[tuple[int, int]]) -> Correction:
        other = node._replace(params=private_jax.with_padding(node.params, amounts))
        return lambda _, read: other.apply(map(read, node.inputs))[0]

    for node in region.nodes:
        ours, value = list(private_jax.padding(node.params)), node.outputs[0]
        for theirs in map(list, dict.fromkeys(zip(*map(_usual_paddings, ours), strict=True))):
            correction = padded(node, theirs)
            if correction(None, region.run.read).shape == region.run.read(value).shape:
                # A pooling also lists the axes of the batch and the channels.
                is_layer = node.name in private_jax.PRODUCTS
                a, b = (x if is_layer else x[1:-1] for x in (theirs, ours))
                message = f"The padding is {a} in torch and {b} in JAX."
                yield Cause(value, correction, a, b, message, f"Pass padding={a}.", is_layer)


def _usual_paddings(amounts: tuple[int, int]) -> list[tuple[int, int]]:
    """Symmetric, causal and `"SAME"`, for the totals that may give as many outputs."""
    total = sum(amounts)
    low, high = total // 2, (total + 1) // 2
    return [(high, high), (low, low), (total, 0), (low, high), (max(low - 1, 0), high)]


def factors(region: Region) -> Iterator[Cause]:
    """The best factor on each value where one is often forgotten, and on each constant."""
    if len(region.nodes) > _MOST_NODES:
        return
    run, names = region.run, list(region.run.recording.uses)
    wording = {region.end: "the input of the next layer"}
    for node in (node for node in region.nodes if node.name == "exp"):
        wording.setdefault(node.inputs[0], "the input of the softmax or exponential there")
    for value in (x for x in region.entries if run.nearest.get(x, NONE_NEAR).upstream):
        latest = names[run.nearest[value].upstream.bit_length() - 1]
        wording.setdefault(value, f"the activation that follows {module_of(latest)}")
    for node in (node for node in region.nodes if node.name == "add"):
        for value in filter(run.program.upstream.get, node.inputs):
            wording.setdefault(value, "one term of a sum there")
    constants = {value: x for value, x in region.constants(region.nodes).items() if x}
    for value in itertools.islice({**wording, **constants}, _MOST_SOLVED):
        if (factor := _best_factor(region, value)) is None:
            continue
        if value in wording:
            message = f"JAX lacks a factor of {factor:.4g} on {wording[value]}."
            fix = f"Multiply it by {factor:.4g}."
            yield Cause(value, times(factor), rounded(factor), 1.0, message, fix)
        else:
            theirs, ours = rounded(factor * constants[value]), rounded(constants[value])
            message = f"JAX has the constant {ours:g} there, and {theirs:g} gives torch's result."
            yield Cause(value, times(factor), theirs, ours, message, f"Change it to {theirs:g}.")


def _best_factor(region: Region, value: int) -> float | None:
    """By least squares, unless a small change already shows that no factor can help."""

    def residual(factor: Any) -> Any:
        run, _ = region.corrected(value, times(float(factor[0])))
        return np.nan_to_num(
            region.expected.residual(run.read(region.end)), nan=1, posinf=1, neginf=1
        )

    if region.run.program.graph.types[value].dtype != float:
        return None
    start = residual([1.0])
    slope = residual([1.001]) - start
    if abs(start @ slope) <= 0.1 * np.linalg.norm(start) * np.linalg.norm(slope):
        return None
    solution = least_squares(residual, [1.0], x_scale=0.5, gtol=None, ftol=1e-4, max_nfev=25)
    return float(solution.x[0]) if abs(solution.x[0]) > _EXACT else 0.0


def _constant(number: float) -> Correction:
    return lambda x, _: np.float64(number)


def times(factor: float) -> Correction:
    return lambda x, _: x * np.float64(factor)
