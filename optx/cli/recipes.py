"""How every command takes a recipe: a recipe file, or a preset with its configs and settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from optx import presets
from optx.spec.errors import OptxError
from optx.spec.io import documents, recipe_format
from optx.spec.recipe import Recipe

RecipeFile = Annotated[
    Path | None, typer.Argument(metavar="RECIPE", help="A recipe file, unless --preset is given.")
]
Preset = Annotated[str | None, typer.Option(metavar="NAME", help="A source; see `optx presets`.")]
Configs = Annotated[
    list[Path] | None,
    typer.Option(
        "--config", metavar="FILE", help="The source's config file. Repeat it; later ones win."
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="A keyword of the preset, such as optimizer.lr=3e-4; without one, a setting of the "
        "file, such as schedule.total_steps=60000.",
    ),
]


def read_recipes(
    files: Sequence[Path],
    preset: str | None,
    configs: Sequence[Path] | None,
    settings: Sequence[str] | None,
) -> list[tuple[str, Recipe]]:
    """Each recipe with a label for it."""
    if preset is None and configs:
        raise OptxError("--config needs --preset")
    if preset is None and not files:
        raise OptxError("give a recipe file, or --preset NAME")
    overrides = dict(map(_setting, settings or ()))
    changes = overrides if preset is None else {}
    recipes = [(str(path), recipe_format.load(path, changes)) for path in files]
    if preset is not None:
        recipes.append((preset, presets.load(preset, *(configs or ()), **overrides)))
    return recipes


def read_recipe(
    file: Path | None,
    preset: str | None,
    configs: Sequence[Path] | None,
    settings: Sequence[str] | None,
) -> Recipe:
    if file is not None and preset is not None:
        raise OptxError("give a recipe file or --preset, not both")
    return read_recipes([file] if file else [], preset, configs, settings)[0][1]


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip() or not value.strip():
        raise OptxError(f"--set takes KEY=VALUE, got {text!r}")
    try:
        return key.strip(), documents.parse(value)
    except OptxError as error:
        raise OptxError(f"--set {key}: {error}") from None
