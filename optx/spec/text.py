"""Plain-text output."""

import io
from collections.abc import Sequence

from rich.box import Box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_RULE_UNDER_THE_HEADER = Box("    \n    \n -  \n" + "    \n" * 5, ascii=True)
_WIDER_THAN_ANY_ROW = 1 << 20


def printable(text: str) -> str:
    """`text` with control characters escaped, since names come from users' files."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def rich_table(rows: Sequence[Sequence[RenderableType]]) -> Table:
    """A table for Rich to print. The first row is the header, and no string is read as markup."""
    header, *body = ([Text(printable(x)) if isinstance(x, str) else x for x in row] for row in rows)
    grid = Table(box=_RULE_UNDER_THE_HEADER, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in header:
        grid.add_column(title, overflow="fold")
    for row in body:
        grid.add_row(*row)
    return grid


def table(rows: Sequence[Sequence[str]]) -> str:
    """The same table as plain text."""
    file = io.StringIO()
    console = Console(file=file, width=_WIDER_THAN_ANY_ROW, color_system=None, force_jupyter=False)
    console.print(rich_table(rows))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def byte_size(count: float) -> str:
    """Such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def counted(count: int, noun: str) -> str:
    """Such as `1 tensor` or `2,000 tensors`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
