"""Move arrays between torch, NumPy and JAX, with their bits intact and no memory shared."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from optx.spec.layout.blocks import Block
from optx_torch.parallel import shards

Array = NDArray[Any]

_WORTH_COMPILING = 1 << 16
"""From this many elements on, XLA transposes an array, several times faster than `device_put`."""


def to_numpy(x: Any) -> Array:
    """A torch tensor or a JAX array, as a view where that is possible, so only for reading.

    One that is spread over several processes is gathered, so all of them must ask for it.
    """
    if spans_processes(x) and not x.is_fully_replicated:
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    tensor = shards.full_tensor(x.detach()).cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(jnp.bfloat16))
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    """A contiguous copy."""
    array = np.array(array, order="C")
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def spans_processes(x: Any) -> bool:
    """Whether it is a JAX array of which other processes hold parts."""
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def device_of(tree: Any) -> Any:
    """The first of this process's devices that holds a part of `tree`. NumPy's are on the CPU."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    devices = (device for x in arrays for device in x.sharding.addressable_devices)
    return min(devices, key=attrgetter("id"), default=None) or jax.local_devices(backend="cpu")[0]


def has_values(x: Any) -> bool:
    """Whether it is more than a shape: not on the `meta` device, nor from `jax.eval_shape`."""
    return not x.is_meta if isinstance(x, torch.Tensor) else isinstance(x, jax.Array | np.ndarray)


def to_leaves(block: Block, read: Callable[[str], Array], like: Sequence[Any]) -> list[jax.Array]:
    """The block's leaves from its logical tensors.

    Args:
        block: It says how the two relate.
        read: Gives a logical tensor, from its name.
        like: For each of the block's leaves, one with the dtype and sharding to give it.
    """
    if len(block.tensors) == 1:
        stack = np.asarray(read(block.tensors[0].name), like[0].dtype)[None]
    else:
        stack = np.empty((len(block.tensors), *block.shape), like[0].dtype)
        for layer, tensor in enumerate(block.tensors):
            stack[layer] = read(tensor.name)
    parts = block.from_logical(np, stack)
    return [placed_like(part.reshape(x.shape), x) for part, x in zip(parts, like, strict=True)]


def placed_like(array: Array, like: Any) -> jax.Array:
    """A copy on the devices of `like`. Each process takes its own shards.

    On a CPU, JAX shares the memory of a contiguous array, whatever `may_alias` says.
    """
    is_uncommitted = isinstance(like, jax.Array) and not like.committed
    sharding = None if is_uncommitted else getattr(like, "sharding", None)
    in_memory_order = np.argsort(array.strides)[::-1]
    if (
        array.size >= _WORTH_COMPILING
        and not array.flags.c_contiguous
        and (stored := array.transpose(in_memory_order)).flags.c_contiguous
        and (sharding is None or isinstance(sharding, jax.sharding.SingleDeviceSharding))
    ):
        placed = jax.device_put(stored, sharding).transpose(np.argsort(in_memory_order).tolist())
    elif sharding is None or len(sharding.device_set) == 1:
        placed = jax.device_put(array, sharding)
        placed = jnp.copy(placed) if array.flags.c_contiguous else placed
    else:
        placed = jax.make_array_from_callback(
            array.shape, sharding, lambda index: np.array(array[index], order="C")
        )
    return cast(jax.Array, jax.block_until_ready(placed))


def from_leaves(block: Block, leaves: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """The block's logical tensors, for reading, from a list of all the tree's leaves."""
    arrays = [to_numpy(leaves[view.index]).reshape(view.leaf.shape) for view in block.views]
    stack = block.to_logical(np, arrays)
    for layer, tensor in enumerate(block.tensors):
        yield tensor.name, stack[layer, ...]
