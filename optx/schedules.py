"""Schedules for the learning rate, βs, momentum and decay.

Each can be called with a step, works as an Optax schedule, and can be saved in a recipe file.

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
    """Return a schedule that has one value at every step.

    Args:
        peak: That value.

    Examples:
        >>> schedule = constant(0.5)
        >>> schedule.curve(3).round(2).tolist()
        [0.5, 0.5, 0.5]
    """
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
    """Return a linear warm-up to the peak, followed by half a cosine.

    Args:
        peak: The highest value.
        total_steps: The run's length, warm-up included.
        warmup_steps: The length of the linear warm-up.
        start_ratio: Where the warm-up starts, as a share of the peak.
        end_ratio: Where the decay ends, as a share of the peak.

    Examples:
        >>> schedule = warmup_cosine(1.0, total_steps=6, warmup_steps=2)
        >>> schedule.curve(7).round(2).tolist()
        [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0]
    """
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
    """Return a linear warm-up to the peak, followed by a linear decay.

    Args:
        peak: The highest value.
        total_steps: The run's length, warm-up included.
        warmup_steps: The length of the linear warm-up.
        start_ratio: Where the warm-up starts, as a share of the peak.
        end_ratio: Where the decay ends, as a share of the peak.

    Examples:
        >>> schedule = warmup_linear(1.0, total_steps=6, warmup_steps=2)
        >>> schedule.curve(7).round(2).tolist()
        [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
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
    """Return a warm-up, followed by `peak / √(1 + (step - warmup_steps) / timescale)`.

    Args:
        peak: The highest value.
        total_steps: The run's length, warm-up included.
        warmup_steps: The length of the linear warm-up.
        start_ratio: Where the warm-up starts, as a share of the peak.
        end_ratio: The floor of the decay, as a share of the peak.
        timescale: In steps. It defaults to `warmup_steps`.

    Examples:
        >>> schedule = warmup_inverse_sqrt(1.0, total_steps=6, warmup_steps=2)
        >>> schedule.curve(6).round(2).tolist()
        [0.0, 0.5, 1.0, 0.82, 0.71, 0.63]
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
    """Return a warm-up, a stable stretch at the peak, and a decay over the last steps.

    Args:
        peak: The highest value.
        total_steps: The run's length, warm-up included.
        decay_steps: The length of the decay.
        warmup_steps: The length of the linear warm-up.
        start_ratio: Where the warm-up starts, as a share of the peak.
        end_ratio: Where the decay ends, as a share of the peak.
        decay: The shape of the decay: `"linear"`, `"cosine"` or `"one_minus_sqrt"`.

    Examples:
        >>> schedule = wsd(1.0, total_steps=6, warmup_steps=2, decay_steps=2)
        >>> schedule.curve(7).round(2).tolist()
        [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0]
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
    """Return a schedule that has a given value at each step, and holds the last.

    Args:
        values: One for each step.
        peak: What `decay_by="schedule"` divides the rate by. It defaults to the largest value.

    Examples:
        >>> schedule = from_values([0.1, 0.3, 0.2])
        >>> schedule.curve(4).round(2).tolist()
        [0.1, 0.3, 0.2, 0.2]
    """
    return tabulate(values, peak)


@checks.checked_keywords
def from_function(
    function: Callable[[int], float], *, total_steps: int, peak: float | None = None
) -> Schedule:
    """Return the schedule of any function of the step.

    A recipe file holds its values, since loading one runs no code.

    Args:
        function: It is called now, once for each step.
        total_steps: The run's length.
        peak: What `decay_by="schedule"` divides the rate by. It defaults to the largest value.

    Examples:
        >>> schedule = from_function(lambda step: 0.5**step, total_steps=3)
        >>> schedule.curve(3).round(2).tolist()
        [1.0, 0.5, 0.25]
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
    """Return a line from one value to another, as for a momentum that warms up.

    Args:
        start: The value at step 0.
        end: The value from `total_steps` on.
        total_steps: The line's length.

    Examples:
        >>> schedule = linear(0.85, 0.95, total_steps=2)
        >>> schedule.curve(4).round(2).tolist()
        [0.85, 0.9, 0.95, 0.95]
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
    """Return a schedule that drops by a factor at given steps.

    These are torch's `MultiStepLR` and `StepLR`. Both count from step 0, warm-up included.

    Args:
        peak: The highest value.
        total_steps: The run's length, warm-up included.
        milestones: The steps at which it drops.
        every: The number of steps between drops, in place of `milestones`.
        factor: What each drop multiplies it by.
        warmup_steps: The length of the linear warm-up.
        start_ratio: Where the warm-up starts, as a share of the peak.

    Examples:
        >>> schedule = step_decay(1.0, total_steps=5, every=2)
        >>> schedule.curve(5).round(2).tolist()
        [1.0, 1.0, 0.1, 0.1, 0.01]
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
    """Return a warm-up, followed by half cosines that each start again from the top.

    This is torch's `CosineAnnealingWarmRestarts` (Loshchilov and Hutter, arXiv:1608.03983).

    Args:
        peak: The highest value.
        total_steps: The run's length, warm-up included.
        period: The length of the first cosine.
        period_factor: How many times as long each next one is.
        peak_factor: How many times as high each next one starts.
        warmup_steps: The length of the linear warm-up.
        start_ratio: Where the warm-up starts, as a share of the peak.
        end_ratio: Where each ends, as a share of the peak.

    Examples:
        >>> schedule = cosine_restarts(1.0, total_steps=6, period=3)
        >>> schedule.curve(6).round(2).tolist()
        [1.0, 0.75, 0.25, 1.0, 0.75, 0.25]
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
    """Return one schedule after another, each from its own step 0, as `optax.join_schedules`.

    Args:
        schedules: The parts, in order.
        boundaries: The steps at which the second, the third and so on take over. By default each
            runs for its own `total_steps`.

    Examples:
        >>> schedule = join([constant(1.0), linear(0.5, 0.0, total_steps=2)], boundaries=[2])
        >>> schedule.curve(5).round(2).tolist()
        [1.0, 1.0, 0.5, 0.25, 0.0]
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
    """Return a schedule that follows another exactly up to a step, and then decays.

    So a checkpoint of the longer run can be resumed under it.

    Args:
        schedule: That of the longer run.
        from_step: The step at which the decay branches off.
        decay_steps: The length of the decay, which ends the run.
        end_ratio: Where it ends, as a share of the value at `from_step`.
        decay: The shape of the decay: `"linear"`, `"cosine"` or `"one_minus_sqrt"`.

    Examples:
        >>> schedule = cool_down(constant(1.0), from_step=2, decay_steps=2)
        >>> schedule.curve(5).round(2).tolist()
        [1.0, 1.0, 1.0, 0.5, 0.0]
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
