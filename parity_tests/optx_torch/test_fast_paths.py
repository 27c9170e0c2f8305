"""Every fast path against the plain one, and the GPU's promises where there is a GPU."""

import copy
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optx
import optx_torch
from examples.normuon import NorMuon
from optx_torch.step import buckets, compiled
from parity_tests.support import contract
from parity_tests.support.plain_path import take_the_plain_path
from parity_tests.support.twins import ALGORITHMS, SMALL, Twins, recipe_for, train, weights

STEPS = 8
ADAMS = ["adamw", "decoupled", "stable", "scale"]
MIXED = Twins.random(
    {f"same.{i}.weight": ("linear", (5, 12)) for i in range(4)}
    | {"long.weight": ("linear", (129, 70)), "scalar": ("bare", ()), "empty": ("bare", (0,))}
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", ["ordinary", "zero", "tiny", "spiky"])
@pytest.mark.parametrize("name", ADAMS)
def test_the_fused_kernel_equals_the_plain_path(name, kind, monkeypatch):
    recipe, gradients = recipe_for(ALGORITHMS[name]), MIXED.gradients(STEPS, kind)
    exact = MIXED.run_torch(recipe, gradients)
    monkeypatch.setattr(buckets, "_CPU_CHUNK", 2048)
    kernel, calls = torch._fused_adamw_, []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: calls.append(kernel(*a, **k)))
    quick = MIXED.run_torch(recipe, gradients, "float32")
    assert calls
    take_the_plain_path(monkeypatch)
    MIXED.assert_close(quick, MIXED.run_torch(recipe, gradients, "float32"), STEPS, "float32")
    MIXED.assert_close(quick, exact, STEPS, "float32")
    MIXED.assert_close(MIXED.run_torch(recipe, gradients), exact, STEPS)


VARIANTS = [
    *(optx.SGD(), optx.SGD(0.9, dampening=0.3), optx.SGD(0.9, nesterov=True, decay_by="lr")),
    *(optx.AdamW(), optx.AdamW(nesterov=True), optx.AdamW(decay_by="gradient")),
    *(optx.StableAdamW(), optx.StableAdamW(b2=0.0), optx.AdamWScale(correct_bias=False)),
    *(optx.Lion(), optx.Lamb(), optx.Adafactor(min_dim_size_to_factor=4)),
    *(
        optx.Muon(form=form, nesterov=on)
        for form in ("torch", "sum", "optax")
        for on in (True, False)
    ),
    NorMuon(),
    optx.AlgoPerfNAdamW(),
    optx.Adafactor(form="transformers", relative_step=True, decay_offset=-3.0),
    optx.Adafactor(form="transformers", multiply_by_parameter_scale=False, clipping_threshold=0.5),
    optx.Adafactor(factored=False, clipping_threshold=None),
]


@pytest.fixture(params=["host", "accelerator"])
def path(request, monkeypatch):
    """Either device's path, in chunks that cut through the tensors."""
    monkeypatch.setattr(buckets, "_CPU_CHUNK", 2048)
    monkeypatch.setattr(buckets, "_ACCELERATOR_CHUNK", 2048)
    monkeypatch.setattr(buckets, "_HOST", "cpu" if request.param == "host" else "none")


@pytest.mark.parametrize("cautious", [False, True])
@pytest.mark.parametrize("algorithm", VARIANTS, ids=str)
def test_every_fast_path_equals_the_algorithms_own_function(algorithm, cautious, path, monkeypatch):
    recipe, gradients = recipe_for(algorithm), MIXED.gradients(STEPS, "spiky")
    if cautious and getattr(algorithm, "decay_by", "lr") != "gradient":
        recipe = replace(recipe, groups=[replace(g, cautious_decay=True) for g in recipe.groups])
    quick = MIXED.run_torch(recipe, gradients, "float32")
    take_the_plain_path(monkeypatch)
    monkeypatch.setattr(buckets, "_HOST", "cpu")
    monkeypatch.setattr(buckets, "_CPU_CHUNK", 60)  # No stacks either.
    MIXED.assert_close(quick, MIXED.run_torch(recipe, gradients), STEPS, "float32")


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("algorithm", VARIANTS[2:13], ids=str)
def test_widened_chunks_equal_the_plain_path(algorithm, state_dtype, path, monkeypatch):
    recipe = recipe_for(algorithm, kahan=True, state_dtype=state_dtype)

    def exact_weights():
        model = MIXED.model("bfloat16")
        optimizer, scheduler = optx_torch.build(recipe, model)
        train(model, (optimizer, scheduler), MIXED.gradients(STEPS))
        residues = {name: optimizer.state[p]["kahan_comp"] for name, p in model.named_parameters()}
        return {name: x + residues[name].double().numpy() for name, x in weights(model).items()}

    quick = exact_weights()
    take_the_plain_path(monkeypatch)
    start = Twins({}, weights(MIXED.model("bfloat16")))
    assert max(start.errors(quick, exact_weights(), STEPS, None).values()) < contract.BFLOAT16


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", [optx.SGD(0.9), optx.Lamb(), optx.Muon()], ids=str)
def test_a_bfloat16_step_is_the_float32_step_rounded_once(algorithm, state_dtype, path):
    group = optx.Group(algorithm, weight_decay=0.1)
    matrices = Twins.random(
        {f"same.{i}.weight": ("linear", (5, 12)) for i in range(3)}
        | {"long.weight": ("linear", (129, 70))}
    )
    recipe = optx.Recipe(
        [group], optx.schedules.constant(0.25), kahan=False, state_dtype=state_dtype
    )
    narrow = matrices.model("bfloat16")
    wide = copy.deepcopy(narrow).float()
    for model in narrow, wide:
        for p in model.parameters():
            p.grad = torch.sin(torch.arange(p.numel()) ** 2.0).bfloat16().to(p.dtype).view_as(p)
        optimizer, _ = optx_torch.build(recipe, model)
        optimizer.step()
    for got, expected in zip(narrow.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(got.float(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_any_memory_layout(name, products):
    twins = Twins.random({"a.weight": ("conv", (6, 4, 3, 3)), "b.weight": ("linear", (6, 4))})
    recipe, gradients = recipe_for(ALGORITHMS[name]), twins.gradients(STEPS)
    model = twins.model("float32").to(memory_format=torch.channels_last)
    model.b.weight.data = model.b.weight.data.T.contiguous().T
    train(model, optx_torch.build(recipe, model), gradients)
    twins.assert_close(weights(model), twins.run_torch(recipe, gradients), STEPS, "float32")


@pytest.mark.parametrize("compiler", [True, False])
def test_compiled_sums_equal_plain_ones_and_need_no_compiler(compiler, monkeypatch, recwarn):
    recipe, gradients = recipe_for(optx.StableAdamW()), MIXED.gradients(STEPS, "spiky")
    monkeypatch.setattr(compiled, "_WORTHWHILE", 5000)
    monkeypatch.setattr(compiled, "_kernels", {})
    if not compiler:
        monkeypatch.setattr(torch, "compile", lambda *args, **options: lambda *inputs: 1 / 0)
    elif not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    got = MIXED.run_torch(recipe, gradients, "float32")
    assert sum("torch.compile failed" in str(w.message) for w in recwarn) == (not compiler)
    assert [kernel is not None for kernel in compiled._kernels.values()] == [compiler]
    MIXED.assert_close(got, MIXED.run_torch(recipe, gradients), STEPS, "float32")


@pytest.mark.parametrize("name", ["muon", "muon_sum"])
def test_muon_in_batches_equals_one_at_a_time(name, monkeypatch):
    recipe, gradients = recipe_for(ALGORITHMS[name]), MIXED.gradients(STEPS)
    batched = MIXED.run_torch(recipe, gradients)
    monkeypatch.setattr(optx_torch.step.muon, "SMALL_BATCH", 1)
    MIXED.assert_close(batched, MIXED.run_torch(recipe, gradients), STEPS)


@pytest.mark.parametrize("shape", [(6_000_001,), (3001, 2000)])
def test_sums_over_a_large_tensor_keep_their_digits(shape):
    twins = Twins({"w": "bare"}, {"w": np.full(shape, 0.1, "float32")})
    model = twins.model("float32")
    recipe = optx.Recipe([optx.Group(optx.AdamWScale(eps=0))], optx.schedules.constant(0.5))
    optimizer, _ = optx_torch.build(recipe, model)
    train(model, optimizer, [twins.values])
    assert optimizer.grad_norm.item() == pytest.approx(0.1 * model.w.numel() ** 0.5, rel=1e-5)
    assert model.w.view(-1)[-1].item() == pytest.approx(0.05, rel=1e-5)


@pytest.mark.parametrize("compiles", [True, False])
def test_stable_adamws_mean_over_a_large_tensor_keeps_its_digits(compiles, monkeypatch):
    if compiles and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr(compiled, "_WORTHWHILE", 1 if compiles else 10**9)
    monkeypatch.setattr(compiled, "_kernels", {})
    recipe = optx.Recipe([optx.Group(optx.StableAdamW())], optx.schedules.constant(0.5))

    def last_value(size, dtype):
        twins = Twins({"w": "bare"}, {"w": np.zeros(size, "float32")})
        gradients = [{"w": np.full(size, g, "float32")} for g in (0.01, 0.3)]
        return twins.run_torch(recipe, gradients, dtype)["w"][-1]

    assert last_value(6_000_001, "float32") == pytest.approx(last_value(1, "float64"), rel=1e-5)
    assert [kernel is not None for kernel in compiled._kernels.values()] == [True] * compiles


@pytest.mark.parametrize("shape", [(9, 9), (9, 14), (31, 9)])
def test_muon_with_mirrored_products_equals_muon_with_whole_ones(shape, monkeypatch):
    twins = Twins.random({f"m.{i}.weight": ("linear", shape) for i in range(2)})
    recipe, gradients = recipe_for(optx.Muon()), twins.gradients(STEPS)
    expected = twins.run_torch(recipe, gradients)
    monkeypatch.setattr(optx_torch.step.orthogonal, "_SHORTEST_HALVED_SIDE", 2)
    monkeypatch.setattr(optx_torch.step.orthogonal, "_SHORTEST_HALVED_BFLOAT16_SIDE", 2)
    for dtype in "float64", "float32":
        twins.assert_close(twins.run_torch(recipe, gradients, dtype), expected, STEPS, dtype)


@pytest.mark.parametrize("ns_steps", [1, 5, 12])
@pytest.mark.parametrize("rank", [1, 4, 48])
@pytest.mark.parametrize("products", ["float32"], indirect=True)
def test_the_gram_form_holds_even_at_low_rank(rank, ns_steps, products):
    twins = Twins.random({f"m.{i}.weight": ("linear", (48, 192)) for i in range(2)})
    rng = np.random.default_rng(0)

    def gradient():
        low = rng.normal(size=(48, rank)) @ rng.normal(size=(rank, 192))
        return (low + 1e-3 * rng.normal(size=low.shape)).astype("float32")

    gradients = [{name: gradient() for name in twins.values}]
    recipe = recipe_for(optx.Muon(ns_steps=ns_steps), peak=1.0, weight_decay=0.0)
    expected = twins.run_torch(recipe, gradients)
    for run in (twins.run_torch, twins.run_jax):
        twins.assert_close(run(recipe, gradients, "float32"), expected, 1, "float32", twins.values)


@pytest.mark.parametrize("kind", ["ordinary", "zero"])
def test_muon_keeps_its_contract_on_both_sides_of_the_bfloat16_limit(kind, products):
    shapes = [(4, 512), (16, 16), (200, 63), (64, 64), (160, 64)]
    twins = Twins.random({f"m{i}.weight": ("linear", shape) for i, shape in enumerate(shapes)})
    recipe, gradients = recipe_for(optx.Muon()), twins.gradients(STEPS, kind)
    expected = twins.run_torch(recipe, gradients)
    for run in (twins.run_torch, twins.run_jax):
        got = run(recipe, gradients, "float32")
        for name, error in twins.errors(got, expected, STEPS, "float32").items():
            start = twins.values[name]
            if products == "bfloat16" and min(start.shape) >= 64:
                assert 10 * contract.FLOAT32 < error <= contract.BFLOAT16, name
            else:
                assert error <= contract.FLOAT32, name
            moved, wanted = (np.linalg.norm(x[name] - start) for x in (got, expected))
            assert moved == pytest.approx(wanted, rel=0.01)


def test_small_matrices_keep_full_float32_under_autocast():
    recipe, gradients = recipe_for(optx.Muon()), SMALL.gradients(STEPS)
    with torch.autocast("cpu"):
        got = SMALL.run_torch(recipe, gradients, "float32")
    SMALL.assert_close(got, SMALL.run_torch(recipe, gradients), STEPS, "float32")


def test_a_long_flat_stretch_stays_out_of_the_compiled_table():
    schedule = optx.schedules.wsd(1, total_steps=2_000_000, warmup_steps=100, decay_steps=100)
    steps = jnp.array([0, 99, 100, 101, 1_999_899, 1_999_900, 1_999_901, 2_000_000, 2_000_001])
    assert np.array_equal(jax.jit(schedule)(steps), schedule(steps))
    assert len(jax.jit(schedule).lower(steps).as_text()) < 10_000


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_off_the_cpu_reads_no_value(name):
    # A meta tensor has no values, so reading one, which would wait for a GPU, raises.
    model = SMALL.model("bfloat16", "meta")
    optimizer, scheduler = optx_torch.build(recipe_for(ALGORITHMS[name], kahan=True), model)
    train(model, (optimizer, scheduler), SMALL.gradients(2))
    assert optimizer.grad_norm.is_meta


@needs_gpu
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_parity_on_a_gpu_even_with_tf32(name, dtype, monkeypatch):
    assert jax.default_backend() == "gpu", "torch has a GPU and JAX has none: install jax[cuda13]"
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    recipe, gradients = recipe_for(ALGORITHMS[name]), SMALL.gradients(STEPS)
    expected = SMALL.run_torch(recipe, gradients)
    for got in (
        SMALL.run_torch(recipe, gradients, dtype, "cuda"),
        SMALL.run_jax(recipe, gradients, dtype),
    ):
        SMALL.assert_close(got, expected, STEPS, dtype)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_never_waits_for_the_gpu(name, dtype):
    model = SMALL.model(dtype, "cuda")
    steppers = optx_torch.build(recipe_for(ALGORITHMS[name], kahan=True), model)
    train(model, steppers, SMALL.gradients(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stepper in steppers:
            stepper.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steppers[0].grad_norm.is_cuda
