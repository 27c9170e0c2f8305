"""From a source's own config files to a recipe."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from optx.presets import _layers
from optx.presets._interpolation import MISSING, Place, find, follow, is_interpolation, resolve
from optx.presets._layers import Config, Layer, merge
from optx.presets._sources import SOURCES, Source
from optx.presets._spelling import refuse_misspelt
from optx.spec import checks, hydra
from optx.spec.errors import OptxError
from optx.spec.io import documents
from optx.spec.io.recipe_format import FORMAT
from optx.spec.recipe import Recipe


def load(
    name: str,
    *config_files: Config,
    config: Config | Sequence[Config] | None = None,
    **overrides: Any,
) -> Recipe:
    """Return the recipe that a source's own configs describe.

    `${...}` references resolve, and follow the overrides. What does not concern the optimizer is
    passed over, and nothing in a file is ever executed. A key that is nearly one which the preset
    reads, such as `learning_rte`, is an error if that config lacks the right one.

    Args:
        name: The preset.
        *config_files: YAML or JSON files, dicts or OmegaConf's `DictConfig`s. Later ones win.
        config: One more of them, or a list, for callers that have only keywords, as Hydra does.
        **overrides: The preset's keywords, which win over every config. A dict, or a dotted name
            such as `"optimizer.lr"`, changes part of a section.

    Examples:
        >>> load("blt", {"steps": 10_000, "optim": {"lr": 1e-3}}, warmup=100).schedule(100)
        0.001
    """
    name = checks.choice("preset", name, SOURCES)
    source = SOURCES[name]
    checks.keywords(name, [key.split(".")[0] for key in overrides], source.keywords)
    overrides = {key: hydra.plain(key, value) for key, value in overrides.items()}
    several = isinstance(config, Sequence) and not isinstance(config, str)
    more: Any = () if config is None else config if several else (config,)
    overridden = {part for key in overrides for part in key.split(".")}
    layers = [_layers.read(given, overridden) for given in (*config_files, *more)]
    try:
        merged = configs = _merged(source, layers)
        if configs.get("format") == FORMAT:
            raise OptxError(
                "this is a recipe file, not a trainer's config: read it with Recipe.load"
            )
        changes: dict[Any, Any] = {}
        for key, value in overrides.items():
            keyword, *inner = key.split(".")
            for part in reversed((*source.place(keyword), *inner)):
                value = {part: value}
            merged, changes = _override(merged, value), merge(changes, value)
        _check_spelling(source, [layer.settings for layer in layers], changes, merged)
        if layers:
            _refuse_foreign(name, configs)
        settings = _settings(source, merged)
        recipe = source.preset(**settings)
    except OptxError as error:
        if not layers:
            raise
        raise type(error)(f"{', '.join(layer.label for layer in layers)}: {error}") from None
    assumed = [note for key, note in source.assumptions.items() if layers and key not in settings]
    notes = [*assumed, *_conflicts(source, layers, overrides), *_remarks(source, merged)]
    return dataclasses.replace(recipe, notes=[*recipe.notes, *notes])


def _merged(source: Source, layers: Sequence[Layer]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for _, settings in layers:
        if source.skips_nulls:
            settings = {k: x for k, x in settings.items() if x is not None or k not in merged}
        merged = merge(merged, settings)
    return merged


def _conflicts(
    source: Source, layers: Sequence[Layer], overrides: Collection[str]
) -> Iterator[str]:
    """Where the order of the files decides a setting, and the source has an order of its own."""
    for keyword in source.keywords if source.order else ():
        found = [(label, find(settings, source.place(keyword))[1]) for label, settings in layers]
        given = [(label, x) for label, x in found if x not in (MISSING, None, "???")]
        distinct = any(_unquoted(x) != _unquoted(given[-1][1]) for _, x in given)
        if distinct and keyword not in overrides:
            values = " and ".join(f"{x!r} in {label}" for label, x in given)
            yield f"{keyword} is {values}, and the last was taken; {source.order}"


def _override(config: dict[Any, Any], change: dict[Any, Any]) -> dict[Any, Any]:
    # A section that is itself a reference is spelt out first, or the change would replace it all.
    for key, value in change.items():
        if isinstance(value, Mapping) and is_interpolation(config.get(key)):
            config = config | {key: resolve(config, (key,))}
    return dict(merge(config, change))


def _check_spelling(
    source: Source,
    configs: Sequence[dict[Any, Any]],
    changes: dict[Any, Any],
    merged: dict[Any, Any],
) -> None:
    """Each config is judged alone, since a misspelt key also fails to replace an earlier value."""
    wanted: dict[Place, dict[str, bool]] = {}
    for place in map(source.place_read, source.keywords):
        change = find(changes, place)[1]
        is_open = change is MISSING or isinstance(change, dict)
        for depth, key in enumerate(place):
            names = wanted.setdefault(place[:depth], {})
            names[key] = names.get(key, False) or is_open
    for config in (*configs, changes):
        for place, names in wanted.items():
            section = find(config, place)[1]
            given = follow(merged, place) if is_interpolation(section) else section
            if isinstance(given, dict | list):
                # What an override sets counts as given, since no config can change it.
                overridden = [name for name, is_open in names.items() if not is_open]
                refuse_misspelt("".join(f"{key}." for key in place), [*given, *overridden], names)


def _present(source: Source, config: dict[Any, Any]) -> list[str]:
    return [key for key in source.keywords if find(config, source.place(key))[1] is not MISSING]


def _refuse_foreign(name: str, config: dict[Any, Any]) -> None:
    """A file of the wrong kind must not pass for one that leaves everything at its default."""
    source = SOURCES[name]
    present = set(_present(source, config)) - set(source.top_level)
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
        value = resolve(config, source.place_read(keyword))
        if value is not MISSING:
            inner = source.only.get(keyword)
            settings[keyword] = _unquoted({inner: value} if inner else value)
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
