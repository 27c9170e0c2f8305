"""Candidates from the user's layout, and from equal values where the weights were copied across."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array, from_leaves, to_numpy
from optx.parity.pairing.candidates import (
    Candidate,
    Placement,
    Table,
    at,
    element_order,
    fits,
    layer_of,
    placements_of,
    stackings,
)
from optx.parity.pairing.models import Models
from optx.spec.errors import OptxError
from optx.spec.layout.blocks import Leaf, View

_MOST_PARTS = 64
_TILE = 256


def as_spelled(models: Models, table: Table, *, if_equal: bool = False) -> Iterator[Candidate]:
    """The leaves that have torch's names and shapes under the user's layout as it stands.

    With `if_equal`, only those that have torch's values too.
    """
    for block in models.spelled:
        if all(v.index in table.views and v.index not in table.chosen for v in block.views):
            layers = from_leaves(block, models.flax.arrays) if if_equal else ()
            is_wanted = all(tensor.name in table.tensors for tensor in block.tensors)
            if is_wanted and all(same(x, models.torch.read(name)) for name, x in layers):
                yield from itertools.starmap(Candidate, placements_of(block).items())


def by_value(models: Models, table: Table) -> Iterator[Candidate]:
    """The leaves whose values are in exactly one place in torch."""
    index = _Index(models, [name for name in table.tensors if name not in table.taken])
    for view in table.open:
        # Single numbers are often equal by chance, so they never count against a name or for state.
        is_weak = view.index in models.flax.state or models.name(view) in table.tensors
        if is_weak and math.prod(view.leaf.shape) == 1:
            continue
        if found := _find_stack(index, view, to_numpy(models.flax.arrays[view.index])):
            if view.declared and found.stack_axes == view.stack_axes:
                shape = layer_of(view.leaf, view.stack_axes).shape
                if element_order(shape, found.merges) != element_order(shape, view.merges):
                    raise OptxError(
                        f"the layout's axes for {view.names[0]} contradict the weights: torch "
                        f"holds the values of {view.leaf} in another orientation"
                    )
            yield Candidate(view.index, found)


def same(a: Array, b: Array) -> bool:
    """Matrices are compared in tiles that fit the cache, since one is usually transposed."""
    cuts = ([slice(i, i + _TILE) for i in range(0, n, _TILE)] for n in a.shape)
    tiles = itertools.product(*cuts) if a.ndim == 2 else [()]
    return a.shape == b.shape and all(np.array_equal(_single(a[t]), _single(b[t])) for t in tiles)


def varies(x: Array) -> bool:
    """Equal constants, such as a norm's initial ones, say nothing of a pair."""
    return bool(x.size > 1 and (x.flat[0] != x.flat[-1] or x.min() != x.max()))


def fingerprint(x: Array, axis: Any = None) -> Any:
    """The same for any permutation, and additive over the parts of a tensor."""
    return _single(x).view(np.uint32).sum(axis, dtype=np.uint64)


def _single(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return x.astype(np.float32, copy=False)


@dataclass
class _Index:
    """Finds the tensors, or the parts of tensors, that have a given fingerprint."""

    models: Models
    names: list[str]
    _rows: dict[tuple[int, int], Array] = field(default_factory=dict)
    _windows: dict[tuple[int, int], Array] = field(default_factory=dict)

    def places(self, x: Array) -> Iterator[tuple[str, int]]:
        """Each tensor that may hold `x`, and the row at which it would start."""
        wanted = fingerprint(x)
        wholes = self._wholes.get((x.size, int(wanted)), [])
        if wholes or not x.ndim:  # A scalar has no axis to be fused along.
            yield from ((name, 0) for name in wholes)
            return
        groups = (itertools.combinations(x.shape, count) for count in range(x.ndim + 1))
        for row_size in set(map(math.prod, itertools.chain(*groups))):
            if (key := (row_size, x.size // row_size)) not in self._windows:
                self._windows[key] = self._sorted_windows(*key)
            sums, owners, starts = self._windows[key]
            for i in range(sums.searchsorted(wanted), sums.searchsorted(wanted, "right")):
                yield self.names[owners[i]], int(starts[i])

    @functools.cached_property
    def _wholes(self) -> dict[tuple[int, int], list[str]]:
        found: dict[tuple[int, int], list[str]] = {}
        for name in self.names:
            x = self.models.torch.read(name)
            found.setdefault((x.size, int(fingerprint(x))), []).append(name)
        return found

    @functools.cached_property
    def _by_row_size(self) -> dict[int, list[tuple[int, int, int]]]:
        """The tensors' first two axes: whose each is, which one, and its length."""
        found: dict[int, list[tuple[int, int, int]]] = {}
        for owner, tensor in enumerate(self.models.torch.tensors[name] for name in self.names):
            for axis, length in enumerate(tensor.shape[:2] if tensor.size else ()):
                found.setdefault(tensor.size // length, []).append((owner, axis, length))
        return found

    def _sorted_windows(self, row_size: int, rows: int) -> Array:
        """For every run of so many rows: its fingerprint, whose it is, and where it starts."""
        windows = [np.zeros((3, 0), np.uint64)]
        for owner, axis, length in self._by_row_size.get(row_size, ()):
            if rows < length <= _MOST_PARTS * rows:
                if (owner, axis) not in self._rows:
                    x = self.models.torch.read(self.names[owner])
                    self._rows[owner, axis] = fingerprint(
                        x, (*range(axis), *range(axis + 1, x.ndim))
                    )
                running = np.concatenate([np.zeros(1, np.uint64), self._rows[owner, axis].cumsum()])
                sums = running[rows:] - running[:-rows]
                starts = np.arange(len(sums), dtype=np.uint64)
                windows.append(np.stack([sums, np.full_like(sums, owner), starts]))
        joined = np.concatenate(windows, axis=1)
        return np.ascontiguousarray(joined[:, joined[0].argsort()])


def _find_stack(index: _Index, view: View, array: Array) -> Placement | None:
    """The one place of each of the leaf's layers, if they are all placed alike."""
    for stack_axes, stack_shape in stackings(view).items():
        layer, count = layer_of(view.leaf, stack_axes), math.prod(stack_shape)
        stack = np.moveaxis(array, stack_axes, range(len(stack_axes)))
        layers = np.ndindex(stack_shape) if count <= len(index.names) else ()
        places = (_find(index, layer, stack[(*i, ...)]) for i in layers)
        found = [x for x in itertools.takewhile(bool, places) if x]
        targets = tuple(x.targets[0] for x in found)
        if len(set(targets)) == count and len({(x.merges, x.part) for x in found}) == 1:
            return replace(found[0], stack_axes=stack_axes, targets=targets)
    return None


def _find(index: _Index, layer: Leaf, x: Array) -> Placement | None:
    """The one place that holds `x`. Repeated values tell nothing."""
    model = index.models.torch

    def in_tensor(name: str, start: int) -> Placement | None:
        ways = fits(layer, (), (name,), model.tensors[name], None, at(start))
        return next((way for _, way in ways if same(way.cut(layer, model.read), x)), None)

    places = index.places(x) if x.size == 1 or varies(x) else ()
    # Two are enough to know, and a common value, such as 0, is in a great many places.
    found = list(itertools.islice(filter(None, itertools.starmap(in_tensor, places)), 2))
    return found[0] if len(found) == 1 else None
