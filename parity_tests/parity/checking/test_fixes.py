"""Every fix that the check suggests, applied as it is written, makes the two sides the same."""

import math
import re

import jax.numpy as jnp
import numpy as np
import optax
import optimi
import pytest
import torch
import transformers
from torch.optim import SGD, Adagrad, AdamW, NAdam, RMSprop, lr_scheduler

import optx
import optx_torch
from parity_tests.support import ports
from parity_tests.support.drawn_ports import newton_schulz
from parity_tests.support.ports import (
    LR,
    WD,
    adamw,
    chain,
    clip,
    cosine,
    mask,
    port,
    torch_adamw,
    with_settings,
)
from parity_tests.support.reports import PAIR, keywords, run
from parity_tests.support.timm_schedulers import timm_schedulers

DECAY = r"Put optax\.add_decayed_weights\((\S+)\)"
INJECTED = r"Pass (.*)[;,] (?:Optax's own functions take it )?through optax\.inject_hyperparams"


def passing(function):
    """For the advice to pass some keywords."""
    return r"^Pass (.*?)(?:, at every step)?\.(?: |$)", lambda text: function(**keywords(text))


def injected(text):
    function = optax.inject_hyperparams(optax.adamw, "mask")
    return function(LR, **{"weight_decay": WD, "mask": mask, **keywords(text)})


def our_muon(**settings):
    return optx.muon(LR, **{"weight_decay": WD, "mask": mask, "nesterov": False, **settings})


def ours_in_torch(algorithm, **options):
    groups = [optx.Group(algorithm, weight_decay=WD, **options), optx.Group(optx.AdamW())]
    recipe = optx.Recipe(groups, optx.schedules.constant(LR), decay=optx.Ndim(min=2))
    return lambda model: optx_torch.build(recipe, model)


def rates(function, make=torch_adamw):
    return with_settings(lambda step: {"lr": function(step)}, make)


def decayed(*rest, by=WD):
    return chain(optax.scale_by_adam(), optax.add_decayed_weights(float(by), mask), *rest)


def without_decay(make, **settings):
    return lambda model: make(model.parameters(), LR, **settings)


def trained_bias(tx):
    return optax.partition({True: tx, False: adamw()}, mask)


# Each has the advice as a regular expression, and the chain that follows it.
CATALOGUE = {
    "the two default decays": passing(lambda **own: optax.adamw(LR, **own)),
    "no decay": (
        DECAY + " before the learning rate",
        lambda x: chain(
            optax.scale_by_adam(), optax.add_decayed_weights(float(x)), optax.scale(-1e-3)
        ),
    ),
    "L2 in torch": (
        DECAY + " before the moments",
        lambda x: chain(optax.add_decayed_weights(float(x), mask), optax.adam(LR)),
    ),
    "decay outside the schedule": (
        DECAY + " before the learning rate",
        lambda x: decayed(optax.scale_by_learning_rate(cosine(4, 50)), by=x),
    ),
    "decay by the schedule": passing(adamw),
    "decay after the step": ("as it was before the step, as AdamW does", adamw),
    "no mask": ("Pass a mask that is False there", lambda: adamw(mask=mask)),
    "epsilon's value": passing(adamw),
    "epsilon inside the root": passing(adamw),
    "b2": passing(adamw),
    "Nesterov": passing(adamw),
    "SGD's momentum": passing(lambda **own: optax.sgd(LR, **own)),
    "no bias correction": ("as optax.scale_by_adam does", lambda: decayed(optax.scale(-LR))),
    "AMSGrad": ("Use the same update rule on both sides", lambda: {"make": torch_adamw}),
    "StableAdamW as AdamW": (
        r"Use optx\.(\w+)\.",
        lambda name: getattr(optx, name)(LR, weight_decay=WD, b2=0.999, eps=1e-8, mask=mask),
    ),
    "clipping inside a partition": (
        r"Put optx\.clip_grad_norm\((\S+)\) first",
        lambda x: chain(optx.clip_grad_norm(float(x)), adamw()),
    ),
    "clipping in JAX only": ("Remove the clipping", adamw),
    "frozen gradients in the norm": (
        "Zero the frozen parameters' gradients before clipping",
        lambda: chain(
            optax.masked(optax.set_to_zero(), ports.is_embedding), clip(1.0), ports.frozen(adamw())
        ),
    ),
    "a frozen parameter moves": ("set_to_zero in a partition", lambda: ports.frozen(adamw())),
    "an unknown algorithm's rate": passing(optax.adamax),
    "a cosine over N - 1": passing(adamw),
    "Muon's factor": (r"Use optx\.muon\((.*)\)", lambda text: our_muon(**keywords(text))),
    "Muon's routing": (r"optx\.muon\(where=", lambda: our_muon(where=optx.Key("kernel"))),
    "Muon's iterations": passing(ports.muon),
    "fused against split QKV": (r"optx\.muon\(layout=", lambda: our_muon(layout=ports.QKV)),
}


class RawEpsilon(torch.optim.Optimizer):
    """Adam as the paper's quicker form has it, with ε beside the uncorrected moment."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.t = 0

    @torch.no_grad()
    def step(self):
        self.t += 1
        for p in self.param_groups[0]["params"]:
            m, v = self.state[p].get("moments", (0, 0))
            m, v = self.state[p]["moments"] = 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
            p -= LR * (1 - 0.999**self.t) ** 0.5 / (1 - 0.9**self.t) * m / (v.sqrt() + 1e-6)


def raw_epsilon(grads, state, params):
    eps = 1e-8 / (1 - 0.999 ** (state[0].count + 1)) ** 0.5
    return optax.adam(LR, eps=eps).update(grads, state, params)


def frozen_from_step_20(model):
    return torch_adamw(model), lambda step: model.up.weight.requires_grad_(step < 20)


class UnscaledMuon(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            total = self.state[p]["sum"] = 0.95 * self.state[p].get("sum", 0) + p.grad
            p -= LR * (newton_schulz(total) + WD * p)


def muon_without_a_factor(model):
    return [UnscaledMuon([model.up.weight], {"lr": LR}), AdamW([model.up.bias], LR, weight_decay=0)]


def reset_at_step_20(model):
    optimizer = torch_adamw(model)
    return (
        optimizer,
        lambda step: step == 20 and optimizer.state[model.up.weight]["exp_avg"].zero_(),
    )


def doubled_from_step_20():
    return optax.scale_by_schedule(lambda step: jnp.where(step < 20, 1.0, 2.0))


def falling(step):
    return jnp.where(step < 20, 0.05, 0.01)


def uneven(step):
    return LR / (1 + step % 7)


def lion(b2):
    return optax.lion(LR, b2=b2, weight_decay=WD, mask=mask)


def small(make, tx, causes, advice, mend, **options):
    return port(make, tx, causes, PAIR, **options), advice, mend


OTHERS = {
    "a decay that stops": small(
        with_settings(lambda step: {"weight_decay": WD * (step < 30)}),
        adamw(),
        "weight_decay",
        INJECTED,
        injected,
        total_steps=50,
    ),
    "a b2 that changes in JAX alone": small(
        torch_adamw,
        optax.inject_hyperparams(optax.adamw, "mask")(
            LR, b2=lambda step: jnp.where(step == 30, 0.95, 0.999), weight_decay=WD, mask=mask
        ),
        "betas",
        *passing(adamw),
        total_steps=50,
        says="At step 30, 2 tensors use b2=0.999 in torch and 0.95 in JAX",
    ),
    "the rate inside the velocity": small(
        rates(lambda step: 0.05 if step < 20 else 0.01, without_decay(SGD, momentum=0.8)),
        chain(optax.scale_by_learning_rate(falling), optax.trace(0.8)),
        "algorithm",
        "Put optax.trace before the learning rate",
        lambda: chain(optax.trace(0.8), optax.scale_by_learning_rate(falling)),
        total_steps=30,
        says="outside the velocity of 2 tensors in torch, and inside it in JAX",
    ),
    "torch's NAdam": small(
        lambda m: NAdam(ports.groups(m), LR, decoupled_weight_decay=True),
        adamw(nesterov=True),
        "nesterov",
        r"In torch, build (optx.*\))",
        lambda text: {"make": ours_in_torch(eval(text))},
    ),
    "AlgoPerf's NAdamW in torch": small(
        ours_in_torch(optx.AlgoPerfNAdamW()),
        adamw(nesterov=True),
        "nesterov",
        r"Use (\S+) in place of optax.scale_by_adam",
        lambda text: ports.around(eval(text)),
    ),
    "AlgoPerf's NAdamW in JAX": small(
        torch_adamw,
        ports.around(optx.scale_by(optx.AlgoPerfNAdamW())),
        "nesterov",
        r"Use optax.adamw with (.*)\.",
        lambda text: adamw(**keywords(text)),
    ),
    "Lion's b2": small(
        lambda m: optimi.Lion(ports.groups(m), LR, (0.9, 0.97)),
        lion(0.99),
        "betas",
        *passing(lion),
        says="b2=0.97 in torch and 0.99 in JAX",
    ),
    "RMSprop's epsilon inside the root": small(
        without_decay(RMSprop),
        optax.rmsprop(LR, 0.99),
        "epsilon",
        *passing(lambda **own: optax.rmsprop(LR, 0.99, **own)),
    ),
    "Adagrad's first sum": small(
        without_decay(Adagrad, initial_accumulator_value=0.01, eps=0),
        optax.adagrad(LR),
        "epsilon",
        *passing(lambda **own: optax.adagrad(LR, **own)),
    ),
    "Adagrad's epsilon": small(
        without_decay(Adagrad),
        optax.adagrad(LR),
        "epsilon",
        r"In torch, pass (.*)\.",
        lambda text: {"make": without_decay(Adagrad, **keywords(text))},
    ),
    "epsilon before the bias correction": small(
        without_decay(RawEpsilon),
        optax.adam(LR, eps=1e-6),
        "epsilon",
        INJECTED,
        lambda text: optax.inject_hyperparams(optax.adam)(LR, **keywords(text)),
    ),
    "epsilon before the bias correction in JAX": small(
        without_decay(torch.optim.Adam),
        optax.GradientTransformation(optax.adam(LR).init, raw_epsilon),
        "epsilon",
        "optax.scale_by_adam adds it after",
        lambda: chain(optax.scale_by_adam(), optax.scale(-LR)),
    ),
    "a b1 that changes in a run of unknown length": small(
        with_settings(lambda step: {"betas": (0.9 if step < 8 else 0.8, 0.999)}),
        adamw(),
        "betas",
        "Pass torch's schedule of b1",
        lambda: {"tx": injected("b1=lambda step: 0.9 - 0.1 * (step >= 8)"), "total_steps": 16},
        total_steps=None,
    ),
    "Muon without a factor": small(
        muon_without_a_factor,
        ports.muon(),
        "muon_scale",
        r"Scale Muon's update by (\S+)\.",
        lambda x: ports.muon(factor=lambda i, o: float(x)),
    ),
    "a warm-up from a millionth": small(
        ports.scheduled(lambda o: lr_scheduler.LinearLR(o, 1e-6, total_iters=100)),
        adamw(optax.linear_schedule(0, LR, 100)),
        "learning_rate",
        *passing(adamw),
        total_steps=120,
    ),
    "a curve without a name": small(
        rates(uneven),
        adamw(),
        "learning_rate",
        "optx.schedules.from_values",
        lambda: adamw(optx.schedules.from_values(list(map(uneven, range(24))))),
        total_steps=24,
    ),
    "a multiple of a curve without a name": small(
        rates(uneven),
        adamw(lambda step: 2 * uneven(step)),
        "learning_rate",
        r"Multiply it by (\S+)\.",
        lambda x: adamw(lambda step: 2 * uneven(step) * float(x)),
        total_steps=24,
    ),
    "a shift of a curve without a name": small(
        rates(uneven),
        adamw(lambda step: uneven(step + 1)),
        "learning_rate",
        r"Read the schedule at count (. \d)",
        lambda shift: adamw(lambda count: uneven(eval(f"count {shift}") + 1)),
        total_steps=24,
    ),
    "a mask that is too narrow": small(
        lambda m: AdamW(m.parameters(), LR, weight_decay=WD),
        adamw(),
        "weight_decay",
        "Make the decay's mask True for the tensors that decay in torch",
        lambda: adamw(mask=None),
    ),
    "a decay that ignores the rate in torch": small(
        with_settings(lambda t: {"lr": LR / (1 + t), "weight_decay": WD * (1 + t)}),
        adamw(lambda t: LR / (1 + t)),
        "weight_decay",
        DECAY + " last",
        lambda x: chain(
            optax.adam(lambda t: LR / (1 + t)), optax.add_decayed_weights(float(x), mask)
        ),
    ),
    "cautious decay": small(
        ours_in_torch(optx.AdamW(), cautious_decay=True),
        adamw(),
        "weight_decay",
        r"Pass (\S+) to one of optx's functions",
        lambda text: optx.adamw(LR, weight_decay=WD, mask=mask, **keywords(text)),
    ),
    "Optax's form of Muon": small(
        ours_in_torch(optx.Muon(), where=optx.Ndim(min=2)),
        our_muon(nesterov=True, form="optax"),
        "nesterov",
        r"Use optx\.muon with (.*)\.",
        lambda text: our_muon(nesterov=True, **keywords(text)),
    ),
    "a tensor that JAX freezes": small(
        torch_adamw,
        trained_bias(optax.set_to_zero()),
        "algorithm",
        "Train them there too",
        lambda: trained_bias(adamw()),
    ),
    "a tensor that torch freezes later": small(
        frozen_from_step_20,
        adamw(),
        "algorithm",
        "with optax.conditionally_mask",
        lambda: trained_bias(optax.conditionally_mask(adamw(mask=None), lambda step: step < 20)),
        total_steps=30,
    ),
    "a momentum that is reset": small(
        reset_at_step_20,
        adamw(),
        "algorithm",
        "Reset the state at the same steps on both sides, or on neither",
        lambda: {"make": torch_adamw},
        total_steps=30,
        says="At step 20, the momentum of up.weight is reset in torch",
    ),
    "gradients that are scaled later": small(
        torch_adamw,
        chain(doubled_from_step_20(), adamw()),
        "algorithm",
        "Scale the gradients alike",
        adamw,
        total_steps=30,
        says="gradients times 1 in torch and 2 in JAX",
    ),
    "gradients that are scaled beside L2": small(
        without_decay(torch.optim.Adam, weight_decay=WD),
        chain(optax.scale(4.0), optax.add_decayed_weights(WD), optax.adam(LR)),
        "algorithm",
        "Scale the gradients alike",
        lambda: chain(optax.add_decayed_weights(WD), optax.adam(LR)),
        says="4 times torch's",
    ),
    "clipping that stops": small(
        torch_adamw,
        chain(optax.conditionally_transform(clip(1.0), lambda step: step < 20), adamw()),
        "clipping",
        "Clip in the same way",
        lambda: chain(clip(1.0), adamw()),
        total_steps=30,
        torch_clip_norm=1.0,
    ),
    "the optimizer before apply_every": small(
        torch_adamw,
        chain(adamw(), optax.apply_every(4)),
        "accumulation",
        r"optax.MultiSteps\(optimizer, (\d)\)",
        lambda k: optax.MultiSteps(adamw(), int(k)),
        says="steps on every micro-batch",
    ),
    "the optimizer after apply_every": small(
        torch_adamw,
        chain(optax.apply_every(4), adamw()),
        "accumulation",
        r"optax.MultiSteps\(optimizer, k\)",
        lambda: optax.MultiSteps(adamw(), 4),
        says="steps on every micro-batch",
    ),
    "clipped micro-batches": small(
        torch_adamw,
        chain(clip(1.0), optax.MultiSteps(adamw(), 2)),
        "clipping",
        r"MultiSteps\(optax.chain\(clip, optimizer\), k\)",
        lambda: optax.MultiSteps(chain(clip(1.0), adamw()), 2),
        torch_clip_norm=1.0,
    ),
}


def apply(report, faulty, advice, mend):
    (finding,) = report.findings
    found = re.search(advice, finding.fix)
    assert found, report
    mended = mend(*found.groups())
    changes = mended if isinstance(mended, dict) else {"tx": mended}
    again = run(**faulty | changes | {"says": ""})
    assert again.ok, f"{report}\n\n{again}"


@pytest.mark.slow
@pytest.mark.parametrize("fault", CATALOGUE)
def test_the_fix_of_a_fault_in_the_catalogue_mends_it(fault):
    faulty = ports.FAULTS[fault]
    if not re.search("frozen|routing|fused", fault):  # Those need the tensors that they name.
        faulty = faulty | {"twins": PAIR}
    apply(run(**faulty), faulty, *CATALOGUE[fault])


@pytest.mark.slow
@pytest.mark.parametrize("fault", OTHERS)
def test_a_fault_gets_its_cause_and_a_fix_that_mends_it(fault):
    faulty, advice, mend = OTHERS[fault]
    report = run(**faulty)
    assert [finding.cause for finding in report.findings] == faulty["causes"], report
    apply(report, faulty, advice, mend)


def timm_cosine(length, **settings):
    def scheduler(optimizer):
        cosine = timm_schedulers().CosineLRScheduler
        return cosine(optimizer, t_initial=length, warmup_t=20, t_in_epochs=False, **settings)

    return ports.scheduled(scheduler)


def warm_up_then(share):
    return rates(lambda step: LR * ((step + 1) / 200 if step < 200 else share(step - 200)))


# torch, JAX's schedule, the run's length, and what the finding must say.
CURVES = {
    "timm's cosine": (timm_cosine(200), cosine(20, 200), 200, "another shape"),
    "timm's cosine with floors": (
        timm_cosine(50, lr_min=1e-5, warmup_lr_init=1e-6),
        optax.warmup_cosine_decay_schedule(1e-6, LR, 20, 50, 1e-5),
        60,
        "another shape",
    ),
    "a warm-up from step 1": (
        warm_up_then(lambda step: 1),
        optax.linear_schedule(0, LR, 200),
        220,
        "is 1 step behind",
    ),
    "a warm-up from step 1, and a cosine": (
        warm_up_then(lambda step: (1 + math.cos(math.pi * step / 20)) / 2),
        cosine(200, 220),
        220,
        "another shape",
    ),
    "another shape at 10 times the peak": (
        ports.scheduled(lambda o: transformers.get_linear_schedule_with_warmup(o, 4, 40)),
        cosine(4, 40, 10 * LR),
        40,
        "another shape",
    ),
    "another warm-up": (ports.hf_cosine(4, 40), cosine(8, 40), 40, "another warm-up length"),
    "an exponential": (
        ports.scheduled(lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        optax.exponential_decay(LR, 2, 0.9),
        24,
        "another shape",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CURVES)
def test_a_rate_is_described_by_its_real_values_and_mended_by_the_printed_code(case):
    make, schedule, steps, says = CURVES[case]
    faulty = port(make, adamw(schedule), twins=PAIR, total_steps=steps, says=says)
    report = run(**faulty)
    (finding,) = report.findings
    in_torch, in_jax = torch_rates(make, steps), np.asarray(schedule(np.arange(steps)))
    first = np.argmax(~np.isclose(in_torch, in_jax, rtol=0, atol=1e-6 * in_jax.max()))
    assert f"differ from step {first}," in finding.message
    worst = re.search(r"most at step (\d+)", finding.message)
    steps = [first, int(worst[1])] if worst else [first]
    real = [(in_torch.max(), in_jax.max()), *((in_torch[at], in_jax[at]) for at in steps)]
    stated = re.findall(r"(\S+) in torch and (\S+) in JAX", finding.message)
    np.testing.assert_allclose(np.array(stated, float), real, atol=1e-6 * in_jax.max())
    assert not re.search(r"early|late|199 steps", finding.message)
    apply(report, faulty, *passing(adamw))


def torch_rates(make, steps):
    """From a plain loop."""
    (optimizer, scheduler), found = make(PAIR.model("float32")), []
    for step in range(steps):
        if hasattr(scheduler, "step_update"):
            scheduler.step_update(step)
        elif callable(scheduler):
            scheduler(step)
        elif step:
            scheduler.step()
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
    return np.array(found)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [16, 100])
def test_one_cycle_gets_its_own_b1_and_rate_and_nothing_else(steps):
    make = ports.scheduled(
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, LR, total_steps=steps),
        without_decay(AdamW, weight_decay=0.02),
    )
    report = run(make, optax.adamw(LR, weight_decay=0.02), PAIR, total_steps=steps)
    b1, rate = report.findings
    assert (b1.cause, b1.torch_value, b1.jax_value) == ("betas", 0.95, 0.9)
    assert (rate.cause, rate.jax_value) == ("learning_rate", LR)
    fixes = keywords(re.search(INJECTED, b1.fix)[1]) | keywords(rate.fix[len("Pass ") : -1])
    mended = optax.inject_hyperparams(optax.adamw)(weight_decay=0.02, **fixes)
    assert run(make, mended, PAIR, total_steps=steps).ok


@pytest.mark.parametrize("rule", ["SGD", "RMSprop"])
def test_a_rate_inside_the_velocity_under_exponential_decay_is_not_another_momentum(rule):
    stock, direction = {
        "SGD": (SGD, optax.identity()),
        "RMSprop": (RMSprop, optax.scale_by_rms(0.99, eps_in_sqrt=False)),
    }[rule]
    make = ports.scheduled(
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.997),
        without_decay(stock, momentum=0.9),
    )
    rate = optax.scale_by_learning_rate(optax.exponential_decay(LR, 1, 0.997))
    report = run(make, optax.chain(direction, rate, optax.trace(0.9)), PAIR, total_steps=30)
    assert [finding.jax_value for finding in report.findings] == ["rate inside the velocity"]
    assert run(make, optax.chain(direction, optax.trace(0.9), rate), PAIR, total_steps=30).ok
