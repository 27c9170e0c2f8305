"""Find the leaves in which Flax fuses layers that torch keeps apart, such as q, k and v.

Their shapes only suggest it. Running both models then shows which part is which, or that it is
not so.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from optx.parity.pairing.candidates import layer_of, stackings
from optx.parity.pairing.models import Models
from optx.spec.layout import Layout
from optx.spec.layout.blocks import View
from optx.spec.tensors import Tensor

_MOST_PARTS = 4

Shares = dict[str, int]


def with_splits(models: Models) -> Layout:
    """The user's layout, and a `split` for each leaf that fits no tensor but several together."""
    matrices = [x for x in models.torch.parameters.values() if len(x.shape) == 2]
    sizes = {x.size for x in models.torch.tensors.values()}
    groups = {
        (_inputs(run[0]), sum(x.size for x in run)): run for run in reversed([*_runs(matrices)])
    }
    found: dict[tuple[str, ...], Shares | None] = {}
    for view in models.views.values():
        path = view.leaf.path[:-1] if view.leaf.is_kernel else view.leaf.path
        if path and len(view.leaf.shape) > 1 and view.leaf.role in ("kernel", None):
            found[path] = _shares(view, path[-1], groups, sizes)
    split = {}
    for path, shares in found.items():
        # The shortest end of the path that names no leaf which needs other shares.
        endings = (path[start:] for start in reversed(range(len(path))))
        alike = (
            x
            for x in endings
            if all(own == shares for p, own in found.items() if p[-len(x) :] == x)
        )
        if shares and (ending := next(alike, None)):
            split[".".join(ending)] = shares
    return replace(models.layout, split={**models.layout.split, **split})


def _inputs(matrix: Tensor) -> int:
    return matrix.shape[0 if matrix.fan_in_first else 1]


def _runs(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    """Those that follow each other in one module, and take as many inputs."""
    for start in range(len(matrices)):
        for run in (matrices[start : start + count] for count in range(2, _MOST_PARTS + 1)):
            kinds = {(tuple(x.name.split(".")[:-2]), _inputs(x), x.role) for x in run}
            if len(run) > 1 and len(kinds) == 1 and run[0].role == "kernel":
                yield run


def _shares(
    view: View, name: str, groups: dict[tuple[int, int], list[Tensor]], sizes: set[int]
) -> Shares | None:
    """How the leaf's outputs are shared out, if no one tensor could hold it but a group can."""
    layers = [
        layer_of(view.leaf, axes).shape
        for axes in stackings(view)
        if axes in ((), (0,), view.stack_axes)
    ]
    for shape in (x for x in layers if len(x) > 1):
        if math.prod(shape) in sizes:
            return None
        if run := groups.get((shape[0], math.prod(shape))):
            unit = math.gcd(*(x.size for x in run))
            shares = {f"{name}_{x.name.split('.')[-2]}": x.size // unit for x in run}
            return None if shape[-1] % sum(shares.values()) else shares
    return None
