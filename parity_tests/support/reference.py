"""A recipe carried out on NumPy, as the manual defines it, with none of the engines' code.

It takes from optx only what a recipe states: the algorithm's own function and the schedules'
values. The settings, the decay, the clipping and the `ops` are written out again here.
"""

import dataclasses
from types import SimpleNamespace

import numpy as np


def hypers(algorithm):
    """The range of each setting that was declared with `optx.hyper`."""
    fields = dataclasses.fields(algorithm)
    return {field.name: field.metadata["within"] for field in fields if "within" in field.metadata}


def decay_by(algorithm):
    return getattr(algorithm, "decay_by", "lr")


def _newton_schulz(x, triples, norm):
    """A tensor with more than two axes is taken for a convolution's, which is one matrix."""
    u = x.reshape(len(x), -1) / norm
    for a, b, c in triples:
        gram = u @ u.T
        u = a * u + (b * gram + c * gram @ gram) @ u
    return u.reshape(x.shape)


def _orthogonalize(x, steps=5, coefficients=None):
    triples = [coefficients or (3.4445, -4.775, 2.0315)] * steps
    return _newton_schulz(x, triples, max(np.linalg.norm(x), 1e-7))


def _muon_direction(x, muon):
    stated = muon._iteration()
    norm = stated.safety * np.linalg.norm(x)
    norm = norm + stated.guard if stated.adds_guard else max(norm, stated.guard)
    return _newton_schulz(x, stated.triples, norm) * muon.factor(len(x), x[0].size)


def _reduction(function):
    def reduce(x, axis=None):
        if axis is None:
            return function(x)
        return function(x, axis if isinstance(axis, int) else tuple(axis), keepdims=True)

    return reduce


def _eigh(x):
    values, vectors = np.linalg.eigh(x)
    return values[::-1], vectors[:, ::-1]


_sum, _mean = _reduction(np.sum), _reduction(np.mean)
OPS = SimpleNamespace(
    **{name: getattr(np, name) for name in ("sqrt", "sign", "maximum", "minimum", "where")},
    **{name: getattr(np, name) for name in ("abs", "matmul", "eye", "arange", "take_along_axis")},
    epsilon=lambda: np.finfo(float).eps,
    when=lambda condition, work, otherwise: work() if condition else otherwise,
    lerp=lambda a, b, weight: (1 - weight) * a + weight * b,
    eigh=_eigh,
    qr=np.linalg.qr,
    argsort=lambda x, axis: np.argsort(x, axis, stable=True),
    max=_reduction(np.max),
    sum=_sum,
    mean=_mean,
    norm=lambda x, axis=None: np.sqrt(_sum(x * x, axis)),
    rms=lambda x, axis=None: np.sqrt(_mean(x * x, axis)),
    orthogonalize=_orthogonalize,
    _muon_direction=_muon_direction,
    _gradient_again=lambda g: g,
)


class Settings(SimpleNamespace):
    def decay(self, p, direction):
        spared = self.cautious & (direction * p <= 0)
        return np.where(spared, 0.0, self.weight_decay * p)

    def descent(self, p, direction):
        return -self.lr * (direction + self.decay(p, direction))


def _at(setting, step):
    return setting(step) if callable(setting) else setting


def _update(group, curve, is_decayed, step, g, state, p):
    algorithm, t = group.algorithm, step + 1 - group.start_step
    decay = _at(group.weight_decay, step) if is_decayed else 0.0
    if decay_by(algorithm) == "schedule":
        decay /= curve.peak * group.lr_scale
    elif decay_by(algorithm) == "gradient":
        g, decay = g + decay * p, 0.0
    ranges = hypers(algorithm)
    now = {name: _at(getattr(algorithm, name), step) for name in ranges}
    betas = {name: x for name, x in now.items() if ranges[name] == "beta" and x is not None}
    h = Settings(
        t=t,
        lr=curve(step) * group.lr_scale,
        weight_decay=decay,
        cautious=group.cautious_decay,
        bias_correction={name: 1 - beta**t for name, beta in betas.items()},
        **now,
    )
    return algorithm.step(OPS, g, state, p, h)


def _fresh_state(algorithm, p):
    def fresh(slot):
        shape = p.shape if slot.shape is None else slot.shape
        if callable(slot.start):
            return slot.start(OPS, shape)
        return p if slot.start == "parameter" else np.full(shape, slot.start)

    return {name: fresh(slot) for name, slot in algorithm.state(p.shape).items()}


def _as_it_is_seen(algorithm, x):
    return x.reshape(len(x), -1) if algorithm.takes_matrices and x.ndim > 2 else x


def run(recipe, groups, decayed, values, gradients):
    """The weights at the end. The caller says who is in which group, and who is decayed."""
    shapes = {name: x.shape for name, x in values.items()}
    values = {
        n: _as_it_is_seen(groups[n].algorithm, x.astype("float64")) for n, x in values.items()
    }
    states = {name: _fresh_state(groups[name].algorithm, p) for name, p in values.items()}
    for step, given in enumerate(gradients):
        grads = {n: g.astype("float64") for n, g in given.items() if step >= groups[n].start_step}
        norm = np.sqrt(sum((g * g).sum() for g in grads.values()))
        scale = min(1, recipe.clip_norm / (norm + recipe.clip_eps))
        for name, g in grads.items():
            group, p = groups[name], values[name]
            curve = group.schedule or recipe.schedule
            change, states[name] = _update(
                group, curve, name in decayed, step, g.reshape(p.shape) * scale, states[name], p
            )
            values[name] = p + change
    return {name: x.reshape(shapes[name]) for name, x in values.items()}
