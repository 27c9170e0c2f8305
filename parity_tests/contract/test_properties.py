"""Seeded property tests over recipes, shapes and schedules."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import optx
import optx_torch
from parity_tests.support import strategies
from parity_tests.support.twins import Twins

sizes = st.integers(1, 6)
tensors = (
    st.tuples(st.sampled_from(["linear", "embedding"]), st.tuples(sizes, sizes))
    | st.tuples(st.just("conv"), st.tuples(sizes, sizes, sizes))
    | st.tuples(st.sampled_from(["norm", "bare"]), st.lists(sizes, max_size=2).map(tuple))
)


@settings(max_examples=15)
@given(
    strategies.recipes,
    st.lists(tensors, min_size=1, max_size=4),
    st.sampled_from(["ordinary", "zero", "tiny", "spiky"]),
)
def test_any_recipe_gives_both_frameworks_the_same_plan_and_updates(recipe, shapes, kind):
    twins = Twins.random({f"m{i}.weight": shape for i, shape in enumerate(shapes)})
    plan = optx.explain(recipe, twins.tree("float32"), layout=twins.layout)
    assert plan == optx_torch.explain(recipe, twins.model())
    gradients = twins.gradients(6, kind)
    twins.assert_close(twins.run_jax(recipe, gradients), twins.run_torch(recipe, gradients), 6)


@settings(max_examples=40)
@given(strategies.any_schedule())
def test_any_schedule_has_the_same_bits_on_the_host_and_under_jit(schedule):
    on_host = [schedule(step) for step in range(-2, 320)]
    assert np.array_equal(schedule.curve(320), on_host[2:])
    assert np.array_equal(jax.jit(schedule)(jnp.arange(-2, 320)), np.float32(on_host))
    assert min(on_host) >= 0
    assert max(on_host) <= schedule.peak * (1 + 1e-15)
    assert schedule(300) == schedule(10**9)


@given(
    st.integers(20, 400),
    st.integers(0, 19),
    st.sampled_from([1.0, 0.25, 0.3, 0.7, 2.0]),
    st.sampled_from([1.0, 1.5]),
)
def test_blts_cycles_follow_their_formulas(total, warmup, cycle, theta):
    s = np.arange(warmup, total)
    sign = 1 - 2 * (s // (total * cycle) % 2)
    cosine = (
        0.1
        + 0.9 * (sign * np.cos(np.pi * ((s - warmup) / (total - warmup)) ** theta / cycle) + 1) / 2
    )
    end = int(total * cycle) * (s // int(total * cycle) + 1)
    y = np.maximum(s - (end - (end * 0.1).astype(int)), 0) / end
    for scheduler, expected in (("cosine", cosine), ("wsd", 1 / (y / 0.1 + 1 - y))):
        recipe = optx.presets.blt(
            steps=total,
            lr=1,
            warmup=warmup,
            scheduler=scheduler,
            cycle_length=cycle,
            cosine_theta=theta,
        )
        np.testing.assert_allclose(recipe.schedule(s), expected, rtol=0, atol=1e-12)
