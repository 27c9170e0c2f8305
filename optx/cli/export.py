"""`optx export`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from optx.cli.outputs import Force, guarding
from optx.cli.recipes import Configs, Preset, Settings, read_recipe
from optx.cli.terminal import show, show_json
from optx.cli.user_code import arguments_in, blaming, run_file
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.recipe import Recipe

_SIDES = {"torch": ("model", "make_optimizer"), "optax": ("params", "tx")}
"""What a check file defines for each."""


def command(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="RECIPE | FILE.py",
            help="A recipe file, or a file as for `optx check`, unless --preset is given.",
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
            help="A .json or .yaml file. Without it, JSON is printed.",
        ),
    ] = None,
    side: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="torch|optax", help="The side to read, if FILE.py defines both."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write a recipe file: from a preset, from another one, or from a torch or Optax set-up."""
    with guarding([out], [file, *(configs or ())], force) as check_outputs:
        if file is not None and file.suffix == ".py":
            if preset or configs or settings:
                raise OptxError(
                    f"--preset, --config and --set do not go with {file}: export it first"
                )
            recipe = _read_set_up(file, side)
        elif side is not None:
            raise OptxError("--from needs a Python file that defines the set-up")
        else:
            recipe = read_recipe(file, preset, configs, settings)
    if out is None:
        show_json(recipe.to_dict())
        return
    check_outputs()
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
    with blaming(str(file)), warnings.catch_warnings(record=True) as caught:
        if side == "torch":
            recipe = parity.recipe_from_torch(**arguments)
        else:
            # With a torch model, the recipe's rules get that model's names.
            if hasattr(model := arguments.pop("model", None), "named_parameters"):
                layout = arguments.get("layout")
                arguments["layout"] = pair(model, arguments["params"], layout, buffers=True).layout
            recipe = parity.recipe_from_optax(**arguments)
    for warning in caught:
        show(f"warning: {warning.message}", error=True)
    return recipe
