"""Read and write torch checkpoint files and Orbax checkpoint folders."""

import os
import pickle
import re
import signal
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import torch

from optx.parity.conversion.checkpoints import unwrapped_weights
from optx.spec.errors import OptxError, first_line, listing
from optx.transforms import saved_trees
from optx.transforms.saved_trees import Path as TreePath
from optx_torch.model import describe

_KEYS = {
    "model": ("model", "model_state_dict", "state_dict"),
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizers", "optimizer_states"),
    "scheduler": (
        *("scheduler", "scheduler_state_dict", "lr_scheduler"),
        *("schedulers", "lr_schedulers"),
    ),
}
_POLLING_SECONDS = 0.5


def read_torch(source: Path) -> tuple[dict[str, Any], list[str]]:
    """The saved model, optimizer and scheduler, and the checkpoint's other keys."""
    try:
        saved = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise OptxError(
            f"{source}: it is not a torch checkpoint of tensors and plain values alone, "
            "and nothing else is unpickled"
        ) from None
    except Exception as error:
        raise OptxError(
            f"{source}: it is not a readable torch checkpoint (is it cut off?): "
            f"{first_line(error) or type(error).__name__}"
        ) from None
    saved = saved if isinstance(saved, Mapping) else {}
    if isinstance(saved.get("state"), Mapping) and "optimizers" in saved["state"]:  # Composer
        saved = saved["state"]
    found = {part: next((k for k in keys if k in saved), None) for part, keys in _KEYS.items()}
    if not found["model"] or not found["optimizer"]:
        raise OptxError(
            f"{source}: it needs the keys 'model' and 'optimizer', "
            f"and has {listing(map(str, saved)) or 'none'}"
        )
    parts = {part: saved[key] if key else None for part, key in found.items()}
    weights, scheduler = parts["model"], parts["scheduler"]
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise OptxError(f"{source}: its {found['model']!r} is not a model's state_dict")
    if isinstance(scheduler, Mapping) and all(isinstance(x, Mapping) for x in scheduler.values()):
        parts["scheduler"] = list(scheduler.values())
    return parts, [str(key) for key in saved if key not in found.values()]


def load_weights(
    model: torch.nn.Module,
    buffers: Mapping[str, torch.Tensor],
    saved: Mapping[str, Any],
    source: Path,
) -> tuple[list[str], list[str]]:
    """Load the parameters and these buffers. Returns the keys left, and the buffers not found."""
    wanted = {(t.name, *t.aliases): p for p, t in describe(model).items()}
    weights = unwrapped_weights(saved, [names[0] for names in wanted])
    absent = [name for name in buffers if name not in weights]
    wanted |= {(name,): x for name, x in buffers.items() if name in weights}
    for names, p in wanted.items():
        held = [weights.pop(name) for name in names if name in weights]
        got = _form(held[0]) if held else "nothing"
        if got != _form(p):
            raise OptxError(
                f"{source}: the model's {names[0]} is {_form(p)}, and the checkpoint has {got}"
            )
        p.detach().copy_(held[0])
    return list(weights), absent


def _form(x: Any) -> str:
    return f"{x.dtype} {tuple(x.shape)}" if torch.is_tensor(x) else f"a {type(x).__name__}"


def write_torch(
    target: Path, model: torch.nn.Module, optimizer: Any, scheduler: Any, without: Collection[str]
) -> None:
    """Save the three state dicts, `without` the model's buffers of these names."""
    saved = {
        "model": {name: x for name, x in model.state_dict().items() if name not in without},
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    # Through a Python file, since torch's own writer does not say why a write failed.
    with target.open("wb") as file:
        try:
            torch.save(saved, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
                raise error.__context__ from None
            raise


@dataclass(frozen=True)
class OrbaxFolder:
    """What an Orbax checkpoint's metadata says.

    Attributes:
        source: The path as the user gave it.
        folder: The folder of the arrays, which a manager keeps inside its step's.
        tree: The shape and dtype of everything in it.
    """

    source: Path
    folder: Path
    tree: Any


def open_orbax(source: Path) -> OrbaxFolder:
    """Read a checkpoint's metadata, and none of its arrays."""
    folders = [f.resolve() for f in (source, source / "default") if (f / "_METADATA").exists()]
    if not folders:
        raise OptxError(
            f"{source}: it is not an Orbax checkpoint; of a manager's, give one step's folder"
        )
    with _blaming_damage(source):
        tree = ocp.PyTreeCheckpointer().metadata(folders[0]).item_metadata.tree
    return OrbaxFolder(source, folders[0], tree)


def read_orbax(checkpoint: OrbaxFolder, paths: Collection[TreePath]) -> dict[TreePath, Any]:
    """These arrays alone, on the CPU and in their own dtypes."""
    cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
    item = jax.tree.map_with_path(
        lambda path, _: 0 if saved_trees.plain(path) in paths else ocp.PLACEHOLDER, checkpoint.tree
    )
    arguments = jax.tree.map(lambda _: ocp.ArrayRestoreArgs(sharding=cpu), item)
    with _blaming_damage(checkpoint.source):
        request = ocp.args.PyTreeRestore(item, restore_args=arguments)
        restored = ocp.PyTreeCheckpointer().restore(checkpoint.folder, request)
    return {path: x for path, x in saved_trees.by_path(restored).items() if path in paths}


@contextmanager
def _blaming_damage(source: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        *_, cause = _causes(error)
        text = first_line(cause).partition(" [")[0]  # TensorStore appends its whole request.
        raise OptxError(f"{source}: it is damaged or cut off: {text}") from None


def write_orbax(target: Path, tree: Any) -> None:
    """Save the tree. Any failure is raised as the `OSError` behind it."""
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
