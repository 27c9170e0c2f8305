"""Our transformations in Optax's chains and wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optx
from parity_tests.support.twins import ALGORITHMS, SMALL, recipe_for

STEPS = 6
GRADIENTS = SMALL.gradients(STEPS, "spiky")


def alias(name, recipe, rate=None, wrap=lambda function: function, **options):
    function, settings = {
        "adamw": (optx.adamw, {}),
        "decoupled": (optx.adamw, {"b2": 0.95, "decay_by": "schedule"}),
        "stable": (optx.stable_adamw, {}),
        "scale": (optx.adamw_scale, {}),
        "muon": (optx.muon, {}),
        "muon_sum": (optx.muon, {"form": "sum", "adjust_lr": "match_rms_adamw"}),
    }[name]
    options = {"mask": optx.Ndim(min=2), **settings, **options}
    return wrap(function)(
        rate or recipe.schedule, weight_decay=recipe.groups[0].weight_decay, **options
    )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_functions_equal_their_recipes_inside_a_chain(name):
    recipe = recipe_for(ALGORITHMS[name])
    chain = optax.chain(optx.clip_grad_norm(1.0), alias(name, recipe), optax.identity())
    SMALL.assert_close(SMALL.run_jax(chain, GRADIENTS), SMALL.run_torch(recipe, GRADIENTS), STEPS)


@pytest.mark.parametrize(
    "mask",
    [
        optx.wd_mask,
        optx.wd_mask(SMALL.tree("float32")),
        {"embed": True, "up": False, "mix": True, "down": True, "norm": False},
    ],
)
def test_any_optax_schedule_and_mask(mask):
    rate = optax.join_schedules(
        [optax.constant_schedule(0.01), optx.schedules.warmup_linear(0.02, total_steps=9)], [2]
    )
    ours, theirs = (adamw(rate, weight_decay=0.1, mask=mask) for adamw in (optx.adamw, optax.adamw))
    SMALL.assert_close(SMALL.run_jax(ours, GRADIENTS), SMALL.run_jax(theirs, GRADIENTS), STEPS)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    ("name", "static"), [("decoupled", ("b1", "b2", "eps")), ("muon", ("momentum", "ns_steps"))]
)
def test_inject_hyperparams(name, static, jit):
    recipe = recipe_for(ALGORITHMS[name], clip_norm=None)
    tx = alias(name, recipe, wrap=lambda f: optax.inject_hyperparams(f, static), peak_lr=0.01)
    got = SMALL.run_jax(tx, GRADIENTS, jit=jit)
    SMALL.assert_close(got, SMALL.run_torch(recipe, GRADIENTS), STEPS)


def test_inject_hyperparams_says_what_it_needs():
    params = jnp.ones(1, "bfloat16")
    with pytest.raises(optx.OptxError, match=r"static_args=\('min_dim_size_to_factor',\)"):
        optax.inject_hyperparams(optx.adafactor)(0.1).init(jnp.ones(1))
    static = ("b1", "b2", "eps")
    with pytest.raises(optx.OptxError, match="hyperparam_dtype"):
        optax.inject_hyperparams(optx.adamw, static)(0.1, weight_decay=0.0).init(params)
    tx = optax.inject_hyperparams(optx.adamw, static, jnp.float32)(0.5, weight_decay=0.0)
    state = tx.init(params)
    state.hyperparams["learning_rate"] = jnp.float32(0.1)
    updates, state = jax.jit(tx.update)(params, state, params)
    assert optax.apply_updates(params, updates).item() == 0.8984375
    assert optx.metrics(state)["learning_rate"] == jnp.float32(0.1)


@pytest.mark.parametrize(("dampening", "sums"), [(0.0, (1.0, 1.5)), (0.25, (1.0, 1.25))])
def test_a_traced_dampening_is_applied_with_nesterov(dampening, sums):
    @jax.jit
    def two_steps(dampening):
        tx = optx.sgd(1.0, momentum=0.5, nesterov=True, dampening=dampening)
        ones = jnp.ones(())
        first, state = tx.update(ones, tx.init(ones), ones)
        return first, tx.update(ones, state, ones)[0]

    assert two_steps(dampening) == tuple(-(1 + 0.5 * total) for total in sums)


@pytest.mark.parametrize(
    ("function", "setting"), [(optx.adamw, "b1"), (optx.muon, "ns_steps"), (optx.adafactor, "eps")]
)
def test_no_cache_keeps_a_traced_setting(function, setting):
    def update(x):
        tx, params = function(x, weight_decay=x, **{setting: x}), {"kernel": jnp.ones((2, 2))}
        return tx.update(params, tx.init(params), params)[0]

    with jax.checking_leaks():
        assert jax.eval_shape(update, 0.5)["kernel"].shape == (2, 2)


def test_a_known_dampening_is_refused_with_nesterov():
    with pytest.raises(optx.OptxError, match=r"no dampening, got 0\.25"):
        optx.sgd(1.0, momentum=0.5, nesterov=True, dampening=jnp.asarray(0.25))


def test_partition_and_masked():
    recipe = recipe_for(optx.Muon(), clip_norm=None)

    def matrices(params):
        return optx.wd_mask(params, no_decay=("embedding", "bias", "scale"))

    def others(params):
        return jax.tree.map(lambda flag: not flag, matrices(params))

    muon, adamw = alias("muon", recipe), alias("adamw", recipe)
    expected = SMALL.run_torch(recipe, GRADIENTS)
    for tx in (
        optax.partition({1: muon, 0: adamw, 2: adamw}, lambda p: jax.tree.map(int, matrices(p))),
        optax.chain(optax.masked(muon, matrices), optax.masked(adamw, others)),
    ):
        SMALL.assert_close(SMALL.run_jax(tx, GRADIENTS), expected, STEPS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_apply_if_finite_skips_a_step_whole(dtype):
    recipe = recipe_for(optx.StableAdamW(), kahan=True)
    spoilt = {name: np.full_like(g, np.nan) for name, g in GRADIENTS[0].items()}
    tx = optax.apply_if_finite(optx.build(recipe), 3)
    got = SMALL.run_jax(tx, [*GRADIENTS[:2], spoilt, *GRADIENTS[2:]], dtype)
    expected = SMALL.run_jax(tx, GRADIENTS, dtype)
    assert all(np.array_equal(got[name], expected[name]) for name in got)


def test_the_state_tells_the_rate_and_the_norm():
    recipe = recipe_for(optx.AdamW())
    tx, params = optax.chain(optax.identity(), optx.build(recipe)), SMALL.tree("float32")
    state = tx.init(params)
    for step in range(3):
        _, state = tx.update(params, state, params)
        assert optx.metrics(state)["learning_rate"] == np.float32(recipe.schedule(step))
    assert optx.metrics(state)["grad_norm"] == pytest.approx(optax.tree.norm(params))
    assert optax.tree.get(state, "count") == 3


def test_trees_without_leaves_and_tree_map_params():
    tx = optx.build(optx.presets.irodori())
    assert tx.update({}, tx.init({}), {})[0] == {}
    state = optax.tree_map_params(tx, jnp.ones_like, tx.init(SMALL.tree("float32")))
    assert state.momentum["up"]["kernel"].all()
    assert state.count == 0


@pytest.mark.parametrize("algorithm", [optx.Lion(), optx.Adafactor()], ids=str)
def test_metrics_tells_no_rate_for_a_direction(algorithm):
    tx = optax.chain(optx.scale_by(algorithm), optax.scale_by_learning_rate(1e-4))
    params = jnp.array([3.0, 4.0])
    _, state = jax.jit(tx.update)(params, tx.init(params), params)
    assert optx.metrics(state) == {"grad_norm": 5}
    assert serialization.from_bytes(tx.init(params), serialization.to_bytes(state))[0].count == 1


def test_metrics_tells_the_rate_where_inject_hyperparams_has_one_too():
    schedule, params = optx.schedules.linear(0.5, 0.1, total_steps=4), jnp.ones(2)
    tx = optax.inject_hyperparams(optx.adamw)(schedule, weight_decay=0.0)
    state = tx.init(params)
    for step in range(2):
        _, state = tx.update(params, state, params)
        assert optx.metrics(state)["learning_rate"] == np.float32(schedule(step))
        assert state.hyperparams["learning_rate"] == np.float32(schedule(step))


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "uint32", "bfloat16", "float16", "float32"]
)
def test_a_traced_step_of_any_dtype_gets_the_eager_rate(dtype):
    schedule = optx.schedules.warmup_cosine(1.0, total_steps=70_000, warmup_steps=125)
    largest = jnp.finfo(dtype).max if "float" in dtype else jnp.iinfo(dtype).max
    steps = np.array([0, 100, 127, largest], dtype)
    expected = np.float32([schedule(int(step)) for step in steps])
    np.testing.assert_array_equal(jax.jit(schedule)(steps), expected)


@pytest.mark.parametrize("jit", [True, False])
def test_a_prng_key_among_the_parameters_passes_through(jit):
    params = {"w": jnp.ones(2), "key": jax.random.key(1), "raw": jax.random.PRNGKey(1)}
    grads = jax.grad(lambda p: 3 * p["w"].sum(), allow_int=True)(params)
    groups = [optx.Group(optx.Frozen(), where=optx.Name("key|raw")), optx.Group(optx.SGD())]
    for tx in (
        optx.build(optx.Recipe(groups, optx.schedules.constant(0.1), clip_norm=1)),
        optax.chain(optx.clip_grad_norm(1.0), optx.sgd(0.1)),
    ):
        init, update = (jax.jit(f) if jit else f for f in (tx.init, tx.update))
        updates, _ = update(grads, init(params), params)
        np.testing.assert_allclose(updates["w"], -0.1 / np.sqrt(2), rtol=1e-6)
        assert updates["key"] == optax.set_to_zero().update(params, None)[0]["key"]
        assert updates["raw"].tolist() == [0, 0]


def test_another_optimizers_state_is_refused_by_name():
    tx, params = optx.adamw(0.1, weight_decay=0), jnp.ones(2)
    for state, name in [
        (optax.adamw(0.1).init(params), "tuple of ScaleByAdamState, EmptyState"),
        (optax.scale_by_adam().init(params), "ScaleByAdamState"),
        (tx.init(params)._asdict(), "dict"),
        (None, "NoneType"),
    ]:
        with pytest.raises(optx.OptxError, match=f"init returned, got {name}"):
            jax.jit(tx.update)(params, state, params)
