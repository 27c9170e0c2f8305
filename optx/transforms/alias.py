"""The Optax-style functions: one for each algorithm, and `scale_by`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.schedules import Schedule, constant
from optx.spec import checks
from optx.spec.algorithms import (
    SGD,
    SOAP,
    Adafactor,
    AdamW,
    AdamWScale,
    AdEMAMix,
    Algorithm,
    Lamb,
    Lion,
    Muon,
    NorMuon,
    RMSprop,
    ScheduleFreeAdamW,
    StableAdamW,
    running,
)
from optx.spec.algorithms.base import Hyper, check_hyper
from optx.spec.algorithms.newton_schulz import COEFFICIENTS, Coefficients, check_coefficients
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.recipe import Group, Recipe, try_out
from optx.spec.schedule import External
from optx.spec.selectors import EVERYTHING, Key, Name, Ndim, Selector
from optx.transforms.engine import Engine

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[Any], Any]


@checks.checked_keywords
def adamw(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    nesterov: bool = False,
    decay_by: str = "lr",
    peak_lr: Scalar | None = None,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return AdamW as an Optax optimizer: `p ← p(1 - ηλ) - η·m̂/(√v̂ + ε)`.

    It equals `torch.optim.AdamW` and `optax.adamw` (Loshchilov and Hutter, arXiv:1711.05101).
    Its numbers may be Optax schedules or traced values, so `inject_hyperparams` and `vmap` need no
    `static_args` for them. A mask function does go in those, as with Optax's own.

    Args:
        learning_rate: η.
        weight_decay: λ. It has no default: torch's is 1e-2 and Optax's 1e-4, a classic porting bug.
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε, which is added to `√v̂`.
        nesterov: Whether it is `optax.nadamw`.
        decay_by: `"lr"` decays by ηλ, `"schedule"` by (η/η₀)λ, and `"gradient"` is L2 decay.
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
        >>> tx, params = adamw(0.1, weight_decay=0.5), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.150
    """
    return _optimizer(
        _algorithm(AdamW, b1=b1, b2=b2, eps=eps, nesterov=nesterov, decay_by=decay_by),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate, peak_lr),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def adam(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return Adam with L2 decay as an Optax optimizer: `p ← p - η·m̂/(√v̂ + ε)`, on `g + λp`.

    It equals `torch.optim.Adam` (Kingma and Ba, arXiv:1412.6980).
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε, which is added to `√v̂`.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: It must be false, since this decay is part of the gradient.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = adam(0.1, weight_decay=0.5), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.100
    """
    return _optimizer(
        _algorithm(AdamW, b1=b1, b2=b2, eps=eps, decay_by="gradient"),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def nadamw(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return AdamW with Nesterov momentum as an Optax optimizer.

    Its `m̂` is `β₁m/(1 - β₁ᵗ⁺¹) + (1 - β₁)g/(1 - β₁ᵗ)` (Dozat, "Incorporating Nesterov Momentum into
    Adam", 2016). It equals `optax.nadamw`, and not `torch.optim.NAdam`, which schedules its β₁.
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε, which is added to `√v̂`.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = nadamw(0.1, weight_decay=0.0), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.147
    """
    return _optimizer(
        _algorithm(AdamW, b1=b1, b2=b2, eps=eps, nesterov=True),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def stable_adamw(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-6,
    decay_by: str = "lr",
    peak_lr: Scalar | None = None,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return StableAdamW as an Optax optimizer: AdamW that slows down where gradients spike.

    Each tensor's rate is `η / max(1, √mean(g² / max(v̂, ε²)))`, in both the step and the decay. It
    equals `optimi.StableAdamW` (Wortsman et al., arXiv:2304.13013).
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε, which is added to `√v̂`.
        decay_by: `"lr"` decays by ηλ, and `"schedule"` by (η/η₀)λ.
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
        >>> tx, params = stable_adamw(0.1, weight_decay=0.5), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.150
    """
    return _optimizer(
        _algorithm(StableAdamW, b1=b1, b2=b2, eps=eps, decay_by=decay_by),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate, peak_lr),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def adamw_scale(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    correct_bias: bool = True,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return flashT5's AdamWScale as an Optax optimizer: `p ← (p - a·m/(√v + ε))(1 - ηλ)`.

    The step grows with the parameter: `a = η·max(10⁻³, rms(p))·√(1 - β₂ᵗ)/(1 - β₁ᵗ)`.
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε, which is added to `√v` before its bias correction.
        correct_bias: Whether `a` has its last factor.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = adamw_scale(0.1, weight_decay=0.5), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.145
    """
    return _optimizer(
        _algorithm(AdamWScale, b1=b1, b2=b2, eps=eps, correct_bias=correct_bias),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def lamb(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return Lamb as an Optax optimizer: `p ← p - η·(‖p‖/‖u‖)·u`, with `u = m̂/(√v̂ + ε) + λp`.

    It equals `optax.lamb` (You et al., arXiv:1904.00962).
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of `m`, the average of the gradients.
        b2: The decay of `v`, the average of their squares.
        eps: ε, which is added to `√v̂`.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = lamb(0.1), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.100
    """
    return _optimizer(
        _algorithm(Lamb, b1=b1, b2=b2, eps=eps),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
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
    return _optimizer(
        _algorithm(Lion, b1=b1, b2=b2),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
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
    return _optimizer(
        _algorithm(
            SGD,
            momentum=momentum,
            nesterov=nesterov,
            dampening=dampening,
            decay_by=decay_by,
        ),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate, peak_lr),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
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
    eps: ScalarOrSchedule | None = 1e-30,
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
        eps: Is added to the squared gradient. In torch's form it is a floor on `√v`, by default
            the machine ε.
        factored: Whether anything is factored.
        form: `"optax"` factors the two longest axes, and decays by λ whatever the rate.
            `"transformers"` factors the last two, and decays by λ times the scaled rate.
            `"torch"` is `torch.optim.Adafactor`.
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
    return _optimizer(
        _algorithm(
            Adafactor,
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
        ),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def rmsprop(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    alpha: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    momentum: ScalarOrSchedule = 0.0,
    centered: bool = False,
    eps_in_sqrt: bool = False,
    initial_scale: float | None = None,
    correct_bias: bool = False,
    nesterov: bool = False,
    rate_inside: bool = False,
    decay_by: str = "gradient",
    peak_lr: Scalar | None = None,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return RMSprop as an Optax optimizer: `v ← αv + (1 - α)g²`, and `p ← p - η·g/(√v + ε)`.

    At its defaults it equals `torch.optim.RMSprop`. For those of `optax.rmsprop`, pass `alpha=0.9`,
    `eps_in_sqrt=True` and `rate_inside=True`.
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        alpha: α, which Optax calls `decay`.
        eps: ε.
        momentum: The decay of a sum of the steps. With 0 there is none.
        centered: Whether the square of the gradients' average is taken from `v`.
        eps_in_sqrt: Whether the denominator is `√(v + ε)`.
        initial_scale: The value that `v` starts from, if not 0. It goes in `static_args`.
        correct_bias: Whether the averages are divided by `1 - αᵗ`.
        nesterov: Whether the momentum looks a step ahead.
        rate_inside: Whether the momentum sums steps that the rate has scaled already.
        decay_by: `"gradient"` is L2 decay, `"lr"` decays by ηλ, and `"schedule"` by (η/η₀)λ.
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
        >>> tx, params = rmsprop(0.01), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.100
    """
    return _optimizer(
        _algorithm(
            RMSprop,
            alpha=alpha,
            eps=eps,
            momentum=momentum,
            centered=centered,
            eps_in_sqrt=eps_in_sqrt,
            initial_scale=0.0 if initial_scale is None else initial_scale,
            correct_bias=correct_bias,
            nesterov=nesterov,
            rate_inside=rate_inside,
            decay_by=decay_by,
        ),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate, peak_lr),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def ademamix(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: ScalarOrSchedule = 1e-8,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return AdEMAMix as an Optax optimizer: `p ← p(1 - ηλ) - η(m̂ + α·s)/(√v̂ + ε)`.

    It equals `optax.contrib.ademamix` (Pagliardini et al., arXiv:2409.03137).
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of `m`, the fast average of the gradients.
        b2: The decay of `v`, the average of their squares.
        b3: The decay of `s`, their slow average.
        alpha: α.
        eps: ε.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = ademamix(0.1), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.100
    """
    return _optimizer(
        _algorithm(AdEMAMix, b1=b1, b2=b2, b3=b3, alpha=alpha, eps=eps),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_lr_power: ScalarOrSchedule = 2.0,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return schedule-free AdamW as an Optax optimizer. The weights to evaluate are an average.

    It equals `schedulefree.AdamWScheduleFree` (Defazio et al., arXiv:2405.15682), whose warm-up is
    `lambda count: peak * jnp.minimum(1, (count + 1) / warmup_steps)`.
    Its numbers may be Optax schedules or traced values. `optx.eval_params` returns the average, if
    it is given a recipe of `ScheduleFreeAdamW` with the same `b1` and `kahan`.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The share of the average in the parameters at which gradients are taken.
        b2: The decay of the average of the squared gradients.
        eps: ε, which is added to that average's root.
        weight_lr_power: Each step counts in the average by this power of the largest rate so far.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = schedule_free_adamw(0.1), {"bias": jnp.ones(())}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['bias']:.3f}")
        -0.100
    """
    return _optimizer(
        _algorithm(ScheduleFreeAdamW, b1=b1, b2=b2, eps=eps, weight_lr_power=weight_lr_power),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def soap(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    precondition_every: int = 10,
    max_dim: int = 10_000,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return SOAP as an Optax optimizer: Adam in the eigenvectors of the gradients' covariances.

    It is `optx.SOAP` (Vyas et al., arXiv:2409.11321). Its first step leaves the weights alone.
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        b1: The decay of the gradients' average.
        b2: The decay of the averages of their squares and products.
        eps: Is added to the root of the second moment, before its bias is corrected.
        precondition_every: The number of updates between two refreshes of the bases.
        max_dim: A longer side is not rotated. Both go in `inject_hyperparams`' `static_args`.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = soap(0.1), {"kernel": jnp.eye(2)}
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> updates, state = tx.update({"kernel": jnp.ones((2, 2))}, state, params)
        >>> print(f"{updates['kernel'][0, 0]:.3f}")
        -0.100
    """
    return _optimizer(
        _algorithm(
            SOAP, b1=b1, b2=b2, eps=eps, precondition_every=precondition_every, max_dim=max_dim
        ),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


_MATRICES = Ndim(min=2) & ~Key("embedding", "scale", "bias") & ~Name(r"(?i)embed[^.]*$")
_ADAMW = AdamW()


@checks.checked_keywords
def muon(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    ns_steps: int | jax.Array = 5,
    ns_coefficients: Coefficients = COEFFICIENTS,
    adjust_lr: str = "original",
    form: str = "torch",
    as_stored: bool = False,
    where: Selector | None = None,
    rest: Algorithm = _ADAMW,
    peak_lr: Scalar | None = None,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return an Optax optimizer that gives matrices Muon, and the other tensors `rest`.

    Muon's step is `p ← p(1 - ηλ) - η·k·NS(u)`, where `NS` orthogonalises the momentum `u`. It
    equals `torch.optim.Muon` (Jordan et al., "Muon: An optimizer for hidden layers in neural
    networks", 2024). Both algorithms share the rate, the decay and the mask.
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        momentum: The momentum's decay.
        nesterov: Whether the momentum looks a step ahead.
        ns_steps: The number of Newton-Schulz iterations.
        ns_coefficients: One triple, a triple for each iteration, or `"polar_express"`.
        adjust_lr: `k` is `√max(1, rows/cols)` for `"original"`, and `0.2·√max(rows, cols)` for
            `"match_rms_adamw"`.
        form: `"torch"`, `"sum"` or `"optax"`, as in `optx.Muon`.
        as_stored: Whether every tensor is one matrix whose rows are its first axis in torch.
        where: What Muon takes. By default, whatever has two or more dimensions and is no embedding,
            norm weight or bias.
        rest: The algorithm for everything else.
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
        >>> tx, params = muon(0.1, weight_decay=0.0), {"kernel": jnp.eye(2).at[1].set(0)}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['kernel'][0, 0]:.3f}")
        -0.070
    """
    return _optimizer(
        _algorithm(
            Muon,
            momentum=momentum,
            nesterov=nesterov,
            ns_steps=_iterations(ns_steps, ns_coefficients),
            ns_coefficients=ns_coefficients,
            adjust_lr=adjust_lr,
            form=form,
            as_stored=as_stored,
        ),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate, peak_lr),
        where=_MATRICES if where is None else where,
        rest=rest,
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


@checks.checked_keywords
def normuon(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    momentum: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-10,
    nesterov: bool = True,
    ns_steps: int = 5,
    ns_coefficients: Coefficients = COEFFICIENTS,
    adjust_lr: str = "original",
    form: str = "torch",
    as_stored: bool = False,
    where: Selector | None = None,
    rest: Algorithm = _ADAMW,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool | None = None,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return an Optax optimizer that gives matrices NorMuon, and the other tensors `rest`.

    NorMuon is Muon with a second moment for each row. It equals `pytorch_optimizer.NorMuon` (Li et
    al., arXiv:2510.05491). Both algorithms share the rate, the decay and the mask.
    Its numbers may be Optax schedules or traced values.

    Args:
        learning_rate: η.
        weight_decay: λ, for the leaves that `mask` selects.
        momentum: The momentum's decay.
        b2: The decay of each row's mean square.
        eps: Keeps the divisions from 0.
        nesterov: Whether the momentum looks a step ahead.
        ns_steps: The number of Newton-Schulz iterations. It goes in `static_args`.
        ns_coefficients: One triple, a triple for each iteration, or `"polar_express"`.
        adjust_lr: `"original"` or `"match_rms_adamw"`, as in `optx.muon`.
        form: `"torch"`, `"sum"` or `"optax"`, as in `optx.Muon`.
        as_stored: Whether every tensor is one matrix whose rows are its first axis in torch.
        where: What NorMuon takes. By default, whatever has two or more dimensions and is no
            embedding, norm weight or bias.
        rest: The algorithm for everything else.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        layout: How the tree maps to logical tensors.
        kahan: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        state_dtype: The dtype of the state. By default it is float32, or float64 for float64
            parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = normuon(0.1), {"kernel": jnp.eye(2).at[1].set(0)}
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['kernel'][0, 0]:.3f}")
        -0.070
    """
    return _optimizer(
        _algorithm(
            NorMuon,
            momentum=momentum,
            b2=b2,
            eps=eps,
            nesterov=nesterov,
            ns_steps=ns_steps,
            ns_coefficients=ns_coefficients,
            adjust_lr=adjust_lr,
            form=form,
            as_stored=as_stored,
        ),
        _decay(weight_decay, mask, cautious_decay),
        _rate(learning_rate),
        where=_MATRICES if where is None else where,
        rest=rest,
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )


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
    return Engine(try_out(recipe), check_layout(layout), direction_only=True).transformation()


class _Decay(NamedTuple):
    strength: Hyper
    mask: Any
    cautious: bool


def _optimizer(
    algorithm: Algorithm,
    decay: _Decay,
    rate: Schedule,
    *,
    where: Selector = EVERYTHING,
    rest: Algorithm | None = None,
    layout: Layout | None,
    **precision: Any,
) -> optax.GradientTransformationExtraArgs:
    """Apply `algorithm` to the tensors in `where` and `rest` to the others, then decay and rate."""
    first = Group(
        algorithm, where=where, weight_decay=decay.strength, cautious_decay=decay.cautious
    )
    groups = [first] if rest is None else [first, replace(first, algorithm=rest, where=EVERYTHING)]
    if any(group.algorithm.decays_by_schedule for group in groups):
        _check_peak(rate.peak)
    selects = isinstance(decay.mask, Selector)
    recipe = Recipe(groups, rate, decay=decay.mask if selects else EVERYTHING, **precision)
    engine = Engine(try_out(recipe), check_layout(layout), mask=None if selects else decay.mask)
    return engine.transformation()


def _algorithm(cls: type[Algorithm], **settings: Any) -> Algorithm:
    """An algorithm whose numbers may be arrays or any Optax schedule."""
    ranges = running.hypers(cls)
    if fixed := [name for name, x in settings.items() if name not in ranges and _is_array(x)]:
        raise OptxError(
            f"{' and '.join(fixed)} must be a Python value, got an array: with "
            f"optax.inject_hyperparams, pass static_args={tuple(fixed)!r}"
        )
    given = [name for name in ranges if name in settings]
    numbers = {name: _setting(name, settings[name], ranges[name]) for name in given}
    # Settings are also checked against each other, as far as their values are known.
    known = {name: float(settings[name]) for name in given if _is_concrete(settings[name])}
    cls(**settings | numbers | known)
    return cls(**settings | numbers)


def _decay(weight_decay: ScalarOrSchedule, mask: Any, cautious: bool) -> _Decay:
    return _Decay(_setting("weight_decay", weight_decay), mask, cautious)


def _rate(learning_rate: ScalarOrSchedule, peak_lr: Scalar | None = None) -> Schedule:
    rate = learning_rate if callable(learning_rate) else _scalar("learning_rate", learning_rate)
    if peak_lr is not None:
        return External(rate, _scalar("peak_lr", peak_lr))
    if isinstance(rate, Schedule):
        return External(rate, rate.peak)
    return External(rate, rate if isinstance(rate, float) else None)


def _check_peak(peak: Scalar | None) -> None:
    if peak is None:
        raise OptxError(
            "decay_by='schedule' needs peak_lr: it is inferred only from a learning_rate that is a "
            "Python number or one of optx.schedules"
        )
    if isinstance(peak, float):
        checks.positive("peak_lr", peak)


def _iterations(ns_steps: int | jax.Array, ns_coefficients: Coefficients) -> Any:
    """Muon's `ns_steps`. A list of coefficients has a length of its own, so none is traced."""
    if not _is_array(ns_steps):
        return ns_steps
    coefficients = check_coefficients("ns_coefficients", ns_coefficients)
    if isinstance(coefficients[0], tuple):
        return len(coefficients)
    return _setting("ns_steps", ns_steps)


def _setting(name: str, value: Any, within: str = "non_negative") -> Any:
    """A number or schedule in the form in which a recipe holds it."""
    if _is_array(value):
        return External(_scalar(name, value, within))
    return External(value) if callable(value) and not isinstance(value, Schedule) else value


def _scalar(name: str, value: Any, within: str = "non_negative") -> Any:
    """A number that may be traced."""
    if not _is_array(value):
        return check_hyper(name, value, within)
    if value.shape or value.dtype == bool:
        raise checks.refuse(name, value, "one number")
    if value.dtype in (jnp.bfloat16, jnp.float16):
        raise OptxError(
            f"{name} is a {value.dtype} array, which keeps too few digits: with "
            "optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32"
        )
    if _is_concrete(value):
        check_hyper(name, float(value), within)
    return value


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _is_concrete(value: Any) -> bool:
    return _is_array(value) and not isinstance(value, jax.core.Tracer)
