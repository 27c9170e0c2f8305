"""Sort a group's parameters into buckets, and check all that the fast paths take on trust."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from optx.spec.algorithms import AdamWScale, Algorithm, StableAdamW, reach
from optx.spec.errors import OptxError
from optx_torch import shards
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket, is_host
from optx_torch.groups import ParamGroup, settings_in_force
from optx_torch.state import RESIDUE_KEY, ParameterState, Stored, conform, settle_residue

SlotsOf = Callable[[torch.Tensor], Mapping[str, Stored]]


class Member(NamedTuple):
    """A parameter that takes this step."""

    name: str
    p: torch.Tensor
    g: torch.Tensor
    state: ParameterState


def make_buckets(
    group: ParamGroup, algorithm: Algorithm, members: Iterable[Member], slots_of: SlotsOf
) -> Iterator[Bucket]:
    for alike in _sort(members, algorithm):
        slots = slots_of(alike[0].p)
        runs: Iterable[list[Member]] = [alike]
        if not _state_fits(alike, slots):
            for name, p, _, state in alike:
                conform(name, p, state, slots)
                settle_residue(p, state, slots)
            runs = _sort(alike, algorithm)
        for run in runs:
            # Updates in a batch are read together and written together, so the last would win.
            if _share_memory(run):
                yield from (
                    replace(_bucket(group, algorithm, [m], slots), overlaps=True) for m in run
                )
            else:
                yield _bucket(group, algorithm, run, slots)


def _sort(members: Iterable[Member], algorithm: Algorithm) -> Iterable[list[Member]]:
    """Equal shapes become neighbours, and get a bucket to themselves where the path stacks it."""
    stacks = reach(algorithm) in ("matrix", "anything")
    stacks_on_host = stacks or type(algorithm) in (StableAdamW, AdamWScale)
    alike: dict[tuple[Any, ...], list[Member]] = {}
    for member in members:
        name, p, g, state = member
        if g.layout is not torch.strided or g.is_complex():
            kind = "complex" if g.is_complex() else f"sparse ({g.layout})"
            raise OptxError(f"the gradient of {name} must be dense and real, got a {kind} one")
        shape, device = p.shape, p.device
        if g.shape != shape or g.device != device:
            raise OptxError(
                f"{name} has shape {tuple(shape)} on {device}, but its gradient has "
                f"{tuple(g.shape)} on {g.device}: call zero_grad after resizing or moving it"
            )
        key = (
            state["step"],
            device,
            p.dtype,
            g.dtype,
            getattr(next(reversed(state.values())), "dtype", None),
            len(state),
            shards.split_of(p),
            shape,
        )
        alike.setdefault(key, []).append(member)
    joined: dict[tuple[Any, ...], list[Member]] = {}
    for key, run in alike.items():
        by_shape = stacks_on_host if is_host(run[0].p.device) else stacks
        joined.setdefault(key if by_shape else key[:-1], []).extend(run)
    return joined.values()


def _state_fits(alike: Sequence[Member], slots: Mapping[str, Stored]) -> bool:
    """torch's fused kernel checks nothing, and writes past the end of state that is too short."""
    first, shapes = alike[0], [member.p.shape for member in alike]
    device, split = first.p.device, shards.split_of(first.p)
    if RESIDUE_KEY in first.state and all(key != RESIDUE_KEY for key, *_ in slots.values()):
        return False
    for key, slot, dtype in slots.values():
        arrays = [member.state.get(key) for member in alike]
        wanted = shapes if slot.shape is None else [slot.shape] * len(alike)
        for x, shape in zip(arrays, wanted, strict=True):
            if x is None or x.shape != shape or x.device != device:
                return False
        if dtype == torch.float64 != first.state[key].dtype:
            return False
        if slot.shape is None and shards.split_of(first.state[key]) != split:
            return False
    return True


def _share_memory(members: Sequence[Member]) -> bool:
    first = members[0].p
    if len(members) == 1 or first.is_meta or shards.split_of(first) is not None:
        return False
    spans = sorted((p.data_ptr(), _extent(p)) for _, p, _, _ in members if p.numel())
    return any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans))


def _extent(p: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if p.is_contiguous():
        return p.nbytes
    last = sum((size - 1) * stride for size, stride in zip(p.shape, p.stride(), strict=True))
    return (last + 1) * p.element_size()


def _bucket(
    group: ParamGroup, algorithm: Algorithm, members: Sequence[Member], slots: Mapping[str, Stored]
) -> Bucket:
    params, split = [member.p for member in members], shards.split_of(members[0].p)
    arrays = {PARAMETER: params, GRADIENT: [member.g for member in members]}
    arrays |= {name: [m.state[stored.key] for m in members] for name, stored in slots.items()}
    if split is not None and reach(algorithm) != "anything":
        arrays = {name: list(map(shards.local, xs, params)) for name, xs in arrays.items()}
    h = settings_in_force(group, algorithm, members[0].state["step"] + 1)
    return Bucket(algorithm, h, split, params, arrays)
