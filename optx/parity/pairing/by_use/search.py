"""Walk through the JAX model, and go back where its activations part ways with torch's.

One activation does not settle a choice: the query's kernel gives one of torch's activations with
the key's values too. The mistake shows at the input of a later layer. The choices that lead to
that input are then varied, the likeliest variation first, until it agrees.
"""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from optx.parity.pairing.by_use.outputs import outputs_gap
from optx.parity.pairing.by_use.walk import NOISE, TIE, Choice, Walk
from optx.parity.pairing.readings import Readings

_GROWTH = 10
"""How much wider than any before it a gap may be, and still be inherited."""
_UNRELATED = 0.25
"""A gap from which two activations have nothing to do with each other."""
_NO_EFFECT = 1e-9

_PER_CHANGE = 0.3
_PER_LAYER_SINCE = 0.3
_MOST_COST = 9.0
_MOST_TRIALS, _FEWEST_TRIALS = 200, 25
"""For one input. Each that no variation mends halves the number."""
_MOST_FAILURES = 2
"""After so many such inputs in a row the models differ, and going back is a waste."""
_MOST_RIVALS = 4


def search(walk: Walk) -> tuple[Readings, Readings]:
    """Find the readings of the leaves that the program uses, and any others that do as well."""
    state = _Search(walk)
    readings = state.run()
    agrees = walk.gap_at(len(walk.program.steps) - 1) < _UNRELATED
    return readings, state.rivals() if agrees else {}


class _Search:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._program = walk, walk.program
        self._gaps: dict[int, float] = {}
        """For the step of each layer so far, the gap at its input."""
        self._upstreams: list[int] = []
        """For each of those, the leaves that the input was computed from."""

    def run(self) -> Readings:
        walk, failures, trials = self._walk, 0, _MOST_TRIALS
        for number, step in enumerate(self._program.steps):
            if not step.is_layer or not (step.inputs or step is self._program.steps[-1]):
                continue
            upstream = 0
            for value in step.inputs:
                upstream |= self._program.upstream[value]
            if walk.gap_at(number) > walk.allowed and failures < _MOST_FAILURES:
                self._repair(number, upstream, trials)
                if walk.gap_at(number) > min(walk.allowed, _UNRELATED / _GROWTH):
                    failures, trials = failures + 1, max(trials // 2, _FEWEST_TRIALS)
            self._gaps[number] = gap = walk.gap_at(number)
            self._upstreams.append(upstream)
            failures = 0 if gap <= NOISE else failures
            if gap < _UNRELATED:
                walk.allowed = min(max(walk.allowed, _GROWTH * gap), _UNRELATED)
        return _readings(walk.choices)

    def _repair(self, number: int, upstream: int, trials: int) -> None:
        """Vary the choices that lead to a step's input until it agrees, or keep the closest."""
        walk, order = self._walk, itertools.count()
        original = best = list(walk.choices)
        # To be kept without agreeing, a variation must be clearly closer than chance makes it.
        to_beat = min(walk.gap_at(number) / 2, _UNRELATED)
        recent = self._upstreams[-int(_MOST_COST / _PER_LAYER_SINCE) :]
        ages = {x.leaf: sum(leaves >> x.leaf & 1 for leaves in recent) for x in original}
        queue: list[tuple[float, int, list[Choice], int, Choice]] = []

        def vary(cost: float, first: int) -> None:
            choices = list(walk.choices)
            for position, choice in enumerate(choices[first:], first):
                age = ages[choice.leaf]
                for extra, other in choice.alternatives() if upstream >> choice.leaf & 1 else ():
                    total = cost + extra + _PER_CHANGE + _PER_LAYER_SINCE * age
                    # What a later layer's input has borne out is questioned only in a tie.
                    if total < _MOST_COST and (not age or extra < TIE):
                        heapq.heappush(queue, (total, next(order), choices, position, other))

        vary(0.0, 0)
        for _ in range(trials):
            if not queue:
                break
            cost, _, choices, position, other = heapq.heappop(queue)
            walk.follow([*choices[:position], other])
            if (gap := walk.gap_at(number)) < to_beat or gap <= walk.allowed:
                best, to_beat = list(walk.choices), gap / 2
            if gap <= walk.allowed:
                break
            vary(cost, position + 1)
        walk.follow(best)
        for new, old in zip(best, original, strict=True):
            if new.reading != old.reading:
                walk.candidates.learn(new.leaf, new.reading)

    def rivals(self) -> Readings:
        """After `run`, the other plausible readings under which the outputs are the same.

        An example of zeros, or of one token, cannot tell everything apart. Of the layers that are
        alike, only the first is tried.
        """
        walk = self._walk
        found: Readings = {}
        original, outputs = list(walk.choices), walk.run.outputs()
        readings = _readings(original)
        firsts: dict[tuple[str, ...], int] = {}
        for position, choice in enumerate(original):
            firsts.setdefault(walk.candidates.place_in_layer(choice.leaf), position)
        # From the end, so that the values before each choice are still those of the pairing.
        for position in sorted(firsts.values(), reverse=True):
            choice = original[position]
            rivals = [x for extra, x in choice.alternatives() if extra < TIE and x.reading]
            for other in rivals[:_MOST_RIVALS] if choice.reading else ():
                if choice.leaf in found:
                    break
                walk.follow([*original[:position], other])
                later = ((number, gap) for number, gap in self._gaps.items() if number > other.step)
                if any(walk.gap_at(number) > max(2 * gap, NOISE) for number, gap in later):
                    continue
                walk.gap_at(len(self._program.steps) - 1)
                rival = _readings(walk.choices)
                same = outputs_gap(walk.run.outputs(), outputs) < _NO_EFFECT
                if same and rival.keys() == readings.keys():
                    found |= {
                        leaf: x
                        for leaf, x in rival.items()
                        if x != readings[leaf]
                        and not np.array_equal(
                            walk.values(leaf, x), walk.values(leaf, readings[leaf])
                        )
                    }
        return found


def _readings(choices: Sequence[Choice]) -> Readings:
    return {choice.leaf: choice.reading for choice in choices if choice.reading}
