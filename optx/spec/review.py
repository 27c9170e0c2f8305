"""Turn a recipe's decisions into a `Plan`, with warnings about the ones that look like mistakes."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from optx.spec.algorithms import Frozen, Muon
from optx.spec.errors import listing
from optx.spec.layout import Layout
from optx.spec.layout.ambiguity import refuse_ambiguous
from optx.spec.layout.blocks import Leaf, resolve, unused
from optx.spec.plan import Entry, Plan, assign, decide
from optx.spec.recipe import Recipe
from optx.spec.selectors import Key, Selector
from optx.spec.tensors import ADAPTER_KEYS, ROLES, Tensor, fold, is_half

_HEAD = re.compile(r"(^|\.)((\w+_)?head|classifier|score|logits(_dense)?|unembed\w*|embed_out)\.")
_FLOAT16_STATE = (
    "state_dtype='float16' stores values under 3e-8 as 0. Adam's second moment is that small for "
    "gradients under 5e-3, and the steps then blow up: use 'bfloat16'"
)


def make_plan(
    recipe: Recipe,
    tensors: Sequence[Tensor],
    caveats: Iterable[str] = (),
    stacks: Iterable[Sequence[str]] = (),
) -> Plan:
    entries = assign(recipe, tensors)
    found = [*caveats, *_idle_selectors(recipe, entries), *_suspects(recipe, entries)]
    found += [_FLOAT16_STATE] if recipe.state_dtype == "float16" else []
    return Plan(recipe, entries, [*found, *_surprises(recipe, entries), *recipe.notes], stacks)


def warn_of_float16_state(recipe: Recipe) -> None:
    if recipe.state_dtype == "float16":
        warnings.warn(_FLOAT16_STATE, stacklevel=3)


def warn_of_surprises(recipe: Recipe, entries: Sequence[Entry]) -> None:
    """Say what nobody would think of looking for in `explain`."""
    for message in _surprises(recipe, entries):
        warnings.warn(message, stacklevel=3)


def plan_leaves(recipe: Recipe, leaves: Sequence[Leaf], layout: Layout) -> Plan:
    """The plan for a Flax tree."""
    blocks = resolve(leaves, layout)
    refuse_ambiguous(recipe, blocks, layout)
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
    selectors = [*(group.where for group in recipe.groups), recipe.decay]
    return list(dict.fromkeys(atom for selector in selectors for atom in selector.atoms()))


def _idle_selectors(recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str]:
    for atom in _atoms(recipe):
        if not any(atom.matches(entry.tensor) for entry in entries):
            yield f"{atom!r} matches nothing"
    taken = {entry.group for entry in entries}
    for index, group in enumerate(recipe.groups):
        # A Frozen group has nothing left to do where the model freezes its parameters itself.
        is_done = isinstance(group.algorithm, Frozen) and None in taken
        if index not in taken and not is_done:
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


def _surprises(recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str]:
    def treatment(tensor: Tensor) -> object:
        entry = decide(recipe, tensor)
        return entry and entry.treatment

    frozen_adapters = []
    for entry in entries:
        tensor = entry.tensor
        # A tied head follows its embedding: that is the convention, and all that Flax has.
        aliases = zip(tensor.aliases, tensor.alias_roles, strict=False)
        for alias, role in aliases if tensor.role != "embedding" else ():
            if treatment(replace(tensor, name=alias, role=role)) != treatment(tensor):
                yield (
                    f"{tensor.name} is tied to {alias}, and the recipe's rules depend on which "
                    f"name is read. They read the first, so it gets {entry.algorithm} with decay "
                    f"{entry.weight_decay}: use a rule that takes both names or neither"
                )
                break
        if tensor.path and tensor.path[-1] in ADAPTER_KEYS and not entry.is_trained:
            unnamed = decide(recipe, replace(tensor, role=None))
            frozen_adapters += [fold(tensor.name)] if unnamed and unnamed.is_trained else []
    if frozen_adapters:
        yield (
            "LoRA's matrices are kernels, as they are in peft, so Key('kernel') freezes them too: "
            f"{listing(dict.fromkeys(frozen_adapters))}. Freeze ~Name('lora_') to train them"
        )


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
