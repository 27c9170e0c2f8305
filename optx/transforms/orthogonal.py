"""The Newton-Schulz iteration in JAX, on a batch of whole matrices."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.algorithms.newton_schulz import NewtonSchulz, iterate_once
from optx.transforms.platforms import Tuning
from optx.transforms.rounding import round_to


@dataclass(frozen=True)
class _Products:
    dtype: str
    tuning: Tuning
    xp: Any = jnp

    @property
    def _wide(self) -> Any:
        return jnp.promote_types(self.dtype, jnp.float32)

    def norm(self, x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(jnp.square(x.astype(self._wide)), axis=(-2, -1), keepdims=True))

    def narrow(self, x: jax.Array) -> jax.Array:
        # Rounded for every reader: XLA would show some of them the unrounded value.
        return round_to(x, self.dtype).astype(self.dtype)

    def eye(self, like: jax.Array) -> jax.Array:
        return jnp.eye(like.shape[-1], dtype=like.dtype)

    def matmul(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.narrow(self._product(a, b))

    def addmm(
        self, x: jax.Array, a: jax.Array, b: jax.Array, *, beta: float, alpha: float = 1.0
    ) -> jax.Array:
        return self.narrow(beta * x.astype(self._wide) + alpha * self._product(a, b))

    def _product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if a.dtype == self._wide:
            # By default a GPU rounds float32 factors to TF32, and a TPU to bfloat16.
            return jnp.matmul(a, b, precision="highest")
        if self.tuning.widens_factors:
            return jnp.matmul(a.astype(self._wide), b.astype(self._wide))
        return jnp.matmul(a, b, preferred_element_type=self._wide)


def product_dtype(tuning: Tuning, dtype: str, iteration: NewtonSchulz, short_side: int) -> str:
    allowed = dtype == "float32" and iteration.may_use_bfloat16(short_side)
    return "bfloat16" if allowed and tuning.bfloat16_products else dtype


@functools.partial(jax.jit, static_argnums=(0, 1))
def iterate(
    tuning: Tuning, iteration: NewtonSchulz, batch: jax.Array, steps: jax.Array | None = None
) -> jax.Array:
    """Orthogonalise matrices that have no more rows than columns, in their own dtype.

    `steps` is the number of iterations, where that is traced.
    """
    ops = _Products(batch.dtype.name, tuning)
    if steps is None:
        return jnp.asarray(iteration.run(ops, batch, gram=ops.dtype == "float32"))
    triples = jnp.asarray(iteration.triples, jnp.promote_types(batch.dtype, "float32"))
    result: jax.Array = jax.lax.fori_loop(
        0,
        steps.astype(int),
        lambda i, x: iterate_once(ops, x, triples[jnp.minimum(i, len(triples) - 1)]),
        iteration.normalize(ops, batch),
    )
    return result
