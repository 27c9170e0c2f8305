"""Faults that people have reported in public trackers, each with its right value."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import optx
import optx_torch
from optx import AdamW, AdamWScale, Frozen, Group, Muon, Recipe, schedules
from parity_tests.support.twins import Twins


def after(algorithm, *, p, grads, lr, wd=0.0, dtype="float64", **options):
    """One number after some steps, in JAX and in torch."""
    schedule = lr if callable(lr) else schedules.constant(lr)
    recipe = Recipe([Group(algorithm, weight_decay=wd)], schedule, **options)
    twins = Twins({"w": "bare"}, {"w": np.array([p], float)})
    gradients = [{"w": np.array([g], float)} for g in grads]
    return [run(recipe, gradients, dtype)["w"][0] for run in (twins.run_jax, twins.run_torch)]


def both(value, tolerance=1e-12):
    return pytest.approx([value, value], abs=tolerance)


def test_two_meanings_of_decoupled():
    lr = schedules.from_values([5e-4], peak=1e-3)
    assert after(AdamW(decay_by="schedule"), p=1, grads=[0], lr=lr, wd=0.01) == both(0.995)
    assert after(AdamW(), p=1, grads=[0], lr=lr, wd=0.01) == both(0.999995)


def test_decay_comes_before_the_step():
    assert after(AdamW(), p=1, grads=[1], lr=0.1, wd=0.1) == both(0.89, 1e-8)


def test_where_epsilon_sits():
    assert after(AdamW(), p=0, grads=[1e-6], lr=1) == both(-0.990099, 1e-6)
    # AdamWScale's meets the uncorrected root; at p=0 its step is a thousandth.
    assert after(AdamWScale(eps=1e-8), p=0, grads=[1e-6], lr=1e3) == both(-0.759747, 1e-6)


def test_adamw_scale_takes_the_parameters_rms():
    assert after(AdamWScale(), p=2, grads=[1], lr=0.1, wd=0.1) == both(1.7820063, 1e-7)
    assert after(AdamWScale(), p=0, grads=[1], lr=0.1) == both(-9.999684e-5, 1e-11)


def test_adamw_scale_without_bias_correction():
    step = 0.1 * 2 * 0.1 / (0.001**0.5 + 1e-6)
    assert after(AdamWScale(correct_bias=False), p=2, grads=[1], lr=0.1) == both(2 - step)


def test_a_skipped_gradient_is_not_a_zero_gradient():
    assert after(AdamW(), p=1, grads=[1, 0], lr=0.1, wd=0.1) == both(0.814094, 1e-6)
    model = Twins({"w": "bare"}, {"w": np.ones(1)}).model()
    recipe = Recipe([Group(AdamW(), weight_decay=0.1)], schedules.constant(0.1))
    optimizer, _ = optx_torch.build(recipe, model, missing_gradients="skip")
    for gradient in (torch.ones_like(model.w), None):
        model.w.grad = gradient
        optimizer.step()
    assert model.w.item() == pytest.approx(0.89)
    assert optimizer.state[model.w]["step"] == 1


@pytest.mark.parametrize(
    ("eps", "clipped"), [(1e-6, (0.0059997, 0.0079996)), (0.0, (0.006, 0.008))]
)
def test_clippings_epsilon(eps, clipped, x64):
    recipe = Recipe([Group(AdamW(b1=0))], schedules.constant(1), clip_norm=0.01, clip_eps=eps)
    twins = Twins({"w": "bare"}, {"w": np.array([0.012, 0.016])})
    g, tx, model = twins.tree(), optx.build(recipe), twins.model()
    assert tx.update(g, tx.init(g), g)[1].mu["w"].tolist() == pytest.approx(clipped, abs=1e-10)
    optimizer, _ = optx_torch.build(recipe, model)
    model.w.grad = model.w.detach().clone()
    optimizer.step()
    assert optimizer.state[model.w]["exp_avg"].tolist() == pytest.approx(clipped, abs=1e-10)
    clip = optx.clip_grad_norm(0.01) if eps else optax.clip_by_global_norm(0.01)
    assert clip.update(g, clip.init(g))[0]["w"].tolist() == pytest.approx(clipped, abs=1e-10)


def test_the_warm_up_is_part_of_the_total():
    schedule = schedules.warmup_cosine(1, total_steps=10, warmup_steps=2)
    assert (schedule(6), schedule(14), jax.jit(schedule)(14)) == (0.5, 0, 0)


def test_a_cosine_spans_all_steps():
    schedule = schedules.warmup_cosine(1, total_steps=5, end_ratio=0.1)
    assert schedule(4) == pytest.approx(0.1859423, abs=1e-7)


def test_inverse_square_root():
    assert schedules.warmup_inverse_sqrt(1, total_steps=99, warmup_steps=4)(16) == 0.5
    assert schedules.warmup_inverse_sqrt(1, total_steps=99, timescale=4)(12) == 0.5
    with pytest.raises(optx.OptxError, match="timescale"):
        schedules.warmup_inverse_sqrt(1, total_steps=99)


def test_wsd_lengths():
    schedule = schedules.wsd(
        1, total_steps=10, warmup_steps=2, decay_steps=4, start_ratio=0.1, end_ratio=0.1
    )
    expected = [0.1, 0.55, 1, 1, 1, 1, 1, 0.775, 0.55, 0.325, 0.1, 0.1]
    assert [schedule(step) for step in range(12)] == pytest.approx(expected)


def test_accumulation_does_not_advance_the_schedule():
    recipe = Recipe([Group(AdamW())], schedules.from_values([1, 2, 3, 4, 5, 6, 7, 8]))
    tx, params = optax.MultiSteps(optx.build(recipe), 2), jnp.ones(1)
    state, steps, update = tx.init(params), [], jax.jit(tx.update)
    for _ in range(8):
        updates, state = update(params, state, params)
        steps.append(-updates.item())
    assert steps == pytest.approx([0, 1, 0, 2, 0, 3, 0, 4])


@pytest.mark.parametrize("adamw", [optax.adamw, optx.adamw])
def test_container_types(adamw):
    tx = adamw(0.1, weight_decay=0.1, mask=optx.wd_mask)
    params = flax.core.freeze({"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)})
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    params = optax.apply_updates(params, updates)
    assert (params["kernel"].item(), params["bias"].item()) == pytest.approx((0.99, 1))

    ones = nnx.initializers.ones
    model = nnx.Linear(1, 1, kernel_init=ones, bias_init=ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, optax.tree.zeros_like(nnx.state(model, nnx.Param)))
    assert (model.kernel[...].item(), model.bias[...].item()) == pytest.approx((0.99, 1))


def test_frozen_stays_and_is_outside_the_norm():
    groups = [Group(Frozen(), where=optx.Name("a"), weight_decay=1), Group(AdamW())]
    recipe = Recipe(groups, schedules.constant(0.1), clip_norm=1)
    twins = Twins({"a": "bare", "b": "bare"}, {"a": np.ones(1), "b": np.ones(1)})
    params, tx, model = twins.tree("float32"), optx.build(recipe), twins.model()
    updates, state = tx.update(params, tx.init(params), params)
    assert (updates["a"].item(), state.grad_norm.item()) == (0, 1)
    assert len(jax.tree.leaves((state.mu, state.nu))) == 2
    optimizer, _ = optx_torch.build(recipe, model)
    (model.a + model.b).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert (model.a.item(), optimizer.grad_norm.item(), model.a.grad) == (1, 1, None)
    assert model.a not in optimizer.state


def test_explain_warns_of_norms_that_name_rules_miss():
    twins = Twins.random({f"{name}.weight": ("norm", (4,)) for name in ("ln_f", "norm1", "q_norm")})
    recipe = Recipe(
        [Group(AdamW(), weight_decay=0.1)], schedules.constant(1), decay=~optx.Name(r"_norm\.")
    )
    for plan in (
        optx.explain(recipe, twins.tree("float32")),
        optx_torch.explain(recipe, twins.model()),
    ):
        assert plan.warnings == ("norm weights decay: ln_f.weight, norm1.weight",)


def test_rank_is_not_role():
    params = {
        "embed": {"embedding": jnp.ones((8, 4))},
        "blocks": {"dense": {"kernel": jnp.ones((3, 4, 4))}, "norm": {"scale": jnp.ones((3, 4))}},
    }
    recipe = optx.presets.tinyworlds(learning_rate=1, n_updates=9, optimizer="muon")
    plan = optx.explain(recipe, params, layout=optx.Layout(stacked={"blocks": 0}))
    assert isinstance(plan["embed.weight"].algorithm, AdamW)
    for layer in range(3):
        dense, norm = plan[f"blocks.{layer}.dense.weight"], plan[f"blocks.{layer}.norm.weight"]
        assert (type(dense.algorithm), dense.shape) == (Muon, (4, 4))
        assert (type(norm.algorithm), norm.weight_decay) == (AdamW, 0)


@pytest.mark.parametrize(("kind", "shape"), [("linear", (64, 16)), ("conv", (36, 1, 3, 3))])
def test_muons_factor_and_orientation(kind, shape):
    twins = Twins.random({"layer.weight": (kind, shape)})
    gradients = twins.gradients(1)
    u, sigma, vt = np.linalg.svd(
        gradients[0]["layer.weight"].reshape(shape[0], -1).astype(float), False
    )
    sigma /= np.linalg.norm(sigma)
    for _ in range(5):
        sigma = 3.4445 * sigma - 4.775 * sigma**3 + 2.0315 * sigma**5
    expected = twins.values["layer.weight"] - 2 * ((u * sigma) @ vt).reshape(shape)
    for run in (twins.run_jax, twins.run_torch):
        got = run(Recipe([Group(Muon())], schedules.constant(1)), gradients)
        np.testing.assert_allclose(got["layer.weight"], expected, atol=1e-12)


def test_muons_companion_is_plain_adamw():
    tx, params = optx.muon(0.1, weight_decay=0), {"gain": jnp.ones(1)}
    assert tx.update(params, tx.init(params), params)[0]["gain"].item() == pytest.approx(-0.1)


def test_hyperparameters_stay_out_of_bfloat16():
    assert after(AdamW(), p=1, grads=[1], lr=0.1, dtype="bfloat16") == both(0.8984375)
    many = after(AdamW(), p=1, grads=[1] * 100, lr=1e-3, dtype="bfloat16", kahan=True)
    assert many == both(0.8984375)
