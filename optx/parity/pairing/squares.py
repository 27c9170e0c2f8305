"""A square matrix fits either way round, so its shape cannot say how a twin stores it."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from optx.parity.pairing.readings import Readings, conventional, layer_shape
from optx.spec.layout.blocks import Leaf
from optx.spec.tensors import Tensor


def doubtful_squares(
    readings: Readings,
    leaves: Sequence[Leaf],
    tensors: Mapping[str, Tensor],
    spelled: Collection[int] = (),
) -> set[int]:
    """The square matrices for which the usual orientation would be a guess.

    That is so where the twin stores another matrix of the same kind the unusual way, or where the
    leaf's key has no usual way. A leaf that a layout has `spelled` in full is doubted only if
    every other such matrix is unusual.
    """
    usual: dict[Hashable, set[bool]] = {}
    squares = {}
    for index, reading in readings.items():
        leaf, target = leaves[index], tensors[reading.targets[0]]
        shape = layer_shape(leaf, reading.stack_axes)
        if target.role == "kernel" and len(shape) == len(target.shape) == 2 and min(shape) > 1:
            kind = (leaf.key, target.fan_in_first)
            if shape[0] == shape[1] and reading.offset is None:
                squares[index] = kind
            else:
                usual.setdefault(kind, set()).add(reading.merges in conventional(leaf, 2, target))

    def is_doubtful(index: int) -> bool:
        others = usual.get(squares[index], set())
        if index in spelled:
            return others == {False}
        has_convention = leaves[index].role or leaves[index].key == "weight"
        return False in others or not (others or has_convention)

    return set(filter(is_doubtful, squares))
