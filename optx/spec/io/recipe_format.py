"""The stored form of a recipe. Whatever a release has written, every later one must read."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from optx.spec import checks, hydra
from optx.spec.algorithms import Algorithm, registry, running
from optx.spec.errors import OptxError, suggestion
from optx.spec.fan_in import FanIn
from optx.spec.io import documents
from optx.spec.layer_decay import LayerDecay
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import NAMED, Phase, Phased, Schedule, Tabulated, tabulate
from optx.spec.selectors import AllOf, AnyOf, Everything, Key, Name, Ndim, Not, Selector

FORMAT = "optx-recipe"
VERSION = 3
"""Each version only adds to the one before it, so one reader serves all."""
MAX_BYTES = 512 << 20  # Room for `from_values` with the most steps allowed.

# Longer curves are one string of numbers, which parses a hundred times faster than a YAML list.
_LONGEST_LIST = 1000

# They are required, so that a file that was cut off cannot fall back on defaults. A later version
# may add optional keys before them, but never one to them.
_REQUIRED = ("groups", "schedule", "decay", "clip_norm", "clip_eps", "state_dtype", "kahan")
_OFF_BY_DEFAULT = ("stochastic_rounding", "skip_nonfinite")
_OPTIONAL = ("notes", "layer_decay", "ema", *_OFF_BY_DEFAULT)
_NEWER_GROUP_KEYS = ("schedule", "start_step", "cautious_decay", "name")


def encode(recipe: Recipe) -> dict[str, Any]:
    return {
        "version": VERSION,
        "notes": list(recipe.notes),
        "groups": [_encode_group(group) for group in recipe.groups],
        "schedule": _encode_schedule(recipe.schedule),
        **({"layer_decay": _encode_layer_decay(recipe.layer_decay)} if recipe.layer_decay else {}),
        **{key: True for key in _OFF_BY_DEFAULT if getattr(recipe, key)},
        **({} if recipe.ema is None else {"ema": _encode_setting(recipe.ema)}),
        "decay": _encode_selector(recipe.decay),
        **{key: getattr(recipe, key) for key in ("clip_norm", "clip_eps", "state_dtype", "kahan")},
        # This comes last: no part of it is valid, so a file that was cut off cannot pass.
        "format": FORMAT,
    }


def decode(data: object) -> Recipe:
    data = hydra.plain("the recipe", data)
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise OptxError(
            f"this is not a recipe, or it is cut off: it lacks 'format: {FORMAT}'. "
            "A project's own config file is read through its preset."
        )
    version = checks.integer("version", documents.unquote(data.get("version")), least=1)
    if version > VERSION:
        raise OptxError(
            f"the recipe has format version {version}, and this optx reads up to {VERSION}: "
            "upgrade optx"
        )
    fields = {key: value for key, value in data.items() if key not in ("format", "version")}
    checks.keywords("a recipe", fields, (*_REQUIRED, *_OPTIONAL), required=_REQUIRED)
    if version < 3:  # These end with `kahan`, which reads as null where the file was cut off.
        checks.flag("kahan", fields["kahan"])
    try:
        fields["groups"] = [_decode_group(x, version) for x in _list("groups", fields["groups"])]
        fields["schedule"] = _decode_schedule(fields["schedule"])
        if fields.get("layer_decay") is not None:
            fields["layer_decay"] = _decode_layer_decay(fields["layer_decay"])
        fields["ema"] = _decode_setting(fields.get("ema"))
        fields["decay"] = _decode_selector(fields["decay"])
    except RecursionError:
        raise OptxError("the recipe's selectors or schedules are nested too deeply") from None
    return Recipe(**_numeric(fields))


def save(recipe: Recipe, path: str | os.PathLike[str]) -> None:
    documents.write(path, encode(recipe))


def load(path: str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> Recipe:
    """`changes` replace settings of the file, by paths such as `groups.0.weight_decay`."""
    data = documents.read(path, max_bytes=MAX_BYTES)
    try:
        for dotted, value in (changes or {}).items():
            data = _changed(data, dotted.split("."), value, dotted)
        return decode(data)
    except OptxError as error:
        raise OptxError(f"{path}: {error}") from None


def _changed(node: Any, keys: list[str], value: Any, dotted: str) -> Any:
    """A changed copy, since YAML may share the node. `decode` judges a key that is new."""
    if not keys:
        return value
    key, *rest = keys
    if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
        return [
            _changed(x, rest, value, dotted) if i == int(key) else x for i, x in enumerate(node)
        ]
    if isinstance(node, dict) and (key in node or not rest):
        return node | {key: _changed(node.get(key), rest, value, dotted)}
    hint = "what comes before it has no parts"
    if isinstance(node, list | dict):
        hint = suggestion(key, map(str, node if isinstance(node, dict) else range(len(node))))
    raise OptxError(f"cannot set {dotted}, since there is no {key!r}: {hint}")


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


def _encode_setting(value: Any) -> Any:
    if isinstance(value, Schedule):
        return _encode_schedule(value)
    if isinstance(value, FanIn):
        return {"fan_in": value.base}
    if isinstance(value, list | tuple):
        return list(map(_encode_setting, value))
    if value is not None and not isinstance(value, bool | int | float | str):
        raise OptxError(f"{value!r} is no number, string, list or schedule, so it cannot be saved")
    return value


def _decode_setting(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _decode_schedule(value)
    if isinstance(value, list | tuple):
        return list(map(_decode_setting, value))
    return documents.unquote(value)


def _encode_group(group: Group) -> dict[str, Any]:
    settings = {
        key: _encode_setting(x) for key, x in running.plain_settings(group.algorithm).items()
    }
    return {
        "algorithm": {"name": registry.name_of(group.algorithm), **settings},
        "where": _encode_selector(group.where),
        **{
            key: _encode_setting(x)
            for key, x in _fields(group).items()
            if key not in ("algorithm", "where") and (x or key not in _NEWER_GROUP_KEYS)
        },
    }


def _decode_group(data: Any, version: int) -> Group:
    fields = _mapping("a group", data)
    algorithm = _decode_algorithm(fields.pop("algorithm", None), version)
    where = _decode_selector(fields.pop("where", "everything"))
    scale = _decode_scale(fields.pop("lr_scale", 1.0))
    settings = {key: _decode_setting(x) for key, x in fields.items()}
    settings["name"] = data.get("name")  # It stays text, even if it spells `true`.
    return Group(algorithm, where=where, lr_scale=scale, **settings)


def _decode_scale(data: Any) -> Any:
    if not isinstance(data, Mapping):
        return data
    fields = _mapping("lr_scale", data)
    checks.keywords("lr_scale", fields, ["fan_in"], required=["fan_in"])
    return FanIn(fields["fan_in"])


def _decode_algorithm(data: object, version: int) -> Algorithm:
    fields = _mapping("algorithm", data)
    name = fields.pop("name", None)
    cls = registry.named(registry.of_a_user(name) if version < 3 else name)
    known = dataclasses.fields(cls)
    required = [f.name for f in known if f.default is f.default_factory is dataclasses.MISSING]
    checks.keywords(cls.__name__, fields, [field.name for field in known], required)
    return cls(**{key: _decode_setting(x) for key, x in fields.items()})


def _encode_layer_decay(decay: LayerDecay) -> dict[str, Any]:
    return _fields(decay) | {"embeddings": _encode_selector(decay.embeddings)}


def _decode_layer_decay(data: object) -> LayerDecay:
    fields = _mapping("layer_decay", data)
    if "embeddings" in fields:
        fields["embeddings"] = _decode_selector(fields["embeddings"])
    return LayerDecay(**fields)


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
    if schedule._call is not None:
        name, arguments = schedule._call
        return {"name": name, **{key: _encode_setting(x) for key, x in arguments.items()}}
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
    if "name" in fields:
        make = NAMED[checks.choice("schedule", fields.pop("name"), NAMED)]
        return make(**{key: _decode_setting(x) for key, x in fields.items()})
    body = "values" if "values" in fields else "phases"
    checks.keywords("schedule", fields, ("peak", body), required=("peak", body))
    if body == "phases":
        phases = [] if fields["phases"] == [] else _list("phases", fields["phases"])
        return Phased(fields["peak"], tuple(Phase(**_mapping("a phase", p)) for p in phases))
    values = fields["values"]
    if isinstance(values, str):
        if values.count(" ") >= checks.MAX_STEPS:  # Parsing them first would take many seconds.
            raise checks.refuse("values", values, f"at most {checks.MAX_STEPS:,} numbers")
        try:
            values = np.fromstring(values, sep=" ")
        except ValueError:
            raise checks.refuse("values", values, "numbers separated by spaces") from None
    return tabulate(values, fields["peak"])
