"""Rules that pick parameters. They are data, so they can be saved and explained."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from optx.spec import checks, patterns
from optx.spec.errors import OptxError
from optx.spec.tensors import Tensor


class Selector(ABC):
    """Picks parameters. Combine selectors with `|`, `&` and `~`.

    A selector is not callable, because Optax would take it for a mask function.
    """

    @abstractmethod
    def matches(self, tensor: Tensor) -> bool: ...

    def atoms(self) -> Iterator["Selector"]:
        """The selectors that this one is combined from."""
        yield self

    def reason(self, tensor: Tensor) -> str:
        """The part of this selector that decides on `tensor`, as a statement that is true of it."""
        return repr(self) if self.matches(tensor) else f"not {self!r}"

    def __or__(self, other: "Selector") -> "Selector":
        return AnyOf.join(self, other)

    def __and__(self, other: "Selector") -> "Selector":
        return AllOf.join(self, other)

    def __invert__(self) -> "Selector":
        return Not(self)

    def __bool__(self) -> bool:
        raise OptxError(
            "a selector is neither true nor false: combine selectors with | & ~, not with 'or', "
            "'and' or 'not'. As the mask of one of Optax's own functions, pass "
            "lambda params: optx.wd_mask(params, no_decay=~selector)"
        )


def selector(name: str, value: object) -> Selector:
    if not isinstance(value, Selector):
        raise checks.refuse(name, value, "a selector: Name, Key, Ndim or Everything")
    return value


@checks.checked_keywords
@dataclass(frozen=True)
class Name(Selector):
    """Picks by a regular expression in the torch name, such as `blocks.0.attn.q.weight`.

    Attributes:
        regex: A pattern of Python's `re`, which may match anywhere in the name.

    Examples:
        >>> import numpy as np, optx
        >>> params = {"head": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}}
        >>> optx.wd_mask(params, no_decay=Name("bias$"))
        {'head': {'bias': False, 'kernel': True}}
    """

    regex: str

    def __post_init__(self) -> None:
        patterns.check("Name", self.regex)

    def matches(self, tensor: Tensor) -> bool:
        return patterns.search(self.regex, tensor.name) is not None

    def __repr__(self) -> str:
        return f"Name({literal(self.regex)})"


@dataclass(frozen=True, init=False)
class Key(Selector):
    """Picks by a whole component of the Flax path, such as `blocks/0/attn/q/kernel`.

    Attributes:
        keys: A parameter is picked if it has one of these.

    Examples:
        >>> import numpy as np, optx
        >>> params = {"head": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}}
        >>> optx.wd_mask(params, no_decay=Key("bias", "scale"))
        {'head': {'bias': False, 'kernel': True}}
    """

    keys: tuple[str, ...]

    def __init__(self, *keys: str) -> None:
        if not keys or not all(isinstance(key, str) and key for key in keys):
            raise checks.refuse("Key", keys, "one or more strings")
        object.__setattr__(self, "keys", keys)

    def matches(self, tensor: Tensor) -> bool:
        return any(key in self.keys for key in tensor.key)

    def reason(self, tensor: Tensor) -> str:
        found = [key for key in tensor.key if key in self.keys]
        return repr(Key(found[0])) if found else super().reason(tensor)

    def __repr__(self) -> str:
        return f"Key({', '.join(map(literal, self.keys))})"


@checks.checked_keywords
@dataclass(frozen=True)
class Ndim(Selector):
    """Picks the parameters that have `min` to `max` dimensions in torch, both included.

    Attributes:
        min: The fewest dimensions.
        max: The most, or `None` for no limit.

    Examples:
        >>> import numpy as np, optx
        >>> params = {"head": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}}
        >>> optx.wd_mask(params, no_decay=Ndim(max=1))
        {'head': {'bias': False, 'kernel': True}}
    """

    min: int = 0
    _: KW_ONLY
    max: int | None = None

    def __post_init__(self) -> None:
        checks.fields(self, min=checks.integer, max=checks.optional(checks.integer))
        if self.max is not None and self.max < self.min:
            raise OptxError(f"Ndim has max={self.max} below min={self.min}")

    def matches(self, tensor: Tensor) -> bool:
        ndim = len(tensor.shape)
        return self.min <= ndim and (self.max is None or ndim <= self.max)

    def __repr__(self) -> str:
        bounds = [f"min={self.min}"] if self.min else []
        if self.max is not None:
            bounds.append(f"max={self.max}")
        return f"Ndim({', '.join(bounds)})"


@dataclass(frozen=True)
class Everything(Selector):
    """Picks every parameter."""

    def matches(self, tensor: Tensor) -> bool:
        return True


@dataclass(frozen=True)
class Not(Selector):
    inner: Selector

    def matches(self, tensor: Tensor) -> bool:
        return not self.inner.matches(tensor)

    def atoms(self) -> Iterator[Selector]:
        return self.inner.atoms()

    def reason(self, tensor: Tensor) -> str:
        return self.inner.reason(tensor)

    def __repr__(self) -> str:
        return f"~{self.inner!r}"


@dataclass(frozen=True)
class _Combination(Selector):
    parts: Sequence[Selector]  # A tuple, but OmegaConf refuses that annotation under Hydra.

    @classmethod
    def join(cls, *operands: Selector) -> Selector:
        parts: list[Selector] = []
        for operand in operands:
            selector("each side of | and &", operand)
            parts += operand.parts if isinstance(operand, cls) else [operand]
        return cls(tuple(parts))

    def atoms(self) -> Iterator[Selector]:
        for part in self.parts:
            yield from part.atoms()

    def reason(self, tensor: Tensor) -> str:
        verdict = self.matches(tensor)
        reasons = [part.reason(tensor) for part in self.parts if part.matches(tensor) == verdict]
        one_is_enough = verdict == isinstance(self, AnyOf)
        return reasons[0] if one_is_enough else ", ".join(reasons)


class AnyOf(_Combination):
    def matches(self, tensor: Tensor) -> bool:
        return any(part.matches(tensor) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self.parts))})"


class AllOf(_Combination):
    def matches(self, tensor: Tensor) -> bool:
        return all(part.matches(tensor) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' & '.join(map(repr, self.parts))})"


def wanted_names(rule: Selector, *, negated: bool = False) -> list[Name]:
    """The `Name`s by which a selector picks parameters, as opposed to leaving them out."""
    if isinstance(rule, Not):
        return wanted_names(rule.inner, negated=not negated)
    if isinstance(rule, _Combination):
        return [name for part in rule.parts for name in wanted_names(part, negated=negated)]
    return [rule] if isinstance(rule, Name) and not negated else []


def literal(text: str) -> str:
    """Python source code for a string, raw where that spares backslashes."""
    if '"' in text or text.endswith("\\") or not text.isprintable():
        return repr(text)
    return f'r"{text}"' if "\\" in text else f'"{text}"'


EVERYTHING = Everything()

NO_DECAY_KEYS = (
    "bias",
    "scale",
    "weight",
    "gate",
    "shift",
    "freqs",
    "phases",
    "out_proj",
    "adaln_rank_shift",
    "adaln_rank_scale",
    "adaln_rank_gate",
)
"""The path components that `wd_mask` keeps from decay, as in the Flax trainer that it is from."""
