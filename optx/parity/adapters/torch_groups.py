"""Identify the algorithm and the state of a torch parameter group, whoever wrote its optimizer.

A library's optimizer is known by its class. Any other is stepped on a small tensor. If the numbers
in its group do not give those updates, the registered algorithms are fitted to them. Each setting
is then read from the key that holds its value, and each slot from the key that holds its array.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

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
from optx.parity.adapters.torch_setup import class_name, is_from_a_library
from optx.parity.adapters.user_code import undisturbed
from optx.parity.arrays import Array
from optx.parity.identify.candidates import is_offered
from optx.parity.identify.replay import Observed, shown_numbers
from optx.parity.identify.search import Search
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
    "torch.RMSprop": (known.TorchRMSprop, {"alpha", "centered", "momentum"}),
    "torch.Adafactor": (known.TorchAdafactor, {"beta2_decay", "d"}),
    "schedulefree.AdamWScheduleFree": (known.ScheduleFree, {"train_mode", "betas", "k"}),
    "pytorch_optimizer.AdEMAMix": (known.StockAdEMAMix, {"t_alpha_beta3"}),
    "pytorch_optimizer.NorMuon": (known.StockNorMuon, {"use_muon", "weight_decouple"}),
    "pytorch_optimizer.SOAP": (known.StockSOAP, {"shampoo_beta", "max_precondition_dim"}),
    "optimi.Adam": (known.OptimiAdam, {"decouple_lr", "beta1", "eps", "decouple_wd"}),
    "optimi.StableAdamW": (known.OptimiStableAdamW, {"decouple_lr", "beta1", "eps"}),
    "optimi.Lion": (known.OptimiLion, {"decouple_lr", "beta1"}),
    "optimi.SGD": (known.OptimiSGD, {"decouple_lr", "momentum", "dampening"}),
    "transformers.Adafactor": (known.TransformersAdafactor, {"relative_step", "clip_threshold"}),
}
"""The libraries' classes, each with the keys that tell its groups in a checkpoint."""
_KNOWN = (
    "its own optimizer; torch.optim's Adam, AdamW, SGD, RMSprop, Adafactor and Muon; optimi's "
    "Adam, AdamW, StableAdamW, Lion and SGD; transformers' Adafactor; schedulefree's "
    "AdamWScheduleFree; pytorch_optimizer's AdEMAMix, NorMuon and SOAP"
)


def identify_group(group: Group, optimizer: torch.optim.Optimizer | None = None) -> GroupAdapter:
    """The adapter that reads a group's algorithm, and reads and writes its parameters' state.

    Args:
        group: One of `param_groups`, live or from a checkpoint.
        optimizer: Its optimizer. Without one, the group is known by its keys alone.

    Raises:
        OptxError: If it runs no registered algorithm.
    """
    refuse_options(group, optimizer)
    for adapter, keys in _BY_KEYS.items():
        if keys <= group.keys():
            return adapter(group, optimizer)
    stock = _from_a_library(group, optimizer)
    is_known = is_from_a_library(optimizer) or class_name(type(optimizer)) in _BY_CLASS
    if optimizer is not None and not (stock and is_known):
        # A subclass may step in another way, as Composer's DecoupledAdamW does.
        fitted = _by_behaviour(group, optimizer, _DECAY if "weight_decay" in group else 0.0)
        if not fitted and group.get("weight_decay") == 0:
            # A kind of decay that optx lacks does not matter where the group has none.
            fitted = _by_behaviour(group, optimizer, 0.0)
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
    bases = set(map(class_name, type(optimizer).__mro__))
    for name, (adapter, keys) in _BY_CLASS.items():
        if keys <= group.keys() and (optimizer is None or name in bases):
            return adapter(group, optimizer)
    return None


def refuse_options(group: Group, optimizer: torch.optim.Optimizer | None) -> None:
    """Raise if the group switches on something that no algorithm has."""
    for option in ("amsgrad", "maximize", "gradient_release"):
        if group.get(option):
            raise OptxError(f"{_name(optimizer)} has {option}=True, which optx cannot express")


def _name(optimizer: torch.optim.Optimizer | None) -> str:
    if optimizer is None:
        return "this checkpoint's optimizer"
    return f"{type(optimizer).__name__} (of {type(optimizer).__module__})"


_SHAPE, _STEPS = (8, 5), 8
_RATE, _PEAK_RATE, _DECAY = 0.5, 0.8, 0.125
"""So high a rate shows a cap on it, as that of 1/√t in torch's Adafactor."""
_TOLERANCE = 1e-5
"""It may compute a scalar in float32."""
_SAME_SETTING = 1e-2
"""A fit shows a β only so well if the update is a sign."""
_RESCALING = {
    "decay_by": ("lr", "gradient", "schedule"),
    "form": ("torch", "sum"),
    "adjust_lr": ADJUSTMENTS,
}
"""Flags that only rescale the rate, the decay or the state, which a fit leaves open."""


@dataclasses.dataclass(eq=False)
class HomeMade(GroupAdapter):
    """An optimizer that was identified by its updates.

    Attributes:
        fitted: The algorithm that it was seen to run.
        setting_keys: For each setting that the group holds, its key there.
        slot_keys: For each slot, its key in the state.
        rest: All else that a run left in the state: counts, and `None`.
    """

    fitted: Algorithm
    setting_keys: Mapping[str, str]
    slot_keys: Mapping[str, str]
    rest: State

    @property
    def counts_steps(self) -> bool:  # type: ignore[override]
        return any(x is not None for x in self.rest.values())

    def read_algorithm(self) -> Algorithm:
        numbers = _numbers(self.group)
        stated = {name: numbers[key] for name, key in self.setting_keys.items()}
        return dataclasses.replace(self.fitted, **stated)

    def key(self, name: str, slot: Slot) -> str:
        if name not in self.slot_keys:
            raise OptxError(f"{type(self.optimizer).__name__} was not seen to keep {name}")
        return self.slot_keys[name]

    def count(self, state: State, shape: Shape) -> int | None:
        for key, like in self.rest.items():
            if like is not None:
                return int(state.get(key, 0))
        return None if state or not self.slot_keys else 0

    def bookkeeping(self, count: int, p: torch.Tensor) -> dict[str, Any]:
        def counter(like: Any) -> Any:
            return torch.full_like(like, count) if torch.is_tensor(like) else type(like)(count)

        return {key: None if x is None else counter(x) for key, x in self.rest.items()}


def _by_behaviour(group: Group, optimizer: Any, decay: float) -> GroupAdapter | None:
    """The adapter, if it runs a registered algorithm when it is given this decay."""
    settings = settings_of(group) | {"lr": _RATE, "initial_lr": _PEAK_RATE}
    settings |= {"weight_decay": decay} if "weight_decay" in group else {}
    try:
        runs = [_their_run(optimizer, settings, *run) for run in zip(*_inputs(), strict=True)]
    except Exception:  # It needs more than one tensor's gradient, such as a closure or a rank.
        return None
    numbers = _numbers(group)
    for algorithm in _candidates(np.stack([updates for updates, _ in runs], axis=1), numbers):
        ours = [_our_run(algorithm, decay, *run) for run in zip(*_inputs(), strict=True)]
        if all(_close(a, b) for (a, _), (b, _) in zip(runs, ours, strict=True)):
            theirs, slots = runs[-1][1], ours[-1][1]
            slot_keys = {n: k for n in slots for k, x in theirs.items() if _close(x, slots[n])}
            rest = {key: x for key, x in theirs.items() if key not in slot_keys.values()}
            if len(slot_keys) == len(slots) and all(map(_is_count_or_none, rest.values())):
                setting_keys = _setting_keys(algorithm, numbers)
                return HomeMade(group, optimizer, algorithm, setting_keys, slot_keys, rest)
    return None


def _inputs() -> tuple[Array, Array]:
    """For three runs, the gradient of each step, and the parameter, which is held still."""
    rng = np.random.default_rng(0)
    grads = rng.normal(size=(3, _STEPS, *_SHAPE))
    # Faint gradients show where ε sits, and a spike whether the update is clipped.
    grads[0] *= np.geomspace(1e-12, 1, math.prod(_SHAPE)).reshape(_SHAPE)
    grads[:, 4] *= 8
    return grads, np.stack([np.zeros(_SHAPE), np.zeros(_SHAPE), rng.normal(size=_SHAPE)])


def _their_run(optimizer: Any, settings: Group, grads: Array, values: Array) -> tuple[Array, State]:
    p, state, updates = torch.nn.Parameter(torch.tensor(values, device="cpu")), dict[str, Any](), []
    with undisturbed(), in_float64(), torch.device("cpu"):
        for g in grads:
            p.data, p.grad = torch.tensor(values), torch.tensor(g)
            settings = step_alone(optimizer, settings, p, state)
            updates.append(p.detach().numpy() - values)
    return np.stack(updates), state


def _our_run(algorithm: Algorithm, decay: float, grads: Array, p: Array) -> tuple[Array, State]:
    state, updates = running.fresh_state(algorithm, p), []
    decay = decay / _PEAK_RATE if algorithm.decays_by_schedule else decay
    for t, g in enumerate(grads, 1):
        h = running.as_numbers(running.settings_on_host(algorithm, t, _RATE, decay))
        with np.errstate(all="ignore"):
            update, state = running.run(algorithm, Ops(), g, state, p, h)
        updates.append(update)
    return np.stack(updates), state


def _candidates(updates: Array, numbers: Mapping[str, float]) -> Iterator[Algorithm]:
    """What the group seems to state, and only then what a fit finds."""
    stated = tuple(_stated(numbers))
    yield from itertools.chain.from_iterable(map(_rescaled, stated))
    if fitted := _fit(updates.tobytes(), stated):
        exact = {name: numbers[key] for name, key in _setting_keys(fitted, numbers).items()}
        yield from _rescaled(dataclasses.replace(fitted, **exact))


@functools.lru_cache(32)  # Most groups of an optimizer differ only in their rate and their decay.
def _fit(updates: bytes, hints: tuple[Algorithm, ...]) -> Algorithm | None:
    (grads, values), size = _inputs(), math.prod(_SHAPE)
    made = np.frombuffer(updates).reshape(_STEPS, len(values), size)
    seen = Observed(grads, values, np.arange(size), made, _TOLERANCE, orthogonalized=True).usable()
    with np.errstate(all="ignore"):
        fit = seen and Search(seen, hints).steady()
    if not fit or not is_offered(fit.algorithm):
        return None
    own = running.hypers(type(fit.algorithm))
    return dataclasses.replace(fit.algorithm, **{k: x for k, x in fit.at(0).items() if k in own})


def _numbers(group: Group) -> dict[str, float]:
    """The numbers that a group states for its algorithm, with its βs under our names."""
    return {
        key: x if type(x) is int else float(x)
        for key, x in shown_numbers(group).items()
        if key not in ("initial_lr", "beta1", "beta2")
    }


def _stated(numbers: Mapping[str, float]) -> Iterator[Algorithm]:
    """Each registered algorithm with the settings that the group has by name.

    A sign shows its βs too faintly for a fit, so other numbers are tried for those it lacks.
    """
    for cls in registry.ALGORITHMS.values():
        if cls is Frozen or cls.min_ndim > len(_SHAPE):
            continue
        named = {x.name: numbers[x.name] for x in dataclasses.fields(cls) if x.name in numbers}
        betas = [x for x, kind in running.hypers(cls).items() if kind == "beta" and x not in named]
        spare = [x for key, x in numbers.items() if key not in named and 0.5 <= x < 1]
        for guess in dict.fromkeys([*itertools.permutations(spare, len(betas)), ()]):
            with contextlib.suppress(OptxError, TypeError):  # A name may mean something else.
                yield cls(**named, **dict(zip(betas, guess, strict=False)))


def _setting_keys(fitted: Algorithm, numbers: Mapping[str, float]) -> dict[str, str]:
    """For each setting the key that holds its value: its own name, or one that is no setting's."""
    settings = {name: getattr(fitted, name) for name in running.hypers(type(fitted))}
    found: dict[str, str] = {}
    for name, value in settings.items():
        spare = [key for key in numbers if value and key not in (*settings, *found.values())]
        gaps = {key: abs(numbers[key] - (value or 0)) for key in (name, *spare) if key in numbers}
        near = [key for key, gap in gaps.items() if gap <= _SAME_SETTING * abs(value or 0)]
        if near and value is not None:
            found[name] = name if name in near else min(near, key=gaps.__getitem__)
    return found


def _rescaled(algorithm: Algorithm) -> Iterator[Algorithm]:
    """The algorithm with each choice of the flags that a fit leaves open, its own first."""
    options = {
        name: dict.fromkeys([getattr(algorithm, name), *values])
        for name, values in _RESCALING.items()
        if hasattr(algorithm, name)
    }
    for choice in itertools.product(*options.values()):
        with contextlib.suppress(OptxError):  # Not every combination is an algorithm.
            yield dataclasses.replace(algorithm, **dict(zip(options, choice, strict=True)))


def _close(theirs: Any, ours: Array) -> bool:
    theirs = theirs.detach().numpy() if torch.is_tensor(theirs) else theirs
    if not isinstance(theirs, np.ndarray) or theirs.shape != np.shape(ours):
        return False
    return bool(np.linalg.norm(theirs - ours) <= _TOLERANCE * np.linalg.norm(ours))


def _is_count_or_none(x: Any) -> bool:
    is_number = isinstance(x, int | float | np.number) or (torch.is_tensor(x) and x.numel() == 1)
    return x is None or (is_number and float(x) == _STEPS)
