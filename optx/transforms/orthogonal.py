"""Muon's iteration in JAX: one traced body for all matrices of a shape."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from optx.spec.algorithms import Muon
from optx.spec.algorithms.newton_schulz import (
    BATCH_ELEMENTS,
    SMALL_BATCH,
    NewtonSchulz,
    iterate_once,
    matrix_shape,
)
from optx.transforms.manual_axes import varying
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
            # By default a GPU rounds float32 factors to TF32, and a TPU to bfloat16.
            return jnp.matmul(a, b, precision="highest")
        # XLA's CPU backend has no bfloat16 product with a float32 result.
        product: jax.Array = jax.lax.platform_dependent(
            cpu=lambda: jnp.matmul(a.astype(self._wide), b.astype(self._wide)),
            default=lambda: jnp.matmul(a, b, preferred_element_type=self._wide),
        )
        return product


def has_bfloat16() -> bool:
    """XLA's CPU backend only imitates bfloat16 products, with float32 ones and casts."""
    return jax.default_backend() != "cpu"


def product_dtype(dtype: str, iteration: NewtonSchulz, short_side: int) -> str:
    narrow = dtype == "float32" and has_bfloat16() and iteration.may_use_bfloat16(short_side)
    return "bfloat16" if narrow else dtype


def orthogonalize(
    tasks: Sequence[Task], directions: Sequence[list[jax.Array]], steps: Sequence[jax.Array | None]
) -> list[Any]:
    """For each task, `k·NS(u)` of its logical tensors, as one array per leaf.

    `steps` has each task's number of iterations where that is traced.
    """
    batches: dict[tuple[Any, ...], list[tuple[int, jax.Array]]] = {}
    for index, (task, parts) in enumerate(zip(tasks, directions, strict=True)):
        assert isinstance(task.algorithm, Muon)
        rows, cols = matrix_shape(task.block.shape)
        products = product_dtype(task.dtype, task.algorithm._iteration(), min(rows, cols))
        u = task.block.to_logical(jnp, [replicated(part.astype(products)) for part in parts])
        u = u.reshape(len(u), rows, cols)
        u = u.mT if rows > cols else u
        kind = (task.algorithm, products, u.shape[1:], jax.typeof(u).sharding, varying(u))
        batches.setdefault(kind, []).append((index, u))

    results: list[Any] = [None] * len(tasks)
    for (algorithm, *_), members in batches.items():
        lengths = [len(u) for _, u in members]
        offsets = _offsets(lengths)
        # Filled in place, since a concatenation would first store each of its parts.
        batch = jnp.pad(members[0][1], ((0, sum(lengths[1:])), (0, 0), (0, 0)))
        for (_, u), offset in zip(members[1:], offsets[1:], strict=True):
            batch = jax.lax.dynamic_update_slice_in_dim(
                batch, u, offset, 0, allow_negative_indices=False
            )
        done = iterate(batch, algorithm._iteration(), steps[members[0][0]])
        for (index, u), offset in zip(members, offsets, strict=True):
            block = tasks[index].block
            rows, cols = matrix_shape(block.shape)
            x = jax.lax.dynamic_slice_in_dim(done, offset, len(u), allow_negative_indices=False)
            x = (x.mT if rows > cols else x).reshape(len(u), *block.shape)
            scaled = x.astype(tasks[index].dtype) * algorithm.factor(rows, cols)
            results[index] = block.from_logical(jnp, scaled)
    return results


def _offsets(lengths: list[int]) -> list[Any]:
    """Where each member of a batch starts."""
    if jax.default_backend() != "cpu" or len(lengths) < 4:
        return [0, *itertools.accumulate(lengths[:-1])]

    # The CPU backend compiles a kernel for each constant offset, and one for all that a loop gives.
    def settle(_: jax.Array, starts: list[Any]) -> list[Any]:
        return [starts[0], *(start + n for start, n in zip(starts[:-1], lengths, strict=False))]

    return list(jax.lax.fori_loop(0, len(lengths), settle, [jnp.int32(0)] * len(lengths)))


@functools.partial(jax.jit, static_argnums=1)
def iterate(batch: jax.Array, iteration: NewtonSchulz, steps: jax.Array | None) -> jax.Array:
    """Orthogonalise matrices that have no more rows than columns, in their own dtype."""

    def run(u: jax.Array) -> jax.Array:
        ops = _Products(batch.dtype.name)
        if steps is None:
            return jnp.asarray(iteration.run(ops, u, gram=ops.dtype == "float32"))
        triples = jnp.asarray(iteration.triples, jnp.promote_types(u.dtype, "float32"))
        x: jax.Array = jax.lax.fori_loop(
            0,
            steps.astype(int),
            lambda i, x: iterate_once(ops, x, triples[jnp.minimum(i, len(triples) - 1)]),
            iteration.normalize(ops, u),
        )
        return x

    if not batch.size:
        return batch
    # An accelerator wants many matrices at once, a CPU what fits its cache; the loop is in place.
    most = max(1, (BATCH_ELEMENTS if has_bfloat16() else SMALL_BATCH) // batch[0].size)
    size = max(n for n in range(1, min(most, len(batch)) + 1) if len(batch) % n == 0)
    if size == len(batch):
        return run(batch)

    def body(index: jax.Array, x: jax.Array) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(x, index * size, size)
        return jax.lax.dynamic_update_slice_in_dim(x, run(piece), index * size, axis=0)

    result: jax.Array = jax.lax.fori_loop(0, len(batch) // size, body, batch)
    return result
