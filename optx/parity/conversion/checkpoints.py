"""Resume our optimizer from the checkpoint of another."""

import dataclasses
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from optx.parity.adapters import torch_state
from optx.parity.adapters.torch_groups import identify_group
from optx.parity.adapters.torch_optimizers import (
    ENGINE_SLOTS,
    GroupAdapter,
    Moments,
    Optimi,
    State,
    TorchAdam,
    scaled,
)
from optx.parity.adapters.torch_schedulers import scheduler_steps, visiting, with_our_own
from optx.parity.adapters.torch_state import TrainedParameter
from optx.parity.adapters.user_code import as_list
from optx.spec import checks
from optx.spec.algorithms import Muon, running
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch import RecipeOptimizer, checkpoint
from optx_torch.groups import VERSION_KEY

_TOLERANCE = 1e-5
"""A scheduler may compute its rate in float32."""

_Trained = Mapping[str, TrainedParameter]


class _Saved(NamedTuple):
    """What a checkpoint holds for one parameter."""

    adapter: GroupAdapter
    state: State


@checks.checked_keywords
def load_checkpoint(
    state: Any,
    model: torch.nn.Module,
    optimizer: RecipeOptimizer,
    scheduler: Any = None,
    *,
    model_state: Mapping[str, Any] | None = None,
    scheduler_state: Any = None,
    step: int | None = None,
) -> None:
    """Load the saved state of another torch optimizer into optx's, so that its run can go on.

    It reads every library's optimizer that `to_optax` knows, and lists or dicts of their states.
    Such a checkpoint numbers its parameters. They are taken to be in the model's order, split by
    the recipe's algorithms and decay rule, and every shape is checked. Other βs than the recipe's
    are an error, and any other setting that differs gets a warning. If it fails, nothing changes.

    Args:
        state: The saved `optimizer.state_dict()`, or a list or a dict of them.
        model: The model. Without `model_state`, its parameters must be in the original's order.
        optimizer: What `optx_torch.build` made from a recipe that describes the saved run.
        scheduler: A stock one, if the recipe runs under that. It is moved to the checkpoint's step.
        model_state: The saved `model.state_dict()`, which shows the order of its parameters.
        scheduler_state: The saved scheduler, which must be at the same step.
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
    parameters = {tensor.name: p for p, tensor in described.items()}
    trained = torch_state.trained_parameters(parameters, optimizer)
    try:
        orders = _parameter_orders(list(described.values()), model_state)
        saved = _by_name(state, orders, optimizer, trained)
        states = {name: (*saved[name], own.shape) for name, own in trained.items()}
        count = torch_state.common_count(states, scheduler_steps(scheduler_state), step)
        if count is None:
            raise OptxError(
                "the checkpoint's optimizer keeps no step count: pass scheduler_state= or step= "
                "(--step on the command line)"
            )
        changes = _changed_settings(saved, trained, optimizer, scheduler, count)
        with torch_state.at_step(parameters, optimizer, scheduler, count) as trained:
            for name, own in trained.items():  # So that nothing fails once the first is installed.
                own.state_from(_moments(saved[name], own, count), count)
    except OptxError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise OptxError(
            f"the saved optimizer or scheduler state is malformed: {type(error).__name__}: {error}"
        ) from error
    torch_state.install(((x, _moments(saved[x.name], x, count)) for x in trained.values()), count)
    if changes:
        warnings.warn(f"the run goes on with the recipe's settings: {changes}", stacklevel=3)


def unwrapped_weights(model_state: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Saved weights without the prefixes of `torch.compile` and DDP, for a model with `names`."""
    weights = {key.replace("_orig_mod.", ""): x for key, x in model_state.items()}
    if any(name in weights for name in names):
        return weights
    return {key.removeprefix("module."): x for key, x in weights.items()}


def _parameter_orders(
    tensors: list[Tensor], model_state: Mapping[str, Any] | None
) -> list[list[Tensor]]:
    """The order that the saved model had its parameters in, and then that of ours.

    The second is for saved weights that a tool has sorted, which the state's shapes give away.
    """
    if model_state is None:
        return [tensors]
    keys = unwrapped_weights(model_state, [tensor.name for tensor in tensors])
    positions = {key: position for position, key in enumerate(keys)}

    def position(tensor: Tensor) -> int:
        if found := [positions[n] for n in (tensor.name, *tensor.aliases) if n in positions]:
            return min(found)
        raise OptxError(f"model_state has no {tensor.name}")

    return [sorted(tensors, key=position), tensors]


def _by_name(
    state: Any, orders: Sequence[list[Tensor]], optimizer: RecipeOptimizer, trained: _Trained
) -> dict[str, _Saved]:
    """What was saved for each parameter. It must be what the recipe trains, in the same way."""
    saved: dict[str, _Saved] = {}
    for part in _state_dicts(state):
        groups = [group for group in part["param_groups"] if group["params"]]
        adapters = {id(group): identify_group(checkpoint.unpacked(group)) for group in groups}
        if all(VERSION_KEY in group for group in groups):
            held = {"state": part["state"], "param_groups": groups}
            named = checkpoint.by_name(held, [tensor.name for tensor in orders[0]])
            saved |= {name: _Saved(adapters[id(group)], x) for name, (group, x) in named.items()}
        else:
            saved |= _by_position(part["state"], [*adapters.values()], orders, optimizer, trained)
    if missing := [name for name in trained if name not in saved]:
        raise OptxError(f"the checkpoint has no state for {listing(missing)}")
    if lost := [n for n, x in saved.items() if n not in trained and x.state.keys() - {"step"}]:
        raise OptxError(
            f"the checkpoint has state for {listing(lost)}, which the recipe does not train"
        )
    for name, own in trained.items():
        adapter = saved[name].adapter
        if type(adapter.algorithm) is not type(own.algorithm):
            raise OptxError(
                f"the checkpoint has algorithm={type(adapter.algorithm).__name__} for {name}, "
                f"and the recipe {type(own.algorithm).__name__}"
            )
        if not adapter.fits(saved[name].state, own.shape):
            raise OptxError(f"the checkpoint's state for {name} has another shape than {own.shape}")
    return saved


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


def _by_position(
    states: Mapping[Any, State],
    adapters: Sequence[GroupAdapter],
    orders: Sequence[list[Tensor]],
    optimizer: RecipeOptimizer,
    trained: _Trained,
) -> dict[str, _Saved]:
    """Name the parameters of a saved optimizer that numbers them: the first way that fits."""
    sizes = [len(adapter.group["params"]) for adapter in adapters]
    rows = [
        _Saved(a, a.gathered(states.get(key, {}), a.group))
        for a in adapters
        for key in a.group["params"]
    ]
    shapes, problem = {tensor.name: tensor.shape for tensor in orders[0]}, ""
    for groups in (g for order in orders for g in _groupings(adapters, order, optimizer, trained)):
        if (found := list(map(len, groups))) != sizes:
            problem = problem or f"its groups hold {sizes} parameters, and the recipe's {found}"
            continue
        saved = dict(zip(as_list(groups), rows, strict=True))
        misfits = [n for n, (a, x) in saved.items() if n not in shapes or not a.fits(x, shapes[n])]
        if not misfits:
            return saved
        problem = f"the state at the positions of {listing(misfits, 4)} has other shapes"
    raise OptxError(f"the checkpoint does not fit this model and recipe: {problem}")


def _groupings(
    adapters: Sequence[GroupAdapter],
    order: Sequence[Tensor],
    optimizer: RecipeOptimizer,
    trained: _Trained,
) -> Iterator[list[list[str]]]:
    """The names that each saved group may hold, the likeliest first."""
    groups = [adapter.group for adapter in adapters]
    stated = [list(group.get("param_names") or group["params"]) for group in groups]
    if all(isinstance(name, str) for name in as_list(stated)):
        yield stated
        return
    tensors, kinds = {t.name: t for t in order}, {type(a.algorithm) for a in adapters}
    mine = {name for name, own in trained.items() if type(own.algorithm) in kinds} or set(trained)
    decays = [bool(group.get("weight_decay")) for group in groups]
    # flashT5, blt and an unfiltered ModernBERT hand frozen parameters to the optimizer too.
    for wanted in (mine, mine | (tensors.keys() - trained.keys())):
        names = [name for name in tensors if name in wanted]
        decay = [name for name in names if optimizer.recipe.decay.matches(tensors[name])]
        spared = [name for name in names if not optimizer.recipe.decay.matches(tensors[name])]
        if len(groups) == 1:
            yield [names]
        elif decays in ([True, False], [False, True]):
            yield [decay, spared] if decays[0] else [spared, decay]
        elif decays == [False, False]:
            # With no decay to tell them apart: ModernBERT alone puts the spared group first.
            both = [[decay, spared], [spared, decay]]
            yield from reversed(both) if isinstance(adapters[0], Optimi) else both
        # A recipe from `recipe_from_torch` has the saved groups themselves.
        ours = (set(group["param_names"]) for group in optimizer.param_groups)
        yield [[name for name in tensors if name in group] for group in ours if group & mine]


def _changed_settings(
    saved: Mapping[str, _Saved],
    trained: _Trained,
    optimizer: RecipeOptimizer,
    scheduler: Any,
    count: int,
) -> str:
    """Say which settings differ, with both values. Moments mean nothing under other βs: an error.

    A checkpoint holds the settings of the coming update or of the last, as its loop ordered things.
    """

    def settings_at(step: int) -> dict[str, dict[str, Any]]:
        with visiting(with_our_own(scheduler, [optimizer]), step, optimizer.param_groups):
            return {name: _settings(own.adapter) for name, own in trained.items()}

    coming = last = settings_at(count)
    with suppress(OptxError):  # Most schedulers cannot go back.
        last = settings_at(max(count - 1, 0))
    changes: dict[str, list[str]] = {}
    for name, own in trained.items():
        theirs, ours = _settings(saved[name].adapter), coming[name]
        if isinstance(saved[name].adapter, TorchAdam) and ours.get("decay_by") == "schedule":
            # A checkpoint of Composer's DecoupledAdamW looks like one of torch's AdamW.
            theirs = {key: x for key, x in theirs.items() if (key, x) != ("decay_by", "lr")}
        betas = [key for key, kind in running.hypers(type(own.algorithm)).items() if kind == "beta"]
        for key in sorted(theirs.keys() & ours.keys()):
            if _same(theirs[key], ours[key]) or _same(theirs[key], last[name].get(key)):
                continue
            if key in betas:
                raise OptxError(
                    f"the checkpoint has {_betas(theirs, betas)} for {name}, "
                    f"and the recipe {_betas(ours, betas)}"
                )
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


def _betas(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    if keys == ["b1", "b2"]:
        return f"betas={settings['b1'], settings['b2']}"
    return ", ".join(f"{key}={settings[key]}" for key in keys)


def _moments(saved: _Saved, own: TrainedParameter, count: int) -> Moments:
    """The saved moments, in the form that the recipe's algorithm keeps."""
    if not own.adapter.age(count):
        return {}
    found = saved.adapter.moments(saved.state, own.shape, count)
    for slot, declared in own.slots.items():
        held_as = slot if slot in found else torch_state.other_form(own.algorithm, slot)
        if held_as is None or held_as not in found:
            raise OptxError(f"the checkpoint has no {slot} for {own.name}")
        factor = torch_state.form_factor(own.algorithm, held_as, slot)
        found[slot] = scaled(found.pop(held_as), factor)
        if tuple(found[slot].shape) != (own.shape if declared.shape is None else declared.shape):
            raise OptxError(f"the checkpoint's {slot} for {own.name} has another shape")
    if lost := sorted(found.keys() - own.slots.keys() - ENGINE_SLOTS.keys()):
        raise OptxError(f"the checkpoint has {lost[0]} for {own.name}, and the recipe keeps none")
    return found
