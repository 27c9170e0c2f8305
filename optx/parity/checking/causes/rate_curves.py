"""Compare the learning rate at every step of the run, on one tensor for each curve there is."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.profiles import Profile
from optx.parity.checking.causes.rules import direction
from optx.parity.checking.causes.schedules import rate_difference
from optx.parity.checking.causes.settings import (
    Difference,
    Verdict,
    missing_corrections,
    order_difference,
    ratio,
)
from optx.parity.checking.runners.jax_side import JaxSide
from optx.parity.checking.runners.torch_side import TorchSide

MUON_SAMPLES = 400
"""Muon's iteration is too dear to run at every step of a long schedule."""
_MUON_TOLERANCE = 1e-3
_SETTLED = 300


@dataclass(frozen=True)
class Known:
    """What the first steps showed of a tensor."""

    profiles: tuple[Profile, Profile] | None
    verdict: Verdict | None
    decay: float
    """Its decay at the last of the first steps."""


@dataclass(frozen=True)
class Curves:
    names: list[str]
    steps: Array
    torch: Array
    jax: Array
    difference: Difference | None


def compare_curves(
    sides: tuple[TorchSide, JaxSide],
    known: Mapping[str, Known],
    matrices: Collection[str],
    *,
    total: int,
    early: int,
    size: float,
    tolerance: float,
    progress: Callable[[str, float], None],
) -> list[Curves]:
    torch, jax = sides
    declared, homes = (
        torch.declared_rates(total, lambda done: progress("torch's curve", done)),
        jax.homes(),
    )
    digests = {
        id(rates): hash(rates.tobytes()) for rates in {id(r): r for r in declared.values()}.values()
    }
    classes: dict[tuple[object, ...], list[str]] = {}
    for name, about in known.items():
        rates = about.verdict.rates if about.verdict else None
        so_far = (
            round(float(rates[1].sum() / rates[0].sum()), 2) if rates and rates[0].any() else 1.0
        )
        curve = digests[id(declared[name])] if name in declared else None
        key = (curve, homes[name], name in matrices, about.decay > 0, so_far)
        classes.setdefault(key, []).append(name)
    lengths = {name: where.stop - where.start for name, where in torch.space.slices.items()}
    members = {min(names, key=lengths.__getitem__): names for names in classes.values()}

    # Under a constant gradient most algorithms step in proportion to their group's rate.
    opening = dict(
        zip(members, torch.curves(list(members), size, early, lambda _: None).T, strict=True)
    )
    measured: dict[str, list[Array]] = {}
    for name, updates in opening.items():
        slack = 3e-3 if name in matrices else tolerance
        if name in declared and (unit := ratio(updates, declared[name][:early], slack)):
            measured[name] = [declared[name] * unit]
    if stepped := [name for name in members if name not in measured]:
        columns = torch.curves(stepped, size, total, lambda done: progress("torch's curve", done)).T
        measured |= {name: [column] for name, column in zip(stepped, columns, strict=True)}

    progress("JAX's curve", 0.0)
    every = np.arange(total)
    some = np.unique(
        np.concatenate([every[:early], np.linspace(0, total - 1, MUON_SAMPLES).astype(int)])
    )
    if plain := [name for name in members if name not in matrices]:
        columns = jax.curves(plain, size, total, lambda done: progress("JAX's curve", done)).T
        for name, column in zip(plain, columns, strict=True):
            measured[name].append(column)
    if muon := [name for name in members if name in matrices]:
        for name, column in zip(muon, jax.samples(muon, size, some).T, strict=True):
            measured[name].append(column)

    results: list[Curves] = []
    for name in (*plain, *muon):
        steps, is_muon = (some, True) if name in matrices else (every, False)
        start = declared[name][:early] if name in declared else None
        ours, theirs = _as_rates(measured[name], known[name], start, size, early, is_muon)
        if jax.precision == 16:
            theirs = _without_rounding(ours[steps], theirs, len(steps) if is_muon else _SETTLED)
        difference = rate_difference(ours, theirs, steps, _MUON_TOLERANCE if is_muon else tolerance)
        if difference and is_muon:  # The same fault, seen at every step, has the better name.
            alike = (r.difference for r in results if _alike(r, steps, ours[steps], theirs))
            difference = next(alike, None) or difference
        elif difference and known[name].decay and ours[early - 1]:
            shrink = 1 - known[name].decay / ours[early - 1] * ours
            for after_in_jax, (a, b) in ((True, (ours, theirs)), (False, (theirs, ours))):
                if np.abs(b - a * shrink).max() <= tolerance * ours.max() / 2:
                    difference = order_difference(after_in_jax)
        results.append(Curves(members[name], steps, ours[steps], theirs, difference))
    return results


def _alike(other: Curves, steps: Array, torch: Array, jax: Array) -> bool:
    if other.difference is None or len(other.steps) <= steps[-1]:
        return False
    gap = jax * other.torch[steps] - torch * other.jax[steps]
    return bool(np.abs(gap).max() <= 2 * _MUON_TOLERANCE * torch.max() * other.torch.max())


def _without_rounding(torch: Array, jax: Array, settled: int) -> Array:
    """Under a constant gradient a 16-bit moment stalls a few percent off, and then stays there."""
    near = np.abs(jax - torch) <= 0.1 * torch
    cleaned = np.where(near & (np.arange(len(jax)) <= settled), torch, jax)
    if settled < len(jax) and near[settled] and jax[settled]:
        cleaned[settled:] = jax[settled:] * torch[settled] / jax[settled]
    return cleaned


def _as_rates(
    curves: list[Array],
    known: Known,
    declared: Array | None,
    size: float,
    early: int,
    muon: bool,
) -> tuple[Array, Array]:
    """From updates to learning rates: take out what the algorithm and its known faults put in."""
    torch, jax = curves
    if known.profiles and known.verdict and known.verdict.rates:
        for side, profile in enumerate(known.profiles):
            if profile.rule and not muon:
                steady = direction(profile.rule, np.full((len(curves[side]), 1), size))[0][:, 0]
                lacking = missing_corrections(
                    profile.rule, known.verdict.left_out[side], len(steady)
                )
                curves[side] = curves[side] / (steady * lacking)
        anchors = known.verdict.rates
        # Muon's and a 16-bit chain's first rates are only so exact: where they agree, they are one.
        if np.allclose(*anchors, rtol=3e-3 if muon else 1e-5, atol=0):
            anchors = anchors[0], anchors[0]
    else:
        anchor = np.abs(torch[:early]) if declared is None else declared
        if not muon:  # Both sides agreed so far, so one factor serves both.
            unit = (
                torch[:early].sum() / anchor.sum() if anchor.any() and torch[:early].any() else -1.0
            )
            return torch / unit, jax / unit
        anchors = anchor, anchor
    scaled = [
        curve * (anchor.sum() / curve[:early].sum() if curve[:early].any() else -1.0)
        for curve, anchor in zip(curves, anchors, strict=True)
    ]
    return scaled[0], scaled[1]
