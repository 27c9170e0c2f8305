"""All the runs that a verdict rests on, for one choice of tensor shapes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import gradients, probes, tolerances
from optx.parity.checking.comparison import Comparison, Sides, Snapshot, compare
from optx.parity.checking.gradients import OPENING_KINDS, OPENING_STEPS, WHOLE_RUN_KINDS, Scales
from optx.parity.checking.jax_side import JaxSide
from optx.parity.checking.report import RateCurves
from optx.parity.checking.space import Representatives
from optx.parity.checking.torch_side import Rehearsal, rehearse, warm_up_ahead
from optx.parity.private_jax import inner_jaxprs
from optx.parity.tracing import Graph, flatten
from optx.progress import Progress

_ENOUGH_ELEMENTS = 256
"""Of each tensor at each step, over all runs."""
_MOST_UPDATES, _MOST_WORK = 100_000, 2 * 10**7
"""Tensors × steps and elements × steps, over all runs, that take some seconds."""
_THRESHOLDS = ("sign", "max", "min", "clamp", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Repeats:
    count: int = 0
    """How many more times each kind of whole run is made, on other gradients."""
    too_small: tuple[str, ...] = ()
    """The tensors that would need more."""


def plan_repeats(jax: JaxSide, tensors: Representatives, steps: int) -> Repeats:
    """Only JAX is looked at, since a threshold that torch alone has is a plain difference."""
    # Rounding to fewer bits would flip a sign now and then.
    if not jax.chain or jax.precision < 64 or not _has_thresholds(jax.chain.update):
        return Repeats()
    runs = len(WHOLE_RUN_KINDS)
    needed = {n: math.ceil(_ENOUGH_ELEMENTS / (runs * jax.space.count(n))) for n in tensors.of}
    steps_of_one_repeat = runs * steps * jax.micro_steps
    affordable = min(_MOST_UPDATES / len(tensors.slices), _MOST_WORK / tensors.size)
    made = max(1, min(max(needed.values()), int(affordable / steps_of_one_repeat)))
    return Repeats(made - 1, tuple(name for name, own in needed.items() if own > made))


def _has_thresholds(graph: Graph) -> bool:
    """Whether it takes signs or maxima of single elements, or compares them."""
    return any(
        (node.name in _THRESHOLDS and math.prod(graph.types[node.outputs[0]].shape) > 1)
        or any(_has_thresholds(flatten(body)) for body in inner_jaxprs(node.params))
        for node in graph.nodes
    )


_MOST_CALLS = 3 * 4096
"""How long to wait for a chain that accumulates to make its first updates."""
_FAR_ABOVE = 1e3
"""This far above a limit, torch's clipping and Optax's agree to 1e-9."""
_NOTICEABLE = 1e-3
"""The share of a run's largest update from which an update counts as the first real one."""
_ACCUMULATION_WINDOW = 64
_SHORTEST_CHUNK = 4


@dataclass(frozen=True)
class Outcome:
    """What one run showed of one tensor."""

    first_step: int | None
    """The first step at which it differs, if it does."""
    errors: Array
    worst: Snapshot | None
    """Its largest gap, if it has any, be it a negligible one."""


class Trial:
    """Constructing one runs both sides.

    Attributes:
        steps: How many were compared.
        moving: For each side, the tensors that move in the first steps.
        clipping: For each side, how it clips.
        orthogonalized: For each side, the matrices that it orthogonalises.
        outcomes: For each kind of gradient, each tensor's outcome. Of repeated runs, it is that
            with the earliest difference.
    """

    def __init__(
        self,
        sides: Sides,
        total_steps: int | None,
        progress: Progress,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        self.sides, self.space, self.progress = sides, sides[0].space, progress
        self.total_steps, self.steps = total_steps, total_steps or OPENING_STEPS
        self.opening_steps = min(self.steps, OPENING_STEPS)
        self.names = list(self.space.slices)
        self.rehearsal = rehearsal or rehearse(
            sides[0], self.steps, self.stage("stepping torch's schedulers")
        )
        progress("probing", 0.0)
        find_micro_steps(sides, self.steps)
        self._probe()
        self.comparisons = self._compare()
        self.outcomes = {kind: self.judge(run, kind) for kind, run in self.comparisons.items()}
        self.repeats = plan_repeats(sides[1], self.representatives, self.steps)
        self._repeat()

    def stage(self, name: str) -> Callable[[float], None]:
        return functools.partial(self.progress, name)

    def _probe(self) -> None:
        """Learn enough of each side to choose gradients that keep the faults apart."""
        sides: list[probes.Side] = [*self.sides]
        steps = self.opening_steps
        self.moving = [probes.moving(side, steps) for side in sides]
        self.both_move = [name for name in self.names if all(name in own for own in self.moving)]
        self.clipping = [probes.Clipping(), probes.Clipping()]
        if self.both_move:
            source = min(self.both_move, key=lambda name: len(self.space.shape(name)))
            frozen = next((n for n in self.names if not any(n in own for own in self.moving)), None)
            for index, side in enumerate(sides):
                self.progress("probing", 0.2 + 0.4 * index)
                self.clipping[index] = probes.clipping(
                    side, source, frozen, steps, self.sides[0].clip_norm
                )
        found = [clipping.limit for clipping in self.clipping]
        limits = [limit for limit in (*found, self.sides[0].clip_norm) if limit]
        unclipped, clipped = min([1.0, *limits]) / 2, _FAR_ABOVE * max([1.0, *limits])
        if all(found):  # Even 1e-9 would now and then flip a sign in Lion.
            clipped *= _FAR_ABOVE
        self.orthogonalized = [probes.orthogonalized(side, unclipped, steps) for side in sides]
        matrices, guarded = self.orthogonalized[0] & self.orthogonalized[1], set()
        if matrices:
            a, b = (probes.guard_effect(side, unclipped, steps) for side in sides)
            alike = np.isclose(a, b, rtol=tolerances.UPDATE, atol=0)
            guarded = {name for name, same in zip(self.names, alike, strict=True) if not same}
        limit = min(limits, default=math.inf)
        self.scales = Scales(unclipped, clipped, limit, matrices, matrices & guarded)

    def _compare(self) -> dict[str, Comparison]:
        found, everyone = {}, Representatives.everyone(self.space)
        for index, kind in enumerate(OPENING_KINDS):
            self.progress("comparing the first steps", index / len(OPENING_KINDS))
            values, grads = gradients.opening(
                kind, self.space.size, self.opening_steps, self.scales
            )
            (found[kind],) = compare(
                self.sides, everyone, [(values, [grads])], len(grads), self.scales
            )
        return found | self._whole_runs(0)

    def _whole_runs(self, repeat: int) -> dict[str, Comparison]:
        found: dict[str, Comparison] = {}
        tensors, stock = self.representatives, self.rehearsal.stock
        again = f", repeat {repeat} of {self.repeats.count}" if repeat else ""
        apart = [(kind,) for kind in WHOLE_RUN_KINDS]
        for kinds in [WHOLE_RUN_KINDS] if self.rehearsal.independent else apart:
            runs = [
                gradients.whole_run(kind, tensors, self.steps, self.chunk, self.scales, repeat)
                for kind in kinds
            ]
            stage = self.stage(f"comparing {self.steps:,} steps, {' and '.join(kinds)}{again}")
            made = compare(
                self.sides, tensors, runs, self.steps, self.scales, stock=stock, progress=stage
            )
            found |= dict(zip(kinds, made, strict=True))
        return found

    def _repeat(self) -> None:
        if 0 in self.first_steps().values():  # Nothing could show sooner.
            return
        for repeat in range(1, self.repeats.count + 1):
            for kind, run in self._whole_runs(repeat).items():
                known = self.outcomes[kind]
                for name, outcome in self.judge(run, kind).items():
                    step, so_far = outcome.first_step, known[name].first_step
                    if step is not None and (so_far is None or step < so_far):
                        known[name] = outcome

    @property
    def representatives(self) -> Representatives:
        """Those of the whole runs. For a few steps, compiling JAX again would not pay."""
        if self.steps <= OPENING_STEPS:
            return Representatives.everyone(self.space)
        return self.rehearsal.representatives

    @property
    def chunk(self) -> int:
        """How many steps of a whole run each side takes in its turn."""
        return max(self.sides[1].stepper(self.representatives).chunk, _SHORTEST_CHUNK)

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
        ahead = 1.0 if self.total_steps else warm_up_ahead(self.sides[0], self.steps)
        usual, opening = run.typical_size * ahead, np.sqrt((run.opening_sizes**2).mean(axis=0))
        growth = np.maximum(1, usual / np.where(opening > 0, opening, np.inf))
        return {
            name: (usual[column], growth[column])
            for column, names in enumerate(run.columns.names)
            for name in names
        }

    def judge(self, run: Comparison, kind: str) -> dict[str, Outcome]:
        """Weigh a run's gaps against each tensor's ordinary step under such gradients."""
        outcomes: dict[str, Outcome] = {}
        sizes = run.typical_size
        for column, names in enumerate(run.columns.names):
            usual, growth = self._ordinary_steps[names[0]]
            if kind in WHOLE_RUN_KINDS and self.total_steps:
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

    def frozen_on_both_sides(self) -> list[str]:
        return [name for name in self.names if not self._ordinary_steps[name][0]]

    def differ_from_the_start(self) -> list[str]:
        """The differing tensors whose first real update differs already."""
        run, differing = self.comparisons["ordinary"], self.first_steps()
        first = np.argmax(run.opening_sizes > _NOTICEABLE * run.opening_sizes.max(axis=0), axis=0)
        return [
            name
            for column, (name,) in enumerate(run.columns.names)
            if name in differing
            and (run.gaps[first[column], column] or not run.opening_sizes[:, column].any())
        ]

    def accumulation_changes_at(self) -> int | None:
        """The step from which JAX takes another number of micro-batches, if it seems to."""
        run = self.comparisons["unclipped"]
        found = [] if run.off_beat is None else [run.off_beat]
        first = min(self.first_steps("unclipped").values(), default=None)
        if first is not None and run.jax_skips[first]:
            skips = run.jax_skips[first : first + _ACCUMULATION_WINDOW]
            skips_again = np.any(skips[1:] & ~skips[:-1])
            if found or (skips_again and skips.mean() >= 1 / 2):
                found.append(first)
        return min(found, default=None)


def find_micro_steps(sides: Sides, steps: int) -> None:
    """Set how many calls of the chain go with one step of torch."""
    torch, jax = sides
    everyone, values = Representatives.everyone(torch.space), np.ones(torch.space.size)
    rng = np.random.default_rng(8)

    def faint(calls: int) -> Array:
        return rng.normal(size=(calls, len(values))) * probes.FAINT / math.sqrt(len(values))

    def jax_calls(calls: int) -> Array:
        return jax_run.advance(faint(calls), np.ones((calls, len(values))))

    jax.micro_steps = 1
    jax_run, longest = jax.start(everyone, values), jax.stepper(everyone).chunk
    calls = probes.calls_per_update(jax_calls, _MOST_CALLS, longest)
    if calls > 1:  # A wrapper in torch may accumulate as well.
        run = torch.start(everyone, values[None])
        own = probes.calls_per_update(
            lambda n: run.advance(faint(n)[None])[1][0], min(steps, 4 * calls), 1
        )
        jax.micro_steps = 1 if calls % own else calls // own
