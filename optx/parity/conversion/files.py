"""Convert between a torch checkpoint file and an Orbax checkpoint folder, on the CPU."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch

import optx_torch
from optx.parity.adapters.optax_state import state_shapes
from optx.parity.conversion import formats
from optx.parity.conversion.checkpoints import load_checkpoint
from optx.parity.conversion.state import to_optax, to_torch
from optx.parity.conversion.weights import LeftBehindWarning, weights_to_flax, weights_to_torch
from optx.parity.pairing.matching import pair_sides
from optx.parity.pairing.models import STATISTICS, TorchModel, read_model, read_variables
from optx.progress import Progress
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, axes, check_layout
from optx.spec.recipe import Recipe
from optx.transforms import saved_trees
from optx.transforms.engine import build
from optx.transforms.saved_trees import Path as TreePath
from optx.transforms.state import State

_RECIPE_FILE = "optx_recipe.json"
"""In an Orbax folder, the recipe that made its state. The arrays do not show the settings."""
_FLOAT32_ROUNDING = 1e-6
_CUSTOMARY_KEYS = ("params", "model", "opt_state", "optimizer", "batch_stats", "state")
"""They decide where a checkpoint has several trees of one form, such as an averaged copy."""


@dataclass(frozen=True)
class ModelPair:
    """A torch model on the CPU, and the shapes of its Flax twin.

    Attributes:
        parts: By the checkpoint's keys: `params`, and linen's other collections or NNX's `state`.
            They have only what has a twin in torch.
        has_collections: Whether the parts together are linen's variables.
        buffers: For each part but `params`, its twins in torch, by name.
        alone_in_torch: The buffers that matter, and have no twin.
        alone_in_flax: The same of Flax's state.
        without_values: The buffers that the model was built without, on the `meta` device.
    """

    model: torch.nn.Module
    layout: Layout
    parts: dict[str, Any]
    has_collections: bool
    buffers: dict[str, dict[str, torch.Tensor]]
    alone_in_torch: list[str]
    alone_in_flax: list[str]
    without_values: list[str]

    def joined(self, parts: Mapping[str, Any]) -> Any:
        """The one tree that the model was given as."""
        if self.has_collections:
            return dict(parts)
        return _merged(parts["params"], parts["state"]) if "state" in parts else parts["params"]


def model_pair(value: Any, layout: Layout | None, label: str) -> ModelPair:
    """The two models, with the torch one moved to the CPU.

    Args:
        value: What the user's function returned: both models, or the torch one alone.
        layout: What is known of how they pair up.
        label: The function's name, for messages.
    """
    model, tree = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if not isinstance(model, torch.nn.Module) or (tree is None and layout is not None):
        raise OptxError(
            f"{label} must return (torch model, Flax params); "
            "the model alone will do without --layout"
        )
    ours = read_model(model)
    tree = _default_tree(ours) if tree is None else tree
    twin = read_variables(tree, ours, check_layout(layout))
    pairing = pair_sides(ours, twin, layout)
    without_values = [name for name in ours.buffers if ours.values[name].is_meta]
    # A buffer that is never saved has only the value that the model gives it.
    unknown = ours.dispensable.intersection(without_values)
    names = {
        twin.positions[view.index]: [tensor.name for tensor in block.tensors]
        for block in pairing.blocks
        for view in block.views
        if unknown.isdisjoint(tensor.name for tensor in block.tensors)
    }
    for x in ours.values.values():
        _bring_to_the_cpu(x)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
    state = {twin.positions[index] for index in twin.state}
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    roots = [jax.tree_util.keystr(path[:1], simple=True) for path in paths]
    trained = names.keys() - state
    has_collections = {roots[i] for i in trained} == {"params"} and len(set(roots)) > 1
    if len(trained) == len(paths):
        parts, members = {"params": shapes}, {}
    elif has_collections:
        members = {root: {i for i in names if roots[i] == root} for root in dict.fromkeys(roots)}
        parts = {root: _pruned(shapes, own)[root] for root, own in members.items() if own}
    else:
        members = {"params": trained, "state": names.keys() & state}
        parts = {part: _pruned(shapes, own) for part, own in members.items() if own}
    buffers = {
        part: {
            n: ours.values[n] for i in sorted(members[part]) for n in names[i] if n in ours.buffers
        }
        for part in parts.keys() - {"params"}
    }
    paired = {name for own in names.values() for name in own}
    return ModelPair(
        model,
        pairing.layout,
        parts,
        has_collections,
        buffers,
        [n for n in ours.tensors if n in ours.buffers - paired - ours.dispensable],
        [label for i, label in zip(twin.positions, twin.labels, strict=True) if i not in names],
        without_values,
    )


def _bring_to_the_cpu(x: torch.Tensor) -> None:
    """Unlike `to_empty`, this keeps tied weights tied."""
    if x.is_meta:
        new = torch.zeros(x.shape, dtype=x.dtype, device="cpu")
        is_parameter = isinstance(x, torch.nn.Parameter)
        torch.utils.swap_tensors(
            x, torch.nn.Parameter(new, x.requires_grad) if is_parameter else new
        )
    else:
        x.data = x.data.cpu()


def _pruned(tree: Any, positions: Collection[int]) -> Any:
    """Nested dicts of those leaves of nested mappings, with any boxes around them."""
    numbers: Iterator[int] = iter(range(len(jax.tree.leaves(tree))))
    numbered = jax.tree.map(lambda _: next(numbers), tree)

    def kept(node: Any, own: Any) -> Any:
        if not isinstance(node, Mapping):
            return node if any(number in positions for number in jax.tree.leaves(own)) else None
        children = {key: kept(node[key], own[key]) for key in node}
        return {key: child for key, child in children.items() if child is not None} or None

    return kept(tree, numbered)


def _merged(a: Any, b: Any) -> Any:
    return {**a, **b} | {key: _merged(a[key], b[key]) for key in a.keys() & b.keys()}


def _default_tree(model: TorchModel) -> dict[str, Any]:
    """The nested dicts that Flax would use for a model with torch's own module names."""
    params: dict[str, Any] = {}
    statistics: dict[str, Any] = {}
    in_flax = {key: spelling for spelling, key in STATISTICS.items()}
    for name, tensor in model.tensors.items():
        *modules, key = tensor.key
        shape, last = tensor.shape, name.rpartition(".")[2]
        if key == "kernel" and not tensor.fan_in_first:
            order = [axis for (axis,) in axes.conv(len(shape))]
            shape = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        if name not in model.buffers:
            node, key = params, key if name.endswith(".weight") else last
        elif last in in_flax:
            node, key = statistics, in_flax[last]
        else:
            continue
        for module in modules:
            node = node.setdefault(module, {})
        node[key] = jax.ShapeDtypeStruct(shape, jnp.dtype(tensor.dtype))
    return {"params": params, "batch_stats": statistics} if statistics else params


@dataclass(frozen=True)
class Job:
    """What to convert.

    Attributes:
        recipe: The torch side's.
        models: The model in each framework.
        tx: The transformation whose state the Orbax side holds, or its recipe, if one was named.
        step: The number of updates made, if the checkpoint does not count them.
    """

    recipe: Recipe
    models: ModelPair
    tx: Any = None
    step: int | None = None

    def built(self, tx: Any) -> Any:
        """A transformation as it is, or that of a recipe."""
        return build(tx, layout=self.models.layout) if isinstance(tx, Recipe) else tx


@contextmanager
def _on_the_cpu(models: ModelPair) -> Iterator[None]:
    is_wide = any(x.dtype == "float64" for x in jax.tree.leaves(models.parts))
    with (
        jax.enable_x64(is_wide),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        torch.device("cpu"),
        # The caller names what stays behind, since it also knows what the checkpoint holds.
        warnings.catch_warnings(action="ignore", category=LeftBehindWarning),
    ):
        yield


def torch_to_orbax(
    source: Path, target: Path, job: Job, progress: Progress
) -> tuple[int, list[str]]:
    """Convert a torch file. Returns its step, and the names of what else it holds."""
    models, model, layout = job.models, job.models.model, job.models.layout
    progress("reading", 0.0)
    saved, left = formats.read_torch(source)
    persistent = model.state_dict().keys()
    buffers = {n: x for own in models.buffers.values() for n, x in own.items() if n in persistent}
    unused, absent = formats.load_weights(model, buffers, saved["model"], source)
    saved["model"] = dict.fromkeys(saved["model"])  # Only its order is still needed.
    lost = {key: own for key, own in models.buffers.items() if own.keys() & absent}
    with _on_the_cpu(models):
        progress("loading the optimizer", 0.2)
        optimizer, scheduler = optx_torch.build(job.recipe, model)
        load_checkpoint(
            saved.pop("optimizer"),
            model,
            optimizer,
            scheduler,
            model_state=saved["model"],
            scheduler_state=saved["scheduler"],
            step=job.step,
        )
        progress("converting and verifying", 0.5)
        whole = weights_to_flax(model, models.joined(models.parts), layout=layout)
        arrays = saved_trees.by_path(whole)
        parts = {
            key: saved_trees.with_types(arrays, (key,) if models.has_collections else (), part)
            for key, part in models.parts.items()
            if key not in lost
        }
        tx = job.built(job.tx or job.recipe)
        state = to_optax(model, optimizer, parts["params"], tx, scheduler=scheduler, layout=layout)
        progress("writing", 0.8)
        formats.write_orbax(target, parts | {"opt_state": state})
    if isinstance(made_by := job.tx or job.recipe, Recipe):
        made_by.save(target / _RECIPE_FILE)
    if models.alone_in_torch:
        _warn(f"the Flax model has no twin for {listing(models.alone_in_torch)}", models)
    if models.alone_in_flax:
        _warn(f"these have no twin in torch, and are not written: {listing(models.alone_in_flax)}")
    if lost:
        names = listing(name for own in lost.values() for name in own)
        _warn(f"the checkpoint lacks {absent[0]}, so these are not written: {names}")
    return scheduler.last_epoch, left + unused


def orbax_to_torch(
    source: Path, target: Path, job: Job, progress: Progress
) -> tuple[int, list[str]]:
    """Convert an Orbax folder. Returns its step, and the names of what else it holds."""
    models, model, layout = job.models, job.models.model, job.models.layout
    progress("reading", 0.0)
    with _on_the_cpu(models):
        parts, left = _read(formats.open_orbax(source), job)
        state, params = parts.pop("opt_state"), parts.pop("trained")
        progress("converting and verifying", 0.4)
        optimizer, scheduler = optx_torch.build(job.recipe, model)
        weights_to_torch(models.joined(parts), model, layout=layout)
        tx = job.built(job.tx or Recipe.load(source / _RECIPE_FILE))
        to_torch(params, state, model, optimizer, scheduler, layout=layout, tx=tx, step=job.step)
    progress("writing", 0.8)
    carried = {name for part in parts for name in models.buffers.get(part, ())}
    unknown = set(models.without_values) - carried
    formats.write_torch(target, model, optimizer, scheduler, without=unknown)
    absent = [name for own in models.buffers.values() for name in own if name not in carried]
    stale = models.alone_in_torch + absent
    if fresh := [name for name in stale if name not in unknown]:
        _warn(f"these are not converted, and have a new model's values: {listing(fresh)}", models)
    if missing := [name for name in stale if name in unknown]:
        _warn(f"these are not converted, and are not written: {listing(missing)}", models)
    _compare_rates(state, job.recipe)
    return scheduler.last_epoch, left


def _warn(text: str, models: ModelPair | None = None) -> None:
    """With `models`, it adds advice if the user gave only the Flax parameters."""
    if models and len(models.parts) == 1:
        text += ". To carry Flax's state too, return all of its variables from --model"
    warnings.warn(text, stacklevel=3)


def _compare_rates(state: Any, recipe: Recipe) -> None:
    """Of the settings, our state records the last rate alone, and none before it has stepped."""
    if isinstance(state, State) and (saved := float(state.learning_rate or 0)):
        ours = recipe.schedule(int(state.count) - 1)
        if not math.isclose(saved, ours, rel_tol=_FLOAT32_ROUNDING):
            _warn(
                "the run goes on with the recipe's settings: "
                f"the last lr is {saved:.6g} in the checkpoint and {ours:.6g} in the recipe"
            )


def _read(checkpoint: formats.OrbaxFolder, job: Job) -> tuple[dict[str, Any], list[str]]:
    """The model's parts, `opt_state` and the tree that it was `trained` on; and what is left."""
    if job.tx is None and not (checkpoint.source / _RECIPE_FILE).exists():
        raise OptxError(
            f"{checkpoint.source}: it does not record the βs and other settings that it was "
            "trained with, so the recipe's cannot be verified. Name them with --tx: that run's "
            "recipe file, or MODULE:NAME of its transformation"
        )
    wanted, arrays = dict(job.models.parts), saved_trees.by_path(checkpoint.tree)
    # An optimizer may be given linen's parameters with their collection's key, or without it.
    inner = wanted["params"]
    is_wrapped = isinstance(inner, Mapping) and list(inner) == ["params"]
    inner = inner["params"] if is_wrapped else inner
    problems = []
    for wrap in (is_wrapped, not is_wrapped):
        wanted["opt_state"] = state_shapes(
            job.built(job.tx or job.recipe), {"params": inner} if wrap else inner
        )
        roots = {"opt_state": _root(arrays, wanted["opt_state"], "opt_state", checkpoint.source)}
        problems.append(saved_trees.misfit(arrays, roots["opt_state"], wanted["opt_state"]))
        if not problems[-1]:
            break
    problem = problems[-1] and problems[0]
    depth = len(roots["opt_state"])
    rest = {path: x for path, x in arrays.items() if path[:depth] != roots["opt_state"]}
    wanted["params"] = inner
    for key in job.models.parts:
        roots[key] = _root(rest, wanted[key], key, checkpoint.source)
        if key != "params" and not saved_trees.roots(rest, wanted[key]):
            del wanted[key]  # The caller names them.
        else:
            problem = saved_trees.misfit(rest, roots[key], wanted[key], weights=True) or problem
    if problem:
        owner = "--tx" if job.tx else "this recipe"
        raise OptxError(
            f"{checkpoint.source}: it does not hold this model's params and {owner}'s opt_state: "
            f"{problem}"
        )
    paths = {
        saved_trees.saved_path(arrays, roots[key] + path) or ()
        for key, tree in wanted.items()
        for path in saved_trees.by_path(tree)
    }
    restored = formats.read_orbax(checkpoint, paths)
    parts = {key: saved_trees.with_types(restored, roots[key], x) for key, x in wanted.items()}
    parts["trained"] = {"params": parts["params"]} if wrap else parts["params"]
    parts["params"] = {"params": parts["params"]} if is_wrapped else parts["params"]
    return parts, _left(arrays, paths)


def _root(arrays: Mapping[TreePath, Any], wanted: Any, key: str, source: Path) -> TreePath:
    roots = saved_trees.roots(arrays, wanted) or [(key,)]
    customary = [root for root in roots if set(root) <= set(_CUSTOMARY_KEYS)]
    if len(roots) > 1 and len(customary) != 1:
        places = listing("/".join(root) for root in roots)
        raise OptxError(f"{source}: it is not clear which of these is {key}: {places}")
    return (customary or roots)[0]


def _left(arrays: Mapping[TreePath, Any], taken: set[TreePath]) -> list[str]:
    """The largest subtrees of which nothing was read, apart from Flax's own count of the steps."""
    touched = {path[:end] for path in taken for end in range(len(path) + 1)}
    subtrees = (
        next(path[:end] for end in range(len(path) + 1) if path[:end] not in touched)
        for path in arrays.keys() - taken
    )
    return sorted({"/".join(path) for path in subtrees if path[-1] != "step"})
