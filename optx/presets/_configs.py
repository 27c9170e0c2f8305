"""The files and mappings that `load` is given, and how they merge into one config."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from optx.presets._interpolation import MISSING, Unresolved, is_interpolation, may_call_resolver
from optx.spec import checks, hydra
from optx.spec.errors import first_line
from optx.spec.io import documents

ConfigArgument = str | os.PathLike[str] | Mapping[Any, Any]


class Config(NamedTuple):
    """The content of one file or mapping, with what messages call it."""

    label: str
    settings: dict[Any, Any]


def read(config: ConfigArgument, overridden: Collection[str]) -> Config:
    """Read a file, or copy a mapping. `overridden` are the keys that keywords will replace."""
    if isinstance(config, str | os.PathLike):
        return Config(str(config), documents.read(config))
    if not isinstance(config, Mapping):
        raise checks.refuse("a config", config, "a file's path, a dict or a DictConfig")
    return Config(f"the {type(config).__name__}", _copied(config, overridden))


def merge(old: Any, new: Any) -> Any:
    """OmegaConf's merge, but without its type checks on sections that nobody will read."""
    if isinstance(new, Mapping):
        old = old if isinstance(old, dict) else {}
        return old | {key: merge(old.get(key, MISSING), value) for key, value in new.items()}
    return old if isinstance(new, str) and new == "???" and old is not MISSING else new


def _copied(value: Any, overridden: Collection[str], is_root: bool = True) -> Any:
    if hydra.is_config(value):
        from omegaconf import OmegaConf

        raw = OmegaConf.to_container(value)
        return _evaluated(value, raw, overridden, is_root and value._get_root() is value)
    if isinstance(value, Mapping):
        return {key: _copied(item, overridden, is_root=False) for key, item in value.items()}
    return value


def _evaluated(node: Any, raw: Any, overridden: Collection[str], is_root: bool) -> Any:
    """The content of a `DictConfig`, with the values filled in that only it can give.

    Those are the results of its resolvers, which are its owner's choice, and in a part of a larger
    config, what references lead to. Other references stay, so that they follow the overrides.
    """
    from omegaconf.errors import OmegaConfBaseException

    for key, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(item, dict | list):
            _evaluated(node[key], item, overridden, is_root)
        elif is_interpolation(item) and (may_call_resolver(item) or not is_root):
            try:
                raw[key] = hydra.plain(item, node[key])
            except (OmegaConfBaseException, ValueError) as error:
                raw[key] = Unresolved(f"is {item!r}, which fails: {first_line(error)}")
            if stale := [word for word in re.findall(r"\w+", item) if word in overridden]:
                raw[key] = Unresolved(
                    f"is {item!r}, which its DictConfig resolves without the override of "
                    f"{stale[0]}: make that change in the DictConfig"
                )
    return raw
