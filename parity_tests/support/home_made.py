"""Optimizers as people write them for themselves, whose state has names that optx cannot know."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import torch


class _Moments(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.8, 0.95), eps=1e-7, weight_decay=0.0):
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            b1, b2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(slow=torch.zeros_like(p), fast=torch.zeros_like(p), tick=0)
                state["tick"] += 1
                state["fast"].lerp_(p.grad, 1 - b1)
                state["slow"].lerp_(p.grad**2, 1 - b2)
                root = (state["slow"] / (1 - b2 ** state["tick"])).sqrt() + group["eps"]
                p -= group["lr"] * self.direction(p, state, root, b1, group["weight_decay"])


class LookingAhead(_Moments):
    """NAdamW as Optax defines it."""

    def direction(self, p, state, root, b1, decay):
        t = state["tick"]
        ahead = b1 * state["fast"] / (1 - b1 ** (t + 1)) + (1 - b1) * p.grad / (1 - b1**t)
        return ahead / root + decay * p


class Trusting(_Moments):
    """Lamb."""

    def direction(self, p, state, root, b1, decay):
        u = state["fast"] / (1 - b1 ** state["tick"]) / root + decay * p
        return u * p.norm() / u.norm() if p.any() and u.any() else u


class DecayingByTheSchedule(torch.optim.AdamW):
    """Composer's kind of decay."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, lr, weight_decay=weight_decay)
        for group in self.param_groups:
            group["initial_lr"] = lr

    def step(self):
        (group,) = self.param_groups
        decay = group["weight_decay"]
        group["weight_decay"] = decay / group["initial_lr"]
        super().step()
        group["weight_decay"] = decay


class Kept(NamedTuple):
    """Its fields are named to mislead."""

    mu: Any
    nu: Any
    count: Any
    power: Any
    last_norm: Any


def scale_by_adam():
    """It counts down from 100, and keeps β₂ᵗ and a record of the gradients."""

    def init(params):
        zeros = jax.tree.map(jnp.zeros_like, params)
        return Kept(zeros, zeros, jnp.int32(100), jnp.ones(()), jnp.zeros(()))

    def update(grads, state, params=None):
        second = jax.tree.map(lambda v, g: 0.999 * v + (1 - 0.999) * g * g, state.mu, grads)
        first = jax.tree.map(lambda m, g: 0.9 * m + (1 - 0.9) * g, state.nu, grads)
        count, power = state.count - 1, state.power * 0.999
        correction = 1 - 0.9 ** (100 - count).astype(power.dtype)
        updates = jax.tree.map(
            lambda m, v: m / correction / (jnp.sqrt(v / (1 - power)) + 1e-8), first, second
        )
        return updates, Kept(second, first, count, power, optax.tree.norm(grads))

    return optax.GradientTransformation(init, update)


def watching(start, advance, scale=lambda kept: 1.0):
    """A transformation that keeps `advance(kept, grads, params)`, and scales by `scale(kept)`."""

    def update(grads, state, params):
        updates = jax.tree.map(lambda g: g * scale(state["kept"]), grads)
        return updates, {"kept": advance(state["kept"], grads, params)}

    return optax.GradientTransformation(lambda params: {"kept": start(params)}, update)
