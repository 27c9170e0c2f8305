"""What an algorithm is: its settings, its state, and the update of one logical tensor."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np

from optx.spec import checks
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.errors import OptxError
from optx.spec.schedule import External, Schedule

Shape: TypeAlias = tuple[int, ...]
State: TypeAlias = Mapping[str, Array]
"""One tensor's arrays of state, by the name of their slot."""
Start: TypeAlias = float | Literal["parameter"] | Callable[[Ops, Shape], Array] | Array
if TYPE_CHECKING:
    Hyper: TypeAlias = float | Schedule
    """A setting that may follow a schedule."""
else:  # OmegaConf reads the annotations of what Hydra builds, and refuses such a union.
    Hyper = Any

_RANGES: dict[str, Callable[[str, Any], float]] = {
    "finite": checks.finite,
    "non_negative": checks.non_negative,
    "positive": checks.positive,
    "fraction": checks.fraction,
    "beta": checks.beta,
}


def hyper(default: float | None, within: str = "finite", *, optional: bool = False) -> Any:
    """Declare a numeric setting of an `Algorithm`, which may then be scheduled or traced.

    Args:
        default: Its default.
        within: The values that it may take, at every step: `"beta"` for [0, 1), `"fraction"` for
            [0, 1], `"positive"`, `"non_negative"` or `"finite"`.
        optional: Whether it may also be `None`.

    Examples:
        >>> @dataclass(frozen=True)
        ... class Damped(Algorithm):
        ...     beta: float = hyper(0.9, "beta")
        >>> Damped(1.5)
        Traceback (most recent call last):
        optx.spec.errors.OptxError: beta must be in [0, 1), got 1.5
    """
    within = checks.choice("within", within, _RANGES)
    return dataclasses.field(
        default=default, metadata={"within": within, "optional": optional or default is None}
    )


def check_hyper(name: str, value: Any, within: str) -> Hyper:
    """Validate a number, or every value of a schedule."""
    if isinstance(value, External):
        return value
    if not isinstance(value, Schedule):
        if callable(value):
            wanted = "a number or one of optx.schedules (from_function takes any function)"
            raise checks.refuse(name, value, wanted)
        return _RANGES[within](name, value)
    curve = value.curve((value.total_steps or 0) + 1)
    for step in (int(np.argmin(curve)), int(np.argmax(curve))):
        _RANGES[within](f"the scheduled {name} at step {step:,}", float(curve[step]))
    return value


@checks.checked_keywords
@dataclass(frozen=True)
class Slot:
    """One array of an algorithm's state.

    Attributes:
        shape: `None` for the parameter's own. A row's statistic has `(rows, 1)`, a scalar `()`.
        start: What it holds at first: a number, `"parameter"` for a copy of that, an array, or a
            function of `ops` and the slot's shape that makes one. An array gives the slot its
            shape, or is broadcast to it.
        dtype: `"float32"` or `"bfloat16"`, in place of the recipe's `state_dtype`. The state of
            float64 parameters stays in float64.
        torch_key: Its key in a torch optimizer's state, if that is not the slot's name.

    Examples:
        >>> basis = Slot((4, 4), start=lambda ops, shape: ops.eye(shape[0]), dtype="float32")
    """

    shape: Shape | None = None
    _: KW_ONLY
    start: Start = dataclasses.field(default=0.0, compare=False)
    dtype: str | None = None
    torch_key: str | None = None

    def __post_init__(self) -> None:
        checks.fields(self, dtype=checks.optional(checks.one_of("float32", "bfloat16")))
        if not callable(self.start) and np.ndim(array := self.start):
            object.__setattr__(self, "start", lambda ops, shape: array)
            object.__setattr__(self, "shape", np.shape(array) if self.shape is None else self.shape)
        if self.shape is not None:
            lengths = (checks.integer("a slot's shape", n, most=1 << 62) for n in self.shape)
            object.__setattr__(self, "shape", tuple(lengths))
        if callable(self.start):
            if self.shape is None:
                raise OptxError("a slot that starts from a function needs a shape")
        elif self.start != "parameter":
            checks.fields(self, start=checks.finite)
        elif self.shape is not None:
            raise OptxError("a slot that starts from the parameter has its shape: leave shape out")


class Settings:
    """The numbers in force for one update. Each `hyper` of the algorithm is an attribute, too.

    They are Python numbers or scalar arrays, so use `ops.where` on them and not `if`.

    Attributes:
        t: The number of this update, from 1. It counts from the group's `start_step`.
        lr: The learning rate.
        weight_decay: λ for this tensor, such that it decays by `lr × weight_decay`.
        bias_correction: `1 - βᵗ` for each setting that is within `"beta"`, by name.
        cautious: Whether the group has `cautious_decay`.
    """

    t: Array
    lr: Array
    weight_decay: Array
    bias_correction: Mapping[str, Array]
    cautious: bool

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():  # torch 2.11 cannot compile `vars(self).update`.
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Array:
        raise AttributeError(f"h has no setting {name!r}: declare it with optx.hyper")

    def decay(self, p: Array, direction: Array) -> Array:
        """`λp`, but under cautious decay only where `-direction` also leads toward 0."""
        decay = self.weight_decay * p
        return decay * (direction * p > 0) if self.cautious else decay

    def descent(self, p: Array, direction: Array) -> Array:
        """What the usual order adds to the parameter: `-lr × (direction + decay)`."""
        return -self.lr * (direction + self.decay(p, direction))


@dataclass(frozen=True)
class Algorithm:
    """An update rule and its settings, written once for JAX and torch.

    Subclass it as a frozen dataclass, decorate that with `optx.register`, and define `state` and
    `update`. Both see one logical tensor as torch stores it, whether the real ones are stacked,
    fused or sharded. Arrays are float32 or float64, and must not be changed in place.

    Examples:
        >>> import optx
        >>> @optx.register
        ... @dataclass(frozen=True)
        ... class Signum(optx.Algorithm):
        ...     beta: float = optx.hyper(0.9, "beta")
        ...
        ...     def state(self, shape):
        ...         return {"mu": optx.Slot()}
        ...
        ...     def update(self, ops, g, state, p, h):
        ...         mu = h.beta * state["mu"] + (1 - h.beta) * g
        ...         return ops.sign(mu), {"mu": mu}
        >>> print(optx.Group(Signum(0.8)).algorithm)
        Signum(beta=0.8)
    """

    min_ndim: ClassVar[int] = 0
    """The fewest dimensions that a tensor must have."""
    takes_matrices: ClassVar[bool] = False
    """Whether `state` and `update` see a tensor as the matrices that Muon finds in it.

    Those are in the last two axes, with a row for each output. A vector stays as it is.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "within" in field.metadata and not (value is None and field.metadata["optional"]):
                value = check_hyper(field.name, value, field.metadata["within"])
            object.__setattr__(self, field.name, with_tuples(value))

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        """Declare the state of a tensor of this shape, by name. By default there is none."""
        return {}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        """Return the direction, signed like the gradient, and the new state.

        Args:
            ops: Functions of arrays, such as `sqrt`, `mean` and `orthogonalize`.
            g: The gradient, after clipping.
            state: The arrays that `state` declared.
            p: The parameter.
            h: This step's settings.
        """
        raise NotImplementedError

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        """Return what to add to the parameter, and the new state.

        It applies the learning rate and the decay to the direction. Override it for another order.
        """
        direction, state = self.update(ops, g, state, p, h)
        return h.descent(p, direction), state

    def eval_weights(self, ops: Ops, state: State, p: Array, h: Settings) -> Array:
        """Return the weights to evaluate, if they are not the parameter. It must be elementwise."""
        return p

    @property
    def has_direction(self) -> bool:
        """Whether `update` means anything apart from the learning rate, as `scale_by` needs."""
        return type(self).update is not Algorithm.update

    @property
    def decays_by_schedule(self) -> bool:
        """Whether it decays by `(η/η₀)λ`, which a setting `decay_by="schedule"` asks for."""
        return getattr(self, "decay_by", "lr") == "schedule"

    @property
    def _decay_grows_with_the_rate(self) -> bool:
        """Whether a group's `lr_scale` multiplies its decay as well."""
        return not self.decays_by_schedule

    def __str__(self) -> str:
        changed = [
            f"{field.name}={value if isinstance(value, Schedule) else repr(value)}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return type(self).__name__ + (f"({', '.join(changed)})" if changed else "")


def with_tuples(value: Any) -> Any:
    """Files give lists, and an algorithm must be hashable."""
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Frozen(Algorithm):
    """No update, no decay, no state, and no part in the clipping norm.

    Examples:
        >>> import optx
        >>> optx.Group(Frozen(), where=optx.Key("embedding")).algorithm
        Frozen()
    """
