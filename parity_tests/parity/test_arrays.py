"""Arrays reach JAX with their bits intact and no memory shared."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from optx.parity.arrays import placed_like


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("shape", [(3, 4, 5), (32, 48, 64), (300, 1, 400)])
@pytest.mark.parametrize("committed", [False, True])
def test_any_order_of_axes_is_copied_bit_for_bit(dtype, shape, committed):
    """Random bits include NaNs and subnormals. torch aligns its memory, so JAX could share it."""
    width, rng = np.dtype(dtype).itemsize, np.random.default_rng(0)
    memory = torch.empty(np.prod(shape) * width, dtype=torch.uint8).numpy()
    for axes in itertools.permutations(range(3)):
        memory[:] = rng.integers(256, size=memory.size)
        array = memory.view(dtype).reshape(shape).transpose(axes)
        like = jax.device_put(np.zeros_like(array), jax.devices()[-1] if committed else None)
        expected, placed = array.tobytes(), placed_like(array, like)
        memory[:] = 0
        assert np.asarray(placed).tobytes() == expected
        assert (placed.shape, placed.dtype) == (like.shape, like.dtype)
        assert (placed.sharding, placed.committed) == (like.sharding, committed)
