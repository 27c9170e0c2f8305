"""Muon, with another algorithm beside it, as an Optax optimizer."""

from dataclasses import replace
from typing import Any

import jax
import optax

from optx.spec import checks
from optx.spec.algorithms import (
    AdamW,
    Algorithm,
    Muon,
)
from optx.spec.algorithms.newton_schulz import COEFFICIENTS, Coefficients
from optx.spec.layout import Layout
from optx.spec.selectors import Key, Name, Ndim, Selector
from optx.transforms.aliases.arguments import (
    Options,
    Part,
    Scalar,
    ScalarOrSchedule,
    build,
    curve,
    is_array,
    part,
)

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
