"""Sort a group's parameters into buckets, and check all that the kernels take on trust.

This runs at every step, so it works on whole lists at a time and leaves the loops to C.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from optx.spec.algorithms import Algorithm, reach
from optx.spec.algorithms.recording import GRADIENT, PARAMETER
from optx.spec.algorithms.running import AVERAGE, COMPENSATION
from optx.spec.errors import OptxError
from optx.spec.tensors import Form
from optx_torch.groups import ParamGroup, settings_in_force
from optx_torch.parallel import shards
from optx_torch.state import COMPENSATION_KEY, ParameterState, Stored, conform, settle_compensation
from optx_torch.step.buckets import Arrays, Bucket

SlotsOf = Callable[[torch.Tensor], Mapping[str, Stored]]
FormOf = Callable[[str], Form]

_SHAPE, _DTYPE, _LAYOUT, _DEVICE, _IS_CPU = map(
    operator.attrgetter, ("shape", "dtype", "layout", "device", "is_cpu")
)
_STEP = operator.itemgetter("step")


class Members(NamedTuple):
    """The parameters that take this step, as parallel lists."""

    names: list[str]
    params: list[torch.Tensor]
    grads: list[torch.Tensor]
    states: list[ParameterState]
    shapes: list[torch.Size]

    def split_by(self, *columns: Iterable[Hashable]) -> list["Members"]:
        varied = [keys for keys in map(list, columns) if keys.count(keys[0]) != len(keys)]
        if not varied:
            return [self]
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, key in enumerate(zip(*varied, strict=True) if varied[1:] else varied[0]):
            alike[key].append(index)
        return list(map(self.take, alike.values()))

    def take(self, indices: Sequence[int]) -> "Members":
        columns: Any = (list(map(column.__getitem__, indices)) for column in self)
        return Members(*columns)


def make_buckets(
    group: ParamGroup, algorithm: Algorithm, members: Members, slots_of: SlotsOf, form_of: FormOf
) -> Iterator[Bucket]:
    for alike in _sort(members, algorithm, form_of):
        slots, form = slots_of(alike.params[0]), form_of(alike.names[0])
        runs = [alike]
        if not _state_fits(alike, slots):
            for name, p, _, state, _ in zip(*alike, strict=True):
                conform(name, p, state, slots)
                settle_compensation(p, state, slots)
            runs = alike.split_by(
                tuple(s[x.key].dtype for x in slots.values()) for s in alike.states
            )
        for run in runs:
            if not _share_memory(run.params):
                yield _bucket(group, algorithm, run, slots, form)
                continue
            # Updates in a batch are read together and written together, so the last would win.
            for alone in run.split_by(run.names):
                yield replace(_bucket(group, algorithm, alone, slots, form), overlaps=True)


def _sort(members: Members, algorithm: Algorithm, form_of: FormOf) -> Iterator[Members]:
    _, params, grads, states, shapes = members
    if not params:
        return
    if not _have_shapes(grads, shapes) or set(map(_LAYOUT, grads)) != {torch.strided}:
        _refuse_gradients(members)
    columns = [map(_DTYPE, params), map(_DTYPE, grads), map(_STEP, states), map(len, states)]
    if not _are_on([*params, *grads], params[0].device):
        columns += [map(_DEVICE, params), map(_DEVICE, grads)]
    if any(issubclass(kind, shards.DTensor) for kind in set(map(type, params))):
        columns.append(map(shards.split_of, params))
    if needs_shapes := reach(algorithm) in ("matrix", "anything"):
        columns.append(map(form_of, members.names))
    elif not all(map(torch.Tensor.is_contiguous, params)):
        columns.append(map(_order_in_memory, params))
    for alike in members.split_by(*columns):
        device = alike.params[0].device
        if alike.grads[0].is_complex() or alike.grads[0].device != device:
            _refuse_gradients(alike)
        yield from alike.split_by(alike.shapes) if needs_shapes else [alike]


def _order_in_memory(p: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost to the innermost, unless it is contiguous."""
    return None if p.is_contiguous() else tuple(sorted(range(p.ndim), key=p.stride, reverse=True))


def _have_shapes(xs: Iterable[torch.Tensor], shapes: Iterable[Sequence[int]]) -> bool:
    return all(map(operator.eq, map(_SHAPE, xs), shapes))


def _are_on(xs: Iterable[torch.Tensor], device: torch.device) -> bool:
    """`is_cpu` takes half the time of `device`, which makes an object."""
    return all(map(_IS_CPU, xs)) if device.type == "cpu" else set(map(_DEVICE, xs)) == {device}


def _refuse_gradients(members: Members) -> None:
    for name, p, g, _, shape in zip(*members, strict=True):
        if g.layout is not torch.strided or g.is_complex():
            kind = "complex" if g.is_complex() else f"sparse ({g.layout})"
            raise OptxError(f"the gradient of {name} must be dense and real, got a {kind} one")
        if g.shape != shape or g.device != p.device:
            raise OptxError(
                f"{name} has shape {tuple(shape)} on {p.device}, but its gradient has "
                f"{tuple(g.shape)} on {g.device}: call zero_grad after resizing or moving it"
            )


def _state_fits(alike: Members, slots: Mapping[str, Stored]) -> bool:
    """torch's fused kernel checks nothing, and writes past the end of state that is too short."""
    p, states = alike.params[0], alike.states
    if COMPENSATION_KEY in states[0] and all(key != COMPENSATION_KEY for key, *_ in slots.values()):
        return False
    for key, slot, dtype in slots.values():
        try:
            arrays = list(map(operator.itemgetter(key), states))
        except KeyError:
            return False
        shapes = alike.shapes if slot.shape is None else [slot.shape] * len(arrays)
        if not (_have_shapes(arrays, shapes) and _are_on(arrays, p.device)):
            return False
        if set(map(_DTYPE, arrays)) != {dtype if dtype == torch.float64 else arrays[0].dtype}:
            return False
        if slot.shape is None and shards.split_of(arrays[0]) != shards.split_of(p):
            return False
    return True


def _share_memory(params: Sequence[torch.Tensor]) -> bool:
    if len(params) == 1 or params[0].is_meta or shards.split_of(params[0]) is not None:
        return False
    starts = np.fromiter(map(torch.Tensor.data_ptr, params), np.uint64)
    is_dense = all(map(torch.Tensor.is_contiguous, params))
    sizes = map(operator.attrgetter("nbytes") if is_dense else _extent, params)
    ends = starts + np.fromiter(sizes, np.uint64)
    return bool((np.sort(ends)[:-1] > np.sort(starts)[1:]).any())


def _extent(p: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(p.shape, p.stride(), strict=True))
    return (last + 1) * p.element_size() if p.numel() else 0


def _bucket(
    group: ParamGroup,
    algorithm: Algorithm,
    members: Members,
    slots: Mapping[str, Stored],
    form: Form,
) -> Bucket:
    params, split = members.params, shards.split_of(members.params[0])
    slots = {name: stored for name, stored in slots.items() if name != AVERAGE}
    arrays = {PARAMETER: params, GRADIENT: members.grads}
    is_whole, scalars = reach(algorithm) == "anything", Arrays()
    for name, stored in slots.items():
        kind = arrays if is_whole or stored.slot.shape is None else scalars
        kind[name] = list(map(operator.itemgetter(stored.key), members.states))
    if split is not None and not is_whole:
        arrays = {name: list(map(shards.local, xs, params)) for name, xs in arrays.items()}
    # The order of the elements is nothing to such an algorithm, and the kernels walk memory.
    if reach(algorithm) in ("elements", "means") and (order := _order_in_memory(params[0])):
        arrays = {name: [x.permute(order) for x in xs] for name, xs in arrays.items()}
    h = settings_in_force(group, algorithm, max(members.states[0]["step"], 0) + 1)
    own = tuple((name, stored.slot) for name, stored in slots.items() if name != COMPENSATION)
    return Bucket(algorithm, h, split, params, arrays, own, members.states, form, scalars=scalars)
