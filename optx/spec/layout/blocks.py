"""Apply a `Layout`: from the leaves of a Flax tree to logical tensors, and back."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optx.spec import patterns
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, axes
from optx.spec.layout.lookup import Lookup
from optx.spec.tensors import ADAPTER_KEYS, ROLES, Form, Tensor


@dataclass(frozen=True)
class Leaf:
    """An array in a Flax tree."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    module_role: str | None = None
    """For a leaf called `weight`, the role that its module's class tells (Equinox)."""
    keeps_key: bool = False
    """Set for a `scale` or `embedding` beside the module's real weight, whose name is taken."""
    is_parameter: bool = True
    """Unset for what a trainer keeps from its optimizer, such as BatchNorm's statistics."""
    in_convolution: bool = False
    """Whether its module's class tells that it is a convolution (Equinox)."""

    @property
    def key(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def is_kernel(self) -> bool:
        """Whether Flax stores it with its outputs last."""
        return self.key == "kernel" or self.key in ADAPTER_KEYS

    @property
    def role(self) -> str | None:
        if self.is_kernel:
            return "kernel"
        return self.key if self.key in (*ROLES, "bias") else self.module_role

    def __str__(self) -> str:
        return "/".join(self.path)


@dataclass(frozen=True)
class View:
    """One leaf, seen as a stack of tensors in torch's orientation."""

    index: int
    leaf: Leaf
    stack_axes: tuple[int, ...]
    merges: axes.Merges
    """Counted among the axes that are not stacked."""
    names: tuple[str, ...]
    """Before fusion, one for each layer of the stack."""
    pattern: str | None = None
    """What the layout's `axes` says of it."""
    reorders: axes.Reorders = ()
    """They apply before the merges, and their axes are counted as those are."""

    @property
    def declared(self) -> bool:
        return self.pattern is not None

    @property
    def form(self) -> Form:
        """How the logical tensor is made of matrices, as far as the leaf and its pattern tell."""
        ndim = len(self.tensor_axes)
        # Flax keeps a convolution's window before the channels, and torch keeps it after them.
        has_window = len(self.merges) > 2 and all(
            axis < ndim - 2 for group in self.merges[2:] for axis in group
        )
        if has_window or self.leaf.in_convolution:
            return "convolution"
        if len(self.merges) != 2 or not self.leaf.is_kernel:
            return "outputs first"
        outputs = axes.named_output(self.pattern)
        # torch knows which side the outputs are on only for a module's `weight`.
        if outputs is None and all(name.endswith("weight") for name in self.names):
            outputs = ndim - 1
        return "inputs first" if outputs in self.merges[1] else "outputs first"

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.leaf.shape[axis] for axis in self.stack_axes)

    @property
    def tensor_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.leaf.shape)) if axis not in self.stack_axes)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = [self.leaf.shape[axis] for axis in self.tensor_axes]
        return tuple(math.prod(sizes[axis] for axis in group) for group in self.merges)

    @property
    def is_transposed(self) -> bool:
        """Whether it is a convolution's kernel whose pattern puts the outputs second."""
        if self.form != "convolution" or len(self.merges) < 3:
            return False
        named = axes.named_output(self.pattern)
        return self.output_axis == 1 if named is None else named in self.merges[1]

    @property
    def output_axis(self) -> int:
        """The logical axis that counts outputs. A Flax kernel keeps them last."""
        if not self.leaf.is_kernel or not self.merges:
            return 0
        return next(i for i, group in enumerate(self.merges) if len(self.tensor_axes) - 1 in group)

    @property
    def _order(self) -> tuple[int, ...]:
        inner = self.tensor_axes
        return (*self.stack_axes, *(inner[axis] for group in self.merges for axis in group))

    @property
    def positions(self) -> dict[int, Any]:
        """For each of the leaf's axes that is reordered, where its elements come from."""
        own = {self.tensor_axes[reorder.axis]: reorder for reorder in self.reorders}
        return {axis: reorder.positions(self.leaf.shape[axis]) for axis, reorder in own.items()}

    def to_logical(self, array: Any) -> Any:
        """The leaf as an array of `(layers, *shape)`."""
        for axis, positions in self.positions.items():
            array = array.take(positions, axis)
        return array.transpose(self._order).reshape(len(self.names), *self.shape)

    def from_logical(self, array: Any) -> Any:
        order = self._order
        moved = array.reshape([self.leaf.shape[axis] for axis in order])
        moved = moved.transpose([order.index(axis) for axis in range(len(order))])
        for axis, positions in self.positions.items():
            moved = moved.take(np.argsort(positions), axis)
        return moved


@dataclass(frozen=True)
class Block:
    """Leaves that make up the same logical tensors: one leaf, or the parts of a fused tensor."""

    views: tuple[View, ...]
    tensors: tuple[Tensor, ...]
    groups: int = 1
    """How many times the parts of a fused tensor take turns."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[0].shape

    @property
    def rows(self) -> Any:
        """For each output of a fused tensor, its place when the parts are laid end to end."""
        lengths = [view.shape[view.output_axis] for view in self.views]
        if any(length % self.groups for length in lengths):
            raise OptxError(f"the parts of {self.tensors[0].name} do not form {self.groups} groups")
        parts = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        return np.concatenate([part.reshape(self.groups, -1) for part in parts], axis=1).ravel()

    def as_stored(self) -> "Block":
        """With its rows and columns left in Flax's order, for work that does not depend on it."""
        return Block(tuple(replace(view, reorders=()) for view in self.views), self.tensors)

    def to_logical(self, xp: Any, arrays: Sequence[Any]) -> Any:
        """One array for each view, as one of `(layers, *shape)`."""
        parts = [view.to_logical(array) for view, array in zip(self.views, arrays, strict=True)]
        axis = self.views[0].output_axis + 1
        joined = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=axis)
        return joined.take(self.rows, axis) if self.groups > 1 else joined

    def from_logical(self, xp: Any, array: Any) -> list[Any]:
        axis = self.views[0].output_axis
        if self.groups > 1:
            array = array.take(np.argsort(self.rows), axis + 1)
        cuts = list(itertools.accumulate(view.shape[axis] for view in self.views[:-1]))
        parts = xp.split(array, cuts, axis=axis + 1) if cuts else [array]
        return [view.from_logical(part) for view, part in zip(self.views, parts, strict=True)]


def pieces(leaf: Leaf, layout: Layout) -> list[tuple[Leaf, slice]]:
    """The leaves that `split` makes of one, each with its part of the last axis; or none."""
    for whole, shares in layout.split.items():
        names = tuple(re.split(r"[./]", whole))
        ends = (len(leaf.path), len(leaf.path) - 1)
        if not (end := next((x for x in ends if leaf.path[:x][-len(names) :] == names), 0)):
            continue
        total = sum(shares.values())
        if not leaf.shape or leaf.shape[-1] % total:
            raise OptxError(f"split cannot make {total} shares of {leaf}, of shape {leaf.shape}")
        found, start = [], 0
        for name, share in shares.items():
            length = share * leaf.shape[-1] // total
            path = (*leaf.path[: end - 1], name, *leaf.path[end:])
            piece = replace(leaf, path=path, shape=(*leaf.shape[:-1], length))
            found.append((piece, slice(start, start + length)))
            start += length
        return found
    return []


def resolve(leaves: Sequence[Leaf], layout: Layout) -> list[Block]:
    """Group a tree's leaves into logical tensors, in the order of the leaves."""
    members: dict[tuple[str, ...], dict[int, View]] = {}
    wholes: dict[tuple[str, ...], str] = {}
    blocks = []
    lookup = Lookup(layout)
    for index, leaf in enumerate(leaves):
        if pieces(leaf, layout):
            raise OptxError(
                f"the layout splits {leaf} into several tensors, which an optimizer's state cannot "
                "be kept for: split serves only to convert weights and to compare. Leave out split "
                "to train that leaf as one tensor, which is the same under an elementwise "
                "algorithm such as AdamW"
            )
        view = view_of(index, leaf, lookup)
        fusions = [lookup.fusion(name) for name in view.names]
        if not any(fusions):
            blocks.append(_block([view], view.names))
            continue
        if len({fusion and fusion[1:] for fusion in fusions}) > 1:
            raise OptxError(f"fused must treat every layer of {leaf} alike")
        names = tuple(fusion[0] for fusion in fusions if fusion)
        _, whole, position = next(filter(None, fusions))
        if position in members.setdefault(names, {}):
            raise OptxError(f"two leaves are the same part of {names[0]}; one is {leaf}")
        members[names][position], wholes[names] = view, whole
    for names, views in members.items():
        parts = layout.fused[wholes[names]]
        if missing := [part for position, part in enumerate(parts) if position not in views]:
            raise OptxError(f"fused {names[0]} lacks {listing(missing)} in this tree")
        block = _block([views[position] for position in sorted(views)], names)
        blocks.append(replace(block, groups=layout.interleaved.get(wholes[names], 1)))
    counts = Counter(tensor.name for block in blocks for tensor in block.tensors)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise OptxError(
            f"several leaves get the name {listing(repeated)}: tell them apart with Layout(rename=)"
        )
    return sorted(blocks, key=lambda block: block.views[0].index)


def view_of(index: int, leaf: Leaf, lookup: Lookup) -> View:
    """Apply `stacked`, `rename` and `axes` to the leaf at this `index` of its tree."""
    stacks = _stacks(leaf, lookup.layout)
    stack_axes = tuple(stacks.values())
    names = []
    for layer in itertools.product(*(range(leaf.shape[axis]) for axis in stack_axes)):
        parts = list(leaf.path)
        parts[-1:] = ["weight" if leaf.key in ROLES and not leaf.keeps_key else leaf.key]
        for position, number in zip(stacks, layer, strict=True):
            parts[position] += f".{number}"
        names.append(lookup.renamed(".".join(parts)))
    ndim = len(leaf.shape) - len(stack_axes)
    declared = set(map(lookup.axes, names))
    if len(declared) != 1:
        raise OptxError(f"axes must treat every layer of {leaf} alike")
    (given,) = declared
    if given == "conv" or (given is None and leaf.is_kernel and ndim == 2):
        merges = axes.conv(ndim)
    else:
        merges = axes.unchanged(ndim) if given is None else axes.parse_pattern(given)
    if sum(map(len, merges)) != ndim:
        raise OptxError(
            f"axes pattern {given!r} does not fit {names[0]}: {leaf} has shape {leaf.shape}, "
            f"so {ndim} axes besides the stacked ones"
        )
    return View(index, leaf, stack_axes, merges, tuple(names), given, axes.reorders_in(given))


def _stacks(leaf: Leaf, layout: Layout) -> dict[int, int]:
    """For each path component that is a stack, from the outside in, its axis."""
    found = {}
    for module, axis in layout.stacked.items():
        parts = tuple(re.split(r"[./]", module))
        for end in range(len(parts), len(leaf.path) + 1):
            if leaf.path[end - len(parts) : end] == parts:
                found[end - 1] = axis
                break
    stacks: dict[int, int] = {}
    for position, declared in sorted(found.items()):
        axis = declared + len(leaf.shape) if declared < 0 else declared
        while axis in stacks.values():
            axis += -1 if declared < 0 else 1
        if not 0 <= axis < len(leaf.shape):
            raise OptxError(f"stacked names axis {declared}, but {leaf} has shape {leaf.shape}")
        stacks[position] = axis
    return stacks


def _block(views: Sequence[View], names: Sequence[str]) -> Block:
    first = views[0]
    shape, axis = list(first.shape), first.output_axis
    if len(views) > 1:
        others = {(v.shape[:axis], v.shape[axis + 1 :], v.output_axis, v.leaf.dtype) for v in views}
        if len(others) > 1 or not shape:
            parts = listing(f"{view.leaf} {view.leaf.dtype}{list(view.shape)}" for view in views)
            raise OptxError(f"the parts of fused {names[0]} do not join: {parts}")
        shape[axis] = sum(view.shape[axis] for view in views)
    leaf = first.leaf
    tensor = Tensor(
        "",
        tuple(shape),
        leaf.dtype,
        role=leaf.role,
        trainable=leaf.is_parameter and leaf.dtype.startswith(("float", "bfloat", "complex")),
        fan_in_first=first.form == "inputs first",
        is_convolution=first.form == "convolution",
        is_transposed=first.is_transposed,
        path=leaf.path,
    )
    return Block(tuple(views), tuple(replace(tensor, name=name) for name in names))


def unused(blocks: Sequence[Block], layout: Layout) -> list[str]:
    """The entries of a layout that apply to no leaf."""
    views = [view for block in blocks for view in block.views]
    names = [name for view in views for name in view.names]
    idle = [
        f"stacked {module!r}"
        for module in layout.stacked
        if not any(_stacks(view.leaf, Layout({module: 0})) for view in views if view.leaf.shape)
    ]
    idle += [
        f"axes {key!r}" for key in layout.axes if not any(patterns.search(key, n) for n in names)
    ]
    fused = {fusion[1] for fusion in map(Lookup(layout).fusion, names) if fusion}
    idle += [f"fused {whole!r}" for whole in layout.fused if whole not in fused]
    unnamed = Lookup(Layout(layout.stacked))
    names = [name for view in views for name in view_of(0, view.leaf, unnamed).names]
    for pattern, replacement in layout.rename.items():
        if not any(patterns.search(pattern, name) for name in names):
            idle.append(f"rename {pattern!r}")
        names = [patterns.sub(pattern, replacement, name) for name in names]
    return idle
