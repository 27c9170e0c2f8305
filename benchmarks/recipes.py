"""What ours runs in the benchmarks."""

import optx

RATE, DECAY, CLIP = 1e-4, 0.01, 1.0
ALGORITHMS = {
    "AdamW": optx.AdamW(),
    "StableAdamW": optx.StableAdamW(),
    "AdamWScale": optx.AdamWScale(),
    "Muon": optx.Muon(),
}


def recipe(algorithm: str, state_dtype: str) -> optx.Recipe:
    where = optx.Ndim(min=2) & ~optx.Name("^embed") if algorithm == "Muon" else optx.Everything()
    return optx.Recipe(
        [
            optx.Group(ALGORITHMS[algorithm], where=where, weight_decay=DECAY),
            optx.Group(optx.AdamW(), weight_decay=DECAY),
        ],
        optx.schedules.constant(RATE),
        clip_norm=CLIP,
        state_dtype=state_dtype,
    )
