"""A recipe as a torch optimizer and scheduler."""

from typing import Any

from torch import nn

from optx.spec import checks
from optx.spec.plan import Plan
from optx.spec.recipe import Recipe, check_recipe
from optx.spec.review import make_plan
from optx_torch.checkpoint import SettingsFrom
from optx_torch.model import Roles
from optx_torch.optimizer import MissingGradients, RecipeOptimizer
from optx_torch.parallel import flattened
from optx_torch.scheduler import RecipeScheduler


@checks.checked_keywords
def build(
    recipe: Recipe,
    model: nn.Module,
    *,
    roles: Roles | None = None,
    settings_from: SettingsFrom = None,
    norm_group: Any = None,
    missing_gradients: MissingGradients = "zero",
    replica_group: Any = None,
    group_metrics: bool = False,
) -> tuple[RecipeOptimizer, RecipeScheduler]:
    """Return one optimizer for all of the recipe's groups, and its scheduler.

    `optimizer.step()` clips, updates and counts, and that count decides the rate. The scheduler
    only shows it, for trainers that want one.

    Args:
        recipe: The recipe.
        model: The model. DDP and `torch.compile` wrappers are looked through.
        roles: The Flax key (`"kernel"`, `"embedding"` or `"scale"`) of the `weight` of module
            classes whose type and name do not tell it. `"convolution"` is a kernel that Muon
            takes as one matrix.
        settings_from: Whose decay, `lr_scale` and algorithm settings hold after `load_state_dict`.
            By default the recipe's do, as in JAX, except those that the saved run edited by hand.
            `"recipe"` drops the edits, and `"checkpoint"` restores every saved setting.
        norm_group: A process group or one-dimensional mesh whose other ranks hold other
            parameters, as pipeline stages do. Clipping then uses the norm over all of them.
        missing_gradients: What a gradient of `None` means: `"zero"`, as in JAX, so that momentum
            and decay go on, or `"skip"`, as in torch's own optimizers.
        replica_group: A process group or one-dimensional mesh whose ranks have the same weights and
            gradients, as those of DDP do. Each of Muon's matrices is then orthogonalised by one of
            them, so all of them must take every step.
        group_metrics: Whether a step measures each group's `grad_norm`, `weight_norm` and
            `update_ratio`, for `metrics`. It holds a copy of the weights while it does.

    Examples:
        >>> import optx
        >>> groups = [optx.Group(optx.Muon(), where=optx.Ndim(min=2)), optx.Group(optx.AdamW())]
        >>> recipe = optx.Recipe(groups, optx.schedules.constant(1e-3))
        >>> optimizer, scheduler = build(recipe, nn.Linear(4, 4))
        >>> [group["algorithm"] for group in optimizer.param_groups]
        ['Muon', 'AdamW']
    """
    optimizer = RecipeOptimizer(
        check_recipe(recipe),
        model,
        roles=roles,
        settings_from=settings_from,
        norm_group=norm_group,
        missing_gradients=missing_gradients,
        replica_group=replica_group,
        group_metrics=group_metrics,
    )
    return optimizer, RecipeScheduler(optimizer, recipe.schedule)


def metrics(optimizer: Any) -> dict[str, Any]:
    """Return the last step's figures for logging, under the names that `optx.metrics` gives them.

    Args:
        optimizer: One that `build` made, or accelerate's or Lightning's wrapper of it.

    Examples:
        >>> import optx, torch
        >>> recipe = optx.Recipe([optx.Group(optx.SGD(), name="all")], optx.schedules.constant(0.1))
        >>> model = nn.Linear(2, 1, bias=False)
        >>> optimizer, _ = build(recipe, model, group_metrics=True)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> optimizer.step()
        >>> metrics(optimizer)["all/grad_norm"]
        tensor(5.)
    """
    inner = optimizer
    while not isinstance(inner, RecipeOptimizer):
        if (inner := getattr(inner, "optimizer", None)) is None:
            raise checks.refuse("optimizer", optimizer, "one that optx_torch.build made")
    return inner.metrics()


def configure_optimizers(recipe: Recipe, module: nn.Module, **options: Any) -> Any:
    """Build what a `LightningModule.configure_optimizers` returns.

    The scheduler's interval is the step, so that `LearningRateMonitor` logs every update's rate.

    Args:
        recipe: The recipe.
        module: The `LightningModule`, or the part of it to train.
        **options: Those of `build`.

    Examples:
        >>> import optx
        >>> recipe = optx.Recipe([optx.Group(optx.AdamW())], optx.schedules.constant(1e-3))
        >>> configured = configure_optimizers(recipe, nn.Linear(4, 4))
        >>> configured["lr_scheduler"]["interval"]
        'step'
    """
    optimizer, scheduler = build(recipe, module, **options)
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
        >>> group = optx.Group(optx.AdamW(), weight_decay=0.1)
        >>> recipe = optx.Recipe([group], optx.schedules.constant(1e-3), decay=~optx.Key("bias"))
        >>> explain(recipe, nn.Linear(4, 4))["bias"].weight_decay
        0.0
    """
    described = flattened.describe_unflattened(model, roles)
    flattened.check_fsdp1(check_recipe(recipe), model, described, roles)
    return make_plan(recipe, list(described.values()))
