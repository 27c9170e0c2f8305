"""The steps of the migration check, in order."""

from collections.abc import Callable

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import comparison, probes
from optx.parity.checking.causes import diagnosis
from optx.parity.checking.causes.profiles import Profiler
from optx.parity.checking.causes.rate_curves import MUON_SAMPLES, Known, compare_curves
from optx.parity.checking.causes.schedules import rate_difference
from optx.parity.checking.causes.settings import Difference
from optx.parity.checking.report import Report
from optx.parity.checking.runners.jax_side import JaxSide
from optx.parity.checking.runners.torch_side import TorchSide
from optx.spec import contract
from optx.spec.errors import OptxError, listing

Progress = Callable[[str, float], None]


class Investigation:
    """Constructing one probes and compares the sides; `report` then looks for the causes."""

    def __init__(
        self, sides: tuple[TorchSide, JaxSide], total: int | None, progress: Progress
    ) -> None:
        self.sides, self.total, self.progress = sides, total, progress
        self.space = sides[0].space
        self.names = list(self.space.slices)
        self.steps = min(comparison.STEPS, total or comparison.STEPS)
        self.tolerance = comparison.TOLERANCE if sides[1].precision == 64 else contract.FLOAT32
        self.notes = [*sides[0].notes, *sides[1].notes]
        self.found: list[tuple[str, Difference]] = []
        self.curves: list[tuple[Array, Array, Array]] = []
        self.unconfirmed: set[str] = set()
        self.declared = sides[0].declared_rates(self.steps)
        self._probe()
        self._compare()

    def _probe(self) -> None:
        """Learn enough of each side to design gradients that keep the causes apart."""
        self.progress("probing", 0.0)
        self.moving = [probes.moving(side, self.steps) for side in self.sides]
        self.both = [name for name in self.names if all(name in moving for moving in self.moving)]
        self.still = [
            n
            for n in self.names
            if not any(n in m for m in self.moving) and np.prod(self.space.shape(n))
        ]
        if not any(self.moving):
            raise OptxError(
                f"neither side moves a parameter in its first {self.steps} steps, so there is "
                "nothing to compare: is the rate 0?"
            )
        self.clips = [probes.Clipping()] * 2
        if self.both:
            source = min(self.both, key=lambda name: len(self.space.shape(name)))
            for index in range(2):
                self.progress("probing", 0.2 + 0.4 * index)
                self.clips[index] = probes.clipping(
                    self.sides[index], source, next(iter(self.still), None), self.steps
                )
        self.limits = [clip.limit for clip in self.clips if clip.limit]
        self.quiet = min([1.0, *self.limits]) / 2
        self.matrices = [probes.orthogonalized(side, self.quiet, self.steps) for side in self.sides]
        self.muon = self.matrices[0] & self.matrices[1]

    def _compare(self) -> None:
        # Far above every limit, torch's clipping and Optax's agree to 1e-9.
        design = comparison.design(
            self.space, self.steps, self.quiet, 1e3 * max([1.0, *self.limits])
        )
        self.runs = {}
        for index, (kind, (grads, values)) in enumerate(design.items()):
            self.progress("comparing updates", index / len(design))
            self.runs[kind] = comparison.compare(
                self.sides,
                grads,
                values,
                precision=self.sides[1].precision,
                matrices=self.muon,
                limit=min([np.inf, *self.limits]),
            )

    def _failing(self, *kinds: str) -> list[str]:
        failed = np.any(
            [(self.runs[k].errors > self.runs[k].tolerances).any(axis=0) for k in kinds], axis=0
        )
        return [name for name, fails in zip(self.names, failed, strict=True) if fails]

    def report(self) -> Report:
        self.progress("finding causes", 0.0)
        failing = self._failing(*self.runs)
        quietly = self._failing(*(kind for kind in self.runs if kind != "large"))
        one_sided = [
            name for name in failing if (name in self.moving[0]) != (name in self.moving[1])
        ]
        self.found += [
            (name, diagnosis.frozen_difference(name in self.moving[1])) for name in one_sided
        ]
        known = self._explain([name for name in quietly if name in self.both])

        slack = 1e-2 if self.sides[1].precision == 16 else 1e-3
        clipping = diagnosis.clipping_difference(self.clips[0], self.clips[1], self.both, slack)
        if clipping and failing:
            self.found += [(name, clipping) for name in failing if name in self.both]
        elif not self.found:
            self.found += [
                (name, diagnosis.OTHER_CLIPPING) for name in failing if name not in quietly
            ]
        self._compare_rates(known)
        if hidden := [name for name in self.both if name not in known]:
            self.notes.append(
                "not covered until the findings are fixed: "
                f"the learning rate of {listing(hidden, 4)}"
            )

        # Clipping the gradients explains nothing that quiet ones show; clipping the updates does.
        on_updates = any(clip.on_updates for clip in self.clips)
        explained = {name for name, found in self.found if on_updates or found is not clipping}
        explained -= self.unconfirmed
        if left := [name for name in quietly if name not in explained]:
            difference = diagnosis.unexplained(left, self.names, self.runs)
            self.found += [(name, difference) for name in left]
        return Report(
            diagnosis.findings(self.found, self.space.real.tensors),
            [*self.notes, *self._remarks()],
            self.names,
            {kind: run.errors for kind, run in self.runs.items()},
            self.curves,
        )

    def _explain(self, failing: list[str]) -> dict[str, Known]:
        """Find the causes in the first steps. Returns the tensors whose rates can be compared."""
        zero = self.runs["zero"]
        shrinks = self.space.norms(zero.updates["torch"][-1]) / (
            self.space.norms(zero.values) + 1e-300
        )
        decays = dict(zip(self.names, shrinks, strict=True))
        known = {name: Known(None, None, decays[name]) for name in self.both if name not in failing}
        if not failing:
            return known
        torch_side, jax_side = (
            Profiler(self.sides[i], self.runs, self.matrices[i], self.quiet) for i in range(2)
        )
        if self.clips[0].on_updates != self.clips[1].on_updates:
            # It scales all tensors by one number that changes with each step, and hides the rate.
            for name in failing:
                runs = zip(
                    *(side.observe(name).updates for side in (torch_side, jax_side)), strict=True
                )
                if any(diagnosis.step_ratios(a[None], b[None], 1e-3) is None for a, b in runs):
                    self.unconfirmed.add(name)
            return {}
        others_agree = any(name not in self.muon for name in known)
        for name, profiles, verdict in diagnosis.diagnose(
            failing, (torch_side, jax_side), self.declared, others_agree
        ):
            if verdict is None:
                self.unconfirmed.add(name)
                continue
            self.found += [(name, difference) for difference in verdict.differences]
            if verdict.rates:
                known[name] = Known(profiles, verdict, decays[name])
        return known

    def _compare_rates(self, known: dict[str, Known]) -> None:
        first_steps, early = np.arange(self.steps), {}
        for name, about in known.items():
            rates = about.verdict.rates if about.verdict else None
            slack = float(self.runs["ordinary"].tolerances[:, self.names.index(name)].max())
            if rates and (
                difference := rate_difference(
                    *rates, first_steps, max(slack, 3e-3 * (name in self.muon))
                )
            ):
                early[name] = difference
            if not self.curves or (name in early and len(early) == 1):
                rates = rates or ((self.declared[name],) * 2 if name in self.declared else None)
                self.curves = [(first_steps, *rates)] if rates else []
        if self.total and self.total > self.steps and known:
            results = compare_curves(
                self.sides,
                known,
                self.muon,
                total=self.total,
                early=self.steps,
                size=self.quiet / self.space.size**0.5,
                tolerance=self.tolerance,
                progress=self.progress,
            )
            self.curves = [(result.steps, result.torch, result.jax) for result in results]
            # The whole curve names a fault better than its first steps can.
            for result in results:
                if result.difference:
                    self.found += [(name, result.difference) for name in result.names]
                    for name in result.names:
                        early.pop(name, None)
        self.found += early.items()

    def _remarks(self) -> list[str]:
        notes = []
        if len(self.limits) == 2 and 4e-7 < abs(self.limits[0] - self.limits[1]) <= 2e-6:
            notes.append(
                "one side's clipping adds 1e-6 to the norm, as torch's does, which is harmless"
            )
        if self.sides[1].precision < 64:
            loosest = max(float(self.runs["ordinary"].tolerances.max()), self.tolerance)
            notes.append(
                f"the Optax chain computes in {self.sides[1].precision} bits, so differences below "
                f"{loosest:.1g} may have been taken for rounding"
            )
        if self.still:
            notes.append(
                f"frozen on both sides in the first {self.steps} steps: {listing(self.still, 4)}"
            )
        if self.total is None:
            notes.append(
                f"not covered: the learning rate after step {self.steps - 1}; pass total_steps"
            )
        elif self.muon and self.total > MUON_SAMPLES:
            notes.append(
                f"Muon's learning rate was compared at {MUON_SAMPLES} steps across the run"
            )
        return notes
