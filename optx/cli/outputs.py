"""Which files a command may write: an existing one only on request, and never an input."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from optx.spec.errors import OptxError
from optx.spec.io.files import destination

Force = Annotated[
    bool, typer.Option("--force", help="Replace an output that exists, unless it is an input.")
]

_records: list[set[str]] = []
"""The files that Python has opened for reading, for each `guarding` block that is running."""


@contextmanager
def guarding(
    outputs: Iterable[Path | None],
    inputs: Iterable[Path | None],
    force: bool,
    *,
    folders: bool = False,
) -> Iterator[Callable[[], None]]:
    """Refuse the outputs that may not be written, and give a function that checks them again.

    Call it after the user's code has run, and after slow work. What that code has read or imported
    then counts as an input too, and a file that has appeared meanwhile is kept.
    """
    written, named = list(filter(None, outputs)), list(filter(None, inputs))
    opened: set[str] = set()

    def check() -> None:
        for index, output in enumerate(written):
            _refuse_inputs(output, named)
            target = destination(output, folders=folders)
            for other in written[:index]:
                if _real(other) == target or _same(_real(other), target):
                    raise OptxError(f"{other} and {output} are one file: give each output its own")
            if target.exists():
                _refuse_inputs(output, [Path(name) for name in (*opened.copy(), *_imported())])
            if (target.exists() or output.is_symlink()) and not force:
                raise OptxError(f"{output} exists: pass --force to replace it")

    check()
    if force:
        _listen()
    _records.append(opened)
    try:
        yield check
    finally:
        _records.pop()


def _refuse_inputs(output: Path, inputs: Sequence[Path]) -> None:
    target = _real(output)
    for path in inputs:
        if _same(target, path):
            name = "an input" if path == output else f"the input {path}"
            raise OptxError(f"{output} is {name}, so not even --force replaces it")
        if _contains(target, path) or _contains(path, target):
            raise OptxError(f"{output} and {path} must lie apart, so that the input stays whole")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _same(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except (OSError, ValueError):
        return False


def _contains(folder: Path, path: Path) -> bool:
    return os.path.isdir(folder) and any(_same(folder, parent) for parent in _real(path).parents)


def _imported() -> list[str]:
    files = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str) and os.path.isabs(file)]


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for the whole process."""

    def record(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _records:
            path, mode, _ = arguments
            if mode and "r" in mode and not isinstance(path, int):
                _records[-1].add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(record)
