"""Learning-rate schedules. Each is an Optax schedule too, and can be saved in a recipe.

`total_steps` includes the warm-up. A run of `N` updates reads steps 0 to `N - 1`; from step `N`
on a schedule holds the value that its curve approaches there.

Examples:
    >>> warmup_cosine(1.0, total_steps=10, warmup_steps=2)(6)
    0.5
"""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.schedule import Phase, Phased, Schedule, ramp, tabulate

__all__ = [
    "Schedule",
    "constant",
    "from_values",
    "warmup_cosine",
    "warmup_inverse_sqrt",
    "warmup_linear",
    "wsd",
]


def _warmup(total_steps: int, warmup_steps: int, start: float, end: float) -> tuple[int, Phase]:
    """Check the settings that all schedules share; return the run's length and its warm-up."""
    total = checks.whole("total_steps", total_steps, least=1)
    steps = checks.warmup("warmup_steps", warmup_steps, "total_steps", total)
    checks.non_negative("end_ratio", end)
    return total, ramp("linear", 0, steps, checks.non_negative("start_ratio", start), 1.0)


@checks.checked_keywords
def constant(peak: float) -> Schedule:
    """The same rate at every step."""
    return Phased(peak)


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
    shape = checks.choice("decay", decay, ("linear", "cosine", "one_minus_sqrt"))
    stable_until = total - checks.whole("decay_steps", decay_steps)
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
