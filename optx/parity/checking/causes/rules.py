"""The update rules that the check can recognise, and how to fit one to what a black box did.

A rule gives the direction of each step. Its length is left free, step by step, since that is the
schedule's business.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter

from optx.parity.arrays import Array
from optx.spec.algorithms.newton_schulz import A, B, C, matrix_shape

_MOMENTA = (0.95, 0.9, 0.99, 0.98, 0.97, 0.93, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.3, 0.01)


@dataclass(frozen=True)
class Rule:
    family: str
    b1: float = 0.0
    b2: float = 0.0
    eps: float = 0.0
    eps_root: float = 0.0
    """An ε inside the square root."""
    raw_eps: bool = False
    """Whether ε meets the second moment before its bias correction."""
    nesterov: str = "no"
    """`no`, `plain`, or Optax's `bias-corrected`."""
    variant: str = ""
    ns_steps: int = 0
    gains: tuple[float, ...] = ()
    """Where Muon takes the parts of a fused tensor one by one: each one's relative factor."""

    @property
    def name(self) -> str:
        if self.family == "Muon":
            return f"Muon ({self.ns_steps} iterations{', part by part' if self.gains else ''})"
        return self.variant or self.family


@dataclass(frozen=True)
class Form:
    """What Muon needs to know of a tensor."""

    shape: tuple[int, ...]
    axis: int = 0
    cuts: tuple[int, ...] = ()

    def parts(self, x: Array) -> list[Array]:
        """Views of `(..., elements)`, one for each Flax leaf."""
        tensors = x.reshape(*x.shape[:-1], *self.shape)
        return np.split(tensors, self.cuts, axis=x.ndim - 1 + self.axis)


def _running(beta: float, x: Array) -> Array:
    """`y ← βy + x` along the steps, which are the second axis from the end."""
    y: Array = lfilter([1.0], [1.0, -beta], x, axis=-2)
    return y


def corrections(beta: float, steps: int, ahead: int = 0) -> Array:
    return 1 - beta ** np.arange(1.0 + ahead, steps + 1 + ahead)


def _momentum(rule: Rule, g: Array) -> Array:
    """The averaged gradient that the step follows, bias-corrected for Adam."""
    b1, steps = rule.b1, g.shape[-2]
    m, c1 = (1 - b1) * _running(b1, g), corrections(b1, steps)[:, None]
    if rule.nesterov == "bias-corrected":
        return b1 * m / corrections(b1, steps, 1)[:, None] + (1 - b1) * g / c1
    if rule.nesterov == "plain":
        m = b1 * m + (1 - b1) * g
    return m / c1 if rule.family == "Adam" else m / (1 - b1)


def direction(
    rule: Rule, g: Array, form: Form | None = None, weights: Any = None
) -> tuple[Array, Any]:
    """For `g` of `(..., steps, elements)`: minus the update at rate 1, and the factor by which
    StableAdamW lowers its rate.

    `weights` says how often each element occurs in the tensor.
    """
    if rule.family == "SGD":
        return _momentum(rule, g), 1.0
    if rule.family == "Muon":
        assert form is not None
        return _orthogonalized(rule, _momentum(rule, g), form), 1.0
    if rule.family == "Lion":
        before = ((1 - rule.b2) * _running(rule.b2, g) - (1 - rule.b2) * g) / rule.b2
        return np.sign(rule.b1 * before + (1 - rule.b1) * g), 1.0
    if rule.family == "Adagrad":
        return g / (np.sqrt(_running(1.0, g * g) + rule.eps_root) + rule.eps), 1.0
    v, c2 = (1 - rule.b2) * _running(rule.b2, g * g), corrections(rule.b2, g.shape[-2])[:, None]
    v_hat = (np.maximum.accumulate(v, axis=-2) if rule.variant == "AMSGrad" else v) / c2
    if rule.variant == "AMSGrad of the corrected moment":
        v_hat = np.maximum.accumulate(v_hat, axis=-2)
    late = c2 if rule.raw_eps else 1.0
    root = np.sqrt(v_hat + rule.eps_root / late) + rule.eps / late**0.5 + 1e-300
    if rule.family == "RMSprop with momentum":
        return _momentum(rule, g / (root * c2**0.5)), 1.0
    damping: Any = 1.0
    if rule.variant == "StableAdamW":
        ratios = g * g / np.maximum(v_hat, rule.eps**2 + 1e-300)
        damping = 1 / np.maximum(1, np.sqrt(np.average(ratios, -1, weights, keepdims=True)))
    return _momentum(rule, g) / root * damping, damping


def _orthogonalized(rule: Rule, u: Array, form: Form) -> Array:
    form = form if rule.gains else Form(form.shape)
    result = np.empty_like(u)
    for part, out, gain in zip(
        form.parts(u), form.parts(result), rule.gains or (1.0,), strict=True
    ):
        rows, cols = matrix_shape(part.shape[u.ndim - 1 :])
        x = part.reshape(-1, rows, cols)
        x = (x.mT if rows > cols else x) / (np.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-300)
        for _ in range(rule.ns_steps):
            a = x @ x.mT
            x = A * x + (B * a + C * a @ a) @ x
        out[...] = gain * (x.mT if rows > cols else x).reshape(part.shape)
    return result


@dataclass(frozen=True)
class Observation:
    """Gradients of `(runs, steps, elements)`, and the updates that they got at `p = 0`."""

    grads: Array
    updates: Array
    form: Form
    weights: Any = None

    def residuals(self, rule: Rule) -> tuple[Array, Array]:
        """What the rule leaves unexplained, relative to each element; and each step's length."""
        lengths = np.abs(self.updates).max(axis=(0, 2), keepdims=True)
        seen = -self.updates / np.where(lengths > 0, lengths, 1)
        size = (
            np.sqrt((seen**2).mean(axis=(0, 2) if rule.family == "Muon" else 1, keepdims=True))
            + 1e-150
        )
        seen, model = seen / size, direction(rule, self.grads, self.form, self.weights)[0] / size
        power = (model * model).sum(axis=(0, 2), keepdims=True)
        scale = (seen * model).sum(axis=(0, 2), keepdims=True) / np.where(power > 0, power, 1)
        return (seen - scale * model).ravel(), (scale * lengths).ravel()

    def error(self, rule: Rule) -> float:
        return float(np.sqrt(np.mean(self.residuals(rule)[0] ** 2)))

    def first(self, steps: int) -> "Observation":
        return replace(self, grads=self.grads[:, :steps], updates=self.updates[:, :steps])


def _tuned(seen: Observation, rule: Rule, free: Sequence[str]) -> Rule:
    """The rule with its `free` settings fitted. They are searched on logarithmic scales."""

    def with_values(x: Array) -> Rule:
        values: dict[str, Any] = {
            key: float(1 - np.exp(v) if key in ("b1", "b2") else np.exp(v))
            for key, v in zip(free, x, strict=True)
        }
        return replace(rule, **values)

    start = [np.log(1 - getattr(rule, k) if k in ("b1", "b2") else getattr(rule, k)) for k in free]
    lower, upper = zip(*((-16, 1e-9) if k in ("b1", "b2") else (-90, 5) for k in free), strict=True)
    found = least_squares(
        lambda x: seen.residuals(with_values(x))[0],
        start,
        bounds=(lower, upper),
        xtol=1e-12,
        ftol=1e-4,
        gtol=None,
        max_nfev=60,
    )
    return with_values(found.x)


def elementwise_guesses(seen: Observation) -> Iterator[Rule]:
    """Fitted rules, the common ones first."""
    # SGD comes first, since Adam with a huge ε imitates it.
    for nesterov in ("no", "plain"):
        yield _tuned(seen, Rule("SGD", 0.5, nesterov=nesterov), ("b1",))
    adam = Rule("Adam", 0.9, 0.99, 1e-8)
    places = [(adam, "eps"), (replace(adam, eps=0.0, eps_root=1e-12), "eps_root")]
    places += [(replace(rule, raw_eps=True), key) for rule, key in places]
    for nesterov, (rule, key) in itertools.product(("no", "bias-corrected"), places):
        yield _tuned(seen, replace(rule, nesterov=nesterov), ("b1", "b2", key))
        if rule is adam:
            yield _tuned(
                seen, replace(adam, nesterov=nesterov, variant="StableAdamW"), ("b1", "b2", key)
            )
    yield _tuned(seen, replace(adam, eps_root=1e-14), ("b1", "b2", "eps", "eps_root"))
    yield _tuned(seen, replace(adam, nesterov="plain"), ("b1", "b2", "eps"))
    for variant in ("AMSGrad", "AMSGrad of the corrected moment"):
        yield _tuned(seen, replace(adam, variant=variant), ("b1", "b2", "eps"))
    yield _tuned(seen, Rule("Adagrad", eps=1e-9), ("eps",))
    yield _tuned(seen, Rule("Adagrad", eps_root=1e-9), ("eps_root",))
    for rule, key in places[2:]:
        yield _tuned(seen, replace(rule, family="RMSprop with momentum"), ("b1", "b2", key))
    # Signs give a fit no slope to follow, so Lion's usual settings are tried as they are.
    usual = (0.9, 0.99, 0.95, 0.98, 0.999, 0.85, 0.8, 0.5)
    yield min((Rule("Lion", b1, b2) for b1 in usual for b2 in usual), key=seen.error)


def muon_guesses(seen: Observation, tolerance: float) -> Iterator[Rule]:
    """The first two gradients are equal, so the first two updates do not depend on the momentum."""
    opening = seen.first(2)
    shapes = [Rule("Muon", ns_steps=steps) for steps in (5, 6, 4, 3, 2, 1, 7, 8, 9, 10, 12)]
    for whole in shapes:
        for rule in (whole, with_gains(whole, seen)) if seen.form.cuts else (whole,):
            if opening.error(rule) <= tolerance:
                # The iteration ripples, so a fit needs a start that is close already.
                early = seen.first(6)
                starts = [
                    min((replace(rule, b1=b1, nesterov=form) for b1 in _MOMENTA), key=early.error)
                    for form in ("plain", "no", "bias-corrected")
                ]
                yield min((_tuned(early, start, ("b1",)) for start in starts), key=seen.error)
                return


def with_gains(rule: Rule, seen: Observation) -> Rule:
    """The same Muon, taking a fused tensor part by part."""
    even = replace(rule, gains=(1.0,) * (len(seen.form.cuts) + 1))
    opening = seen.first(2)
    model = direction(even, opening.grads, seen.form)[0]
    parts = zip(seen.form.parts(opening.updates), seen.form.parts(model), strict=True)
    sizes = [np.linalg.norm(ours) / np.linalg.norm(theirs) for ours, theirs in parts]
    return replace(rule, gains=tuple(float(size / (sizes[0] or 1)) for size in sizes))
