"""Single algorithms with Optax's calling conventions."""

from dataclasses import replace
from typing import Any

import jax
import optax

from optx.schedules import constant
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
)
from optx.spec.algorithms.newton_schulz import COEFFICIENTS, Coefficients
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import Key, Name, Ndim, Selector
from optx.transforms.alias_arguments import (
    Part,
    Scalar,
    ScalarOrSchedule,
    build,
    curve,
    is_array,
    part,
)
from optx.transforms.engine import Setup, transformation

_MATRICES = Ndim(min=2) & ~Key("embedding", "scale", "bias") & ~Name(r"(?i)embed[^.]*$")
_ADAMW = AdamW()
_ALL_COEFFICIENTS = 8
"""From this iteration on, the coefficients of the Polar Express no longer change."""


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
    recipe = Recipe([Group(algorithm)], constant(1.0))
    if not algorithm.has_direction:
        raise OptxError(
            f"{algorithm} has no direction apart from its learning rate, so scale_by cannot run "
            "it: put it in a Recipe, and use optx.build"
        )
    return transformation(
        Setup(recipe, check_layout(layout), lambda _: 1.0, 1.0, direction_only=True)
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.AdamW` as an Optax optimizer.

    Every number here may also be any Optax schedule or a traced value, so `inject_hyperparams` and
    `vmap` need no `static_args` for them. A mask function does go in those, as with Optax's own.

    Args:
        learning_rate: η.
        weight_decay: It has no default: torch's is 1e-2 and Optax's 1e-4, a classic porting bug.
        b1: The first moment's decay.
        b2: The second moment's decay.
        eps: Added to `√v̂`.
        nesterov: Whether it is `optax.nadamw`.
        decay_by: `"lr"` decays by ηλ, `"schedule"` by (η/η₀)λ, and `"gradient"` is L2 decay.
        peak_lr: η₀ for decay by the schedule. It is inferred from a Python number or from one of
            `optx.schedules`, and from nothing else.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        cautious_decay: As in `Group`.
        layout: How the tree maps to logical tensors.
        kahan: As in `Recipe`.
        state_dtype: As in `Recipe`.

    Examples:
        >>> import optx
        >>> rate = optax.cosine_decay_schedule(1e-3, 100)
        >>> tx = adamw(rate, weight_decay=0.1, mask=optx.wd_mask)
    """
    algorithm = part(AdamW, b1=b1, b2=b2, eps=eps, nesterov=nesterov, decay_by=decay_by)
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return Adam with L2 decay, as `torch.optim.Adam`: `λp` is added to the gradient.

    The arguments that it shares with `adamw` are described there.
    """
    algorithm = part(AdamW, b1=b1, b2=b2, eps=eps, decay_by="gradient")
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return AdamW with Nesterov momentum, as `optax.nadamw`.

    The arguments that it shares with `adamw` are described there.
    """
    algorithm = part(AdamW, b1=b1, b2=b2, eps=eps, nesterov=True)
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.StableAdamW` as an Optax optimizer.

    The arguments that it shares with `adamw` are described there.
    """
    algorithm = part(StableAdamW, b1=b1, b2=b2, eps=eps, decay_by=decay_by)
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.AdamWScale` as an Optax optimizer.

    The arguments that it shares with `adamw` are described there.
    """
    algorithm = part(AdamWScale, b1=b1, b2=b2, eps=eps, correct_bias=correct_bias)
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
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.Lamb` as an Optax optimizer.

    The arguments that it shares with `adamw` are described there.
    """
    algorithm = part(Lamb, b1=b1, b2=b2, eps=eps)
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
    where: Selector | None = None,
    rest: Algorithm = _ADAMW,
    peak_lr: Scalar | None = None,
    mask: Any = None,
    cautious_decay: bool = False,
    layout: Layout | None = None,
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return `optx.Muon` for the tensors that `where` selects, and `rest` for the others.

    By default Muon takes what has two or more dimensions and is no embedding, norm weight or
    bias. Both share the rate, the decay and the mask, which are as in `adamw`.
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
    )
    assert isinstance(algorithm, Muon)
    if traced and not isinstance(
        algorithm.ns_coefficients[0], tuple
    ):  # A table has its own length.
        algorithm = replace(algorithm, ns_steps=_ALL_COEFFICIENTS)
        overrides = {**overrides, "ns_steps": curve("ns_steps", ns_steps)}
    parts = [Part(algorithm, overrides, _MATRICES if where is None else where), Part(rest, {})]
    return build(
        parts,
        learning_rate,
        weight_decay,
        peak_lr=peak_lr,
        mask=mask,
        cautious_decay=cautious_decay,
        layout=layout,
        kahan=kahan,
        state_dtype=state_dtype,
    )
