"""`optx convert`."""

import dataclasses
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from typer.testing import CliRunner

import optx
import optx_torch
from optx.cli.main import app
from optx.parity.conversion import files
from parity_tests.support import sources, transformer
from parity_tests.support.commands import BLT, ROOT, flax_params, optx_, torch_model
from parity_tests.support.runs import run_torch
from parity_tests.support.twins import SMALL, preset

# The reads that Orbax abandons in a damaged checkpoint fail later, in whichever test is running.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

HERE = "parity_tests.cli.test_checkpoint_files"
SCANNED = transformer.LAYOUTS["scanned"]
RECIPE = optx.Recipe([optx.Group(optx.AdamW(), weight_decay=0.1)], optx.schedules.constant(0.01))
STOCK = optax.adamw(0.01, weight_decay=0.1)
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def both_models():
    with torch.device("meta"):
        return torch_model(), flax_params()


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)

    def forward(self, x):
        return self.norm(self.dense(x))


class LinenNormed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True, name="norm")(nn.Dense(5, name="dense")(x))


class NnxNormed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense, self.norm = nnx.Linear(3, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.dense(x))


def with_variables():
    with torch.device("meta"):
        return Normed(), jax.eval_shape(LinenNormed().init, jax.random.key(0), X)


def with_params():
    return Normed(), with_variables()[1]["params"]


def with_nnx():
    return Normed(), nnx.state(NnxNormed())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(source, target, model, *more, status=0):
    """What it says on standard error."""
    arguments = ["convert", source, target, "recipe.yaml", "--model", f"{HERE}:{model}", *more]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder).resolve(), tree)


def listed():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture
def trained():
    """A model with statistics after two steps, saved as `run.pt`."""
    torch.manual_seed(0)
    model = Normed()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(2):
        model(torch.from_numpy(X)).sin().sum().backward()
        optimizer.step()
    RECIPE.save("recipe.yaml")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    return model.eval()


@pytest.fixture
def checkpoint():
    recipe, model = preset("irodori_muon"), torch_model()
    recipe.save("recipe.yaml")
    (optimizer,), (scheduler,) = sources.irodori(model)
    run_torch(model, (optimizer, scheduler), range(4))
    saved = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    torch.save(saved | {"epoch": 1}, "run.pt")
    return saved


@pytest.mark.slow
def test_an_average_goes_there_and_back():
    recipe, model = dataclasses.replace(RECIPE, ema=0.5), Normed()
    recipe.save("recipe.yaml")
    optimizer, _ = optx_torch.build(recipe, model)
    run_torch(model, optimizer, range(2))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    convert("run.pt", "run", "with_variables")
    convert("run", "back.pt", "with_variables")
    back = torch.load("back.pt", weights_only=True)["optimizer"]["state"]
    assert "weight_average" in back[0]
    torch.testing.assert_close(back, optimizer.state_dict()["state"], rtol=0, atol=0)


def test_convert_there_and_back(checkpoint):
    models = ["--model", f"{HERE}:both_models", "--layout", f"{HERE}:SCANNED"]
    assert "epoch" in optx_("convert", "run.pt", "run", "recipe.yaml", *models)
    assert "--force" in optx_("convert", "run", "run.pt", "recipe.yaml", *models, status=2)
    assert "at step 4" in optx_("convert", "run", "run.pt", "recipe.yaml", *models, "--force")
    assert "recipe's opt_state" in optx_("convert", "run", "other.pt", *BLT, *models, status=2)

    back, model = torch.load("run.pt", weights_only=True), torch_model()
    optimizer, scheduler = optx_torch.build(preset("irodori_muon"), model)
    for part, key in ((model, "model"), (optimizer, "optimizer"), (scheduler, "scheduler")):
        part.load_state_dict(back[key])
    torch.testing.assert_close(model.state_dict(), checkpoint["model"], rtol=0, atol=0)
    original = checkpoint["optimizer"]["muon"]["state"][0]["momentum_buffer"]
    assert torch.equal(
        optimizer.state[model.blocks[0].attn.qkv.weight]["momentum_buffer"], original
    )
    assert scheduler.last_epoch == 4


def test_a_conversion_that_fails_leaves_nothing(checkpoint, monkeypatch):
    arguments = ["recipe.yaml", "--model", "parity_tests.support.commands:torch_model"]
    torch.save(checkpoint | {"code": SMALL.model()}, "pickled.pt")
    assert "nothing else is unpickled" in optx_(
        "convert", "pickled.pt", "run", *arguments, status=2
    )
    assert "inside the other" in optx_("convert", "run.pt", ".", *arguments, "--force", status=2)

    def interrupted(source, target, *_):
        target.mkdir()
        (target / "half").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(files, "torch_to_orbax", interrupted)
    optx_("convert", "run.pt", "run", *arguments, status=130)
    assert sorted(path.name for path in Path().iterdir()) == ["pickled.pt", "recipe.yaml", "run.pt"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["with_variables", "with_nnx", "Normed"])
def test_statistics_go_there_and_back(trained, model):
    assert not convert("run.pt", "run", model)
    assert not convert("run", "back.pt", model)
    if model == "Normed":  # Our own checkpoint is read too, and replaces the folder.
        assert not convert("back.pt", "run", model, "--force")
    back = Normed().eval()
    back.load_state_dict(torch.load("back.pt")["model"])
    expected = trained(torch.from_numpy(X)).detach()
    assert back(torch.from_numpy(X)).equal(expected)
    if model != "with_nnx":
        variables = ocp.StandardCheckpointer().restore(Path("run").resolve())
        del variables["opt_state"]
        np.testing.assert_allclose(LinenNormed().apply(variables, X), expected, atol=1e-6)


@pytest.mark.slow
def test_statistics_that_stay_behind_are_named(trained):
    names = "norm.running_mean, norm.running_var"
    assert f"no twin for {names}" in convert("run.pt", "run", "with_params")
    assert f"a new model's values: {names}" in convert("run", "back.pt", "with_params")
    assert f"not written: {names}" in convert("run", "back.pt", "with_variables", "--force")
    assert "norm.running_mean" not in torch.load("back.pt")["model"]
    assert f"not written: {names}" in convert("back.pt", "again", "with_variables")
    assert "batch_stats" not in ocp.StandardCheckpointer().restore(Path("again").resolve())


@pytest.mark.slow
@pytest.mark.parametrize("way", ["opt_state", "nnx.state", "pure dict", "stock"])
def test_the_checkpoint_of_an_nnx_optimizer(way):
    twin = NnxNormed()
    optimizer = nnx.Optimizer(twin, STOCK if way == "stock" else optx.build(RECIPE), wrt=nnx.Param)
    optimizer.update(twin, nnx.grad(lambda twin: jnp.sin(twin(X)).sum())(twin))
    tree = {"model": nnx.state(twin), "optimizer": nnx.state(optimizer)}
    if way == "opt_state":
        params, statistics, _ = nnx.state(twin, nnx.Param, nnx.BatchStat, ...)
        tree = {"params": params, "batch_stats": statistics, "opt_state": optimizer.opt_state}
        tree["average"] = jax.tree.map(jnp.zeros_like, params)
    elif way == "pure dict":
        tree = {key: nnx.to_pure_dict(state) for key, state in tree.items()}
    save("run", tree)
    RECIPE.save("recipe.yaml")
    tx = f"{HERE}:STOCK" if way == "stock" else "recipe.yaml"
    assert "with --tx" in convert("run", "run.pt", "with_nnx", status=2)
    assert not convert("run", "run.pt", "with_nnx", "--tx", tx)

    back, model = torch.load("run.pt"), Normed()
    ours, _ = optx_torch.build(RECIPE, model)
    model.load_state_dict(back["model"])
    ours.load_state_dict(back["optimizer"])
    moments = (optimizer.opt_state[0] if way == "stock" else optimizer.opt_state).mu
    state = ours.state[model.dense.weight]
    np.testing.assert_array_equal(state["exp_avg"].T, moments["dense"]["kernel"][...])
    np.testing.assert_array_equal(model.dense.weight.detach().T, twin.dense.kernel[...])
    np.testing.assert_array_equal(model.norm.running_var, twin.norm.var[...])
    assert state["step"] == back["scheduler"]["last_epoch"] == 1


def test_other_settings_than_the_checkpoints_get_a_warning_with_both_values(trained):
    params = LinenNormed().init(jax.random.key(0), X)["params"]
    tx = optx.build(RECIPE)
    save("stepped", {"params": params, "opt_state": tx.update(params, tx.init(params), params)[1]})
    other = optx.Recipe([optx.Group(optx.AdamW(), weight_decay=0.5)], optx.schedules.constant(1.0))
    other.save("recipe.yaml")
    warning = convert("run.pt", "run", "with_variables")
    assert "lr is 0.01 in the checkpoint and 1.0 in the recipe" in warning
    assert "weight_decay is 0.1 in the checkpoint and 0.5 in the recipe" in warning
    warning = convert("stepped", "out.pt", "with_params", "--tx", "recipe.yaml")
    assert "0.01 in the checkpoint and 1 in the" in warning


def test_an_orbax_checkpoint_is_verified_against_what_made_it(trained):
    convert("run.pt", "converted", "Normed")
    save("trained", ocp.StandardCheckpointer().restore(Path("converted").resolve()))
    RECIPE.save("old.yaml")
    other = optx.Group(optx.AdamW(b2=0.99), weight_decay=0.1)
    optx.Recipe([other], RECIPE.schedule).save("recipe.yaml")
    for source, more, message in [
        ("converted", [], "the change of nu"),
        ("trained", [], "Name them with --tx"),
        ("trained", ["--tx", "old.yaml"], "the change of nu"),
    ]:
        assert message in convert(source, "back.pt", "Normed", *more, status=2)
        assert "back.pt" not in listed()


def attention(names="kq"):
    return torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in names})


def test_unnamed_state_follows_the_order_of_the_files_own_weights():
    model = attention("qk")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    run_torch(model, optimizer, range(2))
    RECIPE.save("recipe.yaml")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    assert not convert("run.pt", "run", "attention")
    moments = ocp.StandardCheckpointer().restore(Path("run").resolve())["opt_state"]["mu"]
    for name, layer in model.items():
        expected = optimizer.state[layer.weight]["exp_avg"].T
        np.testing.assert_array_equal(moments[name]["kernel"], expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: {"state": 3}, "needs the keys"),
        (lambda saved: saved | {"model": 3}, "not a model's state_dict"),
        (lambda saved: saved | {"model": saved["model"] | {"dense.bias": 3}}, "has a int"),
        (lambda saved: saved | {"optimizer": saved["optimizer"] | {"state": 3}}, "'state' must be"),
        (lambda saved: saved | {"scheduler": 3}, "malformed"),
    ],
)
def test_a_malformed_checkpoint_gets_one_message(trained, spoil, message):
    torch.save(spoil(torch.load("run.pt")), "run.pt")
    error = convert("run.pt", "run", "Normed", status=2)
    assert message in error
    assert (error.count("\n"), listed()) == (1, ["recipe.yaml", "run.pt"])


@pytest.mark.parametrize("pattern", ["_METADATA", "**/d/*"])
def test_a_cut_off_orbax_file_is_named_as_that(trained, pattern):
    convert("run.pt", "run", "Normed")
    for path in Path("run").glob(pattern):
        os.truncate(path, path.stat().st_size // 3)
    error = convert("run", "back.pt", "Normed", status=2)
    assert "damaged or cut off" in error
    assert (error.count("\n"), listed()) == (1, ["recipe.yaml", "run", "run.pt"])


def test_ctrl_c_while_orbax_writes_leaves_nothing(trained, monkeypatch, request):
    # A shell starts background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    honest = ocp.Checkpointer.save

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        honest(*arguments)

    monkeypatch.setattr(ocp.Checkpointer, "save", interrupted)
    assert convert("run.pt", "run", "Normed", status=130) == "interrupted\n"
    assert listed() == ["recipe.yaml", "run.pt"]


FULL_DISK = """
import resource, sys
from optx.cli.main import main

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for paths in (["run.pt", "out"], ["run", "out.pt"]):
    sys.argv = ["optx", "convert", *paths, "recipe.yaml", "--model", "model.py:model"]
    try:
        main()
    except SystemExit as exit:
        print(exit.code)
print(sys.modules["jax"].config.jax_platforms)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on the size of files")
def test_a_full_disk_gets_one_message_and_no_accelerator_is_opened():
    Path("model.py").write_text("from torch import nn\nmodel = nn.Linear(300, 300, bias=False)")
    model = runpy.run_path("model.py")["model"]
    optimizer, _ = optx_torch.build(RECIPE, model)
    RECIPE.save("recipe.yaml")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    optx_("convert", "run.pt", "run", "recipe.yaml", "--model", "model.py:model")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": ""}
    result = subprocess.run(
        [sys.executable, "-B", "-c", FULL_DISK], capture_output=True, text=True, env=environment
    )
    assert result.stdout.split() == ["2", "2", "cpu"], result.stderr
    # The writes that Orbax abandons may fail later in their own threads, and say so.
    assert [line for line in result.stderr.splitlines() if line.startswith("error")] == [
        f"error: cannot write {target}: File too large" for target in ("out", "out.pt")
    ]
    assert listed() == ["model.py", "recipe.yaml", "run", "run.pt"]
