"""Choose the shapes of the stand-ins."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from optx.parity.pairing.matching import Pairing
from optx.spec.layout.blocks import Leaf, View

Lengths = Mapping[int, int]
"""For each length of a real axis, that of the stand-in's."""

_UNIFORM_LENGTH = 8


def _views(pairing: Pairing) -> list[View]:
    return [view for block in pairing.blocks for view in block.views]


def _lengths(pairing: Pairing, choose: Callable[[int, Lengths], int]) -> Lengths:
    factors = {}
    for view in _views(pairing):
        for size, group in zip(view.shape, view.merges, strict=True):
            parts = [view.leaf.shape[view.tensor_axes[axis]] for axis in group]
            if size not in parts:
                factors[size] = parts
    small: dict[int, int] = {}
    for size in sorted({v.leaf.shape[axis] for v in _views(pairing) for axis in v.tensor_axes}):
        # heads × head size must stay the model's width, or square matrices would not stay square.
        product = math.prod(small[part] for part in factors[size]) if size in factors else None
        small[size] = product or min(size, choose(size, small))
    return small


def uniform_lengths(pairing: Pairing) -> Lengths:
    """As few different shapes as can be. A length that also counts a stack's layers stays."""
    layers = {count for view in _views(pairing) for count in view.stack_shape}
    lengths = _lengths(pairing, lambda size, _: size if size in layers else _UNIFORM_LENGTH)
    return {size: small for size, small in lengths.items() if size not in layers and size != small}


def ordered_lengths(pairing: Pairing, shortest: int) -> Lengths:
    """From `shortest` up, such that equal axes stay equal and longer ones stay longer."""
    return _lengths(pairing, lambda _, small: max([shortest, *(n + 1 for n in small.values())]))


def stand_in_leaves(
    pairing: Pairing, lengths: Lengths, *, real: Collection[str] = ()
) -> tuple[Leaf, ...]:
    """The leaves with these lengths and all their layers. The tensors in `real` keep their size."""
    leaves = list(pairing.leaves)
    for block in pairing.blocks:
        if not any(tensor.name in real for tensor in block.tensors):
            for view in block.views:
                shape = [
                    n if axis in view.stack_axes else lengths.get(n, n)
                    for axis, n in enumerate(view.leaf.shape)
                ]
                leaves[view.index] = replace(view.leaf, shape=tuple(shape))
    return tuple(leaves)
