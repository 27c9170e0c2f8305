"""Notice a scheduler that is not stepped once for each update, or was left out of a resume."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from optx.spec.schedule import Schedule

# Updates in a row at one pace. While GradScaler finds its scale, the scheduler goes on alone.
_STUCK_FOR, _FAST_FOR = 2, 5
_STUCK = (
    "the optimizer has made {count} updates without scheduler.step(), so the learning rate is "
    "stuck at that of step {step}. Call it after every update; in Lightning that is "
    'interval="step", which optx_torch.configure_optimizers sets'
)
_FAST = (
    "scheduler.step() is called {stride} times for each update, so the schedule runs too fast. "
    "Call it once; with several processes accelerate needs step_scheduler_with_optimizer=False"
)
_RESTARTED = (
    "the optimizer was resumed and has made {updates} updates, but the scheduler began again at "
    "step 0. Unless you mean to restart the schedule, save and load the scheduler's state too"
)


@dataclass
class Pace:
    """The scheduler's last word, and how it has moved from update to update."""

    step: int = 0
    rates: list[float] = field(default_factory=list)
    _step_at_last_update: int = -1
    _stride: int = 1
    _count: int = 0
    _has_warned: bool = False

    def note_update(
        self, rates: Sequence[object], curves: Sequence[Schedule], updates: int
    ) -> None:
        """Warn once, unless the pace changes nothing or somebody else is setting the rates.

        `updates` is the number that the optimizer has made, those of a loaded run included.
        """
        stride, self._step_at_last_update = self.step - self._step_at_last_update, self.step
        self._stride, self._count = stride, self._count + 1 if stride == self._stride else 1
        if self._has_warned or stride < 0:
            return
        if stride == 1:
            # The first update after loading still has the loaded rates, so the second tells.
            if self.step == 1 and self._count == 2 and updates > 1 and self._has_set(rates):
                self._warn_unless_alike(curves, updates, _RESTARTED.format(updates=updates))
            return
        if self._count < (_FAST_FOR if stride else _STUCK_FOR):
            return
        if not self._has_set(rates):
            self._count = 0
            return
        if self._count > _FAST_FOR and self._count.bit_count() > 1:  # Curves are slow to read.
            return
        due = max(self.step + (1 - stride) * self._count, 0)
        message = _FAST if stride else _STUCK
        self._warn_unless_alike(
            curves, due, message.format(count=self._count, step=self.step, stride=stride)
        )

    def _has_set(self, rates: Sequence[object]) -> bool:
        return all(type(a) is float and a == b for a, b in zip(rates, self.rates, strict=False))

    def _warn_unless_alike(self, curves: Sequence[Schedule], due: int, message: str) -> None:
        if any(curve(due) != curve(self.step) for curve in curves):
            self._has_warned = True
            warnings.warn(message, stacklevel=3)
