"""What differs between two confirmed profiles of one tensor. Each cause is named once."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import ratio
from optx.parity.checking.causes.decay import decay_differences, decay_order
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.checking.causes.profiles import Profile
from optx.parity.checking.causes.rules import Rule, corrections, direction
from optx.spec.algorithms import Muon
from optx.spec.algorithms.newton_schulz import matrix_shape

_MATTERS = 3
"""A setting is named if it alone moves the update by this many times the tolerance."""
_NO_EPSILON = 1e-20


@dataclass
class Explanation:
    differences: list[Difference] = field(default_factory=list)
    rates: tuple[Array, Array] | None = None
    """Each side's learning rate over the first steps, with every other known factor taken out."""
    left_out: tuple[tuple[bool, bool], tuple[bool, bool]] = ((False, False), (False, False))
    """For each side, whether it lacks the bias correction of the first and the second moment."""


def missing_corrections(rule: Rule, left_out: tuple[bool, bool], steps: int) -> Array:
    """The factor on the step of an Adam that leaves bias corrections out."""
    first, second = corrections(rule.b1, steps), corrections(rule.b2, steps) ** -0.5
    return np.asarray(first ** left_out[0] * second ** left_out[1])


def compare_profiles(
    torch: Profile, jax: Profile, declared: Array | None, common: float | None, tolerance: float
) -> Explanation:
    """`declared` is the torch group's rate; `common` is JAX's over torch's on other tensors."""
    assert torch.rule is not None and jax.rule is not None
    t, j = torch.rule, jax.rule
    found, fitted = Explanation(), tolerances.FITTED * tolerance
    if torch.name != jax.name:
        found.differences.append(_other_algorithm(torch, jax))
        if t.family != j.family or "AdamWScale" in (torch.name, jax.name) or t.family == "Muon":
            return found

    steps, rates = len(torch.rates), [torch.rates, jax.rates]
    if t.family == "Adam" and ratio(rates[1], rates[0], tolerance) is None:
        kinds = [(False, False), (True, True), (True, False), (False, True)]
        for pair in sorted(itertools.product(kinds, kinds), key=lambda p: any(p[0]) + any(p[1])):
            own = [
                r / missing_corrections(x, k, steps)
                for r, x, k in zip(rates, (t, j), pair, strict=True)
            ]
            if ratio(own[1], own[0], fitted):
                rates, found.left_out = own, pair
                break
    if found.left_out[0] != found.left_out[1]:
        a, b = ("off" if all(k) else "partly off" if any(k) else "on" for k in found.left_out)
        sentence = f"Adam's bias correction of <tensors> is {a} in torch and {b} in JAX."
        fix = "Correct both moments on both sides, as optax.scale_by_adam does."
        found.differences.append(Difference("algorithm", "bias correction", sentence, a, b, fix))
        j = replace(j, raw_eps=t.raw_eps)
    found.differences += _settings(torch, t, j, tolerance)

    if order := decay_order(rates, torch.decays, jax.decays, tolerance):
        found.differences.append(order)
        return found
    unit = (declared is not None and ratio(rates[0], declared, fitted)) or 1.0
    rates = [r / unit for r in rates]
    if t.family == "Muon" and (factor := _muon_factor(torch, jax, rates, unit, common, tolerance)):
        found.differences.append(factor[0])
        rates[1] = rates[1] / factor[1]
    found.rates = rates[0], rates[1]
    found.differences += decay_differences(torch, jax, *found.rates, tolerance)
    return found


def frozen_difference(*, in_torch: bool) -> Difference:
    a, b = ("frozen", "trained") if in_torch else ("trained", "frozen")
    if in_torch:
        sentence = "<tensors> stay<s> frozen in torch and move<s> in JAX."
        fix = "Use optax.set_to_zero in a partition; optax.masked does not freeze."
    else:
        sentence, fix = (
            "<tensors> move<s> in torch and stay<s> frozen in JAX.",
            "Train them there too.",
        )
    return Difference("algorithm", "frozen", sentence, a, b, fix)


def _other_algorithm(torch: Profile, jax: Profile) -> Difference:
    names = torch.name, jax.name
    assert torch.rule is not None and jax.rule is not None
    kind, fix = " ".join(sorted(names)), "Use the same update rule on both sides."
    if (torch.rule.family == "Muon") != (jax.rule.family == "Muon"):
        kind, fix = "routing", "Give Muon the same tensors on both sides: optx.muon(where=...)."
    elif bool(torch.rule.gains) != bool(jax.rule.gains):
        fix = "Orthogonalise the fused tensor whole: optx.muon(layout=Layout(fused=...))."
    elif ours := {"StableAdamW": "stable_adamw", "AdamWScale": "adamw_scale"}.get(torch.name):
        fix = f"Use optx.{ours}."
    sentence = f"<tensors> get<s> {names[0]} in torch and {names[1]} in JAX."
    return Difference("algorithm", kind, sentence, *names, fix)


def _settings(torch: Profile, t: Rule, j: Rule, tolerance: float) -> Iterator[Difference]:
    seen = torch.seen
    base = direction(t, seen.grads, seen.form, seen.weights)[0]

    def matters(*keys: str) -> bool:
        """Whether changing only these to JAX's values moves torch's update."""
        changed = replace(t, **{key: getattr(j, key) for key in keys})
        moved = direction(changed, seen.grads, seen.form, seen.weights)[0] - base
        axis = None if t.family == "Muon" else 1
        gap, size = (np.linalg.norm(x, axis=axis) for x in (moved, base))
        return bool(np.any(gap > _MATTERS * tolerance * size))

    labels = {"b1": "momentum" if t.family in ("Muon", "SGD") else "b1", "b2": "b2"}
    for key, label in labels.items():
        if matters(key):
            a, b = (round(1 - float(f"{1 - getattr(rule, key):.3g}"), 9) for rule in (t, j))
            sentence = f"<tensors> use<s> {label}={a:g} in torch and {b:g} in JAX."
            yield Difference("betas", label, sentence, a, b, f"Pass {label}={a:g}.")
    if matters("nesterov"):
        sentence = (
            f"<tensors> get<s> {t.nesterov} Nesterov momentum in torch and {j.nesterov} in JAX."
        )
        fix = f"Pass nesterov={t.nesterov != 'no'}."
        if t.family == "Muon" and "no" not in (t.nesterov, j.nesterov):
            fix = "Use optx.muon: optax.contrib.muon has another Nesterov form."
        yield Difference("nesterov", t.family, sentence, t.nesterov, j.nesterov, fix)
    if matters("eps", "eps_root", "raw_eps"):
        yield _epsilon_difference(t, j)


def _epsilon_difference(torch: Rule, jax: Rule) -> Difference:
    if torch.raw_eps != jax.raw_eps:
        fix = "Add ε on the same side of the bias correction."
    elif torch.eps_root or jax.eps_root:
        fix = f"Pass eps={rounded(torch.eps):g}, eps_root={rounded(torch.eps_root):g}."
    else:
        fix = f"Pass eps={rounded(torch.eps):g}."
    roots = _denominator(torch), _denominator(jax)
    plain = not any(rule.eps_root or rule.raw_eps for rule in (torch, jax))
    values: tuple[Any, Any] = (rounded(torch.eps), rounded(jax.eps)) if plain else roots
    sentence = (
        f"The update of <tensors> is divided by {roots[0]} in torch and by {roots[1]} in JAX."
    )
    return Difference("epsilon", "", sentence, *values, fix)


def _denominator(rule: Rule) -> str:
    moment = "v" if rule.raw_eps or rule.family != "Adam" else "v̂"
    root = f"√({moment} + {rounded(rule.eps_root):g})" if rule.eps_root else f"√{moment}"
    return f"{root} + {rounded(rule.eps):g}" if rule.eps > _NO_EPSILON else root


def _muon_factor(
    torch: Profile,
    jax: Profile,
    rates: list[Array],
    unit: float,
    common: float | None,
    tolerance: float,
) -> tuple[Difference, float] | None:
    """The part of a constant ratio of rates that is Muon's factor, and not the learning rate."""
    overall = ratio(rates[1], rates[0], tolerance)
    if overall is None or abs(overall - 1) <= tolerance:
        return None
    by_decay = ratio(jax.decays, torch.decays, tolerance, tolerances.NO_DECAY)
    if any(rate and abs(overall / rate - 1) <= tolerance for rate in (common, by_decay)):
        return None
    own = overall / (common or 1.0)
    rows, cols = matrix_shape(torch.seen.form.shape)
    formulas = {
        "1": 1.0,
        "√max(1, rows/cols)": Muon().factor(rows, cols),
        "0.2·√max(rows, cols)": Muon(adjust_lr="match_rms_adamw").factor(rows, cols),
        "√max(1, cols/rows)": Muon().factor(cols, rows),
    }
    if abs(own - 1) <= tolerance:
        return None
    names = [
        next((name for name, k in formulas.items() if abs(k / value - 1) <= tolerance), None)
        for value in (unit, unit * own)
    ]
    if names[1] is None and by_decay is None and not torch.decays.any() and common is None:
        return None  # Nothing tells this from another learning rate.
    a, b = (name or f"{value:.4g}" for name, value in zip(names, (unit, unit * own), strict=True))
    sentence = f"Muon scales <tensors> by {a} in torch and by {b} in JAX, where rows are fan-out."
    fix = "Take the factor from the tensor as torch stores it: optx.muon(adjust_lr=...)."
    return Difference("muon_scale", "", sentence, rounded(unit), rounded(unit * own), fix), own
