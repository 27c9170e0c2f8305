"""Look for the causes of the differences that a trial found, from the plainest on."""

import numpy as np

from optx.parity.checking.causes import clipping, tolerances
from optx.parity.checking.causes.curves import step_ratios
from optx.parity.checking.causes.diagnosis import diagnose
from optx.parity.checking.causes.findings import Difference, findings
from optx.parity.checking.causes.held_runs import held_run
from optx.parity.checking.causes.profiles import CONFIRMING_RUNS, Profiler
from optx.parity.checking.causes.rate_curves import Opening, compare_curves
from optx.parity.checking.causes.schedules import rate_difference
from optx.parity.checking.causes.settings import frozen_difference
from optx.parity.checking.comparison import Snapshot
from optx.parity.checking.report import RateCurves
from optx.parity.checking.trial import Trial
from optx.spec.errors import listing

_UNCLIPPED_KINDS = ("zero", "ordinary", "tiny", "spiky", "unclipped")
_UNDER = {kind: f", under {kind} gradients" for kind in ("zero", "tiny", "spiky", "large")}
_EXPLAINED = 0.05
"""The share of a late difference that may be left once the rate and the decay are fitted."""


class Investigation:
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
        self._runs = {kind: held_run(trial, kind) for kind in CONFIRMING_RUNS}
        self.curves: RateCurves = []

        unclipped = trial.first_steps(*_UNCLIPPED_KINDS)
        early = [name for name, step in unclipped.items() if step < trial.opening_steps]
        self._name_frozen(early)
        known = self._explain([name for name in early if name in trial.both_move])
        self._compare_rates({name: about for name, about in known.items() if name in unclipped})
        # Clipping the gradients explains nothing that small ones show; clipping the updates does.
        explained = {name for name, _ in self._found}
        self._name_clipping([name for name in self._differing if name not in unclipped])
        if any(side.on_updates for side in trial.clipping):
            explained |= {name for name, _ in self._found}
        explained -= self._unconfirmed
        self._name_the_rest([name for name in unclipped if name not in explained], _UNCLIPPED_KINDS)
        named = {name for name, _ in self._found}
        self._name_the_rest([name for name in self._differing if name not in named], ())

        self.findings = findings(self._found, trial.space.pairing.tensors, self._differing)
        hidden = [name for name in early if name in trial.both_move and name not in known]
        self.notes = []
        if hidden and trial.steps > trial.opening_steps:
            self.notes.append(
                f"These findings may hide later faults in {listing(hidden, 3)}: "
                "check again once they are fixed."
            )

    def _name_frozen(self, early: list[str]) -> None:
        in_torch, in_jax = self._trial.moving
        self._found += [
            (name, frozen_difference(in_torch=name in in_jax))
            for name in early
            if (name in in_torch) != (name in in_jax)
        ]

    def _explain(self, early: list[str]) -> dict[str, Opening]:
        """Find the causes in the first steps. Returns the tensors whose rates can be compared."""
        trial, zero = self._trial, self._runs["zero"]
        shrinks = trial.space.norms(zero.updates["torch"][-1]) / trial.space.norms(zero.values)
        decays = dict(zip(trial.names, shrinks, strict=True))
        known = {name: Opening(decays[name]) for name in trial.both_move if name not in early}
        if not early:
            return known
        torch, jax = (
            Profiler(trial.sides[i], self._runs, trial.orthogonalized[i], trial.scales.unclipped)
            for i in (0, 1)
        )
        if trial.clipping[0].on_updates != trial.clipping[1].on_updates:
            # It scales all tensors by one number that changes with each step, and hides the rate.
            for name in early:
                pairs = zip(torch.observe(name).updates, jax.observe(name).updates, strict=True)
                if any(
                    step_ratios(a[None], b[None], tolerances.SAME_CURVE) is None for a, b in pairs
                ):
                    self._unconfirmed.add(name)
            return {}
        others_agree = any(name not in trial.scales.orthogonalized for name in known)
        declared = trial.comparisons["ordinary"].declared_rates
        for name, profiles, explanation in diagnose(early, (torch, jax), declared, others_agree):
            if explanation is None:
                self._unconfirmed.add(name)
                continue
            self._found += [(name, difference) for difference in explanation.differences]
            if explanation.rates:
                known[name] = Opening(decays[name], profiles, explanation)
        return known

    def _compare_rates(self, known: dict[str, Opening]) -> None:
        trial, differences = self._trial, {}
        for name, opening in known.items():
            if opening.explanation and (rates := opening.explanation.rates):
                tolerance = float(
                    self._runs["ordinary"].tolerances[:, trial.names.index(name)].max()
                )
                if name in trial.scales.orthogonalized:
                    tolerance = max(tolerance, tolerances.MUON)
                if difference := rate_difference(*rates, tolerance):
                    differences[name] = difference
                    self.curves = self.curves or [rates]
        if known and trial.steps > trial.opening_steps:
            results = compare_curves(trial, known)
            self.curves = [(result.torch, result.jax) for result in results]
            for result in results:  # The whole curve names a fault better than its first steps.
                for name in result.names:
                    if result.difference and (known[name].explanation or self._only_scaled(name)):
                        differences[name] = result.difference
        self._found += differences.items()

    def _only_scaled(self, name: str) -> bool:
        """Whether another rate or decay accounts for the tensor's largest difference.

        Under a constant gradient, a β that changes in mid-run would pass for another rate too.
        """
        worst: Snapshot | None = self._trial.outcomes["unclipped"][name].worst
        if worst is None or not np.isfinite([worst.torch, worst.jax]).all():
            return False
        gap, larger = worst.jax - worst.torch, max(worst.torch, worst.jax, key=np.linalg.norm)
        basis = np.stack([x / (np.linalg.norm(x) or 1) for x in (larger, worst.values)], axis=1)
        left = gap - basis @ np.linalg.lstsq(basis, gap)[0]
        return bool(np.linalg.norm(left) <= _EXPLAINED * np.linalg.norm(gap))

    def _name_clipping(self, only_when_large: list[str]) -> None:
        trial = self._trial
        torch, jax = trial.clipping
        if difference := clipping.clipping_difference(torch, jax, trial.both_move):
            self._found += [(n, difference) for n in self._differing if n in trial.both_move]
        elif only_when_large and not self._found:
            difference = clipping.OTHER_CLIPPING
            if trial.sides[1].micro_steps > 1 and self._agree_on_equal_micro_batches():
                difference = clipping.CLIPPED_MICRO_BATCHES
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
