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

PARTS = ("split", "stacked", "rename", "axes", "fused", "interleaved")
"""The tables of a layout, in the order in which they apply."""


@checks.checked_keywords
@dataclass(frozen=True, repr=False, eq=False)
class Layout:
    r"""How the arrays of a Flax tree map to the parameters that torch would store.

    By default, `kernel`, `embedding` and `scale` are renamed `weight`, a 2-D `kernel` is
    transposed, and nothing else changes. `split` applies first, and the other arguments in the
    order below.

    Attributes:
        stacked: For a module (`"blocks"`, `"encoder.layers"`), the axis that counts its layers
            or experts. Axes are counted in the leaf as stored; where nested stacks name the same
            one, the outer takes it and the inner takes the next.
        rename: Regular expressions and their replacements, applied one after the other to the
            torch name: `{r"blocks_(\d+)": r"blocks.\1"}`.
        axes: For names that a regular expression finds, how the axes are permuted and merged:
            `"i h d -> (h d) i"`, or `"conv"` for `(*window, in, out) -> (out, in, *window)`.
            The first match wins. An axis called `o` is a kernel's outputs, by default its last.
            `"(s c=4) o -> o (c s)"` splits an axis to reorder it, and `-h` reverses one.
        fused: A tensor that torch stores whole, and its Flax parts in order:
            `{"attn.qkv": ("attn.q", "attn.k", "attn.v")}`. They join along their outputs.
        interleaved: For an entry of `fused`, the number of groups in torch's tensor, each of which
            holds its share of every part: `{"attn.qkv": 8}` for 8 key-value heads.
        split: A module or leaf that Flax fuses, and a name and a share of its last axis for each
            part: `{"qkv": {"q": 4, "k": 1, "v": 1}}`. The optimizers of optx refuse it.
        unpaired: What `optx.parity.match` could not pair. It has no effect on the mapping.
        unproved: The leaves whose pairing `optx.parity.compare` could not prove, as where the
            models differ. It has no effect either.

    Examples:
        >>> import numpy as np, optx
        >>> params = {"blocks": {"kernel": np.ones((2, 4, 8))}}
        >>> recipe = optx.Recipe([optx.Group(optx.Muon())], optx.schedules.constant(1e-3))
        >>> plan = optx.explain(recipe, params, layout=Layout({"blocks": 0}))
        >>> {name: entry.shape for name, entry in plan.items()}
        {'blocks.0.weight': (8, 4), 'blocks.1.weight': (8, 4)}
    """

    stacked: Mapping[str, int] = field(default_factory=dict)
    _: KW_ONLY
    rename: Mapping[str, str] = field(default_factory=dict)
    axes: Mapping[str, str] = field(default_factory=dict)
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unpaired: Sequence[str] = ()
    interleaved: Mapping[str, int] = field(default_factory=dict)
    split: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    unproved: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.fields(self, **dict.fromkeys(PARTS, _table))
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
        for whole, groups in self.interleaved.items():
            checks.integer(f"interleaved[{whole!r}]", groups, least=1)
            if whole not in self.fused:
                raise OptxError(f"interleaved names {whole!r}, which is no entry of fused")
        for whole, shares in self.split.items():
            last = re.split(r"[./]", whole)[-1]
            if len(_table(f"split[{whole!r}]", shares)) < 2 or last in shares:
                raise checks.refuse(
                    f"split[{whole!r}]", shares, "the shares of two or more new names"
                )
            for part, share in shares.items():
                checks.integer(f"split[{whole!r}][{part!r}]", share, least=1)
        object.__setattr__(self, "split", {k: dict(shares) for k, shares in self.split.items()})
        object.__setattr__(self, "fused", {k: tuple(parts) for k, parts in self.fused.items()})
        object.__setattr__(self, "unpaired", tuple(self.unpaired))
        object.__setattr__(self, "unproved", tuple(self.unproved))

    def __setstate__(self, state: dict[str, object]) -> None:
        """An older pickle lacks the newer parts."""
        vars(self).update({name: {} for name in PARTS} | state)

    def _entries(self) -> str:
        # In order, since the order of renames, patterns and shares changes their meaning.
        return repr(self._tables())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._entries() == other._entries()

    def __hash__(self) -> int:
        return hash(self._entries())

    def _tables(self) -> dict[str, Mapping[str, object]]:
        return {name: getattr(self, name) for name in PARTS}

    def __repr__(self) -> str:
        """Code to paste."""
        lines = []
        for name, table in self._tables().items():
            if table:
                rows = [
                    f"        {literal(key)}: {_as_code(value)}," for key, value in table.items()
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


def _as_code(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))})"
    return literal(value) if isinstance(value, str) else repr(value)


def check_layout(value: object) -> Layout:
    """A `layout=` argument, with `None` as the default layout."""
    if value is not None and not isinstance(value, Layout):
        raise checks.refuse("layout", value, "an optx.Layout")
    return value or Layout()
