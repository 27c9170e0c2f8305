"""One step of an Optax chain, of which only a few elements of each tensor are computed."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity.adapters.optax_behaviour import MOST_MICRO_STEPS
from optx.parity.adapters.optax_state import Survey
from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array, to_numpy
from optx.spec.errors import OptxError
from optx.spec.layout.blocks import Block

_SAMPLES = 512


@functools.lru_cache(256)
def sample_positions(size: int) -> Array:
    """The elements of a logical tensor that are compared."""
    if size <= _SAMPLES:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLES)


class JaxProbe:
    """Samples of each logical tensor's update, from a constant gradient for each leaf.

    The `idle` leaves of the state are disturbed.
    """

    def __init__(
        self, tx: Any, survey: Survey, params: Any, blocks: Sequence[Block], idle: Collection[int]
    ) -> None:
        self._survey, self._params, self._blocks = survey, params, blocks
        self._located = [_locate(block) for block in blocks]
        self._places = [[at for at, _ in views] for views in self._located]
        self._step = _sampled_step(tx, survey, blocks, idle)

    @contextlib.contextmanager
    def compiling(self, gradients: Sequence[float]) -> Iterator[None]:
        """Let XLA compile the step while the block runs. The state's leaves need no values yet."""
        with _in_the_users_chain():
            lowered = self._step.lower(*self._arguments(self._survey.leaves, np.array(gradients)))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lowered.compile)  # It only fills JAX's cache. The call reports any error.
            yield

    def samples(self, gradients: Sequence[float]) -> Iterator[dict[str, Array]]:
        """From the survey's leaves as they are now.

        A `MultiSteps` may average its micro-batches or sum them, so for it there is a second
        answer, in which each of them is a share of the gradient.
        """
        samples, calls = self._update(np.array(gradients))
        yield samples
        if calls > 1:
            yield self._update(np.array(gradients) / calls)[0]

    def _arguments(self, leaves: Sequence[Any], sizes: Array) -> tuple[Any, ...]:
        return leaves, self._params, list(sizes), self._places

    def _update(self, sizes: Array) -> tuple[dict[str, Array], int]:
        leaves = self._survey.leaves
        for calls in range(1, MOST_MICRO_STEPS + 1):
            with _in_the_users_chain():
                picks, new = self._step(*self._arguments(leaves, sizes))
            if not any(to_numpy(new[i]) for i in self._survey.micro_steps):
                return _by_name(self._blocks, self._located, picks), calls
            leaves = [new.get(i, x) for i, x in enumerate(leaves)]
        raise OptxError(f"MultiSteps made no update in {MOST_MICRO_STEPS:,} calls")


@contextlib.contextmanager
def _in_the_users_chain() -> Iterator[None]:
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except OptxError:
        raise
    except Exception as error:
        raise failure("the Optax chain in JAX", "in the probe step", error) from error


def _sampled_step(tx: Any, survey: Survey, blocks: Sequence[Block], idle: Collection[int]) -> Any:
    carried = survey.micro_steps + survey.accumulators

    def wide(x: Any) -> Any:
        return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x

    # Sizes and places are arguments of their own, so that XLA compiles like layers only once.
    @jax.jit
    def step(leaves: Any, params: Any, sizes: Any, places: Any) -> tuple[Any, Any]:
        params = jax.tree.map(wide, params)
        flat, structure = jax.tree.flatten(params)
        grads = [jnp.full_like(p, size) for p, size in zip(flat, sizes, strict=True)]
        leaves = [wide(x) + 1 if i in idle else wide(x) for i, x in enumerate(leaves)]
        state = jax.tree.unflatten(survey.structure, leaves)
        result = tx.update(jax.tree.unflatten(structure, grads), state, params)
        updates, new = map(jax.tree.leaves, result)
        picks = [
            [_pick(updates[view.index], at) for view, at in zip(block.views, ats, strict=True)]
            for block, ats in zip(blocks, places, strict=True)
        ]
        return picks, {i: new[i] for i in carried}

    return step


def _by_name(blocks: Sequence[Block], located: Any, picks: Any) -> dict[str, Array]:
    samples: dict[str, Array] = {}
    for block, views, parts in zip(blocks, located, picks, strict=True):
        merged = sum(
            np.where(inside, to_numpy(part).astype(np.float64), 0)
            for part, (_, inside) in zip(parts, views, strict=True)
        )
        samples |= {t.name: np.asarray(merged)[layer] for layer, t in enumerate(block.tensors)}
    return samples


@jax.jit
def _pick(leaf: jax.Array, at: tuple[Any, ...]) -> jax.Array:
    if not leaf.ndim:
        return leaf.reshape(1, 1)
    sharding = jax.typeof(leaf).sharding
    is_explicit = any(axes is not None for axes in sharding.spec)
    whole = sharding.update(spec=jax.sharding.PartitionSpec()) if is_explicit else None
    return leaf.at[at].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=whole
    )


def _locate(block: Block) -> list[tuple[tuple[Array, ...], Array]]:
    """For each leaf: the sampled elements' indices in it, and which of the samples it holds."""
    positions = sample_positions(math.prod(block.shape))
    logical = list(np.unravel_index(positions, block.shape)) if block.shape else []
    located, start = [], 0
    for view in block.views:
        own, inside = list(logical), np.ones(len(positions), bool)
        if len(block.views) > 1:
            axis = view.output_axis
            inside = (own[axis] >= start) & (own[axis] < start + view.shape[axis])
            own[axis] = np.where(inside, own[axis] - start, 0)
            start += view.shape[axis]
        indices: dict[int, Array] = {}
        if view.stack_axes:
            layers = np.unravel_index(np.arange(len(view.names))[:, None], view.stack_shape)
            indices |= dict(zip(view.stack_axes, layers, strict=True))
        for index, group in zip(own, view.merges, strict=True):
            if axes := [view.tensor_axes[axis] for axis in group]:
                parts = np.unravel_index(index[None], [view.leaf.shape[axis] for axis in axes])
                indices |= dict(zip(axes, parts, strict=True))
        located.append((tuple(indices[axis].astype(np.int32) for axis in sorted(indices)), inside))
    return located
