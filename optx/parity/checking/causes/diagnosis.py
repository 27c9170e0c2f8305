"""From the tensors whose updates differ to the causes."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.profiles import Profile, Profiler
from optx.parity.checking.causes.settings import (
    Difference,
    Verdict,
    compare_profiles,
    decay_differences,
    ratio,
    short,
)
from optx.parity.checking.comparison import Run
from optx.parity.checking.probes import Clipping
from optx.parity.checking.report import Finding
from optx.spec.errors import listing
from optx.spec.tensors import Tensor
from optx.spec.text import counted

_NOUNS = {
    "scale": "norm weight",
    "bias": "bias vector",
    "embedding": "embedding",
    "kernel": "kernel",
}
_SINGULAR = {
    "have": "has",
    "get": "gets",
    "are": "is",
    "decay": "decays",
    "divide": "divides",
    "differ": "differs",
}


def clipping_difference(
    torch: Clipping, jax: Clipping, both: Collection[str], slack: float
) -> Difference | None:
    """`both` are the tensors that move on both sides."""

    def words(side: Clipping) -> str:
        if side.on_updates:
            return "on the updates"
        return (
            f"at a gradient norm of {short(side.limit):g}"
            if side.limit
            else "not by the gradients' norm"
        )

    fix = "remove the clipping, or pass torch_clip_norm if the torch loop clips"
    if torch.limit:
        fix = (
            f"put optx.clip_grad_norm({short(torch.limit):g}) first in the chain, "
            "outside any partition"
        )
    a, b = words(torch), words(jax)
    if torch.limit and jax.limit and abs(torch.limit - jax.limit) <= 2e-6 + slack * torch.limit:
        if (torch.reach ^ jax.reach) & set(both):
            a, b = (f"{a} over {counted(len(side.reach) + 1, 'tensor')}" for side in (torch, jax))
        elif torch.counts_frozen != jax.counts_frozen:
            a, b = (
                f"{a} {'with' if side.counts_frozen else 'without'} the frozen ones"
                for side in (torch, jax)
            )
            fix = "zero the frozen parameters' gradients before clipping"
        else:
            return None
    elif (torch.limit, torch.on_updates) == (jax.limit, jax.on_updates):
        return None
    values = torch.limit and short(torch.limit), jax.limit and short(jax.limit)
    return Difference("clipping", "", f"are clipped {a} in torch and {b} in JAX", *values, fix)


OTHER_CLIPPING = Difference(
    "clipping",
    "",
    "differ under large gradients only, as with clipping by value or per tensor",
    None,
    None,
    "clip in the same way on both sides",
)


def frozen_difference(in_torch: bool) -> Difference:
    words = ("frozen", "trained") if in_torch else ("trained", "frozen")
    fix = (
        "use optax.set_to_zero in a partition; optax.masked does not freeze"
        if in_torch
        else "train them in JAX too"
    )
    return Difference(
        "algorithm",
        "frozen",
        f"are {words[0]} in torch and {words[1]} in JAX",
        words[0],
        words[1],
        fix,
    )


def diagnose(
    names: Sequence[str],
    profilers: tuple[Profiler, Profiler],
    declared: Mapping[str, Array],
    others_agree: bool,
) -> Iterator[tuple[str, tuple[Profile, Profile], Verdict | None]]:
    """Each tensor's profiles, and its verdict if the causes could be confirmed."""
    torch, jax = profilers
    sizes = {name: where.stop - where.start for name, where in torch.space.slices.items()}
    # Muon's come last, since its factor is told from the rate by the others. Among those, large
    # tensors show the most; among Muon's, small ones are quick to fit.
    order = sorted(
        names, key=lambda n: (n in torch.matrices, sizes[n] * (1 if n in torch.matrices else -1))
    )
    ratios = {1.0} if others_agree else set()
    for name in order:
        profiles, tolerance = (
            (torch.profile(name), jax.profile(name)),
            max(p.tolerance(name) for p in profilers),
        )
        if profiles[0].rule and profiles[1].rule:
            common = next(iter(ratios)) if len(ratios) == 1 else None
            verdict: Verdict | None = compare_profiles(
                *profiles, declared.get(name), common, tolerance
            )
        else:
            verdict = _without_a_rule(name, profilers, profiles, declared.get(name), tolerance)
        if verdict and verdict.rates and name not in torch.matrices:
            ratios.add(round(ratio(*verdict.rates[::-1], tolerance) or 0.0, 5))
        yield name, profiles, verdict


def step_ratios(a: Array, b: Array, tolerance: float) -> Array | None:
    """For `(runs, steps, elements)`, each step's one factor from `b` to `a`, if there is one."""
    power = (b * b).sum(axis=(0, 2))
    factors = (a * b).sum(axis=(0, 2)) / np.where(power > 0, power, 1)
    misses = np.linalg.norm(a - factors[:, None] * b, axis=2)
    return factors if np.all(misses <= tolerance * np.linalg.norm(a, axis=2)) else None


def _without_a_rule(
    name: str,
    profilers: tuple[Profiler, Profiler],
    profiles: tuple[Profile, Profile],
    declared: Array | None,
    tolerance: float,
) -> Verdict | None:
    """An unknown algorithm can still be the same one on both sides, at another rate or decay."""
    torch, jax = profiles
    if torch.seen.updates.shape != jax.seen.updates.shape or torch.l2 or jax.l2:
        return None
    where = profilers[0].space.slices[name]
    run = profilers[0].runs["ordinary"]
    steps = [
        run.updates[profiler.side.label][:, where] + profile.decays[:, None] * run.values[where]
        for profiler, profile in zip(profilers, profiles, strict=True)
    ]
    factors = step_ratios(jax.seen.updates, torch.seen.updates, 10 * tolerance)
    confirmed = step_ratios(steps[1][None], steps[0][None], 10 * tolerance)
    if factors is None or confirmed is None or not np.allclose(factors, confirmed, rtol=1e-4):
        return None
    rates = np.abs(torch.seen.updates).max(axis=(0, 2)) if declared is None else declared
    found = decay_differences(torch, jax, rates, rates * factors, tolerance)
    return Verdict(found, (rates, rates * factors))


def unexplained(
    names: Sequence[str], all_names: Sequence[str], runs: Mapping[str, Run]
) -> Difference:
    columns = [all_names.index(name) for name in names]
    failures = {
        kind: (run.errors * (run.errors > run.tolerances))[:, columns] for kind, run in runs.items()
    }
    firsts = {kind: int(np.argmax(f.any(axis=1))) for kind, f in failures.items() if f.any()}
    kind, step = min(firsts.items(), key=lambda item: item[1])
    worst = np.max([f.max(axis=0) for f in failures.values()], axis=0)
    ranked = listing((f"{names[i]} ({worst[i]:.2g})" for i in np.argsort(-worst)), 3)
    text = f"differ from step {step} of the {kind} gradients; the worst are {ranked}"
    return Difference(
        "unexplained", "", text, None, None, "no known cause reproduces it; see report.plot()"
    )


def findings(
    found: Sequence[tuple[str, Difference]], tensors: Mapping[str, Tensor]
) -> list[Finding]:
    """One finding for each fault, however many tensors show it."""
    groups: dict[tuple[str, str], dict[str, Difference]] = {}
    for name, difference in found:
        groups.setdefault((difference.cause, difference.kind), {}).setdefault(name, difference)
    results = []
    for (cause, _), members in groups.items():
        names = [name for name in tensors if name in members]
        clauses: dict[str, list[str]] = {}
        for name, difference in members.items():
            clauses.setdefault(difference.text, []).append(name)
        if cause == "learning_rate":  # Its figures vary from group to group.
            clauses = {next(iter(clauses)): names}
        message = listing((_sentence(names, text, tensors) for text, names in clauses.items()), 3)
        first = next(iter(members.values()))
        results.append(Finding(cause, tuple(names), message, first.torch, first.jax, first.fix))
    return results


def _sentence(names: Sequence[str], text: str, tensors: Mapping[str, Tensor]) -> str:
    if len(names) == 1:
        verb, _, rest = text.partition(" ")
        return f"{names[0]} {_SINGULAR.get(verb, verb)} {rest}"
    roles = {tensors[name].role for name in names}
    noun = _NOUNS.get(roles.pop() or "", "tensor") if len(roles) == 1 else "tensor"
    return f"{counted(len(names), noun)} {text}"
