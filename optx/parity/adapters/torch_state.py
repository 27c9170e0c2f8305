"""A torch run's optimizer state, parameter by parameter, whatever optimizer keeps it."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from optx.parity.adapters.torch_groups import Dialect, dialect
from optx.parity.adapters.torch_precision import AtLeast
from optx.parity.adapters.torch_setup import real_optimizers
from optx.parity.adapters.user_code import undisturbed
from optx.spec import checks
from optx.spec.algorithms import Muon
from optx.spec.errors import OptxError, listing
from optx.spec.tensors import is_half
from optx_torch import RecipeOptimizer, shards
from optx_torch.model import dtype_name
from optx_torch.state import stored_slots

Moments = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Member:
    """One trained parameter."""

    name: str
    p: torch.Tensor
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    dialect: Dialect

    @property
    def state(self) -> Mapping[str, Any]:
        return self.optimizer.state.get(self.p, {})  # type: ignore[no-any-return]

    @property
    def count(self) -> int | None:
        return self.dialect.count(self.group, self.state)

    def dtypes(self) -> dict[str, torch.dtype]:
        """The slots that its optimizer keeps for it."""
        algorithm, name = self.dialect.algorithm, dtype_name(self.p.dtype)
        if isinstance(self.optimizer, RecipeOptimizer):
            slots = stored_slots(self.optimizer.recipe, algorithm, self.p)
            return {slot: stored.dtype for slot, stored in slots.items()}
        dtypes = dict.fromkeys(
            self.dialect.slots, self.group.get("use_state_dtype") or self.p.dtype
        )
        if is_half(name) and self.group.get("kahan_sum", False) is not False:
            dtypes["residue"] = self.p.dtype
        return dtypes

    def state_from(self, moments: Moments, count: int, p: torch.Tensor) -> dict[str, Any]:
        """Its optimizer's own form of `moments`, for the parameter `p` or a copy of it."""
        state: dict[str, Any] = {}
        for slot, dtype in self.dtypes().items():
            x = in_slot(moments, slot, self.dialect) if slot != "residue" else moments.get(slot)
            x = (
                torch.zeros(p.shape)
                if x is None
                else scaled(x, 1 / self.dialect.to_raw(slot, count))
            )
            # In the parameter's own strides: the fused kernel reads nonsense from any others.
            state[self.dialect.keys[slot]] = shards.copy_like(x.to(dtype), p)
        if isinstance(self.optimizer, RecipeOptimizer):
            state["step"] = count
        elif self.dialect.debiased:
            state |= {
                "eps_sq": torch.tensor(self.group["eps"] ** 2, dtype=p.dtype, device=p.device)
            }
            state.setdefault("kahan_comp", None)
            if self.group.get("triton"):
                state["mean_square"] = torch.zeros(1, device=p.device)
                if state["kahan_comp"] is None:
                    state["kahan_comp"] = torch.zeros(1, dtype=torch.uint8, device=p.device)
        elif not isinstance(self.dialect.algorithm, Muon):
            # A tensor of its own: torch counts in place, so a shared one would run ahead.
            on_device = self.group.get("fused") or self.group.get("capturable")
            state["step"] = torch.tensor(
                float(count), dtype=torch.float32, device=p.device if on_device else "cpu"
            )
            if "kahan_sum" in self.group:
                state.setdefault("kahan_comp", None)
        return state

    def group_from(self, count: int) -> dict[str, Any]:
        """What its group must say after `count` updates."""
        if not self.dialect.debiased:
            return {}
        kahan = {"kahan_sum": True} if "residue" in self.dtypes() else {}
        return {"step": torch.tensor(count, dtype=torch.int32), "setup": True, **kahan}

    def probe(
        self, p: torch.Tensor, g: float, state: Mapping[str, Any], **settings: Any
    ) -> torch.Tensor:
        """The update that the real optimizer makes to a copy `p`. It overwrites `p`."""
        wide = {
            key: shards.whole(x).to(p.device, p.dtype, copy=True)
            if torch.is_tensor(x) and x.is_floating_point() and key != "step"
            else copy.deepcopy(x)
            for key, x in state.items()
        }
        clone = object.__new__(type(self.optimizer))
        vars(clone).update({key: x for key, x in vars(self.optimizer).items() if key != "step"})
        if isinstance(clone, RecipeOptimizer):
            clone.recipe = replace(clone.recipe, clip_norm=None)
            clone._origins, clone._updates = {}, self.group.get("start_step", 0)
            wide.pop("kahan_comp", None)
        for key in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            setattr(clone, key, {})
        own = copy.deepcopy(
            {k: x for k, x in self.group.items() if k not in ("params", "param_names")}
        )
        own |= {"kahan_sum": False} if "kahan_sum" in own else {}
        clone.param_groups = [{**own, **settings, "params": [p], "param_names": [self.name]}]
        clone.state = defaultdict(dict, {p: wide})
        before, p.grad = p.clone(), torch.full_like(p, g)
        with undisturbed(), AtLeast(p.dtype):
            clone.step()
        p.grad = None
        return p.sub_(before)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x if factor == 1 else x.to(torch.promote_types(x.dtype, torch.float32)) * factor


def in_slot(moments: Moments, slot: str, dialect: Dialect) -> torch.Tensor | None:
    """A moment by its slot. Muon's two forms differ by the factor 1 - μ."""
    if slot in moments or not isinstance(dialect.algorithm, Muon):
        return moments.get(slot)
    other, power = {"momentum": ("momentum_sum", 1), "momentum_sum": ("momentum", -1)}.get(
        slot, ("", 0)
    )
    return (
        scaled(moments[other], (1 - cast(float, dialect.algorithm.momentum)) ** power)
        if other in moments
        else None
    )


def raw_moments(dialect: Dialect, state: Mapping[str, Any], count: int) -> dict[str, torch.Tensor]:
    return {
        slot: scaled(x, dialect.to_raw(slot, count)) for slot, x in dialect.moments(state).items()
    }


def members(parameters: Mapping[str, torch.Tensor], optimizer: Any) -> dict[str, Member]:
    """The trained parameters, found by identity and so never by position."""
    optimizers = real_optimizers(optimizer)
    if not optimizers:
        raise checks.refuse(
            "optimizer",
            optimizer,
            "a torch optimizer, a list of them or a wrapper (load_checkpoint reads saved state)",
        )
    names = {p: name for name, p in parameters.items()}
    found: dict[str, Member] = {}
    for real in optimizers:
        for group in real.param_groups:
            if group.get("start_step"):
                raise OptxError(
                    "a group with a start_step cannot be converted: JAX keeps one count"
                )
            dialect_of_group = dialect(group, real)
            for p in group["params"]:
                if p not in names:
                    raise OptxError(
                        f"the optimizer holds a parameter {tuple(p.shape)} that is not the model's"
                    )
                if names[p] in found:
                    raise OptxError(
                        f"{names[p]} is in the optimizer twice, so it takes two steps at a time"
                    )
                if p.requires_grad:
                    found[names[p]] = Member(names[p], p, real, group, dialect_of_group)
    return found


def common_count(counts: Mapping[str, int | None], scheduler_steps: Sequence[int]) -> int | None:
    """The one count that JAX keeps. It is `None` where nothing keeps one."""
    by_count: dict[int, list[str]] = {}
    for name, count in counts.items():
        if count is not None:
            by_count.setdefault(count, []).append(name)
    uncounted = [name for name, count in counts.items() if count is None]
    if len(by_count) > 1 or (0 in by_count and uncounted):
        parts = [f"{count} for {listing(names, 4)}" for count, names in sorted(by_count.items())]
        parts += [f"some for {listing(uncounted, 4)}"] * (len(by_count) == 1)
        raise OptxError(
            "the parameters have had different numbers of updates, and JAX keeps one count: "
            f"{'; '.join(parts)}. "
            "Freeze those that never get a gradient"
        )
    count = next(iter(by_count), next(iter(scheduler_steps), None))
    if off := [step for step in scheduler_steps if step != count]:
        raise OptxError(
            f"the scheduler is at step {off[0]}, but the optimizer has made {count} updates"
        )
    return count
