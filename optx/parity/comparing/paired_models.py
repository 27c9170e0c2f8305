"""Two models whose tensors are paired, and what each side calls a place in them."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from optx.parity.arrays import Array
from optx.parity.pairing.by_name import common_start
from optx.parity.pairing.candidates import Placements
from optx.parity.pairing.jax_run import Program
from optx.parity.pairing.models import Models
from optx.parity.pairing.torch_run import Weights
from optx.spec.errors import listing
from optx.spec.tensors import fold

_KEYS = re.compile(r"(weight|bias)(_[ih]h\w*)?|running_(mean|var)")
"""They add nothing to the name of a module."""


class Place(NamedTuple):
    """A module, or the operations between modules. Each module is given by one of its tensors."""

    after: tuple[str, ...]
    """The modules whose outputs agree, and lead there."""
    at: str | None
    """The first module whose output does not agree. None stands for the loss."""
    is_inside: bool
    """Whether the difference begins inside that module, and not on the way to it."""

    @property
    def kind(self) -> tuple[str, bool]:
        """It is the same for the same place in each of a model's repeated blocks."""
        return fold(module_of(self.at or "")), self.is_inside

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*(() if self.is_inside else self.after), *([self.at] if self.at else ()))


def module_of(name: str) -> str:
    """The module of a `weight` or a `bias`. A tensor with a name of its own stands for itself."""
    module, _, key = name.rpartition(".")
    return module if module and _KEYS.fullmatch(key) else name


@dataclass(frozen=True)
class PairedModels:
    models: Models
    chosen: Placements
    program: Program
    """The steps that lead to the JAX model's loss."""

    @property
    def tolerance(self) -> float:
        """A narrower gap between activations may come from constants that were rounded."""
        return 2e-2 if self.program.has_16_bit_constants else 1e-4

    @functools.cached_property
    def leaves_of(self) -> dict[str, list[int]]:
        """For each of torch's tensors that has a twin, the leaves that hold it."""
        found: dict[str, list[int]] = {}
        for leaf, placement in self.chosen.items():
            for name in placement.targets:
                found.setdefault(name, []).append(leaf)
        return found

    def layers(
        self, leaf: int, array: Any, in_torch: Weights
    ) -> Iterator[tuple[str, Array, Array]]:
        """For each layer of a leaf: torch's name, its values in torch, and those in `array`."""
        placement, described = self.chosen[leaf], self.models.flax.leaves[leaf]
        for name, layer in zip(
            placement.targets, placement.view(described).to_logical(array), strict=True
        ):
            yield name, placement.part_of(in_torch(name)), layer

    def in_flax(self, name: str, *, module: bool = False) -> str:
        """The path of a tensor's twin or of that leaf's module, and its layer in a stack."""
        if name not in self.leaves_of:
            return "no twin"
        leaves = self.leaves_of[name]
        paths = [
            self.models.flax.labels[leaf].removeprefix("params/").split("/") for leaf in leaves
        ]
        if module and module_of(name) != name:
            paths = [path[:-1] or path for path in paths]
        shared = common_start(path[:-1] for path in paths)
        parts = "+".join("/".join(path[len(shared) :]) for path in paths)
        targets = self.chosen[leaves[0]].targets
        return "/".join([*shared, parts]) + (f"[{targets.index(name)}]" if targets[1:] else "")

    def parameters_at(self, places: Iterable[Place]) -> tuple[str, ...]:
        modules = dict.fromkeys(module_of(name) for place in places for name in place.tensors)
        names = self.models.torch.parameters
        return tuple(name for module in modules for name in names if module_of(name) == module)

    def describe(self, place: Place) -> str:
        """The place in both sides' names, as in "in blocks.0.norm (Flax: Block_0/LayerNorm_0)"."""
        if not place.tensors:
            return "before the loss"
        outer, modules = _in_one_module(list(map(module_of, place.tensors)), ".")
        if place.at is None:
            where = f"after {listing(modules)}"
        elif len(modules) > 1:
            where = f"between {listing(modules[:-1])} and {modules[-1]}"
        else:
            where = f"{'in' if place.is_inside else 'before'} {modules[0]}"
        scope, twins = _in_one_module([self.in_flax(x, module=True) for x in place.tensors], "/")
        in_flax = f"{listing(twins)} of {scope}" if scope else listing(twins)
        return f"in {outer}, {where} (Flax: {in_flax})" if outer else f"{where} (Flax: {in_flax})"


def _in_one_module(names: list[str], separator: str) -> tuple[str, list[str]]:
    """The module that holds several others, if one does, and their names inside it."""
    paths = [name.split(separator) for name in names]
    shared = common_start(path[:-1] for path in paths) if names[1:] else []
    while shared and any(path[len(shared)].partition("[")[0].isdigit() for path in paths):
        shared.pop()  # A number alone is no name.
    return separator.join(shared), [separator.join(path[len(shared) :]) for path in paths]
