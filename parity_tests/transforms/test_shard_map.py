"""Inside `shard_map` and `pmap`, an update is right, refused, or warned of once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from optx import AdamW, Group, Muon, Name, Recipe
from optx.spec.algorithms import reach
from parity_tests.support.twins import REGISTERED

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPES = {"up/kernel": (4, 8), "down/kernel": (8, 4), "mix/kernel": (4, 4)}
SPLIT = {"up/kernel": P("x", "y"), "down/kernel": P("y"), "mix/kernel": P()}
WHOLE = dict.fromkeys(SHAPES, P())
RATE = optx.schedules.constant(0.1)
ELEMENTWISE = [name for name, algorithm in REGISTERED.items() if reach(algorithm) == "elements"]


def arrays(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {path: rng.normal(size=shape).astype("float32") for path, shape in shapes.items()}


def build(algorithm, **options):
    return optx.build(Recipe([Group(algorithm, weight_decay=0.1)], RATE, **options))


def train(tx):
    """Two steps in a loop, whose carry must keep its type. It returns the parameters and norm."""

    def run(params, grads):
        def step(_, carry):
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        params, state = jax.lax.fori_loop(0, 2, step, (params, tx.init(params)))
        return params, optx.metrics(state)["grad_norm"]

    return run


def mapped(function, specs, out=None, shape=(2, 2), **options):
    devices = jax.devices("cpu")[: np.prod(shape)]
    mesh = jax.make_mesh(shape, ("x", "y"), (AxisType.Auto,) * 2, devices=devices)
    out = (specs, P()) if out is None else out
    return jax.shard_map(function, mesh=mesh, in_specs=(specs, specs), out_specs=out, **options)


def assert_as_unsharded(tx, specs, **options):
    got = jax.jit(mapped(train(tx), specs, **options))(arrays(0), arrays(1))
    expected = jax.jit(train(tx))(arrays(0), arrays(1))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), got, expected)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_algorithms_and_the_norm_are_right_on_sharded_parameters(name):
    assert_as_unsharded(build(REGISTERED[name]), SPLIT)


@pytest.mark.parametrize("algorithm", [optx.StableAdamW(), Muon(), optx.Adafactor()], ids=str)
def test_replicated_parameters_take_any_algorithm_and_clipping(algorithm):
    assert_as_unsharded(
        optax.chain(optx.clip_grad_norm(2.0), build(algorithm, clip_norm=1)), specs=WHOLE
    )


def test_muon_takes_the_replicated_matrices_beside_sharded_ones():
    groups = [Group(Muon(), where=Name("mix")), Group(optx.Frozen(), where=Name("up"))]
    assert_as_unsharded(optx.build(Recipe([*groups, Group(AdamW())], RATE)), SPLIT)


def test_axes_of_one_device_split_nothing():
    assert_as_unsharded(build(Muon(), clip_norm=1), SPLIT, shape=(1, 1))


REFUSED = {
    **{
        name: (build(algorithm), type(algorithm).__name__)
        for name, algorithm in REGISTERED.items()
        if name not in ELEMENTWISE
    },
    "clip_norm": (build(AdamW(), clip_norm=1), "clip_norm"),
    "chain": (optax.chain(optx.clip_grad_norm(1.0), build(AdamW())), "clip_grad_norm"),
    "function": (optx.muon(0.1, weight_decay=0), "Muon"),
    "direction": (optx.scale_by(Muon()), "Muon"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_reads_whole_tensors_is_refused_on_sharded_parameters(name):
    tx, rule = REFUSED[name]
    with pytest.raises(optx.OptxError, match=f"{rule} .*shard_map down/kernel .* axis 'y'"):
        jax.eval_shape(mapped(train(tx), SPLIT), arrays(0), arrays(1))


def test_an_eager_shard_map_is_refused_too():
    tx = optx.scale_by(Muon())
    with pytest.raises(optx.OptxError, match=r"Muon .*shard_map"):
        mapped(lambda p, g: tx.update(g, tx.init(p))[0], SPLIT, SPLIT)(arrays(0), arrays(1))


def test_without_check_vma_it_warns_once():
    tx = build(Muon(), clip_norm=1)
    with pytest.warns(UserWarning, match="check_vma=False") as caught:
        assert_as_unsharded(tx, WHOLE, check_vma=False)
        jax.eval_shape(mapped(train(tx), SPLIT, check_vma=False), arrays(0), arrays(1))
    assert len(caught) == 1


def test_pmap_is_right(x64):
    run = train(build(Muon(), clip_norm=1))
    inputs = jax.tree.map(np.float64, (arrays(0), arrays(1)))
    twice = jax.tree.map(lambda x: np.stack([x, x]), inputs)
    with pytest.warns(UserWarning, match="pmap.* taken to be replicated"):
        got, _ = jax.pmap(lambda p, g: run(p, jax.lax.pmean(g, "i")), "i")(*twice)
    for path, expected in jax.jit(run)(*inputs)[0].items():
        np.testing.assert_allclose(got[path][1], expected, rtol=0, atol=1e-11)


def test_an_unclipped_elementwise_rule_needs_no_warning():
    assert_as_unsharded(build(AdamW()), WHOLE, check_vma=False)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
def test_compensated_pieces_move_as_the_whole_does(state_dtype):
    run = train(build(AdamW(), state_dtype=state_dtype))
    inputs = jax.tree.map(lambda x: jnp.asarray(x, "bfloat16"), (arrays(0), arrays(1)))
    got, expected = (jax.jit(f)(*inputs)[0] for f in (mapped(run, SPLIT), run))
    jax.tree.map(np.testing.assert_array_equal, got, expected)


def test_an_ensemble_with_a_state_for_each_device_runs_with_a_warning():
    tx = build(Muon(), clip_norm=1)
    params = jax.tree.map(lambda *xs: np.stack(xs), arrays(0), arrays(1))
    arguments = (params, jax.vmap(tx.init)(params)), ()
    members = jax.vmap(lambda both, _: tx.update(both[0], both[1], both[0]))
    with pytest.warns(UserWarning, match="each device's parameters for a whole model") as caught:
        got = jax.jit(mapped(members, P("x"), P("x")))(*arguments)
    assert len(caught) == 1
    expected = jax.jit(members)(*arguments)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), got, expected)


@pytest.mark.parametrize("layers", [2, 4])
def test_rules_for_single_layers_of_a_sharded_stack_are_refused(layers):
    params, layout = {"blocks/bias": jnp.ones((layers, 3))}, optx.Layout({"blocks": 0})
    alike = Recipe([Group(AdamW())], RATE)
    frozen = (Group(optx.Frozen(), where=Name(r"blocks\.0\.")), *alike.groups)

    def trace(recipe, spec):
        jax.eval_shape(mapped(train(optx.build(recipe, layout=layout)), spec), params, params)

    trace(alike, P("x"))
    for recipe in (alike.with_layer_decay(0.5), dataclasses.replace(alike, groups=frozen)):
        trace(recipe, P())
        with pytest.raises(optx.OptxError, match="tells apart the layers of blocks/bias"):
            trace(recipe, P("x"))
