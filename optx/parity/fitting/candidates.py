"""The algorithms that are tried, in every form that their flags allow, and how each behaves."""

import contextlib
import dataclasses
import functools
import itertools
import math
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optx.parity.fitting.observed import Observed
from optx.parity.fitting.other_rules import MuonInParts, OtherRule, other_rules
from optx.spec.algorithms import (
    ALGORITHMS,
    SGD,
    Adafactor,
    AdamW,
    AlgoPerfNAdamW,
    Algorithm,
    Frozen,
    Muon,
    Ops,
    StableAdamW,
    running,
)
from optx.spec.algorithms.base import Shape
from optx.spec.algorithms.newton_schulz import COEFFICIENTS
from optx.spec.algorithms.ops import Array
from optx.spec.errors import OptxError

_MOST_FORMS = 160
_MOST_ITERATIONS = 12
_SWITCHED_ON = {"beta": 0.9, "fraction": 0.1, "positive": 1.0, "non_negative": 1e-3, "finite": 0.1}
"""Where the fit starts for a setting that is 0 or `None` by default."""
_CHOICES: dict[type[Algorithm], dict[str, Sequence[Any]]] = {
    # Those that are left out only rescale the rate or the decay, which are free at every step.
    Algorithm: {"decay_by": ("lr", "gradient")},
    Muon: {
        "form": ("optax", "sum"),
        "ns_coefficients": (COEFFICIENTS, "polar_express"),
        "as_stored": (),
    },
    Adafactor: {
        "form": ("transformers",),
        "min_dim_size_to_factor": (2,),
        "relative_step": (),
        "warmup_init": (),
    },
}


def _choices(cls: type[Algorithm], field: dataclasses.Field[Any]) -> Sequence[Any]:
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
    """The registered algorithms, and then the rules that optx does not offer."""
    # SGD comes first, since Adam with a huge ε imitates it.
    classes = dict.fromkeys([SGD, AdamW, Muon, *ALGORITHMS.values()])
    found = [*_forms(SGD), *hints, *(x for cls in classes for x in _forms(cls)), *other_rules()]
    if len(seen.shape) > 2 and seen.form != "convolution":  # Elsewhere it only rescales the rate.
        found += [dataclasses.replace(x, as_stored=True) for x in found if type(x) is Muon]
    if seen.cuts:
        parts: dict[str, Any] = {"axis": seen.axis, "cuts": seen.cuts}
        found += [dataclasses.replace(x, **parts) for x in _forms(MuonInParts)]
    return (x for x in dict.fromkeys(found) if suits(x, seen))


def suits(algorithm: Algorithm, seen: Observed) -> bool:
    if family(algorithm) == "Muon" and not seen.orthogonalized:
        return False
    if isinstance(algorithm, MuonInParts) and algorithm.cuts != seen.cuts:
        return False
    return not isinstance(algorithm, Frozen) and algorithm.min_ndim <= len(seen.shape)


def is_offered(algorithm: Algorithm) -> bool:
    return type(algorithm) in ALGORITHMS.values()


def family(algorithm: Algorithm) -> str:
    """Two algorithms of a family have settings that can be compared."""
    if isinstance(algorithm, OtherRule):
        return algorithm.family
    kin: dict[type, str] = {
        AdamW: "Adam",
        AlgoPerfNAdamW: "Adam",
        StableAdamW: "Adam",
        MuonInParts: "Muon",
    }
    return kin.get(type(algorithm), type(algorithm).__name__)


def title(algorithm: Algorithm) -> str:
    """What the rule is called, apart from its settings."""
    if isinstance(algorithm, OtherRule):
        return algorithm.title
    if isinstance(algorithm, Muon) and family(algorithm) == "Muon":
        parts = ", part by part" if isinstance(algorithm, MuonInParts) else ""
        return f"Muon ({algorithm.ns_steps} iterations{parts})"
    return "Adam" if type(algorithm) in (AdamW, AlgoPerfNAdamW) else type(algorithm).__name__


@dataclass(frozen=True)
class Traits:
    """What a trial shows of an algorithm, which decides how it is fitted.

    Attributes:
        elementwise: Whether each element's update depends on that element alone.
        takes_signs: Then its error has no slope to follow.
        orthogonalizes: Then its error ripples.
        proportional: Whether the update is the rate times something that the rate has no part in:
            without decay, and with it.
    """

    elementwise: bool
    takes_signs: bool
    orthogonalizes: bool
    proportional: tuple[bool, bool]


class _Watching(Ops):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()

    def sign(self, x: Array) -> Array:
        self.used.add("sign")
        return super().sign(x)

    def _reduce(self, *arguments: Any) -> Array:
        self.used.add("reduce")
        return super()._reduce(*arguments)

    def _iterate_on_wide(self, batch: Array, iteration: Any) -> Array:
        self.used.add("orthogonalize")
        return batch


@functools.lru_cache(4096)
def traits(algorithm: Algorithm, shape: Shape) -> Traits:
    ops = _Watching()
    x = np.cos(np.arange(2 * math.prod(shape))).reshape(2, *shape)

    def two_steps(x: Array, lr: float, weight_decay: float) -> Array:
        try:
            state = running.fresh_state(algorithm, x[0, ...])
            for t in (1, 2):
                h = running.settings_on_host(algorithm, t, lr**t, weight_decay)
                update, state = running.run(algorithm, ops, x[t - 1, ...], state, x[0, ...], h)
        except Exception:  # A user's algorithm need not take every shape.
            return np.full(x[0].size, np.nan)
        return np.ravel(update) / lr**2

    plain, decayed = (two_steps(x, 1.0, decay) for decay in (0.0, 0.1))
    alike = functools.partial(np.allclose, rtol=1e-12, atol=1e-15)
    proportional = alike(two_steps(x, 0.5, 0.0), plain), alike(two_steps(x, 0.5, 0.1), decayed)
    elementwise = ops.used <= {"sign"} and alike(
        two_steps(x.reshape(2, -1)[:, ::2], 1.0, 0.1), decayed[::2]
    )
    return Traits(elementwise, "sign" in ops.used, "orthogonalize" in ops.used, proportional)
