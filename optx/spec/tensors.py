"""What a rule may know about a parameter."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

ROLES = ("kernel", "embedding", "scale")
"""The Flax keys that torch spells `weight`."""

ADAPTER_KEYS = ("lora_a", "lora_b")
"""NNX's LoRA matrices. They are kernels, stored as (in, out), as peft's are `Linear` weights."""

_LAYER_NUMBER = re.compile(r"(?<=[._])\d+(?=\.)|^\d+(?=\.)")

_STANDS_FOR_A_WEIGHT = re.compile(r"lora_[ab]|original\d*|\w+_(g|v|orig)")

_ROLE_BY_CLASS_NAME = {
    "scale": re.compile(r"(RMS|Rms|Layer|Group|Batch)Norm|Norm(\d[dD])?$"),
    "embedding": re.compile(r"Embed(dings?)?(Bag)?$"),
    "kernel": re.compile(r"(Linear|Dense|Router|Conv(olution|Transpose)?(\d[dD])?)$"),
}
_CONVOLUTION = re.compile(r"Conv(olution|Transpose|\d|$)")

Form = Literal["outputs first", "inputs first", "convolution"]
"""How a tensor is made of matrices.

A convolution's is one matrix, of its first axis and all the others. Any other tensor has a matrix
in its last two axes, for each place in the axes before them.
"""


@dataclass(frozen=True)
class Tensor:
    """A logical tensor: a parameter as torch stores it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str | None = None
    """The last Flax key, where it is one of `ROLES` or `bias`."""
    trainable: bool = True
    fan_in_first: bool = False
    """A kernel stored as (in, out), as GPT-2's `Conv1D` is."""
    path: tuple[str, ...] | None = None
    """The raw path of the Flax leaf it came from."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    is_convolution: bool = False
    is_transposed: bool = False
    """Whether it is a convolution's that keeps its inputs first, as `ConvTranspose2d` does."""
    has_embedding_name: bool = False
    """Whether it is a tied weight whose own name is that of an embedding."""

    @property
    def form(self) -> Form:
        if self.is_convolution:
            return "convolution"
        return "inputs first" if self.fan_in_first else "outputs first"

    @property
    def key(self) -> tuple[str, ...]:
        """The components of its Flax path, which `Key` reads."""
        *modules, last = self.name.split(".")
        if not self.role and last == "weight" and len(self.shape) == 1:
            return (*modules, last, "scale")  # Whatever its class is called, it is a norm's gain.
        if not self.role or not _STANDS_FOR_A_WEIGHT.fullmatch(last):
            return (*modules, self.role or last)
        if modules[-2:-1] == ["parametrizations"]:
            modules.pop()  # torch's word for it, which the role replaces.
        return (*modules, last, self.role)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def role_by_class_name(classes: Iterable[type]) -> str | None:
    """The role of a module's `weight`, from the first of its classes whose name tells."""
    for cls in classes:
        for role, pattern in _ROLE_BY_CLASS_NAME.items():
            if pattern.search(cls.__name__):
                return role
    return None


def names_a_convolution(classes: Iterable[type]) -> bool:
    """Whether the name of one of a module's classes says that it is a convolution."""
    return any(_CONVOLUTION.search(cls.__name__) for cls in classes)


def is_half(dtype: str) -> bool:
    return dtype in ("bfloat16", "float16")


def working_dtype(dtype: str) -> str:
    """The dtype that a parameter's update is computed in."""
    return "float64" if dtype == "float64" else "float32"


def fold(name: str) -> str:
    """A name with its layer numbers replaced, so that repeated layers share it."""
    return _LAYER_NUMBER.sub("*", name)


def fold_together(names: Sequence[str]) -> str:
    """One label for names that fold alike, which keeps the numbers that they all share."""
    columns = zip(*map(_LAYER_NUMBER.findall, names), strict=True)
    labels = (numbers[0] if len(set(numbers)) == 1 else "*" for numbers in columns)
    return _LAYER_NUMBER.sub(lambda _: next(labels), names[0])
