"""Turn a recipe's decisions into a `Plan`, with warnings about the ones that look like mistakes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from optx.spec.algorithms import Muon
from optx.spec.errors import listing
from optx.spec.layout import Layout
from optx.spec.layout.ambiguity import refuse_ambiguous
from optx.spec.layout.blocks import Leaf, resolve, unused
from optx.spec.plan import Entry, Plan, assign, decide
from optx.spec.recipe import Recipe
from optx.spec.selectors import Key, Selector
from optx.spec.tensors import ROLES, Tensor, fold, is_half


def make_plan(recipe: Recipe, tensors: Sequence[Tensor], warnings: Iterable[str] = ()) -> Plan:
    entries = assign(recipe, tensors)
    found = [*warnings, *_idle_selectors(recipe, entries), *_suspects(recipe, entries)]
    return Plan(recipe, entries, [*found, *recipe.notes])


def plan_leaves(recipe: Recipe, leaves: Sequence[Leaf], layout: Layout) -> Plan:
    """The plan for a Flax tree."""
    blocks = resolve(leaves, layout)
    refuse_ambiguous(recipe, blocks, layout)
    idle = [f"the layout's {entry} matches nothing" for entry in unused(blocks, layout)]
    return make_plan(recipe, [tensor for block in blocks for tensor in block.tensors], idle)


def needs_role(recipe: Recipe, tensor: Tensor) -> bool:
    """Whether a `weight` of an unknown kind of module would be treated by its kind."""
    if tensor.role or tensor.key[-1] != "weight":
        return False
    entries = [decide(recipe, replace(tensor, role=role)) for role in (None, *ROLES)]
    return len({entry and entry.treatment for entry in entries}) > 1


def _atoms(recipe: Recipe) -> list[Selector]:
    selectors = [*(group.where for group in recipe.groups), recipe.decay]
    return list(dict.fromkeys(atom for selector in selectors for atom in selector.atoms()))


def _idle_selectors(recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str]:
    for atom in _atoms(recipe):
        if not any(atom.matches(entry.tensor) for entry in entries):
            yield f"{atom!r} matches nothing"
    taken = {entry.group for entry in entries}
    for index, group in enumerate(recipe.groups):
        if index not in taken:
            yield f"group {index} ({group.algorithm}) takes no parameter"
    wants_decay = any(group.weight_decay for group in recipe.groups)
    if wants_decay and not any(entry.weight_decay for entry in entries):
        yield f"nothing decays: decay={recipe.decay!r} matches nothing that has a weight_decay"


def _suspects(recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str]:
    keys = [atom for atom in _atoms(recipe) if isinstance(atom, Key)]
    found: dict[str, list[str]] = {}
    for entry in entries:
        for concern in _concerns(recipe, keys, entry):
            found.setdefault(concern, []).append(fold(entry.name))
    for concern, names in found.items():
        yield f"{concern}: {listing(dict.fromkeys(names))}"


def _concerns(recipe: Recipe, keys: Sequence[Key], entry: Entry) -> Iterator[str]:
    tensor, algorithm = entry.tensor, entry.algorithm
    if tensor.role == "scale" and entry.weight_decay:
        yield "norm weights decay"
    if isinstance(algorithm, Muon):
        if tensor.role in ("embedding", "scale"):
            yield f"Muon takes {'embeddings' if tensor.role == 'embedding' else 'norm weights'}"
        if tensor.fan_in_first and (
            algorithm.factor(*tensor.shape) != algorithm.factor(*tensor.shape[::-1])
        ):
            yield "stored with fan-in first, which changes Muon's factor"
    if entry.is_trained and is_half(tensor.dtype) and not recipe.kahan:
        yield "16-bit parameters lose small updates and decay without kahan=True"
    if tensor.path is not None and any(
        key.matches(tensor) != any(part in key.keys for part in tensor.path) for key in keys
    ):
        yield "Key reads the logical name, and decides otherwise than on the raw path"
    if keys and needs_role(recipe, tensor):
        yield "Key reads 'weight', since the module's kind is unknown (in torch, pass roles=)"
