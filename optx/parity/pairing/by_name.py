"""Pair leaves with torch tensors by name and shape, but only where one answer is left."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from optx.parity.pairing import names
from optx.parity.pairing.models import STATISTICS, torch_key
from optx.parity.pairing.names import Series, Signature, Signer, Vocabulary
from optx.parity.pairing.readings import (
    Reading,
    Readings,
    conventional,
    declared_axes,
    distinct,
    fitted,
    layer_shape,
    stackings,
    targets_of,
)
from optx.spec.layout.blocks import Block, View
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import Tensor

Option = tuple[Reading, ...]
"""A reading for each leaf of a block."""
_Places = tuple[tuple[tuple[int, ...], Hashable], ...]
"""For each way in which a block could be stacked, the shelf that holds its candidates."""


@dataclass(frozen=True)
class _Clue:
    """A block and a series are candidates if the block's key is among the series' keys."""

    of_block: Callable[[Block, tuple[int, ...]], Hashable]
    """Given the shape of the stack that the block is taken for."""
    of_series: Callable[[Series], Iterable[Hashable]]
    names_agree: bool = False
    """If so, the roles and values may differ, and the shape may force another orientation."""


class NameMatcher:
    """Works with indexes, so that its time grows with the number of tensors, not its square.

    Args:
        blocks: All the leaves, as the user's layout groups and names them.
        tensors: The torch tensors that they may be.
        hints: The user's layout.
        state: The leaves that need no twin, so that being the last one left proves nothing.
        buffers: The tensors of which the same is true.
        fingerprints: If the weights are copies: those of the leaves, and of the tensors.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        tensors: Mapping[str, Tensor],
        hints: Lookup,
        state: Collection[int],
        buffers: Collection[str],
        fingerprints: tuple[Callable[[int], int], Callable[[str], int]] | None = None,
    ) -> None:
        self._blocks, self._tensors, self._hints, self._state = blocks, tensors, hints, state
        self._buffers, self._fingerprints = buffers, fingerprints
        self._state_keys = {*STATISTICS.values(), *map(torch_key, buffers)}
        self._series = names.all_series(tensors)
        self._leaves = {view.index: view.leaf for block in blocks for view in block.views}
        self._scopes: dict[tuple[str, ...], list[str]] = {}

    def extend(self, known: Readings, wanted: Collection[int]) -> Readings:
        """Pair more of the `wanted` leaves, on the strongest evidence first."""
        readings, found = dict(known), known
        clues = [
            self._numbered_alike(Vocabulary.exact, names_agree=True),
            self._numbered_alike(Vocabulary.shared, names_agree=True),
            _Clue(
                lambda block, _: (self._scope(block), names.ending(block.tensors[0].name)),
                lambda series: ((x, names.ending(series.stem)) for x in _modules(series)),
            ),
            self._numbered_alike(Vocabulary.container),
            _Clue(lambda block, _: self._scope(block), _modules),
            _Clue(lambda block, _: "", lambda series: [""]),
        ]
        while True:
            self._narrow_scopes(found)
            left = [
                block
                for block in self._blocks
                if all(v.index in wanted and v.index not in readings for v in block.views)
            ]
            taken = targets_of(readings)
            free = [series for series in self._series if taken.isdisjoint(series.names)]
            attempts = (self._unique(left, free, clue) for clue in clues if left)
            found = self._beside_fused(left, readings) or next(filter(None, attempts), {})
            if not found:
                return readings
            readings |= found

    def _numbered_alike(self, sign: Signer, *, names_agree: bool = False) -> _Clue:
        """Equal signatures. `Dense_1` of `Dense_0, Dense_1` is not `dense1` of `dense1, dense2`."""
        ours = [block.tensors[0].name for block in self._blocks]
        flax, torch = Vocabulary(ours, self._tensors), Vocabulary(self._tensors, ours)
        own = {name: sign(flax, name) for name in ours}

        @functools.cache
        def keys(series: Series) -> list[Signature]:
            # A stack that the layout declares has the name of its first layer.
            forms = [(False, series.stem), (True, series.names[0])][: 2 if series.shape else 1]
            signed = ((declared, sign(torch, name)) for declared, name in forms)
            return [((series.shape, declared, s[0]), s[1]) for declared, s in signed if s]

        our_members = names.members(own.values())
        their_members = names.members(key for series in self._series for key in keys(series))

        @functools.cache
        def count_alike(family: tuple[tuple[int, ...], bool, Hashable]) -> bool:
            here, there = our_members[family[2]], their_members.get(family, set())
            # A tree may leave out the layers that torch has frozen.
            return here <= there if sign is Vocabulary.exact else here == there

        def key(block: Block, stack_shape: tuple[int, ...]) -> Hashable:
            if signature := own[block.tensors[0].name]:
                family = (stack_shape, bool(block.views[0].stack_axes), signature[0])
                return (family, signature[1]) if count_alike(family) else None
            return None

        return _Clue(key, keys, names_agree)

    def _unique(self, blocks: Sequence[Block], free: Sequence[Series], clue: _Clue) -> Readings:
        """The blocks that have one candidate, which no other block wants."""
        prints = None if clue.names_agree else self._fingerprints
        shelves: dict[Hashable, list[Series]] = {}
        for series in free:
            size = self._tensors[series.names[0]].size * len(series.names)
            values = prints and sum(map(prints[1], series.names))
            for key in clue.of_series(series):
                shelves.setdefault((key, series.shape, size, values), []).append(series)
        # Blocks that nothing here tells apart have the same candidates, which are found once.
        groups: dict[tuple[_Places, Hashable], list[Block]] = {}
        for block in blocks:
            first, size = block.views[0], block.tensors[0].size * len(block.tensors)
            values = prints and sum(prints[0](view.index) for view in block.views)
            ways = []
            for stack_axes in stackings(first.leaf, first.stack_axes):
                shape = tuple(first.leaf.shape[axis] for axis in stack_axes)
                ways.append((stack_axes, (clue.of_block(block, shape), shape, size, values)))
            groups.setdefault((tuple(ways), tuple(map(self._kind, block.views))), []).append(block)

        wanted: Counter[str] = Counter()
        single = []
        for (places, _), (block, *others) in groups.items():
            options = [
                option
                for stack_axes, shelf in places
                for series in shelves.get(shelf, ())
                for option in self._options(block, stack_axes, series, clue.names_agree)
            ]
            # A stack on axis 1 is rare: it counts only where nothing else fits.
            options = [option for option in options if option[0].stack_axes != (1,)] or options
            claimed = {name for option in options for name in option[0].targets}
            wanted.update(dict.fromkeys(claimed, 1 + len(others)))
            if len(options) == 1:
                single.append((block, options[0]))
        return {
            view.index: reading
            for block, option in single
            if all(wanted[name] == 1 for name in option[0].targets)
            and (
                not clue.names_agree or names.end_alike(block.tensors[0].name, option[0].targets[0])
            )
            for view, reading in zip(block.views, option, strict=True)
        }

    def _kind(self, view: View) -> Hashable:
        leaf, is_state = view.leaf, view.index in self._state
        key = torch_key(view.names[0])
        keys = (leaf.key, key) if is_state or leaf.role or key in self._state_keys else None
        return leaf.shape, leaf.role, keys, is_state, view.declared and view.merges

    def _options(
        self, block: Block, stack_axes: tuple[int, ...], series: Series, names_agree: bool
    ) -> list[Option]:
        first, target = block.views[0], self._tensors[series.names[0]]
        leaf, shape = first.leaf, layer_shape(first.leaf, stack_axes)
        keys = {torch_key(block.tensors[0].name), torch_key(target.name)}
        is_state = first.index in self._state or target.name in self._buffers
        if len(keys) > 1 and (is_state or not keys.isdisjoint(STATISTICS.values())):
            return []
        if not names_agree and leaf.role and target.role and leaf.role != target.role:
            return []
        declared = declared_axes(self._hints, target.name, len(shape))
        if first.declared and stack_axes == first.stack_axes:
            declared = first.merges
        usual = conventional(leaf, len(shape), target) if declared is None else [declared]
        readings = [Reading(stack_axes, merges, series.names) for merges in distinct(shape, usual)]
        options = [o for reading in readings if (o := _joined(block, reading, target.shape))]
        if not options and names_agree and declared is None and len(block.views) == 1:
            transposed = [merges[::-1] for merges in usual if len(shape) == 2]
            forced = fitted(shape, usual, target.shape) or fitted(shape, transposed, target.shape)
            return [(Reading(stack_axes, merges, series.names),) for merges in forced]
        return options

    def _narrow_scopes(self, found: Readings) -> None:
        """For each Flax module, the torch module that holds all that is paired inside it."""
        for index, reading in found.items():
            path, parts = self._leaves[index].path, reading.targets[0].split(".")
            for depth in range(1, len(path)):
                module = parts[: depth - len(path)]
                so_far = self._scopes.get(path[:depth], module)
                self._scopes[path[:depth]] = names.common_start([so_far, module])

    def _scope(self, block: Block) -> str:
        """The torch module that holds the block's nearest relatives that are paired already."""
        path = block.views[0].leaf.path
        around = (path[:depth] for depth in range(len(path) - 1, 0, -1))
        return ".".join(next((self._scopes[x] for x in around if x in self._scopes), ()))

    def _beside_fused(self, blocks: Sequence[Block], readings: Readings) -> Readings:
        """A bias of zeros cannot be found by value, but it goes where its kernel went."""
        kernels = {
            self._leaves[index].path[:-1]: reading
            for index, reading in readings.items()
            if reading.offset is not None and self._leaves[index].is_kernel
        }
        found = {}
        for view in (view for block in blocks for view in block.views):
            if view.leaf.key == "bias" and (kernel := kernels.get(view.leaf.path[:-1])):
                targets = tuple(re.sub("weight$", "bias", name) for name in kernel.targets)
                if targets != kernel.targets and all(name in self._tensors for name in targets):
                    merges = (tuple(range(len(view.leaf.shape) - len(kernel.stack_axes))),)
                    found[view.index] = replace(kernel, merges=merges, targets=targets)
        return found


def _modules(series: Series) -> list[str]:
    """Every module that the series' first tensor is in, from the model itself down."""
    parts = series.names[0].split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def _joined(block: Block, reading: Reading, shape: tuple[int, ...]) -> Option | None:
    """The block's leaves, all read alike, if together they have this shape."""
    if len({len(view.leaf.shape) for view in block.views}) > 1:
        return None
    views = [reading.view(view.leaf) for view in block.views]
    if len(views) == 1:
        return (reading,) if views[0].shape == shape else None
    axis, offset, parts = views[0].output_axis, 0, []
    for view in views:
        parts.append(replace(reading, offset=offset))
        offset += view.shape[axis] if view.shape else 0
    whole = {(*view.shape[:axis], offset, *view.shape[axis + 1 :]) for view in views}
    return tuple(parts) if whole == {shape} else None
