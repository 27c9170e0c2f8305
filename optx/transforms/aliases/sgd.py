"""SGD as an Optax optimizer."""

from typing import Any

import jax
import optax

from optx.spec import checks
from optx.spec.algorithms import (
    SGD,
)
from optx.spec.layout import Layout
from optx.transforms.aliases.arguments import (
    Options,
    Scalar,
    ScalarOrSchedule,
    build,
    part,
)


@checks.checked_keywords
def sgd(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    dampening: ScalarOrSchedule = 0.0,
    decay_by: str = "gradient",
    peak_lr: Scalar | None = None,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return SGD as an Optax optimizer: `b ← μb + (1 - d)(g + λp)`, and `p ← p - ηb`.

    It equals `torch.optim.SGD` (Sutskever et al., "On the importance of initialization and
    momentum in deep learning", 2013). Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        momentum: μ. With 0 there is no state.
        nesterov: Whether the momentum looks a step ahead.
        dampening: d. With `nesterov` it must be 0, as in torch. A traced value cannot be checked,
            and is applied.
        decay_by: `"gradient"` is L2 decay, as above. `"lr"` decays by ηλ apart from the momentum,
            and `"schedule"` by (η/η₀)λ.
        peak_lr: η₀, for decay by the schedule. It is inferred from a Python number or from one of
            `optx.schedules`, and from nothing else.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = sgd(0.1, momentum=0.9, nesterov=True), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.190
    """
    placeholders = {}
    if nesterov and isinstance(dampening, jax.core.Tracer):  # `inject_hyperparams` makes one of 0.
        placeholders["dampening"] = 0.0
    elif nesterov and isinstance(dampening, jax.Array):
        dampening = float(dampening)
    algorithm = part(
        SGD,
        placeholders,
        momentum=momentum,
        nesterov=nesterov,
        dampening=dampening,
        decay_by=decay_by,
    )
    options = Options(mask, cautious_decay, layout, kahan, state_dtype, peak_lr)
    return build([algorithm], learning_rate, weight_decay, options)
