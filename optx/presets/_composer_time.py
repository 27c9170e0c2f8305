"""Composer's times, such as `2000ba` or `0.06dur`, as exact numbers of steps."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from optx.spec import checks
from optx.spec.errors import OptxError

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
