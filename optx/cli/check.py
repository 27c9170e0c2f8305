"""`optx check`."""

from pathlib import Path
from typing import Annotated

import typer

from optx.cli.outputs import Force, check_outputs
from optx.cli.terminal import AsJson, show, show_json
from optx.cli.user_code import arguments_in, blaming
from optx.progress import progress_bar
from optx.spec.io.files import plot_format

_REQUIRED = ("model", "make_optimizer", "params", "tx")
_OPTIONAL = ("layout", "total_steps", "torch_clip_norm", "loss", "variables")
_EXIT_STATUS = {"same": 0, "different": 1, "inconclusive": 3}


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE.py",
            help="A Python file that defines model (the torch model), make_optimizer (a function "
            "from the model to its optimizer, or to that and its scheduler), params (the JAX "
            f"parameters) and tx (the Optax transformation). It may define {', '.join(_OPTIONAL)}.",
        ),
    ],
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the report in a .png or .svg file.")
    ] = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Compare a torch optimizer with its Optax port.

    Both are run on the same gradients, and the report names the cause of each difference. If the
    file defines loss as a pair of functions, the two models and their gradients are compared too.

    The exit status is 0 if they are the same, 1 if they differ, and 3 if that is inconclusive.
    """
    if plot:
        plot_format(plot)
    check_outputs([plot], [file], force)
    with progress_bar() as progress:
        from optx import parity

        arguments = arguments_in(file, _REQUIRED, _OPTIONAL)
        # A script may well have a value or a function of its own under these names.
        if not isinstance(arguments.get("loss"), tuple | list):
            arguments = {key: x for key, x in arguments.items() if key not in ("loss", "variables")}
        with blaming(str(file)):
            report = parity.check(**arguments, progress=progress)
            text = str(report)  # This looks for the causes, which runs the file's code again.
    if as_json:
        show_json(report.to_dict())
    else:
        show(text)
    if plot:
        check_outputs([plot], [file], force)
        report.plot(plot)
    raise typer.Exit(_EXIT_STATUS[report.verdict])
