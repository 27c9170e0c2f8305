"""Rounding to 16 bits that loses nothing over time, and survives `apply_updates` and XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.algorithms.running import rounding_offset


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """The nearest value of `dtype`, kept in `x`'s own. XLA would drop a cast there and back."""
    info = jnp.finfo(dtype)
    if info.bits >= jnp.finfo(x.dtype).bits:
        return x
    rounded: jax.Array = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    if jnp.dtype(dtype) != jnp.float16:
        return rounded
    # reduce_precision flushes subnormals, and in float16 ordinary updates are that small.
    spacing = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


def compensate(
    p: jax.Array, delta: jax.Array, residue: jax.Array, *, stored: Any, sent: Any
) -> tuple[jax.Array, jax.Array]:
    """The update to send in dtype `sent` for a parameter in dtype `stored`, and the new residue.

    The caller adds the update to the parameter, so the residue accounts for that rounding too.
    """
    owed = residue + delta
    update = round_to(round_to(p + owed, stored) - p, sent)
    return update, owed - (round_to(p + update, stored) - p)


def round_state(x: jax.Array, dtype: Any, t: jax.Array) -> jax.Array:
    """`x` as state of `dtype` after update number `t`. bfloat16 is rounded without bias."""
    if dtype != jnp.bfloat16:
        return x.astype(dtype)
    # The two bfloat16 values around `x`. The factor makes it between 0.6 and 1.25 of their gap.
    nearest = round_to(x, dtype)
    other = round_to(nearest + jnp.sign(x - nearest) * jnp.abs(nearest) * (1.25 / 256), dtype)
    shift = rounding_offset(t.astype(jnp.uint32)).astype(x.dtype) / 65536 - 0.5
    shifted = x + jnp.sign(x) * shift * jnp.abs(other - nearest)
    return jnp.where(jnp.isfinite(shifted), shifted, x).astype(dtype)
