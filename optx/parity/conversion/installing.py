"""Put raw moments into a torch optimizer: verify all of them first, and only then change it."""

from collections.abc import Callable, Iterator

import torch

from optx.parity.adapters.torch_schedulers import move_schedulers
from optx.parity.adapters.torch_state import Member, in_slot
from optx.parity.conversion import verification
from optx.parity.conversion.verification import Comparison, sampled, working_copy
from optx.spec.errors import OptxError
from optx_torch import RecipeOptimizer

Incoming = tuple[Member, dict[str, torch.Tensor]]

_PROBE_RATE = 1.0


def install(incoming: Callable[[], Iterator[Incoming]], count: int, schedulers: object) -> None:
    """`incoming` is read twice, so that no third copy of the state is ever held."""
    comparison, groups, optimizers = Comparison(), {}, {}
    for member, moments in incoming():
        groups[id(member.group)], optimizers[id(member.optimizer)] = member.group, member.optimizer
        if "residue" in moments and "residue" not in member.dtypes() and moments["residue"].any():
            raise OptxError(
                f"{member.name} has a Kahan residue that the torch optimizer would lose"
            )
        if count:
            _probe(member, moments, count, comparison)
    comparison.raise_if_failed("The optimizer does not keep its state as its settings suggest")

    move_schedulers(schedulers, count, list(groups.values()))
    for optimizer in optimizers.values():
        if isinstance(optimizer, RecipeOptimizer):
            optimizer._go_to(count)
    for member, moments in incoming():
        member.optimizer.state.pop(member.p, None)
        member.group.update(member.group_from(count))
        if count or not member.dialect.debiased:
            member.optimizer.state[member.p] = member.state_from(moments, count, member.p)


def _probe(
    member: Member, moments: dict[str, torch.Tensor], count: int, comparison: Comparison
) -> None:
    # At p = 0, with no decay and a rate of its own, the update depends on the state alone.
    def zeros() -> torch.Tensor:
        return working_copy(torch.zeros(()).expand(member.p.shape), member.p)

    g, slots = verification.probe_gradient(moments, member), member.dialect.slots
    own = {slot: x for slot in slots if (x := in_slot(moments, slot, member.dialect)) is not None}
    expected = sampled(verification.reference_update(member, zeros(), g, own, count, _PROBE_RATE))
    p = zeros()
    settings = member.group_from(count) | {"lr": _PROBE_RATE, "weight_decay": 0.0}
    settings |= {"kahan_sum": False} if "kahan_sum" in settings else {}
    got = sampled(member.probe(p, g, member.state_from(moments, count, p), **settings))
    narrow = any(dtype.itemsize == 2 for dtype in member.dtypes().values())
    comparison.add(member.name, member, got, expected, 0 * got, narrow)
