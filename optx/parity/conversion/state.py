"""Carry a run's optimizer state from one framework to the other."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import torch

from optx.parity.adapters import optax_state, torch_schedulers, torch_state
from optx.parity.adapters.optax_state import OptaxState
from optx.parity.arrays import device_of, to_numpy
from optx.parity.conversion.placement import placements, read_moments
from optx.parity.conversion.probe import verified_placement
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

    Probe steps on copies must show the same state and settings on both sides, or nothing is
    returned. The torch side is never changed.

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
    trained = torch_state.trained_parameters(pairing.parameters, optimizer)
    schedulers = torch_schedulers.with_our_own(scheduler, torch_state.optimizers_in(optimizer))
    states = {name: (own.adapter, own.state, own.shape) for name, own in trained.items()}
    count = torch_state.common_count(states, torch_schedulers.scheduler_steps(schedulers), step)
    if unread := torch_state.unread_arrays(optimizer, trained):
        warnings.warn(
            f"the torch optimizer also keeps {listing(unread)}, which stays behind", stacklevel=3
        )
    with jax.default_device(device_of(params)):
        state = optax_state.read_state(tx, optax_state.state_shapes(tx, params), params)
        if count is None and (state.counts or any(i in state.used for i in state.others)):
            raise OptxError(
                "tx counts its steps, and the torch optimizer does not: "
                "pass step=, or a scheduler= that counts them"
            )
        # Without a count, the groups can only be taken as they stand.
        waiting = [] if count is None else torch_schedulers.told_the_step(scheduler)
        count = 1 if count is None else count
        with torch_schedulers.visiting(waiting, count, torch_state.groups_of(optimizer)):
            trained = torch_state.trained_parameters(pairing.parameters, optimizer)
            candidates = placements(pairing.blocks, trained, state)
            _report_spare(state, candidates[0].spare, "starts afresh")
            if not count:
                return tx.init(params)
            optax_state.initialize(state, count)
            verified_placement(candidates, state, count, from_torch=True)
    return jax.tree.unflatten(state.structure, state.leaves)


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

    Probe steps on copies must show the same state and settings on both sides, or nothing
    changes. The weights are copied by `weights_to_torch`.

    Args:
        params: The Flax parameters. If they span several processes, each must make the call.
        opt_state: The Optax state, also as the plain dicts of a checkpoint; or what holds it and
            its transformation, as `nnx.Optimizer` and Flax's `TrainState` do.
        model: The torch model.
        optimizer: Ours, a stock or home-made one, a list of them, or a wrapper that holds them.
        scheduler: The scheduler or schedulers, or a function of the step. Ours needs none.
            Without one, the rates of any other optimizer stay as they are.
        layout: How the two pair up, where `match` cannot tell.
        tx: The transformation that made the state. It is needed unless `opt_state` holds it, or
            shows all of its settings through `optax.inject_hyperparams`.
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
    require_values(jax.tree.leaves(params), "params")
    tx, opt_state = _chain_and_state(tx, opt_state, params)
    pairing = pair(model, params, layout)
    state = optax_state.read_state(tx, opt_state, params)
    with jax.default_device(device_of(params)):
        if (count := optax_state.read_count(state, step)) is None:
            trained = torch_state.trained_parameters(pairing.parameters, optimizer)
            # Its absence may only be a symptom, so a state that does not fit is named first.
            placements(pairing.blocks, trained, state)
            if scheduler or any(own.adapter.counts_steps for own in trained.values()):
                raise OptxError(
                    "the Optax state has no step count, and torch needs one: pass step= "
                    "(--step on the command line)"
                )
            count = 1
        with torch_state.at_step(pairing.parameters, optimizer, scheduler, count) as trained:
            candidates = placements(pairing.blocks, trained, state)
            spare = [i for i in candidates[0].spare if to_numpy(state.leaves[i]).any()]
            _report_spare(state, spare, "stays behind")
            if count:
                right = verified_placement(candidates, state, count, from_torch=False)
                incoming = read_moments(right, state, count)
            else:  # Nothing is converted. Reading all of it here shows that the state is fresh.
                incoming = iter(list(read_moments(candidates[0], state, count)))
        torch_state.install(incoming, count)


def _chain_and_state(tx: Any, opt_state: Any, params: Any) -> tuple[Any, Any]:
    """The chain that made a state, and the state in that chain's types."""
    if hasattr(opt_state, "tx") and hasattr(opt_state, "opt_state"):
        tx, opt_state = opt_state.tx, opt_state.opt_state
    if tx is None:
        if injected := optax_state.injected_chain(opt_state, params):
            return injected
        raise OptxError(
            "nothing was converted: opt_state does not show the βs and other settings that it was "
            "made with, so the torch optimizer's cannot be verified: pass as tx= the "
            "transformation that made it"
        )
    checks.transformation("tx", tx)
    arrays, wanted = saved_trees.by_path(opt_state), optax_state.state_shapes(tx, params)
    root = next(iter(saved_trees.roots(arrays, wanted)), ())
    if problem := saved_trees.misfit(arrays, root, wanted):
        raise OptxError(f"opt_state is not a state of tx for these params: {problem}")
    return tx, saved_trees.with_types(arrays, root, wanted)


def _report_spare(state: OptaxState, spare: Sequence[int], fate: str) -> None:
    """Refuse arrays that torch has no twin for, unless no update depends on them."""
    if needed := [state.paths[i] for i in spare if i in state.used]:
        raise OptxError(f"the Optax state holds what torch has no twin for: {listing(needed, 3)}")
    if spare:
        paths = listing((state.paths[i] for i in spare), 3)
        warnings.warn(
            f"torch has no twin for {paths}: no update reads it, and it {fate}", stacklevel=4
        )
