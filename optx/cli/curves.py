"""Show curves over the steps: in a terminal, as a picture, and as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.bar import Bar
from rich.console import RenderableType

from optx.cli.terminal import show_table
from optx.spec.io.files import replacing, save_figure
from optx.spec.schedule import Floats

_BARS, _BAR_WIDTH = 20, 48

Curves = Sequence[tuple[str, Floats]]


def _envelope(rates: Floats, bins: int) -> tuple[Any, Floats, Floats]:
    """The first step and the extremes of each bin, so that no jump is lost between samples."""
    edges = np.arange(bins) * len(rates) // bins
    return edges, np.minimum.reduceat(rates, edges), np.maximum.reduceat(rates, edges)


def show_bars(curves: Curves) -> None:
    """A row for each stretch of steps, with a bar as long as each curve's highest value there."""
    top = max(float(rates.max()) for _, rates in curves) or 1.0
    columns: list[list[RenderableType]] = []
    for label, rates in curves:
        steps, _, highs = _envelope(rates, min(len(rates), _BARS))
        columns.append([label, *(Bar(top, 0, high, width=_BAR_WIDTH) for high in highs)])
    show_table(list(zip(["from step", *(f"{step:,}" for step in steps)], *columns, strict=True)))


def write_plot(rates: Curves, others: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {"learning rate": rates, "setting": others} if others else {"learning rate": rates}
    figure = Figure(figsize=(8, 3.6 * len(panels)), layout="constrained")
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes, lines = figure.add_subplot(len(panels), 1, index), []
        for _, values in curves:
            steps, lows, highs = _envelope(values, min(len(values), 4000))
            lines += axes.plot(np.repeat(steps, 2), np.stack([lows, highs], axis=1).ravel())
        axes.set(xlabel="step", ylabel=title, ylim=(0, None))
        for text in axes.legend(lines, [label for label, _ in curves]).get_texts():
            text.set_parse_math(False)
    save_figure(figure, path)


def write_csv(curves: Curves, path: Path) -> None:
    # A spreadsheet would run a cell that begins like a formula.
    labels = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name, _ in curves]
    total = len(curves[0][1])
    with (
        replacing(path) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["step", *labels])
        for first in range(0, total, 1 << 16):
            columns = [rates[first : first + (1 << 16)].tolist() for _, rates in curves]
            writer.writerows(zip(range(first, total), *columns, strict=False))
