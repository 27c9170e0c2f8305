"""Copy a model's weights and state from one framework to the other."""

import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.optim.swa_utils import AveragedModel

from optx.parity.arrays import (
    Array,
    from_leaves,
    has_values,
    placed_like,
    to_leaves,
    to_numpy,
    to_tensor,
)
from optx.parity.pairing.matching import Pairing, pair_sides
from optx.parity.pairing.models import (
    FlaxModel,
    TorchModel,
    read_model,
    read_variables,
    with_one_bias,
)
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, axes, check_layout
from optx.spec.layout.blocks import resolve
from optx_torch.parallel import shards

_WRAPPED = "module."
"""Where torch's `AveragedModel` and timm's `ModelEmaV3` keep their copy of the model."""
_FLATTENED = (
    "A linear layer seems to read or write a flattened feature map, which has its channels first "
    "in torch, and usually last in Flax."
)
_TRANSPOSED = (
    "Flax's ConvTranspose has its kernel in torch's order only with transpose_kernel=True."
)


class LeftBehindWarning(UserWarning):
    """Some tensors have no twin, so they were not copied."""


@checks.checked_keywords
def weights_to_flax(model: torch.nn.Module, params: Any, *, layout: Layout | None = None) -> Any:
    """Return a tree like `params`, in its dtypes and sharding, that holds the model's weights.

    Buffers, such as BatchNorm's statistics, go across too if the tree has a place for them.
    A warning names whatever has no twin on either side.

    Args:
        model: The torch model, or an averaged copy of it such as `AveragedModel`.
        params: The Flax parameters, linen's variables with all their collections, or NNX state.
            They may come from `jax.eval_shape`.
        layout: How the two pair up. What it leaves open is settled as in `match`.

    Raises:
        OptxError: If a parameter has no twin, if its shape leaves the order of its elements open,
            or if a value overflows its twin's dtype. Nothing has changed then.

    Examples:
        >>> import numpy as np
        >>> norm = torch.nn.BatchNorm1d(2)
        >>> variables = {
        ...     "params": {"scale": np.zeros(2, "f"), "bias": np.zeros(2, "f")},
        ...     "batch_stats": {"mean": np.zeros(2, "f"), "var": np.zeros(2, "f")},
        ... }
        >>> weights_to_flax(norm, variables)["batch_stats"]["var"].tolist()
        [1.0, 1.0]
    """
    ours, twin, pairing = _pair(model, params, layout)
    arrays: dict[int, jax.Array] = {}
    for block in pairing.blocks:
        like = [twin.arrays[view.index] for view in block.views]
        dtype = jax.dtypes.canonicalize_dtype(like[0].dtype)
        read = {tensor.name: ours.read(tensor.name) for tensor in block.tensors}
        for name, array in read.items():
            _refuse_overflow(name, array, dtype)
        made = to_leaves(block, read.__getitem__, like)
        arrays.update(zip((view.index for view in block.views), made, strict=True))
    _warn_of_the_rest(ours, twin, pairing, to_flax=True)
    if not twin.cuts:
        return twin.with_arrays(arrays)
    # The leaves that were joined from their parts have yet to go to their devices.
    flat, structure = jax.tree.flatten(twin.with_arrays(arrays))
    wholes = jax.tree.leaves(params)
    for position in {twin.positions[index] for index in twin.cuts}:
        flat[position] = placed_like(to_numpy(flat[position]), wholes[position])
    return jax.tree.unflatten(structure, flat)


@checks.checked_keywords
def weights_to_torch(params: Any, model: torch.nn.Module, *, layout: Layout | None = None) -> None:
    """Copy the weights and state in `params` into the model: the inverse of `weights_to_flax`.

    A warning names whatever has no twin on either side.

    Args:
        params: The Flax parameters, linen's variables with all their collections, or NNX state.
        model: The torch model, or an averaged copy of it such as `AveragedModel`.
        layout: How the two pair up. What it leaves open is settled as in `match`.

    Raises:
        OptxError: If a parameter has no twin, if its shape leaves the order of its elements open,
            or if a value overflows its twin's dtype. Nothing has changed then.

    Examples:
        >>> import numpy as np
        >>> layer = torch.nn.Linear(2, 1, bias=False)
        >>> weights_to_torch({"kernel": np.array([[1.0], [2.0]])}, layer)
        >>> layer.weight.tolist()
        [[1.0, 2.0]]
    """
    if any(isinstance(x, optax.EmaState) for x in jax.tree.leaves(params, _is_ema_state)):
        raise OptxError(
            "params holds the state of optax.ema, whose average starts from zero. Pass the "
            "average: what its update returns, or optax.tree.bias_correction(ema, decay, count)"
        )
    ours, twin, pairing = _pair(model, params, layout)
    require_values((twin.arrays[v.index] for b in pairing.blocks for v in b.views), "params")
    needs_count = isinstance(model, AveragedModel) and _lacks_its_count(model, pairing)
    # Before the first copy, so that an error, or a warning turned into one, changes nothing.
    for block in pairing.blocks:
        if any(ours.tensors[tensor.name].dtype != tensor.dtype for tensor in block.tensors):
            for name, array in from_leaves(block, twin.arrays):
                _refuse_overflow(name, array, jnp.dtype(ours.tensors[name].dtype))
    _warn_of_the_rest(ours, twin, pairing, to_flax=False)
    with torch.no_grad():
        for block in pairing.blocks:
            for name, array in from_leaves(block, twin.arrays):
                p = ours.values[name]
                p.copy_(shards.copy_like(to_tensor(array), p))
        for summand in ours.summands.values():  # The first bias now holds the sum.
            summand.values.zero_()
    if needs_count:
        ours.values["n_averaged"].fill_(1)  # At 0, the next update would overwrite the average.


def _lacks_its_count(model: AveragedModel, pairing: Pairing) -> bool:
    """Whether nothing gives a new average its count. That is an error if its updates need it."""
    if model.n_averaged or any(b.tensors[0].name == "n_averaged" for b in pairing.blocks):
        return False

    def updated(count: int) -> float:
        average, new, n = torch.zeros(1), torch.ones(1), torch.tensor(count)
        if model.multi_avg_fn:
            model.multi_avg_fn([average], [new], n)
            return float(average)
        return float(model.avg_fn(average, new, n)) if model.avg_fn else 1 / (count + 1)

    if updated(1) != updated(1000):
        raise OptxError(
            "this AveragedModel weighs each update by n_averaged, which params does not hold: call "
            "model.n_averaged.fill_(n) first, or pass model.module if the average need not go on"
        )
    return True


def _is_ema_state(node: Any) -> bool:
    return isinstance(node, optax.EmaState)


def _pair(
    model: torch.nn.Module, params: Any, layout: Layout | None
) -> tuple[TorchModel, FlaxModel, Pairing]:
    ours, hints = read_model(model), check_layout(layout)
    require_values(model.parameters(), "the model")
    twin = read_variables(params, ours, hints)
    if all(name.startswith(_WRAPPED) for name in ours.parameters):
        spelled = (block.tensors[0].name for block in resolve(twin.leaves, hints))
        if not any(name.startswith(_WRAPPED) for name in spelled):
            ours = read_model(model, without=_WRAPPED)
    ours = with_one_bias(model, ours, twin)
    pairing = pair_sides(ours, twin, hints)
    require_values((ours.values[t.name] for b in pairing.blocks for t in b.tensors), "the model")
    _refuse_ambiguous(ours, pairing)
    return ours, twin, pairing


def _refuse_ambiguous(model: TorchModel, pairing: Pairing) -> None:
    """Only axes that are given in full say that the twin has a kernel in torch's order."""
    entries: dict[str, str] = {}
    names, reasons = [], set()
    for block in pairing.blocks:
        view, name = block.views[0], block.tensors[0].name
        if view.pattern in (None, "conv") and model.is_ambiguous(name, view.merges):
            reasons.add(_TRANSPOSED if name in model.transposed else _FLATTENED)
            pattern = axes.format_pattern(view.merges, in_full=True)
            entries |= {f"^{re.escape(x)}$": pattern for part in block.views for x in part.names}
            names.append(name)
    if entries:
        raise OptxError(
            f"the shapes do not tell in which order the Flax model holds {listing(names)}. "
            f"{' '.join(sorted(reasons))} Pass as layout= what optx.parity.match(model, params, "
            "forward=...) finds by running both models. Or, if you know that the order is torch's, "
            f"put these first in your layout's axes:\n{Layout(axes=entries)}"
        )


def _refuse_overflow(name: str, array: Array, dtype: Any) -> None:
    """Rounding to a narrower type is expected, but a finite value must stay finite."""
    if array.dtype.kind == "c" or dtype.kind in "bc" or np.can_cast(array.dtype, dtype):
        return
    with np.errstate(all="ignore"):
        ends = np.array([array.min(initial=0), array.max(initial=0)])
        if not np.isfinite(ends).all():  # A mask may hold infinities, which stay as they are.
            finite = array[np.isfinite(array)]
            ends = np.array([finite.min(initial=0), finite.max(initial=0)])
        cast = ends.astype(dtype)
    lost = cast != np.trunc(ends) if dtype.kind in "iu" else ~np.isfinite(cast)
    if lost.any():
        raise OptxError(
            f"{name} holds {float(ends[lost][0]):.6g}, which overflows the {dtype} of its twin: "
            "give the twin a wider dtype there"
        )


def _warn_of_the_rest(
    model: TorchModel, twin: FlaxModel, pairing: Pairing, *, to_flax: bool
) -> None:
    names = {tensor.name for block in pairing.blocks for tensor in block.tensors}
    indices = {view.index for block in pairing.blocks for view in block.views}
    in_torch = [n for n in model.tensors if n not in names and n not in model.dispensable]
    in_torch = [name for name in in_torch if to_flax or name != "n_averaged"]
    in_flax = [label for i, label in enumerate(twin.labels) if i not in indices] + twin.streams
    sides = [("torch", in_torch), ("Flax", in_flax)]
    (source, behind), (target, stale) = sides if to_flax else sides[::-1]
    sentences = []
    if behind:
        sentences.append(f"These have no twin, and stay behind in {source}: {listing(behind)}.")
    if stale:
        sentences.append(
            f"These have no twin, and are left as they were in {target}: {listing(stale)}."
        )
    if any(map(model.is_statistic, in_torch)) and not in_flax:
        sentences.append(
            "To carry BatchNorm's statistics, pass all the variables, not only params."
        )
    if sentences:
        # Past the public function and its check of keywords.
        warnings.warn(" ".join(sentences), LeftBehindWarning, stacklevel=4)


def require_values(arrays: Any, what: str) -> None:
    """Refuse arrays that have only shapes. `what` is the argument that they come from."""
    if not all(map(has_values, arrays)):
        raise OptxError(f"{what} has shapes but no values (the meta device, or jax.eval_shape)")
