"""Pairing torch parameters with Flax leaves."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import optx
from optx import Layout, parity
from optx.demo.models import TorchModel
from parity_tests import transformer
from parity_tests.runs import JaxRun
from parity_tests.twins import weights


def values(p):
    return p.detach().numpy().copy()


def assert_found(model, params):
    layout = parity.match(model, params)
    assert not layout.unpaired, layout
    assert eval(repr(layout)) == layout
    np.testing.assert_equal(JaxRun(None, params, layout, model).weights(params), weights(model))
    return layout


@pytest.mark.parametrize("fresh", [True, False], ids=["as initialised", "trained"])
@pytest.mark.parametrize("way", transformer.LAYOUTS)
def test_renames_stacks_heads_and_fusion_are_found(way, fresh):
    model = TorchModel(transformer.SIZE) if fresh else transformer.torch_model(torch.float32)
    for block in model.blocks if fresh else ():
        nn.init.zeros_(block.attn.qkv.bias)
    assert len(repr(assert_found(model, transformer.twin(way, model))).splitlines()) < 20


def test_swapped_names_and_a_square_kernel_that_was_not_transposed():
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "abc"})
    a, b, c = (values(layer.weight) for layer in model.values())
    params = {"a": {"kernel": b.T}, "b": {"kernel": a.T}, "c": {"kernel": c}}
    assert_found(model, params)
    with pytest.raises(optx.OptxError, match="contradict the weights"):
        parity.match(model, params, layout=Layout(axes={"c": "i o -> o i"}))


def test_linens_automatic_names_convolutions_and_torchs_attention():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.MultiheadAttention(4, 2), nn.Linear(4, 4), nn.LayerNorm(4)
    )
    conv, attention, linear, norm = model
    parts = zip(
        ("query", "key", "value"), np.split(values(attention.in_proj_weight), 3), strict=True
    )
    heads = {name: {"kernel": x.T.reshape(4, 2, 2), "bias": np.zeros((2, 2))} for name, x in parts}
    out = {"kernel": values(attention.out_proj.weight).T.reshape(2, 2, 4), "bias": np.zeros(4)}
    params = {
        "Conv_0": {"kernel": values(conv.weight).transpose(2, 3, 1, 0), "bias": values(conv.bias)},
        "Attention_0": heads | {"out": out},
        "Dense_0": {"kernel": values(linear.weight).T, "bias": values(linear.bias)},
        "LayerNorm_0": {"scale": values(norm.weight), "bias": values(norm.bias)},
    }
    assert_found(model, {"params": params})


def test_shapes_alone_find_stacks_and_heads_but_never_guess():
    with torch.device("meta"):
        model = TorchModel(transformer.SIZE)
    params = transformer.abstract("scanned")[1]
    found = parity.match(model, params)
    assert found.stacked == {"blocks": 0}
    assert len(found.unpaired) == 10
    assert all(
        any(part in name for part in ("qkv", "attn/q", "attn/k", "attn/v"))
        for name in found.unpaired
    )
    assert "# not paired: Flax blocks/attn/k/bias" in repr(found)
    assert not parity.match(model, params, layout=transformer.LAYOUTS["scanned"]).unpaired


def test_two_candidates_are_none():
    model = nn.ModuleDict(
        {
            "a": nn.Linear(4, 4, bias=False),
            "b": nn.Linear(4, 4, bias=False),
            "c": nn.Linear(2, 3, bias=False),
        }
    )
    kernel = {"kernel": jax.ShapeDtypeStruct((4, 4), "float32")}
    found = parity.match(
        model, {"x": kernel, "y": kernel, "z": {"kernel": jax.ShapeDtypeStruct((2, 3), "float32")}}
    )
    assert sorted(name.split()[1] for name in found.unpaired) == [
        "a.weight",
        "b.weight",
        "x/kernel",
        "y/kernel",
    ]


def test_a_tied_weight_under_its_second_name():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.embed.weight
    assert_found(model, {"head": {"embedding": values(model.head.weight)}})
