"""Put moments into a torch optimizer: verify all of them first, and only then change it."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from optx.parity.adapters.torch_optimizers import Moments, reference_adapter
from optx.parity.adapters.torch_schedulers import moving, with_our_own
from optx.parity.adapters.torch_state import Member, optimizers_in
from optx.parity.conversion.verification import (
    ProbeResult,
    probe_gradient,
    sampled,
    torch_probe,
    working_copy,
)
from optx.spec.algorithms.running import RESIDUE
from optx.spec.errors import OptxError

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
