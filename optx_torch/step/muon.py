"""Muon's fast path in torch: matrices of one shape are orthogonalised together."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from optx.spec.algorithms import Muon, newton_schulz
from optx.spec.algorithms.newton_schulz import BATCH_ELEMENTS, SMALL_BATCH
from optx.spec.tensors import Form
from optx_torch.parallel import owners
from optx_torch.step import foreach, orthogonal
from optx_torch.step.buckets import PARAMETER, TINY, Arrays, Bucket, Clip
from optx_torch.step.widening import as_one_stack, in_working_dtype

Matrix = tuple[Bucket, int]
"""A parameter, by its place in a bucket."""

_torch: Any = torch


def update(buckets: Iterable[Bucket], clip: Clip) -> None:
    """Batches reach across buckets, since layer-wise decay gives each layer a group of its own."""
    alike: dict[tuple[object, ...], list[Matrix]] = {}
    for bucket in buckets:
        like, iteration = bucket.params[0], _muon(bucket)._iteration()
        alone = id(bucket) if bucket.overlaps else None
        layout = like.shape, _form(bucket), bucket.split
        kind = layout, bucket.dtype, bucket.device, iteration, alone
        alike.setdefault(kind, []).extend((bucket, i) for i in range(len(bucket.params)))
    turn = 0
    for matrices in alike.values():
        size = _batch_size(matrices[0][0])
        for first in range(0, len(matrices), size):
            _update_batch(matrices[first : first + size], clip, turn + first)
        turn += len(matrices)


def _muon(bucket: Bucket) -> Muon:
    assert isinstance(bucket.algorithm, Muon)
    return bucket.algorithm


def _form(bucket: Bucket) -> Form:
    return _muon(bucket)._reading(bucket.form)


def _factor(bucket: Bucket) -> float:
    return _muon(bucket)._factor_for(bucket.params[0].shape, bucket.form)


def _needs_owners(bucket: Bucket) -> bool:
    """Whether shards cut through matrices. A stack that is split between its matrices is not."""
    if bucket.split is None:
        return False
    stack_axes = 0 if _form(bucket) == "convolution" else bucket.params[0].ndim - 2
    axes = [placement.dim for placement in bucket.split[1] if not placement.is_replicate()]
    return not axes or max(axes) >= stack_axes


def _batch_size(bucket: Bucket) -> int:
    like = bucket.params[0]
    if _needs_owners(bucket):
        return owners.batch_size(like)
    elements = BATCH_ELEMENTS
    if bucket.on_host:
        # bfloat16 products are quick enough for the cost of each call to show.
        elements = SMALL_BATCH * (4 if orthogonal.has_bfloat16(bucket.device) else 1)
    return max(1, elements // max(like.numel(), 1))


def _update_batch(matrices: Sequence[Matrix], clip: Clip, turn: int) -> None:
    first = matrices[0][0]
    like, iteration = first.params[0], _muon(first)._iteration()
    _, rows, cols = newton_schulz.matrices(like.shape, _form(first))
    products = orthogonal.product_dtype(first.dtype, first.device, iteration, min(rows, cols))
    clip = None if clip is None else clip.to(first.device, first.dtype)

    def orthogonalize(batch: torch.Tensor) -> torch.Tensor:
        # Shards are padded, so the sizes are the batch's own.
        count, *sides = newton_schulz.matrices(batch.shape[1:], _form(first))
        u = batch.reshape(len(batch) * count, *sides).to(products)
        x = orthogonal.iterate(u.mT if rows > cols else u, iteration, may_write=True)
        x = (x.mT if rows > cols else x).to(batch.dtype, memory_format=torch.contiguous_format)
        return x.reshape(batch.shape).contiguous()

    is_tiny = first.on_host and first.split is None and like.numel() <= TINY
    if is_tiny and len(matrices) > 1 and matrices[-1][0] is first:
        own = first.part(slice(matrices[0][1], matrices[-1][1] + 1))
        with as_one_stack(first, own) as arrays:
            (u,) = _advance(first, arrays, clip)
            foreach.descend(first, arrays[PARAMETER], [orthogonalize(u)], _factor(first))
        return
    with contextlib.ExitStack() as write_back:
        parts, us = [], list[torch.Tensor]()
        for _, run in itertools.groupby(matrices, key=lambda matrix: id(matrix[0])):
            (bucket, start), *more = run
            own = bucket.part(slice(start, start + 1 + len(more)))
            arrays = write_back.enter_context(in_working_dtype(bucket, own))
            parts.append((bucket, arrays[PARAMETER]))
            us += _advance(bucket, arrays, clip)
        if not _needs_owners(first):
            batch = torch.stack(us) if len(us) > 1 else us[0][None]
            del us
            results = iter(orthogonalize(batch).unbind())
        else:
            # They travel in the dtype of the products, which on an accelerator is half the size.
            results = iter(owners.on_owners(orthogonalize, us, like, turn, products))
        for bucket, params in parts:
            directions = list(itertools.islice(results, len(params)))
            foreach.descend(bucket, params, directions, _factor(bucket))


def _advance(bucket: Bucket, arrays: Arrays, clip: Clip) -> foreach.Tensors:
    """Update the momentum, and return the matrices to orthogonalise, as `Muon._momentum` does."""
    muon, h, grads = _muon(bucket), bucket.h, foreach.gradients(bucket, arrays, clip)
    beta, is_sum = h.momentum, muon.form == "sum"
    momenta, weight = (arrays["momentum_sum"], 1.0) if is_sum else (arrays["momentum"], 1 - beta)
    foreach.accumulate(momenta, beta, grads, weight)
    correction = h.bias_correction["momentum"] if muon.form == "optax" else 1.0
    if not muon.nesterov:
        return momenta if correction == 1 else _torch._foreach_div(momenta, correction)
    if muon.form == "optax":
        ahead, scale = foreach.look_ahead(momenta, beta, grads, correction)
    else:
        ahead, scale = foreach.mix(momenta, beta, grads, weight)
    foreach.multiply(ahead, scale)  # The guard on the norm makes the size matter.
    return ahead
