"""`compare` names the places where two models differ, and nothing where they do not."""

import copy
import functools
import json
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
from torch.utils.checkpoint import checkpoint

import optx
from optx import parity
from parity_tests.support import drawn_twins
from parity_tests.support.model_twins import compact

X, Y = np.random.default_rng(1).normal(size=(2, 4, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def losses(twin, in_torch=None, reduce=jnp.mean, x=X):
    """The squared error of a linen twin in training mode, and of the torch model."""
    in_torch = in_torch or (lambda model, x: model(x))

    def in_jax(variables):
        rngs = {"dropout": jax.random.key(1)}
        outputs, changed = twin.apply(variables, x, rngs=rngs, mutable=["batch_stats"])
        return reduce(((outputs - Y) ** 2).mean(-1)), changed

    return lambda m: functional.mse_loss(in_torch(m, torch.from_numpy(x)), torch.tensor(Y)), in_jax


def compare(model, function, in_torch=None, x=X, **keywords):
    twin = compact(function)
    shapes = jax.eval_shape(twin.init, jax.random.key(0), x)
    return parity.compare(model, shapes, loss=losses(twin, in_torch, x=x, **keywords))


def dense(x, **keywords):
    return linen.Dense(8, **keywords)(x)


def layers(*between):
    """Linear layers with these modules between them."""
    return nn.Sequential(*(x for own in between for x in (nn.Linear(8, 8), own)), nn.Linear(8, 8))


def summary(report):
    return [(x.cause, x.torch_value, x.jax_value) for x in report.findings]


@functools.cache
def planted(family, fault):
    """The report on twins with two blocks, and a fault in the second."""
    variant = {"convolutional": "batch", "attention": "separate"}[family]
    draw = drawn_twins.Draw(0, family, "linen", False, False, 2, variant, "gelu", 0, fault, 1)
    model, shapes, loss = drawn_twins.make(draw)
    return parity.compare(model, shapes, loss=loss), model, shapes


@pytest.mark.slow
def test_an_epsilon_in_one_block_of_a_residual_stream():
    (finding,) = planted("attention", "epsilon")[0].findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == ("forward", 1e-5, 1e-6)
    assert finding.parameters == ("blocks.1.norm1.weight", "blocks.1.norm1.bias")
    assert "in blocks.1.norm1 (Flax: LinenPart_2/LayerNorm_" in finding.message
    assert finding.fix == "Pass epsilon=1e-05."


@pytest.mark.slow
def test_the_same_momentum_moves_flaxs_statistics_nine_times_as_far():
    (finding,) = planted("convolutional", "momentum")[0].findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == ("statistics", 0.1, 0.1)
    assert finding.parameters == ("blocks.1.norm1.running_mean", "blocks.1.norm1.running_var")
    assert "9 times as far" in finding.message
    assert finding.fix == "Pass momentum=0.9."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fault", "module", "values"),
    [
        ("convolutional", "activation", "blocks.1.conv2", ("exact GELU", "tanh GELU")),
        ("convolutional", "padding", "stem.conv", ([(1, 1), (1, 1)], [(0, 1), (0, 1)])),
        pytest.param("attention", "rotation", "blocks.1.out", (None, None), marks=pytest.mark.slow),
        pytest.param("attention", "scale", "blocks.1.out", (0.4082, 1), marks=pytest.mark.slow),
    ],
)
def test_models_that_differ_are_located_and_still_get_their_layout(family, fault, module, values):
    report, model, shapes = planted(family, fault)
    assert summary(report) == [("forward", *values)]
    assert f"{module}.weight" in report.findings[0].parameters
    assert report.layout == planted(family, None)[0].layout
    assert "# not proved: " in repr(report.layout)
    parity.weights_to_flax(model, shapes, layout=eval(repr(report.layout)))


def test_a_missing_stop_gradient():
    def in_torch(model, x):
        return model[2](model[0](x).detach().tanh())

    (finding,) = compare(layers(nn.Tanh()), lambda x: dense(jnp.tanh(dense(x))), in_torch).findings
    assert (finding.cause, set(finding.parameters)) == ("gradient", {"0.weight", "0.bias"})
    assert "only JAX has a gradient" in finding.message


def test_a_sum_against_a_mean_over_four():
    report = compare(layers(nn.Tanh()), lambda x: dense(jnp.tanh(dense(x))), reduce=jnp.sum)
    assert summary(report) == [("loss", 1, 4)]


def test_a_kernel_that_starts_smaller():
    model, twin = layers(nn.Tanh()), compact(lambda x: dense(jnp.tanh(dense(x))))
    shapes, loss = jax.eval_shape(twin.init, jax.random.key(0), X), losses(twin)
    variables = parity.weights_to_flax(
        model, shapes, layout=parity.compare(model, shapes, loss=loss).layout
    )
    assert parity.compare(model, variables, loss=loss)
    variables["params"]["Dense_0"]["kernel"] *= 0.6
    (finding,) = parity.compare(model, variables, loss=loss).findings
    assert (finding.cause, finding.parameters) == ("initialization", ("0.weight",))
    assert "0.6 times as wide" in finding.message


def test_initializers_are_compared_as_distributions_and_grouped():
    def report(**initializers):
        twin = compact(
            lambda x: linen.Dense(8, **initializers)(linen.Dense(64, **initializers)(np.tile(x, 8)))
        )
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
        loss = losses(twin, lambda model, x: model(x.tile(8)))
        return parity.compare(model, twin.init(jax.random.key(0), X), loss=loss)

    def like_torch(key, shape, dtype):
        return jax.random.uniform(key, shape, dtype, -1 / 8, 1 / 8)

    assert report(kernel_init=like_torch, bias_init=like_torch)
    found = {frozenset(x.parameters): x.jax_value for x in report().findings}
    assert found.keys() == {frozenset({f"0.{key}", f"1.{key}"}) for key in ("weight", "bias")}
    assert found[frozenset({"0.bias", "1.bias"})] == "all 0"


@functools.cache
def with_many_faults():
    def twin(x):
        x = linen.BatchNorm(use_running_average=False)(dense(x))
        return dense(linen.gelu(dense(linen.LayerNorm()(dense(x)))))

    def in_torch(model, x):
        return model[1:](model[0](x).detach())

    model = layers(nn.BatchNorm1d(8), nn.LayerNorm(8), nn.GELU())
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = compare(model, twin, in_torch, reduce=jnp.sum)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    return report


def test_independent_faults_are_found_in_one_run():
    assert summary(with_many_faults()) == [
        ("forward", 1e-5, 1e-6),
        ("forward", "exact GELU", "tanh GELU"),
        ("loss", 1, 4),
        ("gradient", "none", "some"),
        ("statistics", 0.1, 0.99),
    ]


def test_the_report_is_data_and_a_picture(tmp_path):
    report = with_many_faults()
    assert str(report).startswith("the models differ: 5 findings on 12 tensors\n")
    assert str(pickle.loads(pickle.dumps(report))) == str(report)
    assert json.loads(json.dumps(report.to_dict()))["compared"] == ["models"]
    activations, gradients = report.plot(tmp_path / "gaps.png").axes
    names = [label.get_text() for label in activations.get_yticklabels()]
    bars = dict(zip(names, activations.patches, strict=True))
    assert [bars[name].get_width() for name in "46"] == [x.gap for x in report.findings[:2]]
    assert bars["2"].get_width() < 1e-7
    assert len(gradients.patches) == 12


def test_a_difference_of_unknown_cause_hides_no_later_one():
    def twin(x):
        return dense(linen.LayerNorm()(dense(jnp.sin(dense(jnp.cos(dense(x)))))))

    report = compare(layers(nn.Softsign(), nn.Softplus(), nn.LayerNorm(8)), twin)
    modules = [sorted({name[0] for name in x.parameters}) for x in report.findings]
    assert modules == [["0", "2"], ["2", "4"], ["5"]]


def test_a_norm_that_ends_the_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    report = compare(model, lambda x: linen.LayerNorm()(dense(x)))
    assert summary(report) == [("forward", 1e-5, 1e-6)]
    assert report.findings[0].parameters == ("1.weight", "1.bias")


def test_another_constant():
    report = compare(layers(nn.LeakyReLU(0.2)), lambda x: dense(linen.leaky_relu(dense(x))))
    assert summary(report) == [("forward", 0.2, 0.01)]


@pytest.mark.parametrize(
    ("function", "values"),
    [(lambda x: x, ("ReLU", "none")), (linen.leaky_relu, (0, 0.01))],
    ids=["none", "leaky"],
)
def test_an_activation_is_said_to_be_missing_only_if_it_is(function, values):
    report = compare(layers(nn.ReLU()), lambda x: dense(function(dense(x))))
    assert summary(report) == [("forward", *values)]


def test_a_fault_at_the_end_of_every_block_is_one_finding():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Softsign()) for _ in range(2)))
    model = nn.ModuleDict({"blocks": blocks, "head": nn.Linear(8, 8)})

    def twin(x):
        return dense(jnp.sin(dense(jnp.sin(dense(x)))))

    (finding,) = compare(model, twin, lambda model, x: model.head(model.blocks(x))).findings
    assert "at 1 more such place" in finding.message


def test_a_gradient_that_is_not_finite_in_torch_is_not_blamed_on_jax():
    model, twin = layers(nn.Identity()), lambda x: dense(jnp.sqrt(0 * dense(x)))
    report = compare(model, twin, lambda model, x: model[2]((0 * model[0](x)).sqrt()))
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "gradient is not finite" in report.reason


def test_a_cumulative_average_against_a_momentum():
    model = layers(nn.BatchNorm1d(8, momentum=None))
    report = compare(model, lambda x: dense(linen.BatchNorm(use_running_average=False)(dense(x))))
    assert summary(report) == [("statistics", 1, 0.01)]


def test_a_clamp_that_only_the_models_own_weights_reach():
    model, twin = layers(nn.Hardtanh(-20, 20)), lambda x: dense(dense(x))
    assert compare(model, twin)
    model[0].weight.data *= 100
    (finding,) = compare(model, twin).findings
    assert "torch's own weights" in finding.message
    assert {"0.weight", "2.weight"} <= set(finding.parameters)


def test_another_example():
    report = compare(layers(nn.Tanh()), lambda x: dense(jnp.tanh(dense(x[::-1]))))
    (finding,) = report.findings
    assert "before 0 " in finding.message
    assert "the same example" in finding.fix


def test_a_bias_that_one_side_lacks():
    report = compare(layers(nn.Tanh()), lambda x: dense(jnp.tanh(dense(x, use_bias=False))))
    assert summary(report) == [("forward", "present", "missing")]
    assert report.findings[0].parameters == ("0.bias",)


def test_a_weight_that_only_torch_ties():
    model = layers(nn.Tanh())
    model[2].weight = model[0].weight
    report = compare(model, lambda x: dense(jnp.tanh(dense(x))))
    assert ("forward", "missing", "present") in summary(report)


def test_weights_that_no_layout_pairs_leave_it_open():
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 2), nn.Flatten())
    report = compare(model, dense)
    assert report.verdict == "inconclusive"
    assert "torch 1.weight (8, 2, 2, 2)" in report.reason


def test_a_penalty_on_the_weights_is_a_difference_in_the_loss():
    twin = linen.Dense(8)
    in_torch, in_jax = losses(twin)
    loss = (in_torch, lambda v: in_jax(v)[0] + 0.01 * (v["params"]["kernel"] ** 2).sum())
    report = parity.compare(
        nn.Linear(8, 8), jax.eval_shape(twin.init, jax.random.key(0), X), loss=loss
    )
    assert summary(report) == [("loss", None, None)]


def test_an_equinox_module():
    import equinox

    twin = equinox.filter_eval_shape(equinox.nn.MLP, 8, 8, 8, 1, key=jax.random.key(0))
    loss = (losses(None)[0], lambda twin: ((jax.vmap(twin)(X) - Y) ** 2).mean())
    assert parity.compare(layers(nn.ReLU()), twin, loss=loss)


def test_running_statistics_against_those_of_the_batch():
    model = layers(nn.BatchNorm1d(8))

    def twin(x):
        return dense(linen.BatchNorm(use_running_average=True)(dense(x)))

    assert summary(compare(model, twin)) == [("forward", "batch", "running")]
    assert compare(model.eval(), twin)


@pytest.mark.parametrize(("rate", "note"), [(0.5, "0.5 in JAX"), (0, "none in JAX")])
def test_dropout_is_turned_off_and_batch_statistics_are_not(rate, note):
    def twin(x):
        x = linen.BatchNorm(use_running_average=False, momentum=0.9)(dense(x))
        return dense(linen.Dropout(rate, deterministic=False)(dense(x)))

    report = compare(layers(nn.BatchNorm1d(8), nn.Dropout(0.3)), twin)
    assert report.verdict == "same"
    assert report.notes == [f"Dropout was turned off. Its rates are 0.3 in torch, and {note}."]


def test_other_random_numbers_leave_it_open():
    def in_torch(model, x):
        return model[2](model[0](x) + torch.randn(4, 8))

    def twin(x):
        return dense(dense(x) + jax.random.normal(jax.random.key(0), (4, 8)))

    report = compare(layers(nn.Identity()), twin, in_torch)
    assert report.verdict == "inconclusive"
    assert "random numbers" in report.reason


def test_a_random_mask_that_both_sides_share_is_no_dropout():
    def mask():
        return jax.random.bernoulli(jax.random.key(0), 0.7, (4, 8))

    kept = torch.tensor(np.asarray(mask()))
    in_torch = lambda model, x: model[2](model[0](x) * kept)  # noqa: E731
    assert compare(layers(nn.Identity()), lambda x: dense(dense(x) * mask()), in_torch)


@pytest.mark.parametrize("in_jax", [-1.0, -0.5])
def test_custom_gradients_are_followed(in_jax):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, gradient: (in_jax * gradient,))

    def in_torch(model, x):
        x = model[0](x)
        return model[1:](2 * x.detach() - x)

    def report(epsilon):
        twin = lambda x: dense(linen.LayerNorm(epsilon)(reverse(dense(x))))  # noqa: E731
        return compare(layers(nn.LayerNorm(8)), twin, in_torch)

    assert summary(report(1e-5)) == ([] if in_jax == -1 else [("gradient", 1, 0.5)])
    assert summary(report(1e-2)) == [("forward", 1e-5, 1e-2)]


@pytest.mark.parametrize("epsilon", [1e-5, 1e-3])
def test_a_factor_that_moved_across_a_layer_is_no_fault(epsilon):
    def twin(x):
        return dense(linen.LayerNorm(epsilon)(3 * dense(jnp.tanh(dense(x)), use_bias=False)))

    model = layers(nn.Tanh(), nn.LayerNorm(8))
    model[2].bias = None
    report = compare(model, twin, lambda model, x: model[2:](3 * model[:2](x)))
    assert summary(report) == ([] if epsilon == 1e-5 else [("forward", 1e-5, 1e-3)])


@pytest.mark.slow
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_padded_tokens_may_differ(activation):
    tokens = np.random.default_rng(0).normal(size=(4, 5, 8)).astype(np.float32)
    real = np.arange(5) < np.array([5, 3, 4, 2])[:, None]

    def twin(x):
        # Flax masks the queries too, so a padded token attends to all others alike.
        x += linen.MultiHeadAttention(2)(x, mask=linen.make_attention_mask(real, real))
        x = linen.LayerNorm(1e-5)(x)
        x = linen.LayerNorm(1e-5)(x + dense(activation(dense(x))))
        return (x * real[..., None]).sum(1)

    def in_torch(model, x):
        return (
            model(x, src_key_padding_mask=torch.tensor(~real)) * torch.tensor(real)[..., None]
        ).sum(1)

    report = compare(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), twin, in_torch, tokens)
    assert summary(report) == ([] if activation is jax.nn.relu else [("forward", "ReLU", "SiLU")])


def test_a_checkpoint_with_casts_dropout_and_the_default_epsilon_of_rms_norm():
    def in_torch(model, x):
        return model[3:](checkpoint(lambda x: model[:3](x).float(), x, use_reentrant=False))

    def twin(x):
        return dense(linen.RMSNorm(float(np.finfo("float32").eps))(dense(dense(x))))

    assert compare(layers(nn.Dropout(0.5), nn.RMSNorm(8)), twin, in_torch)


def test_models_in_bfloat16():
    def twin(x):
        x = linen.gelu(dense(x, dtype=jnp.bfloat16)) / np.sqrt(3).astype(jnp.bfloat16)
        return dense(x, dtype=jnp.bfloat16)

    model = layers(nn.GELU("tanh")).bfloat16()
    report = compare(model, twin, lambda model, x: model[2](model[:2](x.bfloat16()) / 3**0.5))
    assert report.verdict == "same"
    assert "16 bits" in report.notes[0]


def test_an_nnx_module_that_changes_its_own_statistics_against_a_model_on_meta():
    twin = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    loss = (losses(None)[0], lambda twin: ((twin(X) - Y) ** 2).mean())
    assert summary(parity.compare(model, twin, loss=loss)) == [("statistics", 0.1, 0.99)]
    assert not twin.layers[1].mean[...].any()


def test_statistics_that_are_not_returned_are_said_to_be_left_out():
    twin = compact(lambda x: linen.BatchNorm(use_running_average=False)(dense(x)))
    model, (in_torch, in_jax) = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), losses(twin)
    shapes = jax.eval_shape(twin.init, jax.random.key(0), X)
    report = parity.compare(model, shapes, loss=(in_torch, lambda v: in_jax(v)[0]))
    assert report.verdict == "same"
    assert "1.running_mean, 1.running_var, which was not compared" in report.notes[0]
    inner = (in_torch, lambda v: (in_jax(v)[0], in_jax(v)[1]["batch_stats"]))
    assert summary(parity.compare(model, shapes, loss=inner)) == [("statistics", 0.1, 0.99)]


def test_bad_functions_are_named():
    model, twin = nn.Linear(8, 8), linen.Dense(8)
    shapes, (in_torch, in_jax) = jax.eval_shape(twin.init, jax.random.key(0), X), losses(twin)
    for loss, message in [
        (in_torch, "loss must be two functions"),
        ((in_torch, lambda v: twin.apply(v, X)), r"one number.* returned float32\[4, 8\]"),
        ((lambda m: m(torch.tensor(X)), in_jax), r"one number.* the shape \(4, 8\)"),
        ((lambda m: in_torch(m).item(), in_jax), "floating-point tensors"),
        ((lambda _: in_torch(model), in_jax), "must call its argument"),
        ((in_torch, lambda _: jnp.sum(X)), "must pass its argument on"),
        ((in_jax, in_torch), "JAX function raised TypeError"),
    ]:
        with pytest.raises(optx.OptxError, match=message):
            parity.compare(model, shapes, loss=loss)
    assert model.weight.grad is None


def frozen_table(weight_decay=0.0):
    """The arguments of `check` for a table that torch freezes, and whose gradient Flax stops."""
    tokens, model = np.arange(4), nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8))
    model[0].requires_grad_(False)
    twin = compact(lambda x: dense(jax.lax.stop_gradient(linen.Embed(5, 8)(x))))
    return {
        "model": model,
        "make_optimizer": lambda m: torch.optim.AdamW(
            m.parameters(), 0.1, weight_decay=weight_decay
        ),
        "params": jax.eval_shape(twin.init, jax.random.key(0), tokens),
        "tx": optax.adamw(0.1, weight_decay=weight_decay),
        "total_steps": 4,
        "loss": losses(twin, x=tokens),
    }


def test_a_table_that_is_frozen_in_torch_and_stopped_in_flax():
    report = parity.check(**frozen_table())
    assert report.verdict == "same"
    assert str(report).splitlines()[:2] == [
        "the models compute the same loss and gradients on 3 tensors",
        "the optimizers make the same updates on 3 tensors over 4 steps",
    ]
    assert len(report.plot().axes) == 5
    alone = parity.check(**frozen_table() | {"loss": None})
    assert summary(alone) == [("algorithm", "frozen", "trained")]
    assert "Only the optimizers were compared" in str(alone).splitlines()[1]


def test_a_stopped_table_still_decays_in_optax():
    (finding,) = parity.check(**frozen_table(weight_decay=0.1)).findings
    assert finding.parameters == ("0.weight",)


def test_models_that_do_not_pair_keep_their_findings_in_the_check():
    arguments = frozen_table()
    arguments["model"][1].bias = None
    report = parity.check(**arguments)
    assert summary(report) == [("forward", "missing", "present")]
    assert report.reason.startswith("The optimizers were not compared, since these could not be")


@pytest.mark.parametrize("names", [("gate", "up"), ("up", "gate")])
def test_layers_that_have_swapped_their_names_are_named(names):
    model = nn.ModuleDict({"gate": nn.Linear(8, 8), "up": nn.Linear(8, 8)})
    twin = compact(
        lambda x: linen.silu(linen.Dense(8, name=names[0])(x)) * linen.Dense(8, name=names[1])(x)
    )
    loss = losses(twin, lambda model, x: functional.silu(model["gate"](x)) * model["up"](x))
    report = parity.compare(model, jax.eval_shape(twin.init, jax.random.key(0), X), loss=loss)
    assert ("gate is Flax's up" in " ".join(report.notes)) == (names[0] == "up")
