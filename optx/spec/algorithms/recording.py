"""Find what an algorithm needs of a tensor, by calling it on values that record their use.

These values have operators and nothing else: no shape, no methods and no truth value. So a function
that runs on them does the same for every tensor at every step, and the record is all that it does.
A record can also be made for one shape. Its values then tell their shape, and have sums over axes
and orthogonalisation.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from optx.spec.algorithms import running
from optx.spec.algorithms.base import Algorithm, Frozen, Settings, Shape, Slot
from optx.spec.algorithms.muon import Muon
from optx.spec.algorithms.newton_schulz import NewtonSchulz
from optx.spec.algorithms.ops import Array, Axes, Ops
from optx.spec.tensors import Form

Reach = Literal["elements", "means", "matrix", "anything"]
"""What an element's update depends on besides that element.

- `elements`: nothing.
- `means`: means and sums over the whole tensor, and so norms; and slots that hold one number.
- `matrix`: Muon's orthogonalisation.
- `anything`: whatever else, such as the shape, an axis, a maximum or a slot of another shape.

With `means` and `matrix`, no operand of a whole-tensor operation depends on the result of another.
"""

PARAMETER, GRADIENT = "the parameter", "the gradient"
"""Their names among the slots, whose own names are identifiers."""
REDUCTIONS = ("sum", "mean", "max")
_MEANS = {"mean", "sum", "scalar"}


class Operation(NamedTuple):
    """One value in a record.

    Attributes:
        name: A method of `Ops`, a function of the module `operator`, or `"muon"`. The inputs are
            called `"array"`, `"scalar"` for a slot that holds one number, `"setting"`,
            `"bias_correction"`, `"epsilon"` and `"constant"`.
        operands: The places of earlier values in the record.
        detail: An input's name, a constant's value, the axes of a `"sum_over"` or `"mean_over"`, or
            the iteration and the form of an `"orthogonalize"`.
        is_array: Whether it has the parameter's axes. If not, it is a scalar.
        depth: How many whole-tensor operations, one after another, it depends on.
    """

    name: str
    operands: tuple[int, ...] = ()
    detail: Any = None
    is_array: bool = False
    depth: int = 0


class Record(NamedTuple):
    """An update's operations in order, with the places of its result and of the new state."""

    operations: tuple[Operation, ...]
    result: int
    state: tuple[tuple[str, int], ...]


@functools.lru_cache(256)
def reach(algorithm: Algorithm) -> Reach:
    """How much of a tensor the algorithm must see at once, in any of the ways that it is called."""
    if isinstance(algorithm, Frozen):
        return "elements"
    operations: list[Operation] = []
    for direction_only in (False, True) if algorithm.has_direction else (False,):
        for cautious in (False, True):
            if (found := record(algorithm, cautious, direction_only=direction_only)) is None:
                return "anything"
            operations += found.operations
    names = {operation.name for operation in operations}
    if "max" in names or any(operation.depth > 1 for operation in operations):
        return "anything"
    return "matrix" if "muon" in names else "means" if names & _MEANS else "elements"


@functools.lru_cache(256)
def record(
    algorithm: Algorithm,
    cautious: bool,
    *,
    decays: bool = True,
    direction_only: bool = False,
    shape: Shape | None = None,
    form: Form = "outputs first",
    slots: tuple[tuple[str, Slot], ...] | None = None,
) -> Record | None:
    """What `running.run` does, or `None` if that takes more than operators and whole reductions.

    Args:
        algorithm: The algorithm to call.
        cautious: Whether the group has `cautious_decay`.
        decays: Whether the weight decay is a setting. If not, it is the constant 0.
        direction_only: Whether to record `update` in place of `step`.
        shape: The parameter's, for a record that holds for this shape alone.
        form: How a parameter of that shape is made of matrices.
        slots: The state that it has, by name, if that may not be what the algorithm declares.
    """
    ops = _RecordingOps(algorithm, shape, form)
    try:
        # Without a shape a value stands for it, of which no use is allowed.
        given = ops.input("setting", "shape") if shape is None else shape
        own = running.slots_of(algorithm, given) if slots is None else dict(slots)
        g, p = ops.array(GRADIENT), ops.array(PARAMETER)
        state = {name: ops.array(name, slot.shape) for name, slot in own.items()}
        h = _settings(ops, algorithm, cautious, decays)
        ops.gradient = running.with_l2_decay(algorithm, g, p, h, direction_only)
        answer = running.call(algorithm, ops, g, state, p, h, direction_only=direction_only)
        result, new = answer
        is_whole = isinstance(answer, tuple) and isinstance(new, Mapping) and set(new) == set(own)
        places = [ops.place(x) for x in (result, *(new[name] for name in own))]
    except Exception:  # On real arrays it either works, or `running.try_out` names the fault.
        return None
    shapes = [ops.shapes[ops.place(x)] for x in (p, *state.values())]
    if ops.has_refused or not is_whole or [ops.shapes[place] for place in places] != shapes:
        return None
    for old, place in zip((p, *state.values()), places, strict=True):
        before, after = ops.operations[ops.place(old)], ops.operations[place]
        if after.is_array != before.is_array or after.depth < before.depth:
            return None
    return Record(tuple(ops.operations), places[0], tuple(zip(own, places[1:], strict=True)))


def _settings(ops: "_RecordingOps", algorithm: Algorithm, cautious: bool, decays: bool) -> Settings:
    ranges = running.hypers(type(algorithm))
    given = [name for name in ranges if getattr(algorithm, name) is not None]
    names = ["t", "lr", *given, *(["weight_decay"] if decays else [])]
    values = dict.fromkeys(ranges) | {"weight_decay": 0.0}
    values |= {name: ops.input("setting", name) for name in names}
    betas = [name for name in given if ranges[name] == "beta"]
    corrections = {name: ops.input("bias_correction", name) for name in betas}
    return Settings(**values, bias_correction=corrections, cautious=cautious)


def _recorded(name: str) -> Callable[..., Array]:
    return lambda ops, *operands: ops.apply(name, *operands)


def _reduction(name: str) -> Callable[..., Array]:
    def reduce(ops: "_RecordingOps", x: Array, axis: Axes = None) -> Array:
        if not ops.operations[place := ops.place(x)].is_array:
            ops.refuse()
        if axis is not None:
            return ops.over_axes(name, place, axis)
        if ops.shape is not None and (name == "max" or ops.shapes[place] != ops.shape):
            ops.refuse()
        return ops.apply(name, x)

    return reduce


class _RecordingOps(Ops):
    def __init__(self, algorithm: Algorithm, shape: Shape | None, form: Form) -> None:
        # The rest of `Ops` uses the values' methods, which they refuse.
        self._algorithm, self.shape, self._form = algorithm, shape, form
        self.operations: list[Operation] = []
        self.shapes: list[Shape] = []
        """That of each operation's result. Without the parameter's, they are all `()`."""
        self._places: dict[tuple[Operation, str], int] = {}
        self.gradient: Array = None
        """The value that the algorithm gets as its gradient."""
        self.has_refused = False

    def refuse(self) -> NoReturn:
        self.has_refused = True  # The algorithm may catch the error, as `hasattr` does.
        raise TypeError("this use of a value cannot be recorded")

    def _note(self, operation: Operation, shape: Shape = ()) -> int:
        """Work that is repeated keeps its first place. The text tells 1 from 1.0 and `True`."""
        place = self._places.setdefault((operation, repr(operation.detail)), len(self.operations))
        if place == len(self.operations):
            self.operations.append(operation)
            self.shapes.append(shape)
        return place

    def input(self, kind: str, name: str) -> Array:
        return _Value(self, self._note(Operation(kind, (), name)))

    def array(self, name: str, own_shape: Shape | None = None) -> Array:
        """Its shape must be the parameter's, with any axes reduced to length 1."""
        if own_shape == () and self.shape is None:  # Like a mean, it is a number for each tensor.
            return _Value(self, self._note(Operation("scalar", (), name, depth=1)))
        whole = self.shape or ()
        shape = whole if own_shape is None else own_shape
        fits = len(shape) == len(whole) and np.broadcast_shapes(shape, whole) == whole
        if not fits or 0 in whole or (own_shape is not None and self.shape is None):
            self.refuse()
        return _Value(self, self._note(Operation("array", (), name, is_array=True), shape))

    def place(self, x: Array) -> int:
        if type(x) is _Value:
            return x._place
        if not isinstance(x, int | float | np.number):
            self.refuse()
        return self._note(Operation("constant", (), x if isinstance(x, int) else float(x)))

    def apply(self, name: str, *operands: Array) -> Array:
        places = tuple(map(self.place, operands))
        sources = [self.operations[place] for place in places]
        is_array = name not in REDUCTIONS and any(source.is_array for source in sources)
        depth = max(source.depth for source in sources) + (name in (*REDUCTIONS, "muon"))
        shape = np.broadcast_shapes(*(self.shapes[x] for x in places)) if is_array else ()
        return _Value(self, self._note(Operation(name, places, None, is_array, depth), shape))

    def over_axes(self, name: str, place: int, axis: Axes) -> Array:
        if self.shape is None or name == "max":
            self.refuse()
        shape = self.shapes[place]
        axes = tuple(sorted(np.arange(len(shape))[np.array(axis, int, ndmin=1)].tolist()))
        if not axes:
            return _Value(self, place)
        kept = tuple(1 if index in axes else length for index, length in enumerate(shape))
        operation = Operation(f"{name}_over", (place,), axes, True, self.operations[place].depth)
        return _Value(self, self._note(operation, kept))

    sqrt, exp, log, sign = map(_recorded, ("sqrt", "exp", "log", "sign"))
    maximum, minimum, where = map(_recorded, ("maximum", "minimum", "where"))
    sum, mean, max = map(_reduction, REDUCTIONS)

    def epsilon(self) -> Array:
        return self.input("epsilon", "")

    def _orthogonalize(self, x: Array, iteration: NewtonSchulz, form: Form) -> Array:
        if len(x.shape) < 2:
            self.refuse()
        place = self.place(x)
        depth = self.operations[place].depth
        operation = Operation("orthogonalize", (place,), (iteration, form), True, depth)
        return _Value(self, self._note(operation, x.shape))

    def _gradient_again(self, g: Array) -> Array:
        if self.place(g) != self.place(self.gradient):  # A subclass has changed it.
            self.refuse()
        return g

    def _muon_direction(self, u: Array, muon: Muon) -> Array:
        # The engines read its factor for each shape, which a subclass may make anything of.
        if muon is not self._algorithm or type(muon) is not Muon:
            self.refuse()
        return self.apply("muon", u)


def _operator(name: str) -> Callable[..., Array]:
    return lambda x, *others: x._ops.apply(name, x, *others)


def _reflected(name: str) -> Callable[..., Array]:
    return lambda x, other: x._ops.apply(name, other, x)


class _Value:
    """An array or a setting, as the algorithm sees it while it is recorded."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.

    def __init__(self, ops: _RecordingOps, place: int) -> None:
        self._ops, self._place = ops, place

    __add__, __sub__, __mul__ = map(_operator, ("add", "sub", "mul"))
    __radd__, __rsub__, __rmul__ = map(_reflected, ("add", "sub", "mul"))
    __truediv__, __pow__, __and__, __or__ = map(_operator, ("truediv", "pow", "and_", "or_"))
    __rtruediv__, __rpow__, __rand__, __ror__ = map(_reflected, ("truediv", "pow", "and_", "or_"))
    __mod__, __floordiv__, __neg__, __abs__ = map(_operator, ("mod", "floordiv", "neg", "abs"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__, __invert__ = map(_operator, ("eq", "ne", "invert"))

    @property
    def shape(self) -> Shape:
        return self._ops.refuse() if self._ops.shape is None else self._ops.shapes[self._place]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        self._ops.refuse()

    __getattr__ = __getitem__ = __len__ = __iter__ = __hash__ = __array__ = _refuse
    __bool__ = __float__ = __index__ = __matmul__ = __repr__ = _refuse
    __class__ = property(_refuse)  # `isinstance` asks for it.
