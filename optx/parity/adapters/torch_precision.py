"""Switch off a foreign torch optimizer's narrowing casts, whose noise would hide real faults."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CASTS = {
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.half: torch.float16,
    torch.Tensor.float: torch.float32,
}
_CONVERSIONS = {torch.Tensor.to, torch.Tensor.type}
REQUESTS = {*_CASTS, *_CONVERSIONS, torch.Tensor.cuda}
"""All that can ask for a dtype or a device without a keyword."""


class AtLeast(TorchFunctionMode):
    """Whatever asks for a float narrower than `dtype` gets `dtype`.

    With `on_cpu`, whatever asks for an accelerator gets the CPU, too.

    Attributes:
        changes: How many requests it has changed.
        narrowest: The narrowest float that was asked for, in bits.
    """

    def __init__(self, dtype: torch.dtype, *, on_cpu: bool = False) -> None:
        super().__init__()
        self.dtype, self.on_cpu = dtype, on_cpu
        self.changes, self.narrowest = 0, 64

    def _granted(self, request: Any) -> Any:
        if isinstance(request, torch.dtype):
            if request.is_floating_point:
                self.narrowest = min(self.narrowest, 8 * request.itemsize)
                if request.itemsize < self.dtype.itemsize:
                    self.changes += 1
                    return self.dtype
        elif self.on_cpu and _is_accelerator(request):
            self.changes += 1
            return "cpu"
        return request

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _CASTS and (dtype := self._granted(_CASTS[func])) != _CASTS[func]:
            # The narrowing cast would have made a copy, which its caller may go on to overwrite.
            return args[0].to(dtype, copy=True)
        if func is torch.Tensor.cuda and self.on_cpu:
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), None
        before = self.changes
        if func in _CONVERSIONS:
            args = tuple(map(self._granted, args))
        if kwargs and ("dtype" in kwargs or "device" in kwargs):
            asked = kwargs.keys() & {"dtype", "device"}
            kwargs = kwargs | {key: self._granted(kwargs[key]) for key in asked}
        result = func(*args, **(kwargs or {}))
        return result.clone() if self.changes > before and args and result is args[0] else result


def _is_accelerator(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps", "xpu"))


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype for the block."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def in_float64() -> Iterator[None]:
    """Inside the block, torch makes no float narrower than float64."""
    with default_dtype(torch.float64), AtLeast(torch.float64):
        yield
