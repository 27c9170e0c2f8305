"""What differs between the two sides' fits of one tensor. Each cause is named once."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import ratio
from optx.parity.checking.causes.decay import (
    Decay,
    caution_difference,
    decay_difference,
    decay_order,
)
from optx.parity.checking.causes.findings import Difference
from optx.parity.checking.causes.muon import factor_difference
from optx.parity.checking.causes.settings import (
    other_algorithm,
    setting_differences,
)
from optx.parity.checking.causes.single_faults import reset_difference, scale_difference
from optx.parity.identify.candidates import MuonInParts, family, title
from optx.parity.identify.replay import DECAY, Fit, Observed
from optx.spec.algorithms import Muon

LeftOut = tuple[bool, bool]
"""Whether Adam lacks the bias correction of the first and of the second moment."""


@dataclass(frozen=True)
class Context:
    """What is known of a tensor besides its fits.

    Attributes:
        declared: The rate that its group states in torch.
        common: JAX's rate over torch's on the other tensors, if that is one number.
        tolerance: How far two of its updates may be apart.
        whole_run: Whether the fits reach the end of the run.
        jax_decays: Whether any tensor decays in JAX.
    """

    declared: Array | None
    common: float | None
    tolerance: float
    whole_run: bool
    jax_decays: bool


@dataclass
class Explanation:
    differences: list[Difference] = field(default_factory=list)
    rates: tuple[Array, Array] | None = None
    """Each side's learning rate, with every other known factor taken out."""
    left_out: tuple[LeftOut, LeftOut] = ((False, False), (False, False))


def missing_corrections(fit: Fit, left_out: LeftOut, steps: int) -> Array:
    """The factor on the step of an Adam that leaves bias corrections out."""
    factor, t = np.ones(steps), np.arange(1.0, steps + 1)
    for name, power, missing in zip(("b1", "b2"), (1, -0.5), left_out, strict=True):
        if missing:
            factor *= (1 - fit.at(0).get(name, 0.0) ** t) ** power
    return factor


def compare_fits(torch: Fit, jax: Fit, seen: Observed, context: Context) -> Explanation:
    """The fits are of the same steps, and `seen` is what torch's was made from."""
    found, tolerance, kin = Explanation(), context.tolerance, family(torch.algorithm)
    if title(torch.algorithm) != title(jax.algorithm):
        found.differences.append(other_algorithm(torch, jax))
        if kin != family(jax.algorithm) or kin == "Muon":
            return found

    if reset := reset_difference(torch, jax):  # It would pass for odd curves of β and the rate.
        found.differences.append(reset)
        return found
    if scale := scale_difference(torch, jax):
        found.differences.append(scale)
        return found
    rates = [fit.rates * _muons_factor(fit, seen) for fit in (torch, jax)]
    if kin == "Adam" and ratio(rates[1], rates[0], tolerance) is None:
        rates, found.left_out = _without_corrections((torch, jax), rates, tolerance)
    corrects_alike = found.left_out[0] == found.left_out[1]
    if not corrects_alike:
        found.differences.append(_correction_difference(*found.left_out))
    found.differences += setting_differences(torch, jax, seen, context.whole_run, corrects_alike)

    l2 = [fit.settings[DECAY] * fit.has_l2 for fit in (torch, jax)]
    shares = [
        fit.rates * fit.settings[DECAY] * (not fit.has_l2) + fit.shrinks for fit in (torch, jax)
    ]
    if order := decay_order(rates, shares[0], shares[1], tolerance):
        found.differences.append(order)
        return found
    declared, unit = context.declared, 1.0
    if declared is not None:
        unit = ratio(rates[0], declared[: torch.steps], tolerances.FITTED * tolerance) or 1.0
    rates = [own / unit for own in rates]
    if kin == "Muon" and (
        factor := factor_difference(seen, shares, rates, unit, context.common, tolerance)
    ):
        found.differences.append(factor[0])
        rates[1] = rates[1] / factor[1]
    found.rates = rates[0], rates[1]

    ours, theirs = map(Decay, rates, shares, l2)
    # Muon's tolerance is wide, but a fit that is exact shows its decay exactly.
    tolerance = min(
        tolerance, max(tolerances.EXACT_DECAY, tolerances.NOISE * max(torch.noise, jax.noise))
    )
    if decay := decay_difference(
        ours, theirs, tolerance, whole_run=context.whole_run, jax_decays=context.jax_decays
    ):
        found.differences.append(decay)
    if torch.cautious != jax.cautious and shares[0].any() and shares[1].any():
        found.differences.append(caution_difference(in_torch=torch.cautious))
    return found


def _muons_factor(fit: Fit, seen: Observed) -> float:
    """A fit cannot tell it from the rate, so it counts as part of that until `muon` does."""
    if isinstance(fit.algorithm, Muon) and not isinstance(fit.algorithm, MuonInParts):
        return fit.algorithm._factor_for(seen.shape, seen.form)
    return 1.0


def _without_corrections(
    fits: tuple[Fit, Fit], rates: list[Array], tolerance: float
) -> tuple[list[Array], tuple[LeftOut, LeftOut]]:
    """A bias correction that is left out passes for a curve of the rate: take it out of that."""
    kinds = [(False, False), (True, True), (True, False), (False, True)]
    for pair in sorted(itertools.product(kinds, kinds), key=lambda p: any(p[0]) + any(p[1])):
        own = [
            rate / missing_corrections(fit, kind, len(rate))
            for rate, fit, kind in zip(rates, fits, pair, strict=True)
        ]
        if ratio(own[1], own[0], tolerances.FITTED * tolerance):
            return own, pair
    return rates, (kinds[0], kinds[0])


def _correction_difference(torch: LeftOut, jax: LeftOut) -> Difference:
    a, b = ("off" if all(k) else "partly off" if any(k) else "on" for k in (torch, jax))
    sentence = f"Adam's bias correction of <tensors> is {a} in torch and {b} in JAX."
    fix = "Correct both moments on both sides, as optax.scale_by_adam does."
    return Difference("algorithm", "bias correction", sentence, a, b, fix)
