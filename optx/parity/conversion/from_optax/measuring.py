"""Measure what an Optax chain does to each tensor: its algorithm, its settings, its clipping."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking import probes
from optx.parity.checking.comparison import update_tolerance
from optx.parity.checking.gradients import OPENING_STEPS
from optx.parity.checking.jax_side import JaxSide
from optx.parity.checking.observing import Openings, WholeRun, fitting_order, written_limit
from optx.parity.checking.space import Representatives
from optx.parity.identify.replay import Fit, Observed, traits
from optx.parity.identify.search import Fitter, follow_run
from optx.progress import Progress
from optx.spec.errors import OptxError, listing

_PROPORTIONAL = 1e-9


@dataclass(frozen=True)
class Training:
    """A tensor is frozen until `start`, and from there on it gets what `fit` says."""

    fit: Fit
    start: int


class _Delayed:
    """The side from a later step on. Until then every gradient is 0."""

    def __init__(self, side: JaxSide, start: int) -> None:
        self.label, self.space, self._side, self._start = side.label, side.space, side, start

    def respond(self, grads: Array, values: Array) -> Array:
        everyone = Representatives.everyone(self.space)
        run = self._side.start(everyone, values, equal_micro_batches=True)
        chunk = self._side.stepper(everyone).chunk
        for first in range(0, self._start, chunk):
            zeros = np.zeros((min(chunk, self._start - first), len(values)))
            run.advance(zeros, zeros + values)
        return run.advance(grads, np.broadcast_to(values, grads.shape))


class Measurement:
    """Constructing one probes the first steps.

    Attributes:
        clip_norm: The limit of the gradients' global norm, if there is one.
        clip_eps: What is added to that norm.
        clipping: What else the probes showed of it.
    """

    def __init__(self, side: JaxSide, steps: int, progress: Progress) -> None:
        self.side, self.space, self._steps, self._progress = side, side.space, steps, progress
        self._opening_steps = opening = min(steps, OPENING_STEPS)
        progress("probing", 0.0)
        moving = probes.moving(side, opening)
        if not moving:
            raise OptxError(f"the chain moves no parameter in {opening} steps: is the rate 0?")
        source = min(sorted(moving), key=lambda name: len(self.space.shape(name)))
        frozen = next((name for name in self.space.slices if name not in moving), None)
        self.clipping = probes.clipping(side, source, frozen, opening, None)
        if self.clipping.on_updates:
            raise OptxError(
                "a recipe cannot express this chain: it scales each tensor's update by something "
                "of the others, as clipping or normalising the updates does"
            )
        self.clip_norm, self.clip_eps = None, 0.0
        if self.clipping.limit:
            self.clip_norm, self.clip_eps = written_limit(side, self.clipping.limit, opening)
            if others := sorted(moving - self.clipping.reach - {source}):
                raise OptxError(
                    "a recipe clips once, by the norm of all gradients, but the norm by which this "
                    f"chain clips {source} leaves {listing(others, 3)} alone"
                )
        self._norm = min(self.clip_norm or 1.0, 1.0) / 2
        self._matrices = probes.orthogonalized(side, self._norm, opening)
        self._openings = functools.cache(self._openings_from)
        self._fitter = Fitter()

    @property
    def skips_bad_gradients(self) -> bool:
        grads = np.full((min(self._steps, 2), self.space.size), np.nan)
        return bool(np.isfinite(self.side.respond(grads, np.ones(self.space.size))).all())

    def _openings_from(self, start: int) -> Openings:
        steps, precision = min(self._opening_steps, self._steps - start), self.side.precision
        side = _Delayed(self.side, start)
        matrices = probes.orthogonalized(side, self._norm, steps) if start else self._matrices
        return Openings(side, steps, self._norm, update_tolerance(precision), matrices)

    def trainings(self, steps: int) -> dict[str, Training]:
        """Follow the first `steps` steps. Tensors that never move are left out."""
        tensors = Representatives.by(self.space, lambda _: None)
        run, chunk = WholeRun(tensors, steps, self._norm, self._matrices), self._chunk(tensors)
        starts, sums = self._survey(run, chunk)
        found: dict[str, Training] = {}
        earlier: list[Fit] = []
        # First one tensor stands for all whose updates are multiples of its own. Where that is
        # more than another rate, the others get a second round.
        for any_multiple in (True, False):
            pending = fitting_order(self.space, starts.keys() - found.keys())
            members = _alike(pending, tensors.of, sums, any_multiple)
            if not members:
                break
            stage = functools.partial(self._progress, f"running {steps:,} steps")
            seen = run.observe(self.side, list(members), self._openings(0).tolerance, chunk, stage)
            for done, (leader, multiples) in enumerate(members.items()):
                self._progress("fitting", done / len(members))
                own = self._training(list(multiples), starts[leader], seen[leader], earlier)
                earlier.append(fit := own.fit)
                scales = traits(fit.algorithm, self.space.shape(leader)).proportional[True]
                found |= {
                    name: replace(own, fit=replace(fit, rates=fit.rates * multiple))
                    for name, multiple in multiples.items()
                    if scales or abs(multiple - 1) <= _PROPORTIONAL
                }
        return {name: found[name] for name in self.space.slices if name in found}

    def _chunk(self, tensors: Representatives) -> int:
        return self.side.stepper(tensors).chunk

    def _survey(self, run: WholeRun, chunk: int) -> tuple[dict[str, int], dict[str, Array]]:
        """The step at which each tensor first moves, and a random sum of all its updates."""
        places, advance = run.updates(self.side, chunk)
        rng, width = np.random.default_rng(12), max(where.stop for where in places.values())
        starts, sums = np.full(width, run.steps), np.zeros(width)
        for first in range(0, run.steps, chunk):
            self._progress("finding the groups", first / run.steps)
            updates = advance(first)
            if not (finite := np.isfinite(updates).all(axis=1)).all():
                step = first + int(np.argmin(finite))
                raise OptxError(f"the chain gives NaN or infinity at step {step:,}")
            sums += rng.normal(size=len(updates)) @ updates
            moves = updates != 0
            starts = np.minimum(starts, np.where(moves.any(0), first + moves.argmax(0), run.steps))
        firsts = {name: int(starts[where].min()) for name, where in places.items()}
        moving = {name: step for name, step in firsts.items() if step < run.steps}
        return moving, {name: sums[places[name]] for name in moving}

    def _training(
        self, names: Sequence[str], first_move: int, run: Observed, earlier: Sequence[Fit]
    ) -> Training:
        reached = None
        for start, seen in self._readings(names[0], first_move):
            (opening,) = self._fitter.fit(usable := seen.usable())
            if opening and usable:
                rest = replace(run.starting_at(start), tolerance=usable.tolerance)
                fit = follow_run(opening, usable, rest, earlier)
                if start + fit.steps == run.steps:
                    return Training(fit, start)
                reached = max(reached or 0, start + fit.steps)
        when = "" if reached is None else f" from step {reached:,} on"
        raise OptxError(
            f"no registered algorithm makes the chain's updates of {listing(names, 3)}{when}. "
            "Write its rule as an optx.Algorithm and register that, or leave out the part of the "
            "chain that optx does not offer"
        )

    def _readings(self, name: str, first_move: int) -> Iterator[tuple[int, Observed]]:
        """Until it moves, a tensor may be frozen or have the rate 0. Its state tells which."""
        if first_move <= 1:
            yield 0, self._openings(0).observe(name)
        if first_move:
            # Its own warm-up may start from 0.
            for start in (step for step in (first_move, first_move - 1) if step):
                yield start, self._openings(start).observe(name)
        if first_move > 1:
            yield 0, replace(self._openings(first_move).observe(name), count=first_move)


def _alike(
    names: Sequence[str], sources: Mapping[str, str], sums: Mapping[str, Array], any_multiple: bool
) -> dict[str, dict[str, float]]:
    """For the first of each class of tensors, the multiple of its updates that each member gets.

    Tensors with the same entry in `sources` were given the same gradients.
    """
    classes: dict[str, dict[str, float]] = {}
    for name in names:
        for leader in (other for other in classes if sources[other] == sources[name]):
            ours, theirs = sums[name], sums[leader]
            multiple = float(ours @ theirs / (theirs @ theirs)) if any_multiple else 1.0
            if len(ours) > 1 and np.allclose(ours, multiple * theirs, rtol=_PROPORTIONAL, atol=0):
                classes[leader][name] = multiple
                break
        else:
            classes[name] = {name: 1.0}
    return classes
