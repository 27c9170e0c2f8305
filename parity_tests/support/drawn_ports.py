"""Random ports from stock and home-made parts, and a plain run that tells whether each is right.

Nothing here uses `optx.parity`.
"""

import dataclasses
import math
import random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimi
import torch

import optx
from parity_tests.support.twins import Twins, weights

USUAL = {"lr": 3e-3, "wd": 0.1, "b1": 0.9, "b2": 0.99, "eps": 1e-8, "clip": 1.0}
CHANGED = {
    "lr": (3.03e-3, 6e-3, 0.0),
    "wd": (0.0, 0.1025, 0.01),
    "b1": (0.89, 0.5),
    "b2": (0.95, 0.999),
    "eps": (1e-6, 1e-10),
    "clip": (0.5, 5.0),
}
CAUSES = {
    "lr": "learning_rate",
    "wd": "weight_decay",
    "b1": "betas",
    "b2": "betas",
    "eps": "epsilon",
    "clip": "clipping",
    "frozen": "algorithm",
    "doubled": "algorithm",
    "hooked": "algorithm",
}
"""What the check should call each change."""
CURVES = {
    "constant": lambda xp, t, n: 1.0 + 0 * t,
    "warm-up": lambda xp, t, n: xp.minimum(1.0, t / (n // 8)),
    "cosine": lambda xp, t, n: 0.55 + 0.45 * xp.cos(math.pi * t / n),
    "staircase": lambda xp, t, n: 0.5 ** (t // (n // 3)),
    "inverse root": lambda xp, t, n: (t + 1.0) ** -0.5,
}
ALGORITHMS = ("adamw", "adam", "sgd", "rmsprop", "lion", "adamax", "lamb", "muon", "signum", "ours")
HOOKED = "layers.1.weight"
"""The tensor whose gradient a hook may halve."""


@dataclasses.dataclass(frozen=True)
class Change:
    """On one side, in the steps from `first` up to `stop`, to one tensor or to all."""

    side: str
    what: str
    value: float
    first: int
    stop: int
    tensor: str | None


@dataclasses.dataclass(frozen=True)
class Draw:
    seed: int
    algorithm: str
    nesterov: bool
    curve: str
    steps: int
    width: int
    clipping: str | None
    scheduler: str
    wrapper: str | None
    change: Change | None
    has_hook: bool = False
    dtypes: tuple[str, str] = ("float32", "float32")
    compensated: tuple[bool, bool] = (False, False)
    """These two are for torch and for JAX."""

    @property
    def twins(self):
        n = self.width
        shapes = {f"layers.{i}.weight": ("linear", (n + 2, n)) for i in range(3)}
        shapes |= {f"layers.{i}.bias": ("linear", (n + 2,)) for i in range(3)}
        return Twins.random(shapes | {"head.weight": ("linear", (3, n))}, self.seed)

    @property
    def micro_steps(self):
        return 3 if self.wrapper == "MultiSteps" else 1

    @property
    def right_causes(self):
        """Those of which the check should name one."""
        if self.scales_throughout:
            other = "learning_rate" if self.algorithm == "sgd" else "epsilon"
            return {CAUSES["doubled"], other}
        return {CAUSES[self.change.what]}

    @property
    def scales_throughout(self):
        """No black box can tell a scaled gradient from another ε, or from another rate in SGD."""
        change = self.change
        is_whole = change and (change.first, change.stop) == (0, self.steps + 1)
        return is_whole and change.what in ("doubled", "hooked")

    def values_of(self, side, cause):
        """Every number that a finding with this cause may state for a side."""
        keys = [key for key in USUAL if CAUSES[key] == cause]
        names = [None, self.change and self.change.tensor]
        steps = np.arange(self.steps)
        found = [self.setting(np, side, key, steps, name) for key in keys for name in names]
        found = np.concatenate([[0.0], *map(np.ravel, found)])
        return np.outer(found, [1, 0.5, 2] if self.scales_throughout else [1])

    def setting(self, xp, side, key, step, name=None):
        """The value in force, for Python's or JAX's step."""
        value, change = USUAL.get(key, 0.0), self.change
        if change and (change.side, change.what) == (side, key) and change.tensor in (None, name):
            value = xp.where((step >= change.first) & (step < change.stop), change.value, value)
        return value * CURVES[self.curve](xp, step, self.steps) if key == "lr" else value


def draw(seed):
    rng = random.Random(seed)
    steps, change = rng.choice([24, 60, 150, 400]), None
    width = rng.choices([5, 12, 200], [6, 3, 1.5])[0]
    steps = min(steps, 60) if width == 200 else steps
    if rng.random() < 0.65:
        what = rng.choice([*CHANGED, "lr", "wd", "frozen", "doubled"])
        side = "torch" if what == "frozen" else rng.choice(["torch", "JAX"])
        first = rng.choice([0, rng.randrange(steps), rng.randrange(steps), steps - 1, steps])
        stop = first + 1 if rng.random() < 0.25 else steps + 1
        tensor = None
        if what in ("frozen", "doubled") or (what == "wd" and side == "JAX" and rng.random() < 0.5):
            tensor = rng.choice(["layers.0.weight", "layers.2.weight", "layers.1.bias"])
        change = Change(side, what, rng.choice(CHANGED.get(what, (1.0,))), first, stop, tensor)
    port = Draw(
        seed,
        rng.choice(ALGORITHMS),
        rng.random() < 0.5,
        rng.choice(list(CURVES)),
        steps,
        width,
        rng.choice([None, "in the loop", "in a hook"]),
        rng.choice(["function", "LambdaLR", "class"]),
        rng.choice([None, None, "MultiSteps", "apply_if_finite"]),
        change,
    )
    if rng.random() < 0.25:
        port = dataclasses.replace(port, has_hook=True)
        if not change and not port.clipping and rng.random() < 0.5:
            hooked = Change("torch", "hooked", 1.0, 0, steps + 1, HOOKED)
            port = dataclasses.replace(port, change=hooked)
    if rng.random() < (0.1 if port.change else 0.5):
        port = dataclasses.replace(
            port,
            algorithm=rng.choice(["adamw", "lion", "ours"]),  # optimi has them with compensation.
            wrapper=None,  # Optax's wrappers refuse a state whose dtypes change.
            dtypes=rng.choice(
                [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16")]
            ),
            compensated=(rng.random() < 0.6, rng.random() < 0.6),
        )
    return port


def newton_schulz(x):
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x
    x = x / ((x * x).sum() ** 0.5 + 1e-30)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x.T if tall else x


class HomeMade(torch.optim.Optimizer):
    def __init__(self, groups, rule):
        super().__init__(groups, {"lr": 1.0})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), decay = group["betas"], group["weight_decay"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                t = state["t"] = state.get("t", 0) + 1
                m = state["m"] = b1 * state.get("m", 0) + (1 - b1) * p.grad
                if self.rule == "lamb":
                    v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * p.grad**2
                    u = m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + group["eps"]) + decay * p
                    u = u * (p.norm() / u.norm() if p.norm() > 0 and u.norm() > 0 else 1)
                elif self.rule == "muon" and p.ndim == 2:
                    u = newton_schulz(m) * max(1, p.shape[0] / p.shape[1]) ** 0.5 + decay * p
                else:
                    u = m.sign() + decay * p
                p.data = p.data - group["lr"] * u


def _torch_optimizer(port, model):
    groups = [{"params": [p for p in model.parameters() if p.ndim == rank]} for rank in (2, 1)]
    match port.algorithm:
        case "adamw" | "ours" if "bfloat16" in port.dtypes:
            return optimi.AdamW(groups, 1.0, kahan_sum=port.compensated[0])
        case "adamw" | "ours":
            return torch.optim.AdamW(groups, 1.0)
        case "adam":
            return torch.optim.Adam(groups, 1.0)
        case "adamax":
            return torch.optim.Adamax(groups, 1.0)
        case "sgd":
            return torch.optim.SGD(groups, 1.0, 0.9, nesterov=port.nesterov)
        case "rmsprop":
            return torch.optim.RMSprop(groups, 1.0)
        case "lion":
            return optimi.Lion(groups, 1.0, kahan_sum=port.compensated[0])
    return HomeMade(groups, port.algorithm)


def torch_side(port):
    """`make_optimizer`, and the limit that the loop clips at."""

    def make_optimizer(model):
        optimizer, named, now = _torch_optimizer(port, model), dict(model.named_parameters()), [0]

        if port.has_hook:
            named[HOOKED].register_hook(lambda gradient: gradient / 2)

        def value(key, step, name=None):
            return float(port.setting(np, "torch", key, step, name))

        def prepare(step):
            now[0], b1, b2 = step, value("b1", step), value("b2", step)
            for group, decays in zip(optimizer.param_groups, (1, 0), strict=True):
                group.update(weight_decay=decays * value("wd", step), eps=value("eps", step))
                group.update(betas=(b1, b2), beta1=b1, beta2=b2, alpha=b2)
                if port.algorithm == "sgd":
                    group["momentum"] = b1
                if port.scheduler != "LambdaLR":
                    group["lr"] = value("lr", step)
            if port.change and port.change.what == "frozen":
                name = port.change.tensor
                named[name].requires_grad_(not value("frozen", step, name))

        def before_the_step(*_):
            if port.clipping == "in a hook":
                torch.nn.utils.clip_grad_norm_(model.parameters(), value("clip", now[0]))
            for name, p in named.items():
                if value("doubled", now[0], name):
                    p.grad *= 2

        if port.clipping == "in a hook" or (port.change and port.change.what == "doubled"):
            optimizer.register_step_pre_hook(before_the_step)
        if port.scheduler == "class":
            return optimizer, Counting(prepare)
        if port.scheduler == "LambdaLR":
            rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: value("lr", step))
            return optimizer, [rate, prepare]
        return optimizer, prepare

    return make_optimizer, USUAL["clip"] if port.clipping == "in the loop" else None


class Counting:
    def __init__(self, prepare):
        self.prepare, self.done = prepare, 0
        prepare(0)

    def step(self):
        self.done += 1
        self.prepare(self.done)


class Timed(NamedTuple):
    iteration: Any
    inner: Any


def _each(function):
    """A stateless transformation from a function of the torch name, the update and the leaf."""

    def update(updates, params):
        def one(path, u, p):
            name = ".".join(key.key for key in path).replace("kernel", "weight")
            return function(name, u, p)

        return jax.tree.map_with_path(one, updates, params)

    return optax.stateless(update)


def _jax_chain(port, step):
    def value(key, name=None):
        return port.setting(jnp, "JAX", key, step, name)

    b1, b2, eps, rate = value("b1"), value("b2"), value("eps"), value("lr")
    decay = _each(lambda name, u, p: u + value("wd", name) * p if p.ndim == 2 else u)
    average, adam = optax.ema(b1, debias=False), optax.scale_by_adam(b1, b2, eps)

    def muon(_, u, p):
        if p.ndim < 2:
            return jnp.sign(u)
        return newton_schulz(u) * max(1, p.shape[1] / p.shape[0]) ** 0.5

    def ours():  # It has no settings on a schedule, so some changes change nothing.
        matrices = lambda params: jax.tree.map(lambda p: p.ndim == 2, params)  # noqa: E731
        return optx.adamw(
            rate, weight_decay=value("wd"), b2=USUAL["b2"], mask=matrices, kahan=port.compensated[1]
        )

    middle = {
        "adamw": [adam, decay],
        "adam": [decay, adam],
        "adamax": [decay, optax.scale_by_adamax(b1, b2, eps)],
        "sgd": [decay, optax.trace(b1, port.nesterov)],
        "rmsprop": [decay, optax.scale_by_rms(b2, eps, eps_in_sqrt=False)],
        "lion": [optax.scale_by_lion(b1, b2), decay],
        "lamb": [adam, decay, optax.scale_by_trust_ratio()],
        "muon": [average, _each(muon), decay],
        "signum": [average, optax.scale_by_sign(), decay],
    }
    clip = optax.clip_by_global_norm(value("clip")) if port.clipping else optax.identity()
    double = _each(lambda name, u, p: u * (1 + value("doubled", name)))
    halves = port.has_hook and not (port.change and port.change.what == "hooked")
    hook = _each(lambda name, u, p: u / 2 if halves and name == HOOKED else u)
    if port.algorithm == "ours":
        return optax.chain(hook, clip, double, ours())
    last = optx.kahan() if port.compensated[1] else optax.identity()
    return optax.chain(hook, clip, double, *middle[port.algorithm], optax.scale(-rate), last)


def jax_side(port):
    def init(params):
        return Timed(jnp.zeros((), jnp.int32), _jax_chain(port, jnp.zeros(())).init(params))

    def update(updates, state, params):
        chain = _jax_chain(port, state.iteration.astype(float))
        updates, inner = chain.update(updates, state.inner, params)
        return updates, Timed(state.iteration + 1, inner)

    tx = optax.GradientTransformation(init, update)
    if port.wrapper == "MultiSteps":
        return optax.MultiSteps(tx, port.micro_steps)
    return optax.apply_if_finite(tx, 5) if port.wrapper else tx


def plain_errors(port):
    """Each step's worst error in float64, on small gradients and on large ones."""
    rng, values = np.random.default_rng(port.seed), port.twins.values
    scales = {n: 10 ** -rng.integers(0, 9, v.shape).astype(float) for n, v in values.items()}
    if port.algorithm == "muon":
        scales = {name: np.ones_like(scale) for name, scale in scales.items()}
    size = math.sqrt(sum((scale**2).sum() for scale in scales.values()))

    def errors(norm):
        def gradient(name):
            return norm / size * scales[name] * rng.normal(size=scales[name].shape)

        paths = train(gradient).values()
        moves = [np.diff(path, axis=1) for path in paths]
        gaps = np.transpose([np.linalg.norm(own[0] - own[1], axis=1) for own in moves])
        sizes = np.transpose([np.linalg.norm(own, axis=2).max(axis=0) for own in moves])
        return (gaps / np.maximum(sizes, 1e-2 * sizes.mean(axis=0))).max(axis=1)

    with jax.enable_x64():
        train = _trainer(port, ("float64", "float64"))
        return np.maximum(errors(0.1), errors(1e7))


def plain_drift(port):
    """How far apart the sides end in their own dtypes, as a share of the way that they have come.

    The first figure leaves out one rounding of each parameter, and the second does not.
    """
    rng, values = np.random.default_rng(port.seed), port.twins.values
    train, found = _trainer(port, port.dtypes), []
    for mean in (1.0, 0.25):
        paths = train(lambda name, mean=mean: 0.01 * rng.normal(mean, size=values[name].shape))
        for path in paths.values():
            way = np.linalg.norm(path[:, -1] - path[:, 0], axis=1).max()
            gap = np.abs(path[0, -1] - path[1, -1])
            excess = np.maximum(gap - 2**-7 * np.abs(path[0, -1]), 0)
            found.append(np.linalg.norm([excess, gap], axis=1) / (way or 1))
    return np.max(found, axis=0)


def _trainer(port, dtypes):
    """A function that trains both sides, and gives each tensor as (side, step, element)."""
    twins, tx = port.twins, jax_side(port)
    # Both start from numbers that either dtype holds.
    if "bfloat16" in dtypes:
        twins.values = {
            n: v.astype(jnp.bfloat16).astype("float32") for n, v in twins.values.items()
        }

    @jax.jit
    def jax_step(params, state, grads):
        updates, state = tx.update(twins.tree(dtypes[1], grads), state, params)
        return optax.apply_updates(params, updates), state

    def train(gradient):
        model, params = twins.model(dtypes[0]), twins.tree(dtypes[1])
        make_optimizer, limit = torch_side(port)
        (optimizer, schedulers), state = make_optimizer(model), tx.init(params)
        schedulers = schedulers if isinstance(schedulers, list) else [schedulers]
        history = [(weights(model), twins.from_tree(params))]
        for step in range(port.steps):
            for function in filter(callable, schedulers):
                function(step)
            batches = [{n: gradient(n) for n in twins.values} for _ in range(port.micro_steps)]
            for grads in batches:
                params, state = jax_step(params, state, grads)
            model.zero_grad()
            for name, p in model.named_parameters():
                if p.requires_grad:
                    mean = np.mean([grads[name] for grads in batches], axis=0)
                    p.backward(torch.tensor(mean).to(p.dtype))
            if limit:
                torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
            for scheduler in schedulers:
                if not callable(scheduler):
                    scheduler.step()
            history.append((weights(model), twins.from_tree(params)))
        return {
            name: np.array([[both[side][name].ravel() for both in history] for side in (0, 1)])
            for name in twins.values
        }

    return train
