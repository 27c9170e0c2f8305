"""The private API of torch that `optx.parity` uses, so that a new release breaks only this file."""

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


def is_persistent(module: torch.nn.Module, key: str) -> bool:
    """Whether the module's own buffer of this name is saved in its `state_dict`."""
    return key not in module._non_persistent_buffers_set
