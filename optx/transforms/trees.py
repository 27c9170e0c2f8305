"""Read any parameter container: dicts, `FrozenDict`, boxes, NNX state, Equinox modules."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optx.spec.layout.blocks import Leaf
from optx.spec.tensors import role_by_class_name

_WEIGHT_KEYS = ("weight", "kernel", "embedding", "scale")


def describe(tree: Any) -> tuple[Leaf, ...]:
    """The tree's leaves, in the order of `jax.tree.leaves`, without a sole `params` root."""
    leaves = list(walk(tree))
    if all(len(leaf.path) > 1 and leaf.path[0] == "params" for leaf in leaves):
        leaves = [dataclasses.replace(leaf, path=leaf.path[1:]) for leaf in leaves]
    return tuple(leaves)


def walk(
    node: Any, path: tuple[str, ...] = (), role: str | None = None, keeps_key: bool = False
) -> Iterator[Leaf]:
    """The tree's leaves, with their raw paths."""
    children, _ = jax.tree_util.tree_flatten_with_path(
        node, is_leaf=lambda child: child is not node
    )
    if children and not children[0][0]:  # Only a leaf is its own child, with an empty path.
        dtype = node.dtype if hasattr(node, "dtype") else jax.numpy.result_type(node)
        yield Leaf(path, tuple(np.shape(node)), str(dtype), role, keeps_key)
    elif _is_box(node):
        for _, child in children:
            yield from walk(child, path, role, keeps_key)
    else:
        keys = [_components(entry) for (entry,), _ in children]
        # Only one of a module's arrays can be spelled `weight`.
        weight = next((key for key in _WEIGHT_KEYS if (key,) in keys), None)
        for key, (_, child) in zip(keys, children, strict=True):
            is_weight = key == ("weight",) and not isinstance(node, dict)
            yield from walk(
                child,
                (*path, *key),
                role_by_class_name(type(node).__mro__) if is_weight else None,
                keeps_key=len(key) == 1 and key[0] in _WEIGHT_KEYS and key[0] != weight,
            )


def _is_box(node: Any) -> bool:
    """By type, since `value` is also a real key; by name, since Flax is not a dependency."""
    return any(
        cls.__module__.startswith("flax.") and cls.__name__ in ("AxisMetadata", "Variable")
        for cls in type(node).__mro__
    )


def _components(entry: Any) -> tuple[str, ...]:
    key = next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))
    # `flatten_dict` leaves whole paths as keys, in tuples or joined by slashes.
    return tuple(map(str, key)) if isinstance(key, tuple) else tuple(str(key).split("/"))
