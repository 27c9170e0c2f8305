"""Refuse to guess what an undeclared leaf of high rank is, where the answer changes its update."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from optx.spec.algorithms import reach
from optx.spec.errors import OptxError
from optx.spec.fan_in import FanIn
from optx.spec.layout import axes
from optx.spec.layout.blocks import Block, View
from optx.spec.plan import decide
from optx.spec.recipe import Recipe
from optx.spec.selectors import literal
from optx.spec.tensors import ADAPTER_KEYS, Tensor

_MOST_LISTED = 12
_USUAL_RANK = {"kernel": 2, "embedding": 2, "scale": 1, "bias": 1} | dict.fromkeys(ADAPTER_KEYS, 2)


def refuse_ambiguous(recipe: Recipe, blocks: Sequence[Block]) -> None:
    """Raise an error that lists the unclear leaves, and the layouts that would declare them."""
    views = [view for block in blocks for view in block.views]
    doubtful = [view for view in views if _is_doubtful(view)]
    if not doubtful:
        return
    stacks = _likely_stacks(views, doubtful)
    unclear = [
        view
        for block in blocks
        for view in block.views
        if any(_matters(recipe, tensor, view, stacks) for tensor in block.tensors)
    ]
    if unclear:
        # A kernel has more alternatives than a bias, so each kind of leaf gets its own.
        examples = {view.leaf.is_kernel: view for view in reversed(unclear)}
        advice = [
            line
            for _, view in sorted(examples.items(), reverse=True)
            for line in (f"For {view.leaf} the alternatives are:", *_alternatives(view, stacks))
        ]
        rows = [f"  {view.leaf}  {view.leaf.shape}" for view in unclear]
        if len(rows) > _MOST_LISTED:
            rows[_MOST_LISTED:] = [f"  and {len(rows) - _MOST_LISTED} more"]
        raise OptxError(
            "these leaves could be stacked layers, experts, heads or convolutions, and "
            "the answer changes their update:\n"
            + "\n".join(rows)
            + "\nSay which with layout=. "
            + "\n".join(advice)
            + "\nThey combine, and optx.parity.match finds the layout from the torch model."
        )


def _is_doubtful(view: View) -> bool:
    key = view.leaf.key
    has_a_usual_form = view.leaf.is_kernel or key == "bias"
    return not view.declared and has_a_usual_form and len(view.shape) > _USUAL_RANK[key]


def _likely_stacks(views: Sequence[View], doubtful: Sequence[View]) -> set[tuple[str, ...]]:
    """The outermost modules in which every leaf has an extra first axis of one length."""
    inside: dict[tuple[str, ...], list[View]] = {}
    for view in views:
        for depth in range(1, len(view.leaf.path)):
            inside.setdefault(view.leaf.path[:depth], []).append(view)

    def is_stack(module: tuple[str, ...]) -> bool:
        return len({view.shape[:1] for view in inside[module]}) == 1 and all(
            not view.declared and len(view.shape) > _USUAL_RANK.get(view.leaf.key, 0)
            for view in inside[module]
        )

    stacks = set()
    for view in doubtful:
        modules = (view.leaf.path[:depth] for depth in range(1, len(view.leaf.path)))
        stacks.add(next(filter(is_stack, modules), ()))
    return stacks - {()}


def _stack_of(view: View, stacks: set[tuple[str, ...]]) -> tuple[str, ...]:
    return next((stack for stack in stacks if view.leaf.path[: len(stack)] == stack), ())


def _matters(recipe: Recipe, tensor: Tensor, view: View, stacks: set[tuple[str, ...]]) -> bool:
    readings = []
    if _is_doubtful(view):
        readings.append(replace(tensor, shape=tensor.shape[-_USUAL_RANK[view.leaf.key] :]))
    if stack := _stack_of(view, stacks):
        readings += [
            replace(
                tensor,
                name=tensor.name.replace(f"{stack[-1]}.", f"{stack[-1]}.{layer}.", 1),
                shape=tensor.shape[1:],
            )
            for layer in range(tensor.shape[0])
        ]
    if not readings:
        return False
    entry = decide(recipe, tensor)
    if entry is None:
        return any(decide(recipe, reading) for reading in readings)
    if entry.group is not None and isinstance(recipe.groups[entry.group].lr_scale, FanIn):
        return True
    others = (decide(recipe, reading) for reading in readings)
    return reach(entry.algorithm) != "elements" or any(
        other is None or other.treatment != entry.treatment for other in others
    )


def _alternatives(view: View, stacks: set[tuple[str, ...]]) -> Iterator[str]:
    """What the leaf's extra axes could be, each with the entry of a `Layout` that says so."""
    modules = view.leaf.path[:-1] or view.leaf.path
    free_axis = view.tensor_axes[0]
    for module in dict.fromkeys([_stack_of(view, stacks) or modules, modules]):
        entry = f"{literal('.'.join(module))}: {free_axis}"
        yield f"  layers or experts that torch keeps apart: stacked={{{entry}}}"
    patterns = {}
    if view.leaf.is_kernel and len(view.shape) == 3:
        patterns = {
            "experts that torch keeps in one tensor": "e i o -> e o i",
            "a projection into heads": "i h d -> (h d) i",
            "a projection out of heads": "h d o -> o (h d)",
        }
    if view.leaf.is_kernel and len(view.shape) > 2:
        patterns["a convolution"] = "conv"
    if view.leaf.key == "bias":
        patterns["one vector"] = axes.format_pattern((tuple(range(len(view.shape))),))
        patterns["a tensor as it stands"] = axes.format_pattern(axes.unchanged(len(view.shape)))
    name = literal(re.sub(r"\d+", r"\\d+", re.escape(view.names[0])) + "$")
    for meaning, pattern in patterns.items():
        yield f"  {meaning}: axes={{{name}: {literal(pattern)}}}"
