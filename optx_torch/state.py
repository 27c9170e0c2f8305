"""The arrays of state that a parameter has, under torch's keys."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.utils._pytree import tree_leaves

from optx.spec.algorithms import Algorithm, Ops, Slot, running
from optx.spec.errors import OptxError
from optx.spec.recipe import Recipe, slot_dtype, state_slots
from optx.spec.tensors import Form
from optx_torch.model import dtype_name
from optx_torch.parallel import shards

COMPENSATION_KEY = "kahan_comp"
RESTARTED = -1
"""The `step` of a parameter that has moments, and whose count begins again at its next update."""

ParameterState = dict[str, Any]


class Stored(NamedTuple):
    """A slot, as it is kept for one parameter."""

    key: str
    slot: Slot
    dtype: torch.dtype

    def shape(self, p: torch.Tensor) -> tuple[int, ...]:
        return p.shape if self.slot.shape is None else self.slot.shape

    def fresh(self, p: torch.Tensor) -> torch.Tensor:
        """A slot with a shape of its own is whole in every process, even where `p` is sharded."""
        if self.slot.start == "parameter":
            return p.detach().to(self.dtype, copy=True)
        if self.slot.shape is None:
            value = cast(float, self.slot.start)
            return torch.full_like(p, value, dtype=self.dtype, requires_grad=False)
        ops = Ops(torch, dtype=torch.promote_types(self.dtype, torch.float32), device=p.device)
        start: torch.Tensor = running.starting_array(self.slot, ops)
        return start.to(self.dtype, copy=True, memory_format=torch.contiguous_format)

    def template(self, p: torch.Tensor) -> torch.Tensor:
        """What stands for it before the first step, for a checkpoint to be read into."""
        if shards.split_of(p) is not None or not isinstance(self.slot.start, float):
            return self.fresh(p)
        return Unallocated.full(self.shape(p), self.slot.start, self.dtype, p.device)

    def placed(self, x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        """`x` where `p` is, and laid out as it is. The dtype stays, unlike in torch's loading."""
        if self.slot.shape is not None:
            return x.to(p.device)
        layouts = {(y.device, shards.split_of(y), y.stride()) for y in (x, p)}
        return x if len(layouts) == 1 else shards.copy_like(x, p)


def stored_slots(
    recipe: Recipe, algorithm: Algorithm, p: torch.Tensor, form: Form
) -> dict[str, Stored]:
    dtype = dtype_name(p.dtype)
    return {
        name: Stored(slot.torch_key or name, slot, getattr(torch, slot_dtype(recipe, slot, dtype)))
        for name, slot in state_slots(recipe, algorithm, tuple(p.shape), dtype, form).items()
    }


def conform(name: str, p: torch.Tensor, state: ParameterState, slots: Mapping[str, Stored]) -> None:
    """Have state follow a parameter that was moved, cast or sharded, or an edited setting."""
    for stored in slots.values():
        if (x := state.get(stored.key)) is None:
            state[stored.key] = stored.fresh(p)
        elif x.shape != stored.shape(p):
            raise OptxError(
                f"{name} has shape {tuple(p.shape)} now, but its {stored.key} has "
                f"{tuple(x.shape)}: resize before the first step, build a new optimizer, or start "
                "this parameter afresh with `del optimizer.state[parameter]`"
            )
        else:
            wide = stored.dtype if stored.dtype == torch.float64 else x.dtype
            state[stored.key] = stored.placed(x, p).to(wide)


def settle_compensation(
    p: torch.Tensor, state: ParameterState, slots: Mapping[str, Stored]
) -> None:
    """A parameter that was cast to 32 bits needs no compensation, so that is added to it."""
    if COMPENSATION_KEY in state and running.COMPENSATION not in slots:
        p.add_(shards.copy_like(state.pop(COMPENSATION_KEY), p))


_ALIVE: "weakref.WeakValueDictionary[int, States]" = weakref.WeakValueDictionary()


class States(defaultdict[torch.Tensor, ParameterState]):
    """`optimizer.state`. It keeps no parameter alive that has not been stepped.

    Loaded tensors are borrowed, and copied only if their owner still has them at the next step.
    """

    def __init__(self, template: Callable[[torch.Tensor], ParameterState] | None = None) -> None:
        super().__init__(dict)
        self._template = weakref.WeakMethod(template) if template else lambda: None
        self._borrowed: list[tuple[ParameterState, str, weakref.ref[torch.Tensor]]] = []
        _ALIVE[id(self)] = self

    def __bool__(self) -> bool:
        # Where it is false, torch.distributed.checkpoint takes a step to create some state.
        return True

    def __missing__(self, p: torch.Tensor) -> ParameterState:
        # A flattened distributed checkpoint restores only the keys that it finds here.
        template = self._template()
        self[p] = template(p) if template else {}
        return self[p]

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def _addresses(self) -> set[int]:
        arrays = (x for state in self.values() for x in state.values())
        return {
            shards.address(x) for x in arrays if type(x) is not Unallocated and torch.is_tensor(x)
        }

    def load(self, states: Mapping[torch.Tensor, ParameterState]) -> None:
        """Replace all state, without a second copy of any that is not in use elsewhere."""
        own = {id(x): (state, key) for state in self.values() for key, x in state.items()}
        lenders = {(id(state), key): lender for state, key, lender in self._borrowed}
        in_use = set().union(*(s._addresses() for s in _ALIVE.values() if s is not self))
        self._borrowed = []
        for state in states.values():
            for key, x in state.items():
                if not torch.is_tensor(x):
                    continue
                if place := own.get(id(x)):
                    if lender := lenders.get((id(place[0]), key)):
                        self._borrowed.append((state, key, lender))
                elif x._base is not None or shards.address(x) in in_use:
                    state[key] = x.detach().clone()
                else:
                    state[key] = x.detach()
                    self._borrowed.append((state, key, weakref.ref(x)))
        self.clear()
        self.update(states)

    def stop_borrowing(self) -> None:
        """Call before any state is written to."""
        for state, key, lender in self._borrowed:
            if key in state and lender() is not None:
                state[key] = state[key].clone()
        self._borrowed = []


_METADATA = (
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cpu", "is_cuda")
    ),
)


class Unallocated(torch.Tensor):
    """State that no step has made yet.

    accelerate passes a new optimizer's `state_dict()` through `.to(device)` and loads it again,
    before it shards the model. A distributed checkpoint is read into the same dict. So these
    tensors survive `.to`, and any other use turns them into ordinary ones.
    """

    _value: float

    @classmethod
    def full(
        cls, shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device
    ) -> "Unallocated":
        scalar = torch.full((), value, dtype=dtype, device=device)
        made = torch.Tensor._make_subclass(cls, scalar.expand(shape))
        made._value = value
        return made

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.to and isinstance(x := args[0], cls):
                scalar = torch.zeros((), dtype=x.dtype, device="cpu" if x.is_meta else x.device)
                moved = scalar.to(*args[1:], **kwargs)
                return cls.full(x.shape, x._value, moved.dtype, moved.device)
            if func not in _METADATA:
                for x in tree_leaves((args, kwargs)):
                    if isinstance(x, cls):
                        x._allocate()
            return func(*args, **kwargs)

    def _allocate(self) -> None:
        value = vars(self).pop("_value")
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        self.data = torch.full(self.shape, value, dtype=self.dtype, device=self.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._allocate()
        return self.__reduce_ex__(protocol)
