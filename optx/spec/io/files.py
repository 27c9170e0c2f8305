"""Output that appears whole or not at all."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optx.spec.errors import OptxError


def destination(path: str | os.PathLike[str], *, folders: bool = False) -> Path:
    """Where `path` leads once links are followed. A place that cannot be written is refused."""
    target = Path(os.path.realpath(path))
    with _writing(path):
        target.parent.stat()
        old = _status(target)
    if old and stat.S_ISDIR(old.st_mode):
        if not folders:
            raise OptxError(f"cannot write {path}: it is a folder")
    elif old and not stat.S_ISREG(old.st_mode):
        raise OptxError(f"cannot write {path}: it is not a regular file")
    if not os.access(target.parent, os.W_OK):
        raise OptxError(f"cannot write {path}: there is no permission to write in its folder")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str], *, folders: bool = False) -> Iterator[Path]:
    """Give a place to write a file or a folder, and move it to `path` if the block succeeds.

    That place is in a folder that only its owner can enter. The result takes the permissions of
    what it replaces. A folder at `path` is replaced only with `folders=True`.
    """
    target = destination(path, folders=folders)
    with _writing(path), tempfile.TemporaryDirectory(dir=target.parent, prefix=".optx-") as scratch:
        draft = Path(scratch, target.name)
        if target.exists() and not folders:
            draft.touch(mode=0o600)
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        if old := _status(target):
            _keep_permissions(draft, old)
        _move(draft, target)


@contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptxError(f"cannot write {path}: {error.strerror or error}") from None


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _keep_permissions(draft: Path, old: os.stat_result) -> None:
    if sys.platform != "win32":
        # The mode says what the owner and the group may do. Not every user may set those two.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    if draft.is_dir() != stat.S_ISDIR(old.st_mode):  # Who could read the one can read the other.
        mode = mode | (mode & 0o444) >> 2 if draft.is_dir() else mode & 0o666
    if mode != stat.S_IMODE(draft.stat().st_mode):  # A file system without modes refuses chmod.
        draft.chmod(mode)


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


def plot_format(path: str | os.PathLike[str]) -> str:
    """`png` or `svg`, by the file's suffix."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg"):
        raise OptxError(f"{path}: the name of a plot must end in .png or .svg")
    return suffix[1:]


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    """Write a Matplotlib figure as PNG or SVG, by the file's suffix."""
    kind = plot_format(path)
    with replacing(path) as draft:
        figure.savefig(draft, format=kind, dpi=110)
