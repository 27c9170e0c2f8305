"""Keep track of a model that may change after its optimizer is built."""

import io
import itertools
import operator
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from optx.spec.tensors import Tensor
from optx_torch.model import Roles, modules
from optx_torch.parallel import flattened, shards

Place = tuple[Mapping[str, Any], str]
"""A module's dict of parameters, and a key in it. Sharding replaces what is found there."""


class ModelWatch:
    """Finds parameters by where they are, so that it keeps no replaced one alive.

    Attributes:
        model: The model, or `None` in a copy that could not take it along.
        tensors: What rules saw of each parameter, by name.
    """

    def __init__(self, model: nn.Module | None, roles: Roles | None) -> None:
        self.model, self.roles = model, roles
        self.tensors: dict[str, Tensor] = {}
        self.places: dict[str, Place] = {}
        self._contents: list[Mapping[str, Any]] = []
        self._seen: list[int] | None = None
        self._own: set[int] = set()
        self._sharded_modules = 0

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_seen": None, "_own": list(self.parameters(self.places).values())}
        if _can_pickle((self.model, self.roles)):
            return state
        return state | {"model": None, "roles": None, "_contents": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _own=set(map(id, state.get("_own", ()))))

    def parameter(self, name: str) -> torch.Tensor | None:
        holder, key = self.places.get(name, ({}, ""))
        return holder.get(key)

    def parameters(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: p for name in names if (p := self.parameter(name)) is not None}

    def keep(self, p: torch.Tensor, tensor: Tensor) -> None:
        """Know a parameter, which may be from outside the model."""
        self.tensors[tensor.name] = tensor
        self.places.setdefault(tensor.name, ({tensor.name: p}, tensor.name))

    def describe(self) -> dict[torch.Tensor, Tensor]:
        """The model's parameters as they are now."""
        if self.model is not None:
            return flattened.describe_unflattened(self.model, self.roles)
        found = self.parameters(self.tensors).items()
        return {p: replace(self.tensors[name], trainable=p.requires_grad) for name, p in found}

    def has_changed(self) -> bool:
        """Whether any module or parameter is another object than at the last `settle`."""
        return self._identities() != self._seen

    def settle(self, described: Mapping[torch.Tensor, Tensor]) -> None:
        """Take the model as it is now for the one to compare with."""
        self._contents = []
        for prefix, module in self._modules():
            self._contents += [module._modules, module._parameters]
            self.places |= {prefix + key: (module._parameters, key) for key in module._parameters}
        self._seen, self._own = self._identities(), set(map(id, described))
        self._sharded_modules = self._count_sharded_modules()

    def was_in_the_model(self, p: torch.Tensor) -> bool:
        """Any other tensor in a group was added from outside, or is a wrapper's master copy."""
        return id(p) in self._own

    def is_in_a_pass(self, held: Mapping[str, torch.Tensor]) -> bool:
        """Whether the model holds gathered copies or views, as FSDP has it do for a while."""
        is_sharded_as_before = 0 < self._count_sharded_modules() == self._sharded_modules
        return any(
            now is not held[name]
            and self.was_in_the_model(held[name])
            and (
                not isinstance(now, nn.Parameter)
                or (is_sharded_as_before and shards.split_of(now) != shards.split_of(held[name]))
            )
            for name, now in self.parameters(held).items()
        )

    def reshard(self) -> None:
        """Have FSDP2 drop the gathered copies that it would use in the next forward pass."""
        for _, module in self._modules():
            if hasattr(type(module), "unshard"):
                cast(Any, module).reshard()

    def _modules(self) -> Iterable[tuple[str, nn.Module]]:
        return () if self.model is None else modules(self.model)

    def _count_sharded_modules(self) -> int:
        return sum(hasattr(type(module), "unshard") for _, module in self._modules())

    def _identities(self) -> list[int]:
        values = map(operator.methodcaller("values"), self._contents)
        return list(map(id, itertools.chain.from_iterable(values)))


class _PicklerWithoutTensors(pickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, torch.Tensor | torch.optim.Optimizer) else None


def _can_pickle(value: object) -> bool:
    """A model with a lambda or a local class does not, and its optimizer still must."""
    try:
        _PicklerWithoutTensors(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
