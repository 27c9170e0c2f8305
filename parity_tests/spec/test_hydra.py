"""Recipes from OmegaConf's objects and from Hydra's `instantiate`."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

import optx
from optx import Group, Key, Name, Ndim, Recipe, presets, schedules
from optx.spec.algorithms import registry
from parity_tests.support.configs import CONFIGS, EXPECTED, clean

RECIPE = r"""
steps: 100
recipe:
  _target_: optx.Recipe
  groups:
    - _target_: optx.Group
      algorithm: {_target_: optx.Frozen}
      where: {_target_: optx.Key, _args_: [embedding, freqs]}
    - _target_: optx.Group
      algorithm:
        _target_: optx.Muon
        momentum: {_target_: optx.schedules.linear, _args_: [0.85, 0.95], total_steps: 30}
        ns_coefficients: [[3, -4, 2], [2, -1.5, 0.5]]
        ns_steps: 2
      where: {_target_: optx.Ndim, min: 2}
      weight_decay: {_target_: optx.schedules.from_values, values: [0.2, 0.1]}
      schedule: {_target_: optx.schedules.step_decay, peak: 1, total_steps: 9, milestones: [3, 6]}
    - _target_: optx.Group
      algorithm: {_target_: optx.AdamW, b2: 0.95}
      weight_decay: 0.1
  schedule:
    _target_: optx.schedules.join
    schedules:
      - {_target_: optx.schedules.linear, start: 0, end: 1e-3, total_steps: 10}
      - {_target_: optx.schedules.warmup_cosine, peak: 1e-3, total_steps: "${steps}"}
  decay: {_target_: optx.Name, regex: '\.weight$'}
  notes: [mine]
"""
muon = optx.Muon(
    schedules.linear(0.85, 0.95, total_steps=30),
    ns_coefficients=[[3, -4, 2], [2, -1.5, 0.5]],
    ns_steps=2,
)
BY_HAND = Recipe(
    [
        Group(optx.Frozen(), where=Key("embedding", "freqs")),
        Group(
            muon,
            where=Ndim(min=2),
            weight_decay=schedules.from_values([0.2, 0.1]),
            schedule=schedules.step_decay(1, total_steps=9, milestones=[3, 6]),
        ),
        Group(optx.AdamW(b2=0.95), weight_decay=0.1),
    ],
    schedules.join(
        [schedules.linear(0, 1e-3, total_steps=10), schedules.warmup_cosine(1e-3, total_steps=100)]
    ),
    decay=Name(r"\.weight$"),
)


@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
def test_hydra_builds_a_recipe_from_its_parts(convert):
    recipe = instantiate(OmegaConf.create(RECIPE).recipe, _convert_=convert)
    assert (recipe, hash(recipe), recipe.notes) == (BY_HAND, hash(BY_HAND), ("mine",))
    assert Recipe.from_dict(recipe.to_dict()) == BY_HAND
    assert b"omegaconf" not in pickle.dumps(recipe)


@pytest.mark.parametrize("name", sorted(registry.ALGORITHMS.keys() & optx.__all__))
def test_hydra_builds_a_group_of_each_algorithm(name):
    group = {"_target_": "optx.Group", "algorithm": {"_target_": f"optx.{name}"}}
    rate = {"_target_": "optx.schedules.constant", "peak": 1}
    recipe = instantiate({"_target_": "optx.Recipe", "groups": [group], "schedule": rate})
    assert recipe.groups == (Group(getattr(optx, name)()),)


def test_a_recipe_that_hydra_took_apart_inside_a_larger_config_still_builds():
    built = instantiate({"recipe": {"_target_": "optx.presets.irodori"}})
    params = {"up": {"kernel": np.ones((2, 3)), "bias": np.ones(3)}}
    assert optx.explain(built.recipe, params).recipe == presets.irodori()


def test_hydra_builds_a_layout():
    parts = {"stacked": {"blocks": 0}, "fused": {"qk": ["q", "k"]}}
    assert instantiate({"_target_": "optx.Layout", **parts}) == optx.Layout(**parts)


def test_from_dict_takes_a_part_of_a_config():
    config = OmegaConf.create({"limit": 2.0, "recipe": BY_HAND.to_dict()})
    assert Recipe.from_dict(config.recipe) == BY_HAND
    assert instantiate({"_target_": "optx.Recipe.from_dict", "data": config.recipe}) == BY_HAND
    config.recipe.clip_norm = "${limit}"
    assert Recipe.from_dict(config.recipe).clip_norm == 2
    config.limit = "???"
    with pytest.raises(optx.OptxError, match=r"recipe\.clip_norm: .*limit"):
        Recipe.from_dict(config.recipe)


@pytest.mark.parametrize("name", EXPECTED)
def test_presets_load_a_dictconfig_and_are_called_by_keywords(name):
    config = OmegaConf.create(clean(name).replace("${broken", "${broken}"))
    OmegaConf.set_struct(config, True)
    assert presets.load(name, config) == EXPECTED[name]
    path = str(CONFIGS / f"{name}.yaml")
    for given in (path, [path]):
        call = {"_target_": "optx.presets.load", "name": name, "config": given}
        assert instantiate(call) == EXPECTED[name]


def test_hydra_passes_a_presets_sections():
    settings = {
        "optimizer": {"name": "adamw", "lr": 1, "betas": [0.9, 0.98], "eps": 1, "weight_decay": 0},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "2ba"},
        "max_duration": "9ba",
    }
    expected, load = presets.modernbert(**settings), {"_target_": "optx.presets.load"}
    assert instantiate({"_target_": "optx.presets.modernbert", **settings}) == expected
    assert instantiate({**load, "name": "modernbert", **settings}) == expected
    assert instantiate({**load, "name": "modernbert", "config": settings}) == expected


def test_a_dictconfig_keeps_its_resolvers_and_its_parent(monkeypatch):
    monkeypatch.setenv("RATE", "0.5")
    optim = {"lr": "${oc.env:RATE}", "warmup": "${steps}"}
    config = OmegaConf.create({"steps": 7, "optim": optim, "a": "${oc.env:UNSET_}", "b": "???"})
    assert presets.load("blt", config, steps=9) == presets.blt(steps=9, lr=0.5, warmup=9)
    outer = OmegaConf.create({"steps": 3, "trainer": {"steps": 7, "optim": optim}})
    assert presets.load("blt", outer.trainer) == presets.blt(steps=7, lr=0.5, warmup=3)
    with pytest.raises(optx.OptxError, match=r"optim\.warmup .* without the override of steps"):
        presets.load("blt", outer.trainer, steps=9)
    monkeypatch.delenv("RATE")
    with pytest.raises(optx.OptxError, match=r"optim\.lr .*'RATE' not found"):
        presets.load("blt", config)


def test_a_schema_of_the_users_own_is_read_as_a_dict():
    @dataclass
    class Stacked:
        blocks: int = 0

    assert optx.Layout(OmegaConf.structured(Stacked)) == optx.Layout({"blocks": 0})
