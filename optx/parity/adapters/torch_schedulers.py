"""Read and set the step of any torch scheduler."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from optx.parity.adapters.torch_setup import as_list, undisturbed
from optx.spec.errors import OptxError
from optx_torch import RecipeScheduler


def _unwrapped(schedulers: Any) -> list[Any]:
    return [
        s.scheduler if type(s).__name__ == "AcceleratedScheduler" else s
        for s in as_list(schedulers)
    ]


def scheduler_steps(schedulers: Any) -> list[int]:
    """Where each scheduler stands, from itself or from its saved state."""
    steps = []
    for scheduler in _unwrapped(schedulers):
        held = scheduler if isinstance(scheduler, Mapping) else vars(scheduler)
        if "last_epoch" in held or "last_step" in held:
            steps.append(int(held.get("last_epoch", held.get("last_step"))))
        elif "_schedulers" in held:
            steps += scheduler_steps(held["_schedulers"])
        else:
            raise OptxError(
                f"the scheduler ({type(scheduler).__name__}) has no last_epoch or last_step"
            )
    return steps


def move_schedulers(schedulers: Any, count: int, groups: Sequence[dict[str, Any]]) -> None:
    """Bring schedulers to a step, or leave them and the groups as they were."""
    schedulers = _unwrapped(schedulers)
    nested = list(schedulers)
    for scheduler in nested:
        nested += getattr(scheduler, "_schedulers", [])
    saved: list[tuple[Any, Any]] = [
        (held, {k: x.clone() if torch.is_tensor(x) else x for k, x in held.items()})
        for held in (*map(vars, nested), *groups)
    ]
    try:
        with undisturbed():
            for scheduler in schedulers:
                _move(scheduler, count)
    except BaseException:
        for held, values in saved:
            held.clear()
            held.update(values)
        raise


def _move(scheduler: Any, count: int) -> None:
    now = scheduler_steps(scheduler)[0]
    if isinstance(scheduler, RecipeScheduler):
        scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": count})
    elif isinstance(scheduler, LambdaLR):
        scheduler.last_epoch, scheduler._step_count = count - 1, count
        scheduler.step()
    elif now > count:
        raise OptxError(
            f"the scheduler ({type(scheduler).__name__}) is at step {now} and cannot go back to "
            f"{count}: build the optimizer and its scheduler anew"
        )
    else:  # Most schedulers work out each rate from the one before.
        for _ in range(count - now):
            scheduler.step()
