"""Rounding to 16 bits that loses nothing over time, and survives `apply_updates` and XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.spec.errors import OptxError
from optx.spec.rounding import DROPPED_BITS, rounding_noise, rounding_offset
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


def nearest_update(p: jax.Array, owed: jax.Array, dtype: Any) -> jax.Array:
    """The update of `dtype` that moves a 16-bit parameter by as nearly `owed` as it can move."""
    wide = p.astype(owed.dtype)
    return round_to(round_to(wide + owed, p.dtype) - wide, dtype).astype(dtype)


def still_owed(p: jax.Array, owed: jax.Array, update: jax.Array) -> jax.Array:
    """Kahan's compensation: what is left of `owed` once the caller has added `update` to `p`."""
    wide = p.astype(owed.dtype)
    return owed - (round_to(wide + update.astype(owed.dtype), p.dtype) - wide)


def after_update(p: jax.Array, update: jax.Array, dtype: Any) -> jax.Array:
    """The parameter as the caller will store it, in the wider `dtype`."""
    return round_to(jnp.asarray(p, dtype) + update.astype(dtype), p.dtype)


def stochastic_update(
    p: jax.Array, g: jax.Array, delta: jax.Array, t: jax.Array, dtype: Any
) -> jax.Array:
    """The update of `dtype` that moves a 16-bit parameter by `delta` on average."""
    wide, dropped = p.astype(jnp.float32), DROPPED_BITS[p.dtype.name]
    bits = jax.lax.stop_gradient(g).astype(jnp.float32).view(jnp.uint32)
    noise = rounding_noise(bits, rounding_offset(t.astype(jnp.uint32))) >> (16 - dropped)
    return nearest_update(p, round_with_offset(wide + delta, noise, dropped) - wide, dtype)


def round_state(x: jax.Array, dtype: Any, t: jax.Array) -> jax.Array:
    """`x` as state of `dtype` after update number `t`. bfloat16 is rounded without bias."""
    if dtype == jnp.bfloat16:
        x = round_with_offset(x.astype(jnp.float32), rounding_offset(t.astype(jnp.uint32)), 16)
    return x.astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_with_offset(x: jax.Array, offset: jax.Array, dropped: int) -> jax.Array:
    """Add `offset` to the last `dropped` bits of a float32, and then clear them."""
    bits = (x.view(jnp.uint32) + offset) & jnp.uint32((1 << 32) - (1 << dropped))
    # A NaN with all of its bits set, as CUDA makes them, would wrap round to 0.
    return jnp.where(jnp.isnan(x), x, bits.view(jnp.float32))


@round_with_offset.defjvp
def _like_a_cast(dropped: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return round_with_offset(primals[0], primals[1], dropped), tangents[0]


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
            p, sent = jnp.asarray(p), jnp.result_type(p, change)
            owed = jnp.asarray(residues[index], jnp.float32) + jnp.asarray(change, jnp.float32)
            changes[index] = nearest_update(p, owed, sent)
            residues[index] = still_owed(p, owed, changes[index])
        residue = jax.tree.unflatten(structure, residues)
        return jax.tree.unflatten(structure, changes), state._replace(residue=residue)

    return optax.GradientTransformation(init, update)


def _is_16_bit(p: Any) -> bool:
    return is_half(str(getattr(p, "dtype", "")))
