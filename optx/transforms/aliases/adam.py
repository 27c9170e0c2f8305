"""Adam and its relatives as Optax optimizers."""

from typing import Any

import optax

from optx.spec import checks
from optx.spec.algorithms import (
    AdamW,
    AdamWScale,
    Lamb,
    StableAdamW,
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
