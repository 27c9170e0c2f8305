"""Step any torch scheduler, and read and set where it stands.

A scheduler is torch's, timm's, a home-made object with `step`, or a function of the step.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from optx.parity import private_torch
from optx.parity.adapters.user_code import as_list, failure, held_by, undisturbed
from optx.spec.errors import OptxError
from optx_torch import RecipeOptimizer, RecipeScheduler


def _is_function(scheduler: Any) -> bool:
    return callable(scheduler) and not hasattr(scheduler, "step")


def _is_timm(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update")


def _is_told_the_step(scheduler: Any) -> bool:
    """Whether it is given the step at each call, and so keeps no count of its own."""
    if isinstance(scheduler, LRScheduler | Mapping):
        return False
    if _is_function(scheduler) or _is_timm(scheduler):
        return True
    if not callable(getattr(scheduler, "step", None)):
        return False
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind < first.VAR_POSITIONAL


def is_scheduler(value: Any) -> bool:
    """Whether its type alone shows that it is one."""
    is_function = _is_function(value) and not isinstance(value, torch.nn.Module | type)
    return isinstance(value, LRScheduler) or is_function or _is_timm(value)


def counts_epochs(scheduler: Any) -> bool:
    """Whether it is timm's, and set to count epochs."""
    return _is_timm(scheduler) and bool(getattr(scheduler, "t_in_epochs", False))


def refuse_plateau(schedulers: Sequence[Any]) -> None:
    """Raise for a scheduler that needs the loss."""
    for scheduler in schedulers:
        for kind in type(scheduler).__mro__:
            if kind.__name__ in ("ReduceLROnPlateau", "PlateauLRScheduler"):
                raise OptxError(f"{kind.__name__} depends on the loss, not on the step alone")


def step_functions(schedulers: Sequence[Any]) -> list[Callable[[int], object]]:
    """For each scheduler, the function to call before update number `step`, from 0 up."""
    counting = [_after_each_update(s) for s in schedulers if not _is_told_the_step(s)]
    # A training loop steps those at the end of one iteration, and these at the start of the next.
    return counting + [_before_each_update(s) for s in schedulers if _is_told_the_step(s)]


def _after_each_update(scheduler: Any) -> Callable[[int], object]:
    return lambda step: scheduler.step() if step else None


def _before_each_update(scheduler: Any) -> Callable[[int], object]:
    if _is_timm(scheduler):  # It heeds one of the two calls, by whether it counts in epochs.
        return lambda step: (scheduler.step(step), scheduler.step_update(step))
    function: Callable[[int], object] = scheduler if _is_function(scheduler) else scheduler.step
    return function


def _unwrapped(schedulers: Any) -> list[Any]:
    return [
        s.scheduler if type(s).__name__ == "AcceleratedScheduler" else s
        for s in as_list(schedulers)
    ]


def with_our_own(schedulers: Any, optimizers: Sequence[Any]) -> list[Any]:
    """The schedulers, and one for each of our optimizers that has none. It shows its count."""
    shown = [s._ours for s in _unwrapped(schedulers) if isinstance(s, RecipeScheduler)]
    ours = (o for o in optimizers if isinstance(o, RecipeOptimizer) and o not in shown)
    return [*(RecipeScheduler(o, o.recipe.schedule) for o in ours), *as_list(schedulers)]


def scheduler_steps(schedulers: Any) -> list[int]:
    """Where each scheduler that counts for itself stands, from itself or its saved state."""
    steps = []
    for scheduler in _unwrapped(schedulers):
        if _is_told_the_step(scheduler):
            continue
        held = scheduler if isinstance(scheduler, Mapping) else vars(scheduler)
        if isinstance(scheduler, RecipeScheduler):
            steps.append(scheduler.last_epoch)
        elif "last_epoch" in held or "last_step" in held:
            steps.append(int(held.get("last_epoch", held.get("last_step"))))
        elif parts := private_torch.inner_schedulers(held) or held_by(scheduler, LRScheduler):
            steps += scheduler_steps(parts)
        else:
            raise OptxError(
                f"the scheduler ({type(scheduler).__name__}) has no last_epoch or last_step"
            )
    return steps


def _snapshot(dicts: Sequence[dict[str, Any]]) -> Callable[[], None]:
    """Return a function that puts the dicts back as they are now."""
    saved = [dict(held) for held in dicts]
    # Schedulers fill a rate that is a tensor in place, and a captured graph holds that tensor.
    tensors = [(x, x.clone()) for held in dicts for x in held.values() if torch.is_tensor(x)]

    def restore() -> None:
        for held, values in zip(dicts, saved, strict=True):
            held.clear()
            held.update(values)
        for x, value in tensors:
            x.detach().copy_(value)

    return restore


def _snapshot_all(schedulers: Any, groups: Sequence[dict[str, Any]]) -> Callable[[], None]:
    nested = [s for s in _unwrapped(schedulers) if not _is_told_the_step(s)]
    for scheduler in nested:  # torch's `SequentialLR` holds others, and so does torchtitan's.
        nested += [inner for inner in held_by(scheduler, LRScheduler) if inner not in nested]
    dicts: list[Any] = [*map(vars, nested), *groups]
    for ours in (s._ours for s in nested if isinstance(s, RecipeScheduler)):
        dicts += [vars(ours._clock), *(ours._members.origin(g).settings for g in ours.param_groups)]
    return _snapshot(dicts)


@contextmanager
def visiting(schedulers: Any, count: int, groups: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Inside the block, and only there, the groups hold the settings of update number `count`."""
    restore = _snapshot_all(schedulers, groups)
    try:
        for scheduler in sorted(_unwrapped(schedulers), key=_is_told_the_step):
            _move(scheduler, count)
        yield
    finally:
        restore()


def told_the_step(schedulers: Any) -> list[Any]:
    """Those that have not yet set the coming update's settings when the last update is done."""
    return list(filter(_is_told_the_step, _unwrapped(schedulers)))


@contextmanager
def moving(
    schedulers: Any, count: int, groups: Sequence[dict[str, Any]], *, since: int
) -> Iterator[None]:
    """Bring schedulers to a step. If the block raises, they and the groups are as they were.

    Args:
        schedulers: One, several or none.
        count: The number of the update that they are to prepare.
        groups: The parameter groups that they write to.
        since: The step at which they stand. A function of the step may act at some steps only, so
            it is called for all from there on.
    """
    restore, told = _snapshot_all(schedulers, groups), told_the_step(schedulers)
    try:
        for scheduler in _unwrapped(schedulers):
            if not _is_told_the_step(scheduler):
                _move(scheduler, count)
        for scheduler in told:
            _move(scheduler, *range(since, count))
        undo_last_call = _snapshot(groups)
        for scheduler in told:
            _move(scheduler, count)
        yield
        # The user's loop will call it for this step too, and `lr *= 0.1` must not act twice.
        once = _numbers(groups)
        for scheduler in told:
            _move(scheduler, count)
        if _numbers(groups) != once:
            undo_last_call()
    except BaseException:
        restore()
        raise


def _numbers(groups: Sequence[dict[str, Any]]) -> list[str]:
    return [repr(x) for group in groups for key, x in group.items() if key != "params"]


def _move(scheduler: Any, *steps: int) -> None:
    with undisturbed():
        is_told = _is_told_the_step(scheduler)
        function = _before_each_update(scheduler) if is_told else partial(_count_to, scheduler)
        for step in steps:
            try:
                function(step)
            except OptxError:
                raise
            except Exception as error:
                raise failure("the torch scheduler", f"at step {step:,}", error) from error


def _count_to(scheduler: Any, count: int) -> None:
    now = scheduler_steps(scheduler)[0]
    if isinstance(scheduler, RecipeScheduler):
        scheduler._ours._go_to(count)
    elif isinstance(scheduler, LambdaLR):
        private_torch.set_count(scheduler, count)
        scheduler.step()
    elif now > count:
        raise OptxError(
            f"the scheduler ({type(scheduler).__name__}) is at step {now} and cannot go back to "
            f"{count}: build the optimizer and its scheduler anew"
        )
    else:  # Most schedulers work out each rate from the one before.
        for _ in range(count - now):
            scheduler.step()


def planned_length(scheduler: Any) -> int | None:
    """The length of the run that a scheduler was made for, if it states one."""
    (scheduler,) = _unwrapped([scheduler])
    if _is_timm(scheduler):
        has_cycles = hasattr(scheduler, "get_cycle_length") and not counts_epochs(scheduler)
        return int(scheduler.get_cycle_length()) if has_cycles else None
    match scheduler:
        case lr_scheduler.OneCycleLR():
            return int(scheduler.total_steps)
        case lr_scheduler.CosineAnnealingLR():
            return int(scheduler.T_max)
        case lr_scheduler.PolynomialLR():
            return int(scheduler.total_iters)
        case lr_scheduler.SequentialLR():
            last = planned_length(private_torch.inner_schedulers(vars(scheduler))[-1])
            return last and last + max(private_torch.milestones(scheduler), default=0)
        case lr_scheduler.LambdaLR():  # Those of `transformers` are partial functions.
            keywords = getattr(scheduler.lr_lambdas[0], "keywords", {})
            if "num_stable_steps" in keywords:
                return sum(keywords[f"num_{part}_steps"] for part in ("warmup", "stable", "decay"))
            return int(keywords.get("num_training_steps") or 0) or None
    return None
