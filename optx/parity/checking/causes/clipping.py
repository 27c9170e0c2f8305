"""Name a difference in clipping."""

from collections.abc import Collection

from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.checking.probes import Clipping
from optx.parity.checking.tolerances import CLIPPING_EPSILON
from optx.spec.text import counted

OTHER_CLIPPING = Difference(
    "clipping",
    "other",
    "<tensors> differ<s> under large gradients only, as when one side clips by value, per tensor, "
    "or in a part of the run.",
    None,
    None,
    "Clip in the same way on both sides.",
)
CLIPPED_MICRO_BATCHES = Difference(
    "clipping",
    "micro-batches",
    "JAX clips each micro-batch, and torch their mean.",
    "after accumulating",
    "before accumulating",
    "Move the clipping inside the accumulation: optax.MultiSteps(optax.chain(clip, optimizer), k).",
)


def _how(side: Clipping) -> str:
    if side.on_updates:
        return "clips the updates"
    if side.limit:
        return f"clips the gradients at a global norm of {rounded(side.limit):g}"
    return "does not clip by the gradients' global norm"


def clipping_difference(torch: Clipping, jax: Clipping, both: Collection[str]) -> Difference | None:
    """`both` are the tensors that move on both sides."""
    fix = "Remove the clipping, or pass torch_clip_norm if the torch loop clips."
    if torch.limit:
        fix = (
            f"Put optx.clip_grad_norm({rounded(torch.limit):g}) first in the chain, "
            "outside any partition."
        )
    sentence = f"torch {_how(torch)}, and JAX {_how(jax)}."
    slack = 2 * CLIPPING_EPSILON + tolerances.SAME_SETTING * (torch.limit or 0)
    if torch.limit and jax.limit and abs(torch.limit - jax.limit) <= slack:
        if (torch.reach ^ jax.reach) & set(both):
            a, b = (counted(len(side.reach) + 1, "tensor") for side in (torch, jax))
            sentence = f"The norm that is clipped covers {a} in torch and {b} in JAX."
        elif torch.counts_frozen != jax.counts_frozen:
            a, b = ("torch", "JAX") if torch.counts_frozen else ("JAX", "torch")
            sentence = f"The norm that is clipped counts frozen tensors in {a} and not in {b}."
            fix = "Zero the frozen parameters' gradients before clipping."
        else:
            return None
    elif (torch.limit, torch.on_updates) == (jax.limit, jax.on_updates):
        return None
    values = torch.limit and rounded(torch.limit), jax.limit and rounded(jax.limit)
    return Difference("clipping", "", sentence, *values, fix)
