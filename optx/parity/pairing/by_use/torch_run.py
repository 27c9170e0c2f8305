"""Run a copy of the torch model in float64, and record how it uses its tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from optx.parity.adapters.torch_precision import AtLeast, default_dtype
from optx.parity.adapters.torch_setup import skeleton
from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array, to_tensor
from optx.parity.pairing.by_use.activations import Activations, sample_positions
from optx.parity.pairing.models import TorchModel, read_model
from optx.parity.private_torch import (
    TorchDispatchMode,
    WeakIdKeyDictionary,
    tree_leaves,
    tree_map_only,
)
from optx.spec.errors import OptxError


class Use(NamedTuple):
    """Where a tensor first meets another. Such operations are numbered from 1, as stages."""

    stage: int
    follows: int
    """The latest stage that the operation's input was computed from; 0 for the example itself."""
    bit: int
    """What stands for the tensor in a set of upstream tensors."""


@dataclass
class Recording:
    uses: dict[str, Use] = field(default_factory=dict)
    """Of the tracked tensors, in order."""
    touched: set[str] = field(default_factory=set)
    """Every parameter and buffer that an operation read."""
    activations: Activations = field(default_factory=Activations)
    outputs: list[Array] = field(default_factory=list)
    stages: list[int] = field(default_factory=lambda: [0])
    """The stage of each tracked tensor, after a 0 for none."""

    def stage(self, upstream: int) -> int:
        return self.stages[upstream.bit_length()]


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
            sample = x.detach().take(torch.from_numpy(sample_positions(x.numel())))
            self.recording.activations.add(x.numel(), sample.double().numpy(), upstream)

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


def record(
    model: torch.nn.Module,
    forward: Callable[[torch.nn.Module], Any],
    values: Callable[[str], Array],
    tracked: Collection[str],
    *,
    evaluating: bool,
) -> Recording:
    """Run `forward` on a copy of the model that holds `values`, in eval mode if `evaluating`."""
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
