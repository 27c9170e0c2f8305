"""What every dialect answers. The defaults are the conventions of `torch.optim`."""

import copy
import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from optx.spec.algorithms import Algorithm, Slot, running
from optx.spec.algorithms.base import Shape
from optx.spec.tensors import Form
from optx_torch.parallel import shards

Group = dict[str, Any]
State = Mapping[str, Any]
"""One parameter's entry in an optimizer's `state`."""
Moments = Mapping[str, torch.Tensor]
"""One parameter's arrays as its algorithm defines them, by the name of their slot."""

RESIDUE_KEY = "kahan_comp"


class Dialect(ABC):
    """Reads and writes one parameter group, and the state of its parameters.

    Attributes:
        group: The group, live or from a checkpoint.
        optimizer: Its optimizer, or `None` for a checkpoint.
        counts_steps: Whether the optimizer keeps a count.
        tensor_form: How its Muon reads a tensor. Others' know no modules, and see one matrix.
    """

    counts_steps = True
    tensor_form: Form = "convolution"

    def __init__(self, group: Group, optimizer: Any) -> None:
        self.group, self.optimizer = group, optimizer

    @abstractmethod
    def read_algorithm(self) -> Algorithm:
        """The algorithm, with the settings that the group holds now."""

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        return self.read_algorithm()

    def for_tensor(self, p: torch.Tensor) -> "Dialect":
        """The dialect for one of the group's parameters."""
        return self

    def rate(self) -> float:
        return float(self.group["lr"])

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
        return running.slots_of(self.algorithm, shape)

    def key(self, name: str, slot: Slot) -> str:
        """Where the optimizer keeps a slot."""
        return slot.torch_key or name

    def stored_shape(self, name: str, slot: Slot, shape: Shape) -> Shape:
        return shape if slot.shape is None else slot.shape

    def stored_scale(self, name: str, count: int) -> float:
        """What a slot is multiplied by where it is stored."""
        return 1.0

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
        residue = state.get(RESIDUE_KEY)
        # optimi's Triton path keeps a placeholder there.
        if residue is not None and residue.is_floating_point() and residue.shape == shape:
            found[running.RESIDUE] = residue
        return found

    def dtypes(self, p: torch.Tensor) -> dict[str, torch.dtype]:
        """The slots that the optimizer keeps for a parameter, Kahan compensation included."""
        dtypes = dict.fromkeys(self.slots(tuple(p.shape)), p.dtype)
        if p.dtype.itemsize == 2 and self.group.get("kahan_sum", False) is not False:
            dtypes[running.RESIDUE] = p.dtype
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
        if (dtype := dtypes.get(running.RESIDUE)) is not None:
            held = moments.get(running.RESIDUE)
            state[RESIDUE_KEY] = (
                torch.zeros_like(p, dtype=dtype, requires_grad=False)
                if held is None
                else shards.copy_like(held.to(dtype), p)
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
        step_alone(self.optimizer, settings_of(self.group | settings), p, state)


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


def derives_from(optimizer: Any, package: str, name: str) -> bool:
    """Whether it is of a library's class, without importing it. A checkpoint may be of any."""
    return optimizer is None or any(
        cls.__name__ == name and cls.__module__.partition(".")[0] == package
        for cls in type(optimizer).__mro__
    )
