"""One model in many spellings gets one plan and one run."""

import copy
import re

import equinox as eqx
import flax
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from torch import nn

import optx
import optx_torch
from optx import Layout, parity
from parity_tests.support import transformer
from parity_tests.support.runs import JaxRun, assert_same_run, run_torch
from parity_tests.support.transformer import LAYOUTS, TOKENS
from parity_tests.support.twins import PRESETS, preset, recipe_for

STEPS = range(8)


def assert_twins(recipe, model, params, layout, dtype="float64"):
    plan = optx_torch.explain(recipe, model)
    assert optx.explain(recipe, params, layout=layout) == plan
    trained, tx = copy.deepcopy(model), optx.build(recipe, layout=layout)
    run_torch(trained, optx_torch.build(recipe, trained), STEPS)
    run = JaxRun(tx, params, layout, model)
    got = run.weights(run(params, tx.init(params), STEPS)[0])
    muon = [name for name in plan if isinstance(plan[name].algorithm, optx.Muon)]
    assert_same_run(model, got, trained, len(STEPS), dtype, muon)


@pytest.mark.parametrize("way", LAYOUTS)
def test_the_spellings_are_one_model(way):
    model = transformer.torch_model(torch.float32)
    logits = jax.jit(transformer.abstract(way)[0])(transformer.twin(way, model), TOKENS)
    np.testing.assert_allclose(logits, model(torch.tensor(TOKENS)).detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", LAYOUTS)
@pytest.mark.parametrize("case", PRESETS)
def test_every_preset_on_every_spelling(case, way, x64):
    model = transformer.torch_model()
    assert_twins(preset(case), model, transformer.twin(way, model), LAYOUTS[way])


@pytest.mark.parametrize("case", ["irodori_muon", "flasht5_cosine"])
def test_a_scanned_model_in_float32(case):
    model = transformer.torch_model(torch.float32)
    assert_twins(
        preset(case), model, transformer.twin("scanned", model), LAYOUTS["scanned"], "float32"
    )


def test_rules_may_tell_the_layers_of_a_stack_apart(x64):
    recipe = optx.Recipe(
        [
            optx.Group(optx.Frozen(), where=optx.Name(r"blocks\.0\.up")),
            optx.Group(optx.Muon(), where=optx.Name(r"blocks\.1\.attn\..*weight"), lr_scale=0.5),
            optx.Group(
                optx.StableAdamW(decay_by="schedule"),
                where=optx.Key("0"),
                weight_decay=0.01,
                lr_scale=2,
            ),
            optx.Group(optx.StableAdamW(decay_by="schedule"), weight_decay=0.02),
        ],
        optx.schedules.warmup_linear(0.01, total_steps=9),
        clip_norm=1,
    )
    model = transformer.torch_model()
    assert_twins(recipe, model, transformer.twin("scanned", model), LAYOUTS["scanned"])


def _small(name, **settings):
    return getattr(transformers, f"{name}Config")(
        vocab_size=12, bos_token_id=0, eos_token_id=0, pad_token_id=0, **settings
    )


_HEADS = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
PUBLISHED = {
    "gpt2": (
        lambda: transformers.GPT2LMHeadModel(
            _small("GPT2", n_embd=8, n_layer=2, n_head=2, n_positions=6)
        ),
        Layout(
            stacked={"h": 0},
            axes={r"(attn\.[qkv]|c_proj|c_fc)\.weight": "i o -> i o"},
            fused={"attn.c_attn": ("attn.q", "attn.k", "attn.v")},
        ),
    ),
    "t5": (
        lambda: transformers.T5ForConditionalGeneration(
            _small("T5", d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
        ),
        Layout(),
    ),
    "modernbert": (
        lambda: transformers.ModernBertForMaskedLM(
            _small("ModernBert", cls_token_id=0, sep_token_id=0, **_HEADS)
        ),
        Layout(),
    ),
    "llama": (
        lambda: transformers.LlamaForCausalLM(_small("Llama", num_key_value_heads=1, **_HEADS)),
        Layout(stacked={"layers": 0}),
    ),
}


def flax_tree(model, layout):
    """What Flax would store for a published model, worked out from its names by hand."""
    layers = {}
    for name, p in model.named_parameters():
        module, key = name.rsplit(".", 1)
        x = p.detach().numpy()
        if key == "weight":
            is_table = re.search(
                r"wte|wpe|shared|embed.*(tokens|embeddings)$|attention_bias", module
            )
            key = "scale" if x.ndim == 1 else "embedding" if is_table else "kernel"
            x = x.T if key == "kernel" and ".c_" not in module else x
        module = re.sub(r"\.\d+\.", ".", module) if layout.stacked else module
        parts = {module: x}
        if module.endswith("c_attn"):
            parts = {
                module.replace("c_attn", k): y
                for k, y in zip("qkv", np.split(x, 3, -1), strict=True)
            }
        for path, part in parts.items():
            layers.setdefault((*path.split("."), key), []).append(part)
    return flax.traverse_util.unflatten_dict(
        {k: np.stack(v) if len(v) > 1 else v[0] for k, v in layers.items()}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_architectures(name, x64):
    torch.manual_seed(0)
    model, layout = PUBLISHED[name][0]().double(), PUBLISHED[name][1]
    params = flax_tree(model, layout)
    for case in PRESETS:
        assert_twins(preset(case), model, params, layout)
    found = parity.match(model, params)
    assert optx.explain(preset("echo"), params, layout=found) == optx_torch.explain(
        preset("echo"), model
    )


@pytest.mark.parametrize(
    "stacked",
    [{"blocks": 0, "experts": 0}, {"blocks": 0, "experts": 1}, {"blocks": 1, "experts": 0}],
)
def test_stacked_experts(stacked, x64):
    def experts():
        return nn.ModuleDict(
            {"experts": nn.ModuleList(nn.Linear(4, 6, bias=False) for _ in range(3))}
        )

    model = nn.ModuleDict({"blocks": nn.ModuleList([experts(), experts()])}).double()
    kernels = np.array([[e.weight.detach().numpy().T for e in b.experts] for b in model.blocks])
    params = {"blocks": {"experts": {"kernel": kernels.swapaxes(0, stacked["blocks"])}}}
    for algorithm in (optx.Muon(), optx.AdamWScale()):
        assert_twins(recipe_for(algorithm), model, params, Layout(stacked))


def test_equinox_modules(x64):
    keys = jax.random.split(jax.random.key(0))
    module = {
        "embed": eqx.nn.Embedding(5, 4, key=keys[0]),
        "norm": eqx.nn.LayerNorm(4),
        "mlp": eqx.nn.MLP(4, 2, 6, 1, key=keys[1]),
    }
    params = eqx.filter(module, eqx.is_array)
    mlp = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 2)])})
    model = nn.ModuleDict(
        {"embed": nn.Embedding(5, 4), "norm": nn.LayerNorm(4), "mlp": mlp}
    ).double()
    parity.weights_to_torch(params, model)
    for recipe in (preset("echo"), recipe_for(optx.Muon())):
        assert_twins(recipe, model, params, Layout())
    decays = optx.wd_mask(params)
    assert not decays["norm"].weight
    flags = optx.wd_mask(params["mlp"])
    tx = optx.adamw(1.0, weight_decay=0.5, mask=flags)
    zeros = jax.tree.map(jnp.zeros_like, params["mlp"])
    layer = tx.update(zeros, tx.init(params["mlp"]), params["mlp"])[0].layers[0]
    assert layer.weight.all()
    assert not layer.bias.any()


@pytest.mark.parametrize("box", [lambda x: x, lambda x: linen.Partitioned(x, (None,)), nnx.Param])
@pytest.mark.parametrize("container", [dict, flax.core.freeze, nnx.State])
def test_wd_mask_reads_whole_components_in_any_container(container, box):
    decays = {
        "mlp/gate/kernel": False,
        "mlp/wgate/kernel": True,
        "embed/embedding": True,
        "value/kernel": True,
        "a/bias": False,
    }
    tree = container(flax.traverse_util.unflatten_dict({k: box(jnp.ones(2)) for k in decays}, "/"))
    assert jax.tree.leaves(optx.wd_mask(tree)) == [decays[k] for k in sorted(decays)]
    assert jax.tree.structure(optx.wd_mask(tree)) == jax.tree.structure(tree)
    assert jax.tree.leaves(optx.wd_mask(tree, no_decay=["value"])) == [
        k[0] != "v" for k in sorted(decays)
    ]


def test_key_reads_the_logical_name_and_says_where_that_matters():
    params, layout = {"out": {"kernel": jnp.ones((2, 2))}}, Layout(rename={"out": "out_proj"})
    plan = optx.explain(preset("echo"), params, layout=layout)
    assert plan["out_proj.weight"].weight_decay == 0
    assert any("decide otherwise" in warning for warning in plan.warnings)
    assert optx.wd_mask(params)["out"]["kernel"]


def test_roles_come_from_the_module():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 2))

    recipe = preset("echo")
    assert any("roles=" in warning for warning in optx_torch.explain(recipe, Table()).warnings)
    assert (
        optx_torch.explain(recipe, Table(), roles={Table: "kernel"})["weight"].weight_decay == 0.1
    )
    attention = optx_torch.explain(recipe, nn.MultiheadAttention(4, 2))
    assert (attention["in_proj_weight"].weight_decay, attention["in_proj_bias"].weight_decay) == (
        0.1,
        0,
    )
    tied = optx_torch.explain(recipe, transformer.torch_model())
    assert tied["head.weight"] is tied["token_embedding.weight"]


@pytest.mark.parametrize("case", ["irodori_muon", "flasht5_cosine", "modernbert_decoupled_adamw"])
def test_an_ambiguous_leaf_gets_its_alternatives_and_no_guess(case):
    params = transformer.abstract("scanned")[1]
    with pytest.raises(optx.OptxError, match="blocks/") as error:
        optx.build(preset(case)).init(params)
    offered = re.findall(r"^  [\w ]+: ((?:stacked|axes)=.*)$", str(error.value), re.M)
    layouts = [eval(f"optx.Layout({entry})") for entry in offered]
    assert len(layouts) > 1
    assert Layout({"blocks": 0}) in layouts


def test_nothing_is_asked_where_the_answer_changes_nothing():
    assert optx.explain(preset("echo"), transformer.abstract("scanned")[1])[
        "blocks.up.weight"
    ].weight_decay


def test_a_stack_without_biases_is_not_taken_for_matrices():
    params = {"layers": {"mlp": {"kernel": jnp.ones((3, 4, 4))}, "ln": {"scale": jnp.ones((3, 4))}}}
    with pytest.raises(optx.OptxError, match="layers/ln/scale"):
        optx.explain(recipe_for(optx.AdamW()), params)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout({"q": 3}), "axis 3"),
        (Layout(axes={"q": "a b c -> c (a b)"}), "does not fit q.weight"),
        (Layout(fused={"qv": ("q", "v")}), "lacks v"),
        (Layout(fused={"qk": ("q", "k")}), "do not join"),
        (Layout(rename={"q": "k"}), "several leaves"),
    ],
)
def test_a_layout_that_does_not_fit(layout, message):
    params = {"q": {"kernel": jnp.ones((2, 2))}, "k": {"kernel": jnp.ones((3, 2))}}
    with pytest.raises(optx.OptxError, match=message):
        optx.explain(preset("echo"), params, layout=layout)


def test_a_newline_in_an_unpaired_name_stays_text_in_the_printed_layout():
    layout = Layout({"blocks": 0}, unpaired=["a\nrename={'x': 'y'},"])
    assert eval(repr(layout)) == layout


def test_attention_gets_the_alternatives_for_its_kernels_and_for_its_biases():
    attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    with pytest.raises(optx.OptxError, match=r"(?s)a projection into heads.*one vector"):
        optx.explain(recipe_for(optx.Muon()), attention)
