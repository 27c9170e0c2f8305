"""Resume our optimizer from the checkpoint of another."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from optx.parity.adapters.torch_groups import identify_group
from optx.parity.adapters.torch_optimizers import GroupAdapter, Moments, Optimi, TorchAdam
from optx.parity.adapters.torch_schedulers import scheduler_steps, visiting, with_our_own
from optx.parity.adapters.torch_state import (
    Member,
    common_count,
    in_other_form,
    members,
    other_form,
)
from optx.parity.adapters.user_code import as_list
from optx.parity.conversion.state import Incoming, at_step, install, verify
from optx.spec import checks
from optx.spec.algorithms import Algorithm, Muon, running
from optx.spec.algorithms.running import RESIDUE
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch import RecipeOptimizer, checkpoint
from optx_torch.groups import VERSION_KEY

Saved = dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]]
"""Each parameter's saved group and state."""


def by_position(
    part: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    optimizer: RecipeOptimizer,
    trained: Mapping[str, Any],
) -> Saved:
    groups = [group for group in part["param_groups"] if group["params"]]
    states = [[part["state"].get(key, {}) for key in group["params"]] for group in groups]
    if not groups:
        return {}
    adapters = [identify_group(group) for group in groups]
    problem = ""
    for order in _orders(groups, adapters, tensors, optimizer, trained):
        if list(map(len, order)) != list(map(len, states)):
            problem = problem or (
                f"its groups hold {list(map(len, states))} parameters, "
                f"and the recipe's {list(map(len, order))}"
            )
            continue
        rows = [
            row
            for g, d, names, own in zip(groups, adapters, order, states, strict=True)
            for row in zip(itertools.repeat(g), itertools.repeat(d), names, own)
        ]
        misfits = [
            name
            for _, d, name, own in rows
            if name not in tensors or not d.fits(own, tensors[name].shape)
        ]
        if not misfits:
            return {name: (group, own) for group, _, name, own in rows}
        problem = f"the state at the positions of {listing(misfits, 4)} has other shapes"
    raise OptxError(f"the checkpoint does not fit this model and recipe: {problem}")


def _orders(
    groups: Sequence[Mapping[str, Any]],
    adapters: Sequence[GroupAdapter],
    tensors: Mapping[str, Tensor],
    optimizer: RecipeOptimizer,
    trained: Mapping[str, Any],
) -> Iterator[list[list[str]]]:
    """The names that each saved group may hold, the likeliest first."""
    if all("param_names" in group for group in groups):
        yield [list(group["param_names"]) for group in groups]
        return
    if all(isinstance(key, str) for group in groups for key in group["params"]):
        yield [list(group["params"]) for group in groups]
        return
    kinds = {type(d.algorithm) for d in adapters}
    mine = [name for name in tensors if name in trained and type(trained[name].algorithm) in kinds]
    mine = mine or [name for name in tensors if name in trained]
    # flashT5, blt and an unfiltered ModernBERT hand frozen parameters to the optimizer too.
    for names in (mine, [name for name in tensors if name in mine or name not in trained]):
        if len(groups) == 1:
            yield [names]
            continue
        decay = [name for name in names if optimizer.recipe.decay.matches(tensors[name])]
        spared = [name for name in names if name not in set(decay)]
        decays = [bool(group["weight_decay"]) for group in groups]
        if len(groups) == 2 and decays[0] != decays[1]:
            yield [decay, spared] if decays[0] else [spared, decay]
        elif len(groups) == 2 and not any(decays):
            # With no decay to tell them apart: ModernBERT alone puts the spared group first.
            is_optimi = isinstance(adapters[0], Optimi)
            yield from [[decay, spared], [spared, decay]][:: -1 if is_optimi else 1]
        # A recipe from `recipe_from_torch` has the saved groups themselves.
        yield [
            list(group["param_names"])
            for group in optimizer.param_groups
            if group["param_names"][0] in mine
        ]


_TOLERANCE = 1e-5
"""A scheduler may compute its rate in float32."""


def compare_settings(
    saved: Mapping[str, GroupAdapter],
    trained: Mapping[str, Member],
    optimizer: RecipeOptimizer,
    scheduler: Any,
    count: int,
) -> str:
    """Say which settings differ, with both values. Moments mean nothing under other βs: an error.

    A checkpoint holds the settings of the coming update or of the last, as its loop ordered things.
    """
    schedulers, readings = with_our_own(scheduler, [optimizer]), []
    with visiting(schedulers, count, optimizer.param_groups):
        readings.append({name: _settings(m.adapter) for name, m in trained.items()})
    # Most schedulers cannot go back.
    with suppress(OptxError), visiting(schedulers, max(count - 1, 0), optimizer.param_groups):
        readings.append({name: _settings(m.adapter) for name, m in trained.items()})

    changes: dict[str, list[str]] = {}
    for name, member in trained.items():
        theirs, ours = _settings(saved[name]), readings[0][name]
        if isinstance(saved[name], TorchAdam) and ours.get("decay_by") == "schedule":
            # A checkpoint of Composer's DecoupledAdamW looks like one of torch's AdamW.
            theirs = {key: x for key, x in theirs.items() if (key, x) != ("decay_by", "lr")}
        differing = [
            key
            for key in theirs.keys() & ours.keys()
            if not any(_same(theirs[key], reading[name].get(key)) for reading in readings)
        ]
        ranges = running.hypers(type(member.algorithm))
        if any(ranges.get(key) == "beta" for key in differing):
            raise OptxError(
                f"the checkpoint has {_betas(theirs, ranges)} for {name}, "
                f"and the recipe {_betas(ours, ranges)}"
            )
        for key in sorted(differing):
            old, new = _shown(theirs[key]), _shown(ours[key])
            text = f"{key} is {old} in the checkpoint and {new} in the recipe"
            changes.setdefault(text, []).append(name)
    return listing((f"{text} ({listing(names, 2)})" for text, names in changes.items()), 6)


def _settings(adapter: GroupAdapter) -> dict[str, Any]:
    algorithm = adapter.read_algorithm()
    settings = {f.name: getattr(algorithm, f.name) for f in dataclasses.fields(algorithm)}
    if isinstance(algorithm, Muon) and algorithm.form == "sum":
        settings["form"] = "torch"  # The same updates, and the momentum is converted.
    if not (decay := adapter.weight_decay()):
        settings.pop("decay_by", None)
    return settings | {"lr": adapter.rate(), "weight_decay": decay}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return bool(a == b)


def _shown(value: Any) -> str:
    return repr(float(f"{value:.6g}") if isinstance(value, float) else value)


def _betas(settings: Mapping[str, Any], ranges: Mapping[str, str]) -> str:
    betas = {key: settings[key] for key, within in ranges.items() if within == "beta"}
    if betas.keys() == {"b1", "b2"}:
        return f"betas={tuple(betas.values())}"
    return ", ".join(f"{key}={value}" for key, value in betas.items())


@checks.checked_keywords
def load_checkpoint(
    state: Any,
    model: torch.nn.Module,
    optimizer: RecipeOptimizer,
    scheduler: Any = None,
    *,
    scheduler_state: Any = None,
    step: int | None = None,
) -> None:
    """Resume our optimizer from a source's own checkpoint. From there, `to_optax` goes on to JAX.

    It reads the optimizers of `torch.optim`, optimi and `transformers` that optx has algorithms
    for, flashT5's and tinyworlds' own, lists of them and irodori's `{"muon", "aux"}`. Their groups
    hold the parameters in the model's order, split by the recipe's algorithms and decay rule; that
    order is rebuilt, and every shape is checked. Other βs than the recipe's are an error, and any
    other setting that differs gets a warning. If anything fails, nothing changes.

    Args:
        state: The source's `optimizer.state_dict()`, or a list of them.
        model: The model, with its parameters in the source's order.
        optimizer: What `optx_torch.build` made from the source's preset.
        scheduler: A stock one, if the recipe runs under that. It is moved to the checkpoint's step.
        scheduler_state: The source's saved scheduler, which must be at the same step.
        step: The number of updates made, if neither of the two saved states counts them.

    Examples:
        >>> import optx, optx_torch
        >>> model = torch.nn.Linear(2, 1)
        >>> theirs = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.0)
        >>> model(torch.ones(2)).backward()
        >>> theirs.step()
        >>> recipe = optx.Recipe([optx.Group(optx.AdamW())], optx.schedules.constant(0.1))
        >>> optimizer, scheduler = optx_torch.build(recipe, model)
        >>> load_checkpoint(theirs.state_dict(), model, optimizer, scheduler)
        >>> scheduler.last_epoch
        1
    """
    step = checks.optional(checks.integer)("step", step)
    if not isinstance(optimizer, RecipeOptimizer):
        raise checks.refuse("optimizer", optimizer, "one that optx_torch.build made")
    described = optimizer._members.watch.describe()
    if set(described) != set(model.parameters()):
        raise OptxError("the optimizer was built for another model")
    tensors = {tensor.name: tensor for tensor in described.values()}
    parameters = {tensor.name: p for p, tensor in described.items()}
    trained = members(parameters, optimizer)
    try:
        saved, adapters, count = _read(state, scheduler_state, step, optimizer, tensors, trained)
        changes = compare_settings(adapters, trained, optimizer, scheduler, count)
    except OptxError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise OptxError(
            f"the saved optimizer or scheduler state is malformed: {type(error).__name__}: {error}"
        ) from error

    def incoming() -> Incoming:
        for name, member in trained.items():
            moments = adapters[name].moments(saved[name][1], member.shape, count)
            yield member, _for(member, moments) if member.adapter.age(count) else {}

    with at_step(optimizer, scheduler, trained, count):
        trained = members(parameters, optimizer)
        verify(incoming(), count)
    install(incoming(), count)
    if changes:
        warnings.warn(f"the run goes on with the recipe's settings: {changes}", stacklevel=3)


def _read(
    state: Any,
    scheduler_state: Any,
    step: int | None,
    optimizer: RecipeOptimizer,
    tensors: Mapping[str, Tensor],
    trained: Mapping[str, Member],
) -> tuple[Saved, dict[str, GroupAdapter], int]:
    """What was saved for each parameter, its adapter, and the number of updates made."""
    saved: Saved = {}
    for part in _state_dicts(state):
        if all(VERSION_KEY in group for group in part["param_groups"]):
            saved |= checkpoint.by_name(part, list(tensors))
        else:
            saved |= by_position(part, tensors, optimizer, trained)
    if missing := [name for name in trained if name not in saved]:
        raise OptxError(f"the checkpoint has no state for {listing(missing)}")
    if lost := [n for n, (_, own) in saved.items() if n not in trained and own.keys() - {"step"}]:
        raise OptxError(
            f"the checkpoint has state for {listing(lost)}, which the recipe does not train"
        )

    read = {id(group): identify_group(checkpoint.unpacked(group)) for group, _ in saved.values()}
    adapters = {name: read[id(saved[name][0])] for name in trained}
    for name, member in trained.items():
        _check_algorithm(name, adapters[name].algorithm, member.algorithm)
        if not adapters[name].fits(saved[name][1], member.shape):
            raise OptxError(
                f"the checkpoint's state for {name} has another shape than {member.shape}"
            )
    states = {name: (adapters[name], saved[name][1], m.shape) for name, m in trained.items()}
    count = common_count(states, scheduler_steps(scheduler_state), step)
    if count is None:
        raise OptxError(
            "the checkpoint's optimizer keeps no step count: pass scheduler_state= or step= "
            "(--step on the command line)"
        )
    return saved, adapters, count


def _check_algorithm(name: str, saved: Algorithm, ours: Algorithm) -> None:
    if type(saved) is not type(ours):
        raise OptxError(
            f"the checkpoint has algorithm={type(saved).__name__} for {name}, "
            f"and the recipe {type(ours).__name__}"
        )


def _for(member: Member, moments: Moments) -> Moments:
    """The saved moments, in the form that the recipe's algorithm keeps."""
    found = dict(moments)
    for slot in member.slots.keys() - moments.keys():
        other = other_form(member.algorithm, slot)
        if other is None or other not in moments:
            raise OptxError(f"the checkpoint has no {slot} for {member.name}")
        found[slot] = in_other_form(member.algorithm, other, found.pop(other))
    for slot, declared in member.slots.items():
        if tuple(found[slot].shape) != (member.shape if declared.shape is None else declared.shape):
            raise OptxError(f"the checkpoint's {slot} for {member.name} has another shape")
    if lost := sorted(found.keys() - member.slots.keys() - {RESIDUE}):
        raise OptxError(
            f"the checkpoint has {lost[0]} for {member.name}, and the recipe keeps none"
        )
    return found


def _state_dicts(state: Any) -> list[Mapping[str, Any]]:
    if isinstance(state, Mapping) and "param_groups" not in state:
        # irodori's {"muon", "aux"}, or Composer's {class name: state}.
        state = list(state.values())
    parts = as_list(state)
    if not parts or not all(
        isinstance(p, Mapping) and {"state", "param_groups"} <= set(p) for p in parts
    ):
        raise OptxError(
            "this is not an optimizer's state_dict: it lacks 'state' and 'param_groups'"
        )
    for part in parts:
        states, groups = part["state"], part["param_groups"]
        if not isinstance(states, Mapping) or not all(
            isinstance(own, Mapping) for own in states.values()
        ):
            raise checks.refuse("the optimizer's 'state'", states, "a dict for each parameter")
        if not isinstance(groups, list | tuple) or not all(
            isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)
            for group in groups
        ):
            wanted = "a list of dicts that have 'params'"
            raise checks.refuse("the optimizer's 'param_groups'", groups, wanted)
    return parts
