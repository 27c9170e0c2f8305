"""Candidates from names and shapes.

Each kind of evidence gives keys to the leaves and to the tensors, and those with the same key are
candidates. So the time grows with the number of tensors, and not with its square.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optx.parity.arrays import to_numpy
from optx.parity.pairing.by_value import fingerprint
from optx.parity.pairing.candidates import (
    FORCED_AXES,
    PART,
    UNIT_AXES,
    Candidate,
    Table,
    as_declared,
    at,
    declared_axes,
    fits,
    stackings,
)
from optx.parity.pairing.models import STATISTICS, Models, torch_key
from optx.spec.layout.blocks import View
from optx.spec.tensors import Tensor

_SECOND_AXIS = 1.0
"""The cost of a stack on axis 1, which is rare: it counts only where nothing else fits."""
_KEYS = ("weight", "bias", *STATISTICS.values())
_AUTOMATIC = re.compile(r"[A-Z]\w*_\d+")
"""Linen's name for a module that was given none."""

_Signature = tuple[Hashable, tuple[int, ...]]
"""A family of names, and the numbers that say which of its members this is."""


@dataclass(frozen=True, eq=False)
class _Series:
    """Tensors whose names differ only in numbers from 0 up, or a single one."""

    stem: str
    """The name without those numbers."""
    names: tuple[str, ...]
    shape: tuple[int, ...]
    """That of their stack."""


@dataclass(frozen=True)
class _Keys:
    """One kind of evidence. A leaf may be a series if its key is among the series' keys."""

    of_leaf: Callable[[View, tuple[int, ...]], Hashable]
    """Given the shape of the stack that the leaf is taken for."""
    of_series: Callable[[_Series], Iterable[Hashable]]
    names_agree: bool = False
    """If so, the roles and values may differ, and the shape may force another orientation."""


def choose_by_name(models: Models, table: Table, *, copied: bool) -> None:
    """Pair what is open, on the strongest evidence that settles anything.

    After each choice it starts again, since fewer tensors are left and more modules are known to
    correspond. If the weights were `copied`, weak evidence needs equal fingerprints too.
    """
    series = _all_series(table.tensors)
    exact, shared, container = (
        _numbered_alike(models, table, series, sign) for sign in (_exact, _shared, _container)
    )
    anywhere = _Keys(lambda view, _: "", lambda series: [""])
    prints = functools.cache(functools.partial(_fingerprint, models)) if copied else None

    def candidates() -> Iterator[Iterator[Candidate]]:
        yield beside_siblings(models, table)
        same_ending, same_module = _in_modules(models, table)
        for keys in exact, shared, same_ending, container, same_module, anywhere:
            yield _join(models, table, series, keys, None if keys.names_agree else prints)

    while table.open and any(map(table.choose, candidates())):
        pass


def beside_siblings(models: Models, table: Table) -> Iterator[Candidate]:
    """State goes where its module's parameters went, and a fused bias where its kernel went.

    Neither can be found by value while it is all zeros.
    """
    leaves, state = models.flax.leaves, models.flax.state
    siblings = {leaves[i].path[:-1]: x for i, x in table.chosen.items() if i not in state}
    for view in table.open:
        leaf, sibling = view.leaf, siblings.get(view.leaf.path[:-1])
        if sibling and sibling.part and leaf.key == "bias":
            targets = tuple(re.sub("weight$", "bias", name) for name in sibling.targets)
            fit = targets != sibling.targets and all(name in table.tensors for name in targets)
        elif sibling and not sibling.part and view.index in state and not view.declared:
            key = torch_key(leaf.key)
            targets = tuple(name[: name.rfind(".") + 1] + key for name in sibling.targets)
            fit = all(name in table.tensors and name in models.torch.buffers for name in targets)
        else:
            continue
        if fit and math.prod(stackings(view).get(sibling.stack_axes, [0])) == len(targets):
            tensor, starts = (
                table.tensors[targets[0]],
                at(sibling.part.start if sibling.part else 0),
            )
            for cost, way in fits(leaf, sibling.stack_axes, targets, tensor, None, starts):
                if cost == (PART if sibling.part else 0):
                    yield Candidate(view.index, way.ordered_as(sibling))


def _join(
    models: Models,
    table: Table,
    all_series: Iterable[_Series],
    keys: _Keys,
    prints: Callable[[int | str], int] | None,
) -> Iterator[Candidate]:
    """The candidates of the leaves and series that have the same key, size and fingerprint."""
    # State is paired only with what has the same last name, whichever side calls it state.
    state = [models.name(view) for view in table.open if view.index in models.flax.state]
    state += table.tensors.keys() & models.torch.buffers
    state_keys = {key: key for key in (*STATISTICS.values(), *map(torch_key, state))}
    index: dict[Hashable, list[_Series]] = {}
    for series in all_series:
        if not any(None in table.taken.get(name, ()) for name in series.names):
            size = table.tensors[series.names[0]].size * len(series.names)
            values = prints and sum(map(prints, series.names))
            rest = size, values, state_keys.get(torch_key(series.names[0]))
            for key in keys.of_series(series):
                index.setdefault((key, series.shape, rest), []).append(series)
    # Leaves that nothing here tells apart have the same candidates, which are listed once.
    groups: dict[tuple[Any, ...], list[View]] = {}
    for view in table.open:
        block = models.block_of[view.index]
        size = block.tensors[0].size * len(block.tensors)
        values = prints and sum(prints(part.index) for part in block.views)
        rest = size, values, state_keys.get(torch_key(models.name(view)))
        ways = ((x, (keys.of_leaf(view, n), n, rest)) for x, n in stackings(view).items())
        leaf, declared = view.leaf, view.declared and view.merges
        kind = leaf.shape, leaf.role, leaf.role and leaf.key, declared, _before(models, view)
        groups.setdefault((kind, *ways), []).append(view)
    for (_, *ways_to_stack), (view, *others) in groups.items():
        name = models.name(view)
        for stack_axes, key in ways_to_stack:
            for series in index.get(key, ()):
                agree = not keys.names_agree or _end_alike(name, series.names[0])
                for way in _ways(models, view, stack_axes, series, keys.names_agree):
                    yield way._replace(suffices=agree and not others)


def _fingerprint(models: Models, which: int | str) -> int:
    """That of a leaf, by its index, or of a tensor, by its name."""
    x = models.torch.values[which] if isinstance(which, str) else models.flax.arrays[which]
    return int(fingerprint(to_numpy(x)))


def _before(models: Models, view: View) -> int:
    """How many elements come before the leaf, where the user's layout fuses it with others."""
    views = models.block_of[view.index].views
    return sum(math.prod(other.leaf.shape) for other in views[: views.index(view)])


def _ways(
    models: Models, view: View, stack_axes: tuple[int, ...], series: _Series, names_agree: bool
) -> Iterator[Candidate]:
    """The ways in which the leaf fits the series, as far as a name can vouch for them."""
    leaf, target = view.leaf, models.torch.tensors[series.names[0]]
    if not names_agree and leaf.role and target.role and leaf.role != target.role:
        return
    declared = declared_axes(view, stack_axes, target.name, models.hints)
    allowed = [0, PART]
    if names_agree and declared is None:
        is_matrix = len(leaf.shape) - len(stack_axes) == 2
        allowed += [UNIT_AXES, FORCED_AXES] if is_matrix else [UNIT_AXES]

    def starts(rows: int, _: int) -> list[int]:
        return [rows * _before(models, view) // math.prod(leaf.shape)]

    for cost, way in fits(leaf, stack_axes, series.names, target, declared, starts):
        if cost in allowed:
            way = as_declared(way, view, models.block_of[view.index], models.hints)
            yield Candidate(view.index, way, cost + _SECOND_AXIS * (stack_axes == (1,)))


def _numbered_alike(
    models: Models,
    table: Table,
    all_series: Iterable[_Series],
    sign: Callable[[str, str, Collection[str]], _Signature | None],
) -> _Keys:
    """Equal signatures. `Dense_1` of `Dense_0, Dense_1` is not `dense1` of `dense1, dense2`."""
    ours = [block.tensors[0].name for block in models.blocks]
    (our_root, our_words), (their_root, their_words) = _vocabulary(ours), _vocabulary(table.tensors)
    own = {name: sign(name, our_root, their_words) for name in ours}

    @functools.cache
    def of_series(series: _Series) -> list[_Signature]:
        # A stack that the layout declares has the name of its first layer.
        forms = [(False, series.stem), (True, series.names[0])][: 2 if series.shape else 1]
        signed = ((declared, sign(name, their_root, our_words)) for declared, name in forms)
        return [((series.shape, declared, s[0]), s[1]) for declared, s in signed if s]

    our_members = _members(own.values())
    their_members = _members(key for series in all_series for key in of_series(series))

    @functools.cache
    def count_alike(family: tuple[tuple[int, ...], bool, Hashable]) -> bool:
        here, there = our_members[family[2]], their_members.get(family, set())
        # A tree may leave out the layers that torch has frozen.
        return here <= there if sign is _exact else here == there

    def of_leaf(view: View, stack_shape: tuple[int, ...]) -> Hashable:
        if signature := own[models.name(view)]:
            family = (stack_shape, bool(view.stack_axes), signature[0])
            return (family, signature[1]) if count_alike(family) else None
        return None

    return _Keys(of_leaf, of_series, names_agree=sign is not _container)


def _exact(name: str, root: str, known: Collection[str]) -> _Signature:
    return words(name), _numbers(name)


def _shared(name: str, root: str, known: Collection[str]) -> _Signature:
    """Without the `root` of wrappers, and with only the words `known` to the other side."""
    name = name.removeprefix(root)
    return frozenset(x for x in words(name) if x in known and x != "weight"), _numbers(name)


def _container(name: str, root: str, known: Collection[str]) -> _Signature | None:
    """The outermost numbered module, unless that is the tensor's own."""
    found = re.match(r"(\D*)(\d+)", ".".join(name.removeprefix(root).split(".")[:-2]))
    return found and (frozenset(x for x in words(found[1]) if x in known), (int(found[2]),))


def _vocabulary(names: Collection[str]) -> tuple[str, set[str]]:
    """The prefix of the modules that hold everything, and the words that occur after it."""
    shared = common_start(name.split(".")[:-2] for name in names)
    root = "".join(f"{part}." for part in itertools.takewhile(lambda x: not _numbers(x), shared))
    return root, {word for name in names for word in words(name.removeprefix(root))}


def _members(signatures: Iterable[_Signature | None]) -> dict[Hashable, set[tuple[int, ...]]]:
    """The numbers that occur in each family."""
    families: dict[Hashable, set[tuple[int, ...]]] = {}
    for family, member in filter(None, signatures):
        families.setdefault(family, set()).add(member)
    return families


def _in_modules(models: Models, table: Table) -> tuple[_Keys, _Keys]:
    """Being in the torch module that holds the leaf's nearest relatives that are paired already.

    Returns:
        That evidence for names that also end the same, and for any names.
    """
    holders: dict[tuple[str, ...], list[str]] = {}
    for index, placement in table.chosen.items():
        path, parts = models.flax.leaves[index].path, placement.targets[0].split(".")
        for depth in range(1, len(path)):
            module = parts[: depth - len(path)]
            holders[path[:depth]] = common_start([holders.get(path[:depth], module), module])

    def holder(view: View, _: object = None) -> str:
        path = view.leaf.path
        around = (path[:depth] for depth in range(len(path) - 1, 0, -1))
        return ".".join(next((holders[x] for x in around if x in holders), ()))

    def modules(series: _Series) -> list[str]:
        parts = series.names[0].split(".")
        return [".".join(parts[:depth]) for depth in range(len(parts))]

    same_ending = _Keys(
        lambda view, _: (holder(view), _ending(models.name(view))),
        lambda series: itertools.product(modules(series), [_ending(series.stem)]),
    )
    return same_ending, _Keys(holder, modules)


def _all_series(tensors: Mapping[str, Tensor]) -> list[_Series]:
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
            series.append(_Series(".".join(filter(None, pattern)), names, shape))
    return series


@functools.lru_cache(1 << 14)
def words(name: str) -> tuple[str, ...]:
    """`Block_0.q_proj` and `block.0.q.proj` have the same words."""
    module, key = name.rpartition(".")[0], torch_key(name)
    return tuple(re.findall(r"[a-z]+", f"{module}.{key}".lower()))


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _ending(name: str) -> Hashable:
    """The module and the key. The number in an automatic name is no evidence."""
    last = ".".join(name.split(".")[-2:])
    return name if _AUTOMATIC.match(last) else (words(last), _numbers(last))


def _end_alike(flax_name: str, torch_name: str) -> bool:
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


def common_start(paths: Iterable[Sequence[str]]) -> list[str]:
    columns = zip(*paths, strict=False)
    return [column[0] for column in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
