"""`optx convert`."""

from pathlib import Path
from typing import Annotated

import typer

from optx.cli.outputs import Force, check_outputs
from optx.cli.recipes import Configs, Preset, RecipeFile, Settings, read_recipe
from optx.cli.terminal import show, showing_warnings
from optx.cli.user_code import LayoutOption, file_of, load_object, read_layout, read_transformation
from optx.progress import progress_bar
from optx.spec.errors import OptxError, listing, require
from optx.spec.io.files import replacing

_MODEL_HELP = (
    "MODULE:FUNCTION or FILE.py:FUNCTION. The function returns the torch model and the Flax "
    "params, or all of the Flax variables. If it returns the torch model alone, the Flax tree "
    "gets torch's module names."
)
_TX_HELP = (
    "The optimizer whose state the Orbax checkpoint holds: a recipe file, or MODULE:NAME of an "
    "Optax transformation. It is needed to read a checkpoint that optx convert did not write. "
    "For writing one, it defaults to RECIPE."
)


def command(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE", help="A torch checkpoint file, or an Orbax checkpoint folder."
        ),
    ],
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="The checkpoint to write, in the other format.")
    ],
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
            "--step", metavar="N", help="The number of updates made, if SOURCE does not record it."
        ),
    ] = None,
) -> None:
    """Convert a checkpoint from torch to Orbax, or back.

    The weights and the optimizer's state are converted, so that the run can go on in the other
    framework. One step on both sides verifies the result before it is written.
    """
    recipe = read_recipe(file, preset, configs, settings)
    if not source.exists():
        raise OptxError(f"{source}: no such file or folder")
    inputs = [source, file, *(configs or ()), *map(file_of, (model, layout, tx))]

    def check_target() -> None:
        check_outputs([target], inputs, force, folders=True)
        _refuse_other_folders(target)

    check_target()
    require("optx convert", "torch", "orbax", extra="all")
    with showing_warnings(), progress_bar() as progress:
        from optx.parity.conversion import files

        chain = None if tx is None else read_transformation(tx)
        models = files.model_pair(load_object(model), read_layout(layout), model)
        job = files.Job(recipe, models, chain, step)
        check_target()
        convert = files.orbax_to_torch if source.is_dir() else files.torch_to_orbax
        with replacing(target, folders=True) as draft:
            count, left = convert(source, draft, job, progress)
            check_target()
    show(f"wrote {target} at step {count:,}")
    if left:
        show(f"note: these stay in {source} only: {listing(left)}")


def _refuse_other_folders(target: Path) -> None:
    folder = target.resolve()
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "_METADATA").exists():
        raise OptxError(f"{target} is a folder but no checkpoint, so not even --force replaces it")
