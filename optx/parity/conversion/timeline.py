"""Step a torch set-up's schedulers through a run, and note every group's settings on the way."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from optx.parity.adapters.torch_groups import identify_group, refuse_options
from optx.parity.adapters.torch_optimizers import GroupAdapter, TorchSGD
from optx.parity.adapters.torch_setup import Setup, real_optimizers
from optx.parity.arrays import Array
from optx.spec.algorithms import Algorithm, running
from optx.spec.errors import OptxError

_READ_APART = ("params", "param_names", "lr", "weight_decay")


@dataclass
class Timeline:
    """One parameter group over the whole run.

    Attributes:
        algorithms: Its algorithm, by each step at which a setting of that changes.
        starts: The first step at which each of its parameters is trained.
    """

    adapter: GroupAdapter
    rates: Array
    decays: Array
    algorithms: dict[int, Algorithm] = field(default_factory=dict)
    starts: dict[torch.Tensor, int] = field(default_factory=dict)
    _stated: list[Any] | None = None

    def note(self, step: int) -> None:
        group = self.adapter.group
        # A group that was added later has its first values at the steps before, too.
        steps = step if self.algorithms else slice(0, step + 1)
        rate = self.adapter.rate() * self.adapter.warm_up(step)
        self.rates[steps], self.decays[steps] = rate, self.adapter.weight_decay()
        stated = [_frozen(x) for key, x in group.items() if key not in _READ_APART]
        if stated != self._stated:
            refuse_options(group, self.adapter.optimizer)
            self._stated = stated
            self.algorithms[step] = self.adapter.read_algorithm()

    def note_parameters(self, step: int) -> None:
        for p in self.adapter.group["params"]:
            if p.requires_grad:
                self.starts.setdefault(p, step)
            elif p in self.starts:
                raise OptxError(
                    f"a parameter is frozen at step {step:,}, and a recipe can only unfreeze one"
                )

    def settings(self) -> dict[str, Any]:
        """Each setting of its algorithm: one value, or an array with one for each step."""
        steps, algorithms = list(self.algorithms), list(self.algorithms.values())
        lengths, found = np.diff([0, *steps[1:], len(self.rates)]), {}
        for name in (each.name for each in dataclasses.fields(algorithms[0])):
            values = [getattr(algorithm, name) for algorithm in algorithms]
            changes = [step for step, x in zip(steps, values, strict=True) if x != values[0]]
            if changes and (None in values or name not in running.hypers(type(algorithms[0]))):
                raise OptxError(
                    f"{name} changes at step {changes[0]:,}, and a recipe cannot schedule it"
                )
            found[name] = np.repeat(values, lengths) if changes else values[0]
        if isinstance(self.adapter, TorchSGD) and isinstance(found["momentum"], np.ndarray):
            found["momentum"] = _as_torch_applies(found["momentum"], algorithms)
        return found


def _as_torch_applies(momentum: Array, algorithms: Sequence[Any]) -> Array:
    """torch's SGD leaves its buffer alone while the momentum is 0, and starts it after that."""
    first, last = np.flatnonzero(momentum)[[0, -1]]
    is_plain = not any(algorithm.nesterov or algorithm.dampening for algorithm in algorithms)
    if not momentum[first:last].all() or (first and not is_plain):
        raise OptxError(
            f"the momentum is 0 at step {np.argmin(momentum):,}, where torch's SGD leaves its "
            "buffer alone and optx's does not: keep the momentum above 0"
        )
    return np.where(np.arange(len(momentum)) == first, 0.0, momentum) if first else momentum


def _frozen(value: Any) -> Any:
    """A value that stays as it is, should a scheduler change the original in place."""
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


def record(setup: Setup, steps: int) -> list[Timeline]:
    timelines: dict[int, Timeline] = {}
    optimizers = real_optimizers(setup.optimizers)
    # torch's own schedulers set numbers only, and looking at every parameter takes long.
    may_unfreeze = not all(isinstance(scheduler, LRScheduler) for scheduler in setup.schedulers)
    for step in range(steps):
        setup.schedule_without_updates(step)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if id(group) not in timelines:
                    own = identify_group(group, optimizer)
                    timelines[id(group)] = Timeline(own, np.zeros(steps), np.zeros(steps))
                timelines[id(group)].note(step)
                if may_unfreeze or not step:
                    timelines[id(group)].note_parameters(step)
    return list(timelines.values())
