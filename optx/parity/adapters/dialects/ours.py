"""`optx_torch`'s optimizer, which runs every registered algorithm."""

import copy
import functools
from dataclasses import replace
from typing import Any

import torch

import optx_torch
from optx import schedules
from optx.parity.adapters.dialects.base import Dialect, Group, State
from optx.spec.algorithms import Algorithm
from optx.spec.algorithms.base import Shape
from optx.spec.recipe import Group as RecipeGroup
from optx.spec.recipe import Recipe
from optx.spec.tensors import Form
from optx_torch.checkpoint import UPDATES_KEY
from optx_torch.groups import VERSION_KEY, from_settings, names_of, to_settings
from optx_torch.state import stored_slots


class Ours(Dialect):
    def read_algorithm(self) -> Algorithm:
        return from_settings(self.group)

    def peak_rate(self) -> float:
        return float(self.group["peak_lr"])

    def age(self, count: int) -> int:
        return max(0, count - int(self.group.get("start_step", 0)))

    def count(self, state: State, shape: Shape) -> int | None:
        start, age = int(self.group.get("start_step", 0)), int(state.get("step", 0))
        made = self.optimizer._clock.updates if self.optimizer else self.group.get(UPDATES_KEY, 0)
        return start + age if age > 0 else min(start, int(made))

    def for_tensor(self, p: torch.Tensor) -> Dialect:
        form = self.optimizer._members.form(self._names[p])
        own = copy.copy(self)
        own.tensor_form = form
        return own

    @functools.cached_property
    def _names(self) -> dict[torch.Tensor, str]:
        return dict(zip(self.group["params"], names_of(self.group), strict=True))

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        slots = stored_slots(self.optimizer.recipe, self.algorithm, p)
        return {name: stored.dtype for name, stored in slots.items()}

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        return {"step": self.age(count)}

    def unstarted_state(self) -> dict[str, Any]:
        return {"step": 0}

    def step(self, p: torch.Tensor, state: dict[str, Any], count: int, **settings: Any) -> None:
        """A new optimizer stands in, so that it neither clips nor follows a schedule."""
        if self.age(count + 1):
            group = self.group | settings
            rule = RecipeGroup(self.algorithm, cautious_decay=group.get("cautious_decay", False))
            holder = torch.nn.ParameterDict({"probe": p})
            optimizer, _ = optx_torch.build(Recipe([rule], schedules.constant(1.0)), holder)
            kept = ("lr", "peak_lr", "weight_decay", "cautious_decay")
            optimizer.param_groups[0].update({key: group[key] for key in kept if key in group})
            optimizer.state[p], optimizer._surroundings.is_checked = state, True
            tensors = optimizer._members.watch.tensors
            tensors["probe"] = replace(
                tensors["probe"],
                is_convolution=self.tensor_form == "convolution",
                fan_in_first=self.tensor_form == "inputs first",
            )
            optimizer.step()


def reference(algorithm: Algorithm, form: Form) -> Ours:
    """Our own mathematics for an algorithm, at a rate of 1 and without decay."""
    own = Ours(to_settings(algorithm) | {"lr": 1.0, "peak_lr": 1.0, "weight_decay": 0.0}, None)
    own.tensor_form = form
    return own


def recognise(group: Group, optimizer: Any) -> Dialect | None:
    return Ours(group, optimizer) if VERSION_KEY in group else None
