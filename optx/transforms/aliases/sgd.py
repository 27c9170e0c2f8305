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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.SGD` as an Optax optimizer. By default its decay is L2, as in torch.

    The arguments that it shares with `adamw` are described there.
    """
    if nesterov and isinstance(dampening, jax.Array):  # `inject_hyperparams` makes one of 0.
        dampening = 0.0 if isinstance(dampening, jax.core.Tracer) else float(dampening)
    algorithm = part(
        SGD, momentum=momentum, nesterov=nesterov, dampening=dampening, decay_by=decay_by
    )
    return build(
        [algorithm],
        learning_rate,
        weight_decay,
        peak_lr=peak_lr,
        mask=mask,
        cautious_decay=cautious_decay,
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )
