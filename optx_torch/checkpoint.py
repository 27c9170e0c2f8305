"""What the optimizer saves, and how that fits an optimizer again, by parameter name.

Nothing here changes the optimizer.
"""

import json
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from optx.spec.algorithms.base import with_tuples
from optx.spec.algorithms.running import AVERAGE
from optx.spec.errors import OptxError, listing
from optx.spec.schedule import Schedule
from optx_torch.groups import (
    VERSION,
    VERSION_KEY,
    Origin,
    ParamGroup,
    algorithm_name,
    names_of,
    omitted_defaults,
    settings_of,
    write_settings,
)
from optx_torch.membership import Membership
from optx_torch.parallel import flattened
from optx_torch.state import COMPENSATION_KEY, RESTARTED, ParameterState, Stored

SettingsFrom = Literal["checkpoint", "recipe"] | None
Saved = dict[str, tuple[ParamGroup, Mapping[str, Any]]]
"""Each saved parameter's group and state."""
Wanted = Callable[[ParamGroup, torch.Tensor], Mapping[str, Stored]]
"""Gives the state that a parameter of a group needs."""

UPDATES_KEY = "updates_done"
"""Format 2 has the count under this key, but only in groups with a `start_step` or schedules."""
_REGROUPED = (
    "the saved run had other parameter groups, and a distributed checkpoint reads only those that "
    "the optimizer has: load it with the saved run's recipe and add_param_group calls, and then "
    "load that optimizer's state_dict() into the new one"
)


class Record(NamedTuple):
    """What format 3 adds to a saved group.

    It is saved as JSON under `peak_lr`. torch.distributed.checkpoint takes containers apart, and
    asks a checkpoint for every key that the optimizer has, so a new key would shut out the older
    formats.
    """

    peak_lr: float
    updates: int
    parameters: int
    """How many all the groups have, since a distributed checkpoint may be read in part."""
    from_recipe: dict[str, Any]
    """The group's settings without any edit by hand."""
    optional: dict[str, Any]
    """Those of its settings that other groups may leave out, and so would not ask for."""


def saved_group(group: ParamGroup, origin: Origin, updates: int, parameters: int) -> ParamGroup:
    """A group as it is saved, apart from its `params`."""
    optional = {key: group[key] for key in omitted_defaults(group) if key in group}
    record = Record(group["peak_lr"], updates, parameters, origin.settings, optional)
    packed = json.dumps(record._asdict(), default=repr, sort_keys=True)
    return group | {"param_names": list(names_of(group)), "peak_lr": packed}


def _record(saved: Mapping[str, Any]) -> Record | None:
    packed = saved.get("peak_lr")
    return Record(**json.loads(packed)) if isinstance(packed, str) else None


def unpacked(saved: Mapping[str, Any]) -> ParamGroup:
    """A saved group with the keys and values of a live one, and any count under `UPDATES_KEY`."""
    if record := _record(saved):
        own = {"peak_lr": record.peak_lr, UPDATES_KEY: record.updates}
        # A distributed checkpoint is read over the optimizer's own groups, which may have more.
        extra = omitted_defaults(saved).keys() - record.optional.keys()
        return {**record.optional, **{k: x for k, x in saved.items() if k not in extra}, **own}
    return {**saved, "algorithm": algorithm_name(saved)} if VERSION_KEY in saved else dict(saved)


def _groups(saved: Saved) -> Collection[ParamGroup]:
    """Each saved group once."""
    return {id(group): group for group, _ in saved.values()}.values()


def recorded_updates(saved: Saved) -> int | None:
    """The count of updates. The older formats left it to the scheduler."""
    groups = _groups(saved)
    counts = {record and record.updates for record in map(_record, groups)}
    if len(counts) > 1:
        raise OptxError(_REGROUPED)
    return next(iter(counts), None)


def updates_in_state(saved: Saved) -> int:
    """The count of updates, as far as the parameters' state tells it."""
    counts = [group.get(UPDATES_KEY, 0) for group, _ in saved.values()]
    for group, state in saved.values():
        if steps := int(state.get("step", 0)):
            counts.append(steps + group.get("start_step", 0))
    return int(max(counts, default=0))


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
        if group.keys() == {"params"}:
            raise OptxError(_REGROUPED)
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


def refuse_partial_read(saved: Saved, waiting: Sequence[str]) -> None:
    groups = _groups(saved)
    listed = {name for group in groups for name in group.get("param_names", ())}
    lost = [name for name in waiting if name in listed and name not in saved]
    total = max((record.parameters for record in map(_record, groups) if record), default=0)
    if lost or total > len(saved):
        what = listing(lost) if lost else f"{total - len(saved)} more parameters"
        raise OptxError(
            f"the checkpoint trains {what}, but their state was not read: a distributed "
            "checkpoint reads only what requires gradients, so unfreeze them first"
        )


def refuse_other_groups(saved: Saved) -> None:
    """A parameter must not get the saved settings of a group that it was not in."""
    groups = _groups(saved)
    listed = {id(group): set(group.get("param_names", saved)) for group in groups}
    if any(name not in listed[id(group)] for name, (group, _) in saved.items()):
        raise OptxError(_REGROUPED)


def fit(
    members: Membership, saved: Saved, updates: int, wanted: Wanted, settings_from: SettingsFrom
) -> tuple[list[dict[str, Any]], dict[torch.Tensor, ParameterState]]:
    """Each group's settings that are not the recipe's, and each parameter's state, or an error."""
    held, by_recipe = members.held(), settings_from == "recipe"
    # A parameter that joined this run starts afresh when the run goes back to before that.
    unshared = {
        "missing from the state": [n for n in held if n not in saved and n not in members.joined],
        "not trained here": sorted(saved.keys() - held.keys()),
    }
    problems = {} if by_recipe and not saved.keys().isdisjoint(held) else dict(unshared)
    may_have_compensation = by_recipe or members.recipe.kahan is not False
    all_edits, states, doubts = [], {}, []
    for group in members.groups:
        origin = members.origin(group)
        rate, names = origin.rate or members.recipe.schedule, names_of(group)
        olds = {id(saved[name][0]): saved[name][0] for name in names if name in saved}
        edits_by_group = {
            key: {} if by_recipe else _edits(old, origin, rate, settings_from)
            for key, old in olds.items()
        }
        starts = {key: unpacked(old).get("start_step", 0) for key, old in olds.items()}
        edits = next(iter(edits_by_group.values()), {})
        all_edits.append(edits)
        if settings_from is None and not all(map(_record, olds.values())):
            doubts += _doubts(edits, group, origin)
        new = dict(group)
        if not by_recipe:
            restore_settings(new, origin, edits)
        for name in filter(saved.__contains__, names):
            (old, state), p = saved[name], held[name]
            if not (problem := _other_algorithm(new, old)):
                slots = wanted(new, p)
                problem = _misfit(p, state, slots, may_have_compensation)
            if not problem and edits_by_group[id(old)] != edits:
                problem = f"saved with other settings than {names[0]}, which shares its group"
            if problem:
                problems.setdefault(problem, []).append(name)
            elif steps := _steps(state, starts[id(old)], new.get("start_step", 0), updates):
                states[p] = {"step": steps, **_placed(p, state, slots, not by_recipe)}
    if found := _sentences(problems):
        raise OptxError(f"the optimizer state does not fit this model; {found}")
    if found := _sentences(unshared):
        warnings.warn(f"the recipe trains other parameters than before; {found}", stacklevel=3)
    if doubts:
        warnings.warn(
            f"the saved state sets {listing(dict.fromkeys(doubts))}. Its format does not tell an "
            "edit by hand from another recipe, so its values hold: build with "
            "settings_from='recipe' to keep the recipe's",
            stacklevel=3,
        )
    return all_edits, states


def _sentences(problems: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{what}: {listing(names)}" for what, names in problems.items() if names)


def restore_settings(group: ParamGroup, origin: Origin, edits: Mapping[str, Any]) -> None:
    """Replace a group's edits with those that `fit` found."""
    defaults = {key: value for key, value in omitted_defaults(group).items() if key in group}
    write_settings(group, defaults | origin.settings | dict(edits))


def _edits(
    old: ParamGroup, origin: Origin, rate: Schedule, settings_from: SettingsFrom
) -> dict[str, Any]:
    """The saved settings that hold in place of the recipe's."""
    defaults, record = omitted_defaults(old), _record(old)
    values = _comparable(defaults | settings_of(unpacked(old)))
    values.pop(UPDATES_KEY, None)
    ours = _comparable(defaults | origin.settings)
    if record is None:
        values.pop("as_stored", None)  # The older formats had no such choice.
        # A curve's value says nothing of an edit, unless the curve is flat.
        is_edited = rate.is_constant and values["lr"] != values["peak_lr"]
        base = ours | {key: values[key] for key in _on_curves(origin) if key in values}
        base |= {"lr": None} if is_edited else {}
        base["initial_lr"] = values["peak_lr"]  # They wrote this too, where no scheduler had.
    else:
        base = _comparable(defaults | record.from_recipe)
        if settings_from == "checkpoint":
            base |= {key: x for key, x in ours.items() if key not in _on_curves(origin)}
    return {key: x for key, x in values.items() if key not in base or x != base[key]}


def _on_curves(origin: Origin) -> Collection[str]:
    return "lr", "peak_lr", *origin.curves


def _comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A state that torch has broadcast from rank 0 arrives with lists in place of tuples."""
    return {k: with_tuples(x) if isinstance(x, list | tuple) else x for k, x in settings.items()}


def _doubts(edits: Mapping[str, Any], group: ParamGroup, origin: Origin) -> list[str]:
    ours = omitted_defaults(group) | origin.settings
    by_schedulers = ("lr", "b1", "momentum") if "max_momentum" in edits else ("lr",)
    return [
        f"{key}={value!r} (was {ours[key]!r})"
        for key, value in edits.items()
        if key in ours and key not in by_schedulers
    ]


def _steps(state: Mapping[str, Any], old_start: int, new_start: int, updates: int) -> int:
    """A parameter's own count. As in JAX, it runs from the `start_step` that holds now."""
    saved = int(state.get("step", 0))
    before, now = (max(updates - start, 0) for start in (old_start, new_start))
    steps = max(saved, 0) + now - before
    return steps if steps > 0 else RESTARTED if saved else 0


def _other_algorithm(group: ParamGroup, old: ParamGroup) -> str:
    if algorithm_name(old) != group["algorithm"]:
        return f"saved under {algorithm_name(old)}, now under {group['algorithm']}"
    if group["algorithm"] == "Muon" and (old["form"] == "sum") != (group["form"] == "sum"):
        return "saved under another form of Muon"
    return ""


def _misfit(
    p: torch.Tensor,
    state: Mapping[str, Any],
    slots: Mapping[str, Stored],
    may_have_compensation: bool,
) -> str:
    if "step" not in state:
        return "" if flattened.is_elsewhere(p) else "saved without a step count"
    needed = {stored.key: stored.shape(p) for stored in slots.values()}
    held = {key: x for key, x in state.items() if key in needed or key == COMPENSATION_KEY}
    if any(getattr(x, "shape", None) != needed.get(key, p.shape) for key, x in held.items()):
        return "saved with another shape"
    # Whether there is a compensation depends on the dtype that the model had at the time.
    unmatched = (set(held) ^ set(needed)) - ({COMPENSATION_KEY} if may_have_compensation else set())
    unmatched.discard(AVERAGE)  # One that the recipe has gained starts from the present weights.
    if int(state["step"]) and unmatched:
        has, needs = (" and ".join(keys) or "no moments" for keys in (held, needed))
        return f"saved with {has}, but needs {needs}"
    return ""


def _placed(
    p: torch.Tensor, state: Mapping[str, Any], slots: Mapping[str, Stored], own_dtype: bool
) -> ParameterState:
    placed: ParameterState = {}
    if not int(state.get("step", 0)):
        return placed
    for stored in slots.values():
        if (x := state.get(stored.key)) is not None:
            placed[stored.key] = stored.placed(x, p).to(x.dtype if own_dtype else stored.dtype)
    if COMPENSATION_KEY in state:
        placed.setdefault(COMPENSATION_KEY, state[COMPENSATION_KEY])
    return placed
