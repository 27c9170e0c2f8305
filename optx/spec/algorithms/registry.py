"""The algorithms by the names that files and checkpoints know them by."""

import dataclasses
from typing import Any, TypeVar

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Frozen
from optx.spec.errors import OptxError, listing, suggestion

_Class = TypeVar("_Class", bound=type[Algorithm])

ALGORITHMS: dict[str, type[Algorithm]] = {"Frozen": Frozen}

_ADDED_IN_FORMAT_3 = ("ademamix", "normuon", "rmsprop", "schedulefreeadamw", "soap")
"""Users may have classes of these names from before optx had them. Theirs are `own.SOAP`."""

_RESERVED = {
    *("t", "lr", "weight_decay", "bias_correction", "cautious", "decay", "descent", "name"),
    *("params", "algorithm", "betas", "lr_scale", "start_step", "cautious_decay", "state", "step"),
    *("update", "updates_done", "peak_lr", "initial_lr", "param_names"),
}
"""These mean something else in `Settings`, a recipe file or a torch parameter group."""


def register(cls: _Class) -> _Class:
    """Make an `Algorithm` usable in recipes, and known in files by the name of its class.

    Loading a recipe file imports nothing, so import the module that registers its algorithms first.
    A class that its module defines again, as a notebook does, replaces the earlier one.

    Args:
        cls: A subclass of `Algorithm` that is a frozen dataclass. It is returned as it is.

    Examples:
        >>> @register
        ... class SignSGD(Algorithm):
        ...     def update(self, ops, g, state, p, h):
        ...         return ops.sign(g), state
    """
    if not isinstance(cls, type) or not issubclass(cls, Algorithm):
        raise checks.refuse("what register decorates", cls, "a subclass of optx.Algorithm")
    name, fields = cls.__name__, {field.name for field in dataclasses.fields(cls)}
    if cls.__module__.rpartition(".")[0] != __package__:
        name = of_a_user(name)
    taken = next((c for n, c in ALGORITHMS.items() if n.lower() == name.lower()), cls)
    # A notebook's cell or a reloaded module may define its own class again.
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise OptxError(f"an algorithm called {name} is registered already, by {taken.__module__}")
    if any(isinstance(value, dataclasses.Field) for value in vars(cls).values()) or (
        "__dataclass_fields__" not in vars(cls) and vars(cls).get("__annotations__")
    ):
        raise OptxError(f"{name} needs @dataclass(frozen=True), below @optx.register")
    if cls.update is Algorithm.update and cls.step is Algorithm.step:
        raise OptxError(f"{name} defines no update")
    if reserved := sorted(fields & _RESERVED):
        raise OptxError(f"{name} cannot call a setting {listing(reserved)}: optx uses that name")
    ALGORITHMS[name] = cls
    return cls


def of_a_user(name: Any) -> Any:
    """What a name means where it cannot be one of the newer algorithms, as in an older file."""
    is_taken = isinstance(name, str) and name.strip().lower() in _ADDED_IN_FORMAT_3
    return f"own.{name.strip()}" if is_taken else name


def name_of(algorithm: Algorithm) -> str:
    """The name under which it is stored."""
    name = type(algorithm).__name__
    return name if ALGORITHMS.get(name) is type(algorithm) else str(of_a_user(name))


def named(name: object) -> type[Algorithm]:
    for known, cls in ALGORITHMS.items():
        if isinstance(name, str) and known.lower() == name.strip().lower():
            return cls
    raise OptxError(
        f"no algorithm called {name!r} is registered: {suggestion(name, ALGORITHMS)} "
        "(if it is your own, import the module that registers it first; on the command line, "
        "begin with `optx --import FILE.py`)"
    )


def check_registered(name: str, value: object) -> Algorithm:
    if not isinstance(value, Algorithm):
        raise checks.refuse(name, value, f"one of {', '.join(f'{n}()' for n in ALGORITHMS)}")
    if ALGORITHMS.get(name_of(value)) is not type(value):
        raise OptxError(
            f"the algorithm {type(value).__name__} is not registered: "
            "decorate its class with @optx.register. If you have defined the class again, make "
            "the recipe and the optimizer again too"
        )
    return value
