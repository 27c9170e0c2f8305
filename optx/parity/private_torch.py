"""The private API of torch that `optx.parity` uses, so that a new release breaks only this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

__all__ = [
    "TorchDispatchMode",
    "WeakIdKeyDictionary",
    "is_persistent",
    "tree_leaves",
    "tree_map_only",
]

Hooks = dict[int, Callable[[torch.Tensor], Any]]


def is_persistent(module: torch.nn.Module, key: str) -> bool:
    """Whether the module's own buffer of this name is saved in its `state_dict`."""
    return key not in module._non_persistent_buffers_set


def gradient_hooks(p: torch.Tensor) -> tuple[Hooks, Hooks]:
    """The tensor's own dicts of the hooks that get its gradient, and of those that run after."""
    return p._backward_hooks or {}, p._post_accumulate_grad_hooks or {}


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
