"""`optx lr`."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from optx.cli.output import AsJson, show, show_json, show_table
from optx.cli.recipes import Configs, Preset, Settings, read_recipes
from optx.spec import checks
from optx.spec.io.files import replacing, save_figure
from optx.spec.schedule import Floats, Phased, Schedule

_MARKS = "*o+x#@%&"
_ROWS, _COLUMNS = 12, 64
_MOST_PHASES = 12
_STEPS_OF_A_CONSTANT = 1000

Curves = Sequence[tuple[str, Floats]]


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RECIPE]...", help="Recipe files. Several overlay."),
    ] = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    steps: Annotated[
        int | None, typer.Option(help="How many steps to show.", show_default="the run")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a .png or .svg picture.")] = None,
    table: Annotated[Path | None, typer.Option("--csv", help="Write every step's rate.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the learning-rate curve and its phases."""
    recipes = read_recipes(files or (), preset, configs, settings)
    longest = max(recipe.schedule.total_steps or 0 for _, recipe in recipes) or _STEPS_OF_A_CONSTANT
    total = checks.whole("--steps", longest if steps is None else steps, least=1)
    curves = [(label, recipe.schedule.curve(total)) for label, recipe in recipes]
    if plot:
        _plot(curves, plot)
    if table:
        _write_csv(curves, table)
    summaries = [
        {
            "recipe": label,
            "peak": recipe.schedule.peak,
            "total_steps": recipe.schedule.total_steps,
            "phases": _phases(recipe.schedule, total),
            "notes": list(recipe.notes),
        }
        for label, recipe in recipes
    ]
    if as_json:
        show_json(summaries)
        return
    show(_chart(curves))
    for index, (label, recipe) in enumerate(recipes):
        show(
            f"\n{_MARKS[index % len(_MARKS)]} {label}: peak {recipe.schedule.peak:g}", style="bold"
        )
        phases = _phases(recipe.schedule, total)
        rows = [
            [
                p["shape"],
                f"{p['first_step']:,} to {p['last_step']:,}",
                f"{p['first_rate']:.4g}",
                f"{p['last_rate']:.4g}",
            ]
            for p in phases[:_MOST_PHASES]
        ]
        rows += [[f"{len(phases) - len(rows)} more", "", "", ""]] * (len(phases) > len(rows))
        show_table([["phase", "steps", "from", "to"], *rows])
        for note in recipe.notes:
            show(f"note: {note}")
    for path in filter(None, (plot, table)):
        show(f"wrote {path}")


def _phases(schedule: Schedule, total: int) -> list[dict[str, Any]]:
    ends = [("values", schedule.total_steps or total)]
    if isinstance(schedule, Phased):
        ends = [(phase.shape, phase.until) for phase in schedule.phases] or [("constant", total)]
    firsts = [0, *(until for _, until in ends)]
    return [
        {
            "shape": shape,
            "first_step": first,
            "last_step": until - 1,
            "first_rate": schedule(first),
            "last_rate": schedule(until - 1),
        }
        for (shape, until), first in zip(ends, firsts, strict=False)
    ]


def _envelope(rates: Floats, bins: int) -> tuple[Any, Floats, Floats]:
    """The first step and the extremes of each bin, so that no jump is lost between samples."""
    edges = np.arange(bins) * len(rates) // bins
    return edges, np.minimum.reduceat(rates, edges), np.maximum.reduceat(rates, edges)


def _chart(curves: Curves) -> str:
    top = max(float(rates.max()) for _, rates in curves) or 1.0
    grid = np.full((_ROWS, _COLUMNS), " ")
    for index, (_, rates) in enumerate(curves):
        _, lows, highs = (
            np.rint(x / top * (_ROWS - 1)).astype(int) for x in _envelope(rates, _COLUMNS)
        )
        for column, (low, high) in enumerate(zip(lows, highs, strict=True)):
            grid[low : high + 1, column] = _MARKS[index % len(_MARKS)]
    labels = {0: "0", _ROWS - 1: f"{top:.3g}"}
    lines = [
        f"{labels.get(row, ''):>9} |{''.join(grid[row])}".rstrip() for row in reversed(range(_ROWS))
    ]
    last = f"step {len(curves[0][1]) - 1:,}"
    return "\n".join([*lines, f"{'':>9} +{'-' * _COLUMNS}", f"{'':>11}0{last:>{_COLUMNS - 1}}"])


def _plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = []
    for _, rates in curves:
        steps, lows, highs = _envelope(rates, min(len(rates), 4000))
        lines += axes.plot(np.repeat(steps, 2), np.stack([lows, highs], axis=1).ravel())
    axes.set(xlabel="step", ylabel="learning rate", ylim=(0, None))
    for text in axes.legend(lines, [label for label, _ in curves]).get_texts():
        text.set_parse_math(False)
    save_figure(figure, path)


def _write_csv(curves: Curves, path: Path) -> None:
    # A spreadsheet would run a cell that begins like a formula.
    labels = ["'" * label.startswith(tuple("=+-@\t\r")) + label for label, _ in curves]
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
