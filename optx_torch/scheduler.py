"""A recipe's schedule as a torch scheduler."""

from typing import Any

import torch

from optx.spec.errors import OptxError
from optx.spec.schedule import Schedule
from optx_torch.checkpoint import check_version
from optx_torch.groups import VERSION_KEY
from optx_torch.optimizer import RecipeOptimizer

VERSION = 1


class RecipeScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's rate to `schedule(step) × lr_scale`. `optx_torch.build` makes it.

    A group with a curve of its own follows that.
    Its saved state is the step alone: the curve belongs to the recipe.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer)

    def _ours(self) -> RecipeOptimizer | None:
        # accelerate's wrapper has the real one as an attribute.
        inner = getattr(self.optimizer, "optimizer", self.optimizer)
        return inner if isinstance(inner, RecipeOptimizer) else None

    def get_lr(self) -> list[float | torch.Tensor]:
        ours, step, groups = self._ours(), self.last_epoch, self.optimizer.param_groups
        shared = self.schedule(step)
        curves = [ours._origin(group).rate if ours else None for group in groups]
        rates = [
            (curve(step) if curve else shared) * group["lr_scale"]
            for curve, group in zip(curves, groups, strict=True)
        ]
        if ours:
            ours._follow(step)
            ours._pace.step, ours._pace.rates = step, rates
        return list(rates)

    def state_dict(self) -> dict[str, Any]:
        return {VERSION_KEY: VERSION, "last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the saved step and set the rates, so that the order of loading does not matter."""
        check_version(state_dict, "scheduler", VERSION)
        step = state_dict.get("last_epoch")
        if not isinstance(step, int) or step < 0:
            raise OptxError(f"the scheduler's state has no step: last_epoch is {step!r}")
        self.last_epoch, self._step_count = step, step + 1
        self._set_rates()
        if ours := self._ours():
            ours._on_load = self._set_rates

    def _set_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
