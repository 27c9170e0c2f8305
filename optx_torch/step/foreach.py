"""Our algorithms as in-place `_foreach` operations: a few kernels for any number of tensors.

Each attaches to an exact type, and is tested against the algorithm's own function.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from optx.spec.algorithms import (
    SGD,
    AdamW,
    AdamWScale,
    AlgoPerfNAdamW,
    Lamb,
    Lion,
    StableAdamW,
    reach,
    running,
)
from optx_torch.parallel import shards
from optx_torch.step import reductions
from optx_torch.step.buckets import (
    GRADIENT,
    PARAMETER,
    Arrays,
    Bucket,
    Clip,
    chunks,
    is_host,
    pieces,
    runs,
)
from optx_torch.step.ops import TorchOps
from optx_torch.step.widening import in_working_dtype, shape_runs

Tensors = Sequence[torch.Tensor]
Means = Callable[[torch.Tensor], torch.Tensor]
"""From sums over each tensor's local shard, along the last axis, to means over all of it."""

_OPS = TorchOps()
_SMALLEST_PENDING_SCALE = 1e-6
_MOST_CHUNKS_AT_ONCE = 4
# `torch._foreach_*` is annotated for lists and tuples, and returns either.
_torch: Any = torch


class Gradients(NamedTuple):
    """The tensors may be the caller's own, so nothing may write to them."""

    tensors: Tensors
    scale: float
    """What they are still to be multiplied by: on a CPU, clipping needs no pass of its own."""


def applies(bucket: Bucket) -> bool:
    """Not to float64, the contract's main gate, where the algorithm's own function runs."""
    return type(bucket.algorithm) in _ELEMENTWISE | _WITH_MEANS and bucket.dtype == torch.float32


def update(bucket: Bucket, clip: Clip) -> None:
    kind = type(bucket.algorithm)
    if reach(bucket.algorithm) == "elements":
        for chunk in chunks(bucket):
            with in_working_dtype(bucket, chunk) as arrays:
                _ELEMENTWISE[kind](bucket, arrays, gradients(bucket, arrays, clip))
        return
    for run in runs(bucket, bucket.chunk_size):

        def means(sums: torch.Tensor, params: Tensors = bucket.params[run]) -> torch.Tensor:
            sizes = torch.tensor([max(p.numel(), 1) for p in params], dtype=sums.dtype)
            return shards.total(sums, bucket.split) / sizes.to(sums.device, non_blocking=True)

        if kind is Lamb and _outgrows_the_cache(bucket, run):
            _lamb_in_pieces(bucket, bucket.part(run), clip, means)
            continue
        with in_working_dtype(bucket, bucket.part(run)) as arrays:
            _WITH_MEANS[kind](bucket, arrays, gradients(bucket, arrays, clip), means)


def _outgrows_the_cache(bucket: Bucket, run: slice) -> bool:
    """Whether the run is one large tensor on a CPU."""
    size = bucket.params[run.start].numel()
    return bucket.on_host and size > _MOST_CHUNKS_AT_ONCE * bucket.chunk_size


def gradients(bucket: Bucket, arrays: Arrays, clip: Clip) -> Gradients:
    """Clipped, and with L2 decay."""
    grads, scale = arrays[GRADIENT], 1.0
    if clip is not None and bucket.on_host and float(clip) > _SMALLEST_PENDING_SCALE:
        scale = float(clip)
    elif clip is not None:
        grads = _torch._foreach_mul(grads, clip)
    if bucket.h.weight_decay and running.decays_by_gradient(bucket.algorithm):
        grads = _torch._foreach_add(grads, arrays[PARAMETER], alpha=bucket.h.weight_decay / scale)
    return Gradients(grads, scale)


def multiply(xs: Tensors, factor: float) -> None:
    """In place. Given a number, a CPU would make a tensor of it for each of them."""
    is_many = len(xs) > 1 and is_host(xs[0].device)
    _torch._foreach_mul_(
        xs, torch.scalar_tensor(factor, dtype=xs[0].dtype, device="cpu") if is_many else factor
    )


def accumulate(sums: Tensors, beta: float, grads: Gradients, weight: float) -> None:
    """`s ← βs + weight·g`."""
    if grads.scale == 1 and weight == 1 - beta:
        _torch._foreach_lerp_(sums, grads.tensors, weight)
    else:
        multiply(sums, beta)
        _torch._foreach_add_(sums, grads.tensors, alpha=weight * grads.scale)


def mix(sums: Tensors, beta: float, grads: Gradients, weight: float) -> tuple[Tensors, float]:
    """Temporaries, and a positive number whose product with them is `βs + weight·g`."""
    share = weight * grads.scale
    return _torch._foreach_add(grads.tensors, sums, alpha=beta / share), share


def look_ahead(
    averages: Tensors, beta: float, grads: Gradients, correction: float
) -> tuple[Tensors, float]:
    """Optax's Nesterov momentum, as `optx.spec.algorithms.adamw.look_ahead`."""
    return mix(averages, beta / (1 - beta + beta * correction), grads, (1 - beta) / correction)


def descend(bucket: Bucket, params: Tensors, directions: Tensors, scale: float = 1.0) -> None:
    """`p ← p - η(scale × direction + decay)`."""
    h = bucket.h
    if h.weight_decay and not running.decays_by_gradient(bucket.algorithm):
        decayed = _decayed(bucket, params, directions)
        _torch._foreach_add_(params, decayed, alpha=-h.lr * h.weight_decay)
    _torch._foreach_add_(params, directions, alpha=-h.lr * scale)


def _decayed(bucket: Bucket, params: Tensors, directions: Tensors) -> Tensors:
    """The parameters, with zeros where cautious decay spares them."""
    if not bucket.h.cautious:
        return params
    mask: Tensors = _torch._foreach_mul(directions, params)
    _torch._foreach_sign_(mask)
    _torch._foreach_clamp_min_(mask, 0.0)
    _torch._foreach_mul_(mask, params)
    return mask


def _scaled(xs: Tensors, factors: torch.Tensor) -> Tensors:
    """Each temporary times its own factor. CUDA would run a list of scalars tensor by tensor."""
    if len(xs) == 1 or is_host(factors.device):
        _torch._foreach_mul_(xs, factors.unbind())
        return xs
    scaled: list[torch.Tensor] = []
    alike = [list(xs[run]) for run in shape_runs(xs)]
    for run, own in zip(alike, factors.split_with_sizes(list(map(len, alike))), strict=True):
        scaled += torch.stack(run).mul_(own.view(len(run), *[1] * run[0].ndim)).unbind()
    return scaled


def _sgd(bucket: Bucket, arrays: Arrays, grads: Gradients) -> None:
    h, (directions, scale) = bucket.h, grads
    if sums := arrays.get("momentum_sum"):
        accumulate(sums, h.momentum, grads, 1 - h.dampening if h.t > 1 else 1.0)
        is_nesterov = getattr(bucket.algorithm, "nesterov", False)
        directions, scale = mix(sums, h.momentum, grads, 1.0) if is_nesterov else (sums, 1.0)
    descend(bucket, arrays[PARAMETER], directions, scale)


def _lion(bucket: Bucket, arrays: Arrays, grads: Gradients) -> None:
    h = bucket.h
    directions, _ = mix(arrays["mu"], h.b1, grads, 1 - h.b1)
    # torch's sign of a NaN is 0. These are NaN where the directions are, and elsewhere under -1.
    floors = _torch._foreach_clamp_max(directions, -1.0)
    _torch._foreach_sign_(directions)
    _torch._foreach_maximum_(directions, floors)
    accumulate(arrays["mu"], h.b2, grads, 1 - h.b2)
    descend(bucket, arrays[PARAMETER], directions)


def _adam_directions(
    bucket: Bucket, arrays: Arrays, grads: Gradients, eps: float
) -> tuple[Tensors, float]:
    """Update the moments. Returns temporaries and a number whose product is `m̂/(√v̂ + eps)`."""
    h = bucket.h
    accumulate(arrays["mu"], h.b1, grads, 1 - h.b1)
    multiply(arrays["nu"], h.b2)
    _torch._foreach_addcmul_(
        arrays["nu"], grads.tensors, grads.tensors, (1 - h.b2) * grads.scale**2
    )
    return _from_the_moments(bucket, arrays, grads, eps)


def _from_the_moments(
    bucket: Bucket, arrays: Arrays, grads: Gradients, eps: float
) -> tuple[Tensors, float]:
    h = bucket.h
    first, root = h.bias_correction["b1"], math.sqrt(h.bias_correction["b2"])
    below = _torch._foreach_sqrt(arrays["nu"])
    _torch._foreach_add_(below, eps * root)
    if type(bucket.algorithm) is AlgoPerfNAdamW:
        ahead, scale = mix(arrays["mu"], h.b1 / first, grads, (1 - h.b1) / first)
    elif getattr(bucket.algorithm, "nesterov", False):
        ahead, scale = look_ahead(arrays["mu"], h.b1, grads, first)
    else:
        return _torch._foreach_div(arrays["mu"], below), root / first
    _torch._foreach_div_(ahead, below)
    return ahead, root * scale


def _adamw(bucket: Bucket, arrays: Arrays, grads: Gradients) -> None:
    descend(bucket, arrays[PARAMETER], *_adam_directions(bucket, arrays, grads, bucket.h.eps))


def _add_decay(bucket: Bucket, params: Tensors, directions: Tensors, scale: float) -> None:
    if bucket.h.weight_decay:
        decayed = _decayed(bucket, params, directions)
        _torch._foreach_add_(directions, decayed, alpha=bucket.h.weight_decay / scale)


def _stable_adamw(bucket: Bucket, arrays: Arrays, grads: Gradients, means: Means) -> None:
    algorithm, h, params = bucket.algorithm, bucket.h, arrays[PARAMETER]
    assert isinstance(algorithm, StableAdamW)
    directions, scale = _adam_directions(bucket, arrays, grads, h.eps)
    terms = _torch._foreach_mul(grads.tensors, grads.tensors)
    floor = h.eps**2 * h.bias_correction["b2"]
    _torch._foreach_div_(terms, _torch._foreach_clamp_min(arrays["nu"], floor))
    sums = reductions.sums_of_positive(terms)
    slowed = algorithm._factors(
        _OPS, h, means(sums if grads.scale == 1 else sums * grads.scale**2)
    ).step
    del terms
    _add_decay(bucket, params, directions, scale)
    _torch._foreach_add_(params, _scaled(directions, slowed), alpha=-h.lr * scale)


def _adamw_scale(bucket: Bucket, arrays: Arrays, grads: Gradients, means: Means) -> None:
    algorithm, h, params = bucket.algorithm, bucket.h, arrays[PARAMETER]
    assert isinstance(algorithm, AdamWScale)
    factors = algorithm._factors(_OPS, h, means(reductions.sums_of_squares(params)))
    directions, scale = _adam_directions(bucket, arrays, grads, factors.eps)
    _torch._foreach_add_(params, _scaled(directions, factors.step), alpha=-h.lr * scale)
    if h.weight_decay:
        decayed = _decayed(bucket, params, directions)
        _torch._foreach_add_(params, decayed, alpha=-h.lr * h.weight_decay)


def _lamb(bucket: Bucket, arrays: Arrays, grads: Gradients, means: Means) -> None:
    params = arrays[PARAMETER]
    directions, scale = _adam_directions(bucket, arrays, grads, bucket.h.eps)
    _add_decay(bucket, params, directions, scale)
    squares = reductions.sums_of_squares([*params, *directions]).view(2, -1)
    ratios = _trust_ratios(means(squares), scale)
    _torch._foreach_add_(params, _scaled(directions, ratios), alpha=-bucket.h.lr)


def _trust_ratios(mean_squares: torch.Tensor, scale: float) -> torch.Tensor:
    size, length = mean_squares.sqrt().unbind()
    return torch.where(torch.minimum(size, length) == 0, scale, size / length)


def _lamb_in_pieces(bucket: Bucket, arrays: Arrays, clip: Clip, means: Means) -> None:
    """Working out the direction twice is quicker than mapping fresh memory for all of it."""
    whole = {name: x for name, (x,) in arrays.items()}
    parts = [{name: [x] for name, x in part.items()} for part in pieces(whole, bucket.chunk_size)]
    # The step comes from the moments before they are rounded, so 16-bit ones advance twice.
    is_rounded, eps = any(whole[name].dtype != bucket.dtype for name in ("mu", "nu")), bucket.h.eps
    squares = []
    for part in parts:
        wide = {name: [x.to(bucket.dtype, copy=is_rounded)] for name, (x,) in part.items()}
        if running.RESIDUE in wide:
            wide[PARAMETER] = [wide[PARAMETER][0] + wide[running.RESIDUE][0]]
        directions, scale = _adam_directions(bucket, wide, gradients(bucket, wide, clip), eps)
        _add_decay(bucket, wide[PARAMETER], directions, scale)
        squares.append(reductions.sums_of_squares([*wide[PARAMETER], *directions]))
    ratio = float(_trust_ratios(means(torch.stack(squares).sum(0)[:, None]), scale))
    for part in parts:
        with in_working_dtype(bucket, part) as wide:
            if is_rounded:
                directions, _ = _adam_directions(bucket, wide, gradients(bucket, wide, clip), eps)
            else:
                directions, _ = _from_the_moments(bucket, wide, Gradients((), 1.0), eps)
            _add_decay(bucket, wide[PARAMETER], directions, scale)
            _torch._foreach_add_(wide[PARAMETER], directions, alpha=-bucket.h.lr * ratio)


_ELEMENTWISE: dict[type, Callable[..., None]] = {
    SGD: _sgd,
    Lion: _lion,
    AdamW: _adamw,
    AlgoPerfNAdamW: _adamw,
}
_WITH_MEANS: dict[type, Callable[..., None]] = {
    StableAdamW: _stable_adamw,
    AdamWScale: _adamw_scale,
    Lamb: _lamb,
}
