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
