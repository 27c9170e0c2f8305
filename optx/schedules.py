"""Schedules for the learning rate, βs, momentum and decay.

Each is an Optax schedule too, and can be saved in a recipe.

`total_steps` includes the warm-up. A run of `N` updates reads steps 0 to `N - 1`; from step `N`
on a schedule holds the value that its curve approaches there.

Examples:
    >>> warmup_cosine(1.0, total_steps=10, warmup_steps=2)(6)
    0.5
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.schedule import MAX_PHASES, Floats, Phase, Phased, Schedule, named, ramp, tabulate

__all__ = [
    "Schedule",
    "constant",
    "cool_down",
    "cosine_restarts",
    "from_function",
    "from_values",
    "join",
    "linear",
    "step_decay",
    "warmup_cosine",
    "warmup_inverse_sqrt",
    "warmup_linear",
    "wsd",
]

_DECAYS = ("linear", "cosine", "one_minus_sqrt")


def _warmup(total_steps: int, warmup_steps: int, start: float, end: float) -> tuple[int, Phase]:
    """Check the settings that all schedules share; return the run's length and its warm-up."""
    total = checks.integer("total_steps", total_steps, least=1)
    steps = checks.warmup("warmup_steps", warmup_steps, "total_steps", total)
    checks.non_negative("end_ratio", end)
    return total, ramp("linear", 0, steps, checks.non_negative("start_ratio", start), 1.0)


@named
@checks.checked_keywords
def constant(peak: float) -> Schedule:
    """The same rate at every step."""
    return Phased(peak)


@named
@checks.checked_keywords
def warmup_cosine(
    peak: float,
    *,
    total_steps: int,
    warmup_steps: int = 0,
    start_ratio: float = 0.0,
    end_ratio: float = 0.0,
) -> Schedule:
    """A line from `start_ratio × peak` to the peak, then half a cosine to `end_ratio × peak`."""
    total, warmup = _warmup(total_steps, warmup_steps, start_ratio, end_ratio)
    return Phased(peak, (warmup, ramp("cosine", warmup.until, total, 1.0, end_ratio)))


@named
@checks.checked_keywords
def warmup_linear(
    peak: float,
    *,
    total_steps: int,
    warmup_steps: int = 0,
    start_ratio: float = 0.0,
    end_ratio: float = 0.0,
) -> Schedule:
    """A line from `start_ratio × peak` to the peak, then a line to `end_ratio × peak`."""
    total, warmup = _warmup(total_steps, warmup_steps, start_ratio, end_ratio)
    return Phased(peak, (warmup, ramp("linear", warmup.until, total, 1.0, end_ratio)))


@named
@checks.checked_keywords
def warmup_inverse_sqrt(
    peak: float,
    *,
    total_steps: int,
    warmup_steps: int = 0,
    start_ratio: float = 0.0,
    end_ratio: float = 0.0,
    timescale: float | None = None,
) -> Schedule:
    """A warm-up, then `peak / √(1 + (step - warmup_steps) / timescale)`.

    `timescale` defaults to `warmup_steps`. The rate never falls below `end_ratio × peak`.
    """
    total, warmup = _warmup(total_steps, warmup_steps, start_ratio, end_ratio)
    if timescale is None and not warmup.until:
        raise OptxError("with warmup_steps=0 the inverse square root needs a timescale")
    length = checks.positive("timescale", warmup.until if timescale is None else timescale)
    origin = warmup.until - length
    decay = Phase(
        "inverse_power", until=total, end=end_ratio, origin=origin, length=length, power=0.5
    )
    return Phased(peak, (warmup, decay))


@named
@checks.checked_keywords
def wsd(
    peak: float,
    *,
    total_steps: int,
    decay_steps: int,
    warmup_steps: int = 0,
    start_ratio: float = 0.0,
    end_ratio: float = 0.0,
    decay: str = "linear",
) -> Schedule:
    """Warm up, stay at the peak, and decay over the last `decay_steps`.

    `decay` is `"linear"`, `"cosine"` or `"one_minus_sqrt"`.
    """
    total, warmup = _warmup(total_steps, warmup_steps, start_ratio, end_ratio)
    shape = checks.choice("decay", decay, _DECAYS)
    stable_until = total - checks.integer("decay_steps", decay_steps)
    if stable_until < warmup.until:
        raise OptxError(
            f"warmup_steps={warmup_steps} and decay_steps={decay_steps} "
            f"are longer than the run, total_steps={total}"
        )
    stable = Phase("constant", until=stable_until)
    return Phased(peak, (warmup, stable, ramp(shape, stable_until, total, 1.0, end_ratio)))


@checks.checked_keywords
def from_values(values: Sequence[float] | ArrayLike, *, peak: float | None = None) -> Schedule:
    """Any curve, as one rate per step.

    `peak` is the η₀ of decay by the schedule, and defaults to the largest value.
    """
    return tabulate(values, peak)


@checks.checked_keywords
def from_function(
    function: Callable[[int], float], *, total_steps: int, peak: float | None = None
) -> Schedule:
    """Any curve, as a function of the step. It is called once for each step, now.

    A recipe file holds its values, since loading one runs no code. `peak` is as in `from_values`.
    """
    if not callable(function):
        raise checks.refuse("function", function, "a function of the step")
    values = np.empty(checks.integer("total_steps", total_steps, least=1))
    for step in range(len(values)):
        try:
            values[step] = function(step)
        except Exception as error:
            raise OptxError(f"the schedule's function fails at step {step:,}: {error!r}") from error
    return tabulate(values, peak)


@named
@checks.checked_keywords
def linear(start: float, end: float, *, total_steps: int) -> Schedule:
    """A line from `start` at step 0 to `end` at `total_steps`, and `end` from there on.

    Examples:
        >>> momentum = linear(0.85, 0.95, total_steps=300)
        >>> round(momentum(150), 9), momentum(1000)
        (0.9, 0.95)
    """
    start, end = checks.non_negative("start", start), checks.non_negative("end", end)
    total, peak = checks.integer("total_steps", total_steps, least=1), max(start, end)
    return Phased(peak, (ramp("linear", 0, total, start / (peak or 1), end / (peak or 1)),))


def _steps(name: str, values: object, total: int) -> list[int]:
    if not isinstance(values, list | tuple | range | np.ndarray):
        raise checks.refuse(name, values, "a list of steps")
    steps = [checks.integer(f"each of the {name}", x, least=1, most=total) for x in values]
    if steps != sorted(set(steps)):
        raise checks.refuse(name, steps, "in ascending order")
    return steps


@named
@checks.checked_keywords
def step_decay(
    peak: float,
    *,
    total_steps: int,
    milestones: Sequence[int] | None = None,
    every: int | None = None,
    factor: float = 0.1,
    warmup_steps: int = 0,
    start_ratio: float = 0.0,
) -> Schedule:
    """Multiply the rate by `factor` at each of the `milestones`, or `every` so many steps.

    These are torch's `MultiStepLR` and `StepLR`. Both count from step 0, warm-up included.
    """
    total, warmup = _warmup(total_steps, warmup_steps, start_ratio, 0.0)
    if (milestones is None) == (every is None):
        raise OptxError("step_decay takes either milestones or every")
    if every is not None:
        period = checks.integer("every", every, least=max(1, -(-total // MAX_PHASES)))
        milestones = range(period, total, period)
    drops, factor = _steps("milestones", milestones, total), checks.non_negative("factor", factor)
    if drops and drops[0] < warmup.until:
        raise OptxError(
            f"the rate would drop at step {drops[0]}, inside warmup_steps={warmup.until}"
        )
    levels = (
        Phase("constant", until=end, start=factor**n) for n, end in enumerate([*drops, total])
    )
    return Phased(peak, (warmup, *levels))


@named
@checks.checked_keywords
def cosine_restarts(
    peak: float,
    *,
    total_steps: int,
    period: int,
    period_factor: float = 1.0,
    peak_factor: float = 1.0,
    warmup_steps: int = 0,
    start_ratio: float = 0.0,
    end_ratio: float = 0.0,
) -> Schedule:
    """After a warm-up, half cosines down to `end_ratio × peak` that start again from the top.

    The first takes `period` steps. Each next one is `period_factor` times as long, and starts
    `peak_factor` times as high. This is torch's `CosineAnnealingWarmRestarts`.
    """
    total, warmup = _warmup(total_steps, warmup_steps, start_ratio, end_ratio)
    length, top = float(checks.integer("period", period, least=1)), 1.0
    growth = checks.positive("period_factor", period_factor)
    fall, phases = checks.non_negative("peak_factor", peak_factor), [warmup]
    while (first := phases[-1].until) < total and len(phases) <= MAX_PHASES + 1:
        steps = max(1, round(length))
        until = min(first + steps, total)
        phases.append(
            Phase("cosine", until=until, start=top, end=end_ratio, origin=first, length=steps)
        )
        length, top = length * growth, top * fall
    return Phased(peak, tuple(phases))


def _schedule(name: str, value: object) -> Schedule:
    if not isinstance(value, Schedule):
        raise checks.refuse(name, value, "one of optx.schedules")
    return value


@named
@checks.checked_keywords
def join(schedules: Sequence[Schedule], *, boundaries: Sequence[int] | None = None) -> Schedule:
    """One schedule after another, each from its own step 0, as `optax.join_schedules`.

    `boundaries` are the steps at which the second, the third and so on take over. By default each
    runs for its own `total_steps`.
    """
    if not isinstance(schedules, list | tuple) or not schedules:
        raise checks.refuse("schedules", schedules, "a list of one or more schedules")
    parts = [_schedule("each of the schedules", part) for part in schedules]
    lengths = [part.total_steps or 0 for part in parts]
    if boundaries is not None:
        starts = [0, *_steps("boundaries", boundaries, checks.MAX_STEPS)]
        if len(starts) != len(parts):
            raise checks.refuse("boundaries", boundaries, f"{len(parts) - 1} steps")
        lengths[:-1] = [b - a for a, b in itertools.pairwise(starts)]
    elif not all(lengths[:-1]):
        raise OptxError("a constant schedule has no length of its own: pass boundaries")
    lengths[-1] = lengths[-1] or 1
    checks.integer("the joined schedule's length", sum(lengths))
    return _table([part.curve(n) for part, n in zip(parts, lengths, strict=True)], parts[-1], None)


@named
@checks.checked_keywords
def cool_down(
    schedule: Schedule,
    *,
    from_step: int,
    decay_steps: int,
    end_ratio: float = 0.0,
    decay: str = "linear",
) -> Schedule:
    """Follow `schedule` exactly up to `from_step`, and then end the run in `decay_steps` steps.

    So a checkpoint of the longer run can be resumed under it. The rate falls from where it stands
    to `end_ratio` of that; `decay` is as in `wsd`.
    """
    first = checks.integer("from_step", from_step)
    stop = checks.integer(
        "the cool-down's last step", first + checks.integer("decay_steps", decay_steps, least=1)
    )
    shape, end = checks.choice("decay", decay, _DECAYS), checks.non_negative("end_ratio", end_ratio)
    rate, peak = _schedule("schedule", schedule)(first), schedule.peak
    if isinstance(schedule, Phased) and peak and first <= (schedule.total_steps or first):
        before = schedule.phases or (Phase("constant", until=first),)
        kept = [replace(phase, until=min(phase.until, first)) for phase in before]
        return Phased(peak, (*kept, ramp(shape, first, stop, rate / peak, end * rate / peak)))
    tail = Phased(rate, (ramp(shape, 0, stop - first, 1.0, end),))
    return _table([schedule.curve(first), tail.curve(stop - first)], tail, peak)


def _table(pieces: Sequence[Floats], last: Schedule, peak: float | None) -> Schedule:
    """The pieces end to end. After them it holds the value that `last` holds after its run."""
    return replace(tabulate(np.concatenate(pieces), peak), held=last(len(pieces[-1])))
