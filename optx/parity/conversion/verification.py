"""The probe step with which a conversion proves itself, on copies and a tensor at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from optx.parity.adapters import optax_state
from optx.parity.adapters.optax_state import MOST_MICRO_STEPS
from optx.parity.adapters.torch_precision import AtLeast
from optx.parity.adapters.torch_state import Member
from optx.parity.arrays import Array, to_numpy
from optx.spec import contract
from optx.spec.algorithms import Muon, running
from optx.spec.errors import OptxError, listing
from optx.spec.layout.blocks import Block
from optx_torch import shards, stepping
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket

_SAMPLES = 512

# A wrong conversion is off by 0.26 or more; float32 schedules early in a long warm-up, by 1e-3.
_TOLERANCE = 3e-3
_NARROW_MUON = 0.25
"""Real momenta are not of full rank, so bfloat16 products move Muon's update by up to 0.15."""


def working_copy(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return shards.whole(x.detach()).to(
        like.device, dtype, copy=True, memory_format=torch.contiguous_format
    )


def probe_gradient(moments: Mapping[str, torch.Tensor], member: Member) -> float:
    """A constant that matters beside the momentum, yet keeps the norm under any clipping limit."""
    algorithm = member.dialect.algorithm
    first = next(
        (moments[slot] for slot in ("mu", "momentum", "momentum_sum") if slot in moments), None
    )
    if first is None or not first.numel():
        return 0.0
    summed = isinstance(algorithm, Muon) and "momentum_sum" in moments
    rms = float(
        torch.linalg.vector_norm(
            shards.whole(first), dtype=torch.promote_types(first.dtype, torch.float32)
        )
    ) / math.sqrt(first.numel())
    return 0.5 * rms * (1 - getattr(algorithm, "momentum", 0) if summed else 1)


def sample_positions(size: int) -> Array:
    return (
        np.arange(size)
        if size <= _SAMPLES
        else np.random.default_rng(0).integers(size, size=_SAMPLES)
    )


def sampled(x: torch.Tensor) -> Array:
    return to_numpy(x).reshape(-1)[sample_positions(x.numel())].astype(np.float64)


def jax_probe(
    tx: Any, state: Any, params: Any, blocks: Sequence[Block], gradients: Sequence[float]
) -> dict[str, Array]:
    """Samples of each logical tensor's update. Only they are kept, so XLA stores little else."""

    def wide(x: Any) -> Any:
        return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x

    @jax.jit
    def run(state: Any, params: Any, sizes: Any, places: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(jax.tree.map(wide, params))
        grads = [jnp.full_like(p, size) for p, size in zip(leaves, sizes, strict=True)]
        grads, params = (jax.tree.unflatten(structure, x) for x in (grads, leaves))
        updates, new = tx.update(grads, jax.tree.map(wide, state), params)
        flat = jax.tree.leaves(updates)
        picks = [
            [_pick(flat[v.index], at) for v, at in zip(b.views, ats, strict=True)]
            for b, ats in zip(blocks, places, strict=True)
        ]
        return picks, list(optax_state.fields(new, "mini_step").values())

    located = [_locate(block) for block in blocks]
    places = [[at for at, _ in views] for views in located]
    for micro_step in range(MOST_MICRO_STEPS):
        primed = optax_state.map_fields(lambda x, n=micro_step: x + n, state, "mini_step")  # type: ignore[misc]
        picks, pending = run(primed, params, np.array(gradients), places)
        if not any(map(int, pending)):
            break
    samples: dict[str, Array] = {}
    for block, views, parts in zip(blocks, located, picks, strict=True):
        merged = sum(
            np.where(inside, np.asarray(part, np.float64), 0)
            for part, (_, inside) in zip(parts, views, strict=True)
        )
        samples |= {
            tensor.name: np.asarray(merged)[layer] for layer, tensor in enumerate(block.tensors)
        }
    return samples


def _pick(leaf: jax.Array, at: tuple[Any, ...]) -> jax.Array:
    sharding = jax.typeof(leaf).sharding
    if not leaf.ndim:
        return leaf.reshape(1, 1)
    if any(axes is not None for axes in sharding.spec):
        return leaf.at[at].get(out_sharding=sharding.update(spec=jax.sharding.PartitionSpec()))
    return leaf[at]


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


def reference_update(
    member: Member,
    p: torch.Tensor,
    g: float,
    moments: Mapping[str, torch.Tensor],
    count: int,
    lr: float,
) -> torch.Tensor:
    """The update that our mathematics makes from raw moments, without decay. It overwrites `p`."""
    algorithm, before = member.dialect.algorithm, p.clone()
    arrays = {PARAMETER: [p], GRADIENT: [torch.full_like(p, g)]}
    arrays |= {slot: [working_copy(moments[slot], p)] for slot in member.dialect.slots}
    h = running.settings_on_host(algorithm, count + 1, lr, 0.0)
    with AtLeast(p.dtype):
        stepping.take_step([Bucket(algorithm, h, None, [p], arrays)], None, 0.0)
    return p.sub_(before)


class Comparison:
    """Collects the tensors on which a probe step disagrees."""

    def __init__(self, narrow_muon: bool = False) -> None:
        self.narrow_muon = narrow_muon
        self.failures: dict[str, float] = {}

    def add(
        self,
        name: str,
        member: Member | None,
        got: Array,
        expected: Array,
        values: Array,
        narrow: bool,
    ) -> None:
        tolerance = contract.BFLOAT16 if narrow else _TOLERANCE
        if member and isinstance(member.dialect.algorithm, Muon):
            tolerance = _NARROW_MUON if self.narrow_muon or narrow else contract.BFLOAT16
        eps = 2.0**-52 if member and member.p.dtype == torch.float64 else 2.0**-23
        error = contract.update_error(got, expected, values, steps=4, eps=eps)
        if not error <= tolerance:
            self.failures[name] = error

    def raise_if_failed(self, advice: str) -> None:
        if self.failures:
            worst = sorted(self.failures, key=lambda name: -self.failures[name])
            raise OptxError(
                "nothing was converted: after the conversion a probe step differs on "
                f"{listing((f'{name} ({self.failures[name]:.2g})' for name in worst), 4)}. {advice}"
            )
