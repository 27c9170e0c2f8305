"""Resolve references such as `${a.b}` in the settings that a preset reads, and nowhere else.

They mean what they do in OmegaConf, which the tests compare with. OmegaConf itself cannot be given
an untrusted file: it has no way to switch resolvers off or to limit an expansion.
"""

import re
from typing import Any

from optx.spec.errors import OptxError
from optx.spec.io.documents import MAX_DEPTH, MAX_NODES, Tagged

Place = tuple[str, ...]
"""The keys that lead to a value."""

MISSING: Any = object()
MAX_INTERPOLATIONS = 2_000
MAX_CHARACTERS = 256

# One with no other inside it. Its leading dots make it relative.
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}\s]+)\s*\}")


class Unresolved(str):
    """Stands where a `DictConfig` could not give a value, and says why, quoting the `${...}`."""


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def may_call_resolver(text: str) -> bool:
    """No call can be spelled without this colon, and no setting's value has one."""
    return ":" in text.partition("${")[2]


def find(config: Any, place: Place) -> tuple[Place, Any]:
    """Follow `place` to its value, or to an interpolation that stands in the way."""
    for depth, key in enumerate(place):
        if is_interpolation(config):
            return place[:depth], config
        config = _entry(config, key)
    return place, config


def resolve(config: dict[Any, Any], place: Place) -> Any:
    """The value at `place` with its interpolations resolved, or `MISSING`."""
    resolution = _Resolution(config, place)
    return resolution.expand(*resolution.look_up(place))


def follow(config: dict[Any, Any], place: Place) -> Any:
    """The section at `place`. References to it are followed, and none inside it."""
    resolution = _Resolution(config, place)
    return resolution.follow(*resolution.look_up(place))[1]


def _entry(section: Any, key: str) -> Any:
    index = int(key) if key.isdecimal() else None
    if isinstance(section, dict):
        return section.get(key if key in section or index is None else index, MISSING)
    if isinstance(section, list | tuple) and index is not None and index < len(section):
        return section[index]
    return MISSING


def _check_readable(place: Place, value: Any) -> None:
    name = ".".join(place)
    if isinstance(value, Tagged):
        raise OptxError(f"{name} has the tag {value}, and tags are never executed")
    if isinstance(value, Unresolved):
        raise OptxError(f"{name} {value}")
    if isinstance(value, str) and value == "???":
        raise OptxError(f"{name} is '???': it has yet to be filled in")
    if is_interpolation(value) and may_call_resolver(value):
        raise OptxError(
            f"{name} is {value[:80]!r}: only references such as ${{a.b}} are resolved, and "
            "resolvers never run; pass the value as an override"
        )


class _Resolution:
    """Counts the work on one setting. A `trail` has the places that wait for the value in hand."""

    def __init__(self, config: dict[Any, Any], setting: Place) -> None:
        self._config, self._setting = config, setting
        self._interpolations = self._values = 0

    def look_up(
        self, keys: Place, trail: frozenset[Place] = frozenset(), depth: int = 0
    ) -> tuple[Place, Any]:
        """Where these keys lead through any references on the way, and the value there."""
        place: Place = ()
        value: Any = self._config
        for key in keys:
            if is_interpolation(value):
                place, value = self.follow(place, value, trail, depth + 1)
            place, value = (*place, key), _entry(value, key)
        return place, value

    def follow(
        self, place: Place, value: Any, trail: frozenset[Place] = frozenset(), depth: int = 0
    ) -> tuple[Place, Any]:
        """What a value stands for, and where that lies."""
        _check_readable(place, value)
        while is_interpolation(value):
            self._interpolations += 1
            self._limit(self._interpolations, MAX_INTERPOLATIONS, "interpolations")
            self._limit(depth, MAX_DEPTH, "levels")
            self._limit(len(value), MAX_CHARACTERS, "characters")
            trail |= {place}
            place, value = self._substitute(place, value, trail, depth)
            _check_readable(place, value)
        return place, value

    def expand(self, place: Place, value: Any, depth: int = 0) -> Any:
        """A copy of the value, with no reference left in it."""
        self._values += 1
        self._limit(self._values, MAX_NODES, "values")
        self._limit(depth, MAX_DEPTH, "levels")
        place, value = self.follow(place, value)
        if isinstance(value, dict):
            return {k: self.expand((*place, str(k)), x, depth + 1) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self.expand((*place, str(i)), x, depth + 1) for i, x in enumerate(value)]
        return value

    def _substitute(
        self, place: Place, text: str, trail: frozenset[Place], depth: int
    ) -> tuple[Place, Any]:
        """Replace one reference. If it is the whole text, its target keeps its type."""
        said = f"{'.'.join(place)} is {text!r}"
        reference = _REFERENCE.search(text)
        if reference is None:
            raise OptxError(f"{said}, which is no reference of the form ${{a.b}}")
        dots, path = reference.groups()
        keys = (*place[: -len(dots)], *re.findall(r"[^.\[\]]+", path))
        target, value = self.look_up(keys, trail, depth)
        if value is MISSING or len(dots) > len(place):
            raise OptxError(f"{said}, and what it refers to is not in the config")
        if target in trail:
            raise OptxError(f"{'.'.join(target)} refers to itself through its interpolation")
        if isinstance(value, str):
            self._limit(len(value), MAX_CHARACTERS, "characters")
        if reference[0] == text:
            return target, value
        _, value = self.follow(target, value, trail, depth + 1)
        if isinstance(value, dict | list | tuple):
            raise OptxError(f"{said}, which puts a whole section inside a text")
        joined = f"{text[: reference.start()]}{value}{text[reference.end() :]}"
        self._limit(len(joined), MAX_CHARACTERS, "characters")
        return place, joined

    def _limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            name = ".".join(self._setting)
            raise OptxError(
                f"the interpolations of {name} expand past the limit of {most:,} {what}"
            )
