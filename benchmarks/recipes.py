"""What ours runs in the benchmarks."""

import optx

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
}


def clip_norm(algorithm: str) -> float | None:
    return None if algorithm.endswith("unclipped") else 1.0


def recipe(algorithm: str, state_dtype: str, *, in_torch: bool = False) -> optx.Recipe:
    rule = ALGORITHMS[algorithm]
    if in_torch and algorithm == "Adafactor":  # The form of its peer there.
        rule = optx.Adafactor(form="transformers")
    where = optx.Ndim(min=2) & ~optx.Name("^embed") if algorithm == "Muon" else optx.Everything()
    return optx.Recipe(
        [
            optx.Group(rule, where=where, weight_decay=DECAY),
            optx.Group(optx.AdamW(), weight_decay=DECAY),
        ],
        optx.schedules.constant(RATE),
        clip_norm=clip_norm(algorithm),
        state_dtype=state_dtype,
    )
