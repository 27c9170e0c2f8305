"""Keep track of a model that may change after its optimizer is built."""

import itertools
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from optx.spec.errors import OptxError, listing
from optx.spec.plan import decide
from optx.spec.recipe import Recipe
from optx.spec.tensors import Tensor
from optx_torch.model import Roles, describe_for_rules, modules

Place = tuple[Mapping[str, Any], str]
"""A module's dict of parameters, and a key in it. Sharding replaces what is found there."""


class ModelWatch:
    """Finds parameters by where they are, so that it keeps no replaced one alive.

    Attributes:
        tensors: What rules saw when the optimizer was built, by name.
        waiting: The names of those that did not require gradients, and that may yet.
        frozen: The names of those that the recipe freezes.
    """

    def __init__(self, model: nn.Module | None = None, roles: Roles | None = None) -> None:
        self._model, self._roles = model, roles
        described = {} if model is None else describe_for_rules(model, roles)
        self.tensors = {tensor.name: tensor for tensor in described.values()}
        self.shapes = {tensor.name: p.shape for p, tensor in described.items()}
        self.waiting: list[str] = []
        self.frozen: list[str] = []
        self._places: dict[str, Place] = {}
        self._contents: list[Mapping[str, Any]] = []
        self._seen: list[int] | None = None
        self._once_in_the_model = set(map(id, described))
        self._replaced: list[str] = []
        self._newcomers: list[str] = []
        self._announced: set[str] = set()
        self._find_places()

    @classmethod
    def of_version_1(
        cls, tensors: Mapping[torch.Tensor, Tensor], frozen: Iterable[torch.Tensor]
    ) -> "ModelWatch":
        """From what a pickled optimizer of the first release knew."""
        watch = cls()
        for p, tensor in tensors.items():
            watch.tensors[tensor.name], watch.shapes[tensor.name] = tensor, p.shape
            watch.keep(tensor.name, p)
        for tensor in filter(None, map(tensors.get, frozen)):
            (watch.frozen if tensor.trainable else watch.waiting).append(tensor.name)
        return watch

    def __getstate__(self) -> dict[str, Any]:
        # Not the model, which may not pickle. A copy still shares places with the model's copy.
        return vars(self) | {"_model": None, "_roles": None, "_contents": [], "_seen": None}

    def _find_places(self) -> None:
        self._contents = []
        for prefix, module in () if self._model is None else modules(self._model):
            self._contents += [module._modules, module._parameters]
            self._places |= {prefix + key: (module._parameters, key) for key in module._parameters}

    def keep(self, name: str, p: torch.Tensor) -> None:
        """Know a parameter from outside the model."""
        self._places.setdefault(name, ({name: p}, name))

    def parameter(self, name: str) -> torch.Tensor | None:
        holder, key = self._places.get(name, ({}, ""))
        return holder.get(key)

    def parameters(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: p for name in names if (p := self.parameter(name)) is not None}

    def described_now(self) -> dict[torch.Tensor, Tensor]:
        return {} if self._model is None else describe_for_rules(self._model, self._roles)

    def look_again(self) -> None:
        self._seen = None

    def has_changed(self) -> bool:
        """Whether any module or parameter is another object than at the last call."""
        if self._identities() == self._seen:
            return False
        self._find_places()
        self._seen = self._identities()
        return True

    def _identities(self) -> list[int]:
        values = map(operator.methodcaller("values"), self._contents)
        return list(map(id, itertools.chain.from_iterable(values)))

    def compare(
        self, recipe: Recipe, held: Mapping[str, torch.Tensor], ever_held: Collection[str]
    ) -> None:
        """Note the parameters that only the model has, and those that only the optimizer has."""
        if self._model is None:
            return
        now = self.described_now()
        present = set(map(id, now))
        # A tensor that was never in the model is a wrapper's master copy, and stands for its name.
        self._replaced = [
            name
            for name, p in held.items()
            if id(p) in self._once_in_the_model and id(p) not in present
        ]
        self._once_in_the_model = present | {id(held[name]) for name in self._replaced}
        known = {*held.values(), *self.parameters(self.waiting + self.frozen).values()}
        self._newcomers = [
            tensor.name
            for p, tensor in now.items()
            if p not in known
            and (tensor.name not in ever_held or tensor.name in self._replaced)
            and not _is_frozen(recipe, tensor)
        ]

    def report_newcomers(self) -> None:
        """Say so if a parameter gets gradients and the optimizer does not have it."""
        names = [name for name, p in self.parameters(self._newcomers).items() if p.grad is not None]
        if names and self._replaced:
            raise OptxError(
                f"{listing(self._replaced)} left the model after the optimizer was built, and "
                f"the new {listing(names)} would never be updated: build the optimizer after "
                "changing the model, or pass the new parameters to add_param_group"
            )
        if not self._announced.issuperset(names):
            self._announced.update(names)
            warnings.warn(
                f"{listing(names)} joined the model after the optimizer was built, so it does not "
                "train them: pass them to add_param_group",
                stacklevel=2,
            )


def _is_frozen(recipe: Recipe, tensor: Tensor) -> bool:
    entry = decide(recipe, tensor)
    return tensor.trainable and entry is not None and not entry.is_trained
