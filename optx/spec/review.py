"""Review a recipe's decisions: refuse rules that miss, and note in a `Plan` what looks odd."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from optx.spec.algorithms import Frozen, Muon
from optx.spec.errors import OptxError, listing
from optx.spec.fan_in import FanIn
from optx.spec.layout import Layout
from optx.spec.layout.ambiguity import refuse_ambiguous
from optx.spec.layout.blocks import Leaf, resolve, unused
from optx.spec.plan import Entry, Plan, assign, decide
from optx.spec.recipe import Group, Recipe, is_required
from optx.spec.selectors import Key, Selector, wanted_names
from optx.spec.tensors import ROLES, Tensor, fold, is_half

_LONGEST_COMPARED = 100
_HEAD = re.compile(r"(^|\.)((\w+_)?head|classifier|score|logits(_dense)?|unembed\w*|embed_out)\.")


def make_plan(
    recipe: Recipe,
    tensors: Sequence[Tensor],
    caveats: Iterable[str] = (),
    stacks: Iterable[Sequence[str]] = (),
) -> Plan:
    """The plan for a whole model, with its warnings.

    Args:
        recipe: The recipe.
        tensors: All of the model's logical tensors.
        caveats: The caller's own warnings, which come first.
        stacks: For each scanned leaf, the names of its layers' tensors, which share its state.
    """
    entries = assign(recipe, tensors)
    refuse_misses(recipe, tensors)
    found = [*caveats, *_unused_rules(recipe, entries), *_likely_mistakes(recipe, entries)]
    return Plan(recipe, entries, [*found, *recipe.notes], stacks)


def refuse_misses(recipe: Recipe, tensors: Sequence[Tensor]) -> None:
    """Refuse a group that must take some of a whole model's tensors, and takes none."""
    for index, group in enumerate(recipe.groups if tensors else ()):
        if not is_required(group):
            continue
        # A name is no less right because the model freezes that parameter for now.
        seen = (t if group.required else replace(t, trainable=True) for t in tensors)
        entries = (decide(recipe, tensor) for tensor in seen)
        if not any(entry and entry.group == index for entry in entries):
            raise OptxError(
                f"the required group {group.name or index} ({group.algorithm}, "
                f"where={group.where!r}) takes no parameter{_cause_of_miss(group, tensors)}. "
                "If that is meant, set required=False"
            )


def _cause_of_miss(group: Group, tensors: Sequence[Tensor]) -> str:
    if any(map(group.where.matches, tensors)):
        return ", since all that it matches are frozen or go to earlier groups"
    for rule in wanted_names(group.where):
        if not any(map(rule.matches, tensors)):
            text = re.sub(r"\\d\W?|[^\w.]", "", rule.regex)[:_LONGEST_COMPARED]

            def shared(name: str, text: str = text) -> int:
                blocks = SequenceMatcher(None, text, name).get_matching_blocks()
                return sum(block.size**2 for block in blocks)

            nearest = sorted((tensor.name for tensor in tensors), key=shared, reverse=True)[:3]
            return f". The nearest names to {rule!r} are {listing(nearest)}"
    return ""


def plan_leaves(recipe: Recipe, leaves: Sequence[Leaf], layout: Layout) -> Plan:
    """The plan for a Flax tree."""
    blocks = resolve(leaves, layout)
    refuse_ambiguous(recipe, blocks)
    idle = [f"the layout's {entry} matches nothing" for entry in unused(blocks, layout)]
    stacks = [[tensor.name for tensor in block.tensors] for block in blocks]
    return make_plan(recipe, [tensor for block in blocks for tensor in block.tensors], idle, stacks)


def needs_role(recipe: Recipe, tensor: Tensor) -> bool:
    """Whether a `weight` of an unknown kind of module would be treated by its kind."""
    if tensor.role or tensor.key[-1] != "weight":
        return False
    entries = [decide(recipe, replace(tensor, role=role)) for role in (None, *ROLES)]
    return len({entry and entry.treatment for entry in entries}) > 1


def _atoms(recipe: Recipe) -> list[Selector]:
    """The single selectors that the recipe's rules are combined from."""
    selectors = [*(group.where for group in recipe.groups), recipe.decay]
    return list(dict.fromkeys(atom for selector in selectors for atom in selector.atoms()))


def _unused_rules(recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str]:
    for atom in _atoms(recipe):
        if not any(atom.matches(entry.tensor) for entry in entries):
            yield f"{atom!r} matches nothing"
    taken = {entry.group for entry in entries}
    for index, group in enumerate(recipe.groups):
        # A Frozen group has nothing left to do where the model freezes its parameters itself.
        is_done = isinstance(group.algorithm, Frozen) and None in taken
        if index not in taken and not is_done:
            yield f"group {group.name or index} ({group.algorithm}) takes no parameter"
    wants_decay = any(group.weight_decay for group in recipe.groups)
    if wants_decay and not any(entry.weight_decay for entry in entries):
        yield f"nothing decays: decay={recipe.decay!r} matches nothing that has a weight_decay"


def _likely_mistakes(recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str]:
    keys = [atom for atom in _atoms(recipe) if isinstance(atom, Key)]
    found: dict[str, list[str]] = {}
    for entry in entries:
        for concern in _concerns(recipe, keys, entry):
            found.setdefault(concern, []).append(fold(entry.name))
    for concern, names in found.items():
        yield f"{concern}: {listing(dict.fromkeys(names))}"
    if heads := [e.name for e in _heads(entries) if isinstance(e.algorithm, Muon)]:
        concern = "Muon takes what looks like an output head, which usually gets AdamW"
        yield f"{concern}: {listing(heads)}"


def _heads(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Matrices outside the numbered layers, with a head's name or a vocabulary's shape."""
    vocabularies = {e.shape for e in entries if e.tensor.role == "embedding"}
    for entry in entries:
        if entry.tensor.role != "embedding" and fold(entry.name) == entry.name:
            has_the_shape = entry.shape in vocabularies and len(set(entry.shape)) > 1
            if has_the_shape or _HEAD.search(entry.name) or entry.name == "fc.weight":
                yield entry


def _concerns(recipe: Recipe, keys: Sequence[Key], entry: Entry) -> Iterator[str]:
    tensor, algorithm = entry.tensor, entry.algorithm
    if tensor.key[-1] == "scale" and entry.weight_decay:
        yield "norm weights decay"
    if isinstance(algorithm, Muon) and tensor.role in ("embedding", "scale"):
        yield f"Muon takes {'embeddings' if tensor.role == 'embedding' else 'norm weights'}"
    rounds_to_nearest = recipe.kahan is False and not recipe.stochastic_rounding
    if entry.is_trained and is_half(tensor.dtype) and rounds_to_nearest:
        yield "16-bit parameters lose small updates and decay with kahan=False"
    has_fan_in = entry.group is not None and isinstance(recipe.groups[entry.group].lr_scale, FanIn)
    if has_fan_in and len(tensor.shape) > 1 and not tensor.role:
        yield "FanIn takes the last axis for the inputs, since these are no known kernels"
    if tensor.path is not None and any(
        key.matches(tensor) != any(part in key.keys for part in tensor.path) for key in keys
    ):
        yield "Key reads the path after the layout is applied, and would decide otherwise before"
    if keys and needs_role(recipe, tensor):
        yield "Key reads 'weight', since the module's kind is unknown (in torch, pass roles=)"
