"""Small tensors in place of large ones, and the proof that both sides treat them alike."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import torch

from optx.parity.adapters.torch_setup import MakeOptimizer
from optx.parity.adapters.user_code import UserCodeError
from optx.parity.checking import traces
from optx.parity.checking.comparison import Sides
from optx.parity.checking.gradients import SHORT_RUN_STEPS
from optx.parity.checking.jax_side import JaxSide, TracedChain, trace_chain
from optx.parity.checking.space import Space
from optx.parity.checking.torch_side import TorchSide
from optx.parity.checking.traces import Lengths, record_on_values
from optx.parity.pairing.matching import Pairing
from optx.progress import Progress, progress_bar
from optx.spec.layout.blocks import View, resolve

_UNIFORM_LENGTH = 8
_SHORTEST_LENGTHS = (6, 128)
"""Adafactor factors its second moment only from 128 up."""
_TINY_MODEL = 5_000
"""Elements. Proxies would be no smaller."""
_SMALL_MODEL = 100_000
"""Elements. If its proxies are in doubt, such a model runs as it is, however long the run."""
MOST_ELEMENTS = 1_100_000
"""The most that is run for all steps, whether real or proxies."""
_QUICK_WORK, MOST_WORK = 2 * 10**7, 10**9
"""Elements × steps that take seconds, and minutes."""


@dataclass(frozen=True)
class Inputs:
    """What the user brought to be checked, from which the two sides are made in any shapes."""

    model: torch.nn.Module
    make_optimizer: MakeOptimizer
    params: Any
    tx: Any
    pairing: Pairing
    total_steps: int | None
    clip_norm: float | None
    progress: Progress | None = None
    has_x64: bool = field(default_factory=lambda: bool(jax.config.read("jax_enable_x64")))
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    """These two are the user's settings, from before the check changes them."""

    def showing_progress(self) -> contextlib.AbstractContextManager[Progress]:
        """The user's own function, or else a progress bar."""
        return contextlib.nullcontext(self.progress) if self.progress else progress_bar()

    @functools.cached_property
    def real_space(self) -> Space:
        pairing = self.pairing
        return Space(pairing, jax.tree.structure(self.params), pairing.leaves, pairing.blocks)

    def proxy_space(self, lengths: Lengths, *, real: Collection[str] = ()) -> Space:
        """The tensors with these lengths and all their layers. Those in `real` keep their size."""
        leaves = list(self.pairing.leaves)
        for block in self.pairing.blocks:
            for view in block.views if all(t.name not in real for t in block.tensors) else ():
                shape = [
                    n if axis in view.stack_axes else lengths.get(n, n)
                    for axis, n in enumerate(view.leaf.shape)
                ]
                leaves[view.index] = replace(view.leaf, shape=tuple(shape))
        # The sizes by which a layout reorders rows and columns suit only the real leaves.
        blocks = [block.as_stored() for block in resolve(leaves, self.pairing.layout)]
        return replace(self.real_space, leaves=tuple(leaves), all_blocks=blocks)

    def torch_side(self, space: Space, **options: bool) -> TorchSide:
        """`options` are those of `TorchSide`."""
        return TorchSide(self.model, self.make_optimizer, space, self.clip_norm, **options)

    def chain(self, space: Space, torch_side: TorchSide) -> TracedChain | None:
        """The chain as traced in `space`. `torch_side` may tell the digits that 16 bits lost."""

        def torch_constants() -> Collection[float]:
            return record_on_values(torch_side, self.steps).constants

        return trace_chain(self.tx, space.abstract_tree(), torch_constants)

    @property
    def steps(self) -> int:
        """How many are compared."""
        return self.total_steps or SHORT_RUN_STEPS

    def sides(self, space: Space, *, real_groups: bool = False) -> Sides:
        """Both sides, with the chain traced in `space`. `real_groups` is as in `TorchSide`."""
        torch_side = self.torch_side(space, real_groups=real_groups)
        return Sides(torch_side, JaxSide(self.tx, space, self.chain(space, torch_side)))


class Equivalence(enum.Enum):
    """What is known of how the shapes that are run relate to the real ones."""

    REAL = enum.auto()
    SAME_OPERATIONS = enum.auto()
    """Both sides do to the proxies exactly what they do at the real sizes."""
    SAME_FORMULAS = enum.auto()
    """Likewise, but for constants that follow from the shapes, such as Muon's factor."""
    UNPROVEN = enum.auto()


@dataclass(frozen=True)
class Shapes:
    """The two sides in the shapes that are run."""

    sides: Sides
    lengths: Lengths
    equivalence: Equivalence
    doubt: str = ""
    """Why they are unproven."""


def _views(pairing: Pairing) -> list[View]:
    return [view for block in pairing.blocks for view in block.views]


def _lengths(pairing: Pairing, choose: Callable[[int, Lengths], int]) -> Lengths:
    """`choose` gives a length's proxy, from that length and the proxies of the shorter ones."""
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


def choose_shapes(inputs: Inputs, progress: Progress) -> Shapes:
    """The real shapes where they are quick or nothing smaller is sound, and else proxy shapes."""
    real = inputs.real_space
    work = real.size * inputs.steps
    if real.size > _TINY_MODEL and (real.size > _SMALL_MODEL or work > _QUICK_WORK):
        progress("tracing both sides at the real sizes", 0.0)
        small = _smallest_sound_shapes(inputs)
        return give_up_proxies(inputs, small, small.doubt) if small.doubt else small
    return real_shapes(inputs)


def give_up_proxies(inputs: Inputs, shapes: Shapes, doubt: str) -> Shapes:
    """The real shapes if they are affordable, and else `shapes` as unproven, for this reason."""
    if is_affordable(inputs):
        return real_shapes(inputs)
    return replace(shapes, equivalence=Equivalence.UNPROVEN, doubt=doubt)


def real_shapes(inputs: Inputs) -> Shapes:
    """Both sides at the real sizes."""
    return Shapes(inputs.sides(inputs.real_space), {}, Equivalence.REAL)


def is_affordable(inputs: Inputs) -> bool:
    """Whether a model can run at its real size, where proxies prove nothing."""
    size = inputs.real_space.size
    return size <= _SMALL_MODEL or (size <= MOST_ELEMENTS and size * inputs.steps <= MOST_WORK)


class _Doubt(Exception):
    """These proxies cannot be shown to get the real tensors' treatment."""


def _smallest_sound_shapes(inputs: Inputs) -> Shapes:
    """If none are sound, the first that were tried, with the reason."""
    try:
        setup, _, has_state = traces.set_up_at_real_sizes(inputs.model, inputs.make_optimizer)
        real_groups = not has_state
    except UserCodeError:  # It needs values.
        real_groups = False
    lengths, real = uniform_lengths(inputs.pairing), inputs.real_space
    torch_side = inputs.torch_side(inputs.proxy_space(lengths), real_groups=real_groups)
    chain = inputs.chain(real, torch_side)
    with contextlib.suppress(_Doubt):
        resized = chain and traces.resized(chain, lengths)
        if resized and not _depends_on_sizes(inputs, torch_side):
            sides = Sides(torch_side, JaxSide(inputs.tx, torch_side.space, resized))
            return Shapes(sides, lengths, Equivalence.SAME_OPERATIONS)

    # A chain that is traced on the proxies takes its fan-ins from them, and so torch must too.
    real_groups = real_groups and not traces.has_fan_in(setup)
    failed: list[Shapes] = []
    for shortest in _SHORTEST_LENGTHS:
        lengths = ordered_lengths(inputs.pairing, shortest)
        space = inputs.proxy_space(lengths)
        if failed and space.size > min(MOST_ELEMENTS, real.size / 2):
            break
        sides = inputs.sides(space, real_groups=real_groups)
        try:
            if not chain or not sides.jax.chain:
                raise _Doubt("the Optax chain cannot be traced")
            for large, small in zip(
                *map(traces.chain_traces, (chain, sides.jax.chain)), strict=True
            ):
                _compare_traces("the Optax chain", large, small, real, space)
            _depends_on_sizes(inputs, sides.torch)  # It may, but only through its formulas.
            return Shapes(sides, lengths, Equivalence.SAME_FORMULAS)
        except _Doubt as doubt:
            failed.append(Shapes(sides, lengths, Equivalence.UNPROVEN, doubt=str(doubt)))
    return failed[0]


def _depends_on_sizes(inputs: Inputs, side: TorchSide) -> bool:
    """Whether torch's optimizer does so through its formulas. In any other way it is a `_Doubt`."""
    try:
        small = traces.record_on_values(side, inputs.steps)
        real = traces.record_at_real_sizes(inputs.model, side, inputs.steps, small.values)
    except UserCodeError as error:
        raise _Doubt(f"without real tensors, {error}") from error
    if real.groups != small.groups:
        raise _Doubt("make_optimizer makes other groups at the real sizes")
    sized = _compare_traces(
        "torch's optimizer", real.trace, small.trace, inputs.real_space, side.space, real.stock
    )
    return sized or real.has_statistics or traces.sums_updates(real.trace)


def _compare_traces(
    who: str,
    real: traces.Trace,
    small: traces.Trace,
    real_space: Space,
    space: Space,
    stock: bool = False,
) -> bool:
    """Whether any constant follows from the shapes. Any other difference is a `_Doubt`."""
    shapes = {(real_space.shape(name), space.shape(name)) for name in space.slices}
    shapes |= {(a.shape, b.shape) for a, b in zip(real_space.leaves, space.leaves, strict=True)}
    sized = traces.sized_operations(real, small, shapes)
    if sized is None:
        raise _Doubt(f"{who} does something else at the real sizes")
    if not stock and traces.has_threshold_on_a_sum(real, sized):
        raise _Doubt(f"{who} has a threshold on a norm that grows with the tensors")
    return any(sized)
