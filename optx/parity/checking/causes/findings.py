"""From each tensor's differences to one finding for each fault."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optx.parity.checking.report import Finding
from optx.spec.tensors import Tensor
from optx.spec.text import counted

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


def rounded(x: float) -> float:
    """Four digits, which is as well as ε is recovered."""
    return float(f"{x:.4g}")


def findings(
    found: Sequence[tuple[str, Difference]],
    tensors: Mapping[str, Tensor],
    first_steps: Mapping[str, int],
) -> list[Finding]:
    """One finding for each fault, however many tensors show it."""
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
