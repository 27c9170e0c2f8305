"""Turn the arguments of an Optax-style function, which may be traced, into a transformation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.schedules import Schedule, constant
from optx.spec import checks
from optx.spec.algorithms import Algorithm, running
from optx.spec.algorithms.base import check_hyper
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import EVERYTHING, Selector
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
