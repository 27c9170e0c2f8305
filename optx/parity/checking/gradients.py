"""The gradients and starting values that both sides are given."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.space import Representatives

SHORT_RUN_STEPS = 16
"""The length of the short runs, and of a run whose length is unknown."""
SHORT_RUN_KINDS = ("zero", "ordinary", "tiny", "spiky", "large")
WHOLE_RUN_KINDS = ("unclipped", "clipped")

_SPREAD = 30.0
"""The largest gradient norm of a run over its smallest."""
_FAINTEST = 1e-10
"""The scale of a tensor's faintest elements, on which a wrong ε shows."""
_FEWEST_FAINT = 5
"""A small change in ε shows only on gradients near it, so the scales must not be far apart."""
_UNCLIPPED_NORM = 0.05
"""Below the limits that people clip at, also those that set in later in the run."""
_LARGE_VALUES = 30.0
"""A trust ratio or a parameter's scale is often capped, which small parameters would not show."""


@dataclass(frozen=True)
class Scales:
    """What the probes found out about the sizes of gradient that tell the most."""

    unclipped: float
    """A global norm at which neither side clips."""
    clipped: float
    """A global norm so far above every limit that torch's clipping and Optax's agree."""
    limit: float
    """The lowest limit, or infinity."""
    orthogonalized: Collection[str]
    """The matrices that both sides orthogonalise."""
    guarded: Collection[str]
    """Those of them whose norm the two sides guard differently against 0."""


def starting_values(rng: np.random.Generator, size: int) -> Array:
    """Made-up parameters, none of which is near 0."""
    return np.asarray(rng.uniform(0.25, 1.0, size) * rng.choice([-1, 1], size))


def with_norm(tensors: Representatives, grads: Array, norms: Array | float) -> Array:
    """Scale each step's gradients to a global norm."""
    return np.asarray(grads * (norms / tensors.global_norm(grads))[:, None])


def random(tensors: Representatives, steps: int, norm: float, seed: int) -> Array:
    """For each step, normally distributed gradients of this global norm."""
    return with_norm(tensors, np.random.default_rng(seed).normal(size=(steps, tensors.size)), norm)


def short_run(
    kind: str, tensors: Representatives, steps: int, scales: Scales
) -> tuple[Array, Array]:
    """Starting values, and gradients as `(steps, size)`. Only the `large` ones get clipped."""
    rng, size = np.random.default_rng([3, SHORT_RUN_KINDS.index(kind)]), tensors.size
    values, grads = starting_values(rng, size), rng.normal(size=(steps, size))
    if kind == "tiny":
        grads *= 10 ** rng.uniform(-12, -5, size)
        return 0 * values, grads * min(1, scales.unclipped / tensors.global_norm(grads).max())
    step, usual = np.arange(steps), scales.unclipped
    spikes = step % 5 == min(3, steps - 1)
    norms = {
        "zero": np.zeros(steps),
        "ordinary": usual * rng.uniform(0.5, 1, steps) * (step < SHORT_RUN_STEPS - 3),
        "spiky": np.where(spikes, usual, usual / _SPREAD),
        "large": np.where(spikes, scales.clipped * (1 + step), usual),
    }[kind]
    return values, with_norm(tensors, grads, norms)


def whole_run(
    kind: str, tensors: Representatives, steps: int, chunk: int, scales: Scales, repeat: int
) -> tuple[Array, Iterator[Array]]:
    """Starting values, and new gradients for every step, `chunk` steps at a time.

    A step is either clipped or not, and each hides what the other shows. So there are two runs,
    in each of which a setting shows at the very step at which it changes. Each `repeat`
    has other gradients.
    """
    rng = np.random.default_rng([6, WHOLE_RUN_KINDS.index(kind), repeat])
    values, element_scales = starting_values(rng, tensors.size), np.ones(tensors.size)
    for name, where in tensors.slices.items():
        if name not in scales.orthogonalized:  # There, faint elements would only add noise.
            elements = rng.permutation(np.arange(where.start, where.stop))
            faint = elements[: max(len(elements) // 4, min(_FEWEST_FAINT, len(elements) - 1))]
            element_scales[faint] = np.geomspace(1e-3, _FAINTEST, len(faint))
    smallest = min(scales.unclipped, _UNCLIPPED_NORM) / _SPREAD
    if kind == "clipped":
        smallest, values = scales.clipped, values * _LARGE_VALUES

    def chunks() -> Iterator[Array]:
        for first in range(0, steps, chunk):
            grads = rng.standard_normal((min(chunk, steps - first), tensors.size))
            grads *= element_scales
            yield with_norm(tensors, grads, smallest * _SPREAD ** rng.random(len(grads)))

    return values, chunks()
