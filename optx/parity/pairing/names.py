"""What the two sides' names have in common. A number counts only where both count alike."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from optx.parity.pairing.models import STATISTICS, torch_key
from optx.spec.tensors import Tensor

Signature = tuple[Hashable, tuple[int, ...]]
"""A family of names, and which of its members this is."""

_KEYS = ("weight", "bias", *STATISTICS.values())
_AUTOMATIC = re.compile(r"[A-Z]\w*_\d+")
"""Linen's name for a module that was given none."""


@dataclass(frozen=True, eq=False)
class Series:
    """Tensors whose names differ only in numbers from 0 up, or a single one."""

    stem: str
    """The name without those numbers."""
    names: tuple[str, ...]
    shape: tuple[int, ...]
    """That of their stack."""


def all_series(tensors: Mapping[str, Tensor]) -> list[Series]:
    runs: dict[tuple[str | None, ...], dict[tuple[int, ...], str]] = {}
    for name in tensors:
        parts = name.split(".")
        numbered = [i for i, part in enumerate(parts) if part.isdecimal()]
        for depth in range(3):
            for chosen in itertools.combinations(numbered, depth):
                pattern = tuple(None if i in chosen else part for i, part in enumerate(parts))
                runs.setdefault(pattern, {})[tuple(int(parts[i]) for i in chosen)] = name
    series = []
    for pattern, members in runs.items():
        shape = tuple(max(numbers) + 1 for numbers in zip(*members, strict=True))
        alike = len({tensors[name].shape for name in members.values()}) == 1
        if alike and math.prod(shape) == len(members):
            names = tuple(members[key] for key in sorted(members))
            series.append(Series(".".join(filter(None, pattern)), names, shape))
    return series


def words(name: str) -> tuple[str, ...]:
    """`Block_0.q_proj` and `block.0.q.proj` have the same words."""
    module, key = name.rpartition(".")[0], torch_key(name)
    return tuple(re.findall(r"[a-z]+", f"{module}.{key}".lower()))


def numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def ending(name: str) -> Hashable:
    """The module and the key. The number in an automatic name is no evidence."""
    last = ".".join(name.split(".")[-2:])
    return name if _AUTOMATIC.match(last) else (words(last), numbers(last))


def end_alike(flax_name: str, torch_name: str) -> bool:
    """Whether a word for the innermost module of one name is in the other."""
    ours, theirs = _innermost(flax_name), _innermost(torch_name)
    if not theirs:  # A `Sequential` only numbers its modules, as linen's `layers_0` does.
        return not _AUTOMATIC.fullmatch(ours)
    return any(
        set(words(module)) & set(words(other))
        for module, other in ((ours, torch_name), (theirs, flax_name))
    )


def _innermost(name: str) -> str:
    return next((x for x in reversed(name.split(".")) if words(x) and x not in _KEYS), "")


class Vocabulary:
    """Signatures of one side's names, which leave out what the other side never says."""

    def __init__(self, own: Iterable[str], other: Iterable[str]) -> None:
        self._root, other = _root(own), list(other)
        root = _root(other)
        self._known = {word for name in other for word in words(name.removeprefix(root))}

    def exact(self, name: str) -> Signature:
        return words(name), numbers(name)

    def shared(self, name: str) -> Signature:
        """The same for a tensor inside more wrappers, or under other names for its containers."""
        name = name.removeprefix(self._root)
        return frozenset(self._known.intersection(words(name)) - {"weight"}), numbers(name)

    def container(self, name: str) -> Signature | None:
        """The outermost numbered module, unless that is the tensor's own."""
        outer = ".".join(name.removeprefix(self._root).split(".")[:-2])
        found = re.match(r"(\D*)(\d+)", outer)
        return found and (frozenset(self._known.intersection(words(found[1]))), (int(found[2]),))


def common_start(paths: Iterable[Sequence[str]]) -> list[str]:
    columns = zip(*paths, strict=False)
    return [column[0] for column in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]


def _root(names: Iterable[str]) -> str:
    """The modules that hold everything."""
    shared = common_start(name.split(".")[:-2] for name in names)
    return "".join(f"{part}." for part in itertools.takewhile(lambda x: not numbers(x), shared))


Signer = Callable[[Vocabulary, str], Signature | None]


def members(signatures: Iterable[Signature | None]) -> dict[Hashable, set[tuple[int, ...]]]:
    """The numbers that occur in each family."""
    families: dict[Hashable, set[tuple[int, ...]]] = {}
    for family, member in filter(None, signatures):
        families.setdefault(family, set()).add(member)
    return families
