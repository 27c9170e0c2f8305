"""Decay masks with Flax's `wd_mask` semantics."""

from collections.abc import Iterable
from typing import Any

import jax

from optx.schedules import constant
from optx.spec import checks
from optx.spec.algorithms import AdamW
from optx.spec.errors import OptxError
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.ambiguity import refuse_ambiguous
from optx.spec.layout.blocks import resolve
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import NO_DECAY_KEYS, Key, Selector
from optx.transforms.trees import describe, walk


@checks.checked_keywords
def wd_mask(
    params: Any,
    *,
    no_decay: Iterable[str] | Selector = NO_DECAY_KEYS,
    layout: Layout | None = None,
) -> Any:
    """Return a tree like `params` that is `True` where a leaf decays, for `mask=optx.wd_mask`.

    A leaf is spared if any whole component of its path, at any depth, is in `no_decay`. Keys
    read the raw path, exactly as in Flax, unless there is a `layout`. The `weight` of an Equinox
    layer is read as Flax's `kernel`, `embedding` or `scale`. A selector that has more than keys
    reads the logical tensors.

    A recipe takes the function itself as its `decay`, for the selector of the same keys.

    Args:
        params: The parameters.
        no_decay: The keys to spare, or a selector.
        layout: How the tree maps to logical tensors.

    Examples:
        >>> wd_mask({"mlp": {"kernel": 1.0, "bias": 1.0}, "gate": {"kernel": 1.0}})
        {'gate': {'kernel': False}, 'mlp': {'bias': False, 'kernel': True}}
    """
    if not isinstance(no_decay, Selector):
        keys = (no_decay,) if isinstance(no_decay, str) else tuple(no_decay)
        if not keys:
            return jax.tree.map(lambda _: True, params)
        no_decay = Key(*keys)
    leaves = list(walk(params))
    if layout is None and isinstance(no_decay, Key):
        paths = ((*leaf.path[:-1], leaf.module_role or leaf.key) for leaf in leaves)
        decays = [not any(key in no_decay.keys for key in path) for path in paths]
    else:
        decays = _logical_mask(params, no_decay, check_layout(layout))
    if not any(decays) and any(leaf.key == "weight" and len(leaf.shape) > 1 for leaf in leaves):
        raise OptxError(
            f"wd_mask would decay nothing: every leaf matches {no_decay!r}. Where matrices are "
            "called 'weight', pass no_decay=optx.Ndim(max=1)"
        )
    return jax.tree.unflatten(jax.tree.structure(params), decays)


vars(wd_mask)["selector"] = ~Key(*NO_DECAY_KEYS)  # What `Recipe(decay=wd_mask)` takes.


def _logical_mask(params: Any, no_decay: Selector, layout: Layout) -> list[bool]:
    leaves = describe(params)
    blocks = resolve(leaves, layout)
    refuse_ambiguous(Recipe([Group(AdamW(), weight_decay=1)], constant(1), decay=~no_decay), blocks)
    decays = [False] * len(leaves)
    for block in blocks:
        verdicts = {not no_decay.matches(tensor) for tensor in block.tensors}
        if len(verdicts) > 1:
            raise OptxError(
                f"{no_decay!r} spares only some layers of {block.views[0].leaf}, and a mask has "
                "one value per leaf: pass the selector itself as the mask of optx.adamw"
            )
        for view in block.views:
            decays[view.index] = True in verdicts
    return decays
