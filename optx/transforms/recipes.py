"""A recipe as an Optax transformation."""

from typing import Any

import optax

from optx.spec import checks
from optx.spec.layout import Layout, check_layout
from optx.spec.plan import Plan
from optx.spec.recipe import Recipe, check_recipe
from optx.spec.review import plan_leaves
from optx.transforms.engine import Setup, transformation
from optx.transforms.trees import describe_model


@checks.checked_keywords
def build(recipe: Recipe, *, layout: Layout | None = None) -> optax.GradientTransformationExtraArgs:
    """Return the recipe as an Optax transformation: clipping, schedule, decay and all.

    Its `update` needs `params`. Masks and labels are worked out from the tree it is given.

    Args:
        recipe: The recipe.
        layout: How the tree maps to logical tensors.

    Examples:
        >>> import jax.numpy as jnp, optx
        >>> tx = build(optx.presets.blt(steps=100, lr=0.1, scheduler="constant"))
        >>> params = {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['bias']:.2f}")
        0.89
    """
    schedule = check_recipe(recipe).schedule
    tx = transformation(Setup(recipe, check_layout(layout), schedule, schedule.peak))
    vars(tx.update)["recipe"] = recipe  # On the function, since Optax's type has only two fields.
    return tx


def recipe_of(tx: optax.GradientTransformation) -> Recipe | None:
    """The recipe that `build` made this transformation from, if it did."""
    update = tx.update
    # `functools.wraps` copies the attribute to a wrapper, which may do anything.
    return None if hasattr(update, "__wrapped__") else getattr(update, "recipe", None)


@checks.checked_keywords
def explain(recipe: Recipe, params: Any, *, layout: Layout | None = None) -> Plan:
    """Return a plan of what the recipe does with each logical tensor. It prints as a table.

    Args:
        recipe: The recipe.
        params: The parameters, or their `jax.eval_shape`. An NNX module or all of linen's variables
            will do too; their statistics are not trained.
        layout: How the tree maps to logical tensors.

    Examples:
        >>> import numpy as np, optx
        >>> plan = explain(optx.presets.irodori(), {"up": {"kernel": np.ones((4, 8))}})
        >>> print(plan["up.weight"].algorithm)
        Muon(adjust_lr='match_rms_adamw')
    """
    return plan_leaves(check_recipe(recipe), describe_model(params), check_layout(layout))
