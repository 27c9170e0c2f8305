"""Name a difference in the algorithm, in one of its flags, or in one of its numbers."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.findings import (
    FITTED,
    SAME_CURVE,
    SAME_SETTING,
    Difference,
    close,
    differing_steps,
    ratio,
    setting_difference,
)
from optx.parity.identify.candidates import (
    MuonInParts,
    OptaxScheduleFree,
    family,
    has_rate_inside,
    is_offered,
    title,
)
from optx.parity.identify.replay import DECAY, GAIN, Fit, Observed, Shown
from optx.parity.identify.solving import is_short
from optx.parity.report import rounded
from optx.spec.algorithms import AlgoPerfNAdamW, Algorithm, Muon, RMSprop, running
from optx.spec.errors import OptxError

_SCALE_ALIKE = "Scale the gradients alike on both sides."
_ZERO = 1e-8
_EPSILONS = ("eps", "eps_root")
_WITH_A_DENOMINATOR = ("Adam", "RMSprop", "Adagrad")
_TELLING_STEPS, _WRITTEN_DIGITS = 4, 6
_FUNCTIONS = {
    "Adam": "adamw",
    "AdamWScale": "adamw_scale",
    "StableAdamW": "stable_adamw",
    **{
        name: name.lower()
        for name in ("SGD", "Lion", "Lamb", "Adafactor", "RMSprop", "AdEMAMix", "SOAP")
    },
    "ScheduleFreeAdamW": "schedule_free_adamw",
}
"""For a rule's title, our Optax-style function."""
_NAMED_ELSEWHERE = (
    "decay_by",
    "nesterov",
    "rate_inside",
    "raw_eps",
    "maximum_of",
    "adjust_lr",
    "eps_in_sqrt",
)
"""The flags whose differences have findings of their own."""
_SMALL = 1e-3
"""A size whose default is no larger keeps something from 0, as ε does."""
_SAME_VALUE, _NOISE = 1e-8, 10


def other_algorithm(torch: Fit, jax: Fit) -> Difference:
    """For two fits whose rules have different names."""
    t, j = torch.algorithm, jax.algorithm
    names = title(t), title(j)
    kind, fix = " ".join(sorted(names)), "Use the same update rule on both sides."
    if (family(t) == "Muon") != (family(j) == "Muon"):
        kind, fix = "routing", "Give Muon the same tensors on both sides: optx.muon(where=...)."
    elif isinstance(j, MuonInParts) and not isinstance(t, MuonInParts):
        fix = "Orthogonalise the fused tensor whole: optx.muon(layout=Layout(fused=...))."
    elif isinstance(t, Muon) and isinstance(j, Muon) and t.ns_steps != j.ns_steps:
        fix = f"Pass ns_steps={t.ns_steps}."
    elif isinstance(j, OptaxScheduleFree) and family(t) == family(j):
        fix = (
            "Optax's warms up from 0, and weighs each step by the next one's rate. Use "
            "optx.schedule_free_adamw, with a warm-up that starts at peak / warmup_steps."
        )
    elif names[0] in _FUNCTIONS:
        fix = f"Use optx.{_FUNCTIONS[names[0]]}."
    elif is_offered(t):
        fix = f"Use optx.build with a group of {type(t).__name__}."
    sentence = f"<tensors> get<s> {names[0]} in torch and {names[1]} in JAX."
    return Difference("algorithm", kind, sentence, *names, fix)


def undetermined_difference(fits: tuple[Fit, Fit], seen: Sequence[Observed]) -> Difference | None:
    """Name a β whose fitted values are only one solution of many.

    A moment's first β sets its scale, for which later βs and rates can make up. So where β changes
    from the first step on, updates do not tell its values, nor the rate and the decay. They count
    only if the side shows them, or if they are short decimals or on a line.
    """
    for side, fit, own in zip(("torch", "JAX"), fits, seen, strict=True):
        for name in _betas(fit):
            values = fit.settings[name][:_TELLING_STEPS]
            if not (
                any(np.array_equal(values, x.get(name, ())[: len(values)]) for x in own.shown)
                or all(is_short(x, _WRITTEN_DIGITS) for x in values)
                or np.allclose(np.diff(values, 2), 0, atol=_ZERO)
            ):
                sentence = (
                    f"In {side}, {name} of <tensors> changes in the first steps. The updates do "
                    "not tell its values apart from the rate's."
                )
                fix = (
                    f"Give {name} the same schedule on both sides. The check reads it from "
                    "param_groups and from optax.inject_hyperparams."
                )
                return Difference("betas", f"changing {name}", sentence, None, None, fix)
    return None


def _betas(fit: Fit) -> list[str]:
    domains = running.hypers(type(fit.algorithm))
    return [name for name in fit.settings if domains.get(name) == "beta"]


def reset_difference(torch: Fit, jax: Fit) -> Difference | None:
    """A β that is 0 for one step alone makes its moment start afresh."""

    def reset_at(fit: Fit) -> int | None:
        curves = (fit.settings[name] > _ZERO for name in _betas(fit))
        steps = (step + 1 for on in curves for step in np.flatnonzero(on[:-2] & ~on[1:-1] & on[2:]))
        return min(map(int, steps), default=None)

    steps = reset_at(torch), reset_at(jax)
    if steps[0] == steps[1]:
        return None
    step = min(step for step in steps if step is not None)
    a, b = ("reset" if own == step else "kept" for own in steps)
    sentence = f"At step {step:,}, the momentum of <tensors> is {a} in torch and {b} in JAX."
    fix = "Reset the state at the same steps on both sides, or on neither."
    return Difference("algorithm", "reset", sentence, a, b, fix, step)


def scale_difference(torch: Fit, jax: Fit, stated: Shown) -> Difference | None:
    """Larger gradients pass for a smaller ε, or for a higher rate of SGD, and for less L2 decay.

    They are named where two settings are off by one factor, or where torch states JAX's value and
    does not act on it. `stated` is what its group holds, with the rate as `lr`.
    """
    ours, theirs = ({**fit.settings, "lr": fit.rates} for fit in (torch, jax))
    size = "lr" if family(torch.algorithm) == "SGD" else "eps"
    if torch.algorithm != jax.algorithm or size not in ours:
        return None
    factor, both_l2 = ratio(ours[size], theirs[size], SAME_SETTING), torch.has_l2 and jax.has_l2
    in_torch = size in stated and close(stated[size][: jax.steps], theirs[size], SAME_SETTING)
    if not factor or abs(factor - 1) <= SAME_CURVE or not (in_torch or both_l2):
        return None
    scale = factor if size == "eps" else 1 / factor  # JAX's gradients over torch's.
    factors = {size: factor, DECAY: scale if both_l2 or size == "lr" else 1}
    if not all(close(x, theirs[k] * factors.get(k, 1), SAME_SETTING) for k, x in ours.items()):
        return None
    if in_torch:
        a, b = rounded(1 / scale), 1.0
        sentence = f"In torch, <tensors> move<s> as if a hook multiplied the gradients by {a:g}."
    else:
        a, b = 1.0, rounded(scale)
        sentence = f"<tensors> get<s> gradients that are {b:g} times torch's in JAX."
    return Difference("algorithm", "gradient scale", sentence, a, b, _SCALE_ALIKE)


def without_corrections(
    fits: tuple[Fit, Fit], rates: list[Array], steps: int, tolerance: float
) -> tuple[list[Array], Difference | None]:
    """Adam without its bias correction passes for a curve of the rate: take it out of `rates`.

    Args:
        fits: torch's and JAX's.
        rates: Each one's rate at each step.
        steps: It is looked for in so many, so that a later fault in the rate does not hide it.
        tolerance: The rates' relative error.

    Returns:
        The rates without it, and the difference if the sides correct in different ways.
    """
    t = np.arange(1.0, len(rates[0]) + 1)

    def factors(fit: Fit) -> list[tuple[str, Any]]:
        first, second = 1 - fit.at(0).get("b1", 0) ** t, (1 - fit.at(0).get("b2", 0) ** t) ** -0.5
        return [("on", 1), ("off", first * second), ("partly off", first), ("partly off", second)]

    pairs = itertools.product(*map(factors, fits))
    for (a, ours), (b, theirs) in sorted(pairs, key=lambda pair: sum(k != "on" for k, _ in pair)):
        own = [rates[0] / ours, rates[1] / theirs]
        if ratio(own[1][:steps], own[0][:steps], FITTED * tolerance):
            sentence = f"Adam's bias correction of <tensors> is {a} in torch and {b} in JAX."
            fix = "Correct both moments on both sides, as optax.scale_by_adam does."
            found = Difference("algorithm", "bias correction", sentence, a, b, fix)
            return own, None if a == b else found
    return rates, None


def setting_differences(
    torch: Fit, jax: Fit, seen: Observed, whole_run: bool, corrects_alike: bool
) -> Iterator[Difference]:
    """The numbers and flags in which two fits of one family differ, if the updates show it.

    Args:
        torch: The fit of torch's updates.
        jax: That of JAX's, over the same steps.
        seen: What torch's was made from.
        whole_run: Whether they reach the end of the run.
        corrects_alike: Whether both have the same bias correction.
    """
    t, j = torch.algorithm, jax.algorithm
    epsilon = _epsilon_difference(torch, jax, corrects_alike)
    domains = running.hypers(type(j)) | running.hypers(type(t)) | {GAIN: "factor"}
    for name, domain in domains.items():
        a, b = _curve(torch, name), _curve(jax, name)
        if name == "eps" and (a is None or b is None):  # It goes with Adafactor's form.
            continue
        if a is None or b is None:
            if a is not b and name in running.hypers(type(t)) and name in running.hypers(type(j)):
                values = (None if x is None else float(x[0]) for x in (a, b))
                yield _flag_difference(_cause(t, name, domain), name, *values)
            continue
        noise = max(torch.noise, jax.noise)
        steps = differing_steps(a, b, max(_SAME_VALUE, _NOISE * noise))
        if (
            not steps.size
            or (epsilon and name in _EPSILONS)
            or (name == "b2" and _one_beta(torch, jax))
        ):
            continue
        changed = replace(torch, settings={**torch.settings, name: b})
        if name not in torch.settings or not changed.reproduces(seen):
            found = setting_difference(_cause(t, name, domain), name, a, b, steps, noise, whole_run)
            if isinstance(t, RMSprop) and name == "alpha":
                found = replace(found, fix=f"{found.fix} Optax calls it decay.")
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


def _gain_difference(found: Difference) -> Difference:
    sentence = found.sentence.replace(f"use<s> {GAIN}=", "get<s> gradients times ")
    return replace(found, sentence=sentence, fix=_SCALE_ALIKE)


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
            changed = replace(torch, algorithm=replace(t, **{name: theirs}))
            differs = ours != theirs and not changed.reproduces(seen)
        except OptxError:  # It goes with another flag.
            differs = True
        if differs:
            yield _flag_difference("algorithm", name, ours, theirs)


def _nesterov(fit: Fit) -> str:
    """Which Nesterov momentum a fit has: `no`, `plain`, `bias-corrected` or `scheduled`."""
    algorithm = fit.algorithm
    form = (
        "plain" if isinstance(algorithm, AlgoPerfNAdamW) else getattr(algorithm, "nesterov", False)
    )
    has_momentum = any(fit.settings[name].any() for name in _betas(fit))
    if isinstance(form, str) or not form or not has_momentum:
        return form if isinstance(form, str) else "no"
    corrects = family(algorithm) == "Adam" or getattr(algorithm, "form", None) == "optax"
    return "bias-corrected" if corrects else "plain"


def _momentum_differences(torch: Fit, jax: Fit) -> Iterator[Difference]:
    rule, (a, b) = family(torch.algorithm), map(_nesterov, (torch, jax))
    if a != b:
        fix = f"Pass nesterov={a != 'no'}."
        if rule == "Muon" and "no" not in (a, b):
            fix = f"Use optx.muon with form={'torch' if a == 'plain' else 'optax'!r}."
        elif rule == "Adam" and a == "plain":
            fix = "Use optx.scale_by(optx.AlgoPerfNAdamW()) in place of optax.scale_by_adam."
        elif a == "scheduled":
            fix = "Optax has no such form. In torch, build optx.AdamW(nesterov=True) in its place."
        elif rule == "Adam" and b in ("plain", "scheduled"):
            fix = f"Use optax.adamw with nesterov={a != 'no'}."
        sentence = (
            f"<tensors> get<s> {a} Nesterov momentum in torch and {b} Nesterov momentum in JAX."
        )
        yield Difference("nesterov", rule, sentence, a, b, fix)
    inside = [has_rate_inside(fit.algorithm) for fit in (torch, jax)]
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
    if getattr(fit.algorithm, "eps_in_sqrt", False):
        return _Denominator(0.0, values.get("eps", 0.0), corrected)
    return _Denominator(values.get("eps", 0.0), values.get("eps_root", 0.0), corrected)


def _epsilon_difference(torch: Fit, jax: Fit, corrects_alike: bool) -> Difference | None:
    """For an ε that stays as it is; one that changes is a setting like any other."""
    rule = family(torch.algorithm)
    curves = (fit.settings.get(name, 0.0) for fit in (torch, jax) for name in _EPSILONS)
    if rule not in _WITH_A_DENOMINATOR or any(map(np.ptp, curves)):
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
    return Difference("epsilon", "", sentence, *values, _epsilon_fix(torch, a, b, same_place))


def _epsilon_fix(fit: Fit, torch: _Denominator, jax: _Denominator, same_place: bool) -> str:
    rule, outside, inside = family(fit.algorithm), f"{torch.outside:.7g}", f"{torch.inside:.7g}"
    if rule == "RMSprop" and (torch.inside or jax.inside):
        return f"Pass eps={inside if torch.inside else outside}, eps_in_sqrt={bool(torch.inside)}."
    if rule == "Adagrad" and torch.outside:
        return (
            "Optax has no ε outside the root. In torch, pass "
            f"initial_accumulator_value={jax.inside:.9g}, eps=0."
        )
    if rule == "Adagrad":
        return f"Pass initial_accumulator_value={inside}, eps=0."
    if not same_place and not torch.corrected and not torch.inside:
        curve = f"lambda count: {outside} / (1 - {fit.at(0)['b2']:.7g} ** (count + 1)) ** 0.5"
        return f"Pass eps={curve}, through optax.inject_hyperparams."
    if not same_place:
        return "Add ε on the same side of the bias correction; optax.scale_by_adam adds it after."
    return f"Pass eps={outside}{f', eps_root={inside}' if torch.inside or jax.inside else ''}."
