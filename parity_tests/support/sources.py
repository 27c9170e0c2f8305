"""Optimizers that keep their state as the six sources do, written from the sources' mathematics."""

import optimi
import torch
from torch.optim import AdamW, Muon, Optimizer, lr_scheduler

import optx
import optx_torch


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

    def __init__(self, optimizer, schedule):
        self.optimizer, self.schedule, self.last_step = optimizer, schedule, -1
        self.step()

    def step(self):
        self.last_step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule(self.last_step)

    def state_dict(self):
        return {"base_lrs": [self.schedule.peak], "last_step": self.last_step}


def original(case, recipe, model):
    """The source's optimizers and schedulers, as two lists, with its groups in its order."""
    plan, peak = optx_torch.explain(recipe, model), recipe.schedule.peak

    def groups(muon=False):
        named = [
            (plan[n], p)
            for n, p in model.named_parameters()
            if isinstance(plan[n].algorithm, optx.Muon) == muon
        ]
        decay = recipe.groups[-1].weight_decay
        split = [
            {
                "params": [p for e, p in named if recipe.decay.matches(e.tensor) == decays],
                "weight_decay": decay * decays,
            }
            for decays in (True, False)
        ]
        return [group for group in split if group["params"]]

    if case.startswith("irodori"):
        muon = Muon(groups(True), peak, adjust_lr_fn="match_rms_adamw")
        wrapper = MuonWithAux(muon, AdamW(groups(), peak))
        return [wrapper], [ScalarScheduler(wrapper, recipe.schedule)]
    optimizers = {
        "tinyworlds": lambda: [
            SummingMuon(groups(True)[0]["params"], peak),
            AdamW(groups(), peak, fused=True),
        ],
        "flasht5": lambda: [AdamWScale(groups(), peak)],
        "modernbert": lambda: [
            optimi.StableAdamW(groups()[::-1], peak, (0.9, 0.98), decouple_lr=True)
        ],
        "blt": lambda: [AdamW(model.parameters(), peak, (0.9, 0.95), weight_decay=0.1)],
    }[case.partition("_")[0]]()
    return optimizers, [
        lr_scheduler.LambdaLR(o, lambda s: recipe.schedule(s) / peak) for o in optimizers
    ]
