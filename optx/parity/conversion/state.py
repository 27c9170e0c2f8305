"""Carry a run's optimizer state from one framework to the other."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from optx.parity.adapters import optax_state
from optx.parity.adapters.optax_state import (
    Behaviour,
    Survey,
    fresh_leaves,
    fresh_shapes,
    is_counter,
    is_key,
)
from optx.parity.adapters.torch_optimizers import Moments, reference_adapter
from optx.parity.adapters.torch_schedulers import (
    moving,
    scheduler_steps,
    told_the_step,
    visiting,
    with_our_own,
)
from optx.parity.adapters.torch_state import (
    Member,
    common_count,
    in_other_form,
    members,
    optimizers_in,
    unread_arrays,
)
from optx.parity.arrays import (
    Array,
    device_of,
    from_leaves,
    placed_like,
    to_leaves,
    to_numpy,
    to_tensor,
)
from optx.parity.conversion import probe as verification
from optx.parity.conversion.placement import Place, Placement, placements
from optx.parity.conversion.probe import (
    JaxProbe,
    ProbeResult,
    probe_gradient,
    sampled,
    torch_probe,
    working_copy,
)
from optx.parity.conversion.weights import require_values
from optx.parity.pairing.matching import Pairing, pair
from optx.spec import checks
from optx.spec.algorithms.running import RESIDUE
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout
from optx.transforms import saved_trees

_TOLERANCE = 1e-3
"""For a float that follows from the step, such as a power of β that each update multiplies."""


def needs_count(survey: Survey, behaviour: Behaviour) -> bool:
    return bool(survey.counts) or any(i in behaviour.read for i in survey.others)


def set_counts(survey: Survey, behaviour: Behaviour, count: int) -> None:
    """Bring a fresh state's counters to where `count` updates would have left them."""
    values: dict[int, Any] = dict.fromkeys(survey.counts, count)
    if not survey.has_plain_counts:
        values = behaviour.counters_after(count)
    for position, value in values.items():
        like = survey.leaves[position]
        if not is_key(like):
            value = placed_like(np.asarray(to_numpy(value), jnp.result_type(like)), like)
        survey.leaves[position] = value


def read_count(survey: Survey, behaviour: Behaviour | None, step: int | None) -> int | None:
    """The number of updates that the state has seen, or `step` if nothing in it counts them."""
    if any(map(survey.number, survey.micro_steps)):
        raise OptxError(
            "MultiSteps holds gradients that it has not applied: convert right after an update"
        )
    counters = list(survey.counts)
    if behaviour and not survey.has_plain_counts:
        read = [i for i in survey.others if i in behaviour.read]
        counters += [i for i in read if is_counter(survey.leaves[i])]
        # A counter may start anywhere, and run up or down.
        start = behaviour.counters_after(0)
        guesses = {abs(survey.number(i) - int(start[i])) for i in counters}
        guesses |= set() if step is None else {step}
        found = {n for n in guesses if _agrees(survey, behaviour, n, survey.counts + read)}
    else:
        found = set(map(survey.number, counters))
    if step is not None and (step in found or not counters) and len(found) <= 1:
        return step
    if not counters:
        return None
    if len(found) != 1:
        counts = {survey.paths[i]: survey.number(i) for i in counters}
        raise OptxError(f"the Optax state must have one step count, but has {counts}")
    if step is not None:
        raise OptxError(f"step is {step}, but the Optax state has seen {found.pop()} updates")
    return found.pop()


def _agrees(survey: Survey, behaviour: Behaviour, count: int, positions: list[int]) -> bool:
    values = behaviour.counters_after(count)
    return all(
        np.allclose(
            to_numpy(survey.leaves[i]),
            to_numpy(values[i]),
            rtol=0 if is_counter(values[i]) else _TOLERANCE,
        )
        for i in positions
        if not is_key(values[i])
    )


Incoming = Iterable[tuple[Member, Moments]]
"""It is made anew for each pass, so that no third copy of the state is ever held."""

_PROBE_VALUE = 2.0**-10
"""Small enough to hide no update in its rounding, and not 0, by whose norm some would divide."""


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return [group for real in optimizers_in(optimizer) for group in real.param_groups]


def at_step(
    optimizer: Any, scheduler: Any, trained: Mapping[str, Member], count: int
) -> AbstractContextManager[None]:
    """Bring the settings to those of update number `count`, unless the block raises."""
    counts = {member.adapter.count(member.state, member.shape) for member in trained.values()}
    made = max((n for n in counts if n is not None), default=None)
    if made is None:
        made = count if any(member.state for member in trained.values()) else 0
    schedulers = with_our_own(scheduler, optimizers_in(optimizer))
    return moving(schedulers, count, groups_of(optimizer), since=made)


def verify(incoming: Incoming, count: int) -> None:
    """Each optimizer must make from its new state the step that the moments call for."""
    comparison = ProbeResult()
    for member, moments in incoming:
        keeps_residue = RESIDUE in member.adapter.dtypes(member.p)
        if RESIDUE in moments and not keeps_residue and moments[RESIDUE].any():
            raise OptxError(
                f"{member.name} has a Kahan residue that the torch optimizer would lose"
            )
        if age := member.adapter.age(count):
            _probe(member, moments, count, age, comparison)
    comparison.raise_if_failed("The optimizer does not keep its state as its settings suggest")


def _probe(member: Member, moments: Moments, count: int, age: int, comparison: ProbeResult) -> None:
    """With no decay and a rate of its own, the update depends on the state alone."""
    start = torch.tensor(_PROBE_VALUE, device="cpu")
    g, reference = (
        probe_gradient(member, moments, member.p.numel()),
        reference_adapter(member.algorithm, member.adapter.tensor_form),
    )
    p = working_copy(start, member.p)
    values = sampled(p)
    state = reference.state_from(moments, age, p, dict.fromkeys(member.slots, p.dtype))
    expected = torch_probe(reference, p, g, state, age)

    p = working_copy(start, member.p)
    settings = member.adapter.group_from(count) | {"lr": 1.0, "weight_decay": 0.0}
    got = torch_probe(member.adapter, p, g, member.state_from(moments, count, p), count, **settings)
    comparison.add(member.name, member, got, expected, values)


def install(incoming: Incoming, count: int) -> None:
    for member, moments in incoming:
        states = member.adapter.optimizer.state
        states.pop(member.p, None)  # First, so that the old arrays are freed.
        member.adapter.group.update(member.adapter.group_from(count))
        if state := member.state_from(moments, count, member.p):
            states[member.p] = state


class TorchStep(NamedTuple):
    gradients: list[float]
    """The constant for each leaf of the parameters."""
    samples: dict[str, tuple[Array, Array]]
    """Of each tensor's update, and of its values."""


@dataclass(frozen=True)
class Crossing:
    """Both sides of a run after `count` updates."""

    params: Any
    pairing: Pairing
    trained: Mapping[str, Member]
    survey: Survey
    count: int

    def wholly_filled(self, placement: Placement) -> set[int]:
        """The leaves of the state that keep nothing of their fresh values."""
        return {
            view.index
            for _, place, layers in self._layers(placement)
            for view in place.block.views
            if len(layers) == len(place.block.tensors)
        }

    def fill(self, placement: Placement) -> None:
        """Put torch's moments in the survey's leaves."""
        leaves = self.survey.leaves
        for slot, place, layers in self._layers(placement):
            arrays = self._as_leaves(slot, place, layers)
            for view, array in zip(place.block.views, arrays, strict=True):
                leaves[view.index] = array

    def _layers(self, placement: Placement) -> Iterator[tuple[str, Place, Moments]]:
        """Each place, with torch's array for each of its layers that has one.

        The largest come first, so that their copies are gone before the state is whole.
        """
        pairs = zip(self.pairing.blocks, placement.places, strict=True)
        for block, places in sorted(pairs, key=lambda pair: -sum(t.size for t in pair[0].tensors)):
            own = [self.trained[t.name] for t in block.tensors if t.name in self.trained]
            moments = {member.name: member.moments(self.count) for member in own}
            for name in moments:
                if RESIDUE in moments[name] and RESIDUE not in places:
                    raise OptxError(
                        f"{name} has a Kahan residue that tx would lose: end its chain with "
                        "optx.kahan(), or leave out kahan=False"
                    )
            for slot, place in places.items():
                layers = {name: held[slot] for name, held in moments.items() if slot in held}
                if layers:
                    yield slot, place, layers

    def _as_leaves(self, slot: str, place: Place, layers: Moments) -> list[jax.Array]:
        """The layers of a stack that do not have the slot keep their fresh values."""
        block, leaves = place.block, self.survey.leaves
        fresh = dict(from_leaves(block, leaves)) if len(layers) < len(block.tensors) else {}

        def read(name: str) -> Array:
            if name not in layers:
                return fresh[name]
            if place.held_as == slot:
                return to_numpy(layers[name])
            return to_numpy(in_other_form(self.trained[name].algorithm, slot, layers[name]))

        return to_leaves(block, read, [leaves[view.index] for view in block.views])

    def _from_torch(self) -> Incoming:
        return ((member, member.moments(self.count)) for member in self.trained.values())

    def from_jax(self, placement: Placement) -> Iterator[tuple[Member, Moments]]:
        """Each member's moments as the Optax state has them. What torch would lose is an error."""
        for name, position in placement.frozen:
            if to_numpy(self.survey.leaves[position]).any():
                raise OptxError(
                    f"{name} is trained in JAX and frozen in torch, which would lose its state"
                )
        for block, places in zip(self.pairing.blocks, placement.places, strict=True):
            own = [self.trained[t.name] for t in block.tensors if t.name in self.trained]
            starts = {name: slot.start for member in own for name, slot in member.slots.items()}
            stacks = {s: dict(from_leaves(p.block, self.survey.leaves)) for s, p in places.items()}
            for tensor in block.tensors:
                member, moments = self.trained.get(tensor.name), {}
                for slot, layers in stacks.items():
                    array, held_as = layers[tensor.name], places[slot].held_as
                    if (
                        member
                        and member.adapter.age(self.count)
                        and slot in (*member.slots, RESIDUE)
                    ):
                        x = to_tensor(array)
                        same = held_as == slot
                        moments[slot] = x if same else in_other_form(member.algorithm, held_as, x)
                    elif (start := starts.get(slot, 0.0)) != "parameter" and (
                        array != np.asarray(start, array.dtype)
                    ).any():
                        raise OptxError(
                            f"{tensor.name} has {held_as} in JAX, which it does not keep in torch "
                            "(is it frozen there?), so that state would be lost"
                        )
                if member:
                    yield member, moments

    def torch_step(self, arriving_from: Placement | None = None) -> TorchStep:
        """Take the probe step in torch: from its own state, or from that of a placement in JAX."""
        if arriving_from is None:
            arriving, gradients = None, self._gradients(self._from_torch())
        else:
            arriving = self.from_jax(arriving_from)
            gradients = self._gradients(self.from_jax(arriving_from))
        weights, samples = jax.tree.leaves(self.params), {}
        for block in self.pairing.blocks:
            g = gradients[block.views[0].index]
            for name, values in from_leaves(block, weights):
                before = sampled(values)
                if name not in self.trained:
                    update = np.zeros_like(before)
                elif arriving:
                    update = verification.update_from(*next(arriving), values, g, self.count)
                else:
                    update = verification.own_update(self.trained[name], values, g, self.count)
                samples[name] = update, before
        return TorchStep(gradients, samples)

    def compare(
        self, tx: Any, placement: Placement, theirs: TorchStep, *, fill: bool = False
    ) -> ProbeResult:
        """Take the same step in JAX, from the survey's leaves. They can be filled first."""
        gradients, expected = theirs
        probe = JaxProbe(tx, self.survey, self.params, self.pairing.blocks, set(placement.idle))
        if fill:
            with probe.compiling(gradients):
                self.fill(placement)
        narrow = any(
            self.survey.leaves[view.index].dtype.itemsize == 2
            for places in placement.places
            for place in places.values()
            for view in place.block.views
        )
        accelerated, comparisons = device_of(self.params).platform != "cpu", []
        for got in probe.samples(gradients):
            comparison = ProbeResult(narrow_state=narrow, narrow_products=accelerated)
            for name, (update, samples) in expected.items():
                comparison.add(name, self.trained.get(name), got[name], update, samples)
            if not comparison.failures:
                return comparison
            comparisons.append(comparison)
        return comparisons[0]

    def _gradients(self, incoming: Incoming) -> list[float]:
        """A constant for each leaf. A stack with a frozen layer gets 0, as that layer would."""
        sizes = [math.prod(leaf.shape) for leaf in self.pairing.leaves]
        wanted = {
            member.name: verification.probe_gradient(member, moments, sum(sizes))
            for member, moments in incoming
        }
        gradients = [0.0] * len(sizes)
        for block in self.pairing.blocks:
            for view in block.views:
                gradients[view.index] = min(wanted.get(t.name, 0.0) for t in block.tensors)
        return verification.within_our_limit(gradients, sizes, self.trained)


@checks.checked_keywords
def to_optax(
    model: torch.nn.Module,
    optimizer: Any,
    params: Any,
    tx: Any,
    *,
    scheduler: Any = None,
    layout: Layout | None = None,
    step: int | None = None,
) -> Any:
    """Return the state with which `tx` goes on where the torch optimizer stopped.

    A probe step on copies must give the same update on both sides, or nothing is returned. The
    torch side is never changed.

    Args:
        model: The torch model.
        optimizer: Ours, a stock or home-made one, a list of them, or a wrapper that holds them.
        params: The Flax parameters with the same weights: see `weights_to_flax`. The state is
            placed and sharded like them. If they span several processes, each must make the call.
        tx: Ours, or any chain that does the same as the torch optimizer.
        scheduler: The scheduler or schedulers, which must be at the optimizer's step; or a
            function of the step.
        layout: How the two pair up, where `match` cannot tell.
        step: The number of updates made. It is needed only if neither the optimizer nor the
            scheduler counts them: torch's SGD and Muon do not, nor does a function.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        >>> model(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> params = {"kernel": jnp.array(model.weight.detach().T)}
        >>> state = to_optax(model, optimizer, params, optax.sgd(0.1, momentum=0.9))
        >>> state[0].trace["kernel"].tolist()
        [[1.0], [1.0]]
    """
    checks.transformation("tx", tx)
    step = checks.optional(checks.integer)("step", step)
    require_values(jax.tree.leaves(params), "params")
    pairing = pair(model, params, layout)
    trained = members(pairing.parameters, optimizer)
    states = {name: (m.adapter, m.state, m.shape) for name, m in trained.items()}
    count = common_count(
        states, scheduler_steps(with_our_own(scheduler, optimizers_in(optimizer))), step
    )
    if unread := unread_arrays(optimizer, trained):
        warnings.warn(
            f"the torch optimizer also keeps {listing(unread)}, which stays behind", stacklevel=3
        )
    with jax.default_device(device_of(params)):
        survey = optax_state.survey(fresh_shapes(tx, params), params)
        behaviour = Behaviour(tx, survey, params)
        if count is None and needs_count(survey, behaviour):
            raise OptxError(
                "tx counts its steps, and the torch optimizer does not: "
                "pass step=, or a scheduler= that counts them"
            )
        # Without a count, the groups can only be taken as they stand.
        waiting = [] if count is None else told_the_step(scheduler)
        count = 1 if count is None else count
        with visiting(waiting, count, groups_of(optimizer)):
            trained = members(pairing.parameters, optimizer) if waiting else trained
            crossing = Crossing(params, pairing, trained, survey, count)
            candidates = list(placements(pairing.blocks, trained, survey, behaviour))
            _report_unmatched(survey, candidates[0].spare, behaviour, "starts afresh")
            if not count:
                return tx.init(params)
            theirs = crossing.torch_step()  # First, while no new state takes up memory.
            filled = set.intersection(*map(crossing.wholly_filled, candidates))
            survey.leaves = fresh_leaves(tx, params, survey.leaves, filled)
            set_counts(survey, behaviour, count)

            def attempt(placement: Placement) -> ProbeResult:
                return crossing.compare(tx, placement, theirs, fill=True)

            if (right := _verified_placement(candidates, attempt)) is not candidates[-1]:
                crossing.fill(right)
    return survey.state()


@checks.checked_keywords
def to_torch(
    params: Any,
    opt_state: Any,
    model: torch.nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    layout: Layout | None = None,
    tx: Any = None,
    step: int | None = None,
) -> None:
    """Set the torch optimizer and scheduler to go on where the Optax run stopped.

    On copies, the optimizer must make from its new state the step that the Optax moments call
    for, or nothing changes. The weights are copied by `weights_to_torch`.

    Args:
        params: The Flax parameters. If they span several processes, each must make the call.
        opt_state: The Optax state, or an `nnx.Optimizer`. With `tx`, it may also be the plain
            dicts of a checkpoint, or `nnx.state` of that optimizer.
        model: The torch model.
        optimizer: Ours, a stock or home-made one, a list of them, or a wrapper that holds them.
        scheduler: The scheduler or schedulers, or a function of the step. Ours needs none.
            Without one, the rates of any other optimizer stay as they are.
        layout: How the two pair up, where `match` cannot tell.
        tx: The transformation that made the state. With it, the probe step also compares the
            two sides' settings, and state of types that are not Optax's own can be read.
        step: The number of updates made, if the state has no count, as that of `optax.sgd`
            at a constant rate has none.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> params, tx = {"kernel": jnp.ones((2, 1))}, optax.adam(0.1)
        >>> _, state = tx.update(params, tx.init(params))
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> optimizer = torch.optim.Adam(model.parameters(), 0.1)
        >>> to_torch(params, state, model, optimizer, tx=tx)
        >>> optimizer.state[model.weight]["step"]
        tensor(1.)
    """
    step = checks.optional(checks.integer)("step", step)
    if type(opt_state).__module__.startswith("flax.") and hasattr(opt_state, "tx"):
        opt_state = opt_state.opt_state
    if tx is not None:
        checks.transformation("tx", tx)
        require_values(jax.tree.leaves(params), "params")
        opt_state = _with_types(opt_state, fresh_shapes(tx, params))
    pairing = pair(model, params, layout)
    survey = optax_state.survey(opt_state, params, trust_look_alikes=tx is None)
    with jax.default_device(device_of(params)):
        behaviour = None if tx is None else Behaviour(tx, survey, params)
        count = read_count(survey, behaviour, step)
        trained = members(pairing.parameters, optimizer)
        if count is None:
            # Its absence may only be a symptom, so a state that does not fit is named first.
            next(placements(pairing.blocks, trained, survey, behaviour))
            if scheduler or any(m.adapter.counts_steps for m in trained.values()):
                raise OptxError(
                    "the Optax state has no step count, and torch needs one: pass step= "
                    "(--step on the command line)"
                )
            count = 1
        with at_step(optimizer, scheduler, trained, count):
            trained = members(pairing.parameters, optimizer)
            crossing = Crossing(params, pairing, trained, survey, count)
            candidates = list(placements(pairing.blocks, trained, survey, behaviour))
            _report_left_behind(survey, candidates[0], behaviour)
            right = candidates[0]
            if tx is not None and count:
                right = _verified_placement(
                    candidates,
                    lambda candidate: crossing.compare(
                        tx, candidate, crossing.torch_step(candidate)
                    ),
                )
            verify(crossing.from_jax(right), count)
        install(crossing.from_jax(right), count)


def _with_types(saved: Any, wanted: Any) -> Any:
    arrays = saved_trees.by_path(saved)
    root = next(iter(saved_trees.roots(arrays, wanted)), ())
    if problem := saved_trees.misfit(arrays, root, wanted):
        raise OptxError(f"opt_state is not a state of tx for these params: {problem}")
    return saved_trees.with_types(arrays, root, wanted)


def _report_unmatched(
    survey: Survey, spare: Sequence[int], behaviour: Behaviour | None, fate: str
) -> None:
    """Refuse arrays that torch has no twin for, unless it is shown that no update reads them."""
    if needed := [i for i in spare if behaviour is None or i in behaviour.read]:
        paths = listing((survey.paths[i] for i in needed), 3)
        advice = "" if behaviour else ". If no update depends on it, pass tx= to show that"
        raise OptxError(f"the Optax state holds what torch has no twin for: {paths}{advice}")
    if spare:
        paths = listing((survey.paths[i] for i in spare), 3)
        warnings.warn(
            f"torch has no twin for {paths}: no update reads it, and it {fate}", stacklevel=4
        )


def _report_left_behind(survey: Survey, placement: Placement, behaviour: Behaviour | None) -> None:
    spare = [i for i in placement.spare if to_numpy(survey.leaves[i]).any()]
    if behaviour:
        _report_unmatched(survey, spare, behaviour, "stays behind")
        return
    _report_unmatched(survey, spare + [i for i in survey.others if survey.is_array(i)], None, "")
    unknown = [*survey.look_alikes, *(survey.paths[i] for i in survey.others)]
    if unknown:
        warnings.warn(
            f"the Optax state has parts that are not Optax's own, and whose meaning was not "
            f"verified: {listing(unknown, 3)}. Pass tx= to verify it",
            stacklevel=4,
        )


def _verified_placement(
    candidates: Sequence[Placement], attempt: Callable[[Placement], ProbeResult]
) -> Placement:
    comparisons = list(map(attempt, candidates))
    passed = [
        candidate for candidate, c in zip(candidates, comparisons, strict=True) if not c.failures
    ]
    if len(passed) > 1:
        raise OptxError(
            "nothing was converted: tx keeps state of a type that is not Optax's own, and a probe "
            "step does not show which array is which (is the rate 0 at this step?)"
        )
    min(comparisons, key=lambda c: len(c.failures)).raise_if_failed(
        "So tx and the torch optimizer do not do the same at this step, or keep their state in "
        "different ways: optx.parity.check names any difference in their updates"
    )
    return passed[0]
