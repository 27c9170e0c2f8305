"""Find a tree in a checkpoint, which keeps the paths of its arrays but none of its types."""

from collections.abc import Mapping
from typing import Any

import jax

Path = tuple[str, ...]

_BOX = ("value",)


def plain(path: Any) -> Path:
    """A path as a checkpoint spells it, without the last step into a Flax box."""
    boxed = path and isinstance(path[-1], jax.tree_util.GetAttrKey) and path[-1].name == "value"
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path[: -1 if boxed else None])


def by_path(tree: Any) -> dict[Path, Any]:
    return {plain(path): x for path, x in jax.tree.leaves_with_path(tree)}


def saved_path(saved: Mapping[Path, Any], path: Path) -> Path | None:
    """Flax's boxes leave a last key in a checkpoint, unless it was saved as a pure dict."""
    return next((spelt for spelt in (path, path + _BOX) if spelt in saved), None)


def roots(saved: Mapping[Path, Any], wanted: Any) -> list[Path]:
    """Where most of the paths of `wanted` are found. Several places may be as good."""
    paths = by_path(wanted)
    found: dict[Path, int] = {}
    for spelt in saved:
        for path in {spelt, spelt[:-1] if spelt[-1:] == _BOX else spelt}:
            for cut in range(len(path) + 1):
                if path[cut:] in paths:
                    found[path[:cut]] = found.get(path[:cut], 0) + 1
    most = max(found.values(), default=0)
    return [root for root, number in found.items() if number == most]


def misfit(saved: Mapping[Path, Any], root: Path, wanted: Any, *, weights: bool = False) -> str:
    """The first array that is not in both with the same shape, or an empty string.

    State may be kept in another dtype. `weights` may not, but other arrays may lie among them.
    """

    def form(x: Any) -> str:
        kind = getattr(x, "dtype", "text") if weights else "shape"
        return f"{kind} {tuple(getattr(x, 'shape', None) or ())}"

    taken = set()
    for path, x in by_path(wanted).items():
        spelt = saved_path(saved, root + path)
        found = "absent" if spelt is None else form(saved[spelt])
        if found != form(x):
            return f"{'/'.join(root + path)} should be {form(x)}, and is {found}"
        taken.add(spelt)
    extra = (path for path in saved if path[: len(root)] == root and path not in taken)
    return "" if weights else next((f"{'/'.join(path)} should be absent" for path in extra), "")


def with_types(saved: Mapping[Path, Any], root: Path, wanted: Any) -> Any:
    """The tree `wanted`, with the saved arrays."""
    return jax.tree.map_with_path(
        lambda path, _: saved[saved_path(saved, root + plain(path)) or ()], wanted
    )
