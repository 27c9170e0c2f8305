"""`match(..., forward=)` pairs two models by running them, and proves its answer."""

import copy
import functools
import re

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import optx
from optx import Layout, parity
from optx.spec.layout.blocks import resolve
from optx.transforms import trees
from parity_tests.support import model_twins
from parity_tests.support.model_twins import IMAGES, Twins, compact, on_images, with_linen

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(1).normal(size=(3, 5, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def match(twins, **keywords):
    return parity.match(twins.model, twins.shapes, forward=twins.forward, **keywords)


@functools.cache
def well_known(name):
    """The twins, and their layout. Several tests need these, and finding one takes seconds."""
    twins = getattr(model_twins, name)()
    before, random_state = copy.deepcopy(twins.model.state_dict()), torch.get_rng_state()
    layout = match(twins)
    torch.testing.assert_close(twins.model.state_dict(), before, rtol=0, atol=0)
    assert twins.model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    return twins, layout


def assert_same_outputs(twins, layout):
    """In float32, with no weight left at 0 or 1, and by nothing but the printed layout."""
    assert not layout.unpaired
    model = copy.deepcopy(twins.model).eval()
    for x in model.state_dict().values():
        if x.is_floating_point():
            x.uniform_(0.5, 1.5) if x.ndim == 1 else x.normal_(0, 0.3)
    variables = parity.weights_to_flax(model, twins.shapes, layout=eval(repr(layout)))
    expected = twins.in_torch(model).detach().numpy()
    outputs = jax.jit(twins.in_jax)(variables)
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "vit", "gpt2", "llama", "lora"])
def test_well_known_twins_pair_from_their_shapes(name):
    twins, layout = well_known(name)
    assert len(repr(layout).splitlines()) < 40
    assert parity.match(twins.model, twins.shapes, layout=layout) == layout
    assert_same_outputs(twins, layout)


@pytest.mark.slow
def test_a_stack_whose_parts_are_fused_in_another_order():
    from transformers import Phi3Config, Phi3ForCausalLM

    twins = model_twins.llama()
    sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 11, "rms_norm_eps": 1e-6}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    twins.model = Phi3ForCausalLM(Phi3Config(**sizes, **counts, pad_token_id=0, eos_token_id=1))
    assert_same_outputs(twins, match(twins))


def test_torchs_own_attention_with_keys_and_values_made_first():
    def block(x):
        v, k, q = (linen.Dense(8)(x).reshape(3, 5, 2, 4) for _ in range(3))
        mixed = linen.dot_product_attention(q, k, v).reshape(x.shape)
        x = linen.LayerNorm(1e-5)(x + linen.Dense(8)(mixed))
        return linen.LayerNorm(1e-5)(x + linen.Dense(8)(linen.relu(linen.Dense(8)(x))))

    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    twins = with_linen(model, compact(block), X)
    assert_same_outputs(twins, match(twins))


def test_plain_arrays_without_roles_that_are_indexed_by_layer():
    shapes = {"a": (2, 8), "b": (2, 8), "c": (2, 8, 8), "d": (2, 8)}

    def apply(params, x=X):
        for layer in range(2):
            a, b, c, d = (params[key][layer] for key in shapes)
            x = jnp.tanh((jax.nn.standardize(x, epsilon=1e-5) * b + a) @ c.T + d)
        return x

    blocks = (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
    tree = {key: jax.ShapeDtypeStruct(shape, "float32") for key, shape in shapes.items()}
    twins = Twins(nn.Sequential(*blocks), tree, lambda model: model(torch.from_numpy(X)), apply)
    assert_same_outputs(twins, match(twins))


def test_an_nnx_module_with_dropout_and_statistics_against_a_model_on_meta():
    def make(rngs):
        layers = nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), *layers)

    twin = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    twin.eval()
    with torch.device("meta"):
        model = nn.ModuleDict({"fc": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8)})
    forward = (lambda m: m.fc(m.norm(torch.from_numpy(X[0]))), lambda twin: twin(X[0]))
    layout = parity.match(model, twin, forward=forward)
    assert layout.rename == {r"^layers\.0\.": "norm.", r"^layers\.1\.": "fc."}
    assert not layout.unpaired


def test_batch_statistics_in_training_mode():
    twin = compact(lambda x: linen.BatchNorm(use_running_average=False)(x))
    twins = with_linen(nn.Sequential(nn.BatchNorm1d(8)), twin, X[0])
    twins.in_jax = lambda variables: twin.apply(variables, X[0], mutable=["batch_stats"])
    assert not match(twins).unpaired
    assert not twins.model[0].running_mean.any()


@pytest.mark.slow
def test_a_tree_of_adapters_alone():
    twins, whole = well_known("lora")
    state = parity.weights_to_flax(twins.model, twins.shapes, layout=whole)
    adapters, frozen = nnx.split_state(state, nnx.LoRAParam, ...)
    forward = (twins.in_torch, lambda own: twins.in_jax(nnx.merge_state(own, frozen)))
    layout = parity.match(twins.model, adapters, forward=forward)
    assert names(adapters, layout) == names(adapters, whole)
    assert not any("lora" in entry for entry in layout.unpaired)


def names(params, layout):
    return [block.tensors[0].name for block in resolve(trees.describe(params), layout)]


def mlp(epsilon=1e-5, activation=linen.relu, bias=True, dtype=None, x=X):
    def function(x):
        dense = functools.partial(linen.Dense, 8, dtype=dtype)
        x = linen.relu(linen.LayerNorm(epsilon, dtype=dtype)(dense(name="a")(x)))
        return dense(name="c")(activation(dense(use_bias=bias, name="b")(x)))

    layers = [nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU()]
    return with_linen(nn.Sequential(*layers, nn.Linear(8, 8)), compact(function), x)


@functools.cache
def mlp_layout():
    return match(mlp())


@pytest.mark.parametrize("epsilon", [1e-6, 1e-3])
def test_another_epsilon_is_a_warning_with_its_size_and_place(epsilon):
    twins = mlp(epsilon)
    with pytest.warns(UserWarning, match=r"from 1\.weight on, and agree up to 0\.bias") as caught:
        layout = match(twins)
    assert layout == mlp_layout()
    assert [warning.filename for warning in caught] == [__file__]
    with jax.enable_x64():
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float64"), twins.shapes)
        outputs = np.asarray(
            jax.jit(twins.in_jax)(parity.weights_to_flax(twins.model, shapes, layout=layout))
        )
    expected = twins.model.double()(torch.from_numpy(X).double()).detach().numpy()
    stated = float(re.search(r"differ by (\S+)", str(caught[0].message))[1])
    assert stated == pytest.approx(abs(outputs - expected).max() / abs(expected).max(), rel=0.05)


def test_a_pairing_is_found_past_a_small_difference():
    twins = model_twins.gpt2(epsilon=1e-6)
    with pytest.warns(UserWarning, match=r"from transformer\.h\.0\.ln_1\.weight on"):
        layout = match(twins)
    assert layout == well_known("gpt2")[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"activation": jnp.tanh},
            r"differ by 0\.\d+ .* from 5\.weight on, and agree up to 3\.bias",
        ),
        ({"bias": False}, r"from 3\.bias on.* found no twin: torch 3\.bias"),
    ],
)
def test_models_that_differ_are_refused(change, message):
    with pytest.raises(optx.OptxError, match=message):
        match(mlp(**change))


def test_an_adapters_scale_is_not_blamed_on_missing_tensors():
    import peft

    def make(rngs):
        adapted = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        return nnx.Sequential(adapted, nnx.relu, nnx.Linear(8, 8, rngs=rngs))

    base = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=8, target_modules=["0"]))
    forward = (lambda model: model(torch.from_numpy(X)), lambda twin: twin(X))
    with pytest.raises(optx.OptxError, match=r"2\.weight on, [^:]* compute there: .* alpha / r"):
        parity.match(model, nnx.eval_shape(lambda: make(nnx.Rngs(0))), forward=forward)


def test_hints_are_kept_and_wrong_ones_are_exposed():
    hints = Layout(rename={r"^a\.": "0."}, axes={r"^0\.weight": "i o -> o i"})
    layout = match(mlp(), layout=hints)
    assert hints.rename.items() <= layout.rename.items()
    assert layout.axes == hints.axes
    swapped = Layout(rename={r"^b\.": "5.", r"^c\.": "3."})
    for wrong in swapped, Layout(axes={r"b\.weight": "i o -> i o"}):
        with pytest.raises(optx.OptxError, match=r"keeps to your layout.* from 3\.weight on"):
            match(mlp(), layout=wrong)


def test_use_wins_over_names_that_are_swapped_and_a_square_that_is_not_transposed():
    model = nn.ModuleDict({name: nn.Linear(8, 8, bias=False) for name in "ab"})
    kernel = {"kernel": jax.ShapeDtypeStruct((8, 8), "float32")}
    twins = Twins(
        model,
        {"a": kernel, "b": kernel},
        lambda model: model.b(model.a(torch.from_numpy(X)).tanh()),
        lambda params: jnp.tanh(X @ params["b"]["kernel"]) @ params["a"]["kernel"].T,
    )
    assert_same_outputs(twins, match(twins))


def convolutional(channels_first, bias=True, norm=False):
    def function(x):
        x = linen.Conv(4, (3, 3), 4, 1)(x)
        x = linen.relu(linen.BatchNorm(use_running_average=True)(x) if norm else x)
        return linen.Dense(5)((x.transpose(0, 3, 1, 2) if channels_first else x).reshape(2, -1))

    first = nn.Conv2d(3, 4, 3, 4, 1, bias=bias), nn.BatchNorm2d(4) if norm else nn.Identity()
    model = nn.Sequential(*first, nn.ReLU(), nn.Flatten(), nn.Linear(16, 5))
    return with_linen(model, compact(function), IMAGES, on_images)


def test_a_feature_map_that_is_flattened_in_torchs_order():
    twins = convolutional(channels_first=True)
    assert_same_outputs(twins, match(twins))


def test_a_bias_that_only_flax_has_takes_no_other_tensor():
    layout = match(convolutional(channels_first=True, bias=False, norm=True))
    assert layout.unpaired == ("Flax params/Conv_0/bias (4,)",)


def test_an_example_that_proves_too_little_is_said_to():
    with pytest.warns(UserWarning, match="does not prove the pairing of a/kernel:"):
        match(mlp(x=np.zeros_like(X)))
    # A single token attends to itself, whatever its query and its key are.
    token = X[:1, :1]

    def attention(x):
        q, k, v = (linen.Dense(8, use_bias=False)(x) for _ in range(3))
        return jax.nn.softmax(q @ k.mT) @ v

    def in_torch(model):
        q, k, v = (layer(torch.from_numpy(token)) for layer in model)
        return (q @ k.mT).softmax(-1) @ v

    model = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
    with pytest.warns(UserWarning, match="does not prove the pairing of Dense_0/kernel, Dense_1"):
        match(with_linen(model, compact(attention), token, in_torch))


def test_what_the_example_does_not_reach_is_paired_by_name_and_said_to_be():
    twins = mlp()
    twins.model = nn.ModuleDict({"body": twins.model, "spare": nn.Linear(8, 3, bias=False)})
    twins.shapes["params"]["spare"] = {"kernel": jax.ShapeDtypeStruct((8, 3), "float32")}
    twins.in_torch = lambda model: model.body(torch.from_numpy(X))
    with pytest.warns(UserWarning, match="does not prove the pairing of spare/kernel:"):
        assert not match(twins).unpaired


def test_models_in_bfloat16():
    twins = mlp(dtype=jnp.bfloat16)
    twins.model.bfloat16()
    x = torch.from_numpy(X).bfloat16()
    twins.in_torch = lambda model: model(x)
    assert match(twins) == mlp_layout()


def test_a_layout_with_new_axes_serves_the_optimizer_too():
    model = nn.ModuleDict({"mix": nn.Conv1d(8, 4, 1)})
    shapes = jax.eval_shape(linen.Dense(4).init, jax.random.key(0), X)
    forward = (lambda m: m.mix(torch.from_numpy(X).mT), lambda v: linen.Dense(4).apply(v, X))
    layout = parity.match(model, shapes, forward=forward)
    assert list(layout.axes.values()) == ["a b -> b a ()"]
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0)
    forward[0](model).square().sum().backward()
    optimizer.step()
    params = parity.weights_to_flax(model, shapes, layout=layout)
    tx = optx.adamw(0.1, weight_decay=0, layout=layout)
    state = parity.to_optax(model, optimizer, params, tx, layout=layout)
    expected = optimizer.state[model.mix.weight]["exp_avg"][..., 0].T
    np.testing.assert_array_equal(state.mu["params"]["kernel"], expected)
    report = parity.check(
        model,
        lambda m: torch.optim.AdamW(m.parameters(), 0.1, weight_decay=0),
        shapes,
        tx,
        layout=layout,
        total_steps=2,
    )
    assert report.verdict == "same"


def test_bad_functions_are_named():
    twins = with_linen(nn.Linear(8, 8), linen.Dense(8), X)
    in_torch, in_jax = twins.forward
    with torch.device("meta"):
        empty = nn.Linear(8, 8)
        empty.register_buffer("table", torch.ones(8))
    for model, forward, message in [
        (twins.model, in_torch, "two functions"),
        (twins.model, (in_jax, in_torch), "JAX function raised TypeError"),
        (twins.model, (lambda m: m(torch.ones(3)), in_jax), "torch function raised RuntimeError"),
        (twins.model, (lambda _: in_torch(twins.model), in_jax), "must call its argument"),
        (twins.model, (in_torch, lambda _: jnp.asarray(X)), "must pass its argument on"),
        (twins.model, (lambda m: in_torch(m).argmax(), in_jax), "floating-point"),
        (twins.model, (in_torch, lambda v: in_jax(v)[0]), r"\(3, 5, 8\) in torch and \(5, 8\)"),
        (twins.model, (lambda m: m(torch.ones(3, 5, 8)), in_jax), "the same example"),
        (empty, (lambda m: in_torch(m) + m.table, in_jax), "needs the values of table"),
    ]:
        with pytest.raises(optx.OptxError, match=message):
            parity.match(model, twins.shapes, forward=forward)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_twin_in_training_mode_whose_output_is_the_loss(seed):
    labels = np.random.default_rng(seed).integers(8, size=5)

    def function(x):
        x = linen.BatchNorm(use_running_average=False)(linen.Dense(8)(x))
        logits = linen.Dense(8)(linen.Dropout(0.2, deterministic=False)(x, rng=jax.random.key(0)))
        return -jax.nn.log_softmax(logits)[np.arange(5), labels].mean()

    def in_torch(model):
        return nn.functional.cross_entropy(model(torch.from_numpy(X[0])), torch.from_numpy(labels))

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))
    twins = with_linen(model, twin := compact(function), X[0], in_torch)
    twins.in_jax = lambda variables: twin.apply(variables, X[0], mutable=["batch_stats"])[0]
    assert names(twins.shapes["params"], match(twins))[2::2] == ["0.bias", "3.bias"]


def test_two_heads_of_one_shape_are_told_apart_by_their_order():
    def function(x):
        first, second = linen.Dense(8)(x), linen.Dense(8)(x)
        return second, first

    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in "ab"})
    x = torch.from_numpy(X)
    twins = with_linen(model, compact(function), X, lambda model: (model.a(x), model.b(x)))
    assert names(twins.shapes, match(twins)) == ["b.bias", "b.weight", "a.bias", "a.weight"]
