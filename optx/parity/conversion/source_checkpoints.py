"""Load the optimizer checkpoints of the six sources, which number their parameters by position."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from optx.parity.adapters.torch_groups import Dialect, dialect
from optx.parity.adapters.torch_schedulers import scheduler_steps
from optx.parity.adapters.torch_state import common_count, members, raw_moments
from optx.parity.adapters.user_code import as_list
from optx.parity.conversion.installing import Incoming, install
from optx.spec import checks
from optx.spec.algorithms import Muon
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch import RecipeOptimizer, checkpoint
from optx_torch.groups import to_settings

Saved = dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]]
"""Each parameter's saved group and state."""


@checks.checked_keywords
def load_checkpoint(
    state: Any,
    model: torch.nn.Module,
    optimizer: RecipeOptimizer,
    scheduler: Any = None,
    *,
    scheduler_state: Any = None,
) -> None:
    """Resume our optimizer from a source's own checkpoint. From there, `to_optax` goes on to JAX.

    It reads stock AdamW and Muon, optimi's debiased moments, AdamWScale, tinyworlds' summed
    momentum, lists of optimizers and irodori's `{"muon", "aux"}`. Their groups hold the
    parameters in the model's order, split by the recipe's algorithms and decay rule; that order
    is rebuilt, and every shape and setting is checked. If anything fails, nothing changes.

    Args:
        state: The source's `optimizer.state_dict()`, or a list of them.
        model: The model, with its parameters in the source's order.
        optimizer: What `optx_torch.build` made from the source's preset.
        scheduler: Ours. It is moved to the checkpoint's step.
        scheduler_state: The source's saved scheduler, which must be at the same step.
    """
    if not isinstance(optimizer, RecipeOptimizer):
        raise checks.refuse("optimizer", optimizer, "one that optx_torch.build made")
    described = optimizer._tensors
    if set(described) != set(model.parameters()):
        raise OptxError("the optimizer was built for another model")
    tensors = {tensor.name: tensor for tensor in described.values()}
    trained = members({tensor.name: p for p, tensor in described.items()}, optimizer)
    saved: Saved = {}
    for part in _state_dicts(state):
        if all(checkpoint.VERSION_KEY in group for group in part["param_groups"]):
            saved |= checkpoint.by_name(part, list(tensors))
        else:
            saved |= _by_position(part, tensors, optimizer, trained)
    if missing := [name for name in trained if name not in saved]:
        raise OptxError(f"the checkpoint has no state for {listing(missing)}")
    if lost := [name for name, (_, own) in saved.items() if name not in trained and len(own) > 1]:
        raise OptxError(
            f"the checkpoint has state for {listing(lost)}, which the recipe does not train"
        )

    dialects = {name: dialect(saved[name][0]) for name in trained}
    for name, member in trained.items():
        _check_settings(name, dialects[name], member.group)
        if not _fits(tensors[name], dialects[name], saved[name][1]):
            raise OptxError(
                f"the checkpoint's state for {name} has another shape than {tensors[name].shape}"
            )
    counts = {name: dialects[name].count(*saved[name]) for name in trained}
    count = common_count(counts, scheduler_steps(scheduler_state))
    if count is None:
        raise OptxError("torch's Muon keeps no step count: pass scheduler_state=")

    def incoming() -> Iterator[Incoming]:
        for name, member in trained.items():
            yield member, raw_moments(dialects[name], saved[name][1], count)

    install(incoming, count, scheduler)


def _state_dicts(state: Any) -> list[Mapping[str, Any]]:
    if isinstance(state, Mapping) and "param_groups" not in state:
        state = list(
            state.values()
        )  # irodori's {"muon", "aux"}, or Composer's {class name: state}.
    parts = as_list(state)
    if not parts or not all(
        isinstance(p, Mapping) and {"state", "param_groups"} <= set(p) for p in parts
    ):
        raise OptxError(
            "this is not an optimizer's state_dict: it lacks 'state' and 'param_groups'"
        )
    return parts


def _fits(tensor: Tensor, source: Dialect, state: Mapping[str, Any]) -> bool:
    return all(tuple(x.shape) == tensor.shape for x in source.moments(state).values())


def _by_position(
    part: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    optimizer: RecipeOptimizer,
    trained: Mapping[str, Any],
) -> Saved:
    groups = [group for group in part["param_groups"] if group["params"]]
    states = [[part["state"].get(key, {}) for key in group["params"]] for group in groups]
    dialects = [dialect(group) for group in groups]
    problem = ""
    for order in _orders(groups, dialects, tensors, optimizer, trained):
        if list(map(len, order)) != list(map(len, states)):
            problem = problem or (
                f"its groups hold {list(map(len, states))} parameters, "
                f"and the recipe's {list(map(len, order))}"
            )
            continue
        rows = [
            row
            for g, d, names, own in zip(groups, dialects, order, states, strict=True)
            for row in zip(itertools.repeat(g), itertools.repeat(d), names, own)
        ]
        misfits = [
            name
            for _, d, name, own in rows
            if name not in tensors or not _fits(tensors[name], d, own)
        ]
        if not misfits:
            return {name: (group, own) for group, _, name, own in rows}
        problem = f"the state at the positions of {listing(misfits, 4)} has other shapes"
    raise OptxError(f"the checkpoint does not fit this model and recipe: {problem}")


def _orders(
    groups: Sequence[Mapping[str, Any]],
    dialects: Sequence[Dialect],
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
    is_muon = isinstance(dialects[0].algorithm, Muon)
    mine = [
        n
        for n in tensors
        if n in trained and isinstance(trained[n].dialect.algorithm, Muon) == is_muon
    ]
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
            yield from [[decay, spared], [spared, decay]][:: -1 if dialects[0].debiased else 1]
        # A recipe from `recipe_from_torch` has the saved groups themselves.
        yield [
            list(group["param_names"])
            for group in optimizer.param_groups
            if group["param_names"][0] in mine
        ]


def _check_settings(name: str, source: Dialect, group: Mapping[str, Any]) -> None:
    """Moments mean something only with the algorithm and βs that made them."""
    settings = to_settings(source.algorithm)
    for key in ("algorithm", "betas", "momentum"):
        if settings.get(key, group.get(key)) != group.get(key):
            raise OptxError(
                f"the checkpoint has {key}={settings[key]} for {name}, "
                f"and the recipe {group.get(key)}"
            )
