"""Experiments that need no idea of a side's algorithm: what moves, and how it clips."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.gradients import Scales
from optx.parity.checking.space import Representatives, Space
from optx.parity.checking.tolerances import CLIPPING_EPSILON, UPDATE
from optx.parity.identify.solving import short
from optx.spec.algorithms.newton_schulz import NORM_GUARD

_PROBE_STEPS = 3
FAINT = 1e-4
"""A gradient norm below any limit that people clip at."""
_LOWEST_LIMIT, _HIGHEST_LIMIT = 3e-4, 1e6
LIMIT_PRECISION = 1e-7
_FAR_ABOVE = 1e3
"""This far above a limit, torch's clipping and Optax's agree to 1e-9."""
_PARALLEL = 1 - 1e-4
"""The cosine from which an update counts as a multiple of its gradient."""
_STEADY = 0.2
"""The most that halving the gradient changes an update that ignores the gradient's size."""


class Side(Protocol):
    label: str
    space: Space

    def respond(self, grads: Array, values: Array) -> Array:
        """Every tensor's update at each step, with the parameters held at `values`."""


@dataclass
class Sampled:
    """A side on which only some tensors have gradients of their own, since there are so many."""

    label: str
    space: Space
    tensors: Representatives
    respond_on: Callable[[Array, Array, Representatives], Array]

    def respond(self, grads: Array, values: Array) -> Array:
        return self.respond_on(grads, values, self.tensors)


def _random_gradients(side: Side, seed: int, steps: int) -> Array:
    grads = np.random.default_rng(seed).normal(size=(steps, side.space.size))
    return (
        grads[:, side.tensors.places[side.tensors.sources]] if isinstance(side, Sampled) else grads
    )


def _stands_alone(side: Side, name: str) -> bool:
    return not isinstance(side, Sampled) or side.tensors.counts.get(name) == 1


@dataclass(frozen=True)
class Clipping:
    limit: float | None = None
    """The global norm from which gradients are scaled down."""
    reach: frozenset[str] = frozenset()
    """The tensors that one tensor's large gradient affects."""
    on_updates: bool = False
    """Whether it couples tensors at any size of gradient, as clipping after Adam does."""
    counts_frozen: bool = False


@dataclass(frozen=True)
class Probes:
    """What the first steps show of some sides. Each list has an entry for each side."""

    moving: list[set[str]]
    clipping: list[Clipping]
    orthogonalized: list[set[str]]
    scales: Scales
    """The sizes of gradient that keep the faults apart."""


def probe(sides: Sequence[Side], steps: int, likely: float | None = None) -> Probes:
    """Probe one side, or several in the same way.

    Args:
        sides: They share a space.
        steps: How many steps a tensor has in which to move.
        likely: A limit that one of them is said to clip at.
    """
    space, moves = sides[0].space, [moving(side, steps) for side in sides]
    clips = [Clipping()] * len(sides)
    alone = [name for name in space.slices if _stands_alone(sides[0], name)]
    if everywhere := [name for name in alone if all(name in own for own in moves)]:
        source = min(everywhere, key=lambda name: len(space.shape(name)))
        frozen = next((n for n in alone if not any(n in own for own in moves)), None)
        clips = [clipping(side, source, frozen, steps, likely) for side in sides]
    limits = [limit for limit in (*(own.limit for own in clips), likely) if limit]
    unclipped, clipped = min([1.0, *limits]) / 2, _FAR_ABOVE * max([1.0, *limits])
    if all(own.limit for own in clips):  # Even 1e-9 would now and then flip a sign in Lion.
        clipped *= _FAR_ABOVE
    matrices = [orthogonalized(side, unclipped, steps) for side in sides]
    shared, guarded = set.intersection(*matrices), set()
    if shared and len(sides) > 1:
        effects = [_guard_effect(side, unclipped, steps) for side in sides]
        alike = np.isclose(effects[0], effects[-1], rtol=UPDATE, atol=0)
        guarded = {name for name, same in zip(space.slices, alike, strict=True) if not same}
    limit = min(limits, default=math.inf)
    scales = Scales(unclipped, clipped, limit, shared, shared & guarded)
    return Probes(moves, clips, matrices, scales)


def calls_per_update(call: Callable[[int], Array], most: int, at_once: int) -> int:
    """How many micro-batches a side gathers for each update, from the calls at which it moves.

    `call(n)` makes the next `n` calls, and returns a row of updates for each.
    """
    moves: list[int] = []
    done = 0
    while done < most and len(moves) < _PROBE_STEPS and math.gcd(*moves) != 1:
        count = min(1 + done // 4, at_once, most - done)  # Few more than are needed.
        moves += (done + 1 + np.flatnonzero(call(count).any(axis=1))).tolist()
        done += count
    return math.gcd(*moves[:_PROBE_STEPS]) if len(moves) > 1 else 1


def moving(side: Side, steps: int) -> set[str]:
    space = side.space
    grads = _random_gradients(side, 0, steps)
    moved = (side.respond(grads, np.ones(space.size)) != 0).any(axis=0)
    return {name for name, where in space.slices.items() if moved[where].any()}


def _steady_gradients(side: Side, norm: float, steps: int) -> Array:
    """The same at each step, with a 0 as each tensor's first element."""
    space, (g,) = side.space, _random_gradients(side, 1, 1)
    g[[where.start for name, where in space.slices.items() if space.count(name) > 1]] = 0
    return np.tile(g * norm / np.linalg.norm(g), (min(steps, _PROBE_STEPS), 1))


def orthogonalized(side: Side, norm: float, steps: int) -> set[str]:
    """The matrices whose update ignores the gradient's size, and is not elementwise."""
    space, grads = side.space, _steady_gradients(side, norm, steps)
    full, half = (side.respond(grads * scale, np.zeros(space.size))[-1] for scale in (1.0, 0.5))
    found = set()
    for name, where in space.slices.items():
        u, g = full[where], grads[0, where]
        if len(space.shape(name)) >= 2 and len(u) > 1 and u.any():
            parallel = abs(u @ g) > _PARALLEL * np.linalg.norm(u) * np.linalg.norm(g)
            steady = np.linalg.norm(u - half[where]) < _STEADY * np.linalg.norm(u)
            if steady and (u[0] != 0 or parallel):
                found.add(name)
    return found


def _guard_effect(side: Side, norm: float, steps: int) -> Array:
    """For each tensor, the share of its update that is left at a gradient near Muon's guard."""
    space = side.space
    usual, faint = (
        space.norms(side.respond(_steady_gradients(side, size, steps), np.zeros(space.size))[-1])
        for size in (norm, NORM_GUARD)
    )
    return np.asarray(faint / usual)


def clipping(
    side: Side, source: str, frozen: str | None, steps: int, likely: float | None
) -> Clipping:
    """Give one element of `source` a spike, and find from what size the others notice.

    `likely` is a limit to try first.
    """
    space = side.space
    faint = _random_gradients(side, 2, min(steps, _PROBE_STEPS))
    faint *= FAINT / np.linalg.norm(faint, axis=1, keepdims=True)

    def respond(name: str, spike: float, factor: float = 1.0) -> Array:
        grads, element = faint.copy(), space.slices[name].start
        step = min(1, len(grads) - 1)
        grads[step] *= factor
        if spike:  # The step's whole norm is then `spike`.
            grads[step, element] = 0
            grads[step, element] = np.sqrt(spike**2 - grads[step] @ grads[step])
        updates = side.respond(grads, np.zeros(space.size))
        updates[:, space.slices[name] if len(space.slices) > 1 else element] = 0
        return np.nan_to_num(updates)

    baseline = respond(source, 0)
    noticed = (respond(source, _HIGHEST_LIMIT) != baseline).any(axis=0)
    if not noticed.any():
        return Clipping()
    reach = frozenset(name for name, where in space.slices.items() if noticed[where].any())
    if not np.array_equal(respond(source, _LOWEST_LIMIT), baseline):
        return Clipping(reach=reach, on_updates=len(space.slices) > 1)
    spike = _least(
        lambda spike: not np.array_equal(respond(source, spike), baseline),
        (_LOWEST_LIMIT, _HIGHEST_LIMIT),
        [likely + 2 * CLIPPING_EPSILON, likely - 2 * CLIPPING_EPSILON] if likely else [],
    )
    # Under a sign, clipping shows only once it is strong enough to flip one. So the limit is less
    # than that spike by the factor that the gradients must shrink by for anything to change.
    shrinking = _least(
        lambda divisor: not np.array_equal(respond(source, 0, 1 / divisor), baseline),
        (1.0, spike / _LOWEST_LIMIT),
        [1 + LIMIT_PRECISION / 100],
    )
    counts_frozen = frozen is not None and not np.array_equal(
        respond(frozen, _HIGHEST_LIMIT), respond(frozen, 0)
    )
    return Clipping(spike / shrinking, reach, counts_frozen=counts_frozen)


def _least(shows: Callable[[float], bool], bounds: Sequence[float], guesses: list[float]) -> float:
    """The least value within the bounds at which something shows, by bisection."""
    low, high = bounds
    while high / low > 1 + LIMIT_PRECISION:
        guesses = [guess for guess in guesses if low < guess < high]
        middle = guesses[0] if guesses else (low * high) ** 0.5
        low, high = (low, middle) if shows(middle) else (middle, high)
    return high


def written_limit(measured: float) -> tuple[float, float]:
    """A measured clipping limit as somebody wrote it, and what is added to the norm."""
    for added in (0.0, CLIPPING_EPSILON):
        if (limit := short(measured + added, 2 * LIMIT_PRECISION)) == float(f"{limit:.4g}"):
            return limit, added
    # torch's addition counts for less where the limit was measured through signs.
    if (limit := short(measured, 2 * LIMIT_PRECISION, CLIPPING_EPSILON)) == float(f"{limit:.4g}"):
        return limit, CLIPPING_EPSILON
    return short(measured, LIMIT_PRECISION), 0.0
