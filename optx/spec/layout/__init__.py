"""`Layout`: how a model's Flax leaves map to its logical tensors.

Pickles name this module, so the class stays in it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from optx.spec import checks, patterns
from optx.spec.errors import OptxError, listing
from optx.spec.layout.axes import parse_pattern
from optx.spec.selectors import literal


@checks.checked_keywords
@dataclass(frozen=True, repr=False, eq=False)
class Layout:
    r"""What a Flax tree does not say about the tensors that torch would store.

    The four parts apply in the order below. Without them, `kernel`, `embedding` and `scale` are
    spelled `weight`, a 2-D `kernel` is transposed, and nothing else changes.

    Attributes:
        stacked: For a module (`"blocks"`, `"encoder.layers"`), the axis that counts its layers
            or experts. Axes are counted in the leaf as stored; where nested stacks name the same
            one, the outer takes it and the inner takes the next.
        rename: Regular expressions and their replacements, applied one after the other to the
            torch spelling: `{r"blocks_(\d+)": r"blocks.\1"}`.
        axes: For names that a regular expression finds, how the axes are permuted and merged:
            `"i h d -> (h d) i"`, or `"conv"` for `(*window, in, out) -> (out, in, *window)`.
            The first match wins. An axis called `o` is a kernel's outputs, by default its last.
        fused: A tensor that torch stores whole, and its Flax parts in order:
            `{"attn.qkv": ("attn.q", "attn.k", "attn.v")}`. They join along their outputs.
        unpaired: What `optx.parity.match` could not pair. It has no effect on the mapping.
        unproved: The leaves whose pairing `optx.parity.compare` could not prove, as where the
            models differ. It has no effect either.

    Examples:
        >>> import numpy as np, optx
        >>> params = {"blocks": {"kernel": np.ones((2, 4, 8))}}
        >>> plan = optx.explain(optx.presets.irodori(), params, layout=Layout({"blocks": 0}))
        >>> {name: entry.shape for name, entry in plan.items()}
        {'blocks.0.weight': (8, 4), 'blocks.1.weight': (8, 4)}
    """

    stacked: Mapping[str, int] = field(default_factory=dict)
    _: KW_ONLY
    rename: Mapping[str, str] = field(default_factory=dict)
    axes: Mapping[str, str] = field(default_factory=dict)
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unpaired: Sequence[str] = ()
    unproved: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.settle(self, stacked=_table, rename=_table, axes=_table, fused=_table)
        for module, axis in self.stacked.items():
            if not isinstance(axis, int) or isinstance(axis, bool):
                raise checks.refuse(f"stacked[{module!r}]", axis, "the number of an axis")
        for pattern, replacement in self.rename.items():
            patterns.check("rename", pattern)
            try:
                re.sub(pattern, replacement + "", "")
            except (re.error, TypeError, IndexError) as error:
                raise OptxError(f"rename has a bad replacement, {replacement!r}: {error}") from None
        for pattern, axes in self.axes.items():
            patterns.check("axes", pattern)
            if axes != "conv":
                parse_pattern(axes)
        for whole, parts in self.fused.items():
            names = isinstance(parts, list | tuple) and all(isinstance(p, str) for p in parts)
            if not names or len(set(parts)) != len(parts) or len(parts) < 2:
                raise checks.refuse(f"fused[{whole!r}]", parts, "two or more different names")
        object.__setattr__(self, "fused", {k: tuple(parts) for k, parts in self.fused.items()})
        object.__setattr__(self, "unpaired", tuple(self.unpaired))
        object.__setattr__(self, "unproved", tuple(self.unproved))

    def _entries(self) -> tuple[object, ...]:
        # In order, since the order of renames and of axes patterns changes their meaning.
        return tuple(tuple(table.items()) for table in self._tables().values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._entries() == other._entries()

    def __hash__(self) -> int:
        return hash(self._entries())

    def _tables(self) -> dict[str, Mapping[str, object]]:
        return {name: getattr(self, name) for name in ("stacked", "rename", "axes", "fused")}

    def __repr__(self) -> str:
        """Code to paste."""
        lines = []
        for name, table in self._tables().items():
            if table:
                rows = [
                    f"        {literal(key)}: {_source(value)}," for key, value in table.items()
                ]
                lines += [f"    {name}={{", *rows, "    },"]
        remarks = [("not paired", x) for x in self.unpaired]
        remarks += [("not proved", listing(self.unproved, 3))] if self.unproved else []
        lines += [f"    # {what}: {x if x.isprintable() else repr(x)}" for what, x in remarks]
        return "\n".join(["optx.Layout(", *lines, ")"]) if lines else "optx.Layout()"


def _table(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise checks.refuse(name, value, "a dict with names as its keys")
    return dict(value)


def _source(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))})"
    return literal(value) if isinstance(value, str) else repr(value)


def check_layout(value: object) -> Layout:
    """A `layout=` argument, with `None` as the default layout."""
    if value is not None and not isinstance(value, Layout):
        raise checks.refuse("layout", value, "an optx.Layout")
    return value or Layout()
