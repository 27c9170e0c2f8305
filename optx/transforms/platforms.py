"""All that depends on the platform, and the tuning for XLA's CPU backend.

A trace does not know its platform: a CPU host may compile or export it for a TPU. So both forms are
traced, and lowering keeps one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.algorithms.newton_schulz import BATCH_ELEMENTS, SMALL_BATCH


@dataclass(frozen=True)
class Tuning:
    """How Muon's iteration is best run on a platform."""

    bfloat16_products: bool
    """Whether to iterate in bfloat16 where the contract allows it."""
    widens_factors: bool
    """Whether a bfloat16 product with a float32 result has to be made from float32 factors."""
    round_elements: int
    """The most that a device orthogonalises at once, unless one matrix is larger."""


ACCELERATOR = Tuning(bfloat16_products=True, widens_factors=False, round_elements=BATCH_ELEMENTS)
# XLA's CPU backend only imitates bfloat16 products, and is quickest on what fits its cache.
CPU = Tuning(bfloat16_products=False, widens_factors=True, round_elements=SMALL_BATCH)


def tuned(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(tuning, *arguments)`, with the tuning of the platform that runs it."""
    return jax.lax.platform_dependent(
        *arguments,
        cpu=functools.partial(function, CPU),
        default=functools.partial(function, ACCELERATOR),
    )


def unshared(trees: list[Any]) -> list[Any]:
    """The same trees of arrays, such that a CPU computes afresh whatever is made from them.

    Its kernels have one output each, so it would write to memory any value that two of them share.
    """

    def behind_barriers(trees: list[Any]) -> list[Any]:
        return list(map(jax.lax.optimization_barrier, trees))

    return list(jax.lax.platform_dependent(trees, cpu=behind_barriers, default=list))


def apart_from_sums(x: jax.Array) -> jax.Array:
    """`x`, which a CPU then computes in a kernel of its own, before it sums it.

    Its sums take in all the arithmetic that leads to them, with a whole array for each scalar in
    it. They stop at a selection.
    """
    same: jax.Array = jax.lax.platform_dependent(
        x, cpu=lambda x: jnp.where(x > jnp.inf, 0, x), default=lambda x: x
    )
    return same


def after(earlier: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, computed once `earlier` is done. A CPU does not order its kernels by barriers."""
    return jnp.where(earlier > jnp.inf, earlier.astype(x.dtype), x)
