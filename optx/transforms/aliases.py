"""Single algorithms with Optax's calling conventions."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.schedules import Schedule, constant
from optx.spec import checks
from optx.spec.algorithms import AdamW, AdamWScale, Algorithm, Muon, StableAdamW
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import EVERYTHING, Key, Name, Ndim, Selector
from optx.transforms.engine import Settings, transformation

Scalar: TypeAlias = float | jax.Array
Rate: TypeAlias = Scalar | Callable[[Any], Any]

_MATRICES = Ndim(min=2) & ~Key("embedding", "scale", "bias") & ~Name(r"(?i)embed[^.]*$")
_ADAMW = AdamW()


@checks.checked_keywords
def adamw(
    learning_rate: Rate,
    *,
    weight_decay: Scalar,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    decay_by: str = "lr",
    peak_lr: Scalar | None = None,
    mask: Any = None,
    layout: Layout | None = None,
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`optx.AdamW` as an Optax optimizer.

    Args:
        learning_rate: A number or any Optax schedule.
        weight_decay: It has no default: torch's is 1e-2 and Optax's 1e-4, a classic porting bug.
        b1: The first moment's decay.
        b2: The second moment's decay.
        eps: Added to `√v̂`.
        decay_by: `"lr"` decays by ηλ, `"schedule"` by (η/η₀)λ.
        peak_lr: η₀ for decay by the schedule. It is inferred from a Python number or from one of
            `optx.schedules`, and from nothing else.
        mask: What decays: a tree of flags, a function that makes one, or a selector.
        layout: How the tree maps to logical tensors.
        kahan: As in `Recipe`.
        state_dtype: As in `Recipe`.

    Under `optax.inject_hyperparams`, the rate, `weight_decay` and `peak_lr` may be traced. The
    other numbers, and a mask function, go in its `static_args`.

    Examples:
        >>> import optx
        >>> rate = optax.cosine_decay_schedule(1e-3, 100)
        >>> tx = adamw(rate, weight_decay=0.1, mask=optx.wd_mask)
    """
    algorithm = AdamW(**_static(b1=b1, b2=b2, eps=eps), decay_by=decay_by)
    groups = [(algorithm, EVERYTHING)]
    return _build(groups, learning_rate, weight_decay, peak_lr, mask, layout, kahan, state_dtype)


@checks.checked_keywords
def stable_adamw(
    learning_rate: Rate,
    *,
    weight_decay: Scalar,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-6,
    decay_by: str = "lr",
    peak_lr: Scalar | None = None,
    mask: Any = None,
    layout: Layout | None = None,
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`optx.StableAdamW` as an Optax optimizer. The arguments are those of `adamw`."""
    algorithm = StableAdamW(**_static(b1=b1, b2=b2, eps=eps), decay_by=decay_by)
    groups = [(algorithm, EVERYTHING)]
    return _build(groups, learning_rate, weight_decay, peak_lr, mask, layout, kahan, state_dtype)


@checks.checked_keywords
def adamw_scale(
    learning_rate: Rate,
    *,
    weight_decay: Scalar,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    correct_bias: bool = True,
    mask: Any = None,
    layout: Layout | None = None,
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`optx.AdamWScale` as an Optax optimizer. The shared arguments are those of `adamw`."""
    algorithm = AdamWScale(**_static(b1=b1, b2=b2, eps=eps), correct_bias=correct_bias)
    groups = [(algorithm, EVERYTHING)]
    return _build(groups, learning_rate, weight_decay, None, mask, layout, kahan, state_dtype)


@checks.checked_keywords
def muon(
    learning_rate: Rate,
    *,
    weight_decay: Scalar,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    adjust_lr: str = "original",
    form: str = "torch",
    where: Selector | None = None,
    rest: Algorithm = _ADAMW,
    peak_lr: Scalar | None = None,
    mask: Any = None,
    layout: Layout | None = None,
    kahan: bool = False,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`optx.Muon` for the tensors that `where` selects, and `rest` for the others.

    By default Muon takes what has two or more dimensions and is no embedding, norm weight or
    bias. Both share the rate, the decay and the mask, which are as in `adamw`.
    """
    numbers = _static(momentum=momentum, ns_steps=ns_steps)
    algorithm = Muon(**numbers, nesterov=nesterov, adjust_lr=adjust_lr, form=form)
    groups = [(algorithm, _MATRICES if where is None else where), (rest, EVERYTHING)]
    return _build(groups, learning_rate, weight_decay, peak_lr, mask, layout, kahan, state_dtype)


def _static(**numbers: Any) -> dict[str, Any]:
    if arrays := [name for name, value in numbers.items() if isinstance(value, jax.Array)]:
        raise OptxError(
            f"{', '.join(arrays)} must be Python numbers, got arrays: with "
            f"optax.inject_hyperparams, pass static_args={tuple(numbers)!r}"
        )
    return numbers


def _scalar(name: str, value: Any) -> Any:
    """A number that may be traced."""
    if not isinstance(value, jax.Array | np.ndarray):
        return checks.non_negative(name, value)
    if value.shape or value.dtype == bool:
        raise checks.refuse(name, value, "one number")
    if value.dtype in (jnp.bfloat16, jnp.float16):
        raise OptxError(
            f"{name} is a {value.dtype} array, which has lost its digits: with "
            "optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32"
        )
    if not isinstance(value, jax.core.Tracer):
        checks.non_negative(name, float(value))
    return value


def _peak(learning_rate: Rate, peak_lr: Any) -> Any:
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


def _build(
    algorithms: Any,
    learning_rate: Rate,
    weight_decay: Scalar,
    peak_lr: Scalar | None,
    mask: Any,
    layout: Layout | None,
    kahan: bool,
    state_dtype: Any,
) -> optax.GradientTransformationExtraArgs:
    if callable(learning_rate):
        rate = learning_rate
    else:
        value = _scalar("learning_rate", learning_rate)
        rate = lambda _: value  # noqa: E731
    # The recipe's rate and decay are 1, and are multiplied by the real ones, which may be traced.
    recipe = Recipe(
        [Group(algorithm, where=where, weight_decay=1.0) for algorithm, where in algorithms],
        constant(1.0),
        decay=mask if isinstance(mask, Selector) else EVERYTHING,
        kahan=kahan,
        state_dtype=state_dtype,
    )
    needs_peak = any(group.algorithm.decays_by_schedule for group in recipe.groups)
    return transformation(
        Settings(
            recipe,
            check_layout(layout),
            rate,
            peak=_peak(learning_rate, peak_lr) if needs_peak else None,
            decay_scale=_scalar("weight_decay", weight_decay),
            mask=None if isinstance(mask, Selector) else mask,
        )
    )
