"""Read and write torch checkpoint files."""

import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from optx.spec.errors import OptxError, first_line, listing
from optx_torch.model import describe

_KEYS = {
    "model": ("model", "model_state_dict", "state_dict"),
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizers", "optimizer_states"),
    "scheduler": (
        *("scheduler", "scheduler_state_dict", "lr_scheduler"),
        *("schedulers", "lr_schedulers"),
    ),
}


def read(source: Path) -> tuple[dict[str, Any], list[str]]:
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
    weights = {key.replace("_orig_mod.", ""): x for key, x in saved.items()}
    wanted = {(t.name, *t.aliases): p for p, t in describe(model).items()}
    if not any(names[0] in weights for names in wanted):
        weights = {key.removeprefix("module."): x for key, x in weights.items()}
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


def write(
    target: Path, model: torch.nn.Module, optimizer: Any, scheduler: Any, without: Collection[str]
) -> None:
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
