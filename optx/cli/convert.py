"""`optx convert`."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from optx.cli.outputs import Force, guarding
from optx.cli.recipes import Configs, Preset, RecipeFile, Settings, read_recipe
from optx.cli.terminal import show
from optx.cli.user_code import LayoutOption, file_of, named, read_layout, read_transformation
from optx.progress import progress_bar
from optx.spec.errors import OptxError, listing, require
from optx.spec.io.files import replacing

_MODEL_HELP = (
    "MODULE:FUNCTION that returns (torch model, Flax params or all its variables), "
    "or the torch model alone if the default layout fits."
)
_TX_HELP = (
    "What makes the Orbax side's state: a recipe file, or MODULE:NAME of an Optax transformation. "
    "A source that optx convert did not write needs it; for a target it defaults to the recipe."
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
    force: Force = False,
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
    if not source.exists():
        raise OptxError(f"{source}: no such file or folder")
    inputs = [source, file, *(configs or ()), *map(file_of, (model, layout, tx))]
    with (
        guarding([target], inputs, force, folders=True) as check_outputs,
        _collecting_warnings() as caught,
        progress_bar() as progress,
    ):
        _refuse_other_folders(target)
        require("optx convert", "torch", "orbax", extra="all")
        from optx.parity.conversion import files

        chain = None if tx is None else read_transformation(tx)
        models = files.model_pair(named(model), read_layout(layout), model)
        job = files.Job(recipe, models, chain, step)
        check_outputs()
        convert = files.orbax_to_torch if source.is_dir() else files.torch_to_orbax
        with replacing(target, folders=True) as draft:
            count, left = convert(source, draft, job, progress)
            check_outputs()
            _refuse_other_folders(target)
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


def _refuse_other_folders(target: Path) -> None:
    folder = target.resolve()
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "_METADATA").exists():
        raise OptxError(f"{target} is a folder but no checkpoint, so not even --force replaces it")
