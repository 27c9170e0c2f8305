"""How to write an algorithm: NorMuon (Li et al., arXiv:2510.05491), in a short form.

It is Muon with one second moment for each row. To train with it, use the full `optx.NorMuon`.
"""

from dataclasses import dataclass
from typing import Any

import optx


@optx.register
@dataclass(frozen=True)
class NorMuon(optx.Algorithm):
    b1: float = optx.hyper(0.95, "beta")
    b2: float = optx.hyper(0.95, "beta")
    eps: float = optx.hyper(1e-8, "non_negative")

    min_ndim = 2

    def state(self, shape: tuple[int, ...]) -> dict[str, optx.Slot]:
        rows = (shape[0],) + (1,) * (len(shape) - 1)
        return {"mu": optx.Slot(), "row_nu": optx.Slot(rows)}

    def update(self, ops: optx.Ops, g: Any, state: Any, p: Any, h: optx.Settings) -> Any:
        mu = h.b1 * state["mu"] + (1 - h.b1) * g
        u = ops.orthogonalize(mu)
        nu = h.b2 * state["row_nu"] + (1 - h.b2) * ops.mean(u * u, range(1, g.ndim))
        u = u / (ops.sqrt(nu) + h.eps)
        return 0.2 * u / (ops.rms(u) + h.eps), {"mu": mu, "row_nu": nu}


if __name__ == "__main__":
    groups = [optx.Group(NorMuon(), where=optx.Ndim(min=2)), optx.Group(optx.AdamW())]
    print(optx.Recipe(groups, optx.schedules.constant(1e-3)).to_dict()["groups"][0])
