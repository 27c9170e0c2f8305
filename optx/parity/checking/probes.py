"""Experiments that need no idea of a side's algorithm: what moves, and how it clips."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import gradients
from optx.parity.checking.gradients import Scales
from optx.parity.checking.space import Representatives, Side, steps_at_once
from optx.parity.checking.tolerances import CLIPPING_EPSILON, UPDATE
from optx.parity.identify.solving import is_short, shortest_decimal
from optx.spec.algorithms.newton_schulz import NORM_GUARD

_PROBE_STEPS = 3
_FAINT = 1e-4
"""A gradient norm below any limit that people clip at."""
_LOWEST_LIMIT, _HIGHEST_LIMIT = 3e-4, 1e6
_LIMIT_PRECISION = 1e-7
_FAR_ABOVE = 1e3
"""This far above a limit, torch's clipping and Optax's agree to 1e-9."""
_PARALLEL = 1 - 1e-4
"""The cosine from which an update counts as a multiple of its gradient."""
_STEADY = 0.2
"""The most that halving the gradient changes an update that ignores the gradient's size."""


@dataclass(frozen=True)
class Clipping:
    """How a side clips. The defaults are for one that does not."""

    limit: float | None = None
    """The global norm from which gradients are scaled down."""
    affected: frozenset[str] = frozenset()
    """The tensors that one tensor's large gradient affects."""
    on_updates: bool = False
    """Whether it couples tensors at any size of gradient, as clipping after Adam does."""
    counts_frozen: bool = False
    """Whether a frozen tensor's gradient counts in the norm."""


@dataclass(frozen=True)
class Probes:
    """What the first steps show of some sides. Each list has an entry for each side."""

    moving: list[set[str]]
    """The tensors that move."""
    clipping: list[Clipping]
    orthogonalized: list[set[str]]
    """The matrices whose updates are orthogonalised, as by Muon."""
    scales: Scales
    """The sizes of gradient that keep the faults apart."""


def probe(
    sides: Sequence[Side], tensors: Representatives, steps: int, likely: float | None = None
) -> Probes:
    """Probe one side, or several in the same way.

    Args:
        sides: They share a space.
        tensors: Those that get gradients of their own.
        steps: How many steps a tensor has in which to move.
        likely: A limit that one of them is said to clip at.
    """
    space, moves = tensors.space, [_moving(side, tensors, steps) for side in sides]
    clips = [Clipping()] * len(sides)
    alone = [name for name, count in tensors.counts.items() if count == 1]
    if everywhere := [name for name in alone if all(name in own for own in moves)]:
        spiked = min(everywhere, key=lambda name: len(space.shape(name)))
        frozen = next((n for n in alone if not any(n in own for own in moves)), None)
        clips = [_clipping(side, tensors, spiked, frozen, steps, likely) for side in sides]
    limits = [limit for limit in (*(own.limit for own in clips), likely) if limit]
    unclipped, clipped = min([1.0, *limits]) / 2, _FAR_ABOVE * max([1.0, *limits])
    if all(own.limit for own in clips):  # Even 1e-9 would now and then flip a sign in Lion.
        clipped *= _FAR_ABOVE
    matrices = [orthogonalized(side, tensors, unclipped, steps) for side in sides]
    shared, guarded = set.intersection(*matrices), set()
    if shared and len(sides) > 1:
        effects = [_guard_effect(side, tensors, unclipped, steps) for side in sides]
        alike = np.isclose(effects[0], effects[-1], rtol=UPDATE, atol=0)
        guarded = {name for name, same in zip(space.slices, alike, strict=True) if not same}
    limit = min(limits, default=math.inf)
    scales = Scales(unclipped, clipped, limit, shared, shared & guarded)
    return Probes(moves, clips, matrices, scales)


def calls_per_update(side: Side, tensors: Representatives, most: int) -> int:
    """How many micro-batches a side gathers for each update, from the calls at which it moves.

    It is called at most `most` times.
    """
    run, done = side.hold(tensors, np.ones(tensors.size)), 0
    moves: list[int] = []
    while done < most and len(moves) < _PROBE_STEPS and math.gcd(*moves) != 1:
        # Few more than are needed, since a schedule may end.
        count = min(1 + done // 4, steps_at_once(tensors.size), most - done)
        updates = run.advance(gradients.random(tensors, count, _FAINT, seed=done))
        moves += (done + 1 + np.flatnonzero(updates.any(axis=1))).tolist()
        done += count
    return math.gcd(*moves[:_PROBE_STEPS]) if len(moves) > 1 else 1


def _moving(side: Side, tensors: Representatives, steps: int) -> set[str]:
    grads = np.random.default_rng(0).normal(size=(steps, tensors.size))
    updates = side.respond(grads, np.ones(tensors.size), tensors)
    return {name for name, where in side.space.slices.items() if updates[:, where].any()}


def _steady_step(
    side: Side, tensors: Representatives, norm: float, steps: int
) -> tuple[Array, Array]:
    """Repeat a gradient whose first element in each tensor is 0. Returns it and the last update."""
    grads = np.random.default_rng(1).normal(size=(1, tensors.size))
    grads[:, [at.start for at in tensors.slices.values() if at.stop - at.start > 1]] = 0
    grads = np.tile(gradients.with_norm(tensors, grads, norm), (min(steps, _PROBE_STEPS), 1))
    return grads[0], side.respond(grads, np.zeros(tensors.size), tensors)[-1]


def orthogonalized(side: Side, tensors: Representatives, norm: float, steps: int) -> set[str]:
    """The matrices whose update ignores the gradient's size, and is not elementwise.

    Args:
        side: The black box.
        tensors: Those that get gradients of their own.
        norm: A global norm at which it does not clip.
        steps: The most that it may take.
    """
    grads, full = _steady_step(side, tensors, norm, steps)
    _, half = _steady_step(side, tensors, norm / 2, steps)
    found = set()
    for name, where in side.space.slices.items():
        u, g = full[where], grads[tensors.positions(name)]
        if len(side.space.shape(name)) >= 2 and len(u) > 1 and u.any():
            parallel = abs(u @ g) > _PARALLEL * np.linalg.norm(u) * np.linalg.norm(g)
            steady = np.linalg.norm(u - half[where]) < _STEADY * np.linalg.norm(u)
            if steady and (u[0] != 0 or parallel):
                found.add(name)
    return found


def _guard_effect(side: Side, tensors: Representatives, norm: float, steps: int) -> Array:
    """For each tensor, the share of its update that is left at a gradient near Muon's guard."""
    usual, faint = (
        side.space.everyone.norms(_steady_step(side, tensors, size, steps)[1])
        for size in (norm, NORM_GUARD)
    )
    return np.asarray(faint / usual)


def _clipping(
    side: Side,
    tensors: Representatives,
    spiked: str,
    frozen: str | None,
    steps: int,
    likely: float | None,
) -> Clipping:
    """Give one element of the tensor `spiked` a spike, and find from what size the others notice.

    `frozen` is a tensor that does not move, and `likely` a limit to try first.
    """
    space, faint = side.space, gradients.random(tensors, min(steps, _PROBE_STEPS), _FAINT, seed=2)

    def respond(name: str, spike: float, factor: float = 1.0) -> Array:
        grads, element = faint.copy(), tensors.slices[name].start
        step = min(1, len(grads) - 1)
        grads[step] *= factor
        if spike:  # The step's whole norm is then `spike`.
            grads[step, element] = 0
            grads[step, element] = np.sqrt(spike**2 - tensors.global_norm(grads[step]) ** 2)
        updates = side.respond(grads, np.zeros(tensors.size), tensors)
        updates[:, space.slices[name] if len(space.slices) > 1 else element] = 0
        return np.nan_to_num(updates)

    baseline = respond(spiked, 0)
    noticed = (respond(spiked, _HIGHEST_LIMIT) != baseline).any(axis=0)
    if not noticed.any():
        return Clipping()
    affected = frozenset(name for name, where in space.slices.items() if noticed[where].any())
    if not np.array_equal(respond(spiked, _LOWEST_LIMIT), baseline):
        return Clipping(affected=affected, on_updates=len(space.slices) > 1)
    spike = _least(
        lambda spike: not np.array_equal(respond(spiked, spike), baseline),
        (_LOWEST_LIMIT, _HIGHEST_LIMIT),
        [likely + 2 * CLIPPING_EPSILON, likely - 2 * CLIPPING_EPSILON] if likely else [],
    )
    # Under a sign, clipping shows only once it is strong enough to flip one. So the limit is less
    # than that spike by the factor that the gradients must shrink by for anything to change.
    shrinking = _least(
        lambda divisor: not np.array_equal(respond(spiked, 0, 1 / divisor), baseline),
        (1.0, spike / _LOWEST_LIMIT),
        [1 + _LIMIT_PRECISION / 100],
    )
    counts_frozen = frozen is not None and not np.array_equal(
        respond(frozen, _HIGHEST_LIMIT), respond(frozen, 0)
    )
    return Clipping(spike / shrinking, affected, counts_frozen=counts_frozen)


def _least(shows: Callable[[float], bool], bounds: Sequence[float], guesses: list[float]) -> float:
    """The least value within the bounds at which something shows, by bisection."""
    low, high = bounds
    while high / low > 1 + _LIMIT_PRECISION:
        guesses = [guess for guess in guesses if low < guess < high]
        middle = guesses[0] if guesses else (low * high) ** 0.5
        low, high = (low, middle) if shows(middle) else (middle, high)
    return high


def written_limit(measured: float) -> tuple[float, float]:
    """A measured clipping limit as somebody wrote it, and what is added to the norm."""
    for added in (0.0, CLIPPING_EPSILON):
        if is_short(limit := shortest_decimal(measured + added, 2 * _LIMIT_PRECISION), 4):
            return limit, added
    # torch's addition counts for less where the limit was measured through signs.
    if is_short(limit := shortest_decimal(measured, 2 * _LIMIT_PRECISION, CLIPPING_EPSILON), 4):
        return limit, CLIPPING_EPSILON
    return shortest_decimal(measured, _LIMIT_PRECISION), 0.0
