"""Explain each tensor that differs in the first steps, from a profile of each side."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import ratio, step_ratios
from optx.parity.checking.causes.decay import decay_differences
from optx.parity.checking.causes.profiles import Profile, Profiler
from optx.parity.checking.causes.settings import Explanation, compare_profiles


def diagnose(
    names: Sequence[str],
    profilers: tuple[Profiler, Profiler],
    declared: Mapping[str, Array],
    others_agree: bool,
) -> Iterator[tuple[str, tuple[Profile, Profile], Explanation | None]]:
    """Each tensor's profiles, and its explanation if one could be confirmed."""
    torch, jax = profilers
    # Muon's come last, since its factor is told from the rate by the others. Among those, large
    # tensors show the most; among Muon's, small ones are quick to fit.
    others = sorted(
        (n for n in names if n not in torch.matrices), key=lambda n: -torch.space.count(n)
    )
    matrices = sorted((n for n in names if n in torch.matrices), key=torch.space.count)
    ratios = {1.0} if others_agree else set()
    for name in (*others, *matrices):
        profiles = torch.profile(name), jax.profile(name)
        tolerance = max(profiler.tolerance(name) for profiler in profilers)
        found: Explanation | None
        if profiles[0].rule and profiles[1].rule:
            common = next(iter(ratios)) if len(ratios) == 1 else None
            found = compare_profiles(*profiles, declared.get(name), common, tolerance)
        else:
            found = _without_a_rule(name, profilers, profiles, declared.get(name), tolerance)
        if found and found.rates and name not in torch.matrices:
            ratios.add(round(ratio(*found.rates[::-1], tolerance) or 0.0, 5))
        yield name, profiles, found


def _without_a_rule(
    name: str,
    profilers: tuple[Profiler, Profiler],
    profiles: tuple[Profile, Profile],
    declared: Array | None,
    tolerance: float,
) -> Explanation | None:
    """An unknown algorithm can still be the same one on both sides, at another rate or decay."""
    torch, jax = profiles
    if torch.seen.updates.shape != jax.seen.updates.shape or torch.l2 or jax.l2:
        return None
    where = profilers[0].space.slices[name]
    run, fitted = profilers[0].runs["ordinary"], tolerances.FITTED * tolerance
    steps = [
        run.updates[profiler.side.label][:, where] + profile.decays[:, None] * run.values[where]
        for profiler, profile in zip(profilers, profiles, strict=True)
    ]
    factors = step_ratios(jax.seen.updates, torch.seen.updates, fitted)
    confirmed = step_ratios(steps[1][None], steps[0][None], fitted)
    if factors is None or confirmed is None:
        return None
    if not np.allclose(factors, confirmed, rtol=tolerances.SAME_SETTING):
        return None
    rates = np.abs(torch.seen.updates).max(axis=(0, 2)) if declared is None else declared
    found = decay_differences(torch, jax, rates, rates * factors, tolerance)
    return Explanation(found, (rates, rates * factors))
