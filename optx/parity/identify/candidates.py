"""The algorithms that are tried: the registered ones in every form, and other libraries' rules."""

import contextlib
import dataclasses
import functools
import itertools
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from optx.parity.identify.replay import Observed
from optx.spec.algorithms import (
    ALGORITHMS,
    SGD,
    SOAP,
    Adafactor,
    AdamW,
    AlgoPerfNAdamW,
    Algorithm,
    Frozen,
    Muon,
    NorMuon,
    Ops,
    RMSprop,
    ScheduleFreeAdamW,
    Settings,
    Slot,
    StableAdamW,
    hyper,
    running,
)
from optx.spec.algorithms.adamw import ADAM_SLOTS, look_ahead, moments
from optx.spec.algorithms.base import Shape, State
from optx.spec.algorithms.newton_schulz import COEFFICIENTS
from optx.spec.algorithms.ops import Array
from optx.spec.algorithms.registry import name_of
from optx.spec.errors import OptxError

_LONGEST_WARM_UP = 16
_NADAM_DECAY = 0.96**0.004
"""`torch.optim.NAdam`'s momentum rises by this factor, at its default `momentum_decay`."""


@dataclass(frozen=True)
class OtherRule(Algorithm):
    """A rule that other libraries have and optx does not offer. It is only ever fitted."""

    decay_by: str = "lr"

    family: ClassVar[str]
    """Two rules of a family have settings that can be compared."""

    @property
    def title(self) -> str:
        return self.family

    def __post_init__(self) -> None:
        """Nobody writes their settings, so nothing needs validating."""


def _root(ops: Ops, moment: Array, h: Settings) -> Array:
    return ops.sqrt(moment + h.eps_root) + h.eps


@dataclass(frozen=True)
class OtherAdam(OtherRule):
    """Adam with another place for ε, another Nesterov momentum, or AMSGrad's maximum.

    Attributes:
        eps_root: An ε inside the square root.
        raw_eps: Whether ε meets the second moment before its bias correction.
        nesterov: `no`, Optax's `bias-corrected`, or torch's `scheduled`.
        maximum_of: The `raw` or the `corrected` second moment, for AMSGrad.
    """

    b1: float = hyper(0.9, "beta")
    b2: float = hyper(0.999, "beta")
    eps: float = hyper(1e-8, "non_negative")
    eps_root: float = hyper(0.0, "non_negative")
    raw_eps: bool = False
    nesterov: str = "no"
    maximum_of: str = ""

    family = "Adam"

    @property
    def title(self) -> str:
        titles = {"": "Adam", "raw": "AMSGrad", "corrected": "AMSGrad of the corrected moment"}
        return titles[self.maximum_of]

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        largest = {"largest": Slot()} if self.maximum_of else {}
        product = {"product": Slot(start=1.0)} if self.nesterov == "scheduled" else {}
        return ADAM_SLOTS | largest | product

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        new, first, second = moments(g, state, h), h.bias_correction["b1"], h.bias_correction["b2"]
        nu = new["nu"]
        if self.maximum_of:
            scale = second if self.maximum_of == "corrected" else 1.0
            new["largest"] = ops.maximum(state["largest"], nu / scale)
            nu = new["largest"] * scale
        if self.nesterov == "scheduled":
            now, following = (h.b1 * (1 - _NADAM_DECAY ** (h.t + k) / 2) for k in (0, 1))
            product = new["product"] = state["product"] * now
            top = following * new["mu"] / (1 - product * following) + (1 - now) * g / (1 - product)
        elif self.nesterov == "bias-corrected":
            top = look_ahead(new["mu"], g, h.b1, first)
        else:
            top = new["mu"] / first
        root = _root(ops, nu, h) / second**0.5 if self.raw_eps else _root(ops, nu / second, h)
        return top / root, new


@dataclass(frozen=True)
class Adamax(OtherRule):
    b1: float = hyper(0.9, "beta")
    b2: float = hyper(0.999, "beta")
    eps: float = hyper(1e-8, "non_negative")

    family = "Adamax"

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return ADAM_SLOTS

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        mu = h.b1 * state["mu"] + (1 - h.b1) * g
        nu = ops.maximum(h.b2 * state["nu"], ops.abs(g) + h.eps)
        return mu / h.bias_correction["b1"] / nu, {"mu": mu, "nu": nu}


@dataclass(frozen=True)
class Adagrad(OtherRule):
    """The value that the sum starts from is part of `eps_root`."""

    eps: float = hyper(1e-10, "non_negative")
    eps_root: float = hyper(0.0, "non_negative")

    family = "Adagrad"

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return {"sum": Slot()}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        total = state["sum"] + g * g
        return g / _root(ops, total, h), {"sum": total}


@dataclass(frozen=True)
class OtherSGD(OtherRule):
    """Its velocity sums steps, and so remembers earlier rates."""

    momentum: float = hyper(0.9, "beta")
    nesterov: bool = False

    family = SGD.__name__
    rate_inside: ClassVar[bool] = True

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        return {"velocity": Slot()}

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        velocity = h.momentum * state["velocity"] + h.lr * g
        step = h.lr * g + h.momentum * velocity if self.nesterov else velocity
        return -step - h.lr * h.decay(p, step), {"velocity": velocity}


@dataclass(frozen=True)
class OptaxScheduleFree(ScheduleFreeAdamW):
    """Optax weighs each step by the rate of the next, which shows during a linear warm-up."""

    warmup_steps: int = 1

    def _weight(self, ops: Ops, lr_max: Array, h: Settings) -> Array:
        return ops.minimum(h.t, self.warmup_steps) ** h.weight_lr_power


@dataclass(frozen=True)
class MuonInParts(Muon):
    """Muon on each of the parts that Flax stores of a fused tensor, with a factor for each."""

    axis: int = 0
    cuts: tuple[int, ...] = ()
    second_factor: float = hyper(1.0, "positive")
    later_factor: float = hyper(1.0, "positive")

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        u, new = self._momentum(g, state, h)
        factors = [1.0, h.second_factor, *[h.later_factor] * len(self.cuts)]
        parts = [
            factor * ops._orthogonalize(part, self._iteration(), ops._form)
            for part, factor in zip(np.split(u, self.cuts, self.axis), factors, strict=False)
        ]
        return np.concatenate(parts, self.axis), new


def _other_rules() -> Iterator[Algorithm]:
    """Each in the forms that stock libraries have. A setting of 0 is not fitted."""
    places: list[dict[str, Array]] = [{}, {"eps": 0.0, "eps_root": 1e-8}]
    for decay_by in ("lr", "gradient"):
        for nesterov in (False, True):
            yield OtherSGD(decay_by, nesterov=nesterov)
        for place in (*places, {"eps_root": 0.1}):
            yield Adagrad(decay_by, **place)
        yield Adamax(decay_by)
        for form in ("no", "bias-corrected"):
            yield OtherAdam(decay_by, nesterov=form, **places[1])
            for eps_root in (1e-14, 1e-8):  # A fit does not find its way from one to the other.
                yield OtherAdam(decay_by, nesterov=form, eps_root=eps_root)
            for place in places:
                yield OtherAdam(decay_by, nesterov=form, raw_eps=True, **place)
        yield OtherAdam(decay_by, nesterov="scheduled")
        for moment in ("raw", "corrected"):
            yield OtherAdam(decay_by, maximum_of=moment)
    # The longest stands for all that outlast the first steps.
    yield from (OptaxScheduleFree(warmup_steps=n) for n in range(_LONGEST_WARM_UP, 0, -1))


_MOST_FORMS = 160
_MOST_ITERATIONS = 12
_SWITCHED_ON = {"beta": 0.9, "fraction": 0.1, "positive": 1.0, "non_negative": 1e-3, "finite": 0.1}
"""Where the fit starts for a setting that is 0 or `None` by default."""
_CHOICES: dict[type[Algorithm], dict[str, Sequence[Any]]] = {
    # Those that are left out only rescale the rate or the decay, which are free at every step.
    Algorithm: {"decay_by": ("lr", "gradient")},
    RMSprop: {"initial_scale": (1.0,), "correct_bias": (), "nesterov": ()},
    SOAP: {"precondition_every": (1, 2, 3, 4, 5, 8, 20, 25, 32, 40, 50, 100)},
    NorMuon: {"form": (), "ns_coefficients": (), "ns_steps": (3, 4, 6, 10)},
    Muon: {
        "form": ("optax", "sum"),
        "ns_coefficients": (COEFFICIENTS, "polar_express"),
        "as_stored": (),
    },
    Adafactor: {
        "form": ("transformers", "torch"),
        "eps": (),
        "min_dim_size_to_factor": (2,),
        "relative_step": (),
        "warmup_init": (),
    },
}


def _choices(cls: type[Algorithm], field: dataclasses.Field[Any]) -> Sequence[Any]:
    """The values to try for a field, besides its default."""
    for base, choices in _CHOICES.items():
        if issubclass(cls, base) and field.name in choices:
            return choices[field.name]
    if within := field.metadata.get("within"):
        if not field.default:
            return [_SWITCHED_ON[within]]
        return [None] if field.metadata["optional"] else []
    if isinstance(field.default, bool):
        return [not field.default]
    if isinstance(field.default, int) and field.default <= _MOST_ITERATIONS:
        return range(1, _MOST_ITERATIONS + 1)
    return typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else ()


@functools.cache
def _forms(cls: Any) -> list[Algorithm]:
    """The class with each combination of its flags, from the fewest changes on."""
    others = [
        [(field.name, value) for value in _choices(cls, field) if value != field.default]
        for field in dataclasses.fields(cls)
    ]
    changes = (
        dict(change)
        for count in range(len(others) + 1)
        for chosen in itertools.combinations(filter(None, others), count)
        for change in itertools.product(*chosen)
    )
    forms = []
    for change in itertools.islice(changes, _MOST_FORMS):
        with contextlib.suppress(OptxError, TypeError):  # Not every combination is allowed.
            forms.append(cls(**change))
    return forms


def candidates(seen: Observed, hints: Sequence[Algorithm]) -> Iterator[Algorithm]:
    """All that may have made these updates: the registered algorithms, and then other rules.

    `hints` are algorithms to try early.
    """
    # SGD comes first, since Adam with a huge ε imitates it.
    classes = dict.fromkeys([SGD, AdamW, Muon, *ALGORITHMS.values()])
    found = [*_forms(SGD), *hints, *(x for cls in classes for x in _forms(cls)), *_other_rules()]
    if len(seen.shape) > 2 and seen.form != "convolution":  # Elsewhere it only rescales the rate.
        found += [dataclasses.replace(x, as_stored=True) for x in found if type(x) is Muon]
    if seen.cuts:
        parts: dict[str, Any] = {"axis": seen.axis, "cuts": seen.cuts}
        found += [dataclasses.replace(x, **parts) for x in _forms(MuonInParts)]
    return (x for x in dict.fromkeys(found) if suits(x, seen))


def suits(algorithm: Algorithm, seen: Observed) -> bool:
    """Whether an algorithm is worth trying on an observed tensor."""
    if family(algorithm) == "Muon" and not seen.orthogonalized:
        return False
    if isinstance(algorithm, MuonInParts) and algorithm.cuts != seen.cuts:
        return False
    if isinstance(algorithm, Frozen) or algorithm.min_ndim > len(seen.shape):
        return False
    try:
        running.slots_of(algorithm, seen.shape, seen.form)
    except Exception:  # A user's algorithm need not take every shape.
        return False
    return True


def is_offered(algorithm: Algorithm) -> bool:
    """Whether a recipe can have it."""
    return type(algorithm) in ALGORITHMS.values()


def has_rate_inside(algorithm: Algorithm) -> bool:
    """Whether its velocity sums steps, and so remembers earlier rates."""
    return getattr(algorithm, "rate_inside", False)


def family(algorithm: Algorithm) -> str:
    """Two algorithms of a family have settings that can be compared."""
    if isinstance(algorithm, OtherRule):
        return algorithm.family
    families: dict[type, str] = {
        AdamW: "Adam",
        AlgoPerfNAdamW: "Adam",
        StableAdamW: "Adam",
        MuonInParts: "Muon",
        NorMuon: "Muon",
        OptaxScheduleFree: ScheduleFreeAdamW.__name__,
    }
    return families.get(type(algorithm)) or name_of(algorithm)


def title(algorithm: Algorithm) -> str:
    """What the rule is called, apart from its settings."""
    if isinstance(algorithm, OtherRule):
        return algorithm.title
    if isinstance(algorithm, Muon) and family(algorithm) == "Muon":
        parts = ", part by part" if isinstance(algorithm, MuonInParts) else ""
        name = "NorMuon" if isinstance(algorithm, NorMuon) else "Muon"
        return f"{name} ({algorithm.ns_steps} iterations{parts})"
    if isinstance(algorithm, OptaxScheduleFree):
        return "Optax's schedule-free AdamW"
    return "Adam" if type(algorithm) in (AdamW, AlgoPerfNAdamW) else name_of(algorithm)
