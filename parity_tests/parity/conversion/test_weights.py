"""Weights cross right, or are refused before anything changes."""

import copy

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import optx
from optx import Layout, parity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 3, 2)).astype(np.float32)


def first(x):
    return x.transpose(0, 3, 1, 2)


def flatten(x, like_torch):
    x = linen.Conv(3, (2, 2), padding="VALID")(x)
    return linen.Dense(5)((first(x) if like_torch else x).reshape(2, -1))


def unflatten(x, like_torch):
    x = linen.Dense(12)(x[:, 0, 0])
    x = x.reshape(2, 3, 2, 2).transpose(0, 2, 3, 1) if like_torch else x.reshape(2, 2, 2, 3)
    return first(linen.Conv(4, (2, 2), padding="VALID")(x))


def transposed(features):
    def function(x, like_torch):
        layer = linen.ConvTranspose(features, (3, 3), padding="VALID", transpose_kernel=like_torch)
        return first(layer(x))

    return function


class Corner(nn.Module):
    def forward(self, x):
        return x[:, :, 0, 0]


PORTS = {
    "flatten": (flatten, lambda: [nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 5)]),
    "unflatten": (
        unflatten,
        lambda: [Corner(), nn.Linear(2, 12), nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 4, 2)],
    ),
    "equal channels": (transposed(2), lambda: [nn.ConvTranspose2d(2, 2, 3)]),
    "one channel": (transposed(1), lambda: [nn.ConvTranspose2d(2, 1, 3)]),
}


def port(name, like_torch):
    function, layers = PORTS[name]

    class Twin(linen.Module):
        @linen.compact
        def __call__(self, x):
            return function(x, like_torch)

    torch.manual_seed(0)
    forward = (lambda m: m(torch.from_numpy(first(IMAGES))), lambda v: Twin().apply(v, IMAGES))
    return nn.Sequential(*layers()), jax.eval_shape(Twin().init, jax.random.key(0), IMAGES), forward


def filled(shapes):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)


def assert_crosses_both_ways(model, shapes, forward, layout):
    moved, params = parity.weights_to_flax(model, shapes, layout=layout), filled(shapes)
    np.testing.assert_allclose(forward[1](moved), forward[0](model).detach(), atol=1e-5)
    parity.weights_to_torch(params, model, layout=layout)
    np.testing.assert_allclose(forward[1](params), forward[0](model).detach(), atol=1e-5)


@pytest.mark.parametrize("name", PORTS)
def test_a_kernel_in_another_order_is_refused_though_its_shape_fits(name):
    model, shapes, _ = port(name, like_torch=False)
    before = copy.deepcopy(model.state_dict())
    for layout in None, parity.match(model, shapes):
        with pytest.raises(optx.OptxError, match=r"\d\.weight.*forward="):
            parity.weights_to_flax(model, shapes, layout=layout)
        with pytest.raises(optx.OptxError, match=r"\d\.weight.*forward="):
            parity.weights_to_torch(filled(shapes), model, layout=layout)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flatten", "unflatten", "equal channels"])
def test_a_twin_in_torchs_order_crosses_with_the_axes_that_the_error_gives(name):
    model, shapes, forward = port(name, like_torch=True)
    with pytest.raises(optx.OptxError, match="do not tell in which order") as caught:
        parity.weights_to_flax(model, shapes)
    assert_crosses_both_ways(model, shapes, forward, eval(str(caught.value).partition("\n")[2]))


@pytest.mark.parametrize("name", ["flatten", "equal channels"])
def test_a_layout_that_a_run_or_equal_values_proved_says_so_when_pasted(name):
    model, shapes, forward = port(name, like_torch=True)
    layout = parity.match(model, shapes, forward=forward)
    assert parity.match(model, parity.weights_to_flax(model, shapes, layout=layout)) == layout
    assert_crosses_both_ways(model, shapes, forward, eval(repr(layout)))


def test_a_transposed_convolution_whose_shape_tells_needs_no_layout():
    assert_crosses_both_ways(*port("one channel", like_torch=True), None)


def test_an_optimizer_is_checked_whatever_the_order():
    model, shapes, _ = port("one channel", like_torch=False)
    report = parity.check(
        model, lambda m: torch.optim.SGD(m.parameters(), 0.1), shapes, optax.sgd(0.1), total_steps=2
    )
    assert report.verdict == "same"


def spelled(layers):
    """A model, and the shapes of the Flax twin that has its names."""
    model, shapes = nn.ModuleDict(layers), {}
    for name, p in model.named_parameters():
        shape = (*p.shape[2:], *p.shape[1::-1])
        key = name.replace("weight", "kernel" if p.ndim > 1 else "scale")
        shapes[key.replace(".", "/")] = jax.ShapeDtypeStruct(shape, "float32")
    return model, shapes


@pytest.mark.parametrize(
    "layers",
    [
        {"fc": nn.Linear(12, 5), "conv": nn.Conv2d(2, 3, 2)},
        {"conv": nn.Conv1d(2, 3, 2), "norm": nn.LayerNorm(12), "fc": nn.Linear(12, 12)},
        {"wide": nn.Conv2d(2, 12, 2), "conv": nn.Conv2d(12, 3, 1), "fc": nn.Linear(12, 5)},
        {"conv": nn.Conv2d(2, 3, 2), "fc": nn.Linear(12 + 1, 5)},
        {"conv": nn.Conv2d(2, 3, 2), "gate": nn.Linear(3, 3), "fc": nn.Linear(12, 5)},
    ],
    ids=["defined first", "normed", "as wide as a convolution", "joined to more", "after a gate"],
)
def test_a_flattened_feature_map_is_found_wherever_it_is(layers):
    with pytest.raises(optx.OptxError, match=r"holds fc\.weight\. A linear layer"):
        parity.weights_to_flax(*spelled(layers))


def test_pooled_features_tokens_and_a_twin_with_channels_first_need_no_layout():
    layers = {"stem": nn.Conv2d(3, 2, 2), "conv": nn.Conv2d(2, 4, 2), "up": nn.Linear(4, 16)}
    parity.weights_to_flax(*spelled(layers | {"down": nn.Linear(16, 4), "head": nn.Linear(4, 9)}))
    key = jax.random.key(0)
    twin = eqx.filter_eval_shape(
        lambda: [eqx.nn.Conv2d(2, 3, 2, use_bias=False, key=key), eqx.nn.Linear(12, 5, key=key)]
    )
    parity.weights_to_flax(nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.Linear(12, 5)), twin)


def holding(values, dtype):
    """A model with a parameter that crosses first, and these values in a buffer."""
    model = nn.Module()
    model.a = nn.Parameter(torch.ones(2))
    model.register_buffer("b", torch.tensor(values, dtype=getattr(torch, dtype)))
    return model


def tree(values, dtype):
    return {"a": np.zeros(2, np.float32), "b": np.array(values, jnp.dtype(dtype))}


@pytest.mark.parametrize(
    ("values", "wide", "narrow"),
    [
        ([1.0, 1e5], "float32", "float16"),
        ([-1e5, np.nan, np.inf], "bfloat16", "float16"),
        ([np.finfo("float32").min], "float32", "bfloat16"),
        ([0.0, 1e39], "float64", "float32"),
        ([0, 2**31], "int64", "int32"),
    ],
)
def test_a_value_that_overflows_its_twins_dtype_is_refused(values, wide, narrow):
    zeros, message = [0] * len(values), f"b holds .* overflows the {narrow}"
    with pytest.raises(optx.OptxError, match=message):
        parity.weights_to_flax(holding(values, wide), tree(zeros, narrow))
    model = holding(zeros, narrow)
    with pytest.raises(optx.OptxError, match=message):
        parity.weights_to_torch(tree(values, wide), model)
    assert model.a.tolist() == [1, 1]


def test_float64_overflows_where_jax_has_it_switched_off():
    with pytest.raises(optx.OptxError, match="overflows the float32"):
        parity.weights_to_flax(holding([1e39], "float64"), tree([0], "float64"))


def test_values_that_only_round_and_infinities_cross():
    values, expected = [65519.0, -np.inf, 1e-30], [65504, -np.inf, 0]
    moved = parity.weights_to_flax(holding(values, "float32"), tree([0] * 3, "float16"))
    model = holding([0] * 3, "float16")
    parity.weights_to_torch(tree(values, "float32"), model, layout=Layout())
    assert moved["b"].tolist() == model.b.tolist() == expected
