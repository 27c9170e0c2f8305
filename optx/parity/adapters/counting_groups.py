"""The optimizers of `schedulefree` and `pytorch_optimizer`, which keep state in their groups."""

from typing import Any

import torch

from optx.parity.adapters.torch_optimizers import Group, GroupAdapter, State
from optx.spec.algorithms import (
    SOAP,
    AdamW,
    AdEMAMix,
    Algorithm,
    NorMuon,
    Ops,
    ScheduleFreeAdamW,
    Slot,
    soap,
)
from optx.spec.algorithms.base import Shape
from optx.spec.errors import OptxError

_SCALARS = ("lr_max", "weight_sum")
_SIDES = ("rows", "columns")
_LISTS = {"GG": "gram", "Q": "basis"}
"""SOAP's keys, each with a list that has a matrix or an empty list for each axis."""


class _CountingGroup(GroupAdapter):
    _count_key = "step"

    def count(self, state: State, shape: Shape) -> int | None:
        return int(self.group.get(self._count_key, 0))

    def group_from(self, count: int) -> Group:
        return {self._count_key: count}

    def _require(self, **usual: Any) -> None:
        for key, value in usual.items():
            if (found := self.group.get(key, value)) != value:
                raise OptxError(
                    f"the torch optimizer has {key}={found!r}, which optx cannot express"
                )

    def _require_decoupled_decay(self) -> None:
        if self.weight_decay():
            self._require(weight_decouple=True, fixed_decay=False)


class ScheduleFree(_CountingGroup):
    _count_key = "k"

    def read_algorithm(self) -> Algorithm:
        self._require(r=0.0)
        (b1, b2), power = map(float, self.group["betas"]), self.group["weight_lr_power"]
        return ScheduleFreeAdamW(b1, b2=b2, eps=self.group["eps"], weight_lr_power=power)

    def warm_up(self, count: int) -> float:
        return float(min(1.0, (count + 1) / (self.group["warmup_steps"] or 1)))

    def group_from(self, count: int) -> Group:
        return super().group_from(count) | {"train_mode": True}

    def gathered(self, state: State, group: Group) -> dict[str, Any]:
        if state and not group["train_mode"]:
            raise OptxError(
                "the schedule-free optimizer is in eval mode, where the model holds the averaged "
                "weights: call optimizer.train() before its weights and its state are read"
            )
        scalars = {key: torch.tensor(group[key], dtype=torch.float64) for key in _SCALARS}
        return {**state, **scalars} if state else {}

    def scattered(self, state: State) -> tuple[dict[str, Any], Group]:
        scalars = {key: float(state[key]) for key in _SCALARS if key in state}
        fresh = {"lr_max": -1.0, "weight_sum": 0.0}
        return {key: x for key, x in state.items() if key not in _SCALARS}, fresh | scalars


class StockAdEMAMix(_CountingGroup):
    def read_algorithm(self) -> Algorithm:
        self._require(t_alpha_beta3=None, cautious=False, stable_adamw=False)
        self._require_decoupled_decay()
        b1, b2, b3 = self.group["betas"]
        return AdEMAMix(b1, b2=b2, b3=b3, alpha=self.group["alpha"], eps=self.group["eps"])


class StockNorMuon(_CountingGroup):
    """Its groups without `use_muon` get AdamW."""

    def read_algorithm(self) -> Algorithm:
        group = self.group
        self._require_decoupled_decay()
        if not group["use_muon"]:
            return AdamW(group["betas"][0], b2=group["betas"][1], eps=group["eps"])
        self._require(update_scale="preserve_norm")
        triples = group["ns_coeffs"]
        each = [triples[min(step, len(triples) - 1)] for step in range(group["ns_steps"])]
        return NorMuon(
            group["momentum"],
            nesterov=group["nesterov"],
            ns_steps=group["ns_steps"],
            ns_coefficients=tuple(triples[0]) if len(triples) == 1 else tuple(each),
            adjust_lr="match_rms_adamw" if group["use_adjusted_lr"] else "original",
            b2=group["beta2"],
            eps=group["eps"],
        )


class StockSOAP(_CountingGroup):
    def read_algorithm(self) -> Algorithm:
        group = self.group
        self._require(shampoo_beta=None, merge_dims=False, precondition_1d=False)
        self._require(correct_bias=True, normalize_gradient=False)
        return SOAP(
            group["betas"][0],
            b2=group["betas"][1],
            eps=group["eps"],
            precondition_every=group["precondition_frequency"],
            max_dim=group["max_precondition_dim"],
        )

    def slots(self, shape: Shape) -> dict[str, Slot]:
        if len(shape) > 2:
            raise OptxError(
                f"this SOAP rotates every axis of a tensor of shape {shape}, and optx's rotates two"
            )
        return dict(super().slots(shape))

    def gathered(self, state: State, group: Group) -> dict[str, Any]:
        found = {key: state[key] for key in ("exp_avg", "exp_avg_sq") if key in state}
        for key, slot in _LISTS.items():
            matrices = zip(_SIDES, state.get(key, ()), strict=False)
            found |= {f"{slot}_{side}": x for side, x in matrices if len(x)}
        if "exp_avg" in found:  # Theirs is kept in the parameter's axes, and ours in the bases.
            found["exp_avg"] = soap.rotate(Ops(torch), found["exp_avg"], _bases(found))
        return found

    def scattered(self, state: State) -> tuple[dict[str, Any], Group]:
        if not state:
            return {}, {}
        average = soap.rotate(Ops(torch), state["exp_avg"], soap.inverses(_bases(state)))
        own = {"exp_avg": average, "exp_avg_sq": state["exp_avg_sq"]}
        sides = _SIDES[: state["exp_avg"].ndim]
        own |= {key: [state.get(f"{slot}_{x}", []) for x in sides] for key, slot in _LISTS.items()}
        own["precondition_frequency"] = self.group["precondition_frequency"]
        return own | {"shampoo_beta": self.group["betas"][1]}, {}


def _bases(state: State) -> soap.Bases:
    found = {side: state.get(f"basis_{side}") for side in _SIDES}
    return {side: x.to(state["exp_avg"].dtype) for side, x in found.items() if x is not None}
