"""Read an Optax chain, as a black box, into a recipe."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

import optx_torch
from optx.parity.adapters.user_code import in_float64_on_the_cpu
from optx.parity.arrays import Array
from optx.parity.checking import probes, proxies
from optx.parity.checking.check import check
from optx.parity.checking.comparison import Sides, update_tolerance
from optx.parity.checking.gradients import OPENING_STEPS
from optx.parity.checking.jax_side import JaxSide, TracedChain
from optx.parity.checking.observing import Openings, WholeRun, fitting_order, written_limit
from optx.parity.checking.proxies import Likeness, Shapes, Subject, choose_shapes
from optx.parity.checking.space import Representatives
from optx.parity.checking.trial import find_micro_steps
from optx.parity.conversion.recipe_writing import (
    Training,
    Trainings,
    assemble,
    groups_of,
    refuse_what_recipes_lack,
    with_muons_factor,
)
from optx.parity.identify.replay import DECAY, Fit, Observed, traits
from optx.parity.identify.search import Fitter, follow_run
from optx.parity.pairing.matching import pair
from optx.progress import Progress, progress_bar
from optx.spec import checks
from optx.spec.algorithms import SGD, Frozen
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import resolve
from optx.spec.recipe import Group, Recipe, scheduled_settings
from optx.spec.tensors import Tensor
from optx.transforms.trees import describe

_PROPORTIONAL = 1e-9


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


_LONGER_BY = 5
"""How much longer the axes of a second set of stand-ins are."""
_SAME_RATE = 1e-4


@checks.checked_keywords
def recipe_from_optax(
    params: Any, tx: Any, *, layout: Layout | None = None, total_steps: int | None = None
) -> Recipe:
    """Read the recipe that an Optax chain carries out, so that torch can run it.

    The chain is a black box. The registered algorithms are fitted to its updates, which gives the
    groups, the decay's mask, the clipping and every setting at every step. Numbers are rounded to
    the short decimals that people write, and curves get their names. The answer is verified with
    `check`, and comes with a warning if that is inconclusive. What a recipe cannot express is
    refused, never approximated.

    Args:
        params: The Flax parameters, or their `jax.eval_shape`.
        tx: The Optax transformation.
        layout: How the tree maps to torch's tensors, as `match` finds it.
        total_steps: The run's length. A chain with a schedule needs it.

    Raises:
        OptxError: If no recipe makes the chain's updates. It names the tensors and what they get.

    Examples:
        >>> import optax
        >>> params = {"kernel": jax.numpy.ones((4, 8))}
        >>> print(recipe_from_optax(params, optax.lion(1e-4, b2=0.98)).groups[0].algorithm)
        Lion(b2=0.98)
    """
    total = None if total_steps is None else checks.integer("total_steps", total_steps, least=1)
    checks.transformation("tx", tx)
    layout = check_layout(layout)
    tensors = [tensor for block in resolve(describe(params), layout) for tensor in block.tensors]
    if complex_ones := [tensor.name for tensor in tensors if "complex" in tensor.dtype]:
        raise OptxError(
            f"a recipe cannot train complex parameters, such as {listing(complex_ones)}"
        )
    if not any(tensor.size and tensor.trainable for tensor in tensors):
        raise OptxError("params has no parameters")
    model, params = torch_twin(tensors), jax.eval_shape(lambda tree: tree, params)
    subject = Subject(model, _plain_sgd, params, tx, pair(model, params, layout), total, None)
    with progress_bar() as progress:
        with in_float64_on_the_cpu():
            recipe = _read(subject, progress)
        make_optimizer = functools.partial(optx_torch.build, recipe)
        report = check(
            model, make_optimizer, params, tx, layout=layout, total_steps=total, progress=progress
        )
    if report.findings:
        raise OptxError(
            "the chain does something that a recipe cannot express. With the nearest recipe in "
            f"torch, {report}"
        )
    if not report.ok:
        warnings.warn(f"the recipe was read, but not verified:\n{report}", stacklevel=3)
    if recipe.notes:
        warnings.warn("; ".join(recipe.notes), stacklevel=3)
    return recipe


def _plain_sgd(model: torch.nn.Module) -> torch.optim.Optimizer:
    """The check chooses its shapes for two sides. This one sets it no limits."""
    return torch.optim.SGD(model.parameters(), lr=1.0)


def _measure(sides: Sides, steps: int, progress: Progress) -> tuple[Measurement, list[Trainings]]:
    """The trainings are listed with each of Muon's factors."""
    find_micro_steps(sides, steps)
    measurement = Measurement(sides[1], steps, progress)
    trainings = measurement.trainings(steps)
    refuse_what_recipes_lack(trainings)
    return measurement, [with_muons_factor(trainings, sides[1].space, x) for x in ADJUSTMENTS]


def _read(subject: Subject, progress: Progress) -> Recipe:
    shapes = choose_shapes(subject, progress)
    if shapes.likeness is not Likeness.UNPROVEN:
        measurement, readings = _measure(shapes.sides, subject.steps, progress)
        if shapes.likeness is Likeness.SAME_FORMULAS:
            readings = list(_at_any_size(readings, subject, shapes, progress))
        if readings:
            return _write(subject, measurement, readings)
    if not proxies.is_affordable(subject):
        doubt = shapes.doubt or "its rate or its decay follows the tensors' sizes"
        raise OptxError(
            "the model is too large to run whole, and the chain cannot be read from small "
            f"stand-ins: {doubt}. Read it from a narrower model that gets the same treatment"
        )
    return _write(subject, *_measure(proxies.real_shapes(subject).sides, subject.steps, progress))


def _at_any_size(
    readings: list[Trainings], subject: Subject, stand_ins: Shapes, progress: Progress
) -> Iterator[Trainings]:
    """The readings that hold on other stand-ins too, and so do not rest on these ones' sizes."""
    shortest = min((n for size, n in stand_ins.lengths.items() if n < size), default=0)
    lengths = proxies.ordered_lengths(subject.pairing, shortest + _LONGER_BY)
    sides = subject.sides(subject.space(proxies.stand_in_leaves(subject.pairing, lengths)))
    steps = min(subject.steps, max(own.start for own in readings[0].values()) + OPENING_STEPS)
    for first, second in zip(readings, _measure(sides, steps, progress)[1], strict=True):
        if all(
            np.allclose(a[: len(b)], b, rtol=_SAME_RATE, atol=0)
            for name, own in second.items()
            for fit in [first[name].fit]
            for a, b in ((fit.rates, own.fit.rates), (fit.settings[DECAY], own.fit.settings[DECAY]))
        ):
            yield first


def _write(subject: Subject, measurement: Measurement, readings: list[Trainings]) -> Recipe:
    def plainness(trainings: Trainings) -> int:
        return len({f"{own.fit.rates.max():.4g}" for own in trainings.values()})

    schedule, groups = groups_of(min(readings, key=plainness))
    curves = [schedule, *(group.schedule for group in groups.values() if group.schedule)]
    if subject.total_steps is None and (
        any(curve.total_steps for curve in curves)
        or any(scheduled_settings(group) or group.start_step for group in groups.values())
    ):
        raise OptxError("the chain has a schedule, which has no end of its own: pass total_steps")
    # A rule must hold for the names and roles in both frameworks.
    tensors = [t for block in subject.pairing.blocks for t in block.tensors if t.trainable]
    tensors += [subject.pairing.tensors[tensor.name] for tensor in tensors]
    # At the rate 0 a tensor stays, and its gradient still counts in the norm.
    still = Group(SGD(), lr_scale=0.0) if measurement.clipping.counts_frozen else Group(Frozen())
    groups = {tensor.name: groups.get(tensor.name, still) for tensor in tensors}
    recipe = assemble(schedule, groups, tensors)
    if measurement.clip_norm:
        recipe = replace(recipe, clip_norm=measurement.clip_norm, clip_eps=measurement.clip_eps)
    return replace(recipe, notes=list(_notes(subject, measurement)))


def _notes(subject: Subject, measurement: Measurement) -> Iterator[str]:
    """What the chain does that is no part of a recipe."""
    side = measurement.side
    if side.micro_steps > 1:
        yield (
            f"the chain averages {side.micro_steps} micro-batches for each update, which the "
            "training loop must now do"
        )
    if measurement.skips_bad_gradients:
        yield "the chain guards against gradients that are NaN, and the recipe does not"
    if subject.total_steps is None and may_have_a_schedule(side.chain):
        yield (
            f"only {OPENING_STEPS} steps were read, and the chain may change after them: "
            "pass total_steps"
        )


_COUNTING = ("add", "sub", "convert_element_type", "select_n")
_SATURATION = np.iinfo(np.int32).max
"""Optax compares its counters with this, to keep them from overflowing."""


def may_have_a_schedule(chain: TracedChain | None) -> bool:
    """Whether a scalar of the state is used for more than counting, and for powers such as βᵗ."""
    if chain is None:
        return True
    graph, leaves = chain.update, len(chain.init.inputs)
    counters = {value for value in graph.inputs[leaves:-leaves] if not graph.types[value].shape}
    for node in graph.nodes:
        if counters.isdisjoint(node.inputs) or node.name == "pow":
            continue
        limit = graph.constants.get(node.inputs[-1], 0)
        if node.name in _COUNTING:
            counters.update(node.outputs)
        elif node.name != "lt" or np.any(limit < _SATURATION):
            return True
    return False


class _Linear(nn.Module):
    """The name of a module's class tells the role of its `weight`."""


class _Embedding(nn.Module):
    pass


class _LayerNorm(nn.Module):
    pass


class _Convolution(nn.Module):
    pass


class Conv1D(nn.Module):
    """GPT-2's name for a linear layer that stores its weight as (in, out)."""


_BY_FORM = {"convolution": _Convolution, "inputs first": Conv1D}
_MODULES = {"kernel": _Linear, "embedding": _Embedding, "scale": _LayerNorm}


def torch_twin(tensors: Iterable[Tensor]) -> nn.Module:
    by_path = {tuple(tensor.name.split(".")): tensor for tensor in tensors}

    def module_at(path: tuple[str, ...]) -> nn.Module:
        weight = by_path.get((*path, "weight"))
        if weight is None:
            return nn.Module()
        return (_BY_FORM.get(weight.form) or _MODULES.get(weight.role or "", nn.Module))()

    modules = {(): module_at(())}
    for (*path, key), tensor in by_path.items():
        parent: nn.Module = modules[()]
        for depth in range(1, len(path) + 1):
            own = tuple(path[:depth])
            # Past torch's own checks, since Flax allows names such as `train` and `type`.
            parent._modules[own[-1]] = modules.setdefault(own, module_at(own))  # type: ignore[arg-type]
            parent = modules[own]  # type: ignore[index]
        empty = torch.empty(tensor.shape, device="meta")
        parent._parameters[key] = nn.Parameter(empty, requires_grad=tensor.trainable)
    return modules[()]
