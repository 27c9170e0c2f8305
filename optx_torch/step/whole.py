"""Update whole tensors, for an algorithm that needs their shapes or their axes.

If it can be recorded for a shape, its program runs on lists. If not, its function is called on the
tensors themselves, and may do with them whatever torch allows.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from optx.spec.algorithms import running
from optx.spec.algorithms.recording import GRADIENT, PARAMETER, Record
from optx_torch.parallel import shards
from optx_torch.step import lists, precision
from optx_torch.step.buckets import Bucket, Clip, batches
from optx_torch.step.ops import TorchOps
from optx_torch.step.program import rearranged, record_of


def update(buckets: Iterable[Bucket], clip: Clip) -> None:
    """Each bucket has one shape. Those whose records and settings are equal are joined."""
    alike: dict[Any, list[Bucket]] = {}
    for bucket in buckets:
        record = record_of(bucket, tuple(bucket.params[0].shape))
        if bucket.split is not None:
            _update_gathered(bucket, record, clip)
        elif record is None or bucket.overlaps or bucket.on_host:
            _update(bucket, record, clip)
        else:
            dtypes = tuple(xs[0].dtype for xs in bucket.arrays.values())
            kind = record, repr(vars(bucket.h)), bucket.device, dtypes
            alike.setdefault(kind, []).append(bucket)
    for (record, *_), own in alike.items():
        arrays = {name: [x for b in own for x in b.arrays[name]] for name in own[0].arrays}
        _update(replace(own[0], params=arrays[PARAMETER], arrays=arrays), record, clip)


def _update_gathered(bucket: Bucket, record: Record | None, clip: Clip) -> None:
    """It may look at any element, so every process works on the whole tensor."""
    for row in zip(*bucket.arrays.values(), strict=True):
        own = dict(zip(bucket.arrays, row, strict=True))
        whole = {name: [shards.full_tensor(x).clone()] for name, x in own.items()}
        _update(replace(bucket, split=None, params=whole[PARAMETER], arrays=whole), record, clip)
        for name in own.keys() - {GRADIENT}:
            own[name].copy_(shards.copy_like(whole[name][0], own[name]))


def _update(bucket: Bucket, record: Record | None, clip: Clip) -> None:
    if record is None:
        for batch in batches(bucket):
            _call_function(batch, bucket.placed(clip))
        return
    program = rearranged(record)
    numbers = program.numbers(bucket)
    for batch in batches(bucket):
        lists.update(batch, program, numbers, bucket.placed(clip))


def _call_function(batch: Bucket, clip: Clip) -> None:
    """A stack goes through one call under `vmap`, as a stack's layers do in JAX."""
    ops = TorchOps(batch.form, dtype=batch.dtype, device=batch.device)
    h = running.as_numbers(batch.h)

    def rule(
        g: torch.Tensor, state: dict[str, torch.Tensor], p: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        return running.run(batch.algorithm, ops, g, state, p, h)

    with precision.widened(batch) as arrays:
        for index, (p, g) in enumerate(zip(arrays[PARAMETER], arrays[GRADIENT], strict=True)):
            state = {name: arrays[name][index] for name, _ in batch.slots}
            call = torch.vmap(rule) if batch.is_stacked else rule
            change, new = call(g if clip is None else g * clip, state, p)
            new = {name: x for name, x in new.items() if x is not state[name]}
            # A result may be an old array, or a view of one, that is about to be overwritten.
            old = {x.untyped_storage() for x in (p, *state.values())}
            change, *results = [
                x.clone() if x.untyped_storage() in old else x for x in (change, *new.values())
            ]
            p.add_(change)
            for name, x in zip(new, results, strict=True):
                state[name].copy_(x)
