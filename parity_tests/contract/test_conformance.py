"""What every registered algorithm must do. `test_sharding` runs the same ones on several devices.

The reference runs the algorithm's own function on NumPy, and shares no other code with the engines.
"""

import dataclasses
import io

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optx
import optx_torch
from optx import schedules
from parity_tests.support import contract, reference, transformer
from parity_tests.support.runs import JaxRun, assert_same_run, run_torch
from parity_tests.support.twins import (
    REGISTERED,
    TOLERANCE,
    Twins,
    recipe_for,
    registered,
    train,
    weights,
)

STEPS = 8
MODEL = Twins.random(
    {
        "wide.weight": ("linear", (6, 16)),
        "tall.weight": ("linear", (16, 6)),
        "tall.bias": ("linear", (16,)),
        "conv.weight": ("conv", (5, 4, 3, 2)),
        "gain": ("bare", ()),
    }
)


def each(names=REGISTERED):
    return pytest.mark.parametrize("algorithm", [REGISTERED[name] for name in names], ids=names)


def on_numpy(recipe, gradients):
    """For `recipe_for`, and for `on_schedules` with `wide` late."""
    *late, first, rest = recipe.groups
    groups = {
        name: first if x.ndim >= first.algorithm.min_ndim else rest
        for name, x in MODEL.values.items()
    }
    groups |= {"wide.weight": late[0]} if late else {}
    decayed = {"wide.weight", "tall.weight", "conv.weight"}
    return reference.run(recipe, groups, decayed, MODEL.values, gradients)


def on_schedules(algorithm, late):
    """Every β and the decay on a schedule, a curve of its own, and `late` frozen at first."""
    ranges = reference.hypers(algorithm)
    betas = [key for key in ranges if ranges[key] == "beta" and getattr(algorithm, key) is not None]
    ramps = {key: schedules.linear(0.0, 0.9 + i / 50, total_steps=5) for i, key in enumerate(betas)}
    recipe = recipe_for(dataclasses.replace(algorithm, **ramps))
    first, rest = recipe.groups
    first = dataclasses.replace(
        first,
        schedule=schedules.step_decay(0.02, total_steps=STEPS, every=3, factor=0.5),
        weight_decay=schedules.linear(first.weight_decay, 0.0, total_steps=STEPS),
        cautious_decay=reference.decay_by(algorithm) != "gradient",
    )
    waiting = dataclasses.replace(first, where=first.where & late, start_step=3, lr_scale=0.5)
    return dataclasses.replace(recipe, groups=[waiting, first, rest])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@each()
def test_both_frameworks(algorithm, dtype):
    gradients = MODEL.gradients(STEPS, "spiky")
    recipe = (
        recipe_for(algorithm) if dtype == "float64" else on_schedules(algorithm, optx.Name("wide"))
    )
    expected = on_numpy(recipe, gradients)
    for run in (MODEL.run_torch, MODEL.run_jax):
        errors = MODEL.errors(run(recipe, gradients, dtype), expected, STEPS, dtype)
        is_narrow_soap = isinstance(algorithm, optx.SOAP) and dtype == "float32"
        limit = contract.SOAP_FLOAT32 if is_narrow_soap else TOLERANCE[dtype]
        assert all(error <= limit for error in errors.values()), errors


@pytest.mark.slow
@each(registered(0))
def test_tensors_large_enough_for_xlas_library_kernels(algorithm):
    shapes = {"square.weight": ("linear", (64, 64)), "position": ("bare", (1, 48, 96))}
    twins, recipe = Twins.random(shapes), recipe_for(algorithm, clip_norm=None)
    gradients, params = twins.gradients(3), twins.tree("float32")
    expected = twins.run_torch(recipe, gradients)
    twins.assert_close(twins.run_jax(recipe, gradients, "float32"), expected, 3, "float32", shapes)
    tx, grads = optx.build(recipe), twins.tree("float32", gradients[0])
    norm = jax.jit(tx.update)(grads, tx.init(params), params)[1].grad_norm
    np.testing.assert_allclose(norm, optax.tree.norm(grads), rtol=1e-5)


@pytest.mark.slow
@each(registered(2))
def test_the_generic_path_equals_the_fast_one(algorithm, register):
    def state(self, shape):  # Reading the shape sends it down the generic path.
        return type(algorithm).state(self, tuple(shape))

    twin = register(type("Twin", (type(algorithm),), {"state": state}))
    fields = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
    gradients = MODEL.gradients(STEPS, "spiky")
    fast, generic = (on_schedules(a, optx.Name("wide")) for a in (algorithm, twin(**fields)))
    expected = MODEL.run_torch(fast, gradients)
    for run in (MODEL.run_torch, MODEL.run_jax):
        MODEL.assert_close(run(generic, gradients), expected, STEPS)


@pytest.mark.slow
@each(registered(0))
def test_scanned_and_fused_layouts_with_one_layer_that_starts_late(algorithm, x64):
    recipe, layout = (
        on_schedules(algorithm, optx.Name(r"blocks\.1\.")),
        transformer.LAYOUTS["scanned"],
    )
    start, model = transformer.torch_model(), transformer.torch_model()
    params, tx = transformer.twin("scanned", model), optx.build(recipe, layout=layout)
    run = JaxRun(tx, params, layout, model)
    params, _ = run(params, tx.init(params), range(STEPS))
    run_torch(model, optx_torch.build(recipe, model), range(STEPS))
    assert_same_run(start, run.weights(params), model, STEPS)
    assert run.step._cache_size() == 1


@pytest.mark.slow
@each(registered(1))
def test_bfloat16_with_kahan(algorithm):
    def rounded(values):
        return {name: x.astype(jnp.bfloat16).astype("float32") for name, x in values.items()}

    twins = Twins.random({"w.weight": ("linear", (8, 24))})
    twins.values = rounded(twins.values)
    drift = twins.gradients(1, seed=2)[0]["w.weight"]
    gradients = [rounded({"w.weight": g["w.weight"] + drift}) for g in twins.gradients(300)]
    peak = 0.05 if isinstance(algorithm, optx.SGD) and not algorithm.momentum else 5e-3
    recipe = recipe_for(algorithm, steps=300, peak=peak, kahan=True)
    expected = twins.run_torch(recipe, gradients)
    for run in (twins.run_jax, twins.run_torch):
        errors = twins.errors(run(recipe, gradients, "bfloat16"), expected, 300, dtype=None)
        assert max(errors.values()) <= contract.BFLOAT16


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stop", [2, 5])
@each()
def test_resuming_in_torch(algorithm, stop):
    recipe, gradients = on_schedules(algorithm, optx.Name("wide")), MODEL.gradients(STEPS)
    first, second = (
        (model, *optx_torch.build(recipe, model)) for model in map(MODEL.model, ["float32"] * 2)
    )
    train(first[0], first[1:], gradients[:stop])
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    file.seek(0)
    for part, saved in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    for parts in (first, second):
        train(parts[0], parts[1:], gradients[stop:])
    np.testing.assert_equal(weights(second[0]), weights(first[0]))


@pytest.mark.slow
@each(registered(0))
def test_resuming_in_jax_and_the_size_of_the_state(algorithm):
    recipe, params = recipe_for(algorithm), MODEL.tree("float32")
    tx = optx.build(recipe, layout=MODEL.layout)
    update, fresh = jax.jit(tx.update), tx.init(params)
    _, state = update(params, fresh, params)
    restored = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state))
    np.testing.assert_equal(
        *(jax.device_get(update(params, s, params)[0]) for s in (state, restored))
    )
    plan = optx.explain(recipe, params, layout=MODEL.layout)
    assert sum(x.nbytes for x in jax.tree.leaves(state[4:])) == plan.state_bytes


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
@each()
def test_the_recipe_file(algorithm, suffix, tmp_path):
    for recipe in (recipe_for(algorithm), on_schedules(algorithm, optx.Name("wide"))):
        recipe.save(path := tmp_path / f"recipe{suffix}")
        assert optx.Recipe.load(path) == recipe


@pytest.mark.slow
@each()
def test_its_direction_in_a_chain(algorithm):
    if not algorithm.has_direction:
        with pytest.raises(optx.OptxError, match="no direction apart from its learning rate"):
            optx.scale_by(algorithm)
        return
    twins = Twins.random({"w.weight": ("linear", (6, 16))})
    recipe, gradients = (
        recipe_for(algorithm, weight_decay=0, clip_norm=None),
        twins.gradients(STEPS),
    )
    tx = optax.chain(optx.scale_by(algorithm), optax.scale_by_learning_rate(recipe.schedule))
    twins.assert_close(twins.run_jax(tx, gradients), twins.run_torch(recipe, gradients), STEPS)


@each()
def test_a_step_off_the_cpu_reads_no_value(algorithm):
    model = MODEL.model("bfloat16", "meta")  # Reading a meta tensor, which would wait, raises.
    optimizer, scheduler = optx_torch.build(recipe_for(algorithm, kahan=True), model)
    train(model, (optimizer, scheduler), MODEL.gradients(2))
    assert optimizer.grad_norm.is_meta
