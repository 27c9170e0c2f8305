"""Adafactor as an Optax optimizer."""

from typing import Any

import optax

from optx.spec import checks
from optx.spec.algorithms import (
    Adafactor,
)
from optx.spec.layout import Layout
from optx.transforms.aliases.arguments import (
    Scalar,
    ScalarOrSchedule,
    build,
    part,
)


@checks.checked_keywords
def adafactor(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    min_dim_size_to_factor: int = 128,
    decay_rate: ScalarOrSchedule = 0.8,
    decay_offset: Scalar = 0.0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: ScalarOrSchedule | None = 1.0,
    momentum: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-30,
    factored: bool = True,
    form: str = "optax",
    min_parameter_scale: ScalarOrSchedule = 1e-3,
    relative_step: bool = False,
    warmup_init: bool = False,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.Adafactor` as an Optax optimizer.

    `weight_decay` and `mask` are Optax's `weight_decay_rate` and `weight_decay_mask`.
    `min_dim_size_to_factor` sets the state's shapes, so it goes in `static_args`, as in Optax.
    """
    algorithm = part(
        Adafactor,
        {"decay_offset": 0.0},
        min_dim_size_to_factor=min_dim_size_to_factor,
        decay_rate=decay_rate,
        decay_offset=decay_offset,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        clipping_threshold=clipping_threshold,
        momentum=momentum,
        eps=eps,
        factored=factored,
        form=form,
        min_parameter_scale=min_parameter_scale,
        relative_step=relative_step,
        warmup_init=warmup_init,
    )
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
