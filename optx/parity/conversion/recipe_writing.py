"""Write what a set-up was seen to do as a recipe: groups, rules and schedules that have names.

Both readers first find each tensor's `History`. From there on they share this file.
"""

import functools
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from optx.parity.arrays import Array
from optx.parity.identify.replay import DECAY
from optx.parity.identify.schedules import PRECISION, named_schedule
from optx.parity.identify.solving import shortest_decimal
from optx.parity.report import Report
from optx.schedules import from_values
from optx.spec.algorithms import Algorithm
from optx.spec.errors import OptxError
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import Schedule
from optx.spec.selectors import EVERYTHING, Key, Name, Ndim, Selector
from optx.spec.tensors import ROLES, Tensor

Spellings = Mapping[str, Sequence[Tensor]]
"""By name, each way in which a framework may show a tensor. A rule must treat them all alike."""

_CONSTANT = 100
"""A setting that stays within this many times its precision is one number."""
_RANKS = (Ndim(min=2), Ndim(max=1), Ndim(min=2, max=2), Ndim(min=3))
_MOST_KEYS = 12


@dataclass(frozen=True, eq=False)
class History:
    """What a tensor gets at each step of a run.

    Attributes:
        algorithm: Its flags, and those of its numbers that are not in `settings`.
        rates: The learning rate at each step.
        settings: At each step, `DECAY` as a multiple of the rate, and any of the algorithm's own.
        start: The tensor is frozen until this step.
        cautious_decay: Whether the decay is cautious.
        precision: How well the values are known, as a share of the largest.
    """

    algorithm: Algorithm
    rates: Array
    settings: Mapping[str, Array]
    start: int
    cautious_decay: bool
    precision: float


def groups_of(
    histories: Mapping[str, History], shown: Sequence[Schedule] = ()
) -> tuple[Schedule, dict[str, Group]]:
    """The main curve, and for each tensor a group that has everything but its selector.

    The main curve is that of the fastest tensor among those that are trained first.

    Args:
        histories: By the tensor's name.
        shown: Schedules that the set-up holds. Each is kept wherever it gives the values.
    """

    def rank(history: History) -> tuple[float, ...]:
        peak = float(f"{history.rates.max():.4g}")
        return not peak, history.start, -peak, history.precision

    curves: list[Schedule] = []
    groups: dict[History, Group] = {}
    values_of = functools.cache(lambda schedule, steps: schedule.curve(steps))
    for history in sorted(dict.fromkeys(histories.values()), key=rank):
        for schedule in (*curves, *shown):
            if (scale := _multiple(history, values_of(schedule, len(history.rates)))) is not None:
                break
        else:
            schedule, scale = _schedule(history.rates, history.precision), 1.0
        if schedule not in curves:
            curves.append(schedule)
        settings = dict(history.settings)
        if history.algorithm.decays_by_schedule:  # Its λ is the decay at the recipe's peak.
            settings[DECAY] = settings[DECAY] * schedule.peak * scale
        written = {name: _setting(values, history, shown) for name, values in settings.items()}
        decay = written.pop(DECAY)
        groups[history] = Group(
            replace(history.algorithm, **written),
            weight_decay=decay,
            lr_scale=shortest_decimal(scale, history.precision),
            schedule=None if schedule == curves[0] else schedule,
            start_step=history.start,
            cautious_decay=history.cautious_decay and bool(decay),
        )
    return curves[0], {name: groups[history] for name, history in histories.items()}


def _multiple(history: History, curve: Array) -> float | None:
    """The number that the curve is multiplied by to give the tensor's rates, if there is one."""
    rates, curve = history.rates[history.start :], curve[history.start :]
    scale = float(rates.max(initial=0) / (curve.max(initial=0) or np.inf))
    gaps = np.abs(rates - scale * curve)
    return scale if (gaps <= 10 * history.precision * rates.max(initial=0)).all() else None


def _setting(values: Array, history: History, shown: Sequence[Schedule]) -> float | Schedule:
    rates, precision = history.rates, history.precision
    # It is known best, and matters most, where the rate is highest.
    best = float(values[np.argmax(rates)])
    spread = np.abs(values - best) * np.maximum(rates / (rates.max() or 1), 1 / _CONSTANT)
    is_noise = spread.max() <= _CONSTANT * min(precision, PRECISION) * abs(best)
    if is_noise or np.ptp(values) <= precision * abs(best):
        return shortest_decimal(best, precision)
    for schedule in shown:
        if np.allclose(schedule.curve(len(values)), values, rtol=precision, atol=0):
            return schedule
    return _schedule(values, precision)


def _schedule(values: Array, precision: float) -> Schedule:
    """A function of `optx.schedules`, or else a table without the digits that are noise."""
    values, digits = np.maximum(values, 0), round(3 - math.log10(min(precision, PRECISION)))
    named = named_schedule(values, precision)
    return named or from_values([float(f"{x:.{digits}g}") for x in values])


def with_selectors(members: Mapping[Group, Collection[str]], spellings: Spellings) -> list[Group]:
    """The groups in their order, each with a rule for its members among the tensors left to it."""
    groups, left = [], dict(spellings)
    for group, names in members.items():
        groups.append(replace(group, where=selector_for(set(names), left)))
        for name in names:
            del left[name]
    return groups


def selector_for(names: Collection[str], among: Spellings) -> Selector:
    """The plainest selector that takes the tensors of these names, and no others of `among`.

    A plain rule also fits a deeper model, and other spellings of this one.
    """
    return next(
        selector
        for selector in _selectors(names, among)
        if all(selector.matches(x) == (name in names) for name in among for x in among[name])
    )


def _selectors(names: Collection[str], among: Spellings) -> Iterator[Selector]:
    """By rank, by key, by names with any layer number, and last by the names themselves."""
    yield EVERYTHING
    yield from _RANKS
    by_key = list(_by_key(names, among))
    for rank in _RANKS:
        within = {name: own for name, own in among.items() if rank.matches(own[0])}
        by_key += [rank & keys for keys in _by_key(names, within)]
    yield from sorted(by_key, key=_complexity)
    escaped = {re.escape(tensor.name) for name in names for tensor in among[name]}
    for patterns in ({re.sub(r"\d+", r"\\d+", name) for name in escaped}, escaped):
        yield Name(f"^({'|'.join(sorted(patterns))})$")


def _complexity(selector: Selector) -> int:
    """Roles and ranks mean the same in every model, and other keys do not."""
    keys = [key for atom in selector.atoms() for key in getattr(atom, "keys", [ROLES[0]])]
    return sum(2 if key in (*ROLES, "bias") else 3 for key in keys)


def _by_key(names: Collection[str], among: Spellings) -> Iterator[Selector]:
    inside = [own for name, own in among.items() if name in names]
    outside = [own for name, own in among.items() if name not in names]
    if keys := _cover(inside, outside):
        yield Key(*keys)
    if keys := _cover(outside, inside):
        yield ~Key(*keys)


def _cover(wanted: Sequence[Sequence[Tensor]], unwanted: Sequence[Sequence[Tensor]]) -> list[str]:
    """A few keys, of which each wanted tensor has one and no unwanted tensor has any."""
    taken = {key for own in unwanted for tensor in own for key in tensor.key}
    paths = [set.intersection(*(set(tensor.key) for tensor in own)) - taken for own in wanted]
    keys: list[str] = []
    while paths:
        counts = Counter(key for path in paths for key in path if key and not key.isdigit())
        if not counts or len(keys) == _MOST_KEYS:
            return []
        keys.append(max(sorted(counts), key=lambda k: (counts[k], k in (*ROLES, "bias"))))
        paths = [path for path in paths if keys[-1] not in path]
    return sorted(keys)


def verified(recipes: Iterable[Recipe], check: Callable[[Recipe], Report], refusal: str) -> Recipe:
    """The first recipe that the check does not find different.

    Args:
        recipes: The likeliest first. They differ in what the reader could not see.
        check: Runs one beside the user's set-up.
        refusal: How the error begins if all are different. It goes on with the first one's report.
    """
    reports = []
    for recipe in dict.fromkeys(recipes):
        reports.append(report := check(recipe))
        if report.verdict == "inconclusive":
            warnings.warn(f"the recipe was read, but not verified:\n{report}", stacklevel=4)
        if report.verdict != "different":
            return recipe
    raise OptxError(f"{refusal}:\n{reports[0]}")
