"""FSDP1 and DeepSpeed give an optimizer flat pieces of tensors: refuse what needs them whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optx.spec.algorithms import Algorithm, reach
from optx.spec.errors import OptxError, listing
from optx.spec.plan import assign, decide
from optx.spec.recipe import Recipe
from optx.spec.tensors import Tensor
from optx_torch.model import Roles, modules, role_of

_WAY_OUT = "FSDP2 (torch.distributed.fsdp.fully_shard) has no such limit"


def refuse_whole_tensor_algorithm(wrapper: str, algorithm: Algorithm, names: Sequence[str]) -> None:
    if reach(algorithm) != "elements":
        raise OptxError(
            f"{wrapper} flattens {listing(names, 3)}, but {type(algorithm).__name__} needs each "
            f"tensor whole. {_WAY_OUT}"
        )


def refuse_clipping(wrapper: str, recipe: Recipe) -> None:
    if recipe.clip_norm is not None:
        raise OptxError(
            f"under {wrapper} each process has flat pieces of the gradients, so clip_norm="
            f"{recipe.clip_norm} would clip each piece by its own norm: take it out of the recipe "
            f"and use the wrapper's clipping. {_WAY_OUT}"
        )


def wrapper_of(p: torch.Tensor, built_with: torch.Size | None, in_model: bool) -> str | None:
    """Who has flattened a parameter since the optimizer was built, if anyone."""
    if built_with is None or p.ndim != 1 or p.shape == built_with:
        return None
    if getattr(p, "_fsdp_flattened", False):
        return "FSDP1"
    return None if in_model and len(built_with) == 1 else "a wrapper such as DeepSpeed"


def check_fsdp1(
    recipe: Recipe, model: nn.Module, described: Mapping[torch.Tensor, Tensor], roles: Roles | None
) -> bool:
    """Refuse a recipe that would decide otherwise on the tensors that FSDP1 has flattened.

    Returns:
        Whether the model has any that are sharded.
    """
    found: list[Any] = [vars(module).get("_handle") for _, module in modules(model)]
    handles = [handle for handle in found if hasattr(handle, "flat_param")]
    pairs = [pair for h in handles for pair in _originals(h.flat_param, described, roles)]
    pairs = [(flat, original) for flat, original in pairs if flat != original]
    if pairs:
        flattened = {flat.name for flat, _ in pairs}
        rest = [tensor for tensor in described.values() if tensor.name not in flattened]
        entries = assign(recipe, [original for _, original in pairs] + rest)[: len(pairs)]
        for algorithm in dict.fromkeys(entry.algorithm for entry in entries):
            names = [entry.name for entry in entries if entry.algorithm == algorithm]
            refuse_whole_tensor_algorithm("FSDP1", algorithm, names)
        scales = recipe.layer_decay.scales(list(described.values())) if recipe.layer_decay else {}
        changed = []
        for (flat, _), meant in zip(pairs, entries, strict=True):
            entry = decide(recipe, flat)
            if entry and entry.is_trained:
                entry = replace(entry, lr_scale=entry.lr_scale * scales.get(flat.name, 1))
            if entry is None or entry.treatment != meant.treatment:
                changed.append(meant.name)
        if changed:
            raise OptxError(
                f"FSDP1 flattens {listing(changed, 3)}, and the recipe's rules then decide "
                "otherwise: Ndim sees one dimension, and names need use_orig_params=True. "
                + _WAY_OUT
            )
    return any(handle.uses_sharded_strategy for handle in handles)


def _originals(
    flat: Any, described: Mapping[torch.Tensor, Tensor], roles: Roles | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """What rules see of each tensor in a `FlatParameter`, and what they would see without it."""
    for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        if flat._params is not None:
            seen = described[flat._params[index]]
            yield seen, replace(seen, shape=tuple(shape))
        else:
            seen = described[flat]
            name = seen.name.removesuffix("_flat_param") + flat._fqns[index]
            role = role_of(info.module, info.param_name, roles or {})
            yield seen, replace(seen, name=name, shape=tuple(shape), role=role)
