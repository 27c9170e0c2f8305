"""Small tensors in place of large ones, and the proof that both sides treat them alike."""

import enum
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from optx.parity.adapters.torch_setup import MakeOptimizer
from optx.parity.adapters.user_code import UserCodeError
from optx.parity.checking import traces
from optx.parity.checking.comparison import Sides
from optx.parity.checking.gradients import OPENING_STEPS
from optx.parity.checking.jax_side import JaxSide, TracedChain, trace_chain
from optx.parity.checking.space import Space, make_space
from optx.parity.checking.torch_side import Rehearsal, TorchSide, rehearse
from optx.parity.checking.traces import Lengths, record_on_values
from optx.parity.pairing.matching import Pairing
from optx.progress import Progress
from optx.spec.layout.blocks import Leaf, View


@dataclass(frozen=True)
class Subject:
    model: torch.nn.Module
    make_optimizer: MakeOptimizer
    params: Any
    tx: Any
    pairing: Pairing
    total_steps: int | None
    clip_norm: float | None

    def space(self, leaves: Sequence[Leaf] | None = None) -> Space:
        return make_space(self.pairing, self.params, leaves)

    def torch_side(self, space: Space, *, real_groups: bool = False) -> TorchSide:
        return TorchSide(
            self.model, self.make_optimizer, space, self.clip_norm, real_groups=real_groups
        )

    def chain(self, space: Space, torch_side: TorchSide) -> TracedChain | None:
        """The chain as traced in `space`. `torch_side` may tell the digits that 16 bits lost."""

        def torch_constants() -> Collection[float]:
            return record_on_values(torch_side, self.steps).constants

        return trace_chain(self.tx, space.abstract_tree(), torch_constants)

    @property
    def steps(self) -> int:
        return self.total_steps or OPENING_STEPS

    def sides(self, space: Space, *, real_groups: bool = False) -> Sides:
        torch_side = self.torch_side(space, real_groups=real_groups)
        return torch_side, JaxSide(self.tx, space, self.chain(space, torch_side))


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


_SHORTEST_LENGTHS = (6, 128)
"""Adafactor factors its second moment only from 128 up."""
MOST_ELEMENTS = 1_100_000
"""The most that is run for all steps, whether real or stand-ins."""


class Likeness(enum.Enum):
    SAME_OPERATIONS = enum.auto()
    """Both sides do to the stand-ins exactly what they do at the real sizes."""
    SAME_FORMULAS = enum.auto()
    """Likewise, but for constants that follow from the shapes, such as Muon's factor."""
    UNPROVEN = enum.auto()


@dataclass(frozen=True)
class StandIns:
    sides: Sides
    lengths: Lengths
    likeness: Likeness
    rehearsal: Rehearsal | None = None
    doubt: str = ""
    """Why they are unproven."""


class _Doubt(Exception):
    """These stand-ins cannot be shown to get the real tensors' treatment."""


def choose_stand_ins(subject: Subject, progress: Progress) -> StandIns:
    return _Chooser(subject, progress).choose()


class _Chooser:
    def __init__(self, subject: Subject, progress: Progress) -> None:
        self.subject, self.progress, self.real = subject, progress, subject.space()
        progress("tracing both sides at the real sizes", 0.0)
        try:
            self.real_groups = not traces.makes_state_at_once(subject.model, subject.make_optimizer)
        except UserCodeError:  # It needs values.
            self.real_groups = False
        self.uniform = uniform_lengths(subject.pairing)
        self.uniform_side = self._torch_side(self.uniform)
        self.chain = subject.chain(self.real, self.uniform_side)

    def _torch_side(self, lengths: Lengths) -> TorchSide:
        space = self.subject.space(stand_in_leaves(self.subject.pairing, lengths))
        return self.subject.torch_side(space, real_groups=self.real_groups)

    def choose(self) -> StandIns:
        if found := self._with_the_same_operations():
            return found
        failed: list[StandIns] = []
        for shortest in _SHORTEST_LENGTHS:
            lengths = ordered_lengths(self.subject.pairing, shortest)
            torch = self._torch_side(lengths)
            if failed and torch.space.size > min(MOST_ELEMENTS, self.real.size / 2):
                break
            sides = (
                torch,
                JaxSide(self.subject.tx, torch.space, self.subject.chain(torch.space, torch)),
            )
            try:
                self._compare_jax(sides[1])
                self._compare_torch(torch)
                return StandIns(sides, lengths, Likeness.SAME_FORMULAS, self._rehearse(torch))
            except _Doubt as doubt:
                failed.append(StandIns(sides, lengths, Likeness.UNPROVEN, doubt=str(doubt)))
        return failed[0]

    def _with_the_same_operations(self) -> StandIns | None:
        torch = self.uniform_side
        chain = self.chain and traces.resized(self.chain, self.uniform)
        try:
            if not chain or self._compare_torch(torch):
                return None
            sides = torch, JaxSide(self.subject.tx, torch.space, chain)
            return StandIns(sides, self.uniform, Likeness.SAME_OPERATIONS, self._rehearse(torch))
        except _Doubt:
            return None

    def _shape_pairs(self, space: Space) -> traces.ShapePairs:
        leaves = zip(self.real.leaves, space.leaves, strict=True)
        logical = {(self.real.shape(name), space.shape(name)) for name in space.slices}
        return logical | {(real.shape, small.shape) for real, small in leaves}

    def _compare_jax(self, side: JaxSide) -> None:
        if not self.chain or not side.chain:
            raise _Doubt("the Optax chain cannot be traced")
        real, small = map(traces.chain_traces, (self.chain, side.chain))
        for pair in zip(real, small, strict=True):
            self._compare("the Optax chain", *pair, side.space)

    def _compare_torch(self, side: TorchSide) -> bool:
        """Raise a `_Doubt`, or return whether anything in the optimizer depends on the sizes."""
        subject = self.subject
        try:
            small = traces.record_on_values(side, subject.steps)
            real = traces.record_at_real_sizes(subject.model, side, subject.steps, small.values)
        except UserCodeError as error:
            raise _Doubt(f"without real tensors, {error}") from error
        if real.groups != small.groups:
            raise _Doubt("make_optimizer makes other groups at the real sizes")
        sized = self._compare("torch's optimizer", real.trace, small.trace, side.space, real.stock)
        return sized or real.has_statistics or traces.sums_updates(real.trace)

    def _compare(
        self, who: str, real: traces.Trace, small: traces.Trace, space: Space, stock: bool = False
    ) -> bool:
        sized = traces.sized_operations(real, small, self._shape_pairs(space))
        if sized is None:
            raise _Doubt(f"{who} does something else at the real sizes")
        if not stock and traces.has_threshold_on_a_sum(real, sized):
            raise _Doubt(f"{who} has a threshold on a norm that grows with the tensors")
        return any(sized)

    def _rehearse(self, side: TorchSide) -> Rehearsal:
        stage = functools.partial(self.progress, "stepping torch's schedulers")
        rehearsal = rehearse(side, self.subject.steps, stage)
        if rehearsal.reads_sizes:
            raise _Doubt("torch's scheduler looks at the parameters' sizes")
        return rehearsal
