"""Read the parameter groups and state of torch optimizers, ours and other people's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from optx.spec.algorithms import AdamW, AdamWScale, Algorithm, Muon, StableAdamW, running
from optx.spec.algorithms.newton_schulz import COEFFICIENTS, NORM_GUARD
from optx.spec.errors import OptxError
from optx_torch.checkpoint import VERSION_KEY
from optx_torch.groups import from_settings

_KNOWN = (
    "torch.optim.AdamW, Adam without L2, torch.optim.Muon, optimi.StableAdamW, "
    "and its own AdamW, StableAdamW, AdamWScale and Muon"
)


@dataclass(frozen=True)
class Dialect:
    """A group's algorithm, and how its optimizer keeps state."""

    algorithm: Algorithm
    keys: Mapping[str, str]
    """The key in the state of each slot."""
    debiased: bool = False
    """optimi stores m̂ and v̂, and keeps the count in the group."""

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the algorithm's moments."""
        return tuple(slot for slot in self.keys if slot != "residue")

    def count(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> int | None:
        """The number of updates that a parameter has had, or `None` if that is not kept."""
        if not any(key in state for key in self.keys.values()):
            return 0
        count = state.get("step", group.get("step"))
        return None if count is None else int(count)

    def moments(self, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The state's arrays by slot, as they are stored."""
        arrays = {slot: state.get(key) for slot, key in self.keys.items()}
        if (residue := arrays["residue"]) is not None and residue.dtype == torch.uint8:
            arrays["residue"] = None  # optimi's Triton path keeps a placeholder.
        return {slot: array for slot, array in arrays.items() if array is not None}

    def to_raw(self, slot: str, count: int) -> float:
        """What to multiply a stored moment by, to get the slot's own quantity."""
        if not self.debiased or slot == "residue":
            return 1.0
        return float(1 - getattr(self.algorithm, {"mu": "b1", "nu": "b2"}[slot]) ** count)


def dialect(group: Mapping[str, Any], optimizer: torch.optim.Optimizer | None = None) -> Dialect:
    """Recognise a group by its keys, which a checkpoint has too, and by its optimizer's class."""
    name = type(optimizer).__name__ if optimizer else "this checkpoint's optimizer"
    for option in ("amsgrad", "maximize", "gradient_release"):
        if group.get(option):
            raise OptxError(f"{name} has {option}=True, which optx cannot express")
    algorithm = _algorithm(group, optimizer, name)
    if type(algorithm) not in (AdamW, StableAdamW, AdamWScale, Muon):
        raise OptxError(f"{type(algorithm).__name__} cannot be converted; optx converts {_KNOWN}")
    slots = running.slots_of(algorithm, (1, 1))
    keys = {name: slot.torch_key or name for name, slot in slots.items()} | {
        "residue": "kahan_comp"
    }
    if VERSION_KEY not in group and "momentum_sum" in keys:
        keys["momentum_sum"] = "momentum_buffer"
    return Dialect(algorithm, keys, debiased="beta1" in group)


def _algorithm(group: Mapping[str, Any], optimizer: Any, name: str) -> Algorithm:
    def is_a(*names: str) -> bool:
        return optimizer is None or any(cls.__name__ in names for cls in type(optimizer).__mro__)

    if VERSION_KEY in group:
        return from_settings(group)
    if "ns_coefficients" in group:
        if tuple(group["ns_coefficients"]) != COEFFICIENTS or group["eps"] != NORM_GUARD:
            raise OptxError(
                f"{name} has ns_coefficients={group['ns_coefficients']} and eps={group['eps']}, "
                "and optx can express only the defaults"
            )
        return Muon(
            group["momentum"],
            nesterov=group["nesterov"],
            ns_steps=group["ns_steps"],
            adjust_lr=group["adjust_lr_fn"] or "original",
        )
    if "backend_steps" in group:  # tinyworlds
        return Muon(
            group["momentum"],
            nesterov=group["nesterov"],
            ns_steps=group["backend_steps"],
            form="sum",
        )
    if "beta1" in group and "decouple_lr" in group and is_a("StableAdamW"):
        decay_by = "schedule" if group["decouple_lr"] else "lr"
        return StableAdamW(group["beta1"], b2=group["beta2"], eps=group["eps"], decay_by=decay_by)
    if "betas" in group and "eps" in group:
        b1, b2 = map(float, group["betas"])
        if ("correct_bias" in group and "use_state_dtype" in group) or (
            optimizer and is_a("AdamWScale")
        ):
            return AdamWScale(
                b1, b2=b2, eps=group["eps"], correct_bias=group.get("correct_bias", True)
            )
        if "amsgrad" in group and is_a("Adam", "AdamW"):
            decoupled = group.get("decoupled_weight_decay", True)
            if group["weight_decay"] and not decoupled:
                raise OptxError(
                    f"{name} with weight_decay={group['weight_decay']} is L2 decay, added to the "
                    "gradient, which optx cannot express; AdamW's decay is another thing"
                )
            by_schedule = optimizer is not None and is_a("DecoupledAdamW")
            return AdamW(b1, b2=b2, eps=group["eps"], decay_by="schedule" if by_schedule else "lr")
    raise OptxError(f"optx has no algorithm for {name}; it reads {_KNOWN}")
