"""`optx export`."""

from pathlib import Path
from typing import Annotated

import typer

from optx.cli.outputs import Force, check_outputs
from optx.cli.recipes import Configs, Preset, Settings, read_recipe
from optx.cli.terminal import show, show_json, showing_warnings
from optx.cli.user_code import arguments_in, blaming, run_file
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.io import documents
from optx.spec.recipe import Recipe

_SIDES = {"torch": ("model", "make_optimizer"), "optax": ("params", "tx")}
"""The names that a Python file must define for each framework."""


def command(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="RECIPE | FILE.py",
            help="A recipe file, or a Python file that defines model and make_optimizer (torch) or "
            "params and tx (Optax), as for `optx check`. Leave it out with --preset.",
        ),
    ] = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="The .json or .yaml file to write. Without it, JSON is printed.",
        ),
    ] = None,
    side: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="torch|optax",
            help="Which optimizer to read, if FILE.py defines both.",
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write a recipe file.

    The recipe comes from a preset, from another recipe file with the changes of --set, or from the
    torch optimizer or Optax transformation that a Python file defines.
    """
    inputs = [file, *(configs or ())]
    check_outputs([out], inputs, force)
    if out:
        documents.file_format(out)
    if file is not None and file.suffix == ".py":
        if preset or configs or settings:
            raise OptxError(f"--preset, --config and --set do not go with {file}: export it first")
        recipe = _read_set_up(file, side)
    elif side is not None:
        raise OptxError("--from needs a Python file that defines the set-up")
    else:
        recipe = read_recipe(file, preset, configs, settings)
    if out is None:
        show_json(recipe.to_dict())
        return
    check_outputs([out], inputs, force)
    recipe.save(out)
    show(f"wrote {out}")
    for note in recipe.notes:
        show(f"note: {note}")


def _only_side(file: Path) -> str:
    defined = run_file(file)
    sides = [side for side, names in _SIDES.items() if all(name in defined for name in names)]
    if not sides:
        raise OptxError(f"{file} must define model and make_optimizer, or params and tx")
    if len(sides) > 1:
        raise OptxError(f"{file} defines both sides: pass --from torch or --from optax")
    return sides[0]


def _read_set_up(file: Path, side: str | None) -> Recipe:
    from optx import parity
    from optx.parity.pairing.matching import pair

    side = _only_side(file) if side is None else checks.choice("--from", side, _SIDES)
    optional = ("torch_clip_norm",) if side == "torch" else ("layout", "model")
    arguments = arguments_in(file, _SIDES[side], ("total_steps", *optional))
    with showing_warnings(), blaming(str(file)):
        if side == "torch":
            return parity.recipe_from_torch(**arguments)
        # With a torch model, the recipe's rules get that model's names.
        if hasattr(model := arguments.pop("model", None), "named_parameters"):
            layout = arguments.get("layout")
            arguments["layout"] = pair(model, arguments["params"], layout, buffers=True).layout
        return parity.recipe_from_optax(**arguments)
