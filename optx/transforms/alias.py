"""The Optax-style functions: one for each algorithm, and `scale_by`."""

from collections.abc import Callable, Mapping, Sequence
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
    Adafactor,
    AdamW,
    AdamWScale,
    Algorithm,
    Lamb,
    Lion,
    Muon,
    StableAdamW,
    running,
)
from optx.spec.algorithms.base import check_hyper
from optx.spec.algorithms.newton_schulz import COEFFICIENTS, Coefficients
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import EVERYTHING, Key, Name, Ndim, Selector
from optx.transforms.engine import Curve, Setup, transformation

Scalar: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | Callable[[Any], Any]

_PLACEHOLDER = 0.5
"""Stands in the algorithm for a traced setting. It is in every range, and switches nothing off."""


class Part(NamedTuple):
    """An algorithm, those of its settings that it cannot hold, and the tensors that it takes."""

    algorithm: Algorithm
    overrides: Mapping[str, Curve]
    where: Selector = EVERYTHING


class Options(NamedTuple):
    """The arguments that every Optax-style function has."""

    mask: Any
    cautious_decay: bool
    layout: Layout | None
    kahan: bool | None
    state_dtype: Any
    peak_lr: Scalar | None = None


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def part(cls: type[Algorithm], placeholders: Mapping[str, float] = {}, /, **settings: Any) -> Part:
    """Build an algorithm from settings that may be arrays or any Optax schedule."""
    ranges, overrides = running.hypers(cls), {}
    for name, value in settings.items():
        if name not in ranges and is_array(value):
            raise OptxError(
                f"{name} must be a Python value, got an array: with optax.inject_hyperparams, "
                f"pass static_args={(name,)!r}"
            )
        if name in ranges and (
            is_array(value) or (callable(value) and not isinstance(value, Schedule))
        ):
            overrides[name] = curve(name, value, ranges[name])
            settings[name] = placeholders.get(name, _PLACEHOLDER)
    return Part(cls(**settings), overrides)


def curve(name: str, value: Any, within: str = "non_negative") -> Curve:
    if callable(value):
        return value  # type: ignore[no-any-return]
    number = _scalar(name, value, within)
    return lambda _: number


def _scalar(name: str, value: Any, within: str = "non_negative") -> Any:
    """A number that may be traced."""
    if not is_array(value):
        return check_hyper(name, value, within)
    if value.shape or value.dtype == bool:
        raise checks.refuse(name, value, "one number")
    if value.dtype in (jnp.bfloat16, jnp.float16):
        raise OptxError(
            f"{name} is a {value.dtype} array, which has lost its digits: with "
            "optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32"
        )
    if not isinstance(value, jax.core.Tracer):
        check_hyper(name, float(value), within)
    return value


def _peak(learning_rate: ScalarOrSchedule, peak_lr: Any) -> Any:
    if peak_lr is None and isinstance(learning_rate, Schedule):
        peak_lr = learning_rate.peak
    elif peak_lr is None and isinstance(learning_rate, int | float):
        peak_lr = learning_rate
    elif peak_lr is None:
        raise OptxError(
            "decay_by='schedule' needs peak_lr: it is inferred only from a Python number or one "
            f"of optx.schedules, and learning_rate is a {type(learning_rate).__name__}"
        )
    peak = _scalar("peak_lr", peak_lr)
    return checks.positive("peak_lr", peak) if isinstance(peak, float) else peak


def build(
    parts: Sequence[Part],
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    options: Options,
) -> optax.GradientTransformationExtraArgs:
    mask, cautious_decay, layout, kahan, state_dtype, peak_lr = options
    # The recipe's rate and decay are 1, and are multiplied by the real ones, which may be traced.
    recipe = Recipe(
        [
            Group(p.algorithm, where=p.where, weight_decay=1.0, cautious_decay=cautious_decay)
            for p in parts
        ],
        constant(1.0),
        decay=mask if isinstance(mask, Selector) else EVERYTHING,
        kahan=kahan,
        state_dtype=state_dtype,
    )
    needs_peak = any(p.algorithm.decays_by_schedule for p in parts)
    rate, decay = curve("learning_rate", learning_rate), curve("weight_decay", weight_decay)
    return transformation(
        Setup(
            recipe,
            check_layout(layout),
            rate,
            peak=_peak(learning_rate, peak_lr) if needs_peak else None,
            overrides=[{**p.overrides, "weight_decay": decay} for p in parts],
            mask=None if isinstance(mask, Selector) else mask,
        )
    )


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
    algorithm = part(AdamW, b1=b1, b2=b2, eps=eps, nesterov=nesterov, decay_by=decay_by)
    options = Options(mask, cautious_decay, layout, kahan, state_dtype, peak_lr)
    return build([algorithm], learning_rate, weight_decay, options)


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
    algorithm = part(AdamW, b1=b1, b2=b2, eps=eps, decay_by="gradient")
    options = Options(mask, cautious_decay, layout, kahan, state_dtype)
    return build([algorithm], learning_rate, weight_decay, options)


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
    algorithm = part(AdamW, b1=b1, b2=b2, eps=eps, nesterov=True)
    options = Options(mask, cautious_decay, layout, kahan, state_dtype)
    return build([algorithm], learning_rate, weight_decay, options)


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
    algorithm = part(StableAdamW, b1=b1, b2=b2, eps=eps, decay_by=decay_by)
    options = Options(mask, cautious_decay, layout, kahan, state_dtype, peak_lr)
    return build([algorithm], learning_rate, weight_decay, options)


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
    algorithm = part(AdamWScale, b1=b1, b2=b2, eps=eps, correct_bias=correct_bias)
    options = Options(mask, cautious_decay, layout, kahan, state_dtype)
    return build([algorithm], learning_rate, weight_decay, options)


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
    algorithm = part(Lamb, b1=b1, b2=b2, eps=eps)
    options = Options(mask, cautious_decay, layout, kahan, state_dtype)
    return build([algorithm], learning_rate, weight_decay, options)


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


_MATRICES = Ndim(min=2) & ~Key("embedding", "scale", "bias") & ~Name(r"(?i)embed[^.]*$")


_ADAMW = AdamW()


_ALL_COEFFICIENTS = 8
"""From this iteration on, the coefficients of the Polar Express no longer change."""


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
    traced = is_array(ns_steps)
    algorithm, overrides, _ = part(
        Muon,
        momentum=momentum,
        nesterov=nesterov,
        ns_steps=Muon.ns_steps if traced else ns_steps,
        ns_coefficients=ns_coefficients,
        adjust_lr=adjust_lr,
        form=form,
        as_stored=as_stored,
    )
    assert isinstance(algorithm, Muon)
    has_own_length = isinstance(algorithm.ns_coefficients[0], tuple)
    if traced and not has_own_length:
        algorithm = replace(algorithm, ns_steps=_ALL_COEFFICIENTS)
        overrides = {**overrides, "ns_steps": curve("ns_steps", ns_steps)}
    parts = [Part(algorithm, overrides, _MATRICES if where is None else where), Part(rest, {})]
    options = Options(mask, cautious_decay, layout, kahan, state_dtype, peak_lr)
    return build(parts, learning_rate, weight_decay, options)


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
