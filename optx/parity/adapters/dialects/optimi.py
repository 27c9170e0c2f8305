"""optimi's StableAdamW, Adam, AdamW, Lion and SGD."""

from typing import Any

import torch

from optx.parity.adapters.dialects.base import RESIDUE_KEY, Dialect, Group, State, derives_from
from optx.spec.algorithms import SGD, AdamW, Algorithm, Lion, Slot, StableAdamW
from optx.spec.algorithms.base import Shape


class Optimi(Dialect):
    def peak_rate(self) -> float:
        return float(self.group["max_lr"])

    def _decay_by(self) -> str:
        if self.group["decouple_lr"]:
            return "schedule"
        return "lr" if self.group.get("decouple_wd", True) else "gradient"

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        """optimi takes state without the residue's key for fresh, and Triton wants a tensor."""
        return {RESIDUE_KEY: self._placeholder(p, torch.uint8)}

    def _placeholder(self, p: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        return torch.zeros(1, dtype=dtype, device=p.device) if self.group.get("triton") else None

    def group_from(self, count: int) -> Group:
        has_half = any(p.dtype.itemsize == 2 for p in self.group["params"])
        return {"kahan_sum": True} if has_half and self.group["kahan_sum"] is None else {}


class OptimiAdam(Optimi):
    """It stores m̂ and v̂, and keeps the count in the group."""

    _algorithm: type[AdamW | StableAdamW] = AdamW

    def read_algorithm(self) -> Algorithm:
        b1, b2, eps = (float(self.group[key]) for key in ("beta1", "beta2", "eps"))
        return self._algorithm(b1, b2=b2, eps=eps, decay_by=self._decay_by())

    def stored_scale(self, name: str, count: int) -> float:
        return 1 / (1 - float(self.group[{"mu": "beta1", "nu": "beta2"}[name]]) ** count)

    def count(self, state: State, shape: Shape) -> int | None:
        return int(self.group["step"]) if state else 0

    def group_from(self, count: int) -> Group:
        step = torch.tensor(count, dtype=torch.int32, device="cpu")
        return super().group_from(count) | {"step": step, "setup": True}


class OptimiStableAdamW(OptimiAdam):
    _algorithm = StableAdamW

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        state = super().bookkeeping(count, p)
        state["eps_sq"] = torch.tensor(self.group["eps"] ** 2, dtype=p.dtype, device=p.device)
        if self.group.get("triton"):
            state["mean_square"] = self._placeholder(p, torch.float32)
        return state


class OptimiLion(Optimi):
    counts_steps = False

    def read_algorithm(self) -> Algorithm:
        return Lion(float(self.group["beta1"]), b2=float(self.group["beta2"]))

    def weight_decay(self) -> float:
        """Our Lion decays by the rate alone, so η₀ moves into λ."""
        decay = super().weight_decay()
        return decay / self.peak_rate() if decay and self.group["decouple_lr"] else decay


class OptimiSGD(Optimi):
    counts_steps = False

    def read_algorithm(self) -> Algorithm:
        momentum = float(self.group["momentum"])
        dampening = momentum if self.group["dampening"] else 0.0
        return SGD(momentum, dampening=dampening, decay_by=self._decay_by())

    def key(self, name: str, slot: Slot) -> str:
        return "exp_avg"

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        return super().bookkeeping(count, p) | {"exp_avg": self._placeholder(p, p.dtype)}


def recognise(group: Group, optimizer: Any) -> Dialect | None:
    # Adan and Ranger have Adam's keys, and these besides.
    if "decouple_lr" not in group or "beta3" in group or "alpha" in group:
        return None
    for dialect, name, keys in (
        (OptimiAdam, "Adam", {"beta1", "eps", "decouple_wd"}),
        (OptimiStableAdamW, "StableAdamW", {"beta1", "eps"}),
        (OptimiLion, "Lion", {"beta1"}),
        (OptimiSGD, "SGD", {"momentum", "dampening"}),
    ):
        if keys <= group.keys() and derives_from(optimizer, "optimi", name):
            return dialect(group, optimizer)
    return None
