"""The Adafactor of `transformers`."""

from typing import Any

import torch

from optx.parity.adapters.dialects.base import Dialect, Group, derives_from
from optx.spec.algorithms import Adafactor, Algorithm, Slot
from optx.spec.algorithms.base import Shape


class TransformersAdafactor(Dialect):
    def read_algorithm(self) -> Algorithm:
        group = self.group
        return Adafactor(
            form="transformers",
            decay_rate=-group["decay_rate"],
            multiply_by_parameter_scale=bool(group["scale_parameter"]),
            clipping_threshold=group["clip_threshold"],
            momentum=group["beta1"],
            eps=group["eps"][0],
            min_parameter_scale=group["eps"][1],
            relative_step=bool(group["relative_step"]),
            warmup_init=bool(group["warmup_init"]),
        )

    def rate(self) -> float:
        """With a relative step, it ignores whatever the group says."""
        return 1.0 if self.group["relative_step"] else super().rate()

    def stored_shape(self, name: str, slot: Slot, shape: Shape) -> Shape:
        """It drops the axis that it averages over."""
        return {"nu_rows": shape[:-1], "nu_columns": shape[:-2] + shape[-1:]}.get(name, shape)

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        return dict.fromkeys(super().dtypes(p), torch.promote_types(p.dtype, torch.float32))

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        # Each step measures the parameter anew, but `AdafactorSchedule` reads this before that.
        rms = torch.linalg.vector_norm(p.detach(), dtype=torch.promote_types(p.dtype, torch.float))
        return {"step": count, "RMS": rms / max(p.numel(), 1) ** 0.5}


def recognise(group: Group, optimizer: Any) -> Dialect | None:
    keys = {"relative_step", "scale_parameter", "warmup_init", "clip_threshold", "decay_rate"}
    if keys <= group.keys() and derives_from(optimizer, "transformers", "Adafactor"):
        return TransformersAdafactor(group, optimizer)
    return None
