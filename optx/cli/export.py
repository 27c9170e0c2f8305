"""`optx export`."""

from pathlib import Path
from typing import Annotated

import typer

from optx.cli.output import show, show_json
from optx.cli.recipes import Configs, Preset, RecipeFile, Settings, read_recipe


def command(
    file: RecipeFile = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="A .json or .yaml file. Without it, JSON is printed."),
    ] = None,
) -> None:
    """Write a recipe file."""
    recipe = read_recipe(file, preset, configs, settings)
    if out is None:
        show_json(recipe.to_dict())
        return
    recipe.save(out)
    show(f"wrote {out}")
    for note in recipe.notes:
        show(f"note: {note}")
