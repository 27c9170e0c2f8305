"""Compare the values that the two models start from.

Each side draws its own, so the comparison is one of distributions, with tests that allow for the
size of each tensor.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from optx.parity.arrays import Array, has_values, to_numpy
from optx.parity.comparing.paired_models import PairedModels
from optx.parity.report import Finding
from optx.spec.errors import listing

_CHANCE = 1e-3
"""How likely it is at most that two models with the same initializers get a finding."""
_NEGLIGIBLE = 0.05
"""A smaller relative difference in spread, or this share of the spread in the mean, is ignored."""
_SAME_DRAW = 1e-4
"""Tensors whose correlation is this near to 1 were copied, so their ratio has no noise."""
_MOST_ELEMENTS = 1_000_000


class _Start(NamedTuple):
    mean: float
    spread: float

    def __str__(self) -> str:
        if not self.spread:
            return f"all {self.mean:.3g}"
        is_centred = abs(self.mean) < self.spread / 2
        return f"std {self.spread:.2g}" + ("" if is_centred else f", mean {self.mean:.2g}")


def findings(pair: PairedModels) -> Iterator[Finding]:
    """One for each kind of tensor and way of differing. Without values there are none."""
    model, twin = pair.models.torch, pair.models.flax
    chance = _CHANCE / (2 * sum(len(x.targets) for x in pair.chosen.values()) or 1)  # Of each test.
    groups: dict[tuple[object, ...], dict[str, tuple[_Start, _Start]]] = {}
    for leaf in sorted(pair.chosen.keys() - twin.state):
        arrays = (twin.arrays[leaf], *(model.values[x] for x in pair.chosen[leaf].targets))
        if not all(map(has_values, arrays)) or not twin.arrays[leaf].size:
            continue
        for name, *layers in pair.layers(leaf, to_numpy(twin.arrays[leaf]), model.read):
            stride = 1 + layers[0].size // _MOST_ELEMENTS
            a, b = (np.atleast_1d(x)[::stride].astype(float).ravel() for x in layers)
            theirs, ours = (_Start(x.mean(), x.std(ddof=1) if np.ptp(x) else 0.0) for x in (a, b))
            if way := _difference(a, b, theirs, ours, chance):
                constants = (None if x.spread else x.mean for x in (theirs, ours))
                key = (model.tensors[name].role, way, *constants)
                groups.setdefault(key, {})[name] = theirs, ours
    for (_, how, *_), group in groups.items():
        first, (theirs, ours) = next(iter(group.items()))
        message = (
            f"{first} (Flax: {pair.in_flax(first)}) starts with {theirs} in torch and {ours} in JAX"
        )
        if how in ("wider", "narrower"):
            ratios = [b.spread / a.spread for a, b in group.values()]
            message += f", which is {ratios[0]:.2g} times as wide"
        if others := list(group)[1:]:
            message += f". It is alike for {listing(others, 2)}"
        fix = "Give it torch's initializer, or start from optx.parity.weights_to_flax."
        yield Finding("initialization", tuple(group), f"{message}.", str(theirs), str(ours), fix)


def _difference(a: Array, b: Array, theirs: _Start, ours: _Start, chance: float) -> str | None:
    """How JAX's values `b` differ from torch's `a`, unless they may have one distribution."""
    if a.size < 2 or np.allclose(a, b, rtol=1e-2, atol=0):
        return None
    if not theirs.spread or not ours.spread:
        return "constant"
    ratio, degrees = ours.spread / theirs.spread, a.size - 1
    is_copy = a.size > 4 and np.corrcoef(a, b)[0, 1] > 1 - _SAME_DRAW
    by_chance = 2 * stats.f.sf(max(ratio, 1 / ratio) ** 2, degrees, degrees)
    if abs(math.log(ratio)) > _NEGLIGIBLE and (is_copy or by_chance < chance):
        return "wider" if ratio > 1 else "narrower"
    shift = abs(ours.mean - theirs.mean) / math.hypot(ours.spread, theirs.spread)
    by_chance = 2 * stats.t.sf(shift * math.sqrt(a.size), degrees)
    return "shifted" if shift > _NEGLIGIBLE and by_chance < chance else None
