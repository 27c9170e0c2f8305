"""Read a torch model's parameters as logical tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.tensors import ROLES, Tensor, names_a_convolution, role_by_class_name

Roles: TypeAlias = Mapping[type[nn.Module], str]

_ROLE_BY_TYPE = {
    "kernel": (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "scale": (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase),
}
_ROLE_BY_ATTRIBUTE = {
    "in_features": "kernel",
    "kernel_size": "kernel",
    "num_embeddings": "embedding",
}
_CONVOLUTION = "convolution"
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_GAIN = "the gain of a weight norm"
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def describe(model: nn.Module, roles: Roles | None = None) -> dict[torch.Tensor, Tensor]:
    """Each parameter once, in the model's order.

    A tied weight keeps its first name. It is an embedding if it is one under any of its names,
    since Flax has it only as that.
    """
    if not isinstance(model, nn.Module):
        raise checks.refuse("model", model, "a torch.nn.Module, since rules read its names")
    roles, known = roles or {}, (*ROLES, _CONVOLUTION)
    if not all(isinstance(cls, type) and role in known for cls, role in roles.items()):
        raise checks.refuse("roles", roles, f"a dict from module classes to one of {known}")
    tensors: dict[torch.Tensor, Tensor] = {}
    for name, parameter, module, key in _parameters(model):
        if first := tensors.get(parameter):
            is_embedding = role_of(module, key, roles) == "embedding"
            tensors[parameter] = replace(
                first,
                role="embedding" if is_embedding else first.role,
                aliases=(*first.aliases, name),
                has_embedding_name=first.has_embedding_name
                or (first.role == "embedding" and not first.aliases),
            )
        else:
            tensors[parameter] = in_module(bare(name, parameter), module, key, roles)
    return tensors


def in_module(tensor: Tensor, module: nn.Module, key: str, roles: Roles) -> Tensor:
    """A tensor, with what its module tells of it."""
    if key == _GAIN:
        return replace(tensor, role="scale")
    return replace(
        tensor,
        role=role_of(module, key, roles),
        fan_in_first=len(tensor.shape) == 2 and _is_conv1d(module),
        is_convolution=len(tensor.shape) > 2 and _is_convolution(module, roles),
        is_transposed=len(tensor.shape) > 2 and getattr(module, "transposed", None) is True,
    )


def describe_for_rules(model: nn.Module, roles: Roles | None) -> dict[torch.Tensor, Tensor]:
    """As `describe`, but weight norm's gain is the vector that it is in Flax.

    torch pads its shape with ones, which would make it a matrix to `Ndim`.
    """
    tensors = describe(model, roles)
    for _, parameter, _, key in _parameters(model):
        if key == _GAIN and parameter.ndim:
            tensors[parameter] = replace(tensors[parameter], shape=(parameter.numel(),))
    return tensors


def bare(name: str, parameter: torch.Tensor) -> Tensor:
    """A parameter whose module is not known."""
    if nn.parameter.is_lazy(parameter):
        raise OptxError(f"{name} has no shape yet: run the lazy model once first")
    # DeepSpeed's ZeRO-3 empties a parameter, and keeps its shape beside it.
    shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
    return Tensor(name, shape, dtype_name(parameter.dtype), trainable=parameter.requires_grad)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor, nn.Module, str]]:
    """Each name and parameter, with the module and the attribute that it stands for."""
    owners: dict[nn.Module, tuple[nn.Module, str]] = {}
    for prefix, module in modules(model):
        if parametrize.is_parametrized(module):
            lists = module.get_submodule("parametrizations").named_children()
            owners |= {own: (module, key) for key, own in lists}
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if module not in owners:
                yield prefix + key, parameter, module, _before_hooks(module, key)
                continue
            owner, attribute = owners[module]
            if isinstance(next(module.children()), parametrizations._WeightNorm):
                attribute = _GAIN if key == "original0" else attribute
            elif key != "original":  # One of several factors, of which nothing is known.
                attribute = key
            yield prefix + key, parameter, owner, attribute


def _before_hooks(module: nn.Module, key: str) -> str:
    """The older `weight_norm` and `spectral_norm`, and pruning, rename what they compute from."""
    stem, _, suffix = key.rpartition("_")
    if suffix in ("g", "v", "orig") and isinstance(vars(module).get(stem), torch.Tensor):
        return _GAIN if suffix == "g" else stem
    return key


def modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its parameters' names, which leaves wrappers out."""
    yield prefix, module
    for key, child in module._modules.items():
        if child is not None:
            wraps = key in _WRAPPED or (key == "module" and isinstance(module, _PARALLEL))
            yield from modules(child, prefix if wraps else f"{prefix}{key}.")


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which is no convolution and stores its weight as (in, out)."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _is_convolution(module: nn.Module, roles: Roles) -> bool:
    classes = type(module).__mro__
    if any(roles.get(cls) == _CONVOLUTION for cls in classes):
        return True
    return hasattr(module, "kernel_size") or names_a_convolution(classes)


def role_of(module: nn.Module, key: str, roles: Roles) -> str | None:
    if isinstance(module, nn.MultiheadAttention) and "_proj_" in key:
        return "kernel" if key.endswith("weight") else "bias"
    if key != "weight":
        return key if key in (*ROLES, "bias") else None
    classes = type(module).__mro__
    if given := next((roles[cls] for cls in classes if cls in roles), None):
        return "kernel" if given == _CONVOLUTION else given
    by_type = (role for role, types in _ROLE_BY_TYPE.items() if isinstance(module, types))
    by_attribute = (role for name, role in _ROLE_BY_ATTRIBUTE.items() if hasattr(module, name))
    role = next(by_type, None) or role_by_class_name(classes)
    return role or (next(by_attribute, None) if _has_a_matrix(module) else None)


def _has_a_matrix(module: nn.Module) -> bool:
    """A norm may have `in_features` too."""
    weight = module._parameters.get("weight")
    return weight is None or len(getattr(weight, "ds_shape", weight.shape)) > 1
