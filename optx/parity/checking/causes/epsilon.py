"""Name a difference in an ε that stands in a denominator, or in its place there."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from optx.parity.checking.causes import tolerances
from optx.parity.checking.causes.findings import Difference, rounded
from optx.parity.identify.candidates import family
from optx.parity.identify.replay import Fit

EPSILONS = ("eps", "eps_root")
_FAMILIES = ("Adam", "RMSprop", "Adagrad")


@dataclass(frozen=True)
class _Denominator:
    """`√(v + inside) + outside`, where `v` may have had its bias `corrected`."""

    outside: float
    inside: float
    corrected: bool

    def __str__(self) -> str:
        moment = "v̂" if self.corrected else "v"
        root = f"√({moment} + {rounded(self.inside):g})" if self.inside else f"√{moment}"
        return f"{root} + {rounded(self.outside):g}" if self.outside else root


def _denominator(fit: Fit) -> _Denominator:
    corrected = family(fit.algorithm) == "Adam" and not getattr(fit.algorithm, "raw_eps", False)
    values = fit.at(0)
    return _Denominator(values.get("eps", 0.0), values.get("eps_root", 0.0), corrected)


def epsilon_difference(torch: Fit, jax: Fit, corrects_alike: bool) -> Difference | None:
    """For an ε that stays as it is; one that changes is a setting like any other."""
    kin = family(torch.algorithm)
    curves = (fit.settings.get(name, 0.0) for fit in (torch, jax) for name in EPSILONS)
    if kin not in _FAMILIES or any(map(np.ptp, curves)):
        return None
    a, b = _denominator(torch), _denominator(jax)
    same_place = a.corrected == b.corrected or not corrects_alike or not (a.outside or a.inside)
    sizes = (a.outside, a.inside), (b.outside, b.inside)
    if same_place and np.allclose(*sizes, rtol=tolerances.SAME_SETTING, atol=0):
        return None
    plain = same_place and not (a.inside or b.inside)
    values: tuple[Any, Any] = (
        (rounded(a.outside), rounded(b.outside)) if plain else (str(a), str(b))
    )
    sentence = f"The update of <tensors> is divided by {a} in torch and by {b} in JAX."
    return Difference("epsilon", "", sentence, *values, _fix(torch, a, b, same_place))


def _fix(fit: Fit, torch: _Denominator, jax: _Denominator, same_place: bool) -> str:
    kin, outside, inside = family(fit.algorithm), f"{torch.outside:.7g}", f"{torch.inside:.7g}"
    if kin == "RMSprop" and (torch.inside or jax.inside):
        return f"Pass eps={inside if torch.inside else outside}, eps_in_sqrt={bool(torch.inside)}."
    if kin == "Adagrad" and torch.outside:
        return (
            "Optax has no ε outside the root. In torch, pass "
            f"initial_accumulator_value={jax.inside:.9g}, eps=0."
        )
    if kin == "Adagrad":
        return f"Pass initial_accumulator_value={inside}, eps=0."
    if not same_place and not torch.corrected and not torch.inside:
        curve = f"lambda count: {outside} / (1 - {fit.at(0)['b2']:.7g} ** (count + 1)) ** 0.5"
        return f"Pass eps={curve}, through optax.inject_hyperparams."
    if not same_place:
        return "Add ε on the same side of the bias correction; optax.scale_by_adam adds it after."
    return f"Pass eps={outside}{f', eps_root={inside}' if torch.inside or jax.inside else ''}."
