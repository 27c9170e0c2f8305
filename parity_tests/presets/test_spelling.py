"""A misspelt key in a project's config is refused, and its neighbours are not."""

import dataclasses

import pytest
import yaml
from omegaconf import OmegaConf

import optx
from optx import presets
from optx.presets._projects import PROJECTS
from parity_tests.support.configs import CONFIGS, EXPECTED, clean

CLIPPING = {"clipping_type": "norm", "clipping_threshold": 1}


def nested(place, value):
    for key in reversed(place):
        value = {key: value}
    return value


def misspellings(key):
    middle = next(i for i in range(len(key) // 2, len(key)) if key[i].isalpha())
    swaps = {key[:i] + key[i + 1] + key[i] + key[i + 2 :] for i in range(len(key) - 1)}
    return {
        key.upper(),
        key.title(),
        key.title().replace("_", ""),
        key.replace("_", "-"),
        key.replace("_", " "),
        key[:middle] + key[middle + 1 :],
        key[:middle] + "q" + key[middle + 1 :],
        key[:middle] + key[middle] + key[middle:],
        *swaps,
    } - {key}


@pytest.mark.parametrize("name", PROJECTS)
def test_every_key_and_section_that_is_read_is_suggested(name):
    project = PROJECTS[name]
    places = [project.place_read(keyword) for keyword in project.keywords]
    for *section, key in {place[: i + 1] for place in places for i in range(len(place))}:
        for wrong in misspellings(key):
            with pytest.raises(optx.OptxError, match=rf"{wrong}' .* did you mean '{key}'"):
                presets.load(name, nested((*section, wrong), 1))


@pytest.mark.parametrize("wrong", ["learning_rte", "lerning_rte", "Learning-Rte"])
def test_the_error_names_the_file_and_both_keys(wrong, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(clean("irodori").replace("learning_rate", wrong))
    with pytest.raises(optx.OptxError, match=rf"mine.yaml: 'train.{wrong}' .* 'learning_rate'\?"):
        presets.load("irodori", path)


def test_a_later_config_cannot_fail_to_replace_a_value():
    with pytest.raises(optx.OptxError, match="did you mean 'learning_rate'"):
        presets.load("irodori", CONFIGS / "irodori.yaml", {"train": {"learning_rte": 1}})


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_a_section_behind_a_reference_is_checked_and_not_resolved(kind):
    mine = {"max_steps": 9, "project": "${nowhere}"}
    assert presets.load("irodori", kind({"train": "${mine}", "mine": mine})) == presets.irodori(
        max_steps=9
    )
    with pytest.raises(optx.OptxError, match="did you mean 'weight_decay'"):
        presets.load("irodori", kind({"train": "${mine}", "mine": mine | {"weight-decay": 0}}))


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"algorithms.gradient_cliping.clipping_threshold": 1}, "gradient_clipping"),
        ({"algorithms": {"gradient-clipping": CLIPPING}}, "gradient_clipping"),
        ({"optimizer.weight-decay": 0}, "weight_decay"),
        ({"max_duraton": "9ba"}, "max_duration"),
    ],
)
def test_a_misspelt_override(overrides, key):
    with pytest.raises(optx.OptxError, match=f"did you mean '{key}'"):
        presets.load("modernbert", CONFIGS / "modernbert.yaml", **overrides)


def test_a_similar_key_passes_where_the_right_one_is_given():
    train, expected = {"max_steps": 9, "warmup_step": 5}, presets.irodori(max_steps=9)
    assert presets.load("irodori", {"train": train | {"warmup_steps": 0}}) == expected
    assert presets.load("irodori", {"train": train}, warmup_steps=0) == expected


NEIGHBOURS = """
adam_beta3 adam_b3 min_lr max_lr max_lr_scale min_steps max_epochs min_grad_norm max_latent_steps
caption_warmup_steps kl_warmup_steps text_encoder_learning_rate muon_weight_decay lr_scheduler_type
save_steps eval_steps n_actions num_heads optim_args train_mode train_loader trainer model_args
global_eval_batch_size device_train_batch_size gradient_checkpointing grad_acc_steps seed
"""


@pytest.mark.parametrize("name", EXPECTED)
def test_other_settings_are_passed_over(name):
    others = dict.fromkeys([*NEIGHBOURS.split(), 7, None, "", "x" * 100_000], 1)
    project = PROJECTS[name]
    section = (
        "algorithms" if project.inner_keys else None if project.owns_section else project.section
    )
    config = others | ({section: others} if section else {})
    assert presets.load(name, config, yaml.safe_load(clean(name))) == EXPECTED[name]


@pytest.mark.parametrize("given", ["adam_beta1", "adam_beta2"])
def test_one_of_two_similar_keywords_may_be_given_alone(given):
    assert presets.load("irodori", {"train": {given: 0.5}}) == presets.irodori(**{given: 0.5})


def test_no_argument_of_the_hugging_face_trainer_is_taken_for_a_misspelling():
    arguments = pytest.importorskip("transformers").Seq2SeqTrainingArguments
    others = {field.name for field in dataclasses.fields(arguments)}
    config = {"training_args": dict.fromkeys(others - set(PROJECTS["flasht5"].keywords))}
    assert presets.load("flasht5", config, CONFIGS / "flasht5.yaml") == EXPECTED["flasht5"]


def test_a_recipe_file_is_named_as_one_though_it_has_a_schedule():
    with pytest.raises(optx.OptxError, match="this is a recipe file"):
        presets.load("modernbert", EXPECTED["blt"].to_dict())
