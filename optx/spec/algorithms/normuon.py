"""NorMuon."""

from collections.abc import Mapping
from dataclasses import dataclass

from optx.spec import checks
from optx.spec.algorithms.base import Hyper, Settings, Shape, Slot, State, hyper
from optx.spec.algorithms.muon import Muon
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.algorithms.registry import register

_MATRIX = (-2, -1)


@register
@checks.checked_keywords
@dataclass(frozen=True, kw_only=True)
class NorMuon(Muon):
    """Muon whose rows are divided by the root of their own second moment, at the same total norm.

    A row is one output of the layer. It takes all of `Muon`'s settings, and finds the matrices in a
    tensor as that does. It is `pytorch_optimizer.NorMuon` (Li et al., arXiv:2510.05491).

    Attributes:
        b2: The decay of each row's mean square.
        eps: Keeps both divisions from 0.

    Examples:
        >>> import optx
        >>> print(optx.Group(NorMuon(0.9, b2=0.99), where=optx.Ndim(min=2)).algorithm)
        NorMuon(momentum=0.9, b2=0.99)
    """

    b2: Hyper = hyper(0.95, "beta")
    eps: Hyper = hyper(1e-10, "positive")

    takes_matrices = True

    def state(self, shape: Shape) -> Mapping[str, Slot]:
        rows = Slot((*shape[:-1], 1), torch_key="second_momentum_buffer")
        return {**super().state(shape), "row_nu": rows}

    def update(
        self, ops: Ops, g: Array, state: State, p: Array, h: Settings
    ) -> tuple[Array, State]:
        u, new = self._momentum(g, state, h)
        u = ops.orthogonalize(u, self.ns_steps, self.ns_coefficients)
        (rows, cols), squares = u.shape[-2:], ops.mean(u * u, -1)
        nu = h.b2 * state["row_nu"] + (1 - h.b2) * squares
        scales = 1 / (ops.sqrt(nu) + h.eps)
        # The norms before and after the scaling follow from the rows' means.
        before, after = (ops.sqrt(cols * ops.sum(squares * x, _MATRIX)) for x in (1, scales**2))
        scales = scales * (self.factor(rows, cols or 1) * before / (after + h.eps))
        return scales * u, {**new, "row_nu": nu}
