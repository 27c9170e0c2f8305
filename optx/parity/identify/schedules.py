"""Recognise a schedule from its values, with the short decimals that people wrote."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optx import schedules
from optx.parity.arrays import Array
from optx.parity.identify.solving import shortest_decimal
from optx.spec.errors import OptxError
from optx.spec.schedule import Schedule

PRECISION = 1e-9
"""How well fitted values are known at best, as a share of the largest."""
_LEVEL = 1e-12
_SHARE_LEFT: dict[str, Callable[[float], float]] = {
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "linear": lambda x: 1 - x,
    "one_minus_sqrt": lambda x: 1 - math.sqrt(x),
}
_PROGRESS: dict[str, Callable[[float], float]] = {
    "cosine": lambda share: math.acos(2 * share - 1) / math.pi,
    "linear": lambda share: 1 - share,
    "one_minus_sqrt": lambda share: (1 - share) ** 2,
}
_USUAL_ENDS = (0.0, 0.1, 0.01)
_FACTOR_PLACES, _MOST_JUMPS = 4, 8
_MOST_PIECES = 4


def named_schedule(values: Array, precision: float = PRECISION) -> Schedule | None:
    """The function of `optx.schedules` that gives these values, if there is one.

    `precision` is how well the values are known, as a share of the largest.
    """
    for make in _guesses(values, precision):
        with contextlib.suppress(OptxError):  # A guess may be no schedule at all.
            schedule = make()
            if np.abs(schedule.curve(len(values)) - values).max() <= 10 * precision * values.max():
                return schedule
    return None


def _guesses(values: Array, precision: float) -> Iterator[Callable[[], Schedule]]:
    """Calls of `optx.schedules`, from the plainest on, with arguments read off the curve."""
    top, steps = float(values.max()), len(values)
    if not (values.min() >= 0 and 0 < top < math.inf):
        return

    def level(x: float) -> float:
        return shortest_decimal(float(x), 0, precision * top)

    def ratio(x: float) -> float:
        return shortest_decimal(float(x), 0, precision)

    peak, call = level(top), functools.partial
    yield call(schedules.constant, peak)
    flat = max(_LEVEL, (precision - PRECISION) * 10) * top
    at_peak = np.flatnonzero(values >= top - flat)
    warm, held = int(at_peak[0]), int(at_peak[-1])
    settled = int(max(np.flatnonzero(np.abs(values - values[-1]) > flat), default=-1)) + 1
    first, last = level(values[0]), level(values[-1])
    if settled == steps - 1 > 0:  # A line that is still on its way ends with the run.
        end = level(values[0] + (values[-1] - values[0]) * steps / settled)
        if len(repr(end)) < len(repr(last)):
            yield call(schedules.linear, first, end, total_steps=steps)
    if settled > 1:
        yield call(schedules.linear, first, last, total_steps=settled)

    warmup: dict[str, Any] = {"warmup_steps": warm} if warm else {}
    if warm and (start := ratio(values[0] / top)):
        warmup["start_ratio"] = start
    for shape in _SHARE_LEFT:
        for total, end in _ends(values / top, held, settled, shape):
            common: dict[str, Any] = {"total_steps": total, **warmup} | (
                {"end_ratio": x} if (x := ratio(end)) else {}
            )
            if held == warm and shape != "one_minus_sqrt":
                yield call(getattr(schedules, f"warmup_{shape}"), peak, **common)
            else:
                yield call(schedules.wsd, peak, decay_steps=total - held, decay=shape, **common)
    if held == warm < steps - 2:
        timescale = (steps - 1 - warm) / ((top / (values[-1] or top / 2)) ** 2 - 1)
        scale = shortest_decimal(timescale, 100 * precision)
        yield call(
            schedules.warmup_inverse_sqrt, peak, total_steps=steps, timescale=scale, **warmup
        )
    drops = (warm + 1 + np.flatnonzero(np.abs(np.diff(values[warm:])) > flat)).tolist()
    factor = ratio(values[drops[0]] / top) if drops else 0.0
    if factor and factor == round(factor, _FACTOR_PLACES) and len(drops) < steps / 2:
        options: dict[str, Any] = {"total_steps": steps, "factor": factor, **warmup}
        if len(drops) > 2:
            yield call(schedules.step_decay, peak, every=drops[0], **options)
        yield call(schedules.step_decay, peak, milestones=drops, **options)
    jumps = (1 + np.flatnonzero(np.abs(np.diff(values)) > flat)).tolist()
    if len(jumps) <= _MOST_JUMPS:
        levels = [schedules.constant(level(values[step])) for step in (0, *jumps)]
        yield call(schedules.join, levels, boundaries=jumps)


def _ends(ratios: Array, start: int, settled: int, shape: str) -> Iterator[tuple[int, float]]:
    """Where a decay of this shape from step `start` may end, and at what share of the peak."""
    last, final = len(ratios) - 1, float(ratios[-1])
    if settled <= start + 1:  # A jump is no decay.
        return
    if settled < last:
        yield from ((total, final) for total in (settled, settled + 1, settled + 2))
    left = _SHARE_LEFT[shape]((last - start) / (last + 1 - start))
    usual = [
        (start + round((last - start) / progress), end)
        for end in _USUAL_ENDS
        if end <= final and (progress := _PROGRESS[shape]((final - end) / (1 - end)))
    ]
    yield from usual
    yield last + 1, (final - left) / (1 - left)
    yield last, final


def schedule_code(values: Array, precision: float = PRECISION) -> str | None:
    """Python for a schedule that was evaluated at every step, and gave these values.

    It is a function of `optx.schedules` where one fits, and else a few lines, exponentials and
    cosines one after another. If those do not fit either, there is none.
    """
    if schedule := named_schedule(values, precision):
        return repr(schedule)
    allowed, first, text = 10 * precision * np.abs(values).max(), 0, ""
    for _ in range(_MOST_PIECES):
        if last := _formula(values, allowed, first, len(values)):
            function = f"lambda step: {text}{last}"
            return f"optx.schedules.from_function({function}, total_steps={len(values)})"
        piece, first = _longest_formula(values, allowed, first)
        text += f"{piece} if step < {first} else "
    return None


def _longest_formula(values: Array, allowed: float, first: int) -> tuple[str | None, int]:
    """An expression that holds from step `first` on, and the step at which it stops holding."""
    formula = functools.partial(_formula, values, allowed, first)
    stop = first + bisect.bisect(range(first + 1, len(values)), False, key=lambda n: not formula(n))
    return formula(stop), stop


def _formula(values: Array, allowed: float, first: int, stop: int) -> str | None:
    """The shortest expression of `step` that gives the values from `first` up to `stop`."""
    steps, own = np.arange(first, stop, dtype=float), values[first:stop]
    with np.errstate(all="ignore"):
        for digits in (6, 10, 16):
            for text in _expressions(steps, own, 10.0**-digits):
                # The text itself is run, since that is what the user will paste.
                if np.abs(eval(text, {"math": np, "step": steps}) - own).max() <= allowed:
                    return text.replace("+ -", "- ").replace("(step - 0.0)", "step")
    return None


def _expressions(steps: Array, values: Array, precision: float) -> Iterator[str]:
    """The constant, the line, the exponential and the cosine that come nearest to the values."""
    top, length = np.abs(values).max(), steps[-1] + 1

    def rounded(x: float, scale: float = top) -> float:
        return shortest_decimal(float(x), 0, precision * scale) if math.isfinite(x) else 0.0

    def coefficients(y: Array, *columns: Array) -> Array:
        return np.asarray(np.linalg.lstsq(np.stack([np.ones_like(y), *columns], axis=1), y)[0])

    yield f"{rounded(values[0])}"
    start, slope = coefficients(values, steps)
    yield f"{rounded(start)} + {rounded(slope, top / length)} * step"
    if values.min() > 0:
        start, factor = np.exp(coefficients(np.log(values), steps))
        yield f"{rounded(start, start)} * {rounded(factor, 1 / length)} ** step"
    if stride := (len(values) - 1) // 3:
        # A cosine's differences over equal strides obey d₀ + d₂ = 2·cos(ω·stride)·d₁.
        before, middle, after = np.diff(values[::stride][:4])
        if (omega := np.arccos((before + after) / (2 * middle)) / stride) > 0:
            mean, even, odd = coefficients(values, np.cos(omega * steps), np.sin(omega * steps))
            origin, half = (rounded(x / omega, length) for x in (math.atan2(odd, even), math.pi))
            angle = f"math.pi * (step + {-origin}) / {half}"
            yield f"{rounded(mean)} + {rounded(math.hypot(even, odd))} * math.cos({angle})"
