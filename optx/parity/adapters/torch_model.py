"""Copy a torch model's structure without its weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from optx_torch.model import describe


class _SharingTensors(TorchFunctionMode):
    """Detaches what `deepcopy` would copy: it refuses a tensor that was computed from weights."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def _on_meta(buffer: torch.Tensor) -> torch.Tensor:
    return torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")


def skeleton(
    model: torch.nn.Module,
    make: Callable[[str, torch.Tensor], torch.Tensor],
    make_buffer: Callable[[torch.Tensor], torch.Tensor] = _on_meta,
) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """Copy the model with parameters from `make`, and return the copy and those by name."""
    memo: dict[int, Any] = {id(b): make_buffer(b) for b in model.buffers()}
    parameters: dict[str, torch.Tensor] = {}
    for p, tensor in describe(model).items():
        twin = torch.nn.Parameter(make(tensor.name, p), p.requires_grad)
        vars(twin).update(vars(p))  # Some trainers mark parameters with attributes.
        memo[id(p)] = parameters[tensor.name] = twin
    with _SharingTensors():
        return copy.deepcopy(model, memo), parameters
