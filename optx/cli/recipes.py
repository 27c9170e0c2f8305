"""How every command takes a recipe: a recipe file, or a preset with its configs and settings."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from optx import presets
from optx.presets._projects import PROJECTS
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.io import documents, recipe_format
from optx.spec.recipe import Recipe

RecipeFile = Annotated[
    Path | None, typer.Argument(metavar="RECIPE", help="A recipe file, unless --preset is given.")
]
Preset = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Take the recipe of a public project; see `optx presets`."),
]
Configs = Annotated[
    list[Path] | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="A config file of the preset's project. If there are several, later ones win.",
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting of the recipe file, such as groups.0.weight_decay=0. With --preset, "
        "give one of the preset's keywords, such as steps=10000. It may be repeated.",
    ),
]


def read_recipes(
    files: Sequence[Path],
    preset: str | None,
    configs: Sequence[Path] | None,
    settings: Sequence[str] | None,
) -> list[tuple[str, Recipe]]:
    """The recipes that the command line names, each with its file's or its preset's name."""
    if preset is None and configs:
        raise OptxError("--config needs --preset")
    if preset is None and not files:
        raise OptxError("give a recipe file, or --preset NAME")
    overrides = dict(map(_setting, settings or ()))
    changes = overrides if preset is None else {}
    recipes = [(str(path), recipe_format.load(path, changes)) for path in files]
    if preset is not None:
        if not configs:
            _require_keywords(preset, overrides)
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


def _require_keywords(preset: str, overrides: Collection[str]) -> None:
    project = PROJECTS[checks.choice("preset", preset, PROJECTS)]
    given = {key.partition(".")[0] for key in overrides}
    checks.keywords(preset, given, project.keywords)
    if missing := [key for key in project.keywords if key not in {*project.defaults, *given}]:
        options = " ".join(f"--set {key}=VALUE" for key in missing)
        raise OptxError(
            f"{preset} needs {', '.join(missing)}: pass {options}, or the project's config file "
            "with --config"
        )


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip() or not value.strip():
        raise OptxError(f"--set takes KEY=VALUE, got {text!r}")
    try:
        return key.strip(), documents.parse(value)
    except OptxError as error:
        raise OptxError(f"--set {key}: {error}") from None
