"""The learning rates of μP, which fall with a layer's width."""

from dataclasses import dataclass

from optx.spec import checks
from optx.spec.algorithms.newton_schulz import matrices
from optx.spec.tensors import Tensor


@checks.checked_keywords
@dataclass(frozen=True)
class FanIn:
    """An `lr_scale` of `base / fan-in` for each matrix: Adam's rate under μP (arXiv:2203.03466).

    The fan-in is a kernel's number of inputs, times the size of its window in a convolution.
    Embeddings, biases and norm weights have none, and keep the group's rate. The weight decay is
    divided by the same factor, so that a step shrinks the weights alike at every width.

    Attributes:
        base: The fan-in at which the rate was tuned.

    Examples:
        >>> import numpy as np, optx
        >>> group = optx.Group(optx.AdamW(), lr_scale=FanIn(256), weight_decay=0.1)
        >>> recipe = optx.Recipe([group], optx.schedules.constant(1e-3))
        >>> entry = optx.explain(recipe, {"kernel": np.ones((1024, 8))})["weight"]
        >>> entry.lr_scale, entry.weight_decay
        (0.25, 0.4)
    """

    base: float

    def __post_init__(self) -> None:
        checks.fields(self, base=checks.positive)

    def scale(self, tensor: Tensor) -> float:
        """What multiplies the rate of this tensor."""
        if len(tensor.shape) < 2 or not tensor.size or tensor.role not in (None, "kernel"):
            return 1.0
        _, rows, columns = matrices(tensor.shape, tensor.form)
        if tensor.is_transposed:
            return self.base / (tensor.size // tensor.shape[1])
        return self.base / (rows if tensor.form == "inputs first" else columns)
