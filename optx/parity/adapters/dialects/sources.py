"""The optimizers that the presets' sources wrote themselves, known by their groups' keys."""

from typing import Any

import torch

from optx.parity.adapters.dialects.base import RESIDUE_KEY, Dialect, Group
from optx.parity.adapters.dialects.torch_optim import TorchAdam
from optx.spec.algorithms import AdamWScale, Algorithm, Muon, Slot, running


class TinyworldsMuon(Dialect):
    counts_steps = False

    def read_algorithm(self) -> Algorithm:
        group = self.group
        return Muon(
            float(group["momentum"]),
            nesterov=bool(group["nesterov"]),
            ns_steps=group["backend_steps"],
            form="sum",
        )

    def key(self, name: str, slot: Slot) -> str:
        return "momentum_buffer"


class FlashT5AdamWScale(TorchAdam):
    def read_algorithm(self) -> Algorithm:
        b1, b2 = map(float, self.group["betas"])
        return AdamWScale(b1, b2=b2, eps=self.group["eps"], correct_bias=self.group["correct_bias"])

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        chosen = self.group["use_state_dtype"]
        return {
            name: dtype if name == running.RESIDUE else chosen or dtype
            for name, dtype in super().dtypes(p).items()
        }

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        return super().bookkeeping(count, p) | {RESIDUE_KEY: None}


def recognise(group: Group, optimizer: Any) -> Dialect | None:
    if {"backend_steps", "momentum", "nesterov"} <= group.keys():
        return TinyworldsMuon(group, optimizer)
    if {"betas", "eps", "correct_bias", "use_state_dtype"} <= group.keys():
        return FlashT5AdamWScale(group, optimizer)
    return None
