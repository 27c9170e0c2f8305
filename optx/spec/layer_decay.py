"""Layer-wise learning-rate decay."""

from collections.abc import Sequence
from dataclasses import dataclass

from optx.spec import checks, patterns
from optx.spec.errors import OptxError, listing
from optx.spec.selectors import Key, Name, Selector, selector
from optx.spec.tensors import Tensor

LAYER = r"(?:^|\.)(?:blocks?|layers?|h)[._](\d+)\."
_INPUTS = r"embed|(?:cls|dist|reg)_token|(?:^|[._])(?:emb|pos|wpe|wte|stem)(?:[._]|$)"
_HEADS = r"unembed|embed_out"
EMBEDDINGS = (Key("embedding") | Name(_INPUTS)) & ~Name(_HEADS)


@checks.checked_keywords
@dataclass(frozen=True)
class LayerDecay:
    """The arguments of `Recipe.with_layer_decay`."""

    factor: float
    layer: str = LAYER
    embeddings: Selector = EMBEDDINGS

    def __post_init__(self) -> None:
        checks.fields(self, factor=checks.positive, embeddings=selector)
        if patterns.check("layer", self.layer) != 1:
            raise checks.refuse("layer", self.layer, "a regular expression with one group")

    def scales(self, tensors: Sequence[Tensor]) -> dict[str, float]:
        """What multiplies the rate of each of a model's tensors."""
        found = {t.name: match for t in tensors if (match := patterns.search(self.layer, t.name))}
        if not found or not all((match[1] or "").isdecimal() for match in found.values()):
            raise OptxError(
                f"layer-wise decay finds no layer numbers with layer={self.layer!r} in names such "
                f"as {listing((t.name for t in tensors), 3)}. Pass a layer= whose group is the "
                "number in these names, or, for a scanned model, its layout"
            )
        stacks = dict.fromkeys(name[: match.start(1)] for name, match in found.items())
        if len(stacks) > 1:
            raise OptxError(
                f"layer-wise decay cannot tell the order of the stacks {listing(stacks, 4)}: "
                "pass a layer= that matches one of them, or give the groups an lr_scale each"
            )
        numbers = {name: int(match[1]) for name, match in found.items()}
        order = sorted(set(numbers.values()))
        depth = {number: len(order) - index for index, number in enumerate(order)}

        def steps_down(tensor: Tensor) -> int:
            if tensor.name in numbers:
                return depth[numbers[tensor.name]]
            return len(order) + 1 if self.embeddings.matches(tensor) else 0

        return {tensor.name: self.factor ** steps_down(tensor) for tensor in tensors}
