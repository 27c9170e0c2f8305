"""Statistics, other state and averaged weights cross with the parameters, or are named."""

import warnings

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import optx
from optx import Layout, parity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.linspace(-1, 2, 15, dtype=np.float32).reshape(5, 3)


def normed(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2), nn.BatchNorm1d(2))
    for x in model.state_dict().values():
        if x.is_floating_point():
            x.uniform_(0.5, 2)
    return model.eval()


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        for width in (4, 2):
            x = linen.BatchNorm(use_running_average=True)(linen.Dense(width)(x))
        return x


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up, self.down = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.wide, self.narrow = (
            nnx.BatchNorm(n, use_running_average=True, rngs=rngs) for n in (4, 2)
        )

    def __call__(self, x):
        return self.narrow(self.down(self.wide(self.up(x))))


def linen_shapes():
    return jax.eval_shape(Linen().init, jax.random.key(0), X)


def spelling(way):
    if way == "linen":
        return linen_shapes(), Linen().apply
    module = nnx.eval_shape(Nnx)
    if way == "module":
        return module, lambda module, x: module(x)
    graph, state = nnx.split(module)
    return nnx.to_pure_dict(state) if way == "dict" else state, lambda s, x: nnx.merge(graph, s)(x)


def outputs(model):
    return model(torch.from_numpy(X)).detach()


@pytest.mark.parametrize("way", ["linen", "state", "dict", "module"])
def test_batchnorms_statistics_cross_in_both_directions(way):
    (shapes, apply), model, other = spelling(way), normed(), normed(1)
    assert not parity.match(model, shapes).unpaired
    variables = parity.weights_to_flax(model, shapes)
    np.testing.assert_allclose(apply(variables, X), outputs(model), rtol=1e-5)
    parity.weights_to_torch(variables, other)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_one_layout_serves_the_variables_and_the_parameters_alone():
    model, shapes = normed(), linen_shapes()
    assert parity.match(model, shapes) == parity.match(model, shapes["params"])


def test_statistics_follow_the_layout_of_their_modules_parameters():
    model = nn.ModuleDict({"a": nn.BatchNorm1d(2), "b": nn.BatchNorm1d(2)})
    model.b.running_mean += 5
    zeros = np.zeros(2, np.float32)
    variables = {
        "params": {name: {"scale": zeros, "bias": zeros} for name in "ab"},
        "batch_stats": {name: {"mean": zeros, "var": zeros} for name in "ab"},
    }
    swap = Layout(rename={r"^a\.(weight|bias)": r"=b.\1", r"^b\.(weight|bias)": r"a.\1", "^=": ""})
    moved = parity.weights_to_flax(model, variables, layout=swap)["batch_stats"]
    assert (moved["a"]["mean"].tolist(), moved["b"]["mean"].tolist()) == ([5, 5], [0, 0])


def test_statistics_that_stay_behind_are_named():
    model, names = normed(), r"1\.running_mean, 1\.running_var, 3\.running_mean, 3\.running_var\."
    with pytest.warns(UserWarning, match=f"stay behind in torch: {names} To carry") as caught:
        params = parity.weights_to_flax(model, linen_shapes()["params"])
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match=f"left as they were in torch: {names}"):
        parity.weights_to_torch(params, model)


def test_state_without_a_twin_is_named_and_is_not_paired_by_its_shape():
    model = nn.Sequential(nn.Linear(3, 4))
    model.register_buffer("offsets", torch.ones(4))
    model.register_buffer("table", torch.arange(6))
    model.register_buffer("recomputed", torch.ones(7), persistent=False)
    variables = {
        "params": {"Dense_0": {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}},
        "constants": {"table": jnp.zeros(6, int)},
        "cache": {"last": jnp.zeros(4)},
    }
    with pytest.warns(UserWarning, match=r"in torch: offsets\. .* in Flax: cache/last\.$"):
        moved = parity.weights_to_flax(model, variables)
    assert moved["constants"]["table"].tolist() == list(range(6))
    assert moved["cache"]["last"] is variables["cache"]["last"]
    variables["params"]["extra"] = jnp.zeros(7)
    with pytest.raises(optx.OptxError, match="Flax params/extra"):
        parity.weights_to_flax(model, variables)


def test_random_streams_are_kept_and_named():
    twin = nnx.Dict(fc=nnx.Linear(3, 4, rngs=nnx.Rngs(0)), drop=nnx.Dropout(0.1, rngs=nnx.Rngs(1)))
    model, state = nn.ModuleDict({"fc": nn.Linear(3, 4)}), nnx.state(twin)
    assert not parity.match(model, state).unpaired
    with pytest.warns(UserWarning, match="in Flax: drop/rngs/count, drop/rngs/key"):
        nnx.update(twin, parity.weights_to_flax(model, state))
    np.testing.assert_array_equal(twin.fc.kernel[...], model.fc.weight.detach().T)
    assert twin.drop(X).shape == X.shape


def test_a_count_is_named_only_where_batchnorm_reads_it():
    model = normed()
    model[1].momentum = None
    with pytest.warns(UserWarning, match=r"in torch: 1\.num_batches_tracked\.$"):
        parity.weights_to_flax(model, linen_shapes())


def test_an_equinox_module_keeps_its_functions():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    twin = parity.weights_to_flax(model, eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)))
    np.testing.assert_allclose(jax.vmap(twin)(X), outputs(model), rtol=1e-5)


@pytest.mark.parametrize(
    "rule",
    [{}, {"avg_fn": get_ema_avg_fn(0.9)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}],
    ids=["equal weights", "avg_fn", "multi_avg_fn"],
)
def test_an_average_crosses_under_the_models_own_layout_and_goes_on(rule):
    model, shapes = normed(), linen_shapes()
    layout = parity.match(model, shapes)
    averaged, other = (AveragedModel(normed(seed), use_buffers=True, **rule) for seed in (0, 2))
    for seed in (0, 1):
        averaged.update_parameters(normed(seed))
    with pytest.warns(UserWarning, match=r"stay behind in torch: n_averaged\.$"):
        variables = parity.weights_to_flax(averaged, shapes, layout=layout)
    np.testing.assert_allclose(Linen().apply(variables, X), outputs(averaged.eval()), rtol=1e-5)
    if not rule:
        with pytest.raises(optx.OptxError, match=r"n_averaged.fill_\(n\) first"):
            parity.weights_to_torch(variables, other, layout=layout)
        torch.testing.assert_close(other.module.state_dict(), normed(2).state_dict())
        other.n_averaged.fill_(2)
    parity.weights_to_torch(variables, other, layout=layout)
    for each in (averaged, other):
        each.update_parameters(normed(3))
    torch.testing.assert_close(outputs(other.eval()), outputs(averaged), rtol=0, atol=0)


def test_the_state_of_optaxs_average_is_refused():
    model = normed()
    variables = parity.weights_to_flax(model, linen_shapes())
    with pytest.raises(optx.OptxError, match="starts from zero"):
        parity.weights_to_torch(optax.ema(0.9).init(variables), model)


def test_a_warning_that_is_an_error_changes_nothing():
    model = normed()
    with warnings.catch_warnings(action="ignore"):
        params = parity.weights_to_flax(normed(1), linen_shapes()["params"])
    with pytest.raises(UserWarning, match="running_mean"):
        parity.weights_to_torch(params, model)
    torch.testing.assert_close(model.state_dict(), normed().state_dict(), rtol=0, atol=0)
