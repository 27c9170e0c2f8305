"""`torch.optim`'s Adam, AdamW, SGD and Muon."""

from typing import Any

import torch

from optx.parity.adapters.dialects.base import Dialect, Group, derives_from
from optx.spec.algorithms import SGD, AdamW, Algorithm, Muon
from optx.spec.algorithms.newton_schulz import NORM_GUARD
from optx.spec.errors import OptxError


class TorchAdam(Dialect):
    def read_algorithm(self) -> Algorithm:
        b1, b2 = map(float, self.group["betas"])
        decay_by = "lr" if self.group.get("decoupled_weight_decay", True) else "gradient"
        return AdamW(b1, b2=b2, eps=float(self.group["eps"]), decay_by=decay_by)

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        # A tensor of its own: torch counts in place, so a shared one would run ahead.
        device = p.device if self.group.get("fused") or self.group.get("capturable") else "cpu"
        return {"step": torch.tensor(float(count), dtype=torch.float32, device=device)}


class TorchSGD(Dialect):
    counts_steps = False

    def read_algorithm(self) -> Algorithm:
        momentum = float(self.group["momentum"])
        dampening = float(self.group["dampening"]) if momentum else 0.0
        return SGD(momentum, nesterov=bool(self.group["nesterov"]), dampening=dampening)


class TorchMuon(Dialect):
    counts_steps = False

    def read_algorithm(self) -> Algorithm:
        group = self.group
        if group["eps"] != NORM_GUARD:
            raise OptxError(
                f"torch's Muon has eps={group['eps']}, and optx can express only {NORM_GUARD}"
            )
        return Muon(
            float(group["momentum"]),
            nesterov=bool(group["nesterov"]),
            ns_steps=group["ns_steps"],
            adjust_lr=group["adjust_lr_fn"] or "original",
            ns_coefficients=tuple(group["ns_coefficients"]),
        )


def recognise(group: Group, optimizer: Any) -> Dialect | None:
    for dialect, name, keys in (
        (TorchAdam, "Adam", {"betas", "eps", "amsgrad"}),
        (TorchSGD, "SGD", {"momentum", "dampening", "nesterov"}),
        (TorchMuon, "Muon", {"ns_coefficients", "ns_steps", "adjust_lr_fn", "nesterov", "eps"}),
    ):
        if keys <= group.keys() and derives_from(optimizer, "torch", name):
            return dialect(group, optimizer)
    return None
