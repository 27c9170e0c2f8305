"""Run a copy of the torch model in float64, and record how it uses its tensors.

It runs with random weights, so that no two tensors are alike. A sample of each activation is kept,
among which a JAX value can be found whatever its order of axes. Layers' inputs are kept whole.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from optx.parity.adapters.torch_precision import AtLeast, default_dtype
from optx.parity.adapters.torch_setup import skeleton
from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array, has_values, to_numpy, to_tensor
from optx.parity.pairing.candidates import MOST_AXES, squeezed
from optx.parity.pairing.dropout import WithoutDropout
from optx.parity.pairing.models import (
    STATISTICS,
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
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor

Weights = Callable[[str], Array]
"""Gives any parameter or buffer of the torch model, in any float dtype."""

_SHRINKAGE = 0.1
_SAMPLE_SIZE = 192
_MASKED = 1e4
"""A value this large stands for minus infinity in an attention mask, and would drown the rest."""

# Of 1 minus the correlation between two activations.
_CLEARLY_BETTER, _TIED, _RELATED = 0.75, 1e-12, 0.5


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
class Activation:
    """One of torch's activations, whole."""

    values: Array
    matters: Array | None = None
    """Which elements the loss has a gradient for, if that is known. Padded tokens have none."""

    def residual(self, other: Any) -> Array:
        """The differences in the elements that matter, over the norm of those elements."""
        where = ... if self.matters is None else self.matters
        size = np.linalg.norm(self.values[where]) or np.linalg.norm(np.asarray(other)[where]) or 1.0
        return np.ravel((np.asarray(other) - self.values)[where]) / size

    def gap(self, other: Any) -> float:
        """The norm of the residual."""
        gap = float(np.linalg.norm(self.residual(other)))
        return math.inf if math.isnan(gap) else gap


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
    inputs: dict[str, list[Activation]] = field(default_factory=dict)
    """For each tracked tensor, the activations that it met, in order."""
    numbers: set[float] = field(default_factory=set)
    """The floats that operations were given, such as a norm's ε."""
    dropout: set[float] = field(default_factory=set)
    """The rates of the dropout that was turned off."""
    draws: bool = False
    """Whether other random numbers were drawn."""
    buffers: dict[str, Array] = field(default_factory=dict)
    """As the run left them."""
    gradients: dict[str, Array] = field(default_factory=dict)
    """Of the parameters that got one in a backward pass. float32 halves their memory."""

    @property
    def is_loss(self) -> bool:
        return all(x.size == 1 for x in self.outputs)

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


@dataclass(frozen=True)
class TorchRunner:
    """Runs the user's `function` on copies of the torch `module`, under any weights."""

    module: torch.nn.Module
    function: Callable[[torch.nn.Module], Any]
    models: Models

    @functools.cached_property
    def tracked(self) -> set[str]:
        """The tensors that get random values, and whose uses are recorded: all that the tree holds.

        If it holds only adapters, or no statistics, then the JAX function has values of its own for
        the rest, and torch must keep the same.
        """
        model, twin = self.models.torch, self.models.flax
        floats = {name: t for name, t in model.parameters.items() if "float" in t.dtype}
        trained = {name: t for name, t in floats.items() if t.trainable}
        held = twin.parameter_count
        if len(trained) < len(floats) and held == sum(t.size for t in trained.values()):
            floats = trained
        statistics = set(filter(model.is_statistic, model.buffers))
        if twin.state or held == sum(model.tensors[name].size for name in {*floats, *statistics}):
            return {*floats, *statistics}
        return set(floats)

    @property
    def has_weights(self) -> bool:
        return all(has_values(self.models.torch.values[name]) for name in self.tracked)

    def own_weights(self, name: str) -> Array:
        """The model's own, with zeros for what is on the meta device."""
        if has_values(x := self.models.torch.values[name]):
            return self.models.torch.read(name)
        return to_numpy(torch.zeros(x.shape, dtype=x.dtype))

    def random_weights(self, seed: int = 0) -> Weights:
        """Values under which activations keep their size, and no two tensors are alike."""
        random = np.random.default_rng(seed)
        tensors = (t for name, t in self.models.torch.tensors.items() if name in self.tracked)
        # Any numbers will do, so these take as little memory as they can.
        drawn = {t.name: _draw(random, t).astype(np.float16) for t in tensors}
        return lambda name: drawn[name] if name in drawn else self.own_weights(name)

    def record(
        self, weights: Weights, *, evaluating: bool = False, backward: bool = False
    ) -> Recording:
        """Run a copy of the model, with dropout turned off.

        Args:
            weights: The copy's parameters and buffers.
            evaluating: Whether to put the copy in eval mode.
            backward: Whether the first output is a loss, whose gradients are wanted.
        """
        model, copy = self.models.torch, self._copy(weights)
        if evaluating:
            copy.eval()
        recorder, dropout = _Recorder(read_model(copy), self.tracked), WithoutDropout()
        was_wide = all(p.dtype == torch.float64 for p in self.module.parameters())
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                torch.set_grad_enabled(backward),
                default_dtype(torch.float64),
                _WideOnTheCpu(was_wide=was_wide),
                dropout,
            ):
                with recorder:
                    result = self.function(copy)
                # JAX's function sorts the keys of a dict, so that both sides' are in one order.
                outputs = _dense_tensors(jax.tree.leaves(result))
                outputs = [x for x in outputs if x.is_floating_point() and x.numel()]
                if backward and outputs and outputs[0].requires_grad:
                    recorder.backward(outputs[0])
        except Exception as error:
            raise failure("the torch function", "on a copy of the model", error) from error
        recording, after = recorder.recording, read_model(copy)
        if not recording.touched:
            raise OptxError(
                "the torch function used no parameter of the model that it was given: "
                "it must call its argument, as in lambda model: model(x)"
            )
        if not outputs:
            raise OptxError("the torch function must return floating-point tensors")
        recording.touched.intersection_update(model.tensors)
        needed = (x for x in recording.touched - self.tracked if "num_batches_tracked" not in x)
        if empty := sorted(name for name in needed if model.values[name].is_meta):
            raise OptxError(
                f"the torch function needs the values of {listing(empty)}, and the meta device "
                "holds none: build the model on the CPU"
            )
        recording.outputs = [x.detach().double().numpy() for x in outputs]
        recording.dropout, recording.draws = dropout.rates, dropout.draws
        recording.buffers = {x: after.read(x) for x in after.tensors if x in after.buffers}
        for name in model.parameters:
            if (gradient := after.values[name].grad) is not None:
                array, summand = gradient.to_dense().float().numpy(), model.summands.get(name)
                recording.gradients[name] = array[len(summand.values) :] if summand else array
                after.values[name].grad = None
        return recording

    def _copy(self, weights: Weights) -> torch.nn.Module:
        """In float64. What Flax adds into a recurrent layer's first bias is 0 in the second."""
        model = self.models.torch
        names = {x: name for name, x in read_model(self.module).values.items()}

        def make(x: torch.Tensor) -> torch.Tensor:
            own = weights(names[x]) if names[x] in model.tensors else np.zeros(0)
            own = np.pad(own, (len(x) - len(own), 0)) if names[x] in model.summands else own
            return to_tensor(own).double() if x.is_floating_point() else to_tensor(own)

        return skeleton(self.module, lambda _, x: make(x), make)[0]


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
        self._inputs: list[tuple[torch.Tensor, Activation]] = []
        # By storage, so that a view or a write into a slice needs no rule of its own.
        self._names, self._origins = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for name, x in model.values.items():
            self._names[x.untyped_storage()] = name
            if name in tracked:
                self._origins[x.untyped_storage()] = _Origin(weight=name)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operation = func.overloadpacket.__name__
        if operation.endswith("_like") or operation.startswith("new_"):
            return func(*args, **(kwargs or {}))  # They read only a shape.
        self.recording.numbers.update(x for x in args if isinstance(x, float))
        known = len(self.recording.uses)
        origin = self._origin_of_result(_dense_tensors((args, kwargs)))
        result = func(*args, **(kwargs or {}))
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

    def backward(self, loss: torch.Tensor) -> None:
        """Find the gradients, and which elements of the layers' inputs matter."""
        inputs = [(x, kept) for x, kept in self._inputs if x.requires_grad]
        for x, _ in inputs:
            x.retain_grad()
        # `loss.backward()` would leave the mode that keeps a checkpoint's second run in float64.
        torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
        for x, kept in inputs:
            if x.grad is not None and x.grad.any() and x.shape == kept.values.shape:
                kept.matters = (x.grad != 0).numpy()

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
        for x in inputs if weights else ():
            if x.is_floating_point() and x.numel() > 1 and not self._origin(x).weight:
                kept = Activation(x.detach().numpy().copy())
                self._inputs.append((x, kept))
                for name in weights:
                    recording.inputs.setdefault(name, []).append(kept)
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

    def __init__(self, *, was_wide: bool) -> None:
        super().__init__(torch.float64, on_cpu=True)
        self._epsilon = torch.finfo(torch.float64 if was_wide else torch.float32).eps
        self._copies = WeakIdKeyDictionary()

    def _converted(self, x: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if x.is_floating_point() else x.dtype
        if x.is_meta or (x.dtype == dtype and x.is_cpu):
            return x
        if x not in self._copies:
            # Detached, so that no gradient arrives in a tensor of the user's.
            source = x.detach() if x.is_leaf else x
            self._copies[x] = source.to("cpu", dtype).requires_grad_(x.requires_grad)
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
        # `nn.RMSNorm` takes its dtype's ε by default, which float64 would change.
        if func is torch.nn.functional.rms_norm and kwargs and kwargs.get("eps") is None:
            kwargs = kwargs | {"eps": self._epsilon}
        return super().__torch_function__(func, types, args, kwargs)


@functools.lru_cache(256)
def _sample_positions(size: int) -> Array:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLE_SIZE)


def aligned(
    value: Array, options: Sequence[Activation], *, is_image: bool = False
) -> tuple[Activation, bool] | None:
    """The activation that a JAX value should equal, with its axes in that value's order.

    It is the first option, in the usual order of axes, unless another choice correlates clearly
    better. The flag says whether they correlate well enough to be sure of the choice.
    """
    options = [x for x in options if x.values.size == value.size]
    if not options or value.size < 2:
        return None
    shape = squeezed(value.shape)
    orders, last = list(axis_orders(len(shape))), len(shape) - 1
    # torch has the channels of an image after the batch, or first in a batch of one.
    places = (min(last, 1), 0, last) if is_image else (last, min(last, 1), 0)
    moves = ((*range(place), last, *range(place, last)) for place in places)
    fitting = (x for x in moves if tuple(shape[i] for i in x) == squeezed(options[0].values.shape))
    best = next((orders.index(x) for x in fitting if x in orders), 0), 0
    ours = value.take(_permuted_positions(shape))
    theirs = np.stack([x.values.take(_sample_positions(value.size)) for x in options])
    misfit = 1 - np.abs(np.nan_to_num(_standardized(ours) @ _standardized(theirs).T))
    if misfit.min() < _CLEARLY_BETTER * misfit[best] - _TIED:
        best = divmod(int(misfit.argmin()), len(options))
    order, chosen = orders[best[0]], options[best[1]]

    def arranged(x: Array) -> Array:
        return (
            x.reshape([shape[i] for i in order]).transpose(np.argsort(order)).reshape(value.shape)
        )

    matters = None if chosen.matters is None else arranged(chosen.matters)
    return Activation(arranged(chosen.values), matters), bool(misfit[best] < _RELATED)


def _standardized(rows: Array) -> Array:
    centred = rows - rows.mean(1, keepdims=True)
    return np.asarray(centred / np.linalg.norm(centred, axis=1, keepdims=True))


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


def small_weights(weights: Weights, shrunk: Collection[str]) -> Weights:
    """The same with some tensors `shrunk`, since small activations show a norm's ε."""

    def read(name: str) -> Array:
        power = 2 if torch_key(name) == STATISTICS["var"] else 1
        return weights(name) * np.float32(_SHRINKAGE**power) if name in shrunk else weights(name)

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
