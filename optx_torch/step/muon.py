"""Muon in batches: its program runs on lists, and matrices of one shape are iterated together."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from optx.spec.algorithms import Muon, newton_schulz
from optx.spec.algorithms.newton_schulz import BATCH_ELEMENTS, SMALL_BATCH
from optx.spec.tensors import Form
from optx_torch.parallel.owners import Owners
from optx_torch.step import lists, orthogonal, precision
from optx_torch.step.buckets import Bucket, Clip, is_host, is_tiny
from optx_torch.step.program import program_of

Matrix = tuple[Bucket, int]
"""A parameter, by its place in a bucket."""


def update(buckets: Iterable[Bucket], clip: Clip, replicas: Any) -> None:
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
        first = matrices[0][0]
        owners = _owners(first, replicas)
        size = _batch_size(first) if owners is None else owners.batch_size()
        for start in range(0, len(matrices), size):
            _update_batch(matrices[start : start + size], clip, owners, turn + start)
        turn += len(matrices)


def _muon(bucket: Bucket) -> Muon:
    assert isinstance(bucket.algorithm, Muon)
    return bucket.algorithm


def _form(bucket: Bucket) -> Form:
    return _muon(bucket)._reading(bucket.form)


def _owners(bucket: Bucket, replicas: Any) -> Owners | None:
    """The processes that share the work. A stack that is split between its matrices needs none."""
    like = bucket.params[0]
    if bucket.split is None:
        return None if replicas is None else Owners.of_replicas(like, replicas)
    stack_axes = 0 if _form(bucket) == "convolution" else like.ndim - 2
    axes = [placement.dim for placement in bucket.split[1] if not placement.is_replicate()]
    return None if axes and max(axes) < stack_axes else Owners.of_shards(like)


def _batch_size(bucket: Bucket) -> int:
    elements = BATCH_ELEMENTS
    if is_host(bucket.device):
        # bfloat16 products are quick enough for the cost of each call to show.
        elements = SMALL_BATCH * (4 if orthogonal.has_bfloat16(bucket.device) else 1)
    return max(1, elements // max(bucket.params[0].numel(), 1))


def _update_batch(matrices: Sequence[Matrix], clip: Clip, owners: Owners | None, turn: int) -> None:
    first = matrices[0][0]
    like, iteration = first.params[0], _muon(first)._iteration()
    _, rows, cols = newton_schulz.matrices(like.shape, _form(first))
    # Shards that are offloaded to the CPU are iterated where they are sent.
    device = first.device if owners is None else owners.device
    products = orthogonal.product_dtype(first.dtype, device, iteration, min(rows, cols))
    clip = first.placed(clip)

    def orthogonalize(stack: torch.Tensor) -> torch.Tensor:
        return orthogonal.orthogonalize(stack, iteration, _form(first), products)

    is_one_bucket = matrices[-1][0] is first
    is_stacked = owners is None and is_one_bucket and is_tiny(first, like.numel(), len(matrices))
    with contextlib.ExitStack() as write_back:
        paused, us = [], list[torch.Tensor]()
        for _, run in itertools.groupby(matrices, key=lambda matrix: id(matrix[0])):
            (bucket, *_), indices = zip(*run, strict=True)
            part = bucket.take(indices, is_stacked=is_stacked)
            arrays, program = write_back.enter_context(precision.widened(part)), program_of(part)
            numbers = program.numbers(part, _muon(part)._factor_for(like.shape, part.form))
            paused.append((lists.run(part, program, numbers, arrays, clip), len(indices)))
            us += next(paused[-1][0])
        if owners is not None:
            results = iter(owners.run(orthogonalize, us, turn, products))
        elif is_stacked:
            results = map(orthogonalize, us)
        else:
            us = [torch.stack(us) if len(us) > 1 else us[0][None]]  # This frees the temporaries.
            results = iter(orthogonalize(us.pop()).unbind())
        for running, count in paused:
            with contextlib.suppress(StopIteration):
                running.send(list(itertools.islice(results, count)))
