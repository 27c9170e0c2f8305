"""The command line."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch

import optx
from optx.demo import training
from parity_tests.support import transformer
from parity_tests.support.commands import BLT, ROOT, optx_, torch_model

HERE = "parity_tests.cli.test_cli"
SCANNED = transformer.LAYOUTS["scanned"]


def huge_model():
    return torch.nn.Linear(10**6, 10**6)


def huge_params():
    return {"kernel": jax.numpy.zeros((10**6, 10**6))}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_version_and_presets():
    assert optx_("--version").strip() == f"optx {optx.__version__}"
    assert "n_updates (required)" in optx_("presets")
    assert optx_("presets", "--json")["blt"]["defaults"]["warmup"] == 2000


def test_export_and_lr_with_names_that_look_like_markup_and_formulas():
    name = "=[bold]a$^$[-bold].yaml"
    optx_("export", *BLT, "--set", "steps=1e3", "--set", "lr=1e-3", "-o", name)
    recipe = optx.Recipe.load(name)
    assert recipe == optx.presets.blt(steps=1000, lr=1e-3, warmup=500, clip=10)
    text = optx_("lr", name, *BLT, "--steps", 1200, "--csv", "rates.csv", "--plot", "rates.svg")
    assert name in text
    assert "500 to 999" in text
    bars = {line.split()[0]: line.count("█") for line in text.splitlines() if "█" in line}
    assert bars["0"] < bars["240"] < bars["480"] > bars["900"]
    header, *rows = csv.reader(Path("rates.csv").read_text().splitlines())
    assert header == ["step", f"'{name}", "blt"]
    assert np.array_equal(np.array(rows, float)[:, 1], recipe.schedule.curve(1200))
    assert "<svg" in Path("rates.svg").read_text()
    assert [phase["shape"] for phase in optx_("lr", name, "--json")[0]["phases"]] == [
        "linear",
        "cosine",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lr"], "give a recipe file, or --preset"),
        (["lr", "[/red].yaml"], "[/red].yaml: No such file"),
        (["lr", BLT[3]], "through its preset"),
        (["lr", "--preset", "blot"], "did you mean 'blt'"),
        (["lr", "--preset", "blt"], "blt needs steps: pass --set steps=VALUE"),
        (["lr", "--preset", "blt", "--set", "stps=9"], "did you mean 'steps'"),
        (["lr", *BLT, "--set", "lr"], "KEY=VALUE"),
        (["lr", *BLT, "--set", "lrr=1"], "did you mean 'lr'"),
        (["lr", *BLT, "--plot", "x.gif"], ".png or .svg"),
        (["export", *BLT, "-o", "missing/x.json"], "cannot write"),
        (["explain", *BLT, "--model", "nowhere:model"], "No module named 'nowhere'"),
        (["explain", *BLT, "--model", f"{HERE}:nothing"], "does not define nothing"),
        (["explain", *BLT, "--model", "x.safetensors"], "not a readable safetensors"),
        (
            [
                "explain",
                "--preset",
                "irodori",
                "--model",
                "parity_tests.support.commands:flax_params",
            ],
            "Say which with layout=",
        ),
        (["check", "nothing.py"], "no such file"),
        (["demo", "--text", "nothing.txt"], "nothing.txt"),
        (["demo", "--steps", 5, "--switch-at", 5], "--switch-at"),
        (["demo", "--race", "sope"], "a recipe file or one of adamw"),
        (["demo", "--sweep"], "--race"),
        (["demo", "--race", "adamw", "--preset", "blt"], "--preset does not go with --race"),
    ],
)
def test_bad_input_gets_one_message(arguments, message):
    error = optx_(*arguments, status=2)
    assert error.startswith("error: ")
    assert message in error


@pytest.mark.parametrize("module", ["my_linear.py", "my_linear"])
def test_an_error_gives_the_line_in_the_users_file_and_not_in_a_librarys(module, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my_linear.py").write_text("import torch\nmodel = lambda: torch.nn.Linear(-1, 2)\n")
    error = optx_("explain", *BLT, "--model", f"{module}:model", status=2)
    sys.modules.pop("my_linear", None)
    assert "raised RuntimeError on line 2:" in error


def test_lr_calls_a_group_by_its_name():
    head = optx.Group(optx.AdamW(), lr_scale=10, name="head")
    optx.Recipe([head], optx.schedules.constant(1e-3)).save("r.yaml")
    assert "r.yaml: group head learning_rate" in optx_("lr", "r.yaml")


@pytest.mark.parametrize("model", ["huge_model", "huge_params"])
def test_explain_allocates_no_weights(model):
    assert optx_("explain", *BLT, "--model", f"{HERE}:{model}", "--json")["state_bytes"] >= 8e12


def test_explain_reads_models_and_checkpoints(tmp_path):
    def decisions(model, *more):
        plan = optx_("explain", "--preset", "irodori", "--model", model, "--json", *more)
        return {
            name: (p["shape"], p["algorithm"], p["weight_decay"])
            for name, p in plan["parameters"].items()
        }

    expected = decisions("parity_tests.support.commands:torch_model")
    assert (
        decisions("parity_tests.support.commands:flax_params", "--layout", f"{HERE}:SCANNED")
        == expected
    )
    Path("layout.json").write_text(
        json.dumps({k: getattr(SCANNED, k) for k in ("stacked", "axes", "fused")})
    )
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(
            3,
            args=ocp.args.StandardSave(
                {"params": transformer.twin("scanned", torch_model()), "step": 3}
            ),
        )
    assert decisions("run", "--layout", "layout.json") == expected
    safetensors.torch.save_file(dict(torch_model().named_parameters()), "model.safetensors")
    assert decisions("model.safetensors") == expected

    echo = [
        "--preset",
        "echo",
        "--set",
        "learning_rate=1",
        "--set",
        "num_steps=9",
        "--set",
        "weight_decay=1",
    ]
    assert "give the model" in optx_("explain", *echo, "--model", "model.safetensors", status=2)
    text = optx_("explain", *BLT, "--model", "parity_tests.support.commands:torch_model")
    assert all(
        part in text
        for part in ("blocks.*.up.weight ×2", "optimizer state: ", "norm weights decay")
    )


@pytest.mark.parametrize(
    ("tx", "status"),
    [("optax.adamw(1e-3, weight_decay=0.01)", 0), ("optax.adamw(1e-3)", 1), ("1 / 0", 2)],
)
def test_check(tx, status):
    Path("port.py").write_text(
        "import optax, torch\nfrom parity_tests.support.twins import SMALL\nprint('noise')\n"
        "model, params, total_steps = SMALL.model(), SMALL.tree('float32'), 50\n"
        f"make_optimizer = lambda model: torch.optim.AdamW(model.parameters())\ntx = {tx}\n"
    )
    result = optx_("check", "port.py", "--json", status=status)
    assert "ZeroDivisionError on line 6" in result if status == 2 else result["ok"] == (status == 0)


@pytest.mark.parametrize(
    ("loss", "status", "compared"),
    [
        ("in_torch, lambda p: jax.numpy.exp(x @ p['w']).mean()", 0, ["models", "optimizers"]),
        ("in_torch, lambda p: jax.numpy.exp(x @ p['w']).sum()", 1, ["models", "optimizers"]),
        ("in_torch", 0, ["optimizers"]),
    ],
)
def test_check_compares_the_models_too_where_the_file_has_both_losses(loss, status, compared):
    Path("port.py").write_text(
        "import jax, numpy, optax, torch\n"
        "model, x = torch.nn.Linear(2, 3, bias=False), numpy.eye(2, dtype='f')\n"
        "params, total_steps = {'w': jax.ShapeDtypeStruct((2, 3), 'float32')}, 4\n"
        "make_optimizer, tx = lambda m: torch.optim.SGD(m.parameters(), 0.1), optax.sgd(0.1)\n"
        f"in_torch = lambda model: model(torch.tensor(x)).exp().mean()\nloss = {loss}\n"
    )
    assert optx_("check", "port.py", "--json", status=status)["compared"] == compared


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tinyworlds", "irodori", "echo", "flasht5", "modernbert", "blt"])
def test_the_demo_trains_with_every_preset(name):
    switch = ["--switch-at", 10] if name == "irodori" else []
    text = optx_("demo", "--preset", name, "--steps", 20, "--out", "out", *switch)
    rows = {line[:32].split("  ")[0]: line.split() for line in text.splitlines()}
    for side in ("Flax", "torch"):
        assert float(rows[side][2]) < 0.9 * float(rows[side][1])
    assert "steps whose rate differs: 0 of 20" in text
    assert Path("out/demo.png").read_bytes().startswith(b"\x89PNG")
    if switch:
        gaps = {
            line.split()[-4]: float(line.split()[-1])
            for line in text.splitlines()
            if "then Flax" in line
        }
        assert gaps["state"] < 1e-3 < gaps["without"]


@pytest.mark.slow
def test_the_demo_races_named_recipes_and_files():
    rate = optx.schedules.constant(1e-4)
    optx.Recipe([optx.Group(optx.AdamW(), schedule=rate)], rate).save("slow $a$.yaml")
    entrants = ["--race", "adamw-bfloat16", "--race", "slow $a$.yaml"]
    text = optx_("demo", "--steps", 20, "--out", "out", *entrants, "--sweep")
    fast, slow = (line.split()[-3:] for line in text.splitlines() if "float" in line)
    assert (fast[0], slow[:2]) == ("bfloat16", ["float32", "0.0004"])
    assert float(fast[2]) < float(slow[2])
    assert Path("out/race.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_demo_fails_when_the_contract_is_broken(monkeypatch):
    wrong = optx.presets.blt(steps=3, lr=0.01, warmup=0, beta2=0.951)
    monkeypatch.setattr(training, "build", lambda recipe, layout: optx.build(wrong, layout=layout))
    Path("text.txt").write_text("To be, or not to be. " * 9)
    assert "do not agree" in optx_(
        "demo", "--preset", "blt", "--steps", 3, "--text", "text.txt", status=1
    )


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=True
    ).stdout


def test_an_exception_in_a_thread_is_shown():
    code = (
        "import sys, threading; from optx.cli.main import main; sys.stderr = sys.stdout\n"
        "sys.argv = ['optx', 'convert', '--help']\n"
        "try: main()\n"
        "finally: threading.Thread(target=lambda: 1 / 0).start()"
    )
    assert "ZeroDivisionError" in python(code)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "import torch, optx, optx_torch; m = torch.nn.Linear(2, 2); "
            "o, _ = optx_torch.build(optx.presets.irodori(), m); m.weight.sum().backward(); "
            "o.step()",
            {"jax", "optax"},
        ),
        (
            "from optx import *; import jax; p = jax.numpy.ones((2, 2)); "
            "t = build(presets.irodori()); t.update(p, t.init(p), p)",
            {"torch", "flax"},
        ),
        (
            "from optx.cli.main import app; app(['--help'], standalone_mode=False); app(['lr', "
            "'--preset', 'irodori'], standalone_mode=False)",
            {"jax", "torch"},
        ),
    ],
    ids=["optx_torch", "optx", "help and lr"],
)
def test_a_framework_loads_only_where_it_is_used(code, absent):
    assert absent.isdisjoint(
        python(code + "; import sys; print(*sys.modules)").splitlines()[-1].split()
    )


OWN_ALGORITHM = """
import optx

with open("runs.txt", "a") as runs:
    runs.write("once")

@optx.register
class Signs(optx.Algorithm):
    def update(self, ops, g, state, p, h):
        return ops.sign(g), state
"""


def test_a_recipe_file_may_name_an_algorithm_that_is_imported_first(register, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("signs.py").write_text(OWN_ALGORITHM)
    # The model's file imports the module too.
    Path("net.py").write_text("import signs, torch\nmodel = torch.nn.Linear(2, 3)")
    sgd = optx.Recipe([optx.Group(optx.SGD())], optx.schedules.constant(0.1))
    own = sgd.to_dict() | {"groups": [{"algorithm": {"name": "Signs"}}]}
    Path("own.json").write_text(json.dumps(own))

    assert "optx --import FILE.py" in optx_("lr", "own.json", status=2)
    first = ["--import", "signs.py"]
    assert "not even --force" in optx_(
        *first, "lr", "own.json", "--steps", 3, "--csv", "signs.py", "--force", status=2
    )
    assert "Signs" in optx_(*first, "explain", "own.json", "--model", "net.py:model")
    assert Path("runs.txt").read_text() == "once"
    assert "No module named 'sings'" in optx_("--import", "sings", "lr", "own.json", status=2)
