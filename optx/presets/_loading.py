"""From a project's own config files to a recipe."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from optx.presets import _configs
from optx.presets._configs import Config, ConfigArgument, merge
from optx.presets._interpolation import MISSING, Place, find, follow, is_interpolation, resolve
from optx.presets._projects import PROJECTS, Project
from optx.presets._spelling import refuse_misspelt
from optx.spec import checks, hydra
from optx.spec.errors import OptxError
from optx.spec.io import documents
from optx.spec.io.recipe_format import FORMAT
from optx.spec.recipe import Recipe


def load(
    name: str,
    *config_files: ConfigArgument,
    config: ConfigArgument | Sequence[ConfigArgument] | None = None,
    **overrides: Any,
) -> Recipe:
    """Return the recipe that a project's own configs describe.

    `${...}` references resolve, and follow the overrides. What does not concern the optimizer is
    ignored, and nothing in a file is ever executed. A key that is nearly one which the preset
    reads, such as `learning_rte`, is an error if that config lacks the right one.

    Args:
        name: The preset's name, such as `"blt"`.
        *config_files: YAML or JSON files, dicts or OmegaConf's `DictConfig`s. Later ones win.
        config: One more of them, or a list, for callers that have only keywords, as Hydra does.
        **overrides: The preset's keywords, which win over every config. A dict, or a dotted name
            such as `"optimizer.lr"`, changes part of a section.

    Examples:
        >>> load("blt", {"steps": 10_000, "optim": {"lr": 1e-3}}, warmup=100).schedule(100)
        0.001
    """
    name = checks.choice("preset", name, PROJECTS)
    project = PROJECTS[name]
    checks.keywords(name, [key.split(".")[0] for key in overrides], project.keywords)
    overrides = {key: hydra.plain(key, value) for key, value in overrides.items()}
    several = isinstance(config, Sequence) and not isinstance(config, str)
    more: Any = () if config is None else config if several else (config,)
    overridden = {part for key in overrides for part in key.split(".")}
    configs = [_configs.read(given, overridden) for given in (*config_files, *more)]
    try:
        merged = unchanged = _merged(project, configs)
        if unchanged.get("format") == FORMAT:
            raise OptxError(
                "this is a recipe file, not a project's config: read it with Recipe.load"
            )
        changes: dict[Any, Any] = {}
        for key, value in overrides.items():
            keyword, *inner = key.split(".")
            for part in reversed((*project.place(keyword), *inner)):
                value = {part: value}
            merged, changes = _override(merged, value), merge(changes, value)
        _check_spelling(project, [each.settings for each in configs], changes, merged)
        if configs:
            _refuse_another_projects(name, unchanged)
        settings = _settings(project, merged)
        recipe = project.preset(**settings)
    except OptxError as error:
        if not configs:
            raise
        raise type(error)(f"{', '.join(each.label for each in configs)}: {error}") from None
    assumed = [
        note for key, note in project.notes_if_absent.items() if configs and key not in settings
    ]
    notes = [*assumed, *_conflicts(project, configs, overrides), *_notes_on_keys(project, merged)]
    return dataclasses.replace(recipe, notes=[*recipe.notes, *notes])


def _merged(project: Project, configs: Sequence[Config]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for _, settings in configs:
        if project.skips_nulls:
            settings = {k: x for k, x in settings.items() if x is not None or k not in merged}
        merged = merge(merged, settings)
    return merged


def _conflicts(
    project: Project, configs: Sequence[Config], overrides: Collection[str]
) -> Iterator[str]:
    """Where the order of the files decides a setting, and the project has an order of its own."""
    for keyword in project.keywords if project.file_order else ():
        found = [(label, find(settings, project.place(keyword))[1]) for label, settings in configs]
        given = [(label, x) for label, x in found if x not in (MISSING, None, "???")]
        distinct = any(_unquoted(x) != _unquoted(given[-1][1]) for _, x in given)
        if distinct and keyword not in overrides:
            values = " and ".join(f"{x!r} in {label}" for label, x in given)
            yield f"{keyword} is {values}, and the last was taken; {project.file_order}"


def _override(config: dict[Any, Any], change: dict[Any, Any]) -> dict[Any, Any]:
    # A section that is itself a reference is spelt out first, or the change would replace it all.
    for key, value in change.items():
        if isinstance(value, Mapping) and is_interpolation(config.get(key)):
            config = config | {key: resolve(config, (key,))}
    return dict(merge(config, change))


def _check_spelling(
    project: Project,
    configs: Sequence[dict[Any, Any]],
    changes: dict[Any, Any],
    merged: dict[Any, Any],
) -> None:
    """Each config is judged alone, since a misspelt key also fails to replace an earlier value."""
    wanted: dict[Place, dict[str, bool]] = {}
    for place in map(project.place_read, project.keywords):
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


def _present(project: Project, config: dict[Any, Any]) -> list[str]:
    return [key for key in project.keywords if find(config, project.place(key))[1] is not MISSING]


def _refuse_another_projects(name: str, config: dict[Any, Any]) -> None:
    """A file of the wrong kind must not pass for one that leaves everything at its default."""
    project = PROJECTS[name]
    present = set(_present(project, config)) - set(project.top_level)
    scores = {other: len(_present(PROJECTS[other], config)) for other in PROJECTS}
    likeliest = max(scores, key=scores.__getitem__)
    foreign = scores[likeliest] > max(scores[name], 1) and not project.section and len(present) < 2
    if present and not foreign:
        return
    where = f"under '{project.section}:'" if project.section else "at the top level"
    if not present and project.owns_section and isinstance(config.get(project.section), dict):
        checks.keywords(str(project.section), config[project.section], project.keywords)
    hint = f"it looks like a {likeliest} config" if scores[likeliest] > 1 else "is it cut off?"
    raise OptxError(f"{name}'s settings are not there, {where}; {hint}")


def _settings(project: Project, config: dict[Any, Any]) -> dict[str, Any]:
    if project.owns_section and project.section in config:
        known = [key for key in project.keywords if key not in project.top_level]
        section = resolve(config, (str(project.section),))
        checks.keywords(str(project.section), section if isinstance(section, dict) else (), known)
    settings = {}
    for keyword in project.keywords:
        value = resolve(config, project.place_read(keyword))
        if value is not MISSING:
            inner = project.inner_keys.get(keyword)
            settings[keyword] = _unquoted({inner: value} if inner else value)
    return settings


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return documents.unquote(value)


def _notes_on_keys(project: Project, config: dict[Any, Any]) -> Iterator[str]:
    for place, note in project.notes_if_present.items():
        reached, value = find(config, place)
        if reached == place and value is not MISSING and value is not None:
            yield f"{'.'.join(place)} {note}"
