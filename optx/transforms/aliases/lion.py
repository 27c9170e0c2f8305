"""Lion as an Optax optimizer."""

from typing import Any

import optax

from optx.spec import checks
from optx.spec.algorithms import (
    Lion,
)
from optx.spec.layout import Layout
from optx.transforms.aliases.arguments import (
    Options,
    ScalarOrSchedule,
    build,
    part,
)


@checks.checked_keywords
def lion(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return Lion as an Optax optimizer: `p ← p(1 - ηλ) - η·sign(β₁m + (1 - β₁)g)`.

    It equals `optax.lion` and `optimi.Lion` (Chen et al., arXiv:2302.06675).
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The weight of `m` inside the sign.
        b2: The decay of `m`, the average of the gradients.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = lion(0.1, weight_decay=0.5), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.150
    """
    algorithm = part(Lion, b1=b1, b2=b2)
    options = Options(mask, cautious_decay, layout, kahan, state_dtype)
    return build([algorithm], learning_rate, weight_decay, options)
