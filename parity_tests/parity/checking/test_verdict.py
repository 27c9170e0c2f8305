"""The check's verdict on set-ups as people write them."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import optx
import optx_torch
from optx.parity import check
from parity_tests.support import ports
from parity_tests.support.ports import (
    LR,
    WD,
    adamw,
    scheduled,
    torch_adamw,
    torch_muon,
    with_settings,
)
from parity_tests.support.reports import PAIR
from parity_tests.support.timm_schedulers import timm_schedulers
from parity_tests.support.twins import SMALL, Twins, recipe_for

LAYERS = Twins.random({f"layers.{i}.weight": ("linear", (5, 4)) for i in range(4)})


def run(make, tx, twins=SMALL, **options):
    options = {"total_steps": 16, **options}
    return check(twins.model("float32"), make, twins.tree("float32"), tx, **options)


def causes(report):
    return sorted(finding.cause for finding in report.findings)


def said(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    ("late", "named"),
    [
        ({"weight_decay": 0.0}, ("weight_decay", 0.0, WD)),
        ({"betas": (0.9, 0.95)}, ("betas", 0.95, 0.999)),
    ],
    ids=["decay", "b2"],
)
def test_a_setting_that_changes_in_mid_run(late, named):
    make = with_settings(lambda step: late if step >= 300 else {})
    report = run(make, adamw(), PAIR, total_steps=340)
    assert (report.verdict, report.first_step, report.steps) == ("different", 300, 340)
    (finding,) = report.findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == named
    assert "differ from step 300" in said(report)
    assert run(make, adamw(), PAIR, total_steps=300).verdict == "same"


def muon_momentum(length):
    def at(step):
        return 0.85 + 0.1 * jnp.minimum(step / length, 1)

    def average(beta):
        return optax.chain(optax.ema(beta, debias=False), ports.orthogonal(momentum=0.0))

    return ports.muon(optax.inject_hyperparams(average)(at))


@pytest.mark.slow
def test_muons_momentum_warms_up_over_another_length():
    make = with_settings(lambda step: {"momentum": 0.85 + 0.1 * min(step / 300, 1)}, torch_muon())
    assert run(make, muon_momentum(300), total_steps=340).verdict == "same"
    report = run(make, muon_momentum(500), total_steps=520)
    assert (report.verdict, report.first_step) == ("different", 1)
    (finding,) = report.findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == ("betas", 0.850333, 0.8502)
    assert "widest at step 300: 0.95 against 0.91" in finding.message
    assert "momentum=optx.schedules.linear(start=0.85, end=0.95, total_steps=300)" in finding.fix


class Clock(NamedTuple):
    step: Any


def decaying_after(start):
    def update(updates, state, params=None):
        factor = jnp.clip(1 - (state.step - start) / 500, 0.1, 1)
        return jax.tree.map(lambda u: u * factor, updates), Clock(state.step + 1)

    return optax.GradientTransformation(lambda _: Clock(jnp.zeros((), jnp.int32)), update)


@pytest.mark.slow
def test_a_counter_of_any_name():
    tx = optax.chain(ports.muon(), decaying_after(30))
    decays = with_settings(lambda t: {"lr": LR * np.clip(1 - (t - 30) / 500, 0.1, 1)}, torch_muon())
    assert run(decays, tx, total_steps=50).verdict == "same"
    report = run(torch_muon(), tx, total_steps=50)
    assert (report.first_step, causes(report)) == (31, ["learning_rate"])


class ScheduleFreeSgd(torch.optim.Optimizer):
    """It keeps the base and the averaged sequence, and works the parameters out from them."""

    def __init__(self, params, beta=0.9):
        super().__init__(params, {"lr": 0.1})
        self.beta, self.count = beta, 0
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"z": p.detach().clone(), "x": p.detach().clone()}

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p, state in self.state.items():
            state["z"] -= 0.1 * p.grad
            state["x"].lerp_(state["z"], 1 / self.count)
            p.copy_(state["z"].lerp(state["x"], self.beta))


@pytest.mark.slow
def test_state_that_starts_from_the_parameters():
    tx = optax.contrib.schedule_free_sgd(0.1, b1=0.9)
    assert run(lambda m: ScheduleFreeSgd(m.parameters()), tx, total_steps=200).verdict == "same"
    wrong = run(lambda m: ScheduleFreeSgd(m.parameters(), 0.8), tx, total_steps=200)
    assert (wrong.verdict, wrong.first_step) == ("different", 1)


def test_clipping_before_or_after_accumulation():
    clip, sgd = optax.clip_by_global_norm(1.0), optax.sgd(0.1)
    make = lambda model: SGD(model.parameters(), 0.1)  # noqa: E731
    after = run(make, optax.MultiSteps(optax.chain(clip, sgd), 4), torch_clip_norm=1.0)
    assert after.verdict == "same"
    assert "4 micro-batches" in said(after)
    before = run(make, optax.chain(clip, optax.MultiSteps(sgd, 4)), torch_clip_norm=1.0)
    assert causes(before) == ["clipping"]
    assert "each micro-batch" in said(before)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(2, 4), (4, 2), (1, 2), (2, 3)])
def test_an_accumulation_that_changes_its_length_gets_no_verdict(lengths):
    tx = optax.MultiSteps(adamw(), lambda step: jnp.where(step < 30, *lengths))
    report = run(torch_adamw, tx, total_steps=100)
    assert (report.verdict, report.ok, report.findings) == ("inconclusive", False, [])
    assert "From step 30 on" in report.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"b2": 0.99}, ["betas"]), ({"learning_rate": 1.02 * LR}, ["learning_rate"]), ({}, [])],
)
def test_a_bfloat16_moment_hides_nothing(changes, expected):
    report = run(torch_adamw, adamw(mu_dtype=jnp.bfloat16, **changes), total_steps=100)
    assert (causes(report), report.ok) == (expected, not expected)
    assert "16 bits" in " ".join(report.notes)


def newton_schulz_in_bfloat16(a):
    def one(u, _):
        x = (u if u.shape[0] <= u.shape[1] else u.T).astype(jnp.bfloat16)
        x /= jnp.linalg.norm(x) + 1e-7

        def iterate(_, x):
            gram = x @ x.T
            return a * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x

        x = jax.lax.fori_loop(0, 5, iterate, x)
        return (x if u.shape[0] <= u.shape[1] else x.T).astype(u.dtype)

    return optax.chain(optax.trace(0.95, True), optax.stateless_with_tree_map(one))


@pytest.mark.slow
def test_constants_that_tracing_rounds_to_bfloat16():
    make = torch_muon(nesterov=True)
    assert (
        run(make, ports.muon(newton_schulz_in_bfloat16(3.4445)), total_steps=50).verdict == "same"
    )
    slower = ports.muon(newton_schulz_in_bfloat16(3.4445), rate=0.98 * LR)
    assert causes(run(make, slower)) == ["learning_rate"]
    assert run(make, ports.muon(newton_schulz_in_bfloat16(3.42))).verdict == "different"


@pytest.mark.slow
def test_rounding_that_cannot_be_taken_out_gets_no_verdict():
    untraceable = adamw(lambda step: LR if step >= 0 else 0, mu_dtype=jnp.bfloat16)
    report = run(torch_adamw, untraceable)
    assert report.verdict == "inconclusive"
    assert "float32 in place of" in report.reason
    untraceable = adamw(lambda step: 2 * LR if step >= 0 else 0, mu_dtype=jnp.bfloat16)
    assert run(torch_adamw, untraceable).verdict == "different"


def warm_up_from(start):
    return scheduled(lambda o: lr_scheduler.LinearLR(o, start, total_iters=1000))


@pytest.mark.slow
@pytest.mark.parametrize(("start", "total_steps"), [(1e-10, None), (1e-8, None), (1e-8, 1100)])
def test_a_warm_up_from_next_to_nothing(start, total_steps):
    report = run(
        warm_up_from(start),
        adamw(optax.linear_schedule(0, LR, 1000)),
        PAIR,
        total_steps=total_steps,
    )
    assert report.verdict == ("same" if total_steps else "inconclusive")
    assert "negligible" in " ".join(report.notes)
    assert max(report.to_dict()["errors"].values()) <= 1e-6


def test_a_warm_up_of_unknown_length_hides_no_usual_fault():
    tx = adamw(optax.linear_schedule(0, LR, 1000), weight_decay=0.9 * WD)
    assert causes(run(warm_up_from(1e-10), tx, PAIR, total_steps=None)) == ["weight_decay"]


@pytest.mark.slow
def test_what_is_negligible_hides_no_fault_and_takes_no_blame():
    rate = optax.linear_schedule(0, LR, 1000)
    assert causes(run(warm_up_from(1e-4), adamw(rate), total_steps=1500)) == ["learning_rate"]
    assert causes(run(warm_up_from(1e-10), adamw(rate, b2=0.99), total_steps=1500)) == ["betas"]
    late = adamw(lambda step: rate(step) * jnp.where(step < 1200, 1, 1.001))
    assert run(warm_up_from(1e-8), late, total_steps=1500).first_step == 1200


class NeedsEveryGradient(AdamW):
    def step(self):
        assert all(p.grad is not None for group in self.param_groups for p in group["params"])
        super().step()


def timm_decay(**options):
    return scheduled(lambda o: timm_schedulers().StepLRScheduler(o, 1, 0.99, **options))


DECAYING = optax.exponential_decay(LR, 1, 0.99)


def exponential(make):
    return scheduled(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.99), make)


def on_a_gpu(model):
    rate = torch.tensor(LR, device="cuda", dtype=torch.float32)
    return AdamW(ports.groups(model), rate, capturable=True)


def as_a_dict(model):
    return dict(zip(("optimizer", "scheduler"), exponential(torch_adamw)(model), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        exponential(lambda model: NeedsEveryGradient(ports.groups(model), LR)),
        exponential(lambda model: AdamW(ports.groups(model), LR, capturable=True)),
        exponential(on_a_gpu),
        timm_decay(t_in_epochs=False),
        timm_decay(t_in_epochs=True),
        with_settings(lambda step: {"lr": LR * 0.99**step}),
        as_a_dict,
    ],
    ids=["every gradient", "capturable", "cuda", "timm", "timm epochs", "function", "dict"],
)
def test_set_ups_as_people_write_them(make):
    assert run(make, adamw(DECAYING), LAYERS, total_steps=60).verdict == "same"
    wrong = adamw(lambda step: DECAYING(jnp.minimum(step, 40)))
    report = run(make, wrong, LAYERS, total_steps=60)
    assert (causes(report), report.first_step) == (["learning_rate"], 41)


def test_a_model_that_holds_a_computed_tensor_and_another_default_device():
    model, params = SMALL.model("float32"), SMALL.tree("float32")
    model.up.cached = [model.up.weight * 2]
    with torch.device("meta"):
        assert check(model, torch_adamw, params, adamw(), total_steps=30).verdict == "same"
        assert torch.ones(1).is_meta
    torch.set_default_device("meta")
    try:
        assert check(model, torch_adamw, params, adamw(eps=1e-6)).verdict == "different"
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_that_is_in_force(axis):
    mesh = jax.make_mesh((2,), ("data",), (axis,), devices=jax.devices("cpu")[:2])
    recipe = recipe_for(optx.Muon())
    with jax.set_mesh(mesh):
        report = run(
            lambda m: optx_torch.build(recipe, m), optx.build(recipe), PAIR, total_steps=20
        )
    assert report.verdict == "same"


def test_complex_parameters_are_refused():
    model = torch.nn.ParameterDict({"w": torch.ones(2, dtype=torch.complex64)})
    with pytest.raises(optx.OptxError, match=r"complex parameters, such as w\."):
        check(
            model, lambda m: Adam(m.parameters()), {"w": jnp.ones(2, "complex64")}, optax.adam(1e-3)
        )


def test_a_buffer_that_is_a_leaf_in_flax():
    model, params = SMALL.model("float32"), SMALL.tree("float32")
    model.register_buffer("positions", torch.rand(7, 6), persistent=False)
    params["table"] = jnp.asarray(model.positions)
    moves = check(model, torch_adamw, params, adamw())
    assert [(f.parameters, f.torch_value) for f in moves.findings] == [(("positions",), "frozen")]
    tx = optax.partition(
        {True: optax.set_to_zero(), False: adamw()}, {key: key == "table" for key in params}
    )
    shapes = jax.eval_shape(lambda: params)
    assert check(model, torch_adamw, shapes, tx, total_steps=40).verdict == "same"


def meddling(action):
    def make(model):
        optimizer = torch_adamw(model)
        return (
            optimizer,
            lambda step: (
                action(model.layers.get_submodule("2").weight, optimizer) if step == 70 else None
            ),
        )

    return make


def into_its_own_group(p, optimizer):
    group = optimizer.param_groups[0]
    group["params"] = [other for other in group["params"] if other is not p]
    optimizer.add_param_group({"params": [p], "lr": LR / 2, "weight_decay": WD})


@pytest.mark.slow
@pytest.mark.parametrize(
    "action",
    [
        lambda p, optimizer: p.requires_grad_(False),
        lambda p, optimizer: p.data.mul_(0.5),
        lambda p, optimizer: optimizer.state.pop(p),
        lambda p, optimizer: optimizer.state[p]["exp_avg"].zero_(),
        into_its_own_group,
    ],
    ids=["frozen", "shrunk", "state dropped", "momentum reset", "regrouped"],
)
def test_no_tensor_stands_for_one_that_torch_treats_differently_later(action):
    report = run(meddling(action), adamw(), LAYERS, total_steps=100)
    assert [(f.parameters, f.step) for f in report.findings] == [(("layers.2.weight",), 70)]


def test_no_tensor_stands_for_one_that_jax_treats_differently_later():
    def is_third(params):
        return jax.tree.map_with_path(lambda path, _: path[1].key == "2", params)

    tx = optax.chain(adamw(), optax.masked(decaying_after(70), is_third))
    report = run(torch_adamw, tx, LAYERS, total_steps=100)
    assert [(f.parameters, f.step) for f in report.findings] == [(("layers.2.weight",), 71)]


def test_our_own_clipping_counts_the_tensors_that_others_stand_for():
    recipe = recipe_for(optx.AdamW(eps=1e-2), steps=100)
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw(recipe.schedule, eps=1e-2))
    assert run(lambda m: optx_torch.build(recipe, m), tx, LAYERS, total_steps=100).verdict == "same"


def test_a_run_that_starts_late():
    make = scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda step: float(step >= 50)))
    assert run(make, adamw(lambda step: LR * (step >= 50)), total_steps=80).verdict == "same"
    assert run(make, adamw(lambda step: LR * (step >= 51)), total_steps=80).first_step == 50


def test_runs_that_both_turn_to_nan_prove_nothing():
    make = with_settings(lambda step: {"lr": LR if step < 30 else np.nan})
    report = run(make, adamw(lambda step: jnp.where(step < 30, LR, jnp.nan)), total_steps=50)
    assert report.verdict == "inconclusive"
    assert "from step 30" in report.reason
    report = run(make, adamw(), total_steps=50)
    assert (report.verdict, report.first_step) == ("different", 30)
    json.dumps(report.to_dict(), allow_nan=False)


class FailsLater(AdamW):
    def step(self):
        super().step()
        if next(iter(self.state.values()))["step"] == 38:
            raise KeyError("gone")


def failing_callback(step):
    def rate(step):
        return np.float32([LR] * 37)[int(step)]

    return jax.pure_callback(rate, jax.ShapeDtypeStruct((), "float32"), step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "tx", "message"),
    [
        (
            lambda m: FailsLater(m.parameters()),
            adamw(),
            r"torch optimizer raised KeyError at step 37 \(test_verdict.py, line",
        ),
        (
            with_settings(lambda t: {"lr": [LR, LR][t // 20]}),
            adamw(),
            "torch scheduler raised IndexError at step 40",
        ),
        (
            lambda m: AdamW(m.parameters(), -1),
            adamw(),
            "make_optimizer raised ValueError before step 0",
        ),
        (
            torch_adamw,
            adamw(lambda t: [LR, LR][int(t) // 20]),
            "in JAX raised IndexError at step 40",
        ),
        (torch_adamw, adamw(failing_callback), r"in JAX raised \w+ at step 37"),
        (torch_adamw, optax.contrib.reduce_on_plateau(), "in JAX raised TypeError at step 0"),
        (torch_adamw, adamw(mask={"wrong": True}), "init in JAX raised ValueError before step 0"),
    ],
)
def test_what_the_users_code_raises_comes_back_with_the_side_and_the_step(make, tx, message):
    with pytest.raises(optx.OptxError, match=message) as caught:
        run(make, tx, total_steps=50)
    assert caught.value.__cause__ is not None


def test_progress_is_reported_throughout_and_the_headline_says_how_much_was_compared():
    calls = []
    report = run(torch_adamw, adamw(), PAIR, total_steps=1200, progress=lambda *x: calls.append(x))
    assert str(report).splitlines()[0].endswith("2 tensors over 1,200 steps")
    shares = [share for stage, share in calls if "1,200 steps" in stage]
    assert len(shares) > 4
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_the_progress_of_finding_causes_goes_to_the_same_function():
    stages = []
    report = run(torch_adamw, adamw(2 * LR), PAIR, progress=lambda stage, _: stages.append(stage))
    assert "finding causes" not in stages
    assert causes(report) == ["learning_rate"]
    assert "finding causes" in stages


def layers(count):
    return Twins.random({f"layers.{i}.weight": ("linear", (3, 2)) for i in range(count)})


def test_many_tensors_that_are_alike_still_show_a_fault_in_one_and_a_mix_up_of_two():
    def swap(updates, _):
        own = updates["layers"]
        return {"layers": own | {"17": own["18"], "18": own["17"]}}

    def is_the_last(params):
        return jax.tree.map_with_path(lambda path, _: path[1].key == "19", params)

    tx, options = optax.chain(ports.clip(1.0), adamw()), {"torch_clip_norm": 1.0}
    assert run(torch_adamw, tx, layers(20), **options).verdict == "same"
    swapped = optax.chain(optax.stateless(swap), tx)
    assert run(torch_adamw, swapped, layers(20), **options).verdict == "different"
    slower = optax.chain(tx, optax.masked(optax.scale(0.5), is_the_last))
    (finding,) = run(torch_adamw, slower, layers(20), **options).findings
    assert (finding.cause, finding.parameters) == ("learning_rate", ("layers.19.weight",))


@pytest.mark.slow
def test_a_long_run_of_our_own_optimizer():
    """It runs on NumPy, with clipping, a late start, a scheduled momentum and a frozen tensor."""

    def recipe(start):
        momentum = optx.schedules.linear(0.5, 0.9, total_steps=100)
        groups = [
            optx.Group(optx.Frozen(), where=optx.Name("layers.0")),
            optx.Group(optx.Muon(momentum=momentum), where=optx.Name("layers.1"), start_step=start),
            optx.Group(optx.AdamW(eps=1e-3), weight_decay=0.1),
        ]
        rate = optx.schedules.warmup_cosine(0.01, total_steps=300, warmup_steps=10)
        return optx.Recipe(groups, rate, clip_norm=1.0)

    def first_step(start):
        def make(model):
            return optx_torch.build(recipe(250), model)

        report = run(make, optx.build(recipe(start)), LAYERS, total_steps=None)
        return report.verdict, report.first_step

    assert first_step(250) == ("same", None)
    assert first_step(251) == ("different", 250)
