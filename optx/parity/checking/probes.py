"""Experiments on one side that need no idea of its algorithm: who moves, and how it clips."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.space import Space

_FAINT = 1e-4
"""A gradient norm below any limit that people clip at."""
_LOWEST, _HIGHEST = 3e-4, 1e6


class Side(Protocol):
    label: str
    space: Space

    def run(self, grads: Array, values: Array) -> Array: ...


@dataclass(frozen=True)
class Clipping:
    limit: float | None = None
    """The global norm from which gradients are scaled down."""
    reach: frozenset[str] = frozenset()
    """The tensors that one tensor's large gradient affects."""
    on_updates: bool = False
    """Whether it couples tensors at any size of gradient, as clipping after Adam does."""
    counts_frozen: bool = False


def moving(side: Side, steps: int) -> set[str]:
    space = side.space
    grads = np.random.default_rng(0).normal(size=(steps, space.size))
    moved = (side.run(grads, np.ones(space.size)) != 0).any(axis=0)
    return {name for name, where in space.slices.items() if moved[where].any()}


def orthogonalized(side: Side, norm: float, steps: int) -> set[str]:
    """The matrices whose update ignores the gradient's size, and is not elementwise."""
    space = side.space
    g = np.random.default_rng(1).normal(size=space.size)
    g[[where.start for where in space.slices.values() if where.stop - where.start > 1]] = 0
    grads = np.tile(g * norm / np.linalg.norm(g), (min(steps, 3), 1))
    whole, half = (side.run(grads * scale, np.zeros(space.size))[-1] for scale in (1.0, 0.5))
    found = set()
    for name, where in space.slices.items():
        u = whole[where]
        if len(space.shape(name)) >= 2 and len(u) > 1 and u.any():
            along = abs(u @ g[where]) > (1 - 1e-4) * np.linalg.norm(u) * np.linalg.norm(g[where])
            steady = np.linalg.norm(u - half[where]) < 0.2 * np.linalg.norm(u)
            if steady and (u[0] != 0 or along):
                found.add(name)
    return found


def clipping(side: Side, source: str, frozen: str | None, steps: int) -> Clipping:
    """Give one element of `source` a spike, and find from what size the others notice."""
    space = side.space
    faint = np.random.default_rng(2).normal(size=(min(steps, 3), space.size))
    faint *= _FAINT / np.linalg.norm(faint, axis=1, keepdims=True)

    def respond(name: str, spike: float) -> Array:
        grads, element = faint.copy(), space.slices[name].start
        step = min(1, len(grads) - 1)
        if spike:  # The step's whole norm is then `spike`.
            grads[step, element] = 0
            grads[step, element] = np.sqrt(spike**2 - grads[step] @ grads[step])
        updates = side.run(grads, np.zeros(space.size))
        updates[:, space.slices[name] if len(space.slices) > 1 else element] = 0
        return updates

    calm = respond(source, 0)
    noticed = (respond(source, _HIGHEST) != calm).any(axis=0)
    if not noticed.any():
        return Clipping()
    reach = frozenset(name for name, where in space.slices.items() if noticed[where].any())
    if not np.array_equal(respond(source, _LOWEST), calm):
        return Clipping(reach=reach, on_updates=len(space.slices) > 1)
    low, high = _LOWEST, _HIGHEST
    while high / low > 1 + 1e-7:
        middle = (low * high) ** 0.5
        low, high = (
            (middle, high) if np.array_equal(respond(source, middle), calm) else (low, middle)
        )
    counts_frozen = frozen and not np.array_equal(respond(frozen, _HIGHEST), respond(frozen, 0))
    return Clipping(high, reach, counts_frozen=bool(counts_frozen))
