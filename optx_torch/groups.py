"""An algorithm as the plain values of a parameter group, under torch's usual names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from optx.spec.algorithms import Algorithm, registry, running
from optx.spec.schedule import Schedule

UPDATES_KEY = "updates_done"
"""Only a group that has a `start_step` or scheduled settings counts the optimizer's steps."""


class Origin(NamedTuple):
    """What a parameter group has from the recipe, and does not save."""

    position: int
    """That of its group in the recipe, or -1."""
    algorithm: Algorithm
    rate: Schedule | None
    curves: Mapping[str, Schedule]
    """Its other settings that follow a schedule."""


def to_settings(algorithm: Algorithm) -> dict[str, Any]:
    """A scheduled setting has its value at step 0."""
    settings = {"algorithm": type(algorithm).__name__, **running.plain_settings(algorithm)}
    settings |= {name: curve(0) for name, curve in running.scheduled(algorithm).items()}
    if "b1" in settings and "b2" in settings:
        settings["betas"] = (settings.pop("b1"), settings.pop("b2"))
    return settings


def from_settings(group: Mapping[str, Any]) -> Algorithm:
    """Read at every step, so that whatever changes a group's values takes effect."""
    cls = registry.named(group["algorithm"])
    values = {**group, **dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))}
    return cls(**{f.name: values[f.name] for f in dataclasses.fields(cls) if f.name in values})


def follow(group: dict[str, Any], curves: Mapping[str, Schedule], step: int) -> None:
    """Set a group's scheduled settings to their values at a step."""
    for name, curve in curves.items():
        if name in ("b1", "b2") and name not in group:
            b1, b2 = group["betas"]
            group["betas"] = (curve(step), b2) if name == "b1" else (b1, curve(step))
        else:
            group[name] = curve(step)
