"""A catalogue of ports written with stock libraries alone: planted faults, and correct ones."""

import jax
import jax.numpy as jnp
import optax
import optimi
import torch
import transformers
from torch.optim import SGD, Adagrad, Adam, AdamW, Muon, RMSprop, lr_scheduler

import optx
from parity_tests.support.twins import MATRICES, SMALL, Twins

LR, WD = 3e-3, 0.1
FUSED = Twins.random({"attn.qkv.weight": ("linear", (24, 8)), "norm.weight": ("norm", (8,))})


def port(make, tx, causes="", twins=SMALL, **options):
    return {"make": make, "tx": tx, "causes": causes.split(), "twins": twins, **options}


def groups(model, keep=lambda name: True):
    named = [p for name, p in model.named_parameters() if keep(name)]
    return [
        {"params": [p for p in named if p.ndim >= 2], "weight_decay": WD},
        {"params": [p for p in named if p.ndim < 2], "weight_decay": 0.0},
    ]


def mask(params):
    return jax.tree.map(lambda p: p.ndim >= 2, params)


def torch_adamw(model):
    return AdamW(groups(model), LR)


def adamw(learning_rate=LR, **changes):
    return optax.adamw(learning_rate, **{"weight_decay": WD, "mask": mask, **changes})


def scheduled(make_scheduler, make=torch_adamw):
    def both(model):
        optimizer = make(model)
        return optimizer, make_scheduler(optimizer)

    return both


def hf_cosine(warmup, total):
    return scheduled(lambda o: transformers.get_cosine_schedule_with_warmup(o, warmup, total))


def cosine(warmup, total, peak=LR, end=0.0):
    return optax.warmup_cosine_decay_schedule(0.0, peak, warmup, total, end)


def torch_muon(**settings):
    def make(model):
        matrices = [p for n, p in model.named_parameters() if p.ndim == 2 and "embed" not in n]
        rest = groups(model, lambda name: name not in (*MATRICES, "attn.qkv.weight"))
        return [
            Muon(matrices, LR, weight_decay=WD, **{"nesterov": False, **settings}),
            AdamW(rest, LR),
        ]

    return make


def orthogonal(nesterov=True, dtype=None, momentum=0.95):
    """Muon's direction by hand, as torch computes it."""

    def one(u):
        x = (u if u.shape[0] <= u.shape[1] else u.T).astype(dtype or u.dtype)
        x = x / jnp.maximum(jnp.linalg.norm(x), 1e-7)
        for _ in range(5):
            a = (x @ x.T).astype(u.dtype)
            b = (-4.775 * a + 2.0315 * a @ a).astype(x.dtype)
            x = (3.4445 * x.astype(u.dtype) + b @ x).astype(x.dtype)
        return (x if u.shape[0] <= u.shape[1] else x.T).astype(u.dtype)

    return optax.chain(
        optax.trace(momentum, nesterov), optax.stateless_with_tree_map(lambda u, _: one(u))
    )


def muon(
    direction=None,
    factor=lambda fan_in, fan_out: max(1, fan_out / fan_in) ** 0.5,
    takes=("kernel",),
    rate=LR,
    **settings,
):
    stock = optax.contrib.scale_by_muon(
        **{
            "nesterov": False,
            "weight_dimension_numbers": lambda p: jax.tree.map(
                lambda _: optax.contrib.MuonDimensionNumbers(), p
            ),
            **settings,
        }
    )
    scale = optax.stateless_with_tree_map(lambda u, _: u * factor(*u.shape))
    chain = optax.chain(
        direction or stock, scale, optax.add_decayed_weights(WD), optax.scale_by_learning_rate(rate)
    )
    return optax.partition(
        {True: chain, False: adamw(rate)},
        lambda p: jax.tree.map_with_path(lambda path, _: path[-1].key in takes, p),
    )


def with_frozen_embedding(model):
    model.embed.requires_grad_(False)
    return torch_adamw(model)


def is_embedding(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "embedding", params)


def frozen(tx):
    return optax.partition({True: optax.set_to_zero(), False: tx}, is_embedding)


def around(moments):
    return optax.chain(moments, optax.add_decayed_weights(WD, mask), optax.scale(-LR))


def uncorrected(count):
    return (1 - 0.9 ** (count + 1)) / jnp.sqrt(1 - 0.999 ** (count + 1))


def one_wrong_leaf(params):
    return mask(params) | {"norm": {"scale": True}}


def decay_afterwards(rate):
    def update(updates, state, params):
        shrink = rate(state.count) * WD
        after = jax.tree.map(lambda u, p: u - shrink * (p + u) * (p.ndim >= 2), updates, params)
        return after, state._replace(count=state.count + 1)

    counter = optax.scale_by_schedule(rate).init
    return optax.chain(optax.adam(rate), optax.GradientTransformation(counter, update))


def stable(model, **settings):
    return optimi.StableAdamW(groups(model), LR, betas=(0.9, 0.999), eps=1e-8, **settings)


def late_drop(step):
    return LR * jnp.where(step >= 27_000, 0.5, 1.0)


def rate_function(optimizer):
    def before_update(step):
        for group in optimizer.param_groups:
            group["lr"] = LR * min(1, (step + 1) / 30)

    return before_update


class HomeMadeScheduler:
    def __init__(self, optimizer):
        self.optimizer, self.last_step = optimizer, -1
        self.step()

    def step(self):
        self.last_step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = LR * min(1, (self.last_step + 1) / 30)


class HomeMadeOptimizer:
    """It has only `step`, and a schedule of its own."""

    def __init__(self, model):
        self.parameters, self.count = list(model.parameters()), 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p in self.parameters:
            p -= LR / self.count**0.5 * p.grad


clip = optax.clip_by_global_norm
chain = optax.chain
QKV = optx.Layout(fused={"qkv": ("q", "k", "v")})

FAULTS = {
    "the two default decays": port(
        lambda m: AdamW(m.parameters(), LR), optax.adamw(LR), "weight_decay"
    ),
    "no decay": port(lambda m: AdamW(m.parameters(), 1e-3), optax.adam(1e-3), "weight_decay"),
    "L2 in torch": port(lambda m: Adam(groups(m), LR), adamw(), "weight_decay"),
    "L2 in JAX": port(
        torch_adamw, chain(optax.add_decayed_weights(WD, mask), optax.adam(LR)), "weight_decay"
    ),
    "decay by the schedule": port(
        lambda m: optimi.AdamW(groups(m), LR, (0.9, 0.999), eps=1e-8, decouple_lr=True),
        adamw(),
        "weight_decay",
    ),
    "decay outside the schedule": port(
        hf_cosine(4, 50),
        chain(optax.adam(cosine(4, 50)), optax.add_decayed_weights(-LR * WD, mask)),
        "weight_decay",
    ),
    "decay after the step": port(torch_adamw, decay_afterwards(lambda _: LR), "weight_decay"),
    "decay after the step, under a long warm-up": port(
        hf_cosine(9000, 10_000),
        decay_afterwards(cosine(9000, 10_000)),
        "weight_decay",
        total_steps=10_000,
    ),
    "no mask": port(torch_adamw, adamw(mask=None), "weight_decay"),
    "one wrong leaf in the mask": port(torch_adamw, adamw(mask=one_wrong_leaf), "weight_decay"),
    "epsilon's value": port(torch_adamw, adamw(eps=1e-6), "epsilon"),
    "epsilon inside the root": port(torch_adamw, adamw(eps=0.0, eps_root=1e-8), "epsilon"),
    "b1": port(torch_adamw, adamw(b1=0.95), "betas"),
    "b2": port(torch_adamw, adamw(b2=0.99), "betas"),
    "no bias correction": port(
        torch_adamw,
        around(chain(optax.scale_by_adam(), optax.scale_by_schedule(uncorrected))),
        "algorithm",
    ),
    "Nesterov": port(torch_adamw, adamw(nesterov=True), "nesterov"),
    "AMSGrad": port(lambda m: AdamW(groups(m), LR, amsgrad=True), adamw(), "algorithm"),
    "Lion for AdamW": port(torch_adamw, optax.lion(LR, weight_decay=WD, mask=mask), "algorithm"),
    "missing clipping": port(torch_adamw, adamw(), "clipping", torch_clip_norm=1.0),
    "clipping in JAX only": port(torch_adamw, chain(clip(1.0), adamw()), "clipping"),
    "another limit": port(torch_adamw, chain(clip(5.0), adamw()), "clipping", torch_clip_norm=1.0),
    "clipping after the optimizer": port(
        torch_adamw, chain(adamw(), clip(1.0)), "clipping", torch_clip_norm=1.0
    ),
    "clipping after the moments": port(
        torch_adamw,
        around(chain(optax.scale_by_adam(), clip(1.0))),
        "clipping",
        torch_clip_norm=1.0,
    ),
    "clipping by value": port(
        torch_adamw, chain(optax.clip(1.0), adamw()), "clipping", torch_clip_norm=1.0
    ),
    "clipping inside a partition": port(
        torch_adamw,
        optax.partition(dict.fromkeys((True, False), chain(clip(1.0), adamw())), mask),
        "clipping",
        torch_clip_norm=1.0,
    ),
    "frozen gradients in the norm": port(
        with_frozen_embedding, chain(clip(1.0), frozen(adamw())), "clipping", torch_clip_norm=1.0
    ),
    "a frozen parameter moves": port(
        with_frozen_embedding,
        optax.masked(adamw(), lambda p: jax.tree.map(lambda e: not e, is_embedding(p))),
        "algorithm",
    ),
    "another peak": port(
        hf_cosine(100, 2000),
        adamw(cosine(100, 2000, 2 * LR)),
        "learning_rate",
        total_steps=2000,
        says="another peak, 2 ",
    ),
    "a shift by one step": port(
        hf_cosine(100, 2000),
        adamw(lambda s: cosine(100, 2000)(s + 1)),
        "learning_rate",
        total_steps=2000,
        says="1 step ahead",
    ),
    "warm-up added to the total": port(
        hf_cosine(100, 2000),
        adamw(cosine(100, 2100)),
        "learning_rate",
        total_steps=2000,
        says="another length",
    ),
    "another warm-up": port(
        hf_cosine(100, 2000),
        adamw(cosine(200, 2000)),
        "learning_rate",
        total_steps=2000,
        says="warm-up length",
    ),
    "another shape": port(
        scheduled(lambda o: transformers.get_linear_schedule_with_warmup(o, 100, 2000)),
        adamw(cosine(100, 2000)),
        "learning_rate",
        total_steps=2000,
        says="another shape",
    ),
    "a cosine over N - 1": port(
        scheduled(
            lambda o: lr_scheduler.CosineAnnealingLR(o, 5, 0.1), lambda m: AdamW(groups(m), 1.0)
        ),
        adamw(optax.cosine_decay_schedule(1.0, 4, 0.1)),
        "learning_rate",
        total_steps=5,
        says="another length",
    ),
    "a fault at step 27,000": port(
        torch_adamw, adamw(late_drop), "learning_rate", total_steps=30_000, says="from step 27,000"
    ),
    "StableAdamW as AdamW": port(stable, adamw(), "algorithm"),
    "SGD's momentum": port(lambda m: SGD(m.parameters(), LR, 0.9), optax.sgd(LR, 0.8), "betas"),
    "an unknown algorithm's rate": port(
        lambda m: torch.optim.Adamax(m.parameters(), LR), optax.adamax(2 * LR), "learning_rate"
    ),
    "Muon's factor": port(torch_muon(adjust_lr_fn="match_rms_adamw"), muon(), "muon_scale"),
    "Muon's orientation": port(
        torch_muon(), muon(factor=lambda i, o: max(1, i / o) ** 0.5), "muon_scale"
    ),
    "Muon's routing": port(torch_muon(), muon(takes=("kernel", "embedding")), "algorithm"),
    "Muon's momentum": port(torch_muon(), muon(beta=0.9), "betas"),
    "Muon's iterations": port(torch_muon(), muon(ns_steps=4), "algorithm"),
    "Muon's Nesterov": port(torch_muon(nesterov=True), muon(), "nesterov"),
    "Muon's rate": port(torch_muon(), muon(rate=2 * LR), "learning_rate", total_steps=500),
    "fused against split QKV": port(torch_muon(), muon(), "algorithm", FUSED, layout=QKV),
    "b2 and a mask": port(torch_adamw, adamw(b2=0.95, mask=None), "betas weight_decay"),
    "epsilon and a shift": port(
        hf_cosine(10, 500),
        adamw(lambda s: cosine(10, 500)(s + 1), eps=1e-6),
        "epsilon learning_rate",
        total_steps=500,
    ),
    "clipping and a decay": port(
        torch_adamw, adamw(weight_decay=0.05), "clipping weight_decay", torch_clip_norm=1.0
    ),
    "Nesterov and a late fault": port(
        hf_cosine(10, 500),
        adamw(cosine(10, 500, end=LR / 10), nesterov=True),
        "learning_rate nesterov",
        total_steps=500,
    ),
    "a late fault beside a bfloat16 moment": port(
        hf_cosine(10, 2000),
        adamw(cosine(10, 2020), mu_dtype=jnp.bfloat16),
        "learning_rate",
        total_steps=2000,
    ),
    "Muon under a shift": port(
        lambda m: (
            os := torch_muon()(m),
            [transformers.get_cosine_schedule_with_warmup(o, 10, 3000) for o in os],
        ),
        muon(rate=lambda s: cosine(10, 3000)(s + 1)),
        "learning_rate",
        total_steps=3000,
        says="1 step ahead",
    ),
    "no known cause": port(
        torch_adamw, chain(optax.centralize(), adamw()), "unexplained", says="from step 0"
    ),
}

CORRECT = {
    "AdamW": port(torch_adamw, adamw()),
    "fused AdamW with clipping": port(
        lambda m: AdamW(groups(m), LR, fused=True),
        chain(clip(0.01), adamw()),
        torch_clip_norm=0.01,
        says="1e-6",
    ),
    "a long warm-up and a cosine": port(
        hf_cosine(10_000, 30_000), adamw(cosine(10_000, 30_000)), total_steps=30_000, says="float32"
    ),
    "Adam with L2": port(
        lambda m: Adam(groups(m), LR), chain(optax.add_decayed_weights(WD, mask), optax.adam(LR))
    ),
    "SGD with momentum": port(
        scheduled(
            lambda o: lr_scheduler.StepLR(o, 100, 0.5),
            lambda m: SGD(m.parameters(), LR, 0.9, nesterov=True),
        ),
        optax.sgd(optax.exponential_decay(LR, 100, 0.5, staircase=True), 0.9, True),
        total_steps=300,
    ),
    "Lion": port(
        lambda m: optimi.Lion(groups(m), LR),
        optax.lion(LR, weight_decay=WD, mask=mask),
        total_steps=100,
    ),
    "Adagrad": port(
        lambda m: Adagrad(m.parameters(), LR, initial_accumulator_value=0.1, eps=0),
        optax.adagrad(LR, 0.1, 0.0),
        total_steps=100,
    ),
    "RMSprop": port(
        lambda m: RMSprop(m.parameters(), LR), optax.rmsprop(LR, 0.99, eps_in_sqrt=False)
    ),
    "a frozen embedding": port(
        with_frozen_embedding, frozen(chain(clip(1.0), adamw())), torch_clip_norm=1.0
    ),
    "inject_hyperparams": port(
        hf_cosine(5, 100),
        optax.inject_hyperparams(optax.adamw, "mask")(cosine(5, 100), weight_decay=WD, mask=mask),
        total_steps=100,
    ),
    "MultiSteps": port(
        hf_cosine(5, 100), optax.MultiSteps(adamw(cosine(5, 100)), 3), total_steps=100
    ),
    "a home-made scheduler": port(
        scheduled(HomeMadeScheduler),
        adamw(lambda s: LR * jnp.minimum(1, (s + 1) / 30)),
        total_steps=100,
    ),
    "a home-made optimizer": port(
        HomeMadeOptimizer, optax.sgd(lambda s: LR / (s + 1) ** 0.5), total_steps=100
    ),
    "a schedule that cannot be traced": port(
        scheduled(HomeMadeScheduler),
        adamw(lambda s: LR * min(1, (int(s) + 1) / 30)),
        total_steps=40,
    ),
    "StableAdamW": port(
        stable, optx.stable_adamw(LR, weight_decay=WD, b2=0.999, eps=1e-8, mask=mask)
    ),
    "Muon from Optax's parts": port(
        torch_muon(), chain(clip(1.0), muon()), torch_clip_norm=1.0, total_steps=1000
    ),
    "torch's bfloat16 Muon": port(
        torch_muon(nesterov=True), optx.muon(LR, weight_decay=WD, mask=mask)
    ),
    "a bfloat16 Muon on both sides": port(
        torch_muon(nesterov=True),
        muon(orthogonal(dtype=jnp.bfloat16)),
        total_steps=100,
        says="16 bits",
    ),
    "a bfloat16 first moment": port(torch_adamw, adamw(mu_dtype=jnp.bfloat16), total_steps=1000),
    "fused QKV": port(
        torch_muon(nesterov=True),
        optx.muon(LR, weight_decay=WD, mask=mask, layout=QKV),
        twins=FUSED,
        layout=QKV,
    ),
}


def with_settings(settings, make=torch_adamw):
    """`settings(step)` gives what a function of the step sets in each group that has it."""

    def both(model):
        made = make(model)

        def function(step):
            for optimizer in made if isinstance(made, list) else [made]:
                for group in optimizer.param_groups:
                    group.update({k: x for k, x in settings(step).items() if group.get(k)})

        return made, function

    return both
