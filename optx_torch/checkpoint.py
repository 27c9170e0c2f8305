"""Fit saved state to an optimizer by parameter name. Nothing here changes the optimizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from optx.spec.algorithms.base import with_tuples
from optx.spec.errors import OptxError, listing
from optx_torch.groups import (
    UPDATES_KEY,
    VERSION,
    VERSION_KEY,
    ParamGroup,
    names_of,
    omitted_defaults,
)
from optx_torch.state import RESIDUE_KEY, ParameterState, Stored

# The peak belongs to the recipe's schedule, which is not saved.
_NOT_RESTORED = ("params", "param_names", "peak_lr", VERSION_KEY)

Saved = dict[str, tuple[ParamGroup, Mapping[str, Any]]]
"""Each saved parameter's group and state."""
Wanted = Callable[[ParamGroup, torch.Tensor], Mapping[str, Stored]]
"""Gives the state that a parameter of a group needs."""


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


def by_name(state_dict: Mapping[str, Any], known: Sequence[str] = ()) -> Saved:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        check_version({}, "optimizer")
    saved, known_names = {}, set(known)
    for group in state_dict["param_groups"]:
        check_version(group, "optimizer")
        keys = group["params"]
        # A distributed checkpoint keys state by name already, and in its own order.
        names = keys if known_names.issuperset(keys) else group["param_names"]
        if len(names) != len(keys):
            raise OptxError(
                f"the saved state is for {listing(names)}, not {listing(map(str, keys))}"
            )
        for name, key in zip(names, keys, strict=True):
            saved[name] = (group, state_dict["state"].get(key, {}))
    return saved


def fit(
    groups: Sequence[ParamGroup], saved: Saved, wanted: Wanted, *, keep_settings: bool, kahan: bool
) -> tuple[list[ParamGroup], dict[torch.Tensor, ParameterState]]:
    """The settings to restore in each group and the state of each parameter, or an error.

    With `keep_settings` none are restored, and the recipe may train other parameters than before.
    """
    names = [name for group in groups for name in names_of(group)]
    unshared = {
        "missing from the state": [name for name in names if name not in saved],
        "not trained here": sorted(set(saved) - set(names)),
    }
    is_edit = keep_settings and not saved.keys().isdisjoint(names)
    problems = {} if is_edit else dict(unshared)
    settings, states = [], {}
    for group in groups:
        pairs = zip(names_of(group), group["params"], strict=True)
        members = [(name, p) for name, p in pairs if name in saved]
        first = members[0][0] if members and not keep_settings else None
        settings.append(_settings(saved[first][0], group) if first else {})
        for name, p in members:
            old, state = saved[name]
            problem = _other_algorithm(group, old)
            if not problem:
                slots = wanted(group | settings[-1], p)
                problem = _misfit(p, state, slots, may_have_residue=kahan or keep_settings)
            if not problem and first and _settings(old, group) != settings[-1]:
                problem = f"saved with other settings than {first}, which shares its group"
            if problem:
                problems.setdefault(problem, []).append(name)
            elif int(state["step"]):
                states[p] = _placed(p, state, slots, own_dtype=not keep_settings)
    if found := _sentences(problems):
        raise OptxError(f"the optimizer state does not fit this model; {found}")
    if found := _sentences(unshared):
        warnings.warn(f"the recipe trains other parameters than before; {found}", stacklevel=3)
    return settings, states


def _sentences(problems: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{what}: {listing(names)}" for what, names in problems.items() if names)


def _settings(saved: ParamGroup, group: ParamGroup) -> ParamGroup:
    """A state that torch has broadcast from rank 0 arrives with lists in place of tuples."""
    omitted = omitted_defaults(group)
    current = omitted | group
    return {key: value for key, value in omitted.items() if key in group} | {
        key: with_tuples(value) if isinstance(current.get(key), tuple) else value
        for key, value in saved.items()
        if key not in _NOT_RESTORED
    }


def _other_algorithm(group: ParamGroup, old: ParamGroup) -> str:
    if old.get("algorithm") != group["algorithm"]:
        return f"saved under {old.get('algorithm')}, now under {group['algorithm']}"
    if group["algorithm"] == "Muon" and (old["form"] == "sum") != (group["form"] == "sum"):
        return "saved under another form of Muon"
    return ""


def _misfit(
    p: torch.Tensor, state: Mapping[str, Any], slots: Mapping[str, Stored], may_have_residue: bool
) -> str:
    if "step" not in state:
        return "saved without a step count"
    needed = {stored.key: stored.shape(p) for stored in slots.values()}
    held = {key: x for key, x in state.items() if key in needed or key == RESIDUE_KEY}
    if any(getattr(x, "shape", None) != needed.get(key, p.shape) for key, x in held.items()):
        return "saved with another shape"
    # Whether there is a residue depends on the dtype that the model had at the time.
    unmatched = (set(held) ^ set(needed)) - ({RESIDUE_KEY} if may_have_residue else set())
    if int(state["step"]) and unmatched:
        has, needs = (" and ".join(keys) or "no moments" for keys in (held, needed))
        return f"saved with {has}, but needs {needs}"
    return ""


def _placed(
    p: torch.Tensor, state: Mapping[str, Any], slots: Mapping[str, Stored], own_dtype: bool
) -> ParameterState:
    placed: ParameterState = {"step": int(state["step"])}
    for stored in slots.values():
        if (x := state.get(stored.key)) is not None:
            placed[stored.key] = stored.placed(x, p).to(x.dtype if own_dtype else stored.dtype)
    if RESIDUE_KEY in state:
        placed.setdefault(RESIDUE_KEY, state[RESIDUE_KEY])
    return placed


def warn_of_changes(group: ParamGroup, restored: ParamGroup, scheduled: set[str]) -> None:
    """`scheduled` are the keys that follow a schedule, and so are expected to differ."""
    cycled = {"betas", "momentum"} if "max_momentum" in restored else set()
    current = omitted_defaults(group) | group
    changed = [
        f"{key}={value!r} (was {current[key]!r})"
        for key, value in restored.items()
        if key in current
        and key not in ("lr", "initial_lr", UPDATES_KEY, *cycled, *scheduled)
        and value != current[key]
    ]
    if changed:
        warnings.warn(
            f"the saved state sets {', '.join(changed)} for {listing(group['param_names'], 3)}; "
            "build with settings_from='recipe' to keep the recipe's",
            stacklevel=3,
        )
