"""Validation of single settings.

A check takes a setting's `name`, for its message, and the `value`. It returns the value in its
canonical type, or raises `OptxError`.
"""

import functools
import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

from optx.spec import hydra
from optx.spec.errors import KeywordError, OptxError, suggestion

MAX_STEPS = 20_000_000

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def refuse(name: str, value: object, wanted: str) -> OptxError:
    """The error for a setting whose value is not what was `wanted`."""
    shown = reprlib.Repr()
    shown.maxstring = shown.maxother = 120
    return OptxError(f"{name} must be {wanted}, got {shown.repr(value)}")


def finite(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            if math.isfinite(value):
                return float(value)
        except OverflowError:
            pass
    raise refuse(name, value, "a finite number")


def non_negative(name: str, value: object) -> float:
    if (number := finite(name, value)) < 0:
        raise refuse(name, value, "0 or more")
    return number


def positive(name: str, value: object) -> float:
    if (number := finite(name, value)) <= 0:
        raise refuse(name, value, "above 0")
    return number


def fraction(name: str, value: object) -> float:
    if not 0 <= (number := finite(name, value)) <= 1:
        raise refuse(name, value, "in [0, 1]")
    return number


def beta(name: str, value: object) -> float:
    if not 0 <= (number := finite(name, value)) < 1:
        raise refuse(name, value, "in [0, 1)")
    return number


def integer(name: str, value: object, *, least: int = 0, most: int = MAX_STEPS) -> int:
    """A count. `1e5` passes, since that is how people write step counts."""
    number = finite(name, value)
    if number != int(number) or not least <= number <= most:
        raise refuse(name, value, f"a whole number from {least} to {most:,}")
    return int(number)


def warmup(name: str, value: object, total_name: str, total: int) -> int:
    """A number of steps within a run of `total` steps, whose setting is called `total_name`."""
    if (steps := integer(name, value)) > total:
        raise OptxError(f"{name}={steps} is longer than the run, {total_name}={total}")
    return steps


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, value, "true or false")
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    """One of `options`, in any letter case."""
    if isinstance(value, str) and value.strip().lower() in options:
        return value.strip().lower()
    raise OptxError(f"unknown {name} {reprlib.repr(value)}: {suggestion(value, options)}")


def transformation(name: str, value: object) -> None:
    if not all(callable(getattr(value, method, None)) for method in ("init", "update")):
        raise refuse(name, value, "an Optax transformation, with init and update")


def keywords(
    owner: str, given: Collection[object], known: Collection[str], required: Iterable[str] = ()
) -> None:
    """Refuse a `given` key that is not `known`, or a missing `required` one, naming the `owner`."""
    for key in given:
        if key not in known:
            hint = suggestion(key, known) if known else "it takes none"
            raise KeywordError(f"{owner} has no setting {key!r}: {hint}")
    if missing := [key for key in required if key not in given]:
        raise KeywordError(f"{owner} needs {', '.join(missing)}")


def checked_keywords(target: _Callable) -> _Callable:
    """Make a function or class answer a misspelt keyword with the nearest right one.

    It then also takes OmegaConf's containers in place of dicts and lists.
    """
    function = cast(Any, target).__init__ if isinstance(target, type) else target
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name != "self"]
    required = [name for name, p in parameters.items() if p.default is p.empty]

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        keywords(target.__name__, kwargs, known, required[len(args) :])
        return function(
            *(hydra.plain(target.__name__, value) for value in args),
            **{key: hydra.plain(key, value) for key, value in kwargs.items()},
        )

    if isinstance(target, type):
        cast(Any, target).__init__ = checked
        return target
    return cast(_Callable, checked)


def fields(instance: object, **rules: Callable[[str, Any], object]) -> None:
    """Validate fields of a frozen dataclass, and store them in their canonical types."""
    for name, rule in rules.items():
        object.__setattr__(instance, name, rule(name, getattr(instance, name)))


def one_of(*options: str) -> Callable[[str, object], str]:
    """The check that a value is one of these."""
    return functools.partial(choice, options=options)


def optional(rule: Callable[[str, Any], object]) -> Callable[[str, Any], Any]:
    """The same check, which also lets `None` pass."""
    return lambda name, value: None if value is None else rule(name, value)


def clip_limit(name: str, value: object) -> float | None:
    """A trainer's clipping limit, where 0 and `None` both switch clipping off."""
    return None if value is None else non_negative(name, value) or None
