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
