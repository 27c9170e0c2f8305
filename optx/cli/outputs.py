"""Which files a command may write: an existing one only on request, and never an input."""

import functools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from optx.spec.errors import OptxError
from optx.spec.io.files import destination

Force = Annotated[
    bool, typer.Option("--force", help="Replace an output that exists, unless it is an input.")
]

files_read: set[str] = set()
"""What Python has opened for reading since the command began, such as a config in user code."""


def check_outputs(
    outputs: Iterable[Path | None],
    inputs: Iterable[Path | None],
    force: bool,
    *,
    folders: bool = False,
) -> None:
    """Refuse the outputs that may not be written.

    A command calls this before its work, so that a refusal comes at once, and again before it
    writes: by then the user's code has read its own inputs, and a file may have appeared.

    Args:
        outputs: What the command will write. `None` stands for an option that was not given.
        inputs: What the command line names to be read. Whatever is imported or read counts too.
        force: Whether an output that exists may be replaced.
        folders: Whether an output may be a folder.
    """
    written, read = list(filter(None, outputs)), list(filter(None, inputs))
    if force:
        record_reads()
    for index, output in enumerate(written):
        _refuse_inputs(output, read)
        target = destination(output, folders=folders)
        for other in written[:index]:
            if _real(other) == target or _same(_real(other), target):
                raise OptxError(f"{other} and {output} are one file: give each output its own")
        if target.exists():
            _refuse_inputs(output, [*_imported(), *map(Path, files_read.copy())])
        if (target.exists() or output.is_symlink()) and not force:
            raise OptxError(f"{output} exists: pass --force to replace it")


def _refuse_inputs(output: Path, inputs: Sequence[Path]) -> None:
    target = _real(output)
    for path in inputs:
        if _same(target, path):
            name = "an input" if path == output else f"the input {path}"
            raise OptxError(f"{output} is {name}, so not even --force replaces it")
        if _contains(target, path) or _contains(path, target):
            raise OptxError(
                f"{output} and the input {path} lie one inside the other: write to another place"
            )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _same(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except (OSError, ValueError):
        return False


def _contains(folder: Path, path: Path) -> bool:
    return os.path.isdir(folder) and any(_same(folder, parent) for parent in _real(path).parents)


def _imported() -> list[Path]:
    files = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    return [Path(file) for file in files if isinstance(file, str) and os.path.isabs(file)]


@functools.cache
def record_reads() -> None:
    """Start to fill `files_read`. An audit hook cannot be removed, so a process gets only one."""

    def record(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, mode, _ = arguments
            if mode and "r" in mode and not isinstance(path, int):
                files_read.add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(record)
