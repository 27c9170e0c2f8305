"""Find where an Optax state keeps each slot of a torch optimizer, and move the arrays across."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from optx.parity.adapters.optax_state import COLUMN_MEANS, ROW_MEANS, OptaxState
from optx.parity.adapters.torch_optimizers import ENGINE_SLOTS, Moments, scaled
from optx.parity.adapters.torch_state import TrainedParameter, form_factor, other_form, refuse_loss
from optx.parity.arrays import Array, from_leaves, to_leaves, to_numpy, to_tensor
from optx.spec.algorithms import SGD, Slot
from optx.spec.algorithms.running import AVERAGE
from optx.spec.errors import OptxError, listing
from optx.spec.layout import axes
from optx.spec.layout.blocks import Block, View

_MOST_TRIES = 24

_Arrays = Sequence[dict[str, int]]
"""For each leaf of a block, the positions of its arrays in the state, by name."""


class Place(NamedTuple):
    """Where the Optax state keeps one slot of one block."""

    block: Block
    """The slot's arrays as a block of their own, whose views index the state's leaves."""
    held_as: str
    """The slot's name, or that of its other form."""


class PlacedBlock(NamedTuple):
    """A block of the parameters, its tensors that torch trains, and the place of each slot."""

    block: Block
    trained: dict[str, TrainedParameter]
    places: dict[str, Place]


@dataclass(frozen=True)
class Placement:
    """What each of the parameters' arrays in an Optax state is to torch.

    Attributes:
        blocks: The arrays that are slots in torch.
        idle: The momentum of an SGD that has none in torch. It must be shown to have no effect.
        frozen: For a block that torch does not train, its name and its arrays.
        spare: The other arrays of parameters that torch has no twin for.
    """

    blocks: list[PlacedBlock]
    idle: list[int]
    frozen: list[tuple[str, int]]
    spare: list[int]


def placements(
    blocks: Sequence[Block], trained: Mapping[str, TrainedParameter], state: OptaxState
) -> list[Placement]:
    """Every way in which the state might hold the slots: one, if all of its types are known.

    Args:
        blocks: The paired parameters.
        trained: Those that torch trains, by name.
        state: The Optax state, which may have shapes alone.

    Raises:
        OptxError: If the state has no place for one of torch's slots.
    """
    found = Placement([], [], [], [])
    # By the slots that no known type holds and the trees that might, the blocks in that case.
    unknown: dict[tuple[tuple[str, ...], ...], dict[int, dict[str, Block]]] = {}
    problems: dict[str, list[str]] = {}
    for number, block in enumerate(blocks):
        own = {t.name: trained[t.name] for t in block.tensors if t.name in trained}
        left = [dict(state.per_parameter[view.index]) for view in block.views]
        kept = sorted(left[0].keys() - ENGINE_SLOTS.keys())
        found.blocks.append(placed := PlacedBlock(block, own, {}))
        if missing := _place_known_slots(placed, left, state):
            used = [name for name, position in left[0].items() if position in state.used]
            trees = {name: tree for name in used if (tree := _take(block, name, left, state))}
            unknown.setdefault((tuple(missing), tuple(trees)), {})[number] = trees
            if len(trees) != len(missing) or any(s.shape is not None for s in missing.values()):
                for name in (name for name in own if own[name].slots.keys() & missing):
                    problems.setdefault(_difference(own[name], kept), []).append(name)
        has_no_momentum = all(isinstance(x.algorithm, SGD) and not x.slots for x in own.values())
        for name, position in (item for arrays in left for item in arrays.items()):
            if not own:
                found.frozen.append((block.tensors[0].name, position))
            elif has_no_momentum and name == "momentum_sum":
                found.idle.append(position)
            else:
                found.spare.append(position)
    if problems:
        text = "; ".join(f"{what}: {listing(names, 4)}" for what, names in problems.items())
        raise OptxError(f"the two optimizers keep different state; {text}")
    if math.prod(math.factorial(len(names)) for _, names in unknown) > _MOST_TRIES:
        all_names = listing(name for _, names in unknown for name in names)
        raise OptxError(f"the Optax state has too many arrays of unknown use: {all_names}")

    candidates = []
    for orders in itertools.product(*(itertools.permutations(names) for _, names in unknown)):
        chosen = [placed._replace(places=dict(placed.places)) for placed in found.blocks]
        for ((slots, _), cases), order in zip(unknown.items(), orders, strict=True):
            for number, trees in cases.items():
                for slot, name in zip(slots, order, strict=True):
                    chosen[number].places[slot] = Place(trees[name], slot)
        candidates.append(replace(found, blocks=chosen))
    return candidates


def _difference(own: TrainedParameter, kept: Sequence[str]) -> str:
    text = (
        f"{type(own.algorithm).__name__} keeps {' and '.join(own.slots)} in torch, "
        f"and JAX keeps {' and '.join(kept) or 'nothing'}"
    )
    if {"nu_rows", ROW_MEANS} & {*own.slots, *kept}:
        text += (
            " (optax.adafactor factors a leaf's two longest axes, from min_dim_size_to_factor up; "
            "optx.adafactor factors as torch's does, in any layout)"
        )
    return text


def _place_known_slots(placed: PlacedBlock, left: _Arrays, state: OptaxState) -> dict[str, Slot]:
    """Move the arrays of known types from `left` to `placed`. Returns the slots that have none."""
    block, trained, places = placed
    wanted = {name: (slot, own) for own in trained.values() for name, slot in own.slots.items()}
    missing = {}
    for name in ENGINE_SLOTS if trained else ():
        if arrays := _take(block, name, left, state):
            places[name] = Place(arrays, name)
    for name, (slot, own) in wanted.items():
        other = other_form(own.algorithm, name)
        held_as = other if other and name not in left[0] and other not in wanted else name
        if slot.shape is None and (arrays := _take(block, held_as, left, state)):
            places[name] = Place(arrays, held_as)
        elif slot.shape is not None and (view := _take_own(block, name, slot.shape, left, state)):
            tensors = tuple(replace(tensor, shape=view.shape) for tensor in block.tensors)
            places[name] = Place(Block((view,), tensors), name)
        elif slot.shape != () or name not in state.shared:
            missing[name] = slot
    return missing


def _take(block: Block, name: str, left: _Arrays, state: OptaxState) -> Block | None:
    """Take the arrays of this name out of `left`, if each has its leaf's shape."""
    pairs = list(zip(block.views, left, strict=True))
    for view, arrays in pairs:
        if name not in arrays or np.shape(state.leaves[arrays[name]]) != view.leaf.shape:
            return None
    return replace(block, views=tuple(replace(v, index=arrays.pop(name)) for v, arrays in pairs))


def _take_own(
    block: Block, name: str, shape: tuple[int, ...], left: _Arrays, state: OptaxState
) -> View | None:
    """Take the array of a slot that has a shape of its own out of `left`."""
    view, arrays = block.views[0], left[0]
    whole = (*view.stack_shape, *shape)  # Ours has the layers first, and then torch's shape.
    if name in arrays and np.shape(state.leaves[arrays[name]]) == whole:
        return replace(
            view,
            index=arrays.pop(name),
            leaf=replace(view.leaf, shape=whole),
            stack_axes=tuple(range(len(view.stack_axes))),
            merges=axes.unchanged(len(shape)),
            reorders=(),
        )
    if name not in ("nu_rows", "nu_columns") or len(block.views) > 1:
        return None
    # Optax's rows are means over the leaf's longest axis, and its columns over the next.
    for key, axis in zip(
        (ROW_MEANS, COLUMN_MEANS), np.argsort(view.leaf.shape)[::-1], strict=False
    ):
        kept = tuple(1 if i == axis else n for i, n in enumerate(view.leaf.shape))
        factor = replace(view, leaf=replace(view.leaf, shape=kept))
        if key in arrays and axis not in view.stack_axes and factor.shape == shape:
            return replace(factor, index=arrays.pop(key))
    return None


def write_moments(placement: Placement, state: OptaxState, count: int) -> None:
    """Put torch's moments after `count` updates in the state's leaves."""
    for _, trained, places in placement.blocks:
        moments = {name: own.moments(count) for name, own in trained.items()}
        for name in moments:
            refuse_loss(name, moments[name], places, "tx")
        for slot, (block, held_as) in places.items():
            layers: dict[str, Array] = {
                name: to_numpy(scaled(x[slot], form_factor(trained[name].algorithm, slot, held_as)))
                for name, x in moments.items()
                if slot in x
            }
            if len(layers) < len(block.tensors):  # The others keep their fresh values.
                layers = dict(from_leaves(block, state.leaves)) | layers
            like = [state.leaves[view.index] for view in block.views]
            for view, x in zip(
                block.views, to_leaves(block, layers.__getitem__, like), strict=True
            ):
                state.leaves[view.index] = x


def read_moments(
    placement: Placement, state: OptaxState, count: int
) -> Iterator[tuple[TrainedParameter, Moments]]:
    """Each parameter's moments in the state, one at a time. What torch would lose is an error."""
    for name, position in placement.frozen:
        if to_numpy(state.leaves[position]).any():
            raise OptxError(
                f"{name} is trained in JAX and frozen in torch, which would lose its state"
            )
    for block, trained, places in placement.blocks:
        starts = {name: slot.start for own in trained.values() for name, slot in own.slots.items()}
        starts[AVERAGE] = "parameter"
        stacks = {slot: dict(from_leaves(p.block, state.leaves)) for slot, p in places.items()}
        for name in (tensor.name for tensor in block.tensors):
            own, moments = trained.get(name), {}
            for slot, (_, held_as) in places.items():
                array, start = stacks[slot][name], starts.get(slot, 0.0)
                if own and own.adapter.age(count) and slot in (*own.slots, *ENGINE_SLOTS):
                    factor = form_factor(own.algorithm, held_as, slot)
                    moments[slot] = scaled(to_tensor(array), factor)
                elif isinstance(start, float) and (array != np.asarray(start, array.dtype)).any():
                    raise OptxError(
                        f"{name} has {held_as} in JAX, which it does not keep in torch "
                        "(is it frozen there?), so that state would be lost"
                    )
            if own:
                for slot in own.slots.keys() & state.shared.keys() - moments.keys():
                    moments[slot] = to_tensor(to_numpy(state.leaves[state.shared[slot]]))
                yield own, moments
