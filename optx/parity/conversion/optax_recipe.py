"""Read an Optax chain, as a black box, into a recipe.

Its trace tells how many steps must be read. The check's own probes and the shared fit then find
each tensor's history, which is written out and verified beside the chain.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import optx_torch
from optx.parity import private_jax
from optx.parity.adapters.optax_state import state_shapes
from optx.parity.adapters.user_code import in_float64_on_the_cpu
from optx.parity.arrays import Array
from optx.parity.checking import probes, proxies
from optx.parity.checking.check import check
from optx.parity.checking.comparison import Sides, update_tolerance
from optx.parity.checking.gradients import SHORT_RUN_STEPS
from optx.parity.checking.jax_side import JaxSide
from optx.parity.checking.observing import ShortRuns, WholeRun, fitting_order
from optx.parity.checking.proxies import Equivalence, Inputs, Shapes
from optx.parity.checking.space import HeldRun, Representatives, Side, Space
from optx.parity.checking.trial import find_micro_steps
from optx.parity.conversion.recipe_writing import (
    History,
    Spellings,
    groups_of,
    selector_for,
    verified,
    with_selectors,
)
from optx.parity.identify.candidates import OtherAdam, has_rate_inside, is_offered, title
from optx.parity.identify.replay import DECAY, GAIN, Fit, Observed, traits
from optx.parity.identify.schedules import PRECISION
from optx.parity.identify.search import Fitter, follow_run
from optx.parity.pairing.matching import pair
from optx.parity.report import Report
from optx.parity.tracing import Graph, flatten, trace
from optx.progress import Progress, progress_bar
from optx.spec import checks
from optx.spec.algorithms import SGD, Frozen, Muon
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx.spec.layout.blocks import resolve
from optx.spec.recipe import Group, Recipe, curves_of
from optx.spec.schedule import External, Schedule
from optx.spec.tensors import Tensor, is_half
from optx.transforms.engine import Engine, recipes_in
from optx.transforms.trees import describe

Histories = Mapping[str, History]

_PROPORTIONAL = 1e-9
_LONGER_BY = 5
"""How much longer the axes of a second set of proxy shapes are."""
_SAME_RATE = 1e-4
_OPTIONS = ("skip_nonfinite", "stochastic_rounding")
_NEEDS_LENGTH = "the chain may follow a schedule, which has no end of its own: pass total_steps"


@checks.checked_keywords
def recipe_from_optax(
    params: Any, tx: Any, *, layout: Layout | None = None, total_steps: int | None = None
) -> Recipe:
    """Read the recipe that an Optax chain carries out, so that torch can run it.

    What `optx.build` made gives its own recipe back. Any other chain is a black box: the
    registered algorithms are fitted to its updates, which gives the groups, the decay's mask, the
    clipping and every setting at every step. Numbers are rounded to the short decimals that people
    write, and curves get their names. The answer is verified with `check`, and comes with a
    warning if that is inconclusive. What a recipe cannot express is refused, never approximated.

    Args:
        params: The Flax parameters, or their `jax.eval_shape`.
        tx: The Optax transformation.
        layout: How the tree maps to torch's tensors, as `match` finds it.
        total_steps: The run's length. It may be left out if the chain has no schedules, or only
            those of `optx.schedules`.

    Raises:
        OptxError: If no recipe makes the chain's updates, or if the run's length is needed. It
            names the tensors and what they get.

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
    engine = getattr(tx.update, "__self__", None)
    if isinstance(engine, Engine) and _is_from_build(engine):
        return engine.recipe
    model, params = _torch_twin(tensors), jax.eval_shape(lambda tree: tree, params)
    options = _options(tx, params)
    if (length := total or steps_that_change(tx, params)) is None:
        raise OptxError(_NEEDS_LENGTH)
    steps = length or SHORT_RUN_STEPS
    inputs = Inputs(model, _plain_sgd, params, tx, pair(model, params, layout), steps, None)
    with progress_bar() as progress:
        with in_float64_on_the_cpu():
            recipe = _write(inputs, _read(inputs, progress), options)
        if not length and not all(curve.is_constant for curve in curves_of(recipe)):
            raise OptxError(_NEEDS_LENGTH)  # A power of the count that is no bias correction.

        def compare(recipe: Recipe) -> Report:
            make = functools.partial(optx_torch.build, recipe)
            return check(
                model, make, params, tx, layout=layout, total_steps=steps, progress=progress
            )

        recipe = verified(
            (replace(recipe, kahan=kahan) for kahan in _compensations(tx, params, recipe)),
            compare,
            "the chain does something that a recipe cannot express. With the nearest one in torch",
        )
    if recipe.notes:
        warnings.warn("; ".join(recipe.notes), stacklevel=3)
    return recipe


_POWERS = ("pow", "_by_squaring")
"""Optax's bias correction, and ours."""
_COUNTING = ("add", "sub", "select_n", "convert_element_type", "broadcast_in_dim", "copy")
_ARITHMETIC = (*_COUNTING, "mul", "div", "neg", "sqrt")
_LOOKUPS = ("gather", "dynamic_slice")
_SATURATION = np.iinfo(np.int32).max
"""Optax compares its counters with this, to keep them from overflowing."""


def _is_from_build(engine: Engine) -> bool:
    """Whether its recipe is all that it does. That of an Optax-style function is not plain data."""
    return not engine.direction_only and not isinstance(engine.recipe.schedule, External)


def _options(tx: Any, params: Any) -> dict[str, bool]:
    """The options that no ordinary update shows, from the recipes of ours inside the chain."""
    state_shapes(tx, params)  # It reports an `init` that fails.
    found = recipes_in(tx, params)
    if any(recipe.ema is not None for recipe, _ in found):
        raise OptxError(
            "the chain keeps an average of the weights, which may not be those that its other "
            "links give: pass what optx.build returned, without the chain or the wrapper around it"
        )
    options = {name: True for name in _OPTIONS if any(getattr(x, name) for x, _ in found)}
    if options and any(leaves < len(jax.tree.leaves(params)) for _, leaves in found):
        raise OptxError(
            f"the chain has {listing(options)} for a part of the model, and a recipe has it for "
            "the whole or not at all: make the parts groups of one recipe"
        )
    return options


def steps_that_change(tx: Any, params: Any) -> int | None:
    """The number of steps after which a chain holds its settings, or `None` if that is unknown.

    It is 0 if the counters feed only powers, such as a bias correction. Those are smooth, so one
    that is a schedule shows in the first steps. `optx.schedules` look their values up in a table,
    whose length counts. Any other use of a counter may hide a change at any step.

    Args:
        tx: The Optax transformation.
        params: The `jax.eval_shape` of the parameters.
    """
    try:
        jaxpr, _ = trace(tx.update, params, jax.eval_shape(tx.init, params), params)
    except Exception:  # It branches on values, which may be its count.
        return None
    graph, length = flatten(jaxpr, whole_calls=("clip", *_POWERS)), 0
    leaves = len(jax.tree.leaves(params))
    from_data = _floats_from(graph, {*graph.inputs[:leaves], *graph.inputs[-leaves:]})
    state = list(zip(graph.inputs[leaves:-leaves], graph.outputs[leaves:], strict=False))
    from_data = _floats_from(graph, from_data | {old for old, new in state if new in from_data})
    # A "counter" is state that changes by itself. From it follow a "count" that is shifted or
    # converted, a "power" that has not yet met the gradients, and an "index" into a table.
    kinds = {old: "counter" for old, new in state if new != old and new not in from_data}
    for node in graph.nodes:
        if not (given := {kinds[value] for value in node.inputs if value in kinds}):
            continue
        name = private_jax.called_name(node.params) if node.name in private_jax.CALLS else node.name
        result, limit = node.outputs[0], graph.constants.get(node.inputs[-1])
        if (given == {"power"} and result in from_data) or (
            given == {"index"} and name in _LOOKUPS
        ):
            continue
        if name in _POWERS or (given == {"power"} and name in _ARITHMETIC):
            kinds[result] = "power"
        elif given == {"counter"} and name == "clip" and limit is not None:
            kinds[result], length = "index", max(length, int(limit) + 1 if limit else 0)
        elif given == {"index"} and not _is_float(graph, result):
            kinds[result] = "index"
        elif given <= {"counter", "count"} and name in _COUNTING:
            kinds[result] = "count"
        elif name != "lt" or limit is None or np.any(limit < _SATURATION):
            return None
    return length


def _floats_from(graph: Graph, inputs: set[int]) -> set[int]:
    """These inputs, and the floats that are computed from them. A choice by them is not."""
    found = set(inputs)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if _is_float(graph, value))
    return found


def _is_float(graph: Graph, value: int) -> bool:
    return bool(jnp.issubdtype(graph.types[value].dtype, jnp.floating))


def _compensations(tx: Any, params: Any, recipe: Recipe) -> Sequence[bool | None]:
    """The values that `kahan` may have, the likelier first: compensation takes state of its own."""
    if recipe.stochastic_rounding or not any(
        is_half(str(x.dtype)) for x in jax.tree.leaves(params)
    ):
        return [None]

    def widened(p: Any) -> Any:
        return jax.ShapeDtypeStruct(p.shape, jnp.float32) if is_half(str(p.dtype)) else p

    own, wide = (
        sum(x.size for x in jax.tree.leaves(jax.eval_shape(tx.init, tree)))
        for tree in (params, jax.tree.map(widened, params))
    )
    return [own > wide, own <= wide]


_MODULE_NAMES = {
    "convolution": "Convolution",
    "inputs first": "Conv1D",
    "kernel": "Linear",
    "embedding": "Embedding",
    "scale": "LayerNorm",
}
_MODULES = {key: type(name, (nn.Module,), {}) for key, name in _MODULE_NAMES.items()}
"""By a weight's form or role, an empty module. The name of its class is what tells those."""


def _torch_twin(tensors: Iterable[Tensor]) -> nn.Module:
    """A torch model without weights that holds these tensors, to verify a recipe on."""
    by_path = {tuple(tensor.name.split(".")): tensor for tensor in tensors}

    @functools.cache
    def module_at(path: tuple[str, ...]) -> nn.Module:
        weight = by_path.get((*path, "weight"))
        kind = weight and (_MODULES.get(weight.form) or _MODULES.get(weight.role or ""))
        module: nn.Module = (kind or nn.Module)()
        if path:  # Past torch's own checks, since Flax allows names such as `train` and `type`.
            module_at(path[:-1])._modules[path[-1]] = module
        return module

    for path, tensor in by_path.items():
        dtype = getattr(torch, tensor.dtype) if tensor.trainable else None
        empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
        module_at(path[:-1])._parameters[path[-1]] = nn.Parameter(empty, tensor.trainable)
    return module_at(())


def _plain_sgd(model: torch.nn.Module) -> torch.optim.Optimizer:
    """The check chooses its shapes for two sides. This one sets it no limits."""
    return torch.optim.SGD(model.parameters(), lr=1.0)


@dataclass(frozen=True)
class _Measurement:
    """What a chain does in one choice of shapes.

    Attributes:
        side: The chain.
        clipping: How it clips.
        by_factor: For each of Muon's factors, the histories that give its updates.
    """

    side: JaxSide
    clipping: probes.Clipping
    by_factor: list[Histories]


def _read(inputs: Inputs, progress: Progress) -> _Measurement:
    """Measure the chain on proxy shapes where they can be trusted, and else on the real ones."""
    shapes = proxies.choose_shapes(inputs, progress)
    if shapes.equivalence is not Equivalence.UNPROVEN:
        found = _measure(shapes.sides, inputs.steps, progress)
        if shapes.equivalence is Equivalence.SAME_FORMULAS:
            found = _at_any_size(found, inputs, shapes, progress)
        if found.by_factor:
            return found
    if not proxies.is_affordable(inputs):
        doubt = shapes.doubt or "its rate or its decay follows the tensors' sizes"
        raise OptxError(
            "the model is too large to run whole, and the chain cannot be read from smaller "
            f"shapes: {doubt}. Read it from a narrower model that gets the same treatment"
        )
    return _measure(proxies.real_shapes(inputs).sides, inputs.steps, progress)


def _at_any_size(
    found: _Measurement, inputs: Inputs, shapes: Shapes, progress: Progress
) -> _Measurement:
    """Keep the factors with which other proxy shapes give the same rates and decays."""
    shortest = min((n for size, n in shapes.lengths.items() if n < size), default=0)
    lengths = proxies.ordered_lengths(inputs.pairing, shortest + _LONGER_BY)
    sides = inputs.sides(inputs.proxy_space(lengths))
    steps = min(inputs.steps, max(x.start for x in found.by_factor[0].values()) + SHORT_RUN_STEPS)

    def agree(long: History, brief: History) -> bool:
        pairs = (long.rates, brief.rates), (long.settings[DECAY], brief.settings[DECAY])
        return all(np.allclose(a[:steps], b, rtol=_SAME_RATE, atol=0) for a, b in pairs)

    both = zip(found.by_factor, _measure(sides, steps, progress).by_factor, strict=True)
    kept = [first for first, second in both if all(agree(first[n], second[n]) for n in second)]
    return replace(found, by_factor=kept)


def _measure(sides: Sides, steps: int, progress: Progress) -> _Measurement:
    find_micro_steps(sides, sides.jax.space.everyone, steps)
    side, short = sides.jax, min(steps, SHORT_RUN_STEPS)
    progress("probing", 0.0)
    probed = probes.probe([side], side.space.everyone, short)
    (moving,), (clipping,), (matrices,) = probed.moving, probed.clipping, probed.orthogonalized
    if not moving:
        raise OptxError(f"the chain moves no parameter in {short} steps: is the rate 0?")
    if clipping.on_updates:
        raise OptxError(
            "a recipe cannot express this chain: it scales each tensor's update by something "
            "of the others, as clipping or normalising the updates does"
        )
    # The tensor that the probe gave its large gradient is always out of reach.
    if clipping.limit and len(apart := sorted(moving - clipping.affected)) > 1:
        raise OptxError(
            "a recipe clips once, by the norm of all gradients, but this chain's clipping does not "
            f"take {listing(apart, 3)} together"
        )
    histories = _histories(side, steps, probed.scales.unclipped, matrices, progress)
    by_factor = [_with_muons_factor(histories, side.space, x) for x in ADJUSTMENTS]
    return _Measurement(side, clipping, by_factor)


class _Delayed(Side):
    """The side from a later step on. Until then every gradient is 0."""

    def __init__(self, side: JaxSide, start: int) -> None:
        self.label, self.space, self._side, self._start = side.label, side.space, side, start

    def hold(self, tensors: Representatives, values: Array) -> HeldRun:
        run, chunk = self._side.hold(tensors, values), self._side.stepper(tensors).chunk
        for first in range(0, self._start, chunk):
            run.advance(np.zeros((min(chunk, self._start - first), len(values))))
        return run


def _histories(
    side: JaxSide, steps: int, norm: float, matrices: set[str], progress: Progress
) -> Histories:
    """Fit the whole run. Tensors that never move are left out.

    Args:
        side: The chain.
        steps: The run's length.
        norm: A global norm at which the chain does not clip.
        matrices: The tensors that it orthogonalises in its first steps.
        progress: Is told of each stage.
    """

    @functools.cache
    def steps_from(start: int) -> ShortRuns:
        delayed, count = _Delayed(side, start), min(SHORT_RUN_STEPS, steps - start)
        own = (
            probes.orthogonalized(delayed, side.space.everyone, norm, count) if start else matrices
        )
        return ShortRuns(delayed, count, norm, update_tolerance(side.precision), own)

    space, tensors = side.space, Representatives.by(side.space, lambda _: None)
    run = WholeRun(tensors, steps, norm, matrices)
    first_moves, sums = _first_moves_and_sums(side, run, progress)
    fitter, earlier = Fitter(), list[Fit]()
    found: dict[str, History] = {}
    problems: dict[str, list[str]] = {}
    # First one tensor stands for all whose updates are multiples of its own. Where that is more
    # than another rate, the others get a second round.
    for any_multiple in (True, False):
        pending = fitting_order(space, first_moves.keys() - found.keys())
        if not (members := _alike(pending, tensors.of, sums, any_multiple)):
            break
        stage = functools.partial(progress, f"running {steps:,} steps")
        seen = run.observe(side, list(members), steps_from(0).tolerance, stage)
        for done, (leader, multiples) in enumerate(members.items()):
            progress("fitting", done / len(members))
            starts = _possible_starts(leader, first_moves[leader], steps_from)
            start, fit = _fit(list(multiples), starts, seen[leader], fitter, earlier)
            earlier.append(fit)
            is_proportional = traits(fit.algorithm, space.shape(leader)).proportional[True]
            history = functools.cache(functools.partial(_history, fit, start))
            for name, multiple in multiples.items():
                if is_proportional or abs(multiple - 1) <= _PROPORTIONAL:
                    found[name] = history(float(f"{multiple:.12g}"))
                    if problem := _problem(replace(fit, rates=fit.rates * multiple)):
                        problems.setdefault(problem, []).append(name)
    if problems:
        sentences = (f"it gives {listing(names, 3)} {what}" for what, names in problems.items())
        raise OptxError(f"a recipe cannot express this chain: {'; '.join(sentences)}")
    return {name: found[name] for name in space.slices if name in found}


def _first_moves_and_sums(
    side: JaxSide, run: WholeRun, progress: Progress
) -> tuple[dict[str, int], dict[str, Array]]:
    """The step at which each tensor first moves, and a random sum of all its updates."""
    places, chunks = run.updates(side, functools.partial(progress, "finding the groups"))
    rng, width = np.random.default_rng(12), max(where.stop for where in places.values())
    starts, sums = np.full(width, run.steps), np.zeros(width)
    for first, updates in chunks:
        if not (finite := np.isfinite(updates).all(axis=1)).all():
            step = first + int(np.argmin(finite))
            raise OptxError(f"the chain gives NaN or infinity at step {step:,}")
        sums += rng.normal(size=len(updates)) @ updates
        moves = updates != 0
        starts = np.minimum(starts, np.where(moves.any(0), first + moves.argmax(0), run.steps))
    firsts = {name: int(starts[where].min()) for name, where in places.items()}
    moving = {name: step for name, step in firsts.items() if step < run.steps}
    return moving, {name: sums[places[name]] for name in moving}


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


def _possible_starts(
    name: str, first_move: int, steps_from: Callable[[int], ShortRuns]
) -> Iterator[tuple[int, Observed]]:
    """Until it moves, a tensor may be frozen or have the rate 0. Its state tells which."""
    if first_move <= 1:
        yield 0, steps_from(0).observe(name)
    if first_move:
        # Its own warm-up may start from 0.
        for start in (step for step in (first_move, first_move - 1) if step):
            yield start, steps_from(start).observe(name)
    if first_move > 1:
        yield 0, replace(steps_from(first_move).observe(name), count=first_move)


def _fit(
    names: Sequence[str],
    starts: Iterable[tuple[int, Observed]],
    run: Observed,
    fitter: Fitter,
    earlier: Sequence[Fit],
) -> tuple[int, Fit]:
    """The first start from which a fit of the first steps carries on to the end of the run."""
    reached = None
    for start, seen in starts:
        (first_steps,) = fitter.fit(usable := seen.usable())
        if first_steps and usable:
            rest = replace(run.starting_at(start), tolerance=usable.tolerance)
            fit = follow_run(first_steps, usable, rest, earlier)
            if start + fit.steps == run.steps:
                return start, fit
            reached = max(reached or 0, start + fit.steps)
    when = "" if reached is None else f" from step {reached:,} on"
    raise OptxError(
        f"no registered algorithm makes the chain's updates of {listing(names, 3)}{when}. "
        "Write its rule as an optx.Algorithm and register that, or leave out the part of the "
        "chain that optx does not offer"
    )


def _problem(fit: Fit) -> str | None:
    algorithm, name = fit.algorithm, title(fit.algorithm)
    if has_rate_inside(algorithm) and name == "SGD":
        return "SGD with the learning rate inside the velocity"
    if isinstance(algorithm, OtherAdam) and name == "Adam":
        name += (
            " with another ε"
            if algorithm.eps_root or algorithm.raw_eps
            else " with another Nesterov momentum"
        )
    if not is_offered(algorithm):
        return f"{name}, which is not a registered algorithm"
    if (scaled := np.flatnonzero(fit.settings[GAIN] != 1)).size:
        return f"gradients that are scaled at step {scaled[0]:,}"
    if fit.shrinks.any():
        return f"a decay at step {np.argmax(fit.shrinks != 0):,}, where the learning rate is 0"
    for what, values in (("learning rate", fit.rates), ("decay", fit.settings[DECAY])):
        if values.min() < -_precision(fit) * np.abs(values).max():
            return f"a negative {what}"
    return None


def _precision(fit: Fit) -> float:
    return max(PRECISION, 3 * fit.noise)


def _history(fit: Fit, start: int, multiple: float) -> History:
    """`fit` begins at step `start`, before which the values do not matter."""
    whole = functools.partial(np.pad, pad_width=(start, 0), mode="edge")
    settings = {name: whole(x) for name, x in fit.settings.items() if name != GAIN}
    rates = whole(fit.rates * multiple)
    return History(fit.algorithm, rates, settings, start, fit.cautious, _precision(fit))


def _with_muons_factor(histories: Histories, space: Space, adjust_lr: str) -> Histories:
    """The same updates, with this factor for Muon and the rest in the rate."""

    @functools.cache
    def adjusted(history: History, *shape_and_form: Any) -> History:
        if not isinstance(muon := history.algorithm, Muon):
            return history
        other = replace(muon, adjust_lr=adjust_lr)
        ratio = muon._factor_for(*shape_and_form) / other._factor_for(*shape_and_form)
        settings = {**history.settings, DECAY: history.settings[DECAY] / ratio}
        return replace(history, algorithm=other, rates=history.rates * ratio, settings=settings)

    return {n: adjusted(own, space.shape(n), space.form(n)) for n, own in histories.items()}


def _write(inputs: Inputs, found: _Measurement, options: Mapping[str, Any]) -> Recipe:
    def distinct_peaks(histories: Histories) -> int:
        return len({f"{own.rates.max():.4g}" for own in histories.values()})

    schedule, groups = groups_of(min(found.by_factor, key=distinct_peaks))
    spellings = {
        tensor.name: [tensor, inputs.pairing.tensors[tensor.name]]
        for block in inputs.pairing.blocks
        for tensor in block.tensors
        if tensor.trainable
    }
    # At the rate 0 a tensor stays, and its gradient still counts in the norm.
    still = Group(SGD(), lr_scale=0.0) if found.clipping.counts_frozen else Group(Frozen())
    recipe = _assemble(schedule, {name: groups.get(name, still) for name in spellings}, spellings)
    if bound := found.clipping.limit:
        limit, added = probes.written_limit(bound)
        recipe = replace(recipe, clip_norm=limit, clip_eps=added)
    recipe = replace(recipe, **options)
    return replace(recipe, notes=list(_notes(found.side, inputs.steps, recipe.skip_nonfinite)))


def _assemble(schedule: Schedule, groups: Mapping[str, Group], spellings: Spellings) -> Recipe:
    """Merge groups that differ only in having a decay, which Optax too says with a mask."""
    decayed = {name for name, group in groups.items() if group.weight_decay}
    with_decay = {_without_decay(groups[name]): groups[name] for name in sorted(decayed)}
    members: dict[Group, set[str]] = {}
    for name, group in groups.items():
        if name not in decayed:
            group = with_decay.get(_without_decay(group), _without_decay(group))
        members.setdefault(group, set()).add(name)
    masked = {name: spellings[name] for g in members if g.weight_decay for name in members[g]}
    # The rest goes to the last group, which had best be one that takes any tensor.
    order = sorted(members, key=lambda group: (not group.algorithm.min_ndim, len(members[group])))
    ordered = with_selectors({group: members[group] for group in order}, spellings)
    return Recipe(ordered, schedule, decay=selector_for(decayed, masked))


def _without_decay(group: Group) -> Group:
    algorithm: Any = group.algorithm
    if hasattr(algorithm, "decay_by"):
        algorithm = replace(algorithm, decay_by=type(algorithm).decay_by)
    return replace(group, algorithm=algorithm, weight_decay=0.0, cautious_decay=False)


def _notes(side: JaxSide, steps: int, skips: bool) -> Iterator[str]:
    """What the chain does that is no part of the recipe, which `skips` NaN or does not."""
    if side.micro_steps > 1:
        yield (
            f"the chain averages {side.micro_steps} micro-batches for each update, which the "
            "training loop must now do"
        )
    grads = np.full((min(steps, 2), side.space.size), np.nan)
    response = side.respond(grads, np.ones(side.space.size))
    if skips and response.any():
        raise OptxError(
            "the chain has skip_nonfinite, but another of its links still moves parameters at such "
            "a step, and a recipe skips the whole step or nothing: put all of it in one recipe"
        )
    if np.isfinite(response).all() and not skips:
        yield "the chain guards against gradients that are NaN, and the recipe does not"
