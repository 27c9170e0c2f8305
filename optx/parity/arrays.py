"""Move arrays between torch, NumPy and JAX, with their bits intact and no memory shared."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import NDArray

from optx.spec.layout.blocks import Block
from optx_torch import shards

Array = NDArray[Any]


def to_numpy(tensor: torch.Tensor) -> Array:
    """A view where that is possible, so only for reading."""
    tensor = shards.whole(tensor.detach()).cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(jnp.bfloat16))
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    """A contiguous copy."""
    array = np.array(array, order="C")
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def has_values(x: Any) -> bool:
    return not x.is_meta if isinstance(x, torch.Tensor) else isinstance(x, jax.Array | np.ndarray)


def to_leaves(block: Block, read: Callable[[str], Array], like: Sequence[Any]) -> list[jax.Array]:
    """The block's leaves from its logical tensors, in the dtype and sharding of `like`."""
    stack = np.empty((len(block.tensors), *block.shape), like[0].dtype)
    for layer, tensor in enumerate(block.tensors):
        stack[layer] = read(tensor.name)
    return [
        jax.block_until_ready(jax.device_put(np.array(part, order="C", copy=None), _placement(x)))
        for part, x in zip(block.from_logical(np, stack), like, strict=True)
    ]


def _placement(like: Any) -> Any:
    uncommitted = isinstance(like, jax.Array) and not like.committed
    return None if uncommitted else getattr(like, "sharding", None)


def from_leaves(block: Block, leaves: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """The block's logical tensors, for reading, from a list of all the tree's leaves."""
    stack = block.to_logical(np, [np.asarray(leaves[view.index]) for view in block.views])
    for layer, tensor in enumerate(block.tensors):
        yield tensor.name, stack[layer, ...]
