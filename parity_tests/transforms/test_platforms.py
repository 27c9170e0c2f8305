"""A step is what the platform that it is compiled for needs, whatever the host."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import optx
from optx.transforms.bias import bias_correction
from parity_tests.support.compiling import mesh_of, only, state_of, step_of, unrolled
from parity_tests.support.twins import REGISTERED, recipe_for


def lowered(tx, platform):
    params = unrolled(2, (64, 128), mesh_of(jax.devices("cpu"), (2,)), P("x"))
    export = jax.export.export(step_of(tx), platforms=[platform])
    return export(params, state_of(tx, params), params).mlir_module()


def product_dtypes(text):
    return set(re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>", text))


@pytest.mark.parametrize("name", REGISTERED)
def test_every_algorithm_lowers_for_cuda_without_calling_back(name):
    text = lowered(optx.build(recipe_for(REGISTERED[name])), "cuda")
    assert "stablehlo.multiply" in text and "callback" not in text


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "f32"), ("cuda", "bf16"), ("tpu", "bf16")])
def test_the_products_follow_the_platform(name, platform, dtype):
    assert product_dtypes(lowered(only(REGISTERED[name]), platform)) == {dtype}


@pytest.mark.parametrize(
    "b1", [0.9, optx.schedules.warmup_cosine(0.9, total_steps=9, warmup_steps=2)]
)
def test_bias_corrections_call_no_function_that_a_tpu_approximates(b1):
    text = lowered(only(optx.AdamW(b1)), "tpu")
    assert not re.findall(r"stablehlo\.(exponential|log|power)", text)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("beta", [0.0, 1e-30, 0.5, 0.9, 0.999, 1 - 2.0**-23])
def test_bias_corrections_keep_their_digits(beta, dtype, traced, x64):
    t = np.concatenate([np.arange(1, 3000), np.geomspace(3000, 2**31 - 1, 500)]).astype("int32")
    given = jnp.asarray(beta, dtype) if traced else beta
    with np.errstate(divide="ignore"):
        exact = -np.expm1(t * np.log(float(given)))
    got = np.broadcast_to(bias_correction(given, jnp.asarray(t), dtype), t.shape)
    np.testing.assert_allclose(got, exact, rtol=6 * np.finfo(dtype).eps)


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_the_gradients_norm_needs_no_copy_of_them_on_a_cpu(clip_norm):
    tx = optx.build(recipe_for(optx.AdamW(), clip_norm=clip_norm))
    params = unrolled(4, (512, 512), mesh_of(jax.devices("cpu"), (1,)), P())
    step = step_of(tx).lower(params, state_of(tx, params), params)
    assert step.compile().memory_analysis().temp_size_in_bytes < 4 * 512 * 512


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_rmsprop_needs_no_copy_of_the_gradients_on_a_cpu(weight_decay):
    tx, params = optx.rmsprop(0.1, weight_decay=weight_decay), jnp.ones((512, 512))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return params + updates, state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < params.nbytes


@pytest.mark.slow
def test_only_muon_on_a_mesh_needs_jaxs_compiler_bindings():
    program = """
import sys, jax, optx
sys.modules["optx.transforms.propagation"] = None
tx, params = optx.muon(0.1, weight_decay=0.1), {"kernel": jax.numpy.ones((4, 4))}
jax.jit(tx.update).lower(params, tx.init(params), params)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
