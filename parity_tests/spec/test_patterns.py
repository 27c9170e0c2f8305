"""Regular expressions from users and files mean what they do in `re`, and never hang."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optx
from optx import AdamW, Group, Layout, Name, Recipe
from optx.spec import patterns

LONG = "encoder_layers_with_a_rather_long_name_for_a_module"
HOPELESS = r"^(\w|\w\w|\w\w\w)+(?=\1)\.(?:x|y)"
RECIPE = Recipe([Group(AdamW(), weight_decay=1)], optx.schedules.constant(1))


def test_a_pattern_on_which_re_hangs_is_answered(tmp_path):
    Recipe(RECIPE.groups, RECIPE.schedule, decay=~Name(r"^(\w+_?)+\.bias$")).save(
        path := tmp_path / "recipe.json"
    )
    params = {LONG: {"bias": jnp.ones(1), "kernel": jnp.ones((1, 1))}}
    tx = optx.build(Recipe.load(path))
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    assert (updates[LONG]["bias"].item(), updates[LONG]["kernel"].item()) == (0, -1)


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        (Recipe(RECIPE.groups, RECIPE.schedule, decay=Name(HOPELESS)), None),
        (RECIPE.with_layer_decay(0.5, layer=HOPELESS), None),
        (RECIPE, Layout(rename={HOPELESS: "x"})),
        (RECIPE, Layout(axes={HOPELESS: "conv"})),
    ],
    ids=["Name", "layer", "rename", "axes"],
)
def test_a_pattern_that_would_never_finish_is_refused(recipe, layout, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    with pytest.raises(optx.OptxError, match=f"regular expression .* takes more than .*{LONG}"):
        optx.explain(recipe, {LONG: {"bias": jnp.ones(1)}}, layout=layout)


@pytest.mark.parametrize(
    "pattern",
    [
        "(?:a{1000}){1000}",
        "a{999999999}",
        "(" * 30 + "a" + "+)" * 30,
        "(?=(a{300}|b){300})",
        "(?x)((a{99}) # )\n{99}) {99}",
    ],
    ids=range(5),
)
def test_repeats_that_would_fill_the_memory_are_refused(pattern):
    with pytest.raises(optx.OptxError, match="limit of 1,000,000 characters"):
        Name(pattern)


def test_many_repeats_side_by_side_are_fine():
    pattern = "|".join(rf"layer{i}\.\d{{2}}\.\w{{1,99999}}" for i in range(300))
    assert patterns.search(pattern, "layer299.12.bias")


PIECES = [*"abi.^$()|*+?{}[]: -\\", "(?:", "(?i)", "(?x)", "[^", "[[:alpha:]]"]
PIECES += [r"\.", r"\d", r"\b", r"\1", r"\N{COLON}"]
PIECES += ["{i}", "{e<=1}", "{2}", "{,2}", "{1,}", "{,}"]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.text("abi1.:{}[] ", max_size=6))
def test_a_pattern_means_what_it_does_in_re(pieces, text):
    pattern = "".join(pieces)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        try:
            expected = re.sub(pattern, r"<\g<0>>", text)
        except re.error:
            with pytest.raises(optx.OptxError, match="bad regular expression"):
                Name(pattern)
        else:
            assert patterns.sub(pattern, r"<\g<0>>", text) == expected
