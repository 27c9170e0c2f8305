"""`optx demo`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from optx.cli.outputs import Force, guarding
from optx.cli.terminal import show, show_table
from optx.demo.setup import RACE_ALGORITHMS, demo_recipe, race_recipe, read_tokens
from optx.progress import progress_bar
from optx.spec import checks, contract
from optx.spec.errors import OptxError, require
from optx.spec.recipe import Recipe

_SHORTEST_TEXT = 100
_SWEEP = (0.25, 0.5, 1.0, 2.0, 4.0)


def command(
    preset: Annotated[
        str, typer.Option(metavar="NAME", help="A source; see `optx presets`.")
    ] = "irodori",
    steps: Annotated[int, typer.Option(metavar="N", help="The run's length.")] = 150,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The text to learn, if not Python's manual."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where demo.png goes.")] = Path(
        "optx-demo"
    ),
    switch_at: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Also move the torch run to Flax at this step, with and without its state.",
        ),
    ] = None,
    race: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RECIPE",
            help=f"Race recipes instead, and write race.png. Repeat it, with recipe files or with "
            f"{', '.join(RACE_ALGORITHMS)}.",
        ),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Race each at the best of five multiples of its rates.")
    ] = False,
    force: Force = False,
) -> None:
    """Train one small language model in Flax and in torch from one recipe, and compare."""
    recipe = demo_recipe(preset, checks.integer("--steps", steps, least=1))
    if switch_at is not None:
        checks.integer("--switch-at", switch_at, least=1, most=steps - 1)
    if (race and switch_at) or (sweep and not race):
        raise OptxError("--sweep goes with --race, and --switch-at does not")
    recipes = {name: race_recipe(name, steps) for name in race or ()}
    tokens = read_tokens(text, _SHORTEST_TEXT)
    require("optx demo", "torch", "flax", extra="all")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptxError(f"cannot make the folder {out}: {error.strerror}") from None
    if recipes:
        with guarding([out / "race.png"], [text, *map(Path, recipes)], force) as check_outputs:
            _race(
                recipes, tokens, steps, _SWEEP if sweep else [1.0], out / "race.png", check_outputs
            )
        return

    picture = out / "demo.png"
    with guarding([picture], [text], force) as check_outputs, progress_bar() as progress:
        from optx.demo.picture import draw
        from optx.demo.training import train

        done = itertools.count(1)
        result = train(
            recipe, tokens, steps, switch_at, lambda: progress("training", next(done) / steps)
        )
    check_outputs()
    draw(result, f"One {preset} recipe in Flax and in torch", picture)

    rows = [["run", "first loss", "last loss", "largest gap to torch"]]
    for name in sorted(result.losses, key=len):
        losses = result.losses[name]
        gap = max(
            abs(a - b) for a, b in zip(losses[::-1], result.losses["torch"][::-1], strict=False)
        )
        rows.append(
            [name, f"{losses[0]:.4f}", f"{losses[-1]:.4f}", "" if name == "torch" else f"{gap:.1e}"]
        )
    show_table(rows)
    show(f"\nsteps whose rate differs: {result.rate_mismatches} of {steps}")
    show(
        f"largest update error, same gradients in float64: {max(result.errors):.1e} (contract: "
        f"{contract.FLOAT64:g})"
    )
    show(f"wrote {picture}")
    show(
        "the contract holds" if result.ok else "the contract is broken",
        style="green" if result.ok else "red",
    )
    raise typer.Exit(0 if result.ok else 1)


def _race(
    recipes: Mapping[str, Recipe],
    tokens: NDArray[np.int32],
    steps: int,
    factors: Sequence[float],
    picture: Path,
    check_outputs: Callable[[], None],
) -> None:
    from optx.demo.picture import draw_race
    from optx.demo.race import Run, best_run, dtype_of

    runs: dict[str, Run] = {}
    rows = [["recipe", "weights", "peak rate", "held-out loss"]]
    with progress_bar() as progress:
        for name, recipe in recipes.items():
            progress("racing", len(runs) / len(recipes))
            run = runs[name] = best_run(recipe, tokens, steps, factors)
            peak = run.factor * recipe.schedule.peak
            rows.append([name, dtype_of(recipe), f"{peak:g}", f"{run.held_out:.4f}"])
    check_outputs()
    draw_race(runs, picture)
    show_table(rows)
    show(f"\nwrote {picture}")
