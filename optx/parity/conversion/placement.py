"""Find where an Optax state keeps each slot of the torch optimizer's algorithms."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from optx.parity.adapters.optax_state import Behaviour, Held, Survey
from optx.parity.adapters.torch_state import Member, other_form
from optx.spec.algorithms import SGD, Slot
from optx.spec.algorithms.running import RESIDUE
from optx.spec.errors import OptxError, listing
from optx.spec.layout import axes
from optx.spec.layout.blocks import Block, View

_MOST_TRIES = 24


class Place(NamedTuple):
    """One slot of one block."""

    block: Block
    """The slot's arrays as a block of their own, whose views index the state's leaves."""
    held_as: str
    """The slot's name, or that of its other form."""


@dataclass(frozen=True)
class Placement:
    """What each of the parameters' arrays in an Optax state is to torch.

    Attributes:
        places: For each block, by the name of the slot in torch.
        idle: The momentum of an SGD that has none in torch. It must be shown to have no effect.
        frozen: For a block that torch does not train, its name and its arrays.
        spare: The other arrays of parameters that torch has no twin for.
    """

    places: list[dict[str, Place]]
    idle: list[int]
    frozen: list[tuple[str, int]]
    spare: list[int]


class _Open(NamedTuple):
    """Slots that no known type holds, and the arrays that might."""

    slots: tuple[str, ...]
    trees: tuple[str, ...]


def placements(
    blocks: Sequence[Block],
    trained: Mapping[str, Member],
    survey: Survey,
    behaviour: Behaviour | None,
) -> Iterator[Placement]:
    """Every way in which the state might hold the slots: one, if all of its types are known.

    Without the chain's `behaviour`, only known types are tried.
    """
    found = Placement([], [], [], [])
    undecided: dict[_Open, list[tuple[int, dict[str, list[Held]]]]] = {}
    problems: dict[str, list[str]] = {}
    for number, block in enumerate(blocks):
        own = [trained[t.name] for t in block.tensors if t.name in trained]
        left = [survey.slots[view.index] | survey.unrecognised[view.index] for view in block.views]
        kept = sorted(left[0].keys() - {RESIDUE})
        places, missing = _known_places(block, own, left, survey)
        found.places.append(places)
        trees = {
            name: [arrays.pop(name) for arrays in left]
            for name, held in list(left[0].items())
            if missing
            and behaviour is not None
            and _is_like_the_block(block, left, name, survey)
            and held.position in behaviour.read
        }
        if missing and (len(trees) != len(missing) or any(map(_has_own_shape, missing.values()))):
            for member in own:
                if member.slots.keys() & missing:
                    problems.setdefault(_difference(member, kept), []).append(member.name)
        elif missing:
            undecided.setdefault(_Open(tuple(missing), tuple(trees)), []).append((number, trees))
        has_no_momentum = all(isinstance(m.algorithm, SGD) and not m.slots for m in own)
        for name, held in itertools.chain.from_iterable(arrays.items() for arrays in left):
            if not own:
                found.frozen.append((block.tensors[0].name, held.position))
            elif has_no_momentum and name == "momentum_sum" and behaviour:
                found.idle.append(held.position)
            else:
                found.spare.append(held.position)
    if problems:
        text = "; ".join(f"{what}: {listing(names, 4)}" for what, names in problems.items())
        if behaviour is None and any(survey.unrecognised):
            text += ". Pass tx=, so that its state can be found by what it does"
        raise OptxError(f"the two optimizers keep different state; {text}")

    orders = itertools.product(*(itertools.permutations(case.trees) for case in undecided))
    choices = list(itertools.islice(orders, _MOST_TRIES + 1))
    if len(choices) > _MOST_TRIES:
        names = [tree for case in undecided for tree in case.trees]
        raise OptxError(f"the Optax state has too many arrays of unknown use: {listing(names)}")
    for choice in choices:
        chosen = [dict(places) for places in found.places]
        for (case, cases), order in zip(undecided.items(), choice, strict=True):
            for number, trees in cases:
                for slot, tree in zip(case.slots, order, strict=True):
                    chosen[number][slot] = Place(_at(blocks[number], trees[tree]), slot)
        yield replace(found, places=chosen)


def _has_own_shape(slot: Slot) -> bool:
    return slot.shape is not None


def _difference(member: Member, kept: Sequence[str]) -> str:
    text = (
        f"{type(member.algorithm).__name__} keeps {' and '.join(member.slots)} in torch, "
        f"and JAX keeps {' and '.join(kept) or 'nothing'}"
    )
    if {"nu_rows", "v_row"} & {*member.slots, *kept}:
        text += (
            " (optax.adafactor factors a leaf's two longest axes, from min_dim_size_to_factor up; "
            "optx.adafactor factors as torch's does, in any layout)"
        )
    return text


def _known_places(
    block: Block, own: Sequence[Member], left: Sequence[dict[str, Held]], survey: Survey
) -> tuple[dict[str, Place], dict[str, Slot]]:
    """The places in known types, which are taken out of `left`, and the slots that have none."""
    wanted = {name: (slot, member) for member in own for name, slot in member.slots.items()}
    places, missing = {}, {}
    if own and _is_like_the_block(block, left, RESIDUE, survey):
        places[RESIDUE] = Place(_at(block, [arrays.pop(RESIDUE) for arrays in left]), RESIDUE)
    for name, (slot, member) in wanted.items():
        other = other_form(member.algorithm, name)
        held_as = other if other and name not in left[0] and other not in wanted else name
        if slot.shape is None and held_as in survey.slots[block.views[0].index]:
            if not _is_like_the_block(block, left, held_as, survey):
                leaf = block.views[0].leaf
                shape = np.shape(survey.leaves[left[0][held_as].position])
                raise OptxError(
                    f"the Optax state has {held_as} of shape {shape} for {leaf} {leaf.shape}"
                )
            places[name] = Place(_at(block, [arrays.pop(held_as) for arrays in left]), held_as)
        elif view := slot.shape is not None and _own_view(block, name, slot.shape, left, survey):
            tensors = tuple(replace(tensor, shape=view.shape) for tensor in block.tensors)
            places[name] = Place(Block((view,), tensors), name)
        else:
            missing[name] = slot
    return places, missing


def _is_like_the_block(
    block: Block, left: Sequence[Mapping[str, Held]], name: str, survey: Survey
) -> bool:
    return all(
        name in arrays and np.shape(survey.leaves[arrays[name].position]) == view.leaf.shape
        for view, arrays in zip(block.views, left, strict=True)
    )


def _at(block: Block, arrays: Sequence[Held]) -> Block:
    views = (replace(v, index=held.position) for v, held in zip(block.views, arrays, strict=True))
    return replace(block, views=tuple(views))


def _own_view(
    block: Block,
    name: str,
    shape: tuple[int, ...],
    left: Sequence[dict[str, Held]],
    survey: Survey,
) -> View | None:
    """A view of the array of a slot that has a shape of its own. It is taken out of `left`."""
    view = block.views[0]
    if name in survey.slots[view.index]:  # Ours has the layers first, and then torch's shape.
        held, whole = left[0][name], (*view.stack_shape, *shape)
        if np.shape(survey.leaves[held.position]) != whole:
            return None
        return replace(
            view,
            index=left[0].pop(name).position,
            leaf=replace(view.leaf, shape=whole),
            stack_axes=tuple(range(len(view.stack_axes))),
            merges=axes.unchanged(len(shape)),
        )
    if name not in ("nu_rows", "nu_columns") or len(block.views) > 1:
        return None
    for key, (position, axis) in left[0].items():
        if axis is not None and axis not in view.stack_axes:
            kept = tuple(1 if i == axis else n for i, n in enumerate(view.leaf.shape))
            factor = replace(view, index=position, leaf=replace(view.leaf, shape=kept))
            if factor.shape == shape:
                del left[0][key]
                return factor
    return None
