"""How each library's torch optimizers name their settings and keep their state."""

import copy
import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import optx_torch
from optx import schedules
from optx.spec.algorithms import (
    SGD,
    SOAP,
    Adafactor,
    AdamW,
    AdamWScale,
    AdEMAMix,
    Algorithm,
    Lion,
    Muon,
    NorMuon,
    Ops,
    RMSprop,
    ScheduleFreeAdamW,
    Slot,
    StableAdamW,
    running,
    soap,
)
from optx.spec.algorithms.base import Shape
from optx.spec.algorithms.newton_schulz import NORM_GUARD
from optx.spec.errors import OptxError
from optx.spec.recipe import Group as RecipeGroup
from optx.spec.recipe import Recipe
from optx.spec.tensors import Form
from optx_torch.checkpoint import UPDATES_KEY
from optx_torch.groups import from_settings, names_of
from optx_torch.parallel import shards
from optx_torch.state import COMPENSATION_KEY, stored_slots

Group = dict[str, Any]
State = Mapping[str, Any]
"""One parameter's entry in an optimizer's `state`."""
Moments = Mapping[str, torch.Tensor]
"""One parameter's arrays as its algorithm defines them, by the name of their slot."""

ENGINE_SLOTS = {running.COMPENSATION: COMPENSATION_KEY, running.AVERAGE: running.AVERAGE}
"""The slots that an optimizer may keep beside its algorithm's, and their keys in its state."""
_SCALARS = ("lr_max", "weight_sum")
"""The slots that `schedulefree` keeps once for a group."""
_SIDES = ("rows", "columns")
_LISTS = {"GG": "gram", "Q": "basis"}
"""SOAP's keys, each with a list that has a matrix or an empty list for each axis."""


@dataclass(eq=False)
class GroupAdapter(ABC):
    """Reads and writes one parameter group, and the state of its parameters.

    Attributes:
        group: The group, live or from a checkpoint.
        optimizer: Its optimizer, or `None` for a checkpoint.
        counts_steps: Whether the optimizer keeps a count.
        tensor_form: How its Muon reads a tensor. Others' know no modules, and see one matrix.
    """

    group: Group
    optimizer: Any
    tensor_form: Form = field(default="convolution", kw_only=True)
    counts_steps = True

    @abstractmethod
    def read_algorithm(self) -> Algorithm:
        """The algorithm, with the settings that the group holds now."""

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        return self.read_algorithm()

    def for_tensor(self, p: torch.Tensor) -> "GroupAdapter":
        """The adapter for one of the group's parameters."""
        return self

    def rate(self) -> float:
        return float(self.group["lr"])

    def warm_up(self, count: int) -> float:
        """What the optimizer itself multiplies its rate by, after `count` updates."""
        return 1.0

    def peak_rate(self) -> float:
        """The η₀ of an algorithm that decays by the schedule."""
        return float(self.group.get("initial_lr") or self.group["lr"])

    def weight_decay(self) -> float:
        """λ, as the algorithm means it."""
        return float(self.group.get("weight_decay", 0.0))

    def age(self, count: int) -> int:
        """How many of the run's first `count` updates the group takes part in."""
        return count

    def slots(self, shape: Shape) -> Mapping[str, Slot]:
        return running.slots_of(self.algorithm, shape, self.tensor_form)

    def key(self, name: str, slot: Slot) -> str:
        """Where the optimizer keeps a slot."""
        return slot.torch_key or name

    def stored_shape(self, name: str, slot: Slot, shape: Shape) -> Shape:
        return shape if slot.shape is None else slot.shape

    def stored_scale(self, name: str, count: int) -> float:
        """What a slot is multiplied by where it is stored."""
        return 1.0

    def gathered(self, state: State, group: Group) -> State:
        """A parameter's state with each slot under a key, wherever the optimizer keeps it.

        The other methods take and give state in this form.
        """
        return state

    def scattered(self, state: State) -> tuple[dict[str, Any], Group]:
        """The reverse: the parameter's entry in the optimizer, and what goes into its group."""
        return dict(state), {}

    def count(self, state: State, shape: Shape) -> int | None:
        """The number of updates that the run has made, or `None` if that is not kept."""
        if "step" in state:
            return int(state["step"])
        return None if state or not self.slots(shape) else 0

    def fits(self, state: State, shape: Shape) -> bool:
        """Whether saved state can be that of a parameter of this shape."""
        wanted = {
            self.key(name, slot): self.stored_shape(name, slot, shape)
            for name, slot in self.slots(shape).items()
        }
        held = {key: getattr(state.get(key), "shape", None) for key in wanted}
        return held == wanted or not any(getattr(x, "ndim", 0) for x in state.values())

    def moments(self, state: State, shape: Shape, count: int) -> dict[str, torch.Tensor]:
        """The state's arrays, for reading. A parameter that has not stepped has none."""
        found = {}
        for name, slot in self.slots(shape).items() if self.age(count) else ():
            if (x := state.get(self.key(name, slot))) is not None:
                x = x if slot.shape is None else x.reshape(slot.shape)
                found[name] = scaled(x, 1 / self.stored_scale(name, count))
        for name, key in ENGINE_SLOTS.items() if self.age(count) else ():
            # optimi's Triton path keeps a placeholder for the compensation.
            if (x := state.get(key)) is not None and x.is_floating_point() and x.shape == shape:
                found[name] = x
        return found

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        """The slots that the optimizer keeps for a parameter, Kahan compensation included."""
        dtypes = dict.fromkeys(self.slots(tuple(p.shape)), p.dtype)
        if p.dtype.itemsize == 2 and self.group.get("kahan_sum", False) is not False:
            dtypes[running.COMPENSATION] = p.dtype
        return dtypes

    def state_from(
        self, moments: Moments, count: int, p: torch.Tensor, dtypes: Mapping[str, torch.dtype]
    ) -> dict[str, Any]:
        """The optimizer's own form of `moments`, for a parameter or a copy of it."""
        state, shape = self.bookkeeping(count, p), tuple(p.shape)
        for name, slot in self.slots(shape).items():
            x = scaled(moments[name], self.stored_scale(name, count)).to(dtypes[name])
            if slot.shape is None:
                # In the parameter's own strides: the fused kernel reads nonsense from any others.
                state[self.key(name, slot)] = shards.copy_like(x, p)
            else:
                x = x.reshape(self.stored_shape(name, slot, shape))
                state[self.key(name, slot)] = x.to(
                    p.device, copy=True, memory_format=torch.contiguous_format
                )
        # An average that is not given starts from the weights at the next step.
        for name in ENGINE_SLOTS.keys() & dtypes.keys() & moments.keys():
            state[ENGINE_SLOTS[name]] = shards.copy_like(moments[name].to(dtypes[name]), p)
        if running.COMPENSATION in dtypes.keys() - moments.keys():
            state[COMPENSATION_KEY] = torch.zeros_like(
                p.detach(), dtype=dtypes[running.COMPENSATION]
            )
        return state

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        """What a parameter's state holds besides the slots, after `count` updates."""
        return {}

    def unstarted_state(self) -> dict[str, Any]:
        """The state of a parameter before its first update."""
        return {}

    def group_from(self, count: int) -> Group:
        """What the group must say after `count` updates."""
        return {}

    def step(self, p: torch.Tensor, state: dict[str, Any], count: int, **settings: Any) -> None:
        """Make update number `count` with the real optimizer, on copies that it overwrites."""
        own, held = self.scattered(state)
        group = step_alone(self.optimizer, settings_of(self.group | settings | held), p, own)
        state.update(self.gathered(own, group))


def settings_of(group: Group) -> Group:
    """A copy of the group without its parameters, and with no Kahan summation."""
    own = {key: x for key, x in group.items() if key not in ("params", "param_names")}
    return copy.deepcopy(own) | ({"kahan_sum": False} if "kahan_sum" in own else {})


def step_alone(optimizer: Any, settings: Group, p: torch.Tensor, state: dict[str, Any]) -> Group:
    """Step a clone of the optimizer that has only `p`, and no hooks. Returns the clone's group."""
    clone = object.__new__(type(optimizer))
    vars(clone).update({key: x for key, x in vars(optimizer).items() if key != "step"})
    clone._optimizer_step_pre_hooks, clone._optimizer_step_post_hooks = {}, {}
    clone.param_groups = [{**settings, "params": [p], "param_names": ["probe"]}]
    clone.state = defaultdict(dict, {p: state})
    clone.step()
    state.update(clone.state[p])
    return dict(clone.param_groups[0])


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x if factor == 1 else x.to(torch.promote_types(x.dtype, torch.float32)) * factor


class Ours(GroupAdapter):
    """`optx_torch`'s optimizer, which runs every registered algorithm."""

    def read_algorithm(self) -> Algorithm:
        return from_settings(self.group)

    def peak_rate(self) -> float:
        return float(self.group["peak_lr"])

    def age(self, count: int) -> int:
        return max(0, count - int(self.group.get("start_step", 0)))

    def count(self, state: State, shape: Shape) -> int | None:
        start, age = int(self.group.get("start_step", 0)), int(state.get("step", 0))
        made = self.optimizer._clock.updates if self.optimizer else self.group.get(UPDATES_KEY, 0)
        return start + age if age > 0 else min(start, int(made))

    def for_tensor(self, p: torch.Tensor) -> GroupAdapter:
        return replace(self, tensor_form=self.optimizer._members.form(self._names[p]))

    @functools.cached_property
    def _names(self) -> dict[torch.Tensor, str]:
        return dict(zip(self.group["params"], names_of(self.group), strict=True))

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        slots = stored_slots(self.optimizer.recipe, self.algorithm, p, self.tensor_form)
        return {name: stored.dtype for name, stored in slots.items()}

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        return {"step": self.age(count)}

    def unstarted_state(self) -> dict[str, Any]:
        return {"step": 0}

    def step(self, p: torch.Tensor, state: dict[str, Any], count: int, **settings: Any) -> None:
        """It uses a new optimizer, which neither clips nor follows a schedule."""
        if self.age(count + 1):
            group = self.group | settings
            rule = RecipeGroup(self.algorithm, cautious_decay=group.get("cautious_decay", False))
            holder = torch.nn.ParameterDict({"probe": p})
            ema = self.optimizer.recipe.ema
            ema = ema(count) if isinstance(ema, schedules.Schedule) else ema
            optimizer, _ = optx_torch.build(
                Recipe([rule], schedules.constant(1.0), ema=ema), holder
            )
            kept = ("lr", "peak_lr", "weight_decay", "cautious_decay")
            optimizer.param_groups[0].update({key: group[key] for key in kept if key in group})
            optimizer.state[p], optimizer._surroundings.is_checked = state, True
            tensors = optimizer._members.watch.tensors
            tensors["probe"] = replace(
                tensors["probe"],
                is_convolution=self.tensor_form == "convolution",
                fan_in_first=self.tensor_form == "inputs first",
            )
            optimizer.step()


class TorchAdam(GroupAdapter):
    def read_algorithm(self) -> Algorithm:
        b1, b2 = map(float, self.group["betas"])
        decay_by = "lr" if self.group.get("decoupled_weight_decay", True) else "gradient"
        return AdamW(b1, b2=b2, eps=float(self.group["eps"]), decay_by=decay_by)

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        # A tensor of its own: torch counts in place, so a shared one would run ahead.
        device = p.device if self.group.get("fused") or self.group.get("capturable") else "cpu"
        return {"step": torch.tensor(float(count), dtype=torch.float32, device=device)}


class TorchSGD(GroupAdapter):
    counts_steps = False

    def read_algorithm(self) -> Algorithm:
        momentum = float(self.group["momentum"])
        dampening = float(self.group["dampening"]) if momentum else 0.0
        return SGD(momentum, nesterov=bool(self.group["nesterov"]), dampening=dampening)


class TorchRMSprop(TorchAdam):
    def read_algorithm(self) -> Algorithm:
        alpha, eps, momentum = (float(self.group[key]) for key in ("alpha", "eps", "momentum"))
        return RMSprop(alpha, eps=eps, momentum=momentum, centered=bool(self.group["centered"]))


class TorchAdafactor(TorchAdam):
    def read_algorithm(self) -> Algorithm:
        return Adafactor(
            form="torch",
            decay_rate=-self.group["beta2_decay"],
            clipping_threshold=self.group["d"],
            eps=self.group["eps"][0],
            min_parameter_scale=self.group["eps"][1],
        )

    def key(self, name: str, slot: Slot) -> str:
        return {"nu": "variance", "nu_rows": "row_var", "nu_columns": "col_var"}[name]


class TorchMuon(GroupAdapter):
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


class Optimi(GroupAdapter):
    def peak_rate(self) -> float:
        return float(self.group["max_lr"])

    def _decay_by(self) -> str:
        if self.group["decouple_lr"]:
            return "schedule"
        return "lr" if self.group.get("decouple_wd", True) else "gradient"

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        """optimi takes state without this key for fresh, and its Triton path wants a tensor."""
        return {COMPENSATION_KEY: self._placeholder(p, torch.uint8)}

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


class TransformersAdafactor(GroupAdapter):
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


class TinyworldsMuon(GroupAdapter):
    """The Muon in the source code that `presets.tinyworlds` follows."""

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
    """The optimizer in the source code that `presets.flasht5` follows."""

    def read_algorithm(self) -> Algorithm:
        b1, b2 = map(float, self.group["betas"])
        return AdamWScale(b1, b2=b2, eps=self.group["eps"], correct_bias=self.group["correct_bias"])

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        chosen = self.group["use_state_dtype"]
        return {
            name: dtype if name == running.COMPENSATION else chosen or dtype
            for name, dtype in super().dtypes(p).items()
        }

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        return super().bookkeeping(count, p) | {COMPENSATION_KEY: None}


class _CountingGroup(GroupAdapter):
    """Those of `schedulefree` and `pytorch_optimizer`, which keep their count in the group."""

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
