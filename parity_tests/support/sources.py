"""The sources' own set-ups, from their mathematics: stock optimizers, and names that are listed.

Nothing here asks optx for a group or a rate. The settings are those of the golden cases.
"""

import math

import optimi
import torch
from torch.optim import AdamW, Muon, Optimizer, lr_scheduler

PEAK, STEPS = 0.01, 40


class SummingMuon(Optimizer):
    """tinyworlds' keys."""

    def __init__(self, params, lr):
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": 0.95,
                "backend_steps": 5,
                "nesterov": True,
                "weight_decay": 0.01,
            },
        )

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            buffer = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
            u = p.grad + 0.95 * buffer.mul_(0.95).add_(p.grad)
            left, sigma, right = torch.linalg.svd(u / (u.norm() + 1e-7), full_matrices=False)
            for _ in range(5):
                sigma = 3.4445 * sigma - 4.775 * sigma**3 + 2.0315 * sigma**5
            factor = max(1, p.shape[0] / p.shape[1]) ** 0.5
            p -= group["lr"] * (group["weight_decay"] * p + factor * (left * sigma) @ right)


class AdamWScale(Optimizer):
    """flashT5's keys."""

    def __init__(self, params, lr):
        extras = {"kahan_sum": False, "correct_bias": True, "use_state_dtype": None}
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, **extras})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                fresh = {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}
                state = self.state[p] = (
                    fresh | {"step": torch.tensor(0), "kahan_comp": None} | self.state[p]
                )
                t = int(state["step"].add_(1))
                m, v = (
                    state["exp_avg"].lerp_(p.grad, 0.1),
                    state["exp_avg_sq"].lerp_(p.grad**2, 1 - 0.999),
                )
                size = (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * max(1e-3, p.square().mean().sqrt())
                p -= group["lr"] * size * m / (v.sqrt() + 1e-6)
                p *= 1 - group["lr"] * group["weight_decay"]


class MuonWithAux:
    """irodori's wrapper."""

    def __init__(self, muon, aux):
        self.muon, self.aux = muon, aux
        self.param_groups = muon.param_groups + aux.param_groups

    def step(self):
        self.muon.step()
        self.aux.step()

    def state_dict(self):
        return {"muon": self.muon.state_dict(), "aux": self.aux.state_dict()}


class ScalarScheduler:
    """irodori's scheduler, which starts at -1."""

    def __init__(self, optimizer, multiplier):
        self.optimizer, self.multiplier, self.last_step = optimizer, multiplier, -1
        self.step()

    def step(self):
        self.last_step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = PEAK * self.multiplier(self.last_step)

    def state_dict(self):
        return {"base_lrs": [PEAK] * len(self.optimizer.param_groups), "last_step": self.last_step}


def in_blocks(*names):
    return [f"blocks.{layer}.{name}" for layer in (0, 1) for name in names]


# The parameters of `twins.SMALL`, and then those of the demo's transformer.
MATRICES = [
    *("up.weight", "mix.weight", "down.weight"),
    *in_blocks("attn.qkv.weight", "attn.out.weight", "up.weight", "down.weight"),
]
EMBEDDINGS = ["position_embedding", "token_embedding.weight"]
SMALL_EMBEDDING = ["embed.weight"]
NORM_WEIGHTS = [
    "norm.weight",
    *in_blocks("attn_norm.weight", "mlp_norm.weight"),
    "final_norm.weight",
]
BIASES = [
    "up.bias",
    *in_blocks("attn_norm.bias", "attn.qkv.bias", "attn.out.bias", "mlp_norm.bias"),
    *in_blocks("up.bias", "down.bias"),
    "final_norm.bias",
]


def named(model, names):
    """In the model's order, as every source takes them."""
    return [p for name, p in model.named_parameters() if name in names]


def groups(model, *names_and_decays):
    every = [
        {"params": named(model, names), "weight_decay": decay} for names, decay in names_and_decays
    ]
    return [group for group in every if group["params"]]


def cosine(step, first, floor):
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - first) / (STEPS - first))) / 2


def scheduled(optimizers, multiplier):
    return optimizers, [lr_scheduler.LambdaLR(optimizer, multiplier) for optimizer in optimizers]


def tinyworlds(model):
    rest = groups(model, (SMALL_EMBEDDING + EMBEDDINGS, 0.01), (NORM_WEIGHTS + BIASES, 0.0))
    optimizers = [SummingMuon(named(model, MATRICES), PEAK), AdamW(rest, PEAK, fused=True)]
    return scheduled(optimizers, lambda s: s / 2 if s < 2 else cosine(s, 2, 0.01))


def irodori(model):
    # It keeps only names with the whole word "embedding" from Muon.
    matrices = groups(model, (SMALL_EMBEDDING + MATRICES, 0.1))
    rest = groups(model, (EMBEDDINGS, 0.1), (NORM_WEIGHTS + BIASES, 0.0))
    wrapper = MuonWithAux(Muon(matrices, PEAK, adjust_lr_fn="match_rms_adamw"), AdamW(rest, PEAK))

    def multiplier(s):
        return (s + 1) / 5 if s < 5 else cosine(max(s, 20), 20, 0.1)

    return [wrapper], [ScalarScheduler(wrapper, multiplier)]


def flasht5(model, weight_decay=0.1):
    # It spares "ln" and "layer_norm", and these norms are called otherwise.
    decayed = SMALL_EMBEDDING + EMBEDDINGS + MATRICES + NORM_WEIGHTS
    optimizer = AdamWScale(groups(model, (decayed, weight_decay), (BIASES, 0.0)), PEAK)
    return scheduled([optimizer], lambda s: 0.5 + s / 10 if s < 5 else cosine(s, 5, 1e-5 / PEAK))


def modernbert(model):
    decayed = SMALL_EMBEDDING + EMBEDDINGS + MATRICES
    own = groups(model, (NORM_WEIGHTS + BIASES, 0.0), (decayed, 0.001))
    optimizer = optimi.StableAdamW(own, PEAK, (0.9, 0.98), eps=1e-6, decouple_lr=True)

    def multiplier(s):
        return 1e-10 + (1 - 1e-10) * s / 5 if s < 5 else min(1, (STEPS - s) / 10)

    return scheduled([optimizer], multiplier)


def blt(model):
    optimizer = AdamW(model.parameters(), PEAK, (0.9, 0.95), weight_decay=0.1)
    return scheduled([optimizer], lambda s: s / 5 if s < 5 else cosine(s, 5, 0.1))


ORIGINALS = {
    "tinyworlds_muon": tinyworlds,
    "irodori_muon": irodori,
    "flasht5_cosine": flasht5,
    "modernbert_decoupled_stableadamw": modernbert,
    "blt_cosine": blt,
}
"""By golden case, a function of the model that returns a list of optimizers and of schedulers."""
