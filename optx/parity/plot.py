"""The picture of a report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure

from optx.parity.arrays import Array
from optx.spec.tensors import fold

_MOST_POINTS = 5000
_MOST_ROWS = 40
_SMALLEST_ERROR = 1e-9
_SMALLEST_GAP = 1e-10
_MOST_LABELS = 48

Gaps = Sequence[tuple[str, float, bool]]
"""Each has a name, and says whether it is a finding."""


def blank(title: str, has_models: bool, has_optimizers: bool) -> tuple[Figure, list[SubFigure]]:
    """A figure with a panel for each of the two that were compared."""
    heights = [5] * has_models + [8] * has_optimizers
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    figure.suptitle(title)
    return figure, list(figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0])


def draw_models(figure: SubFigure, activations: Gaps, gradients: Gaps) -> None:
    left, right = figure.subplots(1, 2)
    _draw_gaps(left, activations, "gap at each layer's input,\nwith earlier differences taken out")
    _draw_gaps(right, gradients, "gap in each gradient,\nwith known causes corrected")


def _draw_gaps(axes: Axes, gaps: Gaps, label: str) -> None:
    """A bar for each name, in the order of use from the top."""
    widest: dict[str, tuple[bool, float]] = {}
    for name, gap, is_finding in gaps:  # A recurrent layer has an input at every step.
        widest[name] = max(widest.get(name, (False, 0.0)), (is_finding, gap))
    lengths = np.clip([gap for _, gap in widest.values()], 1.5 * _SMALLEST_GAP, 10)
    axes.barh(range(len(widest)), lengths, color=["C3" if x else "C7" for x, _ in widest.values()])
    stride, names = 1 + len(widest) // _MOST_LABELS, list(widest)
    rows = [row for row, name in enumerate(names) if not row % stride]
    axes.set_yticks(rows, [names[row] for row in rows], fontsize=8, parse_math=False)
    axes.set(xscale="log", xlim=(_SMALLEST_GAP, 10), ylim=(max(len(names), 1) - 0.5, -0.5))
    axes.set_xlabel(label, fontsize=9)


def draw_optimizers(
    figure: SubFigure,
    curves: Sequence[tuple[Array, Array]],
    names: Sequence[str],
    errors: Mapping[str, Array],
) -> None:
    rates, heat = figure.subplots(2, height_ratios=(1, 2))
    for index, (torch, jax) in enumerate(curves):
        steps = np.arange(0, len(torch), max(1, len(torch) // _MOST_POINTS))
        rates.plot(steps, torch[steps], "C1", lw=3, alpha=0.6, label=None if index else "torch")
        rates.plot(steps, jax[steps], "C0--", label=None if index else "JAX")
    rates.set(xlabel="step", ylabel="learning rate")
    if curves:
        rates.legend()
    if errors:
        _draw_errors(figure, heat, names, errors)
    else:
        heat.set_axis_off()


def _draw_errors(
    figure: SubFigure, axes: Axes, names: Sequence[str], errors: Mapping[str, Array]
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
