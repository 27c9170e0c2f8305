"""Kahan summation as the last link of any chain."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optx.spec.errors import OptxError
from optx.spec.tensors import is_half
from optx.transforms.rounding import compensate
from optx.transforms.sharding import zeros_like
from optx.transforms.state import KAHAN_VERSION, KahanState, check_version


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
