"""The `optx` command: its subcommands, and how their errors become an exit status."""

import functools
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import optx
from optx.cli import check, convert, demo, explain, export, lr, presets
from optx.cli.outputs import files_read, record_reads
from optx.cli.terminal import show
from optx.cli.user_code import import_first
from optx.spec.errors import MissingExtra, OptxError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _version(asked: bool) -> None:
    if asked:
        show(f"optx {optx.__version__}")
        raise typer.Exit


def _reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (OptxError, MissingExtra) as error:
            show(f"error: {error}", error=True)
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            show("interrupted", error=True)
            raise typer.Exit(130) from None

    return run


@app.callback()
@_reporting_errors
def _root(
    modules: Annotated[
        list[str] | None,
        typer.Option(
            "--import",
            metavar="MODULE",
            help="A module or a Python file to run first, which registers algorithms of your own "
            "that a recipe file names. It may be repeated.",
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect optimizer recipes, and compare or convert training runs between JAX and PyTorch.

    A recipe holds a run's algorithms, weight decay, schedule and clipping. Commands read it from a
    recipe file, or from a preset, which reproduces the optimizer of a public project.

    The exit status is 0 on success, 1 if a difference was found, 2 for bad input, 3 if a check was
    inconclusive, and 130 after Ctrl-C.
    """
    files_read.clear()
    for module in modules or ():
        record_reads()
        import_first(module)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser would keep the last in silence, though recipe files and --config add up.
        if sum(arg.partition("=")[0] == "--preset" for arg in args) > 1:
            ctx.fail(
                "--preset is given more than once. To compare presets, write each to a file with "
                "`optx export`, and pass the files to `optx lr`."
            )
        return super().parse_args(ctx, args)


for _module in (demo, presets, lr, explain, export, check, convert):
    _name = _module.__name__.rpartition(".")[2]
    app.command(_name, cls=_Command)(_reporting_errors(_module.command))


def main() -> None:
    # No command needs an accelerator, and JAX would reserve most of its memory on sight. Files of
    # the user's that do need one can have it through this variable.
    platforms = filter(None, [*os.environ.get("JAX_PLATFORMS", "").split(","), "cpu"])
    os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys(platforms))
    # Orbax logs a failed write with its traceback, and then raises it, which gets our message.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    # SIGTERM then unwinds as Ctrl-C does, so that a half-written output is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="optx")
