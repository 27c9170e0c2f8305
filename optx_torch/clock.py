"""The count of updates, which decides the rate and every scheduled setting."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass
class Clock:
    """Where a run stands.

    A scheduler has no say in it, except in telling a run that knows no better where to begin.
    """

    updates: int = 0
    has_begun: bool = False
    """Whether a parameter has had a gradient, even one that `GradScaler` then threw away."""
    has_old_gradients: bool = False
    """Whether the gradients are still those from before the optimizer was built."""
    is_known: bool = False
    """Whether the count comes from updates, made here or saved with their count."""
    offered: int | None = None
    """The step that a scheduler was loaded with or brought to."""
    _pieces: set[int] = field(default_factory=set)
    """The flat tensors that the latest update has reached."""

    def note_gradients(self, exist: bool) -> None:
        self.has_old_gradients &= exist
        self.has_begun |= exist and not self.has_old_gradients

    def go_to(self, updates: int) -> None:
        self.updates, self.is_known, self.offered, self._pieces = updates, True, None, set()

    def offer(self, step: int) -> None:
        if not self.is_known:
            self.updates = self.offered = step

    def guess(self, updates: int) -> None:
        """Take the count from a checkpoint that recorded none, unless a scheduler tells it."""
        self.updates = updates if self.offered is None else self.offered
        self.is_known, self._pieces = False, set()

    def number_of_update(self, pieces: Collection[int]) -> int:
        """The update that a call of `step` belongs to.

        DeepSpeed makes one call for each of its flat tensors, whose ids are `pieces`. A new update
        begins when one of them comes round again.
        """
        goes_on = pieces and self._pieces and self._pieces.isdisjoint(pieces)
        return self.updates - 1 if goes_on else self.updates

    def note_update(self, number: int, pieces: Collection[int]) -> None:
        if number == self.updates:
            self.go_to(number + 1)
        self._pieces.update(pieces)
        self.has_begun = True
