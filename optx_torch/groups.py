"""An algorithm as the plain values of a parameter group, under torch's usual names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from optx.spec.algorithms import ALGORITHMS, Algorithm

STATE_KEYS = {
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "momentum": "momentum_buffer",
    "momentum_sum": "momentum_sum",
    "residue": "kahan_comp",
}


def to_settings(algorithm: Algorithm) -> dict[str, Any]:
    settings = {"algorithm": type(algorithm).__name__, **dataclasses.asdict(algorithm)}
    if "b1" in settings:
        settings["betas"] = (settings.pop("b1"), settings.pop("b2"))
    return settings


def from_settings(group: Mapping[str, Any]) -> Algorithm:
    """Read at every step, so that whatever changes a group's values takes effect."""
    cls = ALGORITHMS[group["algorithm"]]
    values = {**group, **dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))}
    return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})
