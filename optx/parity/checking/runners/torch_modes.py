"""The mode under which the check runs a user's torch code."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from optx.parity.adapters.torch_precision import REQUESTS, AtLeast

SIZE_READS = {
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.nbytes.__get__,  # type: ignore[attr-defined]
    torch.Tensor.size,
    torch.Tensor.numel,
    torch.Tensor.__len__,
    torch.numel,
}
_WATCHED = SIZE_READS | REQUESTS
TRACED_STEPS = 2
"""How many of an optimizer's steps are compared between real sizes and stand-ins."""


class Widening(AtLeast):
    """Keeps everything in float64 and on the CPU, and notes where a tensor's size is read.

    Attributes:
        step: The step that is being taken. Whoever takes it sets this.
        size_reads: For each place in the code that reads a size, the first step at which it did.
    """

    def __init__(self) -> None:
        super().__init__(torch.float64, on_cpu=True)
        self.step = 0
        self.size_reads: dict[tuple[object, int], int] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not kwargs and func not in _WATCHED:  # Nearly all of a long run's millions of calls.
            return func(*args)
        if func in SIZE_READS:
            caller = sys._getframe(1)
            self.size_reads.setdefault((caller.f_code, caller.f_lasti), self.step)
        return super().__torch_function__(func, types, args, kwargs)
