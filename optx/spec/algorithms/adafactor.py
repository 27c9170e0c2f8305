"""Adafactor."""

from collections.abc import Mapping
from dataclasses import dataclass

from optx.spec import checks
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register
from optx.spec.errors import OptxError
from optx.spec.schedule import External

_LARGEST_RELATIVE_STEP, _RELATIVE_WARM_UP = 1e-2, 1e-6


@register
@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class Adafactor(Algorithm):
    """`u = g/√v`, where a matrix keeps `v` as one mean for each row and one for each column.

    `v` averages `g² + eps` with the decay `1 - (t - decay_offset)^-decay_rate`. The step is
    `η·max(min_parameter_scale, rms(p))·u / max(1, rms(u)/clipping_threshold)` (Shazeer and Stern,
    arXiv:1804.04235). The first eight settings are those of `optax.adafactor`.

    Attributes:
        min_dim_size_to_factor: In Optax's form, the shortest axis that is factored.
        decay_rate: The exponent above; `transformers` gives it a minus sign.
        decay_offset: Is taken from `t`; a negative one starts later in the curve.
        multiply_by_parameter_scale: Whether the step grows with the parameter.
        clipping_threshold: The largest `rms(u)`, or `None`.
        momentum: The decay of an average of the steps, or `None`. The rate is inside that average.
        eps: Is added to the squared gradient. In torch's form it is a floor on `√v`, and by
            default the machine ε of the dtype that the step computes in, which `None` stands for.
        factored: Whether anything is factored.
        form: `"optax"` factors the two longest axes, and decays by `λ` whatever the rate.
            `"transformers"` factors the last two, and decays by `λ` times the scaled rate.
            `"torch"` is `torch.optim.Adafactor`. It factors the last two, decays by `ηλ`, and
            steps at `min(η, 1/√t)`.
        min_parameter_scale: The floor above.
        relative_step: Whether the rate is multiplied by `min(10⁻², 1/√t)`, as `transformers` does
            in place of a rate; use it with a constant rate of 1.
        warmup_init: Whether `10⁻⁶·t` takes the place of that `10⁻²`.

    Examples:
        >>> import optx
        >>> print(optx.Group(Adafactor(form="transformers"), weight_decay=0.1).algorithm)
        Adafactor(form='transformers')
    """

    min_dim_size_to_factor: int = 128
    decay_rate: Hyper = hyper(0.8, "positive")
    decay_offset: Hyper = hyper(0.0)
    multiply_by_parameter_scale: bool = True
    clipping_threshold: Hyper | None = hyper(1.0, "positive", optional=True)
    momentum: Hyper | None = hyper(None, "beta")
    eps: Hyper | None = hyper(1e-30, "non_negative", optional=True)
    factored: bool = True
    form: str = "optax"
    min_parameter_scale: Hyper = hyper(1e-3, "non_negative")
    relative_step: bool = False
    warmup_init: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        flags = ("multiply_by_parameter_scale", "factored", "relative_step", "warmup_init")
        checks.fields(self, **dict.fromkeys(flags, checks.flag))
        checks.fields(
            self,
            min_dim_size_to_factor=checks.integer,
            form=checks.one_of("optax", "transformers", "torch"),
        )
        if self.form != "torch" and self.eps is None:
            raise checks.refuse("eps", None, "a number, unless form='torch'")
        if self.form == "torch" and (self.momentum is not None or self.relative_step):
            raise OptxError("form='torch' has no momentum and no relative_step")
        if self.form == "torch" and self.eps == Adafactor.eps:
            object.__setattr__(self, "eps", None)
        if self.warmup_init and not self.relative_step:
            raise OptxError("warmup_init=True needs relative_step=True")
        offset = self.decay_offset
        if not isinstance(offset, External) and (not isinstance(offset, float) or offset > 0):
            # Optax counts from a restored step there, and gives NaN on a fresh state.
            raise checks.refuse("decay_offset", offset, "a number of 0 or less")

    def _factored_axes(self, shape: Shape) -> tuple[int, int] | None:
        if not self.factored or len(shape) < 2:
            return None
        if self.form != "optax":
            return len(shape) - 2, len(shape) - 1
        *_, shorter, longest = sorted(range(len(shape)), key=shape.__getitem__)
        if shape[shorter] < self.min_dim_size_to_factor:
            return None
        return min(shorter, longest), max(shorter, longest)

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        slots = {} if self.momentum is None else {"step_average": Slot(torch_key="exp_avg")}
        if (axes := self._factored_axes(shape)) is None:
            return slots | {"nu": Slot(torch_key="exp_avg_sq")}
        cols, rows = ((*shape[:axis], 1, *shape[axis + 1 :]) for axis in axes)
        return slots | {
            "nu_rows": Slot(rows, torch_key="exp_avg_sq_row"),
            "nu_columns": Slot(cols, torch_key="exp_avg_sq_col"),
        }

    @property
    def has_direction(self) -> bool:
        return self.momentum is None and self.form != "torch"

    @property
    def _decay_grows_with_the_rate(self) -> bool:
        return self.form != "optax"

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        fresh, square = (h.t - h.decay_offset) ** -h.decay_rate, g * g

        def average(slot: str, x: Array) -> Array:
            return (1 - fresh) * state[slot] + fresh * (x if self.form == "torch" else x + h.eps)

        if (axes := self._factored_axes(tuple(g.shape))) is None:
            new = {"nu": average("nu", square)}
            u = g / self._floored(ops, ops.sqrt(new["nu"]), h)
        else:
            rows = average("nu_rows", ops.mean(square, axes[1]))
            columns = average("nu_columns", ops.mean(square, axes[0]))
            new = {"nu_rows": rows, "nu_columns": columns}
            row_roots = ops.sqrt(rows / self._floored(ops, ops.mean(rows, axes[0]), h))
            if self.form == "torch":
                u = g / self._floored(ops, row_roots * ops.sqrt(columns), h)
            else:
                u = g / row_roots / ops.sqrt(columns)
        if self.clipping_threshold is not None:
            u = u / ops.maximum(ops.rms(u) / h.clipping_threshold, 1.0)
        return self._scale(ops, p, h) * u, new

    def step(self, ops: Ops, g: Array, state: State, p: Array, h: Settings) -> tuple[Array, State]:
        direction, new = self.update(ops, g, state, p, h)
        if self.form == "torch":
            return -ops.minimum(h.lr, h.t**-0.5) * direction - h.lr * h.decay(p, direction), new
        step = h.lr * direction
        if self.momentum is not None:
            step = h.momentum * state["step_average"] + (1 - h.momentum) * step
            new = {**new, "step_average": step}
        rate = h.lr * self._scale(ops, p, h) if self.form == "transformers" else 1.0
        return -step - rate * h.decay(p, step), new

    def _floored(self, ops: Ops, x: Array, h: Settings) -> Array:
        if self.form != "torch":
            return x
        return ops.maximum(x, ops.epsilon() if self.eps is None else h.eps)

    def _relative_step(self, ops: Ops, h: Settings) -> Array:
        if not self.relative_step:
            return 1.0
        cap = _RELATIVE_WARM_UP * h.t if self.warmup_init else _LARGEST_RELATIVE_STEP
        return ops.minimum(h.t**-0.5, cap)

    def _scale(self, ops: Ops, p: Array, h: Settings) -> Array:
        if not self.multiply_by_parameter_scale:
            return self._relative_step(ops, h)
        scale = ops.maximum(ops.rms(p), h.min_parameter_scale)
        return scale * self._relative_step(ops, h) if self.relative_step else scale
