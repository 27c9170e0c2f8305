"""A torch model without weights that holds a Flax tree's logical tensors, to verify a recipe on."""

from collections.abc import Iterable

import torch
from torch import nn

from optx.spec.tensors import Tensor


class _Linear(nn.Module):
    """The name of a module's class tells the role of its `weight`."""


class _Embedding(nn.Module):
    pass


class _LayerNorm(nn.Module):
    pass


class _Convolution(nn.Module):
    pass


class Conv1D(nn.Module):
    """GPT-2's name for a linear layer that stores its weight as (in, out)."""


_BY_FORM = {"convolution": _Convolution, "inputs first": Conv1D}
_MODULES = {"kernel": _Linear, "embedding": _Embedding, "scale": _LayerNorm}


def torch_twin(tensors: Iterable[Tensor]) -> nn.Module:
    by_path = {tuple(tensor.name.split(".")): tensor for tensor in tensors}

    def module_at(path: tuple[str, ...]) -> nn.Module:
        weight = by_path.get((*path, "weight"))
        if weight is None:
            return nn.Module()
        return (_BY_FORM.get(weight.form) or _MODULES.get(weight.role or "", nn.Module))()

    modules = {(): module_at(())}
    for (*path, key), tensor in by_path.items():
        parent: nn.Module = modules[()]
        for depth in range(1, len(path) + 1):
            own = tuple(path[:depth])
            # Past torch's own checks, since Flax allows names such as `train` and `type`.
            parent._modules[own[-1]] = modules.setdefault(own, module_at(own))  # type: ignore[arg-type]
            parent = modules[own]  # type: ignore[index]
        empty = torch.empty(tensor.shape, device="meta")
        parent._parameters[key] = nn.Parameter(empty, requires_grad=tensor.trainable)
    return modules[()]
