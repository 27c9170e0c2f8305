"""Read the names and shapes in a weights file, and none of its weights."""

import re
from pathlib import Path
from typing import Any

from optx.cli.user_code import blaming
from optx.spec.errors import OptxError, require
from optx.spec.io import documents
from optx.spec.tensors import ROLES, Tensor

_FLOATS = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_BUFFERS = re.compile(r"(^|\.)(running_mean|running_var|inv_freq)$")


def safetensors_files(path: Path) -> list[Path]:
    """The files of a single or sharded checkpoint; none if `path` is something else."""
    if path.is_dir():
        return sorted(path.glob("*.safetensors"))
    if path.name.endswith(".safetensors.index.json"):
        shards = documents.read(path, max_bytes=64 << 20).get("weight_map")
        if not isinstance(shards, dict):
            raise OptxError(f"{path}: it has no weight_map")
        return [
            path.with_name(Path(str(name)).name)
            for name in dict.fromkeys(map(str, shards.values()))
        ]
    return [path] if path.suffix.lower() == ".safetensors" else []


def read_safetensors(files: list[Path]) -> list[Tensor]:
    from safetensors import SafetensorError, safe_open

    tensors = []
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                headers = {
                    name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()
                }
        except (SafetensorError, OSError) as error:
            raise OptxError(f"{path}: it is not a readable safetensors file: {error}") from None
        for name, (shape, dtype) in headers.items():
            key = name.rpartition(".")[2]
            role = key if key in (*ROLES, "bias") else None
            trainable = dtype in _FLOATS and not _BUFFERS.search(name)
            tensors.append(Tensor(name, shape, _FLOATS.get(dtype, dtype), role, trainable))
    return sorted(tensors, key=lambda t: re.sub(r"\d+", lambda n: n[0].zfill(9), t.name))


def read_orbax(path: Path) -> Any:
    """A tree of shapes: the checkpoint's `params`, or all of it if it has none."""
    require("reading an Orbax checkpoint", "orbax", extra="all")
    import jax
    import orbax.checkpoint as ocp

    # A CheckpointManager keeps a folder for each step, and in it one for each item.
    found = [m.parent for depth in ("", "*/", "*/*/") for m in path.glob(f"{depth}_METADATA")]
    if not found:
        raise OptxError(f"{path}: it holds neither an Orbax checkpoint nor safetensors files")
    steps = {
        folder: [int(p) for p in folder.relative_to(path).parts if p.isdecimal()]
        for folder in found
    }
    latest = max(
        found,
        key=lambda folder: (steps[folder], folder.name in ("params", "model", "default", "state")),
    )
    with blaming(str(path)):
        tree = ocp.PyTreeCheckpointer().metadata(latest.resolve()).item_metadata.tree
    if "params" in tree:
        tree = tree["params"]
    return _unboxed(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree))


def _unboxed(tree: Any) -> Any:
    """A checkpoint has no types, so here alone a box is known by its sole key, `value`."""
    if not isinstance(tree, dict):
        return tree
    if list(tree) == ["value"] and not isinstance(tree["value"], dict):
        return tree["value"]
    return {key: _unboxed(child) for key, child in tree.items()}
