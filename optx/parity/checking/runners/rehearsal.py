"""Run the torch schedulers alone through the whole run, to learn what they touch.

A stock optimizer treats a group's parameters alike. If the schedulers change nothing but the
groups' settings, one parameter of each group and shape can then stand for the others.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from optx.parity.adapters.torch_setup import Setup, is_stock, real_optimizers
from optx.parity.adapters.user_code import UserCodeError, as_list
from optx.parity.checking.runners.torch_modes import SIZE_READS, Widening
from optx.parity.checking.runners.torch_side import TorchSide
from optx.parity.checking.space import Representatives
from optx_torch import RecipeOptimizer

_LOOK_AHEAD = 10_000
"""Steps; few warm-ups are longer."""


@dataclass(frozen=True)
class Rehearsal:
    representatives: Representatives
    stock: bool
    """Whether the optimizers are stock, and the schedulers keep to the groups' settings."""
    independent: bool
    """Whether, besides, no update depends on another tensor, so that runs can share a set-up."""
    reads_sizes: bool
    """Whether a scheduler looks at the size of a parameter."""
    schedulers: list[Any]


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.watched: set[int] = set()
        self.touches = self.reads_sizes = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not self.watched.isdisjoint(map(id, as_list([args, list((kwargs or {}).values())]))):
            self.touches = True
            self.reads_sizes = self.reads_sizes or func in SIZE_READS
        return func(*args, **(kwargs or {}))


def _members(setup: Setup) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in setup.groups]


def _state(setup: Setup) -> list[Any]:
    states = [
        s for optimizer in real_optimizers(setup.optimizers) for s in optimizer.state.values()
    ]
    return [x for state in states if isinstance(state, dict) for x in state.values()]


def rehearse(side: TorchSide, steps: int, progress: Callable[[float], None]) -> Rehearsal:
    space, watch = side.space, _Watch()
    everyone = Representatives.everyone(space)
    setup = side.set_up(everyone, np.ones(space.size))
    members = _members(setup)
    groups: dict[int, list[int]] = {}
    for index, group in enumerate(members):
        for parameter in group:
            groups.setdefault(parameter, []).append(index)
    kinds = {
        name: (p.requires_grad, tuple(groups.get(id(p), ()))) for name, p in side.parameters.items()
    }

    watch.watched = set(map(id, side.parameters.values()))
    with Widening(), watch:
        setup.schedule(0)
    with Widening():  # One update, so that there is state for a scheduler to meddle with.
        for name in space.slices.keys() & side.parameters.keys():
            if (p := side.parameters[name]).requires_grad:
                p.grad = torch.ones_like(p)
        setup.update(0)
    state = _state(setup)
    watch.watched |= {id(x) for x in state if torch.is_tensor(x)}
    stock = all(map(is_stock, setup.optimizers)) and _members(setup) == members
    try:
        with Widening(), watch:
            for step in range(1, steps if setup.schedulers else 0):
                setup.schedule(step)
                stock = stock and _members(setup) == members
                if step % 1000 == 0:
                    progress(step / steps)
    except UserCodeError:
        if stock and not watch.touches:  # Or it may only have missed the optimizer's steps.
            raise
    same_state = list(map(id, state)) == list(map(id, _state(setup)))
    stock = stock and same_state and not watch.touches and all(map(is_stock, setup.optimizers))
    tensors = Representatives.by(space, kinds.get) if stock else everyone
    independent = stock and not any(isinstance(o, RecipeOptimizer) for o in setup.optimizers)
    return Rehearsal(tensors, stock, independent, watch.reads_sizes, setup.schedulers)


def warm_up_ahead(side: TorchSide, steps: int) -> float:
    """How many times larger torch's learning rate gets than it is in its first `steps` steps."""
    setup = side.set_up(Representatives.everyone(side.space), np.ones(side.space.size))
    rates = [0.0]
    with contextlib.suppress(UserCodeError), Widening():  # The schedule may end sooner.
        for step in range(_LOOK_AHEAD if setup.schedulers else 0):
            setup.schedule_without_updates(step)
            rates.append(max(np.nan_to_num(setup.rates()), default=0.0))
    opening = max(rates[: steps + 1])
    return max(rates) / opening if opening else 1.0
