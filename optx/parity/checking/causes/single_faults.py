"""Name a single fault that the fits show as two differences, or not at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import close
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.identify.replay import DECAY, Fit
from optx.spec.algorithms import running

SCALE_ALIKE = "Scale the gradients alike on both sides."
_ZERO = 1e-8


def _reset_at(fit: Fit) -> int | None:
    """The first step at which a β is 0 for that step alone, so that its moment starts afresh."""
    betas = (n for n, domain in running.hypers(type(fit.algorithm)).items() if domain == "beta")
    curves = (fit.settings[name] > _ZERO for name in betas if name in fit.settings)
    steps = (step + 1 for on in curves for step in np.flatnonzero(on[:-2] & ~on[1:-1] & on[2:]))
    return min(map(int, steps), default=None)


def reset_difference(torch: Fit, jax: Fit) -> Difference | None:
    steps = _reset_at(torch), _reset_at(jax)
    if steps[0] == steps[1]:
        return None
    step = min(step for step in steps if step is not None)
    a, b = ("reset" if own == step else "kept" for own in steps)
    sentence = f"At step {step:,}, the momentum of <tensors> is {a} in torch and {b} in JAX."
    fix = "Reset the state at the same steps on both sides, or on neither."
    return Difference("algorithm", "reset", sentence, a, b, fix, step)


def scale_difference(torch: Fit, jax: Fit) -> Difference | None:
    """Larger gradients pass for a smaller L2 decay, with a smaller ε or a higher rate."""
    if torch.algorithm != jax.algorithm or not (torch.has_l2 and jax.has_l2):
        return None
    scale = float(torch.settings[DECAY].max() / jax.settings[DECAY].max())
    if not abs(scale - 1) > tolerances.SAME_CURVE:
        return None
    scaled = {DECAY, "eps"} & torch.settings.keys()
    pairs = [
        (x, jax.settings[k] * (scale if k in scaled else 1)) for k, x in torch.settings.items()
    ]
    pairs.append((torch.rates * (1 if "eps" in scaled else scale), jax.rates))
    if not all(close(a, b, tolerances.SAME_SETTING) for a, b in pairs):
        return None
    sentence = f"<tensors> get<s> gradients that are {rounded(scale):g} times torch's in JAX."
    return Difference("algorithm", "gradient scale", sentence, 1.0, rounded(scale), SCALE_ALIKE)


def flipped_signs(
    found: Sequence[tuple[str, Difference]],
    first_steps: Mapping[str, int],
    takes_signs: Callable[[str], bool],
) -> list[tuple[str, Difference]]:
    """A β that was found to change on other tensors may flip a sign too rarely to be fitted."""
    named = {name for name, _ in found}
    changes = [x for _, x in found if x.cause == "betas" and x.step is not None]
    sentence = "<tensors> then differ<s> too, probably in signs that this change flips."
    return [
        (name, replace(change, sentence=sentence))
        for name, step in first_steps.items()
        for change in changes[:1]
        if name not in named and step >= (change.step or 0) and takes_signs(name)
    ]
