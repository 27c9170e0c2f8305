"""Fit saved state to an optimizer by parameter name. Nothing here changes the optimizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from optx.spec.errors import OptxError, listing
from optx_torch import shards
from optx_torch.groups import STATE_KEYS, from_settings

# Every group carries the version, because torch.distributed.checkpoint drops top-level keys.
VERSION_KEY = "optx_format"
VERSION = 1

# The peak belongs to the recipe's schedule, which is not saved.
_NOT_RESTORED = ("params", "param_names", "peak_lr", VERSION_KEY)

Group = dict[str, Any]


def check_version(saved: Mapping[str, Any], what: str) -> None:
    version = saved.get(VERSION_KEY)
    if not isinstance(version, int):
        raise OptxError(
            f"this {what} state was not saved by optx_torch; "
            "optx.parity.load_checkpoint reads that of other optimizers"
        )
    if version > VERSION:
        raise OptxError(
            f"the {what} state has format version {version}, "
            f"and this optx reads up to {VERSION}: upgrade optx"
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
    wanted: Callable[[Group, torch.Tensor], Mapping[str, torch.dtype]],
) -> tuple[list[Group], dict[torch.Tensor, dict[str, Any]]]:
    """The settings for each group and the state for each parameter, or an error."""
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
                problem = _misfit(group, old, p, state, wanted(group, p))
                if not problem and _settings(old) != _settings(saved[present[0]][0]):
                    problem = f"saved with other settings than {present[0]}, which shares its group"
                problems.setdefault(problem, []).append(name)
    if found := [f"{what}: {listing(names)}" for what, names in problems.items() if what and names]:
        raise OptxError("the optimizer state does not fit this model; " + "; ".join(found))

    settings = [_settings(saved[group["param_names"][0]][0]) for group in groups]
    for group, restored in zip(groups, settings, strict=True):
        _warn_of_changes(group, restored)
    states = {
        p: _copied(p, saved[name][1])
        for group in groups
        for name, p in zip(group["param_names"], group["params"], strict=True)
    }
    return settings, states


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_RESTORED}


def _misfit(
    group: Group, old: Group, p: torch.Tensor, state: Mapping[str, Any], wanted: Mapping[str, Any]
) -> str:
    if old.get("algorithm") != group["algorithm"]:
        return f"saved under {old.get('algorithm')}, now under {group['algorithm']}"
    if from_settings(old).slots != from_settings(group).slots:
        return "saved under another form of Muon"
    if "step" not in state:
        return "saved without a step count"
    held = {key: value for key, value in state.items() if key in STATE_KEYS.values()}
    if any(getattr(value, "shape", None) != p.shape for value in held.values()):
        return "saved with another shape"
    if int(state["step"]) and set(held) ^ set(wanted):
        return f"saved with {' and '.join(held) or 'no moments'}, but needs {' and '.join(wanted)}"
    return ""


def _warn_of_changes(group: Group, restored: Group) -> None:
    cycled = ("betas", "momentum") if "max_momentum" in restored else ()
    changed = [
        f"{key}={value!r} (was {group[key]!r})"
        for key, value in restored.items()
        if key in group and key not in ("lr", "initial_lr", *cycled) and value != group[key]
    ]
    if changed:
        warnings.warn(
            f"the saved state sets {', '.join(changed)} for {listing(group['param_names'], 3)}",
            stacklevel=4,
        )


def _copied(p: torch.Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    # torch's own loading would cast float32 moments to a bfloat16 parameter's dtype.
    tensors = {key: shards.copy_like(state[key], p) for key in STATE_KEYS.values() if key in state}
    return {"step": int(state["step"]), **tensors}
