"""Who steps an optimizer and who shares its model, and whether its recipe can run among them.

No trainer tells an optimizer that it clips, and two of them clip by default. So the optimizer
looks at its callers, before its first update. Nor does a scheduler tell it that it is attached, so
it also looks at who reads its groups.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from optx.spec.errors import OptxError
from optx.spec.recipe import Recipe
from optx_torch.groups import ParamGroup, from_settings
from optx_torch.membership import Membership
from optx_torch.parallel import flattened, ranks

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


@dataclass
class Surroundings:
    """The trainer, the wrapper and the other processes. What would change the run is refused."""

    members: Membership
    norm_group: Any = None
    """The processes that hold the rest of the gradients."""
    wrapper: str | None = None
    """Who hands the optimizer flat pieces of tensors, if anyone."""
    has_stock_scheduler: bool = False
    is_checked: bool = False
    copies: frozenset[str] = frozenset()
    """The weights that are tied to one in an earlier pipeline stage."""
    replica_group: Any = None
    """The processes that have the same weights and gradients, and share out Muon's matrices."""

    @property
    def steps_in_pieces(self) -> bool:
        """Whether DeepSpeed clips, and then calls `step` for one flat tensor at a time."""
        return self.wrapper == flattened.DEEPSPEED

    @property
    def shows_all_gradients(self) -> bool:
        is_summed = self.wrapper == flattened.FSDP1 and self.norm_group is not None
        return self.wrapper is None or is_summed

    def require_all_gradients(self, setting: str) -> None:
        if not self.shows_all_gradients:
            flattened.refuse_setting(str(self.wrapper), setting, "all of the gradients")

    def check(self, groups: Sequence[ParamGroup]) -> None:
        """Before each step. Most of it is needed only before the first."""
        if not self.is_checked:
            for group in groups:
                self.check_pieces(group, range(len(group["params"])))
            self._check_clipping()
            self._check_other_processes()
            self._check_peft()
        rates = (
            self.members.origin(group).rate or self.members.recipe.schedule for group in groups
        )
        if self.has_stock_scheduler and not all(rate.is_constant for rate in rates):
            raise OptxError(
                "a stock scheduler is attached, but the recipe has a learning-rate curve of its "
                "own: give the recipe optx.schedules.constant, or leave the scheduler out"
            )
        self.is_checked = True

    def check_pieces(self, group: ParamGroup, indices: Sequence[int]) -> None:
        """Refuse an algorithm that needs whole tensors, if any of these is a flat piece."""
        if wrapper := self.members.wrapper_of(group, indices):
            self.note_wrapper(wrapper)
            algorithm = from_settings(group)
            flattened.refuse_whole_tensor_algorithm(wrapper, algorithm, group["param_names"])
            # DeepSpeed steps one group at a time, and none may move if another is refused.
            for name, origin in self.members.origins.items() if self.steps_in_pieces else ():
                flattened.refuse_whole_tensor_algorithm(wrapper, origin.algorithm, [name])

    def note_wrapper(self, wrapper: str) -> None:
        model = self.members.watch.model
        if wrapper == flattened.FSDP1 and self.norm_group is None:
            self.norm_group = None if model is None else flattened.fsdp1_group(model)
            if self.norm_group is None:
                flattened.refuse_clipping(wrapper, self.members.recipe)
        if self.members.recipe.ema is not None:
            flattened.refuse_setting(wrapper, "ema", "the model's own weights")
        self.wrapper = wrapper

    def _check_clipping(self) -> None:
        recipe = self.members.recipe
        if theirs := clipping():
            is_idle = any(group.start_step for group in recipe.groups)
            # DeepSpeed's pieces hold only what the optimizer has, and so nothing that is Frozen.
            is_idle |= bool(self.members.frozen) and not self.steps_in_pieces
            refuse_other_clipping(
                theirs, recipe, must_clip=self.steps_in_pieces, has_idle_gradients=is_idle
            )
        elif self.steps_in_pieces:
            flattened.refuse_clipping("a wrapper such as DeepSpeed", recipe)

    def _check_other_processes(self) -> None:
        recipe = self.members.recipe
        if self.replica_group is not None:
            ranks.refuse_false_replicas(self.members.held(), self.replica_group)
        if recipe.skip_nonfinite:
            self.require_all_gradients("skip_nonfinite")
        if self.norm_group is not None and self.wrapper is None:
            self.copies = ranks.tied_copies(self.members.held(), self.norm_group)
        elif self.wrapper is None:
            if recipe.clip_norm is not None:
                ranks.refuse_other_parts(self.members.held(), f"clip_norm={recipe.clip_norm}")
            elif recipe.skip_nonfinite:
                ranks.refuse_other_parts(self.members.held(), "skip_nonfinite")
            elif recipe.layer_decay:
                ranks.refuse_other_parts(self.members.held(), "layer-wise decay")

    def _check_peft(self) -> None:
        """peft's prompt tuning freezes a model, and keeps what it trains in a wrapper around it.

        Nothing leads from a module to its wrapper, so only the garbage collector can find that.
        """
        held, peft = set(self.members.held().values()), sys.modules.get("peft")
        if peft is None or all(p.requires_grad for p in held):
            return
        for wrapper in (x for x in gc.get_objects() if issubclass(type(x), peft.PeftModel)):
            prompts = getattr(wrapper, "prompt_encoder", nn.Module()).parameters()
            is_left_out = any(p.requires_grad and p not in held for p in prompts)
            if is_left_out and wrapper.base_model is self.members.watch.model:
                raise OptxError(
                    "peft has wrapped the model since the optimizer was built, and the prompts "
                    "that it added outside the model would not be trained: build the optimizer "
                    "from what get_peft_model returns"
                )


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
            f"{theirs.setting}={theirs.limit or 0} would clip differently from the recipe, which "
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


def is_trainer_logging() -> bool:
    """Whether Hugging Face's `Trainer` asks for the rate, which it does just after an update."""
    frames = _frames("transformers.trainer")
    return any(frame.f_code.co_name == "_get_learning_rate" for frame in frames)


def scheduler_steps_per_call() -> int:
    """accelerate steps a scheduler once for each process."""
    frames = _frames("accelerate.scheduler")
    return next((int(frame.f_locals.get("num_processes", 1)) for frame in frames), 1)
