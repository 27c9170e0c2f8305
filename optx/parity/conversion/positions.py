"""Name the parameters of a saved torch optimizer, which numbers them by position."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optx.parity.adapters.torch_groups import identify_group
from optx.parity.adapters.torch_optimizers import GroupAdapter, Optimi
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import Tensor
from optx_torch import RecipeOptimizer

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
