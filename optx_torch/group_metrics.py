"""Measure each group's gradients, weights and update, for `build(group_metrics=True)`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optx.spec.recipe import GROUP_METRICS, Recipe, trained_groups
from optx_torch.parallel import ranks, shards
from optx_torch.step.buckets import Tensors, working_dtype
from optx_torch.step.reductions import norms


@contextlib.contextmanager
def measured(
    recipe: Recipe, positions: Mapping[torch.Tensor, int], like: torch.Tensor, stages: Any
) -> Iterator[dict[str, torch.Tensor]]:
    """Give a dict that is filled with the figures of the step that the block takes.

    Args:
        recipe: The recipe.
        positions: For each parameter to measure, the position of its group in the recipe.
        like: A parameter whose device the figures get, and whose dtype tells theirs.
        stages: The process group that holds the rest of the model, if any.
    """
    alike: dict[tuple[Any, ...], Tensors] = defaultdict(list)
    for p, position in positions.items():
        alike[position, shards.split_of(p), p.device, p.dtype].append(p)
    before = []
    for params in alike.values():
        grads = [shards.local(p.grad, p) for p in params if p.grad is not None]
        before.append((_squares(grads, params[0]), [shards.local(p, p).clone() for p in params]))

    found: dict[str, torch.Tensor] = {}
    yield found

    totals = torch.zeros(len(recipe.groups), 3, dtype=working_dtype(like), device=like.device)
    for ((position, split, *_), params), (grad_squares, old) in zip(
        alike.items(), before, strict=True
    ):
        new = [shards.local(p, p) for p in params]
        torch._foreach_sub_(old, new)
        own = torch.stack([grad_squares, _squares(new, params[0]), _squares(old, params[0])])
        totals[position] += shards.total(own, split).to(totals)
    if stages is not None:
        totals = ranks.sum_over_stages(totals, like, stages).to(totals)
    for position, name in trained_groups(recipe).items():
        grad_norm, size, move = totals[position].sqrt()
        figures = grad_norm, size, torch.where(move == 0, 0, move / size)
        found |= {f"{name}/{key}": x for key, x in zip(GROUP_METRICS, figures, strict=True)}


def _squares(xs: Tensors, like: torch.Tensor) -> torch.Tensor:
    if not xs:
        return torch.zeros((), dtype=working_dtype(like), device=like.device)
    return norms(xs).square().sum()
