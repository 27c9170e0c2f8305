"""Say how the two models' outputs differ."""

import math
from collections.abc import Mapping

from optx.parity.pairing.by_use.outputs import Difference
from optx.spec.tensors import Tensor


def describe(difference: Difference, weights: str) -> str:
    """By how much, with which `weights`, and from which tensor on."""
    gap, agreeing, first = difference
    amount = f"differ by {gap:.2g} of their size" if gap < math.inf else "are not all finite"
    text = f"With {weights} on both sides, the outputs {amount}."
    if first is None:
        return f"{text} The activations differ only after the last tensor, {agreeing[-1]}."
    before = f"and agree up to {agreeing[-1]}" if agreeing else "which is the first to be used"
    return f"{text} The activations differ from {first} on, {before}."


def advise(difference: Difference, tensors: Mapping[str, Tensor], *, all_paired: bool) -> str:
    """The usual causes of a large difference at that place."""
    _, agreeing, first = difference
    if not all_paired:
        return (
            "One side may have a bias that the other lacks, or Flax may fuse what torch keeps "
            "apart, which no Layout can say."
        )
    if not agreeing:
        return (
            "Check that both functions get the same example, and that the first layers are alike."
        )
    kernels = [
        tensors[name] for name in (*agreeing, first) if name and tensors[name].role == "kernel"
    ]
    ranks = [len(kernel.shape) for kernel in kernels[-2:]]
    if len(ranks) == 2 and kernels[-1].name == first and ranks[0] > ranks[1]:
        return (
            "If a feature map is flattened there, torch has its channels first and Flax has them "
            "last. No Layout can say that: move them first in Flax before the reshape."
        )
    return (
        "Compare what the models compute there: the padding, an activation, a mask, an ε, or a "
        "scale such as LoRA's alpha / r."
    )
