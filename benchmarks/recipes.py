"""What ours runs in the benchmarks."""

from dataclasses import dataclass
from typing import Any

import optx


@optx.register
@dataclass(frozen=True)
class Belief(optx.Algorithm):
    """A user's own elementwise rule with two slots: Adam on the gradient less its mean."""

    b1: float = optx.hyper(0.9, "beta")
    b2: float = optx.hyper(0.999, "beta")
    eps: float = optx.hyper(1e-8, "non_negative")

    def state(self, shape: tuple[int, ...]) -> dict[str, optx.Slot]:
        return {"mu": optx.Slot(), "nu": optx.Slot()}

    def update(self, ops: optx.Ops, g: Any, state: Any, p: Any, h: optx.Settings) -> Any:
        mu = h.b1 * state["mu"] + (1 - h.b1) * g
        nu = h.b2 * state["nu"] + (1 - h.b2) * (g - mu) ** 2
        below = ops.sqrt(nu / h.bias_correction["b2"]) + h.eps
        return mu / h.bias_correction["b1"] / below, {"mu": mu, "nu": nu}


RATE, DECAY, MOMENTUM = 1e-4, 0.01, 0.9
ALGORITHMS = {
    "AdamW": optx.AdamW(),
    "AdamW, unclipped": optx.AdamW(),
    "StableAdamW": optx.StableAdamW(),
    "AdamWScale": optx.AdamWScale(),
    "Muon": optx.Muon(),
    "SGD": optx.SGD(MOMENTUM),
    "NAdamW": optx.AdamW(nesterov=True),
    "Lion": optx.Lion(),
    "Lamb": optx.Lamb(),
    "Adafactor": optx.Adafactor(),
    "Lion, unclipped": optx.Lion(),
    "own rule, unclipped": Belief(),
}
NEWER = {
    "RMSprop": optx.RMSprop(),
    "AdEMAMix": optx.AdEMAMix(),
    "schedule-free": optx.ScheduleFreeAdamW(),
    "torch's Adafactor": optx.Adafactor(form="torch"),
    "NorMuon": optx.NorMuon(),
    "SOAP": optx.SOAP(),
}
"""Each is timed beside its original, in the frameworks that have one."""


def clip_norm(algorithm: str) -> float | None:
    return None if algorithm.endswith("unclipped") else 1.0


def recipe(algorithm: str, state_dtype: str, *, in_torch: bool = False) -> optx.Recipe:
    rule = (ALGORITHMS | NEWER)[algorithm]
    if in_torch and algorithm == "Adafactor":  # The form of its peer there.
        rule = optx.Adafactor(form="transformers")
    where = optx.Ndim(min=2) & ~optx.Name("^embed") if rule.min_ndim else optx.Everything()
    return optx.Recipe(
        [
            optx.Group(rule, where=where, weight_decay=DECAY),
            optx.Group(optx.AdamW(), weight_decay=DECAY),
        ],
        optx.schedules.constant(RATE),
        clip_norm=clip_norm(algorithm),
        state_dtype=state_dtype,
    )
