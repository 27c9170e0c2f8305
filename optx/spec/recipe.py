"""`Recipe`: everything about a run's optimizer, as plain data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from optx.spec import checks
from optx.spec.algorithms import ALGORITHMS, Algorithm
from optx.spec.errors import OptxError
from optx.spec.schedule import Schedule
from optx.spec.selectors import EVERYTHING, Selector, selector
from optx.spec.tensors import is_half, working_dtype

STATE_DTYPES = ("float64", "float32", "bfloat16", "float16")


@checks.checked_keywords
@dataclass(frozen=True)
class Group:
    """An algorithm and the parameters it takes. The first group that matches one gets it.

    Attributes:
        algorithm: `AdamW`, `StableAdamW`, `AdamWScale`, `Muon` or `Frozen`.
        where: The parameters to take.
        weight_decay: λ, for those of them that the recipe's `decay` selects.
        lr_scale: Multiplies the recipe's schedule, and so its peak too.
        required: Whether it is an error if the group takes no parameter.
    """

    algorithm: Algorithm
    _: KW_ONLY
    where: Selector = EVERYTHING
    weight_decay: float = 0.0
    lr_scale: float = 1.0
    required: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            wanted = f"one of {', '.join(name + '()' for name in ALGORITHMS)}"
            raise checks.refuse("algorithm", self.algorithm, wanted)
        checks.settle(self, where=selector, required=checks.flag)
        checks.settle(self, weight_decay=checks.non_negative, lr_scale=checks.non_negative)


def dtype_name(name: str, value: Any) -> str:
    """A float dtype's name, from a string or from any framework's dtype."""
    spelt = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    return checks.choice(name, spelt, STATE_DTYPES)


@checks.checked_keywords
@dataclass(frozen=True)
class Recipe:
    """A training set-up that JAX and torch carry out alike.

    Attributes:
        groups: Who gets which algorithm. Every trainable parameter must find a group.
        schedule: The learning rate, from `optx.schedules`.
        decay: The parameters that get their group's weight decay.
        clip_norm: The limit of the gradients' global norm `n`, or `None` for no clipping.
        clip_eps: Gradients are scaled by `min(1, clip_norm / (n + clip_eps))`.
            torch has 1e-6 and Optax has 0.
        kahan: Whether 16-bit parameters keep what rounding takes from each update.
        state_dtype: The dtype of moments and Kahan residues. `None` means float32, or float64
            for float64 parameters.
        notes: Oddities that a user of the recipe should know.
    """

    groups: Sequence[Group]
    schedule: Schedule
    _: KW_ONLY
    decay: Selector = EVERYTHING
    clip_norm: float | None = None
    clip_eps: float = 1e-6
    kahan: bool = False
    state_dtype: str | None = None
    notes: Sequence[str] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not self.groups or not _is_list_of(self.groups, Group):
            raise checks.refuse("groups", self.groups, "a list of one or more Group")
        if not isinstance(self.schedule, Schedule):
            wanted = "one of optx.schedules (constant for a number, from_values for any curve)"
            raise checks.refuse("schedule", self.schedule, wanted)
        if not _is_list_of(self.notes, str):
            raise checks.refuse("notes", self.notes, "a list of strings")
        checks.settle(
            self,
            groups=lambda _, groups: tuple(groups),
            notes=lambda _, notes: tuple(notes),
            decay=selector,
            clip_norm=checks.optional(checks.positive),
            clip_eps=checks.non_negative,
            kahan=checks.flag,
            state_dtype=checks.optional(dtype_name),
        )
        for group in self.groups:
            if group.algorithm.decays_by_schedule and not self.schedule.peak * group.lr_scale:
                raise OptxError(
                    "decay_by='schedule' divides by the peak rate, which is 0: "
                    f"peak={self.schedule.peak}, lr_scale={group.lr_scale}"
                )

    def to_dict(self) -> dict[str, Any]:
        """The recipe as dicts, lists, strings and numbers, with a format version."""
        from optx.spec.io import recipe_format

        return recipe_format.encode(self)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Recipe":
        """The inverse of `to_dict`."""
        from optx.spec.io import recipe_format

        return recipe_format.decode(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json`, `.yaml` or `.yml` file, whole or not at all."""
        from optx.spec.io import recipe_format

        recipe_format.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Recipe":
        """Read a file that `save` wrote, in this release or an earlier one."""
        from optx.spec.io import recipe_format

        return recipe_format.load(path)


def _is_list_of(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def check_recipe(value: object) -> Recipe:
    if not isinstance(value, Recipe):
        raise checks.refuse("recipe", value, "an optx.Recipe")
    return value


def state_slots(recipe: Recipe, algorithm: Algorithm, dtype: str) -> dict[str, str]:
    """The name and dtype of each array of state for a parameter of `dtype`."""
    compensated = recipe.kahan and is_half(dtype) and algorithm.slots
    slots = (*algorithm.slots, "residue") if compensated else algorithm.slots
    return dict.fromkeys(slots, recipe.state_dtype or working_dtype(dtype))
