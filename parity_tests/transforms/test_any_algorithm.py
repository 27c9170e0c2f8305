"""What any algorithm costs on an accelerator and on a mesh, a user's own included."""

import re
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from parity_tests.support.compiling import (
    AXIS_TYPES,
    compile_step,
    mesh_of,
    only,
    state_of,
    step_of,
    unrolled,
)
from parity_tests.support.twins import REGISTERED, recipe_for


@dataclass(frozen=True)
class Signum(optx.Algorithm):
    def state(self, shape):
        return {"average": optx.Slot()}

    def update(self, ops, g, state, p, h):
        average = 0.9 * state["average"] + 0.1 * g
        return ops.sign(average), {"average": average}


@dataclass(frozen=True)
class Lars(optx.Algorithm):
    def update(self, ops, g, state, p, h):
        return (g - ops.mean(g)) * ops.norm(p) / ops.norm(g), state


@dataclass(frozen=True)
class ByRows(optx.Algorithm):
    def update(self, ops, g, state, p, h):
        return g / ops.rms(g, 1), state


def for_cuda(tx, params):
    export = jax.export.export(step_of(tx), platforms=["cuda"])
    return export(params, state_of(tx, params), params).mlir_module()


@pytest.mark.parametrize("cls", [optx.Adafactor, ByRows, Lars])
def test_a_step_on_two_gpus_has_no_loop(cls, register):
    params = unrolled(12, (128, 256), mesh_of(jax.devices("cpu"), (2,)), P("x"))
    assert "stablehlo.while" not in for_cuda(only(register(cls)()), params)


@pytest.mark.parametrize("name", ["AdamW", "StableAdamW", "factored Adafactor"])
def test_more_leaves_of_one_shape_add_no_copy_of_the_algorithm(name):
    def roots(count):
        params = unrolled(count, (128, 256), mesh_of(jax.devices("cpu"), (1,)), P())
        return for_cuda(only(REGISTERED[name]), params).count("stablehlo.sqrt")

    assert roots(2) == roots(12) > 0


@pytest.mark.parametrize("axes", AXIS_TYPES)
@pytest.mark.parametrize("cls", [Signum, Lars])
def test_a_rule_of_ones_own_runs_on_shards(cls, axes, register):
    # As one logical tensor, these leaves could not stay split along the heads' width.
    layout = optx.Layout(axes={"weight": "i h d -> (h d) i"}, fused={"qk": ("q", "k")})
    sharding = NamedSharding(mesh_of(jax.devices("cpu"), (4,), axes), P(None, None, "x"))
    leaf = jax.ShapeDtypeStruct((64, 2, 16), "float32", sharding=sharding)
    step = compile_step(only(register(cls)(), layout), {"a/q/kernel": leaf, "a/k/kernel": leaf})
    assert step.keeps_shardings
    assert step.collectives.keys() == {"all-reduce"}
    assert not re.search(r"\[\d+,[\d,]*\]\S* all-reduce", step.text)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Lion(), optx.SGD(0.9)], ids=str)
def test_a_bfloat16_step_holds_one_extra_copy_of_the_parameters(algorithm, state_dtype):
    tx = optx.build(recipe_for(algorithm, state_dtype=state_dtype))
    params = {f"layer{i}/kernel": jax.ShapeDtypeStruct((512, 512), "bfloat16") for i in range(4)}
    step = step_of(tx).lower(params, jax.eval_shape(tx.init, params), params).compile()
    scalars = 4096
    assert step.memory_analysis().temp_size_in_bytes <= 4 * 2 * 512 * 512 + scalars


@pytest.mark.parametrize("name", ["AdamW", "StableAdamW"])
def test_an_accelerator_gets_none_of_the_cpus_ordering(name):
    sharding = NamedSharding(mesh_of(jax.devices("cpu"), (1,)), P())
    params = {"up/kernel": jax.ShapeDtypeStruct((128, 256), "bfloat16", sharding=sharding)}
    text = for_cuda(optx.build(recipe_for(REGISTERED[name])), params)
    assert "optimization_barrier" not in text and "0x7F800000" not in text  # Infinity.


def test_gradients_pass_through_bfloat16_state():
    tx = optx.sgd(1.0, momentum=0.5, state_dtype="bfloat16")

    def second_update(g):
        return tx.update(jnp.zeros(()), tx.update(g, tx.init(g), g)[1], jnp.zeros(()))[0]

    assert jax.grad(second_update)(jnp.ones(())) == -0.5


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXIS_TYPES)
@pytest.mark.parametrize("name", ["factored Adafactor", "NorMuon"])
def test_slots_of_their_own_shape_under_nnx_sharding_metadata(name, axes):
    def trained(**metadata):
        kernel = jax.random.normal(jax.random.key(0), (8, 16))
        model = nnx.Dict(kernel=nnx.Param(kernel, **metadata))
        optimizer = nnx.Optimizer(model, only(REGISTERED[name]), wrt=nnx.Param)
        step = nnx.jit(lambda m, o: o.update(m, jax.tree.map(jnp.cos, nnx.state(m))))
        for _ in range(2):
            step(model, optimizer)
        return model["kernel"][...]

    expected = trained()
    with jax.set_mesh(mesh_of(jax.devices("cpu"), (2, 4), axes)):
        got = trained(out_sharding=("x", "y"))
    assert got.sharding.spec == P("x", "y")
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_slots_of_their_own_shape_under_linens_sharding_metadata():
    tx, mesh = only(REGISTERED["factored Adafactor"]), mesh_of(jax.devices("cpu"), (2, 4))
    params = {"kernel": nn.Partitioned(jnp.arange(128.0).reshape(8, 16), ("x", "y"))}
    shardings = nn.get_sharding(jax.eval_shape(tx.init, params), mesh)
    assert shardings.slots["step_average"]["kernel"].spec == P("x", "y")
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    updates, after = jax.jit(tx.update)(params, state, params)
    assert jax.tree.structure(after) == jax.tree.structure(state)
    bare = nn.unbox(params)
    expected = optax.apply_updates(bare, tx.update(bare, tx.init(bare), bare)[0])
    got = nn.unbox(optax.apply_updates(params, updates))
    np.testing.assert_allclose(got["kernel"], expected["kernel"], rtol=1e-6)
