"""A recipe's decisions as parameter groups: plain values under torch's usual names."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from optx.spec import checks
from optx.spec.algorithms import Algorithm, Settings, registry, running
from optx.spec.errors import OptxError, listing
from optx.spec.fan_in import FanIn
from optx.spec.plan import Entry
from optx.spec.recipe import Recipe, scheduled_settings
from optx.spec.schedule import Schedule

ParamGroup = dict[str, Any]

# Every group carries the version, because torch.distributed.checkpoint drops top-level keys.
VERSION_KEY = "optx_format"
VERSION = 3

_NOT_SETTINGS = ("params", "param_names", VERSION_KEY)
_OTHER_OPTIMIZERS_KEYS = {
    "maximize": "negate the loss",
    "amsgrad": "register an algorithm that keeps the maximum",
    "centered": "register an algorithm that centres the variance",
    "differentiable": "the step cannot be differentiated",
    "adjust_lr_fn": "set 'adjust_lr'",
    "decouple_lr": "set decay_by='schedule'",
    "decoupled_weight_decay": "set 'decay_by'",
    "ns_coefficients": "only Muon has them",
}
"""What would change a stock optimizer's step, and what to do instead."""


class Origin(NamedTuple):
    """What a parameter group has from the recipe."""

    position: int
    """That of its group in the recipe."""
    algorithm: Algorithm
    rate: Schedule | None
    """Its own curve, if it does not follow the recipe's."""
    curves: Mapping[str, Schedule]
    """Its other settings that follow a schedule."""
    kind: tuple[object, ...] | None = None
    """Equal for the parameters that share a group. `None` where the user gave settings."""
    settings: Any = None
    """A dict of what the recipe last wrote into the group. Whatever differs was edited by hand."""
    decay_scale: float = 1.0
    """What multiplies the curve of its weight decay."""


def sort_into_groups(
    recipe: Recipe,
    entries: Iterable[tuple[torch.Tensor, Entry]],
    overrides: Mapping[str, Any],
    updates: int,
) -> list[tuple[ParamGroup, Origin]]:
    """The groups of the trained parameters, ready for update number `updates`."""
    groups: dict[tuple[Any, ...], tuple[ParamGroup, Origin]] = {}
    for p, entry in entries:
        if entry.is_trained:
            decays = bool(overrides.get("weight_decay", entry.weight_decay))
            kind: tuple[Any, ...] = (entry.group, not decays, entry.lr_scale)
            # With layer-wise decay as well, tensors of two widths may come to share a rate.
            if isinstance(scale := recipe.groups[kind[0]].lr_scale, FanIn):
                kind += (scale.scale(entry.tensor),)
            if kind not in groups:
                group, origin = _new_group(recipe, entry, overrides, updates)
                groups[kind] = group, origin._replace(kind=None if overrides else kind)
            groups[kind][0]["params"].append(p)
            groups[kind][0]["param_names"].append(entry.name)
    return [groups[kind] for kind in sorted(groups)]


def _new_group(
    recipe: Recipe, entry: Entry, overrides: Mapping[str, Any], updates: int
) -> tuple[ParamGroup, Origin]:
    assert entry.group is not None
    peak = (entry.schedule or recipe.schedule).peak
    scale = overrides.get("lr_scale", entry.lr_scale)
    if "lr" in overrides and peak:
        scale = checks.non_negative("lr", overrides["lr"]) / peak
    fixed = {*overrides, *(("b1", "b2") if "betas" in overrides else ())}
    if not isinstance(entry.weight_decay, Schedule):
        fixed.add("weight_decay")
    curves = scheduled_settings(recipe.groups[entry.group])
    curves = {name: curve for name, curve in curves.items() if name not in fixed}
    optional = {"start_step": entry.start_step, "cautious_decay": entry.cautious_decay}
    decay = entry.weight_decay
    group = {
        "params": [],
        **to_settings(entry.algorithm),
        "weight_decay": decay(0) if isinstance(decay, Schedule) else decay,
        **{key: value for key, value in optional.items() if value},
        "lr_scale": entry.lr_scale,
    }
    origin = Origin(entry.group, entry.algorithm, entry.schedule, curves)
    origin = origin._replace(settings=settings_of(group), decay_scale=entry.decay_scale)
    scale = checks.non_negative("lr_scale", scale)
    group |= {**overrides, "lr_scale": scale, VERSION_KEY: VERSION, "param_names": []}
    follow_curves(group, origin, recipe, lambda curve: curve(updates))
    checks.non_negative("weight_decay", group["weight_decay"])
    refuse_ignored_settings(group, from_settings(group))
    return group, origin


def follow_curves(
    group: ParamGroup, origin: Origin, recipe: Recipe, value_of: Callable[[Schedule], float]
) -> None:
    """Set a group's rate and scheduled settings.

    Each is written only when its curve's value changes. Until then an edit by hand holds, and so
    a stock scheduler works on a constant recipe.
    """
    rate, scale = origin.rate or recipe.schedule, group["lr_scale"]
    due = {name: value_of(curve) for name, curve in origin.curves.items()}
    if "weight_decay" in due:
        due["weight_decay"] *= origin.decay_scale
    due |= {"lr": value_of(rate) * scale, "peak_lr": rate.peak * scale}
    if changed := {key: x for key, x in due.items() if origin.settings.get(key) != x}:
        origin.settings.update(changed)
        write_settings(group, changed)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's values, with the two `betas` apart as `b1` and `b2`."""
    settings = {key: x for key, x in group.items() if key not in (*_NOT_SETTINGS, "betas")}
    return settings | dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))


def write_settings(group: ParamGroup, settings: Mapping[str, Any]) -> None:
    """The inverse of `settings_of`."""
    others = dict(settings)
    if "betas" in group:
        b1, b2 = group["betas"]
        group["betas"] = (others.pop("b1", b1), others.pop("b2", b2))
    group.update(others)


def algorithm_name(group: Mapping[str, Any]) -> Any:
    """The name of a live or saved group's algorithm, as the register has it now."""
    name = group.get("algorithm")
    return registry.of_a_user(name) if group.get(VERSION_KEY, VERSION) < 3 else name


def omitted_defaults(group: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a group leaves out while they have these values.

    torch.distributed.checkpoint asks a checkpoint for every key that a group has, and older
    checkpoints lack these.
    """
    fields = dataclasses.fields(registry.named(algorithm_name(group)))
    own = {field.name: field.default for field in fields if field.metadata.get("newer")}
    return {"start_step": 0, "cautious_decay": False, **own}


def to_settings(algorithm: Algorithm) -> dict[str, Any]:
    """A scheduled setting has its value at step 0."""
    settings = {"algorithm": registry.name_of(algorithm), **running.plain_settings(algorithm)}
    settings |= {name: curve(0) for name, curve in running.scheduled(algorithm).items()}
    if "b1" in settings and "b2" in settings:
        settings["betas"] = (settings.pop("b1"), settings.pop("b2"))
    return settings


def from_settings(group: Mapping[str, Any]) -> Algorithm:
    """Read at every step, so that whatever changes a group's values takes effect."""
    cls: Any = registry.named(algorithm_name(group))
    values = {**group, **dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))}
    own = {f.name: values[f.name] for f in dataclasses.fields(cls) if f.name in values}
    is_plain = all(isinstance(value, float | int | str | None) for value in own.values())
    return (_made if is_plain else _made.__wrapped__)(cls, **own)


@functools.lru_cache(64, typed=True)
def _made(cls: Any, /, **settings: Any) -> Algorithm:
    """Validating the settings again would cost a small model a tenth of its step."""
    made: Algorithm = cls(**settings)
    return made


def refuse_ignored_settings(group: Mapping[str, Any], algorithm: Algorithm) -> None:
    """A group may hold anything, but not a request that the step would pass over."""
    name = type(algorithm).__name__
    for key in group.keys() & _OTHER_OPTIMIZERS_KEYS.keys():
        if key == "decoupled_weight_decay":
            is_met = bool(group[key]) != running.decays_by_gradient(algorithm)
        else:
            is_met = not group[key] or hasattr(algorithm, key)
        if not is_met:
            raise OptxError(
                f"a group sets {key}={group[key]!r}, which {name} would ignore: "
                f"{_OTHER_OPTIMIZERS_KEYS[key]}"
            )
    for key, value in zip(("b1", "b2"), group.get("betas", ()), strict=False):
        if group.get(key, value) != value:
            raise OptxError(f"a group sets {key}={group[key]!r}, but {name} reads 'betas'")


def settings_in_force(group: Mapping[str, Any], algorithm: Algorithm, t: int) -> Settings:
    rate = checks.non_negative("lr", float(group["lr"]))
    decay = group["weight_decay"]
    if algorithm.decays_by_schedule:
        decay = decay / group["peak_lr"] if group["peak_lr"] else 0.0
    cautious = group.get("cautious_decay", False)
    return running.settings_on_host(algorithm, t, rate, float(decay), cautious)


def is_flattened(group: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed has put flat tensors of its own in the place of the parameters."""
    params = group["params"]
    return len(params) != len(group["param_names"]) and not any(
        p.ndim != 1 or isinstance(p, torch.nn.Parameter) for p in params
    )


def names_of(group: Mapping[str, Any]) -> list[str]:
    """One name for each of a group's tensors."""
    names: list[str] = group["param_names"]
    if len(names) == len(group["params"]):
        return names
    if not is_flattened(group):
        raise OptxError(
            f"the group of {listing(names, 3)} has {len(group['params'])} params but {len(names)} "
            "param_names: add parameters with add_param_group, and freeze them with requires_grad_"
        )
    whole = f"the flattened group of {names[0]}"
    return [f"piece {i} of {whole}" if i else whole for i in range(len(group["params"]))]
