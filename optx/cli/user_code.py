"""Run the Python that a user names on the command line."""

import contextlib
import functools
import importlib
import runpy
import sys
import traceback
import types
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
        help="How the Flax parameters map to torch's, as for scanned layers: MODULE:NAME of an "
        "optx.Layout, or a YAML or JSON file with its arguments.",
    ),
]


@contextlib.contextmanager
def blaming(spec: str) -> Iterator[None]:
    """Turn what the block raises into one message, and keep its prints out of `--json`.

    Args:
        spec: What the block runs or reads, as the command line names it. If that is `file.py`,
            `file.py:name` or `module:name`, the message gives the line in it that failed.
    """
    place = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    module = Path(place).stem if place.endswith(".py") else place
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (OptxError, MissingExtra):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
        where = f" on line {lines[-1]}" if lines else ""
        kind = type(error).__name__
        raise OptxError(f"{spec} raised {kind}{where}: {first_line(error)}") from None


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


def run_module(module: str) -> dict[str, Any]:
    """What a module defines. It is either a Python file, or a name that can be imported."""
    if module.endswith(".py"):
        return run_file(Path(module))
    sys.path.insert(0, str(Path.cwd()))
    return vars(importlib.import_module(module))


def import_first(module: str) -> None:
    """Run the value of `--import`, so that user code which imports it too does not run it again."""
    with blaming(module):
        namespace = run_module(module)
    vars(loaded := types.ModuleType(namespace["__name__"])).update(namespace)
    sys.modules.setdefault(loaded.__name__, loaded)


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


def load_object(spec: str, *, shapes_only: bool = False) -> Any:
    """The value of `module:name` or `file.py:name`. A function is called for its result.

    With `shapes_only`, the function allocates no weights, if it can be run like that.
    """
    module, _, name = spec.rpartition(":")
    if not module or not name.isidentifier():
        raise OptxError(f"{spec}: no such file, and not of the form MODULE:NAME")
    with blaming(spec):
        namespace = run_module(module)
        if name not in namespace:
            raise OptxError(f"{module} does not define {name}")
        value = namespace[name]
        is_model = hasattr(value, "named_parameters") and not isinstance(value, type)
        if is_model or not callable(value):
            return value
        return _without_weights(value) if shapes_only else value()


def _is_document(spec: str) -> bool:
    return Path(spec).suffix.lower() in (".json", ".yaml", ".yml")


def file_of(spec: str | None) -> Path | None:
    """The file that an option names: a JSON or YAML file, or the first part of `file.py:name`."""
    if spec is None:
        return None
    if _is_document(spec):
        return Path(spec)
    module = spec.rpartition(":")[0]
    return Path(module) if module.endswith(".py") else None


def read_layout(spec: str | None) -> Layout | None:
    """The value of `--layout`."""
    if spec is None:
        return None
    if not _is_document(spec):
        return check_layout(load_object(spec))
    data = documents.read(spec)
    try:
        checks.keywords("a layout", data, PARTS)
        return Layout(**data)
    except OptxError as error:
        raise OptxError(f"{spec}: {error}") from None


def read_transformation(spec: str) -> Any:
    """The value of `--tx`: a recipe or an Optax transformation."""
    value = Recipe.load(spec) if _is_document(spec) else load_object(spec)
    if not isinstance(value, Recipe):
        checks.transformation("--tx", value)
    return value
