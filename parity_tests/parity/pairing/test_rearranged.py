"""What real ports do to their weights: reorder, mirror, interleave, fuse, and merge biases."""

import copy
import functools
import pickle

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import optx
import optx_torch
from optx import Layout, parity
from parity_tests.parity.pairing.test_match_by_use import X, assert_same_outputs, compact, match
from parity_tests.support.model_twins import IMAGES, Twins, on_images, with_linen

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def flattened(epsilon=1e-5):
    def function(x):
        x = linen.GroupNorm(1, epsilon=epsilon)(linen.Conv(3, (3, 3), 4, 1)(x))
        return linen.Dense(5)(jnp.tanh(x).reshape(2, -1))

    layers = nn.Conv2d(3, 3, 3, 4, 1), nn.GroupNorm(1, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 5)
    return with_linen(nn.Sequential(*layers), compact(function), IMAGES, on_images)


def mirrored(channels=3):
    twin = linen.ConvTranspose(channels, (3, 3), (2, 2), "VALID")
    return with_linen(
        nn.ConvTranspose2d(3, channels, 3, 2),
        twin,
        IMAGES,
        lambda m: on_images(m).permute(0, 2, 3, 1),
    )


def attend(q, k, v):
    """Four query heads, which share two key-value heads."""
    q, k, v = (x.reshape(3, 5, -1, 2) for x in (q, k, v))
    if isinstance(q, torch.Tensor):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)
    return jax.nn.dot_product_attention(q, k, v).reshape(3, 5, 8)


def interleaved():
    """As InternLM2 stores `wqkv`: each group has its queries, then its key and its value."""

    def in_torch(model):
        groups = model.wqkv(torch.from_numpy(X)).reshape(3, 5, 2, 8)
        return model.wo(attend(*groups.split([4, 2, 2], -1)))

    twin = compact(lambda x: linen.Dense(8)(attend(*(linen.Dense(n)(x) for n in (8, 4, 4)))))
    return with_linen(
        nn.ModuleDict({"wqkv": nn.Linear(8, 16), "wo": nn.Linear(8, 8)}), twin, X, in_torch
    )


def fused_in_flax(scanned=False):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _=None):
            parts = jnp.split(linen.Dense(16, name="qkv")(x), [8, 12], -1)
            return x + linen.Dense(8)(attend(*parts)), None

    def in_jax(x):
        if scanned:
            return linen.scan(Block, {"params": 0}, split_rngs={"params": True}, length=2)()(
                x, None
            )[0]
        return Block()(Block()(x)[0])[0]

    def in_torch(model):
        x = torch.from_numpy(X)
        for block in model:
            x = x + block.o(attend(block.q(x), block.k(x), block.v(x)))
        return x

    widths = {"q": 8, "k": 4, "v": 4, "o": 8}
    blocks = (nn.ModuleDict({x: nn.Linear(8, n) for x, n in widths.items()}) for _ in range(2))
    return with_linen(nn.ModuleList(blocks), compact(in_jax), X, in_torch)


def written_to_a_map():
    def function(x):
        return linen.Conv(2, (3, 3))(jnp.tanh(linen.Dense(12)(x)).reshape(5, 2, 2, 3))

    model = nn.Sequential(
        nn.Linear(8, 12), nn.Tanh(), nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 2, 3, 1, 1)
    )
    return with_linen(
        model, compact(function), X[0], lambda m: m(torch.tensor(X[0])).permute(0, 2, 3, 1)
    )


def fused_in_two_orders():
    """torch has q, k and v head by head, as GPT-NeoX does."""

    def in_torch(model):
        return model.o(attend(*model.qkv(torch.tensor(X)).view(3, 5, 4, 3, 2).unbind(3)))

    twin = compact(lambda x: linen.Dense(8)(attend(*jnp.split(linen.Dense(24)(x), 3, -1))))
    return with_linen(
        nn.ModuleDict({"qkv": nn.Linear(8, 24), "o": nn.Linear(8, 8)}), twin, X, in_torch
    )


def stacked_in_flax():
    def in_torch(model):
        return model.o(attend(*(model[name](torch.tensor(X)) for name in "qkv")))

    twin = compact(
        lambda x: linen.Dense(8)(attend(*jnp.unstack(linen.DenseGeneral((3, 4, 2))(x), axis=2)))
    )
    return with_linen(nn.ModuleDict({name: nn.Linear(8, 8) for name in "qkvo"}), twin, X, in_torch)


def recurrent(kind, cell, **keywords):
    def function(x):
        for _ in range(keywords.get("num_layers", 1)):
            rnn = linen.RNN(cell(8))
            x = (
                linen.Bidirectional(rnn, linen.RNN(cell(8))) if "bidirectional" in keywords else rnn
            )(x)
        return x

    model, x = kind(8, 8, batch_first=True, **keywords), X[:, :3]
    return with_linen(model, compact(function), x, lambda model: model(torch.tensor(x))[0])


def nnx_lstm():
    twin = nnx.eval_shape(lambda: nnx.OptimizedLSTMCell(8, 4, rngs=nnx.Rngs(0)))
    graph, shapes = nnx.split(twin)
    h, c = X[1, :, :4], X[2, :, :4]

    def in_torch(model):
        return model(torch.tensor(X[0]), (torch.tensor(h), torch.tensor(c)))[0]

    return Twins(
        nn.LSTMCell(8, 4), shapes, in_torch, lambda x: nnx.merge(graph, x)((c, h), X[0])[1]
    )


TWINS = {
    "flattened": flattened,
    "mirrored": mirrored,
    "mirrored, with other channels": functools.partial(mirrored, 4),
    "interleaved": interleaved,
    "fused in Flax": fused_in_flax,
    "fused in a scanned stack": functools.partial(fused_in_flax, scanned=True),
    "written to a map": written_to_a_map,
    "fused in two orders": fused_in_two_orders,
    "stacked in Flax": stacked_in_flax,
    "LSTM": functools.partial(recurrent, nn.LSTM, linen.OptimizedLSTMCell, num_layers=2),
    "GRU": functools.partial(recurrent, nn.GRU, linen.GRUCell, bidirectional=True),
    "RNN": functools.partial(recurrent, nn.RNN, linen.SimpleCell),
    "NNX's LSTM": nnx_lstm,
}


@functools.cache
def paired(name):
    torch.manual_seed(0)
    twins = TWINS[name]()
    return twins, match(twins)


@pytest.mark.parametrize("name", TWINS)
def test_they_pair_and_their_weights_cross_both_ways(name):
    twins, layout = paired(name)
    assert_same_outputs(twins, layout)
    other = TWINS[name]().model
    parity.weights_to_torch(
        parity.weights_to_flax(twins.model, twins.shapes, layout=layout), other, layout=layout
    )
    torch.testing.assert_close(twins.in_torch(other), twins.in_torch(twins.model))


def test_the_layouts_say_so_in_few_words():
    assert "(a0 a1=3) b -> b (a1 a0)" in paired("flattened")[1].axes.values()
    assert list(paired("mirrored")[1].axes.values()) == ["a b c d -> c d -a -b"]
    assert paired("interleaved")[1].interleaved == {"wqkv": 2}
    assert paired("fused in Flax")[1].split == {"qkv": {"qkv_q": 2, "qkv_k": 1, "qkv_v": 1}}


def loss_of(twins):
    return lambda m: twins.in_torch(m).sin().sum(), lambda v: jnp.sin(twins.in_jax(v)).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flattened", "interleaved", "fused in Flax"])
def test_they_compare_as_the_same_under_the_printed_layout(name):
    twins, layout = paired(name)
    report = parity.compare(
        twins.model, twins.shapes, loss=loss_of(twins), layout=eval(repr(layout))
    )
    assert (report.verdict, report.layout) == ("same", layout)


def test_a_fault_just_before_a_flattened_map():
    twins = flattened(epsilon=1e-3)
    (finding,) = parity.compare(twins.model, twins.shapes, loss=loss_of(twins)).findings
    assert (finding.parameters, finding.jax_value) == (("1.weight", "1.bias"), 1e-3)
    assert finding.gap < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [optx.AdamW(), optx.Adafactor(), optx.Muon()], ids=type)
@pytest.mark.parametrize("name", ["flattened", "mirrored", "interleaved"])
def test_a_run_crosses_and_goes_on_alike(name, algorithm):
    twins, layout = paired(name)
    model, (in_torch, in_jax) = copy.deepcopy(twins.model), loss_of(twins)
    groups = [optx.Group(algorithm, where=optx.Key("kernel")), optx.Group(optx.SGD())]
    recipe = optx.Recipe(groups, schedule=optx.schedules.constant(1e-2))
    optimizer, tx = optx_torch.build(recipe, model)[0], optx.build(recipe, layout=layout)

    def step():
        optimizer.zero_grad()
        in_torch(model).backward()
        optimizer.step()

    step()
    params = parity.weights_to_flax(model, twins.shapes, layout=layout)
    state = parity.to_optax(model, optimizer, params, tx, layout=layout)
    updates = jax.jit(lambda p: tx.update(jax.grad(in_jax)(p), state, p)[0])(params)
    step()
    after = parity.weights_to_flax(model, twins.shapes, layout=layout)
    tolerance = 5e-2 if isinstance(algorithm, optx.Muon) else 1e-3
    for new, old, update in zip(*map(jax.tree.leaves, (after, params, updates)), strict=True):
        assert np.linalg.norm(new - old - update) <= tolerance * np.linalg.norm(update) + 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flattened", "interleaved", "fused in Flax"])
@pytest.mark.parametrize("decay", [0.01, 0.1])
def test_the_check_takes_them(name, decay):
    twins, layout = paired(name)
    report = parity.check(
        twins.model,
        lambda model: torch.optim.AdamW(model.parameters(), 0.1),
        twins.shapes,
        optax.adamw(0.1, weight_decay=decay),
        layout=layout,
        total_steps=2,
    )
    assert report.verdict == ("same" if decay == 0.01 else "different")


def test_a_layout_that_was_pickled_without_the_newer_parts():
    old = Layout({"blocks": 0})
    for name in ("split", "interleaved", "unproved"):
        del vars(old)[name]
    assert repr(pickle.loads(pickle.dumps(old))) == repr(Layout({"blocks": 0}))


def test_the_engine_refuses_a_leaf_that_is_split():
    twins, layout = paired("fused in Flax")
    with pytest.raises(optx.OptxError, match=r"splits Block_0/qkv/bias .* Leave out split"):
        jax.eval_shape(optx.adamw(0.1, weight_decay=0, layout=layout).init, twins.shapes)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"axes": {"w": "(s c) o -> o (c s)"}}, "size of all parts"),
        ({"axes": {"w": "(s c=2) o -> o c s"}}, "merge the parts"),
        ({"axes": {"w": "(s c=2) o -> o (-c s)"}}, "not split"),
        ({"axes": {"w": "(s c=0) o -> o (c s)"}}, "each axis once"),
        ({"axes": {"w": "(s c=3) o -> o (c s)"}}, "length 4 by the factor 3"),
        ({"interleaved": {"qkv": 2}}, "no entry of fused"),
        ({"split": {"kernel": {"a": 1}}}, "two or more new names"),
        ({"split": {"kernel": {"a": 1, "b": 0.5}}}, r"split\['kernel'\]\['b'\]"),
        ({"split": {"kernel": {"a": 1, "b": 2}}}, "cannot make 3 shares"),
    ],
)
def test_what_cannot_be_meant_is_refused(parts, message):
    shapes = {"kernel": jax.ShapeDtypeStruct((4, 2), "float32")}
    with pytest.raises(optx.OptxError, match=message):
        parity.weights_to_flax(nn.Linear(4, 2, bias=False), shapes, layout=Layout(**parts))
