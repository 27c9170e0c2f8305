"""What a trainer does around the optimizer that would change the recipe's run.

No trainer tells an optimizer that it clips, and two of them clip by default. So the optimizer
looks at its callers, before its first update. Nor does a scheduler tell it that it is attached, so
it also looks at who reads its groups.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from optx.spec.errors import OptxError
from optx.spec.recipe import Recipe

_DEEPSPEED = "deepspeed.runtime.engine"
_SCHEDULERS = (
    "torch.optim.lr_scheduler",
    "timm.scheduler.scheduler",
    "deepspeed.runtime.lr_schedules",
)
_LIGHTNING = ("Lightning's gradient_clip_val", lambda trainer: trainer.gradient_clip_val)
# DeepSpeed is first, since it clips in the place of any trainer that runs it.
_CLIPPERS: dict[str, tuple[str, Callable[[Any], float | None]]] = {
    _DEEPSPEED: ("DeepSpeed's gradient_clipping", lambda engine: engine.gradient_clipping()),
    "transformers.trainer": ("the Trainer's max_grad_norm", lambda t: t.args.max_grad_norm),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
}


class Clipping(NamedTuple):
    """A trainer's own clipping."""

    setting: str
    limit: float | None


def _frames(*modules: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def _caller(module: str) -> Any:
    """The innermost object of a module whose method has led here, or `None`."""
    selves = (frame.f_locals.get("self") for frame in _frames(module))
    return next((found for found in selves if found is not None), None)


def clipping() -> Clipping | None:
    """That of the trainer which is stepping the optimizer, if it is a known one."""
    for module, (setting, read) in _CLIPPERS.items():
        if (trainer := _caller(module)) is not None:
            return Clipping(setting, read(trainer) or None)
    return None


def refuse_other_clipping(
    theirs: Clipping, recipe: Recipe, *, must_clip: bool, has_idle_gradients: bool
) -> None:
    """A trainer may clip only where the result is that of the recipe's clipping.

    Args:
        theirs: The trainer's clipping.
        recipe: The recipe.
        must_clip: Whether only the trainer sees all of the gradients.
        has_idle_gradients: Whether its norm would include parameters that the recipe's leaves out.
    """
    ours = recipe.clip_norm
    if must_clip and ours is not None and has_idle_gradients:
        raise OptxError(
            f"only DeepSpeed can apply clip_norm={ours} to its flat pieces, and its norm includes "
            "groups before their start_step: take one of the two out of the recipe"
        )
    if must_clip:
        is_harmless = theirs.limit == ours
    elif theirs.limit is None or ours is None:
        is_harmless = theirs.limit is None
    else:
        is_harmless = theirs.limit >= ours and not has_idle_gradients
    if not is_harmless:
        raise OptxError(
            f"{theirs.setting}={theirs.limit or 0} would make another run than the recipe, which "
            f"has clip_norm={ours}: set it to {(ours or 0) if must_clip else 0}, and say in the "
            "recipe how to clip"
        )


def is_stock_scheduler() -> bool:
    """Whether a library's learning-rate scheduler has led here."""
    return any(_frames(*_SCHEDULERS))


def is_allocating_state() -> bool:
    """Whether this is the step on zeros that DeepSpeed's 16-bit wrappers take as they are built."""
    frames = _frames(*(f"deepspeed.runtime.fp16.{kind}_optimizer" for kind in ("fused", "unfused")))
    return any(frame.f_code.co_name == "initialize_optimizer_states" for frame in frames)


def scheduler_steps_per_call() -> int:
    """accelerate steps a scheduler once for each process."""
    frames = _frames("accelerate.scheduler")
    return next((int(frame.f_locals.get("num_processes", 1)) for frame in frames), 1)
