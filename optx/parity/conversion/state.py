"""Carry a run's optimizer state from one framework to the other."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.adapters import optax_state
from optx.parity.adapters.optax_moments import Positions, find_moments
from optx.parity.adapters.torch_schedulers import prepared_for, scheduler_steps
from optx.parity.adapters.torch_state import Member, common_count, in_slot, members, raw_moments
from optx.parity.arrays import from_leaves, to_leaves, to_numpy, to_tensor
from optx.parity.conversion import verification
from optx.parity.conversion.installing import Incoming, install
from optx.parity.conversion.verification import Comparison, sampled, working_copy
from optx.parity.conversion.weights import require_values
from optx.parity.pairing.matching import Pairing, pair
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout
from optx.spec.layout.blocks import Block
from optx.transforms.orthogonal import has_bfloat16
from optx_torch import RecipeOptimizer

_KINDS = {"mu": "Adam", "nu": "Adam", "momentum": "Muon", "momentum_sum": "Muon"}


@checks.checked_keywords
def to_optax(
    model: torch.nn.Module,
    optimizer: Any,
    params: Any,
    tx: Any,
    *,
    scheduler: Any = None,
    layout: Layout | None = None,
) -> Any:
    """The state with which `tx` goes on where the torch optimizer stopped.

    A probe step on copies must give the same update on both sides, or nothing is returned. The
    torch side is never changed.

    Args:
        model: The torch model.
        optimizer: Ours, a stock one, a list of them, or a wrapper that holds them.
        params: The Flax parameters with the same weights: see `weights_to_flax`. The state is
            sharded like them.
        tx: Ours, or a chain that holds `optax.adamw`, inside any of Optax's wrappers.
        scheduler: The scheduler or schedulers, which must be at the optimizer's step; or a
            function of the step.
        layout: How the two pair up, where `match` cannot tell.
    """
    checks.transformation("tx", tx)
    require_values(jax.tree.leaves(params), "params")
    pairing = pair(model, params, layout)
    trained = members(pairing.parameters, optimizer)
    count = common_count({name: m.count for name, m in trained.items()}, scheduler_steps(scheduler))
    if count is None:
        raise OptxError("torch's Muon keeps no step count: pass its scheduler=")
    fresh = optax_state.at_step(tx.init(params), count)
    positions = find_moments(fresh, params)
    _check_kinds(pairing, trained, positions)
    if not count:
        return fresh
    accumulates = bool(optax_state.fields(fresh, "mini_step"))
    leaves, structure = jax.tree.flatten(fresh)
    del fresh  # Each zero leaf is then freed as its moment arrives.

    gradients = [0.0] * len(pairing.leaves)
    for block in pairing.blocks:
        _fill(block, trained, count, positions, leaves)
        own = [trained[t.name] for t in block.tensors if t.name in trained]
        if len(own) == len(block.tensors) and not accumulates:
            size = min(
                verification.probe_gradient(raw_moments(m.dialect, m.state, count), m) for m in own
            )
            for view in block.views:
                gradients[view.index] = size
    state = jax.tree.unflatten(structure, leaves)
    groups = {id(member.group): member.group for member in trained.values()}
    with prepared_for(scheduler, count, list(groups.values())):
        _verify(tx, state, params, pairing, trained, _unclipped(gradients, pairing, trained))
    return state


def _check_kinds(pairing: Pairing, trained: Mapping[str, Member], positions: Positions) -> None:
    if positions.foreign:
        raise OptxError(
            f"the Optax state holds what torch has no twin for: {listing(positions.foreign, 3)}"
        )
    problems: dict[str, list[str]] = {}
    for block in pairing.blocks:
        slots = [positions.slots[view.index] for view in block.views]
        theirs = {
            _KINDS[slot] for slot in slots[0] if slot in _KINDS and all(slot in s for s in slots)
        }
        for tensor in block.tensors:
            if tensor.name in trained:
                ours = _KINDS[trained[tensor.name].dialect.slots[0]]
                if ours not in theirs:
                    problem = (
                        f"{ours} in torch and {' or '.join(sorted(theirs)) or 'without moments'} "
                        "in JAX"
                    )
                    problems.setdefault(problem, []).append(tensor.name)
    if problems:
        found = "; ".join(f"{what}: {listing(names, 4)}" for what, names in problems.items())
        raise OptxError(f"the two optimizers keep different state; {found}")


def _fill(
    block: Block, trained: Mapping[str, Member], count: int, positions: Positions, leaves: list[Any]
) -> None:
    """Replace the block's zero moments in `leaves`."""
    slots = [positions.slots[view.index] for view in block.views]
    for tensor in block.tensors:
        member = trained.get(tensor.name)
        if (
            member
            and "residue" in member.dialect.moments(member.state)
            and "residue" not in slots[0]
        ):
            raise OptxError(
                f"{tensor.name} has a Kahan residue that tx would lose: build it with kahan=True"
            )
    for slot in slots[0]:

        def read(name: str, slot: str = slot) -> Any:
            if name not in trained:
                return 0
            member = trained[name]
            x = in_slot(raw_moments(member.dialect, member.state, count), slot, member.dialect)
            return 0 if x is None else to_numpy(x)

        arrays = to_leaves(block, read, [leaves[own[slot]] for own in slots])
        for own, array in zip(slots, arrays, strict=True):
            leaves[own[slot]] = array


def _unclipped(
    gradients: list[float], pairing: Pairing, trained: Mapping[str, Member]
) -> list[float]:
    """Our optimizer may hold a foreign checkpoint's momentum, which its limit never clipped."""
    recipes = (
        m.optimizer.recipe for m in trained.values() if isinstance(m.optimizer, RecipeOptimizer)
    )
    limit = min((recipe.clip_norm for recipe in recipes if recipe.clip_norm), default=math.inf)
    norm = math.hypot(
        *(g * math.prod(x.shape) ** 0.5 for g, x in zip(gradients, pairing.leaves, strict=True))
    )
    return [g * limit / (2 * norm) for g in gradients] if 2 * norm > limit else gradients


def _verify(
    tx: Any,
    state: Any,
    params: Any,
    pairing: Pairing,
    trained: Mapping[str, Member],
    gradients: list[float],
) -> None:
    got = verification.jax_probe(tx, state, params, pairing.blocks, gradients)
    narrow_state = any(x.dtype.itemsize == 2 for x in jax.tree.leaves(state))
    comparison, weights = Comparison(narrow_muon=has_bfloat16()), jax.tree.leaves(params)
    for block in pairing.blocks:
        for name, array in from_leaves(block, weights):
            values = array.flat[verification.sample_positions(array.size)]
            member, expected = trained.get(name), np.zeros_like(got[name])
            if member:
                p = working_copy(to_tensor(array), member.p)
                expected = sampled(member.probe(p, gradients[block.views[0].index], member.state))
            comparison.add(name, member, got[name], expected, values, narrow_state)
    comparison.raise_if_failed(
        "So tx and the torch optimizer do not do the same at this step: "
        "optx.parity.check names the cause"
    )


@checks.checked_keywords
def to_torch(
    params: Any,
    opt_state: Any,
    model: torch.nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    layout: Layout | None = None,
) -> None:
    """Set the torch optimizer and scheduler to go on where the Optax run stopped.

    On copies, the optimizer must make from its new state the step that the Optax moments call
    for, or nothing changes. An Optax state holds no settings, so compare those with `check`.
    The weights are copied by `weights_to_torch`.

    Args:
        params: The Flax parameters.
        opt_state: Ours, or that of a chain that holds `optax.adamw`.
        model: The torch model.
        optimizer: Ours, a stock one, a list of them, or a wrapper that holds them.
        scheduler: The scheduler or schedulers, or a function of the step. Without one, the
            groups' rates stay as they are.
        layout: How the two pair up, where `match` cannot tell.
    """
    pairing = pair(model, params, layout)
    trained = members(pairing.parameters, optimizer)
    positions = find_moments(opt_state, params)
    _check_kinds(pairing, trained, positions)
    if optax_state.is_accumulating(opt_state):
        raise OptxError(
            "MultiSteps holds gradients that it has not applied: convert right after an update"
        )
    counts = {path: int(count) for path, count in optax_state.counts(opt_state).items()}
    if len(set(counts.values())) != 1:
        raise OptxError(f"the Optax state must have one step count, but has {counts or 'none'}")
    leaves = jax.tree.leaves(opt_state)

    def incoming() -> Iterator[Incoming]:
        for block in pairing.blocks:
            layers = {
                slot: dict(from_leaves(block, _by_leaf(block, positions, slot, leaves)))
                for slot in positions.slots[block.views[0].index]
            }
            for tensor in block.tensors:
                moments = {slot: to_tensor(arrays[tensor.name]) for slot, arrays in layers.items()}
                if tensor.name in trained:
                    yield trained[tensor.name], _own(moments, trained[tensor.name])
                elif any(x.any() for x in moments.values()):
                    raise OptxError(
                        f"{tensor.name} is trained in JAX and frozen in torch, "
                        "which would lose its state"
                    )

    install(incoming, next(iter(counts.values())), scheduler)


def _by_leaf(block: Block, positions: Positions, slot: str, leaves: list[Any]) -> Any:
    arrays = {view.index: leaves[positions.slots[view.index][slot]] for view in block.views}
    for view in block.views:
        if arrays[view.index].shape != view.leaf.shape:
            raise OptxError(
                f"the Optax state has {slot} of shape {arrays[view.index].shape} "
                f"for {view.leaf} {view.leaf.shape}"
            )
    return arrays


def _own(moments: dict[str, torch.Tensor], member: Member) -> dict[str, torch.Tensor]:
    """Without the zeros that a stack's other algorithms keep in this layer."""
    slots = member.dialect.slots
    if all(slot in moments for slot in slots):
        return {slot: x for slot, x in moments.items() if slot in (*slots, "residue")}
    return moments
