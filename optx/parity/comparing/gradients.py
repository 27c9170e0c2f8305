"""Compare the gradients of the parameters."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from optx.parity.comparing.paired_models import PairedModels
from optx.parity.pairing.jax_run import JaxRun, Program, make_program
from optx.parity.pairing.torch_run import Recording, Weights
from optx.parity.report import Finding, rounded
from optx.parity.tracing import flatten
from optx.spec.errors import listing

_ROUNDING = 1e-3
"""A gradient such as that of a key's bias is 0 but for rounding, which is at most this share of
the tolerance on the largest gradient."""
_IN_16_BITS = 0.1


class Sums(NamedTuple):
    """Sums over the elements of one tensor's two gradients. They give the gap under any factor."""

    torch: float = 0.0
    jax: float = 0.0
    """These two are sums of squares."""
    product: float = 0.0
    size: int = 0

    def distance(self, factor: float = 1.0) -> float:
        """Between JAX's gradient and `factor` times torch's."""
        square = self.jax - 2 * factor * self.product + factor**2 * self.torch
        return math.sqrt(max(square, 0)) if math.isfinite(square) else math.inf


@dataclass(frozen=True)
class Gradients:
    """The loss and the gradients of both sides, under the same weights."""

    torch_loss: float
    jax_loss: float
    sums: dict[str, Sums]
    """By torch's name, in the order of use. A leaf without a twin comes last, under its path."""
    tolerance: float
    floor: float
    """The size of an element that is 0 but for rounding."""

    @property
    def losses_agree(self) -> bool:
        """A loss may be near 0 by chance, so it is also measured against its gradient."""
        slope = math.sqrt(sum(x.torch for x in self.sums.values()))
        size = max(abs(self.torch_loss), slope / 10)
        return abs(self.torch_loss - self.jax_loss) <= self.tolerance / 10 * size

    def gap(self, name: str, factor: float = 1.0) -> float:
        """Over the norm of the larger gradient."""
        sums = self.sums[name]
        distance = sums.distance(factor)
        if distance == math.inf:
            return distance
        larger = math.sqrt(max(factor**2 * sums.torch, sums.jax))
        return distance / max(larger, self.floor * math.sqrt(sums.size) / self.tolerance, 1e-300)

    def differ(self, name: str, factor: float = 1.0) -> bool:
        return self.gap(name, factor) > self.tolerance

    def is_zero(self, name: str, side: str) -> bool:
        return bool(getattr(self.sums[name], side) <= self.floor**2 * self.sums[name].size)


def differentiated(run: JaxRun, leaves: Sequence[int]) -> Program:
    """The loss of a run with its corrections, and then its gradients for the given leaves."""
    graph = run.program.graph

    def loss(*arrays: Any) -> Any:
        values = dict(zip(graph.inputs, arrays, strict=True))
        traced = replace(run, values=values)
        traced.execute(graph.needed_for(graph.outputs))
        return traced.read(graph.outputs[0])

    shapes = [jax.ShapeDtypeStruct(*graph.types[value]) for value in graph.inputs]
    return make_program(flatten(jax.make_jaxpr(jax.value_and_grad(loss, tuple(leaves)))(*shapes)))


def measure(
    pair: PairedModels,
    program: Program,
    leaves: Sequence[int],
    recording: Recording,
    weights: Weights,
) -> Gradients:
    """Compare JAX's loss and gradients with torch's.

    Args:
        pair: The two models.
        program: Its outputs are the loss, and then the gradient of each of `leaves`.
        leaves: The indices of the parameters.
        recording: torch's run, with its backward pass.
        weights: Those that torch ran with.
    """
    models = pair.models

    def in_torch(name: str) -> Any:
        zeros = np.broadcast_to(np.float32(0), models.torch.tensors[name].shape)
        return recording.gradients.get(name, zeros)

    def dot(a: Any, b: Any) -> float:
        axes = list(range(a.ndim))
        return float(np.einsum(a, axes, b, axes, [], dtype=float))

    sums = {name: Sums() for name in (*recording.uses, *models.torch.tensors)}
    for position, array in JaxRun(program, Recording(), models.flax, weights).stream(pair.chosen):
        if not position:
            loss = array
            continue
        if (leaf := leaves[position - 1]) not in pair.chosen:
            sums[models.flax.labels[leaf]] = Sums(jax=dot(array, array), size=array.size)
            continue
        for name, theirs, ours in pair.layers(leaf, array, in_torch):
            own = dot(theirs, theirs), dot(ours, ours), dot(theirs, ours), ours.size
            sums[name] = Sums._make(a + b for a, b in zip(sums[name], own, strict=True))
    for name, theirs in recording.gradients.items():
        if not sums[name].size:
            sums[name] = Sums(torch=dot(theirs, theirs), size=theirs.size)
    sums = {name: x for name, x in sums.items() if x.size}
    tolerance = _IN_16_BITS if program.has_16_bit_constants else pair.tolerance
    largest = max(math.sqrt(x.torch / x.size) for x in sums.values())
    floor = _ROUNDING * tolerance * largest
    return Gradients(recording.outputs[0].item(), loss.item(), sums, tolerance, floor)


def loss_finding(gradients: Gradients, names: Collection[str]) -> tuple[Finding, float]:
    """How the losses differ, as far as the gradients of these tensors confirm a simple rule.

    Returns:
        The finding, and the factor that it puts on all of JAX's gradients. That is NaN if no
        rule fits.
    """
    theirs, ours = gradients.torch_loss, gradients.jax_loss
    factor = ours / (theirs or math.nan)
    names = [x for x in names if not gradients.is_zero(x, "torch")]
    values = (
        f"With the same random weights, the loss is {theirs:.6g} in torch and {ours:.6g} in JAX."
    )
    if names and not any(map(gradients.differ, names)):
        message = f"{values} The gradients agree, so a term that has none differs."
        fix = "Compare the constant terms."
        return Finding("loss", (), message, rounded(theirs), rounded(ours), fix), 1.0
    if 0 < abs(factor) < math.inf and not all(gradients.differ(name, factor) for name in names):
        message = f"{values} JAX's loss is {factor:.4g} times torch's, and so are its gradients."
        fix = f"Divide it by {factor:.4g}: see whether one side sums where the other takes a mean."
        return Finding("loss", (), message, 1.0, rounded(factor), fix), factor
    fix = "Compare the terms of the loss."
    return Finding("loss", (), values, rounded(theirs), rounded(ours), fix), math.nan


def findings(
    pair: PairedModels, gradients: Gradients, names: Sequence[str], factor: float
) -> Iterator[Finding]:
    """One for each way in which the gradients of these tensors differ, apart from `factor`."""
    groups: dict[tuple[object, object, str, str], list[str]] = {}
    for name in reversed(names):
        how = _how(gradients, name, factor)
        # Where only a part of the gradient is missing, that follows from a difference after it.
        groups.setdefault(next(iter(groups), how) if how[0] is None else how, []).append(name)
    for (theirs, ours, how_so, fix), (first, *others) in groups.items():
        gap = gradients.gap(first, factor)
        message = (
            f"The activations agree, but at {first} (Flax: {pair.in_flax(first)}) {how_so}, with a "
            f"gap of {gap:.2g}."
        )
        if others:
            message += f" Further on in the backward pass, {listing(others, 2)} differ too."
        yield Finding("gradient", (first, *others), message, theirs, ours, fix, gap=gap)


def _how(gradients: Gradients, name: str, factor: float) -> tuple[object, object, str, str]:
    """Both sides' values, what differs, and the fix."""
    sums = gradients.sums[name]
    if gradients.is_zero(name, "torch"):
        fix = "Look for a detach or no_grad in torch, and put a stop_gradient in its place in JAX."
        return "none", "some", "only JAX has a gradient", fix
    if gradients.is_zero(name, "jax"):
        fix = "Look for a stop_gradient in JAX that torch does not have."
        return "some", "none", "only torch has a gradient", fix
    if not math.isfinite(sums.jax):
        fix = "Look for a where or a sqrt."
        return "finite", "not finite", "JAX's gradient is not finite", fix
    fix = "Look for a detach, a stop_gradient, a custom gradient or an embedding's padding_idx."
    if not gradients.differ(name, own := sums.product / sums.torch):
        ratio = own / factor
        return 1.0, rounded(ratio), f"JAX's gradient is {ratio:.4g} times torch's", fix
    return None, None, "the gradients differ", fix
