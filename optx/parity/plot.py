"""The picture of a report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from optx.parity.arrays import Array
from optx.spec.tensors import fold

_MOST_POINTS = 5000
_MOST_ROWS = 40
_SMALLEST_ERROR = 1e-9


def draw(
    title: str,
    curves: Sequence[tuple[Array, Array]],
    names: Sequence[str],
    errors: Mapping[str, Array],
) -> Figure:
    figure = Figure(figsize=(10, 8), layout="constrained")
    rates, heat = figure.subplots(2, height_ratios=(1, 2))
    for index, (torch, jax) in enumerate(curves):
        steps = np.arange(0, len(torch), max(1, len(torch) // _MOST_POINTS))
        rates.plot(steps, torch[steps], "C1", lw=3, alpha=0.6, label=None if index else "torch")
        rates.plot(steps, jax[steps], "C0--", label=None if index else "JAX")
    rates.set(xlabel="step", ylabel="learning rate", title=title)
    if curves:
        rates.legend()
    if errors:
        _draw_errors(figure, heat, names, errors)
    else:
        heat.set_axis_off()
    return figure


def _draw_errors(
    figure: Figure, axes: Axes, names: Sequence[str], errors: Mapping[str, Array]
) -> None:
    folded: dict[str, Array] = {}
    for name, column in zip(names, np.concatenate(list(errors.values())).T, strict=True):
        folded[fold(name)] = np.maximum(folded.get(fold(name), 0), column)
    shown = sorted(folded, key=lambda name: -folded[name].max())[:_MOST_ROWS]
    image = np.maximum([folded[name] for name in shown], _SMALLEST_ERROR)
    scale = LogNorm(_SMALLEST_ERROR, 1)
    drawn = axes.imshow(image, aspect="auto", norm=scale, cmap="magma_r", interpolation="nearest")
    edges = np.cumsum([0, *map(len, errors.values())]) - 0.5
    axes.set_xticks((edges[:-1] + edges[1:]) / 2, list(errors), fontsize=8)
    axes.set_yticks(range(len(shown)), shown, fontsize=8, parse_math=False)
    axes.vlines(edges[1:-1], -0.5, len(shown) - 0.5, "grey")
    axes.set_xlabel("the first steps under five kinds of gradient, then the whole run under two")
    figure.colorbar(drawn, label="relative error of the update")
