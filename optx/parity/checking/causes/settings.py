"""Name a difference in the algorithm, in one of its flags, or in one of its numbers."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.findings import (
    SAME_CURVE,
    SAME_SETTING,
    Difference,
    apart,
    close,
    rounded,
    setting_difference,
)
from optx.parity.identify.candidates import MuonInParts, family, is_offered, title
from optx.parity.identify.replay import DECAY, GAIN, Fit, Observed, Replay
from optx.spec.algorithms import Adafactor, AlgoPerfNAdamW, Algorithm, Muon, running
from optx.spec.errors import OptxError

SCALE_ALIKE = "Scale the gradients alike on both sides."
_ZERO = 1e-8


def _reset_at(fit: Fit) -> int | None:
    """The first step at which a β is 0 for that step alone, so that its moment starts afresh."""
    betas = (n for n, domain in running.hypers(type(fit.algorithm)).items() if domain == "beta")
    curves = (fit.settings[name] > _ZERO for name in betas if name in fit.settings)
    steps = (step + 1 for on in curves for step in np.flatnonzero(on[:-2] & ~on[1:-1] & on[2:]))
    return min(map(int, steps), default=None)


def reset_difference(torch: Fit, jax: Fit) -> Difference | None:
    steps = _reset_at(torch), _reset_at(jax)
    if steps[0] == steps[1]:
        return None
    step = min(step for step in steps if step is not None)
    a, b = ("reset" if own == step else "kept" for own in steps)
    sentence = f"At step {step:,}, the momentum of <tensors> is {a} in torch and {b} in JAX."
    fix = "Reset the state at the same steps on both sides, or on neither."
    return Difference("algorithm", "reset", sentence, a, b, fix, step)


def scale_difference(torch: Fit, jax: Fit) -> Difference | None:
    """Larger gradients pass for a smaller L2 decay, with a smaller ε or a higher rate."""
    if torch.algorithm != jax.algorithm or not (torch.has_l2 and jax.has_l2):
        return None
    scale = float(torch.settings[DECAY].max() / jax.settings[DECAY].max())
    if not abs(scale - 1) > SAME_CURVE:
        return None
    scaled = {DECAY, "eps"} & torch.settings.keys()
    pairs = [
        (x, jax.settings[k] * (scale if k in scaled else 1)) for k, x in torch.settings.items()
    ]
    pairs.append((torch.rates * (1 if "eps" in scaled else scale), jax.rates))
    if not all(close(a, b, SAME_SETTING) for a, b in pairs):
        return None
    sentence = f"<tensors> get<s> gradients that are {rounded(scale):g} times torch's in JAX."
    return Difference("algorithm", "gradient scale", sentence, 1.0, rounded(scale), SCALE_ALIKE)


def flipped_signs(
    found: Sequence[tuple[str, Difference]],
    first_steps: Mapping[str, int],
    takes_signs: Callable[[str], bool],
) -> list[tuple[str, Difference]]:
    """A β that was found to change on other tensors may flip a sign too rarely to be fitted."""
    named = {name for name, _ in found}
    changes = [x for _, x in found if x.cause == "betas" and x.step is not None]
    sentence = "<tensors> then differ<s> too, probably in signs that this change flips."
    return [
        (name, replace(change, sentence=sentence))
        for name, step in first_steps.items()
        for change in changes[:1]
        if name not in named and step >= (change.step or 0) and takes_signs(name)
    ]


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
    if same_place and np.allclose(*sizes, rtol=SAME_SETTING, atol=0):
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


_FUNCTIONS = {
    "Adam": "adamw",
    "AdamWScale": "adamw_scale",
    "StableAdamW": "stable_adamw",
    **{name: name.lower() for name in ("SGD", "Lion", "Lamb", "Adafactor")},
}
_NAMED_ELSEWHERE = ("decay_by", "nesterov", "rate_inside", "raw_eps", "maximum_of", "adjust_lr")
_SMALL = 1e-3
"""A size whose default is no larger keeps something from 0, as ε does."""
_ALMOST_ZERO = 1e-37
_SAME_VALUE, _NOISE = 1e-8, 10


def frozen_difference(*, in_torch: bool, step: int | None = None) -> Difference:
    """`step` is one at which it is frozen, if it is not so from the start."""
    a, b = ("frozen", "trained") if in_torch else ("trained", "frozen")
    if step is not None:
        sentence = f"At step {step:,}, <tensors> stay<s> frozen in torch and move<s> in JAX."
        fix = "Freeze them at the same steps in JAX, with optax.conditionally_mask."
    elif in_torch:
        sentence = "<tensors> stay<s> frozen in torch and move<s> in JAX."
        fix = "Use optax.set_to_zero in a partition; optax.masked does not freeze."
    else:
        sentence = "<tensors> move<s> in torch and stay<s> frozen in JAX."
        fix = "Train them there too."
    return Difference("algorithm", "frozen", sentence, a, b, fix)


def other_algorithm(torch: Fit, jax: Fit) -> Difference:
    t, j = torch.algorithm, jax.algorithm
    names = title(t), title(j)
    kind, fix = " ".join(sorted(names)), "Use the same update rule on both sides."
    if (family(t) == "Muon") != (family(j) == "Muon"):
        kind, fix = "routing", "Give Muon the same tensors on both sides: optx.muon(where=...)."
    elif isinstance(j, MuonInParts) and not isinstance(t, MuonInParts):
        fix = "Orthogonalise the fused tensor whole: optx.muon(layout=Layout(fused=...))."
    elif isinstance(t, Muon) and isinstance(j, Muon) and t.ns_steps != j.ns_steps:
        fix = f"Pass ns_steps={t.ns_steps}."
    elif names[0] in _FUNCTIONS:
        fix = f"Use optx.{_FUNCTIONS[names[0]]}."
    elif is_offered(t):
        fix = f"Use optx.build with a group of {names[0]}."
    sentence = f"<tensors> get<s> {names[0]} in torch and {names[1]} in JAX."
    return Difference("algorithm", kind, sentence, *names, fix)


def setting_differences(
    torch: Fit, jax: Fit, seen: Observed, whole_run: bool, corrects_alike: bool
) -> Iterator[Difference]:
    """For two fits of one family. `seen` is what torch's was made from."""
    t, j = torch.algorithm, jax.algorithm
    epsilon = epsilon_difference(torch, jax, corrects_alike)
    domains = running.hypers(type(j)) | running.hypers(type(t)) | {GAIN: "factor"}
    for name, domain in domains.items():
        a, b = _curve(torch, name), _curve(jax, name)
        if a is None or b is None:
            if a is not b and name in running.hypers(type(t)) and name in running.hypers(type(j)):
                values = (None if x is None else float(x[0]) for x in (a, b))
                yield _flag_difference(_cause(t, name, domain), name, *values)
            continue
        noise = max(torch.noise, jax.noise)
        steps = apart(a, b, max(_SAME_VALUE, _NOISE * noise))
        if (
            not steps.size
            or (epsilon and name in EPSILONS)
            or (name == "b2" and _one_beta(torch, jax))
        ):
            continue
        changed = replace(torch, settings={**torch.settings, name: b})
        if name not in torch.settings or _shows(changed, seen):
            found = setting_difference(_cause(t, name, domain), name, a, b, steps, noise, whole_run)
            if isinstance(t, Adafactor) and name == "eps" and not a.any():
                # torch's own has a floor in its place, and without either 0 is divided by 0.
                found = replace(found, fix=f"Pass eps={_ALMOST_ZERO:g}.")
            yield _gain_difference(found) if name == GAIN else found
    if epsilon:
        yield epsilon
    yield from _momentum_differences(torch, jax)
    if type(t) is type(j):
        yield from _flag_differences(torch, jax, seen)


def _one_beta(*fits: Fit) -> bool:
    """Signum is Lion with one β for both."""
    return all(
        family(fit.algorithm) == "Lion" and np.array_equal(fit.settings["b1"], fit.settings["b2"])
        for fit in fits
    )


def _curve(fit: Fit, name: str) -> Array | None:
    if name in fit.settings:
        return fit.settings[name]
    value = getattr(fit.algorithm, name, None)
    return None if value is None else np.full(fit.steps, float(value))


def _cause(algorithm: Algorithm, name: str, domain: str) -> str:
    if domain == "beta":
        return "betas"
    default = getattr(type(algorithm), name, None)
    is_size = domain in ("positive", "non_negative")
    return "epsilon" if is_size and default and default <= _SMALL else "algorithm"


def _shows(changed: Fit, seen: Observed) -> bool:
    """Whether a fit with something changed no longer reproduces the updates."""
    replay = Replay(changed.algorithm, seen, cautious=changed.cautious)
    states = replay.start()
    for step, values in enumerate(changed.rows()):
        residuals, states, _ = replay.advance(states, step, values)
        if not np.abs(residuals).max() <= seen.tolerance:
            return True
    return False


def _gain_difference(found: Difference) -> Difference:
    sentence = found.sentence.replace(f"use<s> {GAIN}=", "get<s> gradients times ")
    return replace(found, sentence=sentence, fix=SCALE_ALIKE)


def _flag_difference(cause: str, name: str, torch: Any, jax: Any) -> Difference:
    sentence = f"<tensors> use<s> {name}={torch!r} in torch and {jax!r} in JAX."
    return Difference(cause, name, sentence, torch, jax, f"Pass {name}={torch!r}.")


def _flag_differences(torch: Fit, jax: Fit, seen: Observed) -> Iterator[Difference]:
    t = torch.algorithm
    skipped = {*running.hypers(type(t)), *_NAMED_ELSEWHERE}
    if isinstance(t, Muon):
        skipped.add("form")  # It is its Nesterov momentum that shows.
    for name in (field.name for field in dataclasses.fields(t) if field.name not in skipped):
        ours, theirs = getattr(t, name), getattr(jax.algorithm, name)
        try:
            differs = ours != theirs and _shows(
                replace(torch, algorithm=replace(t, **{name: theirs})), seen
            )
        except OptxError:  # It goes with another flag.
            differs = True
        if differs:
            yield _flag_difference("algorithm", name, ours, theirs)


def _nesterov(fit: Fit) -> str:
    algorithm = fit.algorithm
    form = (
        "plain" if isinstance(algorithm, AlgoPerfNAdamW) else getattr(algorithm, "nesterov", False)
    )
    has_momentum = any(
        domain == "beta" and fit.settings.get(name, np.zeros(1)).any()
        for name, domain in running.hypers(type(algorithm)).items()
    )
    if isinstance(form, str) or not form or not has_momentum:
        return form if isinstance(form, str) else "no"
    corrects = family(algorithm) == "Adam" or getattr(algorithm, "form", None) == "optax"
    return "bias-corrected" if corrects else "plain"


def _momentum_differences(torch: Fit, jax: Fit) -> Iterator[Difference]:
    kin, (a, b) = family(torch.algorithm), map(_nesterov, (torch, jax))
    if a != b:
        fix = f"Pass nesterov={a != 'no'}."
        if kin == "Muon" and "no" not in (a, b):
            fix = f"Use optx.muon(form={'torch' if a == 'plain' else 'optax'!r})."
        elif kin == "Adam" and a == "plain":
            fix = "Use optx.scale_by(optx.AlgoPerfNAdamW()) in place of optax.scale_by_adam."
        elif a == "scheduled":
            fix = "Optax has no such form. In torch, build optx.AdamW(nesterov=True) in its place."
        elif kin == "Adam" and b in ("plain", "scheduled"):
            fix = f"Use optax.adamw with nesterov={a != 'no'}."
        sentence = f"<tensors> get<s> {a} Nesterov momentum in torch and {b} in JAX."
        yield Difference("nesterov", kin, sentence, a, b, fix)
    inside = [getattr(fit.algorithm, "rate_inside", False) for fit in (torch, jax)]
    if inside[0] != inside[1]:
        a, b = ("inside" if x else "outside" for x in inside)
        sentence = (
            f"The learning rate is {a} the velocity of <tensors> in torch, and {b} it in JAX, "
            "so they part ways when the rate changes."
        )
        fix = (
            f"Put optax.trace {'after' if inside[0] else 'before'} the learning rate in the chain."
        )
        values = f"rate {a} the velocity", f"rate {b} the velocity"
        yield Difference("algorithm", "velocity", sentence, *values, fix)
