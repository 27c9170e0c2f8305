"""From a source's config file to a recipe."""

import codecs
import json
import re

import pytest
import yaml
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import optx
from optx import presets
from optx.presets._interpolation import resolve
from optx.spec.io import documents
from parity_tests.support.configs import CONFIGS, EXPECTED, clean
from parity_tests.support.twins import preset


@pytest.fixture
def load(tmp_path):
    def load(name, content, suffix=".yaml", **overrides):
        path = tmp_path / f"mine{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return presets.load(name, path, **overrides)

    return load


AS_SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "comments": lambda text: "# größer\n---\n" + text.replace("\n", "  # why\n"),
    "anchors": lambda text: "rate: &rate 0.0008\n" + text.replace("0.0008", "*rate"),
    "no dot": lambda text: text.replace("0.0008", "8e-4"),
    "quoted numbers": lambda text: re.sub(r" (\d[\d.e-]*)$", r' "\1"', text, flags=re.M),
    "1e5 steps": lambda text: text.replace(": 100000", ": 1e5"),
    "capitals": lambda text: text.replace("muon", "Muon").replace(
        "decoupled_adamw", "Decoupled_AdamW"
    ),
    "foreign tags": lambda text: (
        text + "hook: !!python/object/apply:os.abort []\nday: 2024-13-45\n"
    ),
}


@pytest.mark.parametrize("form", AS_SAVED)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_as_people_save_it(name, form, load):
    assert load(name, AS_SAVED[form](clean(name))) == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_json(name, load):
    assert (
        load(name, json.dumps(yaml.safe_load(clean(name)), indent="\t"), ".json") == EXPECTED[name]
    )


def test_yaml_numbers():
    text = documents.parse("[1e-4, 1.0e3, 100_000, 0100]")
    assert list(map(documents.unquote, text)) == [0.0001, 1000, 100000, 100]


def test_later_files_win_and_overrides_win_over_all():
    files = [CONFIGS / f"tinyworlds_{part}.yaml" for part in ("shared", "stage")]
    expected = presets.tinyworlds(
        learning_rate=8e-4, n_updates=7, optimizer="muon", muon_momentum=0.9
    )
    assert presets.load("tinyworlds", *files, n_updates=7) == expected
    recipe = presets.load(
        "modernbert", CONFIGS / "modernbert.yaml", max_duration="50ba", **{"optimizer.lr": 0.5}
    )
    assert (
        recipe.schedule.phases[0].length,
        recipe.schedule.peak,
        recipe.groups[0].algorithm.b2,
    ) == (50, 0.5, 0.98)


def test_merge_keys_and_sections_that_are_references(load):
    merged = (
        "base: &base {lr: 1, warmup: 500}\nsteps: 100000\noptim: {<<: *base, lr: 8e-4, clip: 10}"
    )
    assert load("blt", merged) == EXPECTED["blt"]
    assert (
        load("blt", clean("blt").replace("optim:", "optim: ${mine}\nmine:"), clip=10)
        == EXPECTED["blt"]
    )


def test_what_has_no_effect_is_noted(load):
    assert "lr_scheduler_type has no effect" in " ".join(load("flasht5", clean("flasht5")).notes)
    assert "approximates" in " ".join(load("modernbert", clean("modernbert")).notes)


def test_a_scheduler_that_no_config_names_is_noted_as_assumed(load):
    assert "scheduler='cosine' was assumed" in " ".join(load("flasht5", clean("flasht5")).notes)
    assert "assumed" not in " ".join(load("flasht5", clean("flasht5"), scheduler="cosine").notes)


def test_conflicting_files_get_a_note_on_the_sources_order():
    stage = {"learning_rate": 0.01, "n_updates": 100, "optimizer": "adamw"}
    shared = {"learning_rate": 0.02, "n_updates": "1e2", "optimizer": None}
    recipe = presets.load("tinyworlds", stage, shared)
    assert recipe == presets.tinyworlds(learning_rate=0.02, n_updates=100)
    (note,) = recipe.notes
    assert re.match("learning_rate is 0.01 in .* and 0.02 in .*stage's file first", note)
    assert not presets.load("tinyworlds", stage, shared, learning_rate=0.5).notes


def chain(length, last="0.0008"):
    """A text whose `${a0}` reaches `last` through so many interpolations, itself included."""
    links = [f"a{i}: ${{a{i + 1}}}\n" for i in range(length - 1)]
    return "".join(links) + f"a{length - 1}: {last}\n"


REFERENCES = {
    "a chain of 65": ("${a0}", chain(65)),
    "a chain at the limit": ("${a0}", chain(2000)),
    "through a chain of sections": ("${a0.rate}", chain(100, "{rate: 0.0008}")),
    "relative": ("${..a.b}", "a: {b: '${.c}', c: '${..d}'}\nd: 0.0008"),
    "relative, behind a reference": ("${a.b}", "a: ${c.d}\nc: {d: {b: '${..e}'}, e: 0.0008}"),
    "in a list": ("${a[1].b}", "a: [0, {b: '${a.0}.0008'}]"),
    "a number as a key": ("${a.7}", "a: {7: 0.0008}"),
    "nested": ("${rates.${size}}", "size: ${s}\ns: base\nrates: {base: 0.0008, large: '???'}"),
    "joined": ("${a}e-${ b }", "a: ${c}\nb: 4\nc: 8"),
    "beside broken values": (
        "${a.b}",
        "a: {b: 0.0008, c: '${', d: '${oc.env:X}', e: !x y, f: !!binary aGk=, ~: 1}",
    ),
}


@pytest.mark.parametrize("case", REFERENCES)
def test_references_resolve(case, load):
    value, rest = REFERENCES[case]
    assert load("blt", clean("blt").replace("0.0008", value) + rest) == EXPECTED["blt"]


TARGETS = ["a", "b", "s", "s.a", "s.b", ".a", ".b", "..a", "...a", "l[0]", "l.1", "b.a", "s.${a}"]
references = st.sampled_from(TARGETS).map("${{{}}}".format)
values = st.sampled_from([1, 2.5, None, True, "a", "b"]) | references | references.map("x{}".format)


@settings(max_examples=300)
@given(st.lists(values, min_size=6, max_size=6), references)
def test_a_reference_means_what_it_does_in_omegaconf(drawn, text):
    a, b, inner_a, inner_b, *items = drawn
    config = {"a": a, "b": b, "s": {"a": inner_a, "b": inner_b}, "l": items, "x": text}
    try:
        theirs = OmegaConf.create(config).x
        expected = OmegaConf.to_object(theirs) if OmegaConf.is_config(theirs) else theirs
    except (OmegaConfBaseException, RecursionError):
        expected = "refused"
    try:
        got = resolve(config, ("x",))
    except optx.OptxError as error:
        assume("section inside a text" not in str(error))  # OmegaConf prints the section.
        got = "refused"
    assert got == expected


def rate(value, rest):
    return "blt", clean("blt").replace("0.0008", value) + rest


LISTS = "a0: [x]\n" + "".join(f"a{i + 1}: ['${{a{i}}}', '${{a{i}}}']\n" for i in range(40))
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40)
)
NESTED = "a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(64))
ECHOES = "a0: xx\n" + "".join(f"a{i + 1}: ${{a{i}}}${{a{i}}}\n" for i in range(40))
BAD = [
    ("blt", clean("blt") + "  lr: 1\n", "duplicate key 'lr' on line 7"),
    ("blt", clean("blt").replace("  ", "\t"), "tab"),
    ("irodori", "", "empty"),
    ("irodori", "# nothing yet\n", "empty"),
    ("irodori", clean("irodori")[:40], "cut.off"),
    ("irodori", clean("irodori").partition("  optimizer")[0], "cut off"),
    ("irodori", clean("irodori").partition(" 0.0008")[0], "learning_rate .* None"),
    ("irodori", clean("blt"), "looks like a blt config"),
    ("blt", clean("irodori"), "looks like .* irodori config"),
    ("tinyworlds", clean("modernbert"), "looks like a modernbert config"),
    ("blt", clean("blt").replace("warmup", "warmups"), "did you mean 'warmup'"),
    (
        "modernbert",
        clean("modernbert").replace("weight_decay", "weight_dacay"),
        "did you mean 'weight_decay'",
    ),
    (
        "modernbert",
        clean("modernbert").replace("type: norm", "type: value"),
        "clipping_type 'value'",
    ),
    ("blt", clean("blt").replace("0.0008", "???"), r"optim.lr is '\?\?\?'"),
    ("blt", clean("blt").replace("0.0008", "${rate}"), "not in the config"),
    ("blt", clean("blt").replace("0.0008", "${optim.lr}"), "refers to itself"),
    ("blt", clean("blt").replace("0.0008", "!!python/name:os.abort"), "never executed"),
    ("blt", b"lr: \xff\x80", "not UTF-8"),
    ("blt", clean("blt") + LAUGHS, "limit of 200,000"),
    ("blt", clean("blt") + MERGES, "limit of 200,000"),
    ("blt", clean("blt") + NESTED, "limit of 64 levels"),
    ("blt", clean("blt").replace("0.0008", "${a40}") + ECHOES, "expand past the limit"),
    (*rate("${a40}", LISTS), "limit of 2,000 interpolations"),
    (*rate("${a}", f"b: {[0] * 1000}\na: {['${b}'] * 201}"), "limit of 200,000 values"),
    (*rate("${a}", "a: {b: '${c}'}\nc: {d: '${a}'}"), "limit of 64 levels"),
    (*rate("${a0}", chain(2001)), "limit of 2,000 interpolations"),
    (*rate("${a}", "a: " + "x" * 257), "limit of 256 characters"),
    (*rate("${a.b}", "a: ${a.b}"), "limit of 64 levels"),
    (*rate("1${optim}", ""), "a whole section inside a text"),
    (*rate("${a}", "a: ${b}\nb: ${a}"), "a refers to itself"),
    (*rate("${a}", "a: ???"), r"a is '\?\?\?'"),
    (*rate("${a}", "a: !!python/name:os.abort"), "a has the tag"),
    (*rate("${a", ""), "optim.lr is .* no reference"),
    (*rate("${steps.a}", ""), "is .*steps.a.* not in the config"),
    ("blt", "a: " + "[" * 100_000, "limit of 64 levels"),
    ("blt", "a: &a [*a]", "contains itself"),
    ("blt", clean("blt") + "#" * 2**20, "limit of 1 MiB"),
    ("blt", clean("blt").replace("100000", "2.1e7"), "20,000,000"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_file_is_named_with_the_cause(name, content, cause, load):
    with pytest.raises(optx.OptxError, match=f"mine.yaml: .*({cause})"):
        load(name, content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"steps": 1, "steps": 2}', "duplicate"),
        ('{"steps": ', "cut-off"),
        ("[" * 100_000, "64 levels"),
    ],
    ids=range(3),
)
def test_bad_json(content, cause, load):
    with pytest.raises(optx.OptxError, match=f"mine.json: .*{cause}"):
        load("blt", content, ".json")


@pytest.mark.parametrize(
    "rest",
    [
        "rate: ${spy:}",
        "rate: ${${which}:}\nwhich: spy",
        "rate: ${a.${spy:}}\na: {}",
        "rate: ${a.b}\na: ${spy:}",
        "rate: ${a}${b}\na: $\nb: '{spy:}'",
    ],
)
def test_no_resolver_runs(rest, load):
    calls = []
    OmegaConf.register_new_resolver("spy", lambda: calls.append(1) or 1, replace=True)
    with pytest.raises(optx.OptxError, match="resolvers never run"):
        load(*rate("${rate}", rest))
    assert not calls


durations = (
    st.text("0123456789._e-+ badurtoksp", max_size=12)
    | st.from_regex(r"\A\d{0,30}(\.\d+)?(e-?\d{1,3})?(ba|sp|tok|dur|ep)\Z")
    | st.floats()
)


VALID = ("40ba", "0.5dur", "3ba", True)


@settings(max_examples=200)
@example(*VALID)
@given(durations, durations, st.sampled_from(["0.1dur", "3ba", "0tok"]), st.booleans())
def test_any_duration_gives_a_recipe_or_our_error(length, time, other, valid_length):
    schedulers = [
        {"name": "warmup_stable_decay", "t_warmup": other, "t_decay": time},
        {"name": "one_minus_sqrt", "t_decay": other, "t_max": time},
        {"name": "cosine_inverse_sqrt", "t_warmup": other, "t_cooldown": time, "t_cosine": length},
    ]
    for scheduler in schedulers:
        changes = {"max_duration": "90ba" if valid_length else length, "tokens_per_batch": 7}
        try:
            schedule = preset("modernbert_adamw", scheduler=scheduler, **changes).schedule
        except optx.OptxError:
            assert (length, time, other, valid_length) != VALID
        else:
            assert 0 <= schedule(schedule.total_steps // 2) < 1


@given(st.integers(1, 40), st.sampled_from(["ba", "sp", "tok", "dur"]), st.booleans())
def test_any_valid_duration_gives_its_number_of_steps(steps, unit, spaced):
    amount = {"ba": steps, "sp": 3 * steps, "tok": f"{7000 * steps:_}", "dur": steps / 64}[unit]
    warmup = f"{amount}{' ' * spaced}{unit}"
    schedule = preset(
        "modernbert_adamw",
        scheduler={"name": "warmup_stable_decay", "t_warmup": warmup, "t_decay": "8ba"},
        max_duration="448_000tok",
        global_train_batch_size=3,
        tokens_per_batch=7000,
    ).schedule
    assert (schedule.total_steps, int(schedule.curve(64).argmax())) == (64, steps)
