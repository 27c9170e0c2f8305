"""Run a copy of the torch model in float64, and record how it uses its tensors.

It runs with random weights, so that no two tensors are alike. A sample of each activation is kept,
among which a JAX value can be found whatever its order of axes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch

from optx.parity.adapters.torch_precision import AtLeast, default_dtype
from optx.parity.adapters.torch_setup import skeleton
from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array, has_values, to_numpy, to_tensor
from optx.parity.pairing.candidates import MOST_AXES, squeezed
from optx.parity.pairing.models import (
    STATISTICS,
    FlaxModel,
    Models,
    TorchModel,
    read_model,
    torch_key,
)
from optx.parity.private_torch import (
    TorchDispatchMode,
    WeakIdKeyDictionary,
    tree_leaves,
    tree_map_only,
)
from optx.spec.errors import OptxError
from optx.spec.tensors import Tensor

Weights = Callable[[str], Array]
"""Gives any parameter or buffer of the torch model, with floats in float64."""

_SHRINKAGE = 0.1
_SAMPLE_SIZE = 192
_MASKED = 1e4
"""A value this large stands for minus infinity in an attention mask, and would drown the rest."""


class Nearest(NamedTuple):
    """The one of torch's activations that is nearest to a value."""

    gap: float
    """The size of their difference, over that of the activation's own variation."""
    upstream: int
    """The tensors that the activation was computed from: one bit for each, in order of use."""


NONE_NEAR = Nearest(math.inf, 0)


class Use(NamedTuple):
    """Where a tensor first meets another. Such operations are numbered from 1, as stages."""

    stage: int
    follows: int
    """The latest stage that the operation's input was computed from; 0 for the example itself."""
    bit: int
    """What stands for the tensor in a set of upstream tensors."""


@dataclass
class Recording:
    """What one run of the torch model showed."""

    uses: dict[str, Use] = field(default_factory=dict)
    """Of the tracked tensors, in order."""
    touched: set[str] = field(default_factory=set)
    """Every parameter and buffer that an operation read."""
    samples: dict[int, dict[tuple[int, bytes], Array]] = field(default_factory=dict)
    """Of the activations: by their size, and then by their upstream tensors and their values."""
    outputs: list[Array] = field(default_factory=list)
    stages: list[int] = field(default_factory=lambda: [0])
    """The stage of each tracked tensor, after a 0 for none."""

    def stage(self, upstream: int) -> int:
        return self.stages[upstream.bit_length()]

    def nearest(self, value: Array) -> Nearest:
        """The activation that is closest to `value`, under any order of its axes."""
        if value.size not in self.samples:
            return NONE_NEAR
        theirs, squares, variation, upstreams = self._stacked[value.size]
        ours = _unmasked(value.take(_permuted_positions(squeezed(value.shape))))
        distances = (ours**2).sum(1)[:, None] - 2 * ours @ theirs.T + squares
        order, row = np.unravel_index(np.argmin(distances / variation), distances.shape)
        # Once more by subtraction, which keeps the digits of a small gap.
        gap = np.linalg.norm(ours[order] - theirs[row]) / math.sqrt(variation[row])
        return Nearest(float(gap), upstreams[row])

    @functools.cached_property
    def _stacked(self) -> dict[int, tuple[Array, Array, Array, list[int]]]:
        found = {}
        for size, samples in self.samples.items():
            x = np.stack(list(samples.values()))
            found[size] = x, (x**2).sum(1), x.var(1) * x.shape[1], [key[0] for key in samples]
        return found


def record(
    model: torch.nn.Module,
    forward: Callable[[torch.nn.Module], Any],
    values: Weights,
    tracked: Collection[str],
    *,
    evaluating: bool,
) -> Recording:
    """Run a copy of the model.

    Args:
        model: The torch model, which is left as it is.
        forward: The user's function of a model.
        values: The copy's parameters and buffers.
        tracked: The names of those whose uses are recorded.
        evaluating: Whether to put the copy in eval mode.
    """
    names = {x: name for name, x in read_model(model).values.items()}
    copy, _ = skeleton(
        model, lambda name, _: to_tensor(values(name)), lambda x: to_tensor(values(names[x]))
    )
    if evaluating:
        copy.eval()
    recorder = _Recorder(read_model(copy), tracked)
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            default_dtype(torch.float64),
            _WideOnTheCpu(),
            recorder,
        ):
            result = forward(copy)
        outputs = [x for x in _dense_tensors(result) if x.is_floating_point() and x.numel()]
        recorder.recording.outputs = [x.detach().double().numpy() for x in outputs]
    except Exception as error:
        raise failure("forward's torch function", "on a copy of the model", error) from error
    if not recorder.recording.touched:
        raise OptxError(
            "forward's torch function used no parameter of the model that it was given: "
            "it must call its argument, as in lambda model: model(x)"
        )
    if not outputs:
        raise OptxError("forward's torch function must return floating-point tensors")
    return recorder.recording


class _Origin(NamedTuple):
    upstream: int = 0
    weight: str | None = None
    """Set for what was computed from one weight alone, such as its transpose or `1 + weight`."""


class _Recorder(TorchDispatchMode):
    """Sees below `torch.nn.functional`, where attention and recurrences are no longer one call."""

    def __init__(self, model: TorchModel, tracked: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = Recording()
        self._tensors = model.tensors
        # By storage, so that a view or a write into a slice needs no rule of its own.
        self._names, self._origins = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for name, x in model.values.items():
            self._names[x.untyped_storage()] = name
            if name in tracked:
                self._origins[x.untyped_storage()] = _Origin(weight=name)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket.__name__
        if operation.endswith("_like") or operation.startswith("new_"):
            return result  # They read only a shape.
        known = len(self.recording.uses)
        origin = self._origin_of_result(_dense_tensors((args, kwargs)))
        if origin == _Origin():
            return result
        for position, x in enumerate(_dense_tensors(result)):
            self._origins[x.untyped_storage()] = origin
            # A norm also returns the mean of its input, which says nothing of its weights.
            if not position or len(self.recording.uses) == known:
                self._keep(x, origin.upstream)
        # Flax adds the bias in an operation of its own.
        if operation == "addmm":
            self._keep_without_bias(result, args[0], args[0], origin.upstream)
        elif operation == "convolution" and args[2] is not None:
            bias = args[2].reshape(-1, *[1] * (result.ndim - 2))
            self._keep_without_bias(result, args[2], bias, origin.upstream)
        return result

    def _origin(self, x: torch.Tensor) -> _Origin:
        origin: _Origin = self._origins.get(x.untyped_storage(), _Origin())
        return origin

    def _origin_of_result(self, inputs: list[torch.Tensor]) -> _Origin:
        recording, upstream, weights, meets_data = self.recording, 0, {}, False
        for x in inputs:
            if name := self._names.get(x.untyped_storage()):
                recording.touched.add(name)
            origin = self._origin(x)
            upstream |= origin.upstream
            if origin.weight:
                weights[origin.weight] = self._tensors[origin.weight].role == "bias"
            else:
                meets_data = meets_data or x.numel() > 1 or origin.upstream > 0
        if len(weights) == 1 and not meets_data:
            return _Origin(weight=next(iter(weights)))
        stage, follows = recording.stages[-1] + 1, recording.stage(upstream)
        for name in sorted(weights, key=weights.__getitem__):  # The bias last.
            if name not in recording.uses:
                recording.uses[name] = Use(stage, follows, 1 << len(recording.uses))
                recording.stages.append(stage)
            upstream |= recording.uses[name].bit
        return _Origin(upstream)

    def _keep(self, x: torch.Tensor, upstream: int) -> None:
        if upstream and x.is_floating_point() and x.numel() > 1:
            taken = x.detach().take(torch.from_numpy(_sample_positions(x.numel())))
            sample = _unmasked(taken.double().numpy())
            if sample.min() < sample.max():
                self.recording.samples.setdefault(x.numel(), {})[upstream, sample.tobytes()] = (
                    sample
                )

    def _keep_without_bias(
        self, result: torch.Tensor, bias: torch.Tensor, aligned: torch.Tensor, upstream: int
    ) -> None:
        if name := self._origin(bias).weight:
            self._keep(result - aligned, upstream & ~self.recording.uses[name].bit)


def _dense_tensors(tree: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(tree)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


class _WideOnTheCpu(AtLeast):
    """Also converts the tensors that the user's function closes over, such as its example."""

    def __init__(self) -> None:
        super().__init__(torch.float64, on_cpu=True)
        self._copies = WeakIdKeyDictionary()

    def _converted(self, x: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if x.is_floating_point() else x.dtype
        if x.is_meta or (x.dtype == dtype and x.is_cpu):
            return x
        if x not in self._copies:
            self._copies[x] = x.to("cpu", dtype)
        copy: torch.Tensor = self._copies[x]
        return copy

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._converted, (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)


@functools.lru_cache(256)
def _sample_positions(size: int) -> Array:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLE_SIZE)


def axis_orders(ndim: int) -> Iterator[tuple[int, ...]]:
    return itertools.permutations(range(ndim)) if ndim <= MOST_AXES else iter([tuple(range(ndim))])


@functools.lru_cache(256)
def _permuted_positions(shape: tuple[int, ...]) -> Array:
    """For each order of the axes, where the sample of the permuted array is in the array itself."""
    positions, rows = _sample_positions(math.prod(shape)), []
    for order in axis_orders(len(shape)):
        indices = np.unravel_index(positions, [shape[axis] for axis in order])
        rows.append(np.ravel_multi_index([indices[i] for i in np.argsort(order)], shape))
    return np.stack(rows)


def _unmasked(sample: Array) -> Array:
    return np.where(np.abs(sample) < _MASKED, sample, 0.0)


def tracked_tensors(models: Models) -> set[str]:
    """The tensors that are given random values: all that the tree seems to hold.

    If it holds only adapters, or no statistics, then the JAX function has values of its own for
    the rest, and torch must keep the same.
    """
    model, twin = models.torch, models.flax
    floats = {name: t for name, t in model.parameters.items() if "float" in t.dtype}
    trained = {name: t for name, t in floats.items() if t.trainable}
    held = twin.parameter_count
    if len(trained) < len(floats) and held == sum(t.size for t in trained.values()):
        floats = trained
    statistics = set(filter(model.is_statistic, model.buffers))
    if twin.state or held == sum(model.tensors[name].size for name in {*floats, *statistics}):
        return {*floats, *statistics}
    return set(floats)


def own_weights(model: TorchModel) -> Weights:
    """With zeros for what is on the meta device."""

    def read(name: str) -> Array:
        x = model.values[name]
        return _wide(to_numpy(x if has_values(x) else torch.zeros(x.shape, dtype=x.dtype)))

    return read


def random_weights(model: TorchModel, tracked: Collection[str]) -> Weights:
    """Values under which activations keep their size, and no two tensors are alike."""
    random, own = np.random.default_rng(0), own_weights(model)
    drawn = {name: _draw(random, t) for name, t in model.tensors.items() if name in tracked}
    return lambda name: drawn[name] if name in drawn else own(name)


def small_weights(model: TorchModel, weights: Weights, tracked: Collection[str]) -> Weights:
    """The same with small activations, which show a norm's ε."""

    def read(name: str) -> Array:
        if name not in tracked or model.tensors[name].role == "scale":
            return weights(name)
        power = 2 if torch_key(name) == STATISTICS["var"] else 1
        return np.asarray(weights(name) * _SHRINKAGE**power)

    return read


def _draw(random: np.random.Generator, tensor: Tensor) -> Array:
    is_matrix = sum(size > 1 for size in tensor.shape) > 1
    if tensor.role == "kernel" or (tensor.role is None and is_matrix):
        fan_out = tensor.shape[1 if tensor.fan_in_first else 0] if tensor.role else 0
        fan_in = tensor.size // fan_out if fan_out else tensor.shape[-1]
        return random.normal(0, max(fan_in, 1) ** -0.5, tensor.shape)
    if tensor.role in ("bias", "embedding") or torch_key(tensor.name) == STATISTICS["mean"]:
        return random.normal(0, 0.5, tensor.shape)
    return random.uniform(0.5, 1.5, tensor.shape)  # A scale or a variance must be positive.


def without_twin(twin: FlaxModel, index: int) -> Array:
    """State keeps its values. A parameter gets those that change the least."""
    leaf, array = twin.leaves[index], twin.arrays[index]
    if index in twin.state and has_values(array):
        return _wide(to_numpy(array))
    multiplies = leaf.role == "scale" or torch_key(leaf.key) == STATISTICS["var"]
    return np.full(leaf.shape, float(multiplies))


def _wide(array: Array) -> Array:
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array
