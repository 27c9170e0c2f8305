"""An algorithm's direction alone, to compose with Optax's own decay and learning rate."""

import optax

from optx.schedules import constant
from optx.spec import checks
from optx.spec.algorithms import (
    Algorithm,
)
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.recipe import Group, Recipe
from optx.transforms.engine import Setup, transformation


@checks.checked_keywords
def scale_by(
    algorithm: Algorithm, *, layout: Layout | None = None
) -> optax.GradientTransformationExtraArgs:
    """Return an algorithm's direction alone, signed like that of `optax.scale_by_adam`.

    It applies no learning rate and no decay, so it composes with Optax's own in `optax.chain`.
    A decay that follows it comes after the whole direction: AdamWScale, StableAdamW, Lamb and
    Adafactor order theirs differently. `update` needs `params` only if the algorithm reads them.

    Args:
        algorithm: Any registered algorithm that has a direction apart from its rate.
        layout: How the tree maps to logical tensors.

    Examples:
        >>> import optx
        >>> tx = optax.chain(
        ...     scale_by(optx.Lion()),
        ...     optax.add_decayed_weights(0.1),
        ...     optax.scale_by_learning_rate(1e-4),
        ... )
    """
    recipe = Recipe([Group(algorithm)], constant(1.0), kahan=False)
    if not algorithm.has_direction:
        raise OptxError(
            f"{algorithm} has no direction apart from its learning rate, so scale_by cannot run "
            "it: put it in a Recipe, and use optx.build"
        )
    return transformation(
        Setup(recipe, check_layout(layout), lambda _: 1.0, 1.0, direction_only=True)
    )
