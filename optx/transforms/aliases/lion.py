"""Lion as an Optax optimizer."""

from typing import Any

import optax

from optx.spec import checks
from optx.spec.algorithms import (
    Lion,
)
from optx.spec.layout import Layout
from optx.transforms.aliases.arguments import (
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.Lion` as an Optax optimizer.

    The arguments that it shares with `adamw` are described there.
    """
    algorithm = part(Lion, b1=b1, b2=b2)
    return build(
        [algorithm],
        learning_rate,
        weight_decay,
        mask=mask,
        cautious_decay=cautious_decay,
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )
