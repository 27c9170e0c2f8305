"""Hugging Face's `Trainer` with a recipe. This module needs `transformers`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from optx.spec.errors import OptxError, listing
from optx.spec.recipe import Recipe, check_recipe
from optx_torch.optimizer import RecipeOptimizer
from optx_torch.scheduler import RecipeScheduler

__all__ = ["RecipeTrainer"]

_DECIDED_BY_THE_RECIPE = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args", "max_grad_norm"),
)


class RecipeTrainer(transformers.Trainer):
    """A `Trainer` that builds its optimizer and scheduler from a recipe.

    The recipe decides the rate, the decay and the clipping. In `TrainingArguments` these must be at
    their defaults, which are ignored, or agree with the recipe. A run that would go on after the
    recipe's rate has ended at 0 is refused. To use another trainer, put this class first among the
    bases: `class Tuner(RecipeTrainer, SFTTrainer): pass`.

    Args:
        *args: The `Trainer`'s own.
        recipe: The recipe.
        build_options: Keywords for `optx_torch.build`, such as `settings_from`.
        **kwargs: The `Trainer`'s own.
    """

    lr_scheduler: Any
    _recipe_optimizer: RecipeOptimizer | None = None
    """`self.optimizer` comes to be a wrapper of this."""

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
        _refuse_optimizer_settings(self.args, recipe)
        self.args.max_grad_norm = 0.0
        self.add_callback(_ResumeAtTheStep(self))
        if self.is_deepspeed_enabled:
            self._fit_deepspeed()

    def _fit_deepspeed(self) -> None:
        """Only DeepSpeed sees all of the gradients, so it clips to the recipe's limit."""
        plugin = self.accelerator.state.deepspeed_plugin
        config, limit = plugin.deepspeed_config, self.recipe.clip_norm or 0.0
        if found := [key for key in ("optimizer", "scheduler") if key in config]:
            raise OptxError(
                f"DeepSpeed's config has its own {listing(found)}: leave it to the recipe"
            )
        # By now "auto" has become the default of max_grad_norm.
        if config.get("gradient_clipping", "auto") not in ("auto", 1.0, 0.0, limit):
            raise OptxError(
                f"DeepSpeed's config has gradient_clipping={config['gradient_clipping']}, and the "
                f'recipe clip_norm={self.recipe.clip_norm}: set it to "auto"'
            )
        config["gradient_clipping"] = plugin.gradient_clipping = limit

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Each call is a run from step 0, or from the checkpoint that it resumes."""
        if self._recipe_optimizer is not None and self._recipe_optimizer._clock.updates:
            self.optimizer = self.lr_scheduler = None
        return super().train(*args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            trained: Any = self.model if model is None else model
            self.optimizer = RecipeOptimizer(self.recipe, trained, **self._build_options)
            self._recipe_optimizer = self.optimizer
        return self.optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> torch.optim.lr_scheduler.LRScheduler:
        if self.lr_scheduler is None:
            _refuse_idle_steps(self.recipe, num_training_steps)
            self.create_optimizer()
            scheduled: Any = self._recipe_optimizer
            self.lr_scheduler = RecipeScheduler(scheduled, self.recipe.schedule)
            self._created_lr_scheduler = True
        scheduler: torch.optim.lr_scheduler.LRScheduler = self.lr_scheduler
        return scheduler


class _ResumeAtTheStep(transformers.TrainerCallback):
    """A checkpoint from `save_only_model` has the step, but no optimizer to count from."""

    def __init__(self, trainer: RecipeTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = self._trainer._recipe_optimizer
        if optimizer is not None and not optimizer._clock.updates:
            optimizer._begin_at(state.global_step)


def _refuse_optimizer_settings(arguments: transformers.TrainingArguments, recipe: Recipe) -> None:
    """Refuse what is neither the default nor what the recipe does anyway."""
    defaults = {field.name: field.default for field in dataclasses.fields(arguments)}
    agreed: dict[str, list[Any]] = {
        "learning_rate": [recipe.schedule.peak],
        "max_grad_norm": [0, recipe.clip_norm],
        "weight_decay": [group.weight_decay for group in recipe.groups],
    }
    found = [
        f"{name}={value}"
        for name in _DECIDED_BY_THE_RECIPE
        if (value := getattr(arguments, name, None))
        and value not in (defaults.get(name), *agreed.get(name, ()))
    ]
    if found:
        raise OptxError(
            f"TrainingArguments sets {listing(found)}, which RecipeTrainer would ignore: say it in "
            "the recipe instead"
        )


def _refuse_idle_steps(recipe: Recipe, steps: int) -> None:
    curves = [group.schedule or recipe.schedule for group in recipe.groups]
    length = max(curve.total_steps or 0 for curve in curves)
    if steps > length and not any(curve(length) for curve in curves):
        raise OptxError(
            f"the Trainer would take {steps:,} steps, but the recipe's rate ends at 0 after "
            f"{length:,}: give its schedule total_steps={steps}, or set max_steps={length}"
        )
