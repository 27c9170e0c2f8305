"""Read any parameter container: dicts, `FrozenDict`, boxes, NNX state, Equinox modules."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from optx.spec.errors import OptxError
from optx.spec.layout.blocks import Leaf
from optx.spec.tensors import names_a_convolution, role_by_class_name

_WEIGHT_KEYS = ("weight", "kernel", "embedding", "scale")
_NNX_STATE = ("BatchStat", "RngState", "Cache", "Intermediate", "Perturbation")
_NNX_SHARDINGS = ("out_sharding", "optimizer_sharding", "sharding_names", "sharding")
"""The metadata that shards a variable. The last two are older names of the first."""
_LINEN_STATE = ("batch_stats", "cache", "intermediates", "perturbations")


def describe(tree: Any) -> tuple[Leaf, ...]:
    """The tree's leaves, in the order of `jax.tree.leaves`, without a sole `params` root."""
    leaves = list(walk(tree))
    if all(_collection(leaf) == "params" for leaf in leaves):
        leaves = [dataclasses.replace(leaf, path=leaf.path[1:]) for leaf in leaves]
    return tuple(leaves)


def describe_model(model: Any) -> tuple[Leaf, ...]:
    """As `describe`, for an NNX module or linen's variables, which hold more than parameters."""
    leaves = describe(model)
    if {_collection(leaf) for leaf in leaves} - set(_LINEN_STATE) == {"params"}:
        return tuple(
            dataclasses.replace(leaf, path=leaf.path[1:])
            if _collection(leaf) == "params"
            else dataclasses.replace(leaf, is_parameter=False)
            for leaf in leaves
        )
    are_parameters = [
        not _is_from_flax(node, _NNX_STATE)
        for node in jax.tree.leaves(model, is_leaf=is_box)
        for _ in jax.tree.leaves(node)
    ]
    return tuple(
        dataclasses.replace(leaf, is_parameter=flag)
        for leaf, flag in zip(leaves, are_parameters, strict=True)
    )


def _collection(leaf: Leaf) -> str | None:
    return leaf.path[0] if len(leaf.path) > 1 else None


def walk(
    node: Any, path: tuple[str, ...] = (), module: Sequence[type] = (), keeps_key: bool = False
) -> Iterator[Leaf]:
    """The tree's leaves, with their raw paths. `module` has the classes of a `weight`'s owner."""
    children, _ = jax.tree_util.tree_flatten_with_path(
        node, is_leaf=lambda child: child is not node
    )
    if children and not children[0][0]:  # Only a leaf is its own child, with an empty path.
        dtype = node.dtype if hasattr(node, "dtype") else jax.numpy.result_type(node)
        shape, role = tuple(np.shape(node)), role_by_class_name(module)
        yield Leaf(path, shape, str(dtype), role, keeps_key, True, names_a_convolution(module))
    elif is_box(node):
        for _, child in children:
            yield from walk(child, path, module, keeps_key)
    else:
        keys = [_components(entry) for (entry,), _ in children]
        siblings = set(keys)
        for key, (_, child) in zip(keys, children, strict=True):
            is_weight = key == ("weight",) and not isinstance(node, dict)
            yield from walk(
                child,
                (*path, *key),
                type(node).__mro__ if is_weight else (),
                keeps_key=_yields_its_name(key, siblings),
            )


def _yields_its_name(key: tuple[str, ...], siblings: set[tuple[str, ...]]) -> bool:
    """Only one of a module's arrays can be spelled `weight`."""
    if not key or key[-1] not in _WEIGHT_KEYS:
        return False
    earlier = _WEIGHT_KEYS[: _WEIGHT_KEYS.index(key[-1])]
    return any((*key[:-1], other) in siblings for other in earlier)


def is_box(node: Any) -> bool:
    """By type, since `value` is also a real key."""
    return _is_from_flax(node, ("AxisMetadata", "Variable"))


def without_sharding(box: Any) -> Any:
    """The box, with annotations that leave its array whole on every device."""
    if _is_from_flax(box, ("Variable",)):
        keys = [key for key in _NNX_SHARDINGS if key in box.get_metadata()]
        return box.replace(**dict.fromkeys(keys))
    return box.replace(names=(None,) * box.value.ndim) if hasattr(box, "names") else box


def flatten_like(structure: Any, tree: Any, what: str) -> list[Any]:
    """What `tree` has at each leaf of the parameters' `structure`. An error calls it `what`."""
    try:
        return list(structure.flatten_up_to(tree))
    except (ValueError, TypeError) as error:
        raise OptxError(f"the {what} and params are different trees: {str(error)[:300]}") from None


def flatten_through_boxes(params: Any, tree: Any, what: str) -> list[Any]:
    """As `flatten_like`, for a tree whose boxes may be annotated unlike those of `params`."""
    nodes, structure = jax.tree.flatten(params, is_leaf=is_box)
    found = []
    for node, part in zip(nodes, flatten_like(structure, tree, what), strict=True):
        if is_box(node) and is_box(part):
            node, part = _contents(node), _contents(part)
        found += flatten_like(jax.tree.structure(node), part, what)
    return found


def unboxed(tree: Any) -> Any:
    """The tree with each of Flax's boxes replaced by what it holds."""
    return jax.tree.map(lambda x: _contents(x)[0] if is_box(x) else x, tree, is_leaf=is_box)


def _contents(box: Any) -> list[Any]:
    return jax.tree.leaves(box, is_leaf=lambda child: child is not box)


def _is_from_flax(node: Any, classes: tuple[str, ...]) -> bool:
    """By name, since Flax is not a dependency."""
    return any(
        cls.__module__.startswith("flax.") and cls.__name__ in classes for cls in type(node).__mro__
    )


def _components(entry: Any) -> tuple[str, ...]:
    key = next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))
    # `flatten_dict` leaves whole paths as keys, in tuples or joined by slashes.
    return tuple(map(str, key)) if isinstance(key, tuple) else tuple(str(key).split("/"))
