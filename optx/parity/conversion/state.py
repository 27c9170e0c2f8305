"""Carry a run's optimizer state from one framework to the other."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from optx.parity.adapters import optax_state
from optx.parity.adapters.optax_behaviour import Behaviour
from optx.parity.adapters.optax_init import fresh_leaves, fresh_shapes
from optx.parity.adapters.optax_state import Survey
from optx.parity.adapters.torch_schedulers import (
    scheduler_steps,
    told_the_step,
    visiting,
    with_our_own,
)
from optx.parity.adapters.torch_state import common_count, members, optimizers_in, unread_arrays
from optx.parity.arrays import device_of, to_numpy
from optx.parity.conversion import counts, installing
from optx.parity.conversion.crossing import Crossing
from optx.parity.conversion.places import Placement, placements
from optx.parity.conversion.verification import ProbeResult
from optx.parity.conversion.weights import require_values
from optx.parity.pairing.matching import pair
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout
from optx.transforms import saved_trees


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
        if count is None and counts.needs_count(survey, behaviour):
            raise OptxError(
                "tx counts its steps, and the torch optimizer does not: "
                "pass step=, or a scheduler= that counts them"
            )
        # Without a count, the groups can only be taken as they stand.
        waiting = [] if count is None else told_the_step(scheduler)
        count = 1 if count is None else count
        with visiting(waiting, count, installing.groups_of(optimizer)):
            trained = members(pairing.parameters, optimizer) if waiting else trained
            crossing = Crossing(params, pairing, trained, survey, count)
            candidates = list(placements(pairing.blocks, trained, survey, behaviour))
            _report_unmatched(survey, candidates[0].spare, behaviour, "starts afresh")
            if not count:
                return tx.init(params)
            theirs = crossing.torch_step()  # First, while no new state takes up memory.
            filled = set.intersection(*map(crossing.wholly_filled, candidates))
            survey.leaves = fresh_leaves(tx, params, survey.leaves, filled)
            counts.set_counts(survey, behaviour, count)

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
        count = counts.read_count(survey, behaviour, step)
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
        with installing.at_step(optimizer, scheduler, trained, count):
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
            installing.verify(crossing.from_jax(right), count)
        installing.install(crossing.from_jax(right), count)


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
