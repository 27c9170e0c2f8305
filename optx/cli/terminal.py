"""Terminal output. Names come from users' files, so everything prints as text, never as markup."""

import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from optx.spec.text import printable, rich_table

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def _console(*, error: bool = False) -> Console:
    console = Console(stderr=error, markup=False, emoji=False, highlight=False)
    if hasattr(console.file, "reconfigure"):
        console.file.reconfigure(errors="replace")  # A terminal may lack η or ×.
    if not console.is_terminal:
        console.width = 400  # Lines in a pipe stay whole, for grep.
    return console


def show(text: str, *, error: bool = False, style: str = "") -> None:
    _console(error=error).print(Text(printable(text), style), soft_wrap=True)


def show_json(data: Any) -> None:
    sys.stdout.write(json.dumps(data, indent=2) + "\n")


def show_table(rows: Sequence[Sequence[RenderableType]]) -> None:
    """The first row is the header."""
    _console().print(rich_table(rows))


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Show each of the block's warnings once, after it has succeeded, and without source code."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        show(f"warning: {message}", error=True)
