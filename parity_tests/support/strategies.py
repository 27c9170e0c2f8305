"""Hypothesis strategies for schedules and recipes."""

from hypothesis import strategies as st

import optx
from optx import schedules

rates = st.floats(1e-6, 0.1)
ratios = st.floats(0, 1).map(lambda x: round(x, 3))
betas = st.sampled_from([0.0, 0.5, 0.9, 0.95, 0.999])
epsilons = st.sampled_from([1e-12, 1e-8, 1e-3])
decay_by = st.sampled_from(["lr", "schedule"])


@st.composite
def any_schedule(draw):
    total, peak = draw(st.integers(2, 300)), draw(rates)
    warmup = draw(st.integers(0, total))
    shared = {
        "total_steps": total,
        "warmup_steps": warmup,
        "start_ratio": draw(ratios),
        "end_ratio": draw(ratios),
    }
    decay = {
        "decay_steps": draw(st.integers(0, total - warmup)),
        "decay": draw(st.sampled_from(["linear", "cosine", "one_minus_sqrt"])),
    }
    choices = [
        schedules.warmup_cosine(peak, **shared),
        schedules.warmup_linear(peak, **shared),
        schedules.warmup_inverse_sqrt(peak, **shared, timescale=draw(st.integers(1, 50))),
        schedules.wsd(peak, **shared, **decay),
        schedules.from_values(draw(st.lists(rates, min_size=1, max_size=9))),
        schedules.constant(peak),
    ]
    return draw(st.sampled_from(choices))


selectors = st.recursive(
    st.sampled_from(
        [optx.Name(r"[02]\."), optx.Key("kernel", "1"), optx.Ndim(max=1), optx.Everything()]
    ),
    lambda inner: (
        st.builds(lambda a: ~a, inner)
        | st.builds(lambda a, b: a | b, inner, inner)
        | st.builds(lambda a, b: a & b, inner, inner)
    ),
    max_leaves=4,
)
adams = (
    st.builds(optx.AdamW, b1=betas, b2=betas, eps=epsilons, decay_by=decay_by)
    | st.builds(optx.StableAdamW, b1=betas, b2=betas, eps=epsilons, decay_by=decay_by)
    | st.builds(optx.AdamWScale, b1=betas, b2=betas, eps=epsilons, correct_bias=st.booleans())
)
muons = st.builds(
    optx.Muon,
    momentum=betas,
    nesterov=st.booleans(),
    ns_steps=st.integers(1, 6),
    adjust_lr=st.sampled_from(["original", "match_rms_adamw"]),
    form=st.sampled_from(["torch", "sum"]),
)


def groups(algorithms, where):
    decays, scales = st.sampled_from([0.0, 0.01, 0.1]), st.sampled_from([1.0, 0.3])
    return st.builds(
        optx.Group,
        algorithms,
        where=where,
        weight_decay=decays,
        lr_scale=scales,
        required=st.just(False),
    )


recipes = st.builds(
    optx.Recipe,
    st.tuples(
        groups(st.just(optx.Frozen()), st.sampled_from([optx.Name("^m1"), optx.Name("nothing")])),
        groups(muons, selectors.map(lambda where: where & optx.Ndim(min=2))),
        groups(adams, selectors),
        groups(adams, st.just(optx.Everything())),
    ),
    any_schedule(),
    decay=selectors,
    clip_norm=st.sampled_from([None, 0.5]),
    clip_eps=st.sampled_from([0.0, 1e-6]),
    kahan=st.booleans(),
)
