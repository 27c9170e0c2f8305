"""SGD, Adam, NAdamW, Lion, Lamb, Adafactor and Optax's Muon against their live originals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimi
import pytest
import torch
import transformers

import optx
from optx import schedules
from optx.parity.adapters.torch_precision import in_float64
from parity_tests.support import contract, torch_paths
from parity_tests.support.drawn_ports import Counting
from parity_tests.support.twins import SMALL, Twins

STEPS, WD = 12, 0.1
RATE = schedules.warmup_cosine(0.02, total_steps=STEPS, warmup_steps=2, start_ratio=0.1)
MOMENTUM = schedules.linear(0.85, 0.95, total_steps=8)
DECAY = schedules.linear(0.2, 0.0, total_steps=STEPS)
MATRICES = Twins.random({"a.weight": ("linear", (16, 6)), "b.weight": ("linear", (6, 16))})
LAYER = Twins.random({"up.weight": ("linear", (16, 6)), "up.bias": ("linear", (16,))})
SHAPES = Twins.random(
    {
        "a.weight": ("linear", (16, 6)),
        "a.bias": ("linear", (16,)),
        "c.weight": ("conv", (7, 5, 3, 2)),
    }
)
SHAPES.values["a.bias"] *= 0
DION = [(4.0848, -6.8946, 2.927), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037)]


def in_torch(cls, settings=lambda step: {}, *, rate=RATE, **options):
    def make(model):
        optimizer = cls(model.parameters(), **({"lr": 1.0} if rate else {}), **options)

        def prepare(step):
            optimizer.param_groups[0].update(settings(step), **({"lr": rate(step)} if rate else {}))

        return optimizer, Counting(prepare)

    return make


def hf(**options):
    return in_torch(transformers.Adafactor, weight_decay=WD, **options)


def stock_muon(**options):
    return optax.contrib.muon(RATE, weight_decay=WD, **options)


def case(original, algorithm, alias, twins=LAYER, weight_decay=WD, rate=RATE, float32=False):
    recipe = optx.Recipe([optx.Group(algorithm, weight_decay=weight_decay)], rate)
    return (
        original,
        recipe,
        alias(rate, weight_decay=weight_decay, layout=twins.layout),
        twins,
        float32,
    )


def alias(function, **settings):
    return lambda *args, **options: function(*args, **options, **settings)


def both(cls, function, **settings):
    return cls(**settings), alias(function, **settings)


SGD, HF = torch.optim.SGD, {"form": "transformers"}
CASES = {
    "SGD": case(in_torch(SGD, weight_decay=WD), optx.SGD(), optx.sgd),
    "SGD, dampened": case(
        in_torch(SGD, momentum=0.9, dampening=0.2, weight_decay=WD),
        *both(optx.SGD, optx.sgd, momentum=0.9, dampening=0.2),
    ),
    "SGD, Nesterov on a schedule": case(
        in_torch(
            SGD, lambda t: {"momentum": MOMENTUM(t)}, momentum=0.9, nesterov=True, weight_decay=WD
        ),
        *both(optx.SGD, optx.sgd, momentum=MOMENTUM, nesterov=True),
    ),
    "Adam with L2": case(
        in_torch(torch.optim.Adam, weight_decay=WD), optx.AdamW(decay_by="gradient"), optx.adam
    ),
    "AdamW on schedules": case(
        in_torch(
            torch.optim.AdamW, lambda t: {"betas": (MOMENTUM(t),) * 2, "weight_decay": DECAY(t)}
        ),
        *both(optx.AdamW, optx.adamw, b1=MOMENTUM, b2=MOMENTUM),
        weight_decay=DECAY,
    ),
    "NAdamW": case(optax.nadamw(RATE, weight_decay=WD), optx.AdamW(nesterov=True), optx.nadamw),
    "Lion in Optax": case(optax.lion(RATE, weight_decay=WD), optx.Lion(), optx.lion),
    "Lion in optimi": case(in_torch(optimi.Lion, weight_decay=WD), optx.Lion(), optx.lion),
    "Lamb": case(optax.lamb(RATE, weight_decay=WD), optx.Lamb(), optx.lamb, SHAPES),
    # Optax works out Adafactor's decay, 1 - t^-0.8, in float32.
    "Adafactor": case(
        optax.adafactor(RATE), optx.Adafactor(), optx.adafactor, SHAPES, 0.0, float32=True
    ),
    "Adafactor, factored": case(
        optax.adafactor(RATE, 4, 0.7, -3, False, 0.5, 0.9, jnp.float64, 1e-3),
        *both(
            optx.Adafactor,
            optx.adafactor,
            min_dim_size_to_factor=4,
            decay_rate=0.7,
            decay_offset=-3,
            multiply_by_parameter_scale=False,
            clipping_threshold=0.5,
            momentum=0.9,
        ),
        SHAPES,
        1e-3,
        float32=True,
    ),
    "Adafactor in transformers": case(
        hf(relative_step=False, beta1=0.9),
        *both(optx.Adafactor, optx.adafactor, momentum=0.9, **HF),
        SHAPES,
    ),
    "Adafactor with a relative step": case(
        hf(rate=None),
        *both(optx.Adafactor, optx.adafactor, relative_step=True, **HF),
        SHAPES,
        rate=schedules.constant(1.0),
    ),
    "Adafactor with its own warm-up": case(
        hf(rate=None, warmup_init=True, scale_parameter=False),
        *both(
            optx.Adafactor,
            optx.adafactor,
            relative_step=True,
            warmup_init=True,
            multiply_by_parameter_scale=False,
            **HF,
        ),
        SHAPES,
        rate=schedules.constant(1.0),
    ),
    "Optax's Muon": case(stock_muon(), *both(optx.Muon, optx.muon, form="optax"), MATRICES),
    "Optax's Muon with a table": case(
        stock_muon(ns_coeffs=DION, ns_steps=3, nesterov=False),
        *both(optx.Muon, optx.muon, form="optax", ns_coefficients=DION, nesterov=False),
        MATRICES,
    ),
    "torch's Muon with other coefficients": case(
        in_torch(torch.optim.Muon, ns_coefficients=(2.0, -1.5, 0.5), weight_decay=WD),
        *both(optx.Muon, optx.muon, ns_coefficients=(2.0, -1.5, 0.5)),
        MATRICES,
    ),
}
FLOAT32_SCALAR = 5e-7
"""What a few roundings of a scalar to float32 leave in an update."""


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_equals_its_original(name):
    original, recipe, function, twins, has_float32_scalar = CASES[name]
    theirs = (
        partial(twins.run_torch, original) if callable(original) else twins.jax_runner(original)
    )
    in_jax = twins.jax_runner(recipe)
    for kind in ("ordinary", "zero", "tiny", "spiky"):
        gradients = twins.gradients(STEPS, kind)
        with in_float64():
            expected = theirs(gradients)
        runs = [in_jax(gradients)]
        for path in torch_paths.PATHS:
            with pytest.MonkeyPatch.context() as patch:
                torch_paths.take(path, patch)
                runs.append(twins.run_torch(recipe, gradients))
        if kind == "ordinary":
            runs.append(twins.run_jax(function, gradients))
            for run in (twins.run_torch, twins.run_jax):
                twins.assert_close(run(recipe, gradients, "float32"), expected, STEPS, "float32")
        for got in runs:
            worst = max(twins.errors(got, expected, STEPS).values())
            assert worst <= (FLOAT32_SCALAR if has_float32_scalar else contract.FLOAT64), kind


def test_the_whole_of_optaxs_muon_is_as_the_manual_gives_it():
    twins = Twins.random({"a.weight": ("linear", (16, 6)), "a.bias": ("linear", (16,))})
    matrices, gradients = optx.Ndim(min=2, max=2), twins.gradients(STEPS)
    rest = optx.AdamW(nesterov=True)
    tx = optx.muon(RATE, weight_decay=WD, form="optax", where=matrices, rest=rest, mask=matrices)
    got, expected = (twins.run_jax(side, gradients) for side in (tx, stock_muon()))
    assert max(twins.errors(got, expected, STEPS).values()) <= contract.FLOAT64


@pytest.mark.parametrize(("steps", "within"), [(5, 0.15), (8, 1e-4), (10, 1e-9)])
def test_the_polar_express_converges_to_the_polar_factor(steps, within):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(12, 30)), full_matrices=False)
    x = u @ np.diag(np.geomspace(1, 3e-3, 12)) @ vt
    got = optx.Ops().orthogonalize(x, steps, "polar_express")
    assert np.linalg.norm(got - u @ vt, 2) < within


def test_cautious_decay_spares_what_the_step_moves_away_from_0():
    twins = Twins({"w": "bare"}, {"w": np.array([1.0, 1.0, -1.0, 1.0])})
    group = optx.Group(optx.SGD(decay_by="lr"), weight_decay=0.5, cautious_decay=True)
    recipe, grads = (
        optx.Recipe([group], schedules.constant(0.1)),
        [{"w": np.array([1.0, -1, -1, 0])}],
    )
    for run in (twins.run_torch, twins.run_jax):
        assert run(recipe, grads)["w"] == pytest.approx([0.85, 1.1, -0.85, 1])


FUNCTIONS = [
    optx.sgd,
    optx.adam,
    optx.adamw,
    optx.nadamw,
    optx.stable_adamw,
    optx.adamw_scale,
    optx.lion,
    optx.lamb,
    optx.muon,
    optx.adafactor,
]


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_inject_hyperparams_needs_no_static_args_for_numbers(function):
    has_momentum = function in (optx.sgd, optx.muon, optx.adafactor)
    key, extra = (
        "momentum" if has_momentum else "b1",
        {"nesterov": True} if function is optx.sgd else {},
    )
    static = "min_dim_size_to_factor" if function is optx.adafactor else ()
    ramp, gradients = optax.linear_schedule(0.85, 0.95, 8), LAYER.gradients(STEPS)
    expected = LAYER.run_jax(
        function(RATE, weight_decay=DECAY, **{key: MOMENTUM}, **extra), gradients
    )
    for make in (function, optax.inject_hyperparams(function, static)):
        got = LAYER.run_jax(
            make(RATE, weight_decay=DECAY, **{key: ramp}, **extra), gradients, "float32"
        )
        LAYER.assert_close(got, expected, STEPS, "float32")


def test_a_sweep_under_vmap(x64):
    params = LAYER.tree()

    def last_update(function, b1, b2, decay):
        tx = function(0.1, b1=b1, b2=b2, weight_decay=decay)
        _, state = tx.update(params, tx.init(params), params)
        return tx.update(jax.tree.map(jnp.cos, params), state, params)[0]["up"]["kernel"]

    sweep = jnp.array([0.0, 0.9]), jnp.array([0.95, 0.999]), jnp.array([0.1, 0.0])
    ours, theirs = (
        jax.vmap(last_update, (None, 0, 0, 0))(f, *sweep) for f in (optx.adamw, optax.adamw)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-11)


def test_scale_by_stands_in_for_scale_by_adam():
    def chain(direction):
        parts = (
            optax.clip_by_global_norm(1),
            direction,
            optax.add_decayed_weights(WD),
            optax.scale(-0.1),
        )
        return optax.apply_if_finite(optax.MultiSteps(optax.chain(*parts), 2), 3)

    gradients, params = SMALL.gradients(STEPS), SMALL.tree("float32")
    got, expected = (
        SMALL.run_jax(chain(d), gradients)
        for d in (optx.scale_by(optx.AdamW()), optax.scale_by_adam())
    )
    SMALL.assert_close(got, expected, STEPS)
    tx = optx.scale_by(optx.Lion())
    assert (
        tx.update(params, tx.init(params))[0]["up"]["bias"] == jnp.sign(params["up"]["bias"])
    ).all()
    tx = optx.scale_by(optx.Lamb())
    with pytest.raises(optx.OptxError, match="Lamb needs params"):
        tx.update(params, tx.init(params))
