"""Candidates from how the two models use their tensors.

The JAX model runs one operation at a time. Where it first uses a leaf, the leaf gets the values of
its cheapest candidate, and a candidate that reproduces one of torch's activations is the cheaper
for it.

One activation does not settle a choice: the query's kernel gives one of torch's activations with
the key's values too. The mistake shows at the input of a later layer. The choices that lead to
that input are then varied, the likeliest variation first, until it agrees.

If no variation agrees, the models may differ there. The search can then take torch's activation
for that input, so that the layers after it can still be told apart.
"""

import functools
import heapq
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from optx.parity.pairing.by_name import words
from optx.parity.pairing.candidates import (
    FORCED_AXES,
    OTHER_AXES,
    PART,
    Candidate,
    Placement,
    Placements,
    Table,
    as_declared,
    declared_axes,
    fits,
    placements_of,
    ranked,
    rearranged,
    stackings,
    with_outputs_reordered,
)
from optx.parity.pairing.jax_run import JaxRun, Program, Step, gap_in_order, outputs_gap
from optx.parity.pairing.models import STATISTICS, Models, torch_key
from optx.parity.pairing.torch_run import NONE_NEAR, Nearest, Recording, Use, Weights
from optx.spec.layout import Layout
from optx.spec.layout.blocks import View
from optx.spec.tensors import fold

# These costs only order the search. Whether a pairing is right is settled by the outputs.
_NEXT_STAGE = 0.3
_OTHER_STRIDE = 0.5
_OTHER_STACKING = 2.0
_OTHER_ROLE = 2.0
_UNTRACKED = 2.2
_NO_TWIN = 2.5
_ELSEWHERE = 3.0
_SAME_WORDS = -0.3
_BESIDE_ITS_KERNEL = -0.3
_AS_BY_NAME_OR_VALUE = -0.4
_AS_IN_AN_EARLIER_LAYER = -0.8
_REPRODUCES_AN_ACTIVATION = -3.0
_ITS_GATE = -1.0
_PER_CHANGE = 0.3
_PER_LAYER_SINCE = 0.3
_TIE = 2.0
"""Candidates whose costs differ by less are both plausible."""

# Gaps between two activations.
_NO_EFFECT = 1e-9
_NOISE = 1e-5
"""What rounding may leave, since tracing and tables keep constants in float32."""
_UNRELATED = 0.25
_GROWTH = 10
"""How much wider than any before it a gap may be, and still be inherited."""
_WIDE = _UNRELATED / _GROWTH
"""After such a gap, the later activations can no longer be recognised."""
_SLIGHT, _RELATED = 3e-3, 0.7
_NO_CHANCE = 1e-7
"""Among hundreds of variations, one may bring a single number such as a loss closer than this."""
_OTHER_ORDER = 0.01
"""It is added where the outputs agree only in another order than torch's."""

# Limits of the search.
_LONGEST_STRIDE = 8
_MOST_ELSEWHERE = 3
_MOST_TRIED_AT_ONCE, _MOST_RARE = 16, 64
_MOST_COST = 9.0
_MOST_TRIALS, _FEWEST_TRIALS = 200, 25
"""For one input. Each that no variation mends halves the number."""
_MOST_FAILURES = 2
"""After so many such inputs in a row the models differ, and going back is a waste."""
_MOST_RIVALS = 4

_FLAX_GATE = re.compile(r"(?:dense_)?([ih])([ifgorzn]?)_?")
_TORCH_GATES = re.compile(r"(weight|bias)_([ih])h(_l\d+)?(_reverse)?")
_GATE_POSITIONS = {"i": 0, "f": 1, "g": 2, "o": 3, "r": 0, "z": 1, "n": 2}


class SearchResult(NamedTuple):
    """The result of one search."""

    places: Placements
    """Those of the leaves that the program uses."""
    rivals: Placements
    """Other places that give the same outputs."""
    misses: int
    """How many layers have an input that is far from all of torch's activations."""


def search(
    models: Models,
    program: Program,
    recording: Recording,
    weights: Weights,
    static: Placements,
    overwrites: bool,
) -> Iterator[SearchResult]:
    """Search with stacks taken for consecutive layers, and again for interleaved ones if need be.

    Args:
        models: The two models, and the user's layout.
        program: The JAX model's steps.
        recording: The torch model's run.
        weights: Those that it ran with.
        static: What names and values have paired.
        overwrites: Whether a layer whose input stays far from torch's gets torch's input.
    """
    for interleaved in (False, True):
        scorer = _Scorer(models, recording, program.scanned, static, interleaved)
        table = Table(models.views, models.torch.tensors)
        run = JaxRun(program, recording, models.flax, weights)
        yield _Search(run, scorer, table, overwrites).find()
        if not scorer.could_interleave:
            return


@dataclass
class _Scorer:
    """Lists a leaf's candidates, from where each side is in its computation."""

    models: Models
    recording: Recording
    scanned: Collection[int]
    """The leaves that a loop takes one layer at a time."""
    by_name_or_value: Placements
    """It decides only between candidates that compute the same."""
    interleaved: bool
    """Whether a stack more likely holds every n-th layer, as in a loop over pairs of layers."""
    could_interleave: bool = False
    """Whether any stack so far could be read both ways."""
    learned: dict[tuple[str, ...], object] = field(default_factory=dict)
    """For each place in a layer, the choice that the search had to go back for."""

    def place_in_layer(self, leaf: int) -> tuple[str, ...]:
        """The leaf's path without the numbers of its containers. `Dense_1` keeps its own."""
        path = self.models.flax.leaves[leaf].path
        return (*(part.rstrip("0123456789") for part in path[:-2]), *path[-2:])

    def candidates(self, leaf: int, stages: Collection[int], table: Table) -> list[Candidate]:
        """The free ones, the cheapest first, given the stages that the leaf's input may be at."""
        view, static = self.models.views[leaf], self.by_name_or_value.get(leaf)
        if hint := self._hinted.get(leaf):
            found = [
                Candidate(leaf, x, cost)
                for cost, x in self._fits(view, hint.targets[0], table)
                if x.targets == hint.targets and (x.part == hint.part or x.merges != hint.merges)
            ]
            return ranked(found) or [Candidate(leaf, None)]
        costs = dict(self._near[None])
        for name, cost in itertools.chain(*(self._near.get(stage, ()) for stage in stages)):
            costs[name] = min(cost, costs.get(name, cost))
        if static:
            costs.setdefault(static.targets[0], _ELSEWHERE)
        found = [x for name, cost in costs.items() for x in self._in(view, name, cost, table)]
        # A parameter that fits here has a twin more likely than not, however odd the fit.
        cheapest = min((x.cost for x in found if leaf not in self.models.flax.state), default=0.0)
        free = (n for n in self.recording.uses if n not in table.taken and n not in costs)
        elsewhere = filter(None, (self._in(view, name, _ELSEWHERE, table) for name in free))
        found += itertools.chain(*itertools.islice(elsewhere, _MOST_ELSEWHERE))
        found.append(Candidate(leaf, None, max(_NO_TWIN, cheapest + _NEXT_STAGE)))
        learned = self.learned.get(self.place_in_layer(leaf), ())
        kernel = _kernel_of(view, table)

        def adjusted(candidate: Candidate) -> Candidate:
            x, cost = candidate.placement, candidate.cost
            if _in_any_layer(x) == learned:
                cost += _AS_IN_AN_EARLIER_LAYER
            if x and x == static:
                cost += _AS_BY_NAME_OR_VALUE
            if x and x.part and kernel and kernel.part and x.part.start == kernel.part.start:
                cost += _BESIDE_ITS_KERNEL
            if x and _is_its_gate(view, x):
                cost += _ITS_GATE
            return candidate._replace(cost=cost)

        return ranked(map(adjusted, found))

    def rare_candidates(
        self, leaf: int, stages: Collection[int], table: Table
    ) -> Iterator[Candidate]:
        """Those with a kernel's elements in another order. There are too many to vary blindly."""
        view, model = self.models.views[leaf], self.models.torch
        if view.declared or not view.leaf.is_kernel or leaf in self._hinted:
            return
        untaken = Table(table.views, table.tensors)  # A part may overlap until it is interleaved.
        for name, cost in itertools.chain(*(self._near.get(stage, ()) for stage in stages)):
            for usual in self._in(view, name, cost, untaken):
                x, is_transposed = usual.placement, name in model.transposed
                if (
                    x
                    and _is_its_gate(view, x) is None
                    and (is_transposed or usual.cost < OTHER_AXES)
                ):
                    rare = rearranged(
                        x, view.leaf, table.tensors[name], is_transposed=is_transposed
                    )
                    yield from (usual._replace(placement=x) for x in rare if table.is_free(x))

    @functools.cached_property
    def _near(self) -> dict[int | None, list[tuple[str, float]]]:
        """For each stage, the tensors that torch uses there or next. The untracked have none."""
        untracked = sorted(self.recording.touched - self.recording.uses.keys())
        near: dict[int | None, list[tuple[str, float]]] = {
            None: [(n, _UNTRACKED) for n in untracked]
        }
        for name, use in self.recording.uses.items():
            near.setdefault(use.stage, []).append((name, 0.0))
            near.setdefault(use.follows, []).append((name, _NEXT_STAGE))
        return near

    @functools.cached_property
    def _hinted(self) -> Placements:
        """The leaves that the user's layout renames or fuses. Their tensors are not questioned."""
        models, tensors = self.models, self.models.torch.tensors
        plain = Models(models.torch, models.flax, Layout(models.layout.stacked))
        return {
            index: placement
            for block in (models.blocks if models.layout.rename or models.layout.fused else ())
            if plain.name(block.views[0]) != block.tensors[0].name
            and all(t.name in tensors and tensors[t.name].size == t.size for t in block.tensors)
            for index, placement in placements_of(block).items()
        }

    def _in(self, view: View, name: str, cost: float, table: Table) -> list[Candidate]:
        """The candidates whose first layer is in the tensor of this name."""
        leaf, target = view.leaf, table.tensors[name]
        statistics = (
            self.models.torch.is_statistic(name),
            torch_key(leaf.key) in STATISTICS.values(),
        )
        if all(statistics) and torch_key(leaf.key) != torch_key(name):
            return []
        if any(statistics):
            cost += _OTHER_ROLE if not all(statistics) and (leaf.role or target.role) else 0
        elif leaf.role and target.role and leaf.role != target.role:
            cost += _OTHER_ROLE
        ours, theirs = set(words(view.names[0])), set(words(name))
        cost += _SAME_WORDS * len(ours & theirs) / max(len(ours | theirs), 1)
        return [Candidate(view.index, x, cost + own) for own, x in self._fits(view, name, table)]

    def _fits(self, view: View, name: str, table: Table) -> Iterator[tuple[float, Placement]]:
        leaf, target, scanned = view.leaf, table.tensors[name], view.index in self.scanned
        if ("float" in leaf.dtype) != ("float" in target.dtype):
            return
        kernel = _kernel_of(view, table)

        def starts(rows: int, length: int) -> list[int]:
            """A few parts from either end, or beside a part that is known."""
            known = filter(None, table.taken.get(name, ()))
            beside = (x for part in known for x in (part.stop, part.start - rows))
            return sorted({*range(0, 6 * rows, rows), length - rows, length - 2 * rows, *beside})

        for stack_axes, shape in stackings(view).items():
            if math.prod(leaf.shape) > math.prod(shape) * target.size:
                continue
            if 1 in shape and not (scanned or view.stack_axes):
                continue  # It says no more than merging that axis does.
            declared = declared_axes(view, stack_axes, name, self.models.hints)
            usual = view.stack_axes or bool(stack_axes) == scanned
            stacking = (0 if usual else _OTHER_STACKING) + PART * sum(stack_axes)
            for rank, targets in enumerate(self._series(name, shape, scanned)):
                for cost, x in fits(leaf, stack_axes, targets, target, declared, starts):
                    x = as_declared(x, view, self.models.block_of[view.index], self.models.hints)
                    x = x.ordered_as(kernel) if kernel else x
                    if _is_its_gate(view, x) is False:
                        continue
                    # In an unusual orientation, a kernel would fit inside too many tensors.
                    if table.is_free(x) and not (leaf.is_kernel and cost > OTHER_AXES):
                        yield stacking + _OTHER_STRIDE * rank + cost * (cost > FORCED_AXES), x

    def _series(self, first: str, shape: tuple[int, ...], scanned: bool) -> list[tuple[str, ...]]:
        """The runs of tensors from `first` on whose names count up as a stack's layers do."""
        tensors, parts = self.models.torch.tensors, re.split(r"(\d+)", first)
        if not 1 < math.prod(shape) <= len(tensors):
            return [(first,)] if math.prod(shape) == 1 else []
        # A loop is over the outermost number, and a batch of experts over the innermost.
        # The number in `ln_1` or `fc2` is less likely to be counted than that in `layers.1`.
        positions = sorted(
            range(1, len(parts), 2)[:: 1 if scanned else -1],
            key=lambda position: parts[position - 1][-1:] not in ("", "."),
        )

        def run(counted: Sequence[int], lengths: Sequence[int], stride: int) -> tuple[str, ...]:
            names = []
            for steps in itertools.product(*map(range, lengths)):
                name = list(parts)
                for position, step in zip(counted, steps, strict=True):
                    name[position] = str(int(parts[position]) + step * stride)
                tensor = tensors.get("".join(name))
                if tensor is None or tensor.shape != tensors[first].shape:
                    return ()
                names.append(tensor.name)
            return tuple(names)

        grids = map(sorted, itertools.combinations(positions, len(shape))) if len(shape) > 1 else ()
        found = [names for counted in grids if (names := run(counted, shape, 1))]
        for position in positions:
            strides = range(1, _LONGEST_STRIDE + 1)
            runs = [names for s in strides if (names := run([position], [math.prod(shape)], s))]
            self.could_interleave = self.could_interleave or len(runs) > 1
            found += runs[::-1] if self.interleaved else runs
        # One leaf may also stack modules that follow each other, such as q, k and v.
        siblings = self._siblings[_without_its_module(first), tensors[first].shape]
        following = tuple(siblings[siblings.index(first) :][: shape[0]])
        if not scanned and shape == (len(following),) and following not in found:
            found.append(following)
        return found

    @functools.cached_property
    def _siblings(self) -> dict[tuple[object, ...], list[str]]:
        """The tensors of one shape whose names differ only in that of their own module."""
        found: dict[tuple[object, ...], list[str]] = {}
        for name, tensor in self.models.torch.tensors.items():
            found.setdefault((_without_its_module(name), tensor.shape), []).append(name)
        return found


def _without_its_module(name: str) -> tuple[str, ...]:
    parts = name.split(".")
    return (*parts[:-2], parts[-1])


def _kernel_of(view: View, table: Table) -> Placement | None:
    """For a bias, the place of the kernel in its module, or else the place that was chosen last."""
    if view.leaf.role != "bias":
        return None
    recent = list(itertools.islice(reversed(table.chosen), _MOST_TRIED_AT_ONCE))
    siblings = [i for i in recent if table.views[i].leaf.path[:-1] == view.leaf.path[:-1]]
    return next((table.chosen[index] for index in (*siblings, *recent)), None)


def _is_its_gate(view: View, placement: Placement) -> bool | None:
    """For a leaf of one of Flax's recurrent cells, whether torch keeps that gate in this place.

    torch computes all gates at once, so no activation of its shows a single gate's weights.
    """
    ours = _FLAX_GATE.fullmatch("".join(view.leaf.path[-2:-1]))
    theirs = _TORCH_GATES.fullmatch(torch_key(placement.targets[0]))
    if not ours or not theirs:
        return None
    part = placement.part
    position = part.start // (part.stop - part.start) if part else None
    is_in_place = position is None or position == _GATE_POSITIONS.get(ours[2])
    return (
        is_in_place and ours[1] == theirs[2] and (view.leaf.key == "bias") == (theirs[1] == "bias")
    )


def _in_any_layer(placement: Placement | None) -> object:
    return placement and (
        fold(placement.targets[0]),
        placement.merges,
        placement.part,
        placement.reorders,
    )


class _Choice(NamedTuple):
    step: int
    taken: Candidate
    candidates: Sequence[Candidate]

    def alternatives(self) -> Iterator[tuple[float, "_Choice"]]:
        """The other candidates, each with how much more it costs."""
        for other in self.candidates:
            if other is not self.taken:
                yield max(other.cost - self.taken.cost, 0), self._replace(taken=other)


@dataclass
class _Search:
    """A run of the JAX model that chooses a place for each leaf, and can go back to any choice."""

    run: JaxRun
    scorer: _Scorer
    table: Table
    overwrites: bool
    _choices: list[_Choice] = field(default_factory=list)
    _planned: Sequence[_Choice] = ()
    _next_step: int = 0
    _allowed: float = _NOISE
    """The widest gap at which two activations count as the same."""
    _stages: dict[int, int] = field(default_factory=dict)
    """For each value, the stage of torch's computation that it seems to be at."""
    _gaps: dict[int, float] = field(default_factory=dict)
    """For the step of each layer so far, the gap at its input."""

    def find(self) -> SearchResult:
        program, failures, trials, misses = self.run.program, 0, _MOST_TRIALS, 0
        upstreams: list[int] = []
        for number, step in enumerate(program.steps):
            is_last = step is program.steps[-1]
            if not step.is_layer or not (step.inputs or is_last):
                continue
            upstream = functools.reduce(int.__or__, (program.upstream[x] for x in step.inputs), 0)
            if self._gap_at(number) > self._allowed and failures < _MOST_FAILURES:
                # A wrong choice seldom leaves a narrow gap, and a loss says little about one.
                is_loss = is_last and self.run.recording.is_loss
                is_telling = self._gap_at(number) > _SLIGHT and not is_loss
                self._repair(number, upstream, upstreams, trials if is_telling else _FEWEST_TRIALS)
                if self._gap_at(number) > min(self._allowed, _WIDE):
                    failures, trials = failures + 1, max(trials // 2, _FEWEST_TRIALS)
            if self._gap_at(number) > _WIDE and not is_last:
                misses += 1
                if self.overwrites:
                    self._overwrite(number)
            self._gaps[number] = gap = self._gap_at(number)
            upstreams.append(upstream)
            failures = 0 if gap <= _NOISE else failures
            if gap < _UNRELATED:
                self._allowed = min(max(self._allowed, _GROWTH * gap), _UNRELATED)
        places, run = dict(self.table.chosen), self.run
        is_close = outputs_gap(run.outputs(), run.recording.outputs) < _UNRELATED
        return SearchResult(
            places, self._rivals() if is_close and not run.corrections else {}, misses
        )

    def _overwrite(self, number: int) -> None:
        """Give a layer the input of the tensor that it has, or that it is likely to get."""
        step = self.run.program.steps[number]
        leaf, value = step.weights[0], step.inputs[0]
        if placement := self.table.chosen.get(leaf):
            names = placement.targets
        else:
            candidates = self.scorer.candidates(leaf, {self._stages[value]}, self.table)
            likely = (x for x in candidates if x.cost < candidates[0].cost + _TIE / 2)
            names = tuple(x.placement.targets[0] for x in likely if x.placement)
        if found := self.run.counterpart(number, dict.fromkeys(names)):
            self.run.overwrite(value, found[0])
            self._stages[value] = self.run.recording.stage(self.run.nearest[value].upstream)

    def _rivals(self) -> Placements:
        """The other plausible places under which the outputs are the same.

        An example of zeros, or of one token, cannot tell everything apart. Of the layers that are
        alike, only the first is tried.
        """
        last, found = len(self.run.program.steps) - 1, Placements()
        original, chosen, outputs = list(self._choices), dict(self.table.chosen), self.run.outputs()
        values = self.run.leaf_values
        firsts: dict[tuple[str, ...], int] = {}
        for position, choice in enumerate(original):
            firsts.setdefault(self.scorer.place_in_layer(choice.taken.leaf), position)
        # From the end, so that the values before each choice are still those of the pairing.
        for position in sorted(firsts.values(), reverse=True):
            choice, leaf = original[position], original[position].taken.leaf
            close = [x for extra, x in choice.alternatives() if extra < _TIE and x.taken.placement]
            for other in close[:_MOST_RIVALS] if leaf in chosen else ():
                if leaf in found:
                    break
                self._follow([*original[:position], other])
                later = ((number, gap) for number, gap in self._gaps.items() if number > other.step)
                if any(self._gap_at(number) > max(2 * gap, _NOISE) for number, gap in later):
                    continue
                self._gap_at(last)
                is_same = gap_in_order(self.run.outputs(), outputs) < _NO_EFFECT
                if is_same and self.table.chosen.keys() == chosen.keys():
                    found |= {
                        i: x
                        for i, x in self.table.chosen.items() - chosen.items()
                        if not np.array_equal(values(i, x), values(i, chosen[i]))
                    }
        return found

    def _repair(self, number: int, upstream: int, earlier: list[int], trials: int) -> None:
        """Vary the choices that lead to a step's input until it agrees, or keep the closest.

        Args:
            number: The step.
            upstream: The leaves that its input was computed from, one bit for each.
            earlier: The same for the input of each layer before it.
            trials: The most variations to run.
        """
        original = best = list(self._choices)
        # To be kept without agreeing, a variation must be clearly closer than chance makes it.
        to_beat, order = min(self._gap_at(number) / 2, _UNRELATED), itertools.count()
        most_cost = sum(x.taken.cost for x in original) + _TIE / 2
        if self.overwrites:  # The models differ, so even the right choices leave a wide gap.
            to_beat = min(_RELATED * self._gap_at(number), _RELATED)
        recent = earlier[-int(_MOST_COST / _PER_LAYER_SINCE) :]
        ages = {x.taken.leaf: sum(bits >> x.taken.leaf & 1 for bits in recent) for x in original}
        queue: list[tuple[float, int, list[_Choice], int, _Choice]] = []

        def vary(cost: float, first: int) -> None:
            choices = list(self._choices)
            for position, choice in enumerate(choices[first:], first):
                leaf = choice.taken.leaf
                for extra, other in choice.alternatives() if upstream >> leaf & 1 else ():
                    total = cost + extra + _PER_CHANGE + _PER_LAYER_SINCE * ages[leaf]
                    # What a later layer's input has borne out is questioned only in a tie.
                    if total < _MOST_COST and (not ages[leaf] or extra < _TIE):
                        heapq.heappush(queue, (total, next(order), choices, position, other))

        vary(0.0, 0)
        leading = {leaf: age for leaf, age in ages.items() if upstream >> leaf & 1}
        if to_beat > _SLIGHT and (reordered := self._reordered(number, original, leading)):
            best, trials = reordered, 0
        for _ in range(trials):
            if not queue:
                break
            cost, _, choices, position, other = heapq.heappop(queue)
            self._follow([*choices[:position], other])
            gap = self._gap_at(number)
            # An unlikely choice may make up for a part of a true difference.
            is_likely = not self.overwrites or sum(x.taken.cost for x in self._choices) < most_cost
            if gap <= self._allowed or (gap < to_beat and is_likely):
                best, to_beat = list(self._choices), gap * (_RELATED if self.overwrites else 0.5)
            if gap <= self._allowed:
                break
            vary(cost, position + 1)
        self._follow(best)
        for (_, new, _), (_, old, _) in zip(best, original, strict=True):
            if new.placement != old.placement:
                place = self.scorer.place_in_layer(new.leaf)
                self.scorer.learned[place] = _in_any_layer(new.placement)

    def _reordered(
        self, number: int, choices: list[_Choice], ages: dict[int, int]
    ) -> list[_Choice]:
        """The choices under which a step's input agrees, if one kernel's outputs are reordered.

        That is the only kernel since the last layer's input. If it is a convolution's, it is the
        one before, whose outputs were reshaped into a feature map. `ages` has the leaves that lead
        to the step, each with the number of layers since it was used.
        """
        views = self.table.views
        aged: dict[int, list[int]] = {0: [], 1: []}
        for position, (_, (leaf, placement, *_), _) in enumerate(choices):
            if placement and views[leaf].leaf.is_kernel and ages.get(leaf) in aged:
                aged[ages[leaf]].append(position)
        placed = [choices[position].taken.placement for position in aged[0]]
        positions = aged[1] if any(x and len(x.merges) > 2 for x in placed) else aged[0]
        if len(positions) != 1:
            return []
        choice = choices[positions[0]]
        usual, view = choice.taken.placement, views[choice.taken.leaf]
        ways = with_outputs_reordered(usual, view.leaf) if usual and not view.declared else ()
        for placement in itertools.islice(ways, _MOST_RARE):
            other = choice._replace(taken=choice.taken._replace(placement=placement))
            self._follow([*choices[: positions[0]], other])
            if self._gap_at(number) <= self._allowed:
                return list(self._choices)
        return []

    def _follow(self, planned: Sequence[_Choice]) -> None:
        """Go back to the first choice that the plan changes. After the plan, the cheapest win."""
        pairs = zip(planned, self._choices, strict=False)
        self._next_step = next((new.step for new, old in pairs if new is not old), self._next_step)
        kept = [choice for choice in self._choices if choice.step < self._next_step]
        self._planned, self._choices = planned, []
        self.table = Table(self.table.views, self.table.tensors)
        for choice in kept:
            self._make(choice)

    def _make(self, choice: _Choice) -> None:
        self._choices.append(choice)
        if choice.taken.placement:
            self.table.take(choice.taken.leaf, choice.taken.placement)

    def _gap_at(self, number: int) -> float:
        """Go on to a step, and compare its input with torch's activations, or its outputs."""
        run, steps = self.run, self.run.program.steps
        is_last = number == len(steps) - 1
        while self._next_step < number + is_last:
            self._take(self._next_step)
            self._next_step += 1
        if not is_last:
            return max(run.nearest.get(value, NONE_NEAR).gap for value in steps[number].inputs)
        ours, theirs = run.outputs(), run.recording.outputs
        gap = outputs_gap(ours, theirs)
        if run.recording.is_loss and gap > _NO_CHANCE:
            return math.inf
        return min(gap_in_order(ours, theirs), gap + _OTHER_ORDER) if len(ours) > 1 else gap

    def _take(self, number: int) -> None:
        run, step = self.run, self.run.program.steps[number]
        start = stage = max((self._stages.get(value, 0) for value in step.inputs), default=0)
        for leaf in step.leaves:
            if len(self._choices) < len(self._planned):
                choice = self._planned[len(self._choices)]
            else:
                stages = {start, stage} if step.inputs else self._recent_stages(number)
                # Biases that are concatenated belong to kernels from as many stages.
                kernel = _kernel_of(self.table.views[leaf], self.table) if step.leaves[1:] else None
                if step.inputs and (use := self._use(Candidate(leaf, kernel))):
                    stages = {use.stage}
                candidates = self.scorer.candidates(leaf, stages, self.table)
                if leaf == step.leaves[-1]:
                    candidates = self._tried(step, candidates, stages)
                choice = _Choice(number, candidates[0], candidates)
            self._make(choice)
            run.set_leaf(leaf, choice.taken.placement)
            if use := self._use(choice.taken):
                stage = max(stage, use.stage)
        run.take(step)
        for value in step.outputs:
            gap, upstream = run.nearest.get(value, NONE_NEAR)
            self._stages[value] = run.recording.stage(upstream) if gap <= self._allowed else stage

    def _tried(self, step: Step, candidates: list[Candidate], stages: set[int]) -> list[Candidate]:
        """Run the likeliest, and lower the cost of those that give one of torch's activations."""
        best, leaf = math.inf, step.leaves[-1]
        for rank, x in enumerate(candidates[:_MOST_TRIED_AT_ONCE]):
            if x.cost < best + _TIE and self._reproduces(step, x):
                candidates[rank] = x._replace(cost=x.cost + _REPRODUCES_AN_ACTIVATION)
                best = min(best, x.cost)
        gaps = (self.run.nearest.get(value, NONE_NEAR).gap for value in step.inputs)
        if best == math.inf and step.is_layer and max(gaps, default=0) <= self._allowed:
            rare = self.scorer.rare_candidates(leaf, stages, self.table)
            candidates += [
                x._replace(cost=x.cost + _REPRODUCES_AN_ACTIVATION)
                for x in itertools.islice(rare, _MOST_RARE)
                if self._reproduces(step, x)
            ]
        return ranked(candidates)

    def _reproduces(self, step: Step, candidate: Candidate) -> bool:
        if not (use := self._use(candidate)):
            return False
        self.run.set_leaf(candidate.leaf, candidate.placement)
        self.run.take(step)
        found = [self.run.nearest.get(value, NONE_NEAR) for value in step.outputs]
        if step.is_layer and candidate.placement:
            found.append(self._with_its_bias(step.outputs[0], candidate.placement))
        return any(gap <= self._allowed and upstream & use.bit for gap, upstream in found)

    def _with_its_bias(self, value: int, kernel: Placement) -> Nearest:
        """torch cuts the output of a fused layer into parts only after adding the bias."""
        name, tensors = re.sub("weight$", "bias", kernel.targets[0]), self.table.tensors
        if not kernel.part or name not in tensors or len(tensors[name].shape) != 1:
            return NONE_NEAR
        if tensors[name].size != tensors[kernel.targets[0]].shape[kernel.part.axis]:
            return NONE_NEAR
        bias = replace(kernel, part=kernel.part._replace(axis=0)).part_of(self.run.weights(name))
        product = np.asarray(self.run.read(value))
        return self.run.recording.nearest(product + np.resize(bias, product.shape))

    def _use(self, candidate: Candidate) -> Use | None:
        placement = candidate.placement
        return self.run.recording.uses.get(placement.targets[0]) if placement else None

    def _recent_stages(self, number: int) -> set[int]:
        """Weights that meet only each other, as a norm's scale and variance do, may be anywhere."""
        before = (self.run.program.steps[earlier] for earlier in reversed(range(number)))
        values = next((step.outputs for step in before if step.inputs), ())
        uses = (self._use(choice.taken) for choice in self._choices[-1:])
        return {0, *(use.stage for use in uses if use), *(self._stages[x] for x in values)}
