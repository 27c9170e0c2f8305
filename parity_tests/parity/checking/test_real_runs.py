"""`same` must hold for the runs that people make: their dtypes, weights, hooks and length."""

import pickle

import jax
import jax.numpy as jnp
import optax
import optimi
import pytest
import torch
import transformers
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import optx
import optx_torch
from optx.parity import check
from parity_tests.support.timm_schedulers import timm_schedulers


def pair(torch_dtype="float32", jax_dtype=None, value=1.0, size=(6, 4), device="cpu"):
    """With `value=None`, the weights are torch's usual ones."""
    torch.manual_seed(0)
    model = nn.Linear(*size, device=device, dtype=getattr(torch, torch_dtype))
    for p in model.parameters() if value is not None else ():
        nn.init.constant_(p, value)
    shapes = {"kernel": size, "bias": size[1:]}
    dtype = jax_dtype or torch_dtype
    return model, {key: jax.ShapeDtypeStruct(shape, dtype) for key, shape in shapes.items()}


def run(twins, make, tx, **options):
    return check(twins[0], make, twins[1], tx, **{"total_steps": 500, **options})


def stock(model):
    return AdamW(model.parameters(), 1e-3, weight_decay=1e-4)


def compensated(model):
    return optimi.AdamW(model.parameters(), 1e-3, (0.9, 0.999), 1e-4, eps=1e-8)


ADAMW = optax.adamw(1e-3)
INJECTED = optax.inject_hyperparams(optax.adamw)(1e-3)
UNTRACEABLE = optax.adamw(lambda step: 1e-3 if step >= 0 else 0.0)


@pytest.mark.parametrize(
    ("twins", "make", "tx"),
    [
        (pair("bfloat16"), compensated, ADAMW),
        (pair("bfloat16", value=None), compensated, ADAMW),
        (pair("float32", "bfloat16"), stock, ADAMW),
        (pair("bfloat16"), stock, optx.adamw(1e-3, weight_decay=1e-4)),
        (pair("bfloat16"), stock, INJECTED),
        (pair("bfloat16", size=(4096, 8192), device="meta"), compensated, ADAMW),
    ],
    ids=["Kahan in torch", "usual weights", "two dtypes", "Kahan in JAX", "NaN", "large"],
)
def test_updates_that_one_side_loses_are_a_difference_in_precision(twins, make, tx):
    report = run(twins, make, tx)
    assert [finding.cause for finding in report.findings] == ["precision"], report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("twins", "make", "tx"),
    [
        (pair(), stock, optax.adamw(1e-3, mu_dtype=jnp.bfloat16)),
        (pair("bfloat16", value=None), stock, ADAMW),
        (pair("bfloat16"), compensated, optax.chain(ADAMW, optx.kahan())),
        (pair("bfloat16", value=None), compensated, optx.adamw(1e-3, weight_decay=1e-4)),
        (pair("float32", "bfloat16"), stock, optx.adamw(1e-3, weight_decay=1e-4)),
        (pair(), lambda model: SGD(model.parameters(), 1e-8), optax.sgd(1e-8)),
    ],
    ids=["moment", "neither", "a link", "ours", "float32 and Kahan", "below float32's spacing"],
)
def test_sides_that_round_alike_are_the_same(twins, make, tx):
    report = run(twins, make, tx)
    assert report.verdict == "same", report


@pytest.mark.slow
def test_a_chain_that_cannot_be_traced_runs_in_its_dtypes_too():
    report = run(pair("float32", "bfloat16"), stock, UNTRACEABLE, total_steps=30)
    assert [finding.cause for finding in report.findings] == ["precision"], report


def test_an_epsilon_that_follows_the_dtype():
    tx = optax.adafactor(0.01, min_dim_size_to_factor=2, eps=1e-37)

    def make(model):
        return torch.optim.Adafactor(model.parameters(), lr=0.01)

    (finding,) = run(pair(value=None), make, tx, total_steps=20).findings
    assert (finding.cause, finding.parameters) == ("precision", ("weight",))


def on_the_kernel(link):
    return optax.masked(link, {"kernel": True, "bias": False})


def scale_afterwards(p):
    p.grad.mul_(0.1)


@pytest.mark.parametrize(
    ("where", "size"), [("model", (6, 4)), ("set-up", (6, 4)), ("model", (1024, 2048))]
)
def test_gradients_pass_through_torchs_hooks_before_they_are_clipped(where, size):
    twins = pair(size=size)
    if where == "model":
        twins[0].weight.register_hook(lambda g: 0.1 * g)

    def make(model):
        if where == "set-up":
            model.weight.register_post_accumulate_grad_hook(scale_afterwards)
        return SGD(model.parameters(), 0.1)

    options = {"total_steps": 20, "torch_clip_norm": 1.0}
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    assert run(twins, make, tx, **options).verdict == "different"
    report = run(twins, make, optax.chain(on_the_kernel(optax.scale(0.1)), tx), **options)
    assert report.verdict == "same", report


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bound_that_only_the_real_weights_reach(sign):
    """Like CLIP's logit scale. It holds only close by, so that no made-up value meets it."""
    model = nn.ParameterDict({"w": torch.tensor(sign * 4.5)})

    def bounded(xp, p):
        return xp.where((sign * p > 4.6) & (sign * p < 4.7), sign * 4.6, p)

    def make(model):
        optimizer, p = AdamW(model.parameters(), 0.01, weight_decay=0), model["w"]
        optimizer.register_step_post_hook(lambda *_: setattr(p, "data", bounded(torch, p.data)))
        return optimizer

    twins, tx = (model, {"w": jnp.asarray(sign * 4.5)}), optax.adam(0.01)
    report = run(twins, make, tx, total_steps=40)
    assert report.verdict == "different"
    assert f"from {sign * 4.5} to {sign * 4.6} in torch" in report.findings[0].message
    link = optax.stateless_with_tree_map(lambda u, p: bounded(jnp, p + u) - p)
    assert run(twins, make, optax.chain(tx, link), total_steps=40).verdict == "same"


@pytest.mark.slow
@pytest.mark.parametrize("in_jax", [None, 3.0])
def test_a_clamp_on_the_weights_is_named(in_jax):
    def make(model):
        optimizer = stock(model)
        optimizer.register_step_post_hook(lambda *_: model.bias.data.clamp_(0, 4.6052))
        return optimizer

    link = optax.stateless_with_tree_map(lambda u, p: jnp.clip(p + u, 0, in_jax) - p)
    tx = optax.chain(ADAMW, optax.masked(link, {"kernel": False, "bias": bool(in_jax)}))
    (finding,) = run(pair(value=2.999), make, tx, total_steps=20).findings
    assert (finding.cause, finding.parameters) == ("clipping", ("bias",))
    wanted = "[0, 4.605]", "[0, 3]" if in_jax else "[-inf, inf]"
    assert (finding.torch_value, finding.jax_value) == wanted


def test_master_copies_are_refused_by_name():
    def make(model):
        return AdamW([p.detach().clone() for p in model.parameters()])

    with pytest.raises(optx.OptxError, match="float32 master copies"):
        run(pair("bfloat16"), make, ADAMW)


def scheduled(make_scheduler):
    return lambda model: (optimizer := stock(model), make_scheduler(optimizer))


@pytest.mark.parametrize("make", [stock, scheduled(lambda o: lr_scheduler.StepLR(o, 30))])
def test_a_run_of_unknown_length_is_never_the_same(make):
    report = run(pair(), make, ADAMW, total_steps=None)
    assert (report.verdict, report.steps) == ("inconclusive", 16)
    assert "pass total_steps" in report.reason
    assert run(pair(), make, optax.adamw(2e-3), total_steps=None).verdict == "different"


def test_a_warm_up_that_has_not_ended_shows_no_peak():
    make = scheduled(lambda o: transformers.get_constant_schedule_with_warmup(o, 100))
    tx = optax.adamw(optax.linear_schedule(0, 1e-3, 200))
    (finding,) = run(pair(), make, tx, total_steps=None).findings
    assert "another slope" in finding.message
    assert "Multiply" not in finding.fix


RECIPE = optx.Recipe([optx.Group(optx.AdamW())], optx.schedules.warmup_linear(1e-3, total_steps=25))


def warm_up_and_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 20)]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    ("make", "tx"),
    [
        (lambda model: optx_torch.build(RECIPE, model)[0], ADAMW),
        (stock, optax.MultiSteps(optax.chain(optax.identity(), optx.build(RECIPE)), 2)),
        (scheduled(lambda o: lr_scheduler.OneCycleLR(o, 1e-3, total_steps=25)), ADAMW),
        (scheduled(warm_up_and_cosine), ADAMW),
        (scheduled(lambda o: transformers.get_cosine_schedule_with_warmup(o, 5, 25)), ADAMW),
        (scheduled(lambda o: transformers.get_wsd_schedule(o, 5, 8, 25)), ADAMW),
        (scheduled(lambda o: timm_schedulers().CosineLRScheduler(o, 25, t_in_epochs=False)), ADAMW),
    ],
    ids=["torch recipe", "JAX recipe", "one cycle", "sequence", "transformers", "WSD", "timm"],
)
def test_the_length_is_taken_from_whatever_states_it(make, tx):
    assert run(pair(), make, tx, total_steps=None).steps == 25


WARM_UP = optx.schedules.linear(0.0, 1e-3, total_steps=20)
DECAYING = optx.adamw(RECIPE.schedule, weight_decay=0.0)


def late_drop(step):
    return jnp.where(step < 80, 1.0, 0.1)


@pytest.mark.parametrize(
    ("rate", "tx"),
    [
        (WARM_UP, optx.adamw(WARM_UP, weight_decay=0.0)),
        (
            WARM_UP,
            optx.adamw(
                optx.schedules.join([WARM_UP, optx.schedules.constant(1e-3)]), weight_decay=0.0
            ),
        ),
        (RECIPE.schedule, optax.chain(DECAYING, optax.scale_by_schedule(late_drop))),
        (RECIPE.schedule, optx.adamw(RECIPE.schedule, weight_decay=lambda n: 1.0 - late_drop(n))),
        (
            RECIPE.schedule,
            optax.partition(
                {"kernel": DECAYING, "bias": optax.adam(RECIPE.schedule)},
                {"kernel": "kernel", "bias": "bias"},
            ),
        ),
    ],
    ids=["a warm-up", "a warm-up and a constant", "another link", "another setting", "a part"],
)
def test_a_schedule_that_may_be_shorter_than_the_run_gives_it_no_length(rate, tx):
    def make(model):
        optimizer = AdamW(model.parameters(), 1.0, weight_decay=0.0)
        return optimizer, lr_scheduler.LambdaLR(optimizer, rate)

    report = run(pair(), make, tx, total_steps=None)
    assert (report.verdict, report.steps) == ("inconclusive", 16)


def test_the_longest_of_the_stated_lengths_is_compared():
    decay = optx.schedules.step_decay(0.1, total_steps=40, every=30)
    make = scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 20))
    tx = optx.adamw(RECIPE.schedule, weight_decay=decay)
    assert run(pair(), make, tx, total_steps=None).steps == 40


def test_the_report_says_what_it_did_not_exercise():
    def update(updates, state, params=None, *, loss=None):
        return updates if loss is None else jax.tree.map(jnp.zeros_like, updates), state

    link = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    report = run(pair(), stock, optax.chain(link, optax.apply_if_finite(ADAMW, 5)), total_steps=20)
    assert report.verdict == "same"
    assert all(word in report.notes[-1] for word in ("NaN", "apply_if_finite", "loss="))


def test_causes_are_looked_for_when_they_are_read_and_never_in_another_set_up():
    calls, rate = [], 2e-3

    def make(model):
        calls.append(model)
        return AdamW(model.parameters(), rate, weight_decay=1e-4)

    early, late = (run(pair(), make, ADAMW, total_steps=20) for _ in range(2))
    made = len(calls)
    assert (early.verdict, early.first_step, len(calls)) == ("different", 0, made)
    (finding,) = pickle.loads(pickle.dumps(early)).findings
    assert (finding.cause, finding.torch_value) == ("learning_rate", 2e-3)
    rate = 5e-3
    assert [finding.cause for finding in late.findings] == ["unexplained"]


def test_the_rounding_of_bfloat16_state_is_taken_out_where_the_state_cannot_be_widened():
    own = optx.adamw(1e-3, weight_decay=1e-4, state_dtype="bfloat16")

    def update(grads, state, params):
        assert state.mu["bias"].dtype == jnp.bfloat16
        return own.update(grads, state, params)

    tx = optax.GradientTransformation(own.init, update)
    assert run(pair(), stock, tx, total_steps=20).verdict == "same"


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [optx.StableAdamW(), optx.Lamb()], ids=str)
def test_our_own_means_are_proved_on_proxy_shapes(algorithm):
    recipe = optx.Recipe([optx.Group(algorithm)], optx.schedules.constant(1e-3), clip_norm=1.0)
    twins = pair(size=(4096, 8192), device="meta")
    report = run(twins, lambda m: optx_torch.build(recipe, m), optx.build(recipe), total_steps=20)
    assert report.verdict == "same", report
