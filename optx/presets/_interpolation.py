"""Resolve `${...}` in the settings that a preset reads, and nowhere else.

OmegaConf does the resolving, but sees only what those settings refer to. So a broken
interpolation elsewhere in a file does no harm, no resolver runs, and nothing can expand without
bound.
"""

import re
from collections.abc import Iterator
from typing import Any

from optx.spec.errors import OptxError
from optx.spec.io.documents import MAX_BYTES, MAX_DEPTH, Tagged

Place = tuple[str, ...]

MISSING: Any = object()
_REFERENCE = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_MOST_LOOKUPS = 2_000


def find(config: Any, place: Place) -> tuple[Place, Any]:
    """Follow `place` to its value, or to an interpolation that stands in the way."""
    for depth, key in enumerate(place):
        if isinstance(config, str) and "${" in config:
            return place[:depth], config
        if isinstance(config, list):
            config = dict(enumerate(config))
        if not isinstance(config, dict):
            return place, MISSING
        config = next((value for name, value in config.items() if str(name) == key), MISSING)
    return place, config


def resolve(config: dict[Any, Any], place: Place) -> Any:
    """The value at `place` with its interpolations resolved, or `MISSING`."""
    reached, value = find(config, place)
    if value is MISSING:
        return MISSING
    needed = _Needs(config)
    needed.visit(reached, value, ())
    if not needed.lookups:
        return value

    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        tree = OmegaConf.create(needed.pruned(config, ()))
        value = OmegaConf.select(tree, ".".join(place), default=MISSING, throw_on_missing=True)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except (OmegaConfBaseException, RecursionError) as error:
        raise OptxError(f"{'.'.join(place)}: {str(error).splitlines()[0]}") from None


class _Needs:
    """The places that a value refers to, directly or not."""

    def __init__(self, config: dict[Any, Any]) -> None:
        self.config = config
        self.places: set[Place] = set()
        self.lookups = 0
        self.size = 0

    def visit(self, place: Place, value: Any, trail: tuple[Place, ...]) -> None:
        self.places.add(place)
        for inner, scalar in _scalars(place, value):
            name = ".".join(inner)
            self.size += len(scalar) if isinstance(scalar, str) else 8
            if self.size > MAX_BYTES or self.lookups > _MOST_LOOKUPS or len(trail) > MAX_DEPTH:
                raise OptxError(f"the interpolations that lead to {name} expand past the limit")
            if isinstance(scalar, Tagged):
                raise OptxError(f"{name} has the tag {scalar}, and tags are never executed")
            if not isinstance(scalar, str):
                continue
            if scalar == "???":
                raise OptxError(f"{name} is '???': it has yet to be filled in")
            if inner in trail:
                raise OptxError(f"{name} refers to itself through its interpolation")
            references = _REFERENCE.findall(scalar)
            if any(":" in text for text in references) or scalar.count("${") > len(references):
                raise OptxError(
                    f"{name} is {scalar[:80]!r}: only plain references such as ${{a.b}} are "
                    "resolved, and resolvers never run; pass the value as an override"
                )
            for reference in references:
                self.lookups += 1
                target, found = find(self.config, _target(inner, reference.strip()))
                if found is MISSING:
                    raise OptxError(
                        f"{name} refers to ${{{reference}}}, which is not in the config"
                    )
                self.visit(target, found, (*trail, inner))

    def pruned(self, value: Any, place: Place) -> Any:
        if place in self.places:
            return value
        if not any(needed[: len(place)] == place for needed in self.places):
            return None
        if isinstance(value, list):
            return [self.pruned(item, (*place, str(i))) for i, item in enumerate(value)]
        kept = {needed[len(place)] for needed in self.places if needed[: len(place)] == place}
        return {
            str(k): self.pruned(v, (*place, str(k))) for k, v in value.items() if str(k) in kept
        }


def _scalars(place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars((*place, str(key)), item)
    else:
        yield place, value


def _target(place: Place, reference: str) -> Place:
    """Where a reference points. Each leading dot goes one level up from the value."""
    dots = len(reference) - len(reference.lstrip("."))
    return (*(place[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference))
