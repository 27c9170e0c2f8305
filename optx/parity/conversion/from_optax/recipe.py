"""Read a user's own Optax chain as a recipe."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

import optx_torch
from optx.parity.checking import proxies
from optx.parity.checking.check import check, in_float64_on_the_cpu
from optx.parity.checking.comparison import Sides
from optx.parity.checking.gradients import OPENING_STEPS
from optx.parity.checking.proxies import Likeness, StandIns, Subject, choose_stand_ins
from optx.parity.checking.trial import find_micro_steps
from optx.parity.checking.verdict import is_affordable, is_quick
from optx.parity.conversion.from_optax.counters import may_have_a_schedule
from optx.parity.conversion.from_optax.measuring import Measurement
from optx.parity.conversion.from_optax.twin import torch_twin
from optx.parity.conversion.from_optax.writing import (
    Trainings,
    assemble,
    groups_of,
    refuse_what_recipes_lack,
    with_muons_factor,
)
from optx.parity.identify.replay import DECAY
from optx.parity.pairing.matching import pair
from optx.progress import Progress, progress_bar
from optx.spec import checks
from optx.spec.algorithms import SGD, Frozen
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import resolve
from optx.spec.recipe import Group, Recipe, scheduled_settings
from optx.transforms.trees import describe

_LONGER_BY = 5
"""How much longer the axes of a second set of stand-ins are."""
_SAME_RATE = 1e-4


@checks.checked_keywords
def recipe_from_optax(
    params: Any, tx: Any, *, layout: Layout | None = None, total_steps: int | None = None
) -> Recipe:
    """Read the recipe that an Optax chain carries out, so that torch can run it.

    The chain is a black box. The registered algorithms are fitted to its updates, which gives the
    groups, the decay's mask, the clipping and every setting at every step. Numbers are rounded to
    the short decimals that people write, and curves get their names. The answer is verified with
    `check`, and comes with a warning if that is inconclusive. What a recipe cannot express is
    refused, never approximated.

    Args:
        params: The Flax parameters, or their `jax.eval_shape`.
        tx: The Optax transformation.
        layout: How the tree maps to torch's tensors, as `match` finds it.
        total_steps: The run's length. A chain with a schedule needs it.

    Raises:
        OptxError: If no recipe makes the chain's updates. It names the tensors and what they get.

    Examples:
        >>> import optax
        >>> params = {"kernel": jax.numpy.ones((4, 8))}
        >>> print(recipe_from_optax(params, optax.lion(1e-4, b2=0.98)).groups[0].algorithm)
        Lion(b2=0.98)
    """
    total = None if total_steps is None else checks.integer("total_steps", total_steps, least=1)
    checks.transformation("tx", tx)
    layout = check_layout(layout)
    tensors = [tensor for block in resolve(describe(params), layout) for tensor in block.tensors]
    if complex_ones := [tensor.name for tensor in tensors if "complex" in tensor.dtype]:
        raise OptxError(
            f"a recipe cannot train complex parameters, such as {listing(complex_ones)}"
        )
    if not any(tensor.size and tensor.trainable for tensor in tensors):
        raise OptxError("params has no parameters")
    model, params = torch_twin(tensors), jax.eval_shape(lambda tree: tree, params)
    subject = Subject(model, _plain_sgd, params, tx, pair(model, params, layout), total, None)
    with progress_bar() as progress:
        with in_float64_on_the_cpu():
            recipe = _read(subject, progress)
        make_optimizer = functools.partial(optx_torch.build, recipe)
        report = check(
            model, make_optimizer, params, tx, layout=layout, total_steps=total, progress=progress
        )
    if report.findings:
        raise OptxError(
            "the chain does something that a recipe cannot express. With the nearest recipe in "
            f"torch, {report}"
        )
    if not report.ok:
        warnings.warn(f"the recipe was read, but not verified:\n{report}", stacklevel=3)
    if recipe.notes:
        warnings.warn("; ".join(recipe.notes), stacklevel=3)
    return recipe


def _plain_sgd(model: torch.nn.Module) -> torch.optim.Optimizer:
    """The check chooses its shapes for two sides. This one sets it no limits."""
    return torch.optim.SGD(model.parameters(), lr=1.0)


def _measure(sides: Sides, steps: int, progress: Progress) -> tuple[Measurement, list[Trainings]]:
    """The trainings are listed with each of Muon's factors."""
    find_micro_steps(sides, steps)
    measurement = Measurement(sides[1], steps, progress)
    trainings = measurement.trainings(steps)
    refuse_what_recipes_lack(trainings)
    return measurement, [with_muons_factor(trainings, sides[1].space, x) for x in ADJUSTMENTS]


def _read(subject: Subject, progress: Progress) -> Recipe:
    real, steps = subject.space(), subject.steps
    if not is_quick(real, steps):
        stand_ins = choose_stand_ins(subject, progress)
        doubt = stand_ins.doubt or "its rate or its decay follows the tensors' sizes"
        if stand_ins.likeness is not Likeness.UNPROVEN:
            measurement, readings = _measure(stand_ins.sides, steps, progress)
            if stand_ins.likeness is Likeness.SAME_FORMULAS:
                readings = list(_at_any_size(readings, subject, stand_ins, progress))
            if readings:
                return _write(subject, measurement, readings)
        if not is_affordable(real, steps):
            raise OptxError(
                "the model is too large to run whole, and the chain cannot be read from small "
                f"stand-ins: {doubt}. Read it from a narrower model that gets the same treatment"
            )
    return _write(subject, *_measure(subject.sides(real), steps, progress))


def _at_any_size(
    readings: list[Trainings], subject: Subject, stand_ins: StandIns, progress: Progress
) -> Iterator[Trainings]:
    """The readings that hold on other stand-ins too, and so do not rest on these ones' sizes."""
    shortest = min((n for size, n in stand_ins.lengths.items() if n < size), default=0)
    lengths = proxies.ordered_lengths(subject.pairing, shortest + _LONGER_BY)
    sides = subject.sides(subject.space(proxies.stand_in_leaves(subject.pairing, lengths)))
    steps = min(subject.steps, max(own.start for own in readings[0].values()) + OPENING_STEPS)
    for first, second in zip(readings, _measure(sides, steps, progress)[1], strict=True):
        if all(
            np.allclose(a[: len(b)], b, rtol=_SAME_RATE, atol=0)
            for name, own in second.items()
            for fit in [first[name].fit]
            for a, b in ((fit.rates, own.fit.rates), (fit.settings[DECAY], own.fit.settings[DECAY]))
        ):
            yield first


def _write(subject: Subject, measurement: Measurement, readings: list[Trainings]) -> Recipe:
    def plainness(trainings: Trainings) -> int:
        return len({f"{own.fit.rates.max():.4g}" for own in trainings.values()})

    schedule, groups = groups_of(min(readings, key=plainness))
    curves = [schedule, *(group.schedule for group in groups.values() if group.schedule)]
    if subject.total_steps is None and (
        any(curve.total_steps for curve in curves)
        or any(scheduled_settings(group) or group.start_step for group in groups.values())
    ):
        raise OptxError("the chain has a schedule, which has no end of its own: pass total_steps")
    # A rule must hold for the names and roles in both frameworks.
    tensors = [t for block in subject.pairing.blocks for t in block.tensors if t.trainable]
    tensors += [subject.pairing.tensors[tensor.name] for tensor in tensors]
    # At the rate 0 a tensor stays, and its gradient still counts in the norm.
    still = Group(SGD(), lr_scale=0.0) if measurement.clipping.counts_frozen else Group(Frozen())
    groups = {tensor.name: groups.get(tensor.name, still) for tensor in tensors}
    recipe = assemble(schedule, groups, tensors)
    if measurement.clip_norm:
        recipe = replace(recipe, clip_norm=measurement.clip_norm, clip_eps=measurement.clip_eps)
    return replace(recipe, notes=list(_notes(subject, measurement)))


def _notes(subject: Subject, measurement: Measurement) -> Iterator[str]:
    """What the chain does that is no part of a recipe."""
    side = measurement.side
    if side.micro_steps > 1:
        yield (
            f"the chain averages {side.micro_steps} micro-batches for each update, which the "
            "training loop must now do"
        )
    if measurement.skips_bad_gradients:
        yield "the chain guards against gradients that are NaN, and the recipe does not"
    if subject.total_steps is None and may_have_a_schedule(side.chain):
        yield (
            f"only {OPENING_STEPS} steps were read, and the chain may change after them: "
            "pass total_steps"
        )
