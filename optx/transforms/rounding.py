"""Rounding to 16 bits that loses nothing over time, and survives `apply_updates` and XLA."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.spec.algorithms.running import rounding_offset
from optx.spec.errors import OptxError
from optx.spec.tensors import is_half
from optx.transforms.sharding import zeros_like
from optx.transforms.state import KAHAN_VERSION, KahanState, check_version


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


def kahan() -> optax.GradientTransformation:
    """Return the last link of a chain, with which 16-bit parameters take up small updates.

    It keeps what `optax.apply_updates` would round away, in float32, and adds that to the next
    update. Other parameters' updates pass unchanged. Its `update` needs `params`.

    Examples:
        >>> tx, params = optax.chain(optax.sgd(2**-10), kahan()), jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(params)
        >>> for _ in range(32):
        ...     updates, state = tx.update(jnp.ones_like(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> float(params)
        0.96875
    """

    def init(params: Any) -> KahanState:
        residue = jax.tree.map(
            lambda p: zeros_like(p, jnp.float32) if _is_16_bit(p) else optax.MaskedNode(), params
        )
        return KahanState(jnp.asarray(KAHAN_VERSION, jnp.int32), residue)

    def update(updates: Any, state: KahanState, params: Any = None) -> tuple[Any, KahanState]:
        if params is None:
            raise OptxError("kahan needs params, got None: call tx.update(grads, state, params)")
        check_version(state)
        structure: Any = jax.tree.structure(params)
        leaves = jax.tree.leaves(params)
        changes, residues = map(structure.flatten_up_to, (updates, state.residue))
        for index, (p, change) in enumerate(zip(leaves, changes, strict=True)):
            if change is None or not _is_16_bit(p):
                continue
            sent = jnp.result_type(p, change)
            wide = (jnp.asarray(x, jnp.float32) for x in (p, change, residues[index]))
            compensated, residues[index] = compensate(*wide, stored=p.dtype, sent=sent)
            changes[index] = compensated.astype(sent)
        residue = jax.tree.unflatten(structure, residues)
        return jax.tree.unflatten(structure, changes), state._replace(residue=residue)

    return optax.GradientTransformation(init, update)


def _is_16_bit(p: Any) -> bool:
    return is_half(str(getattr(p, "dtype", "")))
