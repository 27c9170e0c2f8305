"""Every path against the algorithm's own function, and the GPU's promises where there is a GPU."""

import concurrent.futures
import copy
import functools
import itertools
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
from optx.spec.algorithms import recording
from optx_torch.step import compiled, inductor, precision
from parity_tests.support import contract
from parity_tests.support.torch_paths import PATHS, call_the_function_itself, take
from parity_tests.support.twins import ALGORITHMS, SMALL, Twins, recipe_for, train, weights

STEPS = 8
ADAMS = ["adamw", "decoupled", "stable", "scale"]
MIXED = Twins.random(
    {f"same.{i}.weight": ("linear", (5, 12)) for i in range(4)}
    | {"long.weight": ("linear", (129, 70)), "scalar": ("bare", ()), "empty": ("bare", (0,))}
)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("kind", ["ordinary", "zero", "tiny", "spiky"])
@pytest.mark.parametrize("name", ADAMS)
def test_the_fused_kernel_equals_the_algorithms_own_function(name, kind, dtype, monkeypatch):
    recipe, gradients = recipe_for(ALGORITHMS[name]), MIXED.gradients(STEPS, kind)
    kernel, calls = torch._fused_adamw_, []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: calls.append(kernel(*a, **k)))
    quick = MIXED.run_torch(recipe, gradients, dtype)
    assert calls
    call_the_function_itself(monkeypatch)
    MIXED.assert_close(quick, MIXED.run_torch(recipe, gradients), STEPS, dtype)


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


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    take(request.param, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("cautious", [False, True])
@pytest.mark.parametrize("algorithm", VARIANTS, ids=str)
def test_every_path_equals_the_algorithms_own_function(algorithm, cautious):
    recipe = recipe_for(algorithm)
    if cautious and getattr(algorithm, "decay_by", "lr") != "gradient":
        recipe = replace(recipe, groups=[replace(g, cautious_decay=True) for g in recipe.groups])
    assert_every_path_agrees(recipe)


def assert_every_path_agrees(recipe, paths=PATHS, dtypes=("float64", "float32")):
    gradients = MIXED.gradients(STEPS, "spiky")
    with pytest.MonkeyPatch.context() as patch:
        call_the_function_itself(patch)
        expected = MIXED.run_torch(recipe, gradients)
    for path, dtype in itertools.product(paths, dtypes):
        with pytest.MonkeyPatch.context() as patch:
            take(path, patch)
            MIXED.assert_close(MIXED.run_torch(recipe, gradients, dtype), expected, STEPS, dtype)


def swapped(ops, g, a, b, p, h):
    return a - b, b, p


def masks(ops, g, a, b, p, h):
    agrees = ops.where((h.t % 2 == 0) & (g * a > 0), 0.3, 0.1) - (g < 0) * 0.5
    return agrees + ops.where(h.t > 2, a, 0.2), 0.9 * a + 0.1 * g, b + ops.sum(g * p) * 1e-3


def powers(ops, g, a, b, p, h):
    size = 1 + abs(g) ** 0.5 + g**2 + 2 ** ops.minimum(a, 1.0)
    return (1 - g / 3) / size + 1 / size - ops.log(size) * -b, g, ops.exp(-size) - ops.mean(g)


def nested_means(ops, g, a, b, p, h):
    return g / (ops.rms(g - ops.mean(g)) + 1), a, a


def unchosen_branches(ops, g, a, b, p, h):
    root = ops.where(h.t > 3, ops.sqrt(h.t - 3) + (h.t - 2.5) ** 0.5 + ops.log(h.t - 3), 1.0)
    ratio = ops.where((h.t > 1) & (h.t != 4), 1 / (h.t - 1) + 1 / ops.abs(h.t - 4), 0.5)
    return root * g, ratio * a + ops.minimum(ops.exp(200.0 * h.t), 1.0) * g, b


def rows_and_columns(ops, g, a, b, p, h):
    if g.ndim < 2:
        return g, a, b
    outer = ops.mean(g * g, 1) * ops.sum(abs(g), [0]) + ops.mean(p * p, -2)
    return (ops.mean(g, 0) + g) / (1 + outer), a + outer, b


@pytest.fixture
def own(register):
    """A recipe for a function that gives the direction and two slots."""

    def recipe(function):
        @register
        class Own(optx.Algorithm):
            def state(self, shape):
                return {"a": optx.Slot(start=0.5), "b": optx.Slot()}

            def update(self, ops, g, state, p, h):
                direction, a, b = function(ops, g, state["a"], state["b"], p, h)
                return direction, {"a": a, "b": b}

        assert recording.record(Own(), cautious=False, shape=(5, 12))
        return recipe_for(Own())

    return recipe


@pytest.mark.parametrize(
    "function", [swapped, masks, powers, nested_means, rows_and_columns, unchosen_branches]
)
def test_every_path_equals_ones_own_function(function, own):
    assert_every_path_agrees(own(function))


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("error:compiling the step failed")
@pytest.mark.parametrize("function", [swapped, masks, powers])
def test_ones_own_function_compiles(function, own):
    assert_every_path_agrees(own(function), ["compiled"], ["float32"])


def test_a_branch_that_is_not_chosen_may_divide_by_0_as_in_jax(own):
    recipe, gradients = own(unchosen_branches), SMALL.gradients(STEPS)
    SMALL.assert_close(SMALL.run_torch(recipe, gradients), SMALL.run_jax(recipe, gradients), STEPS)


@pytest.mark.parametrize("algorithm", [optx.Lamb(), optx.StableAdamW()], ids=str)
def test_a_step_ignores_the_default_device(algorithm):
    plain, other = MIXED.model("float32"), MIXED.model("float32")
    for model, device in (plain, "cpu"), (other, "meta"):
        optimizer, _ = optx_torch.build(recipe_for(algorithm), model)
        with torch.device(device):
            optimizer.step()
    torch.testing.assert_close(other.state_dict(), plain.state_dict())


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_threads_may_compile_at_once_and_call_what_torch_has_compiled(monkeypatch):
    take("compiled", monkeypatch)
    monkeypatch.setattr(compiled, "_compile", compiled._compile.__wrapped__)
    recipe = optx.Recipe([optx.Group(optx.Lion())], optx.schedules.constant(1.0))
    doubled, call = torch.compile(lambda x: 2 * x, backend="eager"), torch.nn.Module.__call__
    doubled(x := torch.ones(9))

    def stepped():
        p = torch.nn.Parameter(torch.zeros(9))
        p.grad = x.clone()
        optx_torch.build(recipe, torch.nn.ParameterList([p]))[0].step()
        return p.tolist()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        steps = [pool.submit(stepped) for _ in range(2)]
        while concurrent.futures.wait(steps, timeout=0.002).not_done:
            doubled(x)
    assert [step.result() for step in steps] == [[-1.0] * 9] * 2
    assert torch.nn.Module.__call__ is call


def assert_compensated_paths_agree(algorithm, state_dtype, paths):
    recipe = recipe_for(algorithm, kahan=True, state_dtype=state_dtype)

    def exact_weights(choose):
        model = MIXED.model("bfloat16")
        optimizer, _ = optx_torch.build(recipe, model)
        with pytest.MonkeyPatch.context() as patch:
            choose(patch)
            train(model, optimizer, MIXED.gradients(STEPS))
        residues = {name: optimizer.state[p]["kahan_comp"] for name, p in model.named_parameters()}
        return {name: x + residues[name].double().numpy() for name, x in weights(model).items()}

    start = Twins({}, weights(MIXED.model("bfloat16")))
    expected = exact_weights(call_the_function_itself)
    for path in paths:
        got = exact_weights(functools.partial(take, path))
        assert max(start.errors(got, expected, STEPS, None).values()) < contract.BFLOAT16, path


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("algorithm", VARIANTS[2:13], ids=str)
def test_every_path_compensates_alike(algorithm, state_dtype):
    assert_compensated_paths_agree(algorithm, state_dtype, PATHS)


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("error:compiling the step failed")
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_the_compiler_keeps_the_compensation(state_dtype):
    assert_compensated_paths_agree(optx.SGD(0.9), state_dtype, ["compiled"])


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("error:compiling the step failed")
def test_the_compiled_kernel_takes_the_largest_weights_and_moments_as_the_others_do(monkeypatch):
    group = optx.Group(optx.AdamW(), weight_decay=0.1)
    recipe = optx.Recipe([group], optx.schedules.constant(1e-3), state_dtype="bfloat16")

    def moves(path):
        take(path, monkeypatch)
        start = torch.tensor([1.0, 1.0, 1.0, 1e34, -3e38] * 8, dtype=torch.bfloat16)
        p = torch.nn.Parameter(start.clone())
        optimizer, _ = optx_torch.build(recipe, torch.nn.ParameterList([p]))
        p.grad = torch.tensor([1e17, 1e18, 1e19, 1.0, 1.0] * 8, dtype=torch.bfloat16)
        for _ in range(30):
            optimizer.step()
        return p.double() + optimizer.state[p]["kahan_comp"].double() - start.double()

    expected = moves("host")
    torch.testing.assert_close(moves("compiled"), expected, rtol=contract.BFLOAT16, atol=0)


@pytest.mark.filterwarnings("error:compiling the step failed")
@pytest.mark.parametrize(
    "path", [*PATHS, pytest.param("compiled", marks=[needs_compiler, pytest.mark.slow])]
)
@pytest.mark.parametrize("bits", [-1, 0x7FFFFFFF])
@pytest.mark.parametrize("stochastic_rounding", [False, True])
def test_rounding_keeps_a_nan_with_all_of_its_bits_set(
    stochastic_rounding, bits, path, monkeypatch
):
    take(path, monkeypatch)
    recipe = optx.Recipe(
        [optx.Group(optx.SGD(0.9))],
        optx.schedules.constant(0.1),
        state_dtype="bfloat16",
        stochastic_rounding=stochastic_rounding,
    )
    p = torch.nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    optimizer, _ = optx_torch.build(recipe, torch.nn.ParameterList([p]))
    p.grad_dtype = None
    p.grad = torch.full([40], bits, dtype=torch.int32).view(torch.float32)
    optimizer.step()
    assert p.isnan().all()
    assert optimizer.state[p]["momentum_buffer"].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lion_takes_the_sign_of_the_least_and_the_largest_numbers(dtype, path):
    info = torch.finfo(dtype)
    p = torch.nn.Parameter(torch.zeros(5, dtype=dtype))
    p.grad = torch.tensor([info.tiny * info.eps, -info.max, 0.0, -0.3, torch.nan], dtype=dtype)
    recipe = optx.Recipe([optx.Group(optx.Lion(0.0))], optx.schedules.constant(1.0))
    optx_torch.build(recipe, torch.nn.ParameterList([p]))[0].step()
    assert p[:4].tolist() == [-1, 1, 0, 1]
    assert p[4].isnan()


@pytest.mark.parametrize("scale", [1.0, -(2.0**-100), 2.0**126])
def test_a_kernel_finds_the_nearest_bfloat16_as_a_cast_does_even_in_a_tie(scale):
    between_1_and_2 = torch.arange(127 << 23, 128 << 23, dtype=torch.int32).view(torch.float32)
    x = scale * between_1_and_2
    assert torch.equal(precision.nearest_bfloat16(x), x.bfloat16().float())
    extremes = torch.tensor([0.0, torch.finfo(torch.bfloat16).min, 2.0**-126, 2.0**-133, torch.inf])
    assert torch.equal(precision.nearest_bfloat16(extremes), extremes)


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Lamb()], ids=str)
def test_tensors_of_one_shape_may_differ_in_memory_layout(algorithm, dtype, path):
    twins = Twins.random({f"{name}.weight": ("conv", (6, 4, 3, 2)) for name in "abcde"})
    plain, mixed = twins.model(dtype), twins.model(dtype)
    for layer in mixed.a, mixed.b:
        layer.to(memory_format=torch.channels_last)
    mixed.c.weight.data = mixed.c.weight.data.mT.contiguous().mT
    mixed.d.weight.data = mixed.d.weight.data.repeat(1, 2, 1, 1)[:, :4]
    for model in plain, mixed:
        train(model, optx_torch.build(recipe_for(algorithm), model), twins.gradients(STEPS))
    torch.testing.assert_close(mixed.state_dict(), plain.state_dict())


def test_channels_last_weights_take_the_fused_kernel(monkeypatch):
    kernel, updated = torch._fused_adamw_, []
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *a, **k: (updated.extend(a[0]), kernel(*a, **k))
    )
    model = torch.nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
    optx_torch.build(recipe_for(optx.AdamW()), model)[0].step()
    assert {x.data_ptr() for x in updated} == {p.data_ptr() for p in model.parameters()}


@pytest.mark.parametrize("algorithm", [optx.Lion(), optx.Lamb()], ids=str)
def test_without_a_compiler_the_results_are_the_same_after_one_warning(algorithm, monkeypatch):
    recipe, gradients = recipe_for(algorithm), MIXED.gradients(STEPS, "spiky")
    expected = MIXED.run_torch(recipe, gradients)
    take("compiled", monkeypatch)
    monkeypatch.setattr(compiled, "_compile", compiled._compile.__wrapped__)
    monkeypatch.setattr(inductor, "compile_for_any_size", lambda *args: 1 / 0)
    with pytest.warns(UserWarning, match="compiling the step failed .ZeroDivisionError") as warned:
        got = MIXED.run_torch(recipe, gradients)
    assert len(warned) == 1
    MIXED.assert_close(got, expected, STEPS)


@pytest.mark.parametrize(
    ("count", "size", "compiles"), [(3, 10**6, False), (900, 5000, False), (5, 10**6, True)]
)
def test_only_many_elements_in_large_tensors_are_compiled(count, size, compiles, monkeypatch):
    kernels = set()
    monkeypatch.setattr(compiled, "_has_failed", False)
    monkeypatch.setattr(compiled, "_compile", lambda kernel, _: kernels.add(kernel) or kernel.run)
    model = torch.nn.ParameterList(torch.zeros(size + i) for i in range(count))
    ramp = optx.schedules.linear(0.5, 0.9, total_steps=9)
    optimizer, _ = optx_torch.build(recipe_for(optx.Lion(ramp)), model)
    for _ in range(2):
        optimizer.step()
    assert len(kernels) == compiles  # One serves every size, step and scheduled value.


@pytest.mark.filterwarnings("error:compiling the step failed")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "path", ["kernel", pytest.param("compiled", marks=[needs_compiler, pytest.mark.slow])]
)
def test_an_unclipped_kernel_finds_the_gradients_norm(path, dtype, monkeypatch):
    recipe, model = recipe_for(optx.AdamW(), clip_norm=None), MIXED.model(dtype)
    take(path, monkeypatch)
    optimizer, _ = optx_torch.build(recipe, model)
    version = model.long.weight._version
    train(model, optimizer, MIXED.gradients(1))
    expected = torch.nn.utils.get_total_norm([p.grad.double() for p in model.parameters()])
    assert optimizer.grad_norm.dtype == torch.float32
    assert optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-6)
    assert model.long.weight._version > version  # Autograd must learn of the change.


@needs_compiler
@pytest.mark.slow
@pytest.mark.filterwarnings("error:compiling the step failed")
def test_a_compiled_norm_of_a_large_gradient_keeps_its_digits():
    twins = Twins({"w": "bare"}, {"w": np.full(6_000_001, 0.1, "float32")})
    model = twins.model("float32")
    optimizer, _ = optx_torch.build(recipe_for(optx.AdamW(), clip_norm=None), model)
    train(model, optimizer, [twins.values])
    assert optimizer.grad_norm.item() == pytest.approx(0.1 * 6_000_001**0.5, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(300, 2100), (70_001,)])
def test_the_norm_of_a_16_bit_gradient_has_the_digits_of_float32(shape, dtype):
    p = torch.nn.Parameter(torch.zeros(shape, dtype=dtype))
    p.grad = torch.full_like(p, 0.013)
    optimizer, _ = optx_torch.build(recipe_for(optx.AdamW()), torch.nn.ParameterList([p]))
    expected = p.grad.double().norm().item()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(expected, rel=1e-5)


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


@pytest.mark.filterwarnings("error:compiling the step failed")
@pytest.mark.parametrize(
    "compiles", [pytest.param(True, marks=[needs_compiler, pytest.mark.slow]), False]
)
def test_stable_adamws_mean_over_a_large_tensor_keeps_its_digits(compiles, monkeypatch):
    monkeypatch.setattr(compiled, "_has_failed", not compiles)
    recipe = optx.Recipe([optx.Group(optx.StableAdamW())], optx.schedules.constant(0.5))

    def last_value(size, dtype):
        twins = Twins({"w": "bare"}, {"w": np.zeros(size, "float32")})
        gradients = [{"w": np.full(size, g, "float32")} for g in (0.01, 0.3)]
        return twins.run_torch(recipe, gradients, dtype)["w"][-1]

    assert last_value(6_000_001, "float32") == pytest.approx(last_value(1, "float64"), rel=1e-5)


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
