"""A layout's index gives what trying every entry in order would."""

import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optx import Layout
from optx.spec.layout import axes
from optx.spec.layout.blocks import Leaf, resolve
from optx.spec.layout.lookup import Lookup

PATTERNS = [
    "^",
    "^a",
    r"^a\.",
    r"^a\.?b",
    "^ab*",
    "^ab{0}c",
    "^a|c",
    r"^a\.b$",
    "b",
    r"^a\b",
    "^a.c",
]
NAMES = st.text("abc.", max_size=4)


@given(st.dictionaries(st.sampled_from(PATTERNS), NAMES), NAMES)
def test_renames_apply_one_after_the_other(rename, name):
    expected = name
    for pattern, replacement in rename.items():
        expected = re.sub(pattern, replacement, expected)
    assert Lookup(Layout(rename=rename)).renamed(name) == expected


def test_a_pattern_adds_axes_of_length_one():
    pattern = "a b -> b a () ()"
    assert axes.format_pattern(axes.parse_pattern(pattern)) == pattern
    (block,) = resolve([Leaf(("fc", "kernel"), (2, 3), "float32")], Layout(axes={"fc": pattern}))
    kernel = np.arange(6).reshape(2, 3)
    logical = block.to_logical(np, [kernel])
    np.testing.assert_array_equal(logical[0], kernel.T[:, :, None, None], strict=True)
    np.testing.assert_array_equal(block.from_logical(np, logical)[0], kernel, strict=True)
