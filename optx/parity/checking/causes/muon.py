"""Tell a difference in Muon's factor from one in the learning rate."""

from optx.parity.arrays import Array
from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.curves import ratio
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.identify.replay import Observed
from optx.spec.algorithms import Muon
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.algorithms.newton_schulz import matrices


def factor_difference(
    seen: Observed,
    shares: list[Array],
    rates: list[Array],
    unit: float,
    common: float | None,
    tolerance: float,
) -> tuple[Difference, float] | None:
    """The part of a constant ratio of rates that is Muon's factor, and not the learning rate.

    `shares` are each side's decays, and `unit` is torch's factor.
    """
    overall = ratio(rates[1], rates[0], tolerance)
    if overall is None or abs(overall - 1) <= tolerance:
        return None
    by_decay = ratio(shares[1], shares[0], tolerance, tolerances.NO_DECAY)
    if any(rate and abs(overall / rate - 1) <= tolerance for rate in (common, by_decay)):
        return None
    own = overall / (common or 1.0)
    _, rows, cols = matrices(seen.shape, seen.form)
    rows, cols = (cols, rows) if seen.form == "inputs first" else (rows, cols)
    formulas = {
        "√max(1, rows/cols)": Muon().factor(rows, cols),
        "0.2·√max(rows, cols)": Muon(adjust_lr="match_rms_adamw").factor(rows, cols),
        "1": 1.0,
        "√max(1, cols/rows)": Muon().factor(cols, rows),
    }
    if abs(own - 1) <= tolerance:
        return None
    names = [
        next((name for name, k in formulas.items() if abs(k / value - 1) <= tolerance), None)
        for value in (unit, unit * own)
    ]
    if names[1] is None and by_decay is None and not shares[0].any() and common is None:
        return None  # Nothing tells this from another learning rate.
    a, b = (name or f"{value:.4g}" for name, value in zip(names, (unit, unit * own), strict=True))
    sentence = f"Muon scales <tensors> by {a} in torch and by {b} in JAX, where rows are fan-out."
    fix = f"Scale Muon's update by {a}."
    if adjust_lr := dict(zip(formulas, ADJUSTMENTS, strict=False)).get(a):
        fix = f"Use optx.muon(adjust_lr={adjust_lr!r}), which sees the tensor as torch stores it."
    elif a == "√max(1, cols/rows)" and seen.form == "inputs first":
        fix = "Use optx.muon(as_stored=True), which takes the first axis for the rows."
    return Difference("muon_scale", "", sentence, rounded(unit), rounded(unit * own), fix), own
