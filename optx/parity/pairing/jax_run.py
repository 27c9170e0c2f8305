"""Run the JAX model in float64, one operation at a time, and compare it with torch's run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array
from optx.parity.pairing.candidates import Placement, Placements, squeezed
from optx.parity.pairing.models import FlaxModel
from optx.parity.pairing.torch_run import (
    NONE_NEAR,
    Nearest,
    Recording,
    Weights,
    axis_orders,
    without_twin,
)
from optx.parity.private_jax import PRODUCTS, REARRANGEMENTS
from optx.parity.tracing import Graph, Node, Widener, flatten, float_bits
from optx.spec.errors import OptxError, listing

_ONSET = 0.01
"""A difference begins where an activation's gap is this share of the outputs', within these:"""
_ONSET_BOUNDS = (5e-7, 1e-3)


class Step(NamedTuple):
    nodes: tuple[Node, ...]
    """One operation, after those that prepare its weights."""
    leaves: tuple[int, ...]
    """Those that no earlier step has used."""
    inputs: tuple[int, ...]
    """The operation's inputs that were computed from earlier steps' leaves."""
    outputs: tuple[int, ...]
    is_layer: bool
    """Whether it multiplies by a weight. However torch is written, it has the same input."""


@dataclass(frozen=True)
class Program:
    graph: Graph
    """Its inputs are the leaves."""
    steps: list[Step]
    """The last has no operation of its own, and its inputs are the outputs."""
    upstream: dict[int, int]
    """For each value, the leaves that it was computed from: one bit for each."""
    scanned: frozenset[int]
    """The leaves that a loop takes one layer at a time."""
    has_16_bit_constants: bool


def trace_model(forward: Callable[[Any], Any], twin: FlaxModel) -> Graph:
    """The operations from the leaves to the floating-point outputs, with every scan unrolled."""

    def function(*arrays: Any) -> list[Any]:
        tree = jax.tree.map(_concrete, twin.with_arrays(dict(enumerate(arrays))))
        outputs = (x for x in jax.tree.leaves(forward(tree)) if hasattr(x, "dtype"))
        return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.floating) and x.size]

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in twin.arrays]
    try:
        graph = flatten(jax.make_jaxpr(function)(*shapes))
        if any(node.name == "scan" for node in graph.nodes):
            with jax.disable_jit():  # Under it, a scan is a Python loop.
                graph = flatten(jax.make_jaxpr(lambda *arrays: function(*arrays))(*shapes))
    except Exception as error:
        raise failure("forward's JAX function", "while it was traced", error) from error
    if not graph.outputs:
        raise OptxError("forward's JAX function must return floating-point arrays")
    return graph


def _concrete(leaf: Any) -> Any:
    """Any random key will do for one that has only a shape."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def make_program(traced: Graph, expected: Sequence[Array]) -> Program:
    """Keep what leads to outputs like torch's `expected` ones. float64 must be switched on."""
    widener, sizes = Widener(tuple), {x.size for x in expected}
    graph = widener.widen(_exact(traced))
    graph.outputs = [x for x in graph.outputs if math.prod(graph.types[x].shape) in sizes]
    if not graph.outputs:
        raise OptxError(
            "forward's functions must return the same outputs, but their shapes are "
            f"{listing(str(x.shape) for x in expected)} in torch and "
            f"{listing(str(traced.types[x].shape) for x in traced.outputs)} in JAX"
        )
    steps, upstream = _schedule(graph)
    if not any(step.leaves for step in steps):
        raise OptxError(
            "forward's JAX function used no leaf of the tree that it was given: it must pass "
            "its argument on, as in lambda variables: twin.apply(variables, x)"
        )
    tables = (x for x in traced.constants.values() if x.size > 1 and float_bits(x.dtype) <= 16)
    rounded = widener.precision <= 16 or any(np.any(x % 1) for x in tables)
    return Program(graph, steps, upstream, _scanned(graph), rounded)


def _exact(graph: Graph) -> Graph:
    """Widen what only models have: data, which keeps its digits, and complex rotations."""

    def constant(x: Any) -> Any:
        if x.dtype == np.complex64:
            return x.astype(np.complex128)
        return x.astype(np.float64) if x.size > 1 and jnp.issubdtype(x.dtype, jnp.floating) else x

    def param(value: Any) -> Any:
        if isinstance(value, jax.lax.DotAlgorithmPreset | jax.lax.DotAlgorithm):
            return None
        return np.dtype(np.complex128) if value is np.dtype(np.complex64) else value

    return replace(
        graph,
        constants={number: constant(x) for number, x in graph.constants.items()},
        nodes=[x._replace(params={k: param(v) for k, v in x.params.items()}) for x in graph.nodes],
    )


def _scanned(graph: Graph) -> frozenset[int]:
    """The leaves that are indexed by a number, which JAX writes as a slice and a squeeze."""
    source = {value: leaf for leaf, value in enumerate(graph.inputs)}
    slices, scanned = {}, set()
    for node in graph.nodes:
        first = node.inputs[0] if node.inputs else -1
        if node.name in ("slice", "dynamic_slice") and first in source:
            slices[node.outputs[0]] = source[first]
        elif node.name == "squeeze" and first in slices:
            scanned.add(slices[first])
        elif len(node.inputs) == 1 and first in source:
            source |= dict.fromkeys(node.outputs, source[first])
    return frozenset(scanned)


def _needed(graph: Graph) -> list[Node]:
    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _schedule(graph: Graph) -> tuple[list[Step], dict[int, int]]:
    """Put off whatever is computed from one leaf alone until it meets something else."""
    weights = {value: leaf for leaf, value in enumerate(graph.inputs)}
    upstream = {value: 1 << leaf for value, leaf in weights.items()}
    waiting: dict[int, Node] = {}
    used: set[int] = set()
    steps = []

    def prepare(values: Sequence[int]) -> list[Node]:
        nodes = []
        for value in values:
            if node := waiting.pop(value, None):
                nodes += [*prepare(node.inputs), node]
        return nodes

    def add_step(inputs: Sequence[int], *own: Node) -> None:
        leaves = dict.fromkeys(weights[value] for value in inputs if value in weights)
        computed = tuple(value for value in inputs if upstream.get(value) and value not in weights)
        is_layer = not own or (own[0].name in PRODUCTS and bool(leaves))
        new = tuple(leaf for leaf in leaves if leaf not in used)
        outputs = own[0].outputs if own else ()
        steps.append(Step((*prepare(inputs), *own), new, computed, outputs, is_layer))
        used.update(new)

    for node in _needed(graph):
        bits = 0
        for value in node.inputs:
            bits |= upstream.get(value, 0)
        upstream |= dict.fromkeys(node.outputs, bits)
        leaves = {weights[value] for value in node.inputs if value in weights}
        meets_data = any(
            value not in weights and (upstream.get(value) or np.prod(graph.types[value].shape) > 1)
            for value in node.inputs
        )
        if len(leaves) == 1 and not meets_data:
            weights |= dict.fromkeys(node.outputs, leaves.pop())
            waiting |= dict.fromkeys(node.outputs, node)
        else:
            add_step(node.inputs, node)
    add_step(graph.outputs)
    return steps, upstream


@dataclass
class JaxRun:
    """A run that keeps every value, so that it can go back to any step."""

    program: Program
    recording: Recording
    """torch's run with the same weights."""
    twin: FlaxModel
    weights: Weights
    values: dict[int, Any] = field(default_factory=dict)
    nearest: dict[int, Nearest] = field(default_factory=dict)
    """For each value that depends on a leaf, the nearest of torch's activations."""

    def leaf_values(self, leaf: int, placement: Placement | None) -> Array:
        if placement:
            return placement.cut(self.twin.leaves[leaf], self.weights)
        return without_twin(self.twin, leaf)

    def set_leaf(self, leaf: int, placement: Placement | None) -> None:
        value, array = self.program.graph.inputs[leaf], self.leaf_values(leaf, placement)
        self.values[value] = np.asarray(array, self.program.graph.types[value].dtype)

    def take(self, step: Step) -> None:
        for node in step.nodes:
            try:
                results = node.apply(map(self._read, node.inputs))
            except Exception as error:
                raise failure("forward's JAX function", "in float64 on the CPU", error) from error
            self.values.update(zip(node.outputs, results, strict=True))
        for value in filter(self.program.upstream.get, step.outputs):
            array, node = self.values[value], step.nodes[-1]
            own = self.recording.nearest(np.asarray(array)) if array.dtype == float else NONE_NEAR
            # A rearranged value is as right as its input, though torch may never compute it.
            source = node.inputs[0] if node.name in REARRANGEMENTS else -1
            self.nearest[value] = min(own, self.nearest.get(source, NONE_NEAR))

    def outputs(self) -> list[Array]:
        return [np.asarray(self._read(value)) for value in self.program.graph.outputs]

    def _read(self, value: int) -> Any:
        return self.values[value] if value in self.values else self.program.graph.constants[value]


class Difference(NamedTuple):
    gap: float
    """The largest difference between two outputs, over the largest element of torch's."""
    agreeing: tuple[str, ...]
    """torch's tensors in order of use, as far as the activations agree."""
    first: str | None
    """The next one, if there is any."""


def compare(run: JaxRun, chosen: Placements) -> Difference:
    """Make a new run from start to end under one pairing, and find where it begins to differ."""
    program, recording = run.program, run.recording
    last_read = {x: step for step in program.steps for node in step.nodes for x in node.inputs}
    for step in program.steps:
        for leaf in step.leaves:
            run.set_leaf(leaf, chosen.get(leaf))
        run.take(step)
        read = {x for node in step.nodes for x in node.inputs if last_read[x] is step}
        for value in read.difference(program.graph.outputs):
            run.values.pop(value, None)
    gap = outputs_gap(run.outputs(), recording.outputs)
    agreeing, onset = 0, np.clip(_ONSET * gap, *_ONSET_BOUNDS)
    for nearest in run.nearest.values():
        if nearest.gap <= onset:
            agreeing |= nearest.upstream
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
