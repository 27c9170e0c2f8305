"""The `optx` command. Its exit status is 0 for fine, 1 for a difference found, 2 for bad input,
3 for an inconclusive check and 130 after Ctrl-C.
"""

import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import optx
from optx.cli import check, convert, demo, explain, export, lr, presets
from optx.cli.output import show
from optx.spec.errors import OptxError
from optx.spec.extras import MissingExtra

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


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One optimizer recipe, the same training run in JAX and in PyTorch, and proof of it."""


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser would keep the last in silence, though recipe files and --config add up.
        if sum(arg.partition("=")[0] == "--preset" for arg in args) > 1:
            ctx.fail(
                "--preset is given more than once. To compare presets, write each to a file with "
                "`optx export`, and pass the files to `optx lr`."
            )
        return super().parse_args(ctx, args)

    # Typer would show each argument with its Python type, and in brackets that vary by version.
    def _arguments(self) -> list[Any]:
        return [p for p in self.params if p.param_type_name == "argument"]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]"] + [
            p.metavar if p.required else f"[{p.metavar}]" for p in self._arguments()
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        for title, rows in (
            ("Arguments", [(p.metavar, p.help) for p in self._arguments()]),
            ("Options", [p.get_help_record(ctx) for p in options]),
        ):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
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


for _module in (demo, presets, lr, explain, export, check, convert):
    app.command(_module.__name__.rpartition(".")[2], cls=_Command)(_reporting(_module.command))


def main() -> None:
    # No command needs an accelerator, and JAX would reserve most of its memory on sight. Files of
    # the user's that do need one can have it through this variable.
    platforms = filter(None, [*os.environ.get("JAX_PLATFORMS", "").split(","), "cpu"])
    os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys(platforms))
    if sys.argv[1:2] == ["convert"]:
        _silence_the_background()
    app(prog_name="optx")


def _silence_the_background() -> None:
    """Once Orbax has failed, each task that it left prints a traceback, up to the process's end.

    The failure itself still reaches the main thread, which reports it.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    report = sys.excepthook

    def in_the_main_thread(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        is_abandoned = str(error) == "Event loop is closed"
        if threading.current_thread() is threading.main_thread() and not is_abandoned:
            report(kind, error, trace)

    sys.excepthook = in_the_main_thread
    sys.unraisablehook = lambda _: None
    threading.excepthook = lambda _: None
