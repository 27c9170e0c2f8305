"""What differs between two confirmed profiles of one tensor. Each cause is named once."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.profiles import Profile
from optx.parity.checking.causes.rules import Rule, corrections, direction
from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import matrix_shape


@dataclass(frozen=True)
class Difference:
    """One fault, as seen on one tensor. Those with the same `cause` and `kind` are one finding."""

    cause: str
    kind: str
    text: str
    """Follows the tensors' description, as in "24 norm weights ..."."""
    torch: Any
    jax: Any
    fix: str


@dataclass
class Verdict:
    differences: list[Difference] = field(default_factory=list)
    rates: tuple[Array, Array] | None = None
    """Each side's learning rate over the first steps, with every other known factor taken out."""
    left_out: tuple[tuple[bool, bool], tuple[bool, bool]] = ((False, False), (False, False))
    """For each side, whether it lacks the bias correction of the first and the second moment."""


def close(a: Array, b: Array, tolerance: float, floor: float = 0.0) -> bool:
    return bool(np.all(np.abs(a - b) <= tolerance * np.maximum(np.abs(a), np.abs(b)) + floor))


def ratio(a: Array, b: Array, tolerance: float, floor: float = 0.0) -> float | None:
    """The one number that `a` is times `b`, if there is one."""
    factor = float(a @ b / (b @ b)) if b.any() else 0.0
    return factor if factor and close(a, factor * b, tolerance, floor) else None


def short(x: float) -> float:
    """Four digits, which is as well as ε is recovered."""
    return float(f"{x:.4g}")


def missing_corrections(rule: Rule, left_out: tuple[bool, bool], steps: int) -> Array:
    """The factor on the step of an Adam that leaves bias corrections out."""
    first, second = corrections(rule.b1, steps), corrections(rule.b2, steps) ** -0.5
    return np.asarray(first ** left_out[0] * second ** left_out[1])


def compare_profiles(
    torch: Profile, jax: Profile, declared: Array | None, common: float | None, tolerance: float
) -> Verdict:
    """`declared` is the torch group's rate; `common` is JAX's over torch's on other tensors."""
    assert torch.rule is not None and jax.rule is not None
    t, j = torch.rule, jax.rule
    verdict = Verdict()
    if torch.name != jax.name:
        verdict.differences.append(_other_algorithm(torch, jax))
        if t.family != j.family or "AdamWScale" in (torch.name, jax.name) or t.family == "Muon":
            return verdict

    steps, rates = len(torch.rates), [torch.rates, jax.rates]
    if t.family == "Adam" and ratio(rates[1], rates[0], tolerance) is None:
        kinds = [(False, False), (True, True), (True, False), (False, True)]
        for pair in sorted(itertools.product(kinds, kinds), key=lambda p: any(p[0]) + any(p[1])):
            own = [
                r / missing_corrections(x, k, steps)
                for r, x, k in zip(rates, (t, j), pair, strict=True)
            ]
            if ratio(own[1], own[0], 10 * tolerance):
                rates, verdict.left_out = own, pair
                break
    uncorrected = verdict.left_out[0] != verdict.left_out[1]
    if uncorrected:
        words = ["off" if all(k) else "partly off" if any(k) else "on" for k in verdict.left_out]
        text = f"have Adam's bias correction {words[0]} in torch and {words[1]} in JAX"
        fix = "correct both moments on both sides, as optax.scale_by_adam does"
        verdict.differences.append(
            Difference("algorithm", "bias correction", text, words[0], words[1], fix)
        )
        j = replace(j, raw_eps=t.raw_eps)
    verdict.differences += _settings(torch, t, j, tolerance)

    if order := _decay_order(rates, torch.decays, jax.decays, tolerance):
        verdict.differences.append(order)
        return verdict
    unit = (declared is not None and ratio(rates[0], declared, 10 * tolerance)) or 1.0
    rates = [r / unit for r in rates]
    if t.family == "Muon" and (factor := _muon_factor(torch, jax, rates, unit, common, tolerance)):
        verdict.differences.append(factor[0])
        rates[1] = rates[1] / factor[1]
    verdict.rates = rates[0], rates[1]
    verdict.differences += decay_differences(torch, jax, *verdict.rates, tolerance)
    return verdict


def _other_algorithm(torch: Profile, jax: Profile) -> Difference:
    names = torch.name, jax.name
    assert torch.rule is not None and jax.rule is not None
    kind, fix = " ".join(sorted(names)), "use the same update rule on both sides"
    if (torch.rule.family == "Muon") != (jax.rule.family == "Muon"):
        kind, fix = "routing", "give Muon the same tensors on both sides: optx.muon(where=...)"
    elif bool(torch.rule.gains) != bool(jax.rule.gains):
        fix = "orthogonalise the fused tensor whole: optx.muon(layout=Layout(fused=...))"
    elif ours := {"StableAdamW": "stable_adamw", "AdamWScale": "adamw_scale"}.get(torch.name):
        fix = f"use optx.{ours}"
    return Difference(
        "algorithm", kind, f"get {names[0]} in torch and {names[1]} in JAX", *names, fix
    )


def _settings(torch: Profile, t: Rule, j: Rule, tolerance: float) -> Iterator[Difference]:
    base = direction(t, torch.seen.grads, torch.seen.form, torch.seen.weights)[0]

    def matters(*keys: str) -> bool:
        """Whether changing only these to JAX's values moves torch's update."""
        changed = replace(t, **{key: getattr(j, key) for key in keys})
        moved = direction(changed, torch.seen.grads, torch.seen.form, torch.seen.weights)[0] - base
        axis = None if t.family == "Muon" else 1
        return bool(
            np.any(
                np.linalg.norm(moved, axis=axis) > 3 * tolerance * np.linalg.norm(base, axis=axis)
            )
        )

    labels = {"b1": "momentum" if t.family in ("Muon", "SGD") else "b1", "b2": "b2"}
    for key, label in labels.items():
        if matters(key):
            a, b = (round(1 - float(f"{1 - getattr(rule, key):.3g}"), 9) for rule in (t, j))
            text = f"have {label}={a:g} in torch and {b:g} in JAX"
            yield Difference("betas", label, text, a, b, f"pass {label}={a:g}")
    if matters("nesterov"):
        text = f"have {t.nesterov} Nesterov momentum in torch and {j.nesterov} in JAX"
        fix = f"pass nesterov={t.nesterov != 'no'}"
        if t.family == "Muon" and "no" not in (t.nesterov, j.nesterov):
            fix = "use optx.muon: optax.contrib.muon has another Nesterov form"
        yield Difference("nesterov", t.family, text, t.nesterov, j.nesterov, fix)
    if matters("eps", "eps_root", "raw_eps"):
        roots = _epsilon(t), _epsilon(j)
        fix = f"pass eps={short(t.eps):g}" + f", eps_root={short(t.eps_root):g}" * bool(
            t.eps_root or j.eps_root
        )
        if t.raw_eps != j.raw_eps:
            fix = "add ε on the same side of the bias correction"
        plain = not any(rule.eps_root or rule.raw_eps for rule in (t, j))
        values: tuple[Any, Any] = (short(t.eps), short(j.eps)) if plain else roots
        text = f"divide by {roots[0]} in torch and by {roots[1]} in JAX"
        yield Difference("epsilon", "", text, *values, fix)


def _epsilon(rule: Rule) -> str:
    moment = "v" if rule.raw_eps or rule.family != "Adam" else "v̂"
    root = f"√({moment} + {short(rule.eps_root):g})" if rule.eps_root else f"√{moment}"
    return f"{root} + {short(rule.eps):g}" if rule.eps > 1e-20 else root


def order_difference(after_in_jax: bool) -> Difference:
    words = ("before", "after") if after_in_jax else ("after", "before")
    text = f"decay {words[0]} the step in torch and {words[1]} it in JAX"
    fix = "decay the parameter as it was before the step, as AdamW does"
    return Difference("weight_decay", "order", text, words[0], words[1], fix)


def _decay_order(
    rates: list[Array], torch: Array, jax: Array, tolerance: float
) -> Difference | None:
    """Decay after the step shrinks the step too."""
    if close(rates[0], rates[1], tolerance) or not close(torch, jax, 1e-3):
        return None
    for after_in_jax, (early, late) in ((True, rates), (False, rates[::-1])):
        if close(late, early * (1 - jax), tolerance / 2):
            return order_difference(after_in_jax)
    return None


def _muon_factor(
    torch: Profile,
    jax: Profile,
    rates: list[Array],
    unit: float,
    common: float | None,
    tolerance: float,
) -> tuple[Difference, float] | None:
    """The part of a constant ratio of rates that is Muon's factor, and not the learning rate."""
    whole = ratio(rates[1], rates[0], tolerance)
    if whole is None or abs(whole - 1) <= tolerance:
        return None
    by_decay = ratio(jax.decays, torch.decays, tolerance, 1e-15)
    if any(rate and abs(whole / rate - 1) <= tolerance for rate in (common, by_decay)):
        return None
    own = whole / (common or 1.0)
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
    text = f"have Muon's factor {a} in torch and {b} in JAX (rows are fan-out)"
    fix = "take the factor from the tensor as torch stores it: optx.muon(adjust_lr=...)"
    return Difference("muon_scale", "", text, short(unit), short(unit * own), fix), own


def decay_differences(
    torch: Profile, jax: Profile, torch_rates: Array, jax_rates: Array, tolerance: float
) -> list[Difference]:
    if torch.l2 or jax.l2:
        if torch.l2 and jax.l2 and abs(torch.l2 / jax.l2 - 1) <= 1e-4:
            return []
    elif close(torch.decays, jax.decays, tolerance, 1e-15):
        return []
    a, b = (
        p.l2 or (ratio(p.decays, rates, 1e-3, 1e-15) if p.decays.any() else 0.0)
        for p, rates in ((torch, torch_rates), (jax, jax_rates))
    )
    if a and b and bool(torch.l2) == bool(jax.l2) and abs(a / b - 1) <= 10 * tolerance:
        return []  # The same λ: only the rate differs.
    if a is None or b is None:
        if a == 0 or b == 0:
            a, b = (short(float(p.decays.max())) for p in (torch, jax))
            return [_mask_difference(a, b)]
        if close(
            torch.decays * jax_rates,
            jax.decays * torch_rates,
            10 * tolerance,
            1e-15 * torch_rates.max(),
        ):
            return []
        words = [
            "does not follow the rate" if x is None else f"is {short(x):g} × the rate"
            for x in (a, b)
        ]
        text = f"have a decay that {words[0]} in torch and {words[1]} in JAX"
        fix = "add the decay before scaling by the learning rate, as optax.adamw does"
        return [Difference("weight_decay", "curve", text, words[0], words[1], fix)]
    a, b = short(a), short(b)
    if not a or not b:
        return [_mask_difference(a, b)]
    if bool(torch.l2) != bool(jax.l2):
        words = [
            f"{'L2, added to the gradient' if p.l2 else 'decoupled'} ({x:g})"
            for p, x in ((torch, a), (jax, b))
        ]
        text = f"have decay that is {words[0]} in torch and {words[1]} in JAX"
        fix = f"put optax.add_decayed_weights {'before' if torch.l2 else 'after'} the moments"
        return [Difference("weight_decay", "l2", text, words[0], words[1], fix)]
    fix = f"pass weight_decay={a:g}"
    if max(a / b, b / a) >= 50 and (a, b) != (0.01, 0.0001):
        side = "torch" if a > b else "JAX"
        fix += f"; {side} seems to decay by the schedule, (η/η₀)λ, which is decay_by='schedule'"
    text = f"decay by {a:g} × the rate in torch and by {b:g} × the rate in JAX"
    return [Difference("weight_decay", "size", text, a, b, fix)]


def _mask_difference(torch: float, jax: float) -> Difference:
    text = (
        f"decay in torch ({torch:g}) and not in JAX"
        if torch
        else f"decay in JAX ({jax:g}) and not in torch"
    )
    fix = f"pass mask=..., {bool(torch)} there"
    return Difference("weight_decay", "mask", text, torch, jax, fix)
