"""The README's and the manual's examples run, and print what they are shown to print."""

import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from optx import schedules
from optx.cli.main import app
from optx.spec.algorithms.registry import ALGORITHMS

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


FIRST_PAGES = ["README.md", "docs/index.md", "docs/check.md", "docs/migration.md"]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page in FIRST_PAGES else [pytest.mark.slow])
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch, register):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in blocks(page, "python"):
        exec(code, namespace)
    assert "optx" in namespace


def test_the_plan_that_getting_started_shows_is_real(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("docs/index.md", "python")[:3]), {})
    assert capsys.readouterr().out in blocks("docs/index.md", "text")


def test_the_example_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (commands,) = blocks("docs/commands.md", "sh")
    for command in commands.splitlines():
        assert CliRunner().invoke(app, command.split()[1:]).exit_code == 0
    assert (tmp_path / "lr.png").is_file()


def test_the_reference_leaves_out_no_algorithm_and_no_schedule():
    algorithms = (ROOT / "docs/algorithms.md").read_text()
    ours = [name for name, cls in ALGORITHMS.items() if cls.__module__.startswith("optx.")]
    assert [name for name in ours if f"| `{name}` |" not in algorithms] == []

    drawn = runpy.run_path(str(ROOT / "docs/images/schedules.py"))["examples"]()
    assert set(drawn) == set(schedules.__all__) - {"Schedule"}
    assert all(f"`{name}`" in (ROOT / "docs/schedules.md").read_text() for name in drawn)


@pytest.mark.slow
def test_the_report_on_the_checks_page_is_real(capsys):
    exec("\n".join(blocks("docs/check.md", "python")), {})
    assert [capsys.readouterr().out] == blocks("docs/check.md", "text")


@pytest.mark.slow
def test_the_readmes_comparison_is_real(capsys):
    example = ROOT / "examples/model_port.py"
    runpy.run_path(str(example))
    assert capsys.readouterr().out in blocks("README.md", "text")
    assert blocks("README.md", "py")[0] in example.read_text()


@pytest.mark.slow
def test_the_readmes_report_is_real_and_so_is_its_fix(tmp_path):
    example = ROOT / "examples/port.py"
    result = CliRunner().invoke(app, ["check", str(example)])
    assert result.exit_code == 1
    assert result.stdout in blocks("README.md", "text")

    (diff,) = blocks("README.md", "diff")
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+"
    )
    (fixed := tmp_path / "fixed.py").write_text(example.read_text().replace(old, new))
    assert CliRunner().invoke(app, ["check", str(fixed)]).exit_code == 0
