"""Samples of torch's activations, among which a JAX value is found whatever its order of axes."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optx.parity.arrays import Array
from optx.parity.pairing.readings import squeezed

_SAMPLE_SIZE = 192
_MOST_AXES = 5
_MASKED = 1e4
"""A value this large stands for minus infinity in an attention mask, and would drown the rest."""


class Likeness(NamedTuple):
    """How close a value is to the nearest of torch's activations."""

    gap: float
    """The size of their difference, over that of the activation's own variation."""
    upstream: int
    """The tensors that the activation was computed from: one bit for each, in order of use."""


UNLIKE = Likeness(math.inf, 0)


@functools.lru_cache(256)
def sample_positions(size: int) -> Array:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLE_SIZE)


def axis_orders(ndim: int) -> Iterator[tuple[int, ...]]:
    return itertools.permutations(range(ndim)) if ndim <= _MOST_AXES else iter([tuple(range(ndim))])


@functools.lru_cache(256)
def _permuted_positions(shape: tuple[int, ...]) -> Array:
    """For each order of the axes, where the sample of the permuted array is in the array itself."""
    positions, rows = sample_positions(math.prod(shape)), []
    for order in axis_orders(len(shape)):
        indices = np.unravel_index(positions, [shape[axis] for axis in order])
        rows.append(np.ravel_multi_index([indices[i] for i in np.argsort(order)], shape))
    return np.stack(rows)


def _unmasked(sample: Array) -> Array:
    return np.where(np.abs(sample) < _MASKED, sample, 0.0)


class Activations:
    """Everything is added before anything is looked up."""

    def __init__(self) -> None:
        self._samples: dict[int, dict[tuple[int, bytes], Array]] = {}
        self._shelf = functools.cache(self._stack)

    def add(self, size: int, sample: Array, upstream: int) -> None:
        """Keep an activation's elements at `sample_positions(size)`."""
        sample = _unmasked(sample)
        if sample.min() < sample.max():
            self._samples.setdefault(size, {})[upstream, sample.tobytes()] = sample

    def _stack(self, size: int) -> tuple[Array, Array, Array, list[int]]:
        samples = np.stack(list(self._samples[size].values()))
        variation = samples.var(axis=1) * samples.shape[1]
        return samples, (samples**2).sum(1), variation, [key[0] for key in self._samples[size]]

    def nearest(self, value: Array) -> Likeness:
        if value.size < 2 or value.size not in self._samples:
            return UNLIKE
        theirs, squares, variation, upstreams = self._shelf(value.size)
        ours = _unmasked(value.take(_permuted_positions(squeezed(value.shape))))
        distances = (ours**2).sum(1)[:, None] - 2 * ours @ theirs.T + squares
        order, row = np.unravel_index(np.argmin(distances / variation), distances.shape)
        # Once more by subtraction, which keeps the digits of a small gap.
        gap = np.linalg.norm(ours[order] - theirs[row]) / math.sqrt(variation[row])
        return Likeness(float(gap), upstreams[row])
