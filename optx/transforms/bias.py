"""Bias corrections from sums and products alone, which every platform rounds correctly.

As written, `1 - βᵗ` loses five digits in float32. `-expm1(t·log β)` does not, but a TPU v4 or v5e
promises those functions only to 2.4e-4.
"""

import functools
import math

import jax
import jax.numpy as jnp

_COUNT_BITS = 31
_NEGLIGIBLE = 2.0**-60


def bias_correction(beta: float | jax.Array, t: jax.Array, dtype: str) -> float | jax.Array:
    """`1 - βᵗ` for whole numbers `t` from 1."""
    bits = _COUNT_BITS
    if isinstance(beta, float):
        if not beta:
            return 1.0
        bits = min(bits, math.ceil(math.log(_NEGLIGIBLE, beta)).bit_length())
    correction: jax.Array = _by_squaring(jnp.asarray(1 - beta, dtype), t, bits)
    return correction


@functools.partial(jax.jit, static_argnums=2)
def _by_squaring(first: jax.Array, t: jax.Array, bits: int) -> jax.Array:
    """Binary exponentiation of β, carried out on `c = 1 - βⁿ` so that nothing cancels."""
    t = jnp.minimum(t, (1 << bits) - 1)
    c = jnp.zeros_like(first)
    for bit in reversed(range(bits)):
        c = c * (2 - c)  # n doubles.
        c = c + (first * ((t >> bit) & 1).astype(first.dtype)) * (1 - c)  # n gains this bit.
    return c
