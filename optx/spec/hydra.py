"""Take arguments as Hydra's `instantiate` passes them: in OmegaConf's containers."""

import dataclasses
import sys
from typing import Any

from optx.spec.errors import OptxError, first_line


def is_config(value: object) -> bool:
    """Whether it is a `DictConfig` or a `ListConfig`, without the cost of importing OmegaConf."""
    omegaconf = sys.modules.get("omegaconf")
    return isinstance(value, getattr(omegaconf, "Container", ()))


def plain(name: str, value: Any) -> Any:
    """Resolve OmegaConf's containers to dicts and lists. Anything else is returned as it is."""
    if not is_config(value):
        return value
    from omegaconf.errors import OmegaConfBaseException

    try:
        return _unwrapped(value)
    except OmegaConfBaseException as error:
        place = f"{name}: {error.full_key}" if error.full_key else name
        raise OptxError(f"{place}: {first_line(error)}") from None


def _unwrapped(node: Any, sequence: type = list) -> Any:
    from omegaconf import OmegaConf

    if not is_config(node):
        return node
    if not OmegaConf.is_dict(node):
        return sequence(_unwrapped(node[index], sequence) for index in range(len(node)))
    cls: Any = OmegaConf.get_type(node)
    # A schema of the user's own is only a way to write a dict.
    if not any(base.__module__.startswith("optx.") for base in cls.__mro__):
        return {key: _unwrapped(node[key], sequence) for key in node}
    # OmegaConf takes a dataclass apart when Hydra puts it in a list. The object was validated when
    # it was made, so it is put together as `pickle` would, without a call of its constructor.
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(instance, field.name, _unwrapped(node[field.name], tuple))
    return instance
