"""The stored form of a recipe. Whatever a release has written, every later one must read."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from optx.spec import checks
from optx.spec.algorithms import ALGORITHMS, Algorithm
from optx.spec.errors import OptxError
from optx.spec.io import documents
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import Phase, Phased, Schedule, Tabulated, tabulate
from optx.spec.selectors import AllOf, AnyOf, Everything, Key, Name, Ndim, Not, Selector

FORMAT = "optx-recipe"
VERSION = 1
MAX_BYTES = 512 << 20  # Room for `from_values` with the most steps allowed.

# Longer curves are one string of numbers, which parses a hundred times faster than a YAML list.
_LONGEST_LIST = 1000


def encode(recipe: Recipe) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "notes": list(recipe.notes),
        "groups": [_encode_group(group) for group in recipe.groups],
        "schedule": _encode_schedule(recipe.schedule),
        "decay": _encode_selector(recipe.decay),
        # A flag comes last: no part of one is valid, so a file that was cut off cannot pass.
        **{key: getattr(recipe, key) for key in ("clip_norm", "clip_eps", "state_dtype", "kahan")},
    }


def decode(data: object) -> Recipe:
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise OptxError(
            f"this is not a recipe: it lacks 'format: {FORMAT}'. "
            "A trainer's own config is read through its preset."
        )
    version = checks.whole("version", data.get("version"), least=1)
    if version > VERSION:
        raise OptxError(
            f"the recipe has format version {version}, and this optx reads up to {VERSION}: "
            "upgrade optx"
        )
    fields = {key: value for key, value in data.items() if key not in ("format", "version")}
    # Every setting is required, so that a file that was cut off cannot fall back on defaults.
    names = [field.name for field in dataclasses.fields(Recipe)]
    checks.keywords("a recipe", fields, names, required=set(names) - {"notes"})
    try:
        fields["groups"] = [_decode_group(group) for group in _list("groups", fields["groups"])]
        fields["schedule"] = _decode_schedule(fields["schedule"])
        fields["decay"] = _decode_selector(fields["decay"])
    except RecursionError:
        raise OptxError("the recipe's selectors are nested too deeply") from None
    return Recipe(**_numeric(fields))


def save(recipe: Recipe, path: str | os.PathLike[str]) -> None:
    documents.write(path, encode(recipe))


def load(path: str | os.PathLike[str]) -> Recipe:
    data = documents.read(path, max_bytes=MAX_BYTES)
    try:
        return decode(data)
    except OptxError as error:
        raise OptxError(f"{path}: {error}") from None


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise checks.refuse(name, value, "a mapping of settings")
    return _numeric(value)


def _numeric(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: documents.unquote(value) for key, value in fields.items()}


def _list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise checks.refuse(name, value, "a list that is not empty")
    return list(value)


def _encode_group(group: Group) -> dict[str, Any]:
    algorithm = {"name": type(group.algorithm).__name__, **_fields(group.algorithm)}
    return {**_fields(group), "algorithm": algorithm, "where": _encode_selector(group.where)}


def _decode_group(data: object) -> Group:
    fields = _mapping("a group", data)
    fields["algorithm"] = _decode_algorithm(fields.get("algorithm"))
    fields["where"] = _decode_selector(fields.get("where", "everything"))
    return Group(**fields)


def _decode_algorithm(data: object) -> Algorithm:
    fields = _mapping("algorithm", data)
    classes = {name.lower(): cls for name, cls in ALGORITHMS.items()}
    cls = classes[checks.choice("algorithm", fields.pop("name", None), classes)]
    checks.keywords(cls.__name__, fields, [field.name for field in dataclasses.fields(cls)])
    return cls(**fields)


def _encode_selector(selector: Selector) -> Any:
    match selector:
        case Everything():
            return "everything"
        case Name():
            return {"name": selector.regex}
        case Key():
            return {"key": list(selector.keys)}
        case Ndim():
            return {"ndim": _fields(selector)}
        case Not():
            return {"not": _encode_selector(selector.inner)}
        case AnyOf() | AllOf():
            parts = [_encode_selector(part) for part in selector.parts]
            return {"any" if isinstance(selector, AnyOf) else "all": parts}
    raise OptxError(f"{selector!r} is not one of optx's selectors, so it cannot be saved")


def _decode_selector(data: object) -> Selector:
    if isinstance(data, str) and data == "everything":
        return Everything()
    if not isinstance(data, Mapping) or len(data) != 1:
        raise checks.refuse("a selector", data, "'everything' or a mapping with one key")
    ((kind, value),) = data.items()
    match checks.choice("selector", kind, ("name", "key", "ndim", "not", "any", "all")):
        case "name":
            return Name(value)
        case "key":
            return Key(*_list("key", value))
        case "ndim":
            return Ndim(**_mapping("ndim", value))
        case "not":
            return Not(_decode_selector(value))
        case word:
            parts = tuple(_decode_selector(part) for part in _list(word, value))
            return AnyOf(parts) if word == "any" else AllOf(parts)


def _encode_schedule(schedule: Schedule) -> dict[str, Any]:
    if isinstance(schedule, Tabulated):
        values = schedule.values.tolist()
        long = len(values) > _LONGEST_LIST
        return {"peak": schedule.peak, "values": " ".join(map(repr, values)) if long else values}
    if not isinstance(schedule, Phased):
        raise OptxError(f"{schedule!r} is not one of optx.schedules, so it cannot be saved")
    phases = []
    for phase in schedule.phases:
        unused = {"end", "origin", "length"} if phase.shape == "constant" else set()
        unused |= {key for key in ("power", "period") if getattr(phase, key) == 1}
        phases.append({key: value for key, value in _fields(phase).items() if key not in unused})
    return {"peak": schedule.peak, "phases": phases}


def _decode_schedule(data: object) -> Schedule:
    fields = _mapping("schedule", data)
    body = "values" if "values" in fields else "phases"
    checks.keywords("schedule", fields, ("peak", body), required=("peak", body))
    if body == "phases":
        phases = [] if fields["phases"] == [] else _list("phases", fields["phases"])
        return Phased(fields["peak"], tuple(Phase(**_mapping("a phase", p)) for p in phases))
    values = fields["values"]
    if isinstance(values, str):
        try:
            values = np.fromstring(values, sep=" ")
        except ValueError:
            raise checks.refuse("values", values, "numbers separated by spaces") from None
    return tabulate(values, fields["peak"])
