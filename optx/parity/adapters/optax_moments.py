"""Find the moments in the state of any Optax chain, leaf by leaf."""

from dataclasses import dataclass
from typing import Any

import jax

from optx.spec.errors import OptxError
from optx.transforms.state import SLOTS, RecipeState, check_version

# Where Optax's own states keep what, by class name, since some of them are in `contrib`.
_SLOTS = {
    "RecipeState": {slot: slot for slot in SLOTS},
    "ScaleByAdamState": {"mu": "mu", "nu": "nu"},
    "MuonState": {"mu": "momentum"},
}
_TRANSIENT = ("acc_grads",)


@dataclass(frozen=True)
class Positions:
    """For each leaf of the parameters, where its slots are among the state's flat leaves."""

    slots: list[dict[str, int]]
    foreign: list[str]
    """Parts of the state that are shaped like parameters, and that torch has no twin for."""


def find_moments(state: Any, params: Any) -> Positions:
    index = {_plain(path): i for i, (path, _) in enumerate(jax.tree.leaves_with_path(params))}
    owners: dict[Any, dict[str, str]] = {}

    for path, node in jax.tree.leaves_with_path(
        state, is_leaf=lambda x: type(x).__name__ in _SLOTS
    ):
        if type(node).__name__ in _SLOTS:
            owners[path] = _SLOTS[type(node).__name__]
        if isinstance(node, RecipeState):
            check_version(node._replace(version=jax.tree.leaves(node.version)[0]))
    slots: list[dict[str, int]] = [{} for _ in index]
    foreign = []
    for position, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
        owner = next((o for o in owners if path[: len(o)] == o), None)
        if owner is not None:
            slot = owners[owner].get(path[len(owner)].name)
            if slot is None:
                continue
            leaf = index.get(_plain(path[len(owner) + 1 :]))
            if leaf is None:
                raise OptxError(
                    f"the Optax state holds {jax.tree_util.keystr(path)}, which params lacks"
                )
            if slot in slots[leaf]:
                raise OptxError(
                    f"the Optax state has {slot} twice for "
                    f"{jax.tree_util.keystr(path[len(owner) + 1 :])}"
                )
            slots[leaf][slot] = position
        elif getattr(x, "ndim", 0) and not any(
            getattr(key, "name", "") in _TRANSIENT for key in path
        ):
            foreign.append(jax.tree_util.keystr(path))
    return Positions(slots, foreign)


def _plain(path: Any) -> tuple[str, ...]:
    """A path without the step into a box, which `nnx.Optimizer` adds and takes away."""
    boxed = path and isinstance(path[-1], jax.tree_util.GetAttrKey) and path[-1].name == "value"
    return tuple(map(str, path[:-1] if boxed else path))
