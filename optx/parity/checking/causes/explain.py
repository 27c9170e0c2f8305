"""Find the causes of the differences that a trial found, from the plainest on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from optx.parity.checking.causes.findings import SAME_SETTING, Difference, findings, rounded
from optx.parity.checking.causes.rates import no_rate_difference, rate_difference
from optx.parity.checking.causes.settings import flipped_signs, frozen_difference
from optx.parity.checking.causes.tensors import (
    Diagnosis,
    Explanation,
    Opening,
    compare_curves,
    held_run,
)
from optx.parity.checking.comparison import Snapshot
from optx.parity.checking.observing import written_limit
from optx.parity.checking.probes import Clipping, Side
from optx.parity.checking.report import Causes, RateCurves
from optx.parity.checking.tolerances import CLIPPING_EPSILON
from optx.parity.checking.trial import Trial
from optx.parity.identify.replay import traits
from optx.spec.errors import listing
from optx.spec.text import counted

OTHER_CLIPPING = Difference(
    "clipping",
    "other",
    "<tensors> differ<s> under large gradients only, as when one side clips by value, per tensor, "
    "or in a part of the run.",
    None,
    None,
    "Clip in the same way on both sides.",
)
CLIPPED_MICRO_BATCHES = Difference(
    "clipping",
    "micro-batches",
    "JAX clips each micro-batch, and torch their mean.",
    "after accumulating",
    "before accumulating",
    "Move the clipping inside the accumulation: optax.MultiSteps(optax.chain(clip, optimizer), k).",
)


def _how(side: Clipping) -> str:
    if side.on_updates:
        return "clips the updates"
    if side.limit:
        return f"clips the gradients at a global norm of {rounded(side.limit):g}"
    return "does not clip by the gradients' global norm"


def clipping_difference(torch: Clipping, jax: Clipping, both: Collection[str]) -> Difference | None:
    """`both` are the tensors that move on both sides."""
    fix = "Remove the clipping, or pass torch_clip_norm if the torch loop clips."
    if torch.limit:
        fix = (
            f"Put optx.clip_grad_norm({rounded(torch.limit):g}) first in the chain, "
            "outside any partition."
        )
    sentence = f"torch {_how(torch)}, and JAX {_how(jax)}."
    slack = 2 * CLIPPING_EPSILON + SAME_SETTING * (torch.limit or 0)
    if torch.limit and jax.limit and abs(torch.limit - jax.limit) <= slack:
        if (torch.reach ^ jax.reach) & set(both):
            a, b = (counted(len(side.reach) + 1, "tensor") for side in (torch, jax))
            sentence = f"The norm that is clipped covers {a} in torch and {b} in JAX."
        elif torch.counts_frozen != jax.counts_frozen:
            a, b = ("torch", "JAX") if torch.counts_frozen else ("JAX", "torch")
            sentence = f"The norm that is clipped counts frozen tensors in {a} and not in {b}."
            fix = "Zero the frozen parameters' gradients before clipping."
        else:
            return None
    elif (torch.limit, torch.on_updates) == (jax.limit, jax.on_updates):
        return None
    values = torch.limit and rounded(torch.limit), jax.limit and rounded(jax.limit)
    return Difference("clipping", "", sentence, *values, fix)


_UNCLIPPED_KINDS = ("zero", "ordinary", "tiny", "spiky", "unclipped")
_UNDER = {kind: f", under {kind} gradients" for kind in ("zero", "tiny", "spiky", "large")}
_EXPLAINED = 0.05
"""The share of a late difference that may be left once the rate and the decay are fitted."""
_PARALLEL = 1e-4
"""The share that may be left if nothing but the rate differs."""
_SHORT_RUN = 2000
"""Up to this length, a tensor with a fault in its first steps is searched for later ones too."""


def find_causes(trial: Trial) -> Causes:
    """Explain a trial in which some tensors differ. It runs both sides again, so needs float64."""
    found = _Investigation(trial)
    return Causes(found.findings, found.notes, found.curves)


class _Investigation:
    """Constructing one finds the causes. Every tensor that differs ends up in some finding.

    Attributes:
        findings: One for each fault.
        notes: What could not be looked into.
        curves: The learning rates that were measured.
    """

    def __init__(self, trial: Trial) -> None:
        trial.progress("finding causes", 0.0)
        self._trial, self._differing = trial, trial.first_steps()
        self._found: list[tuple[str, Difference]] = []
        self._unconfirmed: set[str] = set()
        self._runs = {kind: held_run(trial, kind) for kind in ("zero", "ordinary")}
        self._diagnosis = Diagnosis(trial, self._runs)
        self.curves: RateCurves = []

        unclipped = trial.first_steps(*_UNCLIPPED_KINDS)
        frozen = self._name_frozen(unclipped)
        moving = {
            n: step for n, step in unclipped.items() if n in trial.both_move and n not in frozen
        }
        hidden = self._explain(moving)
        self._found += flipped_signs(self._found, self._differing, self._diagnosis.takes_signs)
        # Clipping the gradients explains nothing that small ones show; clipping the updates does.
        explained = {name for name, _ in self._found}
        self._name_clipping([name for name in self._differing if name not in unclipped], frozen)
        if any(side.on_updates for side in trial.clipping):
            explained |= {name for name, _ in self._found}
        explained -= self._unconfirmed
        self._name_the_rest([name for name in unclipped if name not in explained], _UNCLIPPED_KINDS)
        named = {name for name, _ in self._found}
        self._name_the_rest([name for name in self._differing if name not in named], ())

        self.findings = findings(self._found, trial.space.pairing.tensors, self._differing)
        self.notes = []
        if hidden and trial.steps > trial.opening_steps:
            self.notes.append(
                f"These findings may hide later faults in {listing(hidden, 3)}: "
                "check again once they are fixed."
            )

    def _name_frozen(self, first_steps: Mapping[str, int]) -> dict[str, Difference]:
        """Name the tensors that stand still on one side, at the start or later."""
        trial, (in_torch, in_jax), found = self._trial, self._trial.moving, {}
        for name, step in first_steps.items():
            declared, worst = (
                trial.declared_rates.get(name),
                trial.outcomes["unclipped"][name].worst,
            )
            if step < trial.opening_steps and (name in in_torch) != (name in in_jax):
                no_rate = declared is not None and not declared[: trial.opening_steps].any()
                found[name] = (
                    no_rate_difference(in_torch=no_rate, steps=trial.opening_steps)
                    if no_rate or not in_jax
                    else frozen_difference(in_torch=name in in_jax)
                )
            elif worst and declared is not None and declared[worst.step] and not worst.torch.any():
                found[name] = frozen_difference(in_torch=True, step=worst.step)
        self._found += found.items()
        return found

    def _explain(self, first_steps: Mapping[str, int]) -> list[str]:
        """Find the causes on tensors that move. Returns those that only the first steps tell of."""
        trial, diagnosis = self._trial, self._diagnosis
        early = [name for name, step in first_steps.items() if step < trial.opening_steps]
        if early and trial.clipping[0].on_updates != trial.clipping[1].on_updates:
            # It scales all tensors by one number that changes with each step, and hides the rate.
            self._unconfirmed |= {name for name in early if not diagnosis.differ_by_a_factor(name)}
            return early
        agreeing = set(trial.both_move).difference(early, trial.scales.orthogonalized)
        explained = dict(diagnosis.first_steps(early, others_agree=bool(agreeing)))
        self._unconfirmed |= {name for name, found in explained.items() if not found}
        hidden = [name for name, found in explained.items() if not (found and found.rates)]
        found = {name: own for name, own in explained.items() if own}
        rates = {name: self._rate_difference(name, own) for name, own in found.items()}

        if trial.steps > trial.opening_steps:
            later = [name for name in first_steps if name not in hidden]
            changing = {name for name in later if name in found and self._changes(name)}
            curves = self._compare_rates([name for name in later if name not in changing], found)
            open_ones = {
                name: first_steps[name]
                for name in later
                if name in changing or self._is_open(name, found.get(name), curves.get(name))
            }
            followed = diagnosis.whole_run(open_ones)
            # The whole curve names a fault better than its first steps.
            rates |= {n: x for n, x in curves.items() if n in found or self._scaled(n, _EXPLAINED)}
            for name, own in followed.items():
                rate = self._rate_difference(name, own)
                if own.differences or rate:
                    found[name], rates[name] = own, rate
            self.curves = [own.rates for own in followed.values() if own.rates] or self.curves
        self._found += [(name, x) for name, own in found.items() for x in own.differences]
        self._found += [(name, rate) for name, rate in rates.items() if rate]
        return hidden

    def _changes(self, name: str) -> bool:
        """Whether a constant gradient would show something else than the tensor's rate."""
        return any(
            not fit.is_steady
            or not traits(fit.algorithm, self._trial.space.shape(name)).proportional[0]
            for fit in self._diagnosis.fits(name) or ()
        )

    def _is_open(self, name: str, found: Explanation | None, rate: Difference | None) -> bool:
        """Whether it pays to follow all of a tensor's settings through the run."""
        if found and found.differences:
            is_short = self._trial.steps <= _SHORT_RUN
            return is_short or any(x.step is not None for x in found.differences)
        if rate and rate.kind == "order":
            return not self._scaled(name, _EXPLAINED)
        return not rate or not self._scaled(name, _PARALLEL, with_decay=False)

    def _rate_difference(self, name: str, found: Explanation) -> Difference | None:
        if not found.rates:
            return None
        steps = len(found.rates[0])
        context = self._diagnosis.context(name, steps)
        difference = rate_difference(*found.rates, context.tolerance, whole_run=context.whole_run)
        if difference:
            self.curves = self.curves or [found.rates]
        return difference

    def _compare_rates(
        self, names: Sequence[str], found: Mapping[str, Explanation]
    ) -> dict[str, Difference]:
        """Measure these tensors' rates over the whole run, which is quick."""
        trial, zero = self._trial, self._runs["zero"]
        shrinks = trial.space.norms(zero.updates["torch"][-1]) / trial.space.norms(zero.values)
        decays = dict(zip(trial.names, shrinks, strict=True))
        known = {
            name: Opening(decays[name], self._diagnosis.fits(name), found[name])
            if name in found
            else Opening(decays[name])
            for name in names
        }
        results = compare_curves(trial, known) if known else []
        self.curves = [(result.torch, result.jax) for result in results] or self.curves
        return {name: r.difference for r in results for name in r.names if r.difference}

    def _scaled(self, name: str, share: float, *, with_decay: bool = True) -> bool:
        """Whether another rate, and decay, leave at most a share of the tensor's largest gap.

        Under a constant gradient, a β that changes in mid-run would pass for another rate too.
        """
        worst: Snapshot | None = self._trial.outcomes["unclipped"][name].worst
        if worst is None or not np.isfinite([worst.torch, worst.jax]).all():
            return False
        gap, larger = worst.jax - worst.torch, max(worst.torch, worst.jax, key=np.linalg.norm)
        columns = (larger, worst.values) if with_decay else (larger,)
        basis = np.stack([x / (np.linalg.norm(x) or 1) for x in columns], axis=1)
        left = gap - basis @ np.linalg.lstsq(basis, gap)[0]
        if name in self._trial.scales.guarded:
            share = _EXPLAINED
        return bool(np.linalg.norm(left) <= share * np.linalg.norm(gap))

    def _name_clipping(self, only_when_large: list[str], frozen: Mapping[str, Difference]) -> None:
        trial = self._trial
        sides: list[Side] = [*trial.sides]
        torch, jax = (
            replace(own, limit=written_limit(side, own.limit, trial.opening_steps)[0])
            if own.limit
            else own
            for side, own in zip(sides, trial.clipping, strict=True)
        )
        if difference := clipping_difference(torch, jax, trial.both_move):
            self._found += [(n, difference) for n in self._differing if n in trial.both_move]
        elif frozen and torch.limit:
            sentence = "That changes the norm by which the gradients of <tensors> are clipped."
            follows = replace(next(iter(frozen.values())), sentence=sentence)
            self._found += [(name, follows) for name in only_when_large]
        elif only_when_large and not self._found:
            difference = OTHER_CLIPPING
            if trial.sides[1].micro_steps > 1 and self._agree_on_equal_micro_batches():
                difference = CLIPPED_MICRO_BATCHES
            self._found += [(name, difference) for name in only_when_large]

    def _agree_on_equal_micro_batches(self) -> bool:
        if not self._trial.first_steps("large"):
            return False
        run, norms = held_run(self._trial, "large"), self._trial.space.norms
        torch, jax = run.updates.values()
        return bool(np.all(norms(jax - torch) <= run.tolerances * norms(torch).max(axis=0)))

    def _name_the_rest(self, names: list[str], kinds: tuple[str, ...]) -> None:
        if not names:
            return
        # Where another cause is known, the kinds of gradient that it disturbs tell nothing.
        if not any(name in names for name, _ in self._found):
            kinds = ()
        outcomes = {kind: self._trial.outcomes[kind] for kind in kinds or self._trial.outcomes}
        starts = [
            (step, kind)
            for kind, own in outcomes.items()
            for name in names
            if (step := own[name].first_step) is not None
        ]
        step, kind = min(starts, key=lambda start: start[0])
        worst = {name: max(own[name].errors.max() for own in outcomes.values()) for name in names}
        ranked = sorted(names, key=lambda name: -worst[name])
        sentence = (
            f"<tensors> differ<s> from step {step:,}{_UNDER.get(kind, '')}. The largest relative "
            f"errors are in {listing((f'{name} ({worst[name]:.2g})' for name in ranked), 3)}."
        )
        fix = "No known cause reproduces this; report.plot() shows where it happens."
        if {kind for _, kind in starts} == {"tiny"}:
            fix = "Only tiny gradients show it, so look at ε and at where it is added."
        elif step >= self._trial.opening_steps:
            fix = "Look for a setting that changes at that step on one side only."
        difference = Difference("unexplained", "", sentence, None, None, fix)
        self._found += [(name, difference) for name in names]
