"""Copy weights from one framework to the other."""

from typing import Any

import jax
import torch

from optx.parity.arrays import from_leaves, has_values, to_leaves, to_numpy, to_tensor
from optx.parity.pairing.matching import pair
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.layout import Layout
from optx_torch import shards


@checks.checked_keywords
def weights_to_flax(model: torch.nn.Module, params: Any, *, layout: Layout | None = None) -> Any:
    """A tree with the structure, dtypes and sharding of `params`, and the model's weights.

    `params` may come from `jax.eval_shape`. What `layout` leaves open is settled as in `match`.
    """
    require_values(model.parameters(), "the model")
    pairing = pair(model, params, layout)
    leaves, structure = jax.tree.flatten(params)
    for block in pairing.blocks:
        like = [leaves[view.index] for view in block.views]
        arrays = to_leaves(block, lambda name: to_numpy(pairing.parameters[name]), like)
        for view, array in zip(block.views, arrays, strict=True):
            leaves[view.index] = array
    return jax.tree.unflatten(structure, leaves)


@checks.checked_keywords
def weights_to_torch(params: Any, model: torch.nn.Module, *, layout: Layout | None = None) -> None:
    """Copy the weights in `params` into the model: the inverse of `weights_to_flax`."""
    leaves = jax.tree.leaves(params)
    require_values(leaves, "params")
    require_values(model.parameters(), "the model")
    pairing = pair(model, params, layout)
    with torch.no_grad():
        for block in pairing.blocks:
            for name, array in from_leaves(block, leaves):
                p = pairing.parameters[name]
                p.copy_(shards.copy_like(to_tensor(array), p))


def require_values(arrays: Any, what: str) -> None:
    if not all(map(has_values, arrays)):
        raise OptxError(f"{what} has shapes but no values (the meta device, or jax.eval_shape)")
