"""Let an Optax chain's mask and label functions see the real shapes while it runs on stand-ins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

import jax

_LABELLERS = ("mask", "param_labels")


@contextmanager
def real_labels(tx: Any, real: Any) -> Iterator[None]:
    """`optax.masked` and `optax.partition` keep these functions in closures, and offer no hook."""
    shapes = dict(jax.tree.leaves_with_path(real))

    def on_real_shapes(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda tree: function(
            jax.tree.map_with_path(lambda path, x: shapes.get(path, x), tree)
        )

    originals = [(cell, cell.cell_contents) for cell in _labellers(tx, set(), 0)]
    try:
        for cell, function in originals:
            cell.cell_contents = on_real_shapes(function)
        yield
    finally:
        for cell, function in originals:
            cell.cell_contents = function


def _labellers(node: Any, seen: set[int], depth: int) -> Iterator[CellType]:
    if id(node) in seen or depth > 40:
        return
    seen.add(id(node))
    children: list[Any] = []
    if isinstance(node, FunctionType) and (node.__module__ or "").startswith("optax."):
        for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # A variable that was never assigned.
                continue
            if name not in _LABELLERS:
                children.append(value)
            elif (
                id(cell) not in seen
                and callable(value)
                and all(map(callable, jax.tree.leaves(value)))
            ):
                seen.add(id(cell))
                yield cell
    elif isinstance(node, MethodType):
        children = [node.__self__]
    elif isinstance(node, dict | list | tuple):
        children = list(node.values() if isinstance(node, dict) else node)
    elif type(node).__module__.startswith("optax."):
        children = list(getattr(node, "__dict__", {}).values())
    for child in children:
        yield from _labellers(child, seen, depth + 1)
