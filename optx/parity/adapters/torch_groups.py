"""Identify the algorithm and the state of a torch parameter group, whoever wrote its optimizer."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from optx.parity.adapters import torch_optimizers as known
from optx.parity.adapters.torch_optimizers import (
    Group,
    GroupAdapter,
    State,
    settings_of,
    step_alone,
)
from optx.parity.adapters.torch_precision import in_float64
from optx.parity.adapters.torch_setup import is_from_a_library
from optx.parity.adapters.user_code import undisturbed
from optx.parity.arrays import Array
from optx.spec.algorithms import Algorithm, Frozen, Ops, Slot, registry, running
from optx.spec.algorithms.base import Shape
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.errors import OptxError
from optx_torch.groups import VERSION_KEY

_BY_KEYS: dict[type[GroupAdapter], set[str]] = {
    known.Ours: {VERSION_KEY},
    known.TinyworldsMuon: {"backend_steps", "momentum", "nesterov"},
    known.FlashT5AdamWScale: {"betas", "eps", "correct_bias", "use_state_dtype"},
}
_BY_CLASS: dict[str, tuple[type[GroupAdapter], set[str]]] = {
    "torch.Adam": (known.TorchAdam, {"betas", "eps", "amsgrad"}),
    "torch.SGD": (known.TorchSGD, {"momentum", "dampening", "nesterov"}),
    "torch.Muon": (known.TorchMuon, {"ns_coefficients", "ns_steps", "adjust_lr_fn", "nesterov"}),
    "optimi.Adam": (known.OptimiAdam, {"decouple_lr", "beta1", "eps", "decouple_wd"}),
    "optimi.StableAdamW": (known.OptimiStableAdamW, {"decouple_lr", "beta1", "eps"}),
    "optimi.Lion": (known.OptimiLion, {"decouple_lr", "beta1"}),
    "optimi.SGD": (known.OptimiSGD, {"decouple_lr", "momentum", "dampening"}),
    "transformers.Adafactor": (known.TransformersAdafactor, {"relative_step", "clip_threshold"}),
}
"""The libraries' classes, each with the keys that tell its groups in a checkpoint."""
_KNOWN = (
    "its own optimizer; torch.optim's Adam, AdamW, SGD and Muon; optimi's Adam, AdamW, "
    "StableAdamW, Lion and SGD; transformers' Adafactor"
)


def identify_group(group: Group, optimizer: torch.optim.Optimizer | None = None) -> GroupAdapter:
    """Recognise a group by its optimizer's class or behaviour, or a checkpoint's by its keys."""
    refuse_options(group, optimizer)
    for adapter, keys in _BY_KEYS.items():
        if keys <= group.keys():
            return adapter(group, optimizer)
    stock = _from_a_library(group, optimizer)
    if optimizer is not None and not (stock and is_from_a_library(optimizer)):
        # A subclass may step in another way, as Composer's DecoupledAdamW does.
        fitted = _by_behaviour(group, optimizer)
        if fitted and not (stock and stock.algorithm == fitted.algorithm):
            return fitted
    if stock:
        return stock
    others = (
        "; and others that step and keep their state as a registered algorithm does"
        if optimizer
        else ""
    )
    raise OptxError(f"optx has no algorithm for {_name(optimizer)}. It reads {_KNOWN}{others}")


def _from_a_library(group: Group, optimizer: Any) -> GroupAdapter | None:
    """Classes are compared by name, so that no library is imported. A checkpoint may be of any."""
    if "decouple_lr" in group and ("beta3" in group or "alpha" in group):
        return None  # optimi's Adan and Ranger, which have Adam's keys too.
    bases = {f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in type(optimizer).__mro__}
    for name, (adapter, keys) in _BY_CLASS.items():
        if keys <= group.keys() and (optimizer is None or name in bases):
            return adapter(group, optimizer)
    return None


def refuse_options(group: Group, optimizer: torch.optim.Optimizer | None) -> None:
    for option in ("amsgrad", "maximize", "gradient_release"):
        if group.get(option):
            raise OptxError(f"{_name(optimizer)} has {option}=True, which optx cannot express")


def _name(optimizer: torch.optim.Optimizer | None) -> str:
    if optimizer is None:
        return "this checkpoint's optimizer"
    return f"{type(optimizer).__name__} (of {type(optimizer).__module__})"


_SHAPE = (6, 4)
_GRADIENT_SIZES = (1e-7, 1e-3, 1e-3, 1.0, 1e-2)
"""A tiny gradient shows where ε sits, and a spike whether the update is clipped."""
_RATE, _DECAY = 0.25, 0.125
_TOLERANCE = 1e-5
"""It may compute a scalar in float32."""
_NO_SETTINGS = ("lr", "initial_lr", "weight_decay", "beta1", "beta2")
_MOST_RENAMED = 2
_FORMS = {
    "decay_by": ("lr", "gradient", "schedule"),
    "form": ("torch", "sum"),
    "adjust_lr": ADJUSTMENTS,
}


class _Run(NamedTuple):
    updates: Array
    state: Mapping[str, Any]


class HomeMade(GroupAdapter):
    def __init__(
        self,
        group: Group,
        optimizer: Any,
        form: Algorithm,
        sources: Mapping[str, str],
        keys: Mapping[str, str],
        rest: State,
    ) -> None:
        """`sources` are the settings' keys in the group, and `keys` the slots' in the state.

        `rest` is all else that a run left in the state.
        """
        super().__init__(group, optimizer)
        self._form, self._sources, self._keys, self._rest = form, sources, keys, rest
        self._counters = [key for key, x in rest.items() if x is not None]
        self.counts_steps = bool(self._counters)

    def read_algorithm(self) -> Algorithm:
        numbers = _numbers(self.group)
        stated = {name: numbers[key] for name, key in self._sources.items()}
        return dataclasses.replace(self._form, **stated)

    def key(self, name: str, slot: Slot) -> str:
        if name not in self._keys:
            raise OptxError(f"{type(self.optimizer).__name__} was not seen to keep {name}")
        return self._keys[name]

    def count(self, state: State, shape: Shape) -> int | None:
        if self._counters:
            return int(state.get(self._counters[0], 0))
        return None if state or not self._keys else 0

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        def counter(like: Any) -> Any:
            return torch.full_like(like, count) if torch.is_tensor(like) else type(like)(count)

        return {key: None if x is None else counter(x) for key, x in self._rest.items()}


def _by_behaviour(group: Group, optimizer: Any) -> GroupAdapter | None:
    if "weight_decay" not in group:
        return _fit(group, optimizer, 0.0)
    found = _fit(group, optimizer, _DECAY)
    # A kind of decay that optx lacks does not matter where the group has none.
    return found if found or group["weight_decay"] else _fit(group, optimizer, 0.0)


def _fit(group: Group, optimizer: Any, decay: float) -> GroupAdapter | None:
    settings = settings_of(group) | {"lr": _RATE, "initial_lr": 2 * _RATE}
    settings |= {"weight_decay": decay} if decay else {}
    try:
        theirs = _their_run(optimizer, settings)
    except Exception:  # It needs more than one tensor's gradient, such as a closure or a rank.
        return None
    for algorithm, sources in _candidates(group):
        ours = _our_run(algorithm, decay)
        if all(map(_close, theirs.updates, ours.updates)):
            keys = _keys(theirs.state, ours.state)
            rest = {key: x for key, x in theirs.state.items() if key not in keys.values()}
            if len(keys) == len(ours.state) and all(map(_is_count_or_none, rest.values())):
                return HomeMade(group, optimizer, algorithm, sources, keys, rest)
    return None


def _numbers(group: Group) -> dict[str, float]:
    """The numbers that a group states, with its βs under our names."""
    betas = dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))
    betas |= {f"b{n}": group[f"beta{n}"] for n in (1, 2) if f"beta{n}" in group}
    return {
        key: x if type(x) is int else float(x)
        for key, x in (group | betas).items()
        if type(x) in (int, float) or isinstance(x, np.floating) or _is_scalar_tensor(x)
    }


def _is_scalar_tensor(x: Any) -> bool:
    return torch.is_tensor(x) and x.numel() == 1


def _readings(cls: type[Algorithm], numbers: Mapping[str, float]) -> Iterator[dict[str, str]]:
    """Which of the group's numbers each setting may be. One that it lacks may have another name."""
    counts = [field.name for field in dataclasses.fields(cls) if type(field.default) is int]
    named = {name: name for name in (*running.hypers(cls), *counts) if name in numbers}
    unnamed = [name for name in running.hypers(cls) if name not in named]
    spare = [key for key in numbers if key not in (*named, *_NO_SETTINGS)]
    if len(unnamed) <= _MOST_RENAMED:
        for size in range(len(unnamed), 0, -1):
            for names in itertools.combinations(unnamed, size):
                for keys in itertools.permutations(spare, size):
                    yield named | dict(zip(names, keys, strict=True))
    yield named


def _candidates(group: Group) -> Iterator[tuple[Algorithm, dict[str, str]]]:
    """Algorithms that it may be, each with the key in the group of each of its settings."""
    numbers = _numbers(group)
    classes = [cls for cls in registry.ALGORITHMS.values() if cls.min_ndim <= len(_SHAPE)]
    classes.remove(Frozen)
    # Those first whose settings the group has by name.
    for cls in sorted(classes, key=lambda cls: len(running.hypers(cls).keys() - numbers.keys())):
        options = {
            field.name: _FORMS.get(field.name) or (field.default, not field.default)
            for field in dataclasses.fields(cls)
            if field.name in _FORMS or isinstance(field.default, bool)
        }
        for sources in _readings(cls, numbers):
            stated = {name: numbers[key] for name, key in sources.items()}
            for choice in itertools.product(*options.values()):
                try:
                    yield cls(**stated, **dict(zip(options, choice, strict=True))), sources
                except (OptxError, TypeError):  # Not every combination is an algorithm.
                    continue


def _inputs() -> tuple[Array, list[Array]]:
    rng = np.random.default_rng(0)
    return rng.normal(size=_SHAPE), [size * rng.normal(size=_SHAPE) for size in _GRADIENT_SIZES]


def _their_run(optimizer: Any, settings: Group) -> _Run:
    (start, gradients), updates = _inputs(), []
    p, state = torch.nn.Parameter(torch.from_numpy(start)), dict[str, Any]()
    with undisturbed(), in_float64(), torch.device("cpu"):
        for g in gradients:
            before, p.grad = p.detach().clone(), torch.from_numpy(g)
            settings = step_alone(optimizer, settings, p, state)
            updates.append((p.detach() - before).numpy())
    return _Run(np.stack(updates), state)


def _our_run(algorithm: Algorithm, decay: float) -> _Run:
    (p, gradients), updates = _inputs(), []
    state = running.fresh_state(algorithm, p)
    decay = decay / (2 * _RATE) if algorithm.decays_by_schedule else decay
    for t, g in enumerate(gradients, 1):
        h = running.settings_on_host(algorithm, t, _RATE, decay)
        with np.errstate(all="ignore"):
            update, state = running.run(algorithm, Ops(), g, state, p, h)
        p = p + update
        updates.append(update)
    return _Run(np.stack(updates), state)


def _close(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b))


def _keys(theirs: State, ours: Mapping[str, Array]) -> dict[str, str]:
    return {
        name: key
        for name, values in ours.items()
        for key, x in theirs.items()
        if torch.is_tensor(x) and _close(x.detach().numpy(), np.asarray(values))
    }


def _is_count_or_none(x: Any) -> bool:
    is_number = isinstance(x, int | float) or _is_scalar_tensor(x)
    return x is None or (is_number and float(x) == len(_GRADIENT_SIZES))
