"""Adafactor as an Optax optimizer."""

from typing import Any

import optax

from optx.spec import checks
from optx.spec.algorithms import (
    Adafactor,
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
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return Adafactor as an Optax optimizer: `u = g/√v`, with `v` kept by rows and columns.

    The step is `η·max(min_parameter_scale, rms(p))·u / max(1, rms(u)/clipping_threshold)`. It
    equals `optax.adafactor` or `transformers.Adafactor` (Shazeer and Stern, arXiv:1804.04235).
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, which Optax calls `weight_decay_rate`.
        min_dim_size_to_factor: In Optax's form, the shortest axis that is factored. It sets the
            state's shapes, so it goes in `static_args`, as in Optax.
        decay_rate: `v` averages with the decay `1 - (t - decay_offset)^-decay_rate`.
        decay_offset: A negative one starts later in that curve.
        multiply_by_parameter_scale: Whether the step grows with the parameter.
        clipping_threshold: The largest `rms(u)`, or `None`.
        momentum: The decay of an average of the steps, or `None`.
        eps: Is added to the squared gradient.
        factored: Whether anything is factored.
        form: `"optax"` factors the two longest axes, and decays by λ whatever the rate.
            `"transformers"` factors the last two, and decays by λ times the scaled rate.
        min_parameter_scale: The floor above.
        relative_step: Whether the rate is multiplied by `min(10⁻², 1/√t)`.
        warmup_init: Whether `10⁻⁶·t` takes the place of that `10⁻²`.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = adafactor(0.1), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.100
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
    options = Options(mask, cautious_decay, layout, kahan, state_dtype)
    return build([algorithm], learning_rate, weight_decay, options)
