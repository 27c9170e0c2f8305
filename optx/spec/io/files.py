"""Output that appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optx.spec.errors import OptxError


@contextmanager
def replacing(path: str | os.PathLike[str], *, folders: bool = False) -> Iterator[Path]:
    """Give a place to write a file or a folder, and move it to `path` if the block succeeds.

    A folder at `path` is replaced only with `folders=True`.
    """
    target = Path(path).resolve()
    if target.is_dir() and not folders:
        raise OptxError(f"cannot write {path}: it is a folder")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".optx-") as scratch:
            draft = Path(scratch, target.name)
            yield draft
            if draft.is_file():
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            _move(draft, target)
    except OSError as error:
        raise OptxError(f"cannot write {path}: {error.strerror or error}") from None


def _move(draft: Path, target: Path) -> None:
    if not target.exists() or (draft.is_file() and target.is_file()):
        draft.replace(target)
        return
    # No rename replaces a folder, so the old one steps aside first.
    old = draft.with_name(draft.name + ".old")
    try:
        target.rename(old)
        draft.rename(target)
    finally:
        if not target.exists():
            old.rename(target)


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    """Write a Matplotlib figure as PNG or SVG, by the file's suffix."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg"):
        raise OptxError(f"{path}: the name of a plot must end in .png or .svg")
    with replacing(path) as draft:
        figure.savefig(draft, format=suffix[1:], dpi=110)
