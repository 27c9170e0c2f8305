"""The private API of torch that `optx.parity` uses, so that a new release breaks only this file."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["TorchDispatchMode", "WeakIdKeyDictionary", "tree_leaves", "tree_map_only"]

Hooks = dict[int, Callable[[torch.Tensor], Any]]


def is_persistent(module: torch.nn.Module, key: str) -> bool:
    """Whether the module's own buffer of this name is saved in its `state_dict`."""
    return key not in module._non_persistent_buffers_set


def gradient_hooks(p: torch.Tensor) -> tuple[Hooks, Hooks]:
    """The tensor's own dicts of the hooks that get its gradient, and of those that run after."""
    return p._backward_hooks or {}, p._post_accumulate_grad_hooks or {}


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def argument_names(operator: Any) -> list[str]:
    """Those of an ATen operator, in order."""
    return [argument.name for argument in operator._schema.arguments]


def inner_schedulers(attributes: Mapping[str, Any]) -> list[Any]:
    """The parts of a `SequentialLR` or a `ChainedScheduler`, from its attributes or saved state."""
    return list(attributes.get("_schedulers", ()))


def milestones(scheduler: torch.optim.lr_scheduler.SequentialLR) -> list[int]:
    """The steps at which it passes from one part to the next."""
    return list(scheduler._milestones)


def set_count(scheduler: torch.optim.lr_scheduler.LRScheduler, count: int) -> None:
    """Have its next `step` be the one that prepares update number `count`."""
    scheduler.last_epoch, scheduler._step_count = count - 1, count
