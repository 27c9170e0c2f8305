"""`optx demo`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from optx.cli.outputs import Force, check_outputs
from optx.cli.terminal import show, show_table
from optx.demo.setup import RACE_ALGORITHMS, demo_recipe, race_recipe, read_tokens
from optx.progress import progress_bar
from optx.spec import checks, contract
from optx.spec.errors import OptxError, require
from optx.spec.recipe import Recipe

if TYPE_CHECKING:
    from optx.demo.race import Run
    from optx.demo.training import Result

_SHORTEST_TEXT = 100
_DEFAULT_PRESET = "irodori"
_SWEEP = (0.25, 0.5, 1.0, 2.0, 4.0)


def command(
    preset: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The public project whose optimizer to train with; see `optx presets`. The "
            "default has Muon for the matrices and AdamW for the rest.",
        ),
    ] = _DEFAULT_PRESET,
    steps: Annotated[int, typer.Option(metavar="N", help="The number of training steps.")] = 150,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The text to train on, in place of Python's manual."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the picture.")] = Path(
        "optx-demo"
    ),
    switch_at: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Also move the torch run to Flax at this step, once with the optimizer's state "
            "and once without.",
        ),
    ] = None,
    race: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RECIPE",
            help="Compare recipes instead of frameworks, and write race.png. Give it once for each "
            f"recipe: a recipe file, or one of {', '.join(RACE_ALGORITHMS)}.",
        ),
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep", help="With --race, try five learning rates for each and keep the best."
        ),
    ] = False,
    force: Force = False,
) -> None:
    """Train a small transformer in both frameworks.

    Flax and torch start from the same weights, and follow one recipe. The losses, the learning
    rates and the updates are compared, and drawn in demo.png.
    """
    if race and preset != _DEFAULT_PRESET:
        raise OptxError("--preset does not go with --race, which names its own recipes")
    recipe = demo_recipe(preset, checks.integer("--steps", steps, least=1))
    if switch_at is not None:
        checks.integer("--switch-at", switch_at, least=1, most=steps - 1)
    if race and switch_at:
        raise OptxError("--switch-at does not go with --race, which trains in Flax only")
    if sweep and not race:
        raise OptxError("--sweep needs --race")
    recipes = {name: race_recipe(name, steps) for name in race or ()}
    tokens = read_tokens(text, _SHORTEST_TEXT)
    require("optx demo", "torch", "flax", extra="all")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptxError(f"cannot make the folder {out}: {error.strerror}") from None
    picture, inputs = out / ("race.png" if race else "demo.png"), [text, *map(Path, recipes)]
    check_outputs([picture], inputs, force)
    from optx.demo.picture import draw, draw_race
    from optx.demo.training import train

    if race:
        runs = _race(recipes, tokens, steps, _SWEEP if sweep else [1.0])
        check_outputs([picture], inputs, force)
        draw_race(runs, picture)
        show(f"\nwrote {picture}")
        return

    algorithms = " and ".join(type(group.algorithm).__name__ for group in recipe.groups)
    title = f"One recipe in Flax and in torch: {algorithms}, from the {preset} preset"
    with progress_bar() as progress:
        result = train(recipe, tokens, steps, switch_at, progress)
    check_outputs([picture], inputs, force)
    draw(result, title, picture)
    show(f"{title}\n", style="bold")
    _show_result(result)
    show(f"wrote {picture}")
    raise typer.Exit(0 if result.ok else 1)


def _show_result(result: "Result") -> None:
    rows = [["run", "first loss", "last loss", "largest gap to torch"]]
    for name in sorted(result.losses, key=len):
        losses = result.losses[name]
        gap = np.abs(np.subtract(losses, result.losses["torch"][-len(losses) :])).max()
        shown_gap = "" if name == "torch" else f"{gap:.1e}"
        rows.append([name, f"{losses[0]:.4f}", f"{losses[-1]:.4f}", shown_gap])
    show_table(rows)
    show(f"\nsteps whose rate differs: {result.rate_mismatches} of {len(result.errors)}")
    show(
        "largest relative error of the updates, from the same gradients in float64: "
        f"{max(result.errors):.1e} (tolerance: {contract.FLOAT64:g})"
    )
    if result.ok:
        show("Flax and torch make the same updates", style="green")
    else:
        show("Flax and torch do not agree", style="red")


def _race(
    recipes: Mapping[str, Recipe], tokens: NDArray[np.int32], steps: int, factors: Sequence[float]
) -> dict[str, "Run"]:
    """Train with each recipe at the best of these multiples of its rates, and show the table."""
    from optx.demo.race import best_run, dtype_of

    runs: dict[str, Run] = {}
    rows = [["recipe", "weights", "peak rate", "held-out loss"]]
    with progress_bar() as progress:
        for name, recipe in recipes.items():
            progress("racing", len(runs) / len(recipes))
            run = runs[name] = best_run(recipe, tokens, steps, factors)
            peak = run.factor * recipe.schedule.peak
            rows.append([name, dtype_of(recipe), f"{peak:g}", f"{run.held_out:.4f}"])
    show_table(rows)
    return runs
