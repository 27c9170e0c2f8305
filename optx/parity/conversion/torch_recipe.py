"""Read a user's own torch set-up as a recipe."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.adapters.torch_optimizers import Ours
from optx.parity.adapters.torch_setup import (
    MakeOptimizer,
    Setup,
    real_optimizers,
    set_up,
    skeleton,
)
from optx.parity.adapters.user_code import undisturbed
from optx.parity.arrays import Array
from optx.parity.checking.check import check
from optx.parity.checking.report import Report
from optx.parity.conversion.timeline import Timeline, record
from optx.schedules import constant, from_values
from optx.spec import checks
from optx.spec.algorithms import Frozen, Muon, running
from optx.spec.errors import OptxError
from optx.spec.layout import Layout
from optx.spec.plan import decide
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import Schedule
from optx.spec.selectors import Name
from optx.spec.tensors import Tensor, is_half
from optx.transforms.recipes import build
from optx_torch import RecipeOptimizer, RecipeScheduler
from optx_torch.model import describe

Treatments = dict[torch.Tensor, Group]
"""For each trained parameter, a group that has everything but its selector."""

_ROUNDING = 1e-12
"""What a scheduler's float64 arithmetic may leave between two multiples of one curve."""


@checks.checked_keywords
def recipe_from_torch(
    model: torch.nn.Module,
    make_optimizer: MakeOptimizer,
    *,
    total_steps: int | None = None,
    torch_clip_norm: float | None = None,
) -> Recipe:
    """Read the recipe that a torch set-up carries out, with exact groups and exact curves.

    It reads ours, the stock optimizers that optx has algorithms for, home-made ones that behave
    as a registered algorithm, and lists of them, under any scheduler or function that depends on
    the step alone. Settings that change become schedules, and a parameter that is unfrozen gets a
    `start_step`. The answer is verified with `check`, and comes with a warning if that is
    inconclusive. What a recipe cannot express is refused, never approximated.

    Args:
        model: The model, which stays untouched. It may be on the `meta` device.
        make_optimizer: As in `check`.
        total_steps: The run's length. Any scheduler but ours needs it.
        torch_clip_norm: The limit, if the loop calls `clip_grad_norm_`.

    Examples:
        >>> def make_optimizer(model):
        ...     return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
        >>> print(recipe_from_torch(torch.nn.Linear(2, 2), make_optimizer).groups[0].algorithm)
        SGD(momentum=0.9, nesterov=True)
    """
    total = None if total_steps is None else checks.integer("total_steps", total_steps, least=1)
    clip_norm = checks.optional(checks.positive)("torch_clip_norm", torch_clip_norm)
    tensors = list(describe(model).values())
    with undisturbed():
        # Real shapes, and no memory: each parameter is one number, expanded.
        twin, _ = skeleton(
            model, lambda _, p: torch.zeros((), dtype=p.dtype, device="cpu").expand(p.shape)
        )
        recipe = _read(set_up(make_optimizer, twin), twin, total, clip_norm)
    params, layout = _abstract_twin(tensors)

    def verified(recipe: Recipe) -> Report:
        tx = build(recipe, layout=layout)
        return check(
            model,
            make_optimizer,
            params,
            tx,
            layout=layout,
            total_steps=total,
            torch_clip_norm=clip_norm,
        )

    report = verified(recipe)
    if report.verdict == "different" and (other := _as_stored(recipe, tensors)) != recipe:
        second = verified(other)
        recipe, report = (recipe, report) if second.verdict == "different" else (other, second)
    if report.verdict == "inconclusive":
        warnings.warn(f"the recipe was read, but not verified:\n{report}", stacklevel=3)
    elif not report.ok:
        raise OptxError(f"the set-up does something that its settings do not show:\n{report}")
    return recipe


def _as_stored(recipe: Recipe, tensors: Sequence[Tensor]) -> Recipe:
    """The recipe with a Muon that knows no modules, where that would change the update."""
    odd = [t for t in tensors if t.fan_in_first or (len(t.shape) > 2 and not t.is_convolution)]
    groups = [
        replace(group, algorithm=replace(group.algorithm, as_stored=True))
        if isinstance(group.algorithm, Muon) and any(map(group.where.matches, odd))
        else group
        for group in recipe.groups
    ]
    return replace(recipe, groups=groups)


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
    ours = [o.recipe for o in optimizers if isinstance(o, RecipeOptimizer)]
    if any(recipe.clip_norm for recipe in ours) and (clip_norm or len(optimizers) > 1):
        raise OptxError(
            "the optimizer clips by itself, and a recipe can clip only once, over everything"
        )
    tensors = describe(model)
    own_curve = [s.schedule for s in setup.schedulers if isinstance(s, RecipeScheduler)]
    if len(ours) == len(optimizers) == 1 and len(own_curve) == len(setup.schedulers):
        schedule = ours[0].schedule
        treatments = _from_our_recipe(record(setup, 1), ours[0], schedule, tensors)
    elif setup.schedulers and total is None:
        raise OptxError("a scheduler's curve has no end of its own: pass total_steps")
    else:
        steps = total if total and setup.schedulers else 1
        schedule, treatments = _from_timelines(record(setup, steps))

    members: dict[Group, list[str]] = {}
    for p, group in treatments.items():
        members.setdefault(group, []).append(tensors[p].name)
    groups = [replace(group, where=_exactly(names)) for group, names in members.items()]
    if frozen := [tensor.name for p, tensor in tensors.items() if p not in treatments]:
        groups.append(Group(Frozen(), where=_exactly(frozen)))
    half = any(is_half(tensor.dtype) for tensor in tensors.values())
    kahan = half and any(group.get("kahan_sum", False) is not False for group in setup.groups)
    recipe = Recipe(groups, schedule, clip_norm=clip_norm, kahan=kahan if half else None)
    if ours:
        kept = {key: getattr(ours[0], key) for key in ("clip_eps", "kahan", "state_dtype", "notes")}
        recipe = replace(recipe, clip_norm=clip_norm or ours[0].clip_norm, **kept)
        recipe = replace(recipe, clip_eps=1e-6) if clip_norm else recipe
    return recipe


def _from_timelines(timelines: Sequence[Timeline]) -> tuple[Schedule, Treatments]:
    """The main curve is that of the fastest group among those that train from the first step."""
    timelines = [timeline for timeline in timelines if timeline.starts]
    if not any(timeline.rates.any() for timeline in timelines):
        raise OptxError("the learning rate is 0 at every step, or no parameter is trained")
    curves: list[tuple[Array, Schedule]] = []
    rates: dict[int, tuple[Schedule, float]] = {}
    for timeline in sorted(timelines, key=lambda t: (not t.rates.any(), _first(t), -t.rates.max())):
        for curve, schedule in curves:
            if (scale := _multiple(timeline.rates, curve, _first(timeline))) is not None:
                rates[id(timeline)] = schedule, scale
                break
        else:
            flat = np.ptp(timeline.rates) == 0
            own = constant(timeline.rates[0]) if flat else from_values(timeline.rates)
            curves.append((timeline.rates, own))
            rates[id(timeline)] = own, 1.0
    main, treatments = curves[0][1], {}
    for timeline in timelines:
        schedule, scale = rates[id(timeline)]
        group = _group(timeline, schedule.peak * scale)
        group = replace(group, lr_scale=scale, schedule=None if schedule is main else schedule)
        for p, start in timeline.starts.items():
            treatments[p] = replace(group, start_step=max(start, group.start_step))
    return main, treatments


def _first(timeline: Timeline) -> int:
    return min(timeline.starts.values())


def _multiple(rates: Array, curve: Array, first: int) -> float | None:
    """The number that `curve` is multiplied by to give `rates`, from step `first` on, if any."""
    rates, curve = rates[first:], curve[first:]
    scale = float(rates.max() / curve.max()) if curve.any() else 0.0
    return scale if np.abs(rates - scale * curve).max() <= _ROUNDING * rates.max() else None


def _group(timeline: Timeline, peak: float) -> Group:
    """All of a group but its rate, whose peak in the recipe is `peak`."""
    first, own = next(iter(timeline.algorithms.values())), timeline.adapter
    settings = {
        name: from_values(x) if isinstance(x, np.ndarray) else x
        for name, x in timeline.settings().items()
    }
    decays = timeline.decays
    if first.decays_by_schedule and own.peak_rate():  # The recipe's η₀ may not be the group's.
        decays = decays * (peak / own.peak_rate())
    return Group(
        replace(first, **settings),
        weight_decay=float(decays[0]) if np.ptp(decays) == 0 else from_values(decays),
        start_step=own.group.get("start_step", 0) if isinstance(own, Ours) else 0,
        cautious_decay=isinstance(own, Ours) and own.group.get("cautious_decay", False),
    )


def _from_our_recipe(
    timelines: Sequence[Timeline],
    recipe: Recipe,
    schedule: Schedule,
    tensors: Mapping[torch.Tensor, Tensor],
) -> Treatments:
    """The groups as they stand, since they may have been edited, with the recipe's own curves."""
    treatments = {}
    for timeline in timelines:
        stated = timeline.adapter.group
        for p in timeline.starts:
            entry = decide(recipe, tensors[p])
            own = entry.schedule if entry else None
            group = _group(timeline, (own or schedule).peak * stated["lr_scale"])
            group = replace(group, lr_scale=stated["lr_scale"], schedule=own)
            if entry and type(entry.algorithm) is type(group.algorithm):
                curves = running.scheduled(entry.algorithm)
                followed = {n: c for n, c in curves.items() if c(0) == getattr(group.algorithm, n)}
                group = replace(group, algorithm=replace(group.algorithm, **followed))
                decay = entry.weight_decay
                if isinstance(decay, Schedule) and decay(0) == stated["weight_decay"]:
                    group = replace(group, weight_decay=decay)
            treatments[p] = group
    return treatments


def _abstract_twin(tensors: Sequence[Tensor]) -> tuple[Mapping[str, Any], Layout]:
    """A flat tree with torch's own names, whose layout tells Muon what torch's modules do."""
    params: dict[str, Any] = {}
    patterns = {}
    for tensor in (t for t in tensors if t.trainable or "float" in t.dtype):
        shape, name = tensor.shape, f"^{re.escape(tensor.name)}$"
        if tensor.is_convolution:
            shape, patterns[name] = (*shape[2:], shape[1], shape[0]), "conv"
        elif tensor.fan_in_first:
            patterns[name] = "i o -> i o"
        leaf = jax.ShapeDtypeStruct(shape, "float32")
        params[f"{tensor.name}.leaf"] = {"kernel": leaf} if name in patterns else leaf
    return params, Layout(rename={r"\.leaf(\.weight)?$": ""}, axes=patterns)
