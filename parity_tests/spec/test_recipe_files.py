"""Saving and loading recipes."""

import contextlib
import copy
import json
import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optx
from optx import Recipe
from optx.spec.io import documents
from parity_tests.support import strategies
from parity_tests.support.twins import CASES, SMALL, preset, recipe_for

RECIPES = [preset(case) for case in CASES["updates"]] + [
    getattr(optx.presets, case["preset"])(**case["config"]) for case in CASES["schedules"].values()
]


def round_trip(recipe, path):
    recipe.save(path)
    loaded = Recipe.load(path)
    assert (loaded, loaded.notes) == (recipe, recipe.notes)
    assert np.array_equal(loaded.schedule.curve(2100), recipe.schedule.curve(2100))
    return loaded


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
def test_presets_and_tables_round_trip(suffix, tmp_path):
    values = np.random.default_rng(0).random(2000) * 1e-5
    odd = optx.Group(
        optx.AdamW(), where=optx.Name("1e5") | optx.Key("0", "true") | optx.Name("${x}")
    )
    tables = [
        Recipe([odd], optx.schedules.from_values(v), notes=["1", "η"]) for v in (values, values[:9])
    ]
    for recipe in [*RECIPES, *tables]:
        round_trip(recipe, tmp_path / f"recipe{suffix}")
    loaded, gradients = round_trip(RECIPES[3], tmp_path / f"recipe{suffix}"), SMALL.gradients(3)
    np.testing.assert_equal(
        SMALL.run_torch(loaded, gradients), SMALL.run_torch(RECIPES[3], gradients)
    )


@given(strategies.recipes, st.sampled_from([".json", ".yml"]))
def test_any_recipe_round_trips(tmp_path, recipe, suffix):
    round_trip(recipe, tmp_path / f"recipe{suffix}")


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.just(10**400),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["name", "not", "any", "values", "self", 1]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


def damaged(data, choose, value):
    node = data = copy.deepcopy(data)
    while True:
        key = choose.draw(
            st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
        )
        if not (
            isinstance(node[key], dict | list) and node[key] and choose.draw(st.integers(0, 4))
        ):
            break
        node = node[key]
    node[key] = value
    if choose.draw(st.integers(0, 4)) == 4:
        del node[key]
    return data


def test_any_damage_gives_a_recipe_or_our_error():
    outcomes = Counter()

    @settings(max_examples=300)
    @given(st.sampled_from(RECIPES).map(Recipe.to_dict), st.data(), junk | st.floats(0.1, 0.9))
    def load(whole, choose, value):
        data = damaged(whole, choose, value)
        try:
            recipe = Recipe.from_dict(data)
        except optx.OptxError:
            outcomes["refused"] += 1
            return
        outcomes["changed"] += recipe != Recipe.from_dict(whole)
        assert Recipe.from_dict(recipe.to_dict()) == recipe
        assert np.isfinite(recipe.schedule.curve(50)).all()

    load()
    # Some damage is only another value, which must be taken.
    assert min(outcomes["changed"], outcomes["refused"]) >= 5, outcomes


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
def test_a_file_that_is_cut_anywhere_is_the_same_recipe_or_an_error(suffix, tmp_path):
    path, recipe = tmp_path / f"recipe{suffix}", recipe_for(optx.Muon(), state_dtype="bfloat16")
    recipe.save(path)
    text = path.read_text()
    path.write_text(text.rstrip())
    assert Recipe.load(path) == recipe
    for length in range(len(text)):
        path.write_text(text[:length])
        with contextlib.suppress(optx.OptxError):
            assert Recipe.load(path) == recipe, text[:length]


def test_a_newer_version_is_refused():
    with pytest.raises(optx.OptxError, match=r"version 4.*upgrade"):
        Recipe.from_dict(RECIPES[0].to_dict() | {"version": 4, "new": 1})


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    RECIPES[0].save(path := tmp_path / "recipe.json")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(optx.OptxError, match="No space"):
        RECIPES[1].save(path)
    assert (Recipe.load(path), list(tmp_path.iterdir())) == (RECIPES[0], [path])


@pytest.mark.parametrize("item", ["{}", '["a"]'])
def test_a_json_file_with_too_many_values_is_refused_before_it_is_built(item, tmp_path):
    (path := tmp_path / "recipe.json").write_text(f'{{"notes": [{f"{item}," * 2_000_000}0]}}')
    tracemalloc.start()
    try:
        with pytest.raises(optx.OptxError, match="limit of 200,000 values"):
            Recipe.load(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_the_limit_on_json_values_is_exact_and_ignores_strings():
    def text(count):
        return json.dumps({"a": '\\",[{' * 99, "b": [[]] * (count - 2)})

    assert len(documents.parse(text(200_000), as_json=True)["b"]) == 199_998
    with pytest.raises(optx.OptxError, match="limit of 200,000 values"):
        documents.parse(text(200_001), as_json=True)


def test_a_curve_with_too_many_values_is_refused_before_it_is_parsed():
    data = RECIPES[0].to_dict() | {"schedule": {"peak": 1, "values": "0 " * 20_000_001}}
    with pytest.raises(optx.OptxError, match="at most 20,000,000 numbers"):
        Recipe.from_dict(data)


def test_numbers_in_quotes_are_numbers():
    quoted = json.loads(json.dumps(RECIPES[0].to_dict()), parse_int=str, parse_float=str)
    assert Recipe.from_dict(quoted) == RECIPES[0]
