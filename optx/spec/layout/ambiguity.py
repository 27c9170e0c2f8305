"""Refuse to guess what an undeclared leaf of high rank is, where the answer changes its update."""

import re
from collections.abc import Sequence
from dataclasses import replace

from optx.spec.algorithms import reach
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, axes
from optx.spec.layout.blocks import Block, View
from optx.spec.plan import decide
from optx.spec.recipe import Recipe
from optx.spec.tensors import ADAPTER_KEYS, Tensor

_MOST_LISTED = 12
_USUAL_RANK = {"kernel": 2, "embedding": 2, "scale": 1, "bias": 1} | dict.fromkeys(ADAPTER_KEYS, 2)


def refuse_ambiguous(recipe: Recipe, blocks: Sequence[Block], layout: Layout) -> None:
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
        rows = [f"  {view.leaf}  {view.leaf.shape}" for view in unclear]
        if len(rows) > _MOST_LISTED:
            rows[_MOST_LISTED:] = [f"  and {len(rows) - _MOST_LISTED} more"]
        raise OptxError(
            "these leaves could be stacked layers, multi-head projections or convolutions, and "
            "the answer changes their update:\n"
            + "\n".join(rows)
            + "\nSay which with layout=. Going by shapes and names it may be this; check it:\n"
            + repr(_proposal(doubtful, stacks, layout))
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
    others = (decide(recipe, reading) for reading in readings)
    return reach(entry.algorithm) != "elements" or any(
        other is None or other.treatment != entry.treatment for other in others
    )


def _proposal(doubtful: Sequence[View], stacks: set[tuple[str, ...]], layout: Layout) -> Layout:
    # A lone kernel with a first axis is as likely a convolution or a set of heads as a stack.
    stacks = {
        s for s in stacks if not re.search(r"conv|^(q|k|v|o|query|key|value|out)$", s[-1], re.I)
    }
    patterns = {}
    for view in doubtful:
        stack = _stack_of(view, stacks)
        shape = view.shape[bool(stack) :]
        if len(shape) > _USUAL_RANK[view.leaf.key]:
            parts = view.names[0].split(".")
            if stack and stack[-1] in parts:
                parts.insert(parts.index(stack[-1]) + 1, "0")
            name = re.sub(r"\d+", r"\\d+", re.escape(".".join(parts)))
            patterns[f"^{name}$"] = _likely_pattern(view, shape)
    stacked = {**layout.stacked, **{".".join(stack): 0 for stack in sorted(stacks)}}
    return replace(layout, stacked=stacked, axes={**layout.axes, **patterns})


def _likely_pattern(view: View, shape: tuple[int, ...]) -> str:
    if view.leaf.key == "bias":
        return axes.format_pattern((tuple(range(len(shape))),))
    module = "".join(view.leaf.path[-2:-1]).lower()
    if len(shape) > 3 or "conv" in module:
        return "conv"
    is_output = re.search(r"^w?o(ut|_|$)", module) or shape[2] == shape[0] * shape[1]
    return "h d o -> o (h d)" if is_output else "i h d -> (h d) i"
