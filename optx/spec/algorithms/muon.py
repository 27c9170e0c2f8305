"""Muon."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from optx.spec import checks
from optx.spec.algorithms.adamw import look_ahead
from optx.spec.algorithms.base import Algorithm, Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.newton_schulz import (
    COEFFICIENTS,
    MOST_STEPS,
    Coefficients,
    NewtonSchulz,
    check_coefficients,
    matrices,
)
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register
from optx.spec.schedule import External
from optx.spec.tensors import Form

ADJUSTMENTS = ("original", "match_rms_adamw")
_OPTAX_GUARD = 1e-8


@register
@checks.checked_keywords
@dataclass(frozen=True)
class Muon(Algorithm):
    """`p ← p(1 - ηλ) - η·k·NS(u)`: momentum, orthogonalised by a Newton-Schulz iteration.

    A convolution's kernel is one matrix, of `(outputs, everything else)`. Any other tensor of more
    than two dimensions, such as a layer's experts, is a stack of matrices in its last two axes.

    It is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Attributes:
        momentum: The momentum's decay.
        nesterov: Whether `u` looks a step ahead.
        ns_steps: The number of iterations.
        adjust_lr: `k` is `√max(1, rows/cols)` for `"original"`, and `0.2·√max(rows, cols)` for
            `"match_rms_adamw"`. Rows are outputs, also in GPT-2's `Conv1D`, which stores them last.
        form: `"torch"` averages the momentum, as `torch.optim.Muon`, and `"sum"` sums it, as
            tinyworlds. `"optax"` corrects its bias and never iterates in bfloat16, as
            `optax.contrib.muon`.
        ns_coefficients: `(a, b, c)` of `X ← aX + (bA + cA²)X` with `A = XXᵀ`, or one such triple
            for each iteration, or `"polar_express"` (Amsel et al., arXiv:2505.16932).
        as_stored: Whether every tensor is one matrix whose rows are its first axis, whatever its
            module. `torch.optim.Muon` and many copies of Muon know no modules, and read it so.

    Examples:
        >>> import optx
        >>> print(optx.Group(Muon(0.9), where=optx.Ndim(min=2), weight_decay=0.1).algorithm)
        Muon(momentum=0.9)
    """

    momentum: Hyper = hyper(0.95, "beta")
    _: KW_ONLY
    nesterov: bool = True
    ns_steps: int = 5
    adjust_lr: str = "original"
    form: str = "torch"
    ns_coefficients: Coefficients = field(default=COEFFICIENTS, metadata={"newer": True})
    as_stored: bool = field(default=False, metadata={"newer": True})

    min_ndim = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(
            self,
            nesterov=checks.flag,
            as_stored=checks.flag,
            adjust_lr=checks.one_of(*ADJUSTMENTS),
            form=checks.one_of("torch", "sum", "optax"),
            ns_coefficients=check_coefficients,
        )
        if not isinstance(self.ns_steps, External):
            checks.fields(self, ns_steps=functools.partial(checks.integer, most=MOST_STEPS))
        if self.ns_steps == Muon.ns_steps and isinstance(self.ns_coefficients[0], tuple):
            object.__setattr__(self, "ns_steps", len(self.ns_coefficients))
        self._iteration()

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        if self.form == "sum":
            return {"momentum_sum": Slot()}
        return {"momentum": Slot(torch_key="momentum_buffer")}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        u, new = self._momentum(g, state, h)
        return ops._muon_direction(u, self), new

    def factor(self, rows: int, cols: int) -> float:
        """`k` for a matrix of this shape."""
        if self.adjust_lr == "original":
            return math.sqrt(max(1, rows / cols))
        return 0.2 * math.sqrt(max(rows, cols))

    def _reading(self, form: Form) -> Form:
        """The form in which it takes a tensor that has this one."""
        return "convolution" if self.as_stored else form

    def _factor_for(self, shape: Sequence[int], form: Form) -> float:
        _, rows, cols = matrices(shape, self._reading(form))
        outputs, inputs = (cols, rows) if self._reading(form) == "inputs first" else (rows, cols)
        return self.factor(outputs, inputs or 1)

    def _momentum(self, g: Array, state: State, h: Settings) -> tuple[Array, State]:
        """The matrix to orthogonalise, and the new state."""
        slot, fresh = (
            ("momentum_sum", g) if self.form == "sum" else ("momentum", (1 - h.momentum) * g)
        )
        u = new = h.momentum * state[slot] + fresh
        if self.form == "optax":
            correction = h.bias_correction["momentum"]
            u = look_ahead(new, g, h.momentum, correction) if self.nesterov else new / correction
        elif self.nesterov:
            u = h.momentum * new + fresh
        return u, {slot: new}

    def _iteration(self) -> NewtonSchulz:
        """With a traced `ns_steps`, the longest one, of which the engine runs a part."""
        steps = MOST_STEPS if isinstance(self.ns_steps, External) else self.ns_steps
        return _iteration(steps, self.ns_coefficients, self.form)


@functools.lru_cache(64)
def _iteration(steps: int, coefficients: Coefficients, form: str) -> NewtonSchulz:
    if form == "optax":
        return NewtonSchulz.of(
            steps, coefficients, guard=_OPTAX_GUARD, adds_guard=True, allows_bfloat16=False
        )
    return NewtonSchulz.of(steps, coefficients, adds_guard=form == "sum")
