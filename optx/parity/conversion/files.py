"""Convert between a torch checkpoint file and an Orbax checkpoint folder."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import torch

import optx_torch
from optx.parity.conversion.source_checkpoints import load_checkpoint
from optx.parity.conversion.state import to_optax, to_torch
from optx.parity.conversion.weights import weights_to_flax, weights_to_torch
from optx.parity.pairing.matching import pair
from optx.progress import Progress
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, axes
from optx.spec.recipe import Recipe
from optx.spec.tensors import Tensor
from optx.transforms.recipes import build
from optx_torch.model import describe

_KEYS = {
    "model": ("model", "model_state_dict", "state_dict"),
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizers"),
    "scheduler": ("scheduler", "scheduler_state_dict", "lr_scheduler", "schedulers"),
}


@dataclass(frozen=True)
class Twins:
    model: torch.nn.Module
    shapes: Any
    layout: Layout


def twins(value: Any, layout: Layout | None, label: str) -> Twins:
    """The two models, from what the user's function returned."""
    model, params = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if not isinstance(model, torch.nn.Module) or (params is None and layout is not None):
        raise OptxError(
            f"{label} must return (torch model, Flax params); "
            "the model alone will do without --layout"
        )
    if params is None:
        params = _default_tree(list(describe(model).values()))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    layout = pair(model, params, layout).layout
    if any(p.is_meta for p in model.parameters()):
        # Unlike `to_empty`, this keeps tied weights tied.
        for p in model.parameters():
            torch.utils.swap_tensors(
                p, torch.nn.Parameter(torch.zeros(p.shape, dtype=p.dtype), p.requires_grad)
            )
    return Twins(model, shapes, layout)


def _default_tree(tensors: list[Tensor]) -> dict[str, Any]:
    """The nested dicts that Flax would use for a model with torch's own module names."""
    tree: dict[str, Any] = {}
    for tensor in tensors:
        *modules, key = tensor.key
        shape = tensor.shape
        if key == "kernel" and not tensor.fan_in_first:
            order = [axis for (axis,) in axes.conv(len(shape))]
            shape = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        node = tree
        for module in modules:
            node = node.setdefault(module, {})
        node[key if tensor.name.endswith(".weight") else tensor.name.rpartition(".")[2]] = (
            jax.ShapeDtypeStruct(shape, jnp.dtype(tensor.dtype))
        )
    return tree


def _precision(twins: Twins) -> Any:
    return jax.enable_x64(any(x.dtype == "float64" for x in jax.tree.leaves(twins.shapes)))


def _first_line(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)


def _read_torch(source: Path) -> tuple[dict[str, Any], list[str]]:
    try:
        saved = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise OptxError(
            f"{source}: it is not a torch checkpoint of tensors and plain values alone, "
            "and nothing else is unpickled"
        ) from None
    except Exception as error:
        raise OptxError(
            f"{source}: it is not a readable torch checkpoint: {_first_line(error)}"
        ) from None
    if isinstance(saved, Mapping) and "optimizers" in saved.get("state", ()):  # Composer
        saved = saved["state"]
    keys = list(saved) if isinstance(saved, Mapping) else []
    found = {
        part: next((key for key in names if key in keys), None) for part, names in _KEYS.items()
    }
    if not found["model"] or not found["optimizer"]:
        raise OptxError(
            f"{source}: it needs the keys 'model' and 'optimizer', "
            f"and has {listing(map(str, keys)) or 'none'}"
        )
    parts = {part: saved[key] if key else None for part, key in found.items()}
    if isinstance(parts["scheduler"], Mapping) and all(
        isinstance(x, Mapping) for x in parts["scheduler"].values()
    ):
        parts["scheduler"] = list(parts["scheduler"].values())
    return parts, [str(key) for key in keys if key not in found.values()]


def _load_weights(model: torch.nn.Module, saved: Mapping[str, Any], source: Path) -> list[str]:
    """Returns the keys that are no parameters."""
    weights = {key.replace("_orig_mod.", ""): x for key, x in saved.items()}
    tensors = describe(model)
    if not any(tensor.name in weights for tensor in tensors.values()):
        weights = {key.removeprefix("module."): x for key, x in weights.items()}
    for p, tensor in tensors.items():
        held = [weights.pop(name) for name in (tensor.name, *tensor.aliases) if name in weights]
        if not held or (getattr(held[0], "shape", None), getattr(held[0], "dtype", None)) != (
            p.shape,
            p.dtype,
        ):
            got = f"{held[0].dtype} {tuple(held[0].shape)}" if held else "nothing"
            raise OptxError(
                f"{source}: the model's {tensor.name} is {p.dtype} {tensor.shape}, "
                f"and the checkpoint has {got}"
            )
        p.detach().copy_(held[0])
    return list(weights)


def torch_to_orbax(
    source: Path, target: Path, recipe: Recipe, twins: Twins, progress: Progress
) -> tuple[int, list[str]]:
    """Returns the step, and what the checkpoint holds besides."""
    progress("reading", 0.0)
    saved, left = _read_torch(source)
    left += _load_weights(twins.model, saved.pop("model"), source)
    progress("loading the optimizer", 0.2)
    optimizer, scheduler = optx_torch.build(recipe, twins.model)
    load_checkpoint(
        saved.pop("optimizer"),
        twins.model,
        optimizer,
        scheduler,
        scheduler_state=saved["scheduler"],
    )
    progress("converting and verifying", 0.5)
    with _precision(twins):
        params = weights_to_flax(twins.model, twins.shapes, layout=twins.layout)
        tx = build(recipe, layout=twins.layout)
        state = to_optax(
            twins.model, optimizer, params, tx, scheduler=scheduler, layout=twins.layout
        )
        progress("writing", 0.8)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(target, {"params": params, "opt_state": state})
    return int(state.count), left


def orbax_to_torch(
    source: Path, target: Path, recipe: Recipe, twins: Twins, progress: Progress
) -> tuple[int, list[str]]:
    """Returns the step, and what the checkpoint holds besides."""
    progress("reading", 0.0)
    with _precision(twins):
        state = jax.eval_shape(build(recipe, layout=twins.layout).init, twins.shapes)
        saved, left = _read_orbax(source, {"params": twins.shapes, "opt_state": state})
        progress("converting and verifying", 0.4)
        optimizer, scheduler = optx_torch.build(recipe, twins.model)
        weights_to_torch(saved["params"], twins.model, layout=twins.layout)
        to_torch(
            saved["params"],
            saved["opt_state"],
            twins.model,
            optimizer,
            scheduler,
            layout=twins.layout,
        )
    progress("writing", 0.8)
    weights = {name: x for name, x in twins.model.state_dict().items() if not x.is_meta}
    torch.save(
        {
            "model": weights,
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
        },
        target,
    )
    return scheduler.last_epoch, left


def _read_orbax(source: Path, wanted: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    folder = next((f for f in (source, source / "default") if (f / "_METADATA").exists()), None)
    if folder is None:
        raise OptxError(
            f"{source}: it is not an Orbax checkpoint; of a manager's, give one step's folder"
        )
    cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    # Without a dtype, so that Orbax converts nothing on the way.
    arguments = jax.tree.map(lambda _: ocp.ArrayRestoreArgs(sharding=cpu), wanted)
    checkpointer = ocp.PyTreeCheckpointer()
    try:
        held = checkpointer.metadata(folder.resolve()).item_metadata.tree
        problem = _misfit({key: held.get(key) for key in wanted}, wanted)
        if not problem:
            request = ocp.args.PyTreeRestore(wanted, restore_args=arguments, partial_restore=True)
            saved = checkpointer.restore(folder.resolve(), request)
    except Exception as error:
        problem = _first_line(error)
    if problem:
        raise OptxError(
            f"{source}: it does not hold this model's params and this recipe's opt_state: {problem}"
        )
    return saved, [key for key in held if key not in (*wanted, "step")]


def _misfit(held: Any, wanted: Any) -> str:
    def arrays(tree: Any) -> dict[str, str]:
        paths = jax.tree.leaves_with_path(tree)
        names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths)
        return {
            # State may be kept in another dtype than the recipe's; weights may not.
            name: f"{x.dtype if name.startswith('params') else 'shape'} {tuple(x.shape)}"
            for name, (_, x) in zip(names, paths, strict=True)
            if getattr(x, "shape", None) is not None
        }

    ours, theirs = arrays(wanted), arrays(held)
    problems = (
        f"{name} should be {ours.get(name, 'absent')}, and is {theirs.get(name, 'absent')}"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    )
    return next(problems, "")
