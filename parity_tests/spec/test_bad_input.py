"""Bad input gets an error that names the setting and its value."""

import jax.numpy as jnp
import optax
import pytest
import torch
from jax.experimental import sparse
from typer.testing import CliRunner

import optx
import optx_torch
from optx import AdamW, Group, Layout, Muon, Name, Recipe, presets, schedules
from optx.cli.main import app
from parity_tests.support.twins import SMALL, preset, recipe_for, weights

RATE = schedules.constant(0.1)


def modernbert(**changes):
    return preset("modernbert_stableadamw", **changes)


CLIPPING = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}}
BAD = [
    (lambda: presets.irodori(learning_rat=1), "'learning_rat'.*did you mean 'learning_rate'"),
    (lambda: AdamW(epss=1), "did you mean 'eps'"),
    (lambda: Group(AdamW(), weight_deacy=1), "did you mean 'weight_decay'"),
    (lambda: schedules.wsd(1, total_step=1), "did you mean 'total_steps'"),
    (lambda: optx.adamw(1.0), "needs weight_decay"),
    (lambda: presets.blt(), "needs steps"),
    (lambda: presets.blt(steps=9, lr=-1, warmup=0), "lr .* -1"),
    (lambda: presets.irodori(learning_rate=float("nan")), "learning_rate .* nan"),
    (lambda: presets.echo(learning_rate=True, num_steps=9), "learning_rate .* True"),
    (lambda: optx.adamw(-1.0, weight_decay=0), "learning_rate .* -1.0"),
    (lambda: optx.adamw(True, weight_decay=0), "learning_rate .* True"),
    (lambda: AdamW(b2=1), r"b2 .*\[0, 1\).* 1"),
    (lambda: presets.irodori(adam_beta1=-0.1), "adam_beta1 .* -0.1"),
    (lambda: Muon(adjust_lr="orignal"), "adjust_lr 'orignal'.*'original'"),
    (lambda: schedules.warmup_cosine(1, total_steps=5, warmup_steps=6), "warmup_steps=6 .*=5"),
    (lambda: schedules.wsd(1, total_steps=5, warmup_steps=3, decay_steps=3), "decay_steps=3"),
    (lambda: schedules.warmup_linear(1, total_steps=20_000_001), "total_steps .*20,000,000"),
    (lambda: schedules.warmup_linear(1, total_steps=2.5), "total_steps .* 2.5"),
    (lambda: schedules.from_values([1, -2]), r"values\[1\] .* -2"),
    (lambda: schedules.from_values([]), "values"),
    (lambda: presets.blt(steps=100), "warmup=2000 .*steps=100"),
    (lambda: presets.blt(steps=9, warmup=0, scheduler="inv_sqrt"), "warmup"),
    (lambda: presets.blt(steps=9, warmup=0, scheduler="wsd", decay_fraction=1), "decay_fraction"),
    (lambda: presets.blt(steps=9, warmup=0, scheduler="wsd", lr_min_ratio=0), "lr_min_ratio"),
    (lambda: presets.tinyworlds(learning_rate=1, n_updates=9, optimizer="sgd"), "'sgd'"),
    (lambda: preset("flasht5_wsd", warmup_steps=21), "max_steps of 42"),
    (lambda: modernbert(algorithms=CLIPPING), "gradient_clipping .*stableadamw"),
    (lambda: modernbert(max_duration="3ep"), "epochs"),
    (lambda: modernbert(max_duration="4000tok"), "needs tokens_per_batch"),
    (lambda: modernbert(max_duration="4000sp"), "needs global_train_batch_size"),
    (lambda: modernbert(scheduler={"name": "constant_with_warmup", "t_warmup": "41ba"}), "41ba"),
    (lambda: modernbert(scheduler={"name": "one_minus_sqrt", "alpha": 0}), "mean 'alpha_[fs]'"),
    (lambda: Name("("), r"regular expression, '\('"),
    (lambda: Name("a") or Name("b"), "combine selectors"),
    (lambda: optax.adamw(0.1, mask=Name("a")).init({"a": 1.0}), r"no_decay=~selector"),
    (lambda: Group(AdamW), "algorithm"),
    (lambda: Group(AdamW(), where="bias"), "where .*'bias'"),
    (lambda: Recipe([Group(AdamW())], optax.constant_schedule(1)), "from_values"),
    (lambda: Recipe([Group(AdamW())], RATE, clip_norm=0), "clip_norm .* 0"),
    (
        lambda: Recipe([Group(AdamW())], RATE, state_dtype="int8"),
        "'float32' or 'float64', got 'int8'",
    ),
    (lambda: Recipe([Group(AdamW(decay_by="schedule"))], schedules.constant(0)), "peak"),
    (lambda: optx.adamw(lambda s: 1.0, weight_decay=0.1, decay_by="schedule"), "needs peak_lr"),
    (lambda: Layout(axes={"q": "(a b) -> a b"}), "merge the parts"),
    (lambda: Layout(axes={"q": "a b -> a"}), "each axis once"),
    (lambda: Layout(rename={"a": r"\2"}), "replacement"),
    (lambda: Layout(fused={"qkv": "q"}), "two or more"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_settings(call, message):
    with pytest.raises(optx.OptxError, match=message):
        call()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([Group(AdamW(), where=Name("weight"))], "no group takes up.bias"),
        ([Group(Muon())], "Muon needs two or more dimensions.*up.bias"),
        ([Group(Muon(), where=Name("nil"), required=True), Group(AdamW())], "required group 0"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model(groups, message):
    with pytest.raises(optx.OptxError, match=message):
        optx.build(Recipe(groups, RATE)).init(SMALL.tree("float32"))
    with pytest.raises(optx.OptxError, match=message):
        optx_torch.build(Recipe(groups, RATE), SMALL.model())


def test_explain_reports_what_matches_nothing():
    recipe = Recipe([Group(AdamW(), weight_decay=1)], RATE, decay=~(Name("bais") | Name("norm")))
    layout = Layout({"layers": 0}, rename={"nil": "x"})
    text = str(optx.explain(recipe, SMALL.tree("float32"), layout=layout))
    for idle in ('Name("bais")', "stacked 'layers'", "rename 'nil'"):
        assert f"{idle} matches nothing" in text


@pytest.mark.parametrize("command", ["lr", "export", "explain", "convert", "demo"])
def test_a_repeated_preset_is_refused(command):
    result = CliRunner().invoke(app, [command, "--preset", "blt", "--preset=irodori"])
    assert result.exit_code == 2
    assert "--preset is given more than once" in result.output


def test_jax_updates():
    tx, params = optx.adamw(0.1, weight_decay=0), {"w": jnp.ones(2)}
    state = tx.init(params)
    for call, message in [
        (lambda: tx.update(params, state), "needs params"),
        (lambda: tx.update({"w": jnp.ones(2, "complex64")}, state, params), "w .*complex"),
        (lambda: tx.update({"w": sparse.BCOO.fromdense(params["w"])}, state, params), "w .*BCOO"),
        (lambda: tx.update({"v": jnp.ones(2)}, state, params), "different trees"),
        (lambda: tx.update(params, tx.init({"w": jnp.ones(1)}), params), "does not fit w"),
        (lambda: tx.update(params, state._replace(version=jnp.int32(2)), params), "version 2"),
        (lambda: tx.init({"w": jnp.ones(2, "complex64")}), r"w \(complex64\)"),
    ]:
        with pytest.raises(optx.OptxError, match=message):
            call()


def test_a_sparse_gradient_is_refused_before_anything_moves():
    model = SMALL.model()
    optimizer, _ = optx_torch.build(recipe_for(AdamW()), model)
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    model.norm.weight.grad = model.norm.weight.grad.to_sparse()
    with pytest.raises(optx.OptxError, match=r"norm\.weight .*sparse"):
        optimizer.step()
    assert all((value == SMALL.values[name]).all() for name, value in weights(model).items())
