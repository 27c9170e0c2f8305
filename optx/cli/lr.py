"""`optx lr`."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from optx.cli.curves import show_bars, write_csv, write_plot
from optx.cli.outputs import Force, check_outputs
from optx.cli.recipes import Configs, Preset, Settings, read_recipes
from optx.cli.terminal import AsJson, show, show_json, show_table
from optx.spec import checks
from optx.spec.algorithms import Frozen
from optx.spec.recipe import Recipe, scheduled_settings, shared_scale
from optx.spec.schedule import Floats, Phased, Schedule

_MOST_PHASES = 12
_STEPS_OF_A_CONSTANT = 1000


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="RECIPE", help="Recipe files. Several are drawn together."),
    ] = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="How many steps to show, if not the whole run.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the curves in a .png or .svg file.")
    ] = None,
    table: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write every step's values as CSV.")
    ] = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Show a recipe's learning rate over the run.

    The rate is drawn as bars, with a column for each group that has a rate of its own. A table then
    lists the phases of each schedule, including those of scheduled settings such as the momentum.
    """
    outputs, inputs = [plot, table], [*(files or ()), *(configs or ())]
    check_outputs(outputs, inputs, force)
    recipes = read_recipes(files or (), preset, configs, settings)
    shown = [(label, recipe, _group_curves(recipe)) for label, recipe in recipes]
    schedules = [r.schedule for _, r in recipes] + [c.schedule for *_, own in shown for c in own]
    longest = max(schedule.total_steps or 0 for schedule in schedules) or _STEPS_OF_A_CONSTANT
    total = checks.integer("--steps", longest if steps is None else steps, least=1)
    rates: list[tuple[str, Floats]] = []
    others: list[tuple[str, Floats]] = []
    for label, recipe, own in shown:
        rates.append((label, recipe.schedule.curve(total)))
        for curve in own:
            column = f"{label}: {curve.title}", curve.values(total)
            (rates if curve.setting == "learning_rate" else others).append(column)
    check_outputs(outputs, inputs, force)
    if plot:
        write_plot(rates, others, plot)
    if table:
        write_csv([*rates, *others], table)
    if as_json:
        show_json([_summary(*entry, total) for entry in shown])
        return
    show_bars(rates)
    for label, recipe, own in shown:
        show(f"\n{label}: peak {recipe.schedule.peak:g}", style="bold")
        _show_phases(_phases(recipe.schedule, total))
        for curve in own:
            start = f", in force from step {curve.start_step:,}" if curve.start_step else ""
            show(f"\n{label}: {curve.title}{start}", style="bold")
            _show_phases(_phases(curve.schedule, total, curve.scale))
        for note in recipe.notes:
            show(f"note: {note}")
    for path in filter(None, (plot, table)):
        show(f"wrote {path}")


class _GroupCurve(NamedTuple):
    """A group's own learning rate, or another of its settings that follows a schedule."""

    group: int
    name: str | None
    setting: str
    schedule: Schedule
    scale: float = 1.0
    start_step: int = 0

    @property
    def title(self) -> str:
        return f"group {self.name or self.group} {self.setting}"

    def values(self, total: int) -> Floats:
        values = self.schedule.curve(total) * self.scale
        values[: self.start_step] = 0
        return values


def _group_curves(recipe: Recipe) -> list[_GroupCurve]:
    """Each group's rate where it is not the recipe's, and its scheduled settings."""
    curves = []
    for index, group in enumerate(recipe.groups):
        if isinstance(group.algorithm, Frozen):
            continue
        scale = shared_scale(group)
        if group.schedule or scale != 1 or group.start_step:
            rate = group.schedule or recipe.schedule
            curves.append(
                _GroupCurve(index, group.name, "learning_rate", rate, scale, group.start_step)
            )
        curves += [_GroupCurve(index, group.name, *x) for x in scheduled_settings(group).items()]
    return curves


def _summary(label: str, recipe: Recipe, own: list[_GroupCurve], total: int) -> dict[str, Any]:
    return {
        "recipe": label,
        "peak": recipe.schedule.peak,
        "total_steps": recipe.schedule.total_steps,
        "phases": _phases(recipe.schedule, total),
        "groups": [
            {
                "group": curve.group,
                "setting": curve.setting,
                "start_step": curve.start_step,
                "phases": _phases(curve.schedule, total, curve.scale),
            }
            for curve in own
        ],
        "notes": list(recipe.notes),
    }


def _show_phases(phases: list[dict[str, Any]]) -> None:
    rows = [
        [
            p["shape"],
            f"{p['first_step']:,} to {p['last_step']:,}",
            f"{p['first_rate']:.4g}",
            f"{p['last_rate']:.4g}",
        ]
        for p in phases[:_MOST_PHASES]
    ]
    if len(phases) > len(rows):
        rows.append([f"{len(phases) - len(rows)} more", "", "", ""])
    show_table([["phase", "steps", "from", "to"], *rows])


def _phases(schedule: Schedule, total: int, scale: float = 1.0) -> list[dict[str, Any]]:
    ends = [("values", schedule.total_steps or total)]
    if isinstance(schedule, Phased):
        ends = [(phase.shape, phase.until) for phase in schedule.phases] or [("constant", total)]
    firsts = [0, *(until for _, until in ends)]
    return [
        {
            "shape": shape,
            "first_step": first,
            "last_step": until - 1,
            "first_rate": schedule(first) * scale,
            "last_rate": schedule(until - 1) * scale,
        }
        for (shape, until), first in zip(ends, firsts, strict=False)
    ]
