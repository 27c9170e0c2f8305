"""What the frameworks need from an algorithm.

An update is elementwise, except for one look at the whole logical tensor: a mean, or Muon's
iteration. `advance` gives the new moments, `gather` says what to look at, and `change` receives
the result, so the framework alone deals with tensors that are stacked, fused or sharded.
`xp` is `numpy`, `jax.numpy` or `torch`.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

Array: TypeAlias = Any
Moments: TypeAlias = Mapping[str, Array]


class Step(NamedTuple):
    """The scalars of one update."""

    lr: Array
    decay: Array
    """The parameter shrinks by `lr × decay`: λ for decay by the rate, λ/η₀ by the schedule."""
    c1: Array = 1.0
    c2: Array = 1.0
    """Adam's bias corrections, `1 - βᵗ`."""


@dataclass(frozen=True)
class Algorithm(ABC):
    """An update rule and its settings."""

    sees: ClassVar[Literal["elements", "mean", "matrix"]] = "elements"
    gathers: ClassVar[tuple[str, ...]] = ()
    """Which of `p`, `g` and the slots go into its mean, so that no others need be read."""

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of its moments. A name always means the same quantity."""

    @property
    def decays_by_schedule(self) -> bool:
        return getattr(self, "decay_by", "lr") == "schedule"

    def corrections(self, xp: Any, t: Array) -> tuple[Array, ...]:
        """`Step.c1` and `Step.c2` of update number `t`, if it uses them."""
        return ()

    def moment(self, slot: str, g: Array, old: Array) -> Array:
        """A moment after the gradient `g`."""
        raise NotImplementedError

    def advance(self, g: Array, state: Moments) -> dict[str, Array]:
        """Those of its moments that are in `state`, after the gradient `g`."""
        return {slot: self.moment(slot, g, state[slot]) for slot in self.slots if slot in state}

    def gather(self, xp: Any, p: Array, g: Array, new: Moments, step: Step) -> Array:
        """The array whose mean or orthogonalisation `change` takes as `whole`."""
        raise NotImplementedError

    def change(self, xp: Any, p: Array, new: Moments, step: Step, whole: Array) -> Array:
        """What to add to `p`, decay included."""
        raise NotImplementedError

    def __str__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return type(self).__name__ + (f"({', '.join(changed)})" if changed else "")


@dataclass(frozen=True)
class Frozen(Algorithm):
    """No update, no decay, no state, and no part in the clipping norm."""

    @property
    def slots(self) -> tuple[str, ...]:
        return ()
