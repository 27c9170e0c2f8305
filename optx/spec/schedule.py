"""Learning-rate curves, evaluated in float64 on the host so that every framework gets the same."""

import bisect
import copy
import functools
import inspect
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from optx.spec import checks, hydra
from optx.spec.errors import OptxError

Floats = NDArray[np.float64]

MAX_PHASES = 10_000
_BLOCK = 128

_Maker = TypeVar("_Maker", bound=Callable[..., "Schedule"])


@checks.checked_keywords
@dataclass(frozen=True)
class Phase:
    """One stretch of a curve, in multiples of the peak.

    It is in force from the end of the phase before it up to, but not including, step `until`.
    Its shape goes from `start` to `end` as `x = (step - origin) / length` goes from 0 to 1.
    The two are separate because published curves join a shape in its middle, or between steps.

    | shape | value |
    |---|---|
    | `constant` | `start` |
    | `linear` | `start + (end - start)·x` |
    | `cosine` | `end + (start - end)·(1 + cos(π·x^power / period)) / 2` |
    | `one_minus_sqrt` | `end + (start - end)·(1 - √x)` |
    | `inverse_power` | `max(start / x^power, end)`; here alone `x` may pass 1 |
    | `reciprocal` | `1 / ((1 - x) / start + x / end)` |
    """

    shape: str
    _: KW_ONLY
    until: int
    start: float = 1.0
    end: float = 1.0
    origin: float = 0.0
    length: float = 1.0
    power: float = 1.0
    period: float = 1.0

    def __post_init__(self) -> None:
        checks.fields(
            self, shape=checks.one_of(*_SHAPES), until=checks.integer, origin=checks.finite
        )
        level = checks.positive if self.shape == "reciprocal" else checks.non_negative
        checks.fields(self, start=level, end=level, power=checks.non_negative)
        checks.fields(self, length=checks.non_negative, period=checks.positive)

    def at(self, steps: Floats) -> Floats:
        x = (steps - self.origin) / self.length
        return _SHAPES[self.shape](self, x if self.shape == "inverse_power" else np.clip(x, 0, 1))


_SHAPES: dict[str, Callable[[Phase, Any], Floats]] = {
    "constant": lambda p, x: np.full_like(x, p.start),
    "linear": lambda p, x: p.start + (p.end - p.start) * x,
    "cosine": lambda p, x: (
        p.end + (p.start - p.end) * (1 + np.cos(np.pi * x**p.power / p.period)) / 2
    ),
    "one_minus_sqrt": lambda p, x: p.end + (p.start - p.end) * (1 - np.sqrt(x)),
    "inverse_power": lambda p, x: np.maximum(p.start / x**p.power, p.end),
    "reciprocal": lambda p, x: 1 / ((1 - x) / p.start + x / p.end),
}


class Schedule(ABC):
    """A value for every step, such as a learning rate. It is also an Optax schedule.

    From `total_steps` on it holds the value that the curve approaches there.

    Attributes:
        peak: The value that the curve is a multiple of, which is usually its highest.
    """

    peak: float
    _call: tuple[str, dict[str, Any]] | None = None
    """The function of `optx.schedules` that made it and its arguments, if a file can name them."""

    def __str__(self) -> str:
        if self._call is None:
            return f"a curve with the peak {self.peak:g}"

        def shown(x: Any) -> str:
            return f"[{', '.join(map(shown, x))}]" if isinstance(x, list) else f"{x}"

        name, arguments = self._call
        return f"{name}({', '.join(f'{key}={shown(x)}' for key, x in arguments.items())})"

    def __repr__(self) -> str:
        """The call that made it, as code, or else its fields."""
        if self._call is None:
            name, own = type(self).__name__, fields(cast(Any, self))
            arguments = {field.name: getattr(self, field.name) for field in own}
        else:
            name, arguments = f"optx.schedules.{self._call[0]}", self._call[1]
        return f"{name}({', '.join(f'{key}={x!r}' for key, x in arguments.items())})"

    @property
    @abstractmethod
    def total_steps(self) -> int | None:
        """The length of the run, or `None` for a constant rate that has none."""

    @functools.cached_property
    def is_constant(self) -> bool:
        """Whether every step has the same rate."""
        return bool(np.ptp(self.curve((self.total_steps or 0) + 1)) == 0)

    @abstractmethod
    def _rates(self, steps: NDArray[np.int64]) -> Floats:
        """The rates at ascending steps from 0 to `total_steps`."""

    @overload
    def __call__(self, step: int) -> float: ...
    @overload
    def __call__(self, step: Any) -> Any: ...
    def __call__(self, step: Any) -> Any:
        """The rate of update number `step + 1`: a float for an int, an array for an array."""
        last = self.total_steps or 0
        if isinstance(step, numbers.Real):
            block, index = divmod(min(max(int(float(step)), 0), last), _BLOCK)
            return self._block(block)[index]
        xp = step.__array_namespace__() if hasattr(step, "__array_namespace__") else np
        try:
            steps = np.asarray(step)
        except TypeError:  # A tracer has no value yet.
            return self._look_up(xp, step)
        unique, back = np.unique(np.clip(steps.astype(np.int64), 0, last), return_inverse=True)
        return xp.asarray(self._rates(unique)[back].reshape(steps.shape))

    def curve(self, steps: int) -> Floats:
        """The rates of the first `steps` updates."""
        rates = np.empty(steps)
        for first in range(0, steps, 1 << 18):  # In pieces, to keep the temporaries small.
            piece = np.arange(first, min(first + (1 << 18), steps))
            rates[piece] = self._rates(np.minimum(piece, self.total_steps or 0))
        return rates

    @functools.cached_property
    def _block(self) -> Callable[[int], list[float]]:
        """The rates of some steps in a row, which cost no more than one of them."""

        def rates(block: int) -> list[float]:
            steps = np.arange(block * _BLOCK, (block + 1) * _BLOCK)
            return list(map(float, self._rates(np.minimum(steps, self.total_steps or 0))))

        return functools.lru_cache(2)(rates)

    def _look_up(self, xp: Any, step: Any) -> Any:
        # Arithmetic on the device would round differently on each backend; a table cannot.
        table, flat_from, skipped = self._table
        if step.dtype.itemsize < 4:  # It may be too narrow for the bound. float32 holds it exactly.
            step = step.astype("float32")
        index = xp.clip(step, 0, self.total_steps or 0).astype("int32")
        # A copy, since JAX remembers an array's conversion even after float64 is switched on.
        rates = xp.asarray(table.astype(xp.result_type(float)))
        return rates[index - xp.clip(index - flat_from, 0, skipped)]

    @functools.cached_property
    def _table(self) -> tuple[Floats, int, int]:
        """Every rate, less the longest flat stretch; where that begins; how much was left out."""
        rates = self.curve((self.total_steps or 0) + 1)
        edges = np.flatnonzero(np.concatenate([[True], rates[1:] != rates[:-1], [True]]))
        longest = int(np.argmax(np.diff(edges)))
        first, stop = int(edges[longest]), int(edges[longest + 1])
        return np.concatenate([rates[: first + 1], rates[stop:]]), first, stop - first - 1

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_table", "_block")}


@dataclass(frozen=True, eq=False)
class External(Schedule):
    """A setting of an Optax-style function whose values are known only when a step runs.

    Attributes:
        source: Any Optax schedule, or a number that may be traced. `None` leaves it open.
        peak: Its peak, if that is known.
    """

    source: Any = None
    peak: Any = None

    def __call__(self, step: Any) -> Any:
        return self.source(step) if callable(self.source) else self.source

    def __eq__(self, other: object) -> bool:
        """By the identity of what it holds, since a tracer has no value to compare."""
        return (
            isinstance(other, External) and self.source is other.source and self.peak is other.peak
        )

    def __hash__(self) -> int:
        return id(self.source)

    def __str__(self) -> str:
        return str(self.source)

    @property
    def total_steps(self) -> int | None:
        return self.source.total_steps if isinstance(self.source, Schedule) else None

    def _rates(self, steps: NDArray[np.int64]) -> Floats:
        return np.array([float(self(step)) for step in steps])


@dataclass(frozen=True, repr=False)
class Phased(Schedule):
    """A curve with a formula: a peak and its phases. Phases that hold no step are dropped."""

    peak: float
    phases: tuple[Phase, ...] = ()

    def __post_init__(self) -> None:
        checks.fields(self, peak=checks.non_negative)
        kept: list[Phase] = []
        for phase in self.phases:
            if not isinstance(phase, Phase):
                raise checks.refuse("each phase", phase, "a Phase")
            first = kept[-1].until if kept else 0
            if phase.until > first:
                with np.errstate(all="ignore"):
                    ends = self.peak * phase.at(np.array([first, phase.until], dtype=float))
                if not phase.length or not np.isfinite(ends).all():
                    raise OptxError(f"{phase} has no finite rate between its first and last step")
                kept.append(phase)
        checks.integer("the number of phases", len(kept), most=MAX_PHASES)
        object.__setattr__(self, "phases", tuple(kept))

    @property
    def total_steps(self) -> int | None:
        return self.phases[-1].until if self.phases else None

    def _rates(self, steps: NDArray[np.int64]) -> Floats:
        ratios = np.ones(len(steps))
        done = 0
        while self.phases and done < len(steps):
            index = bisect.bisect_right(self.phases, steps[done], key=lambda phase: phase.until)
            if index >= len(self.phases) - 1:
                phase, stop = self.phases[-1], len(steps)
            else:
                phase = self.phases[index]
                stop = int(np.searchsorted(steps, phase.until))
            ratios[done:stop] = phase.at(steps[done:stop].astype(float))
            done = stop
        return self.peak * ratios


@dataclass(frozen=True, eq=False, repr=False)
class Tabulated(Schedule):
    """A curve without a formula: one rate per step."""

    values: Floats
    peak: float
    held: float | None = None
    """The rate after the run, if that is not its last one."""

    @property
    def total_steps(self) -> int:
        return len(self.values)

    def _rates(self, steps: NDArray[np.int64]) -> Floats:
        rates = self.values[np.minimum(steps, len(self.values) - 1)]
        return rates if self.held is None else np.where(steps < len(self.values), rates, self.held)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Tabulated)
            and (self.peak, self.held) == (other.peak, other.held)
            and np.array_equal(self.values, other.values)
        )

    def __hash__(self) -> int:
        return hash((self.peak, len(self.values)))


def tabulate(values: Any, peak: float | None) -> Tabulated:
    """Validate and copy one rate per step."""
    wanted = f"a list of 1 to {checks.MAX_STEPS:,} numbers"
    try:
        rates = np.array(values)
    except (ValueError, TypeError):
        raise checks.refuse("values", values, wanted) from None
    if rates.dtype.kind not in "fiu" or rates.ndim != 1 or not 0 < len(rates) <= checks.MAX_STEPS:
        raise checks.refuse("values", values, wanted)
    if isinstance(values, list | tuple) and bool in set(map(type, values)):
        raise checks.refuse("values", values, wanted)
    rates = rates.astype(np.float64, copy=False)
    for step in np.flatnonzero(~(np.isfinite(rates) & (rates >= 0)))[:1]:
        checks.non_negative(f"values[{step}]", float(rates[step]))
    rates.flags.writeable = False
    peak = float(rates.max()) if peak is None else checks.non_negative("peak", peak)
    return Tabulated(rates, peak)


def ramp(shape: str, first: int, until: int, start: float, end: float) -> Phase:
    """A phase whose shape spans exactly its own steps."""
    return Phase(shape, until=until, start=start, end=end, origin=first, length=until - first)


NAMED: dict[str, Callable[..., Schedule]] = {}
"""The functions by which a recipe file may name a schedule."""


def named(function: _Maker) -> _Maker:
    """Let recipe files name this function, and have its schedules remember their arguments."""
    signature = inspect.signature(function)

    def plain(x: Any) -> Any:
        if isinstance(x, list | tuple | range | np.ndarray):
            return list(map(plain, x))
        return x.item() if isinstance(x, np.generic) else x

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Schedule:
        schedule = copy.copy(function(*args, **kwargs))
        given = signature.bind(*args, **kwargs).arguments
        arguments = {key: plain(hydra.plain(key, x)) for key, x in given.items()}
        object.__setattr__(schedule, "_call", (function.__name__, arguments))
        return schedule

    NAMED[function.__name__] = make
    return cast(_Maker, make)
