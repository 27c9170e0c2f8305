"""Carry a stored optimizer state into the form that a changed transformation needs."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.recipe import GROUP_METRICS
from optx.transforms import saved_trees
from optx.transforms.saved_trees import Path
from optx.transforms.state import EXTENDED_VERSION

_MOST_NESTED_CHAINS = 4


@checks.checked_keywords
def migrate_state(opt_state: Any, tx: optax.GradientTransformation, params: Any) -> Any:
    """Return `opt_state` in the form of `tx.init(params)`, for a run whose optimizer has changed.

    Arrays that `tx` has gained, such as Kahan compensation, start afresh. None is dropped: one for
    which `tx` has no place is an error. The count of updates goes on, so give parameters that
    begin to train a `start_step`, from which their bias correction then counts.

    Args:
        opt_state: The stored state, with its types or as the plain dicts of a checkpoint.
        tx: The transformation to go on with. It may be a chain that starts with the old one.
        params: The parameters.

    Examples:
        >>> import optx
        >>> params = {"kernel": jnp.ones((2, 2), jnp.bfloat16)}
        >>> stored = optx.adamw(1e-3, weight_decay=0.1, kahan=False).init(params)
        >>> state = migrate_state(stored, optx.adamw(1e-3, weight_decay=0.1), params)
        >>> state.residue["kernel"].dtype
        dtype('float32')
    """
    checks.transformation("tx", tx)
    fresh = tx.init(params)
    wanted = _by_plain_path(fresh)
    # The groups' metrics are measured anew at every update, and their names may have changed.
    stored = {path: x for path, x in _by_plain_path(opt_state).items() if not _metrics_root(path)}
    if jax.tree.leaves(fresh) and opt_state is None:
        raise checks.refuse("opt_state", opt_state, "a stored optimizer state")
    # `optax.chain(old, new_link)` puts all of the old state under its first place.
    roots = [("0",) * depth for depth in range(_MOST_NESTED_CHAINS)]
    placed = max((_placed(stored, wanted, root) for root in roots), key=len)
    if lost := sorted(map("/".join, stored.keys() - placed.values())):
        raise OptxError(
            f"tx keeps no array of the same name and shape for {listing(lost)}, so the run would "
            "lose it: is this the same optimizer, for the same parameters?"
        )

    def carried(path: Path, new: Any) -> Any:
        if path not in placed:
            return new
        old = stored[placed[path]]
        if path[-1:] == ("version",) and not np.ndim(old):
            if int(old) > EXTENDED_VERSION:
                raise OptxError(f"the state has format version {int(old)}: upgrade optx")
            return new
        cast = jnp.asarray(old, new.dtype) if hasattr(new, "dtype") else old
        return jax.device_put(cast, new.sharding) if getattr(new, "committed", False) else cast

    return jax.tree.unflatten(
        jax.tree.structure(fresh), [carried(*item) for item in wanted.items()]
    )


def _by_plain_path(state: Any) -> dict[Path, Any]:
    """A state's arrays, under paths that are the same in each of the forms that our state takes."""
    arrays = saved_trees.by_path(state)
    # With group metrics, our state is the first of a pair.
    firsts = {(*root[:-1], "0") for path in arrays if (root := _metrics_root(path))}

    def unpaired(path: Path) -> Path:
        first = next((first for first in firsts if path[: len(first)] == first), None)
        return path if first is None else first[:-1] + path[len(first) :]

    return {_without_slots(unpaired(path)): x for path, x in arrays.items()}


def _metrics_root(path: Path) -> Path:
    """Where the `GroupMetricsState` lies that has this array. It is empty for any other array."""
    path = path[:-1] if path[-1:] == ("value",) else path  # Flax's boxes leave it in a checkpoint.
    return path[:-3] if path[-3:-2] == ("groups",) and path[-1] in GROUP_METRICS else ()


def _without_slots(path: Path) -> Path:
    """`ExtendedRecipeState` keeps under `slots` what `RecipeState` has as fields."""
    if "slots" not in path[:-1]:
        return path
    index = path.index("slots")
    return path[:index] + path[index + 1 :]


def _placed(stored: Mapping[Path, Any], wanted: Mapping[Path, Any], root: Path) -> dict[Path, Path]:
    """For each wanted array, the stored one that fits it if the stored state lies under `root`."""
    placed = {}
    for path, x in wanted.items():
        found = saved_trees.saved_path(stored, path[len(root) :])
        if (
            path[: len(root)] == root
            and found is not None
            and np.shape(stored[found]) == np.shape(x)
        ):
            placed[path] = found
    return placed
