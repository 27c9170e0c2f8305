"""What an optimizer does, as a list of operations, and how that depends on the tensors' sizes.

Operations carry the names of JAX's primitives or of torch's ATen operators. The first part of this
file compares traces. The second makes them from a chain's jaxprs, and the third from torch's steps.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from optx.parity import private_jax
from optx.parity.adapters.torch_setup import (
    MakeOptimizer,
    Setup,
    call_hooks,
    has_hooks,
    is_stock,
    real_optimizers,
    skeleton,
)
from optx.parity.adapters.user_code import as_list
from optx.parity.checking.jax_side import TracedChain, number_values
from optx.parity.checking.torch_side import TRACED_STEPS, TorchSide, Widening, set_up_for_the_cpu
from optx.parity.private_jax import inner_jaxprs
from optx.parity.private_torch import TorchDispatchMode, argument_names
from optx.parity.tracing import Graph, Node, ValueType, flatten
from optx.spec.algorithms import reach
from optx.spec.fan_in import FanIn
from optx.transforms import clipping, muon
from optx_torch import RecipeOptimizer
from optx_torch.groups import from_settings, settings_of

ShapePairs = Collection[tuple[tuple[int, ...], tuple[int, ...]]]
"""Real shapes, each with its proxy's."""

_GLOBAL_NORM = private_jax.source_of(clipping.global_norm)
_SUMS = {
    *("reduce_sum", "dot_general", "cumsum", _GLOBAL_NORM),
    *("sum", "nansum", "norm", "linalg_vector_norm", "dot", "vdot", "trace"),
    *("mv", "mm", "bmm", "addmm", "baddbmm"),
}
_GROW_WITH_THEIR_OPERANDS = _SUMS | {
    *("add", "add_any", "sub", "neg", "mul", "div", "abs", "square", "sqrt", "integer_pow", "real"),
    *("select_n", "convert_element_type", "stop_gradient", "broadcast_in_dim", "conj", "copy"),
    *("stack", "concatenate", "reshape", "squeeze", "transpose"),
    *("lerp", "addcmul", "pow", "clone", "detach", "_to_copy", "view", "cat", "t", "permute"),
}
_COMPARISONS = {"lt", "le", "gt", "ge"}
_BOUNDS = {"min", "max", "minimum", "maximum", "clamp", "clamp_min", "clamp_max"}
_READ_VALUE = "_local_scalar_dense"
_GUARD = 1e-5
"""A smaller threshold only keeps a division from zero."""
_POWERS = (-1, -0.5, 0, 0.5, 1)
_MOST_AXES = 5
_SAME_CONSTANT = 1e-6


class Operation(NamedTuple):
    name: str
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    constants: tuple[float, ...]


@dataclass
class Trace:
    """Operations in order, and what is known of the values that they name."""

    operations: list[Operation] = field(default_factory=list)
    gradients: set[Hashable] = field(default_factory=set)
    scalars: set[Hashable] = field(default_factory=set)
    literals: dict[Hashable, float] = field(default_factory=dict)
    """The values that are constants, and the size of each."""
    carried: dict[Hashable, Hashable] = field(default_factory=dict)
    """For each array of state that comes in, the one that goes out."""


def sized_operations(real: Trace, small: Trace, shapes: ShapePairs) -> list[bool] | None:
    """For each operation, whether it has a constant that follows from a tensor's shape.

    That is a product of powers of its lengths, as a mean's divisor and Muon's factor are. `None`
    means that the traces differ in more than such constants.

    Args:
        real: The trace at the real sizes.
        small: That on the proxies.
        shapes: The tensors' shapes in the two.
    """
    if len(real.operations) != len(small.operations):
        return None
    ratios, sized = _shape_ratios(shapes), []
    for a, b in zip(real.operations, small.operations, strict=True):
        if (a.name, a.inputs, len(a.constants)) != (b.name, b.inputs, len(b.constants)):
            return None
        changed = [
            (x, y)
            for x, y in zip(a.constants, b.constants, strict=True)
            if x != y and not (math.isnan(x) and math.isnan(y))
        ]
        if not all(y and np.isclose(ratios, x / y, _SAME_CONSTANT, 0).any() for x, y in changed):
            return None
        sized.append(bool(changed))
    return sized


def _shape_ratios(shapes: ShapePairs) -> list[float]:
    ratios: set[float] = set()
    for real, small in shapes:
        axes = [a / b for a, b in zip(real, small, strict=True) if a != b][:_MOST_AXES]
        for powers in itertools.product(_POWERS, repeat=len(axes)):
            ratios.add(math.prod(map(pow, axes, powers)))
    return list(ratios)


def _sums_of_updates(trace: Trace) -> list[bool]:
    """For each operation, whether it adds up elements whose size the gradients do not set.

    The check sets the gradients' norm, so a sum over them is as large on proxies as it really
    is. A sum over Adam's updates or over parameters is far smaller there.
    """
    state = set(trace.carried)
    while True:
        following, found = trace.gradients | state | set(trace.literals), []
        for name, inputs, outputs, _ in trace.operations:
            arrays = [value for value in inputs if value not in trace.scalars]
            follows = following.issuperset(arrays)
            found.append(name in _SUMS and not follows)
            divides = name == "div" and len(inputs) > 1 and inputs[-1] in arrays
            if not arrays or (follows and name in _GROW_WITH_THEIR_OPERANDS and not divides):
                following.update(outputs)
            else:
                following.difference_update(outputs)
        still = {value for value in state if trace.carried[value] in following}
        if still == state:
            return found
        state = still


def sums_updates(trace: Trace) -> bool:
    """Whether it has a sum that would be smaller on proxies."""
    return any(_sums_of_updates(trace))


def has_threshold_on_a_sum(trace: Trace, sized: Sequence[bool]) -> bool:
    """Whether it compares a number with a sum that grows with the tensor, as clipping updates does.

    Real tensors may cross such a threshold where proxies never do. A mean or a ratio of two sums
    does not grow. `sized` is what `sized_operations` gave.
    """
    growing: set[Hashable] = set()
    sizes: set[Hashable] = set()
    literals = dict(trace.literals)
    for operation, is_sum, has_size in zip(
        trace.operations, _sums_of_updates(trace), sized, strict=True
    ):
        name, inputs, outputs, constants = operation
        grown = [value for value in inputs if value in growing]
        others = [literals.get(value, math.inf) for value in inputs if value not in growing]
        largest = max(map(abs, (*others, *constants)), default=0.0)
        if grown and (name == _READ_VALUE or (name in _COMPARISONS | _BOUNDS and largest > _GUARD)):
            return True
        has_size = has_size or not sizes.isdisjoint(inputs)
        cancels = name in ("mul", "div") and (has_size or (name == "div" and len(grown) == 2))
        growing.difference_update(outputs)
        if is_sum or (grown and not cancels and name not in {*_COMPARISONS, "eq", "ne"}):
            growing.update(outputs)
        for value in outputs:
            literals.pop(value, None)
        if not grown and largest < math.inf:
            literals |= dict.fromkeys(outputs, largest)
            sizes.update(outputs if has_size else ())
    return False


Lengths = Mapping[int, int]
"""For each length of a real axis, that of the proxy's."""

_OUR_CALLS = (_GLOBAL_NORM, private_jax.source_of(muon.orthogonalize))
"""These functions of `optx.transforms` batch their work by size, which changes no result."""

_SHAPE_AGNOSTIC = ("transpose", "squeeze", "stack", "concatenate")
_SCALING = ("mul", "div", "sqrt", "rsqrt", "convert_element_type")
_MOST_LISTED = 64


def chain_traces(chain: TracedChain, whole_calls: Collection[str] = _OUR_CALLS) -> list[Trace]:
    """The operations of the chain's `init`, and those of its `update`.

    A call of one of the functions in `whole_calls` counts as one operation.
    """
    init, update = (flatten(jaxpr, whole_calls=whole_calls) for jaxpr in chain.jaxprs)
    leaves, traces = len(init.inputs), [Trace(), Trace()]
    for graph, trace in zip((init, update), traces, strict=True):
        _record_graph(graph, trace, whole_calls)
    state = zip(update.inputs[leaves:-leaves], update.outputs[leaves:], strict=True)
    traces[1].carried = {(0, before): (0, after) for before, after in state}
    traces[1].gradients = {(0, value) for value in update.inputs[:leaves]}
    return traces


def _record_graph(graph: Graph, trace: Trace, whole_calls: Collection[str], scope: int = 0) -> None:
    def named(values: Collection[int]) -> tuple[Hashable, ...]:
        return tuple((scope, value) for value in values)

    numbers = {value: _numbers(x) for value, x in graph.constants.items()}
    trace.scalars.update(named([i for i, t in enumerate(graph.types) if math.prod(t.shape) == 1]))
    trace.literals |= {(scope, i): max(map(abs, own), default=0) for i, own in numbers.items()}
    for node in graph.nodes:
        called = private_jax.called_source(node.params)
        is_ours = called in whole_calls
        constants = [x for value in node.inputs for x in numbers.get(value, ())]
        constants += private_jax.numeric_params(node.params)
        name = str(called) if is_ours else node.name
        trace.operations.append(
            Operation(name, named(node.inputs), named(node.outputs), tuple(constants))
        )
        for body in () if is_ours else inner_jaxprs(node.params):
            inner = flatten(body, whole_calls=whole_calls)
            _record_graph(inner, trace, whole_calls, len(trace.operations))
    trace.operations.append(
        Operation(
            "return",
            named(graph.outputs),
            (),
            tuple(x for value in graph.outputs for x in numbers.get(value, ())),
        )
    )


def _numbers(constant: Any) -> list[float]:
    if not isinstance(constant, np.ndarray):  # A random key.
        return []
    x = np.real(constant).astype(float).ravel()
    return list(x if x.size <= _MOST_LISTED else (x.min(), x.max(), x.mean(), x.size))


def resized(chain: TracedChain, lengths: Lengths) -> TracedChain | None:
    """The very chain that was traced at the real sizes, on tensors of other lengths.

    Its masks, labels and constants are then the real ones. That is possible only if it is
    elementwise apart from norms of the gradients; otherwise the result is `None`.
    """
    if sums_updates(chain_traces(chain, whole_calls=())[1]):
        return None
    return on_other_lengths(chain, lengths)


def on_other_lengths(chain: TracedChain, lengths: Lengths) -> TracedChain | None:
    """`resized`, without the test for sums: for a chain that has passed it in other dtypes."""
    init, update = (_resized(graph, lengths) for graph in (chain.init, chain.update))
    return replace(chain, init=init, update=update) if init and update else None


def _resized(graph: Graph, lengths: Lengths) -> Graph | None:
    def small(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(lengths.get(n, n) for n in shape)

    if any(small(x.shape) != x.shape for x in graph.constants.values()) or _takes_a_mean(graph):
        return None
    nodes = []
    for node in graph.nodes:
        shapes = [graph.types[value].shape for value in (*node.inputs, *node.outputs)]
        if node.name == "broadcast_in_dim":
            node = node._replace(params=private_jax.with_shape(node.params, small(shapes[-1])))
        elif any(small(shape) != shape for shape in shapes) and not _fits_any_size(node, shapes):
            return None
        nodes.append(node)
    types = [ValueType(small(shape), dtype) for shape, dtype in graph.types]
    result = replace(graph, types=types, nodes=nodes)
    arguments = [jax.ShapeDtypeStruct(*types[value]) for value in graph.inputs]
    try:
        alike = number_values(result, [types[value] for value in graph.inputs])
        outputs = jax.eval_shape(lambda inputs: result.evaluate(inputs, alike), arguments)
    except (TypeError, ValueError):  # One length had two meanings.
        return None
    return result if [x.shape for x in outputs] == [types[i].shape for i in graph.outputs] else None


def _fits_any_size(node: Node, shapes: list[tuple[int, ...]]) -> bool:
    """Whether an operation's parameters hold for any lengths. `shapes` end with its outputs'."""
    if any(inner_jaxprs(node.params)) or "callback" in node.name:
        return False
    if node.name in _SHAPE_AGNOSTIC or node.name.startswith("reduce_"):
        return True
    keeps_shape = shapes[-1] in shapes[: len(node.inputs)] and node.name != "reshape"
    return keeps_shape and not private_jax.names_an_axis(node.params)


def _takes_a_mean(graph: Graph) -> bool:
    """Whether the number of terms of a sum, or a root or inverse of it, is among the constants."""
    counts = {
        math.prod(
            graph.types[node.inputs[0]].shape[i] for i in private_jax.reduced_axes(node.params)
        )
        for node in graph.nodes
        if node.name == "reduce_sum"
    }
    related = np.array([n**power for n in counts if n > 1 for power in (-1, -0.5, 0.5, 1)])
    scaling = (value for node in graph.nodes if node.name in _SCALING for value in node.inputs)
    factors = {
        x for value in scaling if value in graph.constants for x in _numbers(graph.constants[value])
    }
    return any(np.isclose(related, factor, atol=0).any() for factor in factors)


_LARGE = 100_000
"""A new tensor of this many elements is state, which a recording at real sizes cannot afford."""
_ON_AXES = ("dim", "dim0", "dim1", "size", "stride", "start", "end", "split_size")
"""The arguments of ATen operators that are axes and lengths, and so no constants of the rule."""


@dataclass(frozen=True)
class Recording:
    """The first steps of a torch set-up."""

    trace: Trace
    values: list[Any]
    """What the optimizer read from tensors, in order."""
    groups: Any
    """Which parameters get which settings, in a form that does not depend on their sizes."""
    stock: bool
    """Whether its optimizers are known to have no threshold on a sum."""
    has_statistics: bool
    """Whether one of our own optimizers looks at whole tensors. They are not traced."""

    @property
    def constants(self) -> set[float]:
        """The size of every number that it uses."""
        return {abs(x) for operation in self.trace.operations for x in operation.constants}


class _ConstantsFromTheCpu(TorchFunctionMode):
    """`torch.tensor(x, device="meta")` drops `x` before a recorder sees it."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and not any(map(torch.is_tensor, args)):
            device = kwargs.get("device") or "cpu"
            return func(*args, **kwargs | {"device": "cpu"}).to(device, copy=True)
        return func(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    """With `replay`, tensors have no values, and whatever is read from one comes from there."""

    def __init__(self, replay: Iterator[Any] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.replay = Trace(), replay
        self.values: list[Any] = []
        self.met_meta = False
        self._storages: dict[Any, int] = {}

    def name(self, x: torch.Tensor) -> Hashable:
        """A tensor and its views are one value, since a change to one changes all."""
        number = self._storages.setdefault(x.untyped_storage(), len(self._storages))
        self.met_meta = self.met_meta or x.is_meta
        if not x.ndim:
            self.trace.scalars.add(number)
        return number

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":  # The profiler's marks.
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
        given = dict(zip(argument_names(func), args, strict=False)) | kwargs
        if self.replay and "device" in kwargs and math.prod(given.get("size", ())) >= _LARGE:
            kwargs = kwargs | {"device": "meta"}
        result: Any
        if name == _READ_VALUE:
            replayed = next(self.replay, 0) if self.replay else None
            result = replayed if args[0].is_meta else func(*args)
            self.values.append(result)
        else:
            result = func(*args, **kwargs)
        operands = as_list([x for key, x in given.items() if key not in _ON_AXES])
        inputs = tuple(self.name(x) for x in operands if torch.is_tensor(x))
        outputs = tuple(self.name(x) for x in as_list(result) if torch.is_tensor(x))
        constants = [float(x) for x in operands if isinstance(x, int | float)]
        if name == "lift_fresh" and result.numel() == 1:  # `torch.tensor(number)`
            constants, inputs = [float(result.item())], ()
        if name.endswith("_like") or name.startswith("new_"):
            inputs = ()
        self.trace.operations.append(
            Operation(name, inputs, outputs or inputs[:1], tuple(constants))
        )
        return result


def _record(
    setup: Setup,
    parameters: Mapping[str, torch.Tensor],
    side: TorchSide,
    steps: int,
    recorder: _Recorder,
) -> Recording:
    names = {p: name for name, p in parameters.items()}
    groups = _described_groups(setup, names)
    stock = all(map(is_stock, setup.optimizers)) and not has_hooks(parameters.values())
    has_statistics = False
    for group in setup.groups:  # A fused kernel needs values, and shows nothing of its work.
        group.update({key: False for key in ("fused", "foreach") if group.get(key)})
    for optimizer in real_optimizers(setup.optimizers):
        if type(optimizer) is not RecipeOptimizer:
            continue
        reaches = {reach(from_settings(group)) for group in optimizer.param_groups}
        if "anything" not in reaches:  # Its batches follow the sizes, but its results do not.
            vars(optimizer)["step"] = lambda closure=None: None
            has_statistics = has_statistics or reaches != {"elements"}
        else:
            stock = False
    for step in range(min(steps, TRACED_STEPS)):
        with Widening():
            setup.schedule(step)
        for name, p in parameters.items():
            if p.requires_grad and name in side.space.slices:
                p.grad = torch.empty_like(p) if p.is_meta else torch.randn_like(p) / 100
                recorder.trace.gradients.add(recorder.name(p.grad))
        with _ConstantsFromTheCpu(), Widening(), recorder:
            call_hooks(parameters.values(), step)
            setup.update(step)
    return Recording(recorder.trace, recorder.values, groups, stock, has_statistics)


def _described_groups(setup: Setup, names: Mapping[torch.Tensor, str]) -> Any:
    if not has_fan_in(setup):
        return [
            [[names[p] for p in group["params"]], {k: x for k, x in group.items() if _is_plain(x)}]
            for group in setup.groups
        ]
    # The groups differ with the sizes, but follow from the recipe and from any edits by hand.
    (optimizer,) = setup.ours
    described: dict[str, Any] = {}
    for group in setup.groups:
        written = optimizer._members.origin(group).settings
        edits = {key: x for key, x in settings_of(group).items() if written.get(key) != x}
        described |= {names[p]: (optimizer.recipe, edits) for p in group["params"]}
    return described


def has_fan_in(setup: Setup) -> bool:
    """Whether the set-up is one optimizer of ours, whose rates follow from the tensors' shapes."""
    groups = (group for optimizer in setup.ours for group in optimizer.recipe.groups)
    return len(setup.optimizers) == 1 and any(isinstance(x.lr_scale, FanIn) for x in groups)


def _is_plain(setting: Any) -> bool:
    return all(isinstance(x, int | float | str) for x in as_list(setting))


def record_on_values(side: TorchSide, steps: int) -> Recording:
    """Record the first steps in the side's own shapes. `steps` is the run's length."""
    return _record(side.set_up(), side.parameters, side, steps, _Recorder(None))


class RealSizedSetup(NamedTuple):
    """A set-up on the `meta` device.

    Attributes:
        has_state: Whether `make_optimizer` has already made tensors like the parameters.
    """

    setup: Setup
    parameters: Mapping[str, torch.Tensor]
    has_state: bool


def set_up_at_real_sizes(model: torch.nn.Module, make: MakeOptimizer) -> RealSizedSetup:
    """Call `make` on a copy of the model that has no values."""
    twin, parameters = skeleton(model, lambda _, p: torch.empty(p.shape, device="meta"))
    with _Recorder(iter(())) as recorder:
        setup = set_up_for_the_cpu(make, twin)
    return RealSizedSetup(setup, parameters, bool(recorder.met_meta))


def record_at_real_sizes(
    model: torch.nn.Module, side: TorchSide, steps: int, values: list[Any]
) -> Recording:
    """Record on the `meta` device. Where it reads from a tensor, it gets the next of `values`."""
    setup, parameters, _ = set_up_at_real_sizes(model, side.make)
    return _record(setup, parameters, side, steps, _Recorder(iter(values)))
