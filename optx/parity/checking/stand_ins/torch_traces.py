"""Record a torch optimizer's first steps: on stand-ins, and at the real sizes without values."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from optx.parity.adapters.torch_model import skeleton
from optx.parity.adapters.torch_setup import MakeOptimizer, Setup, is_stock, real_optimizers
from optx.parity.adapters.user_code import as_list
from optx.parity.checking.runners.torch_modes import TRACED_STEPS, Widening
from optx.parity.checking.runners.torch_side import TorchSide, set_up_for_the_cpu
from optx.parity.checking.space import Representatives
from optx.parity.checking.stand_ins.traces import READ_VALUE, Operation, Trace
from optx.spec.algorithms import reach
from optx_torch import RecipeOptimizer
from optx_torch.groups import from_settings

_LARGE = 100_000
"""A new tensor of this many elements is state, which a recording at real sizes cannot afford."""
_ON_AXES = ("dim", "dim0", "dim1", "size", "stride", "start", "end", "split_size")


@dataclass(frozen=True)
class Recording:
    trace: Trace
    values: list[Any]
    """What the optimizer read from tensors, in order."""
    groups: list[Any]
    """Each group's parameter names and plain settings."""
    stock: bool
    has_statistics: bool
    """Whether one of our own optimizers looks at whole tensors. They are not traced."""
    constants: set[float]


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
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        if self.replay and "device" in kwargs and math.prod(given.get("size", ())) >= _LARGE:
            kwargs = kwargs | {"device": "meta"}
        result: Any
        if name == READ_VALUE:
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
    groups = [
        [[names[p] for p in group["params"]], {k: x for k, x in group.items() if _is_plain(x)}]
        for group in setup.groups
    ]
    stock, has_statistics = all(map(is_stock, setup.optimizers)), False
    for group in setup.groups:  # A fused kernel needs values, and shows nothing of its work.
        group.update({key: False for key in ("fused", "foreach") if group.get(key)})
    for optimizer in real_optimizers(setup.optimizers):
        if type(optimizer) is not RecipeOptimizer:
            continue
        reaches = {reach(from_settings(group)) for group in optimizer.param_groups}
        if "anything" not in reaches:  # It arranges its work by size, but not its mathematics.
            vars(optimizer)["step"] = lambda closure=None: None
            has_statistics = has_statistics or reaches != {"elements"}
        else:
            stock = False
    for step in range(min(steps, TRACED_STEPS)):
        with Widening():
            setup.schedule(step)
        for name, p in parameters.items():
            if p.requires_grad and name in side.space.slices:
                p.grad = torch.randn_like(p) / 100
                recorder.trace.gradients.add(recorder.name(p.grad))
        with _ConstantsFromTheCpu(), Widening(), recorder:
            setup.update(step)
    constants = {abs(x) for operation in recorder.trace.operations for x in operation.constants}
    return Recording(recorder.trace, recorder.values, groups, stock, has_statistics, constants)


def _is_plain(setting: Any) -> bool:
    return all(isinstance(x, int | float | str) for x in as_list(setting))


def record_on_values(side: TorchSide, steps: int) -> Recording:
    setup = side.set_up(Representatives.everyone(side.space), np.ones(side.space.size))
    return _record(setup, side.parameters, side, steps, _Recorder(None))


def _without_values(model: torch.nn.Module) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    return skeleton(model, lambda _, p: torch.empty(p.shape, device="meta"))


def record_at_real_sizes(
    model: torch.nn.Module, side: TorchSide, steps: int, values: list[Any]
) -> Recording:
    """Record on the `meta` device. Where it reads a value, it gets what the stand-ins gave."""
    twin, parameters = _without_values(model)
    with _Recorder(iter(())):
        setup = set_up_for_the_cpu(side.make, twin)
    return _record(setup, parameters, side, steps, _Recorder(iter(values)))


def makes_state_at_once(model: torch.nn.Module, make: MakeOptimizer) -> bool:
    """Whether setting up the optimizer already makes tensors like the parameters."""
    twin, _ = _without_values(model)
    with _Recorder(iter(())) as recorder:
        set_up_for_the_cpu(make, twin)
    return bool(recorder.met_meta)
