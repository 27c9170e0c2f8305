"""Read and write Orbax checkpoint folders."""

import os
import re
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from optx.spec.errors import OptxError, first_line
from optx.transforms import saved_trees
from optx.transforms.saved_trees import Path as TreePath
from optx.transforms.saved_trees import plain

_POLLING_SECONDS = 0.5


class Checkpoint:
    """A folder that is open for reading.

    Attributes:
        arrays: The shape and dtype of everything in it, by path.
    """

    def __init__(self, source: Path) -> None:
        self.source = source
        folders = [f for f in (source, source / "default") if (f / "_METADATA").exists()]
        if not folders:
            raise OptxError(
                f"{source}: it is not an Orbax checkpoint; of a manager's, give one step's folder"
            )
        self._folder, self._checkpointer = folders[0].resolve(), ocp.PyTreeCheckpointer()
        with self._blaming_damage():
            self._tree = self._checkpointer.metadata(self._folder).item_metadata.tree
        self.arrays = saved_trees.by_path(self._tree)

    def restore(self, paths: Collection[TreePath]) -> dict[TreePath, Any]:
        """These arrays alone, on the CPU and in their own dtypes."""
        cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        item = jax.tree.map_with_path(
            lambda path, _: 0 if plain(path) in paths else ocp.PLACEHOLDER, self._tree
        )
        arguments = jax.tree.map(lambda _: ocp.ArrayRestoreArgs(sharding=cpu), item)
        with self._blaming_damage():
            request = ocp.args.PyTreeRestore(item, restore_args=arguments)
            restored = self._checkpointer.restore(self._folder, request)
        return {path: x for path, x in saved_trees.by_path(restored).items() if path in paths}

    @contextmanager
    def _blaming_damage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            *_, cause = _causes(error)
            text = first_line(cause).partition(" [")[0]  # TensorStore appends its whole request.
            raise OptxError(f"{self.source}: it is damaged or cut off: {text}") from None


def write(target: Path, tree: Any) -> None:
    """An `OSError` says why it failed."""
    with _uninterrupted():
        try:
            ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(target, tree)
        except Exception as error:
            _wait_for_writes(target.parent)
            raise _as_os_error(error) from None


def _as_os_error(error: Exception) -> OSError:
    for cause in _causes(error):
        if isinstance(cause, OSError):
            return cause
        if code := re.search(r"(?:OS error |os_error_code=')(\d+)", str(cause)):
            return OSError(int(code[1]), os.strerror(int(code[1])))
    return OSError(first_line(error) or type(error).__name__)


def _wait_for_writes(folder: Path) -> None:
    """Orbax gives up at the first failure, but the writes that it has begun go on."""
    seen = None
    while seen != (now := _sizes(folder)):
        seen = now
        time.sleep(_POLLING_SECONDS)


def _sizes(folder: Path) -> dict[Path, int]:
    sizes = {}
    for root, _, names in os.walk(folder):
        for path in (Path(root, name) for name in names):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
    return sizes


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold signals back: TensorStore's threads would go on writing into a removed folder."""
    is_main = threading.current_thread() is threading.main_thread()
    held: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if is_main else ())
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
