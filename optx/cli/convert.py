"""`optx convert`."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from optx.cli.output import show
from optx.cli.recipes import Configs, Preset, RecipeFile, Settings, read_recipe
from optx.cli.user_code import LayoutOption, named, read_layout
from optx.progress import progress_bar
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.extras import require
from optx.spec.io.files import replacing

_MODEL_HELP = (
    "MODULE:FUNCTION that returns (torch model, Flax params or all its variables), "
    "or the torch model alone if the default layout fits."
)
_TX_HELP = (
    "MODULE:NAME of the Optax transformation whose state the Orbax side holds, "
    "if that is not optx.build of the recipe."
)


def command(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE", help="A torch checkpoint file, or an Orbax checkpoint folder."
        ),
    ],
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="The other kind, to write.")],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)],
    file: RecipeFile = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    layout: LayoutOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the target if it exists.")
    ] = False,
    tx: Annotated[str | None, typer.Option("--tx", metavar="TX", help=_TX_HELP)] = None,
    step: Annotated[
        int | None,
        typer.Option(
            "--step", metavar="N", help="The number of updates made, if the source has no count."
        ),
    ] = None,
) -> None:
    """Carry weights and optimizer state from torch to Orbax, or back."""
    recipe = read_recipe(file, preset, configs, settings)
    _check_paths(source, target, force)
    require("optx convert", "torch", "orbax", extra="all")
    with _collecting_warnings() as caught, progress_bar() as progress:
        from optx.parity.conversion import files
        from optx.parity.conversion.twins import twins

        chain = None if tx is None else named(tx)
        if tx is not None:
            checks.transformation("--tx", chain)
        job = files.Job(recipe, twins(named(model), read_layout(layout), model), chain, step)
        convert = files.orbax_to_torch if source.is_dir() else files.torch_to_orbax
        with replacing(target, folders=True) as draft:
            count, left = convert(source, draft, job, progress)
            _check_paths(source, target, force)
    show(f"wrote {target} at step {count:,}")
    if left:
        show(f"note: these stay in {source} only: {listing(left)}")
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        show(f"warning: {message}", error=True)


@contextmanager
def _collecting_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Collect warnings. SIGTERM unwinds as Ctrl-C does, so that drafts are removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield caught
    finally:
        signal.signal(signal.SIGTERM, before)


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
