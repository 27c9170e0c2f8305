"""Read a user's own torch set-up as a recipe."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from optx import schedules
from optx.parity.adapters.torch_groups import dialect
from optx.parity.adapters.torch_model import skeleton
from optx.parity.adapters.torch_setup import (
    MakeOptimizer,
    Setup,
    real_optimizers,
    set_up,
)
from optx.parity.adapters.user_code import undisturbed
from optx.parity.arrays import Array
from optx.parity.checking.check import check
from optx.spec import checks
from optx.spec.algorithms import Algorithm, Frozen
from optx.spec.errors import OptxError
from optx.spec.layout import Layout
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import Name
from optx.spec.tensors import Tensor, is_half
from optx.transforms.recipes import build
from optx_torch import RecipeOptimizer, RecipeScheduler
from optx_torch.model import describe

_CYCLED = ("betas", "beta1", "beta2", "momentum", "weight_decay", "eps")


@checks.checked_keywords
def recipe_from_torch(
    model: torch.nn.Module,
    make_optimizer: MakeOptimizer,
    *,
    total_steps: int | None = None,
    clip_norm: float | None = None,
) -> Recipe:
    """The recipe that a torch set-up carries out, with exact groups and the exact curve.

    It reads `torch.optim.AdamW`, `Adam` without L2, `torch.optim.Muon`, `optimi.StableAdamW`,
    ours, and lists of them, under any scheduler or function that depends on the step alone. The
    answer is verified with `check`, and comes with a warning if that is inconclusive. What a
    recipe cannot express is refused, never approximated.

    Args:
        model: The model, which stays untouched. It may be on the `meta` device.
        make_optimizer: As in `check`.
        total_steps: The run's length. Any scheduler but ours needs it.
        clip_norm: The limit, if the loop calls `clip_grad_norm_`.
    """
    total = None if total_steps is None else checks.whole("total_steps", total_steps, least=1)
    clip_norm = checks.optional(checks.positive)("clip_norm", clip_norm)
    tensors = list(describe(model).values())
    with undisturbed():
        # Real shapes, and no memory: each parameter is one number, expanded.
        twin, _ = skeleton(model, lambda _, p: torch.zeros((), dtype=p.dtype).expand(p.shape))
        recipe = _read(set_up(make_optimizer, twin), twin, total, clip_norm)
    params, layout = _abstract_twin(tensors)
    report = check(
        model,
        make_optimizer,
        params,
        build(recipe, layout=layout),
        layout=layout,
        total_steps=total,
        torch_clip_norm=clip_norm,
    )
    if report.verdict == "inconclusive":
        warnings.warn(f"the recipe was read, but not verified:\n{report}", stacklevel=3)
    elif not report.ok:
        raise OptxError(f"the set-up does something that its settings do not show:\n{report}")
    return recipe


def _exactly(names: Sequence[str]) -> Name:
    return Name(f"^({'|'.join(map(re.escape, names))})$")


def _read(
    setup: Setup, model: torch.nn.Module, total: int | None, clip_norm: float | None
) -> Recipe:
    optimizers = real_optimizers(setup.optimizers)
    if not optimizers:
        raise OptxError(
            "make_optimizer returned no torch.optim.Optimizer, so there are no groups to read"
        )
    setup.schedule(0)
    owned = [(o, group) for o in optimizers for group in o.param_groups]
    algorithms = [dialect(group, o).algorithm for o, group in owned]
    ours = [o.recipe for o in optimizers if isinstance(o, RecipeOptimizer)]
    if any(recipe.clip_norm for recipe in ours) and (clip_norm or len(optimizers) > 1):
        raise OptxError(
            "the optimizer clips by itself, and a recipe can clip only once, over everything"
        )

    own_curve = [s.schedule for s in setup.schedulers if isinstance(s, RecipeScheduler)]
    if len(own_curve) == len(setup.schedulers) == len(optimizers) == 1:
        schedule, scales = own_curve[0], [group["lr_scale"] for _, group in owned]
    else:
        schedule, scales = _curve(setup, total)

    tensors = describe(model)
    members: dict[tuple[Algorithm, float, float], list[str]] = {}
    for (_, group), algorithm, scale in zip(owned, algorithms, scales, strict=True):
        decay = float(group["weight_decay"])
        if (
            algorithm.decays_by_schedule
        ):  # The recipe's η₀ is its curve's peak; the group may have another.
            peak = (
                group.get("peak_lr")
                or group.get("max_lr")
                or group.get("initial_lr")
                or group["lr"]
            )
            decay *= schedule.peak * scale / peak
        names = [tensors[p].name for p in group["params"] if p.requires_grad]
        members.setdefault((algorithm, decay, scale), []).extend(names)
    groups = [
        Group(algorithm, where=_exactly(names), weight_decay=decay, lr_scale=scale)
        for (algorithm, decay, scale), names in members.items()
        if names
    ]
    trained = {name for names in members.values() for name in names}
    if frozen := [tensor.name for tensor in tensors.values() if tensor.name not in trained]:
        groups.append(Group(Frozen(), where=_exactly(frozen)))
    half = any(is_half(tensor.dtype) for tensor in tensors.values())
    kahan = half and any(group.get("kahan_sum", False) is not False for _, group in owned)
    recipe = Recipe(groups, schedule, clip_norm=clip_norm, kahan=kahan)
    if ours:
        kept = {key: getattr(ours[0], key) for key in ("clip_eps", "kahan", "state_dtype", "notes")}
        recipe = replace(recipe, clip_norm=clip_norm or ours[0].clip_norm, **kept)
        recipe = replace(recipe, clip_eps=1e-6) if clip_norm else recipe
    return recipe


def _curve(setup: Setup, total: int | None) -> tuple[schedules.Schedule, list[float]]:
    """One curve, and each group's multiple of it."""
    if setup.schedulers and total is None:
        raise OptxError("a scheduler's curve has no end of its own: pass total_steps")
    table = _rate_table(setup, total or 1)
    peaks = table.max(axis=0)
    curve = table[:, np.argmax(peaks)]
    if not curve.any():
        raise OptxError("the learning rate is 0 at every step")
    scales = peaks / curve.max()
    for index in np.flatnonzero(
        np.abs(table - curve[:, None] * scales).max(axis=0) > 1e-12 * peaks
    ):
        raise OptxError(
            f"the rate of group {index} is not a multiple of that of group {np.argmax(peaks)} (is "
            "there an absolute floor, such as eta_min?), and a recipe has one curve"
        )
    flat = np.ptp(curve) == 0
    return schedules.constant(curve[0]) if flat else schedules.from_values(curve), scales.tolist()


def _rate_table(setup: Setup, steps: int) -> Array:
    """Each group's rate at each step. A scheduler that changes more than the rate is refused."""
    watched = [
        (group, key, group[key]) for group in setup.groups for key in _CYCLED if key in group
    ]
    table = np.empty((steps, len(setup.groups)))
    for step in range(steps):
        if step:
            setup.schedule(step)
        table[step] = setup.rates()
        for group, key, value in watched:
            if group[key] != value:
                raise OptxError(
                    f"the scheduler is cycling {key}, which a recipe cannot express "
                    "(OneCycleLR and CyclicLR take cycle_momentum=False)"
                )
    return table


def _abstract_twin(tensors: Sequence[Tensor]) -> tuple[Mapping[str, Any], Layout]:
    """A flat tree with torch's own names and orientation."""
    floats = [t for t in tensors if t.trainable or "float" in t.dtype]
    params = {
        f"{tensor.name}.leaf": jax.ShapeDtypeStruct(tensor.shape, "float32") for tensor in floats
    }
    return params, Layout(rename={r"\.leaf$": ""})
