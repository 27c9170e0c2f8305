"""A torch scheduler that shows where a recipe's optimizer stands."""

from typing import Any

import torch

from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.schedule import Schedule
from optx_torch.checkpoint import check_version
from optx_torch.groups import VERSION_KEY
from optx_torch.optimizer import RecipeOptimizer
from optx_torch.surroundings import is_trainer_logging, scheduler_steps_per_call

VERSION = 1


class RecipeScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Shows the optimizer's step and rates to trainers. `optx_torch.build` makes it.

    The optimizer counts its own updates, so stepping this more often, less often or never changes
    nothing. A run that resumes from weights alone has no such count. It begins at the step that
    this is loaded with, or is stepped to before any gradient exists.
    """

    _calls = 0.0
    """The calls of `step` before any gradient."""
    _set_rates = None
    """A pickle from before the optimizer kept the count may name this."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        # Not the base class's, which would take a step and wrap the optimizer's.
        self.optimizer, self.schedule = optimizer, schedule
        if not isinstance(self._ours, RecipeOptimizer):
            raise checks.refuse("optimizer", optimizer, "one that optx_torch.build made")
        if schedule != self._ours.recipe.schedule:
            raise checks.refuse("schedule", schedule, "that of the optimizer's recipe")
        self.base_lrs = [group["peak_lr"] for group in optimizer.param_groups]
        self._step_count = 1  # accelerate adds to it.

    @property
    def _ours(self) -> RecipeOptimizer:
        # accelerate's wrapper has the real one as an attribute.
        real: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        return real  # type: ignore[no-any-return]

    @property
    def last_epoch(self) -> int:
        """The number of updates that the optimizer has made."""
        return self._ours._clock.updates

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self._calls = step
        self._ours._begin_at(max(step, 0))

    def step(self, epoch: int | None = None) -> None:
        """Change nothing, unless the run has yet to begin."""
        if self._ours._has_begun():
            return
        self._calls = self._calls + 1 / scheduler_steps_per_call() if epoch is None else epoch
        # One call may be that of a loop which steps its scheduler first.
        if round(self._calls) > 1:
            self._ours._begin_at(round(self._calls))

    def get_lr(self) -> list[float | torch.Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float | torch.Tensor]:
        """Each group's rate for the next update.

        Hugging Face's `Trainer` logs this as the rate of the update that it has just made, so it
        gets the recipe's rate at that update.
        """
        rates = self.get_lr()
        return [self._ours.learning_rate for _ in rates] if is_trainer_logging() else rates

    _last_lr = property(get_last_lr)

    def state_dict(self) -> dict[str, Any]:
        return {VERSION_KEY: VERSION, "last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's own count wins, whether it is loaded before this or after."""
        check_version(state_dict, "scheduler", VERSION)
        step = state_dict.get("last_epoch")
        if not isinstance(step, int) or step < 0:
            raise OptxError(f"the scheduler's state has no step: last_epoch is {step!r}")
        self.last_epoch = step

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Pickles from before the optimizer kept the count have it here.
        if "last_epoch" in state and "_clock" in vars(self._ours):
            self.last_epoch = vars(self).pop("last_epoch")
