"""What rules read from models that are parametrized, tied, adapted or hold more than parameters."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils import parametrizations, prune

import optx
import optx_torch

RATE = optx.schedules.constant(0.01)


def muon_on(where, **options):
    groups = [optx.Group(optx.Muon(), where=where), optx.Group(optx.AdamW())]
    return optx.Recipe(groups, RATE, **options)


def algorithms(plan):
    return {name: type(entry.algorithm).__name__ for name, entry in plan.items()}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("where", [optx.Key("kernel"), optx.Ndim(min=2)])
@pytest.mark.parametrize(
    ("wrap", "direction"),
    [
        (parametrizations.spectral_norm, "parametrizations.weight.original"),
        (parametrizations.weight_norm, "parametrizations.weight.original1"),
        (nn.utils.spectral_norm, "weight_orig"),
        (nn.utils.weight_norm, "weight_v"),
        (lambda layer: prune.identity(layer, "weight"), "weight_orig"),
    ],
)
def test_a_parametrized_weight_has_its_modules_role_and_the_gain_is_no_matrix(
    wrap, direction, where
):
    model = nn.Sequential(wrap(nn.Linear(4, 6)))
    recipe = muon_on(where, decay=~optx.Key("bias", "scale", "weight"))
    plan = optx_torch.explain(recipe, model)
    assert [name for name, kind in algorithms(plan).items() if kind == "Muon"] == [f"0.{direction}"]
    assert [name for name in plan if recipe.decay.matches(plan[name].tensor)] == [f"0.{direction}"]
    optimizer, _ = optx_torch.build(recipe, model)
    assert optimizer.param_groups[0]["param_names"] == [f"0.{direction}"]
    before = [p.clone() for p in model.parameters()]
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, before, model.parameters()))


def tied(*order):
    modules = {"head": nn.Linear(4, 10, bias=False), "embed": nn.Embedding(10, 4)}
    modules["head"].weight = modules["embed"].weight
    return nn.ModuleDict({name: modules[name] for name in order})


@pytest.mark.parametrize("order", [("head", "embed"), ("embed", "head")])
def test_a_tied_weight_is_an_embedding_whichever_name_comes_first(order):
    groups = [optx.Group(optx.AdamW(), weight_decay=0.1)]
    recipe = optx.Recipe(groups, RATE, decay=~optx.Key("embedding"))
    assert optx_torch.build(recipe, tied(*order))[0].param_groups[0]["weight_decay"] == 0
    plan = optx_torch.explain(muon_on(optx.Key("kernel")), tied(*order))
    assert algorithms(plan) == {f"{order[0]}.weight": "AdamW"}


def test_a_name_rule_that_depends_on_which_tied_name_is_read_is_refused():
    recipe = muon_on(optx.Ndim(min=2) & ~optx.Name("embed"))
    with pytest.raises(optx.OptxError, match=r"head\.weight is tied to embed\.weight"):
        optx_torch.build(recipe, tied("head", "embed"))
    assert optx_torch.build(recipe, tied("embed", "head"))[0].param_groups[0]["betas"]


def test_a_norm_and_a_projection_get_their_roles_whatever_their_classes_are_called():
    class LN(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.in_features, self.weight = 4, nn.Parameter(torch.ones(4, 4))

    groups = [optx.Group(optx.Muon(), where=optx.Key("kernel"), weight_decay=0.1)]
    groups.append(optx.Group(optx.AdamW(), weight_decay=0.1))
    recipe = optx.Recipe(groups, RATE, decay=~optx.Key("scale"))
    optimizer, _ = optx_torch.build(recipe, nn.Sequential(LN(), Projection()))
    found = [(g["param_names"], g["algorithm"], g["weight_decay"]) for g in optimizer.param_groups]
    assert found == [(["1.weight"], "Muon", 0.1), (["0.weight"], "AdamW", 0.0)]


@pytest.mark.parametrize(
    ("regex", "nearest"), [(r"blocks\.0\.", r"blocks_0\.weight"), ("encodr", r"encoder\.weight")]
)
def test_a_name_rule_that_takes_nothing_is_an_error_with_the_nearest_names(regex, nearest):
    names = ("head", "blocks_1", "blocks_0", "decoder", "encoder", "stem")
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})
    params = {name: {"kernel": jnp.ones((2, 2))} for name in names}

    def recipe(**options):
        frozen = optx.Group(optx.Frozen(), where=optx.Name(regex), **options)
        return optx.Recipe([frozen, optx.Group(optx.AdamW())], RATE)

    for build in (lambda r: optx_torch.build(r, model), lambda r: optx.build(r).init(params)):
        assert build(recipe(required=False))
        with pytest.raises(optx.OptxError, match=f"nearest names to .* are {nearest}"):
            build(recipe())


@pytest.mark.parametrize("where", [optx.Key("kernel"), optx.Ndim(min=2)])
def test_nnx_lora_and_peft_take_the_same_steps(where, x64):
    recipe, rng = muon_on(where), np.random.default_rng(0)
    config = peft.LoraConfig(r=4, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(64, 64)), config).double()
    a, b = (p for p in model.parameters() if p.requires_grad)
    optimizer, _ = optx_torch.build(recipe, model)

    twin = nnx.LoRA(64, 4, 64, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    twin.lora_a[...], twin.lora_b[...] = (p.detach().numpy().T.copy() for p in (a, b))
    theirs = nnx.Optimizer(twin, optx.build(recipe), wrt=nnx.LoRAParam)
    for _ in range(2):
        a.grad, b.grad = (torch.tensor(rng.normal(size=p.shape)) for p in (a, b))
        grads = nnx.state(nnx.clone(twin), nnx.LoRAParam)
        grads["lora_a"][...], grads["lora_b"][...] = a.grad.numpy().T, b.grad.numpy().T
        theirs.update(twin, grads)
        optimizer.step()
    np.testing.assert_allclose(twin.lora_a[...].T, a.detach(), atol=1e-13)
    np.testing.assert_allclose(twin.lora_b[...].T, b.detach(), atol=1e-13)


def test_scanned_adapters_need_a_layout():
    params = {"layers": {"q": {"lora_a": jnp.ones((3, 8, 2)), "lora_b": jnp.ones((3, 2, 8))}}}
    with pytest.raises(optx.OptxError, match=r'(?s)layout=.*"layers": 0'):
        optx.build(muon_on(optx.Ndim(min=2))).init(params)
    plan = optx.explain(muon_on(optx.Key("lora_a")), params, layout=optx.Layout({"layers": 0}))
    assert plan["layers.2.q.lora_a"].shape == (2, 8)
    assert algorithms(plan)["layers.2.q.lora_a"] == "Muon"


def test_adapters_that_are_frozen_as_kernels_are_refused():
    frozen = optx.Group(optx.Frozen(), where=optx.Key("kernel"))
    params = {"kernel": jnp.ones((3, 3)), "lora_a": jnp.ones((3, 1)), "lora_b": jnp.ones((1, 3))}
    with pytest.raises(optx.OptxError, match=r"freeze them too: lora_a.* lora_b"):
        optx.build(optx.Recipe([frozen, optx.Group(optx.AdamW())], RATE)).init(params)


@pytest.mark.parametrize("key", [lambda *path: "/".join(path), lambda *path: path])
def test_flat_keys_with_a_scale_beside_a_kernel(key):
    nested = {"a": {"kernel": jnp.ones((2, 3)), "scale": jnp.ones(3)}, "b": {"scale": jnp.ones(3)}}
    flat = {key(a, b): x for a, module in nested.items() for b, x in module.items()}
    recipe = muon_on(optx.Key("kernel"))
    assert list(optx.explain(recipe, flat)) == ["a.weight", "a.scale", "b.weight"]
    assert optx.explain(recipe, flat) == optx.explain(recipe, nested)


def test_explain_counts_the_state_that_a_partly_frozen_stack_really_has():
    frozen = optx.Group(optx.Frozen(), where=~optx.Name(r"blocks\.11\."))
    recipe = optx.Recipe([frozen, optx.Group(optx.AdamW())], RATE)
    params, layout = {"blocks": {"kernel": jnp.ones((12, 64, 64))}}, optx.Layout({"blocks": 0})
    state = optx.build(recipe, layout=layout).init(params)
    held = sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim)
    assert optx.explain(recipe, params, layout=layout).state_bytes == held == 384 * 1024


def test_explain_knows_that_statistics_are_not_trained():
    recipe = optx.Recipe([optx.Group(optx.AdamW())], RATE)
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    variables = flax.linen.BatchNorm(False).init(jax.random.key(0), jnp.ones((2, 3)))
    for model, prefix in ((module, "layers.0."), (nnx.state(module), "layers.0."), (variables, "")):
        plan = optx.explain(recipe, model)
        trained = {name for name, entry in plan.items() if entry.is_trained}
        assert trained == {f"{prefix}weight", f"{prefix}bias"}
        assert plan.state_bytes == 2 * 6 * 4


@pytest.mark.parametrize("head", ["lm_head", "readout"])
def test_explain_warns_of_an_output_head_under_muon(head):
    model = nn.ModuleDict(
        {"embed": nn.Embedding(10, 4), "hidden": nn.Linear(4, 4), head: nn.Linear(4, 10)}
    )
    found = optx_torch.explain(muon_on(optx.Key("kernel")), model).warnings
    assert found == (
        f"Muon takes what looks like an output head, which usually gets AdamW: {head}.weight",
    )
    assert not optx_torch.explain(muon_on(optx.Key("kernel") & ~optx.Key(head)), model).warnings


def test_float16_state_is_refused_when_either_optimizer_is_built():
    recipe = optx.Recipe([optx.Group(optx.AdamW())], RATE, state_dtype="float16")
    with pytest.raises(optx.OptxError, match=r"float16.* use 'bfloat16'"):
        optx_torch.build(recipe, nn.Linear(2, 2))
    with pytest.raises(optx.OptxError, match=r"float16.* use 'bfloat16'"):
        optx.build(recipe)
