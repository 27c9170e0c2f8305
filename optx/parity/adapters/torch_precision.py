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


class AtLeast(TorchFunctionMode):
    """Whatever asks for a float narrower than `dtype` gets `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def _widen(self, value: Any) -> Any:
        is_float = isinstance(value, torch.dtype) and value.is_floating_point
        return self.dtype if is_float and value.itemsize < self.dtype.itemsize else value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS and (dtype := self._widen(_CASTS[func])) != _CASTS[func]:
            # The narrowing cast would have made a copy, which its caller may go on to overwrite.
            return args[0].to(dtype, copy=True)
        if func is torch.Tensor.to:
            args = tuple(map(self._widen, args))
        if kwargs.get("dtype") in (torch.bfloat16, torch.float16) or func is torch.Tensor.to:
            kwargs = {key: self._widen(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


@contextmanager
def in_float64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with AtLeast(torch.float64):
            yield
    finally:
        torch.set_default_dtype(default)
