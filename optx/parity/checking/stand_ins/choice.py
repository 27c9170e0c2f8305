"""Find stand-ins that get the real tensors' treatment on both sides, or say why none do."""

import enum
import functools
from dataclasses import dataclass

from optx.parity.adapters.user_code import UserCodeError
from optx.parity.checking.comparison import Sides
from optx.parity.checking.runners.jax_side import JaxSide
from optx.parity.checking.runners.rehearsal import Rehearsal, rehearse
from optx.parity.checking.runners.torch_side import TorchSide
from optx.parity.checking.space import Space
from optx.parity.checking.stand_ins import jax_traces, shapes, torch_traces, traces
from optx.parity.checking.stand_ins.subject import Subject
from optx.progress import Progress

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
    lengths: shapes.Lengths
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
            self.real_groups = not torch_traces.makes_state_at_once(
                subject.model, subject.make_optimizer
            )
        except UserCodeError:  # It needs values.
            self.real_groups = False
        self.uniform = shapes.uniform_lengths(subject.pairing)
        self.uniform_side = self._torch_side(self.uniform)
        self.chain = subject.chain(self.real, self.uniform_side)

    def _torch_side(self, lengths: shapes.Lengths) -> TorchSide:
        space = self.subject.space(shapes.stand_in_leaves(self.subject.pairing, lengths))
        return self.subject.torch_side(space, real_groups=self.real_groups)

    def choose(self) -> StandIns:
        if found := self._with_the_same_operations():
            return found
        failed: list[StandIns] = []
        for shortest in _SHORTEST_LENGTHS:
            lengths = shapes.ordered_lengths(self.subject.pairing, shortest)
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
        chain = self.chain and jax_traces.resized(self.chain, self.uniform)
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
        real, small = map(jax_traces.chain_traces, (self.chain, side.chain))
        for pair in zip(real, small, strict=True):
            self._compare("the Optax chain", *pair, side.space)

    def _compare_torch(self, side: TorchSide) -> bool:
        """Raise a `_Doubt`, or return whether anything in the optimizer depends on the sizes."""
        subject = self.subject
        try:
            small = torch_traces.record_on_values(side, subject.steps)
            real = torch_traces.record_at_real_sizes(
                subject.model, side, subject.steps, small.values
            )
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
