"""Who steps an optimizer and who shares its model, and whether its recipe can run among them."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from optx.spec.errors import OptxError
from optx_torch import callers
from optx_torch.groups import ParamGroup, from_settings
from optx_torch.membership import Membership
from optx_torch.parallel import flattened, ranks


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
        self.wrapper = wrapper

    def _check_clipping(self) -> None:
        recipe = self.members.recipe
        if theirs := callers.clipping():
            is_idle = any(group.start_step for group in recipe.groups)
            # DeepSpeed's pieces hold only what the optimizer has, and so nothing that is Frozen.
            is_idle |= bool(self.members.frozen) and not self.steps_in_pieces
            callers.refuse_other_clipping(
                theirs, recipe, must_clip=self.steps_in_pieces, has_idle_gradients=is_idle
            )
        elif self.steps_in_pieces:
            flattened.refuse_clipping("a wrapper such as DeepSpeed", recipe)

    def _check_other_processes(self) -> None:
        recipe = self.members.recipe
        if self.replica_group is not None:
            ranks.refuse_false_replicas(self.members.held(), self.replica_group)
        if self.norm_group is not None and self.wrapper is None:
            self.copies = ranks.tied_copies(self.members.held(), self.norm_group)
        elif self.wrapper is None:
            if recipe.clip_norm is not None:
                ranks.refuse_other_parts(self.members.held(), f"clip_norm={recipe.clip_norm}")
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
