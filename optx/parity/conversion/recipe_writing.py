"""Write what a set-up was seen to do as groups, rules and schedules that have names."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.space import Space
from optx.parity.identify.candidates import OtherAdam, is_offered, title
from optx.parity.identify.replay import DECAY, GAIN, Fit
from optx.parity.identify.schedules import PRECISION, named_schedule
from optx.parity.identify.solving import short
from optx.schedules import from_values
from optx.spec.algorithms import Algorithm, Muon
from optx.spec.errors import OptxError, listing
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import Schedule
from optx.spec.selectors import EVERYTHING, Key, Name, Ndim, Selector
from optx.spec.tensors import ROLES, Tensor


@dataclass(frozen=True)
class Training:
    """A tensor is frozen until `start`, and from there on it gets what `fit` says."""

    fit: Fit
    start: int


Trainings = Mapping[str, Training]

_CONSTANT = 100
"""A setting that stays within this many times its precision is one number."""


def refuse_what_recipes_lack(trainings: Trainings) -> None:
    problems: dict[str, list[str]] = {}
    for name, training in trainings.items():
        if problem := _problem(training.fit):
            problems.setdefault(problem, []).append(name)
    if problems:
        sentences = (f"it gives {listing(names, 3)} {what}" for what, names in problems.items())
        raise OptxError(f"a recipe cannot express this chain: {'; '.join(sentences)}")


def _problem(fit: Fit) -> str | None:
    algorithm, name = fit.algorithm, title(fit.algorithm)
    if getattr(algorithm, "rate_inside", False) and name == "SGD":
        return "SGD with the learning rate inside the velocity"
    if isinstance(algorithm, OtherAdam) and name == "Adam":
        name += (
            " with another ε"
            if algorithm.eps_root or algorithm.raw_eps
            else " with another Nesterov momentum"
        )
    if not is_offered(algorithm):
        return f"{name}, which is not a registered algorithm"
    if (scaled := np.flatnonzero(fit.settings[GAIN] != 1)).size:
        return f"gradients that are scaled at step {scaled[0]:,}"
    if fit.shrinks.any():
        return f"a decay at step {np.argmax(fit.shrinks != 0):,}, where the learning rate is 0"
    for what, values in (("learning rate", fit.rates), ("decay", fit.settings[DECAY])):
        if values.min() < -_precision(fit) * np.abs(values).max():
            return f"a negative {what}"
    return None


def with_muons_factor(trainings: Trainings, space: Space, adjust_lr: str) -> Trainings:
    """The same updates, with this factor for Muon and the rest in the rate."""

    def one(name: str, training: Training) -> Training:
        fit = training.fit
        if not isinstance(fit.algorithm, Muon):
            return training
        tensor = space.shape(name), space.form(name)
        other = replace(fit.algorithm, adjust_lr=adjust_lr)
        ratio = fit.algorithm._factor_for(*tensor) / other._factor_for(*tensor)
        settings = {**fit.settings, DECAY: fit.settings[DECAY] / ratio}
        fit = replace(fit, algorithm=other, rates=fit.rates * ratio, settings=settings)
        return replace(training, fit=fit)

    return {name: one(name, training) for name, training in trainings.items()}


def _precision(fit: Fit) -> float:
    return max(PRECISION, 3 * fit.noise)


def _schedule(values: Array, start: int, precision: float) -> Schedule:
    """`values` begin at step `start`, before which they do not matter."""
    whole = np.maximum(np.concatenate([np.full(start, values[0]), values]), 0)
    return named_schedule(whole, precision) or from_values([float(f"{x:.12g}") for x in whole])


def _setting(training: Training, name: str) -> float | Schedule:
    fit, values = training.fit, training.fit.settings[name]
    # It is known best where the rate is highest.
    best, precision = float(values[np.argmax(fit.rates)]), _precision(fit)
    spread = np.abs(values - best) * np.maximum(fit.rates / fit.rates.max(), 1 / _CONSTANT)
    if spread.max() <= _CONSTANT * PRECISION * abs(best) or np.ptp(values) <= precision * abs(best):
        return short(best, precision)
    return _schedule(values, training.start, precision)


def _multiple(training: Training, curve: Array) -> float:
    """The number that the curve is multiplied by to give the tensor's rates, or 0."""
    rates, curve = training.fit.rates, curve[training.start :]
    scale = float(rates.max() / (curve.max() or np.inf))
    gap = np.abs(rates - scale * curve).max()
    return scale if gap <= 10 * _precision(training.fit) * rates.max() else 0.0


def groups_of(trainings: Trainings) -> tuple[Schedule, dict[str, Group]]:
    """The main curve, and for each tensor a group that has everything but its selector."""
    curves: list[tuple[Array, Schedule]] = []
    groups = {}

    def rank(name: str) -> tuple[Any, ...]:
        fit = trainings[name].fit
        return trainings[name].start, -float(f"{fit.rates.max():.4g}"), fit.noise > PRECISION

    for name in sorted(trainings, key=rank):
        training = trainings[name]
        fit, precision = training.fit, _precision(training.fit)
        multiples = ((own, _multiple(training, curve)) for curve, own in curves)
        schedule, scale = next((pair for pair in multiples if pair[1]), (None, 1.0))
        if schedule is None:
            schedule = _schedule(fit.rates, training.start, precision)
            curves.append((schedule.curve(training.start + fit.steps), schedule))
        own = {key: _setting(training, key) for key in fit.settings if key != GAIN}
        groups[name] = Group(
            replace(fit.algorithm, **{key: x for key, x in own.items() if key != DECAY}),
            weight_decay=own[DECAY],
            lr_scale=short(scale, precision),
            schedule=None if schedule is curves[0][1] else schedule,
            start_step=training.start,
            cautious_decay=fit.cautious and bool(own[DECAY]),
        )
    return curves[0][1], groups


def _without_decay(group: Group) -> Group:
    algorithm: Algorithm = group.algorithm
    if hasattr(algorithm, "decay_by"):
        algorithm = replace(algorithm, decay_by=type(algorithm).decay_by)  # type: ignore[call-arg]
    return replace(group, algorithm=algorithm, weight_decay=0.0, cautious_decay=False)


def assemble(schedule: Schedule, groups: Mapping[str, Group], tensors: Sequence[Tensor]) -> Recipe:
    """Merge groups that differ only in having a decay, and find a selector for each."""
    decayed = {name for name, group in groups.items() if group.weight_decay}
    hosts = {_without_decay(groups[name]): groups[name] for name in sorted(decayed)}
    members: dict[Group, set[str]] = {}
    guests = set()
    for name, group in groups.items():
        if name not in decayed:
            group = hosts.get(_without_decay(group), _without_decay(group))
            guests |= {name} if group.weight_decay else set()
        members.setdefault(group, set()).add(name)
    concerned = [tensor for tensor in tensors if tensor.name in decayed or tensor.name in guests]
    decay = selector_for(decayed, concerned) if guests else EVERYTHING

    ordered = []
    while members:
        left = [t for t in tensors if any(t.name in names for names in members.values())]
        # The rest goes to the last group, which had best be one that takes any tensor.
        group = min(members, key=lambda g: (not g.algorithm.min_ndim, len(members[g])))
        ordered.append(replace(group, where=selector_for(members.pop(group), left)))
    return Recipe(ordered, schedule, decay=decay)


_RANKS = (Ndim(min=2), Ndim(max=1), Ndim(min=2, max=2), Ndim(min=3))
_MOST_KEYS = 12


def selector_for(names: Collection[str], among: Sequence[Tensor]) -> Selector:
    """The plainest selector that takes those of `among` that have these names, and no others."""
    return next(
        selector
        for selector in _guesses(names, among)
        if all(selector.matches(tensor) == (tensor.name in names) for tensor in among)
    )


def _guesses(names: Collection[str], among: Sequence[Tensor]) -> Iterator[Selector]:
    yield EVERYTHING
    yield from _RANKS
    by_key = list(_by_key(names, among))
    for rank in _RANKS:
        within = [tensor for tensor in among if rank.matches(tensor)]
        by_key += [rank & keys for keys in _by_key(names, within)]
    yield from sorted(by_key, key=_complexity)
    escaped = sorted(map(re.escape, names))
    for spellings in ({re.sub(r"\d+", r"\\d+", name) for name in escaped}, escaped):
        yield Name(f"^({'|'.join(sorted(spellings))})$")


def _complexity(selector: Selector) -> int:
    """Roles and ranks mean the same in every model, and other keys do not."""
    keys = [key for atom in selector.atoms() for key in getattr(atom, "keys", [ROLES[0]])]
    return sum(2 if key in (*ROLES, "bias") else 3 for key in keys)


def _by_key(names: Collection[str], among: Sequence[Tensor]) -> Iterator[Selector]:
    inside = [set(tensor.key) for tensor in among if tensor.name in names]
    outside = [set(tensor.key) for tensor in among if tensor.name not in names]
    if keys := _cover(inside, outside):
        yield Key(*keys)
    if keys := _cover(outside, inside):
        yield ~Key(*keys)


def _cover(wanted: list[set[str]], unwanted: list[set[str]]) -> list[str]:
    """A few keys, of which each wanted path has one and no unwanted path has any."""
    taken = set[str]().union(*unwanted)
    keys: list[str] = []
    while wanted:
        counts = Counter(
            key for path in wanted for key in path - taken if key and not key.isdigit()
        )
        if not counts or len(keys) == _MOST_KEYS:
            return []
        keys.append(max(sorted(counts), key=lambda k: (counts[k], k in (*ROLES, "bias"))))
        wanted = [path for path in wanted if keys[-1] not in path]
    return sorted(keys)
