"""Hugging Face's `Trainer` with a recipe. This module needs `transformers`."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from optx.spec.errors import OptxError
from optx.spec.recipe import Recipe, check_recipe
from optx_torch.optimizer import RecipeOptimizer
from optx_torch.scheduler import RecipeScheduler

__all__ = ["RecipeTrainer"]


class RecipeTrainer(transformers.Trainer):
    """A `Trainer` that builds its optimizer and scheduler from a recipe, with or without FSDP2.

    The recipe decides the rate, the decay and the clipping. `max_grad_norm` is set to 0, and the
    other optimizer settings in `TrainingArguments` are not read. To use another trainer, put this
    class first among the bases: `class Tuner(RecipeTrainer, SFTTrainer): pass`.

    Args:
        *args: The `Trainer`'s own.
        recipe: The recipe.
        build_options: Keywords for `optx_torch.build`, such as `settings_from`.
        **kwargs: The `Trainer`'s own.
    """

    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        recipe: Recipe,
        build_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.recipe, self._build_options = check_recipe(recipe), dict(build_options or {})
        super().__init__(*args, **kwargs)
        if self.optimizer or self.lr_scheduler or self.optimizer_cls_and_kwargs:
            raise OptxError("RecipeTrainer takes a recipe in place of an optimizer: pass only that")
        self.args.max_grad_norm = 0.0

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            trained: Any = self.model if model is None else model
            self.optimizer = RecipeOptimizer(self.recipe, trained, **self._build_options)
        return self.optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> torch.optim.lr_scheduler.LRScheduler:
        if self.lr_scheduler is None:
            scheduled = optimizer or self.create_optimizer()
            self.lr_scheduler = RecipeScheduler(scheduled, self.recipe.schedule)
            self._created_lr_scheduler = True
        scheduler: torch.optim.lr_scheduler.LRScheduler = self.lr_scheduler
        return scheduler
