"""Run the JAX model in float64, one operation at a time, and compare it with torch's run."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array, has_values, to_numpy
from optx.parity.pairing.candidates import Placement, Placements, squeezed
from optx.parity.pairing.dropout import without_dropout
from optx.parity.pairing.models import STATISTICS, FlaxModel, torch_key
from optx.parity.pairing.torch_run import (
    NONE_NEAR,
    Activation,
    Nearest,
    Recording,
    Weights,
    aligned,
    axis_orders,
)
from optx.parity.private_jax import CONVOLUTION, PRODUCTS, REARRANGEMENTS
from optx.parity.tracing import Graph, Node, Widener, flatten, float_bits
from optx.spec.errors import OptxError, listing

Correction = Callable[[Any, Callable[[int], Any]], Any]
"""Gives what a value is to be, from what it was computed as and a function that reads others."""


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
    weights: tuple[int, ...]
    """All the leaves that the operation reads."""
    operand: int | None
    """What a layer multiplies by its weight, even if that is the example itself."""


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
    dropout: set[float]
    """The rates of the dropout that was turned off."""

    @functools.cached_property
    def _readers(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for number, step in enumerate(self.steps):
            for leaf in step.weights:
                found.setdefault(leaf, []).append(number)
        return found

    def turn(self, number: int, leaf: int, count: int) -> int:
        """Which of a leaf's `count` layers or calls the step of this number is, going by order."""
        return self._readers[leaf].index(number) * count // len(self._readers[leaf])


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
        raise failure("the JAX function", "while it was traced", error) from error
    if not graph.outputs:
        raise OptxError("the JAX function must return floating-point arrays")
    return graph


def _concrete(leaf: Any) -> Any:
    """Any random key will do for one that has only a shape."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def with_outputs_like(traced: Graph, expected: Sequence[Array]) -> Graph:
    """Keep the outputs that have the size of one of torch's."""
    sizes = {x.size for x in expected}
    outputs = [x for x in traced.outputs if math.prod(traced.types[x].shape) in sizes]
    if not outputs:
        raise OptxError(
            "forward's functions must return the same outputs, but their shapes are "
            f"{listing(str(x.shape) for x in expected)} in torch and "
            f"{listing(str(traced.types[x].shape) for x in traced.outputs)} in JAX"
        )
    return replace(traced, outputs=outputs)


def make_program(traced: Graph) -> Program:
    """The steps that lead to the outputs, without dropout. float64 must be switched on."""
    widener = Widener(tuple)
    graph, dropout = without_dropout(widener.widen(_exact(traced)))
    steps, upstream = _schedule(graph)
    if not any(step.leaves for step in steps):
        raise OptxError(
            "the JAX function used no leaf of the tree that it was given: it must pass "
            "its argument on, as in lambda variables: twin.apply(variables, x)"
        )
    tables = (x for x in traced.constants.values() if x.size > 1 and float_bits(x.dtype) <= 16)
    rounded = widener.precision <= 16 or any(np.any(x % 1) for x in tables)
    return Program(graph, steps, upstream, _scanned(graph), rounded, dropout)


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
    source = {value: {leaf} for leaf, value in enumerate(graph.inputs)}
    slices, scanned = {}, set()
    for node in graph.nodes:
        first = node.inputs[0] if node.inputs else -1
        if node.name in ("slice", "dynamic_slice") and first in source:
            slices[node.outputs[0]] = source[first]
        elif node.name == "squeeze" and first in slices:
            scanned |= slices[first]
        elif first in source and (len(node.inputs) == 1 or node.name == "concatenate"):
            leaves = {leaf for value in node.inputs for leaf in source.get(value, ())}
            source |= dict.fromkeys(node.outputs, leaves)
    return frozenset(scanned)


def _schedule(graph: Graph) -> tuple[list[Step], dict[int, int]]:
    """Put off whatever is computed from one weight alone until it meets something else.

    A weight is a leaf, or several that are concatenated.
    """
    weights: dict[int, tuple[int, ...]] = {x: (leaf,) for leaf, x in enumerate(graph.inputs)}
    upstream = {value: 1 << leaf for leaf, value in enumerate(graph.inputs)}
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
        leaves = dict.fromkeys(leaf for value in inputs for leaf in weights.get(value, ()))
        computed = tuple(value for value in inputs if upstream.get(value) and value not in weights)
        is_layer = not own or (own[0].name in PRODUCTS and bool(leaves))
        new = tuple(leaf for leaf in leaves if leaf not in used)
        outputs = own[0].outputs if own else ()
        operand = next((x for x in inputs if x not in weights), None) if is_layer else None
        nodes = (*prepare(inputs), *own)
        steps.append(Step(nodes, new, computed, outputs, is_layer, tuple(leaves), operand))
        used.update(new)

    for node in graph.needed_for(graph.outputs):
        bits = 0
        for value in node.inputs:
            bits |= upstream.get(value, 0)
        upstream |= dict.fromkeys(node.outputs, bits)
        own = dict.fromkeys(weights[value] for value in node.inputs if value in weights)
        meets_data = any(
            value not in weights and (upstream.get(value) or np.prod(graph.types[value].shape) > 1)
            for value in node.inputs
        )
        if own and not meets_data and (len(own) == 1 or node.name == "concatenate"):
            weights |= dict.fromkeys(node.outputs, sum(own, ()))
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
    values: MutableMapping[int, Any] = field(default_factory=dict)
    nearest: dict[int, Nearest] = field(default_factory=dict)
    """For each value that depends on a leaf, the nearest of torch's activations."""
    corrections: dict[int, Correction] = field(default_factory=dict)
    """They apply whenever their value is read. With them, a run goes on past a difference."""

    def leaf_values(self, index: int, placement: Placement | None) -> Array:
        """Without a twin, state keeps its values, and a parameter gets those that change least."""
        leaf, array = self.twin.leaves[index], self.twin.arrays[index]
        if placement:
            return placement.cut(leaf, self.weights)
        if index in self.twin.state and has_values(array):
            return to_numpy(array)
        multiplies = leaf.role == "scale" or torch_key(leaf.key) == STATISTICS["var"]
        return np.full(leaf.shape, float(multiplies))

    def set_leaf(self, leaf: int, placement: Placement | None) -> None:
        value, array = self.program.graph.inputs[leaf], self.leaf_values(leaf, placement)
        dtype = self.program.graph.types[value].dtype
        self.values[value] = jax.device_put(np.ascontiguousarray(array, dtype).reshape(array.shape))

    def read(self, value: int) -> Any:
        x = self.values[value] if value in self.values else self.program.graph.constants[value]
        return self.corrections[value](x, self.read) if value in self.corrections else x

    def execute(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            try:
                results = node.apply(map(self.read, node.inputs))
            except Exception as error:
                raise failure("the JAX function", "in float64 on the CPU", error) from error
            self.values.update(zip(node.outputs, results, strict=True))

    def take(self, step: Step) -> None:
        """Run a step, and look for its outputs among torch's activations."""
        self.execute(step.nodes)
        for value in filter(self.program.upstream.get, step.outputs):
            # A rearranged value is as right as its input, though torch may never compute it.
            source = step.nodes[-1].inputs[0] if step.nodes[-1].name in REARRANGEMENTS else -1
            self.nearest[value] = min(self.look_up(value), self.nearest.get(source, NONE_NEAR))

    def look_up(self, value: int) -> Nearest:
        array = self.read(value)
        return self.recording.nearest(np.asarray(array)) if array.dtype == float else NONE_NEAR

    def stream(self, chosen: Placements) -> Iterator[tuple[int, Array]]:
        """Run from start to end under one pairing, and keep no value longer than it is needed.

        Yields:
            Each output with its position, as soon as no operation needs it any more.
        """
        steps, outputs = self.program.steps, self.program.graph.outputs
        last_use = dict.fromkeys(outputs, len(steps) - 1)
        for number, step in enumerate(steps):
            last_use |= {x: number for node in step.nodes for x in (*node.inputs, *node.outputs)}
        finished: dict[int, set[int]] = {}
        for value, number in last_use.items():
            finished.setdefault(number, set()).add(value)
        for number, step in enumerate(steps):
            for leaf in step.leaves:
                self.set_leaf(leaf, chosen.get(leaf))
            self.take(step)
            done = finished.get(number, set())
            yield from ((i, np.asarray(self.read(x))) for i, x in enumerate(outputs) if x in done)
            for value in () if self.corrections else done:  # A correction may read any value.
                self.values.pop(value, None)

    def finish(self, chosen: Placements) -> list[Array]:
        """The outputs of `stream`, in order."""
        outputs = dict(self.stream(chosen))
        return [outputs[position] for position in sorted(outputs)]

    def outputs(self) -> list[Array]:
        return [np.asarray(self.read(value)) for value in self.program.graph.outputs]

    def counterpart(self, number: int, names: Iterable[str]) -> tuple[Activation, bool] | None:
        """What the input of a layer is in torch, if its weight is one of the named tensors.

        Args:
            number: The layer's step.
            names: The torch tensors that its weight may be.

        Returns:
            The result of `aligned`.
        """
        step = self.program.steps[number]
        if step.operand is None:
            return None
        value = np.asarray(self.read(step.operand))
        met = (x for name in names for x in self.recording.inputs.get(name, ()))
        options = [x for x in met if x.values.size == value.size]
        first = self.program.turn(number, step.weights[0], len(options))
        return aligned(
            value, options[first:] + options[:first], is_image=step.nodes[-1].name == CONVOLUTION
        )

    def overwrite(self, value: int, activation: Activation) -> None:
        """Go on with torch's activation in place of a value. Gradients pass through as before."""
        self.corrections[value] = lambda x, _: activation.values + (x - jax.lax.stop_gradient(x))
        self.nearest[value] = self.look_up(value)


def outputs_gap(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """Each output of the side that returns fewer needs a counterpart, in any order."""
    gaps = np.array([[_output_gap(a, b) for b in theirs] for a in ours])
    comparable = [any(a.size == b.size for a in ours) for b in theirs]
    gaps = gaps[:, comparable]
    return float(gaps.min(axis=int(gaps.shape[0] <= gaps.shape[1])).max())


def gap_in_order(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """As `outputs_gap`, but the first outputs belong together, and so do the second."""
    return max(map(_output_gap, ours, theirs))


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
