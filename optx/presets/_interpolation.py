"""Resolve `${...}` in the settings that a preset reads, and nowhere else.

OmegaConf parses and resolves, but left alone it would run resolvers, expand without bound, and
overflow the stack on a long chain. So it gets one value at a time. Every section and every other
interpolation is held back behind a reference to a key that does not exist. When OmegaConf misses
such a key, the value behind it is checked and put in place, and the first one is tried again.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from optx.spec.errors import OptxError, first_line
from optx.spec.io.documents import MAX_DEPTH, MAX_NODES, Tagged

Place = tuple[str, ...]

MISSING: Any = object()
MAX_INTERPOLATIONS = 2_000
MAX_CHARACTERS = 256
MAX_ENTRIES = 10_000

_HELD = "__held_by_optx_"


class Unresolved(str):
    """Stands where a `DictConfig` could not give a value, and says why, quoting the `${...}`."""


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def may_call_resolver(text: str) -> bool:
    """No call can be spelled without this colon, and no setting's value has one."""
    return ":" in text.partition("${")[2]


def failure(text: str, error: Exception) -> str:
    """What to say of a value that OmegaConf could not resolve."""
    from omegaconf.errors import InterpolationKeyError

    if isinstance(error, InterpolationKeyError):
        return f"is {text!r}, and what it refers to is not in the config"
    if first_line(error).startswith("Recursive"):
        return f"is {text!r}, and refers to itself through its interpolation"
    return f"is {text!r}, which fails: {first_line(error)}"


def find(config: Any, place: Place) -> tuple[Place, Any]:
    """Follow `place` to its value, or to an interpolation that stands in the way."""
    for depth, key in enumerate(place):
        if is_interpolation(config):
            return place[:depth], config
        config = _entries(config).get(key, MISSING)
    return place, config


def resolve(config: dict[Any, Any], place: Place) -> Any:
    """The value at `place` with its interpolations resolved, or `MISSING`."""
    return _Resolution(config, place).result()


def keys(config: dict[Any, Any], place: Place) -> list[str]:
    """The keys of the section at `place`. References to it are followed, and none inside it."""
    return _Resolution(config, place).keys()


def _entries(value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _is_section(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def _fault(value: Any) -> str | None:
    """Why a value cannot be read, if it cannot."""
    if isinstance(value, Tagged):
        return f"has the tag {value}, and tags are never executed"
    if isinstance(value, Unresolved):
        return value
    if isinstance(value, str) and value == "???":
        return "is '???': it has yet to be filled in"
    if is_interpolation(value) and may_call_resolver(value):
        return (
            f"is {value[:80]!r}: only references such as ${{a.b}} are resolved, and resolvers "
            "never run; pass the value as an override"
        )
    return None


def _is_harmless(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= MAX_CHARACTERS and not is_interpolation(value) and not _fault(value)
    return value is None or type(value) in (bool, int, float)


class _Resolution:
    """The work on one setting."""

    def __init__(self, config: dict[Any, Any], place: Place) -> None:
        self._place = place
        self._values: dict[Place, Any] = {(): config}
        self._nodes: dict[Place, Any] = {}
        """OmegaConf's container for each section that is in place."""
        self._held: list[Place] = []
        self._resolved: dict[Place, tuple[Place, Any]] = {}
        """For each interpolation, its value and where that lies."""

    def result(self) -> Any:
        return self._expand(*self._reach(), 0, itertools.count(1))

    def keys(self) -> list[str]:
        return list(_entries(self._follow(*self._reach())[1]))

    def _reach(self) -> tuple[Place, Any]:
        here: Place = ()
        value = self._values[here]
        for key in self._place:
            if is_interpolation(value):
                here, value = self._follow(here, value)
            here, value = (*here, key), _entries(value).get(key, MISSING)
        return here, value

    def _expand(self, place: Place, value: Any, depth: int, counter: Iterator[int]) -> Any:
        if depth > MAX_DEPTH or next(counter) > MAX_NODES:
            raise self._past_limit(f"{MAX_DEPTH} levels and {MAX_NODES:,} values")
        place, value = self._follow(place, value)
        if not _is_section(value):
            return value
        items = value.items() if isinstance(value, dict) else enumerate(value)
        done = {k: self._expand((*place, str(k)), x, depth + 1, counter) for k, x in items}
        return done if isinstance(value, dict) else list(done.values())

    def _follow(self, place: Place, value: Any) -> tuple[Place, Any]:
        if fault := _fault(value):
            raise OptxError(f"{'.'.join(place)} {fault}")
        if not is_interpolation(value):
            return place, value
        trail = [place]
        while place not in self._resolved:
            if len(self._resolved) + len(trail) > MAX_INTERPOLATIONS:
                raise self._past_limit(f"{MAX_INTERPOLATIONS:,} interpolations")
            needed = self._attempt(trail[-1])
            if needed is None:
                trail.pop()
            elif needed in trail:
                raise OptxError(f"{'.'.join(needed)} refers to itself through its interpolation")
            elif _is_section(self._values[needed]):
                self._node(needed)
            else:
                trail.append(needed)
        return self._resolved[place]

    def _attempt(self, place: Place) -> Place | None:
        """Have OmegaConf resolve one value, or return the place that it needs first."""
        from omegaconf.errors import OmegaConfBaseException

        parent, key = self._slot(place)
        name, text, placeholder = ".".join(place), self._values[place], self._hold(place)
        if not is_interpolation(text) or _fault(text) or len(text) > MAX_CHARACTERS:
            wrong = f"is no number, and no text within the limit of {MAX_CHARACTERS} characters"
            raise OptxError(f"{name} {_fault(text) or wrong}")
        try:
            parent[key] = text
            value = parent[key]
        except (OmegaConfBaseException, RecursionError) as error:
            parent[key] = placeholder
            found = re.search(rf"{_HELD}(\d+)", first_line(error))
            if found and int(found[1]) < len(self._held):
                return self._held[int(found[1])]
            raise OptxError(f"{name} {failure(text, error)}") from None

        target = next((at for at, node in self._nodes.items() if node is value), None)
        if target is not None:  # A direct reference, so that no chain is ever walked twice.
            value = f"${{{'.'.join(target)}}}"
        elif isinstance(value, str) and len(value) > MAX_CHARACTERS:
            raise self._past_limit(f"{MAX_CHARACTERS} characters")
        # OmegaConf would resolve the result again, and its pieces could join into a resolver.
        if _fault(value) or (target is None and not _is_harmless(value)):
            raise OptxError(f"{name} is {text!r}, which gives no value that a setting can have")
        parent[key] = value
        self._resolved[place] = (place, value) if target is None else (target, self._values[target])
        return None

    def _slot(self, place: Place) -> tuple[Any, str | int]:
        """OmegaConf's container for the value at `place`, and its key there."""
        parent = self._node(place[:-1])
        return parent, place[-1] if isinstance(self._values[place[:-1]], dict) else int(place[-1])

    def _node(self, place: Place) -> Any:
        """Put a section in place, with all of its entries held back that are not plain."""
        from omegaconf import OmegaConf

        if place not in self._nodes:
            parent, key = self._slot(place) if place else (None, None)
            entries = _entries(section := self._values[place])
            if len(entries) > MAX_ENTRIES:
                raise self._past_limit(f"{MAX_ENTRIES:,} entries in one section")
            self._values |= {(*place, name): item for name, item in entries.items()}
            shown = {
                name: item if _is_harmless(item) else self._hold((*place, name))
                for name, item in entries.items()
            }
            if parent is None:
                self._nodes[place] = OmegaConf.create(shown)
            else:
                parent[key] = shown if isinstance(section, dict) else list(shown.values())
                self._nodes[place] = parent[key]
        return self._nodes[place]

    def _hold(self, place: Place) -> str:
        self._held.append(place)
        return f"${{{_HELD}{len(self._held) - 1}}}"

    def _past_limit(self, limit: str) -> OptxError:
        name = ".".join(self._place)
        return OptxError(f"the interpolations of {name} expand past the limit of {limit}")
