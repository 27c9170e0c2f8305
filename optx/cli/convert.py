"""`optx convert`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from optx.cli.output import show
from optx.cli.recipes import Configs, Preset, RecipeFile, Settings, read_recipe
from optx.cli.user_code import LayoutOption, named, read_layout
from optx.progress import progress_bar
from optx.spec.errors import OptxError, listing
from optx.spec.extras import require
from optx.spec.io.files import replacing

_MODEL_HELP = (
    "MODULE:FUNCTION that returns (torch model, Flax params), "
    "or the torch model alone if the default layout fits."
)


def command(
    source: Annotated[
        Path, typer.Argument(help="A torch checkpoint file, or an Orbax checkpoint folder.")
    ],
    target: Annotated[Path, typer.Argument(help="The other kind, to write.")],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)],
    file: RecipeFile = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    layout: LayoutOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the target if it exists.")
    ] = False,
) -> None:
    """Carry weights and optimizer state from torch to Orbax, or back."""
    recipe = read_recipe(file, preset, configs, settings)
    _check_paths(source, target, force)
    require("optx convert", "torch", "orbax", extra="all")
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # So that drafts are removed.
    with progress_bar() as progress:
        from optx.parity.conversion import files

        twins = files.twins(named(model), read_layout(layout), model)
        convert = files.orbax_to_torch if source.is_dir() else files.torch_to_orbax
        with replacing(target, folders=True) as draft:
            step, left = convert(source, draft, recipe, twins, progress)
            _check_paths(source, target, force)
    show(f"wrote {target} at step {step:,}")
    if left:
        show(f"note: these stay in {source} only: {listing(left)}")


def _check_paths(source: Path, target: Path, force: bool) -> None:
    if not source.exists():
        raise OptxError(f"{source}: no such file or folder")
    if source.resolve().is_relative_to(target.resolve()) or target.resolve().is_relative_to(
        source.resolve()
    ):
        raise OptxError(f"{target} and {source} must lie apart, so that the source stays whole")
    if (target.exists() or target.is_symlink()) and not force:
        raise OptxError(f"{target} exists: pass --force to replace it")
    if target.is_dir() and any(target.iterdir()) and not (target / "_METADATA").exists():
        raise OptxError(f"{target} is a folder but no checkpoint, so not even --force replaces it")
