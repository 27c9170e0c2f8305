"""Composer's times and schedulers, as ModernBERT's configs name them.

A time, such as `2000ba` or `0.06dur`, becomes an exact number of steps. Each scheduler takes a
`Clock` and the keys of the config's `scheduler` section, and returns the phases of its curve.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.schedule import Phase

_TIME = re.compile(
    r"\s*((?:[0-9][0-9_]{0,30}(?:\.[0-9_]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?)"
    r"\s*(ba|sp|tok|dur|ep)\s*",
    re.IGNORECASE,
)
_SIZE_KEYWORDS = {"sp": "global_train_batch_size", "tok": "tokens_per_batch"}


def _parse(name: str, value: object) -> tuple[Fraction, str]:
    found = _TIME.fullmatch(value) if isinstance(value, str) else None
    if not found:
        wanted = "a time with its unit, such as 2000ba, 286720000sp, 3_000_000tok or 0.06dur"
        raise checks.refuse(name, value, wanted)
    amount, unit = Fraction(found[1].replace("_", "")), found[2].lower()
    if unit == "ep":
        raise OptxError(
            f"{name}={value!r} counts epochs, whose length only the data loader knows: "
            "give it in ba, sp or tok"
        )
    if unit != "dur" and amount.denominator != 1:
        raise checks.refuse(name, value, f"a whole number of {unit}")
    return amount, unit


@dataclass(frozen=True)
class Clock:
    """Converts times to steps. A time may fall between two steps, so the result is a fraction."""

    max_duration: object
    global_train_batch_size: float | None
    tokens_per_batch: float | None

    def steps(self, name: str, value: object) -> Fraction:
        amount, unit = _parse(name, value)
        if unit == "dur":
            whole, unit = _parse("max_duration", self.max_duration)
            if unit == "dur":
                raise checks.refuse("max_duration", self.max_duration, "in ba, sp or tok")
            amount = Fraction(int(float(amount) * int(whole)))  # In floats, as Composer does.
        if unit == "ba" or not amount:
            return amount
        size = getattr(self, _SIZE_KEYWORDS[unit])
        if size is None:
            raise OptxError(f"{name}={value!r} needs {_SIZE_KEYWORDS[unit]} to be counted in steps")
        return amount / Fraction(size)

    @property
    def duration(self) -> Fraction:
        return self.steps("max_duration", self.max_duration)

    @property
    def total_steps(self) -> int:
        name = f"max_duration={self.max_duration!r}, in steps,"
        return checks.integer(name, math.ceil(self.duration), least=1)


def _span(
    clock: Clock, shape: str, first: Fraction | int, last: Fraction, start: float, end: float
) -> Phase:
    """A phase between two times that need not be whole steps, nor inside the run."""
    until = min(max(math.ceil(last), 0), clock.total_steps)
    length = max(float(last - first), 0.0)
    return Phase(shape, until=until, start=start, end=end, origin=float(first), length=length)


def _hold(clock: Clock, last: Fraction, ratio: float = 1.0) -> Phase:
    return Phase("constant", until=min(max(math.ceil(last), 0), clock.total_steps), start=ratio)


def _warmup(clock: Clock, t_warmup: str) -> Fraction:
    warmup = clock.steps("t_warmup", t_warmup)
    if warmup > clock.duration:
        raise OptxError(
            f"t_warmup={t_warmup!r} is longer than the run, max_duration={clock.max_duration!r}"
        )
    return warmup


def constant_with_warmup(clock: Clock, *, t_warmup: str) -> list[Phase]:
    warmup = _warmup(clock, t_warmup)
    return [_span(clock, "linear", 0, warmup, 0.0, 1.0), _hold(clock, clock.duration)]


def _warmup_then(shape: str, clock: Clock, t_warmup: str, alpha_f: float) -> list[Phase]:
    warmup = _warmup(clock, t_warmup)
    return [
        _span(clock, "linear", 0, warmup, 0.0, 1.0),
        _span(clock, shape, warmup, clock.duration, 1.0, alpha_f),
    ]


def linear_decay_with_warmup(clock: Clock, *, t_warmup: str, alpha_f: float = 0.0) -> list[Phase]:
    return _warmup_then("linear", clock, t_warmup, alpha_f)


def cosine_with_warmup(clock: Clock, *, t_warmup: str, alpha_f: float = 0.0) -> list[Phase]:
    return _warmup_then("cosine", clock, t_warmup, alpha_f)


def warmup_stable_decay(
    clock: Clock, *, t_warmup: str, t_decay: str = "0.1dur", alpha_f: float = 0.1
) -> list[Phase]:
    decay_from = clock.duration - clock.steps("t_decay", t_decay)
    return [
        _span(clock, "linear", 0, _warmup(clock, t_warmup), 1e-10, 1.0),
        _hold(clock, decay_from),
        _span(clock, "linear", decay_from, clock.duration, 1.0, alpha_f),
    ]


def one_minus_sqrt(
    clock: Clock, *, t_decay: str = "0.1dur", t_max: str = "1dur", alpha_f: float = 0.1
) -> list[Phase]:
    last = clock.steps("t_max", t_max)
    decay_from = last - clock.steps("t_decay", t_decay)
    return [
        _hold(clock, decay_from),
        _span(clock, "one_minus_sqrt", decay_from, last, 1.0, checks.fraction("alpha_f", alpha_f)),
        _hold(clock, clock.duration, alpha_f),
    ]


def cosine_inverse_sqrt(
    clock: Clock,
    *,
    t_warmup: str,
    t_cooldown: str,
    t_cosine: str = "0.25dur",
    alpha_f: float = 0.0,
    alpha_s: float = 0.0,
    warmup_schedule: str = "linear",
    cooldown_schedule: str = "linear",
) -> list[Phase]:
    rise = checks.choice("warmup_schedule", warmup_schedule, ("linear", "cosine"))
    fall = checks.choice("cooldown_schedule", cooldown_schedule, ("linear", "cosine"))
    warmup, f = _warmup(clock, t_warmup), checks.beta("alpha_f", alpha_f)
    if not (cosine := clock.steps("t_cosine", t_cosine)):
        raise checks.refuse("t_cosine", t_cosine, "longer than 0")
    cooldown_from = clock.duration - clock.steps("t_cooldown", t_cooldown)

    # γ/√(u + δ) is (1 + f)/2 where the half cosine ends, and has its slope there.
    delta = cosine * (1 + f - math.pi * (1 - f)) / (math.pi * (1 - f))
    middle, origin, length = (1 + f) / 2, warmup - delta, cosine + delta
    reached = max(float(cooldown_from - warmup), 0.0) + delta
    if reached <= 0:
        raise OptxError(
            f"t_cooldown={t_cooldown!r} begins too soon after t_warmup={t_warmup!r}: "
            "the inverse square root that it starts from has no value there"
        )
    cooldown_start = middle * math.sqrt(length / reached)
    if f > cooldown_start and cooldown_from < clock.duration:
        raise OptxError(f"alpha_f={f} is above the cool-down's start, {cooldown_start:.4g}")

    until = max(math.ceil(cooldown_from), 0)
    return [
        _span(clock, rise, 0, warmup, checks.non_negative("alpha_s", alpha_s), 1.0),
        Phase(
            "cosine",
            until=min(math.floor(warmup + cosine) + 1, until),
            end=f,
            origin=float(warmup),
            length=float(2 * cosine),
        ),
        Phase(
            "inverse_power",
            until=until,
            start=middle,
            end=0.0,
            origin=origin,
            length=length,
            power=0.5,
        ),
        _span(clock, fall, cooldown_from, clock.duration, cooldown_start, f),
    ]


SCHEDULERS: dict[str, Callable[..., list[Phase]]] = {
    "constant_with_warmup": constant_with_warmup,
    "linear_decay_with_warmup": linear_decay_with_warmup,
    "cosine_with_warmup": cosine_with_warmup,
    "warmup_stable_decay": warmup_stable_decay,
    "one_minus_sqrt": one_minus_sqrt,
    "cosine_inverse_sqrt": cosine_inverse_sqrt,
}
