"""Run the Python that a user names on the command line."""

import contextlib
import functools
import importlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from optx.spec import checks
from optx.spec.errors import MissingExtra, OptxError, first_line
from optx.spec.io import documents
from optx.spec.layout import PARTS, Layout, check_layout
from optx.spec.recipe import Recipe

LayoutOption = Annotated[
    str | None,
    typer.Option(
        "--layout",
        metavar="LAYOUT",
        help="MODULE:NAME of an optx.Layout, or a YAML or JSON file with its parts.",
    ),
]


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Turn what the block raises into one message, and keep its prints out of `--json`."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (OptxError, MissingExtra):
        raise
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).stem in source
        ]
        line = f" on line {frames[-1].lineno}" if frames else ""
        kind = type(error).__name__
        raise OptxError(f"{source} raised {kind}{line}: {first_line(error)}") from None


@functools.cache
def _run(path: Path) -> dict[str, Any]:
    sys.path.insert(0, str(path.parent))
    return runpy.run_path(str(path), run_name=path.stem)


def run_file(path: Path) -> dict[str, Any]:
    """What a Python file defines."""
    if not path.is_file():
        raise OptxError(f"{path}: no such file")
    with blaming(str(path)):
        return _run(path.resolve())


def arguments_in(path: Path, required: Sequence[str], optional: Sequence[str]) -> dict[str, Any]:
    """The values of these names in a Python file."""
    defined = run_file(path)
    if missing := [name for name in required if name not in defined]:
        raise OptxError(f"{path} must define {', '.join(missing)}")
    return {name: defined[name] for name in (*required, *optional) if name in defined}


def _without_weights(function: Callable[[], Any]) -> Any:
    """Its result as shapes alone, where the function allows that."""
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.device("meta"))
        if jax := sys.modules.get("jax"):
            with contextlib.suppress(TypeError):  # It returns something else than arrays.
                return jax.eval_shape(function)
        return function()
    return function()


def named(spec: str, *, shapes_only: bool = False) -> Any:
    """The value of `module:name` or `file.py:name`. A function is called for its result."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise OptxError(f"{spec}: no such file, and not of the form MODULE:NAME")
    with blaming(spec):
        if source.endswith(".py"):
            namespace = run_file(Path(source))
        else:
            sys.path.insert(0, str(Path.cwd()))
            namespace = vars(importlib.import_module(source))
        if name not in namespace:
            raise OptxError(f"{source} does not define {name}")
        value = namespace[name]
        is_model = hasattr(value, "named_parameters") and not isinstance(value, type)
        if is_model or not callable(value):
            return value
        return _without_weights(value) if shapes_only else value()


def _is_document(spec: str) -> bool:
    return Path(spec).suffix.lower() in (".json", ".yaml", ".yml")


def file_of(spec: str | None) -> Path | None:
    """The file in `file.py:name`, or a document. A module's is known once it is imported."""
    if spec is None:
        return None
    source = spec.rpartition(":")[0]
    return Path(spec) if _is_document(spec) else Path(source) if source.endswith(".py") else None


def read_layout(spec: str | None) -> Layout | None:
    if spec is None:
        return None
    if not _is_document(spec):
        return check_layout(named(spec))
    data = documents.read(spec)
    try:
        checks.keywords("a layout", data, PARTS)
        return Layout(**data)
    except OptxError as error:
        raise OptxError(f"{spec}: {error}") from None


def read_transformation(spec: str) -> Any:
    """The value of `--tx`: a recipe or an Optax transformation."""
    value = Recipe.load(spec) if _is_document(spec) else named(spec)
    if not isinstance(value, Recipe):
        checks.transformation("--tx", value)
    return value
