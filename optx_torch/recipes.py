"""A recipe as a torch optimizer and scheduler."""

from torch import nn

from optx.spec import checks
from optx.spec.plan import Plan
from optx.spec.recipe import Recipe, check_recipe
from optx.spec.review import make_plan
from optx_torch.model import Roles, describe_for_rules
from optx_torch.optimizer import RecipeOptimizer
from optx_torch.scheduler import RecipeScheduler


@checks.checked_keywords
def build(
    recipe: Recipe, model: nn.Module, *, roles: Roles | None = None
) -> tuple[RecipeOptimizer, RecipeScheduler]:
    """One optimizer for all of the recipe's groups, and its scheduler.

    Call `optimizer.step()`, which also clips, and then `scheduler.step()`. A parameter whose
    gradient is `None` is skipped; JAX has only zeros, which still move it.

    Args:
        recipe: The recipe.
        model: The model. DDP and `torch.compile` wrappers are looked through.
        roles: The Flax key (`"kernel"`, `"embedding"` or `"scale"`) of the `weight` of module
            classes whose type and name do not tell it.

    Examples:
        >>> import optx
        >>> optimizer, scheduler = build(optx.presets.irodori(), nn.Linear(4, 4))
        >>> [group["algorithm"] for group in optimizer.param_groups]
        ['Muon', 'AdamW']
    """
    optimizer = RecipeOptimizer(check_recipe(recipe), model, roles=roles)
    return optimizer, RecipeScheduler(optimizer, recipe.schedule)


@checks.checked_keywords
def explain(recipe: Recipe, model: nn.Module, *, roles: Roles | None = None) -> Plan:
    """What the recipe does with each parameter. A model on the `meta` device will do."""
    return make_plan(check_recipe(recipe), list(describe_for_rules(model, roles).values()))
