"""Compare the two models' outputs under one pairing, and find where they begin to differ."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.by_use.activations import axis_orders
from optx.parity.pairing.by_use.jax_program import Program
from optx.parity.pairing.by_use.jax_run import JaxRun
from optx.parity.pairing.by_use.torch_run import Recording
from optx.parity.pairing.readings import squeezed

_ONSET = 0.01
"""A difference begins where an activation's gap is this share of the outputs', within these:"""
_ONSET_BOUNDS = (5e-7, 1e-3)


class Difference(NamedTuple):
    gap: float
    """The largest difference between two outputs, over the largest element of torch's."""
    agreeing: tuple[str, ...]
    """torch's tensors in order of use, as far as the activations agree."""
    first: str | None
    """The next one, if there is any."""


def compare(program: Program, recording: Recording, values: Callable[[int], Array]) -> Difference:
    run = JaxRun(program, recording.activations)
    last_read = {x: step for step in program.steps for node in step.nodes for x in node.inputs}
    for step in program.steps:
        for leaf in step.leaves:
            run.set_leaf(leaf, values(leaf))
        run.take(step)
        read = {x for node in step.nodes for x in node.inputs if last_read[x] is step}
        run.forget(read.difference(program.graph.outputs))
    gap = outputs_gap(run.outputs(), recording.outputs)
    agreeing, onset = 0, np.clip(_ONSET * gap, *_ONSET_BOUNDS)
    for likeness in run.likeness.values():
        if likeness.gap <= onset:
            agreeing |= likeness.upstream
    names = list(recording.uses)
    position = next((i for i in range(len(names)) if not agreeing >> i & 1), len(names))
    return Difference(gap, tuple(names[:position]), next(iter(names[position:]), None))


def outputs_gap(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """Each output of the side that returns fewer needs a counterpart, in any order."""
    gaps = np.array([[_output_gap(a, b) for b in theirs] for a in ours])
    comparable = [any(a.size == b.size for a in ours) for b in theirs]
    gaps = gaps[:, comparable]
    return float(gaps.min(axis=int(gaps.shape[0] <= gaps.shape[1])).max())


def _output_gap(ours: Array, theirs: Array) -> float:
    if ours.size != theirs.size:
        return math.inf
    arrangements = [ours.reshape(theirs.shape)]
    ours = ours.squeeze()
    for order in axis_orders(ours.ndim):  # Images have their channels last in Flax.
        if order != tuple(range(ours.ndim)) and ours.transpose(order).shape == squeezed(
            theirs.shape
        ):
            arrangements.append(ours.transpose(order).reshape(theirs.shape))
    finite = np.isfinite(theirs)
    if not finite.any():
        return math.inf
    scale = max(np.abs(theirs[finite]).max(), np.finfo(float).tiny)
    gaps = [np.where(x == theirs, 0, np.abs(x - theirs)).max() / scale for x in arrangements]
    return float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).min())
