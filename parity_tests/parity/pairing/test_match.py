"""Pairing torch parameters with Flax leaves."""

import cProfile
import dataclasses

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import optx
from optx import Layout, parity
from optx.demo.models import TorchModel
from optx.parity.pairing.by_value import same
from optx.spec.layout.blocks import resolve
from optx.transforms import trees
from parity_tests.support import transformer
from parity_tests.support.runs import JaxRun
from parity_tests.support.twins import weights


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


@pytest.mark.parametrize("shape", [(), (3,), (256, 512), (257, 600), (2, 3, 4)])
def test_values_are_the_same_only_if_every_element_is(shape):
    a = np.random.default_rng(0).normal(size=shape)
    assert same(a, np.array(a, order="F"))
    assert not same(a, np.zeros((*shape, 2)))
    for position in (0, a.size // 2, a.size - 1):
        b = np.array(a, order="F")
        b.flat[position] += 1
        assert not same(a, b)


def test_swapped_names_and_a_square_kernel_that_was_not_transposed():
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "abc"})
    a, b, c = (values(layer.weight) for layer in model.values())
    params = {"a": {"kernel": b.T}, "b": {"kernel": a.T}, "c": {"kernel": c}}
    assert_found(model, params)
    with pytest.raises(optx.OptxError, match="contradict the weights"):
        parity.match(model, params, layout=Layout(axes={"c": "i o -> o i"}))


def test_scalars_that_happen_to_be_equal_keep_their_names():
    model = nn.ParameterDict({"a": torch.tensor(0.0), "b": torch.tensor(1.0)})
    moved = parity.weights_to_flax(model, {"a": np.ones((), "f"), "b": np.zeros((), "f")})
    assert moved == {"a": 0, "b": 1}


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


def abstract(shapes):
    """A tree from `{"a/kernel": (2, 3)}`."""
    return {path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in shapes.items()}


def modules(layers):
    """A model from `{"a.0": layer}`."""
    root = nn.Module()
    for name, layer in layers.items():
        *parents, last = name.split(".")
        parent = root
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(last, layer)
    return root


def square():
    return nn.Linear(4, 4, bias=False)


def pairs(params, layout):
    blocks = resolve(trees.describe(params), layout)
    return {str(view.leaf): block.tensors[0].name for block in blocks for view in block.views}


def unpaired(layout):
    return sorted(entry.split()[1] for entry in layout.unpaired)


@pytest.mark.parametrize("hinted", [True, False])
@pytest.mark.parametrize("kind", ["Conv1D", "Linear"])
def test_a_square_kernel_is_not_guessed_beside_one_stored_the_other_way_round(kind, hinted):
    from transformers.pytorch_utils import Conv1D

    make, shape, pattern = {
        "Conv1D": (lambda i, o: Conv1D(o, i), (12, 4), "o i -> i o"),
        "Linear": (nn.Linear, (12, 4), "o i -> o i"),
    }[kind]
    model = modules({"c_attn": make(4, 12), "c_proj": make(4, 4)})
    params = abstract(
        {"c_attn/kernel": shape, "c_attn/bias": (12,), "c_proj/kernel": (4, 4), "c_proj/bias": (4,)}
    )
    hints = {r"c_attn\.weight": pattern} if hinted else {}
    found = parity.match(model, params, layout=Layout(axes=hints))
    assert unpaired(found) == ["c_proj.weight", "c_proj/kernel"]
    assert hints.items() <= found.axes.items()
    with pytest.raises(optx.OptxError, match="c_proj/kernel"):
        parity.weights_to_flax(model, params, layout=found)
    moved = parity.weights_to_flax(model, params, layout=Layout(axes={"weight": pattern}))
    expected = values(model.c_proj.weight)
    np.testing.assert_equal(
        np.array(moved["c_proj/kernel"]), expected.T if "1D" in kind else expected
    )


def test_a_square_matrix_under_a_key_without_a_convention_is_not_guessed():
    found = parity.match(modules({"fc": square()}), abstract({"fc/w": (4, 4)}))
    assert unpaired(found) == ["fc.weight", "fc/w"]


@pytest.mark.parametrize("block", ["blocks_{}", "Block_{}", "encoder/layer{}"])
@pytest.mark.parametrize("hints", [{}, {r"blocks_(\d+)": r"blocks.\1"}])
def test_blocks_inside_one_more_module(block, hints):
    layers = {f"trunk.blocks.{i}.{name}": square() for i in range(3) for name in ("q", "k")}
    model = modules(layers | {"head": square()})
    expected = {
        f"{block.format(i)}/{name}/kernel": f"trunk.blocks.{i}.{name}.weight"
        for i in range(3)
        for name in ("q", "k")
    } | {"head/kernel": "head.weight"}
    params = abstract(dict.fromkeys(expected, (4, 4)))
    found = parity.match(model, params, layout=Layout(rename=hints))
    assert not found.unpaired
    assert pairs(params, found) == expected
    assert hints.items() <= found.rename.items()


def test_hints_for_fusion_and_axes_are_kept_while_the_names_are_found():
    model = nn.ModuleDict({"trunk": transformer.torch_model(torch.float32)})
    hints = transformer.LAYOUTS["scanned"]
    params = transformer.abstract("scanned")[1]
    found = parity.match(model, params, layout=hints)
    assert found == dataclasses.replace(hints, rename={"^": "trunk."})
    assert not found.unpaired


def test_automatic_names_pair_by_block_and_shape():
    sizes = {"fc1": (4, 8), "fc2": (8, 4)}
    model = modules(
        {f"h.{i}.{k}": nn.Linear(*size, bias=False) for i in range(2) for k, size in sizes.items()}
    )
    params = abstract(
        {
            f"Block_{i}/Mlp_0/Dense_{j}/kernel": size
            for i in range(2)
            for j, size in enumerate(sizes.values())
        }
    )
    found = parity.match(model, params)
    assert not found.unpaired
    assert pairs(params, found)["Block_1/Mlp_0/Dense_0/kernel"] == "h.1.fc1.weight"


@pytest.mark.parametrize("names", [("dense1", "dense2"), ("0", "1"), ("0", "2"), ("l.0", "l.1")])
def test_the_number_in_an_automatic_name_is_no_evidence(names):
    params = abstract({"Dense_0/kernel": (4, 4), "Dense_1/kernel": (4, 4)})
    assert len(parity.match(modules({name: square() for name in names}), params).unpaired) == 4


@pytest.mark.parametrize("way", ["LoRALinear", "LoRA"])
def test_pefts_adapters_pair_with_nnxs_by_name(way):
    import peft

    base = modules({f"layers.{i}.{k}": nn.Linear(4, 4) for i in range(2) for k in ("q", "k", "v")})
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q", "v"]))

    def make():
        rngs = nnx.Rngs(0)

        def adapted():
            if way == "LoRALinear":
                return nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
            return nnx.LoRA(4, 2, 4, base_module=nnx.Linear(4, 4, rngs=rngs), rngs=rngs)

        layers = [nnx.Dict(q=adapted(), k=nnx.Linear(4, 4, rngs=rngs), v=adapted()) for _ in "01"]
        return nnx.state(nnx.Dict(layers=nnx.List(layers)))

    params = jax.eval_shape(make)
    found = parity.match(model, params)
    assert not found.unpaired
    moved = parity.weights_to_flax(model, params, layout=found)["layers"][1]["v"]
    theirs = base.layers.get_submodule("1").v
    lora, linear = (moved["lora"], moved) if way == "LoRALinear" else (moved, moved["base_module"])
    np.testing.assert_array_equal(lora["lora_a"][...], values(theirs.lora_A.default.weight).T)
    np.testing.assert_array_equal(linear["kernel"][...], values(theirs.base_layer.weight).T)


def test_axes_of_length_one_may_differ_where_the_names_agree():
    model = modules({"mix": nn.Conv2d(2, 3, 1, bias=False)})
    model.positions = nn.Parameter(torch.randn(1, 5, 3))
    moved = parity.weights_to_flax(model, abstract({"mix/kernel": (2, 3), "positions": (5, 3)}))
    np.testing.assert_array_equal(moved["positions"], values(model.positions)[0])
    np.testing.assert_array_equal(moved["mix/kernel"], values(model.mix.weight)[:, :, 0, 0].T)


@pytest.mark.parametrize("way", ["words", "automatic names", "values", "state"])
def test_the_work_grows_no_faster_than_the_number_of_tensors(way):
    def calls(count):
        model = modules({f"trunk.h.{i}.{k}": square() for i in range(count) for k in "qk"})
        params = {}
        for number, (name, p) in enumerate(model.named_parameters()):
            path = f"h_{number // 2}/{name.split('.')[3]}" if way == "words" else f"Dense_{number}"
            params[f"params/{path}/kernel"] = values(p).T + (way != "values")
            if way == "state":
                model.register_buffer(f"table_{number}", torch.ones(3))
                params[f"cache/entry_{number}"] = np.zeros(3)
        # Once before the count, so that both sizes find their patterns compiled.
        assert bool(parity.match(model, params).unpaired) == (way in ("automatic names", "state"))
        profile = cProfile.Profile()
        profile.runcall(parity.match, model, params)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(40) < calls(5) * 8 * 1.25
