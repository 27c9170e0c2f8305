"""Resume our optimizer from the checkpoint of another."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from optx.parity.adapters.torch_groups import identify_group
from optx.parity.adapters.torch_optimizers import GroupAdapter, Moments
from optx.parity.adapters.torch_schedulers import scheduler_steps
from optx.parity.adapters.torch_state import (
    Member,
    common_count,
    in_other_form,
    members,
    other_form,
)
from optx.parity.adapters.user_code import as_list
from optx.parity.conversion import installing
from optx.parity.conversion.installing import Incoming
from optx.parity.conversion.positions import Saved, by_position
from optx.parity.conversion.saved_settings import compare_settings
from optx.spec import checks
from optx.spec.algorithms import Algorithm
from optx.spec.algorithms.running import RESIDUE
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch import RecipeOptimizer, checkpoint
from optx_torch.groups import VERSION_KEY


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

    with installing.at_step(optimizer, scheduler, trained, count):
        trained = members(parameters, optimizer)
        installing.verify(incoming(), count)
    installing.install(incoming(), count)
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
