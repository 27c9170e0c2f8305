"""Call a user's `make_optimizer` on a copy of their model, and sort out what it returns."""

import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from optx.spec import checks
from optx.spec.errors import OptxError
from optx_torch.model import describe

MakeOptimizer = Callable[[Any], Any]


@contextmanager
def undisturbed() -> Iterator[None]:
    """Run a user's code without moving their random state or showing its warnings."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def skeleton(
    model: torch.nn.Module, make: Callable[[str, torch.Tensor], torch.Tensor]
) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """A copy of the model with parameters from `make`. The real weights are never copied."""
    memo: dict[int, Any] = {
        id(b): torch.empty(b.shape, dtype=b.dtype, device="meta") for b in model.buffers()
    }
    parameters: dict[str, torch.Tensor] = {}
    for p, tensor in describe(model).items():
        twin = torch.nn.Parameter(make(tensor.name, p), p.requires_grad)
        vars(twin).update(vars(p))  # Some trainers mark parameters with attributes.
        memo[id(p)] = parameters[tensor.name] = twin
    return copy.deepcopy(model, memo), parameters


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [item for part in value for item in as_list(part)]
    return [] if value is None else [value]


def real_optimizers(optimizers: Any) -> list[torch.optim.Optimizer]:
    """The torch optimizers in a list, or inside home-made wrappers and accelerate's."""
    found: dict[int, torch.optim.Optimizer] = {}
    for outer in as_list(optimizers):
        held = [
            inner
            for value in getattr(outer, "__dict__", {}).values()
            for inner in as_list(list(value.values()) if isinstance(value, Mapping) else value)
            if isinstance(inner, torch.optim.Optimizer)
        ]
        for optimizer in real_optimizers(held) or [outer]:
            if isinstance(optimizer, torch.optim.Optimizer):
                found[id(optimizer)] = optimizer
    return list(found.values())


@dataclass(frozen=True)
class Setup:
    """What `make_optimizer` returned."""

    optimizers: list[Any]
    schedulers: list[Any]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [
            group
            for optimizer in real_optimizers(self.optimizers)
            for group in optimizer.param_groups
        ]

    def advance_to(self, step: int) -> None:
        """Step the schedulers once."""
        try:
            for scheduler in self.schedulers:
                scheduler.step()
        except OptxError:
            raise
        except (ValueError, ZeroDivisionError, IndexError) as error:
            raise OptxError(
                f"the torch scheduler fails at step {step} ({error}): "
                "pass the run's length as total_steps"
            ) from error

    def rate_table(self, steps: int, progress: Callable[[float], None] | None = None) -> Any:
        """Each group's rate at each step, from stepping the schedulers alone."""
        groups = self.groups
        table = np.empty((steps, len(groups)))
        for step in range(steps):
            if step:
                self.advance_to(step)
            table[step] = [float(group["lr"]) for group in groups]
            if progress and step % 10_000 == 0:
                progress(step / steps)
        return table


def set_up(make_optimizer: MakeOptimizer, model: torch.nn.Module) -> Setup:
    if not callable(make_optimizer):
        raise checks.refuse("make_optimizer", make_optimizer, "a function of the model")
    made = make_optimizer(model)
    second = as_list(made[1]) if isinstance(made, tuple) and len(made) == 2 else []
    parts = as_list(made)
    schedulers = [
        part
        for part in parts
        if isinstance(part, LRScheduler)
        or (any(part is other for other in second) and not isinstance(part, torch.optim.Optimizer))
    ]
    setup = Setup([part for part in parts if not any(part is s for s in schedulers)], schedulers)
    if not setup.optimizers or not all(hasattr(part, "step") for part in parts):
        wanted = "an optimizer or (optimizer, scheduler); either may be a list"
        raise checks.refuse("what make_optimizer returns", made, wanted)
    if any(isinstance(part, ReduceLROnPlateau) for part in parts):
        raise OptxError("ReduceLROnPlateau depends on the loss, not on the step alone")
    ours = set(model.parameters())
    if not all(p in ours for group in setup.groups for p in group["params"]):
        raise OptxError("make_optimizer must use the parameters of the model that it is given")
    return setup
