"""A recipe as a torch optimizer and scheduler."""

import warnings
from typing import Any

from torch import nn

from optx.spec import checks
from optx.spec.plan import Plan
from optx.spec.recipe import Recipe, check_recipe
from optx.spec.review import make_plan
from optx_torch.model import Roles, describe_for_rules
from optx_torch.optimizer import RecipeOptimizer, SettingsFrom
from optx_torch.parallel import flattened
from optx_torch.scheduler import RecipeScheduler


@checks.checked_keywords
def build(
    recipe: Recipe,
    model: nn.Module,
    *,
    roles: Roles | None = None,
    settings_from: SettingsFrom = "checkpoint",
    norm_group: Any = None,
) -> tuple[RecipeOptimizer, RecipeScheduler]:
    """Return one optimizer for all of the recipe's groups, and its scheduler.

    Call `optimizer.step()`, which also clips, and then `scheduler.step()`. A parameter whose
    gradient is `None` is skipped; JAX has only zeros, which still move it.

    Args:
        recipe: The recipe.
        model: The model. DDP and `torch.compile` wrappers are looked through.
        roles: The Flax key (`"kernel"`, `"embedding"` or `"scale"`) of the `weight` of module
            classes whose type and name do not tell it.
        settings_from: Whose decay, `lr_scale` and algorithm settings hold after `load_state_dict`:
            the `"checkpoint"`'s, as in any torch optimizer, or the `"recipe"`'s, as in JAX.
        norm_group: A process group or one-dimensional mesh whose other ranks hold other
            parameters, as pipeline stages do. Clipping then uses the norm over all of them.

    Examples:
        >>> import optx
        >>> optimizer, scheduler = build(optx.presets.irodori(), nn.Linear(4, 4))
        >>> [group["algorithm"] for group in optimizer.param_groups]
        ['Muon', 'AdamW']
    """
    optimizer = RecipeOptimizer(
        check_recipe(recipe), model, roles=roles, settings_from=settings_from, norm_group=norm_group
    )
    return optimizer, RecipeScheduler(optimizer, recipe.schedule)


def configure_optimizers(recipe: Recipe, module: nn.Module, **options: Any) -> Any:
    """Build what a `LightningModule.configure_optimizers` returns.

    The scheduler is stepped after every update, where Lightning's default is once an epoch.

    Args:
        recipe: The recipe.
        module: The `LightningModule`, or the part of it to train.
        **options: Those of `build`.

    Examples:
        >>> import optx
        >>> configured = configure_optimizers(optx.presets.irodori(), nn.Linear(4, 4))
        >>> configured["lr_scheduler"]["interval"]
        'step'
    """
    optimizer, scheduler = build(recipe, module, **options)
    # Lightning's public `trainer` raises where there is none.
    if limit := getattr(getattr(module, "_trainer", None), "gradient_clip_val", None):
        warnings.warn(
            f"Lightning clips to gradient_clip_val={limit} before the recipe's step, which the "
            f"same recipe would not do in JAX: leave clipping to clip_norm={recipe.clip_norm}",
            stacklevel=2,
        )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@checks.checked_keywords
def explain(recipe: Recipe, model: nn.Module, *, roles: Roles | None = None) -> Plan:
    """Return a plan of what the recipe does with each parameter. It prints as a table.

    Args:
        recipe: The recipe.
        model: The model. It may be on the `meta` device.
        roles: As in `build`.

    Examples:
        >>> import optx
        >>> explain(optx.presets.irodori(), nn.Sequential(nn.Linear(4, 4)))["0.bias"].weight_decay
        0.0
    """
    described = describe_for_rules(model, roles)
    flattened.check_fsdp1(check_recipe(recipe), model, described, roles)
    return make_plan(recipe, list(described.values()))
