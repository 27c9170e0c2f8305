"""Read a user's own torch set-up as a recipe."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.adapters.torch_groups import HomeMade, identify_group
from optx.parity.adapters.torch_optimizers import Ours
from optx.parity.adapters.torch_setup import (
    MakeOptimizer,
    Setup,
    is_stock,
    real_optimizers,
    set_up,
    skeleton,
)
from optx.parity.adapters.user_code import undisturbed
from optx.parity.checking.check import check
from optx.parity.checking.gradients import SHORT_RUN_STEPS
from optx.parity.conversion.recipe_writing import History, groups_of, verified, with_selectors
from optx.parity.conversion.timeline import Timeline, record
from optx.parity.identify.replay import DECAY
from optx.parity.report import Report
from optx.spec import checks
from optx.spec.algorithms import Frozen, Muon, running
from optx.spec.errors import OptxError
from optx.spec.layout import Layout
from optx.spec.recipe import Group, Recipe, curves_of
from optx.spec.tensors import Tensor, is_half
from optx.transforms.engine import build
from optx_torch import RecipeScheduler
from optx_torch.model import describe

_PRECISION = 1e-13
"""What a scheduler's float64 arithmetic leaves in a value, as a share of the largest."""


@checks.checked_keywords
def recipe_from_torch(
    model: torch.nn.Module,
    make_optimizer: MakeOptimizer,
    *,
    total_steps: int | None = None,
    torch_clip_norm: float | None = None,
) -> Recipe:
    """Read the recipe that a torch set-up carries out, as rules and schedules that have names.

    It reads ours, the stock optimizers that optx has algorithms for, home-made ones that behave
    as a registered algorithm, and lists of them, under any scheduler or function that depends on
    the step alone. Settings that change become schedules, and a parameter that is unfrozen gets a
    `start_step`. The answer is verified with `check`, and comes with a warning if that is
    inconclusive. What a recipe cannot express is refused, never approximated.

    Args:
        model: The model, which stays untouched. It may be on the `meta` device.
        make_optimizer: As in `check`.
        total_steps: The run's length. It may be left out if a recipe or a scheduler knows it, and
            for stock optimizers without a scheduler.
        torch_clip_norm: The limit, if the loop calls `clip_grad_norm_`.

    Raises:
        OptxError: If no recipe makes the set-up's updates, or if the run's length is needed.

    Examples:
        >>> def make_optimizer(model):
        ...     return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
        >>> print(recipe_from_torch(torch.nn.Linear(2, 2), make_optimizer).groups[0].algorithm)
        SGD(momentum=0.9, nesterov=True)
    """
    total = None if total_steps is None else checks.integer("total_steps", total_steps, least=1)
    clip_norm = checks.optional(checks.positive)("torch_clip_norm", torch_clip_norm)
    with undisturbed():
        # Real shapes, and no memory: each parameter is one number, expanded.
        twin, _ = skeleton(
            model, lambda _, p: torch.zeros((), dtype=p.dtype, device="cpu").expand(p.shape)
        )
        setup = set_up(make_optimizer, twin)
    options = _options(setup, clip_norm)
    steps = total or _length(setup)
    tensors = list(describe(model).values())

    def compare(recipe: Recipe, *, with_roles: bool = False) -> Report:
        params, layout = _abstract_twin(tensors, with_roles)
        tx = build(recipe, layout=layout)
        return check(
            model,
            make_optimizer,
            params,
            tx,
            layout=layout,
            total_steps=steps,
            torch_clip_norm=clip_norm,
        )

    if len(setup.ours) == len(setup.optimizers) == 1:
        # Its own rules hold, unless its groups were edited or it has only a part of the model.
        with contextlib.suppress(OptxError):
            if compare(own := replace(setup.ours[0].recipe, **options), with_roles=True).ok:
                return own
    with undisturbed():
        recipe = replace(_read(setup, describe(twin), steps), **options)
    refusal = "the set-up does something that its settings do not show"
    return verified(_variants(recipe, tensors), compare, refusal)


def _options(setup: Setup, clip_norm: float | None) -> dict[str, Any]:
    """The keywords of `Recipe` that the loop and our own optimizer decide."""
    optimizers = real_optimizers(setup.optimizers)
    if not optimizers:
        raise OptxError(
            "make_optimizer returned no torch.optim.Optimizer, so there are no groups to read"
        )
    if any(own.recipe.clip_norm for own in setup.ours) and (clip_norm or len(optimizers) > 1):
        raise OptxError(
            "the optimizer clips by itself, and a recipe can clip only once, over everything"
        )
    kept = ("clip_norm", "clip_eps", "kahan", "state_dtype", "notes")
    off_by_default = ("stochastic_rounding", "skip_nonfinite", "ema")
    options = {
        key: getattr(own.recipe, key) for own in setup.ours[:1] for key in kept + off_by_default
    }
    return options | ({"clip_norm": clip_norm, "clip_eps": 1e-6} if clip_norm else {})


def _length(setup: Setup) -> int:
    """The run's length, or else enough steps to pass all that our own recipes change."""
    if known := setup.known_length():
        return known
    if not all(isinstance(scheduler, RecipeScheduler) for scheduler in setup.schedulers):
        raise OptxError(
            "the scheduler may change a setting at any step, and does not state the run's length "
            "in updates: pass total_steps"
        )
    adapters = (identify_group(group, o) for o in setup.optimizers for group in o.param_groups)
    if not all(map(is_stock, setup.optimizers)) or any(isinstance(x, HomeMade) for x in adapters):
        raise OptxError("the optimizer may have a schedule of its own: pass total_steps")
    lengths = [curve.total_steps or 0 for own in setup.ours for curve in curves_of(own.recipe)]
    starts = [group.get("start_step", 0) for group in setup.groups]
    return max([*lengths, *starts]) + SHORT_RUN_STEPS


def _read(setup: Setup, tensors: Mapping[torch.Tensor, Tensor], steps: int) -> Recipe:
    is_constant = not setup.schedulers and all(map(is_stock, setup.optimizers))
    timelines = record(setup, 1 if is_constant else steps)
    histories = {tensors[p].name: own for line in timelines for p, own in _histories(line)}
    if not any(history.rates.any() for history in histories.values()):
        raise OptxError("the learning rate is 0 at every step, or no parameter is trained")
    schedule, groups = groups_of(histories, [x for o in setup.ours for x in curves_of(o.recipe)])

    frozen = [tensor.name for tensor in tensors.values() if tensor.name not in groups]
    members = {Group(Frozen()): frozen} if frozen else {}
    # In the optimizer's order, since a checkpoint of it may know parameters by position only.
    for name, group in groups.items():
        members.setdefault(group, []).append(name)
    spellings = {tensor.name: _spellings(tensor) for tensor in tensors.values()}
    compensated = [
        running.COMPENSATION in line.adapter.dtypes(p)
        for line in timelines
        for p in line.starts
        if is_half(tensors[p].dtype)
    ]
    kahan = any(compensated) if compensated else None
    return Recipe(with_selectors(members, spellings), schedule, kahan=kahan)


def _histories(timeline: Timeline) -> Iterator[tuple[torch.Tensor, History]]:
    """Each trained parameter of one group, with its history."""
    adapter, settings = timeline.adapter, timeline.settings()
    changing = {name: x for name, x in settings.items() if isinstance(x, np.ndarray)}
    algorithm, decays = next(iter(timeline.algorithms.values())), timeline.decays
    if algorithm.decays_by_schedule:
        decays = decays / (adapter.peak_rate() or 1.0)
    ours = adapter.group if isinstance(adapter, Ours) else {}
    by_start = {
        start: History(
            algorithm,
            timeline.rates,
            changing | {DECAY: decays},
            max(start, ours.get("start_step", 0)),
            ours.get("cautious_decay", False),
            _PRECISION,
        )
        for start in set(timeline.starts.values())
    }
    return ((p, by_start[start]) for p, start in timeline.starts.items())


def _spellings(tensor: Tensor) -> list[Tensor]:
    """The Flax model is not known, and may give a tensor another role than torch's module does."""
    aliases = () if tensor.has_embedding_name else tensor.aliases
    return [tensor, replace(tensor, role=None), *(replace(tensor, name=name) for name in aliases)]


def _variants(recipe: Recipe, tensors: Sequence[Tensor]) -> Iterator[Recipe]:
    """The recipe, and others that differ in what a group's settings do not show."""
    # A Muon that knows no modules takes each tensor for one matrix.
    odd = [t for t in tensors if t.fan_in_first or (len(t.shape) > 2 and not t.is_convolution)]
    taken = [next(g for g in recipe.groups if g.where.matches(tensor)) for tensor in odd]
    as_stored = [
        replace(group, algorithm=replace(group.algorithm, as_stored=True))
        if isinstance(group.algorithm, Muon) and group in taken
        else group
        for group in recipe.groups
    ]
    # A home-made optimizer may compensate without saying so.
    may_compensate = recipe.kahan is False and not recipe.stochastic_rounding
    for kahan in (False, True) if may_compensate else (recipe.kahan,):
        yield replace(recipe, kahan=kahan)
        yield replace(recipe, kahan=kahan, groups=as_stored)


def _abstract_twin(tensors: Sequence[Tensor], with_roles: bool) -> tuple[Mapping[str, Any], Layout]:
    """A flat tree with torch's own names, whose layout tells Muon what torch's modules do.

    With `with_roles` its leaves have their Flax keys, which `Key` and `FanIn` read.
    """
    params: dict[str, Any] = {}
    patterns = {}
    for tensor in (t for t in tensors if t.trainable or "float" in t.dtype):
        shape, name = tensor.shape, f"^{re.escape(tensor.name)}$"
        if tensor.is_transposed:
            window = " ".join(f"w{axis}" for axis in range(len(shape) - 2))
            shape, patterns[name] = (*shape[2:], *shape[:2]), f"{window} i o -> i o {window}"
        elif tensor.is_convolution:
            shape, patterns[name] = (*shape[2:], shape[1], shape[0]), "conv"
        elif tensor.fan_in_first:
            patterns[name] = "i o -> i o"
        elif with_roles and tensor.role == "kernel" and len(shape) > 1:
            stack = "".join(f"s{axis} " for axis in range(len(shape) - 2))
            shape, patterns[name] = (*shape[:-2], shape[-1], shape[-2]), f"{stack}i o -> {stack}o i"
        key = tensor.role if with_roles and tensor.role in ("embedding", "scale") else None
        key, leaf = "kernel" if name in patterns else key, jax.ShapeDtypeStruct(shape, tensor.dtype)
        params[f"{tensor.name}.leaf"] = {key: leaf} if key else leaf
    return params, Layout(rename={r"\.leaf(\.weight)?$": ""}, axes=patterns)
