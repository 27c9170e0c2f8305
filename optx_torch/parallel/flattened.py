"""FSDP1 and DeepSpeed give an optimizer flat pieces of tensors: refuse what needs them whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn

from optx.spec.algorithms import Algorithm, reach
from optx.spec.errors import OptxError, listing
from optx.spec.plan import assign, decide
from optx.spec.recipe import Recipe
from optx.spec.tensors import Tensor
from optx_torch.model import Roles, describe_for_rules, in_module, modules

FSDP1, DEEPSPEED = "FSDP1", "DeepSpeed"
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
            f"{recipe.clip_norm} would clip each piece by its own norm: pass the processes that "
            f"shard the model as norm_group. {_WAY_OUT}"
        )


def refuse_setting(wrapper: str, setting: str, needs: str) -> NoReturn:
    raise OptxError(
        f"{setting} needs {needs}, but {wrapper} shows the optimizer only flat pieces. {_WAY_OUT}"
    )


def wrapper_of(p: torch.Tensor, shape: tuple[int, ...], in_model: bool) -> str | None:
    """Who has made `p` a flat piece of the tensor of this shape that it stands for, if anyone."""
    if p.ndim != 1 or p.shape == shape:
        return None
    if getattr(p, "_fsdp_flattened", False):
        return FSDP1
    return None if in_model else DEEPSPEED


def is_elsewhere(p: torch.Tensor) -> bool:
    """Whether FSDP1 has left this process none of a parameter. It then expects no state for it."""
    return getattr(p, "_fsdp_flattened", False) and not p.numel()


def _handles(model: nn.Module) -> list[Any]:
    found = (vars(module).get("_handle") for _, module in modules(model))
    return [handle for handle in found if hasattr(handle, "flat_param")]


def _sharding_handles(model: nn.Module) -> list[Any]:
    return [handle for handle in _handles(model) if handle.uses_sharded_strategy]


def describe_unflattened(model: nn.Module, roles: Roles | None) -> dict[torch.Tensor, Tensor]:
    """What rules see of a model, with the shapes that its parameters had before FSDP1."""
    tensors = describe_for_rules(model, roles)
    for flat in (handle.flat_param for handle in _handles(model)):
        for p, info, shape in zip(
            flat._params or (), flat._param_infos, flat._shapes, strict=False
        ):
            if p in tensors and tensors[p].shape != shape:
                whole = replace(tensors[p], shape=tuple(shape))
                own = in_module(whole, info.module, info.param_name, roles or {})
                tensors[p] = replace(own, role=whole.role or own.role)
    return tensors


def fsdp1_group(model: nn.Module) -> Any:
    """FSDP1's group, if it shards all that the model trains and has every process.

    Any other processes could be replicas or pipeline stages, which only the user knows.
    """
    handles = _sharding_handles(model)
    flats = [handle.flat_param for handle in handles]
    sharded = {p for flat in flats for p in flat._params or [flat]}
    is_whole = all(p in sharded for p in model.parameters() if p.requires_grad)
    has_all = all(handle.world_size == torch.distributed.get_world_size() for handle in handles)
    return handles[0].process_group if handles and is_whole and has_all else None


def check_fsdp1(
    recipe: Recipe, model: nn.Module, described: Mapping[torch.Tensor, Tensor], roles: Roles | None
) -> bool:
    """Refuse a recipe that cannot train the tensors that FSDP1 has flattened.

    Returns:
        Whether the model has any that are sharded.
    """
    pairs = [pair for handle in _handles(model) for pair in _pieces(handle, described, roles)]
    if not pairs:
        return False
    flattened = {seen.name for seen, _ in pairs}
    rest = [tensor for tensor in described.values() if tensor.name not in flattened]
    entries = assign(recipe, [original for _, original in pairs] + rest)[: len(pairs)]
    trained = [entry for entry in entries if entry.is_trained]
    for algorithm in dict.fromkeys(entry.algorithm for entry in trained):
        names = [entry.name for entry in trained if entry.algorithm == algorithm]
        refuse_whole_tensor_algorithm(FSDP1, algorithm, names)
    scales = recipe.layer_decay.scales(list(described.values())) if recipe.layer_decay else {}
    changed = []
    for (seen, _), meant in zip(pairs, entries, strict=True):
        entry = decide(recipe, seen)
        if entry and entry.is_trained:
            entry = replace(entry, lr_scale=entry.lr_scale * scales.get(seen.name, 1))
        if entry is None or entry.treatment != meant.treatment:
            changed.append(meant.name)
    if changed:
        raise OptxError(
            f"FSDP1 flattens {listing(changed, 3)} into one parameter with others, and the "
            f"recipe's rules then decide otherwise: pass use_orig_params=True. {_WAY_OUT}"
        )
    return bool(_sharding_handles(model))


def _pieces(
    handle: Any, described: Mapping[torch.Tensor, Tensor], roles: Roles | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """What rules see of each tensor that a handle has flattened, and would see without it."""
    flat = handle.flat_param
    if flat._params is not None:
        if handle.uses_sharded_strategy:
            yield from ((described[p], described[p]) for p in flat._params if p in described)
    elif seen := described.get(flat):
        for name, info, shape in zip(flat._fqns, flat._param_infos, flat._shapes, strict=True):
            whole = replace(seen, name=seen.name.removesuffix("_flat_param") + name)
            whole = replace(whole, shape=tuple(shape))
            yield seen, in_module(whole, info.module, info.param_name, roles or {})
