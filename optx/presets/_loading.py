"""From a source's own config files to a recipe."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from optx.presets._interpolation import MISSING, find, resolve
from optx.presets._sources import SOURCES, Source
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.io import documents
from optx.spec.io.recipe_format import FORMAT
from optx.spec.recipe import Recipe


def load(name: str, /, *config_files: str | os.PathLike[str], **overrides: Any) -> Recipe:
    """The recipe that a source's own YAML or JSON config files describe.

    Later files win, and `overrides` win over all of them. An override is one of the preset's
    keywords; a dict, or a dotted name such as `"optimizer.lr"`, changes part of a section.
    `${...}` references resolve, overrides included. What does not concern the optimizer is
    passed over, and nothing in a file is ever executed.
    """
    name = checks.choice("preset", name, SOURCES)
    source = SOURCES[name]
    checks.keywords(name, [key.split(".")[0] for key in overrides], source.keywords)
    config: dict[Any, Any] = {}
    for path in config_files:
        config = _merge(config, documents.read(path))
    try:
        if config_files:
            _refuse_foreign(name, config)
        for key, value in overrides.items():
            keyword, *inner = key.split(".")
            for part in reversed((*source.place(keyword), *inner)):
                value = {part: value}
            config = _override(config, value)
        recipe = source.preset(**_settings(source, config))
    except OptxError as error:
        if not config_files:
            raise
        raise type(error)(f"{', '.join(map(str, config_files))}: {error}") from None
    return dataclasses.replace(recipe, notes=[*recipe.notes, *_remarks(source, config)])


def _merge(old: Any, new: Any) -> Any:
    """OmegaConf's merge, but without its type checks on sections that nobody will read."""
    if isinstance(new, Mapping):
        old = old if isinstance(old, dict) else {}
        return old | {key: _merge(old.get(key, MISSING), value) for key, value in new.items()}
    return old if isinstance(new, str) and new == "???" and old is not MISSING else new


def _override(config: dict[Any, Any], change: dict[Any, Any]) -> dict[Any, Any]:
    # A section that is itself a reference is spelt out first, or the change would replace it all.
    for key, value in change.items():
        if isinstance(value, Mapping) and isinstance(old := config.get(key), str) and "${" in old:
            config = config | {key: resolve(config, (key,))}
    return dict(_merge(config, change))


def _present(source: Source, config: dict[Any, Any]) -> list[str]:
    return [key for key in source.keywords if find(config, source.place(key))[1] is not MISSING]


def _refuse_foreign(name: str, config: dict[Any, Any]) -> None:
    """A file of the wrong kind must not pass for one that leaves everything at its default."""
    source = SOURCES[name]
    present = set(_present(source, config)) - set(source.top_level)
    if config.get("format") == FORMAT:
        raise OptxError("this is a recipe file, not a trainer's config: read it with Recipe.load")
    scores = {other: len(_present(SOURCES[other], config)) for other in SOURCES}
    likeliest = max(scores, key=scores.__getitem__)
    foreign = scores[likeliest] > max(scores[name], 1) and not source.section and len(present) < 2
    if present and not foreign:
        return
    where = f"under '{source.section}:'" if source.section else "at the top level"
    if not present and source.owns_section and isinstance(config.get(source.section), dict):
        checks.keywords(str(source.section), config[source.section], source.keywords)
    hint = f"it looks like a {likeliest} config" if scores[likeliest] > 1 else "is it cut off?"
    raise OptxError(f"{name}'s settings are not there, {where}; {hint}")


def _settings(source: Source, config: dict[Any, Any]) -> dict[str, Any]:
    if source.owns_section and source.section in config:
        known = [key for key in source.keywords if key not in source.top_level]
        section = resolve(config, (str(source.section),))
        checks.keywords(str(source.section), section if isinstance(section, dict) else (), known)
    settings = {}
    for keyword in source.keywords:
        inner = (source.only[keyword],) if keyword in source.only else ()
        value = resolve(config, (*source.place(keyword), *inner))
        if value is not MISSING:
            settings[keyword] = _unquoted({inner[0]: value} if inner else value)
    return settings


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return documents.unquote(value)


def _remarks(source: Source, config: dict[Any, Any]) -> Iterator[str]:
    for place, remark in source.remarks.items():
        reached, value = find(config, place)
        if reached == place and value is not MISSING and value is not None:
            yield f"{'.'.join(place)} {remark}"
    # A shared section may hold anything, so a near miss there can only be pointed out.
    section = config.get(source.section) if source.section else config
    if isinstance(section, dict):
        strangers = [str(key) for key in section if key not in source.keywords]
        for keyword in source.keywords:
            if keyword not in section:
                for near in get_close_matches(keyword, strangers, n=1, cutoff=0.9):
                    yield f"{near!r} was passed over: did you mean {keyword!r}?"
