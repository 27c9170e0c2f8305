"""Under Muon, a layer's experts are a stack of matrices, and a convolution's kernel is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from torch import nn
from transformers.pytorch_utils import Conv1D

import optx
import optx_torch
from optx import parity
from parity_tests.support.runs import run_torch, there_and_back
from parity_tests.support.twins import Twins, train, weights

pytestmark = pytest.mark.usefixtures("x64")


def recipe_of(muon=optx.Muon(), where=optx.Ndim(min=2)):  # noqa: B008
    groups = [optx.Group(muon, where=where, weight_decay=0.1), optx.Group(optx.AdamW())]
    return optx.Recipe(groups, optx.schedules.constant(0.02))


MUON = recipe_of()


@pytest.mark.parametrize("shape", [(4, 16, 24), (4, 24, 16), (2, 3, 6, 4), (1, 5, 3)])
@pytest.mark.parametrize("adjust_lr", ["original", "match_rms_adamw"])
def test_each_matrix_of_a_bare_tensor_takes_the_step_that_it_would_alone(shape, adjust_lr):
    recipe = recipe_of(optx.Muon(adjust_lr=adjust_lr))
    stack = Twins.random({"first": ("bare", shape), "second": ("bare", shape)})
    gradients = stack.gradients(3)

    def apart(values):
        matrices = {name: x.reshape(-1, *shape[-2:]) for name, x in values.items()}
        return {f"{name}_{i}": x for name, xs in matrices.items() for i, x in enumerate(xs)}

    alone = Twins(dict.fromkeys(apart(stack.values), "bare"), apart(stack.values))
    expected = alone.run_torch(recipe, list(map(apart, gradients)))
    for run in (stack.run_torch, stack.run_jax):
        alone.assert_close(apart(run(recipe, gradients)), expected, 3)


@pytest.mark.parametrize("kind", ["conv", "bare"])
def test_a_convolution_and_any_tensor_as_stored_are_one_matrix(kind):
    tensor = Twins.random({"stem.weight": (kind, (6, 2, 3, 3))})
    gradients = tensor.gradients(3)

    def flat(values):
        return {name: x.reshape(6, -1) for name, x in values.items()}

    matrix = Twins({"stem.weight": "linear"}, flat(tensor.values))
    expected = matrix.run_torch(MUON, list(map(flat, gradients)))
    recipe = recipe_of(optx.Muon(as_stored=kind == "bare"))
    for run in (tensor.run_torch, tensor.run_jax):
        matrix.assert_close(flat(run(recipe, gradients)), expected, 3)


def test_a_class_of_your_own_can_be_declared_a_convolution():
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(6, 2, 3, 3).double())

    models = Filter(), nn.Conv2d(2, 6, 3, bias=False).double()
    nn.init.zeros_(models[1].weight)
    for model in models:
        run_torch(model, optx_torch.build(MUON, model, roles={Filter: "convolution"}), range(2))
    assert torch.equal(models[0].weight, models[1].weight)


def mixtral():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    return transformers.MixtralForCausalLM(config).double()


def test_each_of_mixtrals_experts_is_one_matrix():
    model = mixtral()
    name = next(name for name, p in model.named_parameters() if p.shape == (4, 16, 24))
    experts = nn.ParameterList([x.clone() for x in model.get_parameter(name).detach()])
    grads = {n: np.random.default_rng(0).normal(size=p.shape) for n, p in model.named_parameters()}
    train(model, optx_torch.build(MUON, model), [grads])
    own = {str(i): g for i, g in enumerate(grads[name])}
    train(experts, optx_torch.build(MUON, experts), [own])
    torch.testing.assert_close(model.get_parameter(name), torch.stack(list(experts)))


class Expert(nnx.Module):
    def __init__(self, rngs):
        self.gate_proj = nnx.Linear(16, 24, use_bias=False, param_dtype=jnp.float64, rngs=rngs)
        self.up_proj = nnx.Linear(16, 24, use_bias=False, param_dtype=jnp.float64, rngs=rngs)
        self.down_proj = nnx.Linear(24, 16, use_bias=False, param_dtype=jnp.float64, rngs=rngs)


def stacked(make, count, rngs):
    return nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.experts = stacked(Expert, 4, rngs)


def scanned_experts():
    return {"layers": nnx.to_pure_dict(nnx.state(stacked(Block, 2, nnx.Rngs(0))))}


def torch_experts(kind):
    def experts():
        if kind == "fused":
            return mixtral().model.layers[0].mlp.experts
        sides = {"gate_proj": (16, 24), "up_proj": (16, 24), "down_proj": (24, 16)}
        if kind == "apart":
            return nn.ModuleList(
                nn.ModuleDict({n: nn.Linear(*s, bias=False) for n, s in sides.items()})
                for _ in range(4)
            )
        return nn.ParameterDict({n: torch.randn(4, *s[::-1]) for n, s in sides.items()})

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.ModuleDict({"experts": experts()}) for _ in range(2))
    model = nn.ModuleDict({"layers": layers}).double()
    for p in model.parameters():
        nn.init.normal_(p)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["apart", "whole", "fused"])
def test_experts_under_vmap_in_scanned_blocks_pair_with_torchs_and_cross(kind):
    model, params = torch_experts(kind), jax.eval_shape(scanned_experts)
    fused = {"gate_up_proj": ("gate_proj", "up_proj")} if kind == "fused" else {}
    layout = parity.match(model, params, layout=optx.Layout(fused=fused))
    assert not layout.unpaired
    copied = parity.weights_to_flax(model, params, layout=layout)
    by_value = parity.match(model, copied)
    assert optx.explain(MUON, params, layout=by_value) == optx_torch.explain(MUON, model)
    tx = optx.build(MUON, layout=layout)
    make = functools.partial(optx_torch.build, MUON)
    assert parity.check(model, make, params, tx, layout=layout, total_steps=4).ok
    there_and_back(model, lambda m: optx_torch.build(MUON, m), params, tx, layout, leg=2)


def test_experts_without_a_layout_are_refused_with_the_alternatives():
    params = {"experts": {"kernel": jnp.ones((4, 16, 24))}}
    with pytest.raises(optx.OptxError, match=r"(?s)stacked=.*e i o -> e o i.*heads.*conv"):
        optx.build(MUON).init(params)


@pytest.mark.parametrize("features", [(4, 16), (16, 4)])
@pytest.mark.parametrize("layout", [None, optx.Layout(axes={"weight": "i o -> i o"})])
def test_gpt2s_conv1d_takes_the_update_of_a_flax_dense(features, layout):
    model = Conv1D(*features[::-1]).double()
    g = np.random.default_rng(0).normal(size=features)
    params = {"kernel": jnp.array(weights(model)["weight"]), "bias": jnp.zeros(features[1])}
    train(model, optx_torch.build(MUON, model), [{"weight": g, "bias": g[0]}])
    tx = optx.build(MUON, layout=layout)
    updates, _ = tx.update({"kernel": g, "bias": g[0]}, tx.init(params), params)
    expected = optax.apply_updates(params, updates)["kernel"]
    np.testing.assert_allclose(weights(model)["weight"], expected, atol=1e-12)


class InputsFirst(nn.Module):
    """torch cannot know that this weight has its inputs first."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 16))


@pytest.mark.parametrize("make", [lambda: Conv1D(16, 4), InputsFirst])
def test_a_kernel_that_torch_stores_with_its_inputs_first_pairs_and_crosses(make):
    model = nn.ModuleDict({"up": make()}).double()
    shapes = {"weight": ("kernel", (4, 16)), "bias": ("bias", (16,))}
    own = (shapes[key] for key, _ in model.up.named_parameters())
    params = {"up": {key: jax.ShapeDtypeStruct(shape, "float64") for key, shape in own}}
    layout = parity.match(model, params)
    tx = optx.build(MUON, layout=layout)
    there_and_back(model, lambda m: optx_torch.build(MUON, m), params, tx, layout, leg=2)


def test_torchs_own_muon_on_conv1d_is_read_as_stored():
    def make(model):
        return torch.optim.Muon(model.parameters(), lr=0.02)

    model = nn.ModuleDict({"up": Conv1D(16, 4)})
    del model.up.bias
    assert parity.recipe_from_torch(model, make).groups[0].algorithm.as_stored


def test_the_check_names_experts_that_one_side_takes_for_one_matrix():
    twins = Twins.random({"experts": ("bare", (4, 6, 8))})
    flattening = recipe_of(optx.Muon(as_stored=True))
    report = parity.check(
        twins.model(), lambda m: optx_torch.build(flattening, m), twins.tree(), optx.build(MUON)
    )
    assert report.verdict == "different"
    assert "as_stored=True" in str(report)
