"""What both engines do around an algorithm: gather its settings, call it, and check its answer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from optx.spec.algorithms.base import Algorithm, Settings, Shape, Slot, State
from optx.spec.algorithms.ops import Array, Number, Ops
from optx.spec.errors import OptxError, listing
from optx.spec.schedule import External, Schedule
from optx.spec.tensors import Form

COMPENSATION = "residue"
"""The slot for Kahan compensation, which the engines add. Checkpoints know it by this name."""
AVERAGE = "weight_average"
"""The slot for a recipe's `ema`, which they add too."""


@functools.cache
def _hypers(cls: Any) -> dict[str, str]:
    return {f.name: f.metadata["within"] for f in dataclasses.fields(cls) if "within" in f.metadata}


def hypers(cls: type[Algorithm]) -> dict[str, str]:
    """The settings that were declared with `hyper`, and the range of each."""
    return _hypers(cast(Any, cls))


def scheduled(algorithm: Algorithm) -> dict[str, Schedule]:
    values = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
    names = hypers(type(algorithm))
    return {n: x for n, x in values.items() if isinstance(x, Schedule if n in names else External)}


def plain_settings(algorithm: Algorithm) -> dict[str, Any]:
    """Its settings to store. Those that an older format lacks are left out at their defaults."""
    return {
        field.name: getattr(algorithm, field.name)
        for field in dataclasses.fields(algorithm)
        if not (field.metadata.get("newer") and getattr(algorithm, field.name) == field.default)
    }


def _matrix_form(algorithm: Algorithm, shape: Shape, form: Form) -> Form:
    """The form that a tensor must be changed from. One with its outputs first stays as it is."""
    if not algorithm.takes_matrices or len(shape) < 2:
        return "outputs first"
    return "convolution" if getattr(algorithm, "as_stored", False) else form


def _matrix_shape(shape: Shape, form: Form) -> Shape:
    if form == "convolution":
        return shape[0], math.prod(shape[1:])
    return (*shape[:-2], shape[-1], shape[-2]) if form == "inputs first" else shape


def slots_of(algorithm: Algorithm, shape: Shape, form: Form = "convolution") -> Mapping[str, Slot]:
    slots = algorithm.state(_matrix_shape(shape, _matrix_form(algorithm, shape, form)))
    if not isinstance(slots, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and isinstance(slot, Slot)
        for name, slot in slots.items()
    ):
        raise OptxError(f"{type(algorithm).__name__}.state must return a dict of optx.Slot by name")
    keys = [slot.torch_key or name for name, slot in slots.items()]
    is_reserved = COMPENSATION in slots or AVERAGE in slots
    if is_reserved or len({*keys, "step", "kahan_comp", AVERAGE}) != len(keys) + 3:
        raise OptxError(
            f"{type(algorithm).__name__}'s slots need different names and torch keys, and none "
            f"may be 'step', {AVERAGE!r}, {COMPENSATION!r} or 'kahan_comp'; got {listing(keys)}"
        )
    return slots


def bias_corrections(cls: type[Algorithm], values: Mapping[str, Any], t: int) -> dict[str, float]:
    """`1 - βᵗ` for each β in force. Written so, it would lose digits while `βᵗ` is near 1."""
    betas = {name: values[name] for name, within in hypers(cls).items() if within == "beta"}
    return {
        name: -math.expm1(t * math.log(beta)) if beta else 1.0
        for name, beta in betas.items()
        if beta is not None
    }


def as_numbers(x: Any) -> Any:
    """A setting, or all `Settings`, with a `Number` in place of each plain one."""
    if isinstance(x, Settings):
        return Settings(**as_numbers(vars(x)))
    if isinstance(x, dict):
        return {name: as_numbers(value) for name, value in x.items()}
    return Number(x) if type(x) in (int, float) else x


def settings_on_host(
    algorithm: Algorithm, t: int, lr: float, weight_decay: float, cautious: bool = False
) -> Settings:
    """The settings of update number `t` as Python numbers."""
    values = {name: getattr(algorithm, name) for name in hypers(type(algorithm))}
    values |= {name: curve(t - 1) for name, curve in scheduled(algorithm).items()}
    corrections = bias_corrections(type(algorithm), values, t)
    return Settings(
        t=t,
        lr=lr,
        weight_decay=weight_decay,
        bias_correction=corrections,
        cautious=cautious,
        **values,
    )


def has_eval_weights(algorithm: Algorithm) -> bool:
    """Whether the weights to evaluate differ from those that it trains."""
    return type(algorithm).eval_weights is not Algorithm.eval_weights


def decays_by_gradient(algorithm: Algorithm) -> bool:
    return getattr(algorithm, "decay_by", "lr") == "gradient"


def with_l2_decay(
    algorithm: Algorithm, g: Array, p: Array, h: Settings, direction_only: bool
) -> Array:
    """The gradient as the algorithm gets it."""
    is_zero = type(h.weight_decay) is float and not h.weight_decay
    if direction_only or is_zero or not decays_by_gradient(algorithm):
        return g
    return g + h.weight_decay * p


def run(
    algorithm: Algorithm,
    ops: Ops,
    g: Array,
    state: State,
    p: Array,
    h: Settings,
    *,
    direction_only: bool = False,
) -> tuple[Array, dict[str, Array]]:
    """What to add to the parameter, or only the direction; and the new state."""
    result = call(algorithm, ops, g, state, p, h, direction_only=direction_only)
    check_result(algorithm, result, g, state)
    return result[0], dict(result[1])


def call(
    algorithm: Algorithm,
    ops: Ops,
    g: Array,
    state: State,
    p: Array,
    h: Settings,
    *,
    direction_only: bool,
) -> Any:
    """The algorithm's answer, unchecked."""
    g = with_l2_decay(algorithm, g, p, h, direction_only)
    if decays_by_gradient(algorithm) and not direction_only:
        h = Settings(**vars(h) | {"weight_decay": 0.0})
    method = algorithm.update if direction_only else algorithm.step
    if algorithm.takes_matrices:
        return _call_on_matrices(algorithm, method, ops, g, state, p, h)
    return method(ops, g, dict(state), p, h)


def _call_on_matrices(
    algorithm: Algorithm,
    method: Callable[..., Any],
    ops: Ops,
    g: Array,
    state: State,
    p: Array,
    h: Settings,
) -> Any:
    shape = tuple(g.shape)
    form = _matrix_form(algorithm, shape, ops._form)
    if _matrix_shape(shape, form) == shape and form != "inputs first":
        return method(ops, g, dict(state), p, h)
    slots = slots_of(algorithm, shape, ops._form)

    def view(x: Array, wanted: Shape | None = None) -> Array:
        if not getattr(x, "ndim", 0):  # It is a number.
            return x
        return x.mT if form == "inputs first" else x.reshape(wanted or _matrix_shape(shape, form))

    state = {name: x if slots[name].shape is not None else view(x) for name, x in state.items()}
    h = Settings(**vars(h) | {"weight_decay": view(h.weight_decay)})
    result = method(ops, view(g), state, view(p), h)
    check_result(algorithm, result, view(g), state)
    new = {n: x if slots[n].shape is not None else view(x, shape) for n, x in result[1].items()}
    return view(result[0], shape), new


def check_result(algorithm: Algorithm, result: Any, g: Array, state: State) -> None:
    name = type(algorithm).__name__
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise OptxError(f"{name}.update must return (direction, new state as a dict)")
    if result[1].keys() != state.keys():
        raise OptxError(
            f"{name}.update returned the slots {sorted(result[1])}, "
            f"but state declares {sorted(state)}"
        )
    pairs = [("a direction", result[0], g), *((repr(k), result[1][k], x) for k, x in state.items())]
    for what, got, like in pairs:
        if (shape := getattr(got, "shape", None)) != like.shape:
            found = "that is no array" if shape is None else f"of shape {tuple(shape)}"
            raise OptxError(
                f"{name}.update returned {what} {found}, in place of {tuple(like.shape)}"
            )


class _TrialOps(Ops):
    def _when(self, condition: Array, work: Callable[[], Any], otherwise: Any) -> Any:
        return work()  # Its faults should not wait for the step at which it is due.


def try_out(algorithm: Algorithm) -> None:
    """Make one update on NumPy, so that a wrong answer is named before training starts."""
    shape = (4, 6, 2, 3)[: max(2, algorithm.min_ndim)] + (2,) * (algorithm.min_ndim - 4)
    x = np.linspace(0.5, 1.5, math.prod(shape)).reshape(shape)
    slots = slots_of(algorithm, shape)
    state = {name: np.ones(shape if s.shape is None else s.shape) for name, s in slots.items()}
    h = as_numbers(settings_on_host(algorithm, 1, 0.1, 0.1))
    for direction_only in (True, False) if algorithm.has_direction else (False,):
        try:
            with np.errstate(all="ignore"):
                fresh_state(algorithm, x)
                run(algorithm, _TrialOps(), x, state, x, h, direction_only=direction_only)
        except OptxError:
            raise
        except Exception as error:
            raise OptxError(_failure(algorithm, error, shape)) from error


def _failure(algorithm: Algorithm, error: Exception, shape: Shape) -> str:
    update = f"{type(algorithm).__name__}.update"
    if isinstance(error, AttributeError) and isinstance(error.obj, Ops):
        functions = ", ".join(name for name in vars(Ops) if not name.startswith("_"))
        return f"{update} calls ops.{error.name}, but ops has only {functions}"
    text = f"{update} raised {type(error).__name__} on a trial tensor of shape {shape}: {error}"
    curves = scheduled(algorithm)
    if any(type(curve).__name__ in str(error) for curve in curves.values()):
        text += f". Read {listing(curves)} from h, since self has the schedule and not its value"
    return text


def starting_array(slot: Slot, ops: Ops) -> Array:
    """What a slot with a shape of its own starts from."""
    shape = slot.shape or ()
    x = slot.start(ops, shape) if callable(slot.start) else slot.start
    try:
        np.broadcast_to(np.broadcast_to(0, np.shape(x)), shape)
    except ValueError:
        raise OptxError(
            f"a slot of shape {shape} cannot start from an array of shape {tuple(np.shape(x))}"
        ) from None
    return ops._xp.broadcast_to(ops._xp.asarray(x, **ops._placing), shape)


def fresh_state(algorithm: Algorithm, p: Array, form: Form = "convolution") -> dict[str, Array]:
    """The state that a NumPy parameter starts with."""

    def fresh(slot: Slot) -> Array:
        if slot.shape is not None:
            return starting_array(slot, Ops())
        return p if slot.start == "parameter" else np.full(p.shape, slot.start)

    return {name: fresh(slot) for name, slot in slots_of(algorithm, p.shape, form).items()}
