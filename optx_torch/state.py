"""The arrays of state that a parameter has, under torch's keys."""

from typing import NamedTuple

import torch

from optx.spec.algorithms import Algorithm, Slot
from optx.spec.recipe import Recipe, slot_dtype, state_slots
from optx_torch.model import dtype_name


class Stored(NamedTuple):
    """A slot, as it is kept for one parameter."""

    key: str
    slot: Slot
    dtype: torch.dtype

    def fresh(self, p: torch.Tensor) -> torch.Tensor:
        """A slot with a shape of its own is whole in every process, even where `p` is sharded."""
        if self.slot.start == "parameter":
            return p.detach().to(self.dtype, copy=True)
        if self.slot.shape is None:
            return torch.full_like(p, self.slot.start, dtype=self.dtype, requires_grad=False)
        return torch.full(self.slot.shape, self.slot.start, dtype=self.dtype, device=p.device)


def stored_slots(recipe: Recipe, algorithm: Algorithm, p: torch.Tensor) -> dict[str, Stored]:
    name = dtype_name(p.dtype)
    dtype = getattr(torch, slot_dtype(recipe, name))
    slots = state_slots(recipe, algorithm, tuple(p.shape), name)
    return {name: Stored(slot.torch_key or name, slot, dtype) for name, slot in slots.items()}
