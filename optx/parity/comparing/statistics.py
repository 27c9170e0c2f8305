"""Compare what one step does to running statistics, such as BatchNorm's."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from optx.parity.arrays import Array
from optx.parity.comparing.forward import ForwardPass
from optx.parity.comparing.paired_models import module_of
from optx.parity.pairing.models import STATISTICS, torch_key
from optx.parity.report import Finding, rounded
from optx.spec.errors import listing
from optx_torch.model import modules

_ROUNDING = 1e-6
"""Of a statistic's own size. It comes from a momentum that was rounded to float32."""


def moved_in_torch(done: ForwardPass) -> list[str]:
    """The buffers that torch's step has changed, other than counters."""
    after = done.run.recording.buffers
    floats = (name for name, x in after.items() if x.dtype == float)
    return [x for x in floats if not np.array_equal(after[x], done.run.weights(x), equal_nan=True)]


def findings(
    model: torch.nn.Module, done: ForwardPass, updated: Mapping[int, int]
) -> Iterator[Finding]:
    """One for each ratio between the two sides' moves.

    Args:
        model: The torch model.
        done: A finished pass.
        updated: For each leaf of state, the value that it has after the step.
    """
    pair, run, graph = done.pair, done.run, done.run.program.graph
    momenta = {prefix: getattr(x, "momentum", None) for prefix, x in modules(model)}
    differing = {
        module_of(x.place.at or "") for x in done.differences if x.place.is_inside and not x.cause
    }
    groups: dict[tuple[float | None, float | None], list[str]] = {}
    for leaf, value in updated.items():
        nodes = [x for x in graph.needed_for([value]) if x.outputs[0] not in run.values]
        read = {x for node in nodes for x in node.inputs} | {value}
        if leaf not in pair.chosen or not read.isdisjoint(done.wrong):
            continue
        for unused in (i for i, x in enumerate(graph.inputs) if x in read and x not in run.values):
            run.set_leaf(unused, pair.chosen.get(unused))
        run.execute(nodes)
        if not all(name in run.recording.buffers for name in pair.chosen[leaf].targets):
            continue
        after = pair.layers(leaf, np.asarray(run.read(value)), run.recording.buffers.__getitem__)
        for name, theirs, ours in after:
            before = pair.chosen[leaf].part_of(run.weights(name)).astype(float)
            module = name[: name.rfind(".") + 1]
            momentum = momenta[module] if isinstance(momenta.get(module), float) else None
            inputs, options = run.recording.inputs.get(name, []), [theirs]
            # Without a momentum, torch weighs each batch by the count of batches so far.
            count = run.recording.buffers.get(f"{module}num_batches_tracked")
            weight = momentum or (1 / float(count) if count else 0.0)
            if weight and inputs and torch_key(name) == STATISTICS["var"]:
                options.append(_biased(before, theirs, weight, [x.values for x in inputs]))
            ratio = _ratio(ours - before, [x - before for x in options], pair.tolerance, before)
            if ratio != 1 and module_of(name) not in differing:
                groups.setdefault((ratio, momentum if len(inputs) == 1 else None), []).append(name)
    for (ratio, momentum), names in groups.items():
        yield _finding(
            f"{listing(names, 2)} (Flax: {pair.in_flax(names[0])})", names, ratio, momentum
        )


def _biased(before: Array, after: Array, momentum: float, inputs: list[Array]) -> Array:
    """torch's running variance, had it taken each batch's biased variance as Flax does."""
    kept, count = (1 - momentum) ** len(inputs) * before, inputs[0].size / after.size
    return np.asarray(kept + (after - kept) * (count - 1) / count)


def _ratio(ours: Array, options: list[Array], tolerance: float, before: Array) -> float | None:
    """How many times as far as torch JAX moves, or None if it moves another way."""
    allowed = tolerance * np.linalg.norm(ours) + _ROUNDING * np.linalg.norm(before)
    if any(np.linalg.norm(ours - theirs) <= allowed for theirs in options):
        return 1.0
    for theirs in reversed(options):
        ratio = np.vdot(ours, theirs) / np.vdot(theirs, theirs) if theirs.any() else math.inf
        if not theirs.any() or np.linalg.norm(ours - ratio * theirs) <= allowed:
            return rounded(ratio)
    return None


def _finding(where: str, names: list[str], ratio: float | None, momentum: float | None) -> Finding:
    def finding(message: str, theirs: object, ours: object, fix: str) -> Finding:
        return Finding("statistics", tuple(names), f"In one step, {message}", theirs, ours, fix)

    if ratio is None:
        fix = "Compare the updates, and the axes that they average over."
        return finding(f"the sides move {where} in different directions.", None, None, fix)
    if ratio in (0, math.inf):
        side, values = ("JAX", ("still", "moved")) if ratio else ("torch", ("moved", "still"))
        return finding(f"only {side} moves {where}.", *values, "Put both models in the same mode.")
    message = f"JAX moves {where} {ratio:g} times as far as torch."
    if momentum is None:
        return finding(message, 1.0, ratio, "Compare the momentum.")
    ours = float(f"{1 - ratio * momentum:.4f}")
    message += (
        f" torch's momentum of {momentum:g} is the weight of the new batch, and Flax's of {ours:g} "
        "is the weight of the old average."
    )
    return finding(message, momentum, ours, f"Pass momentum={1 - momentum:g}.")
