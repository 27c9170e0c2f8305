"""Fit saved state to an optimizer by parameter name. Nothing here changes the optimizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from optx.spec.errors import OptxError, listing
from optx_torch import shards
from optx_torch.groups import UPDATES_KEY
from optx_torch.state import Stored

# Every group carries the version, because torch.distributed.checkpoint drops top-level keys.
VERSION_KEY = "optx_format"
VERSION = 2
"""A group that needs nothing newer still says 1, and is saved exactly as version 1 was."""
_VERSION_1_ALGORITHMS = ("AdamW", "StableAdamW", "AdamWScale", "Muon")

# The peak belongs to the recipe's schedule, which is not saved.
_NOT_RESTORED = ("params", "param_names", "peak_lr", VERSION_KEY)

Group = dict[str, Any]
Wanted = Callable[[Group, torch.Tensor], Mapping[str, Stored]]
"""Gives the state that a parameter of a group needs."""


def version_of(settings: Mapping[str, Any]) -> int:
    is_newer = (
        settings["algorithm"] not in _VERSION_1_ALGORITHMS
        or not settings.keys().isdisjoint((UPDATES_KEY, "cautious_decay", "ns_coefficients"))
        or settings.get("decay_by") == "gradient"
        or settings.get("form") == "optax"
        or (settings["algorithm"] == "AdamW" and "nesterov" in settings)
    )
    return VERSION if is_newer else 1


def check_version(saved: Mapping[str, Any], what: str, known: int = VERSION) -> None:
    version = saved.get(VERSION_KEY)
    if not isinstance(version, int):
        raise OptxError(
            f"this {what} state was not saved by optx_torch; "
            "optx.parity.load_checkpoint reads that of other optimizers"
        )
    if version > known:
        raise OptxError(
            f"the {what} state has format version {version}, "
            f"and this optx reads up to {known}: upgrade optx"
        )


def by_name(
    state_dict: Mapping[str, Any], known: Sequence[str] = ()
) -> dict[str, tuple[Group, Mapping[str, Any]]]:
    """Each saved parameter's group and state."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        check_version({}, "optimizer")
    saved = {}
    for group in state_dict["param_groups"]:
        check_version(group, "optimizer")
        keys = group["params"]
        # A distributed checkpoint keys state by name already, and in its own order.
        names = keys if set(keys) <= set(known) else group["param_names"]
        if len(names) != len(keys):
            raise OptxError(
                f"the saved state is for {listing(names)}, not {listing(map(str, keys))}"
            )
        for name, key in zip(names, keys, strict=True):
            saved[name] = (group, state_dict["state"].get(key, {}))
    return saved


def fit(
    groups: Sequence[Group],
    state_dict: Mapping[str, Any],
    wanted: Wanted,
    scheduled: Callable[[Group], set[str]],
) -> tuple[list[Group], dict[torch.Tensor, dict[str, Any]]]:
    """The settings for each group and the state for each parameter, or an error.

    `scheduled` gives the keys of a group that follow a schedule, and so are expected to differ.
    """
    names = [name for group in groups for name in group["param_names"]]
    saved = by_name(state_dict, names)
    problems: dict[str, list[str]] = {
        "missing from the state": [name for name in names if name not in saved],
        "not trained here": sorted(set(saved) - set(names)),
    }
    for group in groups:
        present = [name for name in group["param_names"] if name in saved]
        for name, p in zip(group["param_names"], group["params"], strict=True):
            if name in saved:
                old, state = saved[name]
                problem = _misfit(group, old, p, state, wanted)
                if not problem and _settings(old) != _settings(saved[present[0]][0]):
                    problem = f"saved with other settings than {present[0]}, which shares its group"
                problems.setdefault(problem, []).append(name)
    if found := [f"{what}: {listing(names)}" for what, names in problems.items() if what and names]:
        raise OptxError("the optimizer state does not fit this model; " + "; ".join(found))

    settings = [_settings(saved[group["param_names"][0]][0]) for group in groups]
    for group, restored in zip(groups, settings, strict=True):
        _warn_of_changes(group, restored, scheduled(group))
    states = {
        p: _copied(p, saved[name][1], wanted(group | restored, p))
        for group, restored in zip(groups, settings, strict=True)
        for name, p in zip(group["param_names"], group["params"], strict=True)
    }
    return settings, states


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_RESTORED}


def _misfit(
    group: Group, old: Group, p: torch.Tensor, state: Mapping[str, Any], wanted: Wanted
) -> str:
    if old.get("algorithm") != group["algorithm"]:
        return f"saved under {old.get('algorithm')}, now under {group['algorithm']}"
    if group["algorithm"] == "Muon" and (old["form"] == "sum") != (group["form"] == "sum"):
        return "saved under another form of Muon"
    if "step" not in state:
        return "saved without a step count"
    needed = {x.key: x.slot.shape for x in wanted(group | _settings(old), p).values()}
    held = {key: x for key, x in state.items() if key in needed or key == "kahan_comp"}
    shapes = {key: p.shape if shape is None else shape for key, shape in needed.items()}
    if any(getattr(x, "shape", None) != shapes.get(key, p.shape) for key, x in held.items()):
        return "saved with another shape"
    if int(state["step"]) and set(held) ^ set(needed):
        has, needs = (" and ".join(keys) or "no moments" for keys in (held, needed))
        return f"saved with {has}, but needs {needs}"
    return ""


def _warn_of_changes(group: Group, restored: Group, scheduled: set[str]) -> None:
    cycled = {"betas", "momentum"} if "max_momentum" in restored else set()
    cycled |= scheduled
    changed = [
        f"{key}={value!r} (was {group[key]!r})"
        for key, value in restored.items()
        if key in group
        and key not in ("lr", "initial_lr", UPDATES_KEY, *cycled)
        and value != group[key]
    ]
    if changed:
        warnings.warn(
            f"the saved state sets {', '.join(changed)} for {listing(group['param_names'], 3)}",
            stacklevel=4,
        )


def _copied(
    p: torch.Tensor, state: Mapping[str, Any], wanted: Mapping[str, Stored]
) -> dict[str, Any]:
    # torch's own loading would cast float32 moments to a bfloat16 parameter's dtype.
    tensors = {
        key: shards.copy_like(state[key], p)
        if slot.shape is None
        else state[key].to(p.device, copy=True)
        for key, slot, _ in wanted.values()
        if key in state
    }
    return {"step": int(state["step"]), **tensors}
