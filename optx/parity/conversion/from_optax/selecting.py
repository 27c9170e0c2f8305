"""Find a plain rule that picks given tensors, so that a recipe fits other spellings of a model."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from optx.spec.selectors import EVERYTHING, Key, Name, Ndim, Selector
from optx.spec.tensors import ROLES, Tensor

_RANKS = (Ndim(min=2), Ndim(max=1), Ndim(min=2, max=2), Ndim(min=3))
_MOST_KEYS = 12


def selector_for(names: Collection[str], among: Sequence[Tensor]) -> Selector:
    """The plainest selector that takes those of `among` that have these names, and no others."""
    return next(
        selector
        for selector in _guesses(names, among)
        if all(selector.matches(tensor) == (tensor.name in names) for tensor in among)
    )


def _guesses(names: Collection[str], among: Sequence[Tensor]) -> Iterator[Selector]:
    yield EVERYTHING
    yield from _RANKS
    by_key = list(_by_key(names, among))
    for rank in _RANKS:
        within = [tensor for tensor in among if rank.matches(tensor)]
        by_key += [rank & keys for keys in _by_key(names, within)]
    yield from sorted(by_key, key=_complexity)
    escaped = sorted(map(re.escape, names))
    for spellings in ({re.sub(r"\d+", r"\\d+", name) for name in escaped}, escaped):
        yield Name(f"^({'|'.join(sorted(spellings))})$")


def _complexity(selector: Selector) -> int:
    """Roles and ranks mean the same in every model, and other keys do not."""
    keys = [key for atom in selector.atoms() for key in getattr(atom, "keys", [ROLES[0]])]
    return sum(2 if key in (*ROLES, "bias") else 3 for key in keys)


def _by_key(names: Collection[str], among: Sequence[Tensor]) -> Iterator[Selector]:
    inside = [set(tensor.key) for tensor in among if tensor.name in names]
    outside = [set(tensor.key) for tensor in among if tensor.name not in names]
    if keys := _cover(inside, outside):
        yield Key(*keys)
    if keys := _cover(outside, inside):
        yield ~Key(*keys)


def _cover(wanted: list[set[str]], unwanted: list[set[str]]) -> list[str]:
    """A few keys, of which each wanted path has one and no unwanted path has any."""
    taken = set[str]().union(*unwanted)
    keys: list[str] = []
    while wanted:
        counts = Counter(
            key for path in wanted for key in path - taken if key and not key.isdigit()
        )
        if not counts or len(keys) == _MOST_KEYS:
            return []
        keys.append(max(sorted(counts), key=lambda k: (counts[k], k in (*ROLES, "bias"))))
        wanted = [path for path in wanted if keys[-1] not in path]
    return sorted(keys)
