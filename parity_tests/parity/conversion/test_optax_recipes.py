"""Reading a recipe from a black-box Optax chain, and `optx export` from either side."""

import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from typer.testing import CliRunner

import optx
from optx import Group, Key, Ndim, Recipe, schedules
from optx.cli.main import app
from optx.parity import recipe_from_optax
from optx.parity.conversion.optax_recipe import steps_that_change
from optx.parity.identify.schedules import named_schedule
from parity_tests.support.ports import LR, WD, chain, clip, is_embedding, mask
from parity_tests.support.twins import Twins

MODEL = Twins.random(
    {
        "embed.weight": ("embedding", (8, 6)),
        "up.weight": ("linear", (8, 6)),
        "up.bias": ("linear", (8,)),
    }
)
MATRIX = Twins.random({"up.weight": ("linear", (8, 6))})
VECTOR = Twins.random({"bias": ("bare", (40,))})
CONSTANT = schedules.constant(LR)


def read(tx, twins=MODEL, **options):
    return recipe_from_optax(twins.tree("float32"), tx, **options)


@pytest.mark.slow
def test_echos_set_up_from_stock_optax_trains_alike_in_torch():
    shapes = {"embed.weight": ("embedding", (6, 6)), "norm.weight": ("norm", (6,))}
    for module in ("mlp.gate", "mlp.wgate", "attention.out_proj"):
        shapes |= {f"{module}.weight": ("linear", (6, 6)), f"{module}.bias": ("linear", (6,))}
    twins, exempt = Twins.random(shapes), {"bias", "scale", "gate", "out_proj", "shift", "freqs"}

    def wd_mask(params):
        return jax.tree.map_with_path(lambda path, _: not {k.key for k in path} & exempt, params)

    rate = optax.warmup_cosine_decay_schedule(0.0, 1e-4, 5, 100)
    tx = chain(clip(1.0), optax.adamw(rate, b2=0.99, weight_decay=0.01, mask=wd_mask))
    recipe = read(tx, twins, total_steps=100)

    preset = optx.presets.echo(
        learning_rate=1e-4, num_steps=100, weight_decay=0.01, clip_by_global_norm=1.0, adam_b2=0.99
    )
    assert (recipe.groups, recipe.schedule) == (preset.groups, preset.schedule)
    assert (recipe.clip_norm, recipe.clip_eps) == (1.0, 0.0)
    params = twins.tree("float32")
    assert optx.explain(recipe, params) == optx.explain(preset, params)
    grads = twins.gradients(100, "spiky")
    errors = twins.errors(twins.run_torch(recipe, grads), twins.run_jax(tx, grads), 100)
    assert max(errors.values()) <= 1e-6


def one_group(algorithm, schedule=CONSTANT, decay=0.0, **options):
    return Recipe([Group(algorithm, weight_decay=decay)], schedule, **options)


def beside_adam(tx, labels=is_embedding):
    return optax.partition({True: tx, False: optax.adam(LR)}, labels)


def with_adam(group, **options):
    return Recipe([group, Group(optx.AdamW())], CONSTANT, **options)


def plain_nadam(b1, b2):
    """From stock parts: Nesterov's sum, made an average, over Adam's denominator."""
    momentum, adam = optax.trace(b1, nesterov=True), optax.scale_by_adam(0.0, b2)

    def update(grads, state, params=None):
        ahead, velocity = momentum.update(grads, state[0])
        _, moments = adam.update(grads, state[1])
        m, v = (1 - b1) / (1 - b1**moments.count), 1 / (1 - b2**moments.count)
        made = jax.tree.map(lambda u, nu: m * u / (jnp.sqrt(v * nu) + 1e-8), ahead, moments.nu)
        return made, (velocity, moments)

    return optax.GradientTransformation(lambda p: (momentum.init(p), adam.init(p)), update)


CHAINS = {
    "Nesterov with L2 and steps": (
        chain(
            optax.add_decayed_weights(5e-4),
            optax.sgd(optax.piecewise_constant_schedule(0.1, {20: 0.1}), 0.9, True),
        ),
        one_group(
            optx.SGD(0.9, nesterov=True),
            schedules.step_decay(0.1, total_steps=30, milestones=[20]),
            5e-4,
        ),
    ),
    "NAdamW with torch's clipping": (
        chain(optx.clip_grad_norm(0.5), optax.nadamw(LR, 0.93, 0.9955, 1e-6, weight_decay=0.02)),
        one_group(optx.AdamW(0.93, b2=0.9955, eps=1e-6, nesterov=True), decay=0.02, clip_norm=0.5),
    ),
    "NAdamW with one bias correction": (
        chain(plain_nadam(0.8, 0.99), optax.add_decayed_weights(WD), optax.scale(-LR)),
        one_group(optx.AlgoPerfNAdamW(0.8, b2=0.99), decay=WD),
    ),
    "Lamb": (
        optax.lamb(LR, weight_decay=WD, mask=mask),
        Recipe([Group(optx.Lamb(), weight_decay=WD)], CONSTANT, decay=Ndim(min=2)),
    ),
    "Lion with clipping": (
        chain(clip(0.25), optax.lion(LR, 0.95, 0.98, weight_decay=WD)),
        one_group(optx.Lion(0.95, b2=0.98), decay=WD, clip_norm=0.25, clip_eps=0.0),
    ),
    "Adafactor": (
        optax.adafactor(LR, decay_rate=0.7, weight_decay_rate=1e-3),
        one_group(optx.Adafactor(decay_rate=0.7), decay=1e-3),
    ),
    "Muon": (
        optax.contrib.muon(LR),
        Recipe(
            [
                Group(optx.Muon(form="optax"), where=Ndim(min=2)),
                Group(optx.AdamW(nesterov=True)),
            ],
            CONSTANT,
        ),
    ),
    "a slower group": (
        beside_adam(optax.adam(LR / 10)),
        with_adam(Group(optx.AdamW(), where=Key("embedding"), lr_scale=0.1)),
    ),
    "a frozen group": (
        beside_adam(optax.set_to_zero()),
        with_adam(Group(optx.Frozen(), where=Key("embedding"))),
    ),
    "a frozen group that counts in the norm": (
        chain(clip(1.0), beside_adam(optax.set_to_zero())),
        with_adam(Group(optx.SGD(), where=Key("embedding"), lr_scale=0), clip_norm=1, clip_eps=0),
    ),
    "a group that starts late": (
        beside_adam(optax.conditionally_mask(optax.adam(LR), lambda step: step >= 18)),
        with_adam(Group(optx.AdamW(), where=Key("embedding"), start_step=18)),
    ),
    "settings on schedules": (
        optax.inject_hyperparams(optax.adamw)(
            LR,
            b1=optax.linear_schedule(0.85, 0.95, 20),
            weight_decay=optax.cosine_decay_schedule(WD, 30),
        ),
        one_group(
            optx.AdamW(schedules.linear(0.85, 0.95, total_steps=20)),
            decay=schedules.warmup_cosine(WD, total_steps=30),
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_read_as_it_was_written(name):
    tx, expected = CHAINS[name]
    if name == "Muon":  # Optax takes an embedding for a kernel, and so the other way round.
        twins = Twins.random({"up.weight": ("linear", (8, 6)), "up.bias": ("linear", (8,))})
    else:
        has_rules = len(expected.groups) > 1 or expected.decay != optx.Everything()
        twins = MODEL if has_rules else MATRIX
    assert read(tx, twins, total_steps=30) == expected


@pytest.mark.slow
def test_an_algorithm_can_be_read_once_it_is_registered(register):
    assert read(optax.rmsprop(LR, 0.95), VECTOR) == one_group(optx.RMSprop(0.95, eps_in_sqrt=True))
    tx = optax.adagrad(LR, initial_accumulator_value=0.0, eps=1e-6)
    with pytest.raises(optx.OptxError, match="Adagrad, which is not a registered algorithm"):
        read(tx, VECTOR)

    @register
    @dataclass(frozen=True)
    class Summed(optx.Algorithm):
        guard: float = optx.hyper(1e-8, "non_negative")

        def state(self, shape):
            return {"total": optx.Slot()}

        def update(self, ops, g, state, p, h):
            total = state["total"] + g * g
            return g / ops.sqrt(total + h.guard), {"total": total}

    assert read(tx, VECTOR) == one_group(Summed(1e-6))


def falling(step):
    return jnp.where(step < 20, 0.05, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (chain(optax.scale_by_learning_rate(falling), optax.trace(0.8)), "inside the velocity"),
        (optax.adam(LR, eps_root=1e-8), "Adam with another ε"),
        (chain(optax.centralize(), optax.sgd(LR)), r"no registered algorithm .* \w+\.weight"),
        (chain(optax.adam(LR), clip(1e-3)), "clipping or normalising the updates"),
        (beside_adam(chain(clip(1.0), optax.adam(LR))), "clipping"),
        (chain(optax.clip(1.0), optax.sgd(LR)), "cannot express(.|\n)*large gradients"),
        (optax.scale_by_adam(), "a negative learning rate"),
        (optax.sgd(0.0), "moves no parameter"),
        (optax.adam, "Optax transformation"),
    ],
    ids=range(9),
)
def test_what_a_recipe_cannot_express_is_refused_by_name(tx, message):
    with pytest.raises(optx.OptxError, match=message):
        read(tx, MODEL if "clipping" in message else MATRIX, total_steps=24)


COSINE = schedules.warmup_cosine(LR, total_steps=20, warmup_steps=3, end_ratio=0.1)


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(optax.linear_schedule(0, LR, 100)),
        optax.sgd(falling),
        optax.adam(optax.exponential_decay(LR, 30, 0.1, staircase=True)),
        optax.sgd(lambda step: LR * 0.99**step),
        optax.sgd(lambda step: jnp.minimum(0.01, (step + 1.0) ** -0.5)),
        optax.sgd(lambda step: COSINE(step - 100) + LR),
        optax.sgd(lambda step: LR if step < 30 else LR / 10),
        optax.apply_if_finite(optax.sgd(falling), 3),
        optax.inject_hyperparams(optax.adam)(COSINE, b1=lambda step: 0.9 - falling(step - 50)),
        beside_adam(optax.conditionally_mask(optax.adam(LR), lambda step: step >= 30)),
    ],
    ids=range(10),
)
def test_a_chain_that_may_change_needs_the_runs_length(tx):
    with pytest.raises(optx.OptxError, match="pass total_steps"):
        read(tx, VECTOR)


@pytest.mark.parametrize(
    "tx",
    [
        optax.nadamw(LR),
        optax.lamb(LR),
        optax.adafactor(LR),
        optax.contrib.muon(LR),
        optax.inject_hyperparams(optax.adamw)(LR),
        chain(clip(1.0), optx.stable_adamw(CONSTANT, weight_decay=WD)),
        optx.adafactor(LR),
    ],
    ids=range(7),
)
def test_a_bias_correction_is_no_schedule(tx):
    params = {"kernel": jnp.ones((3, 2)), "temperature": jnp.ones(())}
    assert steps_that_change(tx, params) == 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_our_own_schedule_tells_the_runs_length():
    assert read(optax.sgd(COSINE), VECTOR) == one_group(optx.SGD(), COSINE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_our_own_recipe_comes_back_whole(dtype):
    recipe = one_group(optx.Lion(), COSINE, kahan=True, state_dtype="bfloat16")
    assert recipe_from_optax(MODEL.tree(dtype), optx.build(recipe)) == recipe


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("tx", "kahan"),
    [
        (optx.adamw(LR, weight_decay=0.0, kahan=True), True),
        (chain(optax.sgd(LR), optx.kahan()), True),
        (optax.adam(LR), False),
    ],
    ids=range(3),
)
def test_whether_a_chain_compensates_is_read(tx, kahan):
    assert recipe_from_optax(VECTOR.tree("bfloat16"), tx).kahan is kahan


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("option", "dtype"), [("skip_nonfinite", "float32"), ("stochastic_rounding", "bfloat16")]
)
def test_our_options_are_read_inside_a_chain(option, dtype):
    recipe = one_group(optx.SGD(), **{option: True})
    tx = chain(optax.identity(), optx.build(recipe))
    assert recipe_from_optax(VECTOR.tree(dtype), tx, total_steps=4) == recipe


@pytest.mark.parametrize("option", ["skip_nonfinite", "stochastic_rounding"])
def test_an_option_of_one_partition_is_refused(option):
    tx = beside_adam(optx.build(one_group(optx.SGD(), **{option: True})))
    with pytest.raises(optx.OptxError, match=f"{option} for a part of the model"):
        recipe_from_optax(MODEL.tree("bfloat16"), tx, total_steps=4)


def test_a_link_that_goes_on_where_ours_skips_is_refused():
    ours = optx.build(one_group(optx.AdamW(), skip_nonfinite=True))
    with pytest.raises(optx.OptxError, match="still moves parameters"):
        read(chain(ours, optax.add_decayed_weights(-LR * WD)), VECTOR, total_steps=4)


def test_what_the_training_loop_must_take_over_is_said():
    tx = optax.apply_if_finite(optax.MultiSteps(optax.sgd(LR), 3), 10)
    with pytest.warns(UserWarning, match="averages 3 micro-batches.*NaN"):
        recipe = read(tx, VECTOR, total_steps=4)
    assert (recipe, len(recipe.notes)) == (one_group(optx.SGD()), 2)


def shapes_of(**kernels):
    def leaf(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    return {name: {"kernel": leaf(i, o), "bias": leaf(o)} for name, (i, o) in kernels.items()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_of_any_size_is_read_with_the_mask_of_its_real_sizes():
    params = shapes_of(train=(4096, 11_008), gate=(4096, 16))
    tx = optax.adamw(LR, weight_decay=WD, mask=lambda p: jax.tree.map(lambda x: x.size > 1e5, p))
    plan = optx.explain(recipe_from_optax(params, tx), params)
    assert [name for name, entry in plan.items() if entry.weight_decay] == ["train.weight"]


@pytest.mark.slow
def test_no_factor_is_read_that_fits_the_proxies_alone():
    params = shapes_of(mix=(4096, 4096))
    expected = with_adam(Group(optx.Muon(adjust_lr="match_rms_adamw"), where=Ndim(min=2)))
    assert recipe_from_optax(params, chain(optx.build(expected))) == expected
    by_width = optax.stateless_with_tree_map(lambda u, p: u / p.shape[0])
    with pytest.raises(optx.OptxError, match="follows the tensors' sizes"):
        recipe_from_optax(params, chain(optax.lamb(1.0), by_width))


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.warmup_cosine(3e-4, total_steps=100_000, warmup_steps=2000, end_ratio=0.1),
        schedules.warmup_cosine(3e-4, total_steps=90_000, warmup_steps=10, start_ratio=0.01),
        schedules.warmup_cosine(3e-4, total_steps=120_000),
        schedules.warmup_linear(0.5, total_steps=70_000, warmup_steps=7, end_ratio=0.013),
        schedules.wsd(1e-3, total_steps=100_000, decay_steps=9000, decay="one_minus_sqrt"),
        schedules.warmup_inverse_sqrt(0.01, total_steps=100_000, warmup_steps=40, timescale=100),
        schedules.step_decay(0.1, total_steps=100_000, every=30_000, factor=0.5),
        schedules.join([schedules.constant(0.999), schedules.constant(0.95)], boundaries=[500]),
    ],
    ids=str,
)
def test_a_curve_gets_its_name_and_its_numbers_back(schedule):
    noise = 1 + 1e-14 * np.random.default_rng(0).normal(size=100_000)
    found = named_schedule(schedule.curve(100_000) * noise)
    assert found == schedule == eval(repr(found))


def test_a_curve_that_is_nearly_a_known_one_gets_no_name():
    values = schedules.warmup_cosine(1.0, total_steps=100, warmup_steps=10).curve(100)
    values[50] *= 1 + 1e-6
    assert named_schedule(values) is None


TORCH = """
import torch
model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(3, 4)])})
make_optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9)
torch_clip_norm = 2.0
"""
OPTAX = """
import jax.numpy as jnp, optax
params = {"layers_0": {"kernel": jnp.ones((3, 4)), "bias": jnp.ones(4)}}
tx = optax.sgd(optax.linear_schedule(0.2, 0.1, 20), 0.8)
total_steps = 20
"""


def export(path, code, *arguments):
    path.write_text(code)
    return CliRunner().invoke(app, ["export", str(path), *map(str, arguments)])


def test_export_reads_either_side_of_a_check_file(tmp_path):
    result = export(tmp_path / "torch_only.py", TORCH)
    recipe = Recipe.from_dict(json.loads(result.stdout))
    assert (recipe.groups[0].algorithm, recipe.clip_norm) == (optx.SGD(0.9), 2.0)
    export(tmp_path / "both.py", TORCH + OPTAX, "--from", "optax", "-o", tmp_path / "recipe.yaml")
    falls = schedules.linear(0.2, 0.1, total_steps=20)
    assert Recipe.load(tmp_path / "recipe.yaml") == one_group(optx.SGD(0.8), falls)


@pytest.mark.parametrize(
    ("name", "code", "arguments", "message"),
    [
        ("port.py", TORCH + OPTAX, [], "defines both sides"),
        ("port.py", "", [], "must define model and make_optimizer, or params and tx"),
        ("port.py", TORCH, ["--from", "optax"], "must define params, tx"),
        ("port.py", TORCH, ["--from", "flax"], "--from"),
        ("port.py", TORCH, ["--set", "clip_norm=1"], "export it first"),
        ("recipe.json", "{}", ["--from", "torch"], "needs a Python file"),
    ],
    ids=range(6),
)
def test_export_names_what_is_wrong(tmp_path, name, code, arguments, message):
    result = export(tmp_path / name, code, *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
