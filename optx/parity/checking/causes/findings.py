"""A difference as it is seen on one tensor, and one finding for all tensors that share it.

The tolerances here decide what a difference is called, and never the verdict.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.identify.schedules import PRECISION, schedule_code
from optx.parity.report import Finding
from optx.spec.tensors import Tensor
from optx.spec.text import counted

FITTED = 10
"""A quantity that comes out of a fit gets this many times an update's tolerance."""
SAME_SETTING = 1e-4
"""Two fitted values that are this close were written as the same number."""
SAME_CURVE = 1e-3
"""Two curves that are this close have the same shape."""

_DIGITS = 6
_NOUNS = {
    "scale": "norm weight",
    "bias": "bias vector",
    "embedding": "embedding",
    "kernel": "kernel",
}
_MOST_SENTENCES = 3


@dataclass(frozen=True)
class Difference:
    """One fault, as seen on one tensor. Those with the same `cause` and `kind` are one finding."""

    cause: str
    kind: str
    sentence: str
    """`<tensors>` stands for those that have it, and `<s>` for the ending of their verb."""
    torch: Any
    jax: Any
    fix: str
    step: int | None = None
    """Where it begins, if that is known apart from where the tensor's updates first differ."""


def findings(
    found: Sequence[tuple[str, Difference]],
    tensors: Mapping[str, Tensor],
    first_steps: Mapping[str, int],
) -> list[Finding]:
    """One finding for each fault, however many tensors show it.

    Args:
        found: Pairs of a tensor's name and a difference.
        tensors: All tensors, in the order in which to list them.
        first_steps: The step from which each tensor's updates differ.
    """
    groups: dict[tuple[str, str], dict[str, Difference]] = {}
    for name, difference in found:
        groups.setdefault((difference.cause, difference.kind), {}).setdefault(name, difference)
    faults = Counter(name for members in groups.values() for name in members)
    results = []
    for (cause, _), members in groups.items():
        names = [name for name in tensors if name in members]
        first = next(iter(members.values()))
        sentences: dict[str, list[str]] = {}
        for name, difference in members.items():
            # A rate's figures vary from group to group, and one group's tell enough.
            sentence = first.sentence if cause == "learning_rate" else difference.sentence
            sentences.setdefault(sentence, []).append(name)
        written = [_fill_in(sentence, own, tensors) for sentence, own in sentences.items()]
        if (more := len(written) - _MOST_SENTENCES) > 0:
            written[_MOST_SENTENCES:] = [f"The rest have {counted(more, 'other pair')} of values."]
        step = min(
            # On a tensor that has other faults, a fault may begin after its first difference.
            max(first_steps[name], difference.step or 0) if faults[name] > 1 else first_steps[name]
            for name, difference in members.items()
        )
        message = " ".join(written)
        results.append(
            Finding(cause, tuple(names), message, first.torch, first.jax, first.fix, step)
        )
    return results


def _fill_in(sentence: str, names: Sequence[str], tensors: Mapping[str, Tensor]) -> str:
    if len(names) == 1:
        return sentence.replace("<s>", "s").replace("<tensors>", names[0])
    roles = {tensors[name].role for name in names}
    noun = _NOUNS.get(roles.pop() or "", "tensor") if len(roles) == 1 else "tensor"
    return sentence.replace("<s>", "").replace("<tensors>", counted(len(names), noun))


def close(a: Array, b: Array, tolerance: float, floor: float = 0.0) -> bool:
    """Whether two curves agree at every step, to a relative tolerance or an absolute floor."""
    return bool(np.all(np.abs(a - b) <= tolerance * np.maximum(np.abs(a), np.abs(b)) + floor))


def ratio(a: Array, b: Array, tolerance: float, floor: float = 0.0) -> float | None:
    """The number that `b` must be multiplied by to give `a`, if one does for every step."""
    factor = float(a @ b / (b @ b)) if b.any() else 0.0
    # A warm-up may start from 0 on one side and from next to nothing on the other.
    floor += tolerance * np.abs(a).max()
    return factor if factor and close(a, factor * b, tolerance, floor) else None


def differing_steps(torch: Array, jax: Array, tolerance: float) -> Array:
    """The steps at which a setting differs."""
    return np.flatnonzero(np.abs(torch - jax) > tolerance * np.maximum(np.abs(torch), np.abs(jax)))


def _shown(torch: float, jax: float) -> tuple[float, float]:
    """Both values, with as many digits as tell them apart."""
    pairs = [(float(f"{torch:.{n}g}"), float(f"{jax:.{n}g}")) for n in range(_DIGITS, 18)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def setting_difference(
    cause: str, label: str, torch: Array, jax: Array, steps: Array, noise: float, whole_run: bool
) -> Difference:
    """Name a setting that differs, be it throughout the run or in a part of it.

    Args:
        cause: That of the finding.
        label: The setting's name.
        torch: Its value at each step in torch.
        jax: The same in JAX.
        steps: Those at which the two differ.
        noise: The values' relative error.
        whole_run: Whether the curves reach the end of the run.
    """
    first, last = int(steps[0]), int(steps[-1])
    a, b = _shown(torch[first], jax[first])
    sentence = f"<tensors> use<s> {label}={a:g} in torch and {b:g} in JAX."
    if not np.ptp(torch) and not np.ptp(jax):
        return Difference(cause, label, sentence, a, b, f"Pass {label}={a:g}.")

    gaps = np.abs(torch - jax)[steps]
    widest = int(steps[np.argmax(gaps >= gaps.max() * (1 - PRECISION))])
    if first == last or widest != first:
        sentence = f"At step {first:,}, {sentence}"
    elif last < len(torch) - 1:
        sentence = f"From step {first:,} to step {last:,}, {sentence}"
    else:
        sentence = f"From step {first:,} on, {sentence}"
    if widest != first:
        there = _shown(torch[widest], jax[widest])
        sentence += f" The gap is widest at step {widest:,}: {there[0]:g} against {there[1]:g}."

    if not np.ptp(torch):
        fix = f"Pass {label}={a:g}, at every step."
    else:
        code = schedule_code(torch, max(PRECISION, noise)) if whole_run else None
        wanted = f"{label}={code}" if code else f"torch's schedule of {label}"
        fix = f"Pass {wanted}; Optax's own functions take it through optax.inject_hyperparams."
    return Difference(cause, f"changing {label}", sentence, a, b, fix, first)
