"""Muon's iteration in JAX: one traced body for all matrices of a shape."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import BATCH_ELEMENTS, matrix_shape
from optx.spec.tensors import is_half
from optx.transforms.rounding import round_to
from optx.transforms.sharding import replicated
from optx.transforms.tasks import Task


@dataclass(frozen=True)
class _Products:
    dtype: str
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
            return jnp.matmul(a, b)
        # XLA's CPU backend has no bfloat16 product with a float32 result.
        product: jax.Array = jax.lax.platform_dependent(
            cpu=lambda: jnp.matmul(a.astype(self._wide), b.astype(self._wide)),
            default=lambda: jnp.matmul(a, b, preferred_element_type=self._wide),
        )
        return product


def has_bfloat16() -> bool:
    """XLA's CPU backend only imitates bfloat16 products, with float32 ones and casts."""
    return jax.default_backend() != "cpu"


def orthogonalize(tasks: Sequence[Task], directions: Sequence[list[jax.Array]]) -> list[Any]:
    """For each task, `k·NS(u)` of its logical tensors, as one array per leaf."""
    batches: dict[tuple[Any, ...], list[tuple[int, jax.Array]]] = {}
    for index, (task, parts) in enumerate(zip(tasks, directions, strict=True)):
        rows, cols = matrix_shape(task.block.shape)
        products = "bfloat16" if task.dtype == "float32" and has_bfloat16() else task.dtype
        held = "bfloat16" if is_half(task.block.tensors[0].dtype) else products
        u = task.block.to_logical(jnp, [replicated(part.astype(held)) for part in parts])
        u = u.reshape(len(u), rows, cols)
        u = u.mT if rows > cols else u
        batches.setdefault((task.algorithm, products, held, u.shape[1:]), []).append((index, u))

    results: list[Any] = [None] * len(tasks)
    for (algorithm, products, _, _), members in batches.items():
        done = _iterate(jnp.concatenate([u for _, u in members]), algorithm, products)
        first = 0
        for index, u in members:
            block = tasks[index].block
            rows, cols = matrix_shape(block.shape)
            x = jax.lax.slice_in_dim(done, first, first + len(u))
            x = (x.mT if rows > cols else x).reshape(len(u), *block.shape)
            scaled = x.astype(tasks[index].dtype) * algorithm.factor(rows, cols)
            results[index] = block.from_logical(jnp, scaled)
            first += len(u)
    return results


@functools.partial(jax.jit, static_argnums=(1, 2))
def _iterate(batch: jax.Array, algorithm: Muon, products: str) -> jax.Array:
    def run(u: jax.Array) -> jax.Array:
        x = algorithm.orthogonalize(_Products(products), u, gram=products == "float32")
        return jnp.astype(x, batch.dtype)

    if not batch.size:
        return batch
    # An accelerator wants many matrices at once, a CPU one at a time; the loop works in place.
    most = max(1, BATCH_ELEMENTS // batch[0].size) if has_bfloat16() else 1
    size = max(n for n in range(1, min(most, len(batch)) + 1) if len(batch) % n == 0)
    if size == len(batch):
        return run(batch)

    def body(index: jax.Array, x: jax.Array) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(x, index * size, size)
        return jax.lax.dynamic_update_slice_in_dim(x, run(piece), index * size, axis=0)

    result: jax.Array = jax.lax.fori_loop(0, len(batch) // size, body, batch)
    return result
