"""All the runs that a verdict rests on, for one choice of tensor shapes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import gradients, tolerances
from optx.parity.checking.comparison import Comparison, Sides, Snapshot, compare
from optx.parity.checking.gradients import SHORT_RUN_KINDS, SHORT_RUN_STEPS, WHOLE_RUN_KINDS, Scales
from optx.parity.checking.probes import Probes, calls_per_update, probe
from optx.parity.checking.proxies import Inputs, Shapes
from optx.parity.checking.space import Representatives, Space
from optx.parity.checking.torch_side import TRACED_STEPS, DryRun, make_dry_run
from optx.parity.private_jax import inner_jaxprs
from optx.parity.report import RateCurves
from optx.parity.tracing import Graph, flatten
from optx.progress import Progress

_MOST_CALLS = 3 * 4096
"""How long to wait for a chain that accumulates to make its first updates."""
_NOTICEABLE = 1e-3
"""The share of a run's largest update from which an update counts as the first real one."""
_LONGEST_WARM_UP = 10_000
"""Steps; few warm-ups are longer."""
_ACCUMULATION_WINDOW = 64
"""Steps in which a chain must rest at least half of the time, to count as accumulating."""
_SHORTEST_CHUNK = 4
_SAMPLED = 7
"""Of tensors that are alike, so many and the first have their own gradients in the first steps."""
_ENOUGH_ELEMENTS = 256
"""Of each tensor at each step, over all runs, for a rule that takes signs."""
_MOST_UPDATES, _MOST_WORK = 100_000, 2 * 10**7
"""Tensors × steps and elements × steps, over all runs, that take some seconds."""
_THRESHOLDS = ("sign", "max", "min", "clamp", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Outcome:
    """What one run showed of one tensor."""

    first_step: int | None
    """The first step at which it differs, if it does."""
    errors: Array
    """Its largest relative error in each stretch of steps."""
    worst: Snapshot | None
    """Its largest gap, if it has any, be it a negligible one."""


@dataclass
class Trial:
    """Two sides, and what the runs in float64 showed of them. `run_trial` makes it."""

    inputs: Inputs
    shapes: Shapes
    progress: Progress
    dry_run: DryRun
    sample: Representatives
    """Those of the first steps. Unless there are many alike, every tensor is its own."""
    probes: Probes
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    """For each kind of gradient."""
    outcomes: dict[str, dict[str, Outcome]] = field(default_factory=dict)
    """For each kind of gradient and each tensor. Of repeated runs, the first to differ."""
    too_small: Sequence[str] = ()
    """The tensors that would need more repeats than they got."""

    @property
    def sides(self) -> Sides:
        return self.shapes.sides

    @property
    def scales(self) -> Scales:
        return self.probes.scales

    @property
    def space(self) -> Space:
        return self.sides.torch.space

    @functools.cached_property
    def names(self) -> list[str]:
        return list(self.space.slices)

    @functools.cached_property
    def both_move(self) -> list[str]:
        return [name for name in self.names if all(name in own for own in self.probes.moving)]

    @property
    def steps(self) -> int:
        """How many are compared."""
        return self.inputs.steps

    @property
    def short_run_steps(self) -> int:
        return min(self.steps, SHORT_RUN_STEPS)

    def stage(self, name: str) -> Callable[[float], None]:
        return functools.partial(self.progress, name)

    @property
    def representatives(self) -> Representatives:
        """Those of the whole runs. For a few steps, compiling JAX again would not pay."""
        if self.steps <= SHORT_RUN_STEPS:
            return self.sample
        return self.dry_run.representatives

    @functools.cached_property
    def declared_rates(self) -> dict[str, Array]:
        """The rate that each tensor's group states in torch, at every step."""
        return self.comparisons["unclipped"].declared_rates

    def declared_curves(self) -> RateCurves:
        """torch's distinct rate curves, for both sides, if the sides agree."""
        distinct = {id(rates): rates for rates in self.declared_rates.values()}.values()
        return [] if self.first_steps() else [(rates, rates) for rates in distinct]

    @functools.cached_property
    def _ordinary_steps(self) -> dict[str, tuple[float, float]]:
        """Each tensor's ordinary step, and how many times that is its step at the start."""
        run = self.comparisons["unclipped"]
        # A run of unknown length whose rate still rises may have taken only its smallest steps.
        warms_up = any(rates[-1] > rates[-2:][0] for rates in self.declared_rates.values())
        ahead = _LONGEST_WARM_UP / self.steps if warms_up and not self.inputs.total_steps else 1.0
        usual, early = run.typical_size * ahead, np.sqrt((run.early_sizes**2).mean(axis=0))
        growth = np.maximum(1, usual / np.where(early > 0, early, np.inf))
        return {
            name: (usual[column], growth[column])
            for column, names in enumerate(run.columns.names)
            for name in names
        }

    def negligible(self, name: str) -> float:
        """The norm of a gap in one step that is too small to matter to a tensor."""
        return tolerances.NEGLIGIBLE * self._ordinary_steps[name][0]

    def judge(self, run: Comparison, kind: str) -> dict[str, Outcome]:
        """Weigh a run's gaps against each tensor's ordinary step under such gradients."""
        outcomes: dict[str, Outcome] = {}
        sizes = run.typical_size
        for column, names in enumerate(run.columns.names):
            usual, growth = self._ordinary_steps[names[0]]
            if kind in WHOLE_RUN_KINDS and self.inputs.total_steps:
                growth = 1.0
            step = run.first_step(
                column, tolerances.NEGLIGIBLE * max(usual, sizes[column] * growth)
            )
            errors = run.errors(column, differs=step is not None)
            outcome = Outcome(step, errors, run.worst.get(column))
            outcomes |= dict.fromkeys(names, outcome)
        return outcomes

    def first_steps(self, *kinds: str) -> dict[str, int]:
        """The tensors that differ under these kinds of gradient, or any, and from which step."""
        steps = {
            name: [self.outcomes[kind][name].first_step for kind in kinds or self.outcomes]
            for name in self.names
        }
        return {
            name: min(step for step in own if step is not None)
            for name, own in steps.items()
            if any(step is not None for step in own)
        }

    def largest_error(self) -> float:
        """The largest relative error at any differing tensor's worst step."""
        return max(
            float(
                np.linalg.norm(worst.jax - worst.torch)
                / max(map(np.linalg.norm, (worst.jax, worst.torch)))
            )
            for outcomes in self.outcomes.values()
            for outcome in outcomes.values()
            if outcome.first_step is not None and (worst := outcome.worst)
        )

    def size_reads(self) -> list[int]:
        """For each place in torch's code that reads a tensor's size, the step when it first did."""
        runs = (self.comparisons[kind] for kind in WHOLE_RUN_KINDS)
        return [step for run in runs for step in run.torch_calls.size_reads.values()]

    def unproven_use_of_sizes(self) -> str | None:
        """How torch uses the tensors' sizes beyond what was traced at the real ones, if it does."""
        if self.dry_run.reads_sizes:
            return "torch's scheduler looks at the parameters' sizes"
        if late := [step for step in self.size_reads() if step >= TRACED_STEPS]:
            return f"from step {min(late):,} on, torch makes a new use of the sizes"
        return None

    def is_reproducible(self) -> bool:
        """Whether torch still takes the same first steps. Its variables may have changed."""
        values, grads = gradients.short_run("spiky", self.sample, self.short_run_steps, self.scales)
        run = self.sides.torch.start(self.sample, values[None])
        run.advance(grads[None])
        return np.allclose(run.values[0], self.comparisons["spiky"].end, 1e-12, 0, equal_nan=True)

    def frozen_on_both_sides(self) -> list[str]:
        return [name for name in self.names if not self._ordinary_steps[name][0]]

    def differ_from_the_start(self) -> list[str]:
        """The differing tensors whose first real update differs already."""
        run, differing = self.comparisons["ordinary"], self.first_steps()
        first = np.argmax(run.early_sizes > _NOTICEABLE * run.early_sizes.max(axis=0), axis=0)
        return [
            name
            for column, names in enumerate(run.columns.names)
            for name in names
            if name in differing
            and (run.gaps[first[column], column] or not run.early_sizes[:, column].any())
        ]

    def accumulation_changes_at(self) -> int | None:
        """The step from which JAX takes another number of micro-batches, if it seems to."""
        run = self.comparisons["unclipped"]
        found = [] if run.early_update is None else [run.early_update]
        first = min(self.first_steps("unclipped").values(), default=None)
        if first is not None and run.jax_skips[first]:
            skips = run.jax_skips[first : first + _ACCUMULATION_WINDOW]
            skips_again = np.any(skips[1:] & ~skips[:-1])
            if found or (skips_again and skips.mean() >= 1 / 2):
                found.append(first)
        return min(found, default=None)


def run_trial(inputs: Inputs, shapes: Shapes, progress: Progress) -> Trial:
    """Probe both sides, and compare them on the first steps and on the whole run."""
    sides, steps = shapes.sides, inputs.steps
    dry_run = make_dry_run(sides.torch, steps, progress)
    sides.torch.is_stock, sample = dry_run.stock, dry_run.representatives.split(_SAMPLED)
    progress("probing", 0.0)
    find_micro_steps(sides, sample, steps)
    own_limit = next((optimizer.recipe.clip_norm for optimizer in dry_run.setup.ours), None)
    probes = probe(sides, sample, min(steps, SHORT_RUN_STEPS), inputs.clip_norm or own_limit)
    trial = Trial(inputs, shapes, progress, dry_run, sample, probes)
    trial.comparisons = _short_runs(trial) | _whole_runs(trial)
    trial.outcomes = {kind: trial.judge(run, kind) for kind, run in trial.comparisons.items()}
    repeats, trial.too_small = _plan_repeats(trial)
    if 0 in trial.first_steps().values():  # Nothing could show sooner.
        return trial
    for repeat in range(1, repeats + 1):
        for kind, run in _whole_runs(trial, repeat, f", repeat {repeat} of {repeats}").items():
            known = trial.outcomes[kind]
            for name, outcome in trial.judge(run, kind).items():
                step, so_far = outcome.first_step, known[name].first_step
                if step is not None and (so_far is None or step < so_far):
                    known[name] = outcome
    return trial


def _short_runs(trial: Trial) -> dict[str, Comparison]:
    found, sample, scales = {}, trial.sample, trial.scales
    for index, kind in enumerate(SHORT_RUN_KINDS):
        trial.progress("comparing the first steps", index / len(SHORT_RUN_KINDS))
        values, grads = gradients.short_run(kind, sample, trial.short_run_steps, scales)
        (found[kind],) = compare(trial.sides, sample, [(values, [grads])], len(grads), scales)
    return found


def _whole_runs(trial: Trial, repeat: int = 0, remark: str = "") -> dict[str, Comparison]:
    found: dict[str, Comparison] = {}
    tensors, steps, scales = trial.representatives, trial.steps, trial.scales
    chunk = max(trial.sides.jax.stepper(tensors).chunk, _SHORTEST_CHUNK)
    apart = [(kind,) for kind in WHOLE_RUN_KINDS]
    for kinds in [WHOLE_RUN_KINDS] if trial.dry_run.independent else apart:
        runs = [gradients.whole_run(kind, tensors, steps, chunk, scales, repeat) for kind in kinds]
        stage = trial.stage(f"comparing {steps:,} steps, {' and '.join(kinds)}{remark}")
        made = compare(trial.sides, tensors, runs, steps, scales, stage)
        found |= dict(zip(kinds, made, strict=True))
    return found


def _plan_repeats(trial: Trial) -> tuple[int, list[str]]:
    """How many more times to make the whole runs, and the tensors for which that is too few.

    Under Lion, a gradient that is doubled in one step changes the update only where it flips a
    sign, which is in about one element of fifteen. A small tensor may well have none. Only JAX is
    looked at, since a threshold that torch alone has is a plain difference.
    """
    jax, tensors, runs = trial.sides.jax, trial.representatives, len(WHOLE_RUN_KINDS)
    # Rounding to fewer bits would flip a sign now and then.
    if not jax.chain or jax.precision < 64 or not _has_thresholds(jax.chain.update):
        return 0, []
    needed = {n: math.ceil(_ENOUGH_ELEMENTS / (runs * jax.space.count(n))) for n in tensors.of}
    steps_of_one_repeat = runs * trial.steps * jax.micro_steps
    affordable = min(_MOST_UPDATES / len(tensors.slices), _MOST_WORK / tensors.size)
    made = max(1, min(max(needed.values()), int(affordable / steps_of_one_repeat)))
    return made - 1, [name for name, own in needed.items() if own > made]


def _has_thresholds(graph: Graph) -> bool:
    """Whether it takes signs or maxima of single elements, or compares them."""
    return any(
        (node.name in _THRESHOLDS and math.prod(graph.types[node.outputs[0]].shape) > 1)
        or any(_has_thresholds(flatten(body)) for body in inner_jaxprs(node.params))
        for node in graph.nodes
    )


def find_micro_steps(sides: Sides, tensors: Representatives, steps: int) -> None:
    """Set how many calls of the chain go with one step of torch, in a run of so many steps."""
    sides.jax.micro_steps = 1
    calls = calls_per_update(sides.jax, tensors, _MOST_CALLS)
    if calls > 1:  # A wrapper in torch may accumulate as well.
        own = calls_per_update(sides.torch, tensors, min(steps, 4 * calls))
        sides.jax.micro_steps = 1 if calls % own else calls // own
