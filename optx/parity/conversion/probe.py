"""The probe step with which a conversion verifies itself."""

import contextlib
import copy
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from optx.parity.adapters.optax_state import MOST_MICRO_STEPS, Survey
from optx.parity.adapters.torch_optimizers import RESIDUE_KEY, GroupAdapter, Moments, State
from optx.parity.adapters.torch_precision import AtLeast
from optx.parity.adapters.torch_setup import is_stock
from optx.parity.adapters.torch_state import Member
from optx.parity.adapters.user_code import failure, undisturbed
from optx.parity.arrays import Array, to_numpy, to_tensor
from optx.parity.identify.replay import traits
from optx.spec import contract
from optx.spec.algorithms import Algorithm, reach, running
from optx.spec.errors import OptxError, listing
from optx.spec.layout.blocks import Block
from optx_torch import RecipeOptimizer
from optx_torch.parallel import shards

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


# A wrong conversion is off by 0.26 or more; float32 schedules early in a long warm-up, by 1e-3.
_TOLERANCE = 3e-3
_NARROW_MUON = 0.25
"""Real momenta are not of full rank, so bfloat16 products move Muon's update by up to 0.15."""
_SAMPLES_PER_OUTLIER = 128
"""Rounding may flip the sign that Lion or cautious decay takes of an element that is nearly 0."""
_BLIND_NORM = 1e-2
"""The probe gradient's global norm, where the state does not tell how large gradients are."""


def probe_gradient(member: Member, moments: Moments, model_size: int) -> float:
    """A constant that matters beside the moments, yet keeps the norm under any clipping limit."""
    slot = next(
        (s for s in ("mu", "momentum", "momentum_sum", "nu", "nu_rows") if s in moments), ""
    )
    if not slot:
        return _BLIND_NORM / math.sqrt(max(model_size, 1))
    if slot.startswith("nu"):
        size = math.sqrt(_mean_of_power(moments[slot], 1))
    else:
        size = math.sqrt(_mean_of_power(moments[slot], 2))
    if slot == "momentum_sum":
        size *= 1 - (getattr(member.algorithm, "momentum", None) or 0)
    if running.decays_by_gradient(member.algorithm) and not member.p.is_meta:
        # L2 decay joined the gradients after they were clipped.
        size -= member.adapter.weight_decay() * math.sqrt(_mean_of_power(member.p, 2))
    return 0.5 * max(size, 0.0)


def _mean_of_power(x: torch.Tensor, power: int) -> float:
    dtype = torch.promote_types(x.dtype, torch.float32)
    norm = torch.linalg.vector_norm(shards.full_tensor(x.detach()), power, dtype=dtype)
    return float(float(norm) ** power / max(x.numel(), 1))


def within_our_limit(
    gradients: Sequence[float], sizes: Sequence[int], trained: Mapping[str, Member]
) -> list[float]:
    """Our optimizer may hold a foreign checkpoint's momentum, which its limit never clipped."""
    optimizers = (member.adapter.optimizer for member in trained.values())
    limits = (o.recipe.clip_norm for o in optimizers if isinstance(o, RecipeOptimizer))
    limit = min(filter(None, limits), default=math.inf)
    norm = math.hypot(*(g * size**0.5 for g, size in zip(gradients, sizes, strict=True)))
    return [g * limit / (2 * norm) if 2 * norm > limit else g for g in gradients]


def sampled(x: Any) -> Array:
    array = to_numpy(x)
    return np.asarray(array.flat[sample_positions(array.size)], np.float64)


def working_copy(values: torch.Tensor, like: torch.Tensor) -> torch.nn.Parameter:
    """A whole parameter of at least 32 bits, on the device and in the strides of `like`."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if shards.split_of(like) is None:
        empty = torch.empty_like(like, dtype=dtype, requires_grad=False)
    else:
        empty = torch.empty(like.shape, dtype=dtype, device=like.device)
    return torch.nn.Parameter(empty.copy_(values))


def torch_probe(
    adapter: GroupAdapter,
    p: torch.nn.Parameter,
    g: float,
    state: State,
    count: int,
    **settings: Any,
) -> Array:
    """Samples of the update that the real optimizer makes to a copy `p`, which it overwrites."""
    wide = {
        key: shards.full_tensor(x).to(p.device, p.dtype, copy=True)
        if _is_array(key, x)
        else copy.deepcopy(x)
        for key, x in state.items()
        if key != RESIDUE_KEY or not isinstance(adapter.optimizer, RecipeOptimizer)
    }
    before, p.grad = sampled(p), torch.full_like(p, g)
    try:
        with undisturbed(), AtLeast(p.dtype):
            adapter.step(p, wide, count, **settings)
    except OptxError:
        raise
    except Exception as error:
        raise failure("the torch optimizer", "in the probe step", error) from error
    return sampled(p) - before


def _is_array(key: str, x: Any) -> bool:
    """Not a count, whose dtype and device matter to the kernel that reads it."""
    return key != "step" and torch.is_tensor(x) and x.is_floating_point()


def own_update(member: Member, values: Array, g: float, count: int) -> Array:
    """Samples of the update that a member's optimizer makes from the state that it holds."""
    state = member.state
    is_elementwise = is_stock(member.adapter.optimizer) and reach(member.algorithm) == "elements"
    if not is_elementwise or not member.shape:
        p = working_copy(to_tensor(values), member.p)
        return torch_probe(member.adapter, p, g, state, count)
    # Each element goes its own way, so the samples alone need to take the step.
    dtype = torch.promote_types(member.p.dtype, torch.float32)
    p = torch.nn.Parameter(torch.from_numpy(sampled(values)).to(member.p.device, dtype))
    state = {
        key: torch.from_numpy(sampled(x)) if _is_array(key, x) and x.shape == member.shape else x
        for key, x in state.items()
    }
    return torch_probe(member.adapter, p, g, state, count)


def update_from(member: Member, moments: Moments, values: Array, g: float, count: int) -> Array:
    """Samples of the update that a member's optimizer would make once it holds `moments`."""
    p, settings = working_copy(to_tensor(values), member.p), member.adapter.group_from(count)
    return torch_probe(
        member.adapter, p, g, member.state_from(moments, count, p), count, **settings
    )


def _orthogonalizes(algorithm: Algorithm) -> bool:
    return traits(algorithm, (2,) * max(2, algorithm.min_ndim)).orthogonalizes


class ProbeResult:
    """Collects the tensors on which a probe step disagrees."""

    def __init__(self, *, narrow_state: bool = False, narrow_products: bool = False) -> None:
        self._narrow_state, self._narrow_products = narrow_state, narrow_products
        self.failures: dict[str, float] = {}

    def add(
        self, name: str, member: Member | None, got: Array, expected: Array, values: Array
    ) -> None:
        narrow = self._narrow_state or bool(
            member
            and any(dtype.itemsize == 2 for dtype in member.adapter.dtypes(member.p).values())
        )
        tolerance = contract.BFLOAT16 if narrow else _TOLERANCE
        if member and _orthogonalizes(member.algorithm):
            tolerance = _NARROW_MUON if self._narrow_products or narrow else contract.BFLOAT16
        outliers = got.size // _SAMPLES_PER_OUTLIER or int(narrow and got.size > 2)
        kept = np.argsort(np.abs(got - expected))[: got.size - outliers]
        eps = 2.0**-52 if member and member.p.dtype == torch.float64 else 2.0**-23
        error = contract.update_error(got[kept], expected[kept], values[kept], steps=4, eps=eps)
        if not error <= tolerance:
            self.failures[name] = error

    def raise_if_failed(self, advice: str) -> None:
        if self.failures:
            worst = sorted(self.failures, key=lambda name: -self.failures[name])
            raise OptxError(
                "nothing was converted: after the conversion a probe step differs on "
                f"{listing((f'{name} ({self.failures[name]:.2g})' for name in worst), 4)}. {advice}"
            )
