"""No command replaces a file unasked or replaces an input, and a replaced file keeps its mode."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

import optx
from optx.cli import lr
from optx.spec.io.files import replacing
from parity_tests.support.commands import BLT, optx_

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="they need links and modes")

RECIPE = optx.presets.blt(steps=9, warmup=1)
NEVER_RUN = "raise RuntimeError('the work has begun')"
PORT = """
import optax, torch
model, total_steps = torch.nn.Linear(2, 3, bias=False), 5
params = {"kernel": model.weight.detach().numpy().T}
make_optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1)
tx = optax.sgd(0.1)
"""
CONVERT = ["r.yaml", "--model", "never.py:model"]


@pytest.fixture(autouse=True)
def in_a_folder_with_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    RECIPE.save("r.yaml")
    shutil.copy(BLT[3], "train.yaml")
    Path("never.py").write_text(NEVER_RUN)
    Path("port.py").write_text(PORT)
    Path("text.txt").write_text("To be, or not to be. " * 9)
    Path("layout.json").write_text('{"rename": {}}')
    Path("run.pt").write_text("a checkpoint")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(*arguments):
    """The message of a command that leaves the folder as it was."""
    before = contents()
    error = optx_(*arguments, status=2)
    assert contents() == before
    return error


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["export", "never.py", "-o", "old.yaml"], "old.yaml"),
        (["lr", "r.yaml", "--plot", "new.svg", "--csv", "old.csv"], "old.csv"),
        (["lr", "r.yaml", "--plot", "old.svg", "--csv", "new.csv"], "old.svg"),
        (["check", "never.py", "--plot", "old.svg"], "old.svg"),
        (["demo", "--steps", 10**6, "--out", "."], "demo.png"),
        (["convert", "run.pt", "old", *CONVERT], "old"),
    ],
)
def test_an_existing_output_is_refused_before_any_work(arguments, output):
    Path(output).write_text("mine")
    assert f"{output} exists: pass --force" in refused(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "output", "start"),
    [
        (["export", "r.yaml", "-o", "old.json"], "old.json", b"{"),
        (["lr", "r.yaml", "--csv", "old.csv"], "old.csv", b"step,"),
        (["lr", "r.yaml", "--plot", "old.png"], "old.png", b"\x89PNG"),
        (["check", "port.py", "--plot", "old.png"], "old.png", b"\x89PNG"),
        (["demo", "--preset", "blt", "--steps", 2, "--out", "."], "demo.png", b"\x89PNG"),
    ],
)
def test_force_replaces_an_output_and_keeps_its_mode(arguments, output, start):
    Path(output).touch(mode=0o600)
    optx_(*arguments, "--force")
    assert Path(output).read_bytes().startswith(start)
    assert mode(output) == 0o600


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        (["export", "r.yaml", "-o"], "r.yaml"),
        (["export", "--preset", "blt", "--config", "train.yaml", "-o"], "train.yaml"),
        (["export", "never.py", "-o"], "never.py"),
        (["lr", "r.yaml", "--csv"], "r.yaml"),
        (["lr", "r.yaml", *BLT, "--config", "train.yaml", "--plot"], "train.yaml"),
        (["check", "never.py", "--plot"], "never.py"),
        (["convert", "run.pt"], "run.pt"),
    ],
)
def test_not_even_force_replaces_an_input(arguments, given, link):
    link(given, "link.png")
    rest = CONVERT if arguments[0] == "convert" else []
    assert f"is the input {given}" in refused(*arguments, "link.png", *rest, "--force")


def test_the_demo_keeps_its_text():
    shutil.copy("text.txt", "demo.png")
    assert "is an input" in refused("demo", "--text", "demo.png", "--out", ".", "--force")


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize("output", ["r.yaml", "{}/r.yaml", "here/r.yaml", "missing/../r.yaml"])
def test_an_input_is_known_under_any_spelling(output, force, tmp_path):
    Path("here").symlink_to(".")
    assert "not even --force" in refused("lr", "r.yaml", "--csv", output.format(tmp_path), *force)


@pytest.mark.parametrize("target", ["r.yaml", "never.py", "layout.json", "chain.py"])
def test_convert_keeps_each_of_its_inputs(target):
    Path("chain.py").write_text(NEVER_RUN)
    more = ["--layout", "layout.json", "--tx", "chain.py:tx", "--force"]
    assert "is an input" in refused("convert", "run.pt", target, *CONVERT, *more)


def test_convert_keeps_an_input_inside_its_target_and_writes_nothing_into_its_source():
    Path("run").mkdir()
    Path("run/_METADATA").touch()
    RECIPE.save("run/r.yaml")
    model = [*CONVERT[1:], "--force"]
    assert "inside the other" in refused("convert", "run.pt", "run", "run/r.yaml", *model)
    assert "inside the other" in refused("convert", "run", "run/new.pt", "r.yaml", *model)


def test_a_module_that_is_imported_is_an_input(request):
    request.addfinalizer(lambda: sys.modules.pop("my_model", None))
    Path("my_model.py").write_text(PORT)
    assert "is the input" in refused(
        "convert", "run.pt", "my_model.py", "r.yaml", "--model", "my_model:model", "--force"
    )


@pytest.mark.parametrize("table", ["new.svg", "here/new.svg"])
def test_two_outputs_cannot_be_one_file(table):
    Path("here").symlink_to(".")
    assert "are one file" in refused("lr", "r.yaml", "--plot", "new.svg", "--csv", table, "--force")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("missing/x.csv", "No such file"),
        ("text.txt/x.csv", "Not a directory"),
        ("folder", "it is a folder"),
        ("pipe", "it is not a regular file"),
        ("loop", "Too many levels"),
    ],
)
def test_no_output_is_written_if_another_cannot_be(table, cause):
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    error = refused("lr", "r.yaml", "--plot", "new.svg", "--csv", table, "--force")
    assert f"cannot write {table}: {cause}" in error


def test_check_refuses_a_plots_suffix_before_it_runs():
    assert ".png or .svg" in refused("check", "never.py", "--plot", "new.gif")


def test_export_refuses_a_suffix_before_it_runs():
    assert ".json, .yaml or .yml" in refused("export", "never.py", "-o", "new.txt")


def test_a_file_that_appears_during_the_work_is_kept(monkeypatch):
    monkeypatch.setattr(lr, "_group_curves", lambda _: Path("new.csv").write_text("mine") * [])
    assert "pass --force" in optx_("lr", "r.yaml", "--csv", "new.csv", status=2)
    assert Path("new.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["r.yaml", "link.yaml"])
@pytest.mark.parametrize("before", [0o600, 0o400, 0o664], ids=oct)
def test_save_keeps_the_mode_and_writes_through_a_link(before, name):
    Path("r.yaml").chmod(before)
    Path("link.yaml").symlink_to("r.yaml")
    optx.presets.irodori().save(name)
    assert optx.Recipe.load("r.yaml") == optx.presets.irodori()
    assert (mode("r.yaml"), Path("link.yaml").is_symlink()) == (before, True)


def test_a_new_file_has_the_usual_mode():
    assert mode("r.yaml") == mode("text.txt")


def test_only_its_owner_can_read_a_draft():
    Path("r.yaml").chmod(0o600)
    with replacing("r.yaml") as draft:
        draft.write_text("secret")
        assert (mode(draft), mode(draft.parent)) == (0o600, 0o700)


def test_save_keeps_the_group():
    groups = {1} if os.geteuid() == 0 else set(os.getgroups()) - {Path("r.yaml").stat().st_gid}
    try:
        os.chown("r.yaml", -1, group := groups.pop())
    except (KeyError, OSError):
        pytest.skip("this user has no other group")
    RECIPE.save("r.yaml")
    assert Path("r.yaml").stat().st_gid == group


@pytest.mark.parametrize(
    ("old", "before", "new", "after"),
    [
        (Path.mkdir, 0o750, Path.mkdir, 0o750),
        (Path.mkdir, 0o750, Path.touch, 0o640),
        (Path.touch, 0o600, Path.mkdir, 0o700),
    ],
)
def test_a_checkpoint_keeps_its_readers(old, before, new, after):
    old(Path("run"))
    Path("run").chmod(before)
    with replacing("run", folders=True) as draft:
        new(draft)
    assert mode("run") == after


def test_a_file_that_the_users_code_reads_is_an_input():
    Path("port.py").write_text(PORT + "import optx\noptx.Recipe.load('r.yaml')")
    assert "is the input" in refused(
        "export", "port.py", "--from", "torch", "-o", "r.yaml", "--force"
    )
