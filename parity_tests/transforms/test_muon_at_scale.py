"""What a step costs each of 8 simulated devices, and that sharing it out changes no result."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from parity_tests.support.compiling import (
    AXIS_TYPES,
    compile_step,
    mesh_of,
    only,
    optax_muon,
    scanned,
    state_of,
    step_of,
    unrolled,
)

SHAPE = (128, 512)
MATRIX = 4 * math.prod(SHAPE)
CASES = {
    "one device": (unrolled, 12, (1,), P(), "automatic"),
    "one device, scanned": (scanned, 32, (1,), P(), "automatic"),
    "rows": (unrolled, 16, (8,), P("x"), "automatic"),
    "columns, 8 do not divide 13": (unrolled, 13, (8,), P(None, "x"), "explicit"),
    "two axes": (unrolled, 16, (2, 4), P("y", "x"), "automatic"),
    "scanned": (scanned, 64, (8,), P(None, "x"), "automatic"),
    "scanned, two axes": (scanned, 64, (2, 4), P(None, "x", "y"), "automatic"),
    "scanned, nested axes": (scanned, 64, (2, 4), P(None, ("x", "y")), "automatic"),
    "scanned, nested in reverse": (scanned, 64, (2, 4), P(None, ("y", "x")), "explicit"),
    "scanned, three axes": (scanned, 64, (2, 2, 2), P(None, "y", "z"), "explicit"),
    "layers": (scanned, 64, (8,), P("x"), "automatic"),
    "layers and columns": (scanned, 12, (2, 4), P("x", None, "y"), "automatic"),
    "replicated": (scanned, 32, (8,), P(), "automatic"),
}


@functools.cache
def flops_of_one_matrix():
    params = unrolled(1, SHAPE, mesh_of(jax.devices("cpu"), (1,)), P())
    return compile_step(only(optx.Muon()), params).flops


def parameters(case):
    make, count, grid, spec, axes = CASES[case]
    return make(count, SHAPE, mesh_of(jax.devices("cpu"), grid, axes), spec)


@functools.cache
def compiled(case):
    return compile_step(only(optx.Muon()), parameters(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_device_does_its_share_of_the_work_in_bounded_memory(case):
    step, (_, count, grid, spec, _) = compiled(case), CASES[case]
    assert step.temporaries <= 2 * step.share + 8 * MATRIX
    assert step.flops <= 1.3 * math.ceil(count / math.prod(grid)) * flops_of_one_matrix()
    assert step.keeps_shardings
    if step.share * math.prod(grid) == count * MATRIX:
        assert "all-gather" not in step.collectives
    if any(spec[-2:]) and case != "layers":
        assert "all-to-all" in step.collectives


# Separate leaves on one device are left out: a CPU ignores the barriers between their chunks.
@pytest.mark.parametrize("case", ["one device, scanned", "rows", "scanned"])
def test_no_more_temporaries_than_optax(case):
    assert compiled(case).temporaries <= compile_step(optax_muon(), parameters(case)).temporaries


@pytest.mark.parametrize("spec", [P(None, "x", "y"), P()])
def test_a_loop_of_steps_keeps_the_shardings(spec):
    tx, params = only(optx.Muon()), scanned(8, (8, 8), mesh_of(jax.devices("cpu"), (2, 4)), spec)

    def train(*start):
        return jax.lax.fori_loop(0, 3, lambda _, carry: step_of(tx)(*carry, carry[0]), start)

    after, state = jax.jit(train).lower(params, state_of(tx, params)).compile().output_shardings
    assert after["blocks/kernel"].spec == state.momentum["blocks/kernel"].spec == spec


@pytest.mark.slow
def test_gradients_pass_through_a_sharded_step(x64):
    def loss(grads):
        return sum(
            jnp.sum(jnp.sin(x)) for x in one_update(only(optx.Muon()), grads, grads).values()
        )

    grads, mesh = arrays(0, FEW), mesh_of(jax.devices("cpu"), (2,))
    got = jax.grad(loss)(jax.device_put(grads, NamedSharding(mesh, P("x"))))
    assert_equal(got, jax.grad(loss)(grads))


def test_one_replicated_matrix_is_not_padded_to_one_for_each_device():
    params = unrolled(1, SHAPE, mesh_of(jax.devices("cpu"), (8,)), P())
    assert not compile_step(only(optx.Muon()), params).collectives


def test_a_mesh_in_force_serves_where_the_arguments_name_none():
    tx, params = only(optx.Muon()), parameters("scanned")
    bare = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, p.dtype), params)
    sharding = params["blocks/kernel"].sharding
    update = jax.jit(tx.update, in_shardings=(sharding, None, sharding))
    with jax.set_mesh(sharding.mesh):
        assert (
            "all-to-all"
            in update.lower(bare, jax.eval_shape(tx.init, bare), bare).compile().as_text()
        )


LAYOUT = optx.Layout(stacked={"blocks": 0, "experts": 1}, fused={"qk": ("q", "k")})
LEAVES = {
    **{f"layer{i}/kernel": ((8, 12), P("x", "y") if i % 2 else P("y")) for i in range(3)},
    "blocks/q/kernel": ((6, 8, 4), P("x", "y")),
    "blocks/k/kernel": ((6, 8, 8), P(None, None, ("x", "y"))),
    "blocks/experts/kernel": ((6, 4, 6, 4), P(None, "y", "x")),
    "odd/kernel": ((5, 3), P()),
}


def arrays(seed, leaves=LEAVES):
    rng = np.random.default_rng(seed)
    return {path: rng.normal(size=shape) for path, (shape, _) in leaves.items()}


def one_update(tx, params, grads):
    return jax.jit(lambda p, g: tx.update(g, tx.init(p), p)[0])(params, grads)


def assert_equal(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-12), got, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "types", ["automatic automatic", "explicit explicit", "explicit automatic"]
)
def test_sharded_equals_unsharded_outside_a_mesh_context(types, x64):
    axis_types = tuple(AXIS_TYPES[name] for name in types.split())
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types, devices=jax.devices("cpu"))
    shardings = {path: NamedSharding(mesh, spec) for path, (_, spec) in LEAVES.items()}
    tx, inputs = only(optx.Muon(), LAYOUT), (arrays(0), arrays(1))
    got = one_update(tx, *(jax.device_put(x, shardings) for x in inputs))
    assert_equal(got, one_update(tx, *inputs))
    for path, x in got.items():
        assert x.sharding.is_equivalent_to(shardings[path], x.ndim), (path, x.sharding.spec)


def test_a_gradient_that_is_not_finite_spoils_only_its_own_matrix():
    mesh, tx = mesh_of(jax.devices("cpu"), (2,)), only(optx.Muon())
    params = {"a/kernel": np.ones((4, 6), "float32"), "b/kernel": np.ones((2, 6), "float32")}
    grads = params | {"a/kernel": np.full((4, 6), np.nan, "float32")}
    got = one_update(tx, *jax.device_put((params, grads), NamedSharding(mesh, P("x"))))
    assert np.isnan(got["a/kernel"]).all() and np.isfinite(got["b/kernel"]).all()


FEW = {f"layer{i}/kernel": ((8, 12), None) for i in range(3)}


@pytest.mark.parametrize("axes", AXIS_TYPES)
def test_vmap_over_injected_settings_on_a_mesh(axes, x64):
    def sweep(params):
        def one(rate, steps):
            tx = optax.inject_hyperparams(optx.muon)(rate, ns_steps=steps, weight_decay=0.0)
            return tx.update(params, tx.init(params), params)[0]

        return jax.vmap(one)(jnp.array([0.1, 0.2]), jnp.array([3, 5]))

    params, mesh = arrays(0, FEW), mesh_of(jax.devices("cpu"), (4,), axes)
    expected = jax.jit(sweep)(params)
    with jax.set_mesh(mesh):
        assert_equal(jax.jit(sweep)(jax.device_put(params, P("x"))), expected)


def test_shard_map_over_some_axes_leaves_the_others_to_share_the_work(x64):
    tx, params = only(optx.Muon()), arrays(0, FEW)
    expected = one_update(tx, params, params)
    with jax.set_mesh(mesh_of(jax.devices("cpu"), (2, 4))):
        update = jax.shard_map(
            lambda p: one_update(tx, p, p), in_specs=P(), out_specs=P(), axis_names={"x"}
        )
        assert_equal(jax.jit(update)(jax.device_put(params, P("y"))), expected)


def test_state_may_be_sharded_where_the_parameters_are_not(x64):
    tx, params = only(optx.Muon()), arrays(0, FEW)
    mesh = mesh_of(jax.devices("cpu"), (4,))

    def split(state):
        rows = NamedSharding(mesh, P("x"))
        return state._replace(momentum=jax.lax.with_sharding_constraint(state.momentum, rows))

    @jax.jit
    def update(p):
        updates, state = tx.update(p, split(tx.init(p)), p)
        return updates, split(state)

    got, state = update(jax.device_put(params, NamedSharding(mesh, P())))
    assert_equal(got, one_update(tx, params, params))
    assert state.momentum["layer0/kernel"].sharding.spec == P("x")


def test_leaves_of_one_shape_keep_their_own_shardings():
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    specs = {"a": P("x", "y"), "b": P("y"), "c": P(), "frozen": P(None, "y")}
    params = {k: jax.device_put(jnp.ones((8, 8)), NamedSharding(mesh, s)) for k, s in specs.items()}
    groups = [
        optx.Group(optx.Frozen(), where=optx.Name("frozen")),
        optx.Group(optx.Muon(), weight_decay=0),
    ]
    tx = optx.build(optx.Recipe(groups, optx.schedules.constant(0.1)))
    state = jax.jit(tx.init)(params)
    updates, after = jax.jit(tx.update)(params, state, params)
    for tree in (state.momentum, after.momentum, updates):
        for path, x in jax.tree.leaves_with_path(tree):
            assert x.sharding.is_equivalent_to(params[path[0].key].sharding, 2), path


@pytest.mark.parametrize("axes", AXIS_TYPES)
def test_a_frozen_leaf_is_neither_read_nor_written(axes):
    mesh = mesh_of(jax.devices("cpu"), (8,), axes)
    params = unrolled(1, (8, 8), mesh, P("x")) | scanned(3, (56, 77), mesh, P(None, "x"))
    groups = [
        optx.Group(optx.Frozen(), where=optx.Name("blocks")),
        optx.Group(optx.AdamW(), weight_decay=0),
    ]
    step = compile_step(optx.build(optx.Recipe(groups, optx.schedules.constant(0.1))), params)
    mentions = [line for line in step.text.splitlines() if "= f32[3,7,77]" in line]
    assert mentions and all(" parameter(" in line for line in mentions), mentions
