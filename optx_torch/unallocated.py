"""A constant tensor that takes no memory until it is used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_METADATA = (
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cpu", "is_cuda")
    ),
)


class Unallocated(torch.Tensor):
    """State that no step has made yet.

    accelerate passes a new optimizer's `state_dict()` through `.to(device)` and loads it again,
    before it shards the model. A distributed checkpoint is read into the same dict. So these
    tensors survive `.to`, and any other use turns them into ordinary ones.
    """

    _value: float

    @classmethod
    def full(
        cls, shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device
    ) -> "Unallocated":
        scalar = torch.full((), value, dtype=dtype, device=device)
        made = torch.Tensor._make_subclass(cls, scalar.expand(shape))
        made._value = value
        return made

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.to and isinstance(x := args[0], cls):
                scalar = torch.zeros((), dtype=x.dtype, device="cpu" if x.is_meta else x.device)
                moved = scalar.to(*args[1:], **kwargs)
                return cls.full(x.shape, x._value, moved.dtype, moved.device)
            if func not in _METADATA:
                for x in tree_leaves((args, kwargs)):
                    if isinstance(x, cls):
                        x._allocate()
            return func(*args, **kwargs)

    def _allocate(self) -> None:
        value = vars(self).pop("_value")
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        self.data = torch.full(self.shape, value, dtype=self.dtype, device=self.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._allocate()
        return self.__reduce_ex__(protocol)
